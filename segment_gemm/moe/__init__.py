"""Mixture-of-experts layers."""

from .expert_lora import ExpertLora
from .experts import fused_experts
from .layer import MoE
from .precompile import warmup

__all__ = ["ExpertLora", "MoE", "fused_experts", "warmup"]
