"""Reaches the logits inside a router, which returns only its decisions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_CASTS = (Tensor.float, Tensor.to, Tensor.type)


class Logits(TorchFunctionMode):
    """Passes the input and result of each `F.linear` on `weight`, or a cast, through `change`."""

    def __init__(self, weight: Tensor, change: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.seen: list[torch.dtype] = []
        self._weights = [weight]
        self._change = change

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is nn.functional.linear and len(args) > 1 and self._is_weight(args[1]):
            self.seen.append(result.dtype)
            return self._change(args[0], result)
        if func in _CASTS and self._is_weight(args[0]):
            self._weights.append(result)
        return result

    def _is_weight(self, value: object) -> bool:
        return any(value is weight for weight in self._weights)


def logits_dtype(module: nn.Module) -> torch.dtype | None:
    """None unless a trial token shows that the router makes one linear product with its weight."""
    weight = getattr(module, "weight", None)
    if not isinstance(weight, Tensor) or weight.ndim != 2 or not weight.is_floating_point():
        return None
    token = weight.new_zeros(1, weight.shape[1])
    try:
        with torch.no_grad(), Logits(weight, lambda x, logits: logits) as trial:
            module.forward(token)
    except Exception:  # it needs more than tokens, as a hash router does, and may raise anything
        return None
    return trial.seen[0] if len(trial.seen) == 1 else None
