"""The function that Transformers calls in place of an experts module's forward."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
from transformers.integrations.moe import ExpertsInterface

from segment_gemm.moe import hf_experts
from segment_gemm.moe.expert_lora import ExpertLora, opened
from segment_gemm.moe.experts import FP8_ROWS, fused_experts
from segment_gemm.runtime.checks import FLOATS
from segment_gemm.weights import fp8, schemes

from . import training
from .gates import gate_of
from .linear import PackedLinear
from .scales import scales_of

NO_EXPERTS = "it has no experts that use Transformers' expert back ends"
DEQUANTIZED = (
    "the checkpoint is quantised, but Transformers holds its experts dequantised; "
    "segment_gemm.from_pretrained keeps them packed"
)


def register() -> None:
    # FP8 modules look in their own registry, where a missing name is a bare KeyError.
    for registry in (ExpertsInterface, FP8ExpertsInterface):
        registry.register(hf_experts.BACKEND, experts_forward)


def experts_forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    lora: ExpertLora | None = None,
) -> Tensor:
    """Reads the module anew on each call, as PEFT and offloading swap its weights.

    `lora` comes from the LoRA pool's hook.
    """
    w13, w2 = hf_experts.weights(module)
    operands = fp8.operands(w13, w2)
    if hf_experts.is_quantized(module):
        dtype = hidden_states.dtype if lora is None else opened(lora).a[0].dtype
        if not hf_experts.is_packed(module):
            operands["w13_scale"], operands["w2_scale"] = scales_of(module)
        else:
            operands["row_dtype"] = dtype if module.keeps_rows else FP8_ROWS
    elif (dtype := w2.dtype) not in FLOATS:
        raise ValueError(hf_experts.unsupported(dtype))
    elif lora is None and training.needs_gradients(module, hidden_states, top_k_weights):
        return training.experts_forward(module, hidden_states, top_k_index, top_k_weights)
    elif not torch.compiler.is_compiling() and _method_of(module) == "compressed-tensors":
        warnings.warn(DEQUANTIZED, stacklevel=1)  # with other formats, Transformers says so itself
    gate, biased = gate_of(module), module.has_bias
    output = fused_experts(
        hidden_states.to(dtype),
        operands.pop("w13"),
        operands.pop("w2"),
        top_k_index,
        top_k_weights,
        **operands,
        activation=gate.activation,
        w13_bias=getattr(module, hf_experts.up_name(module) + "_bias") if biased else None,
        w2_bias=module.down_proj_bias if biased else None,
        interleaved=gate.interleaved,
        alpha=gate.alpha,
        limit=gate.limit,
        lora=lora,
        after_down=module._apply_post_expert_norm if hf_experts.has_norm(module) else None,
    )
    return output.to(hidden_states.dtype)


def _method_of(holder: Any) -> Any:
    """The `quant_method` in the config of a model or a module."""
    settings = getattr(getattr(holder, "config", None), "quantization_config", None)
    return getattr(settings, "__dict__", settings or {}).get("quant_method")


def layers(model: nn.Module) -> dict[str, str]:
    """Warns if it runs no experts and no linear layer, or if Transformers has dequantised those."""
    modules = dict(model.named_modules())
    stacked = {path: each for path, each in modules.items() if hf_experts.is_stacked(each)}
    ours = [path for path, each in stacked.items() if not hf_experts.why_not(each)]
    report = {path: how for path in ours if (how := _describe(stacked[path]))}
    # Once it has dequantised a model on request, Transformers leaves only this flag.
    was_quantized = any(
        vars(each).get("is_quantized") is False or _method_of(each) in schemes.METHODS
        for each in modules.values()
    )
    packed = {
        path: f"linear, {each.packed.encoding.partition('-')[0]}"
        for path, each in modules.items()
        if isinstance(each, PackedLinear)
    }
    if not report and (stacked or not packed):
        causes = filter(None, map(hf_experts.why_not, stacked.values()))
        cause = "its experts' scales are not served" if stacked else NO_EXPERTS
        message = f"segment_gemm runs no layer of this {type(model).__name__}"
        warnings.warn(f"{message}: {next(causes, cause)}", stacklevel=3)
    elif was_quantized and not any(map(hf_experts.is_quantized, stacked.values())):
        warnings.warn(DEQUANTIZED, stacklevel=3)
        report = {path: f"{how}, dequantised by Transformers" for path, how in report.items()}
    formats = {path: vars(each).get("dequantized_from") for path, each in modules.items()}
    report |= packed
    return report | {path: f"dequantised from {name}" for path, name in formats.items() if name}


def _describe(module: Any) -> str | None:
    """None if its scales are of a kind that the forward refuses."""
    activation, normed = gate_of(module).activation, hf_experts.has_norm(module)
    scaled = hf_experts.is_fp8(module)
    try:
        if scaled:
            scales_of(module)
    except ValueError:
        return None
    if callable(activation):
        how = f"own {'gate' if module.has_gate else 'activation'}"
    else:
        how = f"{'unfused' if normed else 'fused'} {activation}"
    notes = {how: True, "own norm": normed, "fp8": scaled}
    if hf_experts.is_packed(module):
        notes |= {each.encoding.partition("-")[0]: True for each in hf_experts.weights(module)}
    return ", ".join(note for note in notes if notes[note])
