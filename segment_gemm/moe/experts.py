"""The expert layer on tensors: from top-k ids and weights to the summed output."""

from collections.abc import Callable
from typing import Any, cast

from torch import Tensor

from segment_gemm import kernels
from segment_gemm.reference import moe as reference
from segment_gemm.reference.sorting import buckets_of
from segment_gemm.runtime import calls, checks, ops
from segment_gemm.scheduler.moe import chunks
from segment_gemm.weights.packed import PackedWeights, check_buffers

from . import expert_lora
from .expert_lora import ExpertLora

MAX_EXPERTS = 4096
MAX_TOP_K = 128
ACTIVATIONS = (*reference.ACTIVATIONS, "gpt_oss")
DEFAULT_ALPHA, DEFAULT_LIMIT = 1.702, 7.0  # GPT-OSS's own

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
    limit: float = DEFAULT_LIMIT,
    lora: ExpertLora | None = None,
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
        activation: "silu", "gelu", "gelu_tanh", "relu", "relu2", "gpt_oss", or a function from
            rows of the up projection to [rows, I], which runs between the two GEMMs.
        w13_scale, w2_scale: fp32 multipliers that FP8 weights need: [E], [E, N, 1], or one for each
            128x128 or 1x128 block. The input of each GEMM is then quantised in 1x128 blocks.
        expert_map: from the ids in `topk_ids` to indices of the weights, or -1.
        weight_on_input: multiply x by the routing weight, instead of the expert's result.
        out: [T, H], overwritten and returned.
        interleaved: the gate is w13's even rows.
        alpha, limit: of "gpt_oss", (clamp(up, -limit, limit) + 1) * g * sigmoid(alpha * g) with
            g = min(gate, limit). Other activations refuse any but the defaults.
        lora: each token's adapter, which is added to both projections of its experts.
    """
    return run_experts(
        x,
        w13,
        w2,
        topk_ids,
        topk_weights,
        activation=activation,
        w13_bias=w13_bias,
        w2_bias=w2_bias,
        w13_scale=w13_scale,
        w2_scale=w2_scale,
        expert_map=expert_map,
        weight_on_input=weight_on_input,
        out=out,
        interleaved=interleaved,
        alpha=alpha,
        limit=limit,
        lora=lora,
        backend=backend,
    )


def run_experts(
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
    limit: float = DEFAULT_LIMIT,
    lora: ExpertLora | None = None,
    backend: str = "auto",
    after_down: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """`fused_experts`, with a function of (each pair's result, its expert)."""
    if callable(activation) and interleaved:
        raise ValueError("interleaved is for named activations; a function splits the rows itself")
    adapters = None if lora is None else expert_lora.opened(lora)
    operator: Any = fused
    record: Any = calls.FusedExperts
    encodings: tuple[Any, ...] = ()
    if type(w13) is PackedWeights or type(w2) is PackedWeights:
        up, down = _packed("w13", w13, w13_scale), _packed("w2", w2, w2_scale)
        operator, record = fused_packed, calls.PackedExperts
        w13, w13_scale, w2, w2_scale = up.words, up.scales, down.words, down.scales
        encodings = up.encoding, up.shape[2], down.encoding, down.shape[2]
    args = (
        x,
        w13,
        w2,
        topk_ids,
        topk_weights,
        w13_bias,
        w2_bias,
        w13_scale,
        w2_scale,
        expert_map,
        [] if adapters is None else adapters.tensors(),
        "silu" if callable(activation) else activation,
        bool(interleaved),
        float(alpha),
        float(limit),
        bool(weight_on_input),
        0 if adapters is None else adapters.a[0].shape[0],
        backend,
        *encodings,
    )
    if not callable(activation) and after_down is None:
        return cast(Tensor, operator(out, *args))
    if interleaved and adapters is not None and len(adapters.a) > 2:
        raise ValueError(
            "w13_a has 2 tensors; it should have 1 for interleaved experts that have a function "
            "after the down projection"
        )
    call: calls.FusedExperts[Tensor] = record(out, *args)
    call.out = _check(call)
    checks.writable("out", call.out, ())
    _run_unfused(call, activation if callable(activation) else None, after_down)
    return call.out


def _packed(name: str, weights: Tensor | PackedWeights, scale: Tensor | None) -> PackedWeights:
    if not isinstance(weights, PackedWeights):
        raise TypeError(
            f"{name} is a {type(weights).__name__}; it should be a PackedWeights, like the other"
        )
    if scale is not None:
        raise ValueError(f"{name}_scale is for FP8 weights, and these are 4-bit; it should be None")
    return weights


def _run_unfused(
    call: calls.FusedExperts[Tensor],
    activation: Callable[[Tensor], Tensor] | None,
    after_down: Callable[[Tensor, Tensor], Tensor] | None,
) -> None:
    """Each projection as an operator of its own, so that Python can run between and after them."""
    x, (tokens, top_k) = call.x, call.topk_ids.shape
    up_rows, (experts, hidden, inner) = call.up_weights.shape[1], call.down_weights.shape
    operator: Any = project_packed if isinstance(call, calls.PackedExperts) else project
    widest = max(2 * up_rows, up_rows + inner + 3 * hidden)
    for start, length in chunks(tokens, top_k * widest * x.element_size()):
        pairs = length * top_k
        h = operator.run(call.up(x.new_empty((pairs, up_rows)), start, length))
        h = reference.activate(h.float(), *call.gate) if activation is None else activation(h)
        checks.tensor("the activation's result", h, 2, checks.FLOATS, x.device)
        checks.shape("the activation's result", h, (pairs, inner))
        down = call.down(h.to(x.dtype), start, length)
        if after_down is None:
            operator.run(down)
            continue
        out, weights = down.out, down.late
        down.out, down.late = x.new_empty((pairs, hidden)), None
        chosen = buckets_of(down.topk_ids, experts, call.expert_map)
        rows = after_down(operator.run(down), chosen.clamp(min=0))
        out.copy_(reference.combine(rows, chosen, weights, top_k))


def check_gate_options(activation: Activation, alpha: float, limit: float) -> None:
    for name, value, default in (("alpha", alpha, DEFAULT_ALPHA), ("limit", limit, DEFAULT_LIMIT)):
        if activation != "gpt_oss" and value != default:
            raise ValueError(
                f"{name} is {value}, but only activation='gpt_oss' uses it; leave it out, or pass "
                "a function as activation to compute another gate"
            )


def _check(call: calls.FusedExperts[Tensor]) -> Tensor:
    x, ids, weights = call.x, call.topk_ids, call.topk_weights
    w13, w2 = call.up_weights, call.down_weights
    checks.tensor("x", x, 2, checks.FLOATS)
    (tokens, hidden), device = x.shape, x.device
    if isinstance(call, calls.PackedExperts):
        check_buffers("w13", call.up_weights, device)
        check_buffers("w2", call.down_weights, device)
    else:
        checks.tensor("w13", w13, 3, (x.dtype, *checks.FP8), device)
        checks.tensor("w2", w2, 3, checks.partners(call.w13.dtype), device)
    experts = checks.count("the number of experts", w2.shape[0], 1, MAX_EXPERTS)
    inner = checks.count("the intermediate size", w2.shape[2], least=1)
    checks.shape("w2", w2, (experts, hidden, inner))
    if call.activation not in ACTIVATIONS:
        raise ValueError(
            f"activation is {call.activation!r}; it should be a function or one of {ACTIVATIONS}"
        )
    gated = w13.shape[1] != inner or call.activation == "gpt_oss"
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
    if not isinstance(call, calls.PackedExperts):
        checks.scales_given(call.w2, w13_scale=call.w13_scale, w2_scale=call.w2_scale)
        checks.w_scale("w13_scale", call.w13_scale, call.w13, w13.shape, by_row_blocks=True)
        checks.w_scale("w2_scale", call.w2_scale, call.w2, w2.shape, by_row_blocks=True)
    if call.expert_map is not None:
        checks.tensor("expert_map", call.expert_map, 1, checks.INTEGERS, device)
    if call.lora:
        expert_lora.check(call)
    return checks.output(call.out, x, (tokens, hidden))


def _stage(call: Any) -> Any:
    """Of a `FusedExperts` or a `Project`."""
    if call.x.is_cpu:
        count = len(call.w if isinstance(call, calls.Project) else call.w2)
        if call.expert_map is not None:
            checks.ids("expert_map", call.expert_map, count, "expert")
            count = len(call.expert_map)
        checks.ids("topk_ids", call.topk_ids, count, "expert")
        if call.lora:
            slots = calls.Adapters.of(call.lora).slots[: len(call.topk_ids)]
            checks.ids("token_slots", slots, call.slots, "adapter")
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
    check=lambda call: call.out,  # `run_experts` has checked the whole layer
    stage=_stage,
    launcher=lambda: kernels.moe.project,
    reference=reference.project,
)
fused_packed = fused.variant("fused_experts_4bit", calls.PackedExperts[Tensor])
project_packed = project.variant("project_experts_4bit", calls.PackedProject[Tensor])
