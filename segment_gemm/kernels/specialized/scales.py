"""Copies FP8 scales into each stage, or consumers would wait for their misses."""

from typing import Any

from .. import fp8
from . import rings
from .compat import copies_arrive, copy_async, gl, gluon
from .rings import Shared
from .work import HALF, ROWS, WIDE, Work, depth_of, steps_of


@gluon.jit
def sides(
    work: Work,
    row: gl.tensor,
    end: gl.tensor,
    columns: gl.tuple,
    wide: gl.tensor,
    weight: gl.tensor,
) -> Any:
    """Where a tile's scales lie. Those for each channel are left to the consumers' epilogue."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    rows, half = row + gl.arange(0, 2 * ROWS, layout), gl.arange(0, 2, layout)
    live = rows < end
    if work.gather is not None:
        rows = gl.load(work.gather.order + rows, live, 0) // work.gather.share
    blocks = ((half == 0) | wide) & (work.scales.w_shift != 0)
    return fp8.sides(
        work.scales, rows, live, gl.where(half == 0, columns[0], columns[1]), blocks, weight
    )


@gluon.jit
def copy(shared: Shared, slot: gl.tensor, both: gl.tuple, step: gl.tensor) -> None:
    x, w, at = both[0], both[1], gl.cast(step, gl.int64)
    copy_async(shared.x_scales.index(slot), x[0] + at * x[2], x[1])
    copy_async(shared.w_scales.index(slot), w[0] + at * w[2], w[1])


@gluon.jit
def follow(work: Work, shared: Shared) -> None:
    """A warp of its own, since one that also starts the TMA loads cannot keep up."""
    turn, step, steps = 0, 0, steps_of(work, depth_of(shared.w.dtype))[0]
    row, end, code, weight = rings.announced(shared, turn)
    while end > 0:
        if weight >= 0:
            col = code & -HALF
            both = sides(work, row, end, (col, col + HALF), code & WIDE != 0, weight)
            for i in range(steps):
                slot = rings.when_empty(shared.stages, step + i)
                copy(shared, slot, both, i)
                copies_arrive(shared.stages.full.index(slot), increment_count=False)
            step += steps
        turn += 1
        row, end, code, weight = rings.announced(shared, turn)
