"""Replacements for a module's forward, where a forward hook would come too late.

A sharded layer needs its delta before its collective, and a router before it picks experts.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from .sharding import INNER_FORWARD

Hook = Callable[[nn.Module, tuple[Any, ...], dict[str, Any], Any], Tensor | None]
# Transformers keeps these on a model: keys and values, and calls that are bound to the original.
_LEFT_BY_GENERATE = ("_cache", "_compiled_call", "_cached_continuous_batching_manager")
_CASTS = (Tensor.float, Tensor.to, Tensor.type)


class LinearHook(TorchFunctionMode):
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


class Override:
    """Replaces a method of one object, and not of its class, until `remove`."""

    def __init__(self, owner: Any, name: str, method: Callable[..., Any]) -> None:
        self.owner, self._name, self._overridden = owner, name, name in vars(owner)
        self.original: Any = getattr(owner, name, None)
        self._method = method
        setattr(owner, name, method)

    def remove(self) -> None:
        self.undo(vars(self.owner))

    def undo(self, attributes: dict[str, Any]) -> None:
        """In the owner's attributes, or in a copy of them."""
        attributes.pop(self._name, None)
        if self._overridden:
            attributes[self._name] = self.original

    def is_on_top(self, attributes: dict[str, Any]) -> bool:
        return attributes.get(self._name) is self._method


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> Override:
    """The method becomes `wrapper(owner, the original method, ...)`, and keeps its signature."""
    original = getattr(owner, name)
    method = functools.update_wrapper(functools.partial(wrapper, owner, original), original)
    return Override(owner, name, method)


class PlainCopies:
    """Until `remove`, leaves a pool's hooks out of a module's state, and so out of its copies."""

    def __init__(self, module: nn.Module, overrides: Sequence[Override], hooks: set[int]) -> None:
        self._module, self._overrides, self._hooks = module, overrides, hooks
        self._own = [Override(module, "__getstate__", self._state)]
        if parametrize.is_parametrized(module):  # its class has no state, and copies all it holds
            self._own.append(Override(module, "__deepcopy__", self._copy))

    def remove(self) -> None:
        for override in self._own:
            override.remove()

    def _state(self) -> Any:
        state = self._own[0].original()
        return self._plain(state) if isinstance(state, dict) else state

    def _copy(self, memo: dict[int, Any]) -> nn.Module:
        result = memo[id(self._module)] = object.__new__(type(self._module))
        vars(result).update(copy.deepcopy(self._plain(vars(self._module)), memo))
        return result

    def _plain(self, state: dict[str, Any]) -> dict[str, Any]:
        state = state.copy()
        for override in (*self._overrides, *self._own):
            if override.is_on_top(state):
                override.undo(state)
        for name in _LEFT_BY_GENERATE if "generation_config" in state else ():
            state.pop(name, None)
        for name, table in state.items():
            if name.startswith(("_forward_hooks", "_forward_pre_hooks")):
                state[name] = type(table)((k, v) for k, v in table.items() if k not in self._hooks)
        return state


class TransparentForward(Override):
    """A forward that changes no result. If another has been put on top, `remove` leaves both."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__(module, "forward", forward)

    def remove(self) -> None:
        if self.is_on_top(vars(self.owner)):
            super().remove()


class ForwardPatch(Override):
    """Stands in for a module's forward until `remove`."""

    traceable = False  # otherwise it breaks a compiled graph

    def __init__(self, path: str, module: nn.Module, hook: Hook, idle: Callable[[], bool]) -> None:
        self._path, self._module, self._hook, self._idle = path, module, hook, idle
        super().__init__(module, "forward", self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and not self.traceable:
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        return (self.original if self._idle() else self._adapted)(*args, **kwargs)

    def _adapted(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _changed(self, x: Tensor, product: Tensor) -> Tensor:
        changed = self._hook(self._module, (x,), {}, product)
        return product if changed is None else changed


class InWrapper(ForwardPatch):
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


class AtProduct(ForwardPatch):
    """Hooks the `F.linear` that a hand-made forward applies to its weight."""

    def _adapted(self, *args: Any, **kwargs: Any) -> Any:
        weight: Any = self._module.weight
        with LinearHook(weight, self._changed) as products:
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


class AtLogits(ForwardPatch):
    """Hooks the product inside a router, which returns only its decisions."""

    traceable = True

    def _adapted(self, *args: Any, **kwargs: Any) -> Any:
        weight: Any = self._module.weight
        products = LinearHook(weight, self._changed)
        with products:  # under torch.compile, `as` would give None
            decisions = self.original(*args, **kwargs)
        if len(products.seen) != 1:
            raise ValueError(
                f"{self._path} did not compute its logits as one linear product this time; "
                "leave it out of the adapter and of targets="
            )
        return decisions


class Unchanged(TransparentForward):
    """Puts a module's own forward in its instance, until `remove`.

    torch.compile does not check for hooks before it reuses a graph, so one traced without the pool,
    even from another copy of the model, would skip the adapters. It does check for this.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, module.forward)
