"""Many LoRA adapters in one batch."""

from .delta import add_delta, expand, shrink
from .planning import plan

__all__ = ["add_delta", "expand", "plan", "shrink"]
