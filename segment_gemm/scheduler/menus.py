"""The tiles that a segment GEMM may use. They depend on the weights, and never on the batch.

So `warmup` can compile the whole menu, and `gemm` then picks from it for each batch.
"""

from dataclasses import dataclass, replace
from enum import Enum

from .formats import FP8, FP32, PACKED_K, PACKED_WORDS, W4A8, W4A32, Format
from .paths import Device
from .tiles import Kernel, Tile, fit, power_of_two
from .tuning import Tuning

GLUON_TILE = Tile("gluon", 128, 256, 64, stages=4, per_sm=1)
SLICED_TILE = Tile("pointer", 16, 16, 128, stages=5, swap_ab=True, k_slices=4)
GLUON_STAGE_BYTES = 128  # of K
PRODUCER_SCAN = 64  # problems that the Gluon kernel's producer warp can scan for itself
# From here a barrier for each wave costs less than drifting apart does. It is compiled into the
# Gluon kernel, so it is no part of a device's tuning.
MANY_WAVES = 16


@dataclass(frozen=True)
class GemmProblem:
    """What is known of a call without reading its metadata."""

    rows: int
    segments: int
    n: int
    k: int
    format: Format
    no_tma_load: str = ""  # why TMA cannot read the operands, if it cannot
    no_tma_store: str = ""
    listed: bool = False  # the weights are in separate allocations
    masked: bool = False  # each weight has room for the same number of rows, and a count
    gathered: bool = False  # the rows of x are scattered
    spare: int = 0  # further segments, which hold padding or nothing
    group: int = PACKED_K  # how much of K shares a scale of 4-bit weights
    may_split: bool = False  # its launcher has the kernel that splits K

    def is_thin(self, tuning: Tuning) -> bool:
        return min(self.n, self.k) <= tuning.thin


class Regime(Enum):
    """An entry of a menu. Its value is the reason that `explain` gives."""

    ROWWISE = "a few rows by a thin weight: latency decides"
    K_IN_4 = "so few rows and weights that four warps share a deep K"
    K_IN_2 = "so few rows and weights that two warps share a deep K"
    ROWS_8 = "a row or two in a segment: reading the weights decides"
    ROWS_16 = "a few rows in a segment: reading the weights decides"
    ROWS_32 = "tens of rows in a segment: reading the weights decides"
    ROWS_64 = "too few rows or tiles to fill larger tiles"
    NARROW = "too few weights to fill the GPU with wider tiles"
    LARGE = "long segments"
    PERSISTENT = "short segments, but enough weights to stream them from one tile to the next"
    STATIC = "few tiles, so one launch shares them out in a fixed order"
    LOCKSTEP = "long segments, whose CTAs keep pace with each other to share their loads from L2"
    WAVE_BARRIER = "long segments, whose CTAs start each wave together to share their loads from L2"


Menu = dict[Regime, Tile]
BY_HEIGHT = {Regime.ROWS_16: 16, Regime.ROWS_32: 32, Regime.ROWS_64: 64, Regime.LARGE: 128}


def why_not_tma(problem: GemmProblem, path: str) -> str:
    if path != "sm90":
        return "only the sm90 path loads by TMA"
    if problem.format.x_bits == 32:
        return "fp32 runs on the pointer kernel"
    return problem.no_tma_load


def fp8_tile(kernel: Kernel, regime: Regime) -> Tile:
    """A K slice is one block of scales. With swapped operands, a thread needs few weight scales."""
    rows = min(BY_HEIGHT[regime], 64)
    if kernel == "tma" and rows < 64:  # DRAM is faster in runs of 256 bytes
        return Tile(kernel, rows, 128, FP8.scale_k, stages=2, swap_ab=True, k_slices=2)
    return Tile(kernel, rows, 128, FP8.scale_k, stages=3 if rows == 16 else 4, swap_ab=True)


def _fp8_menu(kernel: Kernel) -> Menu:
    menu = {regime: fp8_tile(kernel, regime) for regime in BY_HEIGHT}
    if kernel == "tma":
        menu[Regime.NARROW] = replace(menu[Regime.ROWS_16], n=64, stages=3)
    return menu


def _fp32_menu(problem: GemmProblem) -> Menu:
    width = power_of_two(16, problem.n, 64)
    return {
        Regime.ROWS_16: Tile("pointer", 16, width, 32, stages=3),
        Regime.ROWS_64: Tile("pointer", 64, width, 32, stages=3),
    }


def needs_16_rows(problem: GemmProblem, device: Device) -> bool:
    """For the same bits in any batch. Triton gives a lower tile `mma.sync` in place of `wgmma`, and
    then takes K in another order if the weights are FP8, or have two scales in a slice of 32."""
    reorders = problem.format.w_bits == 8 or problem.group < PACKED_WORDS
    return device.invariant and device.mma_reads_smem and reorders


def _packed_menu(problem: GemmProblem, device: Device, gluon: bool) -> Menu:
    """A warp has 32 rows of weights. With 16, Triton passes them through shared memory again."""
    if problem.format == W4A32:
        return {Regime.ROWS_16: Tile("pointer", 16, 32, PACKED_K, stages=2, warps=8, swap_ab=True)}
    tuning, tile = device.tuning, Tile("pointer", 8, 128, PACKED_K, stages=4, swap_ab=True)
    narrow_stages = 3 if problem.k <= tuning.shallow_k else 4
    menu = {
        Regime.NARROW: replace(tile, n=64, stages=narrow_stages, warps=2),
        Regime.ROWS_8: replace(tile, n=64, stages=3, warps=2) if device.mma_reads_smem else tile,
        Regime.ROWS_16: replace(tile, m=16),
        Regime.ROWS_32: replace(tile, m=32),
        Regime.ROWS_64: replace(tile, m=64, stages=3),
    }
    shares_k = device.mma_reads_smem and not device.invariant
    if shares_k and problem.k >= tuning.packed_k_in_2:
        menu[Regime.K_IN_2] = replace(tile, m=4, n=32, warps=2, k_slices=2)
    if shares_k and problem.k >= tuning.packed_k_in_4:
        menu[Regime.K_IN_4] = replace(tile, m=2, n=32, k_slices=4)
    if device.mma_reads_smem and problem.k <= tuning.packed_shallow_k and problem.n > 128:
        menu[Regime.ROWS_8] = replace(tile, n=256, stages=3)
    if needs_16_rows(problem, device):
        menu[Regime.NARROW] = menu[Regime.ROWS_8] = menu[Regime.ROWS_16]
    if gluon:
        large = Tile("gluon", 128, 256, PACKED_K, stages=3, swap_ab=True, per_sm=1)
        menu[Regime.ROWS_32] = menu[Regime.ROWS_64] = replace(large, m=64, stages=5)
        menu[Regime.LARGE] = replace(large, stages=4) if problem.format == W4A8 else large
        if problem.k <= tuning.packed_shallow_k:  # only this kernel loads across tiles
            menu[Regime.ROWS_16] = menu[Regime.ROWS_32]
    elif device.mma_reads_smem and problem.n > 128 and problem.k > tuning.packed_shallow_k:
        menu[Regime.LARGE] = replace(tile, m=128, n=256, warps=8)
    return menu


def _thin_k_menu(problem: GemmProblem, kernel: Kernel, tuning: Tuning) -> Menu:
    depth = power_of_two(16, problem.k, tuning.thin)
    if depth == tuning.thin:
        few = Tile(kernel, 16, 128, depth, stages=1, swap_ab=True)
    else:
        few = Tile("pointer", 16, 256, depth, stages=1, swap_ab=True, direct=True)
    if kernel == "tma":
        many = Tile(kernel, 64, 256, depth, stages=2, per_sm=2)
    else:
        many = Tile(kernel, 64, 128, depth, stages=1)
    return {Regime.ROWS_16: few, Regime.ROWS_64: many}


def _thin_n_menu(problem: GemmProblem, kernel: Kernel, device: Device) -> Menu:
    width = power_of_two(16, problem.n, device.tuning.thin)
    if width == 16:
        few = Tile("pointer", 16, 16, 256, stages=5, swap_ab=True)
        many = Tile(kernel, 64, 16, 256, stages=4)
    else:
        few = Tile(kernel, 16, 64, 256, stages=5, swap_ab=True)
        many = Tile(kernel, 64, width, 128, stages=3)
    menu = {Regime.ROWS_16: few, Regime.ROWS_64: many}
    by_row = not (problem.listed or problem.masked or device.invariant)
    if by_row and problem.k >= device.tuning.rowwise_k:
        menu[Regime.ROWWISE] = Tile("rowwise", 1, 4, 2048, stages=1)
    return menu


def large_pointer_tile(n: int, device: Device) -> Tile:
    if device.mma_reads_smem and n > 128:
        return Tile("pointer", 128, 256, 64, stages=4, warps=8)
    return Tile("pointer", 128, 128, 64, stages=3, warps=8)


def _half_menu(problem: GemmProblem, device: Device, kernel: Kernel) -> Menu:
    shallow, tma = problem.k <= device.tuning.shallow_k, kernel == "tma"
    stages = 3 if shallow else 5 if tma else 4
    menu = {
        Regime.ROWS_16: Tile(kernel, 16, 64, 128, stages, swap_ab=True),
        Regime.ROWS_32: Tile(kernel, 32, 64, 128, stages=4, swap_ab=True),
        Regime.ROWS_64: Tile(kernel, 64, 128, 64 if shallow else 128, stages=4),
    }
    if tma and problem.k >= device.tuning.deep_k:  # for a CTA that has an SM to itself
        menu[Regime.NARROW] = Tile(kernel, 16, 64, 128, stages=8, swap_ab=True)
    if not tma:
        menu[Regime.LARGE] = large_pointer_tile(problem.n, device)
    elif problem.n > 128:
        menu[Regime.LARGE] = Tile(kernel, 128, 256, 64, stages=3, warps=8, per_sm=1)
    else:
        menu[Regime.LARGE] = Tile(kernel, 128, 128, 64, stages=5, warps=8, per_sm=1)
    return menu


def always_slices_k(n: int, k: int, device: Device) -> bool:
    """With no row-wise kernel, a few rows by so thin a weight wait for one long chain of products.
    So a CTA's warps share K, and for the same bits they do so in every batch."""
    return device.invariant and n <= SLICED_TILE.n and k >= SLICED_TILE.k * SLICED_TILE.k_slices


def _triton_menu(problem: GemmProblem, device: Device, kernel: Kernel) -> Menu:
    if problem.format == FP8:
        return _fp8_menu(kernel)
    if problem.format == FP32:
        return _fp32_menu(problem)
    if always_slices_k(problem.n, problem.k, device):
        few = replace(SLICED_TILE, m=8, stages=9)  # with the same slices, and so the same bits
        fewest = replace(few, n=8)
        return {Regime.ROWWISE: fewest, Regime.ROWS_16: few, Regime.ROWS_64: SLICED_TILE}
    if problem.k <= device.tuning.thin:
        return _thin_k_menu(problem, kernel, device.tuning)
    if problem.n <= device.tuning.thin:
        return _thin_n_menu(problem, kernel, device)
    return _half_menu(problem, device, kernel)


def menu_for(problem: GemmProblem, device: Device, path: str) -> Menu:
    tma = not why_not_tma(problem, path)
    if problem.format.packed:
        return _packed_menu(problem, device, device.gluon and tma and not problem.no_tma_store)
    # A small tile does too little work to repay building a descriptor for a listed weight.
    menu = _triton_menu(problem, device, "tma" if tma and not problem.listed else "pointer")
    depth = 8 * GLUON_STAGE_BYTES // problem.format.x_bits
    # The Gluon kernel rewrites a listed weight's descriptor two tiles later. That is safe only if
    # one tile fills the whole pipeline.
    too_shallow = problem.listed and problem.k < depth * GLUON_TILE.stages
    gluon = device.gluon and tma and not problem.no_tma_store and not too_shallow
    if gluon and Regime.LARGE in menu and problem.n > 128:
        large = menu[Regime.LARGE] = replace(GLUON_TILE, k=depth)
        menu[Regime.STATIC] = replace(large, scan_width=PRODUCER_SCAN)
        menu[Regime.WAVE_BARRIER] = replace(large, lockstep=True)
        if problem.format == FP8:  # it is faster than the Triton tiles even when mostly empty
            menu[Regime.ROWS_32] = menu[Regime.ROWS_64] = large
        else:
            menu[Regime.PERSISTENT] = large
            menu[Regime.LOCKSTEP] = replace(large, scan_width=PRODUCER_SCAN, lockstep=True)
    return menu


def variants(tile: Tile, problem: GemmProblem, device: Device) -> list[Tile]:
    """`tile` for more and more segments: first scanned by each CTA, then packed by a launch."""
    if tile.kernel == "gluon":
        return [tile]
    if not problem.format.packed:  # whose step is fixed, and whose tiles fit every GPU
        tile = fit(tile, device, problem.format)
    if not problem.is_thin(device.tuning) or problem.format.w_bits < 16:
        widths = [device.scan_width] if tile.m <= 64 else []  # large tiles hide a packing launch
    elif tile.m <= 16:
        widths = [device.scan_width // 2, device.scan_width * 2]  # a narrow scan saves 0.2 us of 4
    else:
        widths = [device.scan_width]
    scanning = [replace(tile, scan_width=width) for width in widths]
    return scanning if tile.kernel == "rowwise" else [*scanning, tile]
