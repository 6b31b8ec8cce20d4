"""The warp-specialised Gluon kernel, for long segments of 16-bit operands, and for most FP8 ones.

It is persistent, with one CTA on each SM. One producer warp loads 128 x 256 tiles by TMA, in the
order that `schedule` gives. Two consumer warpgroups each multiply and store 64 of a tile's rows.

For experts, the producer is four warps that gather rows with cp.async, which TMA cannot do, and a
tile's 256 columns are 128 of the gate and their 128 partners. LoRA is in `lora_steps`.
"""

from typing import NamedTuple

from segment_gemm.kernels.common import tma
from segment_gemm.kernels.common.fusions import Epilogue, Gather
from segment_gemm.kernels.common.intrinsics import pdl_wait_and_launch
from segment_gemm.kernels.common.product import Product
from segment_gemm.kernels.common.segments import Segments
from segment_gemm.runtime.gluon_compat import gl, gluon, hopper
from segment_gemm.runtime.operands import Descriptor, Hint, Operand, Vector
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler.gemm import short_tile_rows
from segment_gemm.scheduler.linear import MAX_FOLDED_SLICES
from segment_gemm.scheduler.tiles import Tile

from . import pipeline
from .consumer import consume
from .lora_steps import Lora
from .producer import produce
from .scales import follow
from .work import BYTES, HALF, ROWS, Descriptors, Finish, Listed, Loads, Schedule, Work

REGISTERS = 168  # for each thread at launch; `warp_specialize` then moves some to the consumers


@gluon.jit
def specialized_gemm(
    out_desc: hopper.tma.tensor_descriptor,
    x_desc: hopper.tma.tensor_descriptor,
    w_desc: hopper.tma.tensor_descriptor,
    lora_h_desc: hopper.tma.tensor_descriptor,
    b_desc: hopper.tma.tensor_descriptor,
    second_b_desc: hopper.tma.tensor_descriptor,
    third_b_desc: hopper.tma.tensor_descriptor,
    work: Work,
    STAGES: gl.constexpr,
    SCAN_WIDTH: gl.constexpr,
    K_MAJOR: gl.constexpr,
    ACTIVATION: gl.constexpr,
    LAYOUT: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    GATHER: gl.constexpr = work.loads.gather is not None
    # Threads that copy with cp.async. Each arrives on a stage's barrier, and needs registers.
    COPIERS: gl.constexpr = 128 if GATHER else 0 if work.loads.scales is None else 32
    # Gathered rows have no descriptor, and their boxes are the size of the result's.
    boxes = out_desc if GATHER else x_desc
    shared = pipeline.allocate(boxes, w_desc, out_desc, STAGES, 1 + COPIERS, 2 + (COPIERS == 32))
    descs = Descriptors(x_desc, w_desc, lora_h_desc, (b_desc, second_b_desc, third_b_desc))
    pdl_wait_and_launch(PDL, work.schedule.lockstep == 0)  # the next call may run in lockstep too
    if COPIERS == 32:
        gl.warp_specialize(
            [
                (consume, (out_desc, work, shared, gl.constexpr(0), K_MAJOR, ACTIVATION, LAYOUT)),
                (consume, (out_desc, work, shared, gl.constexpr(1), K_MAJOR, ACTIVATION, LAYOUT)),
                (produce, (descs, work, shared, SCAN_WIDTH, K_MAJOR, LAYOUT)),
                (follow, (work, shared)),
            ],
            [4, 1, 1],
            [232, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (out_desc, work, shared, gl.constexpr(0), K_MAJOR, ACTIVATION, LAYOUT)),
                (consume, (out_desc, work, shared, gl.constexpr(1), K_MAJOR, ACTIVATION, LAYOUT)),
                (produce, (descs, work, shared, SCAN_WIDTH, K_MAJOR, LAYOUT)),
            ],
            [4, 4 if GATHER else 1],
            [216 if GATHER else 232, 72 if GATHER else 40],
        )


class LoraOperands(NamedTuple):
    lora_h: Operand
    b: list[Operand]  # by slice
    steps: Lora


class Output(NamedTuple):
    """What happens to a tile before it is stored."""

    epilogue: Epilogue | None = None
    activation: str = "none"
    layout: str = "plain"
    bias: Vector | None = None


PLAIN_OUTPUT = Output()


def _rows(operand: Operand) -> Descriptor:
    return tma.ragged(operand, ROWS.value, BYTES.value // operand.dtype.itemsize, gluon=True)


def _weights(operand: Operand) -> Descriptor:
    return tma.weights(operand, HALF.value, BYTES.value // operand.dtype.itemsize, gluon=True)


def launch(
    program: Program,
    product: Product,
    tiles: Segments | Operand,
    tile: Tile,
    *,
    gather: Gather | None = None,
    lora: LoraOperands | None = None,
    output: Output = PLAIN_OUTPUT,
) -> None:
    w, listed = product.w, product.listed
    assert not (output.epilogue and not gather), "an epilogue finds its pairs through the gather"
    assert not (lora and product.scales), "LoRA's K steps are 16-bit, like the base's"
    assert not (listed and (gather or lora)), "listed weights are for the plain GEMM"
    assert not (lora and lora.steps.folded and gather), "folding reads its rows by TMA"
    k = w.shape[2]
    schedule = Schedule(
        tiles,
        N=product.out.shape[1],
        K=Hint(k) if gather else k,
        short=short_tile_rows(tile, k, product.format),
        lockstep=int(tile.lockstep),
    )
    addresses = Listed(listed.table, lead=max(w.strides[1:])) if listed else None
    work = Work(
        schedule,
        Loads(gather, product.scales, addresses),
        lora.steps if lora else Lora(columns=None, folded=None),
        Finish(output.epilogue, output.bias),
    )
    b = lora.b if lora else []
    program.launch(
        specialized_gemm,
        (program.device.sms,),
        _rows(product.out),
        None if gather else _rows(product.x),
        _weights(w),
        _rows(lora.lora_h) if lora else None,
        *(_weights(b[i]) if i < len(b) else None for i in range(MAX_FOLDED_SLICES)),
        work,
        STAGES=tile.stages,
        SCAN_WIDTH=tile.scan_width,
        K_MAJOR=w.is_row_major(),
        ACTIVATION=output.activation,
        LAYOUT=output.layout,
        registers=REGISTERS,
    )
