"""Mixture-of-experts layers."""

from .experts import fused_experts

__all__ = ["fused_experts"]
