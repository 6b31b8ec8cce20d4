"""The function that Transformers calls in place of an experts module's forward."""

from typing import Any

from torch import Tensor
from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
from transformers.integrations.moe import ExpertsInterface

from segment_gemm.moe import hf_experts
from segment_gemm.moe.expert_lora import ExpertLora, opened
from segment_gemm.moe.experts import fused_experts
from segment_gemm.runtime.checks import FLOATS

from . import training
from .gates import gate_of
from .scales import scales_of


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
    w13_scale, w2_scale, dtype = None, None, w2.dtype
    if hf_experts.is_fp8(module):
        w13_scale, w2_scale = scales_of(module)
        dtype = hidden_states.dtype if lora is None else opened(lora).a[0].dtype
    elif dtype not in FLOATS:
        raise ValueError(hf_experts.unsupported(dtype))
    elif lora is None and training.needs_gradients(module, hidden_states, top_k_weights):
        return training.experts_forward(module, hidden_states, top_k_index, top_k_weights)
    gate, biased = gate_of(module), module.has_bias
    output = fused_experts(
        hidden_states.to(dtype),
        w13,
        w2,
        top_k_index,
        top_k_weights,
        activation=gate.activation,
        w13_bias=getattr(module, hf_experts.up_name(module) + "_bias") if biased else None,
        w2_bias=module.down_proj_bias if biased else None,
        w13_scale=w13_scale,
        w2_scale=w2_scale,
        interleaved=gate.interleaved,
        alpha=gate.alpha,
        limit=gate.limit,
        lora=lora,
        after_down=module._apply_post_expert_norm if hf_experts.has_norm(module) else None,
    )
    return output.to(hidden_states.dtype)


def describe(module: Any) -> str | None:
    """None if its scales are of a kind that the forward refuses."""
    activation, normed, fp8 = (
        gate_of(module).activation,
        hf_experts.has_norm(module),
        hf_experts.is_fp8(module),
    )
    try:
        if fp8:
            scales_of(module)
    except ValueError:
        return None
    if callable(activation):
        how = f"own {'gate' if module.has_gate else 'activation'}"
    else:
        how = f"{'unfused' if normed else 'fused'} {activation}"
    notes = {how: True, "own norm": normed, "fp8": fp8}
    return ", ".join(note for note in notes if notes[note])
