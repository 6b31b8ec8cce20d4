"""How each of vLLM's methods for 4-bit weights holds a checkpoint, before it repacks anything."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm import envs

from segment_gemm.weights import stored
from segment_gemm.weights.packed import PackedWeights, pack_4bit

from .compat import METHODS, get_current_vllm_config

MX_GROUP = GROUP_MULTIPLE = 32


class VllmMethod(NamedTuple):
    format: stored.StoredFormat
    # vLLM's parameters for the values, the scales and any zero points, after any "w13_" or "w2_".
    names: tuple[str, ...]
    group: Callable[[Any], int] = lambda method: MX_GROUP  # -1 for a whole row
    why_not: Callable[[Any], str] = lambda method: ""
    multiple: int = 1  # the loader pads each rank's intermediate size to this, with zeros

    def pack(self, values: Tensor, scales: Tensor, zeros: Tensor | None = None) -> PackedWeights:
        def decoded(role: str, experts: Tensor) -> Tensor:
            return torch.stack([self.format.fields[role].decode(each) for each in experts])

        values, scales = decoded("values", values), decoded("scales", scales)
        zeros = None if zeros is None else decoded("zero_points", zeros)
        return pack_4bit(values, scales, self.format.kind, zero_points=zeros)

    def repack(self, layer: Any, prefix: str = "") -> PackedWeights:
        """Leaves vLLM's parameters empty. A reload still looks them up for other ranks' experts."""
        names = [prefix + name for name in self.names]
        held = [getattr(layer, name).data for name in names if hasattr(layer, name)]
        packed = self.pack(*(each if prefix else each[None] for each in held))
        for name in (*names, f"{prefix}qzeros"):  # GPTQ's are not read
            if (loaded := getattr(layer, name, None)) is not None:
                loaded.data = loaded.new_empty(0)
        return packed

    def why_not_groups(self, method: Any, *depths: int) -> str:
        if (group := self.group(method)) == -1:
            return ""
        if group % GROUP_MULTIPLE:
            return f"their groups of {group} are not a multiple of {GROUP_MULTIPLE}"
        if any(depth % group for depth in depths):
            return f"their sizes on each rank are not multiples of their groups of {group}"
        return ""

    def why_not_layout(self, trial: nn.Module, shapes: dict[str, tuple[int, int, int]]) -> str:
        """Repacks a layer on the meta device. `shapes` are those of its weights, by prefix."""
        if {prefix: self.repack(trial, prefix).shape for prefix in shapes} != shapes:
            return "vLLM lays them out in another way"
        full = (name for name, parameter in trial.named_parameters() if parameter.numel())
        unread = [name for name in full if not name.endswith(("bias", "shape"))]
        return f"vLLM gives them a {unread[0]}" if unread else ""


def why_not_settings(layer: Any, **others: Any) -> str:
    """The first setting under which a layer's weights must stay in vLLM's layout. `others` are
    further ones, or take the place of these."""
    settings = get_current_vllm_config()
    offload = settings.offload_config
    options = {
        "fully_sharded_loras": settings.lora_config and settings.lora_config.fully_sharded_loras,
        # These ask for another precision.
        "quantization_config": layer.quant_config.online_quantization_config,
        "VLLM_HUMMING_INPUT_QUANT_CONFIG": envs.VLLM_HUMMING_INPUT_QUANT_CONFIG,
        "VLLM_STRICT_QUANT_SCHEME": getattr(envs, "VLLM_STRICT_QUANT_SCHEME", None),
        # These move the layer's parameters, or write into them in a layout of vLLM's.
        "cpu_offload_gb": offload.uva.cpu_offload_gb,
        "offload_group_size": offload.prefetch.offload_group_size,
        "weight_transfer_config": settings.weight_transfer_config,
        "load_format=ipc_cache": settings.load_config.load_format == "ipc_cache",
        "model_share_config": getattr(settings, "model_share_config", None),
        "VLLM_RELOAD_MODE=direct": envs.VLLM_RELOAD_MODE == "direct",
    }
    return next((f"{name} is set" for name, value in (options | others).items() if value), "")


def _why_not_bits(bits: int) -> str:
    return "" if bits == 4 else f"they have {bits} bits"


_MXFP4 = VllmMethod(stored.CT_MXFP4, ("weight_packed", "weight_scale"))
_INT4 = VllmMethod(
    stored.CT_INT4.replacing(zero_points=stored.CT_ZERO_POINTS),
    ("weight_packed", "weight_scale", "weight_zero_point"),
    group=lambda method: method.group_size,
    why_not=lambda method: _why_not_bits(method.num_bits),
)
_AWQ = VllmMethod(
    stored.AWQ,
    ("qweight", "scales", "qzeros"),
    group=lambda method: method.quant_config.group_size,
    why_not=lambda method: "" if method.quant_config.zero_point else "they have no zero points",
)
# vLLM admits only symmetric files without act-order, so their zero points are all 8.
_GPTQ = VllmMethod(
    stored.GPTQ,
    ("qweight", "scales"),
    group=lambda method: method.quant_config.group_size,
    why_not=lambda method: _why_not_bits(method.quant_config.weight_bits),
)

_CT = f"{METHODS}.compressed_tensors"
_CT_MOE = f"{_CT}.compressed_tensors_moe.compressed_tensors_moe"
# By vLLM's class. A model's subclass of one may do anything with its weights, so it is not served.
SERVED = {
    f"{METHODS}.mxfp4:GptOssMxfp4MoEMethod": VllmMethod(
        stored.CT_MXFP4, ("weight", "weight_scale"), multiple=MX_GROUP
    ),
    f"{METHODS}.mxfp4:PackedMxfp4MoEMethod": _MXFP4,
    f"{_CT_MOE}_w4a4_mxfp4:CompressedTensorsW4A4Mxfp4MoEMethod": _MXFP4,
    f"{_CT_MOE}_w4a8_mxfp4:CompressedTensorsW4A8Mxfp4MoEMethod": _MXFP4,
    f"{_CT_MOE}_wna16:CompressedTensorsWNA16MoEMethod": _INT4,
    f"{METHODS}.auto_awq:AutoAWQMoEMethod": _AWQ,
    f"{METHODS}.auto_gptq:AutoGPTQMoEMethod": _GPTQ,
}
_OWN_METHODS = {
    f"{METHODS}.auto_awq:AutoAWQLinearMethod": _AWQ,
    f"{METHODS}.auto_awq:AutoAWQMarlinLinearMethod": _AWQ,
    f"{METHODS}.auto_gptq:AutoGPTQLinearMethod": _GPTQ,
}
# For linear layers compressed-tensors has one method, and a scheme for each format.
LINEAR_METHODS = *_OWN_METHODS, f"{_CT}.compressed_tensors:CompressedTensorsLinearMethod"
LINEAR = _OWN_METHODS | {
    f"{_CT}.schemes.compressed_tensors_wNa16:CompressedTensorsWNA16": _INT4,
    f"{_CT}.schemes.compressed_tensors_w4a4_mxfp4:CompressedTensorsW4A4Mxfp4": _MXFP4,
}


def path_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__name__}"


def method_of(method: Any) -> VllmMethod | None:
    """Of experts."""
    method = getattr(method, "old_quant_method", method)  # under LoRA
    return SERVED.get(path_of(getattr(method, "stock_class", type(method))))  # once it is ours
