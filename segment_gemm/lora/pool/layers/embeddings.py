"""The pool's layers for the input and the output embedding, whose rows an adapter may replace."""

import torch
from torch import Tensor

from segment_gemm.gemm.linear import linear
from segment_gemm.lora.delta import expand
from segment_gemm.lora.model.targets import Target
from segment_gemm.lora.pool.selection.batch import Batch
from segment_gemm.lora.pool.selection.forward import TokenAdapters
from segment_gemm.lora.pool.slots.memory import Memory

from .linear import Factors, Head, Layer, Linear
from .token_rows import TokenRows


class Embedding(Layer):
    def __init__(
        self,
        target: Target,
        dtype: torch.dtype,
        memory: Memory,
        batch: Batch,
        rank: int,
        saved_tokens: int,
    ) -> None:
        super().__init__(target, dtype, memory, batch)
        self.a_cell = memory.reserve((target.inputs, rank), dtype)  # A transposed: a row per token
        self.b_cell = memory.reserve((target.outputs, rank), dtype)
        count = min(saved_tokens, target.inputs)
        self.replaced = TokenRows(target, dtype, memory, count, target.outputs)
        self.rows |= self.replaced.rows

    def bind(self, memory: Memory) -> None:
        super().bind(memory)
        self.a, self.b = self.a_cell.tensor, [self.b_cell.tensor]
        self.replaced.bind(memory)
        self._starts = torch.arange(memory.slots, device=memory.device) * self.target.inputs

    def factors(self) -> list[Factors]:
        return [Factors(self.row, self.a_cell, self.b_cell, rank_axis=-1)]

    def token_shape(self, x: Tensor) -> torch.Size:
        return x.shape

    def add(self, y: Tensor, x: Tensor, tokens: TokenAdapters, capturing: bool) -> None:
        if self.target.module.num_embeddings != self.target.inputs:
            raise ValueError(
                f"{self.target.path} was resized after attach, and its slots were not; detach the "
                "pool, and attach a new one"
            )
        ids, selection, replaced = x.reshape(-1), self.batch.selection, self.replaced
        if capturing or replaced.slot_row in selection.active:
            # With a vocabulary between one slot's ids and the next's, one search serves them all.
            known = (replaced.ids + self._starts[:, None]).flatten()
            wanted, values = ids + self._starts[tokens.slots], replaced.values.flatten(0, 1)
            _replace_rows(y, wanted, known, values, _of_tokens(replaced.slot_ranks, tokens) > 0)
        for table in replaced.tables(selection, capturing):
            chosen = _of_tokens(replaced.numbers, tokens) == table.number
            _replace_rows(y, ids.long().contiguous(), table.index[0], table.values, chosen)
        if capturing or self.row in selection.active:
            h = self.a[tokens.slots, ids]  # slot -1 reads the last one, which is not used
            h = h * tokens.strengths[:, None]
            expand(y, h[None], self.b, tokens.plan, ranks=self.ranks, scales=self.scales)

    def adapted(self) -> Tensor:
        return super().adapted() | self.replaced.adapted()


class OutputEmbedding(Linear):
    """A head that has a row for each token."""

    def __init__(
        self,
        target: Target,
        dtype: torch.dtype,
        memory: Memory,
        batch: Batch,
        rank: int,
        saved_tokens: int,
    ) -> None:
        super().__init__(target, dtype, memory, batch, rank)
        count = min(saved_tokens, target.outputs)
        self.replaced = TokenRows(target, dtype, memory, count, target.inputs)
        self.rows |= self.replaced.rows

    def bind(self, memory: Memory) -> None:
        super().bind(memory)
        self.replaced.bind(memory)

    def add(self, y: Tensor, x: Tensor, tokens: TokenAdapters, capturing: bool) -> None:
        selection, replaced, slots = self.batch.selection, self.replaced, tokens.slots
        if capturing or replaced.slot_row in selection.active:
            h, ranks = self.flat(x)[None], replaced.slot_ranks
            scores = y.new_zeros(len(y), replaced.ids.shape[1])
            expand(scores, h, [replaced.values], tokens.plan, ranks=ranks, accumulate=False)
            scores = scores.gather(1, replaced.places[slots])
            self._replace_logits(y, replaced.ids[slots], scores, _of_tokens(ranks, tokens) > 0)
        for table in replaced.tables(selection, capturing):
            ids, places = table.index
            scores = linear(self.flat(x), table.values)[:, places].to(y.dtype)
            chosen = _of_tokens(replaced.numbers, tokens) == table.number
            self._replace_logits(y, ids.expand(len(y), -1), scores, chosen)
        super().add(y, x, tokens, capturing)

    def _replace_logits(self, y: Tensor, ids: Tensor, scores: Tensor, chosen: Tensor) -> None:
        if isinstance(bias := getattr(self.target.module, "bias", None), Tensor):
            scores = scores + bias.detach()[ids].to(y.dtype)
        y.scatter_(1, ids, torch.where(chosen[:, None], scores, y.gather(1, ids)))

    def adapted(self) -> Tensor:
        return super().adapted() | self.replaced.adapted()


class SavedOutputEmbedding(OutputEmbedding, Head):
    """One that an adapter may also replace whole."""


def _of_tokens(by_slot: Tensor, tokens: TokenAdapters) -> Tensor:
    """Each token's entry in a row of the rank table, or 0 for a token with no adapter."""
    return by_slot[tokens.slots] * (tokens.slots >= 0)


def _replace_rows(y: Tensor, ids: Tensor, known: Tensor, values: Tensor, chosen: Tensor) -> None:
    """For the chosen tokens whose id is in `known`, which is sorted and has a row of `values`."""
    places = torch.searchsorted(known, ids).clamp(max=len(known) - 1)
    y.copy_(torch.where((chosen & (known[places] == ids))[:, None], values[places], y))
