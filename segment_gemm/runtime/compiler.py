"""Compiles a kernel for given stand-in arguments, once. Needs neither tensors nor a GPU."""

import hashlib
import threading
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from . import l2_hints, triton_compat
from .operands import VECTOR, Descriptor, Hint, Launch, Operand, Word, map_leaves, same_kind
from .sizes import Size

SOURCE_FOLDERS = ("kernels", "runtime", "scheduler")

# By kernel, device, options and every assumption that the code makes about its arguments.
compiled: dict[tuple[Any, ...], Any] = {}
# One for each kernel, which a second thread would otherwise compile again.
_locks: dict[Any, threading.Lock] = {}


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


def _leaf(vector: int, arg: Any) -> _Leaf:
    if isinstance(arg, Word):
        return _Leaf("i64")
    if isinstance(arg, Operand):
        return _Leaf(triton_compat.type_name(Address(0, arg.dtype)), 16 if arg.aligned else None)
    if isinstance(arg, Descriptor):
        return _Leaf(triton_compat.type_name(arg.make(Address(0, arg.operand.dtype))))
    if isinstance(arg, float):
        return _Leaf("fp32")
    value = arg.value if isinstance(arg, Hint) else arg
    if not isinstance(value, int | Size):
        return _Leaf("constexpr", value)
    multiple = None
    if isinstance(arg, Hint):
        if value == 1:
            return _Leaf("constexpr", 1)
        multiple = next((each for each in (vector, VECTOR) if value % each == 0), None)
    return _Leaf("i32" if -(2**31) <= value < 2**31 else "i64", multiple)


def _assumptions(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """All that the compiled code takes for granted about each argument."""
    flat: list[Any] = []
    map_leaves(flat.append, args)
    vector = max((arg.vector for arg in flat if isinstance(arg, Operand)), default=VECTOR)
    return tuple(map_leaves(partial(_leaf, vector), args))


@cache
def _sources() -> str:
    """A digest of all that the kernels are made of. It keys Triton's cache on disk."""
    digest = hashlib.sha256()
    for name in SOURCE_FOLDERS:
        folder = Path(__file__).parents[1] / name
        if not (files := sorted(folder.rglob("*.py"))):
            raise RuntimeError(f"{folder} has no sources, so stale kernels could be served")
        for path in files:
            digest.update(path.read_bytes())
    return digest.hexdigest()


def specialization(launch: Launch) -> tuple[Any, ...]:
    """Launches with equal ones share their compiled code."""
    leaves = _assumptions(launch.args)
    return leaves, launch.kernel.fn, *launch.constants.items(), *launch.options.items()


def load(code: Any) -> None:
    """Load a kernel on the current GPU. One that fails is forgotten, so that it can be retried."""
    try:
        triton_compat.load(code)
    except BaseException:
        for key in [key for key, each in compiled.copy().items() if each is code]:
            compiled.pop(key, None)
        raise


def compile_kernel(launch: Launch, capability: int, device_index: int | None) -> Any:
    leaves, *_ = key = (*specialization(launch), capability, device_index)
    with _locks.setdefault(key, threading.Lock()):
        return compiled.get(key) or compiled.setdefault(key, _compile(launch, leaves, capability))


def _compile(launch: Launch, leaves: Any, capability: int) -> Any:
    kernel, constants, options = launch.kernel, launch.constants, launch.options
    constexprs: dict[Any, Any] = dict(constants)
    attributes = {}

    def type_of(node: Any, path: tuple[int, ...]) -> Any:
        if not isinstance(node, _Leaf):
            return same_kind(node, [type_of(item, (*path, i)) for i, item in enumerate(node)])
        if node.type == "constexpr":
            constexprs[path] = node.fact
        elif node.fact:
            attributes[path] = [["tt.divisibility", node.fact]]
        return node.type

    types = type_of(leaves, ()) + ("constexpr",) * len(constants)
    ptxas = triton_compat.ptxas_release(capability)
    digest = f"{_sources()} {ptxas} {kernel.fn.__module__}.{kernel.fn.__name__}"
    source = triton_compat.source_of(kernel, digest, types, constexprs, attributes)
    code = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    return l2_hints.assemble(code, options)
