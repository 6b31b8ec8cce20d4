"""What runs before and after the Gluon kernel when that adds LoRA's second product to its tiles."""

import triton
import triton.language as tl

from segment_gemm.kernels.common.adapters import Ranks, rank_of
from segment_gemm.kernels.common.intrinsics import pdl_wait_and_launch
from segment_gemm.kernels.common.packing import coordinates_of
from segment_gemm.runtime.operands import Matrix
from segment_gemm.scheduler.lora import MAX_SPLITS

from .expand import LoraH, pick, slice_of, summed
from .shrink import rows_of

SPLITS = tl.constexpr(MAX_SPLITS)


@triton.jit
def add_splits(
    lora_h_ptr: tl.tensor,
    counter_ptr: tl.tensor,
    h: LoraH,
    T: tl.tensor,
    R: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Adds up lora_h[slice, row], and zeroes any counter from which the next kernel draws tiles.

    The grid is (row tiles, slices). What shrink left unwritten is added too, and never used.
    """
    pdl_wait_and_launch(PDL)
    first, slice_id = tl.program_id(0) * BLOCK_M, tl.program_id(1).to(tl.int64)
    rows = first + tl.arange(0, BLOCK_M).to(tl.int64)[:, None]
    h_rows = h.ptr + slice_id * h.stride_slice + rows * h.stride_row
    for done in range(0, R, BLOCK_R):
        r = done + tl.arange(0, BLOCK_R)[None, :]
        lora_h = summed(h, h_rows, rows < T, r, R, R, False, SPLITS)
        outs = lora_h_ptr + (slice_id * T + rows) * R + r
        tl.store(outs, lora_h.to(lora_h_ptr.dtype.element_ty), (rows < T) & (r < R))
    if counter_ptr is not None:
        tl.store(counter_ptr, 0, first + slice_id == 0)


@triton.jit
def rescale(
    y: Matrix,
    affine: tl.tuple,
    widths: tl.tuple,
    table: tl.tensor,
    order_ptr: tl.tensor,
    ranks: Ranks,
    T: tl.tensor,
    R: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """y = y * gain + bias. The grid is (spans of columns, row tiles).

    A graph must be ready for adapters with such terms, but few have any. So a CTA leaves y alone
    if its gains are all 1 and its biases all 0.
    """
    pdl_wait_and_launch(PDL)
    span, slice_id, offset, width = slice_of(widths, tl.program_id(0), SPAN)
    base, stride_slot, stride_term, stride_col = pick(affine, slice_id)
    for tile in range(tl.program_id(1), tl.load(table), tl.num_programs(1)):
        entry = coordinates_of(table, tile)
        terms = base + entry.weight.to(tl.int64) * stride_slot
        every = (span * SPAN + tl.arange(0, SPAN)).to(tl.int64)
        gains = tl.load(terms + every * stride_col, every < width, 1.0)
        biases = tl.load(terms + every * stride_col + stride_term, every < width, 0.0)
        changes = tl.max(((gains != 1.0) | (biases != 0.0)).to(tl.int32)) > 0
        if changes & (rank_of(ranks, slice_id, entry.weight, R) > 0):
            rows, live = rows_of(order_ptr, entry, tile, T, BLOCK_M)
            for col in range(span * SPAN, tl.minimum(span * SPAN + SPAN, width), BLOCK_N):
                n = col + tl.arange(0, BLOCK_N).to(tl.int64)[None, :]
                gain = tl.load(terms + n * stride_col, n < width)
                bias = tl.load(terms + n * stride_col + stride_term, n < width)
                ptrs = y.ptr + rows[:, None] * y.stride_row + (offset + n) * y.stride_col
                inside = live[:, None] & (n < width)
                scaled = tl.load(ptrs, inside) * gain + bias
                tl.store(ptrs, scaled.to(y.ptr.dtype.element_ty), inside)
