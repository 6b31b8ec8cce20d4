"""The function that Transformers calls in place of an experts module's forward."""

from typing import Any

from torch import Tensor
from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
from transformers.integrations.moe import ExpertsInterface

from ..checks import FLOATS
from ..lora import stacked
from ..moe.experts import ExpertAdapters, run_experts
from .gates import gate_of


def register() -> None:
    # FP8 modules look in their own registry, where a missing name is a bare KeyError.
    for registry in (ExpertsInterface, FP8ExpertsInterface):
        registry.register(stacked.BACKEND, experts_forward)


def experts_forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    adapters: ExpertAdapters | None = None,
) -> Tensor:
    """Reads the module anew on each call, as PEFT and offloading swap its weights.

    `adapters` comes from the LoRA pool's hook.
    """
    w13, w2 = stacked.weights(module)
    if w2.dtype not in FLOATS:
        raise ValueError(stacked.unsupported(w2.dtype))
    gate, biased, dtype = gate_of(module), module.has_bias, hidden_states.dtype
    output = run_experts(
        hidden_states if dtype == w2.dtype else hidden_states.to(w2.dtype),
        w13,
        w2,
        top_k_index,
        top_k_weights,
        activation=gate.activation,
        w13_bias=getattr(module, stacked.up_name(module) + "_bias") if biased else None,
        w2_bias=module.down_proj_bias if biased else None,
        interleaved=gate.interleaved,
        alpha=gate.alpha,
        limit=gate.limit,
        after_down=module._apply_post_expert_norm if _has_norm(module) else None,
        adapters=adapters,
    )
    return output if dtype == w2.dtype else output.to(dtype)


def describe(module: Any) -> str:
    activation, normed = gate_of(module).activation, _has_norm(module)
    if callable(activation):
        how = f"own {'gate' if module.has_gate else 'activation'}"
    else:
        how = f"{'unfused' if normed else 'fused'} {activation}"
    return f"{how}, own norm" if normed else how


def _has_norm(module: Any) -> bool:
    return getattr(module, "has_post_expert_norm", False)
