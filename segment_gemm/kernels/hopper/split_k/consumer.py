"""The warps that multiply and store. Their sums are held as [column, row], one for each box."""

from typing import Any

from segment_gemm.kernels.common.intrinsics import pdl_wait
from segment_gemm.kernels.common.scales import load_scales, of_columns
from segment_gemm.kernels.common.segments import filler
from segment_gemm.kernels.hopper.packed.consumer import decoded
from segment_gemm.kernels.hopper.packed.work import SLICE, STEP
from segment_gemm.kernels.hopper.pipeline import when_full
from segment_gemm.kernels.hopper.work import swizzled
from segment_gemm.runtime.gluon_compat import barrier, gl, gluon, hopper, mbarrier, reinterpret

from .work import Share, SplitShared, SplitWork


@gluon.jit
def _zeros(x: gl.shared_memory_descriptor, WIDTH: gl.constexpr) -> gl.tensor:
    HEIGHT: gl.constexpr = x.shape[3]
    DEPTH: gl.constexpr = 256 // x.dtype.primitive_bitwidth
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEIGHT, DEPTH])
    return gl.zeros([WIDTH, HEIGHT], gl.float32, layout)


@gluon.jit
def _rows(x: gl.shared_memory_descriptor, slot: gl.tensor) -> gl.shared_memory_descriptor:
    STAGES: gl.constexpr = x.shape[0]
    HEIGHT: gl.constexpr = x.shape[3]
    return reinterpret(x, x.dtype, [STAGES, HEIGHT, STEP], swizzled(x.dtype)).index(slot)


@gluon.jit
def _weights(
    w: gl.shared_memory_descriptor, slot: gl.tensor, WHO: gl.constexpr, WIDTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    CONSUMERS: gl.constexpr = w.shape[2] // WIDTH
    DEPTH: gl.constexpr = w.shape[3]
    BITS: gl.constexpr = w.dtype.primitive_bitwidth
    shape: gl.constexpr = [w.shape[0] * CONSUMERS, WIDTH, DEPTH]
    layout: gl.constexpr = gl.NVMMASharedLayout(DEPTH * BITS // 8, BITS)
    return reinterpret(w, w.dtype, shape, layout).index(slot * CONSUMERS + WHO)


@gluon.jit
def _finished(products: gl.tuple) -> Any:
    done = hopper.warpgroup_mma_wait(0, products)
    return (done,) if len(products) == 1 else done


@gluon.jit
def _in_flight(sums: gl.tuple) -> Any:
    tokens = ()  # type: tuple[Any, ...]
    for i in gl.static_range(len(sums)):
        tokens += (hopper.warpgroup_mma_init(sums[i]),)
    return tokens


@gluon.jit
def _started(shared: SplitShared, slot: gl.tensor, like: gl.tuple, WHO: gl.constexpr) -> Any:
    w, products = _weights(shared.w, slot, WHO, like[0].shape[0]), ()  # type: Any, Any
    for i in gl.static_range(len(like)):
        x, zero = _rows(shared.xs[i], slot).permute((1, 0)), gl.zeros_like(like[i])
        products += (hopper.warpgroup_mma(w, x, zero, use_acc=False, is_async=True),)
    return products


@gluon.jit
def _factors(work: SplitWork, shared: SplitShared, slot: gl.tensor, like: gl.tuple) -> Any:
    """For each row, its scale times that of the weights' block. An absent one arrives as 0."""
    by_block = (work.scales.w_given != 0) & (work.scales.w_shift != 0)
    scales, factors = shared.scales.index(slot), ()  # type: Any, Any
    for i in gl.static_range(len(like)):
        of_x = scales.slice(i * like[0].shape[1], like[i].shape[1])
        of_x = of_x.load(gl.SliceLayout(0, like[i].type.layout))
        of_w = scales.slice(scales.shape[0] - 1, 1).load(of_x.type.layout)
        of_w = gl.where(by_block, of_w, 1.0)
        factors += ((of_x * of_w + gl.where(work.scales.x_given != 0, 0.0, of_w))[None, :],)
    return factors


@gluon.jit
def _released(shared: SplitShared, slot: gl.tensor, products: gl.tuple) -> Any:
    products = _finished(products)
    barrier()
    mbarrier.arrive(shared.stages.empty.index(slot))
    return products


@gluon.jit
def _multiply_fp8(
    work: SplitWork, shared: SplitShared, own: Share, sums: gl.tuple, WHO: gl.constexpr
) -> Any:
    """FP8 tensor cores sum with few bits, so each step's product is added in fp32.

    Scales that hold along all of K are applied only from the last step.
    """
    unscaled = gl.where((work.scales.x_step == 0) & (work.scales.w_step == 0), own.steps - 1, 0)
    if unscaled > 0:
        for turn in range(unscaled):
            slot, added = when_full(shared.stages, turn), ()  # type: Any, Any
            products = _released(shared, slot, _started(shared, slot, sums, WHO))
            for i in gl.static_range(len(sums)):
                added += (sums[i] + products[i],)
            sums = added
        last = _factors(work, shared, when_full(shared.stages, unscaled), sums)
        scaled = ()  # type: Any
        for i in gl.static_range(len(sums)):
            scaled += (sums[i] * last[i],)
        sums = scaled
    for turn in range(gl.maximum(unscaled, 0), own.steps):
        slot, added = when_full(shared.stages, turn), ()
        products = _started(shared, slot, sums, WHO)
        barrier()  # or ptxas puts the loads of the scales among the products, which they hold up
        factors = _factors(work, shared, slot, sums)
        products = _released(shared, slot, products)
        for i in gl.static_range(len(sums)):
            added += (sums[i] + products[i] * factors[i],)
        sums = added
    return sums


@gluon.jit
def _multiply_packed(
    work: SplitWork,
    shared: SplitShared,
    own: Share,
    zeros: gl.tuple,
    WHO: gl.constexpr,
    ENCODING: gl.constexpr,
) -> Any:
    """Each place of a step's words is dequantised while the place before it multiplies."""
    WIDTH: gl.constexpr = zeros[0].shape[0]
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, zeros[0].type.layout, 2)
    WORDS: gl.constexpr = ENCODING.step_words
    sums = _in_flight(zeros)
    for turn in range(own.steps):
        slot, step = when_full(shared.stages, turn), own.split * work.run + turn
        words, scale_words = _weights(shared.w, slot, WHO, WIDTH).load(OPERAND), ()  # type: Any, Any
        for word in gl.static_range(WORDS):
            fields = shared.scales.index(slot).slice(word * shared.w.shape[2] + WHO * WIDTH, WIDTH)
            scale_words += (fields.load(gl.SliceLayout(1, OPERAND)),)
        for place in gl.static_range(4):
            weights = decoded((words,), (scale_words,), step, place, ENCODING, shared.xs[0].dtype)[
                0
            ]
            products = ()  # type: Any
            for i in gl.static_range(len(zeros)):
                x = _rows(shared.xs[i], slot).slice(place * SLICE, SLICE, 1).permute((1, 0))
                w = gl.convert_layout(
                    weights, gl.DotOperandLayout(0, zeros[i].type.layout, 2), True
                )
                products += (hopper.warpgroup_mma(w, x, sums[i], is_async=True),)
            sums = products
        # ptxas serialises products from registers if any is left in flight from step to step.
        sums = _in_flight(_released(shared, slot, sums))
    return _finished(sums)


@gluon.jit
def _beside(column: gl.tensor, sums: gl.tensor) -> gl.tensor:
    return gl.convert_layout(column, gl.SliceLayout(1, sums.type.layout), True)[:, None]


@gluon.jit
def _store(
    work: SplitWork,
    own: Share,
    result: gl.tensor,
    ptr: gl.tensor,
    stride_row: gl.tensor,
    WHO: gl.constexpr,
    BOX: gl.constexpr,
    SKIPPED: gl.constexpr,
) -> None:
    """It is marked to stay in L2, for the kernel that sums it or adds to it."""
    WIDTH: gl.constexpr = result.shape[0]
    result = result.to(ptr.dtype.element_ty)
    if result.dtype != gl.float32 and result.shape[1] > 16:  # a warp would write half sectors
        layout: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1])
        result = gl.convert_layout(result, layout)
    n = own.col + WHO * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(1, result.type.layout))[:, None]
    m = (
        own.starts[BOX]
        + gl.arange(0, result.shape[1], gl.SliceLayout(0, result.type.layout))[None, :]
    )
    outs = ptr + (own.split * work.T + m).to(gl.int64) * stride_row + n
    mine = (m >= own.row + SKIPPED) & (m < own.end) & (n < work.N)
    gl.store(outs, result, mine, eviction_policy="evict_last")


@gluon.jit
def consume(
    work: SplitWork,
    shared: SplitShared,
    own: Share,
    WHO: gl.constexpr,
    WIDTH: gl.constexpr,
    ENCODING: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """WHO takes its own WIDTH of the tile's columns."""
    zeros, scales = (), work.scales  # type: Any, Any
    for i in gl.static_range(len(shared.xs)):
        zeros += (_zeros(shared.xs[i], WIDTH),)
    n = own.col + WHO * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(1, zeros[0].type.layout))
    pdl_wait(PDL)
    term, inside = filler(own.weight) + gl.zeros_like(n).to(gl.float32), n < work.N
    if work.bias is not None:
        biases = work.bias.ptr + n.to(gl.int64) * work.bias.stride
        term += gl.load(biases, inside & (own.split == 0), 0.0)
    if ENCODING is None:
        channels = of_columns(scales, n, inside & (scales.w_shift == 0), own.weight)
        factor, sums = load_scales(channels, 0, 1), _multiply_fp8(work, shared, own, zeros, WHO)
    else:
        multipliers = scales.ptr + own.weight.to(gl.int64) * scales.stride_weight + n
        factor = gl.load(multipliers, inside & (own.weight >= 0), 0).to(gl.float32, bitcast=True)
        sums = _multiply_packed(work, shared, own, zeros, WHO, ENCODING)
    for i in gl.static_range(len(sums)):
        result = sums[i] * _beside(factor, sums[i]) + _beside(term, sums[i])
        if work.run < work.steps:
            _store(work, own, result, work.partial_ptr, work.N, WHO, i, i * sums[0].shape[1])
        else:
            _store(work, own, result, work.out_ptr, work.stride_row, WHO, i, i * sums[0].shape[1])
