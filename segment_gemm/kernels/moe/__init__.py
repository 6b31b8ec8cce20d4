"""The launchers of the expert layer and of its router."""

from .launch import fused_experts, project
from .router import launch as route

__all__ = ["fused_experts", "project", "route"]
