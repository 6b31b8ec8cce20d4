"""The way from a public call to its launches: eager, under torch.compile, or with autograd on.

An eager call is checked and scheduled once, and later ones replay its program from `cache`, going
around torch's dispatcher. Under a tracer or a dispatch mode, the call is a torch operator instead.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from segment_gemm.scheduler import Device, path_for

from . import autograd, cache, calls, checks, devices, keys, rehearsal, sizes, subclasses, tuned
from .bound import Bound
from .operands import Operand
from .program import Program, build_lock
from .schema import Schema
from .torch_compat import (
    TensorGuards,
    dual_level,
    increment_versions,
    may_be_intercepted,
    share_storage,
)

Record = TypeVar("Record", bound=calls.Call)
Launcher = Callable[[Program, Any], None]

_library = torch.library.Library("segment_gemm", "FRAGMENT")
programs = cache.Cache(cache.MAX_BYTES)  # of `Replay`s and of families


class Op(Generic[Record]):
    """An operator that writes its first argument. Call it with its record's flat `Schema`.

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
        record: type[Record],
        *,
        check: Callable[[Record], Tensor],
        launcher: Callable[[], Launcher],
        reference: Callable[[Record], None],
        stage: Callable[[Record], Record] = lambda call: call,
    ) -> None:
        self._name = name
        self.check, self._launcher, self._reference = check, launcher, reference
        self._stage, schema = stage, Schema(record)
        self.record: Callable[[Sequence[Any]], Any] = schema.build
        self._values, self._names = schema.flatten, schema.names
        self._batched = [self._names.index(name) for name in record.BATCHED.split()]
        self._tensors = [at for at, kind in enumerate(schema.types) if "Tensor" in kind]
        inputs = map(" ".join, zip(schema.types[1:], self._names[1:], strict=True))
        _library.define(f"{name}(Tensor(a!) {self._names[0]}, {', '.join(inputs)}) -> ()")
        _library.impl(name, self._dispatched, "CompositeExplicitAutograd")
        torch.library.register_fake(f"segment_gemm::{name}", lambda *args: None, lib=_library)
        self._operator = getattr(torch.ops.segment_gemm, name).default

    def __call__(self, out: Tensor | None, /, *args: Any) -> Tensor:
        if torch.compiler.is_compiling():
            return self._traced(out, args)
        if may_be_intercepted() and rehearsal.current.get() is None:
            return self._unwrapped(out, args, intercepted=True)
        return self._eager(out, args)

    def run(self, call: Record) -> Tensor:
        """The same, from a record."""
        return self(*self._values(call))

    def bind(
        self,
        call: Sequence[Any],
        shape: Sequence[int] | None,
        guarded: dict[str, Any],
        trusted: Sequence[str],
    ) -> Bound | None:
        """The quickest way, if there is one, to repeat the eager `self(*call)` that was just made.

        Each repeat has a new output of `shape`, and new tensors for the fields that are `guarded`
        or `trusted`. A guarded one must be laid out as its example here, which like `shape` may
        split the field's rows over several axes. The call's other tensors are kept. With no
        `shape`, the first guarded tensor is the output.
        """
        if TensorGuards is None or may_be_intercepted():
            return None
        described = keys.describe(call, self._tensors, [], [])
        replay = programs.get((*described, self._name, devices.invariant))
        if not replay or (program := replay.variant.program).tf32 is not None:  # it can be switched
            return None
        if program.prologue and shape != replay.shape:  # torch would see the other shapes
            return None
        bound = Bound(replay, shape and (*shape,), guarded, trusted, [*_named(self._names, call)])
        return bound if bound.accepts(*guarded.values()) else None

    def operands(self, call: Record) -> Any:
        """A call, checked, as its launcher sees it. The tensors may be meta tensors."""
        values = self.check(call), *self._values(call)[1:]
        return self.record(Operand.of_each(values, []))

    def _traced(self, out: Tensor | None, args: Any) -> Tensor:
        devices.is_batch_invariant()  # torch's CUDA graphs of the other mode must not be replayed
        checked = self.check(self.record((out, *args)))
        if dual_level() != -1:
            autograd.refuse_tangents([t for _, t in _named(self._names, (out, *args))], traced=True)
        if torch.is_grad_enabled() and (inputs := autograd.needing_grad((out, *args))):
            return autograd.write(self, checked, args, inputs)
        self._operator(checked, *args)
        return checked

    def _dispatched(self, out: Tensor, *args: Any) -> None:
        autograd.refuse_tangents((), traced=True)
        with torch.no_grad():
            self._eager(out, args)

    def _unwrapped(self, out: Tensor | None, args: Any, intercepted: bool) -> Tensor:
        """For a call that a tracer must see, or that has tensors with no memory of their own."""
        args = [
            subclasses.unwrap(name, arg) for name, arg in zip(self._names[1:], args, strict=True)
        ]
        out = subclasses.unwrap(self._names[0], out)
        if intercepted or any(
            subclasses.is_traced(t) for _, t in _named(self._names, (out, *args))
        ):
            return self._traced(out, args)
        return self._eager(out, args)

    def _eager(self, out: Tensor | None, args: Any) -> Tensor:
        tensors: list[Tensor] = []
        addresses: list[int] = []
        try:
            described = keys.describe((out, *args), self._tensors, tensors, addresses)
        except subclasses.Wrapped:
            return self._unwrapped(out, args, intercepted=False)
        key = (*described, self._name, devices.invariant)
        if dual_level() != -1:
            autograd.refuse_tangents(tensors, traced=False)
        if torch.is_grad_enabled() and (inputs := [t for t in tensors if t.requires_grad]):
            return autograd.write(self, self.check(self.record((out, *args))), args, inputs)
        try:
            replay = programs.get(key) or self._from_family(key, len(tensors))
        except (TypeError, ValueError):  # an argument of the wrong kind, which the check will name
            replay = None
        if replay is None or (
            replay.variant.program.tf32 is not None and _is_stale(replay.variant)
        ):
            return self._first_time(key, out, args)
        variant, shape, values = replay
        if out is None:
            out = torch.empty(shape, dtype=variant.dtype, device=variant.device)
            tensors.insert(0, out)
            addresses.insert(0, out.data_ptr())
        else:
            for tensor in tensors[1:]:
                if share_storage(out, tensor):
                    self._check_overlap(out, args)  # of every input
                    break
            increment_versions((out,))
        variant.program.run(tensors, addresses, values)
        return out

    def _check_overlap(self, out: Tensor, args: Any) -> None:
        checks.writable(self._names[0], out, _named(self._names[1:], args))

    def _from_family(self, key: tuple[Any, ...], tensors: int) -> cache.Replay | None:
        family, batch = keys.family_of(key, self._batched)
        if (root := programs.get(family)) is None:
            return None
        if isinstance(found := cache.find(root, batch), cache.DeadEnd):
            return None
        programs.put(key, found, tensors * cache.BYTES_PER_TENSOR)
        return found

    def _first_time(self, key: tuple[Any, ...], given: Tensor | None, args: Any) -> Tensor:
        out = self.check(self.record((given, *args)))
        if given is not None:
            self._check_overlap(out, args)
        call = self.record((out, *args))
        if out.is_meta and (rehearsed := rehearsal.current.get()):
            if path_for(call.backend, rehearsed.device, call.format) != "torch":
                operands = Operand.of_each((out, *args), [])
                rehearsed.programs.append(self._build(operands, rehearsed.device, rehearsed.index))
            return out
        path = devices.path(call.backend, out.device, call.format)
        if path != "torch":
            for name, tensor in _named(self._names, (out, *args)):
                subclasses.check_memory(name, tensor)
        elif devices.invariant and not out.is_cpu and not out.is_meta:
            raise ValueError(
                "backend is 'torch', whose sums depend on the batch, and set_batch_invariant is "
                "on; leave the backend out, or turn that mode off"
            )
        staged = self._stage(call)
        if path == "torch":
            with autograd.without_autocast(out):
                self._reference(staged)
        elif staged is not call and out.is_cuda:
            # Host metadata must be read on every call, so only the call that follows is cached.
            self.run(staged)
        else:
            tensors: list[Tensor] = []
            operands = Operand.of_each(self._values(staged), tensors)
            with build_lock:
                if staged is call:
                    replay = self._record_variant(key, operands, tensors, given is None)
                    program, values = replay.variant.program, replay.values
                else:
                    program = self._build(operands, devices.facts(out.device), out.device.index)
                    program.load()
                    values = ()
            program.run(tensors, [tensor.data_ptr() for tensor in tensors], values)
            increment_versions((out,))
        return out

    def _record_variant(
        self, key: tuple[Any, ...], operands: list[Any], tensors: list[Tensor], allocates: bool
    ) -> cache.Replay:
        """Record a call with symbolic sizes, and add it to its family."""
        trace, out = sizes.Trace(), tensors[0]
        for at in self._batched:
            if at > 0 or not allocates:
                operands[at] = keys.symbolic(operands[at], tensors, trace)
        if self._batched:  # the check's comparisons become guards, so a replay need not repeat it
            stand_ins = [keys.stand_in(operand, tensors) for operand in operands]
            checked = self.check(self.record((None if allocates else stand_ins[0], *stand_ins[1:])))
            if allocates:
                operands[0] = Operand.dense(0, out.dtype, *checked.shape)
            elif 0 in operands[0].strides:  # whether its elements are distinct depends on its shape
                sizes.pin(*operands[0].shape, *operands[0].strides)
        program = self._build(operands, devices.facts(out.device), out.device.index)
        program.load()
        evaluate = sizes.define(source := trace.source(operands[0].shape), "evaluate", {})
        variant = cache.Variant(program, evaluate, out.dtype, out.device, {})

        key_bytes = len(tensors) * cache.BYTES_PER_TENSOR
        program_bytes = (len(source) + program.source_length) * cache.BYTES_PER_CHARACTER
        family, batch = keys.family_of(key, self._batched)
        root = programs.get(family)
        if root is not None and isinstance(end := cache.find(root, batch), cache.DeadEnd):
            end.variant.after_guard[end.guard] = variant
        else:
            root = variant
        programs.put(family, root, key_bytes + program_bytes)
        replay = cache.find(variant, batch)
        assert isinstance(replay, cache.Replay), "a call passes its own guards"
        programs.put(key, replay, key_bytes)
        return replay

    def _build(self, operands: list[Any], device: Device, index: int | None) -> Program:
        call = self.record(operands)
        path = path_for(call.backend, device, call.format)

        def build(device: Device) -> Program:
            self._launcher()(program := Program(device, index, path), call)
            return program

        with build_lock:
            return tuned.record(build, call, device, path)


def _is_stale(variant: cache.Variant) -> bool:
    return variant.program.tf32 != devices.tf32_allowed()


def _named(names: list[str], args: Any) -> Iterator[tuple[str, Tensor]]:
    for name, arg in zip(names, args, strict=True):
        for item in arg if isinstance(arg, list) else [arg]:
            if isinstance(item, Tensor):
                yield name, item
