"""The expert layer on tensors: from top-k ids and weights to the summed output."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import checks, devices, fp8, kernels, ops
from ..reference import moe as reference
from ..reference.sorting import buckets_of
from ..scheduler.moe import chunks

MOST_EXPERTS = 4096
MOST_TOP_K = 128
ACTIVATIONS = (*reference.ACTIVATIONS, "gpt_oss")

Activation = str | Callable[[Tensor], Tensor]


class ExpertAdapters(NamedTuple):
    """Every slot's LoRA as one wide adapter, masked by each token's slot.

    Rank index j of slot s is column (j // 16 * num_slots + s) * 16 + j % 16 of the C. The scale
    is folded into B, unused entries are zero, and all are finite.
    """

    token_slots: Tensor  # [T]; -1 for no adapter
    num_slots: int
    columns: Tensor  # int32 [2]: how many are in use, for the up and for the down projection
    a13: Tensor  # [E, C, H]
    b13: Tensor  # [E, rows of w13, C]
    a2: Tensor  # [E, C, I]
    b2: Tensor  # [E, H, C]


def fused_experts(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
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
    alpha: float = 1.702,
    limit: float = 7.0,
    backend: str = "auto",
) -> Tensor:
    """y[t] = sum over j of topk_weights[t, j] * (w2[e] @ act(w13[e] @ x[t] + b13[e]) + b2[e])

    with e = topk_ids[t, j]. An id outside [0, E) adds nothing, whatever its weight.

    Args:
        x: [T, H], in fp16, bf16 or fp32.
        w13: [E, 2I, H] with the gate's rows first, or [E, I, H] with no gate. Any strides.
        w2: [E, H, I].
        topk_ids, topk_weights: [T, top_k], on x's device.
        activation: "silu", "gelu", "gelu_tanh", "relu", "relu2", "gpt_oss", or a function from
            rows of the up projection to [rows, I], which runs between the two GEMMs.
        w13_scale, w2_scale: fp32 multipliers of FP8 weights, [E], [E, N, 1] or one for each
            128x128 block. The input of each GEMM is then quantised in 1x128 blocks.
        expert_map: from the ids in `topk_ids` to indices of the weights, or -1.
        weight_on_input: multiply x by the routing weight, instead of the expert's result.
        out: [T, H], overwritten and returned.
        interleaved: the gate is w13's even rows.
        alpha, limit: of "gpt_oss", (clamp(up, -limit, limit) + 1) * g * sigmoid(alpha * g) with
            g = min(gate, limit).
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
        backend=backend,
    )


def run_experts(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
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
    alpha: float = 1.702,
    limit: float = 7.0,
    backend: str = "auto",
    after_down: Callable[[Tensor, Tensor], Tensor] | None = None,
    adapters: ExpertAdapters | None = None,
) -> Tensor:
    """`fused_experts`, with LoRA and with a function of (each pair's result, its expert)."""
    lora, slots = ([adapters[0], *adapters[2:]], adapters.num_slots) if adapters else ([], 0)
    tensors = (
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
        lora,
    )
    gate = bool(interleaved), float(alpha), float(limit)
    if not callable(activation) and after_down is None:
        return _fused(out, *tensors, activation, *gate, bool(weight_on_input), slots, backend)

    out = _check(out, *tensors, "silu" if callable(activation) else activation)
    checks.writable("out", out, ())
    (tokens, top_k), inner = topk_ids.shape, w2.shape[2]
    widest = max(2 * w13.shape[1], w13.shape[1] + inner + 3 * x.shape[1])
    for start, length in chunks(tokens, top_k * widest * x.element_size()):
        part = slice(start, start + length)
        ids, weights, target = topk_ids[part], topk_weights[part], out[part]
        up, down = _by_projection(lora, start, length)
        early, late = (weights, None) if weight_on_input else (None, weights)
        h = _project(
            None,
            x[part],
            w13,
            ids,
            early,
            None,
            w13_bias,
            w13_scale,
            expert_map,
            up,
            slots,
            0,
            backend,
        )
        if callable(activation):
            h = activation(h)
        else:
            h = reference.activate(h.float(), activation, layout_of(w13, w2, gate[0]), *gate[1:])
        checks.tensor("the activation's result", h, 2, checks.FLOATS, x.device)
        checks.shape("the activation's result", h, (ids.numel(), inner))
        args = h.to(x.dtype), w2, ids, None
        if after_down is None:
            _project(target, *args, late, w2_bias, w2_scale, expert_map, down, slots, 1, backend)
        else:
            rows = _project(
                None, *args, None, w2_bias, w2_scale, expert_map, down, slots, 1, backend
            )
            experts = buckets_of(ids, w2.shape[0], expert_map)
            target.copy_(
                reference.combine(after_down(rows, experts.clamp(min=0)), experts, late, top_k)
            )
    return out


def _by_projection(lora: list[Tensor], start: int, length: int) -> tuple[list[Tensor], ...]:
    """(token slots, columns, A, B) of the up and of the down projection, for a chunk of tokens."""
    if not lora:
        return [], []
    both = [lora[0].narrow(0, start, length), lora[1]]
    return both + lora[2:4], both + lora[4:]


def layout_of(w13: Tensor, w2: Tensor, interleaved: bool) -> str:
    return "plain" if w13.shape[1] == w2.shape[2] else "interleaved" if interleaved else "halves"


def _check(
    out: Tensor | None,
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    ids: Tensor,
    weights: Tensor,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    w13_scale: Tensor | None,
    w2_scale: Tensor | None,
    expert_map: Tensor | None,
    lora: list[Tensor],
    activation: str,
    *options: object,
) -> Tensor:
    checks.tensor("x", x, 2, checks.FLOATS)
    (tokens, hidden), device = x.shape, x.device
    checks.tensor("w13", w13, 3, (x.dtype, *checks.FP8), device)
    checks.tensor("w2", w2, 3, checks.partners(w13.dtype), device)
    experts = checks.count("the number of experts", w2.shape[0], 1, MOST_EXPERTS)
    inner = checks.count("the intermediate size", w2.shape[2], least=1)
    checks.shape("w2", w2, (experts, hidden, inner))
    if activation not in ACTIVATIONS:
        raise ValueError(
            f"activation is {activation!r}; it should be a function or one of {ACTIVATIONS}"
        )
    gated = w13.shape[1] != inner or activation == "gpt_oss"
    checks.shape("w13", w13, (experts, 2 * inner if gated else inner, hidden))
    checks.tensor("topk_ids", ids, 2, checks.INTEGERS, device)
    top_k = checks.count("top_k", ids.shape[1], 1, MOST_TOP_K)
    checks.shape("topk_ids", ids, (tokens, top_k))
    checks.tensor("topk_weights", weights, 2, checks.FLOATS, device)
    checks.shape("topk_weights", weights, (tokens, top_k))
    for name, bias, w in (("w13_bias", w13_bias, w13), ("w2_bias", w2_bias, w2)):
        if bias is not None:
            checks.tensor(name, bias, 2, checks.FLOATS, device)
            checks.shape(name, bias, (experts, w.shape[1]))
    fp8.check_w_scale("w13_scale", w13_scale, w13, w13.shape)
    fp8.check_w_scale("w2_scale", w2_scale, w2, w2.shape)
    if expert_map is not None:
        checks.tensor("expert_map", expert_map, 1, checks.INTEGERS, device)
    if lora:
        checks.tensor("the adapters' token_slots", lora[0], 1, checks.INTEGERS, device)
        checks.shape("the adapters' token_slots", lora[0], (tokens,))
        checks.tensor("the adapters' columns", lora[1], 1, (torch.int32,), device)
        for a, b, w in ((lora[2], lora[3], w13), (lora[4], lora[5], w2)):
            checks.tensor("an adapter's A", a, 3, (x.dtype,), device)
            checks.tensor("an adapter's B", b, 3, (x.dtype,), device)
            checks.shape("an adapter's A", a, (experts, b.shape[2], w.shape[2]))
            checks.shape("an adapter's B", b, (experts, w.shape[1], a.shape[1]))
    return checks.output(out, x, (tokens, hidden))


@ops.define(
    "fused_experts(Tensor(a!) out, Tensor x, Tensor w13, Tensor w2, Tensor topk_ids, "
    "Tensor topk_weights, Tensor? w13_bias, Tensor? w2_bias, Tensor? w13_scale, "
    "Tensor? w2_scale, Tensor? expert_map, Tensor[] lora, "
    "str activation, bool interleaved, float alpha, float limit, bool weight_on_input, "
    "SymInt slots, str backend)",
    _check,
)
def _fused(*args: Any) -> object:
    out, x, w13, w2, ids, weights, w13_bias, w2_bias, w13_scale, w2_scale, expert_map, lora = args[
        :12
    ]
    activation, interleaved, alpha, limit, weight_on_input, slots, backend = args[12:]
    gate = activation, layout_of(w13, w2, interleaved), alpha, limit
    if (path := devices.path(backend, x.device, w2.itemsize == 1)) != "torch":
        return kernels.program.run(
            kernels.moe.fused, *args[:12], gate, weight_on_input, slots, path
        )
    for start, length in chunks(len(x), ids.shape[1] * (w13.shape[1] + x.shape[1]) * 8):
        part = slice(start, start + length)
        experts = buckets_of(ids[part], len(w2), expert_map)
        up, down = _by_projection(lora, start, length)
        early, late = (weights[part], None) if weight_on_input else (None, weights[part])
        h = reference.finish(
            reference.project(x[part], w13, w13_scale, experts, up, slots, 0),
            experts,
            early,
            w13_bias,
        )
        rows = reference.project(
            reference.activate(h, *gate).to(x.dtype), w2, w2_scale, experts, down, slots, 1
        )
        rows = reference.finish(rows.to(x.dtype).float(), experts, None, w2_bias)
        out[part] = reference.combine(rows, experts, late, ids.shape[1])
    return None


def _new_rows(out: Tensor | None, x: Tensor, w: Tensor, ids: Tensor, *rest: object) -> Tensor:
    return x.new_empty((ids.numel(), w.shape[1])) if out is None else out


@ops.define(
    "project_experts(Tensor(a!) out, Tensor x, Tensor w, Tensor topk_ids, Tensor? early, "
    "Tensor? late, Tensor? bias, Tensor? scale, Tensor? expert_map, Tensor[] lora, "
    "SymInt slots, int which, str backend)",
    _new_rows,
)
def _project(*args: Any) -> object:
    """One projection: late * (early * w[e] @ x + bias[e]) for each pair.

    `x` and `out` each have a row for every pair or for every token; a token's results are summed.
    """
    out, x, w, ids, early, late, bias, scale, expert_map, lora, slots, which, backend = args
    if (path := devices.path(backend, x.device, w.itemsize == 1)) != "torch":
        return kernels.program.run(kernels.moe.project, *args[:-1], path)
    experts = buckets_of(ids, len(w), expert_map)
    rows = reference.finish(
        reference.project(x, w, scale, experts, lora, slots, which), experts, early, bias
    )
    out.copy_(reference.combine(rows, experts, late, ids.numel() // len(out)))
    return None
