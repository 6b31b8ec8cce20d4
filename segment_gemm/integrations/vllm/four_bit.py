"""vLLM's 4-bit expert layers. vLLM allocates and loads their weights, and we repack them.

Only one of us can repack a layer, so all that could leave it with vLLM is decided as it is built.
"""

import copy
from functools import cache
from typing import Any, ClassVar

import torch
from torch import nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.config import biased_moe_quant_config
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.utils.math_utils import round_up

from segment_gemm.weights.packed import PackedWeights

from . import experts
from .formats import MX_GROUP, Format, format_of
from .switch import refusal

GROUP_MULTIPLE = 32
PROJECTIONS = "w13", "w2"

_stock_method = RoutedExperts._get_quant_method


def _why_not_settings(layer: Any) -> str:
    settings = get_current_vllm_config()
    offload = settings.offload_config
    options = {
        "fully_sharded_loras": settings.lora_config and settings.lora_config.fully_sharded_loras,
        # These ask for another precision.
        "quantization_config": layer.quant_config.online_quantization_config,
        "VLLM_HUMMING_INPUT_QUANT_CONFIG": envs.VLLM_HUMMING_INPUT_QUANT_CONFIG,
        # These move the layer's parameters, or write into them in a layout of vLLM's.
        "enable_eplb": layer.moe_config.moe_parallel_config.enable_eplb,
        "cpu_offload_gb": offload.uva.cpu_offload_gb,
        "offload_group_size": offload.prefetch.offload_group_size,
        "weight_transfer_config": settings.weight_transfer_config,
        "load_format=ipc_cache": settings.load_config.load_format == "ipc_cache",
        "model_share_config": getattr(settings, "model_share_config", None),
        "VLLM_RELOAD_MODE=direct": envs.VLLM_RELOAD_MODE == "direct",
    }
    return next((f"{name} is set" for name, value in options.items() if value), "")


def _why_not_weights(config: Any, format: Format, method: Any) -> str:
    if why := format.why_not(method):
        return why
    if (group := format.group(method)) == -1:
        return ""
    if group % GROUP_MULTIPLE:
        return f"their groups of {group} are not a multiple of {GROUP_MULTIPLE}"
    inner = config.intermediate_size_per_partition
    if config.hidden_dim % group or (inner % group and not format.pads):
        return f"their sizes on each rank are not multiples of their groups of {group}"
    return ""


def _why_not_layout(config: Any, format: Format, method: Any) -> str:
    """Has vLLM lay out one expert on the meta device, and repacks that."""
    trial, hidden = nn.Module(), config.hidden_dim
    inner = round_up(config.intermediate_size_per_partition, MX_GROUP if format.pads else 1)
    try:
        with torch.device("meta"):
            copy.copy(method).create_weights(
                trial, 1, hidden, inner, config.in_dtype, weight_loader=None
            )
        shapes = [_repack(trial, projection, format).shape for projection in PROJECTIONS]
    except Exception as error:  # a later release may fail in any way
        return f"a trial of vLLM's layout for them raised {error!r}"
    unread = [name for name, _ in trial.named_parameters() if not name.endswith(("bias", "shape"))]
    if shapes != [(1, (1 + config.is_act_and_mul) * inner, hidden), (1, hidden, inner)]:
        return "vLLM lays them out in another way"
    return f"vLLM gives them a {unread[0]}" if unread else ""


class PackedExperts(experts.Experts):
    def why_not(self) -> str:
        if why := super().why_not():
            raise refusal(f"4-bit experts have been repacked for it, and now {why}")
        return ""


class _Method(FusedMoEMethodBase):
    """Mixed into one of vLLM's methods, in place of all that depends on vLLM's choice of kernel."""

    format: ClassVar[Format]
    moe_kernel: Any
    skip_forward_padding = has_unpadded_output = False
    supports_eplb = supports_pre_processed_weights = False

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *_: Any, **__: Any
    ) -> tuple[int, int]:
        multiple = MX_GROUP if self.format.pads else 1
        return hidden_size, round_up(intermediate_size_per_partition, multiple)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """To vLLM the layer is now unquantised, so that it leaves the rows alone."""
        return biased_moe_quant_config(
            getattr(layer, "w13_bias", None), getattr(layer, "w2_bias", None)
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        """Runs again after each reload, which must keep the addresses that captured graphs read."""
        packed = tuple(_repack(layer, projection, self.format) for projection in PROJECTIONS)
        if not (self.moe.has_bias or layer._loaded_expert_biases):  # GPTQ allocates them anyway
            layer.w13_bias = layer.w2_bias = None
        loaded = {}
        for projection, weights in zip(PROJECTIONS, packed, strict=True):
            # As the layer's own parameters, which vLLM puts back after a reload that skips it.
            loaded[f"{projection}_weight"] = nn.Parameter(weights.words, False)
            loaded[f"{projection}_packed_scales"] = nn.Parameter(weights.scales, False)
            if (bias := getattr(layer, f"{projection}_bias", None)) is not None:
                loaded[f"{projection}_bias"] = bias
        if self.moe_kernel is None:
            self.in_use, self.moe_quant_config = loaded, self.get_fused_moe_quant_config(layer)
            self.moe_kernel = make_moe_kernel(
                self.moe_quant_config, self.moe, PackedExperts, layer._expert_routing_tables()
            )
            self.moe_kernel.fused_experts.packed = packed
        if loaded.keys() != self.in_use.keys():
            raise refusal("the new 4-bit experts have biases, and the first had none")
        for name, parameter in self.in_use.items():
            parameter.data.copy_(loaded[name])
            setattr(layer, name, parameter)


def _repack(layer: nn.Module, projection: str, format: Format) -> PackedWeights:
    names = [f"{projection}_{name}" for name in format.names]
    packed = format.pack(*(getattr(layer, name, None) for name in names))
    for name in names:
        if (loaded := getattr(layer, name, None)) is not None:
            loaded.data = loaded.new_empty(0)  # frees it even if a loader still holds the parameter
            delattr(layer, name)
    return packed


@cache
def _ours(stock: type, format: Format) -> type:
    """With the same name, since vLLM's weight loaders tell the methods apart by name."""
    own = {"format": format, "stock_class": stock, "__module__": __name__}
    return type(stock.__name__, (_Method, stock), own)


def _get_quant_method(self: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
    method = _stock_method(self, prefix, quant_config, moe_config)
    if (format := format_of(method)) is None:
        return method
    self._segment_gemm_why_not = why = (
        experts.why_not_config(moe_config)
        or _why_not_settings(self)
        or _why_not_weights(moe_config, format, method)
        or _why_not_layout(moe_config, format, method)
    )
    if not why:
        method.__class__, method.experts_cls = _ours(method.__class__, format), PackedExperts
    return method


@cache
def install() -> None:
    """vLLM has no registry for 4-bit back ends."""
    RoutedExperts._get_quant_method = _get_quant_method
