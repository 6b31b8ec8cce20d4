"""The shared memory and the barriers that connect a Gluon kernel's producer to its consumers.

`queue` names the next tile, and `stages` holds its operands. A ring's slot has a `full` barrier
that the producer completes, and an `empty` one that both consumers complete.
"""

from typing import Any, NamedTuple

from .compat import barrier, gl, gluon, hopper, mbarrier

PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Ring(NamedTuple):
    full: Any
    empty: Any


class Shared(NamedTuple):
    x: Any  # two boxes for each stage, one for each consumer
    w: Any  # two boxes for each stage, also read as one wide tile
    out: Any  # two boxes for each consumer
    x_scales: Any  # for FP8: one for each row of a stage
    w_scales: Any  # and one for each box of its weights
    tiles: Any  # four integers for each slot of the queue
    queue: Ring
    stages: Ring


@gluon.jit
def _ring(SLOTS: gl.constexpr, ARRIVALS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    gl.static_assert(SLOTS & SLOTS - 1 == 0, "a turn's slot and phase are its low bits")
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), count=ARRIVALS)
        mbarrier.init(empty.index(slot), count=READERS)
    return Ring(full, empty)


@gluon.jit
def _boxes(desc: hopper.tma.tensor_descriptor, COUNT: gl.constexpr) -> Any:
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
    SCALED: gl.constexpr = STAGES if w_desc.dtype.is_fp8() else 1
    return Shared(
        _boxes(x_desc, 2 * STAGES),
        _boxes(w_desc, 2 * STAGES),
        _boxes(out_desc, 4),
        gl.allocate_shared_memory(gl.float32, [SCALED, 2 * x_desc.block_type.shape[2]], PLAIN),
        gl.allocate_shared_memory(gl.float32, [SCALED, 2], PLAIN),
        gl.allocate_shared_memory(gl.int32, [STAGES, 4], PLAIN),
        _ring(STAGES, 1, READERS),
        _ring(STAGES, ARRIVALS, 2),
    )


@gluon.jit
def when_empty(ring: Ring, turn: gl.tensor) -> gl.tensor:
    SLOTS: gl.constexpr = ring.full.shape[0]
    mbarrier.wait(ring.empty.index(turn & SLOTS - 1), (turn & SLOTS == 0).to(gl.int32))
    return turn & SLOTS - 1


@gluon.jit
def when_full(ring: Ring, turn: gl.tensor) -> gl.tensor:
    SLOTS: gl.constexpr = ring.full.shape[0]
    mbarrier.wait(ring.full.index(turn & SLOTS - 1), (turn & SLOTS != 0).to(gl.int32))
    return turn & SLOTS - 1


@gluon.jit
def announce(
    shared: Shared, turn: gl.tensor, a: gl.tensor, b: gl.tensor, c: gl.tensor, d: gl.tensor
) -> None:
    slot = when_empty(shared.queue, turn)
    i = gl.arange(0, 4, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))
    shared.tiles.index(slot).store(gl.where(i < 2, gl.where(i == 0, a, b), gl.where(i == 2, c, d)))
    barrier()  # the fields are written before one thread says so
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
def announced(shared: Shared, turn: gl.tensor) -> Any:
    slot = when_full(shared.queue, turn)
    fields = scalars(shared.tiles.index(slot))
    barrier()  # every warp has read the fields before one thread frees the slot
    mbarrier.arrive(shared.queue.empty.index(slot))
    return fields
