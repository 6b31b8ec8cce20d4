"""Chooses the tiles of a linear layer's concurrent form: a base GEMM and a shrink at once."""

from dataclasses import replace
from typing import NamedTuple

from . import lora
from .decisions import decision
from .formats import HALF, Format
from .paths import Device
from .tiles import ALL_REGISTERS, Tile, ceil_div, expected_tiles, power_of_two, power_of_two_within
from .tuning import Tuning

MAX_BASE_SPLITS = 4  # of K
_LOW_SHRINK = replace(lora.SOME_ROWS, k=64, stages=3)
NARROW_SHRINK = Tile("pointer", 16, 16, 64, stages=3, swap_ab=True, k_slices=4)
_LOW_REGISTERS = 80  # left to itself ptxas takes fewer, and the shrink is up to a tenth slower


def rounded_rows(rows: int) -> int:
    """Up to a whole box, as a plain number, so that one recorded program serves that range."""
    step = 32 if rows <= 384 else 64 if rows <= 512 else 128
    return int(power_of_two(16, rows, 64) if rows <= 64 else ceil_div(rows, step) * step)


def soft_maximum(*bounds: float) -> float:
    """Bounds that are near each other overlap imperfectly."""
    return float(sum(bound**5 for bound in bounds) ** (1 / 5))


def _rows_of_a(problem: lora.LoraProblem, tuning: Tuning) -> int:
    """That a step reads. One with prompts has fewer adapters than a decode step."""
    most = 32 if problem.rows <= tuning.lora_prefill_rows else tuning.adapters_with_prompts
    return min(problem.slots, problem.rows, most) * lora.mean_rank(problem) * problem.slices


def reading_us(problem: lora.LoraProblem, tuning: Tuning) -> float:
    """The time that shrink needs to read x and A."""
    return 2 * (problem.rows + _rows_of_a(problem, tuning)) * problem.k / tuning.memory_bytes_per_us


def _boxes(side: int) -> tuple[int, int]:
    """Two powers of two that add up to `side`. The second may be 0."""
    return power_of_two_within(side), side - power_of_two_within(side)


class Base(NamedTuple):
    """The base GEMM."""

    tile: Tile
    splits: int  # of K
    halved: bool = False  # x has fewer rows than one box of the tile's height
    format: Format = HALF

    @property
    def pipeline_bytes(self) -> int:
        return _pipeline_bytes(self.tile, self.format)

    @property
    def heights(self) -> tuple[int, int]:
        """Of the boxes of x."""
        return (self.tile.m // 2,) * 2 if self.halved else _boxes(self.tile.m)

    @property
    def widths(self) -> tuple[int, int]:
        """Of the weight's boxes."""
        return _boxes(self.tile.n)

    @property
    def registers(self) -> int:
        """Its sums and a few more, which leaves the rest to shrink."""
        sums = self.tile.m * self.tile.n // (32 * self.tile.warps)
        return min(max(sums + 48, 96), ALL_REGISTERS)

    def slowdown(self, tuning: Tuning) -> float:
        """Of the tensor cores, which read the weight again for a second, low box of x."""
        return 1 + (_boxes(self.tile.m)[1] > 0) * tuning.low_box

    def resident(self, tuning: Tuning) -> int:
        """CTAs on an SM."""
        return max(tuning.base_shared_bytes // self.pipeline_bytes, 1)

    def ctas(self, problem: lora.LoraProblem) -> int:
        return ceil_div(problem.rows, self.tile.m) * ceil_div(problem.n, self.tile.n) * self.splits


def _pipeline_bytes(tile: Tile, format: Format = HALF) -> int:
    steps = tile.stages if tile.k_slices == 1 else (tile.stages - 1) * tile.k_slices
    return (tile.m * format.x_bits + tile.n * format.w_bits) * tile.k * steps // 8


def _tile(m: int, n: int, k: int, stages: int, warps: int = 4) -> Tile:
    return Tile("tma", m, n, k, stages, warps, swap_ab=True)


# Every tile leaves room on its SM for a CTA of shrink. Of two that tie, the first is faster.
_TILES = (
    _tile(64, 64, 128, stages=6),
    _tile(128, 64, 128, stages=4),
    _tile(64, 128, 64, stages=6),
    _tile(96, 128, 64, stages=6),
    _tile(128, 128, 64, stages=5),
    _tile(128, 192, 64, stages=4),
    _tile(128, 256, 64, stages=4, warps=8),
    _tile(160, 64, 64, stages=6),
    _tile(160, 128, 64, stages=5),
    _tile(192, 64, 64, stages=6),
)


def base_menu(problem: lora.LoraProblem, device: Device) -> list[Base]:
    rows, menu = problem.rows, []
    height = rounded_rows(rows)
    for splits in range(1, 2 if device.invariant else MAX_BASE_SPLITS + 1):
        if rows <= 64:  # with a shorter pipeline, two CTAs share an SM
            shares = ceil_div(problem.n, 64) * splits > device.sms
            tiles = [_tile(height, 64, 128, stages=5 if height == 64 else 4 if shares else 6)]
        elif rows <= 128:
            tiles = [each for each in _TILES if each.m in (64, 128, height) and each.n < 256]
        else:
            tiles = [each for each in _TILES if each.m != 96]
        menu += [Base(tile, splits, tile.m == 128 and rows < 128) for tile in tiles]
    return menu


def _shrink_room(gemm: Base, problem: lora.LoraProblem, tile: Tile, device: Device) -> int:
    """How many CTAs of shrink fit beside the base GEMM. Its last wave leaves some SMs more room."""
    ctas = gemm.ctas(problem)
    staying = gemm.resident(device.tuning) - 1 if ctas > device.sms else 0
    free = device.shared_memory - staying * gemm.pipeline_bytes
    return device.sms + -ctas % device.sms * (free // _pipeline_bytes(tile) - 1)


def _shrink_us(gemm: Base, problem: lora.LoraProblem, device: Device) -> float:
    """Its few CTAs keep so little in flight that memory's latency sets the time of a step."""
    tile, width = _LOW_SHRINK, lora.mean_rank(problem) * problem.slices
    steps = expected_tiles(problem.rows, min(problem.slots, 32), width, tile.m, tile.n) * problem.k
    room, tuning = _shrink_room(gemm, problem, tile, device), device.tuning
    is_heavy = gemm.heights[1] > 0 or gemm.tile.warps > 4
    starves = is_heavy and tuning.starving_ctas * device.sms < gemm.ctas(problem) <= device.sms
    return steps / tile.k / room * tuning.shrink_step_us * (tuning.starved_shrink if starves else 1)


def _gemm_us(choice: Base, problem: lora.LoraProblem, device: Device) -> float:
    """The bounds are the busiest SM, L2 and DRAM."""
    tile, ctas, depth = choice.tile, choice.ctas(problem), problem.k / choice.splits
    tuning = device.tuning
    loaded, flops = 2 * (tile.m + tile.n) * depth, 2 * tile.m * tile.n * depth
    multiplying = flops * device.sms / tuning.flops_per_us * choice.slowdown(tuning)
    us = soft_maximum(
        ceil_div(ctas, device.sms) * max(loaded / tuning.sm_bytes_per_us, multiplying),
        ctas * loaded / tuning.l2_bytes_per_us,
        2 * problem.n * problem.k / tuning.memory_bytes_per_us + reading_us(problem, tuning),
    )
    partial_bytes = 4 * choice.splits * problem.rows * problem.n
    return us + (choice.splits > 1) * (tuning.split_us + partial_bytes / tuning.split_bytes_per_us)


def base_us(choice: Base, problem: lora.LoraProblem, device: Device) -> float:
    """Until shrink has ended too. With few rows it always has room enough."""
    has_many_rows = problem.rows > device.tuning.lora_decode_rows
    shrink = has_many_rows * _shrink_us(choice, problem, device)
    return soft_maximum(_gemm_us(choice, problem, device), shrink)


@decision("base GEMM")
def base(problem: lora.LoraProblem, device: Device) -> Base:
    rounded = problem._replace(rows=rounded_rows(problem.rows))
    return min(base_menu(problem, device), key=lambda choice: base_us(choice, rounded, device))


def keeps_up(problem: lora.LoraProblem, device: Device) -> bool:
    """Whether the base GEMM is near enough to cuBLAS's speed for a hidden shrink to make it up.

    cuBLAS has tiles of more sizes, which count once there are several waves to fill. While reading
    the weight takes as long as multiplying, they count only beside the shrink of padded slots.
    """
    gemm, tuning = base(problem, device), device.tuning
    if _shrink_us(gemm, problem, device) > tuning.late_shrink * _gemm_us(gemm, problem, device):
        return False
    if device.invariant:  # the other form has no cuBLAS either
        return True
    balanced_rows = rounded_rows(int(tuning.flops_per_us / tuning.memory_bytes_per_us))
    if problem.rows <= balanced_rows and not problem.rank_first:
        return True
    waves = ceil_div(gemm.ctas(problem), device.sms)
    computed = waves * device.sms * gemm.tile.m * gemm.tile.n / gemm.splits
    useful = problem.rows * problem.n / (computed * gemm.slowdown(tuning))
    return waves == 1 or useful >= tuning.full_waves


def in_lockstep(problem: lora.LoraProblem, gemm: Base, device: Device) -> bool:
    """Whether the base GEMM starts only on an idle GPU, where consecutive CTAs land on neighbouring
    SMs, and L2 merges their loads. That repays the later start if row tiles share the weight.
    """
    ctas = gemm.ctas(problem._replace(rows=rounded_rows(problem.rows)))
    return problem.rows > gemm.tile.m and ctas >= device.sms // 2


def shrink_tiles(problem: lora.LoraProblem, gemm: Base, device: Device) -> list[Tile]:
    """A low and a tall one, which fit in the shared memory that the base GEMM leaves.

    A quantised GEMM ends sooner, so where its CTA leaves room the low one has more loads in flight.
    """
    is_deep = gemm.format != HALF and (gemm.tile.m, gemm.tile.n) == (128, 128)
    width = power_of_two(16, lora.usual_width(problem, device.tuning), 64)
    tall = Tile("pointer", 64, width, 64, stages=3)
    room = device.shared_memory - 2048 - gemm.resident(device.tuning) * gemm.pipeline_bytes
    return [
        replace(_LOW_SHRINK, stages=5) if is_deep else _LOW_SHRINK,
        tall if _pipeline_bytes(tall) <= room else replace(tall, k=32, stages=4),
    ]


def shrink_on(
    problem: lora.LoraProblem, tile: Tile, splits: int, gemm: Base, device: Device
) -> lora.ShrinkChoice:
    """Its CTAs stay until the base GEMM ends, so any that found no room would start only then."""
    room = _shrink_room(gemm, problem._replace(rows=rounded_rows(problem.rows)), tile, device)
    columns = ceil_div(lora.usual_width(problem, device.tuning), tile.n)
    is_low = (tile.m, tile.n) == (_LOW_SHRINK.m, _LOW_SHRINK.n)
    registers = _LOW_REGISTERS if is_low and problem.slices <= 4 else None  # more would spill
    row_ctas = room // (columns * splits) or 1
    return lora.ShrinkChoice(tile, columns, splits, registers, row_ctas, concurrent=True)


@decision("concurrent shrink")
def shrink(problem: lora.LoraProblem, gemm: Base, device: Device) -> lora.ShrinkChoice:
    """Only as many CTAs as finish in time, since each takes from an SM of the base GEMM."""
    problem = problem._replace(rows=rounded_rows(problem.rows))
    tuning, rows, width = device.tuning, problem.rows, lora.usual_width(problem, device.tuning)
    low, tall = shrink_tiles(problem, gemm, device)
    most_low = tuning.lora_prefill_rows if width > 16 else tuning.low_shrink_rows
    if width <= 16 and gemm.format == HALF:
        most_low = min(most_low, max(tuning.low_shrink_mean_rows * problem.slots, 64))
    has_registers = not (gemm.format.scaled and gemm.tile.warps > 4)  # for the tall one
    tile = tall if rows > most_low and has_registers and not problem.rank_first else low
    if device.invariant:
        return shrink_on(problem, tile, lora.fixed_splits(problem.k), gemm, device)
    tiles_are_a_guess = problem.rank_first or rows > tuning.lora_decode_rows or tile is tall
    if tiles_are_a_guess:
        few_rows = 16 if problem.n > tuning.wide_expand else 64  # expand reads every split
        splits = tuning.usual_splits if rows > few_rows else lora.MAX_SPLITS
        return shrink_on(problem, tile, max(min(splits, problem.k // tile.k), 1), gemm, device)
    has_thin_slices = problem.slices > 1 and problem.rank <= NARROW_SHRINK.n
    is_one_wave = gemm.format == HALF and gemm.ctas(problem) <= device.sms
    if has_thin_slices and is_one_wave and rows <= 8 * problem.slots:  # the low tile is part empty
        splits = 2 if rows <= 64 and problem.k >= 2 * lora.SPLIT_GRAIN else 1
        return shrink_on(problem, NARROW_SHRINK, splits, gemm, device)
    # A CTA for each SM, and more as A grows beside the base weight.
    wanted = device.sms * (1 + _rows_of_a(problem, tuning) / problem.n) / (2 if tile.n <= 16 else 1)
    tiles = expected_tiles(rows, problem.slots, width, tile.m, tile.n)
    summed = lora.MAX_SPLITS if rows <= 64 or problem.n <= problem.k else lora.MAX_SPLITS // 2
    most = min(int(wanted / tiles), summed, problem.k // tile.k)
    return shrink_on(problem, tile, power_of_two_within(max(most, 1)), gemm, device)
