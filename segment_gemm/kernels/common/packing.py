"""Argument packing and the padding mapping, on the device, in one launch.

The table has a header row, (row tiles, tickets drawn so far), then one row for each row tile,
describing the problem that it belongs to:

    sm90, int32   start row, end row, weight (the TMA coordinates), first tile
    sm80, int64   rows, first tile, addresses of x, w and out, leading dimensions of the three,
                  and for FP8 scales, start row and weight

Listed weights have their addresses in a `directory`, which is None for stacked ones.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from segment_gemm.runtime.operands import Bank, Matrix, Operand
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler.tiles import ceil_div

from .intrinsics import pdl_wait_and_launch
from .segments import Segments, TileRow, max_row_tiles, scan, scan_start

COORDINATES = tl.constexpr(4)
ADDRESSES = tl.constexpr(10)
MAX_CTAS = 32  # they all scan every segment, and share out each problem's tiles


class Addresses(NamedTuple):
    """A row of the sm80 table."""

    rows: Any
    first: Any
    x: Any
    w: Any
    out: Any
    ld_x: Any
    ld_w: Any
    ld_out: Any
    start: Any
    weight: Any


@triton.jit
def addresses(
    start: tl.tensor,
    end: tl.tensor,
    weight: tl.tensor,
    first: tl.tensor,
    x: Matrix,
    w: Bank,
    out: Matrix,
    directory: tl.tensor,
    K_MAJOR: tl.constexpr,
) -> Addresses:
    """The sm80 table's fields, for one problem or for a vector of them."""
    row, index = start.to(tl.int64), weight.to(tl.int64)
    if directory is None:
        w_address = (w.ptr + index * w.stride_weight).to(tl.int64)
    else:
        w_address = tl.load(directory + index, index >= 0, 0)
    return Addresses(
        end - row,
        first,
        (x.ptr + row * x.stride_row).to(tl.int64),
        w_address,
        (out.ptr + row * out.stride_row).to(tl.int64),
        tl.cast(x.stride_row, tl.int64),
        tl.cast(w.stride_n if K_MAJOR else w.stride_k, tl.int64),
        tl.cast(out.stride_row, tl.int64),
        start,
        weight,
    )


@triton.jit
def coordinates_of(table: tl.tensor, row_tile: tl.tensor) -> TileRow:
    entry = table + tl.cast(1 + row_tile, tl.int64) * COORDINATES
    return TileRow(tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3))


@triton.jit
def addresses_of(table: tl.tensor, row_tile: tl.tensor) -> Addresses:
    entry = table + (1 + row_tile).to(tl.int64) * ADDRESSES
    fields = ()  # type: tuple[Any, ...]
    for field in tl.static_range(ADDRESSES):
        fields += (tl.load(entry + field),)
    return Addresses(*fields)


@triton.jit
def pack_arguments(
    table: tl.tensor,
    segments: Segments,
    operands: tl.tuple,
    directory: tl.tensor,
    block_m: tl.tensor,
    lockstep: tl.tensor,
    K_MAJOR: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait_and_launch(PDL, lockstep == 0)
    carry = scan_start()
    for base in range(0, segments.count + 2, WIDTH):
        p, carry = scan(segments, base + tl.arange(0, WIDTH), carry, block_m)
        if operands is None:
            fields = p.start, p.end, p.weight, p.first
        else:
            x, w, out = operands
            fields = addresses(p.start, p.end, p.weight, p.first, x, w, out, directory, K_MAJOR)
        for nth in range(tl.program_id(0), tl.max(p.last - p.first), tl.num_programs(0)):
            entry = table + (1 + p.first + nth).to(tl.int64) * len(fields)
            for field in tl.static_range(len(fields)):
                tl.store(entry + field, fields[field], p.first + nth < p.last)
    if tl.program_id(0) == 0:
        tl.store(table, carry.tiles)
        tl.store(table + 1, 0)


def new_table(program: Program, row_tiles: int) -> Operand:
    """Scratch for an sm90 table."""
    return program.scratch(torch.int32, 1 + row_tiles, COORDINATES.value)


def pack(
    program: Program,
    segments: Segments,
    block_m: int,
    operands: tuple[Matrix, Bank, Matrix] | None = None,
    k_major: bool = True,
    directory: Operand | None = None,
    lockstep: bool = False,
) -> Operand:
    """The sm90 table, or the sm80 one for `operands` (x, weights, out).

    A GEMM that runs in `lockstep` is not started early: see `pdl_wait_and_launch`.
    """
    row_tiles = max_row_tiles(segments.rows, segments.count, block_m)
    if operands is None:
        table = new_table(program, row_tiles)
    else:
        table = program.scratch(torch.int64, 1 + row_tiles, ADDRESSES.value)
    program.launch(
        pack_arguments,
        (min(MAX_CTAS, ceil_div(segments.rows, block_m)),),
        table,
        segments,
        operands,
        directory,
        block_m,
        int(lockstep),
        K_MAJOR=k_major,
        WIDTH=program.device.scan_width,
        warps=8,
    )
    return table
