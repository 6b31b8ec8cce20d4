"""The warps that load a tile's operands, and their scales."""

from segment_gemm.kernels.common import tma
from segment_gemm.kernels.common.intrinsics import pdl_wait
from segment_gemm.kernels.common.scales import of_columns, of_rows
from segment_gemm.kernels.hopper.packed.work import STEP
from segment_gemm.kernels.hopper.pipeline import when_empty
from segment_gemm.runtime import l2_hints
from segment_gemm.runtime.gluon_compat import (
    copies_arrive,
    copy_async,
    gl,
    gluon,
    hopper,
    mbarrier,
    tma_load,
)

from .work import Share, SplitShared, SplitWork


@gluon.jit
def load_operands(
    x_descs: gl.tuple,
    w_desc: hopper.tma.tensor_descriptor,
    work: SplitWork,
    shared: SplitShared,
    own: Share,
    STAGE_BYTES: gl.constexpr,
    TOGETHER: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """The first stages' weights are on their way before it waits for the rows to be quantised.

    Later it loads TOGETHER stages at a time, since DRAM is faster in runs of 256 bytes.
    """
    full, first, done = shared.stages.full, own.split * work.run, 0 * own.steps
    l2_hints.evict_first(True, PDL)  # the tiles that share a weight run together
    while done < own.steps:
        last = gl.minimum(gl.where(done == 0, full.shape[0], done + TOGETHER), own.steps)
        when_empty(shared.stages, last - 1)
        for turn in range(done, last):
            slot, step = turn % full.shape[0], first + turn
            mbarrier.expect(full.index(slot), STAGE_BYTES)
            if w_desc.dtype.is_fp8():
                at = [own.weight, own.col, step * STEP]
            else:  # each step of a 4-bit weight is a matrix
                at = [own.weight * work.steps + step, own.col, 0]
            tma_load(w_desc, at, full.index(slot), shared.w.index(slot))
        if done == 0:
            pdl_wait(PDL)
        for turn in range(done, last):
            slot = turn % full.shape[0]
            for i in gl.static_range(len(x_descs)):
                rows = tma.ragged_at(own.starts[i], work.T, (first + turn) * STEP)
                tma_load(x_descs[i], rows, full.index(slot), shared.xs[i].index(slot))
        done = last


@gluon.jit
def copy_fp8_scales(work: SplitWork, shared: SplitShared, own: Share, PDL: gl.constexpr) -> None:
    """Those for each channel are left to the consumers."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    HEIGHT: gl.constexpr = shared.xs[0].shape[3]
    i = gl.arange(0, HEIGHT * len(shared.xs), layout)
    m = gl.where(i < HEIGHT, own.starts[0], own.starts[len(shared.xs) - 1] - HEIGHT) + i
    x = of_rows(work.scales, m, m < work.T, own.weight)
    col = own.col + gl.arange(0, 1, layout)
    w = of_columns(work.scales, col, (col >= 0) & (work.scales.w_shift != 0), own.weight)
    pdl_wait(PDL)
    for turn in range(own.steps):
        slot, step = when_empty(shared.stages, turn), (own.split * work.run + turn).to(gl.int64)
        stage = shared.scales.index(slot)
        copy_async(stage.slice(0, i.shape[0]), x.ptr + step * x.step, x.live)
        copy_async(stage.slice(stage.shape[0] - 1, 1), w.ptr + step * w.step, w.live)
        copies_arrive(shared.stages.full.index(slot), increment_count=False)


@gluon.jit
def copy_packed_scales(
    work: SplitWork, shared: SplitShared, own: Share, ENCODING: gl.constexpr
) -> None:
    WIDTH: gl.constexpr = shared.w.shape[2]
    WORDS: gl.constexpr = ENCODING.step_words
    layout: gl.constexpr = gl.BlockedLayout([min(WIDTH // 64, 4)], [32], [gl.num_warps()], [0])
    n, scales = own.col + gl.arange(0, WIDTH, layout), work.scales
    ptrs = scales.ptr + own.weight.to(gl.int64) * scales.stride_weight + n
    for turn in range(own.steps):
        slot = when_empty(shared.stages, turn)
        first = 1 + (own.split * work.run + turn) * ENCODING.step_bits // 32
        for word in gl.static_range(WORDS):
            own_word = shared.scales.index(slot).slice(word * WIDTH, WIDTH)
            copy_async(own_word, ptrs + (first + word).to(gl.int64) * scales.stride_k, n < work.N)
        copies_arrive(shared.stages.full.index(slot), increment_count=False)
