"""A consumer: multiplies its 64 rows of each tile, finishes them and stores them."""

from typing import Any

from .. import fp8, tma
from ..fusions import finish, gate_and_up, halves
from ..segments import filler
from . import rings
from .compat import barrier, gl, gluon, hopper, mbarrier, reinterpret, tma_store, tma_store_wait
from .rings import Shared
from .work import HALF, PART, ROWS, TALL, WIDE, Work, depth_of, steps_of, swizzled

FMA = gl.constexpr("fma.rn.f32 $0, $1, $2, $3;")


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
    DEPTH: gl.constexpr = depth_of(shared.w.dtype)
    SWIZZLED: gl.constexpr = swizzled(shared.w.dtype)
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
        mbarrier.arrive(shared.stages.empty.index(slot - 1 & STAGES - 1), pred=i > 0)
    result = hopper.warpgroup_mma_wait(0, (acc,))
    mbarrier.arrive(shared.stages.empty.index(step + steps - 1 & STAGES - 1))
    return result


@gluon.jit
def _scaled_sum(product: gl.tensor, scale: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """Impure, or LLVM moves it past the next wgmma, whose product then needs registers too."""
    terms = [product, scale[:, None], acc]
    return gl.inline_asm_elementwise(FMA, "=f,f,f,f", terms, gl.float32, False, 1)


@gluon.jit
def _multiply_fp8(
    work: Work,
    shared: Shared,
    step: gl.tensor,
    steps: gl.tensor,
    WHO: gl.constexpr,
    HALVES: gl.constexpr,
) -> Any:
    """One or two HALVES. Each stage's product is scaled and added in fp32, a half at a time so
    that it fits the registers, while the other consumer has the tensor cores."""
    STAGES: gl.constexpr = shared.stages.full.shape[0]
    DEPTH: gl.constexpr = depth_of(shared.w.dtype)
    X_TYPE: gl.constexpr = (
        shared.x.dtype if work.gather is None else work.gather.ptr.dtype.element_ty
    )
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF, 32])
    xs = reinterpret(shared.x, X_TYPE, [2 * STAGES, ROWS, DEPTH], swizzled(X_TYPE))
    ws = reinterpret(shared.w, shared.w.dtype, [2 * STAGES, HALF, DEPTH], swizzled(X_TYPE))
    zero, x_given = gl.zeros([ROWS, HALF], gl.float32, layout), work.scales.x_given != 0
    w_given = (work.scales.w_given != 0) & (work.scales.w_shift != 0)
    first, last, scale = zero, zero, gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, layout))
    # A step's last product stays in flight while the next step is awaited and its scales are read.
    product = hopper.warpgroup_mma_init(zero)
    for i in range(steps):
        slot = rings.when_full(shared.stages, step + i)
        x_scale = (
            shared.x_scales.index(slot).slice(WHO * ROWS, ROWS).load(gl.SliceLayout(1, layout))
        )
        w_scales = rings.scalars(shared.w_scales.index(slot))
        x_scale, x = gl.where(x_given, x_scale, 1.0), xs.index(2 * slot + WHO)
        done = hopper.warpgroup_mma_wait(0, (product,))
        mbarrier.arrive(shared.stages.empty.index(slot - 1 & STAGES - 1), pred=i > 0)
        last = _scaled_sum(done, scale, last)
        for half in gl.static_range(HALVES):
            w = ws.index(2 * slot + half).permute((1, 0))
            product = hopper.warpgroup_mma(x, w, done, use_acc=work.K < 0, is_async=True)
            scale = x_scale * gl.where(w_given, w_scales[half], 1.0)
            if half < HALVES - 1:
                done = hopper.warpgroup_mma_wait(0, (product,))
                first = _scaled_sum(done, scale, first)
    done = hopper.warpgroup_mma_wait(0, (product,))
    mbarrier.arrive(shared.stages.empty.index(step + steps - 1 & STAGES - 1))
    last = _scaled_sum(done, scale, last)
    return (first, last) if HALVES == 2 else (last,)


@gluon.jit
def _channel_scales(
    work: Work, col: gl.tensor, offset: gl.tensor, weight: gl.tensor, like: gl.tensor
) -> gl.tensor:
    """Loaded one for each thread and then shared out: sixteen addresses each would spill."""
    n = col + gl.arange(0, PART, gl.BlockedLayout([1], [32], [4], [0]))
    scales = fp8.load_scales(fp8.of_columns(work.scales, n + offset, n < work.N, weight), 0, 1)
    return gl.convert_layout(scales, gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def _bias(work: Work, col: gl.tensor, like: gl.tensor) -> gl.tensor:
    n = col + gl.arange(0, PART, gl.BlockedLayout([1], [32], [4], [0]))
    bias = gl.load(work.bias[0] + n.to(gl.int64) * work.bias[1], n < work.N)
    return gl.convert_layout(bias, gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def _store(
    out_desc: hopper.tma.tensor_descriptor,
    work: Work,
    shared: Shared,
    accs: gl.tuple,
    tile: gl.tuple,
    WHO: gl.constexpr,
    ACTIVATION: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    """`accs` is a tile's one or two HALFs, or for a gated layout its gate and its partner."""
    row, end, col, weight = tile
    gates, ups = halves(accs[0]), halves(accs[len(accs) - 1])
    if LAYOUT == "plain" and len(accs) == 2:
        gates, ups = gates + ups, gates + ups
    buffers = reinterpret(shared.out, out_desc.dtype, [4, ROWS, PART], swizzled(out_desc.dtype))
    for i in gl.static_range(len(gates)):
        part, up = gates[i], ups[i]
        m = row + gl.arange(0, ROWS, gl.SliceLayout(1, part.type.layout))[:, None]
        n = col + i * PART + gl.arange(0, PART, gl.SliceLayout(0, part.type.layout))[None, :]
        if work.scales is not None:
            if work.scales.w_shift == 0:  # a scale for each channel holds along all of K
                part *= _channel_scales(work, col + i * PART, 0, weight, part)
                if LAYOUT != "plain":
                    up *= _channel_scales(work, col + i * PART, work.N, weight, up)
        if work.bias is not None:
            part += _bias(work, col + i * PART, part)
        if ACTIVATION != "none":
            pairs = gl.load(work.gather.order + m, m < end, 0)
            part = finish(
                part,
                up,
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
def consume(
    out_desc: hopper.tma.tensor_descriptor,
    work: Work,
    shared: Shared,
    WHO: gl.constexpr,
    K_MAJOR: gl.constexpr,
    ACTIVATION: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    turn, step, counts = 0, 0, steps_of(work, depth_of(shared.w.dtype))
    row, end, code, weight = rings.announced(shared, turn)
    while end > 0:
        steps, wide, col = gl.where(weight < 0, 0, counts[0] + counts[1]), code & WIDE, code & -HALF
        if work.folded is not None:
            steps += weight
        tile = row + WHO * ROWS, end, col, weight
        if (code & TALL == 0) & (WHO == 1):
            for i in range(steps):
                slot = rings.when_full(shared.stages, step + i)
                barrier()  # a warp that missed this phase would wait for the next but one
                mbarrier.arrive(shared.stages.empty.index(slot))
        elif ACTIVATION == "none" and weight < 0:
            layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF, 16])
            fill = gl.full([ROWS, HALF], filler(weight), gl.float32, layout)
            for i in range(1 + wide):
                half = tile[0], end, col + i * HALF, weight
                _store(out_desc, work, shared, (fill,), half, WHO, ACTIVATION, LAYOUT)
        elif LAYOUT != "plain" or wide == 1:
            if work.scales is None:
                acc = _multiply(shared, step, steps, WHO, 2 * HALF, K_MAJOR)
                both = halves(acc) if LAYOUT == "plain" else gate_and_up(acc, LAYOUT)
            else:
                both = _multiply_fp8(work, shared, step, steps, WHO, 2)
            _store(out_desc, work, shared, both, tile, WHO, ACTIVATION, LAYOUT)
        else:
            if work.scales is None:
                narrow = (_multiply(shared, step, steps, WHO, HALF, K_MAJOR),)
            else:
                narrow = _multiply_fp8(work, shared, step, steps, WHO, 1)
            _store(out_desc, work, shared, narrow, tile, WHO, ACTIVATION, LAYOUT)
        turn, step = turn + 1, step + steps
        row, end, code, weight = rings.announced(shared, turn)
    tma_store_wait(0)
