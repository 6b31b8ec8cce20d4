"""From segment metadata to problems and tiles: the logic that every GEMM path shares.

Problem 0 is the rows before the first segment, problems 1 to n are the segments, and problem
n + 1 is the rows after the last. Offsets are clamped to [0, rows] and made non-decreasing, so
whatever the metadata holds, problems lie inside `x` and never overlap.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from segment_gemm.runtime.operands import Operand, integers

from .intrinsics import load_integers

NO_WEIGHT = tl.constexpr(-1)  # the rows are written as zero
BAD_WEIGHT = tl.constexpr(-2)  # the rows are written as NaN
GROUP_M = tl.constexpr(16)  # row tiles that share a weight tile while it is in L2


class Segments(NamedTuple):
    offsets: Any
    indices: Any
    count: Any
    implicit_zero: Any  # `offsets` lacks indptr's first entry
    lengths: Any  # `offsets` has to be summed
    indexed: Any
    pitch: Any  # if not 0, `offsets` counts the rows in use of each stretch of this many
    num_weights: Any
    rows: Any
    fill: Any  # rows in no segment are written as zero
    skips: Any  # segments with no weight need no tiles, as another kernel writes their zeros


class Problems(NamedTuple):
    """Rows [start, end) by `weight`; padded to whole tiles, they are tiles [first, last)."""

    start: Any
    end: Any
    weight: Any
    first: Any
    last: Any


class Carry(NamedTuple):
    """What `scan` carries from one range of problems to the next."""

    summed: Any  # lengths
    rows: Any
    tiles: Any


class TileRow(NamedTuple):
    """A row tile's problem: rows [start, end) by `weight`, with tiles numbered from `first`."""

    start: Any
    end: Any
    weight: Any
    first: Any


def describe(
    offsets: Operand,
    form: str,
    count: int,
    rows: int,
    indices: Operand | None = None,
    num_weights: int = 0,
    fill: bool = False,
    skips: bool = False,
) -> Segments:
    """`form` is "indptr", "ends", "lens" or "counts"."""
    return Segments(
        offsets=integers(offsets),
        indices=integers(indices or offsets),
        count=count,
        implicit_zero=int(form != "indptr"),
        lengths=int(form == "lens"),
        indexed=int(indices is not None),
        pitch=rows // count if form == "counts" else 0,
        num_weights=num_weights,
        rows=rows,
        fill=int(fill),
        skips=int(skips),
    )


def max_row_tiles(rows: int, segments: int, block_m: int) -> int:
    """An upper bound: every problem adds at most one partial tile, and no tile is empty."""
    return min(rows, (rows + (segments + 2) * (block_m - 1)) // block_m)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> Any:
    return tl.maximum(a, c), tl.maximum(b, d)


@triton.jit
def scan_start() -> Carry:
    return Carry(tl.cast(0, tl.int64), tl.cast(0, tl.int32), tl.cast(0, tl.int32))


@triton.jit
def weight_of(segments: Segments, segment: tl.tensor, real: tl.tensor) -> tl.tensor:
    index = load_integers(segments.indices, segment, real & (segments.indexed != 0))
    weight = tl.where(segments.indexed != 0, index, segment)
    weight = tl.where((weight < NO_WEIGHT) | (weight >= segments.num_weights), BAD_WEIGHT, weight)
    return tl.where(real, weight, NO_WEIGHT)


@triton.jit
def bounds_of(segments: Segments, segment: tl.tensor, WIDTH: tl.constexpr) -> Any:
    """(start, end, weight) of one segment, from offsets. Each warp finds them for itself."""
    LANES: tl.constexpr = min(WIDTH, 32)
    at, lanes = segment + 1 - segments.implicit_zero, tl.arange(0, LANES)
    end, weight = (
        load_integers(segments.offsets, at, at >= 0),
        weight_of(segments, segment, at >= 0),
    )
    before = tl.zeros_like(lanes)
    for base in tl.static_range(0, WIDTH, LANES):
        before = tl.maximum(
            before, load_integers(segments.offsets, base + lanes, base + lanes < at)
        )
    start = tl.minimum(tl.max(before), segments.rows)
    return start, tl.minimum(tl.maximum(end, start), segments.rows), weight


@triton.jit
def scan(
    segments: Segments,
    problem: tl.tensor,
    carry: Carry,
    block_m: tl.tensor,
    skipped: tl.tensor = None,
) -> Any:
    """The `Problems` numbered `problem` (a consecutive range), and the carry for the next range.

    The first `skipped` rows of each segment are left out.
    """
    summed, rows_before, tiles_before = carry
    at, limit = problem - segments.implicit_zero, segments.count - segments.implicit_zero
    real = (problem >= 1) & (problem <= segments.count)
    end = load_integers(segments.offsets, at, (at >= 0) & (at <= limit))
    start = load_integers(segments.offsets, at - 1, (at >= 1) & (at <= limit + 1))
    weight = weight_of(segments, problem - 1, real)
    if segments.pitch != 0:
        start = tl.minimum(tl.maximum(at, 0), segments.count) * segments.pitch
        end = start + tl.minimum(tl.maximum(end, 0), segments.pitch)
    elif segments.lengths != 0:
        sums = summed + tl.cumsum(end.to(tl.int64), 0)
        summed += tl.sum(end.to(tl.int64))
        start = tl.minimum(tl.maximum(sums - end, 0), segments.rows).to(tl.int32)
        end = tl.minimum(tl.maximum(sums, 0), segments.rows).to(tl.int32)
    start, end = tl.associative_scan((start, end), 0, _larger)
    start = tl.minimum(tl.maximum(start, rows_before), segments.rows)
    end = tl.minimum(tl.maximum(end, rows_before), segments.rows)
    end = tl.where(problem > segments.count, segments.rows, end)
    if skipped is not None:
        start = tl.where(real, tl.minimum(start + skipped, end), start)
    written = real | ((segments.fill != 0) & (problem <= segments.count + 1))
    written &= (segments.skips == 0) | (weight != NO_WEIGHT)
    tiles = tl.where(written, (end - start + block_m - 1) // block_m, 0)
    last = tiles_before + tl.cumsum(tiles, 0)
    problems = Problems(start, end, weight, last - tiles, last)
    return problems, Carry(summed, tl.max(end), tl.max(last))


@triton.jit
def _merge(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    d: tl.tensor,
    e: tl.tensor,
    f: tl.tensor,
    g: tl.tensor,
    h: tl.tensor,
) -> Any:
    return a | e, b | f, c | g, d | h


@triton.jit
def owner(problems: Problems, row_tile: tl.tensor) -> Any:
    """(start, end, weight, first) of the scanned problem that holds `row_tile`."""
    hit = ((problems.first <= row_tile) & (row_tile < problems.last)).to(tl.int32)
    fields = problems.start * hit, problems.end * hit, problems.weight * hit, problems.first * hit
    return tl.reduce(fields, 0, _merge)


@triton.jit
def swizzle_tile(
    tile: tl.tensor, first: tl.tensor, rows: tl.tensor, col_tiles: tl.tensor, BLOCK_M: tl.constexpr
) -> Any:
    """A tile's first row within its problem, and its column tile. Rows vary fastest, by GROUP_M."""
    local = tile - first * col_tiles
    group = local // (GROUP_M * col_tiles)
    height = tl.minimum((rows + BLOCK_M - 1) // BLOCK_M - group * GROUP_M, GROUP_M)
    local -= group * GROUP_M * col_tiles
    return (group * GROUP_M + local % height) * BLOCK_M, local // height


@triton.jit
def filler(weight: tl.tensor) -> tl.tensor:
    """What a problem's accumulator starts from; with no usable weight, also its result."""
    return tl.where(weight == BAD_WEIGHT, 0x7FC00000, 0).to(tl.float32, bitcast=True)
