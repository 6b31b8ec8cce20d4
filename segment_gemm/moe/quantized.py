"""Saved pickles of FP8 layers look their weights' class up here."""

from segment_gemm.weights.fp8 import Fp8Weights

__all__ = ["Fp8Weights"]
