"""The GEMM whose groups divide K, which is the weights' gradient of a segment GEMM.

One CTA computes a tile of a group, and sums over all of that group's K itself. So there are no
atomics, and an empty group's result is zero. Large results go to the Gluon kernel.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from segment_gemm.kernels.common import tma
from segment_gemm.kernels.common.intrinsics import load_integers, pdl_wait_and_launch
from segment_gemm.kernels.common.mainloop import pointer_product
from segment_gemm.kernels.common.segments import swizzle_tile
from segment_gemm.runtime import calls
from segment_gemm.runtime.operands import Bank, Hint, Integers, Operand, bank, integers, matrix
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler import gemm as scheduler
from segment_gemm.scheduler.menus import GemmProblem
from segment_gemm.scheduler.tiles import ceil_div


@triton.jit
def _bounds(ends: Integers, group: tl.tensor, depth: tl.tensor, WIDTH: tl.constexpr) -> Any:
    """Clamped to [0, depth] and made non-decreasing, like every other call's offsets."""
    lanes = tl.arange(0, WIDTH)
    before = tl.zeros_like(lanes)
    for base in range(0, group, WIDTH):
        before = tl.maximum(before, load_integers(ends, base + lanes, base + lanes < group))
    start = tl.minimum(tl.max(before), depth)
    return start, tl.minimum(tl.maximum(load_integers(ends, group, group >= 0), start), depth)


@triton.jit
def list_groups(
    table: tl.tensor, ends: Integers, K: tl.tensor, WIDTH: tl.constexpr, PDL: tl.constexpr
) -> None:
    """The Gluon kernel's table: a counter at zero, then each group's start and end."""
    pdl_wait_and_launch(PDL)
    group = tl.program_id(0)
    start, end = _bounds(ends, group, K, WIDTH)
    tl.store(table + 2 * group + 2, start)
    tl.store(table + 2 * group + 3, end)
    tl.store(table, 0, group == 0)


@triton.jit
def ragged_k_gemm(
    out: Bank,
    a: tl.core.base_value,
    b: tl.core.base_value,
    ends: Integers,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out[group] = a[its rows].T @ b[its rows], for `a` [K, M] and `b` [K, N].

    They are ragged descriptors with TMA, and otherwise each a `Matrix`.
    """
    pdl_wait_and_launch(PDL)
    row_tiles, col_tiles = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    group = tl.program_id(0) // (row_tiles * col_tiles)
    row, col = swizzle_tile(tl.program_id(0), group * row_tiles, M, col_tiles, BLOCK_M)
    m = (row + tl.arange(0, BLOCK_M)).to(tl.int64)
    n = (col * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)
    start, end = _bounds(ends, group, K, WIDTH)
    if TMA:  # the descriptors give zeros past `end`
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(start, end, BLOCK_K):
            left = a.load(tma.ragged_at(k, end, row)).reshape(BLOCK_K, BLOCK_M)
            right = b.load(tma.ragged_at(k, end, col * BLOCK_N)).reshape(BLOCK_K, BLOCK_N)
            acc = tl.dot(left.T, right, acc)
    else:
        acc = pointer_product(
            a.ptr + start.to(tl.int64) * a.stride_row + m * a.stride_col,
            m < M,
            a.stride_row,
            b.ptr + start.to(tl.int64) * b.stride_row + n * b.stride_col,
            n < N,
            b.stride_row,
            end - start,
            BLOCK_K,
            SWAP_AB=False,
            PRECISION=PRECISION,
        )
    outs = out.ptr + group.to(tl.int64) * out.stride_weight
    outs += m[:, None] * out.stride_n + n * out.stride_k
    tl.store(outs, acc.to(out.ptr.dtype.element_ty), (m < M)[:, None] & (n < N))


def launch(program: Program, call: calls.RaggedK[Operand]) -> None:
    if not all(call.out.shape):
        return
    (groups, m, n), a, b = call.out.shape, call.a, call.b
    no_tma = tma.why_not("mat_a.T", a) or tma.why_not("mat_b", b)
    rows = call.out.as_rows() if groups * m < tma.RAGGED_ROWS.value else None
    no_store = tma.why_not_stored("out", rows) if rows else "out is not one matrix of rows"
    problem = GemmProblem(b.shape[0], groups, n, m, call.format, no_tma, no_store)
    tile = scheduler.ragged_k_tile(problem, program.device, program.path)
    if rows and tile.kernel == "gluon":
        from segment_gemm.kernels.hopper import ragged_k

        table, width = program.scratch(torch.int32, 1 + groups, 2), program.device.scan_width
        program.launch(list_groups, (groups,), table, integers(call.offs), b.shape[0], WIDTH=width)
        return ragged_k.launch(program, rows, a, b, table, tile)
    by_tma = tile.kernel == "tma"
    program.launch(
        ragged_k_gemm,
        (groups * ceil_div(m, tile.m) * ceil_div(n, tile.n),),
        bank(call.out),
        tma.ragged(a, tile.k, tile.m) if by_tma else matrix(a),
        tma.ragged(b, tile.k, tile.n) if by_tma else matrix(b),
        integers(call.offs),
        Hint(m),
        Hint(n),
        b.shape[0],
        BLOCK_M=tile.m,
        BLOCK_N=tile.n,
        BLOCK_K=tile.k,
        TMA=by_tma,
        WIDTH=program.device.scan_width,
        PRECISION=program.precision(b.dtype),
        warps=tile.warps,
        stages=tile.stages,
    )
