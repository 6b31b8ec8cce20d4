"""Turns a linear layer with LoRA into launches, in the form that the scheduler picks."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from segment_gemm.kernels.common import pointers, tma
from segment_gemm.kernels.common.adapters import ranks_of
from segment_gemm.kernels.common.product import Product
from segment_gemm.runtime import calls
from segment_gemm.runtime.operands import Hint, Operand, Vector, bank, matrix
from segment_gemm.runtime.program import Note, Program
from segment_gemm.scheduler import concurrent as concurrent_scheduler
from segment_gemm.scheduler import linear as scheduler
from segment_gemm.scheduler import lora
from segment_gemm.scheduler.menus import GLUON_TILE
from segment_gemm.scheduler.tiles import ceil_div

from . import concurrent, fold, launch, quantized

SUM_COLUMNS = 1024  # for one CTA of `sum_base`
RESCALED_COLUMNS = 2048  # and of `fold.rescale`


def lora_linear(program: Program, call: calls.LoraLinear[Operand]) -> None:
    if call.weight.scales:
        return quantized.linear(program, call)
    weight, b = call.weight.values, [launch.stack(each) for each in call.lora.b]
    operands = scheduler.Operands(
        tma_reads_base=not (tma.why_not("x", call.x) or tma.why_not("weight", weight)),
        tma_reads_b=tma.takes_factors(b),
        tma_writes_y=not tma.why_not_stored("out", call.out),
    )
    problem, widths = launch.problem_of(program, call.delta()), [each.shape[1] for each in b]
    form, reason = scheduler.choose(problem, widths, operands, program.device, program.path)
    program.form = Note(form.name.lower(), reason)
    if form is scheduler.Form.CONCURRENT:
        _concurrent(program, call)
    elif form is scheduler.Form.FOLDED:
        _folded(program, call)
    else:
        _unfused(program, call)


def _unfused(program: Program, call: calls.LoraLinear[Operand]) -> None:
    weight_slot = call.weight.values.slot

    def base_product(tensors: Sequence[Tensor]) -> None:
        out, x, weight = tensors[call.out.slot], tensors[call.x.slot], tensors[weight_slot]
        if call.bias is None:
            torch.mm(x, weight.T, out=out)
        else:
            torch.addmm(tensors[call.bias.slot], x, weight.T, out=out)

    if not program.device.invariant:
        program.prologue = base_product
    elif all(call.out.shape):
        quantized.base_product(program, call)
    if call.h:
        launch.expand(program, call.delta().expand(call.h))
    else:
        launch.add_delta(program, call.delta())


def _concurrent(program: Program, call: calls.LoraLinear[Operand]) -> None:
    """It has no use for a caller's `h`: its own shrink costs little time."""
    delta = call.delta()
    problem = launch.problem_of(program, delta)
    choice = concurrent_scheduler.base(problem, program.device)
    tile, rows, n, k = choice.tile, problem.rows, problem.n, problem.k
    is_split = choice.splits > 1
    bias = None if program.device.invariant else call.bias  # the other form adds it afterwards too
    base = program.scratch(torch.float32, choice.splits * rows, n) if is_split else call.out
    weight = pointers.as_bank([call.weight.values])
    x_boxes = [tma.ragged(call.x, height, tile.k) if height else None for height in choice.heights]
    w_boxes = [tma.weights(weight, width, tile.k) if width else None for width in choice.widths]
    program.announce("base GEMM", "this tile is expected to be the fastest for these sizes", tile)
    program.launch(
        concurrent.base_product,
        (ceil_div(rows, tile.m) * ceil_div(n, tile.n), choice.splits),
        *x_boxes,
        *w_boxes,
        matrix(base),
        Vector(bias, Hint(bias.strides[0])) if bias else None,
        rows,
        Hint(n),
        k,
        ceil_div(k, choice.splits * tile.k) * tile.k,
        ROWS=tile.m,
        COLUMNS=tile.n,
        warps=tile.warps,
        stages=tile.stages,
        registers=choice.registers,
        early=not concurrent_scheduler.in_lockstep(problem, choice, program.device),
    )
    shrink = concurrent_scheduler.shrink(problem, choice, program.device)
    h = launch.launch_shrink(program, delta, shrink)
    if is_split:
        program.announce("sum", "the base GEMM splits K, for more CTAs")
        program.launch(
            concurrent.sum_base,
            (ceil_div(n, SUM_COLUMNS), rows),
            matrix(call.out),
            base,
            Hint(n),
            choice.splits,
            BLOCK=SUM_COLUMNS,
            SPLITS=concurrent_scheduler.MAX_BASE_SPLITS,
        )
    if call.bias and not bias:
        quantized.launch_bias(program, call.out, call.bias)
    launch.expand(program, delta.expand(h))


def _folded(program: Program, call: calls.LoraLinear[Operand]) -> None:
    from segment_gemm.kernels.hopper import kernel, work

    delta, own, late = call.delta(), call.lora, 0
    problem = launch.problem_of(program, delta)
    rows, rank = problem.rows, problem.rank
    view = launch.PlanView.of(call.lora, rows)
    lora_h = program.scratch(call.x.dtype, 1, problem.slices, rows, rank)
    counter = program.scratch(torch.int32, 1)
    if call.h:
        launch.add_splits(program, lora_h, counter, call.h)
    elif (choice := scheduler.folded_shrink(problem, program.device)).splits == 1:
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
        Product(call.out, call.x, pointers.as_bank([call.weight.values])),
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
