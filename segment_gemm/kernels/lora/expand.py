"""LoRA's second product, y += scale * h @ B[slot].T, for all slices at once."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from segment_gemm.kernels.common.adapters import Ranks, load_ranked, rank_of, scale_of, trimmed
from segment_gemm.kernels.common.intrinsics import pdl_launch_dependents, pdl_wait
from segment_gemm.kernels.common.packing import coordinates_of
from segment_gemm.runtime.operands import Matrix

from .shrink import rows_of


class LoraH(NamedTuple):
    """h as partial sums, indexed [split, slice, row, rank]."""

    ptr: Any
    stride_split: Any
    stride_slice: Any
    stride_row: Any
    stride_rank: Any
    splits: Any


@triton.jit
def pick(options: tl.tuple, which: tl.tensor) -> Any:
    """options[which] of a tuple of equal tuples."""
    picked = ()  # type: tuple[Any, ...]
    for field in tl.static_range(len(options[0])):
        value = options[0][field]
        for i in tl.static_range(1, len(options)):
            value = tl.where(which == i, options[i][field], value)
        picked += (value,)
    return picked


@triton.jit
def slice_of(widths: tl.tuple, span: tl.tensor, columns: tl.tensor) -> Any:
    """Of a span of `columns`: its number within its slice, and the slice's number, start, width."""
    slice_id, offset, width = 0, 0, tl.cast(widths[0], tl.int32)
    for i in tl.static_range(1, len(widths)):
        spans = tl.cdiv(width, columns)
        past = span >= spans
        span, slice_id = tl.where(past, span - spans, span), tl.where(past, i, slice_id)
        offset, width = tl.where(past, offset + width, offset), tl.where(past, widths[i], width)
    return span, slice_id, offset, width


@triton.jit
def spans_of(widths: tl.tuple, row_tiles: tl.tensor, BLOCK_N: tl.constexpr) -> Any:
    """The column tiles in a span, and the spans across a row tile.

    Only the device knows how many row tiles there are. If they are few, each CTA gets one item.
    Otherwise it gets several, which even out.
    """
    ctas, tiles, spans = tl.num_programs(0), 0, 0
    for i in tl.static_range(len(widths)):
        tiles += tl.cdiv(tl.cast(widths[i], tl.int32), BLOCK_N)
    wanted = tl.where(4 * row_tiles <= ctas, ctas, 4 * ctas) // tl.maximum(row_tiles, 1)
    steps = tl.cdiv(tiles, tl.maximum(wanted, 1))
    if len(widths) > 1:  # each slice but the last may end in a short span
        steps = tl.where(steps > 1, tl.cdiv(tiles, tl.maximum(wanted + 1 - len(widths), 1)), 1)
    for i in tl.static_range(len(widths)):
        spans += tl.cdiv(tl.cast(widths[i], tl.int32), steps * BLOCK_N)
    return steps, spans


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
    total = load_ranked(ptrs, live, r, rank, R, RANKED).to(tl.float32)
    if SPLITS:  # independent loads, which share one latency but take registers
        for split in tl.static_range(1, SPLITS):
            ptrs += h.stride_split
            total += load_ranked(ptrs, live & (split < h.splits), r, rank, R, RANKED)
    else:
        for _ in range(1, h.splits):
            ptrs += h.stride_split
            total += load_ranked(ptrs, live, r, rank, R, RANKED)
    return trimmed(total, r, rank, RANKED)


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
    T: tl.tensor,
    R: tl.tensor,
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
    """A persistent kernel. Its items are a row tile by a span of columns, within one slice.

    Unless it must WAIT_FIRST, it reads the plan and B before it waits for shrink.
    DEEP says that R is more than BLOCK_R.
    """
    RANKED: tl.constexpr = ranks is not None
    DTYPE: tl.constexpr = b[0].ptr.dtype.element_ty
    CROWDED: tl.constexpr = BLOCK_M * BLOCK_N * BLOCK_R >= 2**19  # no registers for two tiles of B
    if WAIT_FIRST:
        pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    count = tl.load(table)
    steps, spans = spans_of(widths, count, BLOCK_N)
    # Tiles are held as the product takes them: [row, column], or its transpose with SWAP_AB.
    r, columns = tl.arange(0, BLOCK_R), tl.arange(0, BLOCK_N)
    r_h, r_b = (r[:, None], r[None, :]) if SWAP_AB else (r[None, :], r[:, None])
    columns = columns[:, None] if SWAP_AB else columns[None, :]

    for item in range(tl.program_id(0), count * spans, tl.num_programs(0)):
        tile = item // spans
        entry = coordinates_of(table, tile)
        span, slice_id, offset, width = slice_of(widths, item % spans, steps * BLOCK_N)
        lo = span * steps * BLOCK_N
        hi = tl.minimum(lo + steps * BLOCK_N, width)
        b_base, stride_slot, stride_n, stride_r = pick(b, slice_id)
        slot = entry.weight.to(tl.int64)
        rows, live = rows_of(order_ptr, entry, tile, T, BLOCK_M)
        rank, scale = rank_of(ranks, slice_id, slot, R), scale_of(scales, slice_id, slot)
        rows, live = (rows[None, :], live[None, :]) if SWAP_AB else (rows[:, None], live[:, None])
        if rank > 0:
            n = lo + columns  # of the item, or the compiler keeps every offset in a register
            b_ptrs = b_base + slot * stride_slot + n.to(tl.int64) * stride_n
            b_ptrs += r_b.to(tl.int64) * stride_r
            w = load_ranked(b_ptrs, columns < hi - lo, r_b, rank, R, RANKED)
            pdl_wait(PDL)
            y_ptrs = y.ptr + rows * y.stride_row + (offset + n).to(tl.int64) * y.stride_col
            old = tl.load(y_ptrs, live & (columns < hi - lo), 0.0) if ACCUMULATE else 0.0
            h_rows = h.ptr + tl.cast(slice_id, tl.int64) * h.stride_slice + rows * h.stride_row
            lora_h = summed(h, h_rows, live, r_h, rank, R, RANKED, SPLITS).to(DTYPE)
            for col in range(0, hi - lo, BLOCK_N):
                w = trimmed(w, r_b, rank, RANKED)
                # The next step's loads are issued before this step's product.
                left = hi - lo - col
                at, inside, more = tl.cast(col, tl.int64), columns < left, columns < left - BLOCK_N
                b_next = b_ptrs + (at + BLOCK_N) * stride_n
                y_next = y_ptrs + (at + BLOCK_N) * y.stride_col
                if not CROWDED:
                    w_next = load_ranked(b_next, more, r_b, rank, R, RANKED)
                old_next = tl.load(y_next, live & more, 0.0) if ACCUMULATE else 0.0
                acc = _product(lora_h, w, None, SWAP_AB, PRECISION)
                if CROWDED:
                    w_next = load_ranked(b_next, more, r_b, rank, R, RANKED)
                if DEEP:
                    for done in range(BLOCK_R, rank, BLOCK_R):
                        further = b_ptrs + (at * stride_n + tl.cast(stride_r, tl.int64) * done)
                        w_more = load_ranked(further, inside, r_b + done, rank, R, RANKED)
                        w_more = trimmed(w_more, r_b + done, rank, RANKED)
                        lora_h_more = summed(h, h_rows, live, r_h + done, rank, R, RANKED, SPLITS)
                        acc = _product(lora_h_more.to(DTYPE), w_more, acc, SWAP_AB, PRECISION)
                # Given a plain sum, Triton may start the product from `old`, and round otherwise.
                acc = tl.fma(acc, scale, old)
                if affine is not None:
                    base, stride_pair, stride_term, stride_col = pick(affine, slice_id)
                    gains = base + slot * stride_pair + (col + n) * stride_col
                    acc = acc * tl.load(gains, inside) + tl.load(gains + stride_term, inside)
                tl.store(y_ptrs + at * y.stride_col, acc.to(y.ptr.dtype.element_ty), live & inside)
                w, old = w_next, old_next
    pdl_wait(PDL)  # a CTA with no work must not let the next call overtake shrink


@triton.jit
def _product(
    lora_h: tl.tensor, w: tl.tensor, acc: tl.tensor, SWAP_AB: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    if SWAP_AB:
        return tl.dot(w, lora_h, acc, input_precision=PRECISION)
    else:
        return tl.dot(lora_h, w, acc, input_precision=PRECISION)
