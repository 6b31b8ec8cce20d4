"""Records a call's launches, and replays them with new addresses and sizes.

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
from segment_gemm.scheduler.tiles import Tile

from . import devices
from .operands import Descriptor, Hint, Launch, Operand, Word, map_leaves
from .sizes import Size
from .torch_compat import current_device, empty_strided_cuda, raw_stream

SCRATCH = -1  # the slot of the one allocation that holds all of a call's scratch

build_lock = threading.RLock()  # held while a program is recorded, and added to its family
_thread = threading.local()


class Note(NamedTuple):
    """What `explain` says of a launch, or of the form of a call."""

    name: str
    why: str | Callable[[], str]  # a function, if finding the reason would add guards
    tile: Tile | None = None

    @property
    def reason(self) -> str:
        return self.why if isinstance(self.why, str) else self.why()


class Program:
    """The launches of one call, in order, and the scratch that they need."""

    def __init__(self, device: Device, index: int | None = None, path: str = "") -> None:
        self.device, self.index, self.path = device, index, path  # "sm90" or "sm80"
        # Work for torch to do before the launches, as a function of the call's tensors.
        self.prologue: Callable[[Sequence[Tensor]], None] | None = None
        self.launches: list[Launch] = []
        self.form: Note | None = None
        self.notes: dict[int, Note] = {}  # by the number of the first launch that each describes
        self.scratch_bytes = 0
        self.tf32: bool | None = None  # torch's setting when it was recorded, if that matters
        self.source_length = 0  # of its generated function
        self._used = 0
        self._scratch_at: int | None = None  # where the values have its size, if that varies
        self._launch: Callable[[int, list[int], Sequence[int]], None] | None = None

    def scratch(self, dtype: torch.dtype, *shape: int) -> Operand:
        """Uninitialised memory that lasts for one call."""
        operand = replace(Operand.dense(SCRATCH, dtype, *shape), offset=self._used)
        self._used += (max(math.prod(shape), 1) * dtype.itemsize + 127) // 128 * 128
        self.scratch_bytes = max(self.scratch_bytes, self._used)
        return operand

    def reuse_scratch(self) -> None:
        """Later launches no longer need what earlier ones left in the scratch."""
        self._used = 0

    def precision(self, dtype: torch.dtype) -> str:
        """How `tl.dot` is to multiply operands of `dtype`."""
        if dtype != torch.float32 or self.device.invariant:
            return "ieee"
        self.tf32 = devices.tf32_allowed()
        return "tf32" if self.tf32 else "ieee"

    def announce(self, name: str, why: str | Callable[[], str], tile: Tile | None = None) -> None:
        """Say what the launches from here on are for."""
        self.notes[len(self.launches)] = Note(name, why, tile)

    def launch(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        *args: Any,
        warps: int = 4,
        stages: int = 1,
        registers: int | None = None,
        early: bool = True,
        **constants: Any,
    ) -> None:
        """Add a launch. Every kernel has a `PDL` parameter, and must wait when it is set.

        One that is not `early` starts only when the kernel before it has left the GPU.
        """
        pdl = self.device.dependent_launch
        options = {"num_warps": warps, "num_stages": stages, "launch_pdl": pdl and early}
        # Whether a product and a sum are fused, and so rounded once, depends on a tile's layouts.
        options["enable_fp_fusion"] = not self.device.invariant
        if registers:
            options["maxnreg"] = registers
        if all(grid):
            constants = {
                name: c.pin() if isinstance(c, Size) else c for name, c in constants.items()
            }
            self.launches.append(Launch(kernel, grid, args, {**constants, "PDL": pdl}, options))

    def map_sizes(self, function: Callable[[Size], Any]) -> "Program":
        """A copy with `function` applied to each symbolic size that its launches depend on."""

        def mapped(arg: Any) -> Any:
            if isinstance(arg, Size):
                return function(arg)
            if isinstance(arg, Operand):
                return replace(arg, offset=mapped(arg.offset)) if type(arg.offset) is Size else arg
            if isinstance(arg, Descriptor):
                return Descriptor(mapped(arg.operand), arg.make)
            return type(arg)(mapped(arg.value)) if isinstance(arg, Word | Hint) else arg

        copy = Program(self.device, self.index, self.path)
        copy.scratch_bytes = mapped(self.scratch_bytes)
        for launch in self.launches:
            grid, args = map_leaves(mapped, (launch.grid, launch.args))
            copy.launches.append(launch._replace(grid=grid, args=args))
        return copy

    def with_values(self, values: Sequence[int]) -> "Program":
        """A copy with plain numbers, from what its trace computed for one call."""
        return self.map_sizes(lambda size: values[size.trace.output(size)])

    def compile(self) -> list[Any]:
        target = self.device.capability, self.index
        return [runtime.compiler.compile_kernel(launch, *target) for launch in self.launches]

    def load(self) -> None:
        """Compile, and load the code on the GPU. The launches are then no longer kept."""
        self.form, self.notes = None, {}
        if self.device.interpreted:
            self.map_sizes(lambda size: size.trace.output(size))
            return
        with torch.cuda.device(self.index):
            writer = runtime.launcher.Writer()
            for launch, code in zip(self.launches, self.compile(), strict=True):
                runtime.compiler.load(code)
                writer.add(code, launch)
        self._launch, self.source_length, self.launches = writer.define(), len(writer.source), []
        if isinstance(size := self.scratch_bytes, Size):
            self.scratch_bytes, self._scratch_at = 0, size.trace.output(size)

    def run(
        self, tensors: Sequence[Tensor], addresses: list[int], values: Sequence[int] = ()
    ) -> None:
        index: Any = self.index
        if self._launch is not None and current_device() != index:
            with torch.cuda.device(index):
                return self.run(tensors, addresses, values)
        if self.prologue is not None:
            self.prologue(tensors)
        if self._launch is None:
            return self.with_values(values)._interpret(tensors)
        if getattr(_thread, "index", None) != index:
            # Encoding a TMA descriptor needs a current context, which a new thread lacks.
            torch.cuda.set_device(index)
            _thread.index = index
        if size := self.scratch_bytes if self._scratch_at is None else values[self._scratch_at]:
            scratch = empty_strided_cuda((size,), (1,), torch.uint8)
            addresses.append(scratch.data_ptr())
        self._launch(raw_stream(index), addresses, values)

    def _interpret(self, tensors: Sequence[Tensor]) -> None:
        # All ones is NaN and -1: a read of scratch that nothing wrote shows in the result.
        memory = [*tensors, torch.full((self.scratch_bytes,), 255, dtype=torch.uint8)]

        def real(arg: Any) -> Any:
            if isinstance(arg, Word | Hint):
                return real(arg.value).data_ptr() if isinstance(arg.value, Operand) else arg.value
            if isinstance(arg, Descriptor):
                return arg.make(real(arg.operand))
            if not isinstance(arg, Operand):
                return arg
            base, itemsize = memory[arg.slot], arg.dtype.itemsize
            storage = base.untyped_storage()
            start = (base.storage_offset() * base.itemsize + arg.offset) // itemsize
            length = int((start + 1) * itemsize <= storage.nbytes())
            return torch.empty(0, dtype=arg.dtype).set_(storage, start, [length], [1])

        for launch in self.launches:
            launch.kernel[launch.grid](*map_leaves(real, launch.args), **launch.constants)
