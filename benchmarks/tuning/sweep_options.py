"""What `sweep_layers` tries in place of each of the scheduler's decisions.

Each function takes the arguments of the rule that it replaces.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

from segment_gemm.scheduler import Device, concurrent, linear, lora, menus, moe
from segment_gemm.scheduler.lora import FEW_ROWS, SOME_ROWS
from segment_gemm.scheduler.tiles import Tile, ceil_div, expected_tiles, power_of_two

NARROW = Tile("pointer", 16, 16, 64, stages=3, swap_ab=True, k_slices=4)
TRIED = "the sweep tries it"
BASES = 8  # of the base GEMM's menu, those that the rules expect most of


def _shrinks(
    problem: lora.LoraProblem, tiles: list[Tile], device: Device, most_waves: int
) -> Iterator[lora.ShrinkChoice]:
    width, most_ctas = lora.usual_width(problem, device.tuning), most_waves * device.sms
    for tile in tiles:
        ctas = expected_tiles(problem.rows, problem.slots, width, tile.m, tile.n)
        for splits in (1, 2, 4, 8):
            deep_enough = splits * tile.k * tile.k_slices <= problem.k
            if (ctas * splits <= most_ctas or splits == 1) and deep_enough:
                yield lora.ShrinkChoice(tile, ceil_div(width, tile.n), splits)


def shrink(problem: lora.LoraProblem, device: Device) -> Iterator[lora.ShrinkChoice]:
    width, tiles = power_of_two(16, problem.rank * problem.slices, 128), []
    if problem.rows <= 48 * problem.slots or problem.rows < 512:
        tiles += [FEW_ROWS, SOME_ROWS]
    if problem.rows > 4 * problem.slots:
        tiles += [Tile("pointer", 64, min(width, 64), 128, stages=3)]
        tiles += [Tile("pointer", 64, width, 128, stages=4, warps=8)]
    if problem.rows > 1024 and width <= 32:
        tiles += [Tile("pointer", 64, width, 128, stages=1)]
    return _shrinks(problem, tiles, device, most_waves=10)


def expand(problem: lora.LoraProblem, device: Device) -> Iterator[lora.ExpandChoice]:
    for tile in lora.expand_menu(problem.rank).values():
        if tile.m <= 8 * problem.rows <= 4096 * tile.m:
            choice = lora.expand_on(tile)
            yield from (choice, choice._replace(tile=replace(tile, per_sm=4 * tile.per_sm)))


def form(problem: lora.LoraProblem, *_: Any) -> Iterator[linear.FormChoice]:
    yield linear.FormChoice(linear.Form.UNFUSED, TRIED)
    if problem.rows <= 2048:
        yield linear.FormChoice(linear.Form.CONCURRENT, TRIED)
    if problem.rows > lora.UNFOLDED_ROWS:
        yield linear.FormChoice(linear.Form.FOLDED, TRIED)


def base(problem: lora.LoraProblem, device: Device) -> Iterator[concurrent.Base]:
    menu = concurrent.base_menu(problem, device)
    yield from sorted(menu, key=lambda each: concurrent.base_us(each, problem, device))[:BASES]


def own_rank_expand(problem: lora.LoraProblem, device: Device) -> Iterator[lora.ExpandChoice]:
    yield lora.expand_streamed(problem)
    if problem.rank_first:
        yield lora.expand_by_rank(problem, device.tuning)


def concurrent_shrink(
    problem: lora.LoraProblem, gemm: concurrent.Base, device: Device
) -> Iterator[lora.ShrinkChoice]:
    tiles = concurrent.shrink_tiles(problem, gemm, device)
    if problem.rows <= 8 * problem.slots:
        tiles[1] = NARROW
    for choice in _shrinks(problem, tiles, device, most_waves=4):
        yield concurrent.shrink_on(problem, choice.tile, choice.splits, gemm, device)


def folded_shrink(problem: lora.LoraProblem, device: Device) -> Iterator[lora.ShrinkChoice]:
    yield lora.shrink(problem._replace(n=0), device)
    for row_tiles_each in (1, 2, 3, 4, 6) if problem.rank * problem.slices <= 256 else ():
        choice = linear.early_shrink(problem, row_tiles_each, device.tuning)
        if choice.row_ctas < device.sms:
            yield choice


def sorts(pairs: int, experts: int, device: Device) -> list[bool]:
    return [True, False] if pairs <= device.tuning.unsorted_pairs else []


def expert_tile(
    problem: menus.GemmProblem, device: Device, path: str, plain: bool, slots: int
) -> Iterator[moe.TileChoice]:
    if problem.rows <= device.tuning.unsorted_pairs:  # whether it sorts is varied instead
        return
    mean_rows, menu = problem.rows / problem.segments, menus.menu_for(problem, device, path)
    for regime, height in menus.BY_HEIGHT.items():
        if mean_rows / 6 <= height <= max(8 * mean_rows, 32) or regime is menus.Regime.LARGE:
            tile = moe.gathering_tile(regime, problem, device, slots > 0)
            tiles = [tile, replace(tile, stages=7 - tile.stages)] if height < 64 else [tile]
            if plain or menu[regime].kernel == "gluon":
                tiles.append(menu[regime])
            yield from (moe.TileChoice(each, TRIED) for each in tiles)


def loads_by_tma(tile: Tile, *_: Any) -> list[bool]:
    return [True, False] if tile.swap_ab else []


def expert_shrink(
    problem: lora.LoraProblem, experts: int, device: Device
) -> Iterator[moe.ExpertShrinkChoice]:
    width, mean_rows = lora.usual_width(problem, device.tuning), problem.rows / experts

    def on(tile: Tile, lanes: int, by_pair: bool = False) -> moe.ExpertShrinkChoice:
        return moe.ExpertShrinkChoice(
            tile, ceil_div(width, tile.n), min(lanes, problem.slots), by_pair
        )

    if mean_rows <= 32:
        for tile in (FEW_ROWS, replace(SOME_ROWS, m=8)):
            yield on(tile, 1, by_pair=True)
    if problem.rows > device.tuning.unsorted_pairs:
        tiles = [NARROW, SOME_ROWS] if mean_rows <= 128 else []
        for height, warps in ((32, 2), (64, 4)) if mean_rows > 8 else ():
            tiles += [Tile("pointer", height, power_of_two(16, width, 64), 64, 4, warps)]
        yield from (on(tile, lanes) for tile in tiles for lanes in (1, 4))


class Rule(NamedTuple):
    decision: str  # its name in the saved times
    module: ModuleType
    function: str
    options: Callable[..., Iterable[Any]]
    by_call: bool = False  # each call of it is a decision of its own


RULES = {
    "lora": [Rule("shrink", lora, "shrink", shrink), Rule("expand", lora, "expand", expand)],
    "linear": [
        Rule("form", linear, "choose", form),
        Rule("base GEMM", concurrent, "base", base),
        Rule("concurrent shrink", concurrent, "shrink", concurrent_shrink),
        Rule("folded shrink", linear, "folded_shrink", folded_shrink),
        Rule("expand", lora, "expand", own_rank_expand),
    ],
    "moe": [
        Rule("sort", moe, "sorts", sorts),
        Rule("GEMM", moe, "choose", expert_tile, by_call=True),
        Rule("weights by TMA", moe, "loads_by_tma", loads_by_tma, by_call=True),
        Rule("shrink", moe, "shrink", expert_shrink, by_call=True),
    ],
}
