"""The base product of a linear layer whose weight may be FP8 or 4-bit."""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from segment_gemm.kernels import gemm
from segment_gemm.kernels.common import pointers, tma
from segment_gemm.kernels.common.intrinsics import pdl_wait_and_launch
from segment_gemm.kernels.common.product import Product, packed_problem
from segment_gemm.kernels.common.scales import scales_of
from segment_gemm.runtime import calls
from segment_gemm.runtime.operands import Hint, Matrix, Operand, Vector, Word, matrix
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler import gemm as scheduler
from segment_gemm.scheduler.concurrent import Base
from segment_gemm.scheduler.tiles import ceil_div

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


def tma_reads(call: calls.LoraLinear[Operand]) -> bool:
    """Whether it can address the operands of the base product."""
    if call.weight.name:
        no_load = packed_problem(call.out, call.x, call.weight, 1).no_tma_load
        return not (no_load or tma.why_not("x", call.x))
    x = call.x_fp8 or call.x
    if call.weight.scales and not call.x_fp8:
        x = Operand.dense(x.slot, torch.float8_e4m3fn, *x.shape)
    return not (tma.why_not("x", x) or tma.why_not("weight", call.weight.values))


def with_fp8_rows(program: Program, call: calls.LoraLinear[Operand]) -> calls.LoraLinear[Operand]:
    """Quantises x, if the weight is FP8 and the caller has not done so."""
    if call.x_fp8 or not (call.weight.scales and call.format.scaled):
        return call
    x = program.scratch(torch.float8_e4m3fn, *call.x.shape)
    x_scale = program.scratch(torch.float32, x.shape[0], call.scales_per_row)
    program.announce("quantise", "an FP8 weight takes FP8 rows")
    gemm.quantize_fp8(program, call.quantize(x, x_scale))
    return replace(call, x_fp8=x, x_scale=x_scale)


def _bank(weight: calls.Weights[Operand]) -> calls.Weights[Operand]:
    if weight.name:
        return weight
    scales = weight.scales and weight.scales.at_least(weight.scales.ndim + 1)
    return replace(weight, values=pointers.as_bank([weight.values]), scales=scales)


def product_of(program: Program, call: calls.LoraLinear[Operand]) -> Product:
    """Of a 16-bit or an FP8 weight."""
    bank = _bank(call.weight)
    scales = scales_of(program, call.x_scale, bank.scales, bank.values) if bank.scales else None
    return Product(call.out, call.x_fp8 or call.x, bank.values, scales)


def split_product(program: Program, call: calls.LoraLinear[Operand], choice: Base) -> Operand:
    """Returns the partial sums, if K is split."""
    from segment_gemm.kernels.hopper.split_k import kernel

    x, weights = call.x_fp8 or call.x, _bank(call.weight)
    scales = None if weights.name else product_of(program, call).scales
    return kernel.launch(program, call.out, x, weights, choice, scales, bias=call.bias)


def base_product(program: Program, call: calls.LoraLinear[Operand]) -> None:
    """The segment GEMM on one segment, and then the bias."""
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
    end = program.scratch(torch.int64, 1)
    program.announce("segment", "the GEMM reads where its one segment ends from the device")
    program.launch(pointers.write_words, (1,), end, (Word(call.x.shape[0]),), warps=1)
    return calls.SegmentGemm(
        out=call.out,
        x=call.x_fp8 or call.x,
        weights=_bank(call.weight),
        other_weights=[],
        offsets=end,
        indices=None,
        x_scale=call.x_scale,
        form="ends",
        count=1,
        column_major=True,
        fill=False,
        backend=call.backend,
        check=False,
    )
