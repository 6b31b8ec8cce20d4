"""How each of vLLM's methods for 4-bit experts holds a checkpoint, before it repacks anything."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from segment_gemm.weights import stored
from segment_gemm.weights.packed import PackedWeights, pack_4bit

from .compat import METHODS

MX_GROUP = 32


class VllmMethod(NamedTuple):
    format: stored.StoredFormat
    # vLLM's parameters for the values, the scales and any zero points, after "w13_" or "w2_".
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


def _why_not_bits(bits: int) -> str:
    return "" if bits == 4 else f"they have {bits} bits"


_COMPRESSED = f"{METHODS}.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
_MXFP4 = VllmMethod(stored.CT_MXFP4, ("weight_packed", "weight_scale"))
# By vLLM's class. A model's subclass of one may do anything with its weights, so it is not served.
SERVED = {
    f"{METHODS}.mxfp4:GptOssMxfp4MoEMethod": VllmMethod(
        stored.CT_MXFP4, ("weight", "weight_scale"), multiple=MX_GROUP
    ),
    f"{METHODS}.mxfp4:PackedMxfp4MoEMethod": _MXFP4,
    f"{_COMPRESSED}_w4a4_mxfp4:CompressedTensorsW4A4Mxfp4MoEMethod": _MXFP4,
    f"{_COMPRESSED}_wna16:CompressedTensorsWNA16MoEMethod": VllmMethod(
        stored.CT_INT4.replacing(zero_points=stored.CT_ZERO_POINTS),
        ("weight_packed", "weight_scale", "weight_zero_point"),
        group=lambda method: method.group_size,
        why_not=lambda method: _why_not_bits(method.num_bits),
    ),
    f"{METHODS}.auto_awq:AutoAWQMoEMethod": VllmMethod(
        stored.AWQ,
        ("qweight", "scales", "qzeros"),
        group=lambda method: method.quant_config.group_size,
        why_not=lambda method: "" if method.quant_config.zero_point else "they have no zero points",
    ),
    # vLLM admits only symmetric files without act-order, so their zero points are all 8.
    f"{METHODS}.auto_gptq:AutoGPTQMoEMethod": VllmMethod(
        stored.GPTQ,
        ("qweight", "scales"),
        group=lambda method: method.quant_config.group_size,
        why_not=lambda method: _why_not_bits(method.quant_config.weight_bits),
    ),
}


def method_of(method: Any) -> VllmMethod | None:
    method = getattr(method, "old_quant_method", method)  # under LoRA
    cls = getattr(method, "stock_class", type(method))  # once it is ours
    return SERVED.get(f"{cls.__module__}:{cls.__name__}")
