"""Goes through a loaded model, takes the layers that we serve, and compiles their kernels."""

from typing import Any

from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.lora import layers as lora
from sglang.srt.runtime_context import get_exec
from torch import nn

from segment_gemm.runtime.devices import set_batch_invariant

from ..engine.hooks import tried
from ..engine.report import report
from . import batch, experts, linear
from .switch import PARTS, SWITCH

VOCABULARY = lora.VocabParallelEmbeddingWithLoRA, lora.ParallelLMHeadWithLoRA


def take_over(model: nn.Module, manager: Any, parts: tuple[str, ...]) -> str:
    """`manager` is SGLang's `LoRAManager`, or None. Returns the line for the log."""
    left_out = {part: "" if part in parts else f"{SWITCH} leaves out {part}" for part in PARTS}
    why_not_adapters = "" if manager is None else tried(batch.why_not, manager)
    around = {m.base_layer: m for m in model.modules() if isinstance(m, lora.FusedMoEWithLoRA)}
    linears, our_experts, verdicts = {}, {}, []
    for name, layer in model.named_modules():
        if isinstance(layer, VOCABULARY):
            verdicts.append((type(layer).__name__, "it has no kernels for these"))
        elif isinstance(layer, lora.BaseLayerWithLoRA) and layer not in around.values():
            linears[name] = layer
        elif isinstance(layer, FusedMoE):
            adapted = around.get(layer)
            has_lora = experts.has_lora(adapted)
            why = left_out["moe"] or (why_not_adapters if has_lora else "")
            if not (why := why or tried(experts.why_not, layer, adapted)):
                our_experts[layer] = adapted
            verdicts.append(("expert layers" + " with LoRA" * has_lora, why))
    why = left_out["lora"] or why_not_adapters or tried(linear.why_not, [*linears.values()])
    for layer in linears.values():
        only = " (the adapters only)" * (not why and not linear.is_fused(layer))
        verdicts.append((f"linear layers with LoRA{only}", why))

    if get_exec().deterministic.enable_deterministic_inference:
        set_batch_invariant(True)
    steps, warmed = None, set[object]()
    if (linears and not why) or any(map(experts.has_lora, our_experts.values())):
        steps = batch.Batch(manager.lora_backend)
        if linears and not why:
            linear.take_over(linears, manager, steps)
    for layer, adapted in our_experts.items():
        experts.take_over(layer, adapted, steps, warmed)
    return report("SGLang", verdicts)
