"""Turns an expert for each row into segments, one for each run of equal indices.

Padding gets no tiles in the GEMM, where they would upset the balance of a static schedule. A kernel
of its own writes its zeros.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from segment_gemm.kernels.common.intrinsics import (
    load_integers,
    pdl_launch_dependents,
    pdl_wait,
    pdl_wait_and_launch,
)
from segment_gemm.kernels.common.segments import BAD_WEIGHT, NO_WEIGHT
from segment_gemm.runtime import calls
from segment_gemm.runtime.operands import Hint, Integers, Matrix, Operand, integers, matrix
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler.tiles import ceil_div

ROWS_AT_ONCE, WARPS = 1024, 8
MAX_CHUNKS = 128  # of rows, each with a CTA
ZEROED_COLUMNS = 2048  # at once
ZEROING_CTAS = 8  # on each SM


@triton.jit
def _starts(indices: Integers, row: tl.tensor, end: tl.tensor) -> Any:
    """Whether each row starts a run, and its index."""
    index = load_integers(indices, row, row < end)
    before = load_integers(indices, row - 1, (row > 0) & (row < end))
    return (row < end) & ((row == 0) | (index != before)), index


@triton.jit
def count_runs(
    counts_ptr: tl.tensor,
    indices: Integers,
    rows: tl.tensor,
    span: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """How many runs start in each chunk of `span` rows."""
    pdl_wait_and_launch(PDL)
    first, found = tl.program_id(0) * span, tl.zeros((BLOCK,), tl.int32)
    end = first + tl.minimum(span, rows - first)
    for base in range(first, end, BLOCK):
        found += _starts(indices, base + tl.arange(0, BLOCK), end)[0].to(tl.int32)
    tl.store(counts_ptr + tl.program_id(0), tl.sum(found))


@triton.jit
def find_runs(
    indptr_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    indices: Integers,
    rows: tl.tensor,
    span: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
    AFTER_COUNT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Fills `count` segments. The last takes any runs that are left over, as bad ones."""
    if AFTER_COUNT:  # `count_runs` has waited for earlier calls, so `zero_rows` may start at once
        pdl_launch_dependents(PDL)
        pdl_wait(PDL)
    else:
        pdl_wait_and_launch(PDL)
    chunk, chunks, lanes = tl.program_id(0), tl.arange(0, CHUNKS), tl.arange(0, BLOCK)
    found = tl.sum(tl.load(counts_ptr + chunks, chunks < chunk, 0))
    end = chunk * span + tl.minimum(span, rows - chunk * span)
    for base in range(chunk * span, end, BLOCK):
        starts, index = _starts(indices, base + lanes, end)
        run = found + tl.cumsum(starts.to(tl.int32), 0) - 1
        kept = starts & (run < count)
        tl.store(indptr_ptr + run, base + lanes, kept)
        tl.store(weights_ptr + run, tl.where(run < count - 1, index, BAD_WEIGHT), kept)
        found += tl.sum(starts.to(tl.int32))
    if end == rows:  # the other segments are empty
        for first in range(tl.minimum(found, count), count + 1, BLOCK):
            tl.store(indptr_ptr + first + lanes, rows, first + lanes <= count)
            tl.store(weights_ptr + first + lanes, NO_WEIGHT, first + lanes < count)


@triton.jit
def zero_rows(
    out: Matrix,
    indices: Integers,
    rows: tl.tensor,
    N: tl.tensor,
    early: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """It runs beside the search for runs. The CTAs take rows in turn, as padding comes in runs."""
    if early:
        pdl_launch_dependents(PDL)
    cta, ctas, columns = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK_N)
    for base in range(cta, rows, BLOCK_M * ctas):
        own = base + tl.arange(0, BLOCK_M) * ctas
        padding = tl.where(load_integers(indices, own, own < rows) == NO_WEIGHT, own, rows)
        row = tl.min(padding)
        while row < rows:
            start = out.ptr + row.to(tl.int64) * out.stride_row
            for col in range(0, N, BLOCK_N):
                n = (col + columns).to(tl.int64)
                tl.store(start + n * out.stride_col, 0.0, n < N)
            row = tl.min(tl.where(padding > row, padding, rows))
    pdl_wait(PDL)


def as_segments(
    program: Program, call: calls.ContiguousGemm[Operand]
) -> calls.SegmentGemm[Operand]:
    count = call.max_runs + 1
    indptr, weights = program.scratch(torch.int32, count + 1), program.scratch(torch.int32, count)
    rows, indices = call.x.shape[0], integers(call.m_indices)
    block = program.device.scan_width if program.device.interpreted else ROWS_AT_ONCE
    span = ceil_div(rows, MAX_CHUNKS * block) * block
    chunks, counts = ceil_div(rows, span), program.scratch(torch.int32, MAX_CHUNKS)
    if counted := bool(chunks > 1):  # no run comes after those of the last chunk
        program.launch(
            count_runs, (chunks - 1,), counts, indices, rows, span, BLOCK=block, warps=WARPS
        )
    program.launch(
        find_runs,
        (chunks,),
        indptr,
        weights,
        counts,
        indices,
        rows,
        span,
        count,
        BLOCK=block,
        CHUNKS=MAX_CHUNKS,
        AFTER_COUNT=counted,
        warps=WARPS,
    )
    return call.segments(indptr, weights)


def zero_padding(program: Program, call: calls.ContiguousGemm[Operand], lockstep: bool) -> None:
    """A next kernel that runs in `lockstep` is not started early: see `pdl_wait_and_launch`."""
    rows, n = call.out.shape
    program.launch(
        zero_rows,
        (min(rows, ZEROING_CTAS * program.device.sms),),
        matrix(call.out),
        integers(call.m_indices),
        rows,
        Hint(n),
        int(not lockstep),
        BLOCK_M=32,
        BLOCK_N=ZEROED_COLUMNS,
    )
