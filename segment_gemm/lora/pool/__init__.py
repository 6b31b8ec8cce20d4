"""Named adapters in slots, hooked to a model."""

from .pool import Pool, attach

__all__ = ["Pool", "attach"]
