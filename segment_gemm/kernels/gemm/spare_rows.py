"""Zeroes the rows past each count in a new output of the masked layout, and no others."""

import triton
import triton.language as tl

from segment_gemm.kernels.common.intrinsics import load_integers, pdl_wait_and_launch
from segment_gemm.runtime import calls
from segment_gemm.runtime.operands import Bank, Hint, Integers, Operand, bank, integers
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler.tiles import ceil_div

ROWS, COLUMNS = 8, 512  # that a CTA stores at once


@triton.jit
def zero_spare_rows(
    out: Bank,
    counts: Integers,
    M: tl.tensor,
    N: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`out` is indexed [weight, row, column]. A CTA takes BLOCK_M rows of one weight."""
    pdl_wait_and_launch(PDL)
    row_tiles = tl.cdiv(M, BLOCK_M)
    weight, first = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles * BLOCK_M
    count = load_integers(counts, weight, weight >= 0)
    if first + BLOCK_M > count:
        m = first + tl.arange(0, BLOCK_M)[:, None]
        rows = out.ptr + weight.to(tl.int64) * out.stride_weight + m.to(tl.int64) * out.stride_n
        for col in range(0, N, BLOCK_N):
            n = col + tl.arange(0, BLOCK_N)[None, :]
            tl.store(rows + n.to(tl.int64) * out.stride_k, 0.0, (m >= count) & (m < M) & (n < N))


def launch(program: Program, call: calls.MaskedGemm[Operand]) -> None:
    count, height, n = call.out.shape
    args = bank(call.out), integers(call.counts), height, Hint(n)
    grid = (count * ceil_div(height, ROWS),)
    program.launch(zero_spare_rows, grid, *args, BLOCK_M=ROWS, BLOCK_N=COLUMNS)
