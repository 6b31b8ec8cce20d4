"""A consumer: multiplies its 64 rows of each tile, finishes them and stores them."""

from typing import Any, NamedTuple

from segment_gemm.kernels.common.fusions import gate_and_up, halves
from segment_gemm.kernels.common.segments import filler
from segment_gemm.runtime.gluon_compat import (
    barrier,
    gl,
    gluon,
    hopper,
    mbarrier,
    reinterpret,
    tma_store_wait,
)

from . import epilogue, lora_steps, pipeline
from .epilogue import Held
from .pipeline import Shared
from .work import HALF, ROWS, TALL, WIDE, Work, columns_of, depth_of, steps_of, swizzled

FMA = gl.constexpr("fma.rn.f32 $0, $1, $2, $3;")


class Sums(NamedTuple):
    """An FP8 tile whose last product is still in flight."""

    first: Any  # the finished first half, if there are two
    last: Any  # the other half, without that product
    product: Any
    scale: Any


@gluon.jit
def _see_gathered_rows(work: Work) -> None:
    """cp.async writes through the generic proxy and wgmma reads through the async one."""
    if work.loads.gather is not None:
        hopper.fence_async_shared()


@gluon.jit
def _multiply(
    out_desc: hopper.tma.tensor_descriptor,
    work: Work,
    shared: Shared,
    held: Held,
    step: gl.tensor,
    steps: gl.tensor,
    WHO: gl.constexpr,
    HOLDS: gl.constexpr,
    WIDTH: gl.constexpr,
    K_MAJOR: gl.constexpr,
) -> gl.tensor:
    """One consumer's ROWS x WIDTH of a tile, from the `steps` stages that start at `step`.

    Each of the first steps also stores one part of the tile before.
    """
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
        slot = pipeline.when_full(shared.stages, step + i)
        _see_gathered_rows(work)
        w = ws.index(VIEWS * slot).permute((1, 0)) if K_MAJOR else ws.index(VIEWS * slot)
        x = xs.index(2 * slot + WHO)
        if work.schedule.K is None:  # its boxes are square, with K outermost
            x = x.permute((1, 0))
        acc = hopper.warpgroup_mma(x, w, acc, use_acc=i > 0, is_async=True)
        if HOLDS and i < held.count:
            epilogue.store(out_desc, shared, held, i, i + 1, WHO)
        # A product left in flight would hold its stage until the next one had arrived, and delay
        # the producer. The other consumer keeps the tensor cores busy during this wait.
        acc = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(0, (acc,)))
        mbarrier.arrive(shared.stages.empty.index(slot))
    return hopper.warpgroup_mma_wait(0, (acc,))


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
) -> Sums:
    """One or two HALVES. Each stage's product is scaled and added in fp32, a half at a time so
    that it fits the registers, while the other consumer has the tensor cores. The last product is
    left in flight, for `_last_half`."""
    STAGES: gl.constexpr = shared.stages.full.shape[0]
    DEPTH: gl.constexpr = depth_of(shared.w.dtype)
    X_TYPE: gl.constexpr = (
        shared.x.dtype if work.loads.gather is None else work.loads.gather.ptr.dtype.element_ty
    )
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF, 32])
    xs = reinterpret(shared.x, X_TYPE, [2 * STAGES, ROWS, DEPTH], swizzled(X_TYPE))
    ws = reinterpret(shared.w, shared.w.dtype, [2 * STAGES, HALF, DEPTH], swizzled(X_TYPE))
    zero, x_given = gl.zeros([ROWS, HALF], gl.float32, layout), work.loads.scales.x_given != 0
    w_given = (work.loads.scales.w_given != 0) & (work.loads.scales.w_shift != 0)
    first, last, scale = zero, zero, gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, layout))
    # A step's last product stays in flight while the next step is awaited and its scales are read.
    product = hopper.warpgroup_mma_init(zero)
    for i in range(steps):
        slot = pipeline.when_full(shared.stages, step + i)
        _see_gathered_rows(work)
        x_scale = (
            shared.x_scales.index(slot).slice(WHO * ROWS, ROWS).load(gl.SliceLayout(1, layout))
        )
        w_scales = pipeline.scalars(shared.w_scales.index(slot))
        x_scale, x = gl.where(x_given, x_scale, 1.0), xs.index(2 * slot + WHO)
        done = hopper.warpgroup_mma_wait(0, (product,))
        mbarrier.arrive(shared.stages.empty.index(slot - 1 & STAGES - 1), pred=i > 0)
        last = _scaled_sum(done, scale, last)
        for half in gl.static_range(HALVES):
            w = ws.index(2 * slot + half).permute((1, 0))
            # Never true, but ptxas cannot know, so every product stays in the same registers.
            product = hopper.warpgroup_mma(x, w, done, use_acc=work.schedule.K < 0, is_async=True)
            scale = x_scale * gl.where(w_given, w_scales[half], 1.0)
            if half < HALVES - 1:
                done = hopper.warpgroup_mma_wait(0, (product,))
                first = _scaled_sum(done, scale, first)
    return Sums(first, last, product, scale)


@gluon.jit
def _last_half(shared: Shared, sums: Sums, end_step: gl.tensor) -> gl.tensor:
    done = hopper.warpgroup_mma_wait(0, (sums.product,))
    mbarrier.arrive(shared.stages.empty.index(end_step - 1 & shared.stages.full.shape[0] - 1))
    return _scaled_sum(done, sums.scale, sums.last)


@gluon.jit
def consume(
    out_desc: hopper.tma.tensor_descriptor,
    work: Work,
    shared: Shared,
    WHO: gl.constexpr,
    K_MAJOR: gl.constexpr,
    ACTIVATION: gl.constexpr,
    LAYOUT: gl.constexpr,
    B_BOX: gl.constexpr,
) -> None:
    """WHO is 0 for a tile's upper rows, and 1 for its lower rows."""
    DTYPE: gl.constexpr = out_desc.dtype
    PARTS: gl.constexpr = 4 if LAYOUT == "plain" else 2
    HOLDS: gl.constexpr = (  # scales and biases need the registers that would hold a tile
        work.loads.scales is None
        and work.output.bias is None
        and (ACTIVATION == "none" or work.output.epilogue.bias is None)
    )
    turn, step = 0, 0
    row, end, code, weight = pipeline.announced(shared, turn)
    held = Held(epilogue.filled(0.0, DTYPE, PARTS), 0 * row, row, end, code)
    while (end > 0) | (held.count > 0):
        depth = weight if work.schedule.K is None else steps_of(work, depth_of(shared.w.dtype))
        steps = gl.where((weight < 0) | (end == 0), 0, depth)
        wide, col, idle = code & WIDE, code & -HALF, (code & TALL == 0) & (WHO == 1)
        if HOLDS and idle | (steps < PARTS):
            epilogue.store(out_desc, shared, held, 0, held.count, WHO)
            held = Held(held.parts, 0 * row, row, end, col)
        if end > 0:
            row, count = row + WHO * ROWS, 2 + 2 * wide if LAYOUT == "plain" else 2
            tile, after = (row, end, col, weight), step + steps
            if B_BOX is not None:
                own = lora_steps.Own(row, end, columns_of(work, col, LAYOUT))
            if idle:  # a short tile: this consumer only frees the stages
                for i in range(steps):
                    slot = pipeline.when_full(shared.stages, step + i)
                    barrier()  # a warp that missed this phase would wait for the next but one
                    mbarrier.arrive(shared.stages.empty.index(slot))
                if B_BOX is not None:
                    _, after = lora_steps.add(work.lora, shared, (), own, after, WHO, B_BOX)
                parts, count = epilogue.filled(0.0, DTYPE, PARTS), 0
            elif ACTIVATION == "none" and weight < 0:
                parts = epilogue.filled(filler(weight), DTYPE, PARTS)
            elif LAYOUT == "plain" and wide == 0:
                if work.loads.scales is None:
                    one = _multiply(
                        out_desc, work, shared, held, step, steps, WHO, HOLDS, HALF, K_MAJOR
                    )
                else:
                    sums = _multiply_fp8(work, shared, step, steps, WHO, 1)
                    one = _last_half(shared, sums, step + steps)
                accs = (one,)  # type: Any
                if B_BOX is not None:
                    accs, after = lora_steps.added_to(
                        accs, work, tile, shared, own, after, WHO, B_BOX, LAYOUT
                    )
                two = epilogue.finished(work, accs, tile, DTYPE, ACTIVATION, LAYOUT, B_BOX)
                parts = two + two
            elif work.loads.scales is None:
                acc = _multiply(
                    out_desc, work, shared, held, step, steps, WHO, HOLDS, 2 * HALF, K_MAJOR
                )
                if B_BOX is not None:
                    whole, after = lora_steps.added_to(
                        (acc,), work, tile, shared, own, after, WHO, B_BOX, LAYOUT
                    )
                    acc = whole[0]
                both = halves(acc) if LAYOUT == "plain" else gate_and_up(acc, LAYOUT)
                parts = epilogue.finished(work, both, tile, DTYPE, ACTIVATION, LAYOUT)
            else:
                sums = _multiply_fp8(work, shared, step, steps, WHO, 2)
                if LAYOUT == "plain" and B_BOX is None:
                    # The first half is stored while the second still multiplies.
                    two = epilogue.finished(work, (sums.first,), tile, DTYPE, ACTIVATION, LAYOUT)
                    epilogue.store(out_desc, shared, Held(two, count, row, end, col), 0, 2, WHO)
                    one, col, count = _last_half(shared, sums, step + steps), col + HALF, 2
                    second = row, end, col, weight
                    two = epilogue.finished(work, (one,), second, DTYPE, ACTIVATION, LAYOUT)
                    parts = two + two
                else:
                    both = sums.first, _last_half(shared, sums, step + steps)
                    if B_BOX is not None:
                        both, after = lora_steps.added_to(
                            both, work, tile, shared, own, after, WHO, B_BOX, LAYOUT
                        )
                    parts = epilogue.finished(work, both, tile, DTYPE, ACTIVATION, LAYOUT, B_BOX)
            held, turn, step = Held(parts, count, row, end, col), turn + 1, after
            if not HOLDS:
                epilogue.store(out_desc, shared, held, 0, count, WHO)
                held = Held(parts, 0 * row, row, end, col)
            row, end, code, weight = pipeline.announced(shared, turn)
    tma_store_wait(0)
