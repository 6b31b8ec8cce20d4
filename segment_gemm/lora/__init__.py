"""Many LoRA adapters in one batch."""

from .delta import add_delta, expand, shrink
from .fused_linear import linear
from .planning import Plan, plan
from .pool import Pool, attach
from .precompile import explain, warmup

__all__ = [
    "Plan",
    "Pool",
    "add_delta",
    "attach",
    "expand",
    "explain",
    "linear",
    "plan",
    "shrink",
    "warmup",
]
