"""Chooses the tile of a quantised GEMM that has few tiles, and how many CTAs share its K."""

from collections.abc import Sequence
from dataclasses import replace

from .concurrent import Base, rounded_rows, soft_maximum
from .formats import FP8, PACKED_K, W4A16
from .menus import GLUON_TILE, GemmProblem, why_not_tma
from .paths import Device
from .tiles import Tile, ceil_div, expected_tiles

MAX_SEGMENTS = 4
MAX_SPLITS = 8
SCAN_WIDTH = 32
PRODUCER_REGISTERS = 40


def _tile(m: int, n: int, stages: int, warps: int = 4) -> Tile:
    return Tile("split", m, n, PACKED_K, stages, warps, swap_ab=True, scan_width=SCAN_WIDTH)


# Those of four warps share an SM in pairs. All leave room for a CTA of LoRA's shrink.
TILES = {
    FP8: (
        _tile(16, 128, stages=5),
        _tile(32, 64, stages=7),
        _tile(32, 128, stages=4),
        _tile(64, 64, stages=5),
        _tile(96, 64, stages=4),
        _tile(128, 128, stages=5, warps=8),
    ),
    W4A16: (
        _tile(16, 128, stages=7),
        _tile(32, 128, stages=5),
        _tile(64, 64, stages=4),
        _tile(64, 256, stages=5, warps=8),
        _tile(96, 64, stages=3),
        _tile(96, 256, stages=4, warps=8),
        _tile(128, 128, stages=4, warps=8),
        _tile(128, 256, stages=3, warps=8),
    ),
}


def menu(problem: GemmProblem, device: Device, path: str) -> list[Tile]:
    """Empty if the kernel cannot take these operands, or would change a row's bits."""
    runs = device.gluon and not (why_not_tma(problem, path) or problem.no_tma_store)
    if not (runs and problem.may_split) or device.invariant or problem.is_thin(device.tuning):
        return []
    choices = (False, True) if problem.k > PACKED_K else (False,)
    tiles = TILES.get(problem.format, ())
    return [replace(tile, splits_k=splits_k) for tile in tiles for splits_k in choices]


def suits(problem: GemmProblem, device: Device, in_blocks: bool = True) -> bool:
    """Whether it beats the kernels that have large tiles, or more of them.

    FP8 scales `in_blocks` cost it the most. The segment GEMM assumes them, as `explain` sees none.
    """
    if problem.segments > MAX_SEGMENTS or problem.spare:
        return False
    rows, tuning = rounded_rows(problem.rows), device.tuning
    tiles = expected_tiles(rows, problem.segments, problem.n, GLUON_TILE.m, GLUON_TILE.n)
    if problem.format.packed:
        return tiles <= device.sms
    limits = tuning.split_in_blocks if in_blocks else tuning.split_by_channel
    waves = 1 if rows <= limits.few_rows else limits.waves
    return rows <= limits.most_rows and tiles <= device.sms * waves


def _us(choice: Base, problem: GemmProblem, device: Device) -> float:
    """The bounds are the busiest SM's products or loads, one CTA's chain of steps, and DRAM."""
    tile, tuning, format = choice.tile, device.tuning, choice.format
    costs = tuning.split_packed if format.packed else tuning.split_fp8
    tiles = expected_tiles(problem.rows, problem.segments, problem.n, tile.m, tile.n)
    waves = ceil_div(int(tiles) * choice.splits, device.sms)
    rounds, steps = ceil_div(waves, choice.resident(tuning)), problem.k / tile.k / choice.splits
    multiplying = 2 * (tile.m + costs.extra_rows) * tile.n * tile.k * device.sms
    step_us = multiplying / (tuning.flops_per_us * costs.speed)
    loading_us = choice.pipeline_bytes / tile.stages / costs.sm_bytes_per_us
    weights = min(problem.segments, problem.rows) * problem.n * problem.k
    us = soft_maximum(
        waves * steps * max(step_us, loading_us),
        rounds * steps * (step_us * 4 / tile.warps + costs.step_us),
        weights * format.w_bits / 8 / tuning.memory_bytes_per_us,
    )
    partial_bytes = 4 * choice.splits * problem.rows * problem.n
    summing = tuning.split_us + partial_bytes / costs.partial_bytes_per_us
    return us + rounds * costs.start_us + (choice.splits > 1) * summing


def options(problem: GemmProblem, tiles: Sequence[Tile]) -> list[Base]:
    """No split may be left without a step."""
    steps = ceil_div(problem.k, PACKED_K)
    counts = {ceil_div(steps, ceil_div(steps, count + 1)) for count in range(MAX_SPLITS)}
    return [
        Base(tile, count, format=problem.format)
        for tile in tiles
        for count in sorted(counts)
        if tile.splits_k == (count > 1)
    ]


def best_first(problem: GemmProblem, device: Device, tiles: Sequence[Tile]) -> list[Base]:
    """From `tiles`. TMA is slow on rows past the end of x, and many low tiles load each weight
    too often, so one that is too tall or too low is a last resort."""
    rounded = replace(problem, rows=rounded_rows(problem.rows), segments=int(problem.segments))
    heights = range(min(rounded.rows // (3 * rounded.segments or 1), 64), rounded.rows + 1)
    return sorted(
        options(problem, tiles),
        key=lambda choice: (choice.tile.m not in heights, _us(choice, rounded, device)),
    )


def choose(problem: GemmProblem, device: Device, tiles: Sequence[Tile]) -> Base:
    return best_first(problem, device, tiles)[0]


def registers(choice: Base) -> int:
    """For each thread at launch. The producers count as a warpgroup, and give most of theirs up.

    With fewer, ptxas would wait for each product of 4-bit weights before it dequantises the next.
    """
    consumers, tile = choice.tile.warps // 4, choice.tile
    sums = tile.m * tile.n // (128 * consumers)
    besides = 40 * tile.n // (64 * consumers) if choice.format.packed else sums + tile.m // 4
    needed = consumers * max(sums + besides + 32, 56) + PRODUCER_REGISTERS
    return min(max(8 * ceil_div(needed, 8 * (consumers + 1)), tile.m // 2 + 32), 168)


def consumer_registers(choice: Base) -> int:
    consumers = choice.tile.warps // 4
    return ((consumers + 1) * registers(choice) - PRODUCER_REGISTERS) // consumers // 8 * 8
