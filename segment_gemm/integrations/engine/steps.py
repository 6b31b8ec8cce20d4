"""Each step's adapters, as our kernels take them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from segment_gemm import lora
from segment_gemm.runtime.devices import is_batch_invariant


class Steps:
    """One of these serves all the LoRA layers that see the same tokens, at fixed addresses.

    When no token has an adapter it is `idle`, and the layers launch only their base kernels. The
    engine captures separate CUDA graphs for that case. It is not idle before its first step, since
    a vision tower is captured then, in graphs that must serve every batch. Nor is it ever in the
    batch-invariant mode, where a row must meet the same kernels whatever the others have.
    """

    def __init__(self, token_slots: Tensor, num_slots: int) -> None:
        self.token_slots, self.idle = token_slots.fill_(-1), False
        self.plan = lora.plan(token_slots, num_slots)

    def begin(self, token_ids: Sequence[int], slot_ids: list[int | None]) -> None:
        """From the id of each token's adapter, with 0 or less for none, and of each slot's."""
        ids = np.fromiter(token_ids, np.int64, len(token_ids))
        present, places = np.unique(ids, return_inverse=True)
        slots = [slot_ids.index(each) if each > 0 else -1 for each in present.tolist()]
        self.idle = all(slot < 0 for slot in slots) and not is_batch_invariant()
        self.fill(np.array(slots, np.int32)[places])

    def fill(self, token_slots: np.ndarray) -> None:
        """From each token's slot, with -1 for none."""
        # A graph pads the batch, and its further rows must not keep an earlier step's adapters.
        held, tokens = self.token_slots, len(token_slots)
        padded = torch.full(held.shape, -1, dtype=held.dtype, device="cpu", pin_memory=held.is_cuda)
        padded.numpy()[:tokens] = token_slots
        held.copy_(padded, non_blocking=True)
        lora.plan(held[:tokens], self.plan.num_slots, out=self.plan)


class RankedSteps(Steps):
    """With each slot's rank, for an engine whose own table moves, or may be unaligned."""

    def __init__(self, capacity: int, slots: int, device: torch.device) -> None:
        super().__init__(torch.empty(capacity, dtype=torch.int32, device=device), slots)
        self.ranks, self._held = self.token_slots.new_zeros(slots), (b"", [0] * slots)

    def hold(self, token_slots: np.ndarray, ranks: list[int]) -> None:
        """Nothing is launched for a step that has the adapters of the one before."""
        if (new := (token_slots.tobytes(), [*ranks])) != self._held:
            own = self.ranks
            staged = torch.tensor(ranks, dtype=own.dtype, device="cpu", pin_memory=own.is_cuda)
            own.copy_(staged, non_blocking=True)
            self.fill(token_slots)
            self._held = new
