"""Saved pickles of quantised layers look up their FP8 weights' class and their hook here."""

from segment_gemm.weights.fp8 import Fp8Weights, _check_saved

__all__ = ["Fp8Weights", "_check_saved"]
