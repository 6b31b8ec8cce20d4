"""The adapters on one projection of the experts, as the launcher hands them to the kernels."""

import math
from typing import NamedTuple

import torch

from segment_gemm.kernels.common import packing, sorting, tma
from segment_gemm.kernels.common.adapters import ranks_of, scales_of, strengths_of
from segment_gemm.kernels.lora import launch
from segment_gemm.kernels.lora.shrink import ShrinkWork
from segment_gemm.runtime import calls
from segment_gemm.runtime.checks import format_of
from segment_gemm.runtime.operands import VECTOR, Hint, Operand, bank, matrix
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler import moe as scheduler
from segment_gemm.scheduler.linear import folds_slices
from segment_gemm.scheduler.lora import LoraProblem
from segment_gemm.scheduler.tiles import Tile, ceil_div, max_tiles

from . import adapters as kernels

CLEARED_RANKS = 32  # of h, past an adapter's own: the most that a stage of the Gluon kernel holds


def _expert_strides(factors: list[Operand]) -> tuple[Hint, ...]:
    return tuple(Hint(each.strides[1] if each.shape[1] > 1 else 0) for each in factors)


def _is_dense(b: Operand) -> bool:
    """Whether a prefetch can take any rows of it, or of either half, as whole vectors."""
    stored = b.as_stored()
    halves_align = b.is_row_major() or b.shape[2] % (2 * VECTOR) == 0
    return halves_align and stored.is_vectorizable() and stored.strides[2] == stored.shape[3]


class ProjectionLora(NamedTuple):
    adapters: calls.Adapters[Operand]
    x: Operand  # never quantised
    h: Operand  # [slices * pairs, R]
    row_slots: Operand
    choice: scheduler.ExpertShrinkChoice
    table: sorting.TileTable | None  # of shrink's tiles, for the sort to fill

    @classmethod
    def of(
        cls, program: Program, call: calls.Project[Operand], x: Operand
    ) -> "ProjectionLora | None":
        if (adapters := call.lora) is None:
            return None
        (slots, _, rank, k), slices = adapters.a[0].shape, len(adapters.a)
        pairs, experts = math.prod(call.topk_ids.shape), call.w.shape[0]
        problem = LoraProblem(pairs, slots, rank, slices, k, 0, format_of(x.dtype))
        choice, table = scheduler.shrink(problem, experts, call.format, program.device), None
        if not choice.by_pair:
            tiles = max_tiles(pairs, experts, choice.tile.m)
            table = sorting.TileTable(packing.new_table(program, tiles), choice.tile.m)
        h = program.scratch(x.dtype, slices * pairs, rank)
        return cls(adapters, x, h, program.scratch(torch.int32, pairs), choice, table)

    @property
    def rank(self) -> int:
        return self.h.shape[1]

    @property
    def slots(self) -> int:
        return self.adapters.a[0].shape[0]

    @property
    def ends_at_rank(self) -> bool:
        """Whether the Gluon kernel's loads of B can. It then needs zeros in h past the rank."""
        return self.adapters.ranks is not None and all(map(tma.as_rank_rows, self.adapters.b))

    def suits_gluon(self, layout: str) -> bool:
        b = self.adapters.b
        if not tma.takes_factors(b):
            return False
        widths = [each.shape[2] for each in b]
        return (len(b) == 1 or layout != "interleaved") and folds_slices(widths, self.rank)

    def delta(self) -> kernels.Delta:
        own = self.adapters
        same_order = own.b[0].is_row_major() == own.b[-1].is_row_major()
        return kernels.Delta(
            self.h,
            self.row_slots,
            tuple(bank(launch.stack(b)) for b in own.b),
            _expert_strides(own.b),
            ranks_of(own.ranks),
            scales_of(own.scales),
            rows=self.row_slots.shape[0],
            R=Hint(self.rank),
            dense=int(same_order and all(map(_is_dense, own.b))),
            rank_first=int(not own.b[0].is_row_major()),
        )

    def shrink(
        self,
        program: Program,
        keys: sorting.Keys,
        order: Operand | None,
        places: Operand | None,
        share: int | None,
        gemm: Tile,
    ) -> None:
        own, pairs, k = self.adapters, keys.count, self.x.shape[1]
        slots, choice, tile = self.slots, self.choice, self.choice.tile
        tiles = pairs if choice.by_pair else max_tiles(pairs, keys.buckets, tile.m)
        program.announce("shrink", choice.reason, tile)
        for slices in launch.shrink_groups(own.a):
            a = [own.a[i] for i in slices]
            work = ShrinkWork(
                partial_ptr=self.h.narrow(0, slices.start * pairs, pairs),
                x=matrix(self.x),
                a=tuple(bank(launch.stack(each)) for each in a),
                expert_strides=_expert_strides(a),
                table=self.table.ptr if self.table else None,
                order_ptr=order,
                ranks=ranks_of(own.ranks, slices.start),
                strengths=strengths_of(own.strength_bits),
                T=pairs,
                K=Hint(k),
                R=Hint(self.rank),
                steps=ceil_div(k, tile.k * tile.k_slices),
                planes=len(own.a),
            )
            program.launch(
                kernels.shrink,
                (tiles * choice.lanes * choice.columns,),
                work,
                self.row_slots,
                kernels.Pairs(keys, sorting.keys_of(own.slots, slots), places, share),
                choice.columns,
                choice.lanes,
                **launch.shrink_constants(program, tile, a),
                CLEARED=CLEARED_RANKS if gemm.kernel == "gluon" and self.ends_at_rank else 0,
                AT_ONCE=choice.at_once,
                warps=tile.warps,
                stages=tile.stages,
                registers=choice.registers,
            )
