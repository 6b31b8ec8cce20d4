"""The warp-specialised Gluon kernel, for large segments of 16-bit operands.

One producer warp claims 128 x 256 tiles from the table's counter and loads them by TMA. Two
consumer warpgroups each multiply and store 64 of a tile's rows, and the second sits out a tile
of at most `short` rows. The last `halved` tiles of a call are claimed in halves of 128 columns,
so that the blocks finish close together.

Two rings connect the roles: `queue` names the next tile, and `stages` holds its operands. A
ring's slot has a `full` barrier that the producer completes, and an `empty` one that both
consumers complete.
"""

from typing import Any, NamedTuple

from ..scheduler.gemm import LONG
from ..scheduler.tiles import Tile
from . import packing, tma
from .common import depend
from .gluon_compat import (
    barrier,
    gl,
    gluon,
    hopper,
    mbarrier,
    reinterpret,
    tma_load,
    tma_store,
    tma_store_wait,
)
from .operands import Operand
from .program import Program
from .segments import Segments, filler, place

ROWS = gl.constexpr(64)  # of one consumer
HALF = gl.constexpr(128)  # columns of a narrow tile, and of one load of weights
DEPTH = gl.constexpr(64)  # of one stage
PART = gl.constexpr(64)  # columns of one store
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))


class Ring(NamedTuple):
    full: Any
    empty: Any


class Shared(NamedTuple):
    x: Any  # [2 * stages] boxes
    w: Any  # [2 * stages] boxes; a stage's two are also read as one wide tile
    out: Any  # two boxes for each consumer
    tiles: Any  # [stages] of (row, end, column + whether wide, weight); end 0 means stop
    queue: Ring
    stages: Ring


@gluon.jit
def _ring(SLOTS: gl.constexpr) -> Ring:
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(empty.index(slot), count=2)
    return Ring(full, empty)


@gluon.jit
def _when_empty(ring: Ring, turn: gl.tensor) -> gl.tensor:
    SLOTS: gl.constexpr = ring.full.shape[0]
    mbarrier.wait(ring.empty.index(turn % SLOTS), (turn // SLOTS & 1) ^ 1)
    return turn % SLOTS


@gluon.jit
def _when_full(ring: Ring, turn: gl.tensor) -> gl.tensor:
    SLOTS: gl.constexpr = ring.full.shape[0]
    mbarrier.wait(ring.full.index(turn % SLOTS), turn // SLOTS & 1)
    return turn % SLOTS


@gluon.jit
def _announce(
    shared: Shared, turn: gl.tensor, a: gl.tensor, b: gl.tensor, c: gl.tensor, d: gl.tensor
) -> None:
    slot = _when_empty(shared.queue, turn)
    i = gl.arange(0, 4, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))
    shared.tiles.index(slot).store(gl.where(i < 2, gl.where(i == 0, a, b), gl.where(i == 2, c, d)))
    barrier()  # the fields are written before one thread says so
    mbarrier.arrive(shared.queue.full.index(slot))


@gluon.jit
def _announced(shared: Shared, turn: gl.tensor) -> Any:
    slot = _when_full(shared.queue, turn)
    layout: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    values, i = shared.tiles.index(slot).load(layout), gl.arange(0, 4, layout)
    fields = ()  # type: tuple[Any, ...]
    for field in gl.static_range(4):
        fields += (gl.sum(gl.where(i == field, values, 0), 0),)
    barrier()  # every warp has read the fields before one thread frees the slot
    mbarrier.arrive(shared.queue.empty.index(slot))
    return fields


@gluon.jit
def _produce(
    x_desc: hopper.tma.tensor_descriptor,
    w_desc: hopper.tma.tensor_descriptor,
    table: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    halved: gl.tensor,
    short: gl.tensor,
    shared: Shared,
    K_MAJOR: gl.constexpr,
) -> None:
    col_tiles = (N + 2 * HALF - 1) // (2 * HALF)
    total = gl.load(table) * col_tiles
    whole = gl.maximum(total - halved, 0)
    turn, step, claim = 0, 0, gl.program_id(0)
    while claim < 2 * total - whole:
        late = gl.maximum(claim - whole, 0)
        tile = claim - late + late // 2
        start, end, weight, first = packing.coordinates_of(table, tile // col_tiles)
        row, col = place(tile, first, end - start, col_tiles, 2 * ROWS)
        row, col = start + row, (2 * col + late % 2) * HALF
        wide, tall = (claim < whole) & (N - col > HALF), end - row > short
        if col < N:
            _announce(shared, turn, row, end, col + wide.to(gl.int32), weight)
            turn += 1
            for k in range(0, gl.where(weight < 0, 0, K), DEPTH):
                slot = _when_empty(shared.stages, step)
                full = shared.stages.full.index(slot)
                for case in gl.static_range(4):  # the byte count has to be a constant
                    size = (wide.to(gl.int32) == case // 2) & (tall.to(gl.int32) == case % 2)
                    mbarrier.expect(
                        full,
                        (HALF * (1 + case // 2) + ROWS * (1 + case % 2)) * DEPTH * 2,
                        pred=size,
                    )
                for i in gl.static_range(2):
                    at = [weight, col + i * HALF, k] if K_MAJOR else [weight, k, col + i * HALF]
                    tma_load(w_desc, at, full, shared.w.index(2 * slot + i), pred=wide | (i == 0))
                for i in gl.static_range(2):
                    rows = tma.ragged_at(row + i * ROWS, end, k)
                    tma_load(x_desc, rows, full, shared.x.index(2 * slot + i), pred=tall | (i == 0))
                step += 1
        claim = gl.num_programs(0) + gl.atomic_add(table + 1, 1, sem="relaxed")
    _announce(shared, turn, 0, 0, 0, 0)


@gluon.jit
def _multiply(
    shared: Shared,
    step: gl.tensor,
    steps: gl.tensor,
    WHO: gl.constexpr,
    WIDTH: gl.constexpr,
    K_MAJOR: gl.constexpr,
) -> gl.tensor:
    """One consumer's ROWS x WIDTH of a tile, from the `steps` stages that start at `step`."""
    STAGES: gl.constexpr = shared.stages.full.shape[0]
    VIEWS: gl.constexpr = 2 * HALF // WIDTH
    xs = reinterpret(shared.x, shared.x.dtype, [2 * STAGES, ROWS, DEPTH], SWIZZLED)
    if K_MAJOR:
        ws = reinterpret(shared.w, shared.w.dtype, [VIEWS * STAGES, WIDTH, DEPTH], SWIZZLED)
    else:
        ws = reinterpret(shared.w, shared.w.dtype, [VIEWS * STAGES, DEPTH, WIDTH], SWIZZLED)
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16])
    acc = hopper.warpgroup_mma_init(gl.zeros([ROWS, WIDTH], gl.float32, layout))
    for i in range(steps):
        slot = _when_full(shared.stages, step + i)
        w = ws.index(VIEWS * slot).permute((1, 0)) if K_MAJOR else ws.index(VIEWS * slot)
        acc = hopper.warpgroup_mma(xs.index(2 * slot + WHO), w, acc, use_acc=i > 0, is_async=True)
        # This step's product stays in flight; the one before it has finished with its stage.
        acc = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (acc,)))
        mbarrier.arrive(shared.stages.empty.index((slot + STAGES - 1) % STAGES), pred=i > 0)
    result = hopper.warpgroup_mma_wait(0, (acc,))
    last = (step + steps + STAGES - 1) % STAGES
    mbarrier.arrive(shared.stages.empty.index(last))
    return result


@gluon.jit
def _halves(tile: gl.tensor) -> Any:
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@gluon.jit
def _store(
    out_desc: hopper.tma.tensor_descriptor,
    shared: Shared,
    acc: gl.tensor,
    row: gl.tensor,
    end: gl.tensor,
    col: gl.tensor,
    WHO: gl.constexpr,
) -> None:
    parts = _halves(acc.to(out_desc.dtype))
    if acc.shape[1] > HALF:
        parts = _halves(parts[0]) + _halves(parts[1])
    buffers = reinterpret(shared.out, out_desc.dtype, [4, ROWS, PART], SWIZZLED)
    for i in gl.static_range(len(parts)):
        tma_store_wait(1)  # the store before last has read this buffer
        buffers.index(2 * WHO + i % 2).store(parts[i])
        hopper.fence_async_shared()
        tma_store(
            out_desc, tma.ragged_at(row, end, col + i * PART), shared.out.index(2 * WHO + i % 2)
        )


@gluon.jit
def _consume(
    out_desc: hopper.tma.tensor_descriptor,
    K: gl.tensor,
    short: gl.tensor,
    shared: Shared,
    WHO: gl.constexpr,
    K_MAJOR: gl.constexpr,
) -> None:
    turn, step = 0, 0
    row, end, col, weight = _announced(shared, turn)
    while end > 0:
        idle = (end - row <= short) & (WHO == 1)
        row += WHO * ROWS
        steps = gl.where(weight < 0, 0, (K + DEPTH - 1) // DEPTH)
        if idle:
            for i in range(steps):
                slot = _when_full(shared.stages, step + i)
                barrier()  # a warp that missed this phase would wait for the next but one
                mbarrier.arrive(shared.stages.empty.index(slot))
        elif weight < 0:
            layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF, 16])
            fill = gl.full([ROWS, HALF], filler(weight), gl.float32, layout)
            for i in range(1 + col % 2):
                _store(out_desc, shared, fill, row, end, col // 2 * 2 + i * HALF, WHO)
        elif col % 2 == 1:
            wide = _multiply(shared, step, steps, WHO, 2 * HALF, K_MAJOR)
            _store(out_desc, shared, wide, row, end, col - 1, WHO)
        else:
            narrow = _multiply(shared, step, steps, WHO, HALF, K_MAJOR)
            _store(out_desc, shared, narrow, row, end, col, WHO)
        turn, step = turn + 1, step + steps
        row, end, col, weight = _announced(shared, turn)
    tma_store_wait(0)


@gluon.jit
def _boxes(desc: hopper.tma.tensor_descriptor, COUNT: gl.constexpr) -> Any:
    return gl.allocate_shared_memory(desc.dtype, [COUNT] + desc.block_type.shape, desc.layout)


@gluon.jit
def specialized_gemm(
    x_desc: hopper.tma.tensor_descriptor,
    w_desc: hopper.tma.tensor_descriptor,
    out_desc: hopper.tma.tensor_descriptor,
    table: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    halved: gl.tensor,
    short: gl.tensor,
    STAGES: gl.constexpr,
    K_MAJOR: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    shared = Shared(
        _boxes(x_desc, 2 * STAGES),
        _boxes(w_desc, 2 * STAGES),
        _boxes(out_desc, 4),
        gl.allocate_shared_memory(gl.int32, [STAGES, 4], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        _ring(STAGES),
        _ring(STAGES),
    )
    depend(PDL)
    gl.warp_specialize(
        [
            (_consume, (out_desc, K, short, shared, gl.constexpr(0), K_MAJOR)),
            (_consume, (out_desc, K, short, shared, gl.constexpr(1), K_MAJOR)),
            (_produce, (x_desc, w_desc, table, N, K, halved, short, shared, K_MAJOR)),
        ],
        [4, 1],
        [232, 40],
    )


def launch(
    program: Program,
    out: Operand,
    x: Operand,
    w: Operand,
    segments: Segments,
    tile: Tile,
    blocks: int,
    k_major: bool,
) -> None:
    program.launch(
        specialized_gemm,
        (program.device.sms,),
        tma.ragged(x, ROWS.value, DEPTH.value, gluon=True),
        tma.weights(w, HALF.value, DEPTH.value, k_major, gluon=True),
        tma.ragged(out, ROWS.value, PART.value, gluon=True),
        packing.pack(program, segments, tile.m),
        *w.shape[1:],
        program.device.sms // 2,
        # A short tile that runs ahead of its neighbours makes them read a deep weight twice.
        ROWS.value if w.shape[2] < LONG else 0,
        STAGES=tile.stages,
        K_MAJOR=k_major,
        registers=168,
    )
