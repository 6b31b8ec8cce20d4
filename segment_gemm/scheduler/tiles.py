"""A kernel configuration, and how to make one fit a device."""

from dataclasses import dataclass, replace
from typing import Literal

from .formats import Format
from .paths import Device

Kernel = Literal["gluon", "split", "tma", "pointer", "rowwise"]

ALL_REGISTERS = 255  # given this cap, ptxas stops spilling a few values to reach a rounder count
_RESERVED_SHARED = 2048  # bytes, for barriers and alignment
_OPERAND_ELEMENTS_PER_WARP = 2**17  # m * n * k that a warp holds in registers without spilling


@dataclass(frozen=True)
class Tile:
    """A CTA computes m rows by n columns, and takes k of the depth at each step."""

    kernel: Kernel
    m: int
    n: int
    k: int
    stages: int
    warps: int = 4
    swap_ab: bool = False  # weights take the MMA's 64-row side, and tokens its narrow side
    k_slices: int = 1  # k-deep slices in one step; in a pointer kernel, one for each warp
    scan_width: int = 0  # problems that each CTA scans itself; 0 leaves that to a packing launch
    per_sm: int = 0  # persistent CTAs on each SM; 0 launches one CTA for each tile
    direct: bool = False  # a segment's first tile is found without a scan
    lockstep: bool = False  # neighbouring CTAs take equally long tiles, so L2 merges their loads
    splits_k: bool = False  # several CTAs share K, and another launch adds up their sums

    def takes(self, segments: int) -> bool:
        """A CTA's own scan must also hold the rows before the first segment and after the last."""
        return not self.scan_width or segments + 2 <= self.scan_width

    def __str__(self) -> str:
        shape = f"{self.kernel} kernel {self.m}x{self.n}x{self.k}"
        if self.kernel == "rowwise":
            return f"{shape}, one launch"
        notes = {
            "operands swapped": self.swap_ab,
            f"K in {self.k_slices} slices": self.k_slices > 1,
            "K split": self.splits_k,
            "persistent": self.per_sm,
            "one launch": self.scan_width and not self.splits_k,
            "lockstep": self.lockstep,
        }
        return ", ".join([shape, f"{self.stages} stages", *(note for note in notes if notes[note])])


def ceil_div(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def power_of_two(least: int, size: int, most: int) -> int:
    """The smallest power of two that covers `size`, kept within [least, most]."""
    return min(max(1 << (size - 1).bit_length(), least), most)


def power_of_two_within(size: int) -> int:
    return 1 << (size.bit_length() - 1)


def expected_tiles(rows: int, segments: int, n: int, tile_m: int, tile_n: int) -> float:
    """How many tiles a batch has, if the last row tile of each segment is half full."""
    used = min(rows, segments)
    row_tiles = ceil_div(rows, tile_m) if used == 1 else max(used, rows / tile_m + (used - 1) / 2)
    return row_tiles * ceil_div(n, tile_n)


def max_tiles(rows: int, buckets: int, height: int) -> int:
    """An upper bound on the row tiles of sorted rows: each bucket adds at most one partial tile."""
    return (rows + min(rows, buckets) * (height - 1)) // height


def grid_size(tile: Tile, row_tiles: int, n: int, device: Device) -> int:
    """One CTA for each tile, or as many as stay resident for a persistent kernel."""
    tiles = row_tiles * ceil_div(n, tile.n)
    return min(tiles, tile.per_sm * device.sms) if tile.per_sm else tiles


def fit(tile: Tile, device: Device, format: Format) -> Tile:
    """Drop stages and halve the depth until the operands fit in shared memory and registers."""
    if format.scaled and device.has_tensor_memory and tile.m >= 64:
        tile = replace(tile, warps=8)  # four cannot hold both the product and the sum
    in_registers = not device.mma_reads_smem and tile.m >= 64
    if in_registers and tile.m * tile.n * tile.k > _OPERAND_ELEMENTS_PER_WARP * tile.warps:
        if device.invariant and format.scaled:  # its sums are promoted after every step
            return fit(replace(tile, m=tile.m // 2), device, format)
        return fit(replace(tile, k=tile.k // 2), device, format)
    # Where operands pass through registers, one stage of the pipeline lives there.
    staged = not device.mma_reads_smem or (tile.k_slices > 1 and tile.kernel == "pointer")
    buffers = max(tile.stages - 1, 1) if staged else tile.stages
    stage_bytes = (tile.m * format.x_bits + tile.n * format.w_bits) * tile.k * tile.k_slices // 8
    if buffers * stage_bytes <= device.shared_memory - _RESERVED_SHARED:
        return tile
    if tile.stages > 3:
        return fit(replace(tile, stages=tile.stages - 1), device, format)
    return fit(replace(tile, k=tile.k // 2), device, format)
