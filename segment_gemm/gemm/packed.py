"""Saved pickles of 4-bit layers look their weights' class up here."""

from segment_gemm.weights.packed import PackedWeights

__all__ = ["PackedWeights"]
