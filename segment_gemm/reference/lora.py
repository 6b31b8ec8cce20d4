"""Twins of the LoRA kernels."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..scheduler.lora import layout
from . import sorting
from .gemm import product


def plan(buffer: Tensor, token_slots: Tensor, capacity: int, slots: int) -> None:
    parts, keys = layout(capacity, slots), sorting.buckets_of(token_slots, slots)
    tables = [
        (buffer.narrow(0, *part).view(-1, 4), height) for height, part in parts.tables.items()
    ]
    sorting.sort(keys, slots, buffer.narrow(0, *parts.order), tables)
    buffer.narrow(0, *parts.slots).fill_(-1)[: len(keys)] = keys


def row_slots(buffer: Tensor, capacity: int, slots: int, rows: int) -> Tensor:
    return buffer.narrow(0, *layout(capacity, slots).slots)[:rows]


def _work(
    slot_of_row: Tensor, slices: int, ranks: Tensor | None, most: int
) -> Iterator[tuple[int, int, Tensor, int]]:
    """(slice, slot, its rows, its rank) wherever there is an adapter."""
    table = None if ranks is None else ranks.expand(slices, -1).tolist()
    for slot in slot_of_row[slot_of_row >= 0].unique().tolist():
        rows = (slot_of_row == slot).nonzero().flatten()
        for piece in range(slices):
            if (rank := most if table is None else min(table[piece][slot], most)) > 0:
                yield piece, slot, rows, rank


def shrink(
    h: Tensor, x: Tensor, a: list[Tensor], slot_of_row: Tensor, ranks: Tensor | None, fill: bool
) -> None:
    if fill:
        h.zero_()
    for piece, slot, rows, rank in _work(slot_of_row, len(a), ranks, h.shape[2]):
        low = product(x[rows], a[piece][slot].flatten(0, -2)[:rank])
        h[piece, rows] = torch.nn.functional.pad(low, (0, h.shape[2] - rank))


def expand(
    y: Tensor,
    h: Tensor,
    b: list[Tensor],
    slot_of_row: Tensor,
    ranks: Tensor | None,
    scales: Tensor | None,
    affine: list[Tensor],
    accumulate: bool,
) -> None:
    slices = y.split([weights.shape[-2] for weights in b], 1)
    for piece, slot, rows, rank in _work(slot_of_row, len(b), ranks, h.shape[2]):
        weights = b[piece][slot].flatten(0, -2)[:, :rank]
        result = product(h[piece, rows, :rank].to(weights.dtype), weights)
        if scales is not None:
            result *= scales.expand(len(b), -1)[piece, slot]
        if accumulate:
            result += slices[piece][rows]
        if affine:
            result = result * affine[piece][slot, 0] + affine[piece][slot, 1]
        slices[piece][rows] = result.to(y.dtype)
