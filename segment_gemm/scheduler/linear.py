"""Chooses how a linear layer and its LoRA delta share their work."""

import math
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from . import lora
from .formats import HALF
from .menus import GLUON_TILE
from .paths import Device
from .tiles import Tile, ceil_div, power_of_two
from .tuning import H100

MAX_BASE_SPLITS = 4  # of K, in the concurrent form's base GEMM
MAX_FOLDED_RANK = 511  # two ranks and a slot must fit in 30 bits
MAX_FOLDED_SLICES = 3  # each has a TMA descriptor of its own


class Form(Enum):
    CONCURRENT = auto()  # shrink runs beside the base GEMM, and expand follows
    FOLDED = auto()  # expand is extra stages of the base GEMM
    UNFUSED = auto()  # torch's GEMM, then shrink and expand


class Operands(NamedTuple):
    """What the operands' layouts allow."""

    tma_reads_base: bool  # x and the weight
    tma_reads_b: bool
    tma_writes_y: bool


def _form_and_reason(
    problem: lora.Problem, widths: Sequence[int], operands: Operands, device: Device, path: str
) -> tuple[Form, str]:
    if path != "sm90":
        return Form.UNFUSED, "only the sm90 path has fused forms"
    if problem.format != HALF:
        return Form.UNFUSED, "the fused forms are for 16-bit operands"
    if not operands.tma_reads_base:
        return Form.UNFUSED, "TMA cannot address x or the weight"
    if _concurrency_pays(problem, device):
        return Form.CONCURRENT, "few enough rows for shrink to hide beside the base GEMM"
    if not (operands.tma_reads_b and operands.tma_writes_y):
        return Form.UNFUSED, "TMA cannot address b or out, as folding needs"
    if not folds_slices(widths, problem.rank):
        return Form.UNFUSED, (
            f"folding takes at most {MAX_FOLDED_SLICES} slices, all but the last a multiple of "
            f"{GLUON_TILE.n // 2} wide, and a rank of at most {MAX_FOLDED_RANK}"
        )
    if not device.gluon:
        return Form.UNFUSED, "folding needs the Gluon kernel, which this Triton cannot build"
    if _folding_pays(problem, device):
        return Form.FOLDED, "more stages in the base GEMM cost less than a second pass over y"
    return Form.UNFUSED, "cuBLAS and a second pass over y are expected to beat the fused forms"


def form(
    problem: lora.Problem, widths: Sequence[int], operands: Operands, device: Device, path: str
) -> Form:
    return _form_and_reason(problem, widths, operands, device, path)[0]


def why_form(
    problem: lora.Problem, widths: Sequence[int], operands: Operands, device: Device, path: str
) -> str:
    return _form_and_reason(problem, widths, operands, device, path)[1]


def is_always_concurrent(rows: int) -> bool:
    return rows <= H100.concurrent_rows


def _vendor_us(rows: int, n: int, k: int) -> float:
    """About what cuBLAS takes, apart from its launch."""
    memory, arithmetic = 2 * n * k / H100.memory_bytes_per_us, 2 * rows * n * k / H100.flops_per_us
    return max(memory, arithmetic) + min(memory, arithmetic) / 8


def _concurrency_pays(problem: lora.Problem, device: Device) -> bool:
    """Whether hiding shrink saves more than our GEMM loses to cuBLAS, which has more tile sizes."""
    if is_always_concurrent(problem.rows) or problem.rows > H100.most_concurrent_rows:
        return is_always_concurrent(problem.rows)
    rows, n, k = _rounded(problem.rows), problem.n, problem.k
    vendor = _vendor_us(rows - 32, n, k)
    if rows > 256:
        return vendor <= H100.brief_product_us and problem.rank <= H100.usual_rank
    hidden = H100.hidden_shrink_us + 2 * rows * k / H100.memory_bytes_per_us
    return _base_us(base(problem, device), rows, n, k, device) <= vendor + hidden


def _gluon_tiles(problem: lora.Problem) -> int:
    return ceil_div(problem.rows, GLUON_TILE.m) * ceil_div(problem.n, GLUON_TILE.n)


def _tile_us(k: int, device: Device) -> float:
    return 2 * GLUON_TILE.m * GLUON_TILE.n * k * device.sms / H100.flops_per_us


def _waves(tiles: int, device: Device) -> float:
    """The Gluon kernel's time in tiles. It cuts its last wave into quarters or halves if they fit.

    With no branch here, one recorded program serves more row counts.
    """
    quarters, shares = ceil_div(tiles % device.sms * 4, device.sms), H100.last_wave_shares
    last = sum(share * ceil_div(quarters - i, 4) for i, share in enumerate(shares))
    return tiles // device.sms + last


def _folding_pays(problem: lora.Problem, device: Device) -> bool:
    """Whether a second pass over y costs more than the Gluon kernel's last wave and its stages."""
    rows, slots, rank, n, k = problem.rows, problem.slots, problem.rank, problem.n, problem.k
    waves = _waves(_gluon_tiles(problem), device)
    # A decode step may have many adapters in every tile, and a longer one in its first tiles.
    in_a_tile = min(slots, 32) * waves if rows <= H100.lora_prefill_rows else min(slots, 16)
    folded = waves * _tile_us(k, device)
    folded += in_a_tile * ceil_div(rank, 32) * H100.lora_stage_us
    if folded_shrink(problem, device).splits > 1:  # one more launch adds the partial sums
        folded += H100.launch_us
    expand = (4 * rows + 2 * min(slots, 16) * rank) * n / H100.memory_bytes_per_us
    if rank > H100.usual_rank:  # its products then take longer than its loads
        expand *= rank / H100.usual_rank
    return folded <= _vendor_us(rows, n, k) + expand + H100.launch_us


def folds_slices(widths: Sequence[int], rank: int) -> bool:
    """Whether each half of a Gluon tile lies within one slice, with a descriptor of its own."""
    whole_halves = all(width % (GLUON_TILE.n // 2) == 0 for width in widths[:-1])
    return whole_halves and len(widths) <= MAX_FOLDED_SLICES and rank <= MAX_FOLDED_RANK


class Base(NamedTuple):
    """The concurrent form's GEMM."""

    tile: Tile
    boxes: int  # of rows, in a tile
    splits: int  # of K


def _rounded(rows: int) -> int:
    """Up to a whole tile, as a plain number, so that one recorded program serves that range."""
    return int(power_of_two(16, rows, 64) if rows <= 64 else ceil_div(rows, 64) * 64)


def base_menu(rows: int) -> list[Base]:
    """All but the largest tile leave room on an SM for a CTA of shrink."""
    if rows <= 64:
        height = _rounded(rows)
        depths = (4, 5) if height == 64 else (4, 6)
        tiles = [Tile("tma", height, 64, 128, stages, swap_ab=True) for stages in depths]
    else:
        tiles = [
            Tile("tma", 64, 64, 128, stages=5, swap_ab=True),
            Tile("tma", 64, 128, 64, stages=7),
            Tile("tma", 128, 64, 64, stages=7, swap_ab=True),
            Tile("tma", 128, 128, 64, stages=5),
        ]
    if rows > 192:
        tiles.append(Tile("tma", 256, 128, 64, stages=4, warps=8, swap_ab=True))
    return [
        Base(tile, 2 if 64 < rows < tile.m else 1, splits)
        for tile in tiles
        for splits in range(1, MAX_BASE_SPLITS + 1)
    ]


def _base_us(choice: Base, rows: int, n: int, k: int, device: Device) -> float:
    """A soft maximum of three bounds: an SM's own rate, the pipeline's depth, and memory."""
    tile, splits = choice.tile, choice.splits
    ctas, depth = ceil_div(rows, tile.m) * ceil_div(n, tile.n) * splits, k / splits
    loads = 2 * (tile.m + tile.n) / H100.sm_bytes_per_us
    work = (
        ceil_div(ctas, device.sms) * depth * max(loads, 2 * tile.m * tile.n / H100.sm_flops_per_us)
    )
    resident = max(H100.base_shared_bytes // (2 * (tile.m + tile.n) * tile.k * tile.stages), 1)
    rounds = ceil_div(ctas, resident * device.sms) * depth / (tile.stages * tile.k)
    bounds = work, rounds * H100.load_latency_us, 2 * n * k / H100.memory_bytes_per_us
    summing = H100.split_us + 4 * splits * rows * n / H100.split_bytes_per_us
    return float(sum(bound**4 for bound in bounds) ** 0.25 + summing * (splits > 1))


def base(problem: lora.Problem, device: Device) -> Base:
    sizes = _rounded(problem.rows), problem.n, problem.k
    return min(base_menu(problem.rows), key=lambda choice: _base_us(choice, *sizes, device))


def concurrent_shrink(problem: lora.Problem, device: Device) -> lora.Shrink:
    """Small CTAs, and only as many as finish before the base GEMM, from whose SMs they take."""
    rows, width, k = _rounded(problem.rows), lora.usual_width(problem), problem.k
    tile = replace(lora.SOME_ROWS, k=64)
    alone = ceil_div(k, tile.k) * H100.shrink_step_us
    needed = math.ceil(alone / _vendor_us(rows, problem.n, k))
    if rows <= 16 or (rows <= 64 and width <= 64):
        tile, splits = lora.FEW_ROWS, 2
    elif problem.rank > H100.usual_rank:  # each CTA goes over its K more than once
        splits = lora.MAX_SPLITS
    elif rows <= H100.concurrent_rows:  # one long CTA would hold up a later wave of the GEMM
        splits = 2 if width >= 64 and rows > 64 and needed <= 4 else max(needed, 2)
    elif width <= 16:
        tile, splits = lora.FEW_ROWS, 1
    else:
        splits = min(needed, 2)
    splits = min(splits, lora.MAX_SPLITS, ceil_div(k, tile.k * tile.k_slices))
    return lora.Shrink(tile, ceil_div(width, tile.n), splits)


def early_shrink(problem: lora.Problem, row_tiles_each: int) -> lora.Shrink:
    """A shrink on few SMs, while the others run the Gluon kernel's first tiles."""
    width = power_of_two(16, problem.rank * problem.slices, 256)
    depth = 128 if width <= 64 else 64
    stages = min(H100.base_shared_bytes // (2 * (64 + width) * depth), 6)
    tile = Tile("pointer", 64, width, depth, stages, warps=8)
    row_tiles = ceil_div(problem.rows, tile.m) + min(problem.slots, 16) * 3 // 4
    return lora.Shrink(tile, columns=1, splits=1, row_ctas=ceil_div(row_tiles, row_tiles_each))


def folded_shrink(problem: lora.Problem, device: Device) -> lora.Shrink:
    """A tile needs h only at its end. So shrink can run early, on SMs that then take one tile less,
    which costs nothing if the last wave has that many idle. Otherwise it runs first, on all SMs.
    """
    first = lora.shrink(problem._replace(n=0), device)  # y does not exist yet, so L2 cannot hold it
    rows, k, width = problem.rows, problem.k, problem.rank * problem.slices
    tiles, tile_us = _gluon_tiles(problem), _tile_us(k, device)
    row_tile_us = 2 * (64 + width) * k / H100.shrink_bytes_per_us + H100.shrink_tile_start_us
    # Many waves start together at a barrier, which the late CTAs would miss.
    if row_tile_us > tile_us or width > 256 or tiles >= H100.many_waves * device.sms:
        return first
    most = int(0.9 * tile_us / row_tile_us) or 1
    early = min(
        (early_shrink(problem, each) for each in (ceil_div(most, 2), most)),
        key=lambda choice: _waves(tiles + choice.row_ctas, device),
    )
    delay = (_waves(tiles + early.row_ctas, device) - _waves(tiles, device)) * tile_us
    first_us = 2 * rows * k / H100.memory_bytes_per_us + H100.launch_us
    return early if early.row_ctas <= device.sms * 2 // 3 and delay <= first_us else first
