"""Grouped GEMM for LoRA and MoE serving, in Triton."""

from . import gemm, lora, moe, parallel
from .gemm.contiguous import contiguous_gemm
from .gemm.explanation import explain
from .gemm.grouped import grouped_gemm
from .gemm.masked import masked_gemm
from .gemm.offsets import pad_segments
from .gemm.precompile import warmup
from .gemm.quantize import quantize_fp8
from .gemm.torch_forms import grouped_mm
from .gemm.wrapper import SegmentGEMMWrapper
from .integrations import from_pretrained, register_transformers, transformers_layers
from .runtime.devices import is_batch_invariant, set_batch_invariant
from .weights.packed import PackedWeights, pack_4bit

__version__ = "0.1.0"
__all__ = [
    "PackedWeights",
    "SegmentGEMMWrapper",
    "contiguous_gemm",
    "explain",
    "from_pretrained",
    "gemm",
    "grouped_gemm",
    "grouped_mm",
    "is_batch_invariant",
    "lora",
    "masked_gemm",
    "moe",
    "pack_4bit",
    "pad_segments",
    "parallel",
    "quantize_fp8",
    "register_transformers",
    "set_batch_invariant",
    "transformers_layers",
    "warmup",
]
