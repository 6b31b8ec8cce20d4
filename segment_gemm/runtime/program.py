"""Records a call's launches, and replays them with new addresses.

A launcher is a function of a `Program` and a record from `calls`. It sees `Operand`s, never
tensors, so no cache holds a caller's memory, and the same code compiles ahead of time. Replaying
skips the scheduler and Triton's argument specialisation, most of a launch's host time.
"""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from segment_gemm import runtime
from segment_gemm.scheduler import Device

from .operands import Descriptor, Operand, Word, map_leaves

MAX_CACHED_BINDINGS = 4096
SCRATCH = -1  # the slot of the one allocation that holds all of a call's scratch

# Launches by program, stream and addresses. A server's steps come back to the same addresses.
_bindings: dict[tuple[Any, ...], list[Any]] = {}
_thread = threading.local()


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    constants: dict[str, Any]
    options: dict[str, Any]

    def specialization(self) -> tuple[Any, ...]:
        """Launches with equal ones share their compiled code."""
        return (
            self.kernel.fn,
            runtime.compiler.assumptions(self.args),
            *self.constants.items(),
            *self.options.items(),
        )


class Program:
    """The launches of one call, in order, and the scratch that they need."""

    def __init__(self, device: Device, index: int | None = None, path: str = "") -> None:
        self.device, self.index, self.path = device, index, path  # "sm90" or "sm80"
        # Work for torch to do before the launches, as a function of the call's tensors.
        self.prologue: Callable[[Sequence[Tensor]], None] | None = None
        self.launches: list[Launch] = []
        self.scratch_bytes = self._used = 0
        self._binders: list[Callable[[int, list[int]], Callable[[], None]]] = []

    def scratch(self, dtype: torch.dtype, *shape: int) -> Operand:
        """Uninitialised memory that lasts for one call."""
        operand = replace(Operand.dense(SCRATCH, dtype, *shape), offset=self._used)
        self._used += (max(math.prod(shape), 1) * dtype.itemsize + 127) // 128 * 128
        self.scratch_bytes = max(self.scratch_bytes, self._used)
        return operand

    def reuse_scratch(self) -> None:
        """Later launches no longer need what earlier ones left in the scratch."""
        self._used = 0

    def launch(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        *args: Any,
        warps: int = 4,
        stages: int = 1,
        registers: int | None = None,
        **constants: Any,
    ) -> None:
        """Add a launch. Every kernel has a `PDL` parameter, and must wait when it is set."""
        pdl = self.device.dependent_launch
        options = {"num_warps": warps, "num_stages": stages, "launch_pdl": pdl}
        options["enable_fp_fusion"] = True  # Triton 3.9 warns that its default is about to change
        if registers:
            options["maxnreg"] = registers
        if all(grid):
            self.launches.append(Launch(kernel, grid, args, {**constants, "PDL": pdl}, options))

    def compile(self) -> list[Any]:
        target = self.device.capability, self.index
        return [
            runtime.compiler.compile_kernel(s.kernel, s.args, s.constants, s.options, *target)
            for s in self.launches
        ]

    def load(self) -> None:
        """Compile, and load the code on the GPU."""
        if not self.device.interpreted:
            with torch.cuda.device(self.index):
                self._binders = [
                    runtime.launcher.binder(
                        code, step.grid, step.args + (None,) * len(step.constants)
                    )
                    for step, code in zip(self.launches, self.compile(), strict=True)
                ]

    def run(self, tensors: Sequence[Tensor], addresses: list[int]) -> None:
        if self.device.cuda and torch._C._cuda_getDevice() != self.index:
            with torch.cuda.device(self.index):
                return self.run(tensors, addresses)
        if self.prologue is not None:
            self.prologue(tensors)
        if self.device.interpreted:
            return self._interpret(tensors)
        if getattr(_thread, "index", None) != self.index:
            # Encoding a TMA descriptor needs a current context, which a new thread lacks.
            torch.cuda.set_device(self.index)
            _thread.index = self.index
        if self.scratch_bytes:
            scratch = torch.empty(self.scratch_bytes, dtype=torch.uint8, device=self.index)
            addresses.append(scratch.data_ptr())
        stream = torch._C._cuda_getCurrentRawStream(_thread.index)
        bound = _bindings.get(key := (self, stream, *addresses))
        if bound is None:
            if len(_bindings) >= MAX_CACHED_BINDINGS:
                _bindings.clear()
            bound = _bindings[key] = [bind(stream, addresses) for bind in self._binders]
        for launch in bound:
            launch()

    def _interpret(self, tensors: Sequence[Tensor]) -> None:
        # All ones is NaN and -1: a read of scratch that nothing wrote shows in the result.
        memory = [*tensors, torch.full((self.scratch_bytes,), 255, dtype=torch.uint8)]

        def real(arg: Any) -> Any:
            if isinstance(arg, Word):
                return real(arg.value).data_ptr() if isinstance(arg.value, Operand) else arg.value
            if isinstance(arg, Descriptor):
                return arg.make(real(arg.operand))
            if not isinstance(arg, Operand):
                return int(arg) if isinstance(arg, int) else arg
            base = memory[arg.slot]
            start = (base.storage_offset() * base.itemsize + arg.offset) // arg.dtype.itemsize
            view = torch.empty(0, dtype=arg.dtype)
            return view.set_(base.untyped_storage(), start, [int(all(arg.shape))], [1])

        for launch in self.launches:
            launch.kernel[launch.grid](*map_leaves(real, launch.args), **launch.constants)
