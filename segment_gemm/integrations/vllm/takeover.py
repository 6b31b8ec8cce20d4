"""Goes through a loaded model, takes the layers that we serve, and compiles their kernels."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import nn
from vllm.lora.layers import BaseLayerWithLoRA, FusedMoEWithLoRA
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.model_executor.layers.fused_moe import RoutedExperts

from . import experts, linear
from .switch import SWITCH


def take_over(models: Sequence[nn.Module], parts: tuple[str, ...]) -> str:
    """Returns the line for the log."""
    modules: list[Any] = list(nn.ModuleList(models).modules())
    lora_layers: list[Any] = [each for each in modules if isinstance(each, BaseLayerWithLoRA)]
    around = {
        each.base_layer.routed_experts: each
        for each in lora_layers
        if isinstance(each, FusedMoEWithLoRA)
    }
    taken, left = Counter[str](), Counter[tuple[str, str]]()
    ours, warmed = set[object](), set[object]()
    switched_off = f"{SWITCH} leaves out lora"
    for layer in modules:
        if isinstance(layer, RoutedExperts):
            kind = "4-bit " * experts.is_packed(layer) + "expert layers"
            kind += " with LoRA" * (layer in around)
            if not (why := experts.why_not(layer, parts)):
                experts.take_over(layer, around.get(layer), warmed)
                ours.add(around.get(layer))
        elif isinstance(layer, BaseLinearLayerWithLoRA):
            kind = "linear layers with LoRA"
            if not (why := linear.why_not(layer) if "lora" in parts else switched_off):
                kind += "" if linear.is_fused(layer) else " (the adapters only)"
                linear.take_over(layer)
                ours.add(layer)
        elif isinstance(layer, BaseLayerWithLoRA) and not isinstance(layer, FusedMoEWithLoRA):
            kind, why = type(layer).__name__, "it has no kernels for these"
        else:
            continue
        if why:
            left[kind, why] += 1
        else:
            taken[kind] += 1
    shared_with_stock = {layer.punica_wrapper for layer in lora_layers if layer not in ours}
    for batch in {layer.punica_wrapper for layer in lora_layers} - shared_with_stock:
        batch.put_away_metadata()
    ran = ", ".join(f"{count} {kind}" for kind, count in taken.items())
    stayed = "; ".join(f"{count} {kind}, as {why}" for (kind, why), count in left.items())
    return f"segment_gemm took over: {ran or 'nothing'}. It left to vLLM: {stayed or 'nothing'}."
