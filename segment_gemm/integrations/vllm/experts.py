"""vLLM's expert layers, with and without LoRA. They run inside an operator of vLLM's own."""

from functools import cache
from itertools import product
from typing import Any, NamedTuple

import torch
from vllm import platforms

from segment_gemm import moe
from segment_gemm.moe.experts import DEFAULT_ALPHA, DEFAULT_LIMIT
from segment_gemm.weights.packed import PackedWeights

from ..engine.experts import warm_up
from ..engine.slots import store_rank_first
from . import compat
from .batch import track_ranks
from .compat import TritonExperts, get_moe_backends, quant_utils, unquantized

BLOCK = 128
BLOCK_FP8 = quant_utils.kFp8Static128BlockSym, quant_utils.kFp8Dynamic128Sym
# With any of vLLM's FP8 rows, since we quantise them in 1x128 blocks, which is at least as fine.
FP8_WEIGHTS = quant_utils.kFp8StaticChannelSym, quant_utils.kFp8StaticTensorSym
FP8_ROWS = (
    quant_utils.kFp8StaticTensorSym,
    quant_utils.kFp8DynamicTensorSym,
    quant_utils.kFp8DynamicTokenSym,
    quant_utils.kFp8Dynamic128Sym,
)
SERVED = (None, None), BLOCK_FP8, *product(FP8_WEIGHTS, FP8_ROWS)
_is_requantized = compat.maybe_skip_for_requantization_source


class Gate(NamedTuple):
    activation: str
    interleaved: bool = False
    alpha: float = DEFAULT_ALPHA
    limit: float = DEFAULT_LIMIT


# By vLLM's name. Whether there is a gate at all shows in the weights' shapes.
GATES = {
    **{name: Gate(name) for name in ("silu", "gelu", "gelu_tanh")},
    **{f"{name}_no_mul": Gate(name) for name in ("silu", "gelu", "gelu_tanh", "relu2")},
    "swigluoai": Gate("gpt_oss", interleaved=True),
    "swigluoai_uninterleave": Gate("gpt_oss"),
    "swiglustep": Gate("silu_then_clamp"),
}


def gate_of(activation: str, settings: Any) -> Gate:
    """vLLM's other gates read nothing of their `ApplyMoEActivationConfig`."""
    gate, limit = GATES[activation], settings.clamp_limit
    if activation == "swigluoai_uninterleave":
        return gate._replace(alpha=settings.alpha, limit=limit)
    if limit is None or activation not in ("silu", "swiglustep"):
        return gate
    return Gate("clamped_silu" if activation == "silu" else gate.activation, limit=limit)


def why_not_gate(activation: str, alpha: Any, beta: Any, limit: float | None) -> str:
    if activation not in GATES:
        return f"it has no {activation} activation"
    if activation == "swigluoai_uninterleave":
        known = beta == 1 and (limit or 0) > 0
    elif activation in ("silu", "swiglustep") and limit is not None:
        known = alpha in (None, 1) and not beta and limit > 0  # vLLM's kernels differ on the rest
    else:
        return ""
    numbers = f"an alpha of {alpha}, a beta of {beta} and a limit of {limit}"
    return "" if known else f"it has no {activation} activation with {numbers}"


def why_not_config(config: Any, quantization: tuple[Any, Any] = (None, None)) -> str:
    """What is known before the weights exist, while vLLM can still choose another back end."""
    parallel = config.moe_parallel_config
    if config.moe_backend != "auto":
        return f"moe_backend is {config.moe_backend}"
    if parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels:
        return f"all2all_backend is {parallel.all2all_backend}"
    if quantization not in SERVED:
        return (
            "they are quantised, and not to FP8 with FP8 rows by tensor, channel or 128x128 block"
        )
    if quantization == BLOCK_FP8 and config.intermediate_size_per_partition % BLOCK:
        return f"their intermediate size is not a multiple of {BLOCK}"
    numbers = config.swiglu_alpha, config.swiglu_beta, config.swiglu_limit
    return why_not_gate(config.activation.value, *numbers)


class Experts(TritonExperts):
    """A layer may be given something that we cannot do after it is built. It is then Triton's.

    We cannot know what an option or an attribute of vLLM's class asks for, unless we read it. So
    any other that is given a value is such a thing: `post_gemm2_hook` or `defer_finalize`, say.
    """

    READ = "moe_config quant_config activation_config _lora_context packed row_dtype".split()
    packed: tuple[PackedWeights, ...] = ()  # w13 and w2, in a 4-bit layer
    row_dtype: torch.dtype | None = None

    def __init__(self, moe_config: Any, quant_config: Any, **options: Any) -> None:
        super().__init__(moe_config, quant_config, **options)
        self.unread = [name for name, value in options.items() if value]

    def __setattr__(self, name: str, value: Any) -> None:
        built = "unread" in vars(self)
        if built and name not in self.READ and value is not getattr(self, name, None):
            self.unread.append(name)
        super().__setattr__(name, value)

    @staticmethod
    def is_supported_config(
        cls: type, moe_config: Any, weight_key: Any, activation_key: Any, activation_format: Any
    ) -> tuple[bool, str | None]:
        why = why_not_config(moe_config, (weight_key, activation_key))
        if not (why or Experts.activation_format().is_superset(activation_format)):
            why = "their rows arrive batched by expert"
        return not why, why or None

    def why_not(self) -> str:
        context, gate, scale = self._lora_context, self.activation_config, self.w1_scale
        if context is not None and context.fully_sharded:
            return "fully_sharded_loras is set"
        if self.unread:
            return f"the model sets {self.unread[0]}"
        if scale is not None and scale.dtype != torch.float32:
            return f"their scales are {scale.dtype}"
        return why_not_gate(
            self.moe_config.activation.value, gate.alpha, gate.beta, gate.clamp_limit
        )

    @property
    def expects_unquantized_inputs(self) -> bool:
        return not self.why_not() or super().expects_unquantized_inputs

    def workspace_shapes(self, M: int, N: int, K: int, *args: Any, **kwargs: Any) -> Any:
        if self.why_not():
            return super().workspace_shapes(M, N, K, *args, **kwargs)
        return (0,), (0,), (M, K)

    def apply(self, **call: Any) -> None:
        if self.why_not():
            return super().apply(**call)
        weights, context = call["topk_weights"], self._lora_context
        if call["apply_router_weight_on_input"]:  # vLLM has already multiplied the rows
            weights = torch.ones_like(weights)
        # Tokens from other ranks may have adapters when ours have none.
        idle = context is None or (
            context.punica_wrapper.idle and context.local_token_lora_mapping is None
        )
        w13, w2 = self.packed or (call["w1"], call["w2"])
        moe.fused_experts(
            call["hidden_states"],
            w13,
            w2,
            call["topk_ids"],
            weights,
            **gate_of(call["activation"].value, self.activation_config)._asdict(),
            w13_bias=self.w1_bias,
            w2_bias=self.w2_bias,
            w13_scale=self.w1_scale,
            w2_scale=self.w2_scale,
            expert_map=call["expert_map"],
            lora=None if idle else _adapters(context),
            row_dtype=self.row_dtype,
            out=call["output"],
        )


def _adapters(context: Any) -> moe.ExpertLora:
    batch, gathered = context.punica_wrapper, context.local_token_lora_mapping
    return moe.ExpertLora(
        batch.token_slots if gathered is None else gathered,
        context.w13_lora_a_stacked,
        context.w13_lora_b_stacked,
        *context.w2_lora_a_stacked,
        *context.w2_lora_b_stacked,
        ranks=batch.expert_ranks.get(id(context)),
    )


def _kernel_of(layer: Any) -> Any:
    return getattr(getattr(layer.quant_method, "moe_kernel", None), "fused_experts", None)


def why_not(layer: Any) -> str:
    """Of vLLM's `RoutedExperts`."""
    if isinstance(kernel := _kernel_of(layer), Experts):
        return kernel.why_not()
    method = getattr(layer.quant_method, "old_quant_method", layer.quant_method)
    return (
        getattr(layer, "_segment_gemm_why_not", "")
        or why_not_config(layer.moe_config)
        or f"it does not take these from {type(method).__name__}"
    )


def take_over(layer: Any, adapted: Any | None, warmed: set[object]) -> None:
    """`adapted` is the `FusedMoEWithLoRA` around it. Layers of one shape are `warmed` once."""
    kernel, config = _kernel_of(layer), layer.moe_config
    gate = gate_of(config.activation.value, kernel.activation_config)
    if adapted is not None:
        context = kernel._lora_context
        adapted.punica_wrapper.expert_ranks[id(context)] = track_ranks(adapted)
        # vLLM's own kernels follow these strides too. Two slices that interleave keep the rank
        # last, or a tile would load their columns one by one.
        apart = gate.interleaved and len(context.w13_lora_b_stacked) == 2
        store_rank_first(context.w2_lora_b_stacked + (() if apart else context.w13_lora_b_stacked))
    held = kernel.packed or (layer.w13_weight, layer.w2_weight)
    options = {
        "activation": gate.activation,
        "interleaved": gate.interleaved,
        "bias": kernel.w1_bias is not None,
        "expert_map": layer.expert_map is not None,
        "row_dtype": kernel.row_dtype,
        "lora": None if adapted is None else _adapters(kernel._lora_context),
    }
    warm_up(held, config.experts_per_token, config.in_dtype, options, warmed)


def _select_unquantized(moe_config: Any) -> tuple[Any, type | None]:
    """vLLM asks a platform only for FP8 back ends. Under Triton's name it repacks no weights."""
    rows = moe_config.activation_format
    supported, _ = Experts.is_supported_config(Experts, moe_config, None, None, rows)
    if not supported or (_is_requantized and _is_requantized()):
        return unquantized.select_unquantized_moe_backend(moe_config)
    return unquantized.UnquantizedMoeBackend.TRITON, Experts


@cache
def install() -> None:
    compat.unquantized_fused_moe_method.select_unquantized_moe_backend = _select_unquantized
    if get_moe_backends:
        own = (platform := platforms.current_platform).get_moe_backends
        platform.get_moe_backends = lambda: own() | {"segment_gemm": Experts}
