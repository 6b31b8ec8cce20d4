"""Chooses the tiles of a linear layer's concurrent form: a base GEMM and a shrink at once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from . import lora
from .paths import Device
from .tiles import Tile, ceil_div, expected_tiles, power_of_two
from .tuning import Tuning

MAX_BASE_SPLITS = 4  # of K


def rounded_rows(rows: int) -> int:
    """Up to a whole tile, as a plain number, so that one recorded program serves that range."""
    step = 64 if rows <= 512 else 128
    return int(power_of_two(16, rows, 64) if rows <= 64 else ceil_div(rows, step) * step)


def _power_of_two_within(size: int) -> int:
    return 1 << (size.bit_length() - 1)


def soft_maximum(bounds: Sequence[float], power: int) -> float:
    """Bounds that are near each other overlap imperfectly, the more so with a low `power`."""
    return float(sum(bound**power for bound in bounds) ** (1 / power))


def _rows_of_a(problem: lora.LoraProblem, tuning: Tuning) -> int:
    """That a step reads. One with prompts has fewer adapters than a decode step."""
    most = 32 if problem.rows <= tuning.lora_prefill_rows else tuning.adapters_with_prompts
    return min(problem.slots, problem.rows, most) * problem.rank * problem.slices


def reading_us(problem: lora.LoraProblem, tuning: Tuning) -> float:
    """The time that shrink needs to read x and A."""
    return 2 * (problem.rows + _rows_of_a(problem, tuning)) * problem.k / tuning.memory_bytes_per_us


class Base(NamedTuple):
    """The base GEMM."""

    tile: Tile
    row_boxes: int  # in a tile
    splits: int  # of K

    @property
    def widths(self) -> tuple[int, int]:
        """Of the weight's two boxes, which are powers of two. The second may be 0."""
        first = _power_of_two_within(self.tile.n)
        return first, self.tile.n - first

    def resident(self, tuning: Tuning) -> int:
        """CTAs on an SM."""
        return max(tuning.base_shared_bytes // _pipeline_bytes(self.tile), 1)

    def ctas(self, problem: lora.LoraProblem) -> int:
        return ceil_div(problem.rows, self.tile.m) * ceil_div(problem.n, self.tile.n) * self.splits


def _pipeline_bytes(tile: Tile) -> int:
    return 2 * (tile.m + tile.n) * tile.k * tile.stages


def base_menu(rows: int) -> list[Base]:
    """Every tile leaves room on its SM for a CTA of shrink."""
    if rows <= 64:
        height = rounded_rows(rows)
        depths = (5,) if height == 64 else (4, 6)
        tiles = [Tile("tma", height, 64, 128, stages, swap_ab=True) for stages in depths]
    else:
        tiles = [
            Tile("tma", 64, 64, 128, stages=5, swap_ab=True),
            Tile("tma", 64, 128, 64, stages=7),
            Tile("tma", 128, 64, 128, stages=4, swap_ab=True),
            Tile("tma", 128, 128, 64, stages=5),
            Tile("tma", 128, 192, 64, stages=4, swap_ab=True),
        ]
    menu = [
        Base(tile, 2 if 64 < rows < tile.m else 1, splits)
        for tile in tiles
        for splits in range(1, MAX_BASE_SPLITS + 1)
    ]
    if rows > 128:
        largest = Tile("tma", 256, 128, 64, stages=4, warps=8, swap_ab=True)
        menu.append(Base(largest, 2 if rows < largest.m else 1, splits=1))
    return menu


def base_us(choice: Base, problem: lora.LoraProblem, device: Device) -> float:
    """While shrink runs. The bounds are an SM's own rate, the pipeline's depth, L2 and DRAM."""
    tile, ctas, depth = choice.tile, choice.ctas(problem), problem.k / choice.splits
    tuning = device.tuning
    loaded, flops = 2 * (tile.m + tile.n) * depth, 2 * tile.m * tile.n * depth
    one = max(loaded / tuning.sm_bytes_per_us, flops * device.sms / tuning.flops_per_us)
    trips = ceil_div(ctas, choice.resident(tuning) * device.sms) * depth / (tile.stages * tile.k)
    bounds = [
        ceil_div(ctas, device.sms) * one,
        trips * tuning.load_latency_us,
        ctas * loaded / tuning.l2_bytes_per_us,
        2 * problem.n * problem.k / tuning.memory_bytes_per_us + reading_us(problem, tuning),
    ]
    us = soft_maximum(bounds, 8)
    if problem.rows > tuning.concurrent_rows and ctas > device.sms * 3 // 4:
        us += reading_us(problem, tuning) / 2  # with too few idle SMs, it slows the others
    if choice.splits > 1:
        partial_bytes = 4 * choice.splits * problem.rows * problem.n
        us += tuning.split_us + partial_bytes / tuning.split_bytes_per_us
    return us


def base(problem: lora.LoraProblem, device: Device) -> Base:
    rounded = problem._replace(rows=rounded_rows(problem.rows))
    return min(base_menu(problem.rows), key=lambda choice: base_us(choice, rounded, device))


def in_lockstep(problem: lora.LoraProblem, gemm: Base, device: Device) -> bool:
    """Whether the base GEMM starts only on an idle GPU, where consecutive CTAs land on neighbouring
    SMs, and L2 merges their loads. That repays the later start in one full wave of tall tiles.
    """
    ctas = gemm.ctas(problem._replace(rows=rounded_rows(problem.rows)))
    return problem.rows > 64 and device.sms * 2 // 3 <= ctas <= device.sms


def shrink_tiles(problem: lora.LoraProblem, gemm: Base, device: Device) -> list[Tile]:
    """A low and a tall one, which fit in the shared memory that the base GEMM leaves."""
    width = power_of_two(16, lora.usual_width(problem, device.tuning), 64)
    tall = Tile("pointer", 64, width, 64, stages=3)
    room = device.shared_memory - 2048 - gemm.resident(device.tuning) * _pipeline_bytes(gemm.tile)
    return [
        replace(lora.SOME_ROWS, k=64, stages=3),
        tall if _pipeline_bytes(tall) <= room else replace(tall, k=32, stages=4),
    ]


def shrink_on(
    problem: lora.LoraProblem, tile: Tile, splits: int, gemm: Base, device: Device
) -> lora.ShrinkChoice:
    """Its CTAs stay until the base GEMM ends, so any that found no room would start only then."""
    idle = -gemm.ctas(problem._replace(rows=rounded_rows(problem.rows))) % device.sms
    room = device.sms + idle * (device.shared_memory // _pipeline_bytes(tile) - 1)
    columns = ceil_div(lora.usual_width(problem, device.tuning), tile.n)
    row_ctas = room // (columns * splits) or 1
    return lora.ShrinkChoice(tile, columns, splits, row_ctas=row_ctas, concurrent=True)


def shrink(problem: lora.LoraProblem, gemm: Base, device: Device) -> lora.ShrinkChoice:
    """Only as many CTAs as finish in time, since each takes from an SM of the base GEMM."""
    problem = problem._replace(rows=rounded_rows(problem.rows))
    tuning, rows, width = device.tuning, problem.rows, lora.usual_width(problem, device.tuning)
    low, tall = shrink_tiles(problem, gemm, device)
    if problem.rank_first and rows <= tuning.lora_prefill_rows:
        splits = tuning.padded_splits if rows > 16 else lora.MAX_SPLITS
        return shrink_on(problem, low, max(min(splits, problem.k // low.k), 1), gemm, device)
    most_low = tuning.lora_prefill_rows if width > 16 else tuning.low_shrink_rows
    tile = tall if rows > most_low else low
    # A CTA for each SM, and more as A grows beside the base weight.
    wanted = device.sms * (1 + _rows_of_a(problem, tuning) / problem.n) / (2 if tile.n <= 16 else 1)
    tiles = expected_tiles(rows, problem.slots, width, tile.m, tile.n)
    summed = lora.MAX_SPLITS if rows <= 64 else lora.MAX_SPLITS // 2  # expand reads every split
    most = min(int(wanted / tiles), summed, problem.k // tile.k)
    return shrink_on(problem, tile, _power_of_two_within(max(most, 1)), gemm, device)
