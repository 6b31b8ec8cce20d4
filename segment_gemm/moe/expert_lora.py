"""The layout of LoRA adapters on experts, and the memory that holds a pool's slots in it.

All slots form one wide adapter of C columns, and each token keeps only its own slot's columns. Rank
index j of slot s is column (j // 16 * slots + s) * 16 + j % 16, so low ranks fill the first columns
and the kernels stop at the last one in use. The scale is folded into B, and unused entries are
zero.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from segment_gemm.scheduler.moe import LORA_GRANULE
from segment_gemm.scheduler.tiles import ceil_div

UP, DOWN = 0, 1  # the projections


class ExpertAdapters(NamedTuple):
    """One batch's adapters, for `run_experts`. Every entry of the factors must be finite."""

    token_slots: Tensor  # [T]; -1 for no adapter
    num_slots: int
    columns: Tensor  # int32 [2]: how many are in use, for the up and for the down projection
    a13: Tensor  # [E, C, H]
    b13: Tensor  # [E, rows of w13, C]
    a2: Tensor  # [E, C, I]
    b2: Tensor  # [E, H, C]

    def tensors(self) -> list[Tensor]:
        """As the operator takes them."""
        return [self.token_slots, self.columns, self.a13, self.b13, self.a2, self.b2]


class Factors(NamedTuple):
    """Of one projection."""

    a: Tensor  # [E, rank, inputs]
    b: Tensor  # [E, outputs, rank]

    @property
    def rank(self) -> int:
        return self.a.shape[1]


class ExpertSlots:
    """The slots of one module of experts. `shapes` has [E, outputs, inputs] for each projection."""

    def __init__(
        self, slots: int, shapes: Sequence[Sequence[int]], max_rank: int, dtype: torch.dtype
    ) -> None:
        self._slots, self._shapes, self._dtype = slots, shapes, dtype
        self._granules = ceil_div(max_rank, LORA_GRANULE)  # in a slot
        self._factors: list[Factors] = []

    def allocate(self, device: torch.device) -> None:
        width = self._granules * self._slots * LORA_GRANULE
        self._factors = [
            Factors(
                a=torch.zeros(experts, width, inputs, dtype=self._dtype, device=device),
                b=torch.zeros(experts, outputs, width, dtype=self._dtype, device=device),
            )
            for experts, outputs, inputs in self._shapes
        ]

    @property
    def nbytes(self) -> int:
        return sum(factors.a.nbytes + factors.b.nbytes for factors in self._factors)

    def write(self, slot: int, projection: int, given: Factors | None) -> None:
        """Zeroes the rest of the slot, which is read whenever another slot has a higher rank."""
        own = self._factors[projection]
        for axis, wide, values in ((1, own.a, given and given.a), (2, own.b, given and given.b)):
            by_slot = wide.unflatten(axis, (self._granules, self._slots, LORA_GRANULE))
            granules = by_slot.select(axis + 1, slot).zero_()
            if isinstance(values, Tensor):
                parts = values.to(wide.device, non_blocking=True).split(LORA_GRANULE, axis)
                for nth, part in enumerate(parts):
                    granules.select(axis, nth).narrow(axis, 0, part.shape[axis]).copy_(part)

    def columns_in_use(self, ranks: Iterable[tuple[int, int]]) -> int:
        """How far into a projection's columns these (slot, rank) reach."""
        last_granules = ((ceil_div(rank, LORA_GRANULE) - 1) * self._slots + s for s, rank in ranks)
        return (max(last_granules, default=-1) + 1) * LORA_GRANULE

    def select(self, token_slots: Tensor, columns: Tensor) -> ExpertAdapters:
        return ExpertAdapters(
            token_slots, self._slots, columns, *self._factors[UP], *self._factors[DOWN]
        )
