"""Chooses how a linear layer and its LoRA delta share their work."""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from . import concurrent, lora, split_k
from .decisions import decision
from .formats import HALF, Format
from .menus import GLUON_TILE, MANY_WAVES, GemmProblem, always_slices_k
from .paths import Device
from .tiles import Tile, ceil_div, power_of_two
from .tuning import Tuning

MAX_FOLDED_RANK = 511  # two ranks and a slot must fit in 30 bits
MAX_FOLDED_SLICES = 3  # each has a TMA descriptor of its own
# Long steps are scheduled as the next multiple of the first size, up to the second, and so on.
_ROW_STEPS = ((128, 8192), (1024, 32768))


class Form(Enum):
    """Its value is the reason that `explain` gives. UNFUSED is a GEMM, shrink and expand."""

    CONCURRENT = "few enough rows for shrink to finish while the base GEMM runs"
    FOLDED = "expand as more stages of the base GEMM costs less than a second pass over y"
    UNFUSED = "cuBLAS and a second pass over y are expected to beat the fused forms"


class FormChoice(NamedTuple):
    form: Form
    reason: str


class Operands(NamedTuple):
    """What the operands' layouts allow."""

    tma_reads_base: bool  # x and the weight
    tma_reads_b: bool
    tma_writes_y: bool


def _long_rows(problem: lora.LoraProblem) -> lora.LoraProblem:
    """With rounded rows, a choice holds over a whole range, which a warm-up cannot step over."""
    for step, most in _ROW_STEPS:
        if problem.rows <= most:
            return problem._replace(rows=ceil_div(problem.rows, step) * step)
    return problem._replace(rows=_ROW_STEPS[-1][1])


def row_ranges() -> list[int]:
    """The first and the last row count of each range in which the form and the tiles are fixed."""
    ends = {concurrent.rounded_rows(rows) for rows in range(1, 1024, 16)}
    ends |= {rows for step, most in _ROW_STEPS for rows in range(step, most + 1, step)}
    return sorted(ends | {end + 1 for end in ends})


@decision("form")
def choose(
    problem: lora.LoraProblem, widths: Sequence[int], operands: Operands, device: Device, path: str
) -> FormChoice:
    tuning = device.tuning
    if path != "sm90":
        return FormChoice(Form.UNFUSED, "only the sm90 path has fused forms")
    if problem.format != HALF:
        return FormChoice(Form.UNFUSED, "the fused forms are for 16-bit operands")
    if not operands.tma_reads_base:
        return FormChoice(Form.UNFUSED, "TMA cannot address x or the weight")
    if always_slices_k(problem.n, problem.k, device):
        return FormChoice(Form.UNFUSED, "so thin a weight has a batch-invariant tile of its own")
    if problem.rows <= tuning.concurrent_rows:
        return FormChoice(Form.CONCURRENT, Form.CONCURRENT.value)
    form = Form.UNFUSED
    if problem.rows <= tuning.most_concurrent_rows:
        problem = problem._replace(rows=concurrent.rounded_rows(problem.rows))
        form = Form.CONCURRENT if concurrent.keeps_up(problem, device) else form
    if device.invariant and form is Form.UNFUSED:
        return FormChoice(form, "neither cuBLAS nor the folded form would give the same bits")
    if problem.rows <= lora.UNFOLDED_ROWS or device.invariant:
        return FormChoice(form, form.value)
    if no_fold := why_not_folded(problem, widths, operands, device):
        return FormChoice(form, no_fold if form is Form.UNFUSED else form.value)
    problem = _long_rows(problem)
    if _folded_us(problem, device) < _two_pass_us(problem, form, tuning):
        form = Form.FOLDED
    return FormChoice(form, form.value)


def split_problem(problem: lora.LoraProblem, format: Format) -> GemmProblem:
    return GemmProblem(problem.rows, 1, problem.n, problem.k, format, may_split=True)


@decision("quantised GEMM")
def quantized_base(problem: lora.LoraProblem, format: Format, device: Device) -> concurrent.Base:
    """The concurrent form's GEMM, for a weight of `format`."""
    base = split_problem(problem, format)
    return for_rows(split_k.choose(base, device, split_k.menu(base, device, "sm90")), problem.rows)


def for_rows(choice: concurrent.Base, rows: int) -> concurrent.Base:
    return choice._replace(halved=choice.tile.m == 128 and rows < 128)


def fuses_quantized(base: GemmProblem, operands: Operands, device: Device, path: str) -> bool:
    by_tma = operands.tma_reads_base and operands.tma_writes_y
    return by_tma and bool(split_k.menu(base, device, path))


@decision("quantised form")
def choose_quantized(
    problem: lora.LoraProblem,
    format: Format,
    in_blocks: bool,
    widths: Sequence[int],
    operands: Operands,
    device: Device,
    path: str,
) -> FormChoice:
    """For a weight of `format`, FP8 or 4-bit. FP8 scales that are `in_blocks` change along K."""
    base, tuning = split_problem(problem, format), device.tuning
    if device.invariant:
        return FormChoice(Form.UNFUSED, "the fused forms would not give the same bits")
    if not fuses_quantized(base, operands, device, path):
        return FormChoice(Form.UNFUSED, "the fused forms need Hopper, and operands that suit TMA")
    if _hides_shrink(problem, base, in_blocks, device):
        return FormChoice(Form.CONCURRENT, Form.CONCURRENT.value)
    most_unfolded = lora.UNFOLDED_ROWS if problem.n > problem.k else tuning.folded_fp8_rows
    if not format.packed and problem.rows > most_unfolded:
        no_fold = why_not_folded(problem, widths, operands, device)
        return FormChoice(Form.UNFUSED if no_fold else Form.FOLDED, no_fold or Form.FOLDED.value)
    return FormChoice(Form.UNFUSED, "large tiles fill the GPU, and leave no room for shrink")


def _hides_shrink(
    problem: lora.LoraProblem, base: GemmProblem, in_blocks: bool, device: Device
) -> bool:
    """Whether the kernel that splits K, with shrink beside it, beats large tiles after shrink."""
    rows, tuning = problem.rows, device.tuning
    if base.format.packed:  # the low tiles of a padded shrink are too slow for prompts
        most = tuning.lora_prefill_rows if problem.rank_first else tuning.most_concurrent_rows
        return rows <= most
    return split_k.suits(base, device, in_blocks)


def why_not_folded(
    problem: lora.LoraProblem, widths: Sequence[int], operands: Operands, device: Device
) -> str:
    if not (operands.tma_reads_b and operands.tma_writes_y):
        return "TMA cannot address b or out, as folding needs"
    if not folds_slices(widths, problem.rank):
        return (
            f"folding takes at most {MAX_FOLDED_SLICES} slices, all but the last a multiple of "
            f"{GLUON_TILE.n // 2} wide, and a rank of at most {MAX_FOLDED_RANK}"
        )
    return "" if device.gluon else "folding needs the Gluon kernel, which this Triton cannot build"


def shares_shrink(problem: lora.LoraProblem, device: Device) -> bool:
    """Whether a pool's projection takes h from one shrink for all that read its input.

    The concurrent form runs a shrink of its own, whatever it is given.
    """
    by_tma = Operands(tma_reads_base=True, tma_reads_b=True, tma_writes_y=True)
    return choose(problem, [problem.n], by_tma, device, "sm90").form is not Form.CONCURRENT


def _expand_us(problem: lora.LoraProblem, tuning: Tuning) -> float:
    rank = lora.mean_rank(problem)
    moved = (4 * problem.rows + 2 * min(problem.slots, 16) * rank) * problem.n
    products = max(rank / tuning.usual_rank, 1)  # beyond that they outlast the loads
    return tuning.launch_us + moved * products / tuning.expand_bytes_per_us


def _two_pass_us(problem: lora.LoraProblem, form: Form, tuning: Tuning) -> float:
    """Of the forms with an expand of their own. The concurrent one hides half of shrink's time."""
    base = 2 * problem.rows * problem.n * problem.k / tuning.flops_per_us
    shrink = tuning.shrink_us + tuning.read_share * concurrent.reading_us(problem, tuning)
    return base + shrink / (2 if form is Form.CONCURRENT else 1) + _expand_us(problem, tuning)


def _gluon_tiles(problem: lora.LoraProblem) -> int:
    return ceil_div(problem.rows, GLUON_TILE.m) * ceil_div(problem.n, GLUON_TILE.n)


def _tile_us(k: int, device: Device) -> float:
    return 2 * GLUON_TILE.m * GLUON_TILE.n * k * device.sms / device.tuning.flops_per_us


def _waves(tiles: int, device: Device) -> float:
    """The Gluon kernel's time in tiles. It cuts its last wave into quarters or halves if they fit.

    With no branch here, one recorded program serves more row counts.
    """
    quarters, shares = ceil_div(tiles % device.sms * 4, device.sms), device.tuning.last_wave_shares
    last = sum(share * ceil_div(quarters - i, 4) for i, share in enumerate(shares))
    return tiles // device.sms + last


def _folded_us(problem: lora.LoraProblem, device: Device) -> float:
    tuning, shrink = device.tuning, folded_shrink(problem, device)
    waves = _waves(_gluon_tiles(problem) + shrink.row_ctas, device)
    stages = min(problem.slots, 16) / 2 * ceil_div(problem.rank, 32) * tuning.lora_stage_us
    if problem.slots >= lora.CROWDED_SLOTS:
        stages = _expand_us(problem._replace(rows=GLUON_TILE.m), tuning)
    launches = 3 if shrink.splits > 1 else 2  # one more adds the partial sums
    reading = 0 if shrink.row_ctas else concurrent.reading_us(problem, tuning)
    products = waves * _tile_us(problem.k, device) * tuning.folded_slowdown
    return products + stages + launches * tuning.launch_us + tuning.read_share * reading


def folds_slices(widths: Sequence[int], rank: int) -> bool:
    """Whether each half of a Gluon tile lies within one slice, with a descriptor of its own."""
    whole_halves = all(width % (GLUON_TILE.n // 2) == 0 for width in widths[:-1])
    return whole_halves and len(widths) <= MAX_FOLDED_SLICES and rank <= MAX_FOLDED_RANK


def early_shrink(
    problem: lora.LoraProblem, row_tiles_each: int, tuning: Tuning
) -> lora.ShrinkChoice:
    """A shrink on few SMs, while the others run the Gluon kernel's first tiles."""
    width = power_of_two(16, problem.rank * problem.slices, 256)
    depth = 128 if width <= 64 else 64
    stages = min(tuning.base_shared_bytes // (2 * (64 + width) * depth), 6)
    tile = Tile("pointer", 64, width, depth, stages, warps=8)
    row_ctas = ceil_div(lora.tall_row_tiles(problem), row_tiles_each)
    return lora.ShrinkChoice(tile, columns=1, splits=1, row_ctas=row_ctas)


def shrink_first(problem: lora.LoraProblem, device: Device) -> lora.ShrinkChoice:
    """On all SMs. There is no y yet that L2 should hold."""
    rounded = _long_rows(problem) if problem.rows > lora.UNFOLDED_ROWS else problem
    return lora.shrink(rounded._replace(n=0), device)


@decision("folded shrink")
def folded_shrink(problem: lora.LoraProblem, device: Device) -> lora.ShrinkChoice:
    """A tile needs h only at its end. So shrink can run early, on SMs that then take one tile less,
    which costs nothing if the last wave has that many idle. Otherwise it runs first, on all SMs.
    """
    is_huge, problem = problem.rows > _ROW_STEPS[-1][1], _long_rows(problem)
    first = shrink_first(problem, device)
    rows, k, width = problem.rows, problem.k, problem.rank * problem.slices
    tuning, tiles, tile_us = device.tuning, _gluon_tiles(problem), _tile_us(k, device)
    loaded = 2 * (64 + lora.mean_rank(problem) * problem.slices) * k
    row_tile_us = loaded / tuning.shrink_bytes_per_us + tuning.shrink_tile_start_us
    # Many waves start together at a barrier, which the late CTAs would miss.
    if is_huge or row_tile_us > tile_us or width > 256 or tiles >= MANY_WAVES * device.sms:
        return first
    most = int(0.9 * tile_us / row_tile_us) or 1
    early = min(
        (early_shrink(problem, each, tuning) for each in (ceil_div(most, 2), most)),
        key=lambda choice: _waves(tiles + choice.row_ctas, device),
    )
    delay = (_waves(tiles + early.row_ctas, device) - _waves(tiles, device)) * tile_us
    first_us = 2 * rows * k / tuning.memory_bytes_per_us + tuning.launch_us
    return early if early.row_ctas <= device.sms * 2 // 3 and delay <= first_us else first
