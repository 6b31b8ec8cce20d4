"""LoRA's second product as extra K steps of a tile, so that the result is written once.

Experts give every tile the same extra steps, over the low-rank columns in use. A linear layer gives
a tile steps only if `fold` found one adapter in all its rows.
"""

from typing import Any, NamedTuple

from segment_gemm.kernels.common.fusions import columns_in_use
from segment_gemm.runtime.gluon_compat import copies_arrive, gl, gluon

from .pipeline import Shared, load_stages
from .work import ROWS, Boxes, Descriptors, Work, depth_of


class Folded(NamedTuple):
    ranks_ptr: Any  # [row tile, slice]: the rank to fold in, or -1
    slots_ptr: Any  # by row
    later_starts: Any  # the first column of each slice but the first


class Lora(NamedTuple):
    """At most one field is set."""

    columns: Any  # a `LoraColumns`, for experts
    folded: Any  # a `Folded`, for a linear layer


class Steps(NamedTuple):
    """K steps that every tile takes."""

    base: Any
    lora: Any


class FoldedTile(NamedTuple):
    slice_id: Any
    rank: Any
    slot: Any
    steps: Any


@gluon.jit
def steps_of(work: Work, DEPTH: gl.constexpr) -> Steps:
    columns = work.lora.columns
    used = 0 if columns is None else columns_in_use(columns.ptr, columns.width)
    return Steps((work.schedule.K + DEPTH - 1) // DEPTH, (used + DEPTH - 1) // DEPTH)


@gluon.jit
def load_for_experts(
    descs: Descriptors,
    work: Work,
    shared: Shared,
    boxes: Boxes,
    step: gl.tensor,
    steps: Steps,
    K_MAJOR: gl.constexpr,
) -> None:
    DEPTH: gl.constexpr = depth_of(shared.w.dtype)
    for i in range(steps.lora):
        at = step + steps.base + i
        slot = load_stages(shared, at, descs.lora_h, descs.b[0], boxes, i * DEPTH, K_MAJOR)
        if work.loads.gather is not None:  # the gathering threads count on every stage's barrier
            copies_arrive(shared.stages.full.index(slot), increment_count=False)


@gluon.jit
def folded_tile(folded: Folded, row: gl.tensor, col: gl.tensor, DEPTH: gl.constexpr) -> FoldedTile:
    slice_id = 0 * col
    for i in gl.static_range(len(folded.later_starts)):
        slice_id += (col >= folded.later_starts[i]).to(gl.int32)
    rank = gl.load(folded.ranks_ptr + row // (2 * ROWS) * (1 + len(folded.later_starts)) + slice_id)
    rank, slot = gl.maximum(rank, 0), gl.load(folded.slots_ptr + row)
    return FoldedTile(slice_id, rank, slot, (rank + DEPTH - 1) // DEPTH)


@gluon.jit
def load_folded(
    descs: Descriptors,
    folded: Folded,
    shared: Shared,
    boxes: Boxes,
    step: gl.tensor,
    tile: FoldedTile,
) -> gl.tensor:
    """Returns the pipeline's next step."""
    DEPTH: gl.constexpr = depth_of(shared.w.dtype)
    # The first step starts before rank 0, where TMA reads zeros, so that the last ends at the rank.
    for k in range(tile.rank - tile.steps * DEPTH, tile.rank, DEPTH):
        for i in gl.static_range(1 + len(folded.later_starts)):
            if tile.slice_id == i:
                start = 0 if i == 0 else folded.later_starts[i - 1]
                columns = boxes.columns[0] - start, boxes.columns[1] - start
                # `lora_h` holds the slices one below another, each with as many rows as the call.
                row, end = boxes.row + i * boxes.end, boxes.end + i * boxes.end
                own = Boxes(row, end, tile.slot, columns, boxes.wide, boxes.tall)
                load_stages(shared, step, descs.lora_h, descs.b[i], own, k, True)
        step += 1
    return step
