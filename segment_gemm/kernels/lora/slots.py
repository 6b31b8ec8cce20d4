"""Writes an adapter into its slot in every layer at once, straight from pinned host memory."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from segment_gemm.kernels.common.intrinsics import pdl_wait
from segment_gemm.runtime.operands import Operand
from segment_gemm.runtime.program import Program

CTAS_PER_WRITE, BLOCK = 16, 2048


class Write(NamedTuple):
    """A dense 16-bit matrix goes into the corner of a larger one, and the rest becomes zero."""

    source: int  # an address, of whole and aligned 16-byte chunks
    target: int
    height: int  # of the target, in memory
    width: int
    filled_height: int
    filled_width: int
    transposed: int  # the source's rows are the target's columns
    rank_address: int  # an int32 there is set to `rank`
    rank: int


FIELDS = tl.constexpr(len(Write._fields))


@triton.jit
def write_slots(table_ptr: tl.tensor, BLOCK: tl.constexpr, PDL: tl.constexpr) -> None:
    pdl_wait(PDL)
    entry = table_ptr + FIELDS * tl.program_id(1)
    source = tl.multiple_of(tl.load(entry).to(tl.pointer_type(tl.int16)), 16)
    target = tl.load(entry + 1).to(tl.pointer_type(tl.int16))
    height, width = tl.load(entry + 2).to(tl.int32), tl.load(entry + 3).to(tl.int32)
    filled_height, filled_width = tl.load(entry + 4).to(tl.int32), tl.load(entry + 5).to(tl.int32)
    transposed = tl.load(entry + 6) != 0
    first, step = tl.program_id(0) * BLOCK, tl.num_programs(0) * BLOCK
    if first == 0:
        tl.store(tl.load(entry + 7).to(tl.pointer_type(tl.int32)), tl.load(entry + 8).to(tl.int32))

    # In the source's order, since the bus is slow for anything but whole lines.
    count = filled_height * filled_width // 8 * 8
    columns = tl.where(transposed, filled_height, filled_width)
    stride_row, stride_column = tl.where(transposed, 1, width), tl.where(transposed, width, 1)
    for start in range(first, count, step):
        at = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
        places = target + at // columns * stride_row + at % columns * stride_column
        tl.store(places, tl.load(source + at, at < count), at < count)

    for start in range(first + tl.where(filled_width == width, count, 0), height * width, step):
        at = start + tl.arange(0, BLOCK)
        is_padding = (at // width >= filled_height) | (at % width >= filled_width)
        tl.store(target + at, 0, is_padding & (at < height * width))


def write(program: Program, count: int) -> None:
    """The program's one tensor is a table of `count` `Write`s, in int64."""
    table = Operand.dense(0, torch.int64, count, len(Write._fields))
    program.launch(write_slots, (CTAS_PER_WRITE, count), table, BLOCK=BLOCK, early=False)
