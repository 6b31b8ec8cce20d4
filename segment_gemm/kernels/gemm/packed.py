"""The segment GEMM on 4-bit weights, for every path."""

import triton
import triton.language as tl

from segment_gemm.kernels.common import packing
from segment_gemm.kernels.common.dequantize import banks, loop_of, packed_product
from segment_gemm.kernels.common.intrinsics import pdl_wait_and_launch
from segment_gemm.kernels.common.segments import (
    Segments,
    filler,
    owner,
    scan,
    scan_start,
    swizzle_tile,
)
from segment_gemm.runtime import calls
from segment_gemm.runtime.operands import Bank, Hint, Matrix, Operand, matrix
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler.tiles import Tile


@triton.jit
def packed_gemm(
    out: Matrix,
    x: Matrix,
    words: Bank,
    scales: Bank,
    tiles: tl.core.base_value,
    N: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SCAN_WIDTH: tl.constexpr,
    LOOP: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`tiles` is the table of coordinates or, with a SCAN_WIDTH, the `Segments` themselves."""
    pdl_wait_and_launch(PDL)
    tile, col_tiles = tl.program_id(0), tl.cdiv(N, BLOCK_N)
    if SCAN_WIDTH:
        problems, _ = scan(tiles, tl.arange(0, SCAN_WIDTH), scan_start(), BLOCK_M)
        start, end, weight, first = owner(problems, tile // col_tiles)
        active = start < end
    else:
        active = tile < tl.load(tiles) * col_tiles
        start, end, weight, first = packing.coordinates_of(tiles, tile // col_tiles)
    if active:
        row, col = swizzle_tile(tile, first, end - start, col_tiles, BLOCK_M)
        m = (start + row + tl.arange(0, BLOCK_M)).to(tl.int64)
        n = col * BLOCK_N + tl.arange(0, BLOCK_N)
        live = m < end
        if weight >= 0:
            acc = packed_product(x, m, live, words, scales, weight, n, n < N, LOOP, PRECISION)
        else:
            acc = filler(weight).broadcast_to(BLOCK_M, BLOCK_N)
        outs = out.ptr + m[:, None] * out.stride_row + n.to(tl.int64) * out.stride_col
        tl.store(outs, acc.to(out.ptr.dtype.element_ty), live[:, None] & (n < N))


def launch(
    program: Program,
    call: calls.SegmentGemm[Operand],
    segments: Segments,
    tile: Tile,
    ctas: int,
) -> None:
    if tile.kernel == "gluon":
        from segment_gemm.kernels.hopper.packed import kernel

        table = packing.pack(program, segments, tile.m)
        return kernel.launch(program, call.out, call.x, call.weights, table, tile)
    program.launch(
        packed_gemm,
        (ctas,),
        matrix(call.out),
        matrix(call.x),
        *banks(call.weights),
        segments if tile.scan_width else packing.pack(program, segments, tile.m),
        Hint(call.out.shape[1]),
        BLOCK_M=tile.m,
        BLOCK_N=tile.n,
        SCAN_WIDTH=tile.scan_width,
        LOOP=loop_of(call.weights, tile, program.device),
        PRECISION=program.precision(call.x.dtype),
        warps=tile.warps,
        stages=tile.stages,
    )
