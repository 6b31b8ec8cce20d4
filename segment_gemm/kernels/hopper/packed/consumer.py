"""The warps that dequantise, multiply and store."""

from typing import Any

from segment_gemm.kernels.common import dequantize, tma
from segment_gemm.kernels.common.fusions import biases_of, finish
from segment_gemm.kernels.common.segments import filler
from segment_gemm.kernels.hopper import pipeline
from segment_gemm.kernels.hopper.work import swizzled
from segment_gemm.runtime.gluon_compat import (
    barrier,
    gl,
    gluon,
    hopper,
    mbarrier,
    reinterpret,
    tma_store,
    tma_store_wait,
)

from . import fp8
from .work import BLOCK, SLICE, STEP, PackedShared, PackedWork, Place, columns_of


@gluon.constexpr_function
def _least(height: int) -> int:
    """The width of the narrowest product."""
    return max(height // 4, 16)


@gluon.jit
def _block(
    shared: PackedShared,
    slot: gl.tensor,
    WHO: gl.constexpr,
    NTH: gl.constexpr,
    LAYOUT: gl.constexpr,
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
def decoded(
    words: gl.tuple,
    scale_words: gl.tuple,
    step: gl.tensor,
    PLACE: gl.constexpr,
    ENCODING: gl.constexpr,
    DTYPE: gl.constexpr,
) -> Any:
    """Each block's weights at one place of a step."""
    weights = ()  # type: tuple[Any, ...]
    for block in gl.static_range(len(words)):
        scales, field = dequantize.scales_at(scale_words[block], step, PLACE, ENCODING, DTYPE)
        scale = scales[0]
        if len(scales) == 2:
            k = gl.arange(0, SLICE, gl.SliceLayout(0, words[block].type.layout))[None, :]
            scale = gl.where(k < ENCODING.group, scale, scales[1])
        weights += (dequantize.decode(words[block], scale, field, PLACE, ENCODING),)
    return weights


@gluon.jit
def _multiply(
    shared: PackedShared,
    step: gl.tensor,
    steps: gl.tensor,
    WHO: gl.constexpr,
    WIDTH: gl.constexpr,
    ENCODING: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> Any:
    """The consumer's two blocks, each [WIDTH, BLOCK], from the stages that start at `step`."""
    WORDS: gl.constexpr = ENCODING.step_words
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16])
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    BATCH: gl.constexpr = 4 if WIDTH <= 64 else 2  # places, whose weights must fit the registers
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
        # ptxas serialises products from registers if any is left in flight from step to step. So
        # each batch is finished, and the other consumer has the tensor cores during the next one.
        for start in gl.static_range(0, 4, BATCH):
            weights = ()  # type: Any
            for place in gl.static_range(start, start + BATCH):
                weights += (decoded(words, scale_words, s, place, ENCODING, shared.x.dtype),)
            for place in gl.static_range(start, start + BATCH):
                x = shared.x.index(slot).slice(0, WIDTH).slice(place * SLICE, SLICE, 1)
                x, w = x.permute((1, 0)), weights[place - start]
                adds = s > 0 if place == 0 else True
                first = hopper.warpgroup_mma(w[0], x, first, use_acc=adds, is_async=True)
                second = hopper.warpgroup_mma(w[1], x, second, use_acc=adds, is_async=True)
            first, second = hopper.warpgroup_mma_wait(0, (first, second))
            first, second = hopper.warpgroup_mma_init(first), hopper.warpgroup_mma_init(second)
        barrier()
        mbarrier.arrive(shared.stages.empty.index(slot), pred=s < steps - 1)
    return _scaled(shared, slot, hopper.warpgroup_mma_wait(0, (first, second)), WHO)


@gluon.jit
def _decoded_to_fp8(
    shared: PackedShared,
    slot: gl.tensor,
    WHO: gl.constexpr,
    NTH: gl.constexpr,
    SUMS: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> gl.tensor:
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SUMS, 4)
    words = _block(shared, slot, WHO, NTH, LAYOUT).load(OPERAND)
    scales = shared.scales.index(slot).slice((2 * WHO + NTH) * BLOCK, BLOCK)
    return fp8.decode(words, scales.load(gl.SliceLayout(1, OPERAND)))


@gluon.jit
def _multiply_fp8(
    shared: PackedShared,
    step: gl.tensor,
    steps: gl.tensor,
    WHO: gl.constexpr,
    WIDTH: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> Any:
    """As `_multiply`. The tensor cores sum FP8 with few bits, so each step's product is added in
    fp32. Each block is decoded during the product before its own."""
    AHEAD: gl.constexpr = WIDTH <= 64  # wider sums leave no registers to do so across steps
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 32])
    first = gl.zeros([BLOCK, WIDTH], gl.float32, SUMS)
    second, unused = first, hopper.warpgroup_mma_init(first)
    slot = pipeline.when_full(shared.stages, step)
    if AHEAD:
        w = _decoded_to_fp8(shared, slot, WHO, 0, SUMS, LAYOUT)
    for s in range(1, steps + 1):
        x, done = shared.x.index(slot).slice(0, WIDTH).permute((1, 0)), slot
        if not AHEAD:
            w = _decoded_to_fp8(shared, slot, WHO, 0, SUMS, LAYOUT)
        sums = ()  # type: Any
        for block in gl.static_range(2):
            part = hopper.warpgroup_mma(fp8.operand(w), x, unused, use_acc=False, is_async=True)
            if AHEAD or block == 0:
                barrier()  # but for the two waits, ptxas would not decode during the product
                w = _decoded_to_fp8(shared, slot, WHO, 1 - block, SUMS, LAYOUT)
                slot = pipeline.when_full(shared.stages, step + gl.minimum(s, steps - 1))
            sums += (fp8.add((first, second)[block], hopper.warpgroup_mma_wait(0, (part,))),)
        first, second = sums
        barrier()
        mbarrier.arrive(shared.stages.empty.index(done), pred=s < steps)
    x_scales = shared.x_scales.index(slot).slice(0, WIDTH).load(gl.SliceLayout(0, SUMS))
    x_scales = x_scales[None, :] * (1 / fp8.EXCESS)
    return _scaled(shared, slot, (first * x_scales, second * x_scales), WHO)


@gluon.jit
def _scaled(shared: PackedShared, slot: gl.tensor, sums: gl.tuple, WHO: gl.constexpr) -> Any:
    """By the multipliers in a tile's last stage, which is then freed."""
    scaled = ()  # type: Any
    for block in gl.static_range(2):
        rows = shared.multipliers.index(slot).slice((2 * WHO + block) * BLOCK, BLOCK)
        multipliers = rows.load(gl.SliceLayout(1, sums[0].type.layout)).to(gl.float32, bitcast=True)
        scaled += ((sums[block] * multipliers[:, None]).permute(1, 0),)
    barrier()
    mbarrier.arrive(shared.stages.empty.index(slot))
    return scaled


@gluon.jit
def _activated(
    work: PackedWork,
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
    shared: PackedShared,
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
    work: PackedWork,
    shared: PackedShared,
    own: Place,
    step: gl.tensor,
    WHO: gl.constexpr,
    WIDTH: gl.constexpr,
    ENCODING: gl.constexpr,
    ACTIVATION: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    FAST: gl.constexpr = out_desc.dtype.is_bf16()
    steps = (work.K + STEP - 1) // STEP
    if shared.x.dtype.is_fp8():
        first, second = _multiply_fp8(shared, step, steps, WHO, WIDTH, LAYOUT)
    else:
        first, second = _multiply(shared, step, steps, WHO, WIDTH, ENCODING, LAYOUT)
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
def consume(
    out_desc: hopper.tma.tensor_descriptor,
    work: PackedWork,
    shared: PackedShared,
    WHO: gl.constexpr,
    ENCODING: gl.constexpr,
    ACTIVATION: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    HEIGHT: gl.constexpr = shared.x.shape[1]
    turn, step, steps = 0, 0, (work.K + STEP - 1) // STEP
    row, end, col, weight = pipeline.announced(shared, turn)
    while end > 0:
        own = Place(row, end, col + WHO * columns_of(LAYOUT), weight)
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
                        )
        turn, step = turn + 1, step + gl.where(weight < 0, 0, steps)
        row, end, col, weight = pipeline.announced(shared, turn)
    tma_store_wait(0)
