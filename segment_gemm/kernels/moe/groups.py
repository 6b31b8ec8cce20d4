"""Finds the groups of pairs that share an expert and a slot, and launches `between` on them."""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from segment_gemm.kernels.common import packing, sorting
from segment_gemm.kernels.common.adapters import NO_MORE, ranks_of, scales_of, strengths_of
from segment_gemm.kernels.common.fusions import Epilogue
from segment_gemm.kernels.common.intrinsics import pdl_wait_and_launch
from segment_gemm.kernels.common.packing import COORDINATES
from segment_gemm.kernels.common.sorting import Keys, bucket_of
from segment_gemm.runtime import calls
from segment_gemm.runtime.checks import format_of
from segment_gemm.runtime.operands import Hint, Operand, matrix
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler import moe as scheduler
from segment_gemm.scheduler.lora import LoraProblem
from segment_gemm.scheduler.tiles import ceil_div, max_tiles

from .between import Factor, Work, adapt_groups

WINDOW = tl.constexpr(128)  # sorted pairs, among which one CTA finds the groups
# The up GEMM's result is stored before the gate, so it needs a dtype with the range of fp32.
DTYPE = torch.bfloat16


@triton.jit
def list_groups(
    table: tl.tensor,
    order_ptr: tl.tensor,
    places_ptr: tl.tensor,
    experts: Keys,
    slots: Keys,
    BLOCK_M: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Sorts each expert's pairs by slot too, within one WINDOW of places, and lists its groups.

    A group's row of `table` is (start, end, expert, slot). The header's tickets count them.
    """
    pdl_wait_and_launch(PDL)
    i, kinds = tl.arange(0, WINDOW), slots.buckets + 1
    at = tl.program_id(0) * WINDOW + i
    # Nothing wrote the end of `order`, if some pairs have no expert.
    pairs = tl.load(order_ptr + at, at < experts.count, 0)
    pairs = tl.minimum(tl.maximum(pairs, 0), experts.count - 1)
    keys = bucket_of(experts, pairs) * kinds + bucket_of(slots, pairs // experts.width) + 1
    keys = tl.where(tl.load(places_ptr + pairs) == at, keys, NO_MORE)
    both = tl.sort(keys.to(tl.int64) << 32 | pairs)
    keys, pairs = (both >> 32).to(tl.int32), both.to(tl.int32)
    tl.store(order_ptr + at, pairs, keys < NO_MORE)
    tl.store(places_ptr + pairs, at, keys < NO_MORE)
    starts = tl.where(keys != tl.gather(keys, tl.maximum(i - 1, 0), 0), i, 0)
    nth = (i - tl.associative_scan(starts, 0, _larger)) % BLOCK_M
    after = tl.where(i < WINDOW - 1, tl.gather(keys, (i + 1) % WINDOW, 0), -1)
    ends = (((nth == BLOCK_M - 1) | (keys != after)) & (keys < NO_MORE)).to(tl.int32)
    rows = tl.atomic_add(table + 1, tl.sum(ends), sem="relaxed") + tl.cumsum(ends, 0)
    fields = at - nth, at + 1, keys // kinds, keys % kinds - 1
    for field in tl.static_range(COORDINATES):
        tl.store(table + rows * COORDINATES + field, fields[field], ends != 0)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


def _factor(stack: Operand, rank_axis: int) -> Factor:
    by_slot, by_expert = stack.strides[0], stack.strides[1] * (stack.shape[1] > 1)
    steps = by_slot, by_expert, stack.strides[rank_axis], stack.strides[5 - rank_axis]
    return Factor(stack, *map(Hint, (*steps, stack.shape[rank_axis])))


class Between(NamedTuple):
    """The two launches, with the scratch that they read and write."""

    choice: scheduler.Groups
    x: Operand
    gate_up: Operand
    activations: Operand
    deltas: Operand
    table: sorting.TileTable  # the sort clears its tickets
    most_groups: int
    adapters: calls.Adapters[Operand]
    epilogue: Epilogue
    gate: calls.Gate

    @classmethod
    def of(
        cls,
        program: Program,
        call: calls.FusedExperts[Operand],
        up: calls.Project[Operand],
        epilogue: Epilogue,
    ) -> "Between | None":
        """For the tokens of `up`, unless the GEMMs are to apply their adapters."""
        if call.lora is None or up.lora is None or up.x.dtype != DTYPE:
            return None
        (count, hidden, inner), pairs, a = call.w2.shape, up.out.shape[0], call.lora.a
        slots, rank, dtype = a[0].shape[0], max(each.shape[2] for each in a), up.x.dtype
        sizes, rank_first = (pairs, slots, rank, len(a)), not call.lora.b[-1].is_row_major()
        problem = LoraProblem(*sizes, hidden, inner, format_of(dtype), rank_first=rank_first)
        if not all(each.is_vectorizable() for each in a):  # one tile reads two of them
            return None
        if (choice := scheduler.groups(problem, count, call.format, program.device)) is None:
            return None
        runs = (count + ceil_div(pairs, WINDOW.value)) * (slots + 1)  # of one expert and one slot
        most = max_tiles(pairs, runs, choice.tile.m)
        return cls(
            choice,
            up.x,
            gate_up=program.scratch(dtype, pairs, call.w13.shape[1]),
            activations=up.out,
            deltas=program.scratch(dtype, pairs, hidden),
            table=sorting.TileTable(packing.new_table(program, most), choice.tile.m),
            most_groups=most,
            adapters=replace(call.lora, token_slots=up.lora.token_slots),
            epilogue=epilogue,
            gate=call.gate,
        )

    def list_groups(self, program: Program, keys: Keys, order: Operand, places: Operand) -> None:
        slots = sorting.keys_of(self.adapters.slots, self.adapters.a[0].shape[0])
        program.announce("group", "it finds the pairs that share an expert and an adapter")
        grid, args = (ceil_div(keys.count, WINDOW.value),), (order, places, keys, slots)
        program.launch(list_groups, grid, self.table.ptr, *args, BLOCK_M=self.table.height)

    def launch(self, program: Program, order: Operand) -> None:
        own, choice, tile = self.adapters, self.choice, self.choice.tile
        work = Work(
            matrix(self.x),
            matrix(self.gate_up),
            matrix(self.activations),
            matrix(self.deltas),
            a=tuple(_factor(a, rank_axis=2) for a in own.a),
            b=tuple(_factor(b, rank_axis=3) for b in own.b),
            ranks=ranks_of(own.ranks),
            scales=scales_of(own.scales),
            strengths=strengths_of(own.strength_bits),
            epilogue=self.epilogue,
            hidden=Hint(self.x.shape[1]),
            inner=Hint(self.activations.shape[1]),
        )
        why = "a CTA streams one adapter's factors for the few pairs that share it and an expert"
        program.announce("adapters and gate", why, tile)
        program.launch(
            adapt_groups,
            (self.most_groups,),
            work,
            self.table.ptr,
            order,
            BLOCK_M=tile.m,
            DEPTHS=((max(a.shape[2] for a in own.a) - 1) // 16).bit_length() + 1,
            STEP=tile.n * tile.k,
            STAGES=tile.stages,
            RANK_FIRST=tuple(not b.is_row_major() for b in own.b),
            ACTIVATION=self.gate.activation,
            LAYOUT=self.gate.layout,
            FAST=program.device.cuda and self.x.dtype == torch.bfloat16,
            warps=tile.warps,
            stages=tile.stages,
            registers=choice.registers,
        )
