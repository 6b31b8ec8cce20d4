"""The padding mapping as tensors: padded offsets, and the padded row of each real row."""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from segment_gemm.kernels.common.intrinsics import pdl_wait_and_launch
from segment_gemm.kernels.common.segments import Segments, describe, scan, scan_start
from segment_gemm.runtime import calls
from segment_gemm.runtime.operands import Operand
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler.tiles import ceil_div

BLOCK = 1024


@triton.jit
def pad_offsets(
    padded_ptr: tl.tensor,
    clamped_ptr: tl.tensor,
    segments: Segments,
    multiple: tl.tensor,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait_and_launch(PDL)
    carry = scan_start()
    for base in range(0, segments.count + 1, WIDTH):
        at = base + tl.arange(0, WIDTH)
        problems, carry = scan(segments, at, carry, multiple)
        tl.store(padded_ptr + at, problems.last.to(tl.int64) * multiple, at <= segments.count)
        tl.store(clamped_ptr + at, problems.end, at <= segments.count)


@triton.jit
def pad_rows(
    rows_ptr: tl.tensor,
    padded_ptr: tl.tensor,
    clamped_ptr: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    halvings: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait_and_launch(PDL)
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    segment = tl.full((BLOCK,), -1, tl.int32)  # the last offset that is at most `row`
    for step in range(halvings):
        probe = segment + (1 << (halvings - 1 - step))
        offset = tl.load(clamped_ptr + probe, probe <= count, 0x7FFFFFFF)
        segment = tl.where(offset <= row, probe, segment)
    inside = (segment >= 0) & (segment < count)
    shift = tl.load(padded_ptr + segment, inside, 0) - tl.load(clamped_ptr + segment, inside, 0)
    tl.store(rows_ptr + row, tl.where(inside, row + shift, -1), row < rows)


def launch(program: Program, call: calls.PadSegments[Operand]) -> None:
    both, indptr, multiple = call.both, call.indptr, call.multiple
    count, rows = indptr.shape[0] - 1, both.shape[0] - indptr.shape[0]
    padded, padded_rows = both.narrow(0, 0, count + 1), both.narrow(0, count + 1, rows)
    padded_rows = replace(padded_rows, aligned=False)  # or the count would choose the code
    clamped = program.scratch(torch.int32, count + 1)
    segments = describe(indptr, "indptr", count, rows)
    program.launch(
        pad_offsets, (1,), padded, clamped, segments, multiple, WIDTH=program.device.scan_width
    )
    args = padded_rows, padded, clamped, count, rows, (count + 1).bit_length()
    program.launch(pad_rows, (ceil_div(rows, BLOCK),), *args, BLOCK=BLOCK)
