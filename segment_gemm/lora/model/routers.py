"""Finds out by trial whether a router's logits are one linear product, which LoRA can change."""

import torch
from torch import Tensor, nn

from .patches import LinearHook


def logits_dtype(module: nn.Module) -> torch.dtype | None:
    """None unless a trial token shows that the router makes one linear product with its weight."""
    weight = getattr(module, "weight", None)
    if not isinstance(weight, Tensor) or weight.ndim != 2 or not weight.is_floating_point():
        return None
    token = weight.new_zeros(1, weight.shape[1])
    try:
        with torch.no_grad(), LinearHook(weight, lambda x, logits: logits) as trial:
            module.forward(token)
    except Exception:  # it needs more than tokens, as a hash router does, and may raise anything
        return None
    return trial.seen[0] if len(trial.seen) == 1 else None
