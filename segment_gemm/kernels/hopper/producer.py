"""The producer: announces each tile to the consumers, and loads its operands."""

from typing import Any

from segment_gemm.kernels.common.intrinsics import pdl_wait
from segment_gemm.runtime import l2_hints
from segment_gemm.runtime.gluon_compat import (
    copies_arrive,
    copy_async,
    gl,
    gluon,
    hopper,
    reinterpret,
)

from . import lora_steps, pipeline, scales, schedule
from .pipeline import Shared, load_stages
from .work import ROWS, Boxes, Descriptors, Work, columns_of, depth_of, steps_of, swizzled


@gluon.jit
def _load_tile(
    x_desc: hopper.tma.tensor_descriptor,
    w_desc: hopper.tma.tensor_descriptor,
    work: Work,
    shared: Shared,
    boxes: Boxes,
    weight: gl.tensor,
    steps: gl.tensor,
    step: gl.tensor,
    alone: gl.tensor,
    K_MAJOR: gl.constexpr,
) -> None:
    """`alone` says that no other tile reads these weights."""
    DEPTH: gl.constexpr = depth_of(shared.w.dtype)
    GATHER: gl.constexpr = work.loads.gather is not None
    SCALED: gl.constexpr = work.loads.scales is not None
    l2_hints.evict_first(alone, True)
    if GATHER:
        DTYPE: gl.constexpr = work.loads.gather.ptr.dtype.element_ty
        layout: gl.constexpr = gl.BlockedLayout([1, DEPTH // 8], [4, 8], [4, 1], [1, 0])
        m = boxes.row + gl.arange(0, 2 * ROWS, gl.SliceLayout(1, layout))[:, None]
        k = gl.arange(0, DEPTH, gl.SliceLayout(0, layout))[None, :]
        x, live = work.loads.gather, m < boxes.end
        sources = gl.load(x.order + m, live, 0) // x.share
        # Offsets in 32 bits leave registers for all of a step's addresses, so its copies start
        # together. With pointers in their place, the up GEMM is 5% slower.
        offsets = sources * x.stride_row + k
        STAGES: gl.constexpr = shared.stages.full.shape[0]
        xs = reinterpret(shared.x, DTYPE, [STAGES, 2 * ROWS, DEPTH], swizzled(DTYPE))
        if SCALED:
            sides = scales.sides(work, boxes.row, boxes.end, boxes.columns, boxes.wide, weight)
    # Weights that only this tile reads come from DRAM, which is faster in runs of 256 bytes, so two
    # stages load together. With gathered rows or scales a second loop would spill registers, and
    # the one loop instead waits until both stages are free.
    PAIRS: gl.constexpr = not GATHER and not SCALED
    paired = gl.where(alone, steps & -2, 0) if PAIRS else 0
    if PAIRS:
        for i in range(0, paired, 2):
            load_stages(shared, step + i, x_desc, w_desc, boxes, i * DEPTH, K_MAJOR, 2)
    for i in range(paired, steps):
        if not PAIRS and alone & (i % 2 == 0):
            pipeline.when_empty(shared.stages, step + i + 1)
        slot = load_stages(shared, step + i, x_desc, w_desc, boxes, i * DEPTH, K_MAJOR)
        if GATHER:
            ptrs = x.ptr + (offsets + i * DEPTH)
            copy_async(xs.index(slot), ptrs, live & (k < work.schedule.K - i * DEPTH))
            if SCALED:
                scales.copy(shared, slot, sides, i)
            copies_arrive(shared.stages.full.index(slot), increment_count=False)


@gluon.jit
def _describe_weight(
    like: hopper.tma.tensor_descriptor, work: Work, weight: gl.tensor, K_MAJOR: gl.constexpr
) -> Any:
    """A descriptor of one listed weight. Each place that calls this has its own memory for it."""
    listed, N, K = work.loads.listed, work.schedule.N, work.schedule.K
    base = gl.load(listed.addresses + weight).to(gl.pointer_type(like.dtype))
    shape = [1, N, K] if K_MAJOR else [1, K, N]
    return hopper.tma.make_tensor_descriptor(
        base, shape, [listed.lead, listed.lead, 1], like.block_type.shape, like.layout
    )


@gluon.jit
def produce(
    descs: Descriptors,
    work: Work,
    shared: Shared,
    SCAN_WIDTH: gl.constexpr,
    K_MAJOR: gl.constexpr,
    LAYOUT: gl.constexpr,
    WAITS: gl.constexpr,
) -> None:
    """It WAITS for the kernel before, if the CTA has not done so at its start."""
    DEPTH: gl.constexpr = depth_of(shared.w.dtype)
    SCALED: gl.constexpr = work.loads.scales is not None
    # `scales.follow` cannot count LoRA's stages.
    TELLS_STEP: gl.constexpr = SCALED and work.loads.gather is None and descs.lora_h is not None
    steps, w_desc, described, rebuilds = steps_of(work, DEPTH), descs.w, 0, 0
    tickets, problems = schedule.count_tickets(work.schedule, SCALED, SCAN_WIDTH, LAYOUT)
    turn, step, ticket = 0, 0, gl.program_id(0)
    waits = schedule.has_wave_barrier(work.schedule, tickets)
    while ticket < tickets.whole + (tickets.split << tickets.shift):
        tile = schedule.assignment(work.schedule, tickets, problems, ticket, SCAN_WIDTH, LAYOUT)
        columns = columns_of(work, tile.col, LAYOUT)
        if (tile.col < work.schedule.N) & (tile.row < tile.end):
            told = step if TELLS_STEP else None
            pipeline.announce(shared, turn, tile.row, tile.end, tile.code, tile.weight, told)
            turn += 1
            if tile.weight >= 0:
                if work.loads.listed is not None:
                    # Loads may still be reading the last descriptor, so two take turns. A tile
                    # fills the whole pipeline, so the one before last is no longer in use.
                    if tile.weight != described:
                        if rebuilds % 2 == 0:
                            w_desc = _describe_weight(descs.w, work, tile.weight, K_MAJOR)
                        else:
                            w_desc = _describe_weight(descs.w, work, tile.weight, K_MAJOR)
                        described, rebuilds = tile.weight, rebuilds + 1
                index = tile.weight if work.loads.listed is None else 0 * tile.weight
                boxes = Boxes(tile.row, tile.end, index, columns, tile.wide, tile.tall)
                if descs.lora_h is not None:
                    slots = lora_steps.tile_slots(work.lora, boxes)
                _load_tile(
                    descs.x,
                    w_desc,
                    work,
                    shared,
                    boxes,
                    tile.weight,
                    steps,
                    step,
                    tile.alone,
                    K_MAJOR,
                )
                step += steps
                if descs.lora_h is not None:
                    pdl_wait(WAITS)
                    step = lora_steps.load(descs, work, shared, boxes, slots, step)
        pdl_wait(WAITS)  # for the counter, even after an empty ticket
        ticket, waits = schedule.next_ticket(work.schedule, tickets, ticket, waits, SCAN_WIDTH)
    pdl_wait(WAITS)  # and with no ticket at all
    pipeline.announce(shared, turn, 0, 0, 0, 0)  # a tile that ends at row 0 stops the consumers
