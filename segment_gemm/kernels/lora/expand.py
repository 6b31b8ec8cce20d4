"""LoRA's second product, y += scale * h @ B[slot].T, for all slices at once."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from segment_gemm.kernels.common.intrinsics import pdl_launch_dependents, pdl_wait
from segment_gemm.kernels.common.packing import coordinates_of
from segment_gemm.runtime.operands import VECTOR, Matrix
from segment_gemm.scheduler.menus import GLUON_TILE

from .shrink import Ranks, rank_of, rows_of

_VECTOR = tl.constexpr(VECTOR)
FOLDED_ROWS = tl.constexpr(GLUON_TILE.m)


class LoraH(NamedTuple):
    """h as partial sums, indexed [split, slice, row, rank]."""

    ptr: Any
    stride_split: Any
    stride_slice: Any
    stride_row: Any
    stride_rank: Any
    splits: Any


@triton.jit
def _pick(options: tl.tuple, which: tl.tensor) -> Any:
    """options[which] of a tuple of equal tuples."""
    picked = ()  # type: tuple[Any, ...]
    for field in tl.static_range(len(options[0])):
        value = options[0][field]
        for i in tl.static_range(1, len(options)):
            value = tl.where(which == i, options[i][field], value)
        picked += (value,)
    return picked


@triton.jit
def _slice_of(widths: tl.tuple, span: tl.tensor, columns: tl.tensor) -> Any:
    """Of a span of `columns`: its number within its slice, and the slice's number, start, width."""
    slice_id, offset, width = 0, 0, tl.cast(widths[0], tl.int32)
    for i in tl.static_range(1, len(widths)):
        spans = tl.cdiv(width, columns)
        past = span >= spans
        span, slice_id = tl.where(past, span - spans, span), tl.where(past, i, slice_id)
        offset, width = tl.where(past, offset + width, offset), tl.where(past, widths[i], width)
    return span, slice_id, offset, width


@triton.jit
def _load_ranked(
    ptrs: tl.tensor,
    mask: tl.tensor,
    r: tl.tensor,
    rank: tl.tensor,
    R: tl.tensor,
    RANKED: tl.constexpr,
) -> tl.tensor:
    """Whole vectors up to the rank. What the last one holds past it is for `_trimmed` to drop."""
    if RANKED:
        mask &= r < tl.cdiv(rank, _VECTOR) * _VECTOR
    return tl.load(ptrs, mask & (r < R), 0.0)


@triton.jit
def _trimmed(tile: tl.tensor, r: tl.tensor, rank: tl.tensor, RANKED: tl.constexpr) -> tl.tensor:
    return tl.where(r < rank, tile, tl.zeros_like(tile)) if RANKED else tile


@triton.jit
def summed(
    h: LoraH,
    h_rows: tl.tensor,
    live: tl.tensor,
    r: tl.tensor,
    rank: tl.tensor,
    R: tl.tensor,
    RANKED: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """The sum of h's partial sums, always in the same order."""
    ptrs = h_rows + r.to(tl.int64) * h.stride_rank
    total = _load_ranked(ptrs, live, r, rank, R, RANKED).to(tl.float32)
    if SPLITS:  # independent loads, which share one latency but take registers
        for split in tl.static_range(1, SPLITS):
            ptrs += h.stride_split
            total += _load_ranked(ptrs, live & (split < h.splits), r, rank, R, RANKED)
    else:
        for _ in range(1, h.splits):
            ptrs += h.stride_split
            total += _load_ranked(ptrs, live, r, rank, R, RANKED)
    return _trimmed(total, r, rank, RANKED)


@triton.jit
def expand(
    y: Matrix,
    h: LoraH,
    b: tl.tuple,
    widths: tl.tuple,
    affine: tl.tuple,
    table: tl.tensor,
    order_ptr: tl.tensor,
    ranks: Ranks,
    scales: Matrix,
    folded_ptr: tl.tensor,
    T: tl.tensor,
    R: tl.tensor,
    steps: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
    SWAP_AB: tl.constexpr,
    DEEP: tl.constexpr,
    SPLITS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    WAIT_FIRST: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (spans of `steps` column tiles, row tiles). A span lies within one slice.

    Unless it must WAIT_FIRST, it reads the plan and B before it waits for shrink.
    DEEP says that R is more than BLOCK_R. After `fold`, it takes only the rows left over.
    """
    RANKED: tl.constexpr = ranks is not None
    DTYPE: tl.constexpr = b[0].ptr.dtype.element_ty
    if WAIT_FIRST:
        pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    tile = tl.program_id(1)
    count, entry = tl.load(table), coordinates_of(table, tile)
    if folded_ptr is not None:
        marks, least = tl.cdiv(T, FOLDED_ROWS) * len(b), tl.zeros((256,), tl.int32)
        for seen in range(0, marks, 256):
            some = seen + tl.arange(0, 256)
            least = tl.minimum(least, tl.load(folded_ptr + some, some < marks, 0))
        count = tl.where(tl.min(least) < 0, count, 0)

    span, slice_id, offset, width = _slice_of(widths, tl.program_id(0), steps * BLOCK_N)
    lo = span * steps * BLOCK_N
    hi = tl.minimum(lo + steps * BLOCK_N, width)
    b_base, stride_slot, stride_n, stride_r = _pick(b, slice_id)
    # Tiles are held as the product takes them: [row, column], or its transpose with SWAP_AB.
    r, n = tl.arange(0, BLOCK_R), tl.arange(0, BLOCK_N)
    r_h, r_b = (r[:, None], r[None, :]) if SWAP_AB else (r[None, :], r[:, None])
    n = n[:, None] if SWAP_AB else n[None, :]

    while tile < count:
        slot = entry.weight.to(tl.int64)
        rows, live = rows_of(order_ptr, entry, tile, T, BLOCK_M)
        rank, scale = rank_of(ranks, slice_id, slot, R), 1.0
        if folded_ptr is not None:
            live &= tl.load(folded_ptr + rows // FOLDED_ROWS * len(b) + slice_id, live, 0) < 0
            rank *= tl.max(live.to(tl.int32))
        rows, live = (rows[None, :], live[None, :]) if SWAP_AB else (rows[:, None], live[:, None])
        if scales is not None:
            scale = tl.load(scales.ptr + slice_id * scales.stride_row + slot * scales.stride_col)
        if rank > 0:
            b_ptr = b_base + slot * stride_slot
            b_ptrs = b_ptr + n.to(tl.int64) * stride_n + r_b.to(tl.int64) * stride_r
            w = _load_ranked(b_ptrs + lo.to(tl.int64) * stride_n, n < hi - lo, r_b, rank, R, RANKED)
            pdl_wait(PDL)
            y_ptrs = y.ptr + rows * y.stride_row + (offset + n).to(tl.int64) * y.stride_col
            old = (
                tl.load(y_ptrs + lo.to(tl.int64) * y.stride_col, live & (n < hi - lo), 0.0)
                if ACCUMULATE
                else 0.0
            )
            h_rows = h.ptr + tl.cast(slice_id, tl.int64) * h.stride_slice + rows * h.stride_row
            lora_h = summed(h, h_rows, live, r_h, rank, R, RANKED, SPLITS).to(DTYPE)
            for col in range(lo, hi, BLOCK_N):
                # The next step's loads are issued before this step's product.
                at, inside, more = tl.cast(col, tl.int64), n < hi - col, n < hi - col - BLOCK_N
                b_next = b_ptrs + (at + BLOCK_N) * stride_n
                y_next = y_ptrs + (at + BLOCK_N) * y.stride_col
                w_next = _load_ranked(b_next, more, r_b, rank, R, RANKED)
                old_next = tl.load(y_next, live & more, 0.0) if ACCUMULATE else 0.0
                acc = _product(lora_h, _trimmed(w, r_b, rank, RANKED), None, SWAP_AB, PRECISION)
                if DEEP:
                    for done in range(BLOCK_R, rank, BLOCK_R):
                        further = b_ptrs + (at * stride_n + tl.cast(stride_r, tl.int64) * done)
                        w_more = _load_ranked(further, inside, r_b + done, rank, R, RANKED)
                        w_more = _trimmed(w_more, r_b + done, rank, RANKED)
                        lora_h_more = summed(h, h_rows, live, r_h + done, rank, R, RANKED, SPLITS)
                        acc = _product(lora_h_more.to(DTYPE), w_more, acc, SWAP_AB, PRECISION)
                acc = acc * scale + old
                if affine is not None:
                    base, stride_pair, stride_term, stride_col = _pick(affine, slice_id)
                    gains = base + slot * stride_pair + (col + n) * stride_col
                    acc = acc * tl.load(gains, inside) + tl.load(gains + stride_term, inside)
                tl.store(y_ptrs + at * y.stride_col, acc.to(y.ptr.dtype.element_ty), live & inside)
                w, old = w_next, old_next
        tile += tl.num_programs(1)
        entry = coordinates_of(table, tl.minimum(tile, count - 1))
    pdl_wait(PDL)  # a CTA with no work must not let the next call overtake shrink


@triton.jit
def _product(
    lora_h: tl.tensor, w: tl.tensor, acc: tl.tensor, SWAP_AB: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    if SWAP_AB:
        return tl.dot(w, lora_h, acc, input_precision=PRECISION)
    else:
        return tl.dot(lora_h, w, acc, input_precision=PRECISION)
