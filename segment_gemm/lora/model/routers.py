"""Finds out by trial whether a router's logits are one linear product, which LoRA can change."""

import contextlib
import inspect
import itertools

import torch
from torch import Tensor, nn

from .patches import LinearHook


def logits_dtype(module: nn.Module) -> torch.dtype | None:
    """None unless a trial token shows that the router makes one linear product with its weight."""
    weight = getattr(module, "weight", None)
    if not isinstance(weight, Tensor) or weight.ndim != 2 or not weight.is_floating_point():
        return None
    experts, hidden = weight.shape
    tokens = weight.new_zeros(1, hidden), weight.new_zeros(1, 1, hidden)
    # A further argument may be a bias for each expert, the token's id or another hidden state.
    others = weight.new_zeros(experts), weight.new_zeros(1, 1, dtype=torch.int64), tokens[0]
    for names, token, other in itertools.product(_further_arguments(module), tokens, others):
        trial = LinearHook(weight, lambda x, logits: logits)
        with contextlib.suppress(Exception), torch.no_grad(), trial:  # a wrong guess may raise any
            module.forward(token, **dict.fromkeys(names, other))
            return trial.seen[0] if len(trial.seen) == 1 else None
    return None


def _further_arguments(module: nn.Module) -> tuple[list[str], list[str]]:
    """The required ones; then also those that default to None, as a config may still need them."""
    _, *rest = inspect.signature(module.forward).parameters.values()
    named = [each for each in rest if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    required = [each.name for each in named if each.default is each.empty]
    return required, required + [each.name for each in named if each.default is None]
