"""Chooses the tiles of the LoRA kernels, and lays out a plan."""

from dataclasses import replace
from typing import NamedTuple

from .gemm import blocks
from .paths import Device
from .tiles import Tile, ceil_div, fit, power_of_two

HEIGHTS = (8, 16, 64)  # of row tiles; a plan has a table for each
USUAL_RANK = 64  # grids are sized for this at most; blocks loop over what a larger one adds
MOST_PARTS = 8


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


def parts(rows: int, slots: int, k: int, rank: int, slices: int) -> int:
    """How many ways K is split. It does not depend on the device, so a tracer can know it."""
    tile, wanted = _shrink_tile(rows, slots, rank * slices)
    tiles = blocks(rows, slots, min(rank, USUAL_RANK) * slices, tile.m, tile.n)
    return max(1, min(MOST_PARTS, round(wanted / max(tiles, 1)), k // (tile.k * tile.slices)))


def shrink(
    rows: int, slots: int, k: int, rank: int, slices: int, itemsize: int, device: Device
) -> Shrink:
    tile = _shrink_tile(rows, slots, rank * slices)[0]
    if itemsize == 4:
        tile = Tile("pointer", max(tile.m, 16), min(tile.n, 32), 32, 3, warps=tile.warps)
    elif tile.m == 64 and not device.reads_in_place:
        tile = replace(tile, k=64)
    tile, count = fit(tile, device, itemsize), parts(rows, slots, k, rank, slices)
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
