"""References for the LoRA kernels."""

from collections.abc import Iterator

import torch
from torch import Tensor

from segment_gemm.runtime import calls
from segment_gemm.scheduler.lora import CROWD, has_crowds, layout
from segment_gemm.scheduler.menus import GLUON_TILE

from . import sorting
from .fp8 import quantize_fp8
from .gemm import product
from .packed import matrix


def _sort(buffer: Tensor, keys: Tensor, call: calls.LoraPlan[Tensor]) -> Tensor:
    """Returns each row's slot."""
    sections = layout(call.capacity, call.slots)
    tables = [
        (buffer.narrow(0, *span).view(-1, 4), height) for height, span in sections.tables.items()
    ]
    sorting.sort(keys, call.slots, buffer.narrow(0, *sections.order), tables)
    row_slots = buffer.narrow(0, *sections.slots).fill_(-1)
    row_slots[: len(keys)] = keys
    return row_slots


def plan(call: calls.LoraPlan[Tensor]) -> None:
    slots = _sort(call.plan, sorting.buckets_of(call.token_slots, call.slots), call)
    if has_crowds(call.capacity, call.slots):
        sections, height = layout(call.capacity, call.slots), GLUON_TILE.m
        tiles = torch.nn.functional.pad(slots, (0, -len(slots) % height), value=-1)
        ascending = tiles.view(-1, height).sort().values
        adapters = (ascending[:, 0] >= 0) + (ascending.diff() > 0).sum(1)
        crowded = (adapters > CROWD).repeat_interleave(height)[: len(slots)]
        call.plan.narrow(0, *sections.folded).copy_(slots.masked_fill(crowded, -1))
        _sort(call.plan.narrow(0, *sections.crowded), slots.masked_fill(~crowded, -1).long(), call)


def token_slots(call: calls.TokenSlots[Tensor]) -> None:
    (names, has_lengths, _), tokens = call.table[0].tolist(), len(call.out)
    entries, token = call.table[1 : 1 + max(names, 0)], torch.arange(tokens, device=call.out.device)
    if has_lengths == 1:
        name = torch.bucketize(token, entries[:, 2].contiguous(), right=True)
    else:
        name = token // (tokens // (names if names > 0 and call.rows % names == 0 else call.rows))
    choices = torch.cat([entries[:, :2], entries.new_tensor([[-1, 0]])])
    call.out.copy_(choices[name.clamp(max=len(entries))])
    if has_lengths == 1 and tokens < entries[-1, 2]:
        call.out[:, 1].view(torch.float32).fill_(torch.nan)


def _row_slots(lora: calls.LinearAdapters[Tensor], rows: int) -> Tensor:
    return lora.plan.narrow(0, *layout(lora.capacity, lora.slots).slots)[:rows]


def work(
    row_slots: Tensor, slices: int, ranks: Tensor | None, max_rank: int
) -> Iterator[tuple[int, int, Tensor, int]]:
    """(slice, slot, its rows, its rank) wherever there is an adapter."""
    table = None if ranks is None else ranks.expand(slices, -1).tolist()
    for slot in row_slots[row_slots >= 0].unique().tolist():
        rows = (row_slots == slot).nonzero().flatten()
        for slice_id in range(slices):
            rank = max_rank if table is None else min(table[slice_id][slot], max_rank)
            if rank > 0:
                yield slice_id, slot, rows, rank


def _shrink(h: Tensor, call: calls.LoraShrink[Tensor] | calls.LoraAddDelta[Tensor]) -> None:
    lora, row_slots = call.lora, _row_slots(call.lora, len(call.x))
    strengths = lora.plan[layout(lora.capacity, lora.slots).strengths.start :].view(torch.float32)
    for slice_id, slot, rows, rank in work(row_slots, len(lora.a), lora.ranks, h.shape[2]):
        values = product(call.x[rows], lora.a[slice_id][slot].flatten(0, -2)[:rank])
        if len(strengths):
            values *= strengths[rows, None]
        h[slice_id, rows] = torch.nn.functional.pad(values, (0, h.shape[2] - rank))


def shrink(call: calls.LoraShrink[Tensor]) -> None:
    if call.fill or call.split:
        call.out.zero_()
    _shrink(call.out[0] if call.split else call.out, call)


def expand(call: calls.LoraExpand[Tensor]) -> None:
    lora = call.lora
    y, b, h = call.y, lora.b, call.h.sum(0) if call.h.ndim == 4 else call.h
    row_slots = _row_slots(lora, len(y))
    slices = y.split([weights.shape[-2] for weights in b], 1)
    for slice_id, slot, rows, rank in work(row_slots, len(b), lora.ranks, h.shape[2]):
        weights = b[slice_id][slot].flatten(0, -2)[:, :rank]
        result = product(h[slice_id, rows, :rank].to(weights.dtype), weights)
        if lora.scales is not None:
            result *= lora.scales.expand(len(b), -1)[slice_id, slot]
        if call.accumulate:
            result += slices[slice_id][rows]
        if lora.affine:
            gain, bias = lora.affine[slice_id][slot]
            result = result * gain + bias
        slices[slice_id][rows] = result.to(y.dtype)


def add_delta(call: calls.LoraAddDelta[Tensor]) -> None:
    a = call.lora.a
    h = call.x.new_empty((len(a), len(call.x), a[0].shape[-2]), dtype=torch.float32)
    _shrink(h, call)
    expand(call.expand(h))


def _quantized_product(call: calls.LoraLinear[Tensor]) -> Tensor:
    x, weight, values, scales = call.x, call.weight, call.x_fp8, call.x_scale
    if weight.name:
        return product(x, matrix(weight, 0))
    if values is None:
        values = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
        scales = x.new_empty((len(x), call.scales_per_row), dtype=torch.float32)
        quantize_fp8(call.quantize(values, scales))
    return product(values, weight.values, scales, weight.scales)


def linear(call: calls.LoraLinear[Tensor]) -> None:
    if call.weight.scales is not None:
        call.out.copy_(_quantized_product(call) + (0 if call.bias is None else call.bias))
    elif call.bias is None:
        torch.mm(call.x, call.weight.values.T, out=call.out)
    else:
        torch.addmm(call.bias, call.x, call.weight.values.T, out=call.out)
    add_delta(call.delta())
