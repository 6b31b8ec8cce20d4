"""How each of vLLM's methods for 4-bit experts holds a checkpoint, before it repacks anything."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from segment_gemm.weights.packed import PackedWeights, pack_4bit

MX_GROUP = 32
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble of a word that holds each of its eight columns


class Format(NamedTuple):
    names: tuple[str, ...]  # vLLM's parameters, after "w13_" or "w2_"
    pack: Callable[..., PackedWeights]  # of those parameters; one that is absent is None
    group: Callable[[Any], int] = lambda method: MX_GROUP  # -1 for a whole row
    why_not: Callable[[Any], str] = lambda method: ""
    pads: bool = False  # whether the loader gives each rank whole groups, and pads with zeros


def _nibbles(words: Tensor, places: tuple[int, ...] = tuple(range(8))) -> Tensor:
    """int32 [..., n] as uint8 [..., 8n]."""
    return torch.stack([(words >> 4 * place & 15).byte() for place in places], -1).flatten(-2)


def _mxfp4(codes: Tensor, scales: Tensor) -> PackedWeights:
    return pack_4bit(codes, scales, "mxfp4")


def _compressed_int4(words: Tensor, scales: Tensor, zeros: Tensor | None) -> PackedWeights:
    """words [E, N, K/8], scales [E, N, groups], zeros [E, N/8, groups]."""
    zero_points = None if zeros is None else _nibbles(zeros.mT).mT
    return pack_4bit(words.view(torch.uint8), scales, "int4", zero_points=zero_points)


def _awq(words: Tensor, scales: Tensor, zeros: Tensor) -> PackedWeights:
    """words [E, K, N/8], scales [E, groups, N], zeros [E, groups, N/8]."""
    count, k, n = len(words), words.shape[1], scales.shape[2]
    codes = words.new_empty((count, k // 2, n), dtype=torch.uint8)
    for own, matrix in zip(codes, words, strict=True):
        nibbles = _nibbles(matrix, _AWQ_PLACES)
        own.copy_(nibbles[::2] | nibbles[1::2] << 4)
    return pack_4bit(codes.mT, scales.mT, "int4", zero_points=_nibbles(zeros, _AWQ_PLACES).mT)


def _gptq(words: Tensor, scales: Tensor, zeros: Tensor) -> PackedWeights:
    """words [E, K/8, N], scales [E, groups, N].

    vLLM admits only symmetric files without act-order. Their zero point is 8, which `zeros` holds
    as 7 or as 8, by the file's version.
    """
    return pack_4bit(words.mT.contiguous().view(torch.uint8), scales.mT, "int4")


def _why_not_bits(bits: int) -> str:
    return "" if bits == 4 else f"they have {bits} bits"


_METHODS = "vllm.model_executor.layers.quantization"
_COMPRESSED = f"{_METHODS}.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
# By vLLM's class. A model's subclass of one may do anything with its weights, so it is not served.
FORMATS = {
    f"{_METHODS}.mxfp4:GptOssMxfp4MoEMethod": Format(("weight", "weight_scale"), _mxfp4, pads=True),
    f"{_METHODS}.mxfp4:PackedMxfp4MoEMethod": Format(("weight_packed", "weight_scale"), _mxfp4),
    f"{_COMPRESSED}_w4a4_mxfp4:CompressedTensorsW4A4Mxfp4MoEMethod": Format(
        ("weight_packed", "weight_scale"), _mxfp4
    ),
    f"{_COMPRESSED}_wna16:CompressedTensorsWNA16MoEMethod": Format(
        ("weight_packed", "weight_scale", "weight_zero_point"),
        _compressed_int4,
        group=lambda method: method.group_size,
        why_not=lambda method: _why_not_bits(method.num_bits),
    ),
    f"{_METHODS}.auto_awq:AutoAWQMoEMethod": Format(
        ("qweight", "scales", "qzeros"),
        _awq,
        group=lambda method: method.quant_config.group_size,
        why_not=lambda method: "" if method.quant_config.zero_point else "they have no zero points",
    ),
    f"{_METHODS}.auto_gptq:AutoGPTQMoEMethod": Format(
        ("qweight", "scales", "qzeros"),
        _gptq,
        group=lambda method: method.quant_config.group_size,
        why_not=lambda method: _why_not_bits(method.quant_config.weight_bits),
    ),
}


def format_of(method: Any) -> Format | None:
    method = getattr(method, "old_quant_method", method)  # under LoRA
    cls = getattr(method, "stock_class", type(method))  # once it is ours
    return FORMATS.get(f"{cls.__module__}:{cls.__name__}")
