"""Mixture-of-experts layers."""

from .experts import fused_experts
from .layer import MoE
from .precompile import warmup

__all__ = ["MoE", "fused_experts", "warmup"]
