"""The shared memory and the barriers that connect a Gluon kernel's producer to its consumers.

There are two pipelines: `queue` announces the next tile, and `stages` holds its operands. Each slot
has a `full` barrier that the producer completes, and an `empty` one that the consumers complete.
"""

from typing import Any, NamedTuple

from segment_gemm.kernels.common import tma
from segment_gemm.runtime.gluon_compat import barrier, gl, gluon, hopper, mbarrier, tma_load

from .work import BYTES, ROWS, Boxes, depth_of

PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Pipeline(NamedTuple):
    full: Any
    empty: Any


class Shared(NamedTuple):
    x: Any  # two boxes for each stage, one for each consumer
    w: Any  # two boxes for each stage, also read as one wide tile
    out: Any  # two boxes for each consumer
    x_scales: Any  # for FP8: one for each row of a stage
    w_scales: Any  # and one for each box of its weights
    notes: Any  # for LoRA: four integers for each stage
    tiles: Any  # four integers for each slot of the queue
    first_steps: Any  # and one more, for a warp that copies scales beside LoRA's stages
    queue: Pipeline
    stages: Pipeline


@gluon.jit
def new_pipeline(SLOTS: gl.constexpr, ARRIVALS: gl.constexpr, READERS: gl.constexpr) -> Pipeline:
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), count=ARRIVALS)
        mbarrier.init(empty.index(slot), count=READERS)
    return Pipeline(full, empty)


@gluon.jit
def boxes_of(desc: hopper.tma.tensor_descriptor, COUNT: gl.constexpr) -> Any:
    return gl.allocate_shared_memory(desc.dtype, [COUNT] + desc.block_type.shape, desc.layout)


@gluon.jit
def allocate(
    x_desc: hopper.tma.tensor_descriptor,
    w_desc: hopper.tma.tensor_descriptor,
    out_desc: hopper.tma.tensor_descriptor,
    STAGES: gl.constexpr,
    ARRIVALS: gl.constexpr,
    READERS: gl.constexpr,
) -> Shared:
    """There are ARRIVALS on a stage's `full` barrier, and READERS of the queue."""
    gl.static_assert(STAGES & STAGES - 1 == 0, "the consumers find a turn's slot in its low bits")
    SCALED: gl.constexpr = STAGES if w_desc.dtype.is_fp8() else 1
    return Shared(
        boxes_of(x_desc, 2 * STAGES),
        boxes_of(w_desc, 2 * STAGES),
        boxes_of(out_desc, 4),
        gl.allocate_shared_memory(gl.float32, [SCALED, 2 * x_desc.block_type.shape[2]], PLAIN),
        gl.allocate_shared_memory(gl.float32, [SCALED, 2], PLAIN),
        gl.allocate_shared_memory(gl.int32, [STAGES, 4], PLAIN),
        gl.allocate_shared_memory(gl.int32, [STAGES, 4], PLAIN),
        gl.allocate_shared_memory(gl.int32, [STAGES, 1], PLAIN),
        new_pipeline(STAGES, 1, READERS),
        new_pipeline(STAGES, ARRIVALS, 2),
    )


@gluon.jit
def _slot_and_phase(pipeline: Pipeline, turn: gl.tensor) -> Any:
    SLOTS: gl.constexpr = pipeline.full.shape[0]
    if SLOTS & SLOTS - 1 == 0:
        return turn & SLOTS - 1, turn & SLOTS != 0
    else:
        return turn % SLOTS, turn // SLOTS & 1 != 0


@gluon.jit
def when_empty(pipeline: Pipeline, turn: gl.tensor) -> gl.tensor:
    slot, phase = _slot_and_phase(pipeline, turn)
    mbarrier.wait(pipeline.empty.index(slot), (~phase).to(gl.int32))
    return slot


@gluon.jit
def when_full(pipeline: Pipeline, turn: gl.tensor) -> gl.tensor:
    slot, phase = _slot_and_phase(pipeline, turn)
    mbarrier.wait(pipeline.full.index(slot), phase.to(gl.int32))
    return slot


@gluon.jit
def write(few: gl.shared_memory_descriptor, fields: gl.tuple) -> None:
    """Integers into a short vector in shared memory, for `scalars` to read."""
    COUNT: gl.constexpr = few.shape[0]
    layout: gl.constexpr = gl.BlockedLayout([COUNT], [32], [gl.num_warps()], [0])
    values, i = gl.zeros([COUNT], gl.int32, layout), gl.arange(0, COUNT, layout)
    for field in gl.static_range(len(fields)):
        values = gl.where(i == field, fields[field], values)
    few.store(values)
    barrier()  # the fields are written before one thread says so


@gluon.jit
def announce(
    shared: Shared,
    turn: gl.tensor,
    row: gl.tensor,
    end: gl.tensor,
    code: gl.tensor,
    weight: gl.tensor,
    first_step: gl.tensor = None,
) -> None:
    slot = when_empty(shared.queue, turn)
    if first_step is not None:
        write(shared.first_steps.index(slot), (first_step,))
    write(shared.tiles.index(slot), (row, end, code, weight))
    mbarrier.arrive(shared.queue.full.index(slot))


@gluon.jit
def scalars(few: gl.shared_memory_descriptor) -> Any:
    """Each element of a short vector in shared memory, for every thread."""
    COUNT: gl.constexpr = few.shape[0]
    layout: gl.constexpr = gl.BlockedLayout([COUNT], [32], [gl.num_warps()], [0])
    values, i = few.load(layout), gl.arange(0, COUNT, layout)
    fields = ()  # type: tuple[Any, ...]
    for field in gl.static_range(COUNT):
        fields += (gl.sum(gl.where(i == field, values, 0), 0),)
    return fields


@gluon.jit
def announced(shared: Shared, turn: gl.tensor, WITH_STEP: gl.constexpr = False) -> Any:
    slot = when_full(shared.queue, turn)
    fields = scalars(shared.tiles.index(slot))
    if WITH_STEP:
        fields += (scalars(shared.first_steps.index(slot))[0],)
    barrier()  # every warp has read the fields before one thread frees the slot
    mbarrier.arrive(shared.queue.empty.index(slot))
    return fields


@gluon.jit
def load_stages(
    shared: Shared,
    step: gl.tensor,
    x_desc: hopper.tma.tensor_descriptor,
    w_desc: hopper.tma.tensor_descriptor,
    boxes: Boxes,
    k: gl.tensor,
    K_MAJOR: gl.constexpr,
    COUNT: gl.constexpr = 1,
) -> gl.tensor:
    """Start the TMA loads of COUNT stages, and return the first slot. `x_desc` may be None."""
    DEPTH: gl.constexpr = depth_of(shared.w.dtype)
    row, end, weight, columns, wide, tall = boxes
    # A stage holds 2 to 6 times the bytes of ROWS rows. A barrier takes only a constant count, so
    # each possible size has its own predicated instruction.
    count = 2 + 2 * wide.to(gl.int32) + (0 if x_desc is None else 1 + tall.to(gl.int32))
    LEAST: gl.constexpr = 2 if x_desc is None else 3
    MOST: gl.constexpr = 4 if x_desc is None else 6
    STRIDE: gl.constexpr = 2 if x_desc is None else 1
    slots, full = (), shared.stages.full  # type: tuple[Any, ...], Any
    for j in gl.static_range(COUNT):
        slots += (when_empty(shared.stages, step + j),)
        for size in gl.static_range(LEAST, MOST + 1, STRIDE):
            mbarrier.expect(full.index(slots[j]), size * ROWS * BYTES, pred=count == size)
    for i in gl.static_range(2):
        for j in gl.static_range(COUNT):
            box, depth = shared.w.index(2 * slots[j] + i), k + j * DEPTH
            at = [weight, columns[i], depth] if K_MAJOR else [weight, depth, columns[i]]
            tma_load(w_desc, at, full.index(slots[j]), box, pred=wide | (i == 0))
    if x_desc is not None:
        for j in gl.static_range(COUNT):
            for i in gl.static_range(2):
                rows = tma.ragged_at(row + i * ROWS, end, k + j * DEPTH)
                x_box = shared.x.index(2 * slots[j] + i)
                tma_load(x_desc, rows, full.index(slots[j]), x_box, pred=tall | (i == 0))
    return slots[0]
