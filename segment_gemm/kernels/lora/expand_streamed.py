"""`expand` for a wide y, where the speed at which B and y stream through memory decides.

A CTA takes one row tile and a span of columns, and pipelines its loads along them. The loop is
compiled once for each power of two of the rank, so that no adapter pays for its slot's padding.
Every step is equally wide. Memory's latency then sets the pace, whatever the rank, and equal spans
end together.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from segment_gemm.kernels.common.adapters import Ranks, load_ranked, rank_of, scale_of, trimmed
from segment_gemm.kernels.common.intrinsics import pdl_launch_dependents, pdl_wait
from segment_gemm.kernels.common.packing import coordinates_of
from segment_gemm.runtime.operands import Matrix

from .expand import LoraH, pick, slice_of, spans_of, summed
from .shrink import rows_of


class Span(NamedTuple):
    """Some rows of one slot, by the columns [lo, hi) of one slice."""

    y: Matrix  # its `ptr` has an entry for each row, at the slice's first column
    h_rows: Any
    live: Any
    b: Matrix  # indexed [rank, column]
    rank: Any
    scale: Any
    lo: Any
    hi: Any


@triton.jit
def _stream(
    span: Span,
    h: LoraH,
    affine: Matrix,
    R: tl.tensor,
    DEPTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    SPLITS: tl.constexpr,
    RANKED: tl.constexpr,
    RANK_FIRST: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    y, b, rank = span.y, span.b, span.rank
    r, r_h = tl.arange(0, DEPTH)[:, None], tl.arange(0, DEPTH)[None, :]
    b_rows = b.ptr + r.to(tl.int64) * b.stride_row
    lora_h = summed(h, span.h_rows, span.live, r_h, rank, R, RANKED, SPLITS)
    lora_h = lora_h.to(b.ptr.dtype.element_ty)
    for col in tl.range(span.lo, span.hi, BLOCK_N, num_stages=STAGES):
        n = col + tl.arange(0, BLOCK_N)[None, :]
        inside, b_ptrs = n < span.hi, b_rows + n.to(tl.int64) * b.stride_col
        y_ptrs = y.ptr + n.to(tl.int64) * y.stride_col
        if RANK_FIRST:
            w = tl.load(b_ptrs, inside & (r < rank), 0.0)
        else:
            w = trimmed(load_ranked(b_ptrs, inside, r, rank, R, RANKED), r, rank, RANKED)
        old = tl.load(y_ptrs, span.live & inside, 0.0) if ACCUMULATE else 0.0
        acc = tl.fma(tl.dot(lora_h, w), span.scale, old)
        if affine is not None:
            gains = affine.ptr + n * affine.stride_col
            acc = acc * tl.load(gains, inside) + tl.load(gains + affine.stride_row, inside)
        tl.store(y_ptrs, acc.to(y.ptr.dtype.element_ty), span.live & inside)


@triton.jit
def expand_streamed(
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
    DEPTHS: tl.constexpr,
    STAGES: tl.constexpr,
    RANK_FIRST: tl.constexpr,
    SPLITS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    WAIT_FIRST: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A persistent kernel, for ranks of up to 16, 32 and so on, DEPTHS in all.

    Unless it must WAIT_FIRST, it reads the plan before it waits.
    """
    if WAIT_FIRST:
        pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    count = tl.load(table)
    steps, spans = spans_of(widths, count, BLOCK_N)
    # Hoisted out of this loop, the addresses of all the inner ones would spill.
    for item in tl.range(tl.program_id(0), count * spans, tl.num_programs(0), disable_licm=True):
        tile = item % count  # so that an adapter's row tiles read the same B at the same time
        entry = coordinates_of(table, tile)
        nth, slice_id, offset, width = slice_of(widths, item // count, steps * BLOCK_N)
        b_base, stride_slot, stride_n, stride_r = pick(b, slice_id)
        slot, lo = entry.weight.to(tl.int64), nth * steps * BLOCK_N
        rows, live = rows_of(order_ptr, entry, tile, T, BLOCK_M)
        y_rows = y.ptr + rows[:, None] * y.stride_row + tl.cast(offset, tl.int64) * y.stride_col
        span = Span(
            Matrix(y_rows, y.stride_row, y.stride_col),
            h.ptr + tl.cast(slice_id, tl.int64) * h.stride_slice + rows[:, None] * h.stride_row,
            live[:, None],
            Matrix(b_base + slot * stride_slot, stride_r, stride_n),
            rank_of(ranks, slice_id, slot, R),
            scale_of(scales, slice_id, slot),
            lo,
            tl.minimum(lo + steps * BLOCK_N, width),
        )
        if affine is not None:
            base, stride_pair, stride_term, stride_col = pick(affine, slice_id)
        pdl_wait(PDL)
        for doubled in tl.static_range(DEPTHS):
            if (span.rank > (8 << doubled) * (doubled > 0)) & (span.rank <= 16 << doubled):
                _stream(
                    span,
                    h,
                    None
                    if affine is None
                    else Matrix(base + slot * stride_pair, stride_term, stride_col),
                    R,
                    16 << doubled,
                    BLOCK_N // 2 if 16 << doubled > 64 else BLOCK_N,
                    STAGES,
                    SPLITS,
                    ranks is not None,
                    RANK_FIRST,
                    ACCUMULATE,
                )
    pdl_wait(PDL)  # a CTA with no work must not let the next call overtake shrink
