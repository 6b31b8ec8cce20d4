"""A linear layer with an FP8 or 4-bit weight: the segment GEMM on one segment, then the delta."""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from segment_gemm.kernels import gemm
from segment_gemm.kernels.common import pointers
from segment_gemm.kernels.common.intrinsics import pdl_wait_and_launch
from segment_gemm.runtime import calls
from segment_gemm.runtime.operands import Hint, Matrix, Operand, Vector, Word, matrix
from segment_gemm.runtime.program import Note, Program
from segment_gemm.scheduler import gemm as scheduler
from segment_gemm.scheduler.tiles import ceil_div

from . import launch

BIAS_COLUMNS = 1024  # for one CTA of `add_bias`


@triton.jit
def add_bias(y: Matrix, bias: Vector, N: tl.tensor, BLOCK: tl.constexpr, PDL: tl.constexpr) -> None:
    """The grid is (rows, column tiles)."""
    pdl_wait_and_launch(PDL)
    row, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    ptrs = y.ptr + row * y.stride_row + n.to(tl.int64) * y.stride_col
    term = tl.load(bias.ptr + n.to(tl.int64) * bias.stride, n < N, 0.0).to(tl.float32)
    total = tl.load(ptrs, n < N, 0.0).to(tl.float32) + term
    tl.store(ptrs, total.to(y.ptr.dtype.element_ty), n < N)


def linear(program: Program, call: calls.LoraLinear[Operand]) -> None:
    """It has no use for a caller's `h`."""
    if all(call.out.shape):
        program.form = Note("quantised", f"the weight is {call.format.name}, so no GEMM is fused")
        base_product(program, call)
        launch.add_delta(program, call.delta())


def base_product(program: Program, call: calls.LoraLinear[Operand]) -> None:
    """With its bias. In the batch-invariant mode it also takes unquantised weights."""
    base = _one_segment(program, call)
    choice = scheduler.choose(gemm.problem_of(base), program.device, program.path)
    program.announce("base GEMM", choice.reason, choice.tile)
    gemm.segment_gemm(program, base, choice.tile)
    if call.bias:
        launch_bias(program, call.out, call.bias)


def launch_bias(program: Program, y: Operand, bias: Operand) -> None:
    (rows, n), vector = y.shape, Vector(bias, Hint(*bias.strides))
    program.announce("bias", "the segment GEMM adds none")
    grid = rows, ceil_div(n, BIAS_COLUMNS)
    program.launch(add_bias, grid, matrix(y), vector, Hint(n), BLOCK=BIAS_COLUMNS)


def _one_segment(program: Program, call: calls.LoraLinear[Operand]) -> calls.SegmentGemm[Operand]:
    """Launches what the base product reads, and returns that product."""
    x, x_scale, weight = call.x_fp8 or call.x, call.x_scale, call.weight
    end = program.scratch(torch.int64, 1)
    program.announce("segment", "the GEMM reads where its one segment ends from the device")
    program.launch(pointers.write_words, (1,), end, (Word(x.shape[0]),), warps=1)
    if not weight.name:
        scales = weight.scales and weight.scales.at_least(weight.scales.ndim + 1)
        weight = replace(weight, values=pointers.as_bank([weight.values]), scales=scales)
        if scales and not call.x_fp8:
            x = program.scratch(torch.float8_e4m3fn, *x.shape)
            x_scale = program.scratch(torch.float32, x.shape[0], call.scales_per_row)
            program.announce("quantise", "an FP8 weight takes FP8 rows")
            gemm.quantize_fp8(program, call.quantize(x, x_scale))
    return calls.SegmentGemm(
        out=call.out,
        x=x,
        weights=weight,
        other_weights=[],
        offsets=end,
        indices=None,
        x_scale=x_scale,
        form="ends",
        count=1,
        column_major=True,
        fill=False,
        backend=call.backend,
        check=False,
    )
