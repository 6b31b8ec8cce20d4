"""Grouped GEMM for LoRA and MoE serving, in Triton."""

from . import gemm, lora, moe
from .ahead import explain, warmup
from .gemm import grouped_mm, pad_segments
from .wrapper import SegmentGEMMWrapper

__version__ = "0.1.0"
__all__ = ["SegmentGEMMWrapper", "explain", "gemm", "grouped_mm", "lora", "moe", "pad_segments", "warmup"]
