"""Goes through a loaded model, takes the layers that we serve, and compiles their kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from segment_gemm.gemm.precompile import warmup

from ..engine.linear import Use, warm_up
from ..engine.report import report
from .compat import BaseLinearLayerWithLoRA, RoutedExperts
from .compat import layers as lora
from .formats import method_of
from .swaps import Swaps
from .switch import SWITCH


def take_over(
    models: Sequence[nn.Module],
    parts: tuple[str, ...],
    left: Mapping[str, str] = {},
    hopper: bool = True,
) -> str:
    """Returns the line for the log. `left` says why a part that was asked for is missing."""

    def why_not_part(part: str) -> str:
        return "" if part in parts else left.get(part, f"{SWITCH} leaves out {part}")

    # A part's module may not even import if its hooks have changed.
    if "lora" in parts:
        from . import linear, products
    if {"moe", "moe4"} & {*parts}:
        from . import experts

    modules: list[Any] = list(nn.ModuleList(models).modules())
    lora_layers = [each for each in modules if isinstance(each, lora.BaseLayerWithLoRA)]
    around = {
        each.base_layer.routed_experts: each
        for each in lora_layers
        if isinstance(each, lora.FusedMoEWithLoRA)
    }
    ours, warmed, uses, verdicts = set[object](), set[object](), dict[Any, Use](), []
    for layer in modules:
        if isinstance(layer, RoutedExperts):
            kind = "expert layers" + " with LoRA" * (layer in around)
            part = "moe4" if method_of(layer.quant_method) else "moe"
            if not (why := why_not_part(part) or experts.why_not(layer)):
                kind = "4-bit " * (part == "moe4") + kind
                experts.take_over(layer, around.get(layer), warmed)
                ours.add(around.get(layer))
        elif isinstance(layer, BaseLinearLayerWithLoRA):
            kind, why = "linear layers with LoRA", why_not_part("lora")
            product = None if why else products.product_of(layer, fp8=hopper)
            if not (why := why or linear.why_not(layer, product)):
                kind = products.describe(kind, product, layer.base_layer)
                uses[layer] = linear.take_over(layer, product)
                ours |= {layer, layer.base_layer}
        elif hasattr(layer, "packed_words") and layer not in ours:
            kind, why, packed = "4-bit base layers alone", "", layer.quant_method.packed
            if (key := (packed.shape, packed.encoding)) not in warmed:
                warmed.add(key)
                warmup([packed], layer.params_dtype, device=packed.device)
        elif layer in lora_layers and layer not in around.values():
            kind, why = type(layer).__name__, "it has no kernels for these"
        else:
            continue
        verdicts.append((kind, why))
    shared_with_stock = {layer.punica_wrapper for layer in lora_layers if layer not in ours}
    for batch in {layer.punica_wrapper for layer in lora_layers} - shared_with_stock:
        batch.put_away_metadata()
    if uses:
        warm_up([*uses.values()])
    for model in models if hopper else ():
        if hasattr(manager := getattr(model, "lora_manager", None), "activate_adapter"):
            Swaps(manager, [layer for layer in model.modules() if layer in uses])
    return report("vLLM", verdicts)
