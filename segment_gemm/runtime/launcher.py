"""Binds a compiled kernel to a stream and addresses, so that launching it is one C call."""

import contextvars
from collections.abc import Callable
from functools import cache, partial
from operator import itemgetter
from typing import Any

import torch
import triton

from . import triton_compat
from .compiler import Address
from .operands import Descriptor, Operand, Word

Binder = Callable[[int, list[int]], Callable[[], None]]


def binder(code: Any, grid: tuple[int, ...], args: tuple[Any, ...]) -> Binder:
    """A function from a stream and the tensors' addresses to a launch."""
    values: list[Any] = []  # every argument and tuple of them; a call redoes the ones that change
    pointers: list[tuple[int, int, int]] = []
    derived: list[tuple[int, Callable[[list[Any]], Any]]] = []

    def add(arg: Any) -> int:
        if isinstance(arg, Word):
            return add(arg.value)
        if isinstance(arg, Operand):
            pointers.append((len(values), arg.slot, arg.offset))
        elif isinstance(arg, Descriptor):
            template, base = arg.make(Address(0, arg.operand.dtype)), add(arg.operand)
            derived.append((len(values), partial(_pointed, template, base)))
        elif isinstance(arg, tuple) and arg:
            items = [add(item) for item in arg]
            gather = itemgetter(*items) if items[1:] else lambda now: (now[items[0]],)
            derived.append((len(values), gather))
        values.append(int(arg) if isinstance(arg, int) else arg)
        return len(values) - 1

    add(args)
    defer, grid = _deferred(code), (*grid, 1, 1)[:3]

    def bind(stream: int, addresses: list[int]) -> Any:
        now = values.copy()
        for at, slot, offset in pointers:
            now[at] = addresses[slot] + offset
        for at, make in derived:
            now[at] = make(now)
        return defer(grid, stream, now[-1])

    return bind


@cache
def _deferred(code: Any) -> Callable[..., Callable[[], None]]:
    """A function of (grid, stream, arguments) that returns the launch."""
    if triton_compat.KNOWN_RELEASE and not triton_compat.needs_global_scratch(code):
        return triton_compat.deferred_launcher(code)
    return lambda grid, stream, args: partial(_launch_publicly, code, grid, stream, args)


def _launch_publicly(code: Any, grid: tuple[int, ...], stream: int, args: tuple[Any, ...]) -> None:
    """Through Triton's own launcher, which may ask for scratch."""

    def launch() -> None:
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.uint8, device="cuda"))
        code[grid](*args, stream=stream)

    contextvars.copy_context().run(launch)  # so that the caller's allocator stays as it was


def _pointed(template: Any, base: int, values: list[Any]) -> Any:
    """A copy of a descriptor at another address, without validating it again."""
    descriptor = triton_compat.copied(template)
    descriptor.base = Address(values[base], template.base.dtype)
    return descriptor
