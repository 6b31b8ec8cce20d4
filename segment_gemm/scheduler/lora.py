"""Chooses the tiles of the LoRA kernels, and lays out a plan."""

from dataclasses import replace
from typing import NamedTuple

from .decisions import decision
from .formats import FP32, HALF, Format
from .paths import Device
from .tiles import (
    ALL_REGISTERS,
    Tile,
    ceil_div,
    expected_tiles,
    fit,
    max_tiles,
    power_of_two,
    power_of_two_within,
)
from .tuning import Tuning

HEIGHTS = (8, 16, 64)  # of row tiles; a plan has a table for each
MAX_SLOTS = 4096
MAX_NAMES = 2**16  # in one selection of a pool
MAX_SPLITS = 8  # of K, in shrink
SPLIT_GRAIN = 256  # of K: every tile's step divides it
MAX_STREAMED_RANK = 128
# Each adapter in a tile of the folded GEMM is more steps of that tile, so a plan sets the rows of
# crowded tiles apart, for an expand of their own. A server's single tokens are such rows.
CROWD = 4  # the most adapters in a tile that is not crowded
CROWDED_SLOTS = 16  # with fewer, the worst tile costs little
UNFOLDED_ROWS = 512  # up to here no call folds


class Span(NamedTuple):
    start: int
    length: int


class PlanLayout(NamedTuple):
    """Where the sections of a plan lie in its int32 buffer."""

    tables: dict[int, Span]  # by tile height
    order: Span  # the rows, sorted by slot
    slots: Span  # each row's slot
    folded: Span  # each row's slot again, or -1 if it is crowded
    crowded: Span  # the first three sections again, for those rows
    strengths: Span  # the bits of an fp32 for each row; only a pool's plans reach this far


def has_crowds(capacity: int, slots: int) -> bool:
    """Whether a plan's sections for crowded rows are filled."""
    return slots >= CROWDED_SLOTS and capacity > UNFOLDED_ROWS


def plan_size(capacity: int, slots: int) -> int:
    return layout(capacity, slots).strengths.start


def layout(capacity: int, slots: int) -> PlanLayout:
    tables, at = {}, 0
    for height in HEIGHTS:  # a header, and then four numbers for each tile
        tables[height] = Span(at, 4 * (1 + max_tiles(capacity, slots, height)))
        at += tables[height].length
    rows = ceil_div(capacity, 4) * 4  # so that every section is aligned, whatever the capacity
    order, row_slots, folded = (Span(at + nth * rows, capacity) for nth in range(3))
    crowded = Span(folded.start + rows, folded.start if slots >= CROWDED_SLOTS else 0)
    strengths = Span(crowded.start + crowded.length, capacity)
    return PlanLayout(tables, order, row_slots, folded, crowded, strengths)


class LoraProblem(NamedTuple):
    """A LoRA call on `slices` projections that share an input."""

    rows: int
    slots: int
    rank: int  # the most that a slot can have
    slices: int
    k: int  # the width of x; 0 if the call has no shrink
    n: int  # the width of y; 0 if the call has no expand
    format: Format
    rank_first: bool = False  # B is stored so, as `keeps_rank_first` advises for padded slots
    only_ranks: bool = False  # expand has ranks, and no scales, gains or biases


class ShrinkChoice(NamedTuple):
    tile: Tile  # n runs over the ranks of all slices; with one stage, x is marked to leave L2
    columns: int  # CTAs across those ranks
    splits: int  # CTAs along K, each writing a partial sum
    registers: int | None = None
    row_ctas: int = 0  # the most CTAs that take the row tiles in turn; 0 for one each
    concurrent: bool = False  # it runs while the kernel before it still does

    def reason(self) -> str:
        if self.concurrent:
            return "it runs during the kernel before it, in the shared memory that is left free"
        if self.row_ctas:
            return "it runs on a few SMs, while the others start the base GEMM"
        split = f"; K is split {self.splits} ways, for more CTAs" if self.splits > 1 else ""
        if self.tile.k_slices > 1:
            return f"few rows and a long K, which the warps of a small CTA share{split}"
        if self.tile.m < HEIGHTS[-1]:
            return f"an adapter may have few rows: reading A decides{split}"
        return f"many rows, as in a prefill: reading x decides{split}"


class ExpandChoice(NamedTuple):
    tile: Tile  # k runs over the rank
    unrolled_splits: int  # partial sums that it loads together; 0 adds them in a loop
    registers: int
    by_rank: bool = False  # a CTA for each tile, whose time follows its adapter's own rank
    streamed: bool = False  # CTAs pipeline spans of columns, each at its adapter's own rank

    def reason(self) -> str:
        if self.streamed:
            return "y is wide, so a CTA streams many columns, at its adapter's own rank"
        if self.by_rank:
            return "B is stored with the rank first, so a tile reads only its adapter's own ranks"
        if self.tile.m < HEIGHTS[-1]:
            return "an adapter may have few rows, on which a taller tile would be wasted"
        return "many rows for each adapter, whose B a tall tile reads less often"


FEW_ROWS = Tile("pointer", 8, 16, 128, stages=3, swap_ab=True, k_slices=4)
FEW_ROWS_UNSLICED = replace(FEW_ROWS, k=SPLIT_GRAIN, stages=4, warps=2, k_slices=1)
SOME_ROWS = Tile("pointer", 16, 64, 128, stages=4, swap_ab=True)

# For each depth of rank, expand's tiles by (rows, columns), and how many CTAs fit an SM's
# registers.
_EXPAND_CTAS = {
    16: {(8, 64): 8, (8, 128): 8, (16, 64): 6, (16, 128): 4, (64, 64): 3, (64, 128): 2},
    32: {(8, 128): 4, (16, 64): 4, (16, 128): 3, (64, 64): 3, (64, 128): 2},
    64: {(8, 128): 3, (16, 64): 4, (16, 128): 3, (64, 64): 2, (64, 128): 2},
    128: {(8, 64): 3, (16, 64): 2, (64, 64): 2},
}
_LOOPED_EXPAND_CTAS = {(8, 64): 3, (16, 64): 2, (64, 64): 2}  # for more, taken 64 at a time


def keeps_rank_first(rank: int, format: Format, device: Device) -> bool:
    """Whether slots of this rank, which may hold adapters of lower ones, should store B that way.

    With the rank last, 16 of 64 ranks are a quarter of each line that memory delivers.
    """
    is_hopper = device.capability == 90 or device.interpreted
    return is_hopper and format == HALF and rank > device.tuning.unpadded_rank


def mean_rank(problem: LoraProblem) -> int:
    """That its adapters are taken to have. Those in padded slots seldom fill them."""
    return problem.rank // 2 if problem.rank_first else problem.rank


def usual_width(problem: LoraProblem, tuning: Tuning) -> int:
    """The ranks of all slices that shrink's grid is sized for."""
    return min(problem.rank, tuning.usual_rank) * problem.slices


def usual_tiles(problem: LoraProblem, tile: Tile, tuning: Tuning) -> float:
    """Of shrink. A step with many rows has prompts in it, and so few adapters."""
    slots = problem.slots
    if problem.rows > tuning.lora_prefill_rows:
        slots = min(slots, tuning.adapters_with_prompts)
    elif problem.rows > tuning.lora_decode_rows:  # it may be either
        slots = min(slots, max(tuning.adapters_with_prompts, slots * 3 // 4))
    return expected_tiles(problem.rows, slots, usual_width(problem, tuning), tile.m, tile.n)


def tall_row_tiles(problem: LoraProblem) -> int:
    """That a step with prompts is taken to have: most of its adapters add a partial one."""
    return ceil_div(problem.rows, HEIGHTS[-1]) + min(problem.slots, 32) * 3 // 4


def _tall_shrink_tile(problem: LoraProblem) -> Tile:
    columns = power_of_two(16, problem.rank * problem.slices, 128)
    return Tile("pointer", 64, columns, 128, stages=4, warps=8)


def _shrink_tile(problem: LoraProblem, tuning: Tuning) -> tuple[Tile, int]:
    """The tile, and how many CTAs of it keep the memory system busy."""
    rows, width, k = problem.rows, usual_width(problem, tuning), problem.k
    if rows > tuning.lora_prefill_rows:
        if width <= 32:
            return replace(_tall_shrink_tile(problem), stages=3, warps=4), 2 * tuning.shrink_ctas
        return _tall_shrink_tile(problem), tuning.large_shrink_ctas
    if rows <= tuning.lora_decode_rows:
        fills_a_wide_tile = 32 < width <= 64 and rows > 16
        narrow = k > tuning.narrow_shrink_k and not fills_a_wide_tile
    else:
        narrow = k > tuning.deep_k and width <= 16
        long_runs = rows >= 64 * problem.slots or problem.rank > tuning.usual_rank
        if long_runs and 16 < problem.rank * problem.slices <= 128:
            return _tall_shrink_tile(problem), tuning.shrink_ctas
    if narrow:
        return FEW_ROWS, tuning.small_shrink_ctas
    passes = ceil_div(problem.rank, tuning.usual_rank) if rows > tuning.lora_decode_rows else 1
    return SOME_ROWS, 2 * tuning.shrink_ctas // passes


def _splits(problem: LoraProblem, tile: Tile, wanted_ctas: int, tuning: Tuning) -> int:
    most = min(MAX_SPLITS, problem.k // (tile.k * tile.k_slices))
    return max(1, min(most, round(wanted_ctas / max(usual_tiles(problem, tile, tuning), 1))))


def fixed_splits(k: int) -> int:
    """For the same bits in any batch. They suit a decode, which has no other way to fill the GPU.

    They do not follow the rank or the slices, so padding or sharing a shrink changes nothing.
    """
    return max(min(k // (2 * SPLIT_GRAIN), MAX_SPLITS), 1)


def split_steps(choice: ShrinkChoice, k: int, device: Device) -> int:
    """The tile's steps in one split. Fixed splits must end at the same K on every tile."""
    step = choice.tile.k * choice.tile.k_slices
    grain = SPLIT_GRAIN if device.invariant else step
    return ceil_div(k, choice.splits * grain) * (grain // step)


def sums_first(choice: ExpandChoice, splits: int, device: Device) -> bool:
    """Whether a launch adds up h before expand, whose tall tiles would each add every split."""
    return device.invariant and choice.tile.m == HEIGHTS[-1] and splits > 2


def _evicts_x_first(problem: LoraProblem, device: Device) -> bool:
    """Whether y, which the base layer has just written, stays in L2 only if x is marked to leave.

    Only a loop of one stage can give that mark, and such a loop needs several CTAs on each SM.
    """
    if not (device.mma_reads_smem and problem.n > 0):
        return False
    x_bytes = problem.rows * problem.k * problem.format.x_bits // 8
    return x_bytes > device.tuning.l2_resident_bytes and problem.rows > device.tuning.evicting_rows


def _padded_shrink(problem: LoraProblem, device: Device) -> ShrinkChoice:
    """Many of its CTAs find no ranks, so only the first column of them is counted."""
    tuning = device.tuning
    has_prompts = problem.rows > tuning.lora_prefill_rows
    tile = Tile("pointer", 64, 64, 64, stages=4) if has_prompts else SOME_ROWS
    wanted = tuning.padded_ctas // tall_row_tiles(problem) if has_prompts else tuning.usual_splits
    count = power_of_two_within(max(min(wanted, MAX_SPLITS, problem.k // tile.k), 1))
    count = fixed_splits(problem.k) if device.invariant else count
    return ShrinkChoice(tile, ceil_div(usual_width(problem, tuning), tile.n), count)


@decision("shrink")
def shrink(problem: LoraProblem, device: Device) -> ShrinkChoice:
    tuning = device.tuning
    if problem.rank_first and problem.rows > tuning.lora_decode_rows and problem.n:
        return _padded_shrink(problem, device)
    tile, wanted_ctas = _shrink_tile(problem, tuning)
    if tile.m == 64 and tile.n <= 32 and _evicts_x_first(problem, device):
        tile, wanted_ctas = replace(tile, stages=1), tuning.small_shrink_ctas
    count = fixed_splits(problem.k)
    if not device.invariant:
        count = _splits(problem, tile, wanted_ctas, tuning)
    elif tile.k_slices > 1:
        tile = FEW_ROWS_UNSLICED
    elif tile.m == 64 and tile.stages > 1:  # the splits are short, so several CTAs share an SM
        tile = replace(tile, k=64, stages=4, warps=4)
    if problem.format == FP32:
        warps = 8 if tile.m == 64 else 4
        tile = Tile("pointer", max(tile.m, 16), min(tile.n, 32), 32, stages=3, warps=warps)
    elif tile.m == 64 and not device.mma_reads_smem:
        tile = replace(tile, k=64)
    tile = fit(tile, device, problem.format)
    columns = ceil_div(usual_width(problem, tuning), tile.n)
    return ShrinkChoice(tile, columns, count, shrink_registers(problem, device))


def shrink_registers(problem: LoraProblem, device: Device) -> int | None:
    """Where both operands pass through registers, the compiler's own limit would spill."""
    return None if device.mma_reads_smem and problem.format == HALF else ALL_REGISTERS


def expand_menu(rank: int) -> dict[tuple[int, int], Tile]:
    depth = power_of_two(16, rank, 128) if rank <= 128 else 64
    ctas = _EXPAND_CTAS[depth] if rank <= depth else _LOOPED_EXPAND_CTAS
    return {
        (m, n): Tile(
            "pointer", m, n, depth, 1, 2 if m * depth <= 128 else 4, swap_ab=m < 64, per_sm=count
        )
        for (m, n), count in ctas.items()
    }


def _expand_shape(problem: LoraProblem, tuning: Tuning) -> tuple[int, int]:
    """A low tile reads an adapter's B more often, and a tall one wastes more on single tokens."""
    rows, slots, rank, outputs = problem.rows, problem.slots, problem.rank, problem.rows * problem.n
    if rows <= 16 or (rows <= 4 * slots and rows <= 2 * tuning.lora_decode_rows):
        return 8, 64 if rank <= 16 and outputs <= tuning.small_expand // 2 else 128
    if rank <= 16 and outputs <= 2 * tuning.small_expand:
        return 8, 128
    if rank <= 16:
        most = tuning.tall_expand_rows_rank_16  # fewer will do, if each slot has two tiles of them
        tall = rows > min(most, max(most // 2, 128 * slots))
    else:
        tall = rows > tuning.tall_expand_rows or rows > max(32 * slots, tuning.lora_decode_rows)
        tall = tall and outputs * min(rank, 96) > tuning.tall_expand * 32
    if tall:
        return 64, 128 if outputs > tuning.large_expand else 64
    return 16, 128 if outputs > tuning.small_expand else 64


def expand_by_rank(problem: LoraProblem, tuning: Tuning) -> ExpandChoice:
    """A wide layer has many waves of tiles, where more CTAs on an SM beat fewer steps in each."""
    if problem.rows > max(HEIGHTS[0] * problem.slots, HEIGHTS[-1]):
        height, depth, ctas = 16, 32, 4
    else:
        height, (depth, ctas) = 8, (16, 7) if problem.n >= tuning.wide_expand else (32, 5)
    tile = Tile("pointer", height, 256, depth, stages=1, swap_ab=True)
    ctas -= not problem.only_ranks  # or it would spill
    return expand_on(replace(tile, per_sm=ctas))._replace(tile=tile, by_rank=True)


def expand_streamed(problem: LoraProblem) -> ExpandChoice:
    depth = power_of_two(16, problem.rank, MAX_STREAMED_RANK)
    tile = Tile("pointer", 16, 128, depth, stages=3, per_sm=4 if depth <= 64 else 3)
    return expand_on(tile)._replace(streamed=True)


def expand_of_crowds(problem: LoraProblem, device: Device) -> ExpandChoice:
    """Only the device knows how many rows are crowded, so this is a persistent kernel."""
    if problem.rank <= MAX_STREAMED_RANK:
        return expand_streamed(problem)
    return expand_on(expand_menu(problem.rank)[16, 64])


@decision("expand")
def expand(problem: LoraProblem, device: Device) -> ExpandChoice:
    if problem.rank_first and problem.rows <= device.tuning.most_concurrent_rows:
        wide = problem.rows * problem.n > device.tuning.streamed_expand
        if wide and problem.rank <= MAX_STREAMED_RANK:
            return expand_streamed(problem)
        return expand_by_rank(problem, device.tuning)
    menu, (m, n) = expand_menu(problem.rank), _expand_shape(problem, device.tuning)
    if problem.rank_first and not problem.only_ranks:  # a wider tile would spill
        n = 64
    tile = menu.get((m, n)) or menu[m, 64]
    if problem.format == FP32:
        tile = Tile("pointer", max(m, 16), 32 if m == 64 else 64, 16, stages=1, per_sm=2)
    elif not device.mma_reads_smem:  # both operands pass through registers
        tile = replace(tile, n=tile.n if m < 64 else 64, k=min(tile.k, 64), warps=4, per_sm=2)
    tuning, choice, outputs = device.tuning, expand_on(tile), problem.rows * problem.n
    if m == 64 and problem.rank <= 64 and outputs > tuning.large_expand:  # several waves even out
        waves = 8 if outputs > tuning.huge_expand else 4
        return choice._replace(tile=replace(tile, per_sm=waves * tile.per_sm))
    return choice


def expand_on(tile: Tile) -> ExpandChoice:
    registers = min(2**16 // (32 * tile.warps * tile.per_sm) // 8 * 8, ALL_REGISTERS)
    return ExpandChoice(tile, MAX_SPLITS if tile.m * tile.k <= 2048 else 0, registers)
