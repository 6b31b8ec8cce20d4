"""Turns a linear layer with LoRA into launches, in the form that the scheduler picks."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from segment_gemm.kernels.common import packing, pointers, tma
from segment_gemm.kernels.common.product import Product
from segment_gemm.runtime import calls
from segment_gemm.runtime.operands import Hint, Operand, Vector, matrix
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler import linear as scheduler
from segment_gemm.scheduler.menus import GLUON_TILE
from segment_gemm.scheduler.tiles import ceil_div, power_of_two

from . import concurrent, fold, launch

SUM_COLUMNS = 1024  # for one CTA of `sum_base`


def lora_linear(program: Program, call: calls.LoraLinear[Operand]) -> None:
    operands = scheduler.Operands(
        tma_reads_base=not (tma.why_not("x", call.x) or tma.why_not("weight", call.weight)),
        tma_reads_b=not any(tma.why_not("b", launch.stack(b), whole_chunks=True) for b in call.b),
        tma_writes_y=not tma.why_not_stored("out", call.out),
        a_strides_agree=launch.strides_agree(call.a),
        affine=bool(call.affine),
    )
    problem, widths = launch.problem_of(call.delta()), [b.shape[-2] for b in call.b]
    form = scheduler.form(problem, widths, operands, program.device, program.path)
    if form is scheduler.Form.CONCURRENT:
        _concurrent(program, call)
    elif form is scheduler.Form.FOLDED:
        _folded(program, call)
    else:
        _unfused(program, call)


def _unfused(program: Program, call: calls.LoraLinear[Operand]) -> None:
    def base_product(tensors: Sequence[Tensor]) -> None:
        out, x, weight = tensors[call.out.slot], tensors[call.x.slot], tensors[call.weight.slot]
        if call.bias is None:
            torch.mm(x, weight.T, out=out)
        else:
            torch.addmm(tensors[call.bias.slot], x, weight.T, out=out)

    program.prologue = base_product
    launch.add_delta(program, call.delta())


def _concurrent(program: Program, call: calls.LoraLinear[Operand]) -> None:
    """It has no use for a caller's `h`: its own shrink costs no time."""
    delta = call.delta()
    problem = launch.problem_of(delta)
    choice = scheduler.concurrent(problem, program.device)
    tile, rows, n = choice.tile, problem.rows, problem.n
    h = program.scratch(torch.float32, choice.shrink.splits, problem.slices, rows, problem.rank)
    is_split = choice.splits > 1
    base = program.scratch(torch.float32, choice.splits * rows, n) if is_split else call.out
    shrink = launch.describe_shrink(program, delta, h, choice.shrink, range(problem.slices))
    program.launch(
        concurrent.products,
        (math.prod(shrink.grid) + choice.splits * ceil_div(n, tile.n),),
        tma.ragged(call.x, tile.m, tile.k),
        tma.weights(pointers.as_bank([call.weight]), tile.n, tile.k),
        matrix(base),
        Vector(call.bias, Hint(call.bias.strides[0])) if call.bias else None,
        Hint(n),
        ceil_div(problem.k, choice.splits * tile.k) * tile.k,
        shrink.work,
        shrink.grid,
        **shrink.constants,
        BASE_SWAP_AB=tile.swap_ab,
        warps=tile.warps,
        stages=tile.stages,
    )
    if is_split:
        program.launch(
            concurrent.sum_base,
            (ceil_div(n, SUM_COLUMNS), rows),
            matrix(call.out),
            base,
            Hint(n),
            choice.splits,
            BLOCK=SUM_COLUMNS,
            SPLITS=scheduler.MAX_BASE_SPLITS,
        )
    launch.expand(program, delta.expand(h))


def prepare_fold(
    program: Program,
    lora_h: Operand,
    marks: Operand,
    h: Operand,
    view: launch.PlanView,
    ranks: Operand | None,
    scales: Operand | None,
) -> Operand:
    """Fills `lora_h` and `marks`, and returns the base GEMM's tile table."""
    table, rank = packing.new_table(program, marks.shape[0]), lora_h.shape[1]
    program.launch(
        fold.fold,
        marks.shape,
        lora_h,
        marks,
        table,
        launch.lora_h_of(h),
        view.row_slots,
        launch.ranks_of(ranks),
        launch.scales_of(scales),
        view.rows,
        Hint(rank),
        BLOCK_R=power_of_two(16, rank, 32),
        warps=8,
        registers=128,
    )
    return table


def _folded(program: Program, call: calls.LoraLinear[Operand]) -> None:
    from segment_gemm.kernels.hopper import kernel, lora_steps

    delta = call.delta()
    problem = launch.problem_of(delta)._replace(n=0)  # y does not exist yet, so L2 cannot hold it
    view = launch.PlanView(call.plan, call.capacity, call.slots, problem.rows)
    h = call.h or launch.launch_shrink(program, delta, problem)
    lora_h = program.scratch(call.x.dtype, problem.slices * problem.rows, problem.rank)
    marks = program.scratch(torch.int32, ceil_div(problem.rows, GLUON_TILE.m), problem.slices)
    table = prepare_fold(program, lora_h, marks, h, view, call.ranks, call.scales)
    b = [launch.stack(weights) for weights in call.b]
    starts = accumulate(weights.shape[1] for weights in b[:-1])
    folded = lora_steps.Folded(marks, view.row_slots, later_starts=tuple(starts))
    kernel.launch(
        program,
        Product(call.out, call.x, pointers.as_bank([call.weight])),
        table,
        GLUON_TILE,
        lora=kernel.LoraOperands(lora_h, b, lora_steps.Lora(columns=None, folded=folded)),
        output=kernel.Output(bias=Vector(call.bias, call.bias.strides[0]) if call.bias else None),
    )
    launch.expand(program, delta.expand(h), folded=marks)
