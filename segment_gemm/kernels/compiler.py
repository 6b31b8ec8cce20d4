"""Compiles a kernel for given stand-in arguments, once. Needs neither tensors nor a GPU."""

import hashlib
import math
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type

from . import streaming
from .operands import VECTOR, Descriptor, Hint, Operand, Word

# By kernel, device, options and every assumption that the code makes about its arguments.
compiled: dict[tuple[Any, ...], Any] = {}


class Address:
    """All that Triton asks of a pointer argument or of a descriptor's base."""

    __slots__ = ("address", "dtype")

    def __init__(self, address: int, dtype: torch.dtype) -> None:
        self.address, self.dtype = address, dtype

    def data_ptr(self) -> int:
        return self.address


class _Leaf(NamedTuple):
    type: str
    fact: Any = None  # a constexpr's value, or what the argument is a multiple of


def _like(model: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    return tuple(items) if type(model) is tuple else type(model)(*items)


def map_leaves(function: Any, arg: Any) -> Any:
    """Apply `function` to each argument inside nested tuples."""
    if isinstance(arg, tuple):
        return _like(arg, [map_leaves(function, item) for item in arg])
    return function(arg)


def _assumptions(vector: int, arg: Any) -> _Leaf:
    if isinstance(arg, Word):
        return _Leaf("i64")
    if isinstance(arg, Operand):
        return _Leaf(mangle_type(Address(0, arg.dtype)), 16 if arg.aligned else None)
    if isinstance(arg, Descriptor):
        return _Leaf(mangle_type(arg.make(Address(0, arg.operand.dtype))))
    if isinstance(arg, float):
        return _Leaf("fp32")
    if not isinstance(arg, int) or (isinstance(arg, Hint) and arg == 1):
        return _Leaf("constexpr", int(arg) if isinstance(arg, Hint) else arg)
    multiple = math.gcd(arg, vector) if isinstance(arg, Hint) and arg % VECTOR == 0 else None
    return _Leaf("i32" if -(2**31) <= arg < 2**31 else "i64", multiple)


@cache
def _sources() -> str:
    """A digest of all that the kernels are made of."""
    package = Path(__file__).parents[1]
    files = sorted(
        path for part in ("kernels", "scheduler") for path in (package / part).rglob("*.py")
    )
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def compile_kernel(
    kernel: Any,
    args: tuple[Any, ...],
    constants: dict[str, Any],
    options: dict[str, Any],
    capability: int,
    device_index: int | None,
) -> Any:
    """`args` are the kernel's leading parameters, and `constants` the constexprs after them."""
    flat: list[Any] = []
    map_leaves(flat.append, args)
    vector = max((arg.vector for arg in flat if isinstance(arg, Operand)), default=VECTOR)
    leaves = map_leaves(partial(_assumptions, vector), args)
    key = (kernel.fn, capability, device_index, leaves, *constants.items(), *options.items())
    if key in compiled:
        return compiled[key]

    constexprs: dict[Any, Any] = dict(constants)
    attributes = {}

    def type_of(node: Any, path: tuple[int, ...]) -> Any:
        if not isinstance(node, _Leaf):
            return _like(node, [type_of(item, (*path, i)) for i, item in enumerate(node)])
        if node.type == "constexpr":
            constexprs[path] = node.fact
        elif node.fact:
            attributes[path] = [["tt.divisibility", node.fact]]
        return node.type

    types = type_of(leaves, ()) + ("constexpr",) * len(constants)
    source_type = triton.compiler.ASTSource
    if kernel.is_gluon():
        from .specialized.compat import GluonASTSource

        source_type = GluonASTSource
    signature = dict(zip(kernel.arg_names, types, strict=True))
    # Triton 3.6's own digest depends on what was compiled earlier, so its disk cache would miss.
    kernel.hash = f"{_sources()} {kernel.fn.__module__}.{kernel.fn.__name__}"
    source = source_type(kernel, signature, constexprs, attributes)
    code = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    return compiled.setdefault(key, streaming.assemble(code, options))
