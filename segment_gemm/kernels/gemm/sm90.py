"""The TMA kernel in Triton, for the tiles that are too small for the Gluon kernel."""

import triton
import triton.language as tl

from segment_gemm.kernels.common import packing, tma
from segment_gemm.kernels.common.intrinsics import pdl_wait_and_launch
from segment_gemm.kernels.common.mainloop import tma_product
from segment_gemm.kernels.common.product import Product
from segment_gemm.kernels.common.scales import Scales, by_channel
from segment_gemm.kernels.common.segments import (
    Segments,
    filler,
    owner,
    scan,
    scan_start,
    swizzle_tile,
)
from segment_gemm.runtime import l2_hints
from segment_gemm.runtime.operands import Hint, Operand, matrix
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler.tiles import Tile


@triton.jit
def tma_gemm(
    x_desc: tl.tensor_descriptor,
    w_desc: tl.tensor_descriptor,
    out: tl.core.base_value,
    tiles: tl.core.base_value,
    scales: Scales,
    N: tl.tensor,
    K: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SWAP_AB: tl.constexpr,
    SCAN_WIDTH: tl.constexpr,
    K_MAJOR: tl.constexpr,
    TMA_STORE: tl.constexpr,
    FLATTEN: tl.constexpr,
    K_SLICES: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`tiles` is the packed table or, with a SCAN_WIDTH, the `Segments` themselves.

    `out` is a ragged descriptor with TMA_STORE, and a `Matrix` without.
    """
    pdl_wait_and_launch(PDL)
    if SCAN_WIDTH:
        problems, carry = scan(tiles, tl.arange(0, SCAN_WIDTH), scan_start(), BLOCK_M)
        row_tiles = carry.tiles
    else:
        row_tiles = tl.load(tiles)
    col_tiles = tl.cdiv(N, BLOCK_N)
    total = row_tiles * col_tiles
    for tile in tl.range(tl.program_id(0), total, tl.num_programs(0), flatten=FLATTEN):
        if SCAN_WIDTH:
            start, end, weight, first = owner(problems, tile // col_tiles)
        else:
            start, end, weight, first = packing.coordinates_of(tiles, tile // col_tiles)
        row, col = swizzle_tile(tile, first, end - start, col_tiles, BLOCK_M)
        row, col = start + row, col * BLOCK_N
        if BLOCK_M <= 64:
            l2_hints.evict_first(end - start <= BLOCK_M, PDL)
        if BLOCK_M == 64 and BLOCK_N <= 64:  # many rows by a thin weight
            l2_hints.evict_first(col_tiles == 1, PDL, l2_hints.ROWS)
        # A negative weight is outside the descriptor, so nothing is read for it.
        m, n = row + tl.arange(0, BLOCK_M), col + tl.arange(0, BLOCK_N)
        acc = tma_product(
            x_desc, row, end, w_desc, weight, col, K, K_MAJOR, SWAP_AB, 0, scales, K_SLICES, STAGES
        )
        if scales is not None:
            acc = by_channel(acc, scales, n, n < N, weight)
        acc = tl.where(weight >= 0, acc, filler(weight))
        if TMA_STORE:
            result = acc.to(out.dtype).reshape(1, 1, BLOCK_M, BLOCK_N)
            out.store(tma.ragged_at(row, end, col), result)
        else:
            outs = (
                out.ptr + m.to(tl.int64)[:, None] * out.stride_row + n.to(tl.int64) * out.stride_col
            )
            tl.store(outs, acc.to(out.ptr.dtype.element_ty), (m < end)[:, None] & (n < N))


def launch(
    program: Program,
    product: Product,
    tiles: Segments | Operand,
    tile: Tile,
    ctas: int,
) -> None:
    out, x, w, scales = product.out, product.x, product.w, product.scales
    # A swapped tile has too few rows to repay a descriptor.
    tma_store = not tile.swap_ab and not tma.why_not_stored("out", out)
    program.launch(
        tma_gemm,
        (ctas,),
        tma.ragged(x, tile.m, tile.k),
        tma.weights(w, tile.n, tile.k),
        tma.ragged(out, tile.m, tile.n) if tma_store else matrix(out),
        tiles,
        scales,
        Hint(w.shape[1]),
        w.shape[2],
        BLOCK_M=tile.m,
        BLOCK_N=tile.n,
        SWAP_AB=tile.swap_ab,
        SCAN_WIDTH=tile.scan_width,
        K_MAJOR=w.is_row_major(),
        TMA_STORE=tma_store,
        FLATTEN=bool(tile.per_sm) and tma_store,  # other stores need the stages' memory
        K_SLICES=tile.k_slices,
        STAGES=tile.stages if scales else None,
        warps=tile.warps,
        stages=tile.stages,
    )
