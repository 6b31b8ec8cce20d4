"""The kernel's entry point, and its launch."""

from dataclasses import replace

import torch

from segment_gemm.kernels.common import dequantize, tma
from segment_gemm.kernels.common.intrinsics import pdl_launch_dependents, pdl_wait
from segment_gemm.kernels.common.scales import Scales
from segment_gemm.kernels.common.segments import (
    Segments,
    max_row_tiles,
    scan,
    scan_start,
    swizzle_tile,
)
from segment_gemm.kernels.hopper.pipeline import PLAIN, boxes_of, new_pipeline
from segment_gemm.kernels.hopper.schedule import owner
from segment_gemm.runtime import calls
from segment_gemm.runtime.gluon_compat import gl, gluon, hopper
from segment_gemm.runtime.operands import Hint, Operand, Vector
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler import split_k as scheduler
from segment_gemm.scheduler.concurrent import Base
from segment_gemm.scheduler.formats import PACKED_K, PACKED_WORDS
from segment_gemm.scheduler.tiles import ceil_div

from .consumer import consume
from .producers import copy_fp8_scales, copy_packed_scales, load_operands
from .work import Share, SplitShared, SplitWork

SCAN_WIDTH = gl.constexpr(scheduler.SCAN_WIDTH)
PRODUCER_REGISTERS = gl.constexpr(scheduler.PRODUCER_REGISTERS)
FIRST, SECOND = gl.constexpr(0), gl.constexpr(1)  # the consumers


@gluon.jit
def _copy_scales(
    work: SplitWork, shared: SplitShared, own: Share, ENCODING: gl.constexpr, PDL: gl.constexpr
) -> None:
    if ENCODING is None:
        copy_fp8_scales(work, shared, own, PDL)
    else:
        copy_packed_scales(work, shared, own, ENCODING)


@gluon.jit
def gluon_split_gemm(
    x_desc: hopper.tma.tensor_descriptor,
    second_x_desc: hopper.tma.tensor_descriptor,
    w_desc: hopper.tma.tensor_descriptor,
    work: SplitWork,
    segments: Segments,
    is_first: gl.tensor,
    ROWS: gl.constexpr,
    STAGES: gl.constexpr,
    STAGE_BYTES: gl.constexpr,
    TOGETHER: gl.constexpr,
    CONSUMERS: gl.constexpr,
    CONSUMER_REGISTERS: gl.constexpr,
    ENCODING: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """With no `segments`, all rows take weight 0. ENCODING is None for FP8.

    Unless it `is_first` in its call, each warp waits only before it reads what that call writes.
    """
    COLUMNS: gl.constexpr = w_desc.block_type.shape[1]
    WIDTH: gl.constexpr = COLUMNS // CONSUMERS
    x_descs, xs = (x_desc,), (boxes_of(x_desc, STAGES),)  # type: tuple[gl.tensor, ...], tuple[gl.tensor, ...]
    if second_x_desc is not None:
        x_descs, xs = x_descs + (second_x_desc,), xs + (boxes_of(second_x_desc, STAGES),)
    if ENCODING is None:
        HEIGHT: gl.constexpr = x_desc.block_type.shape[2]
        scales = gl.allocate_shared_memory(gl.float32, [STAGES, 2 * len(xs) * HEIGHT], PLAIN)
    else:
        WORDS: gl.constexpr = ENCODING.step_words * COLUMNS
        scales = gl.allocate_shared_memory(gl.int32, [STAGES, WORDS], PLAIN)
    stages = new_pipeline(STAGES, 1 + 64, CONSUMERS)  # TMA, and each thread that copies
    shared = SplitShared(xs, boxes_of(w_desc, STAGES), scales, stages)
    if is_first != 0:
        pdl_wait(PDL)
    pdl_launch_dependents(PDL)

    col_tiles, cta, T = gl.cdiv(work.N, COLUMNS), gl.program_id(0), work.T
    if segments is None:
        tiles, start, end, weight, first = gl.cdiv(T, ROWS) * col_tiles, 0 * T, T, 0 * T, 0 * T
    else:
        lanes = gl.arange(0, SCAN_WIDTH, gl.BlockedLayout([1], [32], [4], [0]))
        problems, carry = scan(segments, lanes, scan_start(), ROWS)
        tiles = carry.tiles * col_tiles
        start, end, weight, first = owner(problems, cta % gl.maximum(tiles, 1) // col_tiles)
    split, is_idle = cta // gl.maximum(tiles, 1), cta >= tiles * gl.cdiv(work.steps, work.run)
    if is_idle:
        return
    row, col = swizzle_tile(cta % tiles, first, end - start, col_tiles, ROWS)
    # TMA is several times slower on rows past the end, so a box rather starts earlier.
    starts = ()  # type: tuple[gl.tensor, ...]
    for i in gl.static_range(len(xs)):
        starts += (gl.maximum(gl.minimum(start + row + i * xs[0].shape[3], T - xs[i].shape[3]), 0),)
    steps = gl.where(weight < 0, 0, gl.minimum(work.run, work.steps - split * work.run))
    own = Share(start + row, starts, end, col * COLUMNS, weight, split, steps)
    if CONSUMERS == 1:
        gl.warp_specialize(
            [
                (consume, (work, shared, own, FIRST, WIDTH, ENCODING, PDL)),
                (load_operands, (x_descs, w_desc, work, shared, own, STAGE_BYTES, TOGETHER, PDL)),
                (_copy_scales, (work, shared, own, ENCODING, PDL)),
            ],
            [1, 2],
            [PRODUCER_REGISTERS, PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (work, shared, own, FIRST, WIDTH, ENCODING, PDL)),
                (consume, (work, shared, own, SECOND, WIDTH, ENCODING, PDL)),
                (load_operands, (x_descs, w_desc, work, shared, own, STAGE_BYTES, TOGETHER, PDL)),
                (_copy_scales, (work, shared, own, ENCODING, PDL)),
            ],
            [4, 1, 2],
            [CONSUMER_REGISTERS, PRODUCER_REGISTERS, PRODUCER_REGISTERS],
        )


def launch(
    program: Program,
    out: Operand,
    x: Operand,
    weights: calls.Weights[Operand],
    choice: Base,
    scales: Scales | None,
    *,
    segments: Segments | None = None,
    bias: Operand | None = None,
) -> Operand:
    """Returns the partial sums, if K is split. FP8 `weights` are a bank, and have `scales`."""
    tile, (_, n, k), format = choice.tile, weights.shape, weights.format(x)
    steps, w = ceil_div(k, PACKED_K), weights.values
    if format.packed:
        shape, strides = (w.shape[0] * steps, n, PACKED_WORDS), (n * PACKED_WORDS, PACKED_WORDS, 1)
        w = replace(w, shape=shape, strides=strides)
    partial = program.scratch(torch.float32, choice.splits * (choice.splits > 1) * x.shape[0], n)
    row_tiles = ceil_div(x.shape[0], tile.m)
    if segments:
        row_tiles = max_row_tiles(x.shape[0], segments.count, tile.m)
    work = SplitWork(
        out,
        Hint(out.strides[0]),
        partial,
        scales or dequantize.banks(weights)[1]._replace(stride_n=None),
        Vector(bias, *bias.strides) if bias else None,
        x.shape[0],
        Hint(n),
        steps,
        ceil_div(steps, choice.splits),
    )
    program.launch(
        gluon_split_gemm,
        (row_tiles * ceil_div(n, tile.n) * choice.splits,),
        *(tma.ragged(x, side, PACKED_K, gluon=True) if side else None for side in choice.heights),
        tma.weights(w, tile.n, PACKED_WORDS if format.packed else PACKED_K, gluon=True),
        work,
        segments,
        int(not program.launches or segments is not None),
        ROWS=tile.m,
        STAGES=tile.stages,
        STAGE_BYTES=choice.pipeline_bytes // tile.stages,
        TOGETHER=1 if format.packed else 2,
        CONSUMERS=tile.warps // 4,
        CONSUMER_REGISTERS=scheduler.consumer_registers(choice),
        ENCODING=weights.encoding if format.packed else None,
        registers=scheduler.registers(choice),
    )
    return partial
