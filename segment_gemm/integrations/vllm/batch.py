"""vLLM's LoRA wrapper, and the ranks of its slots."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from segment_gemm import lora

from ..engine.steps import Steps
from .compat import LoRAConfig, PunicaWrapperGPU, layers


class Batch(PunicaWrapperGPU, Steps):
    def __init__(self, max_tokens: int, max_batches: int, device: Any, **kwargs: Any) -> None:
        PunicaWrapperGPU.__init__(self, max_tokens, max_batches, device, **kwargs)
        self._inherited = vars(self).keys() - {"max_loras"}
        self._put_away: dict[str, Any] = {}
        self._last_step: Callable[[], None] = lambda: None
        # vLLM's own buffer, since under expert parallelism it sends that along with the tokens.
        Steps.__init__(self, self.token_mapping_meta.token_lora_mapping, self.max_loras)
        self.expert_ranks: dict[int, Tensor] = {}  # by the id of a layer's MoELoRAContext

    def put_away_metadata(self) -> None:
        """Stops filling vLLM's own metadata, which costs a sync and a loop over the tokens.

        A model may still call any inherited method, or read any attribute. So the attributes are
        taken off the object, and the first that is asked for brings them all back for good.
        """
        self._put_away |= {n: self.__dict__.pop(n) for n in self._inherited & vars(self).keys()}

    def __getattr__(self, name: str) -> Any:
        if name == "_put_away" or not self._bring_back(name):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self, name)

    @torch.compiler.assume_constant_result  # so that tracing runs it, and does not record it
    def _bring_back(self, name: str) -> bool:
        if name not in self._put_away:
            return False
        self.__dict__.update(self._put_away)
        self._put_away = {}
        self._last_step()
        return True

    def update_metadata(
        self, mapping: Any, lora_index_to_id: list[int | None], *args: Any, **kwargs: Any
    ) -> None:
        stock = super().update_metadata
        self._last_step = partial(stock, mapping, list(lora_index_to_id), *args, **kwargs)
        if not self._put_away:
            self._last_step()
        self.begin(mapping.index_mapping, lora_index_to_id)

    def add_expand(
        self,
        y: Tensor,
        x: Tensor,
        lora_b_stacked: tuple[Tensor, ...],
        output_slices: tuple[int, ...],
        offset_start: int = 0,
        add_inputs: bool = True,
        **options: Any,
    ) -> None:
        """A model may call this with the B of a layer of ours, which vLLM's kernel cannot read if
        we store it with the rank first."""
        if (b := lora_b_stacked)[0].is_contiguous():
            return super().add_expand(y, x, b, output_slices, offset_start, add_inputs, **options)
        columns = y.view(-1, y.shape[-1]).narrow(1, offset_start, sum(output_slices))
        lora.expand(columns, x, b, self.plan, accumulate=add_inputs)


def why_not() -> str:
    """Tries a small step, in which vLLM's metadata and ours should agree."""
    batch = Batch(4, max_batches=4, device="cpu", lora_config=LoRAConfig(max_loras=2))
    batch.update_metadata(layers.LoRAMapping((7, 7, 0, 3), (7, 0, 3)), [3, 7], 3, 1)
    same = batch.token_lora_indices.tolist() == batch.token_slots.tolist()
    return "" if same else "the LoRA wrapper gives tokens their slots in another way"


def track_ranks(layer: Any) -> Tensor:
    """Each slot's rank in a LoRA layer that is still empty, kept current as vLLM loads adapters.

    vLLM pads an adapter with zeros, so the largest rank among a layer's projections serves all.
    """
    ranks = torch.zeros(layer.punica_wrapper.max_loras, dtype=torch.int32, device=layer.device)
    set_lora, reset_lora = layer.set_lora, layer.reset_lora

    def set_and_track(index: int, lora_a: Tensor | Sequence[Tensor | None], lora_b: Any) -> None:
        set_lora(index, lora_a, lora_b)
        factors = [lora_a] if isinstance(lora_a, Tensor) else lora_a
        ranks[index].fill_(max((a.shape[-2] for a in factors if a is not None), default=0))

    def reset_and_track(index: int) -> None:
        reset_lora(index)
        ranks[index].zero_()

    layer.set_lora, layer.reset_lora = set_and_track, reset_and_track
    return ranks
