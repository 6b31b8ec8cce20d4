"""Grouped GEMM for LoRA and MoE serving, in Triton."""

import sys

from . import gemm, lora, moe, parallel
from .gemm.contiguous import contiguous_gemm
from .gemm.grouped import grouped_gemm
from .gemm.masked import masked_gemm
from .gemm.offsets import grouped_mm, pad_segments
from .gemm.precompile import explain, warmup
from .gemm.quantize import quantize_fp8
from .gemm.wrapper import SegmentGEMMWrapper
from .integrations import register_transformers, transformers_layers
from .weights.packed import PackedWeights, pack_4bit

__version__ = "0.1.0"
__all__ = [
    "PackedWeights",
    "SegmentGEMMWrapper",
    "contiguous_gemm",
    "explain",
    "gemm",
    "grouped_gemm",
    "grouped_mm",
    "lora",
    "masked_gemm",
    "moe",
    "pack_4bit",
    "pad_segments",
    "parallel",
    "quantize_fp8",
    "register_transformers",
    "transformers_layers",
    "warmup",
]

# Public names were once defined in these modules, and imports and pickles may still say so.
for _old, _module in {
    "ahead": gemm.precompile,
    "fp8": gemm.quantize,
    "grouped": gemm.grouped,
    "masked": gemm.masked,
    "wrapper": gemm.wrapper,
    "lora.ahead": lora.precompile,
    "lora.fused": lora.fused_linear,
    "moe.ahead": moe.precompile,
}.items():
    _package, _, _name = f"{__name__}.{_old}".rpartition(".")
    sys.modules[f"{_package}.{_name}"] = _module
    setattr(sys.modules[_package], _name, _module)
