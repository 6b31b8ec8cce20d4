"""Grouped GEMM for LoRA and MoE serving, in Triton."""

from . import gemm, lora, moe
from .ahead import explain, warmup
from .gemm import grouped_mm, pad_segments
from .integrations import register_transformers, transformers_layers
from .wrapper import SegmentGEMMWrapper

__version__ = "0.1.0"
__all__ = [
    "SegmentGEMMWrapper",
    "explain",
    "gemm",
    "grouped_mm",
    "lora",
    "moe",
    "pad_segments",
    "register_transformers",
    "transformers_layers",
    "warmup",
]
