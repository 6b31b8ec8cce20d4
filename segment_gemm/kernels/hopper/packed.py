"""The warp-specialised Gluon kernel for 4-bit weights.

It is persistent, with one CTA on each SM. A tile is 256 rows of a weight by some rows of x. Four
producer warps load the packed words by TMA, and the rows and the scales with cp.async. Each of two
consumers dequantises two blocks of 64 weight rows in registers, while the other's products run. In
a gated layout those are a block of the gate and its partner.

The rows of x are wgmma's N. So a segment's last tile can be a half or a quarter as wide.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from segment_gemm.kernels.common import dequantize, packing, tma
from segment_gemm.kernels.common.fusions import Gather, biases_of, finish
from segment_gemm.kernels.common.intrinsics import pdl_wait_and_launch
from segment_gemm.kernels.common.segments import filler, swizzle_tile
from segment_gemm.runtime import calls, l2_hints
from segment_gemm.runtime.gluon_compat import (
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
from segment_gemm.runtime.operands import Descriptor, Hint, Operand
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler.formats import PACKED_K, PACKED_WORDS
from segment_gemm.scheduler.gemm import tiles_per_ticket
from segment_gemm.scheduler.tiles import Tile

from . import pipeline
from .kernel import PLAIN_OUTPUT, REGISTERS, Output
from .work import swizzled

BLOCK = gl.constexpr(64)  # rows of a weight in one product
STEP, SLICE = gl.constexpr(PACKED_K), gl.constexpr(PACKED_WORDS)
FIRST, SECOND = gl.constexpr(0), gl.constexpr(1)  # the consumers


class Work(NamedTuple):
    """No field may be a constant 1. Triton 3.6 loses it on the way into a partition."""

    table: Any  # of row tiles, with the counter of tickets
    N: Any  # columns of the result
    K: Any
    span: Any  # columns for one ticket, in one or more tiles
    x: Any  # a `Gather`, with no order if the rows are in place
    scales: Any  # a `Bank`
    epilogue: Any


class Shared(NamedTuple):
    x: Any
    words: Any
    scales: Any  # for each word of a step, the first consumer's two blocks and then the second's
    multipliers: Any  # in the same order; they come with a tile's last stage
    out: Any  # for each consumer, one box for each of its blocks of the result
    tiles: Any  # four integers for each slot of the queue
    queue: pipeline.Pipeline
    stages: pipeline.Pipeline


class Sources(NamedTuple):
    """Some rows of x, one step deep."""

    ptrs: Any
    k: Any
    live: Any


class Place(NamedTuple):
    """A tile, or one consumer's part of it."""

    row: Any
    end: Any  # of its segment
    col: Any
    weight: Any


@gluon.constexpr_function
def _least(height: int) -> int:
    """The width of the narrowest product."""
    return max(height // 4, 16)


@gluon.constexpr_function
def _columns(layout: str) -> int:
    """Of the result, for one consumer."""
    return BLOCK.value * (2 if layout == "plain" else 1)


@gluon.jit
def _sources(work: Work, row: gl.tensor, end: gl.tensor, ROWS: gl.constexpr) -> Sources:
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    k = gl.arange(0, STEP, gl.SliceLayout(0, layout))[None, :]
    m = row + gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    rows = m if work.x.order is None else gl.load(work.x.order + m, m < end, 0) // work.x.share
    return Sources(work.x.ptr + rows.to(gl.int64) * work.x.stride_row + k, k, m < end)


@gluon.jit
def _copy_rows(
    box: gl.shared_memory_descriptor, x: Sources, depth: gl.tensor, K: gl.tensor
) -> None:
    copy_async(box, x.ptrs + depth, x.live & (x.k < K - depth))


@gluon.jit
def _scale_rows(work: Work, col: gl.tensor, i: gl.tensor, LAYOUT: gl.constexpr) -> Any:
    """For entries `i` of a stage's scales: the word, the row of the weight, and if it exists."""
    word, block = i // (4 * BLOCK), i // BLOCK % 4
    if LAYOUT == "plain":
        n = col + i % (4 * BLOCK)
        return word, n, n < work.N
    else:
        n, partner = col + block // 2 * BLOCK + i % BLOCK, block % 2
        return word, n + partner * work.N if LAYOUT == "halves" else 2 * n + partner, n < work.N


@gluon.jit
def _load_tile(
    words_desc: hopper.tma.tensor_descriptor,
    work: Work,
    shared: Shared,
    tile: Place,
    halves: gl.tuple,
    step: gl.tensor,
    ENCODING: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    HALF: gl.constexpr = shared.x.shape[1] // 2
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    steps, i = (work.K + STEP - 1) // STEP, gl.arange(0, shared.scales.shape[1], layout)
    words, w_rows, live = _scale_rows(work, tile.col, i, LAYOUT)
    scales = work.scales.ptr + tile.weight.to(gl.int64) * work.scales.stride_weight
    fields = scales + w_rows + (1 + words) * work.scales.stride_k
    _, w_rows, own = _scale_rows(work, tile.col, gl.arange(0, 4 * BLOCK, layout), LAYOUT)
    for s in range(steps):
        slot = pipeline.when_empty(shared.stages, step + s)
        full, matrix = shared.stages.full.index(slot), tile.weight * steps + s
        mbarrier.expect(full, 4 * BLOCK * STEP // 2)
        at = [matrix * words_desc.block_type.shape[0], tile.col, 0]
        tma_load(words_desc, at, full, shared.words.index(slot))
        ahead = gl.cast(s * ENCODING.step_bits // 32, gl.int64) * work.scales.stride_k
        copy_async(shared.scales.index(slot), fields + ahead, live)
        if s == steps - 1:
            copy_async(shared.multipliers.index(slot), scales + w_rows, own)
        _copy_rows(shared.x.index(slot).slice(0, HALF), halves[0], s * STEP, work.K)
        if tile.row + HALF < tile.end:  # otherwise no product is wide enough to read them
            _copy_rows(shared.x.index(slot).slice(HALF, HALF), halves[1], s * STEP, work.K)
        copies_arrive(full, increment_count=False)


@gluon.jit
def _produce(
    words_desc: hopper.tma.tensor_descriptor,
    work: Work,
    shared: Shared,
    ENCODING: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    HEIGHT: gl.constexpr = shared.x.shape[1]
    spans = (work.N + work.span - 1) // work.span
    turn, step, ticket, tickets = 0, 0, gl.program_id(0), gl.load(work.table) * spans
    while ticket < tickets:
        start, end, weight, first = packing.coordinates_of(work.table, ticket // spans)
        row, nth = swizzle_tile(ticket, first, end - start, spans, HEIGHT)
        halves = (
            _sources(work, start + row, end, HEIGHT // 2),
            _sources(work, start + row + HEIGHT // 2, end, HEIGHT // 2),
        )
        l2_hints.evict_first(end - start <= HEIGHT, True)
        last = gl.minimum((nth + 1) * work.span, work.N)
        for col in range(nth * work.span, last, 2 * _columns(LAYOUT)):
            pipeline.announce(shared, turn, start + row, end, col, weight)
            turn += 1
            if weight >= 0:
                tile = Place(start + row, end, col, weight)
                _load_tile(words_desc, work, shared, tile, halves, step, ENCODING, LAYOUT)
                step += (work.K + STEP - 1) // STEP
        ticket = gl.num_programs(0) + gl.atomic_add(work.table + 1, 1, sem="relaxed")
    pipeline.announce(shared, turn, 0, 0, 0, 0)  # a tile that ends at row 0 stops the consumers


@gluon.jit
def _block(
    shared: Shared, slot: gl.tensor, WHO: gl.constexpr, NTH: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The words of a consumer's first or second block."""
    ROW: gl.constexpr = shared.words.shape[3]
    COUNT: gl.constexpr = 4 * SLICE // ROW
    shape: gl.constexpr = [shared.words.shape[0] * COUNT, BLOCK, ROW]
    blocks = reinterpret(shared.words, gl.int16, shape, gl.NVMMASharedLayout(2 * ROW, 16))
    if LAYOUT == "interleaved":
        return blocks.index(COUNT * slot + WHO).slice(NTH * SLICE, SLICE, 1)
    else:
        return blocks.index(COUNT * slot + (2 * NTH + WHO if LAYOUT == "halves" else 2 * WHO + NTH))


@gluon.jit
def _decoded(
    words: gl.tensor,
    scale_words: gl.tuple,
    step: gl.tensor,
    PLACE: gl.constexpr,
    ENCODING: gl.constexpr,
    DTYPE: gl.constexpr,
) -> gl.tensor:
    scales, field = dequantize.scales_at(scale_words, step, PLACE, ENCODING, DTYPE)
    scale = scales[0]
    if len(scales) == 2:
        k = gl.arange(0, SLICE, gl.SliceLayout(0, words.type.layout))[None, :]
        scale = gl.where(k < ENCODING.group, scale, scales[1])
    return dequantize.decode(words, scale, field, PLACE, ENCODING)


@gluon.jit
def _multiply(
    shared: Shared,
    step: gl.tensor,
    steps: gl.tensor,
    WHO: gl.constexpr,
    WIDTH: gl.constexpr,
    ENCODING: gl.constexpr,
    LAYOUT: gl.constexpr,
    LAG: gl.constexpr,
) -> Any:
    """The consumer's two blocks, each [WIDTH, BLOCK], from the stages that start at `step`."""
    WORDS: gl.constexpr = ENCODING.step_words
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16])
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    DTYPE: gl.constexpr = shared.x.dtype
    GROUP: gl.constexpr = LAG % 10
    AHEAD: gl.constexpr = LAG // 10
    slot = 0 * step
    first = hopper.warpgroup_mma_init(gl.zeros([BLOCK, WIDTH], gl.float32, SUMS))
    second = hopper.warpgroup_mma_init(gl.zeros([BLOCK, WIDTH], gl.float32, SUMS))
    for s in range(steps):
        slot = pipeline.when_full(shared.stages, step + s)
        hopper.fence_async_shared()  # cp.async writes through the generic proxy
        words, scale_words = (), ()  # type: Any, Any
        for block in gl.static_range(2):
            words += (_block(shared, slot, WHO, block, LAYOUT).load(OPERAND),)
            own = ()  # type: Any
            for word in gl.static_range(WORDS):
                rows = shared.scales.index(slot).slice((4 * word + 2 * WHO + block) * BLOCK, BLOCK)
                own += (rows.load(gl.SliceLayout(1, OPERAND)),)
            scale_words += (own,)
        for start in gl.static_range(0, 4, GROUP):
            weights = ()  # type: Any
            for place in gl.static_range(start, start + GROUP):
                for block in gl.static_range(2):
                    weights += (
                        _decoded(words[block], scale_words[block], s, place, ENCODING, DTYPE),
                    )
            if AHEAD and start > 0:
                first, second = _finished(first, second)
            for place in gl.static_range(start, start + GROUP):
                x = shared.x.index(slot).slice(0, WIDTH).slice(place * SLICE, SLICE, 1)
                x, adds = x.permute((1, 0)), s > 0 if place == 0 else True
                w = weights[2 * (place - start)]
                first = hopper.warpgroup_mma(w, x, first, use_acc=adds, is_async=True)
                w = weights[2 * (place - start) + 1]
                second = hopper.warpgroup_mma(w, x, second, use_acc=adds, is_async=True)
            if not AHEAD or start + GROUP == 4:
                first, second = _finished(first, second)
        barrier()
        mbarrier.arrive(shared.stages.empty.index(slot), pred=s < steps - 1)
    sums, scaled = hopper.warpgroup_mma_wait(0, (first, second)), ()  # type: Any, Any
    for block in gl.static_range(2):
        rows = shared.multipliers.index(slot).slice((2 * WHO + block) * BLOCK, BLOCK)
        multipliers = rows.load(gl.SliceLayout(1, SUMS)).to(gl.float32, bitcast=True)
        scaled += ((sums[block] * multipliers[:, None]).permute(1, 0),)
    barrier()
    mbarrier.arrive(shared.stages.empty.index(slot))
    return scaled


@gluon.jit
def _finished(first: gl.tensor, second: gl.tensor) -> Any:
    first, second = hopper.warpgroup_mma_wait(0, (first, second))
    return hopper.warpgroup_mma_init(first), hopper.warpgroup_mma_init(second)


@gluon.jit
def _activated(
    work: Work,
    gate: gl.tensor,
    up: gl.tensor,
    own: Place,
    ACTIVATION: gl.constexpr,
    LAYOUT: gl.constexpr,
    FAST: gl.constexpr,
) -> gl.tensor:
    m = own.row + gl.arange(0, gate.shape[0], gl.SliceLayout(1, gate.type.layout))[:, None]
    n = own.col + gl.arange(0, BLOCK, gl.SliceLayout(0, gate.type.layout))
    pairs = gl.load(work.x.order + m, m < own.end, 0)
    biases = biases_of(work.epilogue, n, work.N, own.weight, LAYOUT)
    return finish(gate, up, pairs, biases, work.epilogue, ACTIVATION, LAYOUT, FAST)


@gluon.jit
def _store(
    out_desc: hopper.tma.tensor_descriptor,
    shared: Shared,
    parts: gl.tuple,
    own: Place,
    WHO: gl.constexpr,
) -> None:
    """A box's rows past those of its part lie past the segment's end, so TMA leaves them out."""
    WIDTH: gl.constexpr = parts[0].shape[0]
    VIEWS: gl.constexpr = shared.x.shape[1] // WIDTH
    shape: gl.constexpr = [shared.out.shape[0] * VIEWS, WIDTH, BLOCK]
    buffers = reinterpret(shared.out, out_desc.dtype, shape, swizzled(out_desc.dtype))
    tma_store_wait(0)
    barrier()
    for i in gl.static_range(len(parts)):
        buffers.index((WHO * len(parts) + i) * VIEWS).store(parts[i].to(out_desc.dtype))
    hopper.fence_async_shared()
    barrier()
    for i in gl.static_range(len(parts)):
        at = tma.ragged_at(own.row, own.end, own.col + i * BLOCK)
        tma_store(out_desc, at, shared.out.index(WHO * len(parts) + i))


@gluon.jit
def _run_tile(
    out_desc: hopper.tma.tensor_descriptor,
    work: Work,
    shared: Shared,
    own: Place,
    step: gl.tensor,
    WHO: gl.constexpr,
    WIDTH: gl.constexpr,
    ENCODING: gl.constexpr,
    ACTIVATION: gl.constexpr,
    LAYOUT: gl.constexpr,
    LAG: gl.constexpr,
) -> None:
    FAST: gl.constexpr = out_desc.dtype.is_bf16()
    steps = (work.K + STEP - 1) // STEP
    first, second = _multiply(shared, step, steps, WHO, WIDTH, ENCODING, LAYOUT, LAG)
    if ACTIVATION == "none":
        parts = first, second  # type: Any
    elif LAYOUT == "plain":
        beside = Place(own.row, own.end, own.col + BLOCK, own.weight)
        parts = (
            _activated(work, first, first, own, ACTIVATION, LAYOUT, FAST),
            _activated(work, second, second, beside, ACTIVATION, LAYOUT, FAST),
        )
    else:
        parts = (_activated(work, first, second, own, ACTIVATION, LAYOUT, FAST),)
    _store(out_desc, shared, parts, own, WHO)


@gluon.jit
def _consume(
    out_desc: hopper.tma.tensor_descriptor,
    work: Work,
    shared: Shared,
    WHO: gl.constexpr,
    ENCODING: gl.constexpr,
    ACTIVATION: gl.constexpr,
    LAYOUT: gl.constexpr,
    LAG: gl.constexpr,
) -> None:
    HEIGHT: gl.constexpr = shared.x.shape[1]
    turn, step, steps = 0, 0, (work.K + STEP - 1) // STEP
    row, end, col, weight = pipeline.announced(shared, turn)
    while end > 0:
        own = Place(row, end, col + WHO * _columns(LAYOUT), weight)
        if ACTIVATION == "none" and weight < 0:
            layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK, 16])
            part = gl.full([HEIGHT, BLOCK], filler(weight), gl.float32, layout)
            _store(out_desc, shared, (part, part), own, WHO)
        elif own.col >= work.N:  # this consumer only frees the stages
            for s in range(steps):
                slot = pipeline.when_full(shared.stages, step + s)
                barrier()  # a warp that missed this phase would wait for the next but one
                mbarrier.arrive(shared.stages.empty.index(slot))
        else:
            for halvings in gl.static_range(3):
                if HEIGHT >> halvings >= _least(HEIGHT):
                    rows, width = gl.minimum(end - row, HEIGHT), HEIGHT >> halvings
                    if (rows <= width) & ((rows > width // 2) | (width == _least(HEIGHT))):
                        _run_tile(
                            out_desc,
                            work,
                            shared,
                            own,
                            step,
                            WHO,
                            HEIGHT >> halvings,
                            ENCODING,
                            ACTIVATION,
                            LAYOUT,
                            LAG,
                        )
        turn, step = turn + 1, step + gl.where(weight < 0, 0, steps)
        row, end, col, weight = pipeline.announced(shared, turn)
    tma_store_wait(0)


@gluon.jit
def specialized_packed_gemm(
    out_desc: hopper.tma.tensor_descriptor,
    words_desc: hopper.tma.tensor_descriptor,
    work: Work,
    STAGES: gl.constexpr,
    ENCODING: gl.constexpr,
    ACTIVATION: gl.constexpr,
    LAYOUT: gl.constexpr,
    LAG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = out_desc.dtype
    HEIGHT: gl.constexpr = out_desc.block_type.shape[2]
    SCALES: gl.constexpr = 4 * BLOCK * ENCODING.step_words
    shared = Shared(
        gl.allocate_shared_memory(DTYPE, [STAGES, HEIGHT, STEP], swizzled(DTYPE)),
        pipeline.boxes_of(words_desc, STAGES),
        gl.allocate_shared_memory(gl.int32, [STAGES, SCALES], pipeline.PLAIN),
        gl.allocate_shared_memory(gl.int32, [STAGES, 4 * BLOCK], pipeline.PLAIN),
        pipeline.boxes_of(out_desc, 2 * _columns(LAYOUT) // BLOCK),
        gl.allocate_shared_memory(gl.int32, [4, 4], pipeline.PLAIN),
        pipeline.new_pipeline(4, 1, 2),
        pipeline.new_pipeline(STAGES, 1 + 128, 2),  # TMA, and each thread that copies
    )
    pdl_wait_and_launch(PDL)
    gl.warp_specialize(
        [
            (_consume, (out_desc, work, shared, FIRST, ENCODING, ACTIVATION, LAYOUT, LAG)),
            (_consume, (out_desc, work, shared, SECOND, ENCODING, ACTIVATION, LAYOUT, LAG)),
            (_produce, (words_desc, work, shared, ENCODING, LAYOUT)),
        ],
        [4, 4],
        [216, 72],
    )


def _words_descriptor(words: Operand, n: int, layout: str) -> Descriptor:
    """Each step of a weight is a matrix with a row for each column of the result.

    A gate's two halves are two such matrices, and interleaved rows are joined in pairs.
    """
    count, steps, _ = words.shape
    halves, row = 1 + (layout == "halves"), PACKED_WORDS * (1 + (layout == "interleaved"))
    view = replace(words, shape=(count * steps * halves, n, row), strides=(n * row, row, 1))
    return tma.weights(view, 2 * _columns(layout), row, gluon=True, count=halves)


def launch(
    program: Program,
    out: Operand,
    x: Operand,
    packed: calls.Packed[Operand],
    table: Operand,
    tile: Tile,
    *,
    gather: Gather | None = None,
    output: Output = PLAIN_OUTPUT,
) -> None:
    n, columns = out.shape[1], 2 * _columns(output.layout)
    span = columns * tiles_per_ticket(packed.depth)
    scales = dequantize.banks(packed)[1]._replace(stride_n=None)
    x_rows = gather or Gather(x, Hint(x.strides[0]), order=None, share=None)
    program.launch(
        specialized_packed_gemm,
        (program.device.sms,),
        tma.ragged(out, tile.m, BLOCK.value, gluon=True),
        _words_descriptor(packed.words, n, output.layout),
        Work(table, n, Hint(packed.depth), span, x_rows, scales, output.epilogue),
        STAGES=tile.stages,
        ENCODING=packed.encoding,
        ACTIVATION=output.activation,
        LAYOUT=output.layout,
        LAG=tile.k_slices,
        registers=REGISTERS.value,
    )
