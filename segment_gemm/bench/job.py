"""What a job gives the benchmark: workloads, their tensors, and contenders to run on them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from segment_gemm.bench.measure import TOLERANCE, Rows

OURS = "segment_gemm"
INVARIANT = "our-invariant"  # OURS again, in the batch-invariant mode
BASE = "base-alone"  # contenders whose names start so leave the adapters out
# Contenders whose names start so are no peers: the base layer, or our other ways to do the job.
NOT_PEERS = (OURS, "our-", "base-")
TIMES = ("us", "host_us", "spacer_us")  # the lists in a case's result


class Workload(Hashable, Protocol):
    @property
    def name(self) -> str: ...

    @property
    def regime(self) -> str: ...

    @property
    def itemsize(self) -> int: ...

    def flops(self) -> int: ...

    def bytes_moved(self) -> int: ...


class Inputs(NamedTuple):
    copies: list[tuple[Any, ...]]  # a contender's arguments; only the weights differ
    reference: Rows  # fp32, for copies[0]
    reset: Callable[[], object] = lambda: None  # restores what earlier runs changed in place
    options: Mapping[str, Any] = {}  # a contender's keyword arguments


class Ready(NamedTuple):
    run: Callable[[], object]  # the only part that is timed
    output: Callable[[], Rows]  # the last run's result, in the job's layout
    tolerance: float = TOLERANCE
    reference: Callable[[], Rows] | None = None  # for a peer that can do only a simpler job


class Unsupported(Exception):
    """The peer does not handle this shape or device."""


# Does what a server does once per model or batch. Must pickle: it is sent to a worker process.
Contender = Callable[..., Ready]


@dataclass(frozen=True)
class Job:
    name: str
    workloads: Sequence[Workload]
    cpu_workloads: Sequence[Workload]
    host_timed: frozenset[str]  # the workloads on which the host's cost is measured too
    libraries: tuple[str, ...]  # optional modules that the peers import
    inputs: Callable[[Any, torch.device], Inputs]
    own: Mapping[str, Contender]  # ours, and any others that are no peers
    gpu_peers: Mapping[str, Contender] = field(default_factory=dict)
    cpu_peers: Mapping[str, Contender] = field(default_factory=dict)
    takes_backend: bool = True  # as a keyword of each of `own`

    def contenders(self, device: torch.device, backend: str) -> dict[str, Contender]:
        if backend != "auto" and not self.takes_backend:
            raise ValueError(f"the {self.name} job has no choice of backend: leave out --backend")
        option = {"backend": backend} if self.takes_backend else {}
        own = {name: partial(contender, **option) for name, contender in self.own.items()}
        return {**own, **(self.gpu_peers if device.type == "cuda" else self.cpu_peers)}

    def in_fp8(self, **changes: Any) -> "Job":
        """The same job on FP8 operands."""
        for name in ("workloads", "cpu_workloads"):
            loads = changes.get(name, getattr(self, name))
            changes[name] = [replace(load, itemsize=1) for load in loads]
        return replace(self, name=f"{self.name}-fp8", **changes)
