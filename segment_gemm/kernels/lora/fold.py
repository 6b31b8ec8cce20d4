"""Prepares LoRA's second product to be extra K steps of the base GEMM, which then writes y once.

A tile of rows is folded only if they all have one adapter, so that no row meets another's weights.
Its rank must be whole 16-byte chunks, since TMA leaves out what lies past it by starting early.
In fp16, `scale * h` must also stay within the range of normal numbers. `expand` takes the other
rows afterwards, and scales them in fp32.
"""

import triton
import triton.language as tl

from segment_gemm.kernels.common.intrinsics import pdl_wait_and_launch
from segment_gemm.kernels.common.packing import COORDINATES
from segment_gemm.runtime.operands import VECTOR, Matrix

from .expand import FOLDED_ROWS, LoraH, summed
from .shrink import Ranks, rank_of

_VECTOR = tl.constexpr(VECTOR)
FP16_MAX, FP16_MIN_NORMAL = tl.constexpr(65504.0), tl.constexpr(2.0**-14)


@triton.jit
def fold(
    lora_h_ptr: tl.tensor,
    folded_ptr: tl.tensor,
    table: tl.tensor,
    h: LoraH,
    slots_ptr: tl.tensor,
    ranks: Ranks,
    scales: Matrix,
    T: tl.tensor,
    R: tl.tensor,
    BLOCK_R: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes lora_h[slice, row] = scale * h, the GEMM's table, and folded[tile, slice].

    That is the rank that was folded, or -1 for rows left over. The grid is (row tiles, slices).
    """
    pdl_wait_and_launch(PDL)
    tile, slice_id = tl.program_id(0), tl.program_id(1)
    rows = tile * FOLDED_ROWS + tl.arange(0, FOLDED_ROWS).to(tl.int64)
    slot = tl.load(slots_ptr + tile * FOLDED_ROWS)
    mixed = tl.max((tl.load(slots_ptr + rows, rows < T, slot) != slot).to(tl.int32))
    rank, scale = tl.where(slot >= 0, rank_of(ranks, slice_id, slot, R), 0), 1.0
    rank = tl.where((mixed == 0) & (rank % _VECTOR == 0), rank, -1)
    if scales is not None:
        scale = tl.load(
            scales.ptr + slice_id * scales.stride_row + slot * scales.stride_col, rank > 0
        )
    rows = rows[:, None]
    h_rows = h.ptr + slice_id.to(tl.int64) * h.stride_slice + rows * h.stride_row
    IS_FP16: tl.constexpr = lora_h_ptr.dtype.element_ty == tl.float16
    if IS_FP16:
        largest = tl.zeros((FOLDED_ROWS,), tl.float32)
    for done in range(0, rank, BLOCK_R):
        r = done + tl.arange(0, BLOCK_R)[None, :]
        lora_h = summed(h, h_rows, rows < T, r, rank, R, True, 0) * scale
        outs = lora_h_ptr + (slice_id.to(tl.int64) * T + rows) * R + r
        tl.store(outs, lora_h.to(lora_h_ptr.dtype.element_ty), (rows < T) & (r < R))
        if IS_FP16:
            largest = tl.maximum(largest, tl.max(tl.abs(lora_h), 1))
    if IS_FP16:
        underflows = (largest > 0) & (largest < FP16_MIN_NORMAL)
        rank = tl.where(tl.max(((largest > FP16_MAX) | underflows).to(tl.int32)) > 0, -1, rank)
    tl.store(folded_ptr + tile * tl.num_programs(1) + slice_id, rank)
    field = tl.arange(0, COORDINATES)  # one problem, of all the rows
    tl.store(table + (1 + tile) * COORDINATES + field, tl.where(field == 1, T, 0), slice_id == 0)
    tl.store(table + field, tl.where(field == 0, tl.num_programs(0), 0), tile + slice_id == 0)
