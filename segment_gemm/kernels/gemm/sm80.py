"""The pointer kernel: sm80's path, and every path's for operands that TMA cannot address."""

from dataclasses import replace
from typing import Any

import triton
import triton.language as tl

from segment_gemm.kernels.common import packing
from segment_gemm.kernels.common.intrinsics import pdl_wait_and_launch
from segment_gemm.kernels.common.mainloop import pointer_product
from segment_gemm.kernels.common.product import Product
from segment_gemm.kernels.common.scales import Scales, by_channel, sides
from segment_gemm.kernels.common.segments import (
    Segments,
    bounds_of,
    filler,
    owner,
    scan,
    scan_start,
    swizzle_tile,
)
from segment_gemm.runtime.operands import VECTOR, Bank, Hint, Matrix, Operand, bank, matrix
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler.gemm import finds_tiles_directly
from segment_gemm.scheduler.tiles import Tile, ceil_div

_VECTOR = tl.constexpr(VECTOR)
X_ALIGNED, W_ALIGNED, OUT_ALIGNED = tl.constexpr(1), tl.constexpr(2), tl.constexpr(4)  # bit flags


@triton.jit
def _unpacked(address: tl.tensor, lead: tl.tensor, like: tl.tensor, ALIGNED: tl.constexpr) -> Any:
    """A pointer and a leading dimension from the table, with the alignment that it cannot hold."""
    ptr = address.to(like.dtype)
    if ALIGNED:
        ptr = tl.multiple_of(ptr, 16)
        WHOLE: tl.constexpr = 2 * _VECTOR if like.dtype.element_ty.is_fp8() else _VECTOR
        lead = lead // WHOLE * WHOLE
    return ptr, lead


@triton.jit
def _find(
    segments: Segments,
    row_tile: tl.tensor,
    direct: tl.tensor,
    BLOCK_M: tl.constexpr,
    WIDTH: tl.constexpr,
) -> Any:
    """(start, end, weight, first) of a row tile's problem, which is empty if there is none.

    If `direct` is the number of segments, their first tiles come first, and need no scan.
    """
    lanes = tl.arange(0, WIDTH)
    if direct is None:
        start, end, weight, first = owner(scan(segments, lanes, scan_start(), BLOCK_M)[0], row_tile)
    elif row_tile < direct:
        start, end, weight = bounds_of(segments, row_tile, WIDTH)
        end, first = tl.minimum(end, start + BLOCK_M), row_tile
    else:
        problems, _ = scan(segments, lanes, scan_start(), BLOCK_M, tl.where(direct > 0, BLOCK_M, 0))
        start, end, weight, first = owner(problems, row_tile - direct)
        first += direct
    return start, end, weight, first


@triton.jit
def pointer_gemm(
    x: Matrix,
    w: Bank,
    out: Matrix,
    tiles: tl.core.base_value,
    scales: Scales,
    directory: tl.tensor,
    strides_ptr: tl.tensor,
    direct: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP_AB: tl.constexpr,
    K_SLICES: tl.constexpr,
    SCAN_WIDTH: tl.constexpr,
    K_MAJOR: tl.constexpr,
    ALIGNED: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`tiles` is the packed table or, with a SCAN_WIDTH, the `Segments` themselves.

    Listed weights have a `directory`, and `strides_ptr` too if each has strides of its own.
    """
    pdl_wait_and_launch(PDL)
    tile, col_tiles = tl.program_id(0), tl.cdiv(N, BLOCK_N)
    if SCAN_WIDTH:
        start, end, weight, first = _find(tiles, tile // col_tiles, direct, BLOCK_M, SCAN_WIDTH)
        active = start < end
    else:
        active = tile < tl.load(tiles).to(tl.int32) * col_tiles
    if active:
        if SCAN_WIDTH:
            entry = packing.addresses(start, end, weight, first, x, w, out, directory, K_MAJOR)
        else:
            entry = packing.addresses_of(tiles, tile // col_tiles)
        rows, weight = entry.rows.to(tl.int32), entry.weight.to(tl.int32)
        usable = weight >= 0
        x_ptr, ld_x = _unpacked(entry.x, entry.ld_x, x.ptr, X_ALIGNED & ALIGNED)
        w_ptr, ld_w = _unpacked(entry.w, entry.ld_w, w.ptr, W_ALIGNED & ALIGNED)
        out_ptr, ld_out = _unpacked(entry.out, entry.ld_out, out.ptr, OUT_ALIGNED & ALIGNED)
        row, col = swizzle_tile(tile, entry.first.to(tl.int32), rows, col_tiles, BLOCK_M)
        m, n = row + tl.arange(0, BLOCK_M), col * BLOCK_N + tl.arange(0, BLOCK_N)
        if strides_ptr is None:
            stride_n, stride_k = ld_w if K_MAJOR else w.stride_n, w.stride_k if K_MAJOR else ld_w
        else:
            stride_n = tl.load(strides_ptr + 2 * weight, usable, 0)
            stride_k = tl.load(strides_ptr + 2 * weight + 1, usable, 0)
        acc = pointer_product(
            x_ptr + m * ld_x,
            (m < rows) & usable,
            x.stride_col,
            w_ptr + n.to(tl.int64) * stride_n,
            (n < N) & usable,
            stride_k,
            K * usable.to(tl.int32),
            BLOCK_K,
            SWAP_AB,
            K_SLICES,
            PRECISION,
            None,
            None if scales is None else sides(scales, entry.start + m, m < rows, n, n < N, weight),
        )
        if scales is not None:
            acc = by_channel(acc, scales, n, n < N, weight)
        acc = tl.where(usable, acc, filler(weight))
        outs = out_ptr + m[:, None] * ld_out + n.to(tl.int64) * out.stride_col
        tl.store(outs, acc.to(out.ptr.dtype.element_ty), (m < rows)[:, None] & (n < N))


def launch(
    program: Program,
    product: Product,
    segments: Segments,
    tile: Tile,
    ctas: int,
) -> None:
    out, x, w, scales, listed = product
    k_major, directory, strides = w.is_row_major(), listed.table if listed else None, None
    if listed and listed.mixed:
        strides = replace(listed.table.narrow(0, w.shape[0], 2 * w.shape[0]), aligned=False)
    operands = matrix(x), bank(w), matrix(out)
    tiles: Segments | Operand = segments
    if not tile.scan_width:
        tiles = packing.pack(program, segments, tile.m, operands, k_major, directory)
    direct = None
    if tile.direct and tile.scan_width:
        direct, from_offsets = 0, not (segments.lengths or segments.pitch)
        if from_offsets and finds_tiles_directly(segments.rows, segments.count, program.device):
            direct, scanned = segments.count, segments.rows // tile.m + 2 * segments.fill
            ctas = (direct + scanned) * ceil_div(w.shape[1], tile.n)
    flags = (X_ALIGNED, x), (W_ALIGNED, w.as_stored()), (OUT_ALIGNED, out)
    program.launch(
        pointer_gemm,
        (ctas,),
        *operands,
        tiles,
        scales,
        directory,
        strides,
        direct,
        Hint(w.shape[1]),
        Hint(w.shape[2]),
        BLOCK_M=tile.m,
        BLOCK_N=tile.n,
        BLOCK_K=tile.k,
        SWAP_AB=tile.swap_ab,
        K_SLICES=tile.k_slices,
        SCAN_WIDTH=tile.scan_width,
        K_MAJOR=k_major,
        ALIGNED=sum(flag.value for flag, operand in flags if operand.is_vectorizable()),
        PRECISION=program.precision(x.dtype),
        warps=tile.warps,
        stages=tile.stages,
    )
