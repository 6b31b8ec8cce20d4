"""Mixture-of-experts layers."""

from .ahead import warmup
from .experts import fused_experts
from .layer import MoE

__all__ = ["MoE", "fused_experts", "warmup"]
