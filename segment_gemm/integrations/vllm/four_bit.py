"""vLLM's 4-bit expert layers. vLLM allocates and loads their weights, and we repack them.

Only one of us can repack a layer, so all that could leave it with vLLM is decided as it is built.
"""

import copy
from functools import cache
from typing import Any

import torch
from torch import nn
from vllm import platforms

from ..engine.hooks import tried
from . import compat, experts
from .compat import RoutedExperts, biased_moe_quant_config, make_moe_kernel, quant_utils, round_up
from .formats import VllmMethod, method_of, why_not_settings
from .switch import SWITCH

PROJECTIONS = "w13", "w2"
_WAY_OUT = f"Set {SWITCH}=lora,moe, so that segment_gemm leaves them to vLLM."

_stock_method, _stock_refusal = RoutedExperts._get_quant_method, compat._module_refusal


def _rows_asked_for(layer: Any, method: Any) -> tuple[Any, bool]:
    """vLLM's key for the rows' format, or None, and whether `quantization_config` asks for more.

    The user's word goes before the checkpoint's. A checkpoint's 4-bit rows stay in 16 bits, as they
    do in vLLM on Hopper.
    """
    if (online := layer.quant_config.online_quantization_config) is None:
        key = getattr(method, "activation_key", None)
        return None if key == quant_utils.kMxfp4Dynamic else key, False
    args = online.args
    only_rows = getattr(args.moe, "fields_set", None) == {"activation"}
    return args.moe.activation if only_rows else None, not only_rows or args.linear is not None


def _why_not_rows(key: Any, row: VllmMethod) -> str:
    if key is None:
        return ""
    if key != quant_utils.kFp8DynamicTokenSym or row.format.kind != "mxfp4":
        return "their rows are quantised, and not to FP8 by token beside MXFP4 weights"
    lacks_fp8 = (gpu := platforms.current_platform).is_cuda() and not gpu.has_device_capability(89)
    return "their rows are FP8, which this GPU lacks" if lacks_fp8 else ""


def _why_not(layer: Any, config: Any, row: VllmMethod, method: Any) -> str:
    """Has vLLM lay out one expert on the meta device, and repacks that."""
    trial, hidden, dtype = nn.Module(), config.hidden_dim, config.in_dtype
    inner = round_up(config.intermediate_size_per_partition, row.multiple)
    (rows, more), eplb = _rows_asked_for(layer, method), config.moe_parallel_config.enable_eplb
    if why := (
        why_not_settings(layer, enable_eplb=eplb, quantization_config=more)
        or _why_not_rows(rows, row)
        or row.why_not(method)
        or row.why_not_groups(method, hidden, inner)
    ):
        return why
    with torch.device("meta"):
        copy.copy(method).create_weights(trial, 1, hidden, inner, dtype, weight_loader=None)
    shapes = {"w13_": (1, (1 + config.is_act_and_mul) * inner, hidden), "w2_": (1, hidden, inner)}
    return row.why_not_layout(trial, shapes)


class PackedExperts(experts.Experts):
    def why_not(self) -> str:
        if why := super().why_not():
            raise RuntimeError(f"4-bit experts have been repacked, and now {why}. {_WAY_OUT}")
        return ""


class _Method(compat.FusedMoEMethodBase):
    """Mixed into one of vLLM's methods, in place of all that depends on vLLM's choice of kernel."""

    row: VllmMethod
    row_dtype: torch.dtype | None
    moe_kernel: Any
    skip_forward_padding = has_unpadded_output = False
    supports_eplb = supports_pre_processed_weights = False

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *_: Any, **__: Any
    ) -> tuple[int, int]:
        return hidden_size, round_up(intermediate_size_per_partition, self.row.multiple)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """To vLLM the layer is now unquantised, so that it leaves the rows alone."""
        return biased_moe_quant_config(*(getattr(layer, f"{w}_bias", None) for w in PROJECTIONS))

    def process_weights_after_loading(self, layer: Any) -> None:
        """Runs again after each reload, which must keep the addresses that captured graphs read."""
        packed = tuple(self.row.repack(layer, f"{projection}_") for projection in PROJECTIONS)
        if not (self.moe.has_bias or layer._loaded_expert_biases):  # GPTQ allocates them anyway
            layer.w13_bias = layer.w2_bias = None
        loaded = {}
        for projection, weights in zip(PROJECTIONS, packed, strict=True):
            # As the layer's own parameters, which vLLM puts back after a reload that skips it.
            weights.words = loaded[f"{projection}_weight"] = nn.Parameter(weights.words, False)
            weights.scales = nn.Parameter(weights.scales, False)
            loaded[f"{projection}_packed_scales"] = weights.scales
            if (bias := getattr(layer, f"{projection}_bias", None)) is not None:
                loaded[f"{projection}_bias"] = bias
        if self.moe_kernel is None:
            self.in_use, self.moe_quant_config = loaded, self.get_fused_moe_quant_config(layer)
            self.moe_kernel = make_moe_kernel(
                self.moe_quant_config, self.moe, PackedExperts, layer._expert_routing_tables()
            )
            self.moe_kernel.fused_experts.packed = packed
            self.moe_kernel.fused_experts.row_dtype = self.row_dtype
        if loaded.keys() != self.in_use.keys():
            raise RuntimeError(f"the new 4-bit experts have biases, unlike the first. {_WAY_OUT}")
        for name, parameter in self.in_use.items():
            parameter.data.copy_(loaded[name])
            setattr(layer, name, parameter)


@cache
def _ours(stock: type) -> type:
    """With the same name, since vLLM's weight loaders tell the methods apart by name."""
    return type(stock.__name__, (_Method, stock), {"stock_class": stock, "__module__": __name__})


def _get_quant_method(self: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
    method = _stock_method(self, prefix, quant_config, moe_config)
    if (row := method_of(method)) is None:
        return method
    why = experts.why_not_config(moe_config) or tried(_why_not, self, moe_config, row, method)
    self._segment_gemm_why_not = why
    if not why:
        method.__class__ = _ours(method.__class__)
        method.row, method.experts_cls = row, PackedExperts
        method.row_dtype = torch.float8_e4m3fn if _rows_asked_for(self, method)[0] else None
    return method


def _why_not_direct(model: nn.Module, *args: Any, **kwargs: Any) -> str | None:
    """A direct reload writes the checkpoint into memory that we have freed. Given a reason, vLLM
    reloads the model layer by layer instead."""
    if any(isinstance(getattr(each, "quant_method", None), _Method) for each in model.modules()):
        return "segment_gemm's 4-bit experts"
    return _stock_refusal(model, *args, **kwargs)


@cache
def install() -> None:
    """vLLM has no registry for 4-bit back ends."""
    RoutedExperts._get_quant_method = _get_quant_method
    if _stock_refusal:
        compat.direct._module_refusal = _why_not_direct
