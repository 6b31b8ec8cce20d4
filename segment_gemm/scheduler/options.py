"""What may take the place of each rule's choice. Each function has the arguments of its rule.

Every option must give the right result for those arguments, however slowly.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from . import concurrent, linear, lora, menus, moe, split_k
from .decisions import Option
from .formats import HALF, Format
from .lora import FEW_ROWS, SOME_ROWS, LoraProblem
from .paths import Device
from .tiles import Tile, ceil_div, expected_tiles, fit, power_of_two

_OTHER_ROWS = [2**power for power in range(18)]  # at which a rule is asked for its other tiles
_MOST_CONCURRENT_ROWS = 2048
_PROMISING_BASES = 8  # of the base GEMM's menu, those that the rules expect most of


def _name(tile: Tile, **counts: int) -> str:
    every = {"stages": tile.stages, "warps": tile.warps, "k_slices": tile.k_slices, **counts}
    numbers = " ".join(f"{name}={count}" for name, count in every.items() if count != 1)
    return f"{tile.kernel} {tile.m}x{tile.n}x{tile.k} {numbers}"


def _split(
    problem: LoraProblem, tiles: dict[Tile, bool], device: Device, most_waves: int
) -> Iterator[Option]:
    """Shrinks, from tiles and whether each is promising."""
    width = lora.usual_width(problem, device.tuning)
    for tile, promising in tiles.items() if problem.format == HALF else ():
        ctas = expected_tiles(problem.rows, problem.slots, width, tile.m, tile.n)
        for splits in (1, 2, 4, lora.MAX_SPLITS):
            if splits * tile.k * tile.k_slices <= problem.k:
                choice = lora.ShrinkChoice(tile, ceil_div(width, tile.n), splits)
                suits = splits == 1 or ctas * splits <= most_waves * device.sms
                yield Option(_name(tile, splits=splits), choice, promising and suits)


def shrink(problem: LoraProblem, device: Device) -> Iterator[Option]:
    rows, width = problem.rows, power_of_two(16, problem.rank * problem.slices, 128)
    low, tall = rows <= 48 * problem.slots or rows < 512, rows > 4 * problem.slots
    wide = Tile("pointer", 64, width, 128 if device.mma_reads_smem else 64, stages=4, warps=8)
    tiles = {FEW_ROWS: low, SOME_ROWS: low, wide: tall}
    tiles[replace(wide, n=min(width, 64), stages=3, warps=4)] = tall
    if width <= 32 and device.mma_reads_smem:
        tiles[replace(wide, stages=1, warps=4)] = rows > 1024
    fitted = {fit(tile, device, HALF): promising for tile, promising in tiles.items()}
    registers = lora.shrink_registers(problem, device)
    for option in _split(problem, fitted, device, most_waves=10):
        yield option._replace(choice=option.choice._replace(registers=registers))


def expand(problem: LoraProblem, device: Device) -> Iterator[Option]:
    rows, slots = problem.rows, problem.slots
    choices = [lora.expand(problem._replace(rows=other), device) for other in _OTHER_ROWS]
    if problem.format == HALF and device.mma_reads_smem:
        for tile in lora.expand_menu(problem.rank).values():
            choice, more = lora.expand_on(tile), replace(tile, per_sm=4 * tile.per_sm)
            choices += [choice, choice._replace(tile=more)]
        if problem.rank <= lora.MAX_STREAMED_RANK:
            choices.append(lora.expand_streamed(problem))
        for other in (1, _OTHER_ROWS[-1]) if problem.rank_first else ():
            choices.append(lora.expand_by_rank(problem._replace(rows=other), device.tuning))
    for choice in choices:
        kind = "by rank" if choice.by_rank else "streamed" if choice.streamed else "tiled"
        tile, promising = choice.tile, not problem.rank_first or rows > lora.UNFOLDED_ROWS
        tiles = expected_tiles(rows, slots, problem.n, tile.m, tile.n)
        promising &= tile.m <= 16 * max(rows // slots, 1) and rows <= 512 * tile.m
        promising &= tile.per_sm <= 8 or 4 * tiles > tile.per_sm * device.sms  # or it is no change
        name = f"{kind} {_name(tile, per_sm=tile.per_sm or 1)}"
        yield Option(name, choice, promising or kind != "tiled")


def _forms(runs_beside: bool, folds: bool) -> Iterator[Option]:
    legal = {
        linear.Form.UNFUSED: True,
        linear.Form.CONCURRENT: runs_beside,
        linear.Form.FOLDED: folds,
    }
    for each in filter(legal.get, legal):
        yield Option(each.name.lower(), linear.FormChoice(each, each.value))


def form(
    problem: LoraProblem,
    widths: Sequence[int],
    operands: linear.Operands,
    device: Device,
    path: str,
) -> Iterator[Option]:
    fuses = path == "sm90" and problem.format == HALF and operands.tma_reads_base
    folds = fuses and not linear.why_not_folded(problem, widths, operands, device)
    yield from _forms(
        runs_beside=fuses and problem.rows <= _MOST_CONCURRENT_ROWS,
        folds=folds and problem.rows > lora.UNFOLDED_ROWS,
    )


def base(problem: LoraProblem, device: Device) -> Iterator[Option]:
    rounded = problem._replace(rows=concurrent.rounded_rows(problem.rows))
    menu = concurrent.base_menu(problem, device)
    for nth, each in enumerate(sorted(menu, key=lambda b: concurrent.base_us(b, rounded, device))):
        yield Option(_name(each.tile, splits=each.splits), each, nth < _PROMISING_BASES)


def quantized_form(
    problem: LoraProblem,
    format: Format,
    in_blocks: bool,
    widths: Sequence[int],
    operands: linear.Operands,
    device: Device,
    path: str,
) -> Iterator[Option]:
    fuses = linear.fuses_quantized(linear.split_problem(problem, format), operands, device, path)
    folds = not (format.packed or linear.why_not_folded(problem, widths, operands, device))
    yield from _forms(
        runs_beside=fuses and problem.rows <= device.tuning.most_concurrent_rows,
        folds=fuses and folds and problem.rows > lora.UNFOLDED_ROWS,
    )


def quantized_base(problem: LoraProblem, format: Format, device: Device) -> Iterator[Option]:
    gemm = linear.split_problem(problem, format)
    for nth, each in enumerate(
        split_k.best_first(gemm, device, split_k.menu(gemm, device, "sm90"))
    ):
        choice = linear.for_rows(each, problem.rows)
        yield Option(_name(each.tile, splits=each.splits), choice, nth < _PROMISING_BASES)


def concurrent_shrink(
    problem: LoraProblem, gemm: concurrent.Base, device: Device
) -> Iterator[Option]:
    low, tall = concurrent.shrink_tiles(problem, gemm, device)
    few = problem.rows <= 8 * problem.slots
    for option in _split(
        problem, {low: True, tall: not few, concurrent.NARROW_SHRINK: few}, device, most_waves=4
    ):
        tile, splits = option.choice.tile, option.choice.splits
        yield option._replace(choice=concurrent.shrink_on(problem, tile, splits, gemm, device))


def folded_shrink(problem: LoraProblem, device: Device) -> Iterator[Option]:
    yield Option("first", lora.shrink(problem._replace(n=0), device))
    for each in (1, 2, 3, 4, 6) if problem.rank * problem.slices <= 256 else ():
        choice = linear.early_shrink(problem, each, device.tuning)
        yield Option(f"early row_tiles={each}", choice, choice.row_ctas < device.sms)


def sort(pairs: int, experts: int, format: Format, device: Device) -> Iterator[Option]:
    yield Option("yes", True)
    if pairs <= device.tuning.unsorted_pairs:
        yield Option("no", False)


def expert_tile(
    problem: menus.GemmProblem, device: Device, path: str, plain: bool, slots: int
) -> Iterator[Option]:
    """Which tiles can run a GEMM depends on its rows only through the sort."""
    is_sorted = moe.sorts(problem.rows, problem.segments, problem.format, device)
    ruled, others = replace(device, decisions=None), [replace(problem, rows=n) for n in _OTHER_ROWS]
    tiles = [moe.choose(other, ruled, path, plain, slots).tile for other in others]
    for regime in menus.BY_HEIGHT if is_sorted and not problem.format.packed else ():
        tiles.append(tile := moe.gathering_tile(regime, problem, device, slots > 0))
        if tile.m < 64 and problem.format == HALF:
            tiles.append(fit(replace(tile, stages=3 if tile.stages > 3 else 4), device, HALF))
    mean_rows = problem.rows / problem.segments
    for tile in tiles:
        if is_sorted != bool(tile.scan_width):
            suits = tile.kernel == "gluon" or mean_rows / 6 <= tile.m <= max(8 * mean_rows, 32)
            yield Option(_name(tile), moe.TileChoice(tile, "it was the fastest when timed"), suits)


def loads_by_tma(tile: Tile, format: Format, device: Device, path: str) -> Iterator[Option]:
    yield Option("no", False)


def adapters(
    problem: LoraProblem, experts: int, weights: Format, device: Device
) -> Iterator[Option]:
    yield Option("in the GEMMs", None)
    if moe.may_group(problem, experts, weights, device):
        yield Option("between the GEMMs", moe.GROUPS, problem.rows <= 16 * experts * problem.slots)


def expert_shrink(
    problem: LoraProblem, experts: int, weights: Format, device: Device
) -> Iterator[Option]:
    width, mean_rows = lora.usual_width(problem, device.tuning), problem.rows / experts
    registers, columns = lora.shrink_registers(problem, device), power_of_two(16, width, 64)
    tiles = {FEW_ROWS: mean_rows <= 32, replace(SOME_ROWS, m=8): mean_rows <= 32}
    if moe.sorts(problem.rows, experts, weights, device):
        if several := moe.several_slots(problem, device):
            yield Option(_name(several.tile, at_once=several.at_once), several, mean_rows > 8)
        tiles |= dict.fromkeys((concurrent.NARROW_SHRINK, SOME_ROWS), mean_rows <= 128)
        tiles |= {Tile("pointer", m, columns, 64, 4, m // 16): mean_rows > 8 for m in (32, 64)}
    for tile, promising in tiles.items() if problem.format == HALF else ():
        tile, by_pair = fit(tile, device, HALF), tile.m == 8
        for lanes in {1, 1 if by_pair else min(problem.slots, 4)}:
            sizes = ceil_div(width, tile.n), lanes, by_pair, registers
            yield Option(_name(tile, lanes=lanes), moe.ExpertShrinkChoice(tile, *sizes), promising)


OPTIONS: dict[str, Callable[..., Iterable[Option]]] = {
    "form": form,
    "base GEMM": base,
    "quantised form": quantized_form,
    "quantised GEMM": quantized_base,
    "concurrent shrink": concurrent_shrink,
    "folded shrink": folded_shrink,
    "shrink": shrink,
    "expand": expand,
    "sort": sort,
    "GEMM": expert_tile,
    "weights by TMA": loads_by_tma,
    "adapters": adapters,
    "expert shrink": expert_shrink,
}
