"""The function that Transformers calls in place of an experts module's forward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
from transformers.integrations.moe import ExpertsInterface

from segment_gemm.moe import hf_experts
from segment_gemm.moe.expert_lora import ExpertAdapters
from segment_gemm.moe.experts import run_experts
from segment_gemm.runtime.checks import FLOATS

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
    adapters: ExpertAdapters | None = None,
) -> Tensor:
    """Reads the module anew on each call, as PEFT and offloading swap its weights.

    `adapters` comes from the LoRA pool's hook.
    """
    w13, w2 = hf_experts.weights(module)
    up_scales: list[Tensor] = []
    w2_scale, dtype = None, w2.dtype
    if hf_experts.is_fp8(module):
        up_scales, w2_scale = scales_of(module)
        dtype = adapters.a13.dtype if adapters else hidden_states.dtype
    elif dtype not in FLOATS:
        raise ValueError(hf_experts.unsupported(dtype))
    gate, biased = gate_of(module), module.has_bias
    run = partial(
        run_experts,
        hidden_states.to(dtype),
        w2=w2,
        topk_ids=top_k_index,
        topk_weights=top_k_weights,
        w2_bias=module.down_proj_bias if biased else None,
        w2_scale=w2_scale,
        after_down=module._apply_post_expert_norm if _has_norm(module) else None,
    )
    if len(up_scales) == 2:
        output = _in_halves(run, w13, up_scales, module._apply_gate, adapters)
    else:
        output = run(
            w13,
            activation=gate.activation,
            w13_bias=getattr(module, hf_experts.up_name(module) + "_bias") if biased else None,
            w13_scale=up_scales[0] if up_scales else None,
            interleaved=gate.interleaved,
            alpha=gate.alpha,
            limit=gate.limit,
            adapters=adapters,
        )
    return output.to(hidden_states.dtype)


def _in_halves(
    run: Callable[..., Tensor],
    w13: Tensor,
    scales: list[Tensor],
    apply_gate: Callable[[Tensor], Tensor],
    adapters: ExpertAdapters | None,
) -> Tensor:
    """Runs the layer on each half of `w13`. The first run is only for the gate's rows."""
    gates: list[Tensor] = []

    def keep(rows: Tensor) -> Tensor:
        gates.append(rows)
        return rows

    def join(rows: Tensor) -> Tensor:
        return apply_gate(torch.cat([gates.pop(0), rows], 1))

    for half, activation in enumerate((keep, join)):
        own = adapters._replace(b13=adapters.b13.chunk(2, 1)[half]) if adapters else None
        weights, scale = w13.chunk(2, 1)[half], scales[half]
        output = run(weights, activation=activation, w13_scale=scale, adapters=own)
    return output


def describe(module: Any) -> str | None:
    """None if its scales are of a kind that the forward refuses."""
    activation, normed, fp8 = (
        gate_of(module).activation,
        _has_norm(module),
        hf_experts.is_fp8(module),
    )
    try:
        halved = fp8 and len(scales_of(module)[0]) == 2
    except ValueError:
        return None
    if callable(activation) or halved:
        how = f"own {'gate' if module.has_gate else 'activation'}"
    else:
        how = f"{'unfused' if normed else 'fused'} {activation}"
    notes = {how: True, "own norm": normed, "fp8": fp8}
    return ", ".join(note for note in notes if notes[note])


def _has_norm(module: Any) -> bool:
    return getattr(module, "has_post_expert_norm", False)
