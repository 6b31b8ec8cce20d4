"""Runs a public call on meta tensors, and reports the launches that its operators record.

The call's own checks, scheduler and launchers run, so no rule has a second copy here.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from segment_gemm.scheduler import Device, path_for
from segment_gemm.scheduler.tiles import Tile

from . import checks, devices, subclasses
from .program import Note, Program


@dataclass(frozen=True)
class ExplainedLaunch:
    """One launch. Work that is left to torch has no `grid`, and only a product has a `tile`."""

    name: str
    kernel: str
    grid: tuple[int, ...] | None
    tile: Tile | None
    reason: str

    def __str__(self) -> str:
        return f"{self.name} ({self.tile or self.kernel}): {self.reason}"


@dataclass(frozen=True)
class Explanation:
    """A call's path ("sm90", "sm80" or "torch"), its form and why, and its launches in order."""

    path: str
    form: str
    reason: str
    launches: tuple[ExplainedLaunch, ...]

    def __str__(self) -> str:
        lines = (f"  {nth}. {step}" for nth, step in enumerate(self.launches, 1))
        return "\n".join([f"{self.path}, {self.form}: {self.reason}", *lines])


def why_torch(backend: str) -> str:
    return "it was asked for" if backend == "torch" else "the tensors are on the CPU"


def meta(dtype: torch.dtype, *shape: int) -> Tensor:
    """A tensor with no memory, to describe an argument of a call that is only rehearsed."""
    return torch.empty(shape, dtype=dtype, device="meta")


def meta_like(tensor: Tensor) -> Tensor:
    """With the same strides and alignment."""
    shape, strides, start = tensor.shape, tensor.stride(), tensor.data_ptr() % 16 // tensor.itemsize
    last = sum(max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True))
    memory = torch.empty(start + last + 1, dtype=tensor.dtype, device="meta")
    return memory.as_strided(shape, strides, start)


class Rehearsal:
    """Pass each argument through `stand_in`, and then the call to `run`."""

    def __init__(self, gpu: str | None, real: torch.device | None = None) -> None:
        self._gpu, self._real = gpu, real
        self._given: list[tuple[str, Tensor]] = []
        self._left_to_torch: dict[int, ExplainedLaunch] = {}  # by the program that follows each
        self.programs: list[Program] = []
        self.index = None if real is None else real.index  # of the GPU that would load them

    def stand_in(self, name: str, value: Any) -> Any:
        """A meta tensor for each tensor, alone or in a list. The call will judge anything else."""
        if isinstance(value, list | tuple):
            return [self.stand_in(name, item) for item in value]
        if not isinstance(value, Tensor):
            return value
        value = subclasses.unwrap(name, value)
        subclasses.check_memory(name, value)
        if not value.is_meta:
            self._real = self._real or value.device
            checks.tensor(name, value, value.ndim, (value.dtype,), self._real)
        self._given.append((name, value))
        return meta_like(value)

    @property
    def device(self) -> Device:
        return devices.asked_about(self._gpu, self._real)

    def record(self, call: Callable[[], object]) -> list[Program]:
        """One for each operator that would launch kernels."""
        token = current.set(self)
        try:
            with torch.no_grad():
                call()
        finally:
            current.reset(token)
        return self.programs

    def run(self, call: Callable[[], object], backend: str) -> Explanation:
        forms = [program.form for program in self.record(call) if program.form]
        for name, tensor in self._given:
            if name == "out":
                checks.writable(name, tensor, (each for each in self._given if each[0] != name))
        path = path_for(backend, self.device)
        if path == "torch":
            return Explanation(path, "reference", why_torch(backend), ())
        form = forms[0] if forms else Note("empty", "there is nothing to compute")
        return Explanation(path, form.name, form.reason, tuple(self._launches()))

    def add_torch(self, name: str, reason: str) -> None:
        self._left_to_torch[len(self.programs)] = ExplainedLaunch(name, "torch", None, None, reason)

    def _launches(self) -> Iterator[ExplainedLaunch]:
        for at, program in enumerate(self.programs):
            if at in self._left_to_torch:
                yield self._left_to_torch[at]
            if program.prologue is not None:
                yield ExplainedLaunch("base GEMM", "torch", None, None, "it is left to torch")
            for nth, launch in enumerate(program.launches):
                note = program.notes[max(first for first in program.notes if first <= nth)]
                kernel = launch.kernel.fn.__name__
                yield ExplainedLaunch(note.name, kernel, launch.grid, note.tile, note.reason)


# While this is set, an operator hands its program over, and neither compiles nor launches it.
current: ContextVar[Rehearsal | None] = ContextVar("rehearsal", default=None)
