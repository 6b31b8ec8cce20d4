"""Prepares LoRA's second product to be extra K steps of the base GEMM, which then writes y once.

A tile of rows is folded only if they all have one adapter, so that no row meets another's weights.
Its rank must be whole 16-byte chunks, since TMA leaves out what lies past it by starting early.
`expand` takes the other rows afterwards.
"""

import triton
import triton.language as tl

from .common import depend
from .lora_expand import FOLDED_ROWS, Low, summed
from .lora_shrink import Ranks, rank_of
from .operands import VECTOR, Matrix
from .packing import COORDINATES

_VECTOR = tl.constexpr(VECTOR)


@triton.jit
def fold(
    low_ptr: tl.tensor,
    folded_ptr: tl.tensor,
    table: tl.tensor,
    h: Low,
    slots_ptr: tl.tensor,
    ranks: Ranks,
    scales: Matrix,
    T: tl.tensor,
    R: tl.tensor,
    BLOCK_R: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes low[slice, row] = scale * h, the GEMM's table, and folded[tile, slice].

    That is the rank that was folded, or -1 for rows left over. The grid is (row tiles, slices).
    """
    depend(PDL)
    tile, piece = tl.program_id(0), tl.program_id(1)
    rows = tile * FOLDED_ROWS + tl.arange(0, FOLDED_ROWS).to(tl.int64)
    slot = tl.load(slots_ptr + tile * FOLDED_ROWS)
    strangers = tl.max((tl.load(slots_ptr + rows, rows < T, slot) != slot).to(tl.int32))
    rank, scale = tl.where(slot >= 0, rank_of(ranks, piece, slot, R), 0), 1.0
    rank = tl.where((strangers == 0) & (rank % _VECTOR == 0), rank, -1)
    if scales is not None:
        scale = tl.load(scales.ptr + piece * scales.stride_row + slot * scales.stride_col, rank > 0)
    rows = rows[:, None]
    h_rows = h.ptr + piece.to(tl.int64) * h.stride_slice + rows * h.stride_row
    for done in range(0, rank, BLOCK_R):
        r = done + tl.arange(0, BLOCK_R)[None, :]
        low = summed(h, h_rows, rows < T, r, rank, R, True, 0) * scale
        lows = low_ptr + (piece.to(tl.int64) * T + rows) * R + r
        tl.store(lows, low.to(low_ptr.dtype.element_ty), (rows < T) & (r < R))
    tl.store(folded_ptr + tile * tl.num_programs(1) + piece, rank)
    field = tl.arange(0, COORDINATES)  # one problem, of all the rows
    tl.store(table + (1 + tile) * COORDINATES + field, tl.where(field == 1, T, 0), piece == 0)
    tl.store(table + field, tl.where(field == 0, tl.num_programs(0), 0), tile + piece == 0)
