"""Chooses the tiles of the LoRA kernels, and lays out a plan."""

from dataclasses import replace
from typing import NamedTuple

from .gemm import blocks
from .paths import Device
from .tiles import Tile, ceil_div, fit, power_of_two

HEIGHTS = (8, 16, 64)  # of row tiles; a plan has a table for each
USUAL_RANK = 64  # grids are sized for this at most; blocks loop over what a larger one adds
MOST_PARTS = 8
KEPT_IN_L2 = 20 * 2**20  # bytes; an H100 has 50 MB, in two halves that copy each other


class Layout(NamedTuple):
    """Where the parts of a plan lie in its int32 buffer, as (start, length)."""

    tables: dict[int, tuple[int, int]]  # by tile height
    order: tuple[int, int]
    slots: tuple[int, int]
    size: int


def most_tiles(rows: int, buckets: int, height: int) -> int:
    return (rows + min(rows, buckets) * (height - 1)) // height


def layout(capacity: int, slots: int) -> Layout:
    tables, at = {}, 0
    for height in HEIGHTS:
        tables[height] = at, 4 * (1 + most_tiles(capacity, slots, height))
        at += tables[height][1]
    rows = ceil_div(capacity, 4) * 4  # so that every part is aligned, whatever the capacity
    return Layout(tables, (at, capacity), (at + rows, capacity), at + 2 * rows)


class Shrink(NamedTuple):
    tile: Tile  # n runs over the ranks of all slices together
    columns: int  # blocks across them
    parts: int  # blocks along K, each writing a partial sum
    steps: int  # of the tile's depth, in one part


class Expand(NamedTuple):
    tile: Tile  # k runs over the rank
    steps: int  # column tiles for one block
    unrolled_parts: int  # 0 sums them in a loop


def is_decode(rows: int, slots: int) -> bool:
    return rows < 1024 and rows <= max(16 * slots, 128)


def _shrink_tile(rows: int, slots: int, width: int) -> tuple[Tile, int]:
    """And how many blocks of it keep an H100's memory busy."""
    if not is_decode(rows, slots):
        return Tile("pointer", 64, power_of_two(16, width, 128), 128, 4, warps=8), 132
    if width <= 32:
        return Tile("pointer", 8, 16, 128, 3, swap=True, slices=4), 400
    return Tile("pointer", 16, 64, 128, 4, swap=True), 528


def _parts(rows: int, slots: int, k: int, rank: int, slices: int, tile: Tile, wanted: int) -> int:
    tiles = blocks(rows, slots, min(rank, USUAL_RANK) * slices, tile.m, tile.n)
    return max(1, min(MOST_PARTS, round(wanted / max(tiles, 1)), k // (tile.k * tile.slices)))


def parts(rows: int, slots: int, k: int, rank: int, slices: int) -> int:
    """How many ways `shrink` alone splits K. No device matters, so a tracer can know it."""
    return _parts(rows, slots, k, rank, slices, *_shrink_tile(rows, slots, rank * slices))


def shrink(
    rows: int, slots: int, k: int, rank: int, slices: int, itemsize: int, device: Device, n: int = 0
) -> Shrink:
    """`n` is the width of a y that is read next."""
    tile, wanted = _shrink_tile(rows, slots, rank * slices)
    # The base layer has just written y. It stays in L2 if x is marked to leave first, which only a
    # loop of one stage can do, and that needs several blocks on each multiprocessor.
    crowded = 0 < rows * n * itemsize <= KEPT_IN_L2 < rows * k * itemsize / 2
    enough = blocks(rows, slots, 1, 64, 1) * MOST_PARTS >= 2 * device.sms
    if crowded and enough and tile.m == 64 and tile.n <= 32 and device.reads_in_place:
        tile, wanted = replace(tile, stages=1, warps=4), 528
    count = _parts(rows, slots, k, rank, slices, tile, wanted)
    if itemsize == 4:
        tile = Tile("pointer", max(tile.m, 16), min(tile.n, 32), 32, 3, warps=tile.warps)
    elif tile.m == 64 and not device.reads_in_place:
        tile = replace(tile, k=64)
    tile = fit(tile, device, itemsize)
    columns = ceil_div(min(rank, USUAL_RANK) * slices, tile.n)
    return Shrink(tile, columns, count, ceil_div(k, count * tile.k * tile.slices))


def expand(rows: int, slots: int, width: int, rank: int, itemsize: int, device: Device) -> Expand:
    decode, depth = is_decode(rows, slots), power_of_two(16, rank, 64) if rank <= 64 else 32
    if itemsize == 4:
        tile, per_sm = Tile("pointer", 16 if decode else 64, 64, 16, 1), 4
    elif not decode and rank <= 32:
        tile, per_sm = Tile("pointer", 64, 128, depth, 1, warps=8), 6
    elif not decode:
        tile, per_sm = (
            Tile("pointer", 64, 128 if rank <= depth and device.reads_in_place else 64, depth, 1),
            4,
        )
    elif rank <= 32 and width >= 16384:  # long runs of small steps, which many small blocks hide
        tile, per_sm = Tile("pointer", 8, 128, depth, 1, warps=2, swap=True), 8
    else:
        tile, per_sm = Tile("pointer", 8, 128, depth, 1, swap=True), 4
    # A block sums and converts its rows of h once, so it should have several steps to use them.
    steps = round(blocks(rows, slots, width, tile.m, tile.n) / (per_sm * device.sms))
    return Expand(tile, max(steps, 1 if decode else 2), MOST_PARTS * decode)
