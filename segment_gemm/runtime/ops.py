"""The way from a public call to its launches: eager, under torch.compile, or with autograd on.

An eager call is checked and scheduled once for each combination of shapes, strides, dtypes,
alignments and options. Later ones replay the cached program, and go around torch's dispatcher.
"""

import dataclasses
import typing
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from segment_gemm.scheduler import Device, path_for

from . import autograd, calls, checks, devices
from .operands import Operand
from .program import Program

MAX_CACHED_CALLS = 4096
_PLAIN = frozenset([type(None), bool, int, float, str, tuple])
_SCHEMA_TYPES: dict[object, str] = {
    calls.T: "Tensor",
    typing.Annotated[calls.T, calls.WRITTEN]: "Tensor(b!)",
    typing.Optional[calls.T]: "Tensor?",  # noqa: UP045
    list[calls.T]: "Tensor[]",  # type: ignore[valid-type]
    calls.Count: "SymInt",
    **{kind: kind.__name__ for kind in (bool, int, float, str)},
}

Args = ParamSpec("Args")
Record = TypeVar("Record", bound=calls.Call)
Launcher = Callable[[Program, Any], None]

_library = torch.library.Library("segment_gemm", "FRAGMENT")


class _Cached(NamedTuple):
    program: Program
    shape: torch.Size  # these three describe the output
    dtype: torch.dtype
    device: torch.device
    tf32: bool | None  # torch's setting when the program was built, if it matters


cache: dict[tuple[Any, ...], _Cached] = {}


class Op(Generic[Args, Record]):
    """An operator that writes its first argument. Call it with its record's fields, in order.

    Args:
        record: its class in `calls`.
        check: validates all but the tensors' values, and returns the output. The record's output
            may still be None, and `check` then allocates it.
        launcher: returns the function that records its launches. It is not called before a kernel
            is needed, so the CPU path works without Triton.
        reference: computes it in PyTorch.
        stage: validates any metadata that it can read on the host, and returns a record with that
            metadata on the device. If there is none, it returns its argument.
    """

    def __init__(
        self,
        name: str,
        record: Callable[Concatenate[Tensor, Args], Record],
        *,
        check: Callable[[Record], Tensor],
        launcher: Callable[[], Launcher],
        reference: Callable[[Record], None],
        stage: Callable[[Record], Record] = lambda call: call,
    ) -> None:
        self._name = name
        self._record: Any = typing.get_origin(record)
        self._check, self._launcher, self._reference = check, launcher, reference
        self._stage = stage
        output, *inputs = fields = dataclasses.fields(typing.cast(Any, self._record))
        self._names = [field.name for field in fields]
        schema = ", ".join(f"{_SCHEMA_TYPES[field.type]} {field.name}" for field in inputs)
        _library.define(f"{name}(Tensor(a!) {output.name}, {schema}) -> ()")
        _library.impl(name, self._dispatched, "CompositeExplicitAutograd")
        torch.library.register_fake(f"segment_gemm::{name}", lambda *args: None, lib=_library)
        self._operator = getattr(torch.ops.segment_gemm, name).default

    def __call__(self, out: Tensor | None, /, *args: Args.args, **_: Args.kwargs) -> Tensor:
        if torch.compiler.is_compiling():
            return self._traced(out, args)
        return self._eager(out, args)

    def run(self, call: Record) -> Tensor:
        """The same, from a record."""
        return self(*self._values(call))  # type: ignore[call-arg]

    def program(self, call: Record, device: Device, index: int | None = None) -> Program:
        """The launches of a call on any GPU, present or not. The tensors may be meta tensors."""
        call = self._record(self._check(call), *self._values(call)[1:])
        return self._build(call, device, index)[0]

    def _values(self, call: Any) -> list[Any]:
        return [getattr(call, name) for name in self._names]

    def _traced(self, out: Tensor | None, args: Any) -> Tensor:
        checked = self._check(self._record(out, *args))
        if torch.is_grad_enabled() and (inputs := autograd.needing_grad((out, *args))):
            return autograd.write(self, checked, args, inputs)
        self._operator(checked, *args)
        return checked

    def _dispatched(self, out: Tensor, *args: Any) -> None:
        with torch.no_grad():
            self._eager(out, args)

    def _eager(self, out: Tensor | None, args: Any) -> Tensor:
        key: list[Any] = [self._name]
        tensors: list[Tensor] = []
        addresses: list[int] = []
        _describe((out, *args), key, tensors, addresses)
        if torch.is_grad_enabled() and (inputs := [t for t in tensors if t.requires_grad]):
            return autograd.write(self, self._check(self._record(out, *args)), args, inputs)
        try:
            known = cache.get(frozen := tuple(key))
        except TypeError:  # an argument that cannot be hashed: the check will name it
            known = None
        if known is None or (known.tf32 is not None and known.tf32 != devices.tf32_allowed()):
            return self._first_time(frozen, out, args)
        if out is None:
            out = torch.empty(known.shape, dtype=known.dtype, device=known.device)
            tensors.insert(0, out)
            addresses.insert(0, out.data_ptr())
        else:
            for tensor in tensors[1:]:
                if checks.share_storage(out, tensor):
                    self._check_overlap(out, args)
            torch.autograd.graph.increment_version(out)
        known.program.run(tensors, addresses)
        return out

    def _check_overlap(self, out: Tensor, args: Any) -> None:
        checks.writable(self._names[0], out, _named(self._names[1:], args))

    def _first_time(self, key: Any, given: Tensor | None, args: Any) -> Tensor:
        out = self._check(self._record(given, *args))
        if given is not None:
            self._check_overlap(out, args)
        call = self._record(out, *args)
        path = devices.path(call.backend, out.device, call.format)
        staged = self._stage(call)
        if path == "torch":
            self._reference(staged)
        elif staged is not call and out.is_cuda:
            # Host metadata must be read on every call, so only the call that follows is cached.
            self.run(staged)
        else:
            program, tensors = self._build(staged, devices.facts(out.device), out.device.index)
            program.load()
            program.run(tensors, [tensor.data_ptr() for tensor in tensors])
            if staged is call:
                if len(cache) >= MAX_CACHED_CALLS:
                    cache.clear()
                fp32 = any(tensor.dtype == torch.float32 for tensor in tensors)
                tf32 = devices.tf32_allowed() if fp32 else None
                cache[key] = _Cached(program, out.shape, out.dtype, out.device, tf32)
        torch.autograd.graph.increment_version(out)
        return out

    def _build(self, call: Any, device: Device, index: int | None) -> tuple[Program, list[Tensor]]:
        tensors: list[Tensor] = []
        operands = self._record(*Operand.of_each(self._values(call), tensors))
        program = Program(device, index, path_for(call.backend, device, call.format))
        self._launcher()(program, operands)
        return program, tensors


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
