"""A few rows by a thin weight, where only latency counts: a CTA takes part of one row.

Finding a row's segment takes one reduction instead of the scans that a tile needs, and the product
runs in registers, with no tensor cores.
"""

import triton
import triton.language as tl

from segment_gemm.kernels.common.intrinsics import load_integers, pdl_wait_and_launch
from segment_gemm.kernels.common.product import Product
from segment_gemm.kernels.common.segments import Segments, filler, weight_of
from segment_gemm.runtime.operands import Bank, Hint, Matrix, bank, matrix
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler.tiles import Tile, ceil_div


@triton.jit
def _segment_of(segments: Segments, row: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The first offset past `row` ends its segment, whatever the others are. -1 if it has none."""
    segment = tl.arange(0, WIDTH) - 1
    at = segment + 1 - segments.implicit_zero
    ends = load_integers(segments.offsets, at, (at >= 0) & (segment < segments.count))
    past = ends > row
    if segments.lengths != 0:
        past = tl.cumsum(ends.to(tl.int64), 0) > row
    found = tl.min(tl.where(past, segment, WIDTH))
    return tl.where(found < segments.count, found, -1)


@triton.jit
def rowwise_gemm(
    x: Matrix,
    w: Bank,
    out: Matrix,
    segments: Segments,
    N: tl.tensor,
    K: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (column tiles, rows)."""
    row, n = tl.program_id(1), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N).to(tl.int64)
    k = tl.arange(0, BLOCK_K).to(tl.int64)[None, :]
    x_ptrs = x.ptr + row.to(tl.int64) * x.stride_row + k * x.stride_col
    w_ptrs = w.ptr + n[:, None] * w.stride_n + k * w.stride_k
    pdl_wait_and_launch(PDL)
    segment = _segment_of(segments, row, WIDTH)
    weight = weight_of(segments, segment, segment >= 0)
    w_ptrs += weight.to(tl.int64) * w.stride_weight
    acc = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    for done in range(0, tl.where(weight >= 0, K, 0), BLOCK_K):
        inside, at = k < K - done, tl.cast(done, tl.int64)
        values = tl.load(x_ptrs + at * x.stride_col, inside, 0.0).to(tl.float32)
        acc += values * tl.load(w_ptrs + at * w.stride_k, (n < N)[:, None] & inside, 0.0)
    result = (tl.sum(acc, 1) + filler(weight)).to(out.ptr.dtype.element_ty)
    outs = out.ptr + row.to(tl.int64) * out.stride_row + n * out.stride_col
    tl.store(outs, result, (n < N) & ((segment >= 0) | (segments.fill != 0)))


def launch(program: Program, product: Product, segments: Segments, tile: Tile) -> None:
    out, x, w = product.out, product.x, product.w
    program.launch(
        rowwise_gemm,
        (ceil_div(w.shape[1], tile.n), out.shape[0]),
        matrix(x),
        bank(w),
        matrix(out),
        segments,
        Hint(w.shape[1]),
        Hint(w.shape[2]),
        BLOCK_N=tile.n,
        BLOCK_K=tile.k,
        WIDTH=tile.scan_width,
        warps=tile.warps,
    )
