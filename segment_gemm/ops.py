"""The way from a public call to its launches: eager, under torch.compile, or with autograd on.

An eager call is validated and scheduled once for each combination of shapes, strides, dtypes,
alignments and options. Later ones replay the kept program, and go around torch's dispatcher.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import autograd, checks, devices

KEPT_CALLS = 4096
_PLAIN = frozenset([type(None), bool, int, float, str, tuple])

_library = torch.library.Library("segment_gemm", "FRAGMENT")


class _Kept(NamedTuple):
    program: Any
    shape: torch.Size  # these three describe the output
    dtype: torch.dtype
    device: torch.device
    tf32: bool | None  # torch's setting when the program was built, if it matters


kept: dict[tuple[Any, ...], _Kept] = {}


def _describe(args: Any, key: list[Any], tensors: list[Tensor], addresses: list[int]) -> None:
    for arg in args:
        if (kind := type(arg)) in _PLAIN:  # `isinstance` is slow to say that it is no tensor
            key.append(arg)
        elif kind is list:
            key.append(len(arg))
            _describe(arg, key, tensors, addresses)
        elif isinstance(arg, Tensor):
            tensors.append(arg)
            addresses.append(address := arg.data_ptr())
            key += arg.shape, arg.stride(), arg.dtype, arg.get_device(), address & 15
        else:
            key.append(arg)


def _named(names: list[str], args: Any) -> Iterator[tuple[str, Tensor]]:
    for name, arg in zip(names, args, strict=True):
        for item in arg if isinstance(arg, list) else [arg]:
            if isinstance(item, Tensor):
                yield name, item


def define(
    schema: str, check: Callable[..., Tensor]
) -> Callable[[Callable[..., Any]], Callable[..., Tensor]]:
    """Make an operator of a function that writes its first argument, and return its caller.

    `check(out, *args)` validates everything but the tensors' values, and returns `out`, or a new
    tensor if that is None. The function may return the program that it ran, to have it kept; the
    program's tensors must then be the function's own, in order.
    """

    def register(function: Callable[..., Any]) -> Callable[..., Tensor]:
        name = _library.define(f"{schema} -> ()")
        operator = getattr(torch.ops.segment_gemm, name).default
        names = [argument.name for argument in operator._schema.arguments]

        def call(out: Tensor | None, *args: Any) -> Tensor:
            if torch.compiler.is_compiling():
                return traced(out, args)
            return eager(out, args)

        def traced(out: Tensor | None, args: Any) -> Tensor:
            if torch.is_grad_enabled() and (inputs := autograd.needing_grad((out, *args))):
                return autograd.write(call, check(out, *args), args, inputs)
            operator(out := check(out, *args), *args)
            return out

        def eager(out: Tensor | None, args: Any) -> Tensor:
            key: list[Any] = [name]
            tensors: list[Tensor] = []
            addresses: list[int] = []
            _describe((out, *args), key, tensors, addresses)
            if torch.is_grad_enabled() and (inputs := [t for t in tensors if t.requires_grad]):
                return autograd.write(call, check(out, *args), args, inputs)
            try:
                known = kept.get(frozen := tuple(key))
            except TypeError:  # an argument that cannot be hashed: `check` will name it
                known = None
            if known is None or (known.tf32 is not None and known.tf32 != devices.tf32_allowed()):
                return first_time(frozen, out, args, tensors)
            if out is None:
                out = torch.empty(known.shape, dtype=known.dtype, device=known.device)
                tensors.insert(0, out)
                addresses.insert(0, out.data_ptr())
            else:
                for tensor in tensors[1:]:
                    if checks.share_storage(out, tensor):
                        checks.writable(names[0], out, _named(names[1:], args))
                torch.autograd.graph.increment_version(out)
            known.program.run(tensors, addresses)
            return out

        def first_time(key: Any, given: Tensor | None, args: Any, tensors: list[Tensor]) -> Tensor:
            out = check(given, *args)
            if given is not None:
                checks.writable(names[0], out, _named(names[1:], args))
            program = function(out, *args)
            torch.autograd.graph.increment_version(out)
            if program is not None:
                if len(kept) >= KEPT_CALLS:
                    kept.clear()
                fp32 = any(tensor.dtype == torch.float32 for tensor in tensors)
                tf32 = devices.tf32_allowed() if fp32 else None
                kept[key] = _Kept(program, out.shape, out.dtype, out.device, tf32)
            return out

        def dispatched(out: Tensor, *args: Any) -> None:
            with torch.no_grad():
                eager(out, args)

        _library.impl(name, dispatched, "CompositeExplicitAutograd")
        torch.library.register_fake(f"segment_gemm::{name}", lambda *args: None, lib=_library)
        return call

    return register
