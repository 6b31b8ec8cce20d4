"""The pool's layers for a mixture of experts: the stacked experts, and their router."""

from typing import Any

import torch
from torch import Tensor, nn

from ..moe.experts import ExpertAdapters
from . import stacked
from .batch import Batch
from .layers import Layer, Linear
from .memory import Memory
from .routers import Logits
from .targets import Site


class Experts(Layer):
    """A pre-hook that hands the slots to the back end, whose GEMMs add them."""

    def __init__(
        self, site: Site, dtype: torch.dtype, memory: Memory, batch: Batch, rank: int
    ) -> None:
        super().__init__(site, dtype, memory, batch)
        shapes = [weight.shape for weight in stacked.weights(site.module)]
        self.wide = memory.reserve_wide(shapes, rank, dtype)

    def hook(self) -> Any:
        return self.site.module.register_forward_pre_hook(self.before, with_kwargs=True)

    def before(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.before)(module, args, kwargs)
        batch, site, wide = self.batch, self.site, self.wide
        capturing = batch.capturing()
        if not capturing and self.row not in batch.active:
            return None
        if (why := stacked.obstacle(module)) is not None:
            raise ValueError(f"{site.path} cannot take adapters: {why}")
        down: Any = module.down_proj
        if down.device != batch.device or not (down.dtype == self.dtype or stacked.is_fp8(module)):
            raise ValueError(
                f"{site.path} is {down.dtype} on {down.device}, but the pool is {self.dtype} on "
                f"{batch.device}; attach after moving the model"
            )
        x = args[0] if args else kwargs["hidden_states"]
        if not x.numel():
            return None
        slots = batch.tokens(site, x.shape[:-1], False, capturing).slots
        adapters = ExpertAdapters(slots, wide.slots, wide.columns, *wide.factors)
        return args, {**kwargs, "adapters": adapters}


class Router(Linear):
    """Stands in for a router's forward, to change the logits before it picks experts."""

    def hook(self) -> "Router":
        module = self.site.module
        self._overridden, self._forward = "forward" in vars(module), module.forward
        module.forward = self.route  # type: ignore[method-assign]
        return self

    def remove(self) -> None:
        del self.site.module.forward
        if self._overridden:
            self.site.module.forward = self._forward  # type: ignore[method-assign]

    def route(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.route)(*args, **kwargs)
        if self.row not in self.batch.active and not self.batch.capturing():
            return self._forward(*args, **kwargs)
        weight: Any = self.site.module.weight
        with Logits(weight, self._adapted) as logits:
            decisions = self._forward(*args, **kwargs)
        if len(logits.seen) != 1:
            raise ValueError(
                f"{self.site.path} did not compute its logits as one linear product this time; "
                "leave it out of the adapter and of targets="
            )
        return decisions

    def _adapted(self, x: Tensor, logits: Tensor) -> Tensor:
        changed = self(self.site.module, (x,), {}, logits)
        return logits if changed is None else changed
