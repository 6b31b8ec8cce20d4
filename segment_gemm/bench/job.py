"""What a job gives the benchmark: workloads, their tensors, and contenders to run on them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch

from segment_gemm.bench.measure import TOLERANCE, Rows

OURS = "segment_gemm"
BASE = "base-alone"  # the contender that leaves the adapters out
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
    contenders: Callable[[torch.device, str], dict[str, Contender]]  # by device and our backend

    def in_fp8(self, **changes: Any) -> "Job":
        """The same job on FP8 operands."""
        for field in ("workloads", "cpu_workloads"):
            loads = changes.get(field, getattr(self, field))
            changes[field] = [replace(load, itemsize=1) for load in loads]
        return replace(self, name=f"{self.name}-fp8", **changes)
