"""vLLM's 4-bit linear layers. vLLM allocates and loads their weights, and we repack them.

Only one of us can repack a layer, and vLLM does so before it adds LoRA. So we take the layers that
are likely to get LoRA, and one that does not still runs, as a plain GEMM.
"""

import pkgutil
from functools import cache, partialmethod
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs

from segment_gemm.gemm import SegmentGEMMWrapper
from segment_gemm.weights.packed import PackedWeights

from ..engine.hooks import tried
from . import compat
from .formats import LINEAR, LINEAR_METHODS, VllmMethod, path_of, why_not_settings

_gemm = SegmentGEMMWrapper()


class PackedMethod(compat.LinearMethodBase):
    """Takes the place of vLLM's method once a layer is loaded."""

    packed: PackedWeights

    def __init__(self, row: VllmMethod) -> None:
        self.row = row

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("vLLM's own method has created the weights")

    def process_weights_after_loading(self, layer: Any) -> None:
        """Runs again after each reload, which must keep the addresses that captured graphs read."""
        loaded = self.row.repack(layer)
        if not hasattr(self, "packed"):
            self.packed = PackedWeights(loaded.shape, loaded.encoding, "meta")
        for name, tensor in loaded.named_buffers():
            if self.packed.get_buffer(name).is_meta:
                self.packed.register_buffer(name, nn.Parameter(tensor, False))
            # As the layer's own parameters, which vLLM puts back after a reload that skips it.
            self.packed.get_buffer(name).data.copy_(tensor)
            setattr(layer, f"packed_{name}", self.packed.get_buffer(name))

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        rows, n = x.reshape(-1, x.shape[-1]), self.packed.shape[1]
        lengths = x.new_full((1,), rows.shape[0], dtype=torch.int32)
        y = _gemm.run(rows, self.packed, 1, True, x.new_empty(rows.shape[0], n), lengths)
        return (y if bias is None else y + bias).view(*x.shape[:-1], n)


def _why_not(layer: Any, row: VllmMethod, owner: Any) -> str:
    settings, name = compat.get_current_vllm_config(), layer.prefix.rpartition(".")[2]
    names = {name, *layer.quant_config.packed_modules_mapping.get(name, ())}
    if not (lora := settings.lora_config) or names.isdisjoint(lora.target_modules or names):
        return "target_modules does not name them"
    kernels = settings.kernel_config
    why = row.why_not(owner) or why_not_settings(
        layer,
        VLLM_LORA_ENABLE_DUAL_STREAM=envs.VLLM_LORA_ENABLE_DUAL_STREAM,
        linear_backend=kernels.linear_backend != "auto" or kernels.linear_backend_per_quant,
    )
    n, k = layer.output_size_per_partition, layer.input_size_per_partition
    if why := why or row.why_not_groups(owner, k):
        return why
    trial = nn.Module()
    for name, parameter in layer.named_parameters():
        setattr(trial, name, nn.Parameter(torch.empty_like(parameter.data, device="meta"), False))
    return row.why_not_layout(trial, {"": (1, n, k)})


def _process(method: Any, stock: Any, layer: Any) -> None:
    owner = getattr(layer, "scheme", method)
    row = LINEAR.get(path_of(type(owner)))
    # A subclass of the method, or another around it, may do anything with the weights.
    known = path_of(type(method)) in LINEAR_METHODS and layer.quant_method is method
    first_load = not hasattr(layer, "_segment_gemm_why_not")
    if row and known and first_load and compat.has_plain_forward(layer):
        layer._segment_gemm_why_not = tried(_why_not, layer, row, owner)
        if not layer._segment_gemm_why_not:
            layer.quant_method = PackedMethod(row)
            return layer.quant_method.process_weights_after_loading(layer)
    return stock(method, layer)


@cache
def install() -> None:
    for cls in map(pkgutil.resolve_name, LINEAR_METHODS):
        stock = cls.process_weights_after_loading
        cls.process_weights_after_loading = partialmethod(_process, stock)
