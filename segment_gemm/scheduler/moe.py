"""Chooses the tiles of an expert layer's two GEMMs, and how many tokens run at a time."""

from dataclasses import replace
from typing import NamedTuple

from . import gemm, menus
from .formats import FP8, FP32, HALF
from .menus import Problem, Regime
from .paths import Device
from .tiles import ALL_REGISTERS, Tile, ceil_div, fit, power_of_two
from .tuning import H100

MAX_SCRATCH = 2**31  # bytes of activations between the kernels; longer inputs run in chunks
LORA_GRANULE = 16  # adjacent low-rank columns that belong to one adapter slot
_SMALL_EXPERT_ROWS = 8


def chunks(tokens: int, bytes_per_token: int) -> list[tuple[int, int]]:
    """(start, length) of the fewest equal chunks that keep under the cap."""
    most = max(MAX_SCRATCH // max(bytes_per_token, 1), 1)
    if tokens <= most:  # on its own, so that torch.compile need not fix the count
        return [(0, tokens)] if tokens > 0 else []
    size = ceil_div(tokens, ceil_div(tokens, most))
    return [(start, min(size, tokens - start)) for start in range(0, tokens, size)]


def sorts(pairs: int, experts: int) -> bool:
    """Unsorted, each pair has CTAs of its own, which pays only while few pairs share an expert."""
    return pairs > min(H100.unsorted_pairs, max(experts // 2, 4))


def _gathering_tile(regime: Regime, problem: Problem, device: Device) -> Tile:
    """A pointer tile, which can gather its rows."""
    if problem.format == FP32:
        return Tile("pointer", 16 if menus.BY_HEIGHT[regime] < 64 else 64, 64, 32, stages=3)
    if problem.format == FP8:
        return fit(menus.fp8_tile("pointer", regime), device, FP8)
    stages = 3 if problem.k <= H100.shallow_k else 4
    tile = {
        Regime.ROWS_16: Tile("pointer", 16, 64, 128, stages, swap_ab=True),
        Regime.ROWS_32: Tile("pointer", 32, 64, 128, stages=4, swap_ab=True),
        Regime.ROWS_64: Tile("pointer", 64, 128, 64, stages=4),
        Regime.LARGE: menus.large_pointer_tile(problem.n, device),
    }[regime]
    return fit(replace(tile, n=power_of_two(64, problem.n, tile.n)), device, problem.format)


def _unsorted_tile(problem: Problem, device: Device, plain: bool) -> Tile:
    small = problem.k <= H100.deep_k and problem.n * problem.k <= H100.small_expert
    if not (small and problem.format == HALF and device.mma_reads_smem):
        return _gathering_tile(Regime.ROWS_16, problem, device)
    if plain:  # small experts run in many small CTAs
        return Tile("pointer", _SMALL_EXPERT_ROWS, 64, 128, stages=3, swap_ab=True)
    return Tile("pointer", _SMALL_EXPERT_ROWS, 32, 256, stages=3, warps=2, swap_ab=True)


def choose(problem: Problem, device: Device, path: str, plain: bool) -> Tile:
    """`problem.rows` counts pairs. A `plain` GEMM neither gathers nor has anything fused in."""
    if not sorts(problem.rows, problem.segments):
        return replace(_unsorted_tile(problem, device, plain), scan_width=H100.unsorted_pairs)
    problem = replace(problem, gathered=not plain)
    tile = gemm.tile_for(problem, device, path)
    if tile.kernel == "specialized" or (plain and tile.kernel == "tma"):
        return replace(tile, scan_width=0, lockstep=False)  # lockstep measured no faster here
    regime = next(each for each in gemm.regimes(problem, device) if each in menus.BY_HEIGHT)
    return _gathering_tile(regime, problem, device)


def is_latency_bound(tile: Tile, path: str) -> bool:
    """For a few small experts. TMA then loads the weights, and the next GEMM's are prefetched."""
    return path == "sm90" and tile.m == _SMALL_EXPERT_ROWS


def prefetch_during_sort(pairs: int, experts: int) -> int:
    """Bytes of the first experts' weights: none unless those experts are likely to have rows."""
    return H100.prefetch_during_sort if pairs >= 2 * experts else 0


def prefetch_between_gemms(pairs: int, expert_bytes: int) -> int:
    """Bytes of the second GEMM's weights that the first asks for as it ends."""
    return min(H100.prefetch_between_kernels, expert_bytes * pairs)


class Combine(NamedTuple):
    """The launch that sums each token's rows."""

    columns: int  # for one CTA
    discards: bool  # it drops the rows from L2 once they are read, so they never reach memory
    registers: int | None


def combine(
    pairs: int, width: int, itemsize: int, is_sorted: bool, device: Device, path: str
) -> Combine:
    row_bytes = width * itemsize
    discards = path == "sm90" and row_bytes % 128 == 0 and pairs * row_bytes <= H100.discard_bytes
    would_spill = not is_sorted or device.has_tensor_memory
    return Combine(power_of_two(256, width, 1024), discards, ALL_REGISTERS if would_spill else None)
