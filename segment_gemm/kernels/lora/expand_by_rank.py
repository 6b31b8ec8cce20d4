"""`expand` for a B that is stored with the rank first, in a time that follows each adapter's rank.

In that layout an adapter's own ranks are whole rows of its slot, so the padding is never fetched.
Adapters of several ranks make uneven work. Each CTA therefore takes one small tile, and the GPU's
own scheduler evens them out.
"""

import triton
import triton.language as tl

from segment_gemm.kernels.common.adapters import Ranks, rank_of, scale_of
from segment_gemm.kernels.common.intrinsics import pdl_launch_dependents, pdl_wait
from segment_gemm.kernels.common.packing import coordinates_of
from segment_gemm.runtime.operands import Matrix

from .expand import LoraH, pick, slice_of, summed
from .shrink import rows_of


@triton.jit
def expand_by_rank(
    y: Matrix,
    h: LoraH,
    b: tl.tuple,
    widths: tl.tuple,
    affine: tl.tuple,
    table: tl.tensor,
    order_ptr: tl.tensor,
    ranks: Ranks,
    scales: Matrix,
    T: tl.tensor,
    R: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
    SPLITS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    WAIT_FIRST: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (column tiles of all slices, row tiles). Tiles are held as [column, row].

    Unless it must WAIT_FIRST, it reads the plan and the first ranks of B before it waits.
    """
    RANKED: tl.constexpr = ranks is not None
    DTYPE: tl.constexpr = b[0].ptr.dtype.element_ty
    if WAIT_FIRST:
        pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    tile, r = tl.program_id(1), tl.arange(0, BLOCK_R)
    count, entry = tl.load(table), coordinates_of(table, tile)
    if tile < count:
        span, slice_id, offset, width = slice_of(widths, tl.program_id(0), BLOCK_N)
        b_base, stride_slot, stride_n, stride_r = pick(b, slice_id)
        slot = entry.weight.to(tl.int64)
        rows, live = rows_of(order_ptr, entry, tile, T, BLOCK_M)
        rank = rank_of(ranks, slice_id, slot, R)
        rows, live = rows[None, :], live[None, :]
        n = span * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
        inside = n < width
        b_ptrs = b_base + slot * stride_slot + n.to(tl.int64) * stride_n
        b_ptrs += r[None, :].to(tl.int64) * stride_r
        w = tl.load(b_ptrs, inside & (r[None, :] < rank), 0.0)
        pdl_wait(PDL)
        y_ptrs = y.ptr + rows * y.stride_row + (offset + n).to(tl.int64) * y.stride_col
        old = tl.load(y_ptrs, live & inside, 0.0) if ACCUMULATE else 0.0
        h_rows = h.ptr + tl.cast(slice_id, tl.int64) * h.stride_slice + rows * h.stride_row
        lora_h = summed(h, h_rows, live, r[:, None], rank, R, RANKED, SPLITS)
        acc = tl.dot(w, lora_h.to(DTYPE))
        for done in tl.range(BLOCK_R, rank, BLOCK_R, num_stages=1):
            b_ptrs += tl.cast(stride_r, tl.int64) * BLOCK_R
            w = tl.load(b_ptrs, inside & (r[None, :] + done < rank), 0.0)
            lora_h = summed(h, h_rows, live, r[:, None] + done, rank, R, RANKED, SPLITS)
            acc = tl.dot(w, lora_h.to(DTYPE), acc)
        acc = tl.fma(acc, scale_of(scales, slice_id, slot), old)
        if affine is not None:
            base, stride_pair, stride_term, stride_col = pick(affine, slice_id)
            gains = base + slot * stride_pair + n * stride_col
            acc = acc * tl.load(gains, inside) + tl.load(gains + stride_term, inside)
        tl.store(y_ptrs, acc.to(y.ptr.dtype.element_ty), live & inside & (rank > 0))
    pdl_wait(PDL)  # a CTA with no work must not let the next call overtake shrink
