"""Adds up the partial sums of a GEMM whose K was split among CTAs, always in the same order."""

import triton
import triton.language as tl

from segment_gemm.runtime.operands import Hint, Matrix, Operand, matrix
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler import split_k
from segment_gemm.scheduler.tiles import ceil_div

from .intrinsics import pdl_launch_dependents, pdl_wait
from .segments import Segments, scan, scan_start

SCAN_WIDTH, MAX_SPLITS = tl.constexpr(split_k.SCAN_WIDTH), tl.constexpr(split_k.MAX_SPLITS)
BLOCK = tl.constexpr(1024)  # columns for one CTA


@triton.jit
def sum_base(
    y: Matrix,
    partial_ptr: tl.tensor,
    segments: Segments,
    N: tl.tensor,
    splits: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    """The grid is (column tiles, rows). It lets the next kernel start at once, to load meanwhile.

    Given `segments`, it leaves out the rows that the GEMM did not write.
    """
    pdl_launch_dependents(PDL)
    row, n = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = n < N
    if segments is not None:
        own, _ = scan(segments, tl.arange(0, SCAN_WIDTH), scan_start(), 1)
        holds = (own.start <= row) & (row < own.end) & (own.first < own.last)
        inside &= tl.max(holds.to(tl.int32)) > 0
    pdl_wait(PDL)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(MAX_SPLITS):
        at = (split * tl.num_programs(1) + row) * N + n
        total += tl.load(partial_ptr + at, inside & (split < splits), 0.0)
    outs = y.ptr + row * y.stride_row + n.to(tl.int64) * y.stride_col
    tl.store(outs, total.to(y.ptr.dtype.element_ty), inside)


def launch(
    program: Program, y: Operand, partial: Operand, splits: int, segments: Segments | None = None
) -> None:
    if splits > 1:
        rows, n = y.shape
        program.announce("sum", "the base GEMM splits K, for more CTAs")
        grid = ceil_div(n, BLOCK.value), rows
        program.launch(sum_base, grid, matrix(y), partial, segments, Hint(n), splits)
