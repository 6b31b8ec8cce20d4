"""The launchers of the GEMM calls."""

from segment_gemm.kernels.common.scales import quantize_fp8

from .grouped import launch as grouped_gemm
from .launch import contiguous_gemm, masked_gemm, problem_of, segment_gemm
from .padding import launch as pad_segments
from .ragged_k import launch as ragged_k

__all__ = [
    "contiguous_gemm",
    "grouped_gemm",
    "masked_gemm",
    "pad_segments",
    "problem_of",
    "quantize_fp8",
    "ragged_k",
    "segment_gemm",
]
