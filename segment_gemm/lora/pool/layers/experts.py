"""The pool's layers for a mixture of experts: the stacked experts, and their router."""

from typing import Any

import torch
from torch import nn

from segment_gemm.lora.model.patches import AtLogits
from segment_gemm.lora.model.targets import Target
from segment_gemm.lora.pool.selection.batch import Batch
from segment_gemm.lora.pool.slots.memory import Memory
from segment_gemm.moe import hf_experts
from segment_gemm.moe.expert_lora import ExpertLora, with_strengths
from segment_gemm.runtime import devices, torch_compat
from segment_gemm.runtime.checks import format_of
from segment_gemm.scheduler.lora import keeps_rank_first

from .linear import Factors, Layer, Linear


class Experts(Layer):
    """A pre-hook that hands the slots to the back end, whose GEMMs add them."""

    def __init__(
        self, target: Target, dtype: torch.dtype, memory: Memory, batch: Batch, rank: int
    ) -> None:
        super().__init__(target, dtype, memory, batch)
        rows = self.row, memory.reserve_row()
        self.rows = frozenset(rows)
        self.projections = []
        rank_first = keeps_rank_first(rank, format_of(dtype), devices.facts(memory.device))
        for weight, row in zip(hf_experts.weights(target.module), rows, strict=True):
            experts, outputs, inputs = weight.shape
            a = memory.reserve((experts, rank, inputs), dtype)
            b = memory.reserve((experts, outputs, rank), dtype, transposed=rank_first)
            self.projections.append(Factors(row, a, b))

    def bind(self, memory: Memory) -> None:
        rows = slice(self.row, self.row + len(self.projections))
        self.ranks, self.scales = memory.ranks[rows], memory.scales[rows]
        self._factors = [cell.tensor for each in self.projections for cell in (each.a, each.b)]
        for tensor in (*self._factors, self.ranks, self.scales):
            torch_compat.mark_static_address(tensor)

    def factors(self) -> list[Factors]:
        return self.projections

    def hook(self) -> Any:
        return self.target.module.register_forward_pre_hook(self.before, with_kwargs=True)

    def before(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        batch, target = self.batch, self.target
        if self.idle():
            return None
        if (why := hf_experts.why_not(module)) is not None:
            raise ValueError(f"{target.path} cannot take adapters: {why}")
        down: Any = module.down_proj
        if down.device != batch.device or not (
            hf_experts.is_quantized(module) or down.dtype == self.dtype
        ):
            raise ValueError(
                f"{target.path} is {getattr(down, 'dtype', 'packed')} on {down.device}, but the "
                f"pool is {self.dtype} on {batch.device}; attach after moving the model"
            )
        x = args[0] if args else kwargs["hidden_states"]
        if not x.numel():
            return None
        tokens = self.tokens_of(x)
        lora = ExpertLora(tokens.slots, *self._factors, ranks=self.ranks, scales=self.scales)
        return args, {**kwargs, "lora": with_strengths(lora, tokens.choices)}


class Router(Linear):
    """Its delta is added to the logits, before the router picks experts."""

    def hook(self) -> AtLogits:
        return AtLogits(self.target.path, self.target.module, self, self.idle)
