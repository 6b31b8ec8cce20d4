"""Stands in for a layer's forward, as to run a hook between its product and its collective."""

from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from .routers import Logits
from .sharding import INNER_FORWARD

Hook = Callable[[nn.Module, tuple[Any, ...], dict[str, Any], Any], Tensor | None]


class Splice:
    """Stands in for a module's forward until `remove`."""

    def __init__(self, path: str, module: nn.Module, hook: Hook, idle: Callable[[], bool]) -> None:
        self._path, self._module, self._hook, self._idle = path, module, hook, idle
        self._overridden = "forward" in vars(module)
        self.original: Any = module.forward
        module.forward = self.forward  # type: ignore[method-assign]

    def remove(self) -> None:
        del self._module.forward
        if self._overridden:
            self._module.forward = self.original  # type: ignore[method-assign]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.forward)(*args, **kwargs)
        return (self.original if self._idle() else self._adapted)(*args, **kwargs)

    def _adapted(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _changed(self, x: Tensor, product: Tensor) -> Tensor:
        changed = self._hook(self._module, (x,), {}, product)
        return product if changed is None else changed


class InWrapper(Splice):
    """Runs a copy of Transformers' wrapper whose inner forward is hooked."""

    def __init__(self, path: str, module: nn.Module, hook: Hook, idle: Callable[[], bool]) -> None:
        super().__init__(path, module, hook, idle)
        wrapper, cells = self.original, list(self.original.__closure__)
        at = wrapper.__code__.co_freevars.index(INNER_FORWARD)
        self._inner, cells[at] = cells[at].cell_contents, CellType(self._hooked)
        self._copy = FunctionType(wrapper.__code__, wrapper.__globals__, closure=tuple(cells))

    def _hooked(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._changed(x, self._inner(x, *args, **kwargs))

    def _adapted(self, *args: Any, **kwargs: Any) -> Any:
        return self._copy(*args, **kwargs)


class AtProduct(Splice):
    """Hooks the `F.linear` that a hand-made forward applies to its weight."""

    def _adapted(self, *args: Any, **kwargs: Any) -> Any:
        weight: Any = self._module.weight
        with Logits(weight, self._changed) as products:
            output = self.original(*args, **kwargs)
        if not products.seen:
            raise ValueError(
                f"{self._path} did not call F.linear(x, self.weight), so an adapter cannot be "
                "added before its collective; compute its product that way"
            )
        if len(products.seen) > 1:
            raise ValueError(
                f"{self._path} called F.linear on its weight {len(products.seen)} times, so its "
                "tokens cannot be matched to rows; compute its product in one call"
            )
        return output
