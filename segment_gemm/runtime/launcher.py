"""Turns a program's launches into one Python function, with one C call for each kernel.

Triton's launcher walks the arguments and encodes every TMA descriptor on each launch, which takes
longer than the launch itself. The generated function has all that spelled out, like this:

    def launch(stream, addresses, values):
        c0(values[2], 1, 1, stream, ..., *encoded(c1, addresses[1]), (addresses[0], 4096, 1), ...)
"""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from triton.compiler import CompiledKernel

from . import sizes, triton_compat
from .compiler import Address
from .operands import Descriptor, Hint, Launch, Operand, Word, map_leaves

MAX_CACHED_DESCRIPTORS = 16384  # about 10 MiB

Launcher = Callable[[int, list[int], Sequence[int]], None]


class _Source(str):
    """An expression in the generated function."""


class _Encoder:
    """Makes one descriptor argument of one kernel, for any address."""

    def __init__(self, descriptor: Descriptor, code: CompiledKernel, nth: int) -> None:
        self._make, self._dtype = descriptor.make, descriptor.operand.dtype
        self._template, self._code, self._nth = self.describe(0), code, nth

    def describe(self, address: int) -> Any:
        return self._make(Address(address, self._dtype))

    def encode(self, address: int) -> tuple[Any, ...]:
        descriptor = triton_compat.copied(self._template)  # making a new one would validate it
        descriptor.base = Address(address, self._dtype)
        return triton_compat.encode_descriptor(self._code, self._nth, descriptor)


# A server's steps come back to the same addresses, whatever their sizes.
_encoded = functools.lru_cache(MAX_CACHED_DESCRIPTORS)(_Encoder.encode)


def _launch_publicly(code: CompiledKernel, grid: tuple[int, ...], stream: int, *args: Any) -> None:
    """Through Triton's own launcher, which may ask for scratch."""

    def launch() -> None:
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.uint8, device="cuda"))
        code[grid](*args, stream=stream)

    contextvars.copy_context().run(launch)  # so that the caller's allocator stays as it was


class Writer:
    """Collects the function's lines, and the objects that they name."""

    def __init__(self) -> None:
        self._lines = ["def launch(stream, addresses, values):", "pass"]
        self._names: dict[str, Any] = {"encoded": _encoded}

    @property
    def source(self) -> str:
        return "\n    ".join(self._lines)

    def add(self, code: CompiledKernel, launch: Launch) -> None:
        direct, encoders = triton_compat.can_launch_directly(code), 0
        # The C call has only the kernel's handle, and Triton 3.9 unloads a kernel that is dropped.
        self._names[f"kernel{len(self._lines)}"] = code

        def argument(arg: Any) -> Any:
            nonlocal encoders
            if isinstance(arg, Word | Hint):
                return argument(arg.value)
            if isinstance(arg, sizes.Size):
                return _Source(f"values[{arg.trace.output(arg)}]")
            if isinstance(arg, Operand):
                offset = self._text(argument(arg.offset))
                return _Source(f"addresses[{arg.slot}]" + ("" if offset == "0" else f" + {offset}"))
            if isinstance(arg, Descriptor):
                encoder, at = self._text(_Encoder(arg, code, encoders)), argument(arg.operand)
                encoders += 1
                return _Source(
                    f"*encoded({encoder}, {at})" if direct else f"{encoder}.describe({at})"
                )
            return arg

        grid, stream = map_leaves(argument, (*launch.grid, 1, 1)[:3]), _Source("stream")
        args = (*map_leaves(argument, launch.args), *(None for _ in launch.constants))
        if direct:
            function, args = triton_compat.c_call(code, grid, stream, args)
        else:
            function, args = _launch_publicly, (code, grid, stream, *args)
        self._lines.append(self._text(function) + self._text(args))

    def define(self) -> Launcher:
        launcher: Launcher = sizes.define(self.source, "launch", self._names)
        return launcher

    def _text(self, value: Any) -> str:
        if isinstance(value, _Source):
            return value
        if isinstance(value, tuple):
            return f"({''.join(f'{self._text(item)}, ' for item in value)})"
        if value is None or type(value) in (int, bool):
            return repr(value)
        self._names[name := f"c{len(self._names)}"] = value
        return name
