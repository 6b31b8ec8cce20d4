"""Many LoRA adapters in one batch."""

from .delta import add_delta, expand, shrink
from .fused_linear import linear
from .planning import plan
from .pool import Pool, attach
from .precompile import explain, warmup

__all__ = ["Pool", "add_delta", "attach", "expand", "explain", "linear", "plan", "shrink", "warmup"]
