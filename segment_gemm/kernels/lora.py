"""Turns the LoRA calls into launches."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton

from .. import devices
from ..scheduler import lora as scheduler
from . import lora_expand, lora_shrink, sorting
from .operands import VECTOR, Hint, Matrix, Operand, bank, integers, matrix
from .program import ALL_REGISTERS, Program

MOST_BLOCKS = 65535  # on a grid's second or third axis; the kernels stride over what is left


class Planned(NamedTuple):
    """A plan's buffer, seen from a call of `rows` rows."""

    buffer: Operand
    capacity: int
    slots: int
    rows: int

    @property
    def layout(self) -> scheduler.Layout:
        return scheduler.layout(self.capacity, self.slots)

    @property
    def labels(self) -> Operand:
        """Each row's slot, or -1."""
        return self.buffer.narrow(0, *self.layout.slots)

    def tiles(self, height: int) -> tuple[tuple[Operand, Operand], int]:
        """The table and the order, and how many blocks to spread the tiles over."""
        parts = (
            self.buffer.narrow(0, *part) for part in (self.layout.tables[height], self.layout.order)
        )
        return (next(parts), next(parts)), min(
            scheduler.most_tiles(self.rows, self.slots, height), MOST_BLOCKS
        )


def plan(
    program: Program, buffer: Operand, token_slots: Operand, capacity: int, slots: int
) -> None:
    layout = scheduler.layout(capacity, slots)
    tables = [(buffer.narrow(0, *part), height) for height, part in layout.tables.items()]
    order, labels = buffer.narrow(0, *layout.order), buffer.narrow(0, *layout.slots)
    sorting.sort(program, sorting.keys_of(token_slots, slots), order, labels, tables, places=False)


def _by_slice(values: Operand) -> Operand:
    """[slices, slots] from that or from [slots]."""
    return (
        values
        if values.shape[1:]
        else replace(values, shape=(1, *values.shape), strides=(0, *values.strides))
    )


def ranks_of(ranks: Operand | None, first: int = 0) -> lora_shrink.Ranks | None:
    if ranks is None:
        return None
    words = integers(_by_slice(ranks).narrow(0, first, 1))
    return lora_shrink.Ranks(words, words.ptr.strides[0])


def scales_of(scales: Operand | None) -> Matrix | None:
    return Matrix(replace(scales, aligned=False), *_by_slice(scales).strides) if scales else None


def low_of(h: Operand) -> lora_expand.Low:
    """`h` is [slices, T, R], or its partial sums."""
    split = len(h.shape) == 4
    *outer, stride_row, stride_rank = (0,) * (not split) + h.strides
    # These strides grow with the rows, so they are specialised on only where that cannot show.
    outer = [Hint(stride) if stride_row % VECTOR == 0 else stride for stride in outer]
    return lora_expand.Low(
        h, outer[0], outer[1], Hint(stride_row), Hint(stride_rank), h.shape[0] if split else 1
    )


def stack(weights: Operand) -> Operand:
    """Without the unit axis of vLLM's [slots, 1, rows, columns]."""
    shape, strides = weights.shape, weights.strides
    return replace(weights, shape=(shape[0], *shape[-2:]), strides=(strides[0], *strides[-2:]))


def shrink_work(
    parts: Operand,
    x: Operand,
    a: list[Operand],
    planned: Planned,
    ranks: Operand | None,
    choice: scheduler.Shrink,
    first: int = 0,
) -> tuple[tuple[int, int, int], lora_shrink.Shrink, dict[str, Any]]:
    """The grid and the arguments of `lora_shrink.shrink_block`, for slices `a` from `first`."""
    (rows, k), rank, tile = x.shape, a[0].shape[-2], choice.tile
    tables, blocks = planned.tiles(tile.m)
    banks, mine = tuple(bank(stack(weights)) for weights in a), parts.narrow(1, first, len(a))
    sizes = rows, Hint(k), Hint(rank), choice.steps, parts.shape[1]
    constants = {
        "BLOCK_M": tile.m,
        "BLOCK_N": tile.n,
        "BLOCK_K": tile.k,
        "SWAP": tile.swap,
        "SLICES": tile.slices,
        "GRAIN": VECTOR if rank % VECTOR == 0 else 1,
        "ALIGNED": all(stack(weights).is_vectorizable() for weights in a),
        "PRECISION": devices.precision(x.dtype),
    }
    work = lora_shrink.Shrink(mine, matrix(x), banks, *tables, ranks_of(ranks, first), *sizes)
    return (choice.columns, choice.parts, blocks), work, constants


def launch_shrink(
    program: Program,
    parts: Operand | None,
    x: Operand,
    a: list[Operand],
    planned: Planned,
    ranks: Operand | None,
    y_width: int = 0,
) -> Operand:
    """Returns `parts`, which is scratch if none is given. `y_width` is that of `add_delta`'s y."""
    (rows, k), rank, size, device = x.shape, a[0].shape[-2], x.dtype.itemsize, program.device
    choice = scheduler.shrink(rows, planned.slots, k, rank, len(a), size, device, y_width)
    parts = parts or program.scratch(torch.float32, choice.parts, len(a), rows, rank)
    together = len({weights.strides[-1] for weights in a}) == 1  # else a tile cannot span slices
    for first, group in enumerate([a] if together else [[weights] for weights in a]):
        grid, work, constants = shrink_work(parts, x, group, planned, ranks, choice, first)
        program.launch(
            lora_shrink.shrink,
            grid,
            work,
            **constants,
            STREAM_X=choice.tile.stages == 1,
            warps=choice.tile.warps,
            stages=choice.tile.stages,
            registers=None if device.reads_in_place and size == 2 else ALL_REGISTERS,
        )
    return parts


def launch_expand(
    program: Program,
    y: Operand,
    h: Operand,
    b: list[Operand],
    planned: Planned,
    ranks: Operand | None,
    scales: Operand | None,
    affine: list[Operand],
    accumulate: bool,
    folded: Operand | None = None,
) -> None:
    rows, rank, widths = y.shape[0], h.shape[-1], [weights.shape[-2] for weights in b]
    choice = scheduler.expand(
        rows, planned.slots, sum(widths), rank, b[0].dtype.itemsize, program.device
    )
    tile, split = choice.tile, len(h.shape) == 4
    tables, blocks = planned.tiles(tile.m)
    first, spans = not program.launches, sum(triton.cdiv(n, choice.steps * tile.n) for n in widths)
    if folded:  # there is usually nothing left, which one wave of blocks finds out soonest
        first, blocks = True, min(blocks, max(2 * program.device.sms // spans, 1))
    program.launch(
        lora_expand.expand,
        (spans, blocks),
        matrix(y),
        low_of(h),
        tuple(bank(stack(weights)) for weights in b),
        tuple(map(Hint, widths)),
        tuple(map(bank, affine)) or None,
        *tables,
        ranks_of(ranks),
        scales_of(scales),
        folded,
        rows,
        Hint(rank),
        choice.steps,
        BLOCK_M=tile.m,
        BLOCK_N=tile.n,
        BLOCK_R=tile.k,
        SWAP=tile.swap,
        DEEP=rank > tile.k,
        PARTS=choice.unrolled_parts if split else 1,
        ACCUMULATE=accumulate,
        FIRST=first,
        PRECISION=devices.precision(b[0].dtype),
        warps=tile.warps,
        registers=ALL_REGISTERS if ranks or (tile.warps, tile.k) == (4, 16) else None,
    )


def add_delta(
    program: Program,
    y: Operand,
    x: Operand,
    a: list[Operand],
    b: list[Operand],
    buffer: Operand,
    ranks: Operand | None,
    scales: Operand | None,
    affine: list[Operand],
    capacity: int,
    slots: int,
) -> None:
    planned = Planned(buffer, capacity, slots, x.shape[0])
    parts = launch_shrink(program, None, x, a, planned, ranks, y.shape[1])
    launch_expand(program, y, parts, b, planned, ranks, scales, affine, True)


def shrink(
    program: Program,
    h: Operand,
    x: Operand,
    a: list[Operand],
    buffer: Operand,
    ranks: Operand | None,
    capacity: int,
    slots: int,
    fill: bool,
) -> None:
    """Into `h` [slices, T, R], or [parts, slices, T, R] to leave the sum to `expand`."""
    planned = Planned(buffer, capacity, slots, x.shape[0])
    parts = launch_shrink(program, h if len(h.shape) == 4 else None, x, a, planned, ranks)
    if parts is not h:
        count, slices, rows, rank = parts.shape
        program.launch(
            lora_shrink.sum_parts,
            (triton.cdiv(rows, 16), triton.cdiv(rank, 32), slices),
            Matrix(h, *h.strides[1:]),
            h.strides[0],
            parts,
            planned.labels,
            ranks_of(ranks),
            rows,
            rank,
            count,
            int(fill),
            BLOCK_M=16,
            BLOCK_R=32,
        )


def expand(
    program: Program,
    y: Operand,
    h: Operand,
    b: list[Operand],
    buffer: Operand,
    ranks: Operand | None,
    scales: Operand | None,
    affine: list[Operand],
    capacity: int,
    slots: int,
    accumulate: bool,
) -> None:
    planned = Planned(buffer, capacity, slots, y.shape[0])
    launch_expand(program, y, h, b, planned, ranks, scales, affine, accumulate)
