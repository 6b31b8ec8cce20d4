"""The warp-specialised Gluon kernel, for large segments of 16-bit operands.

One producer warp claims 128 x 256 tiles from the table's counter and loads them by TMA. Two
consumer warpgroups each multiply and store 64 of a tile's rows, and the second sits out a tile
of at most `short` rows. The last `halved` tiles of a call are claimed in halves of 128 columns,
so that the blocks finish close together.

For experts, the producer is four warps that gather rows with cp.async, which TMA cannot do; a
tile's 256 columns are 128 of the gate and their 128 partners; and LoRA is extra steps along K.
"""

from typing import Any, NamedTuple

from ..scheduler.gemm import LONG
from ..scheduler.tiles import Tile
from . import packing, rings, tma
from .common import depend
from .experts import columns_in_use
from .fusions import Epilogue, Gather, finish, gate_and_up, halves
from .gluon_compat import (
    barrier,
    copies_arrive,
    copy_async,
    gl,
    gluon,
    hopper,
    mbarrier,
    reinterpret,
    tma_load,
    tma_store,
    tma_store_wait,
)
from .operands import Hint, Operand
from .program import Program
from .rings import Shared
from .segments import filler, place

ROWS = gl.constexpr(64)  # of one consumer
HALF = gl.constexpr(128)  # columns of a narrow tile, and of one load of weights
DEPTH = gl.constexpr(64)  # of one stage
PART = gl.constexpr(64)  # columns of one store
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))


class Work(NamedTuple):
    table: Any
    N: Any  # columns of the result
    K: Any
    halved: Any
    short: Any
    gather: Any
    epilogue: Any
    low: Any  # LoRA's (pointer to the columns in use, width)


@gluon.jit
def _steps(work: Work) -> Any:
    """Along K, and along LoRA's columns."""
    low = 0 if work.low is None else columns_in_use(work.low[0], work.low[1])
    return (work.K + DEPTH - 1) // DEPTH, (low + DEPTH - 1) // DEPTH


@gluon.jit
def _load_stage(
    shared: Shared,
    slot: gl.tensor,
    x_desc: hopper.tma.tensor_descriptor,
    w_desc: hopper.tma.tensor_descriptor,
    tile: gl.tuple,
    k: gl.tensor,
    K_MAJOR: gl.constexpr,
) -> None:
    """Start one stage's TMA loads: the weights, and the rows too unless `x_desc` is None."""
    row, end, weight, columns, wide, tall = tile
    full = shared.stages.full.index(slot)
    # Counted in boxes of ROWS, a stage holds 2 to 6; the count has to be a constant.
    boxes = 2 + 2 * wide.to(gl.int32) + (0 if x_desc is None else 1 + tall.to(gl.int32))
    for size in gl.static_range(
        2 if x_desc is None else 3, 5 if x_desc is None else 7, 2 if x_desc is None else 1
    ):
        mbarrier.expect(full, size * ROWS * DEPTH * 2, pred=boxes == size)
    for i in gl.static_range(2):
        at = [weight, columns[i], k] if K_MAJOR else [weight, k, columns[i]]
        tma_load(w_desc, at, full, shared.w.index(2 * slot + i), pred=wide | (i == 0))
    if x_desc is not None:
        for i in gl.static_range(2):
            rows = tma.ragged_at(row + i * ROWS, end, k)
            tma_load(x_desc, rows, full, shared.x.index(2 * slot + i), pred=tall | (i == 0))


@gluon.jit
def _load_tile(
    descs: gl.tuple,
    work: Work,
    shared: Shared,
    tile: gl.tuple,
    steps: gl.tuple,
    step: gl.tensor,
    K_MAJOR: gl.constexpr,
) -> None:
    if work.gather is not None:
        layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
        m = tile[0] + gl.arange(0, 2 * ROWS, gl.SliceLayout(1, layout))[:, None]
        k = gl.arange(0, DEPTH, gl.SliceLayout(0, layout))[None, :]
        x, live = work.gather, m < tile[1]
        sources = gl.load(x.order + m, live, 0) // x.share
        ptrs = x.ptr + sources.to(gl.int64) * x.stride_row + k
        xs = reinterpret(
            shared.x, shared.x.dtype, [shared.x.shape[0] // 2, 2 * ROWS, DEPTH], SWIZZLED
        )
    for i in range(steps[0]):
        slot = rings.when_empty(shared.stages, step + i)
        if work.gather is None:
            _load_stage(shared, slot, descs[0], descs[1], tile, i * DEPTH, K_MAJOR)
        else:
            _load_stage(shared, slot, None, descs[1], tile, i * DEPTH, K_MAJOR)
            copy_async(xs.index(slot), ptrs + i * DEPTH, live & (k < work.K - i * DEPTH))
            copies_arrive(shared.stages.full.index(slot), increment_count=False)
    if work.low is not None:
        for i in range(steps[1]):
            slot = rings.when_empty(shared.stages, step + steps[0] + i)
            _load_stage(shared, slot, descs[2], descs[3], tile, i * DEPTH, K_MAJOR)
            if work.gather is not None:
                copies_arrive(shared.stages.full.index(slot), increment_count=False)


@gluon.jit
def _produce(
    descs: gl.tuple, work: Work, shared: Shared, K_MAJOR: gl.constexpr, LAYOUT: gl.constexpr
) -> None:
    COLUMNS: gl.constexpr = 2 * HALF if LAYOUT == "plain" else HALF
    table, steps, col_tiles = work.table, _steps(work), (work.N + COLUMNS - 1) // COLUMNS
    total = gl.load(table) * col_tiles
    whole = gl.maximum(total - work.halved, 0)
    turn, step, claim = 0, 0, gl.program_id(0)
    while claim < 2 * total - whole:
        late = gl.maximum(claim - whole, 0)
        tile = claim - late + late // 2
        start, end, weight, first = packing.coordinates_of(table, tile // col_tiles)
        row, col = place(tile, first, end - start, col_tiles, 2 * ROWS)
        row, col = start + row, col * COLUMNS + late % 2 * HALF
        wide = (claim < whole) & ((work.N - col > HALF) | (LAYOUT != "plain"))
        if LAYOUT == "halves":
            columns = col, work.N + col
        else:
            columns = col * (2 * HALF // COLUMNS), col * (2 * HALF // COLUMNS) + HALF
        if col < work.N:
            rings.announce(shared, turn, row, end, col + wide.to(gl.int32), weight)
            turn += 1
            if weight >= 0:
                loads = row, end, weight, columns, wide, end - row > work.short
                _load_tile(descs, work, shared, loads, steps, step, K_MAJOR)
                step += steps[0] + steps[1]
        claim = gl.num_programs(0) + gl.atomic_add(table + 1, 1, sem="relaxed")
    rings.announce(shared, turn, 0, 0, 0, 0)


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
    # Any other initial value makes ptxas wait for each wgmma before it issues the next.
    acc = hopper.warpgroup_mma_init(gl.zeros([ROWS, WIDTH], gl.float32, layout))
    for i in range(steps):
        slot = rings.when_full(shared.stages, step + i)
        w = ws.index(VIEWS * slot).permute((1, 0)) if K_MAJOR else ws.index(VIEWS * slot)
        acc = hopper.warpgroup_mma(xs.index(2 * slot + WHO), w, acc, use_acc=i > 0, is_async=True)
        # This step's product stays in flight; the one before it has finished with its stage.
        acc = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (acc,)))
        mbarrier.arrive(shared.stages.empty.index((slot + STAGES - 1) % STAGES), pred=i > 0)
    result = hopper.warpgroup_mma_wait(0, (acc,))
    mbarrier.arrive(shared.stages.empty.index((step + steps - 1) % STAGES))
    return result


@gluon.jit
def _store(
    out_desc: hopper.tma.tensor_descriptor,
    work: Work,
    shared: Shared,
    acc: gl.tensor,
    tile: gl.tuple,
    WHO: gl.constexpr,
    ACTIVATION: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    row, end, col, weight = tile
    gate, up = gate_and_up(acc, LAYOUT)
    gates, ups = halves(gate), halves(up)
    if gate.shape[1] > HALF:
        gates, ups = halves(gates[0]) + halves(gates[1]), halves(ups[0]) + halves(ups[1])
    buffers = reinterpret(shared.out, out_desc.dtype, [4, ROWS, PART], SWIZZLED)
    for i in gl.static_range(len(gates)):
        part = gates[i]
        if ACTIVATION != "none":
            m = row + gl.arange(0, ROWS, gl.SliceLayout(1, part.type.layout))[:, None]
            n = col + i * PART + gl.arange(0, PART, gl.SliceLayout(0, part.type.layout))[None, :]
            pairs = gl.load(work.gather.order + m, m < end, 0)
            part = finish(
                part,
                ups[i],
                pairs,
                n,
                work.N,
                weight,
                work.epilogue,
                ACTIVATION,
                LAYOUT,
                out_desc.dtype.is_bf16(),
            )
        tma_store_wait(1)  # the store before last has read this buffer
        buffers.index(2 * WHO + i % 2).store(part.to(out_desc.dtype))
        hopper.fence_async_shared()
        at = tma.ragged_at(row, end, col + i * PART)
        tma_store(out_desc, at, shared.out.index(2 * WHO + i % 2))


@gluon.jit
def _consume(
    out_desc: hopper.tma.tensor_descriptor,
    work: Work,
    shared: Shared,
    WHO: gl.constexpr,
    K_MAJOR: gl.constexpr,
    ACTIVATION: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    turn, step, counts = 0, 0, _steps(work)
    row, end, code, weight = rings.announced(shared, turn)
    while end > 0:
        steps, wide, col = gl.where(weight < 0, 0, counts[0] + counts[1]), code % 2, code // 2 * 2
        tile = row + WHO * ROWS, end, col, weight
        if (end - row <= work.short) & (WHO == 1):
            for i in range(steps):
                slot = rings.when_full(shared.stages, step + i)
                barrier()  # a warp that missed this phase would wait for the next but one
                mbarrier.arrive(shared.stages.empty.index(slot))
        elif ACTIVATION == "none" and weight < 0:
            layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF, 16])
            fill = gl.full([ROWS, HALF], filler(weight), gl.float32, layout)
            for i in range(1 + wide):
                half = tile[0], end, col + i * HALF, weight
                _store(out_desc, work, shared, fill, half, WHO, ACTIVATION, LAYOUT)
        elif LAYOUT != "plain" or wide == 1:
            acc = _multiply(shared, step, steps, WHO, 2 * HALF, K_MAJOR)
            _store(out_desc, work, shared, acc, tile, WHO, ACTIVATION, LAYOUT)
        else:
            narrow = _multiply(shared, step, steps, WHO, HALF, K_MAJOR)
            _store(out_desc, work, shared, narrow, tile, WHO, ACTIVATION, LAYOUT)
        turn, step = turn + 1, step + steps
        row, end, code, weight = rings.announced(shared, turn)
    tma_store_wait(0)


@gluon.jit
def specialized_gemm(
    out_desc: hopper.tma.tensor_descriptor,
    x_desc: hopper.tma.tensor_descriptor,
    w_desc: hopper.tma.tensor_descriptor,
    low_desc: hopper.tma.tensor_descriptor,
    b_desc: hopper.tma.tensor_descriptor,
    work: Work,
    STAGES: gl.constexpr,
    K_MAJOR: gl.constexpr,
    ACTIVATION: gl.constexpr,
    LAYOUT: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    GATHER: gl.constexpr = work.gather is not None
    # Gathered rows have no descriptor, and lie in boxes like the result's.
    shared = rings.allocate(
        out_desc if GATHER else x_desc, w_desc, out_desc, STAGES, 129 if GATHER else 1
    )
    depend(PDL)
    gl.warp_specialize(
        [
            (_consume, (out_desc, work, shared, gl.constexpr(0), K_MAJOR, ACTIVATION, LAYOUT)),
            (_consume, (out_desc, work, shared, gl.constexpr(1), K_MAJOR, ACTIVATION, LAYOUT)),
            (_produce, ((x_desc, w_desc, low_desc, b_desc), work, shared, K_MAJOR, LAYOUT)),
        ],
        [4, 4 if GATHER else 1],
        [216 if GATHER else 232, 72 if GATHER else 40],
    )


def launch(
    program: Program,
    out: Operand,
    x: Operand,
    w: Operand,
    table: Operand,
    tile: Tile,
    gather: Gather | None = None,
    epilogue: Epilogue | None = None,
    gate: tuple[str, str] = ("none", "plain"),
    low: tuple[Operand, Operand, Operand] | None = None,
) -> None:
    """`gate` is (activation, layout), and `low` LoRA's (rows, B, columns in use)."""

    def rows(operand: Operand) -> Any:
        return tma.ragged(operand, ROWS.value, DEPTH.value, gluon=True)

    def weights(operand: Operand) -> Any:
        return tma.weights(operand, HALF.value, DEPTH.value, gluon=True)

    n, k = out.shape[1], w.shape[2]
    halved = program.device.sms // 2 if gate[1] == "plain" else 0
    # A short tile that runs ahead of its neighbours makes them read a deep weight twice.
    short = ROWS.value if k < LONG else 0
    depth = Hint(k) if gather else k
    program.launch(
        specialized_gemm,
        (program.device.sms,),
        rows(out),
        None if gather else rows(x),
        weights(w),
        *((rows(low[0]), weights(low[1])) if low else (None, None)),
        Work(table, n, depth, halved, short, gather, epilogue, low and (low[2], low[0].shape[1])),
        STAGES=tile.stages,
        K_MAJOR=w.is_row_major(),
        ACTIVATION=gate[0],
        LAYOUT=gate[1],
        registers=168,
    )
