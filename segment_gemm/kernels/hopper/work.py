"""What the producer and the consumers agree on: the tile's sizes, and the kernel's arguments.

No field of these records may be a constant 1. Triton 3.6 loses it on the way into a partition.
"""

from typing import Any, NamedTuple

from segment_gemm.runtime.gluon_compat import gl, gluon
from segment_gemm.scheduler.menus import GLUON_STAGE_BYTES, GLUON_TILE

ROWS = gl.constexpr(GLUON_TILE.m // 2)  # of one consumer
HALF = gl.constexpr(GLUON_TILE.n // 2)  # columns of a narrow tile, and of one load of weights
BYTES = gl.constexpr(GLUON_STAGE_BYTES)  # of K in one stage
PART = gl.constexpr(64)  # columns of one store
# The producer announces a tile's column with two flags in its low bits.
WIDE = gl.constexpr(1)  # the tile has two HALFs of columns
TALL = gl.constexpr(2)  # it has rows for both consumers


class Dense(NamedTuple):
    """One problem with all the rows, which needs no table.

    A 16-bit base product reads nothing that the call writes, so only the producer waits for the
    kernel before, when it first needs h.
    """

    rows: Any
    late: Any  # CTAs that start about a tile late, as that kernel still has their SMs
    counter: Any  # of tickets drawn


class Schedule(NamedTuple):
    """Which tiles there are, and how CTAs share them out."""

    tiles: Any  # the packed table, or the `Segments` for the producer to scan
    dense: Any  # instead of those
    N: Any  # columns of the result
    K: Any  # None if each tile has its own: see `ragged_k`
    short: Any  # the most rows of a tile for which the second consumer does no work
    lockstep: Any


class ListedAddresses(NamedTuple):
    """Weights in separate allocations."""

    addresses: Any
    lead: Any  # their leading dimension


class Loads(NamedTuple):
    """What the producer needs besides TMA descriptors. Each field may be None."""

    gather: Any
    scales: Any
    listed: Any


class Finish(NamedTuple):
    """What the consumers apply to their sums. Each field may be None."""

    epilogue: Any  # of an expert
    bias: Any  # of a linear layer, a `Vector`


class Work(NamedTuple):
    schedule: Schedule
    loads: Loads
    lora: Any  # a `lora_steps.LoraStages`, or None
    output: Finish


class Descriptors(NamedTuple):
    """The producer's. `x` is None for gathered rows, and the last two are for LoRA."""

    x: Any
    w: Any
    lora_h: Any
    b: Any  # a tuple, by slice


class Boxes(NamedTuple):
    """Where one tile's loads come from."""

    row: Any
    end: Any  # rows from here on read as zero
    weight: Any
    columns: Any  # the first column of each HALF
    wide: Any
    tall: Any


@gluon.constexpr_function
def swizzled(dtype: Any) -> Any:
    return gl.NVMMASharedLayout(128, dtype.primitive_bitwidth)


@gluon.constexpr_function
def depth_of(dtype: Any) -> Any:
    """Elements of K in one stage."""
    return 8 * BYTES.value // dtype.primitive_bitwidth


@gluon.jit
def steps_of(work: Work, DEPTH: gl.constexpr) -> gl.tensor:
    return (work.schedule.K + DEPTH - 1) // DEPTH


@gluon.jit
def columns_of(work: Work, col: gl.tensor, LAYOUT: gl.constexpr) -> Any:
    """The first row of the weight in each HALF of the tile whose result starts at `col`."""
    if LAYOUT == "halves":
        return col, work.schedule.N + col
    elif LAYOUT == "interleaved":
        return col * 2, col * 2 + HALF
    else:
        return col, col + HALF
