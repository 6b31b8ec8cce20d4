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

from segment_gemm import lora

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
        and all(each is None or each.dtype == a.dtype for each in (base.weight, base.bias))
    )


class Linear:
    """Views of one layer's slots, in SGLang's pool."""

    def __init__(self, name: str, layer: Any) -> None:
        a, b, base = layer.lora_a, layer.lora_b, layer.base_layer
        (slots, _, rank), self.fused = b.shape, is_fused(layer)
        # MLA also reads this projection's B by itself, head by head.
        rank_first = not name.endswith("kv_b_proj") and store_rank_first([b])
        widths = tuple(end - start for start, end in pairwise(layer.lora_offsets))
        self.factors, self.columns = (a.split(rank, 1), b.split(widths, 1)), sum(widths)
        # Only the first rank of a row-parallel layer adds the bias.
        by_rows = type(layer) is layers.RowParallelLinearWithLoRA
        first = not by_rows or get_group_rank_size(base.tp_group)[0] == 0
        self.adds_bias = self.fused and first and not base.skip_bias_add and base.bias is not None
        _warmup(
            a.shape[-1],
            widths,
            rank,
            a.dtype,
            num_slots=slots,
            ranks=True,
            scales=True,
            rank_first=rank_first,
            linear=self.fused,
            bias=self.adds_bias,
            device=a.device,
        )

    def __call__(self, base: Any, x: Tensor, base_fn: Callable[[], Tensor], step: Any) -> Tensor:
        if step.idle:
            return base_fn()
        (a, b), plan, ranks, scales = self.factors, step.plan, step.ranks, step.scales
        if self.fused:
            bias = base.bias if self.adds_bias else None
            return lora.linear(x, base.weight, a, b, plan, bias=bias, ranks=ranks, scales=scales)
        y = base_fn()  # Mamba's input projection has further columns, with no adapter
        lora.add_delta(y[:, : self.columns], x, a, b, plan, ranks=ranks, scales=scales)
        return y


_warmup = cache(lora.warmup)


def take_over(linears: dict[str, Any], manager: Any, batch: Batch) -> None:
    stock = manager.lora_backend.forward_with_base

    def forward_with_base(layer: Any, x: Tensor, base_fn: Any, *args: Any, **options: Any) -> Any:
        if type(layer) not in SERVED:  # an embedding or the head: one slice, so the layouts agree
            return stock(layer, x, base_fn, *args, **options)
        y = layer._segment_gemm(layer.base_layer, x, base_fn, batch.step)
        return all_reduce(y) if (all_reduce := options.get("all_reduce")) else y

    for name, layer in linears.items():
        layer._segment_gemm = Linear(name, layer)
    manager.lora_backend.forward_with_base = forward_with_base
    manager.lora_backend.uses_max_rank_spaced_lora_layout = True
    manager.memory_pool.max_rank_spaced_layout = True
