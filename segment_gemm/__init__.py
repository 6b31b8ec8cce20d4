"""Grouped GEMM for LoRA and MoE serving, in Triton."""

from . import gemm, lora, moe, parallel
from .ahead import explain, warmup
from .fp8 import quantize_fp8
from .gemm import grouped_mm, pad_segments
from .grouped import grouped_gemm
from .integrations import register_transformers, transformers_layers
from .masked import masked_gemm
from .wrapper import SegmentGEMMWrapper

__version__ = "0.1.0"
__all__ = [
    "SegmentGEMMWrapper",
    "explain",
    "gemm",
    "grouped_gemm",
    "grouped_mm",
    "lora",
    "masked_gemm",
    "moe",
    "pad_segments",
    "parallel",
    "quantize_fp8",
    "register_transformers",
    "transformers_layers",
    "warmup",
]
