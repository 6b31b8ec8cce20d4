"""The kernel's entry point, and its launch."""

from dataclasses import replace

from segment_gemm.kernels.common import dequantize, tma
from segment_gemm.kernels.common.fusions import Gather
from segment_gemm.kernels.common.intrinsics import pdl_wait_and_launch
from segment_gemm.kernels.hopper import pipeline
from segment_gemm.kernels.hopper.kernel import PLAIN_OUTPUT, REGISTERS, Output
from segment_gemm.kernels.hopper.work import swizzled
from segment_gemm.runtime import calls
from segment_gemm.runtime.gluon_compat import (
    gl,
    gluon,
    hopper,
)
from segment_gemm.runtime.operands import Descriptor, Hint, Operand
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler.formats import PACKED_WORDS
from segment_gemm.scheduler.gemm import tiles_per_ticket
from segment_gemm.scheduler.tiles import Tile

from .consumer import consume
from .producer import produce
from .work import BLOCK, STEP, PackedShared, PackedWork, columns_of

FIRST, SECOND = gl.constexpr(0), gl.constexpr(1)  # the consumers


@gluon.constexpr_function
def _registers(fp8: bool, height: int) -> tuple[int, int]:
    """Of a consumer and of the producer. FP8's partial sums take more."""
    return (240, 24) if fp8 and height > 64 else (216, 72)


@gluon.jit
def gluon_packed_gemm(
    out_desc: hopper.tma.tensor_descriptor,
    words_desc: hopper.tma.tensor_descriptor,
    x_desc: hopper.tma.tensor_descriptor,  # for FP8 rows, and otherwise None
    work: PackedWork,
    STAGES: gl.constexpr,
    ENCODING: gl.constexpr,
    ACTIVATION: gl.constexpr,
    LAYOUT: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = work.x.ptr.dtype.element_ty
    HEIGHT: gl.constexpr = out_desc.block_type.shape[2]
    SCALES: gl.constexpr = 4 * BLOCK * ENCODING.step_words
    shared = PackedShared(
        gl.allocate_shared_memory(DTYPE, [STAGES, HEIGHT, STEP], swizzled(DTYPE)),
        pipeline.boxes_of(words_desc, STAGES),
        gl.allocate_shared_memory(gl.int32, [STAGES, SCALES], pipeline.PLAIN),
        gl.allocate_shared_memory(gl.int32, [STAGES, 4 * BLOCK], pipeline.PLAIN),
        gl.allocate_shared_memory(gl.float32, [STAGES, HEIGHT], pipeline.PLAIN),
        pipeline.boxes_of(out_desc, 2 * columns_of(LAYOUT) // BLOCK),
        gl.allocate_shared_memory(gl.int32, [4, 4], pipeline.PLAIN),
        pipeline.new_pipeline(4, 1, 2),
        pipeline.new_pipeline(STAGES, 1 + 128, 2),  # TMA, and each thread that copies
    )
    pdl_wait_and_launch(PDL)
    gl.warp_specialize(
        [
            (consume, (out_desc, work, shared, FIRST, ENCODING, ACTIVATION, LAYOUT)),
            (consume, (out_desc, work, shared, SECOND, ENCODING, ACTIVATION, LAYOUT)),
            (produce, (words_desc, x_desc, work, shared, ENCODING, LAYOUT)),
        ],
        [4, 4],
        _registers(DTYPE.is_fp8(), HEIGHT),
    )


def _words_descriptor(words: Operand, n: int, layout: str) -> Descriptor:
    """Each step of a weight is a matrix with a row for each column of the result.

    A gate's two halves are two such matrices, and interleaved rows are joined in pairs.
    """
    count, steps, _ = words.shape
    halves, row = 1 + (layout == "halves"), PACKED_WORDS * (1 + (layout == "interleaved"))
    view = replace(words, shape=(count * steps * halves, n, row), strides=(n * row, row, 1))
    return tma.weights(view, 2 * columns_of(layout), row, gluon=True, count=halves)


def launch(
    program: Program,
    out: Operand,
    x: Operand,
    packed: calls.Weights[Operand],
    table: Operand,
    tile: Tile,
    *,
    gather: Gather | None = None,
    output: Output = PLAIN_OUTPUT,
    x_scales: Operand | None = None,
) -> None:
    n, columns = out.shape[1], 2 * columns_of(output.layout)
    span = columns * tiles_per_ticket(packed.depth, program.device)
    scales = dequantize.banks(packed)[1]._replace(stride_n=None)
    x_rows = gather or Gather(x, Hint(x.strides[0]), order=None, share=None)
    program.launch(
        gluon_packed_gemm,
        (program.device.sms,),
        tma.ragged(out, tile.m, BLOCK.value, gluon=True),
        _words_descriptor(packed.values, n, output.layout),
        tma.ragged(x, tile.m, STEP.value, gluon=True) if x_scales else None,
        PackedWork(table, n, Hint(packed.depth), span, x_rows, x_scales, scales, output.epilogue),
        STAGES=tile.stages,
        ENCODING=packed.encoding,
        ACTIVATION=output.activation,
        LAYOUT=output.layout,
        registers=REGISTERS.value,
    )
