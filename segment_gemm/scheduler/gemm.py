"""Chooses the kernel and the tile of a segment GEMM."""

from dataclasses import dataclass
from typing import Literal

from .paths import Device

SCAN_WIDTH = 256  # segments that one block scans at a time


@dataclass(frozen=True)
class Tile:
    """One kernel configuration: a block computes m rows by n columns, k deep at a step."""

    kernel: Literal["specialized", "tma", "pointer"]
    m: int
    n: int
    k: int
    warps: int = 4
    stages: int = 3
    swap: bool = False  # weights on the tensor core's 64-row side, tokens on its narrow one
    slices: int = 1  # k-deep slices that a step gives to different warps
    inline: int = 0  # problems that each block packs for itself, making the call one launch
    per_sm: int = 0  # persistent blocks on each multiprocessor; 0 launches one for each tile
    flatten: bool = False
    tail: int = 66
    exp: int = 0


@dataclass(frozen=True)
class Problem:
    """What is known of a call without reading its metadata."""

    rows: int
    segments: int
    n: int
    k: int
    itemsize: int
    no_tma_load: str = ""  # why TMA cannot read the operands, if it cannot
    no_tma_store: str = ""


@dataclass(frozen=True)
class Choice:
    """The path that a call takes ("sm90", "sm80" or "torch"), its tile, and why."""

    path: str
    tile: Tile | None
    reason: str

    def __str__(self) -> str:
        return ": ".join(str(part) for part in (self.path, self.tile, self.reason) if part)


def candidates(problem: Problem, device: Device, path: str) -> list[Tile]:
    return [Tile("pointer", 64, 64, 32)]


def choose(problem: Problem, device: Device, path: str) -> Choice:
    return Choice("sm80", candidates(problem, device, path)[0], "")
