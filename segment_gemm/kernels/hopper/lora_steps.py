"""LoRA's second product as extra stages of a tile, so that the result is written once.

A tile's rows may have any adapters. For each slot among them, the producer sends stages that hold
h and that slot's B, up to 32 of its rank at a time. A consumer multiplies them into registers of
their own, and adds the scaled product only to the rows of that slot. So no row meets another's
weights, not even as zero times NaN. Each stage carries a note, and a tile has at least one.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from segment_gemm.kernels.common import tma
from segment_gemm.kernels.common.adapters import NO_MORE, next_slot, rank_of, scale_of
from segment_gemm.kernels.common.fusions import halves
from segment_gemm.runtime.gluon_compat import (
    barrier,
    copies_arrive,
    gl,
    gluon,
    hopper,
    mbarrier,
    reinterpret,
    tma_load,
)
from segment_gemm.scheduler.linear import MAX_FOLDED_RANK

from . import pipeline
from .epilogue import HELD, by_channel
from .pipeline import Shared
from .work import BYTES, HALF, PART, ROWS, Boxes, Descriptors, Work

RANK_BITS = gl.constexpr(MAX_FOLDED_RANK.bit_length())
MASKED_FMA = gl.constexpr(
    "{ .reg .pred p; setp.ne.b32 p, $4, 0; mov.b32 $0, $3; @p fma.rn.f32 $0, $1, $2, $3; }"
)


class LoraStages(NamedTuple):
    slots_ptr: Any  # by row of the product; -1 for no adapter
    ranks: Any
    scales: Any
    R: Any
    rows: Any  # of one slice of h
    starts: Any  # for each slice, the row of the weight at which it starts
    experts: Any  # and the length of its B's expert axis
    rows_apart: Any  # and that B's strides of slots and experts, in rows, if loads end at the rank


@dataclass(frozen=True)
class FactorBox:
    """What a stage holds of B."""

    depth: int  # of the rank
    rank_first: bool  # in memory
    ends_at_rank: bool  # TMA puts zeros past the adapter's own, and fetches nothing for them


class Own(NamedTuple):
    """A consumer's part of a tile."""

    row: Any
    end: Any
    columns: Any  # the first row of the weight in each HALF


@gluon.constexpr_function
def _layout(depth: Any, axes: Any) -> Any:
    return gl.NVMMASharedLayout(min(2 * depth, 128), 16, rank=axes)


@gluon.jit
def _boxes(
    stages: gl.shared_memory_descriptor,
    DTYPE: gl.constexpr,
    SHAPE: gl.constexpr,
    COUNT: gl.constexpr,
) -> Any:
    """The memory of all stages, as COUNT boxes of SHAPE."""
    return reinterpret(stages, DTYPE, [COUNT] + SHAPE, _layout(SHAPE[-1], len(SHAPE)))


@gluon.jit
def tile_slots(lora: LoraStages, boxes: Boxes) -> Any:
    """Of each consumer's rows. Every warp of the producer holds them all."""
    m = boxes.row + gl.arange(0, ROWS, gl.BlockedLayout([2], [32], [gl.num_warps()], [0]))
    upper = gl.load(lora.slots_ptr + m, m < boxes.end, -1)
    return upper, gl.load(lora.slots_ptr + m + ROWS, boxes.tall & (m + ROWS < boxes.end), -1)


@gluon.jit
def _slice_at(lora: LoraStages, column: gl.tensor) -> gl.tensor:
    slice_id = 0 * column
    for i in gl.static_range(1, len(lora.starts)):
        slice_id += (column >= lora.starts[i]).to(gl.int32)
    return slice_id


@gluon.jit
def _keys(lora: LoraStages, slots: gl.tensor, slices: gl.tuple, wide: gl.tensor) -> gl.tensor:
    """Each row's slot and its rank in each HALF, as one integer; -1 if it has nothing to add.

    The producer is one warp, and so slow that a load for each stage would hold up the consumers.
    """
    first = rank_of(lora.ranks, slices[0], slots, lora.R)
    second = gl.where(wide, rank_of(lora.ranks, slices[1], slots, lora.R), 0)
    keys = (slots << RANK_BITS | first) << RANK_BITS | second
    return gl.where((slots >= 0) & (first + second > 0), keys, -1)


@gluon.jit
def _ranks_in(key: gl.tensor) -> Any:
    return key >> RANK_BITS & (1 << RANK_BITS) - 1, key & (1 << RANK_BITS) - 1


@gluon.jit
def _load_stage(
    descs: Descriptors,
    lora: LoraStages,
    shared: Shared,
    boxes: Boxes,
    slices: gl.tuple,
    stage: gl.tensor,
    key: gl.tensor,
    start: gl.tensor,
) -> None:
    """TMA's time follows the number of rows, however short, so halves of one slice share an h."""
    DEPTH: gl.constexpr = descs.lora_h.block_type.shape[3]
    PER_STAGE: gl.constexpr = BYTES // 2 // DEPTH  # boxes in a stage's x; its w has twice as many
    STAGES: gl.constexpr = shared.stages.full.shape[0]
    hs = _boxes(shared.x, shared.out.dtype, [1, 1, 2 * ROWS, DEPTH], STAGES * PER_STAGE)
    RANK_FIRST: gl.constexpr = descs.b[0].block_type.shape[3] == HALF
    B_SHAPE: gl.constexpr = [1, 1, DEPTH, HALF] if RANK_FIRST else [1, 1, HALF, DEPTH]
    bs = _boxes(shared.w, shared.out.dtype, B_SHAPE, STAGES * 2 * PER_STAGE)
    full, two = shared.stages.full.index(stage), boxes.wide & (slices[0] != slices[1])
    slot, ranks = key >> 2 * RANK_BITS, _ranks_in(key)
    count = 2 + boxes.wide.to(gl.int32) + two.to(gl.int32)  # of boxes, which are all of one size
    for size in gl.static_range(2, 5):
        mbarrier.expect(full, size * HALF * 2 * DEPTH, pred=count == size)
    for half in gl.static_range(2):
        for i in gl.static_range(len(lora.starts)):
            if (boxes.wide | (half == 0)) & (slices[half] == i):
                expert = gl.minimum(boxes.weight, lora.experts[i] - 1)
                column = boxes.columns[half] - lora.starts[i]
                if lora.rows_apart is not None:
                    first = slot * lora.rows_apart[i][0] + expert * lora.rows_apart[i][1]
                    at = tma.ragged_at(first + start, first + ranks[half], column)
                elif RANK_FIRST:
                    at = [slot, expert, start, column]
                else:
                    at = [slot, expert, column, start]
                tma_load(descs.b[i], at, full, bs.index(stage * 2 * PER_STAGE + half))
        if two | (half == 0):
            skipped = slices[half] * lora.rows
            rows = tma.ragged_at(boxes.row + skipped, boxes.end + skipped, start)
            tma_load(descs.lora_h, rows, full, hs.index(stage * PER_STAGE + half))


@gluon.jit
def load(
    descs: Descriptors, work: Work, shared: Shared, boxes: Boxes, slots: gl.tuple, step: gl.tensor
) -> gl.tensor:
    """Sends a tile's stages, and returns the pipeline's next step.

    A stage's note is (its key, the rank at which it starts, the consumers that have its rows,
    whether more stages follow).
    """
    DEPTH: gl.constexpr = descs.lora_h.block_type.shape[3]
    lora = work.lora
    slices = _slice_at(lora, boxes.columns[0]), _slice_at(lora, boxes.columns[1])
    keys = _keys(lora, slots[0], slices, boxes.wide), _keys(lora, slots[1], slices, boxes.wide)
    upper, lower = next_slot(keys[0], -1), next_slot(keys[1], -1)
    done, more = 0 * step, step >= 0
    while more:
        key, stage = gl.minimum(upper, lower), pipeline.when_empty(shared.stages, step)
        holders = (upper == key).to(gl.int32) + 2 * (lower == key).to(gl.int32)
        ranks, full, start = _ranks_in(key), shared.stages.full.index(stage), done
        done = gl.where(done + DEPTH < gl.maximum(ranks[0], ranks[1]), done + DEPTH, 0)
        if done == 0:
            upper, lower = next_slot(keys[0], key), next_slot(keys[1], key)
        more = gl.minimum(upper, lower) < NO_MORE
        pipeline.write(shared.notes.index(stage), (key, start, holders, more.to(gl.int32)))
        if key == NO_MORE:  # no row has an adapter; the ranks in this key are zero
            mbarrier.arrive(full)
        else:
            _load_stage(descs, lora, shared, boxes, slices, stage, key, start)
        # Every stage's barrier counts the threads that gather rows, or a warp's that copy scales.
        if work.loads.gather is not None or work.loads.scales is not None:
            copies_arrive(full, increment_count=False)
        step += 1
    return step


@gluon.jit
def _trim(box: gl.shared_memory_descriptor, depth: gl.tensor, RANK_FIRST: gl.constexpr) -> None:
    """Zeroes what lies past the rank. Both consumers may do so at once, with the same result."""
    WIDTH: gl.constexpr = box.shape[1]
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [256 // WIDTH, WIDTH // 8], [4, 1], [1, 0])
    if RANK_FIRST:
        r = gl.arange(0, box.shape[0], gl.SliceLayout(1, layout))[:, None]
    else:
        r = gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]
    values = box.load(layout)
    box.store(gl.where(r < depth, values, gl.zeros_like(values)))


@gluon.jit
def _masked_sum(product: gl.tensor, scale: gl.tensor, acc: gl.tensor, mine: gl.tensor) -> gl.tensor:
    terms = [product, scale, acc, mine]
    return gl.inline_asm_elementwise(MASKED_FMA, "=f,f,f,f,r", terms, gl.float32, False, 1)


@gluon.jit
def add(
    lora: LoraStages,
    shared: Shared,
    parts: gl.tuple,
    own: Own,
    step: gl.tensor,
    WHO: gl.constexpr,
    BOX: gl.constexpr,
) -> Any:
    """A consumer's sums with the adapters' products added, and the pipeline's next step.

    `parts` has an entry for each PART of the tile's columns, and none for an idle consumer. The
    product of one PART is all that fits in the registers beside them.
    """
    DEPTH: gl.constexpr = BOX.depth
    RANK_FIRST: gl.constexpr = BOX.rank_first
    PER_STAGE: gl.constexpr = BYTES // 2 // DEPTH
    STAGES: gl.constexpr = shared.stages.full.shape[0]
    hs = _boxes(shared.x, shared.out.dtype, [ROWS, DEPTH], STAGES * 2 * PER_STAGE)
    bs = _boxes(
        shared.w,
        shared.out.dtype,
        [DEPTH, PART] if RANK_FIRST else [PART, DEPTH],
        STAGES * 4 * PER_STAGE,
    )
    zero, more = gl.zeros([ROWS, PART], gl.float32, HELD), step >= 0
    m = own.row + gl.arange(0, ROWS, gl.SliceLayout(1, HELD))
    slots = gl.load(lora.slots_ptr + m, m < own.end, -1)  # the producer has brought them into L1
    slices = _slice_at(lora, own.columns[0]), _slice_at(lora, own.columns[1])
    scales = ()  # type: tuple[Any, ...]
    for half in gl.static_range(len(parts) // 2):
        scales += (scale_of(lora.scales, slices[half], gl.maximum(slots, 0)[:, None]),)
    while more:
        stage = pipeline.when_full(shared.stages, step)
        key, start, holders, follows = pipeline.scalars(shared.notes.index(stage))
        ranks, added = _ranks_in(key), ()  # type: Any, tuple[Any, ...]
        mine = (slots == key >> 2 * RANK_BITS).to(gl.int32)[:, None]
        for half in gl.static_range(len(parts) // 2):
            left, right, depth = parts[2 * half], parts[2 * half + 1], ranks[half] - start
            if (holders >> WHO & 1 != 0) & (depth > 0):
                h = hs.index(
                    2 * (stage * PER_STAGE + (slices[half] != slices[0]).to(gl.int32)) + WHO
                )
                first = bs.index(2 * (stage * 2 * PER_STAGE + half))
                second = bs.index(2 * (stage * 2 * PER_STAGE + half) + 1)
                if (depth < DEPTH) & (depth % 8 != 0 if BOX.ends_at_rank else True):
                    _trim(h, depth, False)
                    _trim(first, depth, RANK_FIRST)
                    _trim(second, depth, RANK_FIRST)
                    hopper.fence_async_shared()
                    barrier()
                right_of_first = first if RANK_FIRST else first.permute((1, 0))
                right_of_second = second if RANK_FIRST else second.permute((1, 0))
                product = hopper.warpgroup_mma(h, right_of_first, zero, use_acc=False)
                left = _masked_sum(product, scales[half], left, mine)
                # Never true, but ptxas cannot know, so both products take the same registers.
                product = hopper.warpgroup_mma(h, right_of_second, product, use_acc=lora.R < 0)
                right = _masked_sum(product, scales[half], right, mine)
            added += (left, right)
        barrier()  # every warp has read the note before one thread frees the stage
        mbarrier.arrive(shared.stages.empty.index(stage))
        parts, more, step = added, follows != 0, step + 1
    return parts, step


@gluon.jit
def _split(acc: gl.tensor) -> Any:
    """Into PARTs. This and `_joined` move no value."""
    if acc.shape[1] == PART:
        return (gl.convert_layout(acc, HELD, True),)
    else:
        left, right = halves(acc)
        return _split(left) + _split(right)


@gluon.jit
def _joined(parts: gl.tuple) -> gl.tensor:
    if len(parts) == 1:
        return parts[0]
    else:
        both = gl.join(_joined(parts[: len(parts) // 2]), _joined(parts[len(parts) // 2 :]))
        return both.permute(0, 2, 1).reshape(ROWS, len(parts) * PART)


@gluon.jit
def added_to(
    accs: gl.tuple,
    work: Work,
    tile: gl.tuple,
    shared: Shared,
    own: Own,
    step: gl.tensor,
    WHO: gl.constexpr,
    BOX: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> Any:
    """`add`, for a consumer's sums as one tile, or as its two halves."""
    parts, whole = (), ()  # type: Any, Any
    for i in gl.static_range(len(accs)):
        parts += _split(accs[i])
    parts = by_channel(work, parts, tile, LAYOUT)
    parts, step = add(work.lora, shared, parts, own, step, WHO, BOX)
    EACH: gl.constexpr = len(parts) // len(accs)
    for i in gl.static_range(len(accs)):
        acc = _joined(parts[i * EACH : (i + 1) * EACH])
        whole += (gl.convert_layout(acc, accs[i].type.layout, True),)
    return whole, step
