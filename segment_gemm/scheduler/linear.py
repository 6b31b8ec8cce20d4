"""Chooses how a linear layer and its LoRA delta share their work."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from . import lora
from .formats import HALF
from .menus import GLUON_TILE
from .paths import Device
from .tiles import Tile, ceil_div, expected_tiles, power_of_two
from .tuning import H100

MAX_BASE_SPLITS = 4  # of K, in the concurrent form's base GEMM
MAX_FOLDED_SLICES = 3  # each has a TMA descriptor of its own


class Form(Enum):
    CONCURRENT = auto()  # shrink runs in the base GEMM's launch, and expand follows
    FOLDED = auto()  # expand is extra K steps of the base GEMM
    UNFUSED = auto()  # torch's GEMM, then shrink and expand


class Operands(NamedTuple):
    """What the operands' layouts allow."""

    tma_reads_base: bool  # x and the weight
    tma_reads_b: bool
    tma_writes_y: bool
    a_strides_agree: bool  # so that one shrink tile can span slices
    affine: bool


def form(
    problem: lora.Problem, widths: Sequence[int], operands: Operands, device: Device, path: str
) -> Form:
    if path != "sm90" or problem.format != HALF or not operands.tma_reads_base:
        return Form.UNFUSED
    if is_concurrent(problem.rows):
        return Form.CONCURRENT if operands.a_strides_agree else Form.UNFUSED
    foldable = operands.tma_reads_b and operands.tma_writes_y and not operands.affine
    if foldable and folds(problem.rows, widths, problem.k, device):
        return Form.FOLDED
    return Form.UNFUSED


def is_concurrent(rows: int) -> bool:
    return rows <= H100.concurrent_rows


def folds(rows: int, widths: Sequence[int], k: int, device: Device) -> bool:
    """Whether folding saves more than the Gluon kernel's last wave wastes."""
    tile, n = GLUON_TILE, sum(widths)
    tiles_within_slices = all(width % tile.n == 0 for width in widths[:-1])
    if not (device.gluon and tiles_within_slices and len(widths) <= MAX_FOLDED_SLICES):
        return False
    if 2 * rows * n <= H100.l2_resident_bytes:  # a second pass over a y in L2 is cheap
        return False
    tiles = ceil_div(rows, tile.m) * ceil_div(n, tile.n)
    rest = tiles % device.sms
    last_wave = 0 if rest == 0 else H100.half_tile_time if rest <= device.sms // 2 else 1
    folded_cost = (tiles // device.sms + last_wave) * device.sms * tile.m * tile.n * k
    return rows * n * (k + H100.second_pass_k) >= folded_cost


def folds_requests(rows: int, length: int, n: int, k: int, device: Device) -> bool:
    """`folds`, for a caller who also knows that each request has `length` rows."""
    height = GLUON_TILE.m
    few_tiles_mix = length % height == 0 or length >= H100.fold_request_tiles * height
    return few_tiles_mix and folds(rows, [n], k, device)


class Concurrent(NamedTuple):
    tile: Tile  # of the base GEMM
    splits: int  # of its K
    shrink: lora.Shrink


def concurrent(problem: lora.Problem, device: Device) -> Concurrent:
    """Two CTAs fit an SM: one of the base GEMM, and one of shrink."""
    rows, k = problem.rows, problem.k
    height, stages = power_of_two(16, rows, H100.concurrent_rows), 3 if rows > 32 else 4
    base = Tile("tma", height, 64, 128, stages, swap_ab=True)
    to_fill_sms = round(device.sms / ceil_div(problem.n, base.n))
    base_splits = max(1, min(MAX_BASE_SPLITS, to_fill_sms, k // H100.min_base_split_k))

    tile = Tile("pointer", 8, 16, 128, stages, swap_ab=True, k_slices=4)
    columns = ceil_div(lora.usual_width(problem), tile.n)
    room = int(device.sms / 2 / columns / expected_tiles(rows, problem.slots, 1, tile.m, 1))
    splits = max(1, min(2, room, k // H100.min_shrink_split_k))
    steps = ceil_div(k, splits * tile.k * tile.k_slices)
    return Concurrent(base, base_splits, lora.Shrink(tile, columns, splits, steps))
