"""Many LoRA adapters in one batch."""

from .ahead import warmup
from .delta import add_delta, expand, shrink
from .fused import linear
from .planning import plan
from .pool import Pool, attach

__all__ = ["Pool", "add_delta", "attach", "expand", "linear", "plan", "shrink", "warmup"]
