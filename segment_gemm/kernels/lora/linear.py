"""Turns a linear layer with LoRA into launches, in the form that the scheduler picks."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from segment_gemm.kernels.common import split_sums, tma
from segment_gemm.kernels.common.adapters import ranks_of
from segment_gemm.runtime import calls
from segment_gemm.runtime.operands import Hint, Operand, Vector, bank, matrix
from segment_gemm.runtime.program import Note, Program
from segment_gemm.scheduler import concurrent as concurrent_scheduler
from segment_gemm.scheduler import linear as scheduler
from segment_gemm.scheduler import lora
from segment_gemm.scheduler.menus import GLUON_TILE
from segment_gemm.scheduler.tiles import ceil_div

from . import concurrent, fold, launch, quantized

RESCALED_COLUMNS = 2048  # for one CTA of `fold.rescale`


def lora_linear(program: Program, call: calls.LoraLinear[Operand]) -> None:
    if not all(call.out.shape):
        return
    b, device, path = [launch.stack(each) for each in call.lora.b], program.device, program.path
    operands = scheduler.Operands(
        tma_reads_base=quantized.tma_reads(call),
        tma_reads_b=tma.takes_factors(b),
        tma_writes_y=not tma.why_not_stored("out", call.out),
    )
    problem, widths = launch.problem_of(program, call.delta()), [each.shape[1] for each in b]
    if call.weight.scales:
        format, blocks = call.format, call.scales_per_row > 1
        choice = scheduler.choose_quantized(problem, format, blocks, widths, operands, device, path)
    else:
        choice = scheduler.choose(problem, widths, operands, device, path)
    program.form = Note(choice.form.name.lower(), choice.reason)
    _FORMS[choice.form](program, quantized.with_fp8_rows(program, call))


def _unfused(program: Program, call: calls.LoraLinear[Operand]) -> None:
    weight_slot = call.weight.values.slot

    def base_product(tensors: Sequence[Tensor]) -> None:
        out, x, weight = tensors[call.out.slot], tensors[call.x.slot], tensors[weight_slot]
        if call.bias is None:
            torch.mm(x, weight.T, out=out)
        else:
            torch.addmm(tensors[call.bias.slot], x, weight.T, out=out)

    delta, h = call.delta(), call.h
    if call.weight.scales and not h:  # first, so that expand finds y still in L2
        h = launch.launch_shrink(program, delta, _first_shrink(program, delta))
    if call.weight.scales or program.device.invariant:
        quantized.base_product(program, call)
    else:
        program.prologue = base_product
    if h:
        launch.expand(program, delta.expand(h))
    else:
        launch.add_delta(program, delta)


def _first_shrink(program: Program, delta: calls.LoraAddDelta[Operand]) -> lora.ShrinkChoice:
    """Ahead of a quantised GEMM. It needs nothing from a kernel that is still quantising x."""
    choice = scheduler.shrink_first(launch.problem_of(program, delta), program.device)
    return choice._replace(concurrent=bool(program.launches))


def _concurrent(program: Program, call: calls.LoraLinear[Operand]) -> None:
    """It has no use for a caller's `h`: its own shrink costs little time."""
    delta, device = call.delta(), program.device
    problem = launch.problem_of(program, delta)
    if call.weight.scales:
        choice = scheduler.quantized_base(problem, call.format, device)
    else:
        choice = concurrent_scheduler.base(problem, device)
    reason = "this tile is expected to be the fastest for these sizes"
    program.announce("base GEMM", reason, choice.tile)
    if call.weight.scales:
        partial = quantized.split_product(program, call, choice)
    else:  # the invariant mode's other form adds the bias afterwards, so this one must too
        own = replace(call, bias=None) if device.invariant else call
        early = not concurrent_scheduler.in_lockstep(problem, choice, device)
        partial = concurrent.launch(program, own, choice, early)
    h = launch.launch_shrink(program, delta, concurrent_scheduler.shrink(problem, choice, device))
    split_sums.launch(program, call.out, partial, choice.splits)
    if call.bias and device.invariant:
        quantized.launch_bias(program, call.out, call.bias)
    launch.expand(program, delta.expand(h))


def _folded(program: Program, call: calls.LoraLinear[Operand]) -> None:
    from segment_gemm.kernels.hopper import kernel, work

    delta, own, late = call.delta(), call.lora, 0
    problem = launch.problem_of(program, delta)
    rows, rank = problem.rows, problem.rank
    view = launch.PlanView.of(call.lora, rows)
    product = quantized.product_of(program, call)
    lora_h = program.scratch(call.x.dtype, 1, problem.slices, rows, rank)
    counter = program.scratch(torch.int32, 1)
    if call.weight.scales:
        choice = _first_shrink(program, delta)
    else:
        choice = scheduler.folded_shrink(problem, program.device)
    if call.h:
        launch.add_splits(program, lora_h, counter, call.h)
    elif choice.splits == 1:
        launch.launch_shrink(program, delta, choice, lora_h, counter)
        late = choice.row_ctas
    else:
        launch.add_splits(program, lora_h, counter, launch.launch_shrink(program, delta, choice))
    stacked = replace(lora_h, shape=(problem.slices * rows, rank), strides=(rank, 1))
    b = [_by_expert(weights) for weights in own.b]
    program.announce(
        "base GEMM and expand", "only this kernel can add h @ B.T to a tile", GLUON_TILE
    )
    kernel.launch(
        program,
        product,
        work.Dense(rows, late, counter),
        GLUON_TILE,
        lora=kernel.LoraOperands(stacked, b, view.folded_slots, own.ranks, own.scales),
        output=kernel.Output(bias=Vector(call.bias, call.bias.strides[0]) if call.bias else None),
    )
    if lora.has_crowds(own.capacity, own.slots):
        crowded = replace(own, plan=view.crowded, affine=[])
        launch.expand(program, replace(delta, lora=crowded).expand(lora_h), lora.expand_of_crowds)
    if own.affine:
        rescale(program, call.out, own.affine, view, own.ranks, rank)


_FORMS = {
    scheduler.Form.CONCURRENT: _concurrent,
    scheduler.Form.FOLDED: _folded,
    scheduler.Form.UNFUSED: _unfused,
}


def _by_expert(b: Operand) -> Operand:
    """As [slots, 1, outputs, R]: to the Gluon kernel a linear layer is a single expert."""
    (slots, *sizes), (stride, *strides) = launch.stack(b).shape, launch.stack(b).strides
    return replace(b, shape=(slots, 1, *sizes), strides=(stride, stride, *strides))


def rescale(
    program: Program,
    y: Operand,
    affine: list[Operand],
    view: launch.PlanView,
    ranks: Operand | None,
    max_rank: int,
) -> None:
    widths, height = [terms.shape[-1] for terms in affine], lora.HEIGHTS[-1]
    program.announce("affine", "the folded GEMM does not apply gains and biases")
    program.launch(
        fold.rescale,
        (sum(ceil_div(width, RESCALED_COLUMNS) for width in widths), view.row_ctas(height)),
        matrix(y),
        tuple(map(bank, affine)),
        tuple(map(Hint, widths)),
        view.table(height),
        view.order,
        ranks_of(ranks),
        view.rows,
        Hint(max_rank),
        BLOCK_M=height,
        BLOCK_N=64,
        SPAN=RESCALED_COLUMNS,
    )
