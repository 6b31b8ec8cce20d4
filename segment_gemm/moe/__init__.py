"""Mixture-of-experts layers."""

from .expert_lora import ExpertLora
from .experts import fused_experts
from .explanation import explain
from .layer import MoE
from .precompile import warmup

__all__ = ["ExpertLora", "MoE", "explain", "fused_experts", "warmup"]
