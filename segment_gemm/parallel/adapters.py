"""The check in each call that all ranks pass the same kind of adapters.

A rank describes its `lora` in one int64, its stamp, which travels inside the collectives that the
call makes anyway. So the check needs no host sync, and a CUDA graph replays it.
"""

from typing import Any

import torch
from torch import Tensor

from segment_gemm.moe import expert_lora
from segment_gemm.moe.expert_lora import ExpertLora
from segment_gemm.moe.layer import routed
from segment_gemm.runtime import checks

from .exchange import RoutedTokens
from .groups import GroupAxis

INVALID = 0  # the stamp of a rank that is going to raise
DISAGREEMENT = (
    "the ranks disagree on lora: all should pass a valid ExpertLora with the same number of slots, "
    "the same ranks and the same parts, or all should pass None; a rank whose own tokens have no "
    "adapter passes token_slots of -1"
)


class RankAdapters:
    """One call's `lora` on this rank.

    An error in it is kept until the collectives are done, since the other ranks wait in them.
    """

    def __init__(self, lora: ExpertLora | None, rows: Tensor) -> None:
        self.error: Exception | None = None
        try:
            self.lora, self.stamp = lora, _stamp(lora, rows)
        except (TypeError, ValueError) as error:
            self.lora, self.stamp, self.error = None, INVALID, error

    def tensors(self) -> list[Tensor]:
        return [] if self.lora is None else expert_lora.opened(self.lora).tensors()

    def slots_to_send(self, count: int) -> Tensor | None:
        """They travel as int32, where a large one must not wrap into the range."""
        if self.lora is None:
            return None
        slots = expert_lora.opened(self.lora).token_slots[:count]
        return slots if slots.dtype == torch.int32 else slots.clamp(-1, checks.MAX_SIZE)

    def run(self, layer: Any, tokens: RoutedTokens) -> Tensor:
        """This rank's part of the results. Tokens with no slots of their own are the call's."""
        lora = self.lora
        if lora is not None and tokens.slots is not None:
            lora = expert_lora.for_tokens(lora, tokens.slots)
        try:
            return routed(layer, tokens.rows, tokens.ids, tokens.weights, lora, layer.expert_map)
        except (TypeError, ValueError) as error:
            self.error, self.stamp = error, INVALID
            return tokens.rows.new_full(tokens.rows.shape, torch.nan)


def _stamp(lora: ExpertLora | None, rows: Tensor) -> int:
    """It leaves out the axes that ranks split."""
    facts: list[int] = []
    if lora is not None:
        own = expert_lora.opened(lora)
        expert_lora.check_token_slots(own.token_slots, rows)
        facts = [own.ranks is None, own.scales is None]
        facts += [a.shape[axis] for a in own.a for axis in (0, 2)]
    # Read as floats of any width, these bits are normal numbers, which a sum with zeros keeps.
    return hash(tuple(facts)) & 0x0FFF_0FFF_0FFF_0FFF | 0x2000_2000_2000_2000


def checked_sum(axis: GroupAxis, y: Tensor, stamp: int) -> tuple[Tensor, Tensor | bool]:
    """The sum of the ranks' `y`, and whether their stamps differ, in which case it is NaN."""
    if axis.size == 1:
        return y, False
    stamps = y.new_zeros(axis.size, dtype=torch.int64)
    stamps[axis.rank].fill_(stamp)
    header = stamps.view(y.dtype)
    message = torch.cat([header, y.flatten()])
    axis.sum_(message)
    differ = (message[: len(header)].view(torch.int64) != stamp).any()
    return torch.where(differ, torch.nan, message[len(header) :].view(y.shape)), differ
