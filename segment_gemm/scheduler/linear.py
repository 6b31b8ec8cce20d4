"""Chooses how a linear layer and its LoRA delta share their work."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from . import concurrent, lora
from .formats import HALF
from .menus import GLUON_TILE
from .paths import Device
from .tiles import Tile, ceil_div, power_of_two
from .tuning import H100

MAX_FOLDED_RANK = 511  # two ranks and a slot must fit in 30 bits
MAX_FOLDED_SLICES = 3  # each has a TMA descriptor of its own


class Form(Enum):
    CONCURRENT = auto()  # shrink runs beside the base GEMM, and expand follows
    FOLDED = auto()  # expand is extra stages of the base GEMM
    UNFUSED = auto()  # torch's GEMM, then shrink and expand


_REASONS = {
    Form.CONCURRENT: "few enough rows for shrink to hide beside the base GEMM",
    Form.FOLDED: "more stages in the base GEMM cost less than a second pass over y",
    Form.UNFUSED: "cuBLAS and a second pass over y are expected to beat the fused forms",
}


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
    if problem.rows <= H100.concurrent_rows:
        return Form.CONCURRENT, _REASONS[Form.CONCURRENT]
    if problem.rows <= H100.most_concurrent_rows:
        problem = problem._replace(rows=concurrent.rounded_rows(problem.rows))
    us = {Form.UNFUSED: _unfused_us(problem)}
    if problem.rows <= H100.most_concurrent_rows:
        us[Form.CONCURRENT] = _concurrent_us(problem, device)
    if not (no_fold := _why_not_folded(problem, widths, operands, device)):
        us[Form.FOLDED] = _folded_us(problem, device)
    fastest = min(us, key=us.__getitem__)
    return fastest, (fastest is Form.UNFUSED and no_fold) or _REASONS[fastest]


def _why_not_folded(
    problem: lora.Problem, widths: Sequence[int], operands: Operands, device: Device
) -> str:
    if not (operands.tma_reads_b and operands.tma_writes_y):
        return "TMA cannot address b or out, as folding needs"
    if not folds_slices(widths, problem.rank):
        return (
            f"folding takes at most {MAX_FOLDED_SLICES} slices, all but the last a multiple of "
            f"{GLUON_TILE.n // 2} wide, and a rank of at most {MAX_FOLDED_RANK}"
        )
    return "" if device.gluon else "folding needs the Gluon kernel, which this Triton cannot build"


def form(
    problem: lora.Problem, widths: Sequence[int], operands: Operands, device: Device, path: str
) -> Form:
    return _form_and_reason(problem, widths, operands, device, path)[0]


def why_form(
    problem: lora.Problem, widths: Sequence[int], operands: Operands, device: Device, path: str
) -> str:
    return _form_and_reason(problem, widths, operands, device, path)[1]


def _expand_us(problem: lora.Problem) -> float:
    moved = (4 * problem.rows + 2 * min(problem.slots, 16) * problem.rank) * problem.n
    products = max(problem.rank / H100.usual_rank, 1)  # beyond that they outlast the loads
    return H100.launch_us + moved * products / H100.memory_bytes_per_us


def _unfused_us(problem: lora.Problem) -> float:
    rows, weights = problem.rows, problem.n * problem.k
    vendor = 2 * rows * weights / H100.flops_per_us
    if rows <= H100.most_concurrent_rows:
        vendor = concurrent.soft_maximum([vendor, 2 * weights / H100.memory_bytes_per_us], 3)
    shrink = H100.hidden_shrink_us + H100.hidden_read_share * concurrent.reading_us(problem)
    return vendor + shrink + _expand_us(problem)


def _concurrent_us(problem: lora.Problem, device: Device) -> float:
    us = concurrent.base_us(concurrent.base(problem, device), problem, device)
    if problem.rank > H100.usual_rank:  # shrink then goes over K twice, and outlasts the GEMM
        us += 2 * concurrent.reading_us(problem)
    return us + _expand_us(problem)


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


def _folded_us(problem: lora.Problem, device: Device) -> float:
    shrink = folded_shrink(problem, device)
    waves = _waves(_gluon_tiles(problem) + shrink.row_ctas, device)
    # A decode step may have many adapters in every tile, and a longer one only in its first tiles.
    decodes = problem.rows <= H100.lora_prefill_rows
    adapters = min(problem.slots, 32) * waves if decodes else min(problem.slots, 16) / 2
    stages = adapters * ceil_div(problem.rank, 32) * H100.lora_stage_us
    launches = 3 if shrink.splits > 1 else 2  # one more adds the partial sums
    first = 0 if shrink.row_ctas else H100.hidden_read_share * concurrent.reading_us(problem)
    products = waves * _tile_us(problem.k, device) * H100.folded_slowdown
    return products + stages + launches * H100.launch_us + first


def folds_slices(widths: Sequence[int], rank: int) -> bool:
    """Whether each half of a Gluon tile lies within one slice, with a descriptor of its own."""
    whole_halves = all(width % (GLUON_TILE.n // 2) == 0 for width in widths[:-1])
    return whole_halves and len(widths) <= MAX_FOLDED_SLICES and rank <= MAX_FOLDED_RANK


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
