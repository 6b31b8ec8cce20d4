"""References for the expert kernels."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from segment_gemm.runtime import calls
from segment_gemm.scheduler.moe import chunks

from .fp8 import round_trip
from .gemm import part, product
from .lora import work
from .packed import matrix
from .sorting import buckets_of

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}
# From the gate, the up projection once it is clamped, alpha and the limit.
CLAMPED_GATES: dict[str, Callable[[Tensor, Tensor, float, float], Tensor]] = {
    "gpt_oss": lambda gate, up, alpha, limit: (
        (up + 1) * (clamped := gate.clamp(max=limit)) * torch.sigmoid(alpha * clamped)
    ),
    "clamped_silu": lambda gate, up, _, limit: functional.silu(gate.clamp(max=limit)) * up,
    "silu_then_clamp": lambda gate, up, _, limit: functional.silu(gate).clamp(max=limit) * up,
}


def activate(y: Tensor, name: str, layout: str, alpha: float, limit: float) -> Tensor:
    """`layout` is "plain", or says where the gate's columns are: "halves" or "interleaved"."""
    if layout == "plain":
        return ACTIVATIONS[name](y)
    gate, up = y.chunk(2, 1) if layout == "halves" else (y[:, ::2], y[:, 1::2])
    if name in CLAMPED_GATES:
        return CLAMPED_GATES[name](gate, up.clamp(-limit, limit), alpha, limit)
    return ACTIVATIONS[name](gate) * up


def _add_deltas(
    y: Tensor,
    rows: Tensor,
    tokens: Tensor,
    lora: calls.Adapters[Tensor],
    expert: int,
    interleaved: bool,
) -> None:
    """To `y`, the fp32 product of one expert's `rows`."""
    count, (slots, _, max_rank, _) = len(lora.a), lora.a[0].shape
    slices = [y[:, i::count] for i in range(count)] if interleaved else y.chunk(count, 1)
    row_slots = lora.slots[tokens].where(lora.slots[tokens] < slots, -1)
    for i, slot, own, rank in work(row_slots, count, lora.ranks, max_rank):
        a, b = (bank[slot, expert % bank.shape[1]] for bank in (lora.a[i], lora.b[i]))
        h = product(rows[own], a[:rank])
        if lora.strength_bits is not None:
            h *= lora.strength_bits[tokens[own], None].view(torch.float32)
        delta = product(h.to(rows.dtype), b[:, :rank])
        if lora.scales is not None:
            delta *= lora.scales.expand(count, -1)[i, slot]
        slices[i][own] += delta


def _products(call: calls.Project[Tensor], experts: Tensor, interleaved: bool = False) -> Tensor:
    """fp32 [pairs, N]: each pair's row of x by its expert, or zero where `experts` is -1."""
    x, w, lora, block = call.x, call.w, call.lora, call.format.scale_k or call.x.shape[1]
    y = x.new_zeros((len(experts), w.shape[1]), dtype=torch.float32)
    for expert in experts[experts >= 0].unique().tolist():
        pairs = (experts == expert).nonzero().flatten()
        rows = x[pairs // (len(experts) // len(x))]
        quantized = round_trip(rows, block) if call.format.x_bits == 8 else rows
        result = product(quantized, matrix(w, expert), None, part(w.scales, expert))
        if lora is not None:
            _add_deltas(result, rows, pairs // call.topk_ids.shape[1], lora, expert, interleaved)
        y[pairs] = result
    return y


def _finish(y: Tensor, call: calls.Project[Tensor], experts: Tensor) -> Tensor:
    if call.early is not None:
        y = y * call.early.reshape(-1, 1)
    return y if call.bias is None else y + call.bias[experts]


def combine(rows: Tensor, experts: Tensor, weights: Tensor | None, top_k: int) -> Tensor:
    """Each token's `top_k` rows, weighted and summed in fp32, first to last."""
    rows = rows.float() if weights is None else rows.float() * weights.reshape(-1, 1)
    parts = rows.where(experts[:, None] >= 0, 0).unflatten(0, (-1, top_k)).unbind(1)
    return sum(parts[1:], parts[0])


def project(call: calls.Project[Tensor]) -> None:
    experts = buckets_of(call.topk_ids, call.w.shape[0], call.expert_map)
    rows = _finish(_products(call, experts), call, experts)
    call.out.copy_(combine(rows, experts, call.late, len(experts) // len(call.out)))


def fused_experts(call: calls.FusedExperts[Tensor]) -> None:
    (tokens, top_k), dtype = call.topk_ids.shape, call.x.dtype
    for start, length in chunks(tokens, top_k * (call.w13.shape[1] + call.x.shape[1]) * 8):
        h = call.x.new_empty((length * top_k, call.w2.shape[2]))
        up, down = call.up(h, start, length), call.down(h, start, length)
        experts = buckets_of(up.topk_ids, call.w2.shape[0], call.expert_map)
        rows = _products(up, experts, call.interleaved)
        h.copy_(activate(_finish(rows, up, experts), *call.gate))
        rows = _products(down, experts).to(dtype).float()
        down.out.copy_(combine(_finish(rows, down, experts), experts, down.late, top_k))
