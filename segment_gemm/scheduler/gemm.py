"""Picks the kernel and the tile of a segment GEMM from its menu.

Segment lengths are on the device, so only their mean is known here.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from . import split_k
from .formats import FP8, FP32, PACKED_K, Encoding, Format
from .menus import GLUON_TILE, MANY_WAVES, GemmProblem, Regime, menu_for, variants, why_not_tma
from .paths import Device
from .tiles import Tile, ceil_div, expected_tiles, fit, power_of_two


@dataclass(frozen=True)
class Choice:
    """The path that a call takes ("sm90", "sm80" or "torch"), its tile, and why."""

    path: str
    tile: Tile | None
    reason: str

    def __str__(self) -> str:
        return f"{self.path}{f' ({self.tile})' if self.tile else ''}: {self.reason}"


class _Batch:
    """What the rules ask about a batch."""

    def __init__(self, problem: GemmProblem, device: Device) -> None:
        self.problem, self.device = problem, device
        self.tuning = tuning = device.tuning
        self.mean_rows = problem.rows / max(problem.segments, 1)
        self.few = self.mean_rows <= tuning.few_mean_rows or problem.rows <= tuning.few_total_rows
        self.deep = problem.k >= tuning.deep_k

    def waves(self, tile_m: int, tile_n: int) -> float:
        problem = self.problem
        tiles = expected_tiles(problem.rows, problem.segments, problem.n, tile_m, tile_n)
        return tiles / self.device.sms

    def is_brief(self) -> bool:
        """Whether the call is short enough for a packing launch to matter."""
        waves = self.waves(GLUON_TILE.m, GLUON_TILE.n)
        wave_bytes = waves * self.problem.k * (self.problem.format.w_bits / 8)
        return waves <= self.tuning.brief_waves or wave_bytes <= self.tuning.brief_wave_bytes


def _thin_k_regimes(batch: _Batch) -> Iterator[Regime]:
    problem, tuning = batch.problem, batch.tuning
    narrow_scan = problem.segments + 2 <= batch.device.scan_width // 2  # every CTA pays for it
    limit = tuning.thinner_k_waves_16 if problem.k <= 32 else tuning.thin_k_waves_16
    if (batch.few and narrow_scan) or batch.waves(16, 256) <= limit:
        yield Regime.ROWS_16
    yield Regime.ROWS_64


def _thin_n_regimes(batch: _Batch) -> Iterator[Regime]:
    problem, tuning = batch.problem, batch.tuning
    limit = tuning.rowwise_waves_few if batch.few else tuning.rowwise_waves
    if problem.rows * ceil_div(problem.n, 4) <= limit * batch.device.sms:
        yield Regime.ROWWISE
    if problem.n <= 16:
        small = problem.rows <= tuning.thin_n_mean_rows_16 * problem.segments
    else:
        limit = tuning.thin_n_waves_16 if problem.n > 32 and problem.k > tuning.thin_n_long_k else 1
        small = batch.waves(16, 256) <= limit or (batch.few and problem.k > tuning.shallow_k)
    if small:
        yield Regime.ROWS_16
    yield Regime.ROWS_64


def _fp8_regimes(batch: _Batch) -> Iterator[Regime]:
    tuning, k, mean_rows = batch.tuning, batch.problem.k, batch.mean_rows
    if k >= tuning.fp8_narrow_k and batch.waves(16, 64) <= (2 if batch.few or batch.deep else 1):
        yield Regime.NARROW
    long_read = k > tuning.shallow_k and batch.waves(128, 256) >= tuning.brief_waves
    if batch.few and (long_read or not batch.device.gluon):
        yield Regime.ROWS_16
    if mean_rows <= tuning.mean_rows_64 or batch.is_brief():
        yield Regime.STATIC
    if batch.deep or (mean_rows >= tuning.lockstep_mean_rows and k >= tuning.wave_barrier_k):
        yield Regime.WAVE_BARRIER
    if batch.few:
        yield Regime.ROWS_16
    elif mean_rows <= tuning.mean_rows_32:
        yield Regime.ROWS_32
    else:
        yield Regime.ROWS_64 if mean_rows <= tuning.mean_rows_64 else Regime.LARGE


def _packed_regimes(batch: _Batch) -> Iterator[Regime]:
    tuning, problem, waves = batch.tuning, batch.problem, batch.waves(8, 128)
    if batch.mean_rows <= tuning.packed_sliced_mean_rows or problem.rows <= 2:
        if waves <= (tuning.packed_waves_k_in_4_deep if batch.deep else tuning.packed_waves_k_in_4):
            yield Regime.K_IN_4
        if waves <= tuning.packed_waves_k_in_2:
            yield Regime.K_IN_2
    is_long = problem.k >= tuning.packed_k_in_4 and waves <= tuning.packed_waves_k_in_2_long
    if is_long and batch.mean_rows <= tuning.packed_mean_rows_k_in_2_long:
        yield Regime.K_IN_2
    by_height = {8: Regime.ROWS_8, 16: Regime.ROWS_16, 32: Regime.ROWS_32, 64: Regime.ROWS_64}
    for (height, regime), most in zip(by_height.items(), tuning.packed_mean_rows, strict=True):
        if batch.mean_rows <= most or problem.rows <= height or batch.waves(height, 128) <= 1:
            if height == 8 and waves <= tuning.packed_waves_narrow:
                yield Regime.NARROW
            yield regime
    yield from (Regime.LARGE, Regime.ROWS_64, Regime.ROWS_16)


def _decode_regimes(batch: _Batch) -> Iterator[Regime]:
    tuning, waves = batch.tuning, batch.waves(16, 64)
    limit = tuning.narrow_waves if batch.few else tuning.narrow_waves_fuller
    if waves <= limit or 1 < waves <= 2:
        yield Regime.NARROW
    if batch.problem.k <= tuning.shallow_k and waves <= 1:
        yield Regime.ROWS_32
    yield Regime.ROWS_16


def _prefill_regimes(batch: _Batch) -> Iterator[Regime]:
    tuning, waves, brief = batch.tuning, batch.waves(128, 256), batch.is_brief()
    long = batch.mean_rows >= tuning.lockstep_mean_rows
    if long or (batch.mean_rows > tuning.mean_rows_64 and (batch.deep or brief)):
        least = tuning.lockstep_waves_deep if batch.deep else tuning.lockstep_waves
        if least < waves < MANY_WAVES:
            yield Regime.LOCKSTEP
        repays_barrier = batch.deep or (long and batch.problem.k >= tuning.wave_barrier_k)
        if repays_barrier and waves > tuning.brief_waves:
            yield Regime.WAVE_BARRIER
    if brief:
        yield Regime.STATIC
    yield Regime.LARGE
    yield Regime.ROWS_64


def _suits_16_rows(batch: _Batch) -> bool:
    if batch.few or batch.waves(16, 64) <= 1:
        return True
    return batch.deep and batch.mean_rows <= batch.tuning.mean_rows_32 and batch.waves(16, 64) <= 2


def _suits_32_rows(batch: _Batch) -> bool:
    tuning = batch.tuning
    if batch.mean_rows <= tuning.mean_rows_32 or batch.waves(32, 64) <= tuning.one_wave_32:
        return True
    stretched = batch.mean_rows <= tuning.mean_rows_32_stretched
    return stretched and batch.waves(64, 128) <= tuning.waves_64_stretched


def _suits_64_rows(batch: _Batch) -> bool:
    reads_by_tma = batch.deep and not (batch.problem.listed or batch.problem.gathered)
    tuning, gluon_wins = batch.tuning, batch.device.gluon and not reads_by_tma
    if batch.mean_rows <= (tuning.mean_rows_64_with_gluon if gluon_wins else tuning.mean_rows_64):
        return True
    short = batch.deep or batch.mean_rows <= tuning.mean_rows_64
    return batch.waves(64, 128) <= (1 if short else tuning.underfilled_waves_64)


def _streams(batch: _Batch) -> bool:
    is_plain = not (batch.problem.listed or batch.problem.gathered)
    return is_plain and not batch.deep and batch.waves(128, 256) >= batch.tuning.persistent_waves


def regimes(problem: GemmProblem, device: Device) -> Iterator[Regime]:
    """The menu entries that suit a batch, best first."""
    batch = _Batch(problem, device)
    if problem.format.packed:
        yield from _packed_regimes(batch)
    elif problem.k <= device.tuning.thin:
        yield from _thin_k_regimes(batch)
    elif problem.n <= device.tuning.thin:
        yield from _thin_n_regimes(batch)
    elif problem.format == FP8:
        yield from _fp8_regimes(batch)
    elif _suits_16_rows(batch):
        yield from _decode_regimes(batch)
    elif _suits_32_rows(batch):
        if problem.k <= device.tuning.shallow_k and _streams(batch):
            yield Regime.PERSISTENT
        yield from (Regime.ROWS_32, Regime.ROWS_16)
    elif _suits_64_rows(batch):
        if _streams(batch):
            yield Regime.PERSISTENT
        yield Regime.ROWS_64
    else:
        yield from _prefill_regimes(batch)


def candidates(problem: GemmProblem, device: Device, path: str) -> list[Tile]:
    """Every tile that `choose` can return for these operands, whatever the rows and segments."""
    menu = menu_for(problem, device, path).values()
    tiles = dict.fromkeys(each for tile in menu for each in variants(tile, problem, device))
    return [*tiles, *split_k.menu(problem, device, path)]


def choose(problem: GemmProblem, device: Device, path: str) -> Choice:
    """The tile for a call on `path`, "sm90" or "sm80"."""
    if (tiles := split_k.menu(problem, device, path)) and split_k.suits(problem, device):
        reason = f"{problem.format.name} weights in so few segments that large tiles leave SMs idle"
        return Choice(path, split_k.choose(problem, device, tiles).tile, reason)
    menu = menu_for(problem, device, path)
    regime, tile = next(
        (regime, tile)
        for regime in regimes(problem, device)
        if regime in menu
        for tile in variants(menu[regime], problem, device)
        if tile.takes(problem.segments + problem.spare)
    )
    reason = regime.value
    if problem.is_thin(device.tuning) and not problem.format.packed and regime is Regime.ROWS_64:
        reason = "many rows by a thin weight: moving the rows decides"
    if problem.format.packed:
        reason += "; 4-bit weights are dequantised in registers"
    if no_tma := why_not_tma(problem, path):
        reason += f"; {no_tma}"
    elif problem.listed and tile.kernel == "pointer":
        reason += "; listed weights are read through their addresses"
    elif problem.no_tma_store and tile.m >= 64 and not problem.format.packed:
        reason += f"; masked stores, as {problem.no_tma_store}"
    return Choice(path, tile, reason)


def tile_for(problem: GemmProblem, device: Device, path: str) -> Tile:
    tile = choose(problem, device, path).tile
    assert tile is not None
    return tile


def scales_sums(encoding: Encoding, tile: Tile, device: Device) -> bool:
    """Whether a pointer tile applies a 4-bit group's scale to its few sums, not to its weights."""
    few = tile.m * tile.k_slices <= 8 and not device.invariant
    return few and encoding.codes == "int4" and encoding.group == PACKED_K


def tiles_per_ticket(k: int, device: Device) -> int:
    """Side by side, in the Gluon kernel for 4-bit weights. Finding a tile's rows takes three trips
    to memory, which a shallow tile is too short to hide."""
    return max(device.tuning.packed_ticket_k // k, 1)


def ragged_k_tile(problem: GemmProblem, device: Device, path: str) -> Tile:
    """For the gradient of `problem`'s weights. The tile's m runs over K, and its k over the rows.

    With short segments the stores take as long as the products. The Gluon kernel hides them behind
    its next tile. Of the others, two CTAs share an SM, and one multiplies while the other stores.
    """
    if problem.format == FP32:
        return Tile("pointer", 64, 64, 32, stages=3)
    m, n = power_of_two(64, problem.k, 128), power_of_two(64, problem.n, 128)
    if why_not_tma(problem, path):
        return Tile("pointer", m, n, 32, stages=3, warps=8)
    tiles = problem.segments * ceil_div(problem.k, GLUON_TILE.m) * ceil_div(problem.n, GLUON_TILE.n)
    fills = m == GLUON_TILE.m and problem.n > n and tiles >= device.sms
    if fills and device.gluon and not problem.no_tma_store:
        return GLUON_TILE
    return Tile("tma", m, n, 64, stages=3)


def short_tile_rows(tile: Tile, k: int, format: Format, device: Device) -> int:
    """The most rows of a Gluon tile for which the second consumer does no work.

    A short tile that finishes before its neighbours makes them read a deep weight twice, so there
    both consumers always run. Mixtral's down projection then reads 1.5 GB, and otherwise 1.9 GB.
    """
    keeps_pace = tile.lockstep or k >= device.tuning.deep_k
    return 0 if keeps_pace and not format.scaled else tile.m // 2


def finds_tiles_directly(rows: int, segments: int, device: Device) -> bool:
    """Whether a `direct` tile should give each segment a CTA that needs no scan."""
    return segments <= device.tuning.direct_segments_per_row * rows


def separate(rows: int, problems: int, format: Format, device: Device, path: str) -> Tile:
    """The one tile of a launch over problems of unrelated sizes."""
    if format == FP32:
        return Tile("pointer", 64, 64, 32, stages=3, per_sm=2)
    if rows <= 32 * problems:
        tile = Tile("pointer", 32, 64, 128, stages=4, swap_ab=True, per_sm=2)
    else:
        tile = Tile("pointer", 128, 128, 64, stages=4 if path == "sm90" else 3, warps=8, per_sm=1)
    return fit(replace(tile, kernel="tma") if path == "sm90" else tile, device, format)
