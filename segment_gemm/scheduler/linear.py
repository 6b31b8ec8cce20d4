"""Chooses how a linear layer and its LoRA delta share their work."""

from collections.abc import Sequence
from typing import NamedTuple

from . import lora
from .gemm import SPECIALIZED, blocks
from .paths import Device
from .tiles import Tile, ceil_div, power_of_two

FEW_ROWS = 64  # up to here shrink runs beside the base GEMM
MOST_PARTS = 4
MOST_FOLDED_SLICES = 3  # each has a descriptor of its own
SECOND_PASS = 530  # reading and writing y again costs as much as this much more K


class Beside(NamedTuple):
    tile: Tile  # of the base GEMM
    parts: int  # blocks along its K
    shrink: lora.Shrink


def beside(rows: int, slots: int, n: int, k: int, rank: int, slices: int, device: Device) -> Beside:
    """Two blocks fit a multiprocessor: one of the base GEMM, and one of shrink."""
    tile = Tile("tma", power_of_two(16, rows, FEW_ROWS), 64, 128, 3 if rows > 32 else 4, swap=True)
    parts = max(1, min(MOST_PARTS, round(device.sms / ceil_div(n, tile.n)), k // 512))
    low = Tile("pointer", 8, 16, 128, tile.stages, swap=True, slices=4)
    columns = ceil_div(min(rank, lora.USUAL_RANK) * slices, low.n)
    places = int(device.sms / 2 / columns / blocks(rows, slots, 1, low.m, 1))
    count = max(1, min(2, places, k // 1024))
    shrink = lora.Shrink(low, columns, count, ceil_div(k, count * low.k * low.slices))
    return Beside(tile, parts, shrink)


def foldable(widths: Sequence[int], device: Device) -> bool:
    """No tile of the specialised kernel may span two slices."""
    whole = all(width % SPECIALIZED.n == 0 for width in widths[:-1])
    return device.gluon and whole and len(widths) <= MOST_FOLDED_SLICES


def folds(rows: int, widths: Sequence[int], k: int, device: Device) -> bool:
    """Whether folding saves more than the specialised kernel's last wave wastes."""
    tile, n = SPECIALIZED, sum(widths)
    if 2 * rows * n <= lora.KEPT_IN_L2 or not foldable(widths, device):  # a pass over L2 is cheap
        return False
    waves, rest = divmod(ceil_div(rows, tile.m) * ceil_div(n, tile.n), device.sms)
    last = 0 if not rest else 0.62 if rest <= device.sms // 2 else 1
    return rows * n * (k + SECOND_PASS) >= (waves + last) * device.sms * tile.m * tile.n * k
