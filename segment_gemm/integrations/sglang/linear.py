"""SGLang's linear layers with LoRA, which all reach their adapters through one method.

SGLang packs the slices of A by each adapter's own rank. We have its pool space them by the largest
rank instead, which its own kernels would misread. So either all these layers are ours, or none is.
"""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from sglang.srt.distributed.utils import get_group_rank_size
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.lora import layers
from torch import Tensor

from segment_gemm.scheduler.formats import SCALE_BLOCK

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
FP8_METHODS = "Fp8LinearMethod CompressedTensorsW8A8Fp8 W8A8Fp8LinearMethod ModelOptFp8LinearMethod"


def why_not(linears: Sequence[Any]) -> str:
    for layer in linears:
        name = type(layer).__name__
        if type(layer) not in SERVED:
            return f"{name} has a forward of its own"
        if layer.lora_a.shape[1] != layer.lora_b.shape[2] * (len(layer.lora_offsets) - 1):
            return f"a {name} and its adapters have different numbers of slices"
    return ""


def _weight_of(base: Any) -> tuple[Any, Any]:
    """Its weight, [N, K], and any scales, if `lora.linear` can read them as they are."""
    method = getattr(base, "scheme", None) or base.quant_method
    if type(method) is UnquantizedLinearMethod:
        return base.weight, None
    if type(method).__name__ not in FP8_METHODS.split() or base.weight.dtype != torch.float8_e4m3fn:
        return None, None  # Marlin repacks even these
    scale = base.weight_scale_inv if hasattr(base, "weight_scale_inv") else base.weight_scale
    if block := getattr(method, "weight_block_size", None):
        return base.weight if [*block] == [SCALE_BLOCK] * 2 else None, scale
    return base.weight.t(), scale.view((-1, 1) if scale.numel() > 1 else ())


def is_fused(layer: Any) -> bool:
    """Whether `lora.linear` may compute its base product too."""
    (weight, scale), bias, a = _weight_of(layer.base_layer), layer.base_layer.bias, layer.lora_a
    return (
        weight is not None
        and weight.shape == (layer.lora_offsets[-1], a.shape[-1])
        and weight.device == a.device  # an offloaded one is fetched for each call
        and (weight.dtype == a.dtype if scale is None else scale.dtype == torch.float32)
        and (bias is None or bias.dtype == a.dtype)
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
        self.base, self.fused = base, is_fused(layer)
        # Only the first rank of a row-parallel layer adds the bias.
        by_rows = type(layer) is layers.RowParallelLinearWithLoRA
        first = not by_rows or get_group_rank_size(base.tp_group)[0] == 0
        self.adds_bias = first and not base.skip_bias_add

    def use(self, step: Any) -> Use:
        """It asks the layer for its weight each time, since SGLang may replace that."""
        weight, scale = _weight_of(self.base) if self.fused else (None, None)
        bias = self.base.bias if self.adds_bias else None
        return Use(self.adapters(step), weight, bias, w_scale=scale)


def take_over(linears: dict[str, Any], manager: Any, batch: Batch) -> None:
    stock = manager.lora_backend.forward_with_base
    ours = {layer: Linear(name, layer) for name, layer in linears.items()}

    def forward_with_base(layer: Any, x: Tensor, base_fn: Any, *args: Any, **options: Any) -> Any:
        if layer not in ours:  # an embedding or the head: one slice, so the layouts agree
            return stock(layer, x, base_fn, *args, **options)
        y = base_fn() if batch.step.idle else ours[layer].use(batch.step).run(x, base_fn)
        return all_reduce(y) if (all_reduce := options.get("all_reduce")) else y

    warm_up([each.use(batch.step) for each in ours.values()])
    manager.lora_backend.forward_with_base = forward_with_base
    manager.lora_backend.uses_max_rank_spaced_lora_layout = True
    manager.memory_pool.max_rank_spaced_layout = True
