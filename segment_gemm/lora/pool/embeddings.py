"""The pool's layer for a token embedding."""

import torch
from torch import Tensor

from segment_gemm.lora.delta import expand
from segment_gemm.lora.model.targets import Target

from .batch import Batch
from .forward import Tokens
from .layers import Factors, Layer
from .memory import Memory


class Embedding(Layer):
    def __init__(
        self, target: Target, dtype: torch.dtype, memory: Memory, batch: Batch, rank: int
    ) -> None:
        super().__init__(target, dtype, memory, batch)
        self.a_cell = memory.reserve((target.inputs, rank), dtype)  # A transposed: a row per token
        self.b_cell = memory.reserve((target.outputs, rank), dtype)

    def bind(self, memory: Memory) -> None:
        super().bind(memory)
        self.a, self.b = self.a_cell.tensor, [self.b_cell.tensor]

    def factors(self) -> list[Factors]:
        return [Factors(self.row, self.a_cell, self.b_cell, rank_axis=-1)]

    def token_shape(self, x: Tensor) -> torch.Size:
        return x.shape

    def add(self, y: Tensor, x: Tensor, tokens: Tokens, capturing: bool) -> None:
        h = self.a[tokens.slots, x.reshape(-1)]  # slot -1 reads the last one, which is not used
        h = h * tokens.strengths[:, None]
        expand(y, h[None], self.b, tokens.plan, ranks=self.ranks, scales=self.scales)
