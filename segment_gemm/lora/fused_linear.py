"""A linear layer and its LoRA delta in one call."""

from typing import Any

from torch import Tensor

from segment_gemm import kernels
from segment_gemm.reference import lora as reference
from segment_gemm.runtime import calls, checks, ops
from segment_gemm.weights.packed import PackedWeights, fields_of

from . import delta
from .delta import Slices
from .planning import Plan


def linear(
    x: Tensor,
    weight: Tensor | PackedWeights,
    a: Slices,
    b: Slices,
    plan: Plan,
    *,
    w_scale: Tensor | None = None,
    x_fp8: Tensor | None = None,
    x_scale: Tensor | None = None,
    bias: Tensor | None = None,
    ranks: Tensor | None = None,
    scales: Tensor | None = None,
    affine: Slices = (),
    out: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """`add_delta(F.linear(x, weight, bias), x, a, b, plan, ...)`, fused where that is faster.

    `out` is overwritten and returned. The arguments that are not listed are `add_delta`'s.

    Args:
        weight: [N, K], where N is the slices' widths summed, of x's dtype or FP8; or 4-bit
            `PackedWeights` (1, N, K).
        w_scale: an FP8 weight's multipliers: [], [N, 1] or [ceil(N/128), ceil(K/128)]. The base
            product then quantises x, by row or for the last in 1x128 blocks. Adapters read x as is.
        x_fp8, x_scale: x already quantised, as by `quantize_fp8`, for that product to use instead.
        bias: [N], of x's dtype.
    """
    lora = delta.lora_fields(plan, a, b, ranks, scales, affine)
    return linear_op(*arguments(x, weight, bias, None, lora, out, backend, w_scale, x_fp8, x_scale))


def arguments(
    x: Tensor,
    weight: Tensor | PackedWeights,
    bias: Tensor | None,
    h: Tensor | None,
    lora: tuple[Any, ...],
    out: Tensor | None = None,
    backend: str = "auto",
    w_scale: Tensor | None = None,
    x_fp8: Tensor | None = None,
    x_scale: Tensor | None = None,
) -> tuple[Any, ...]:
    """Of `linear_op`: the fields of a `calls.LoraLinear`, with `lora` from `lora_fields`."""
    return out, x, *fields_of(weight, w_scale, "w_scale"), x_fp8, x_scale, bias, h, *lora, backend


def _check_base(call: calls.LoraLinear[Tensor]) -> int:
    """Returns N."""
    x, weight = call.x, call.weight
    checks.tensor("x", x, 2, checks.FLOATS)
    if weight.name:
        weight.check("weight", (), x.device)
        checks.shape("weight", weight, (1, weight.shape[1], x.shape[1]))
    else:
        checks.tensor("weight", weight.values, 2, (x.dtype, *checks.FP8), x.device)
        checks.shape("weight", weight, (weight.shape[0], x.shape[1]))
        checks.scales_given(weight.values, w_scale=weight.scales)
        checks.w_scale("w_scale", weight.scales, weight.values, weight.shape)
    if call.format.scaled:
        checks.count("the length of x's rows", x.shape[1], least=1)
    if call.x_fp8 is not None:
        if not call.format.scaled:
            raise ValueError(f"x_fp8 is for an FP8 weight, not a {call.format.name} one; omit it")
        checks.tensor("x_fp8", call.x_fp8, 2, checks.FP8, x.device)
        checks.shape("x_fp8", call.x_fp8, tuple(x.shape))
        checks.scales_given(call.x_fp8, x_scale=call.x_scale)
        checks.x_scale(call.x_scale, call.x_fp8)
    elif call.x_scale is not None:
        raise ValueError("x_scale is that of x_fp8, which is None; pass both or neither")
    return weight.shape[-2]


def _check(call: calls.LoraLinear[Tensor]) -> Tensor:
    x, n = call.x, _check_base(call)
    if call.bias is not None:
        checks.tensor("bias", call.bias, 1, (x.dtype,), x.device)
        checks.shape("bias", call.bias, (n,))
    if call.out is not None:
        checks.tensor("out", call.out, 2, (x.dtype,), x.device)
    added = call.delta()
    added.y = checks.output(call.out, x, (x.shape[0], n))
    return delta.check_add_delta(added, "the product of x and weight")


linear_op = ops.Op(
    "lora_linear",
    calls.LoraLinear[Tensor],
    check=_check,
    launcher=lambda: kernels.lora.linear.lora_linear,
    reference=reference.linear,
)
