"""Binds a compiled kernel to a stream and addresses, so that launching it is one C call."""

import contextvars
import inspect
from collections.abc import Callable
from functools import cache, partial
from operator import itemgetter
from typing import Any

import torch
import triton
from triton.backends.nvidia.driver import wrap_handle_tensordesc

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
    prepare = partial(_preparer(code), *(*grid, 1, 1)[:3])
    header = (code.function, code.packed_metadata, None, None, None)

    def bind(stream: int, addresses: list[int]) -> Any:
        now = values.copy()
        for at, slot, offset in pointers:
            now[at] = addresses[slot] + offset
        for at, make in derived:
            now[at] = make(now)
        return prepare(stream, *header, *now[-1])

    return bind


@cache
def _preparer(code: Any) -> Callable[..., Callable[[], None]]:
    """Takes the arguments of Triton's launcher, and returns the launch instead of making it.

    The launcher encodes every TMA descriptor anew before its C call, which takes longer than the
    call. So a copy of it runs up to that point, once.
    """
    if isinstance(launcher := code.run, partial):  # it failed to load before: this raises why
        launcher()
    in_c = launcher.launch
    if code.metadata.global_scratch_size:
        return partial(partial, _with_allocator, launcher)
    if inspect.isfunction(in_c):
        in_c = inspect.getclosurevars(in_c).nonlocals["launcher"]
    descriptors = getattr(code.metadata, "tensordesc_meta", None)
    encode = wrap_handle_tensordesc(partial(partial, in_c), code.src.signature, descriptors)

    def prepare(*args: Any) -> Any:
        prepared, stopped = [], _copied(launcher)
        stopped.launch = lambda *arguments: prepared.append(encode(*arguments))
        stopped(*args)
        return prepared[0]

    return prepare


def _with_allocator(launcher: Callable[..., None], *args: Any) -> None:
    """Descriptors built on the device need scratch. A context of our own leaves the caller's."""

    def launch() -> None:
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.uint8, device="cuda"))
        launcher(*args)

    contextvars.copy_context().run(launch)


def _pointed(template: Any, base: int, values: list[Any]) -> Any:
    """A copy of a descriptor at another address, without validating it again."""
    descriptor = _copied(template)
    descriptor.base = Address(values[base], template.base.dtype)
    return descriptor


def _copied(original: Any) -> Any:
    """As `copy.copy`, in a fifth of the time."""
    duplicate = object.__new__(type(original))
    duplicate.__dict__.update(original.__dict__)
    return duplicate
