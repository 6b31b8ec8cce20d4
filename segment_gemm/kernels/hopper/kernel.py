"""The warp-specialised Gluon kernel, for long segments of 16-bit operands, and for most FP8 ones.

It is persistent, with one CTA on each SM. One producer warp loads 128 x 256 tiles by TMA, in the
order that `schedule` gives. Two consumer warpgroups each multiply and store 64 of a tile's rows.
For FP8, one more warp copies the scales into each stage.

For experts, the producer is four warps that gather rows with cp.async, which TMA cannot do, and a
tile's 256 columns are 128 of the gate and their 128 partners. LoRA is in `lora_steps`.
"""

from itertools import accumulate
from typing import NamedTuple

from segment_gemm.kernels.common import tma
from segment_gemm.kernels.common.adapters import ranks_of, scales_of
from segment_gemm.kernels.common.fusions import Epilogue, Gather
from segment_gemm.kernels.common.intrinsics import pdl_launch_dependents, pdl_wait_and_launch
from segment_gemm.kernels.common.product import Product
from segment_gemm.kernels.common.segments import Segments
from segment_gemm.runtime.gluon_compat import gl, gluon, hopper
from segment_gemm.runtime.operands import Descriptor, Hint, Operand, Vector
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler.gemm import short_tile_rows
from segment_gemm.scheduler.linear import MAX_FOLDED_SLICES
from segment_gemm.scheduler.tiles import Tile, power_of_two

from . import pipeline
from .consumer import consume
from .lora_steps import FactorBox, LoraStages
from .producer import produce
from .scales import follow
from .work import (
    BYTES,
    HALF,
    ROWS,
    Dense,
    Descriptors,
    Finish,
    ListedAddresses,
    Loads,
    Schedule,
    Work,
)

REGISTERS = gl.constexpr(168)  # for each thread at launch; some then move to the consumers
UPPER, LOWER = gl.constexpr(0), gl.constexpr(1)  # the consumers, by the rows that each takes


@gluon.jit
def gluon_gemm(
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
    B_BOX: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    GATHER: gl.constexpr = work.loads.gather is not None
    # Threads that copy with cp.async. Each arrives on a stage's barrier, and needs registers.
    COPIERS: gl.constexpr = 128 if GATHER else 0 if work.loads.scales is None else 32
    # Gathered rows have no descriptor, and their boxes are the size of the result's.
    boxes = out_desc if GATHER else x_desc
    shared = pipeline.allocate(boxes, w_desc, out_desc, STAGES, 1 + COPIERS, 2 + (COPIERS == 32))
    descs = Descriptors(x_desc, w_desc, lora_h_desc, (b_desc, second_b_desc, third_b_desc))
    WAITS_LATE: gl.constexpr = PDL and work.schedule.dense is not None and COPIERS == 0
    if WAITS_LATE:
        pdl_launch_dependents(PDL)
    else:  # the next call may run in lockstep too
        pdl_wait_and_launch(PDL, work.schedule.lockstep == 0)
    PRODUCER: gl.constexpr = 72 if GATHER else 40  # registers
    if COPIERS == 32:
        gl.warp_specialize(
            [
                (consume, (out_desc, work, shared, UPPER, K_MAJOR, ACTIVATION, LAYOUT, B_BOX)),
                (consume, (out_desc, work, shared, LOWER, K_MAJOR, ACTIVATION, LAYOUT, B_BOX)),
                (produce, (descs, work, shared, SCAN_WIDTH, K_MAJOR, LAYOUT, WAITS_LATE)),
                (follow, (work, shared, B_BOX)),
            ],
            [4, 1, 1],
            [232, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (out_desc, work, shared, UPPER, K_MAJOR, ACTIVATION, LAYOUT, B_BOX)),
                (consume, (out_desc, work, shared, LOWER, K_MAJOR, ACTIVATION, LAYOUT, B_BOX)),
                (produce, (descs, work, shared, SCAN_WIDTH, K_MAJOR, LAYOUT, WAITS_LATE)),
            ],
            [4, 4 if GATHER else 1],
            [(3 * REGISTERS - PRODUCER) // 2, PRODUCER],
        )


class LoraOperands(NamedTuple):
    h: Operand  # [slices * rows, R]
    b: list[Operand]  # for each slice, [slots, experts or 1, outputs, R]
    row_slots: Operand
    ranks: Operand | None
    scales: Operand | None
    # B is `tma.as_rank_rows`, and h has zeros from each rank, rounded up to 8, to its stage's end.
    ends_at_rank: bool = False

    @property
    def rank_step(self) -> int:
        """How much of the rank one stage holds."""
        return power_of_two(16, self.h.shape[1], 32)

    @property
    def box(self) -> FactorBox:
        return FactorBox(self.rank_step, not self.b[0].is_row_major(), self.ends_at_rank)

    def descriptor(self, b: Operand) -> Descriptor:
        if self.ends_at_rank and (rows := tma.as_rank_rows(b)):
            return tma.ragged(rows, self.rank_step, HALF.value, gluon=True)
        return tma.factors(b, HALF.value, self.rank_step)

    def described(self) -> LoraStages:
        widths = [weights.shape[2] for weights in self.b]
        apart = tuple(tuple(step // b.strides[3] for step in b.strides[:2]) for b in self.b)
        return LoraStages(
            self.row_slots,
            ranks_of(self.ranks),
            scales_of(self.scales),
            R=self.h.shape[1],
            rows=self.h.shape[0] // len(self.b),
            starts=(0, *accumulate(widths[:-1])),
            experts=tuple(weights.shape[1] for weights in self.b),
            rows_apart=apart if self.ends_at_rank else None,
        )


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
    tiles: Segments | Operand | Dense,
    tile: Tile,
    *,
    gather: Gather | None = None,
    lora: LoraOperands | None = None,
    output: Output = PLAIN_OUTPUT,
) -> None:
    w, listed = product.w, product.listed
    assert not (output.epilogue and not gather), "an epilogue finds its pairs through the gather"
    assert not (listed and (gather or lora)), "listed weights are for the plain GEMM"
    k = w.shape[2]
    schedule = Schedule(
        tiles=None if isinstance(tiles, Dense) else tiles,
        dense=tiles if isinstance(tiles, Dense) else None,
        N=product.out.shape[1],
        K=Hint(k) if gather else k,
        short=short_tile_rows(tile, k, product.format, program.device),
        lockstep=int(tile.lockstep),
    )
    addresses = ListedAddresses(listed.table, lead=max(w.strides[1:])) if listed else None
    work = Work(
        schedule,
        Loads(gather, product.scales, addresses),
        lora.described() if lora else None,
        Finish(output.epilogue, output.bias),
    )
    b = [lora.descriptor(each) for each in lora.b] if lora else []
    program.launch(
        gluon_gemm,
        (program.device.sms,),
        _rows(product.out),
        None if gather else _rows(product.x),
        _weights(w),
        tma.ragged(lora.h, 2 * ROWS.value, lora.rank_step, gluon=True) if lora else None,
        *(b[i] if i < len(b) else None for i in range(MAX_FOLDED_SLICES)),
        work,
        STAGES=tile.stages,
        SCAN_WIDTH=tile.scan_width,
        K_MAJOR=w.is_row_major(),
        ACTIVATION=output.activation,
        LAYOUT=output.layout,
        B_BOX=lora.box if lora else None,
        registers=REGISTERS.value,
    )
