"""Turns an expert for each row into segments: one for each run of equal indices."""

import torch
import triton
import triton.language as tl

from segment_gemm.kernels.common.intrinsics import load_integers, pdl_wait_and_launch
from segment_gemm.kernels.common.segments import BAD_WEIGHT, NO_WEIGHT
from segment_gemm.runtime import calls
from segment_gemm.runtime.operands import Integers, Operand, integers
from segment_gemm.runtime.program import Program

ROWS_AT_ONCE, WARPS = 4096, 16


@triton.jit
def find_runs(
    indptr_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    indices: Integers,
    rows: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One CTA fills `count` segments. The last takes any runs that are left over, as bad ones."""
    pdl_wait_and_launch(PDL)
    lanes, found = tl.arange(0, BLOCK), 0 * rows
    for base in range(0, rows, BLOCK):
        row = base + lanes
        index = load_integers(indices, row, row < rows)
        before = load_integers(indices, row - 1, (row > 0) & (row < rows))
        starts = (row < rows) & ((row == 0) | (index != before))
        run = found + tl.cumsum(starts.to(tl.int32), 0) - 1
        kept = starts & (run < count)
        tl.store(indptr_ptr + run, row, kept)
        tl.store(weights_ptr + run, tl.where(run < count - 1, index, BAD_WEIGHT), kept)
        found += tl.sum(starts.to(tl.int32))
    for first in range(tl.minimum(found, count), count + 1, BLOCK):  # the rest are empty
        tl.store(indptr_ptr + first + lanes, rows, first + lanes <= count)
        tl.store(weights_ptr + first + lanes, NO_WEIGHT, first + lanes < count)


def as_segments(
    program: Program, call: calls.ContiguousGemm[Operand]
) -> calls.SegmentGemm[Operand]:
    count = call.max_runs + 1
    indptr, weights = program.scratch(torch.int32, count + 1), program.scratch(torch.int32, count)
    program.launch(
        find_runs,
        (1,),
        indptr,
        weights,
        integers(call.m_indices),
        call.x.shape[0],
        count,
        BLOCK=program.device.scan_width if program.device.interpreted else ROWS_AT_ONCE,
        warps=WARPS,
    )
    return call.segments(indptr, weights)
