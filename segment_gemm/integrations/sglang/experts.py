"""SGLang's expert layers, with and without LoRA, between their dispatch and their combine."""

from dataclasses import fields
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput, StandardDispatcher

from segment_gemm import moe
from segment_gemm.scheduler.formats import SCALE_BLOCK as BLOCK

from ..engine.experts import warm_up
from ..engine.slots import store_rank_first
from .batch import Batch

# With these runners, these methods leave the weights as SGLang's Triton kernels read them.
RUNNERS = ("triton", "lora_triton", "lora_cutedsl")
METHODS = "UnquantizedFusedMoEMethod Fp8MoEMethod W8A8FP8MoEMethod CompressedTensorsW8A8Fp8MoE"
# The fields of `MoeRunnerConfig` and `TritonMoeQuantInfo` that we follow, or that do not bear on
# the result. We cannot know what any other asks for, so it must have its default.
KNOWN = """
    num_experts num_local_experts hidden_size intermediate_size_per_partition layer_id top_k layer
    num_fused_shared_experts params_dtype routing_method_type runner_backend inplace activation
    is_gated apply_router_weight_on_input routed_scaling_factor gemm1_alpha gemm1_clamp_limit
    swiglu_limit gate_up_interleaved w13_weight w2_weight b13 b2 use_fp8_w8a8 per_channel_quant
    w13_scale w2_scale a13_scale a2_scale block_shape fuse_swiglu_interleaved
""".split()
# Our names for the numbers that an activation may have, and for the activations.
NUMBERS = {"gemm1_alpha": "alpha", "gemm1_clamp_limit": "limit", "swiglu_limit": "limit"}
ACTIVATIONS = {
    **{f"gated {name}": name for name in ("silu", "gelu", "gelu_tanh")},
    **{f"plain {name}": name for name in ("silu", "gelu", "relu2")},
    "gated silu with gemm1_alpha with gemm1_clamp_limit": "gpt_oss",
    "gated silu with gemm1_clamp_limit": "silu_then_clamp",
    "gated silu with swiglu_limit": "clamped_silu",
}


def why_not(layer: Any, adapted: Any) -> str:
    """Of a `FusedMoE`. `adapted` is the `FusedMoEWithLoRA` around it, or None."""
    method = type(getattr(layer, "scheme", None) or layer.quant_method).__name__
    runner = layer.runner_backend if adapted is None else adapted._lora_runner_backend
    if method not in METHODS.split():
        return f"it does not take these from {method}"
    if (name := getattr(runner, "value", runner)) not in RUNNERS:
        return f"moe_runner_backend is {name}, and not one of {', '.join(RUNNERS)}"
    if type(layer.dispatcher) is not StandardDispatcher:
        return f"their tokens come through {type(layer.dispatcher).__name__}"
    config, held = layer.moe_runner_config, layer.quant_method.get_triton_quant_info(layer)
    for record in (config, held):
        for field in fields(record):
            if field.name not in KNOWN and getattr(record, field.name) is not field.default:
                return f"the model sets {field.name}"
    if _activation_of(config) not in ACTIVATIONS:
        return f"it has no {_activation_of(config)}"
    biased = held.b13 is not None or held.b2 is not None
    if config.apply_router_weight_on_input and (biased or (config.routed_scaling_factor or 1) != 1):
        return "their routing weights apply to the input, beside a bias or a scaling factor"
    count, _, inner = held.w2_weight.shape
    if held.use_fp8_w8a8:
        if held.w2_weight.dtype != torch.float8_e4m3fn or held.w2_scale.dtype != torch.float32:
            return f"their weights are {held.w2_weight.dtype}, with scales in {held.w2_scale.dtype}"
        if held.block_shape and ([*held.block_shape] != [BLOCK, BLOCK] or inner % BLOCK):
            return f"their FP8 blocks are not whole ones of {BLOCK}x{BLOCK}"
    if has_lora(adapted) and adapted.down_lora_a_weights.shape[1::2] != (count, inner):
        return "their adapters have other sizes, as when shared experts are fused with them"
    return ""


def has_lora(adapted: Any) -> bool:
    """SGLang's `lora_*` runners also wrap the layers that no adapter changes."""
    return adapted is not None and adapted.set_lora


def _activation_of(config: Any) -> str:
    numbers = "".join(f" with {name}" for name in NUMBERS if getattr(config, name) is not None)
    return f"{'gated' if config.is_gated else 'plain'} {config.activation}{numbers}"


class Experts:
    """It asks the layer for its weights at each call, since SGLang may replace them."""

    def __init__(self, layer: Any, adapted: Any, batch: Batch | None) -> None:
        self.layer, self.stock, config = layer, layer.run_moe_core, layer.moe_runner_config
        self.activation = ACTIVATIONS[_activation_of(config)]
        self.factor = config.routed_scaling_factor or 1
        numbers = ((ours, getattr(config, name)) for name, ours in NUMBERS.items())
        self.numbers = {name: value for name, value in numbers if value is not None}
        self.interleaved = self.activation == "gpt_oss" and config.gate_up_interleaved
        self.batch = batch if has_lora(adapted) else None
        if self.batch is not None:
            a, b = adapted.gate_up_lora_a_weights, adapted.gate_up_lora_b_weights
            slices, by_turns = a.shape[2] // b.shape[3], adapted._uses_interleaved_gate_up
            down = adapted.down_lora_a_weights, adapted.down_lora_b_weights
            # Halves that interleave keep the rank last, or their columns would load one by one.
            store_rank_first([down[1]] if by_turns else [down[1], b])
            halves = (b[:, :, ::2], b[:, :, 1::2]) if by_turns else b.chunk(slices, 2)
            self.factors = a.chunk(slices, 2), halves, *down

    def options(self, held: Any, batch: Batch | None) -> dict[str, Any]:
        step = batch and batch.step
        return {
            "activation": self.activation,
            "interleaved": self.interleaved or held.fuse_swiglu_interleaved,
            "weight_on_input": self.layer.moe_runner_config.apply_router_weight_on_input,
            "lora": step and moe.ExpertLora(step.token_slots, *self.factors, ranks=step.ranks),
        }

    def run(self, dispatch_output: Any, *_: Any, lora_info: Any = None) -> Any:
        if (batch := self.batch) is None:
            if dispatch_output.hidden_states_pre_quant is not None:
                return self.stock(dispatch_output)  # the rows may have been gathered only in FP8
        elif batch.backend.batch_info is None or batch.step.idle:
            batch = None
        held = self.layer.quant_method.get_triton_quant_info(self.layer)
        routes = dispatch_output.topk_output
        y = moe.fused_experts(
            dispatch_output.hidden_states,
            held.w13_weight,
            held.w2_weight,
            routes.topk_ids,
            routes.topk_weights if self.factor == 1 else routes.topk_weights.float() * self.factor,
            w13_bias=held.b13,
            w2_bias=held.b2,
            w13_scale=held.w13_scale,
            w2_scale=held.w2_scale,
            **self.numbers,
            **self.options(held, batch),
        )
        return StandardCombineInput(hidden_states=y)


def take_over(layer: Any, adapted: Any | None, batch: Batch | None, warmed: set[object]) -> None:
    experts, config = Experts(layer, adapted, batch), layer.moe_runner_config
    held = layer.quant_method.get_triton_quant_info(layer)
    options = experts.options(held, experts.batch) | {"bias": held.b13 is not None}
    warm_up((held.w13_weight, held.w2_weight), config.top_k, config.params_dtype, options, warmed)
    layer.run_moe_core = experts.run
    if adapted is not None and not adapted._lora_runner_backend.is_lora():
        adapted._lora_runner.run = experts.run  # the older back ends go round the layer's forward
