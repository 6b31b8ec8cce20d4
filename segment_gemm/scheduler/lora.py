"""Chooses the tiles of the LoRA kernels, and lays out a plan."""

from dataclasses import replace
from typing import NamedTuple

from .formats import FP32, HALF, Format
from .paths import Device
from .tiles import ALL_REGISTERS, Tile, ceil_div, expected_tiles, fit, max_tiles, power_of_two
from .tuning import H100

HEIGHTS = (8, 16, 64)  # of row tiles; a plan has a table for each
MAX_SPLITS = 8  # of K, in shrink


class Span(NamedTuple):
    start: int
    length: int


class Layout(NamedTuple):
    """Where the sections of a plan lie in its int32 buffer."""

    tables: dict[int, Span]  # by tile height
    order: Span  # the rows, sorted by slot
    slots: Span  # each row's slot


def _section_lengths(capacity: int, slots: int) -> list[int]:
    rows = ceil_div(capacity, 4) * 4  # so that every section is aligned, whatever the capacity
    return [4 * (1 + max_tiles(capacity, slots, height)) for height in HEIGHTS] + [rows, rows]


def plan_size(capacity: int, slots: int) -> int:
    return sum(_section_lengths(capacity, slots))


def layout(capacity: int, slots: int) -> Layout:
    *lengths, rows, _ = _section_lengths(capacity, slots)
    tables, at = {}, 0
    for height, length in zip(HEIGHTS, lengths, strict=True):
        tables[height] = Span(at, length)
        at += length
    return Layout(tables, Span(at, capacity), Span(at + rows, capacity))


class Problem(NamedTuple):
    """A LoRA call on `slices` projections that share an input."""

    rows: int
    slots: int
    rank: int  # the most that a slot can have
    slices: int
    k: int  # the width of x; 0 if the call has no shrink
    n: int  # the width of y; 0 if the call has no expand
    format: Format


class Shrink(NamedTuple):
    tile: Tile  # n runs over the ranks of all slices together
    columns: int  # CTAs across those ranks
    splits: int  # CTAs along K, each writing a partial sum
    steps: int  # K steps in one split
    evict_x_first: bool = False
    registers: int | None = None


class Expand(NamedTuple):
    tile: Tile  # k runs over the rank
    steps: int  # column tiles for one CTA
    unrolled_splits: int  # partial sums that it loads together; 0 adds them in a loop
    registers: int | None


def is_decode(rows: int, slots: int) -> bool:
    most = max(H100.lora_decode_rows_per_slot * slots, H100.lora_decode_rows)
    return rows < H100.lora_prefill_rows and rows <= most


def _shrink_tile(problem: Problem) -> tuple[Tile, int]:
    """The tile, and how many CTAs of it to aim for."""
    width = problem.rank * problem.slices
    if not is_decode(problem.rows, problem.slots):
        tile = Tile("pointer", 64, power_of_two(16, width, 128), 128, stages=4, warps=8)
        return tile, H100.shrink_ctas_prefill
    if width <= 32:
        tile = Tile("pointer", 8, 16, 128, stages=3, swap_ab=True, k_slices=4)
        return tile, H100.shrink_ctas_narrow
    return Tile("pointer", 16, 64, 128, stages=4, swap_ab=True), H100.shrink_ctas_wide


def usual_width(problem: Problem) -> int:
    """The ranks of all slices that shrink's grid is sized for."""
    return min(problem.rank, H100.usual_rank) * problem.slices


def _splits(problem: Problem, tile: Tile, wanted_ctas: int) -> int:
    tiles = expected_tiles(problem.rows, problem.slots, usual_width(problem), tile.m, tile.n)
    most = min(MAX_SPLITS, problem.k // (tile.k * tile.k_slices))
    return max(1, min(most, round(wanted_ctas / max(tiles, 1))))


def splits(problem: Problem) -> int:
    """How many ways a shrink on its own splits K. No device matters, so a tracer can know it."""
    return _splits(problem, *_shrink_tile(problem))


def _x_would_evict_y(problem: Problem, device: Device) -> bool:
    """Whether y, which the base layer has just written, stays in L2 only if x is marked to leave.

    Only a loop of one stage can give that mark, and such a loop needs several CTAs on each SM.
    """
    y_bytes, x_bytes = (
        problem.rows * n * problem.format.x_bits / 8 for n in (problem.n, problem.k)
    )
    if not 0 < y_bytes <= H100.l2_resident_bytes < x_bytes / 2:
        return False
    return expected_tiles(problem.rows, problem.slots, 1, 64, 1) * MAX_SPLITS >= 2 * device.sms


def shrink(problem: Problem, device: Device) -> Shrink:
    tile, wanted_ctas = _shrink_tile(problem)
    narrow_prefill = tile.m == 64 and tile.n <= 32 and device.mma_reads_smem
    if narrow_prefill and _x_would_evict_y(problem, device):
        tile, wanted_ctas = replace(tile, stages=1, warps=4), H100.shrink_ctas_wide
    count = _splits(problem, tile, wanted_ctas)
    if problem.format == FP32:
        tile = Tile("pointer", max(tile.m, 16), min(tile.n, 32), 32, stages=3, warps=tile.warps)
    elif tile.m == 64 and not device.mma_reads_smem:
        tile = replace(tile, k=64)
    tile = fit(tile, device, problem.format)
    return Shrink(
        tile,
        columns=ceil_div(usual_width(problem), tile.n),
        splits=count,
        steps=ceil_div(problem.k, count * tile.k * tile.k_slices),
        evict_x_first=tile.stages == 1,
        registers=None if device.mma_reads_smem and problem.format == HALF else ALL_REGISTERS,
    )


def _expand_tile(problem: Problem, device: Device, decode: bool) -> tuple[Tile, int]:
    """The tile, and how many CTAs of it to aim for on each SM."""
    rank = problem.rank
    depth = power_of_two(16, rank, 64) if rank <= 64 else 32
    if problem.format == FP32:
        return Tile("pointer", 16 if decode else 64, 64, 16, stages=1), 4
    if not decode and rank <= 32:
        return Tile("pointer", 64, 128, depth, stages=1, warps=8), 6
    if not decode:
        width = 128 if rank <= depth and device.mma_reads_smem else 64
        return Tile("pointer", 64, width, depth, stages=1), 4
    if rank <= 32 and problem.n >= H100.expand_wide_output:
        return Tile("pointer", 8, 128, depth, stages=1, warps=2, swap_ab=True), 8
    return Tile("pointer", 8, 128, depth, stages=1, swap_ab=True), 4


def expand(problem: Problem, device: Device, ranked: bool) -> Expand:
    """`ranked` says that each slot has a rank of its own."""
    decode = is_decode(problem.rows, problem.slots)
    tile, per_sm = _expand_tile(problem, device, decode)
    tiles = expected_tiles(problem.rows, problem.slots, problem.n, tile.m, tile.n)
    # A CTA sums and converts its rows of h once, so it should have several steps to use them.
    steps = max(round(tiles / (per_sm * device.sms)), 1 if decode else 2)
    would_spill = ranked or (tile.warps == 4 and tile.k == 16)
    return Expand(
        tile,
        steps,
        unrolled_splits=MAX_SPLITS if decode else 0,
        registers=ALL_REGISTERS if would_spill else None,
    )


def leftover_row_ctas(column_ctas: int, device: Device) -> int:
    """For the expand after a fold. It usually has no work, which few CTAs find out soonest."""
    return max(2 * device.sms // column_ctas, 1)
