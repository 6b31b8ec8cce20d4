"""The expert layer on tensors: from top-k ids and weights to the summed output."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from segment_gemm import kernels
from segment_gemm.reference import moe as reference
from segment_gemm.reference.moe import CLAMPED_GATES
from segment_gemm.reference.sorting import buckets_of
from segment_gemm.runtime import calls, checks, ops
from segment_gemm.scheduler.moe import chunks
from segment_gemm.weights.packed import PackedWeights, fields_of

from . import expert_lora
from .expert_lora import ExpertLora

MAX_EXPERTS = 4096
MAX_TOP_K = 128
ACTIVATIONS = (*reference.ACTIVATIONS, *CLAMPED_GATES)
DEFAULT_ALPHA, DEFAULT_LIMIT = 1.702, 7.0  # GPT-OSS's own
FP8_ROWS = torch.float8_e4m3fn

Activation = str | Callable[[Tensor], Tensor]


def fused_experts(
    x: Tensor,
    w13: Tensor | PackedWeights,
    w2: Tensor | PackedWeights,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    activation: Activation = "silu",
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    w13_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    expert_map: Tensor | None = None,
    weight_on_input: bool = False,
    out: Tensor | None = None,
    interleaved: bool = False,
    alpha: float = DEFAULT_ALPHA,
    limit: float | None = None,
    lora: ExpertLora | None = None,
    after_down: Callable[[Tensor, Tensor], Tensor] | None = None,
    row_dtype: torch.dtype | None = None,
    backend: str = "auto",
) -> Tensor:
    """y[t] = sum over j of topk_weights[t, j] * (w2[e] @ act(w13[e] @ x[t] + b13[e]) + b2[e])

    with e = topk_ids[t, j]. An id of -1 or E adds nothing, whatever its weight. Any other id out of
    range raises on the CPU, and adds nothing on the GPU.

    Args:
        x: [T, H], in fp16, bf16 or fp32.
        w13: [E, 2I, H] with the gate's rows first, or [E, I, H] with no gate. Any strides.
        w2: [E, H, I]. Both may be 4-bit weights from `pack_4bit`, each in any format.
        topk_ids, topk_weights: [T, top_k], on x's device.
        activation: "silu", "gelu", "gelu_tanh", "relu", "relu2", one of the clamped gates below, or
            a function from rows of the up projection to [rows, I], which runs between the GEMMs.
        w13_scale, w2_scale: fp32 multipliers that FP8 weights need: [E], [E, N, 1], or one for each
            128x128 or 1x128 block. The input of each GEMM is then quantised in 1x128 blocks.
        expert_map: from the ids in `topk_ids` to indices of the weights, or -1.
        weight_on_input: multiply x by the routing weight, instead of the expert's result.
        out: [T, H], overwritten and returned.
        interleaved: the gate is w13's even rows.
        alpha, limit: of the clamped gates. With g = min(gate, limit) and u = clamp(up, -limit,
            limit), "gpt_oss" is (u + 1) * g * sigmoid(alpha * g), and its limit is 7 by default.
            "clamped_silu" is silu(g) * u, and "silu_then_clamp" is min(silu(gate), limit) * u.
        lora: each token's adapter, which is added to both projections of its experts.
        after_down: a function of (each pair's result [pairs, H], its expert), such as a norm, which
            runs before the routing weights multiply the results.
        row_dtype: of each GEMM's input. x's own dtype has FP8 weights take it unquantised.
            torch.float8_e4m3fn has MXFP4 weights take it in FP8, with a scale for each row.
    """
    if callable(activation) and interleaved:
        raise ValueError("interleaved is for named activations; a function splits the rows itself")
    if row_dtype is not None and row_dtype not in (x.dtype, FP8_ROWS):
        raise ValueError(f"row_dtype is {row_dtype}; it should be None, {x.dtype} or {FP8_ROWS}")
    name = "silu" if callable(activation) else activation
    args = (
        x,
        *fields_of(w13, w13_scale, "w13_scale"),
        *fields_of(w2, w2_scale, "w2_scale"),
        topk_ids,
        topk_weights,
        w13_bias,
        w2_bias,
        expert_map,
        *expert_lora.fields_of(lora),
        name,
        bool(interleaved),
        float(alpha),
        limit_of(name, limit),
        bool(weight_on_input),
        w2_scale is None if row_dtype is None else row_dtype != FP8_ROWS,
        backend,
    )
    if not callable(activation) and after_down is None:
        return fused(out, *args)
    call: calls.FusedExperts[Tensor] = fused.record((out, *args))
    if interleaved and call.lora is not None and len(call.lora.a) > 2:
        raise ValueError(
            "w13_a has 2 tensors; it should have 1 for interleaved experts that have a function "
            "after the down projection"
        )
    call.out = _check(call)
    checks.writable("out", call.out, ())
    _run_unfused(call, activation if callable(activation) else None, after_down)
    return call.out


def _run_unfused(
    call: calls.FusedExperts[Tensor],
    activation: Callable[[Tensor], Tensor] | None,
    after_down: Callable[[Tensor, Tensor], Tensor] | None,
) -> None:
    """Each projection as an operator of its own, so that Python can run between and after them."""
    x, (tokens, top_k) = call.x, call.topk_ids.shape
    up_rows, (experts, hidden, inner) = call.w13.shape[1], call.w2.shape
    widest = max(2 * up_rows, up_rows + inner + 3 * hidden)
    for start, length in chunks(tokens, top_k * widest * x.element_size()):
        pairs = length * top_k
        h = project.run(call.up(x.new_empty((pairs, up_rows)), start, length))
        h = reference.activate(h.float(), *call.gate) if activation is None else activation(h)
        checks.tensor("the activation's result", h, 2, checks.FLOATS, x.device)
        checks.shape("the activation's result", h, (pairs, inner))
        down = call.down(h.to(x.dtype), start, length)
        if after_down is None:
            project.run(down)
            continue
        out, weights = down.out, down.late
        down.out, down.late = x.new_empty((pairs, hidden)), None
        chosen = buckets_of(down.topk_ids, experts, call.expert_map)
        rows = after_down(project.run(down), chosen.clamp(min=0))
        out.copy_(reference.combine(rows, chosen, weights, top_k))


def limit_of(activation: str, limit: float | None) -> float:
    if limit is None and activation in ("clamped_silu", "silu_then_clamp"):
        raise ValueError(f"limit is None; with activation={activation!r} it should be the model's")
    return DEFAULT_LIMIT if limit is None else float(limit)


def check_gate_options(activation: str, alpha: float, limit: float) -> None:
    if activation != "gpt_oss" and alpha != DEFAULT_ALPHA:
        raise ValueError(
            f"alpha is {alpha}, but only activation='gpt_oss' uses it; leave it out, or pass a "
            "function as activation to compute another gate"
        )
    if activation not in CLAMPED_GATES and limit != DEFAULT_LIMIT:
        raise ValueError(
            f"limit is {limit}, but only the activations {(*CLAMPED_GATES,)} use it; leave it out, "
            "or pass one of those"
        )
    if not limit > 0:
        raise ValueError(f"limit is {limit}; it should be above 0")


def _check(call: calls.FusedExperts[Tensor]) -> Tensor:
    x, w13, w2, ids, weights = call.x, call.w13, call.w2, call.topk_ids, call.topk_weights
    checks.tensor("x", x, 2, checks.FLOATS)
    (tokens, hidden), device = x.shape, x.device
    if bool(w13.name) != bool(w2.name):
        name, plain = ("w2", w2.values) if w13.name else ("w13", w13.values)
        raise TypeError(
            f"{name} is a {type(plain).__name__}; it should be a PackedWeights, like the other"
        )
    w13.check("w13", (x.dtype, *checks.FP8), device, "w13_scale", by_row_blocks=True)
    w2.check("w2", checks.partners(w13.values.dtype), device, "w2_scale", by_row_blocks=True)
    checks.scales_given(w2.values, w13_scale=w13.scales, w2_scale=w2.scales)
    for name, w in (("w13", w13), ("w2", w2)):
        if not (call.keep_rows or w.name == "mxfp4" or w.values.dtype in checks.FP8):
            raise ValueError(
                f"row_dtype is {FP8_ROWS}, which is for FP8 or MXFP4 weights, and {name} is "
                f"{w.name or w.values.dtype}; leave it out"
            )
    experts = checks.count("the number of experts", w2.shape[0], 1, MAX_EXPERTS)
    inner = checks.count("the intermediate size", w2.shape[2], least=1)
    checks.shape("w2", w2, (experts, hidden, inner))
    if call.activation not in ACTIVATIONS:
        raise ValueError(
            f"activation is {call.activation!r}; it should be a function or one of {ACTIVATIONS}"
        )
    gated = w13.shape[1] != inner or call.activation in CLAMPED_GATES
    checks.shape("w13", w13, (experts, 2 * inner if gated else inner, hidden))
    check_gate_options(call.activation, call.alpha, call.limit)
    if call.interleaved and not gated:
        raise ValueError(f"interleaved is for a gate, and w13 of shape {tuple(w13.shape)} has none")
    checks.tensor("topk_ids", ids, 2, checks.INTEGERS, device)
    top_k = checks.count("top_k", ids.shape[1], 1, MAX_TOP_K)
    checks.shape("topk_ids", ids, (tokens, top_k))
    checks.tensor("topk_weights", weights, 2, checks.FLOATS, device)
    checks.shape("topk_weights", weights, (tokens, top_k))
    for name, bias, w in (("w13_bias", call.w13_bias, w13), ("w2_bias", call.w2_bias, w2)):
        if bias is not None:
            checks.tensor(name, bias, 2, checks.FLOATS, device)
            checks.shape(name, bias, (experts, w.shape[1]))
    if call.expert_map is not None:
        checks.tensor("expert_map", call.expert_map, 1, checks.INTEGERS, device)
    if call.lora is not None:
        expert_lora.check(call, call.lora)
    return checks.output(call.out, x, (tokens, hidden))


def _stage(call: Any) -> Any:
    """Of a `FusedExperts` or a `Project`."""
    if call.x.is_cpu:
        count = (call.w if isinstance(call, calls.Project) else call.w2).shape[0]
        if call.expert_map is not None:
            checks.ids("expert_map", call.expert_map, count, "expert")
            count = len(call.expert_map)
        checks.ids("topk_ids", call.topk_ids, count, "expert")
        if (lora := call.lora) is not None:
            checks.ids("token_slots", lora.slots[: len(call.topk_ids)], len(lora.a[0]), "adapter")
    return call


fused = ops.Op(
    "fused_experts",
    calls.FusedExperts[Tensor],
    check=_check,
    stage=_stage,
    launcher=lambda: kernels.moe.fused_experts,
    reference=reference.fused_experts,
)
project = ops.Op(
    "project_experts",
    calls.Project[Tensor],
    check=lambda call: call.out,  # `fused_experts` has checked the whole layer
    stage=_stage,
    launcher=lambda: kernels.moe.project,
    reference=reference.project,
)
