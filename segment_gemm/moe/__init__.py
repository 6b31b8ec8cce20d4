"""Mixture-of-experts layers."""

from .ahead import warmup
from .experts import fused_experts

__all__ = ["fused_experts", "warmup"]
