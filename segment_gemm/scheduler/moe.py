"""Chooses the tiles of an expert layer's two GEMMs, and how many tokens run at a time."""

from dataclasses import replace
from typing import NamedTuple

from . import gemm, lora, menus
from .decisions import decision
from .formats import FP8, FP32, HALF, W4A16, Format
from .menus import GemmProblem, Regime
from .paths import Device
from .tiles import ALL_REGISTERS, Tile, ceil_div, expected_tiles, fit, power_of_two

MAX_SCRATCH = 2**31  # bytes of activations between the kernels; longer inputs run in chunks
_SMALL_EXPERT_ROWS = 8
_SEVERAL_SLOTS = Tile("pointer", 64, 64, 64, stages=4)
MAX_GROUP_RANK = 64


class TileChoice(NamedTuple):
    tile: Tile
    reason: str


def chunks(tokens: int, bytes_per_token: int) -> list[tuple[int, int]]:
    """(start, length) of the fewest equal chunks that keep under the cap."""
    most = max(MAX_SCRATCH // max(bytes_per_token, 1), 1)
    if tokens <= most:  # on its own, so that torch.compile need not fix the count
        return [(0, tokens)] if tokens > 0 else []
    size = ceil_div(tokens, ceil_div(tokens, most))
    return [(start, min(size, tokens - start)) for start in range(0, tokens, size)]


@decision("sort")
def sorts(pairs: int, experts: int, format: Format, device: Device) -> bool:
    """Unsorted, each pair has CTAs of its own, which pays only while few pairs share an expert.

    Dequantising bounds 4-bit tiles, so the CTAs that find no work leave their SMs unevenly busy.
    """
    most = max(experts // 2, device.tuning.packed_unsorted_pairs) if format.packed else pairs
    return pairs > min(device.tuning.unsorted_pairs, 3 * experts, most)


def gathering_tile(regime: Regime, problem: GemmProblem, device: Device, adapted: bool) -> Tile:
    """A pointer tile, which can gather its rows."""
    if problem.format == FP32:
        return Tile("pointer", 16 if menus.BY_HEIGHT[regime] < 64 else 64, 64, 32, stages=3)
    if problem.format.w_bits == 8:
        tile = menus.fp8_tile("pointer", regime)
        # Beside 16-bit rows, the converted weights take registers too.
        warps = 8 if problem.format != FP8 and tile.m >= 32 else tile.warps
        return fit(replace(tile, warps=warps), device, problem.format)
    stages = 3 if problem.k <= device.tuning.shallow_k else 4
    tile = {
        Regime.ROWS_16: Tile("pointer", 16, 64, 128, stages, swap_ab=True),
        Regime.ROWS_32: Tile("pointer", 32, 64, 128, stages=4, swap_ab=True),
        Regime.ROWS_64: Tile("pointer", 64, 128, 64, stages=4),
        Regime.LARGE: menus.large_pointer_tile(problem.n, device),
    }[regime]
    widest = min(tile.n, 128) if adapted else tile.n  # an adapter's product needs registers too
    return fit(replace(tile, n=power_of_two(64, problem.n, widest)), device, problem.format)


def _unsorted_tile(problem: GemmProblem, device: Device, plain: bool, adapted: bool) -> Tile:
    tuning = device.tuning
    if problem.format.w_bits == 8 and device.mma_reads_smem and not adapted:
        waves = problem.rows * ceil_div(problem.n, 64) / device.sms
        deep = problem.k > tuning.shallow_k and waves <= tuning.fp8_waves_deep_pipeline
        rows = 16 if menus.needs_16_rows(problem, device) else _SMALL_EXPERT_ROWS
        return Tile("pointer", rows, 64, FP8.scale_k, 6 if deep else 3, swap_ab=True)
    small = problem.k <= tuning.deep_k and problem.n * problem.k <= tuning.small_expert
    if not (small and problem.format == HALF and device.mma_reads_smem):
        return gathering_tile(Regime.ROWS_16, problem, device, adapted=False)
    if plain:  # small experts run in many small CTAs
        return Tile("pointer", _SMALL_EXPERT_ROWS, 64, 128, stages=3, swap_ab=True)
    return Tile("pointer", _SMALL_EXPERT_ROWS, 32, 256, stages=3, warps=2, swap_ab=True)


def _packed_tile(problem: GemmProblem, device: Device, path: str, adapted: bool) -> TileChoice:
    unsorted = not sorts(problem.rows, problem.segments, problem.format, device)
    path = "sm80" if unsorted else path  # only the pointer kernel finds its own rows
    menu = menus.menu_for(problem, device, path)
    if adapted:  # an adapter's product takes at least 8 rows, and registers for each column
        menu = {key: tile for key, tile in menu.items() if tile.m >= 8 and tile.n <= 128}
    regime = next(each for each in gemm.regimes(problem, device) if each in menu)
    tile, reason = menu[regime], regime.value
    tile = replace(tile, scan_width=device.tuning.unsorted_pairs if unsorted else 0)
    return TileChoice(tile, f"{reason}; 4-bit weights are dequantised in registers")


@decision("GEMM", numbered=True)
def choose(problem: GemmProblem, device: Device, path: str, plain: bool, slots: int) -> TileChoice:
    """`problem.rows` counts pairs. A `plain` GEMM neither gathers nor has anything fused in.

    `slots` is 0 with no adapters.
    """
    if problem.format.packed:
        return _packed_tile(problem, device, path, adapted=slots > 0)
    if not sorts(problem.rows, problem.segments, problem.format, device):
        tile = _unsorted_tile(problem, device, plain, adapted=slots > 0)
        tile = replace(tile, scan_width=device.tuning.unsorted_pairs)
        return TileChoice(tile, "a row or two for each expert: reading the weights decides")
    problem = replace(problem, gathered=not plain)
    tile = gemm.tile_for(problem, device, path)
    regime = next(each for each in gemm.regimes(problem, device) if each in menus.BY_HEIGHT)
    large, reason = menus.menu_for(problem, device, path).get(Regime.LARGE, tile), regime.value
    if problem.format == HALF and regime in (Regime.ROWS_32, Regime.ROWS_64):
        waves = expected_tiles(problem.rows, problem.segments, problem.n, 64, 128) / device.sms
        if large.kernel == "gluon" and slots > 1:
            tile, reason = large, "it loads each adapter's B ahead, and a pointer tile would wait"
        elif large.kernel == "gluon" and regime is Regime.ROWS_64 and waves > 3:
            tile, reason = large, "smaller tiles would take several waves"
        elif waves <= 1 and not plain:
            regime, reason = Regime.ROWS_32, "larger tiles would not fill the GPU"
    if problem.format == FP8 and regime is Regime.ROWS_16:
        if not plain and large.kernel == "gluon":
            tile, reason = large, "it loads the weights by TMA while it gathers the rows"
        elif tile.k_slices > 1 and problem.k <= device.tuning.fp8_shallow_k:
            tile = replace(tile, stages=3, k_slices=1)
    if tile.kernel == "gluon" or (plain and tile.kernel == "tma"):
        # Lockstep measures no faster here.
        return TileChoice(replace(tile, scan_width=0, lockstep=False), reason)
    if no_tma := menus.why_not_tma(problem, path):
        reason += f"; {no_tma}"
    tile = gathering_tile(regime, problem, device, adapted=slots > 0)
    if problem.format == HALF and regime is Regime.ROWS_32:
        tiles = expected_tiles(problem.rows, problem.segments, problem.n, tile.m, tile.n)
        if 2 * device.sms < tiles <= 3 * device.sms:  # three CTAs then fit an SM, and make one wave
            tile = replace(tile, stages=3)
    return TileChoice(tile, reason)


def takes_fp8_rows(problem: GemmProblem, device: Device) -> bool:
    """Whether a Gluon tile on MXFP4 weights multiplies in FP8, whose sums no other tile matches."""
    return problem.format == W4A16 and problem.k % 16 == 0 and not device.invariant


def register_cap(format: Format, adapted: bool) -> int | None:
    """Of a pointer tile."""
    return ALL_REGISTERS if format.packed and adapted else None


def rank_step(rank: int, tile: Tile, device: Device) -> int:
    """How much of an adapter's rank a pointer tile takes at a time. The Gluon kernel takes 32."""
    has_room = tile.m <= 32 and tile.n <= 64 and tile.k > 32
    return power_of_two(16, rank, 64 if has_room and not device.invariant else 32)


class ExpertShrinkChoice(NamedTuple):
    """LoRA's first product on experts."""

    tile: Tile  # n runs over the ranks of all slices together
    columns: int  # CTAs across those ranks
    lanes: int  # CTAs that take a tile's slots in turn
    by_pair: bool  # each pair is a tile of its own, and no table is needed
    registers: int | None = None
    at_once: int = 1  # slots side by side in a tile's columns

    def reason(self) -> str:
        if self.by_pair:
            return "few pairs share an expert and an adapter, so each is a tile of its own"
        several = f", {self.at_once} at a time" * (self.at_once > 1)
        return f"a tile of one expert's rows takes their adapters in turn{several}"


def several_slots(problem: lora.LoraProblem, device: Device) -> ExpertShrinkChoice | None:
    """A shrink whose tile has room for the ranks of several slots, if theirs are so low."""
    at_once = _SEVERAL_SLOTS.n // (power_of_two(16, problem.rank, 64) * problem.slices)
    if problem.format != HALF or min(at_once, problem.slots) < 2:
        return None
    lanes = 1 if problem.slots <= at_once else 2
    tile = fit(_SEVERAL_SLOTS, device, HALF)
    return ExpertShrinkChoice(tile, columns=1, lanes=lanes, by_pair=False, at_once=at_once)


@decision("expert shrink", numbered=True)
def shrink(
    problem: lora.LoraProblem, experts: int, weights: Format, device: Device
) -> ExpertShrinkChoice:
    """`problem.rows` counts pairs."""
    width, pairs = lora.usual_width(problem, device.tuning), problem.rows
    few = pairs <= 16 * experts or pairs <= min(32 * experts, 512)
    if problem.rank >= device.tuning.usual_rank:  # pairs that share so large an A read it once
        few = few and pairs <= problem.slots * experts
    by_pair = (few and problem.slots > 1) or pairs <= 2 * experts
    by_pair = by_pair or not sorts(pairs, experts, weights, device)
    tiles = expected_tiles(pairs, experts, 1, _SEVERAL_SLOTS.m, 1)
    if not by_pair and 2 * tiles >= device.sms and (choice := several_slots(problem, device)):
        return choice
    height = 8 if by_pair else 16 if pairs <= max(100 * experts, 2048) else 64
    if problem.format == FP32:
        tile = Tile("pointer", max(height, 16), 16, 32, stages=3)
    elif height == 64:
        tile = Tile("pointer", 64, power_of_two(16, width, 64), 64, stages=4)
    elif by_pair and (width < 64 or pairs <= 64):
        tile = lora.FEW_ROWS_UNSLICED if device.invariant else lora.FEW_ROWS
    else:
        tile = replace(lora.SOME_ROWS, m=height)
    lanes = 1 if by_pair else min(problem.slots, 4)
    tile, registers = fit(tile, device, problem.format), lora.shrink_registers(problem, device)
    return ExpertShrinkChoice(tile, ceil_div(width, tile.n), lanes, by_pair, registers)


class Groups(NamedTuple):
    """All of the adapters' work in one launch, between two plain GEMMs."""

    tile: Tile  # a group's rows, and a step of the factors at rank 16
    registers: int


# Three CTAs share an SM. More of them, deeper pipelines and prefetches all measure no faster.
GROUPS = Groups(Tile("pointer", 8, 512, 16, stages=3, swap_ab=True), registers=168)


def may_group(problem: lora.LoraProblem, experts: int, weights: Format, device: Device) -> bool:
    """It rounds the up GEMM's result before the gate, so its bits differ from the GEMMs' own."""
    suits = problem.format == HALF and problem.rank <= MAX_GROUP_RANK and not device.invariant
    suits = suits and experts * (problem.slots + 1) < 2**30  # a key holds both
    return suits and sorts(problem.rows, experts, weights, device)


@decision("adapters")
def groups(
    problem: lora.LoraProblem, experts: int, weights: Format, device: Device
) -> Groups | None:
    """None leaves the adapters to the GEMMs. The problem's k and n are the experts' two sizes.

    Only the pointer kernel takes adapters with 4-bit weights, so those are grouped in prefill too.
    """
    if not may_group(problem, experts, weights, device):
        return None
    pairs, rank, tuning = problem.rows, max(lora.mean_rank(problem), 16), device.tuning
    group_bytes = 6 * rank * (problem.k + problem.n)
    least = max(device.sms, group_bytes // tuning.group_bytes_per_pair)
    most = int(max(tuning.group_mean_rows * 16 / rank, 1) * experts * problem.slots)
    is_wide = 4 * most >= 5 * least  # a warm-up could step over a narrower range
    return GROUPS if pairs >= least and (weights.packed or (is_wide and pairs <= most)) else None


def is_latency_bound(tile: Tile, path: str) -> bool:
    """For a few small experts. The next GEMM's weights are then prefetched."""
    return path == "sm90" and tile.m <= _SMALL_EXPERT_ROWS and tile.scan_width > 0


@decision("weights by TMA", numbered=True)
def loads_by_tma(tile: Tile, format: Format, device: Device, path: str) -> bool:
    """Whether a pointer tile's weights do."""
    return path == "sm90" and tile.swap_ab and format.w_bits >= 16


def prefetch_during_sort(pairs: int, experts: int, device: Device) -> int:
    """Bytes of the first experts' weights: none unless those experts are likely to have rows."""
    return device.tuning.prefetch_during_sort if pairs >= 2 * experts else 0


def prefetch_between_gemms(pairs: int, expert_bytes: int, device: Device) -> int:
    """Bytes of the second GEMM's weights that the first asks for as it ends."""
    return min(device.tuning.prefetch_between_kernels, expert_bytes * pairs)


class Combine(NamedTuple):
    """The launch that sums each token's rows."""

    columns: int  # for one CTA
    warps: int
    discards: bool  # it drops the rows from L2 once they are read, so they never reach memory
    registers: int | None


def combine(
    pairs: int, width: int, itemsize: int, is_sorted: bool, device: Device, path: str
) -> Combine:
    row_bytes, most_bytes = width * itemsize, device.tuning.discard_bytes
    discards = path == "sm90" and row_bytes % 128 == 0 and pairs * row_bytes <= most_bytes
    would_spill = not is_sorted or device.has_tensor_memory
    columns, warps = (512, 2) if is_sorted else (1024, 4)  # narrow CTAs waste less of an odd width
    registers = ALL_REGISTERS if would_spill else None
    return Combine(power_of_two(256, width, columns), warps, discards, registers)
