"""A linear layer and its LoRA delta in one call."""

from typing import Any

from torch import Tensor

from segment_gemm import kernels
from segment_gemm.reference import lora as reference
from segment_gemm.runtime import calls, checks, ops

from . import delta
from .delta import Slices
from .planning import Plan


def linear(
    x: Tensor,
    weight: Tensor,
    a: Slices,
    b: Slices,
    plan: Plan,
    *,
    bias: Tensor | None = None,
    ranks: Tensor | None = None,
    scales: Tensor | None = None,
    affine: Slices = (),
    out: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """`add_delta(F.linear(x, weight, bias), x, a, b, plan, ...)`, fused where that is faster.

    `weight` is [the slices' widths summed, in], and `bias` as long; both have x's dtype. `out` is
    overwritten and returned. The other arguments are `add_delta`'s.
    """
    lora = delta.lora_fields(plan, a, b, ranks, scales, affine)
    return linear_op(*arguments(x, weight, bias, None, lora, out, backend))


def arguments(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    h: Tensor | None,
    lora: tuple[Any, ...],
    out: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Any, ...]:
    """Of `linear_op`: the fields of a `calls.LoraLinear`, with `lora` from `lora_fields`."""
    return out, x, weight, None, "", 0, bias, h, *lora, backend


def _check(call: calls.LoraLinear[Tensor]) -> Tensor:
    x, weight = call.x, call.weight
    checks.tensor("x", x, 2, checks.FLOATS)
    weight.check("weight", (x.dtype,), x.device, listed=1)
    checks.shape("weight", weight, (weight.shape[0], x.shape[1]))
    if call.bias is not None:
        checks.tensor("bias", call.bias, 1, (x.dtype,), x.device)
        checks.shape("bias", call.bias, (weight.shape[0],))
    if call.out is not None:
        checks.tensor("out", call.out, 2, (x.dtype,), x.device)
    added = call.delta()
    added.y = checks.output(call.out, x, (x.shape[0], weight.shape[0]))
    return delta.check_add_delta(added, "the product of x and weight")


linear_op = ops.Op(
    "lora_linear",
    calls.LoraLinear[Tensor],
    check=_check,
    launcher=lambda: kernels.lora.linear.lora_linear,
    reference=reference.linear,
)
