"""Chooses the tiles of the LoRA kernels, and lays out a plan."""

from dataclasses import dataclass
from typing import NamedTuple

from .gemm import blocks
from .paths import Device
from .tiles import Tile, ceil_div, fit, power_of_two

HEIGHTS = (16, 64)  # of row tiles, for decode and for prefill; a plan has a table for each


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


@dataclass(frozen=True)
class Shrink:
    tile: Tile  # n runs over the ranks of all slices together
    columns: int  # blocks across them
    parts: int  # blocks along K, each writing a partial sum
    span: int  # of K, for one part


@dataclass(frozen=True)
class Expand:
    tile: Tile  # k runs over the rank
    span: int  # columns of y for one block
    unrolled_parts: int  # 0 sums them in a loop
    prefetch: bool = True
    loop: bool = True
    registers: int | None = None


def is_decode(rows: int, slots: int) -> bool:
    return rows < 1024 and rows <= max(16 * slots, 128)


def most_parts(rows: int, slots: int) -> int:
    return 8 if is_decode(rows, slots) else 4


def parts(rows: int, slots: int, k: int, rank: int, slices: int) -> int:
    decode = is_decode(rows, slots)
    width = min(rank, 64) * slices
    tiles = blocks(rows, slots, width, *((16, 32) if decode else (64, 128)))
    return max(1, min(most_parts(rows, slots), round(400 / max(tiles, 1)), k // 256))


def shrink(rows: int, slots: int, k: int, rank: int, slices: int, itemsize: int, device: Device) -> Shrink:
    decode, width = is_decode(rows, slots), rank * slices
    if decode:
        tile = Tile("pointer", 16, power_of_two(16, width, 32), 256, 3)
    else:
        tile = Tile("pointer", 64, power_of_two(16, width, 128), 128, 3)
    if itemsize == 4:
        tile = Tile("pointer", tile.m, min(tile.n, 64), 32, 3)
    tile, count = fit(tile, device, itemsize), parts(rows, slots, k, rank, slices)
    columns = ceil_div(min(rank, 64) * slices, tile.n)
    return Shrink(tile, columns, count, ceil_div(k, count * tile.k) * tile.k)


def expand(rows: int, slots: int, width: int, rank: int, itemsize: int, device: Device) -> Expand:
    depth = power_of_two(16, rank, 64 if itemsize == 2 else 16)
    decode = is_decode(rows, slots)
    tile = Tile("pointer", 16, 128, depth, 1) if decode else Tile("pointer", 64, 128 if itemsize == 2 else 64, depth, 1)
    steps = max(1, round(blocks(rows, slots, width, tile.m, tile.n) / (4 * device.sms)))
    return Expand(tile, steps * tile.n, 8 * decode)
