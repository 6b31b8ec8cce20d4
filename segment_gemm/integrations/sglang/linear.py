"""SGLang's linear layers with LoRA, which all reach their adapters through one method.

SGLang packs the slices of A by each adapter's own rank. We have its pool space them by the largest
rank instead, which its own kernels would misread. So either all these layers are ours, or none is.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

from sglang.srt.distributed.utils import get_group_rank_size
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.lora import layers
from torch import Tensor

from ..engine.linear import Adapters, Use, warm_up
from ..engine.slots import store_rank_first
from .batch import Batch

SERVED = (
    layers.ColumnParallelLinearWithLoRA,
    layers.InklingQKVRLinearWithLoRA,
    layers.MergedColumnParallelLinearWithLoRA,
    layers.QKVParallelLinearWithLoRA,
    layers.ReplicatedLinearWithLoRA,
    layers.RowParallelLinearWithLoRA,
)


def why_not(linears: Sequence[Any]) -> str:
    for layer in linears:
        name = type(layer).__name__
        if type(layer) not in SERVED:
            return f"{name} has a forward of its own"
        if layer.lora_a.shape[1] != layer.lora_b.shape[2] * (len(layer.lora_offsets) - 1):
            return f"a {name} and its adapters have different numbers of slices"
    return ""


def is_fused(layer: Any) -> bool:
    """Whether its base product is a plain one, which `lora.linear` may then compute."""
    base, a = layer.base_layer, layer.lora_a
    return (
        type(base.quant_method) is UnquantizedLinearMethod
        and base.weight.shape == (layer.lora_offsets[-1], a.shape[-1])
        and base.weight.device == a.device  # an offloaded one is fetched for each call
        and all(each is None or each.dtype == a.dtype for each in (base.weight, base.bias))
    )


class Linear:
    """Views of one layer's slots, in SGLang's pool."""

    def __init__(self, name: str, layer: Any) -> None:
        a, b, base = layer.lora_a, layer.lora_b, layer.base_layer
        if not name.endswith("kv_b_proj"):  # MLA also reads that one's B by itself, head by head
            store_rank_first([b])
        widths = [end - start for start, end in pairwise(layer.lora_offsets)]
        factors = a.split(b.shape[2], 1), b.split(widths, 1)
        self.adapters = cache(lambda step: Adapters(step, *factors, step.ranks))
        self.base, self.fused, self.columns = base, is_fused(layer), sum(widths)
        # Only the first rank of a row-parallel layer adds the bias.
        by_rows = type(layer) is layers.RowParallelLinearWithLoRA
        first = not by_rows or get_group_rank_size(base.tp_group)[0] == 0
        self.adds_bias = first and not base.skip_bias_add

    def operands(self) -> tuple[Any, ...]:
        """Read at each call, since SGLang may replace them."""
        return (self.base.weight, self.base.bias if self.adds_bias else None) if self.fused else ()

    def __call__(self, x: Tensor, base_fn: Callable[[], Tensor], step: Any) -> Tensor:
        if step.idle:
            return base_fn()
        if self.fused:
            return self.adapters(step).linear(x, *self.operands())
        y = base_fn()  # Mamba's input projection has further columns, with no adapter
        self.adapters(step).add_delta(y[:, : self.columns], x)
        return y


def take_over(linears: dict[str, Any], manager: Any, batch: Batch) -> None:
    stock = manager.lora_backend.forward_with_base
    ours = {layer: Linear(name, layer) for name, layer in linears.items()}

    def forward_with_base(layer: Any, x: Tensor, base_fn: Any, *args: Any, **options: Any) -> Any:
        if layer not in ours:  # an embedding or the head: one slice, so the layouts agree
            return stock(layer, x, base_fn, *args, **options)
        y = ours[layer](x, base_fn, batch.step)
        return all_reduce(y) if (all_reduce := options.get("all_reduce")) else y

    warm_up([Use(each.adapters(batch.step), *each.operands()) for each in ours.values()])
    manager.lora_backend.forward_with_base = forward_with_base
    manager.lora_backend.uses_max_rank_spaced_lora_layout = True
    manager.memory_pool.max_rank_spaced_layout = True
