"""Copies FP8 scales into each stage, so that the consumers never wait for a cache miss."""

from typing import Any

from segment_gemm.kernels.common import scales as scale_loads
from segment_gemm.runtime.gluon_compat import copies_arrive, copy_async, gl, gluon

from . import pipeline
from .pipeline import Shared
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
    if work.loads.gather is not None:
        rows = gl.load(work.loads.gather.order + rows, live, 0) // work.loads.gather.share
    by_block = ((half == 0) | wide) & (work.loads.scales.w_shift != 0)
    return scale_loads.sides(
        work.loads.scales, rows, live, gl.where(half == 0, columns[0], columns[1]), by_block, weight
    )


@gluon.jit
def copy(shared: Shared, slot: gl.tensor, both: gl.tuple, step: gl.tensor) -> None:
    x, w, at = both[0], both[1], gl.cast(step, gl.int64)
    copy_async(shared.x_scales.index(slot), x.ptr + at * x.step, x.live)
    copy_async(shared.w_scales.index(slot), w.ptr + at * w.step, w.live)


@gluon.jit
def follow(work: Work, shared: Shared, B_BOX: gl.constexpr) -> None:
    """A warp of its own, since one that also starts the TMA loads cannot keep up."""
    turn, step, steps = 0, 0, steps_of(work, depth_of(shared.w.dtype))
    tile = pipeline.announced(shared, turn, B_BOX is not None)
    while tile[1] > 0:
        row, end, code, weight = tile[:4]
        if B_BOX is not None:  # only the producer can count LoRA's stages
            step = tile[4]
        if weight >= 0:
            col = code & -HALF
            both = sides(work, row, end, (col, col + HALF), code & WIDE != 0, weight)
            for i in range(steps):
                slot = pipeline.when_empty(shared.stages, step + i)
                copy(shared, slot, both, i)
                copies_arrive(shared.stages.full.index(slot), increment_count=False)
            step += steps
        turn += 1
        tile = pipeline.announced(shared, turn, B_BOX is not None)
