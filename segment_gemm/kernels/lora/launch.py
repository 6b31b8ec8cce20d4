"""Turns the LoRA calls into launches."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from segment_gemm.kernels.common import sorting
from segment_gemm.kernels.common.adapters import ranks_of, scales_of, strengths_of
from segment_gemm.runtime import calls
from segment_gemm.runtime.checks import format_of
from segment_gemm.runtime.operands import VECTOR, Hint, Matrix, Operand, bank, matrix
from segment_gemm.runtime.program import Note, Program
from segment_gemm.scheduler import Device
from segment_gemm.scheduler import lora as scheduler
from segment_gemm.scheduler.tiles import Tile, ceil_div, max_tiles, power_of_two

from . import fold
from .crowds import CROWD_ROWS, find_crowds
from .expand import LoraH
from .expand import expand as expand_kernel
from .expand_by_rank import expand_by_rank
from .expand_streamed import expand_streamed
from .shrink import ShrinkWork, sum_splits
from .shrink import shrink as shrink_kernel

MAX_CTAS = 65535  # on a grid's second or third axis; the kernels stride over what is left
ADDED_ROWS = 32  # for one CTA of `fold.add_splits`

ShrinkCall = calls.LoraShrink[Operand] | calls.LoraAddDelta[Operand]


class PlanView(NamedTuple):
    """A plan's buffer, seen from a call of `rows` rows."""

    buffer: Operand
    capacity: int
    slots: int
    rows: int

    @classmethod
    def of(cls, lora: calls.LinearAdapters[Operand], rows: int) -> "PlanView":
        return cls(lora.plan, lora.capacity, lora.slots, rows)

    @property
    def layout(self) -> scheduler.PlanLayout:
        return scheduler.layout(self.capacity, self.slots)

    @property
    def row_slots(self) -> Operand:
        """Each row's slot, or -1."""
        return self.buffer.narrow(0, *self.layout.slots)

    @property
    def folded_slots(self) -> Operand:
        """The same, but -1 for the crowded rows."""
        has_crowds = scheduler.has_crowds(self.capacity, self.slots)
        return self.buffer.narrow(0, *self.layout.folded) if has_crowds else self.row_slots

    @property
    def crowded(self) -> Operand:
        """The buffer of a plan of only those."""
        return self.buffer.narrow(0, *self.layout.crowded)

    @property
    def order(self) -> Operand:
        return self.buffer.narrow(0, *self.layout.order)

    @property
    def strengths(self) -> Operand | None:
        span = self.layout.strengths
        return self.buffer.narrow(0, *span) if self.buffer.shape[0] > span.start else None

    def table(self, height: int) -> Operand:
        return self.buffer.narrow(0, *self.layout.tables[height])

    def row_ctas(self, height: int) -> int:
        """How many CTAs to spread the row tiles over."""
        return min(max_tiles(self.rows, self.slots, height), MAX_CTAS)


def _sort(program: Program, view: PlanView, token_slots: Operand) -> None:
    tables = [sorting.TileTable(view.table(height), height) for height in scheduler.HEIGHTS]
    keys = sorting.keys_of(token_slots, view.slots)
    sorting.sort(program, keys, view.order, view.row_slots, tables, places=False)


def plan(program: Program, call: calls.LoraPlan[Operand]) -> None:
    view = PlanView(call.plan, call.capacity, call.slots, call.capacity)
    _sort(program, view, call.token_slots)
    if scheduler.has_crowds(call.capacity, call.slots):
        crowded = program.scratch(torch.int32, call.capacity)
        grid = (ceil_div(call.capacity, CROWD_ROWS.value),)
        program.launch(find_crowds, grid, crowded, view.folded_slots, view.row_slots, view.rows)
        _sort(program, view._replace(buffer=view.crowded), crowded)


def lora_h_of(h: Operand) -> LoraH:
    """`h` is [slices, T, R], or its partial sums [splits, slices, T, R]."""
    splits, stride_split = (h.shape[0], h.strides[0]) if h.ndim == 4 else (1, 0)
    stride_slice, stride_row, stride_rank = h.strides[-3:]
    # The outer strides grow with the rows, so they are specialised on only where that cannot show.
    outer = Hint if stride_row % VECTOR == 0 else lambda stride: stride
    return LoraH(
        h, outer(stride_split), outer(stride_slice), Hint(stride_row), Hint(stride_rank), splits
    )


def stack(weights: Operand) -> Operand:
    """Without the unit axis of vLLM's [slots, 1, rows, columns]."""
    shape, strides = weights.shape, weights.strides
    return replace(weights, shape=(shape[0], *shape[-2:]), strides=(strides[0], *strides[-2:]))


def _is_rank_first(program: Program, b: list[Operand]) -> bool:
    """Whether B is stored as a server's padded slots should be."""
    if not b or any(each.strides[-2] != 1 for each in b):
        return False
    return scheduler.keeps_rank_first(b[0].shape[-1], format_of(b[0].dtype), program.device)


def problem_of(program: Program, call: ShrinkCall) -> scheduler.LoraProblem:
    rows, k = call.x.shape
    n = call.y.shape[1] if isinstance(call, calls.LoraAddDelta) else 0
    a, slots, rank_first = call.lora.a, call.lora.slots, _is_rank_first(program, call.lora.b)
    format = format_of(call.x.dtype)
    return scheduler.LoraProblem(rows, slots, a[0].shape[-2], len(a), k, n, format, rank_first)


def shrink_groups(a: list[Operand]) -> list[range]:
    """The slices of each launch. One tile can span those whose strides agree."""
    if all(weights.strides[-1] == a[0].strides[-1] for weights in a):
        return [range(len(a))]
    return [range(i, i + 1) for i in range(len(a))]


def shrink_constants(program: Program, tile: Tile, a: list[Operand]) -> dict[str, Any]:
    return {
        "BLOCK_M": tile.m,
        "BLOCK_N": tile.n,
        "BLOCK_K": tile.k,
        "SWAP_AB": tile.swap_ab,
        "K_SLICES": tile.k_slices,
        "GRAIN": VECTOR if a[0].shape[-2] % VECTOR == 0 else 1,
        "ALIGNED": all(weights.is_vectorizable() for weights in a),
        "PRECISION": program.precision(a[0].dtype),
    }


def launch_shrink(
    program: Program,
    call: ShrinkCall,
    choice: scheduler.ShrinkChoice,
    partial: Operand | None = None,
    counter: Operand | None = None,
) -> Operand:
    """Returns the partial sums, which are in scratch unless `partial` is given."""
    (rows, k), rank, tile = call.x.shape, call.lora.a[0].shape[-2], choice.tile
    view = PlanView.of(call.lora, rows)
    if partial is None:
        partial = program.scratch(torch.float32, choice.splits, len(call.lora.a), rows, rank)
    row_ctas = min(choice.row_ctas or MAX_CTAS, view.row_ctas(tile.m))
    program.announce("shrink", choice.reason, tile)
    for slices in shrink_groups(call.lora.a):
        a = [stack(call.lora.a[i]) for i in slices]
        work = ShrinkWork(
            partial_ptr=partial.narrow(1, slices.start, len(slices)),
            x=matrix(call.x),
            a=tuple(map(bank, a)),
            expert_strides=None,
            table=view.table(tile.m),
            order_ptr=view.order,
            ranks=ranks_of(call.lora.ranks, slices.start),
            strengths=strengths_of(view.strengths),
            T=rows,
            K=Hint(k),
            R=Hint(rank),
            steps=scheduler.split_steps(choice, k, program.device),
            planes=len(call.lora.a),
        )
        program.launch(
            shrink_kernel,
            (choice.columns, choice.splits, row_ctas),
            work,
            counter,
            **shrink_constants(program, tile, a),
            EVICT_X_FIRST=tile.stages == 1,
            CONCURRENT=choice.concurrent,
            warps=tile.warps,
            stages=tile.stages,
            registers=choice.registers,
        )
    return partial


def shrink(program: Program, call: calls.LoraShrink[Operand]) -> None:
    h, problem = call.out, problem_of(program, call)
    choice = scheduler.shrink(problem, program.device)
    partial = launch_shrink(program, call, choice, h if call.split else None)
    if not call.split:
        stride_slice, stride_row, stride_rank = h.strides
        program.launch(
            sum_splits,
            (ceil_div(problem.rows, 16), ceil_div(problem.rank, 32), problem.slices),
            Matrix(h, stride_row, stride_rank),
            stride_slice,
            partial,
            PlanView.of(call.lora, problem.rows).row_slots,
            ranks_of(call.lora.ranks),
            problem.rows,
            problem.rank,
            partial.shape[0],
            int(call.fill),
            BLOCK_M=16,
            BLOCK_R=32,
        )


def add_splits(program: Program, lora_h: Operand, counter: Operand | None, h: Operand) -> None:
    slices, rows, rank = h.shape[-3:]
    program.announce("sum", "shrink leaves partial sums, and the next kernel reads h whole")
    program.launch(
        fold.add_splits,
        (ceil_div(rows, ADDED_ROWS), slices),
        lora_h,
        counter,
        lora_h_of(h),
        rows,
        Hint(rank),
        BLOCK_M=ADDED_ROWS,
        BLOCK_R=power_of_two(16, rank, 32),
    )


def expand(
    program: Program,
    call: calls.LoraExpand[Operand],
    rule: Callable[[scheduler.LoraProblem, Device], scheduler.ExpandChoice] | None = None,
) -> None:
    (rows, n), rank, lora, dtype = call.y.shape, call.h.shape[-1], call.lora, call.lora.b[0].dtype
    problem = scheduler.LoraProblem(rows, lora.slots, rank, len(lora.b), 0, n, format_of(dtype))
    only_ranks = bool(lora.ranks and not (lora.scales or lora.affine))
    problem = problem._replace(rank_first=_is_rank_first(program, lora.b), only_ranks=only_ranks)
    choice = (rule or scheduler.expand)(problem, program.device)
    if call.h.ndim == 4 and scheduler.sums_first(choice, call.h.shape[0], program.device):
        add_splits(program, h := program.scratch(dtype, *call.h.shape[1:]), None, call.h)
        call = replace(call, h=h)
    tile, view = choice.tile, PlanView.of(call.lora, rows)
    widths = [weights.shape[-2] for weights in call.lora.b]
    grid: tuple[int, ...] = sum(ceil_div(width, tile.n) for width in widths), view.row_ctas(tile.m)
    kernel, constants = expand_by_rank, dict[str, Any](BLOCK_R=tile.k)
    if not choice.by_rank:
        grid = (min(grid[1] * grid[0], tile.per_sm * program.device.sms),)
    if choice.streamed:
        kernel, depths = expand_streamed, (tile.k // 16).bit_length()
        rank_first = not all(each.is_row_major() for each in lora.b)
        constants = {"DEPTHS": depths, "STAGES": tile.stages, "RANK_FIRST": rank_first}
    elif not choice.by_rank:
        kernel, precision = expand_kernel, program.precision(dtype)
        constants |= {"SWAP_AB": tile.swap_ab, "DEEP": rank > tile.k, "PRECISION": precision}
    program.announce("expand", choice.reason, tile)
    program.launch(
        kernel,
        grid,
        matrix(call.y),
        lora_h_of(call.h),
        tuple(bank(stack(weights)) for weights in call.lora.b),
        tuple(map(Hint, widths)),
        tuple(map(bank, call.lora.affine)) or None,
        view.table(tile.m),
        view.order,
        ranks_of(call.lora.ranks),
        scales_of(call.lora.scales),
        rows,
        Hint(rank),
        BLOCK_M=tile.m,
        BLOCK_N=tile.n,
        SPLITS=min(choice.unrolled_splits, scheduler.MAX_SPLITS if call.h.ndim == 4 else 1),
        ACCUMULATE=call.accumulate,
        WAIT_FIRST=not program.launches,
        **constants,
        warps=tile.warps,
        registers=choice.registers,
    )


def add_delta(program: Program, call: calls.LoraAddDelta[Operand]) -> None:
    program.form = program.form or Note("delta", "the base layer's product is already in y")
    choice = scheduler.shrink(problem_of(program, call), program.device)
    expand(program, call.expand(launch_shrink(program, call, choice)))
