"""Compiles the kernels of a public call ahead of time, by rehearsing it at every size."""

import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from functools import partial

import torch
from tqdm import tqdm

from segment_gemm import runtime
from segment_gemm.scheduler import Device

from . import devices, tuned
from .operands import Launch
from .program import Program
from .rehearsal import Rehearsal

# Each is a tenth more than the last, and no tile's range of row counts falls between two.
ROW_COUNTS = sorted({int(1.1**power) for power in range(140)})
_inherited: list[Launch] = []  # by forked processes, since a launch cannot be pickled


def compile_calls(
    calls: Callable[[int], object],
    device: torch.device | str | None,
    row_counts: Iterable[int] = ROW_COUNTS,
) -> None:
    """`calls` makes public calls on meta tensors, for a number of rows."""
    counts = [*row_counts]
    counts += sorted(rows for rows in tuned.row_counts() - {*counts} if rows < max(counts))
    load(_distinct(calls, devices.resolve(device), counts))


def _distinct(
    calls: Callable[[int], object], device: torch.device, row_counts: Iterable[int]
) -> Iterator[Program]:
    """The programs that launch a kernel which no earlier one does."""
    seen: set[object] = set()
    for rows in row_counts:
        if not (programs := Rehearsal(None, device).record(partial(calls, rows))):
            return  # the reference runs them, so they have only been checked
        for program in programs:
            needed = [runtime.compiler.specialization(launch) for launch in program.launches]
            if not seen.issuperset(needed):
                seen.update(needed)
                yield program


def load(todo: Iterable[Program]) -> None:
    """Compile programs, with a progress bar on a terminal once it takes more than two seconds.

    Threads suffice, since most of the time is spent outside Python, in MLIR, LLVM and ptxas.
    """
    programs = list(todo)
    with ThreadPoolExecutor() as threads:
        loaded, title = threads.map(Program.load, programs), "segment_gemm: compiling"
        list(tqdm(loaded, title, len(programs), delay=2, leave=False, disable=None))


def fill_disk_cache(launches: Iterable[Launch], device: Device) -> None:
    """For a command with hundreds of kernels, which threads would keep on a few cores.

    A kernel that fails here is compiled again by whoever loads it, and raises there.
    """
    distinct = {runtime.compiler.specialization(launch): launch for launch in launches}
    _inherited[:] = sorted(distinct.values(), key=lambda each: not each.kernel.is_gluon())
    cores = min(len(os.sched_getaffinity(0)), 32)
    with ProcessPoolExecutor(cores, multiprocessing.get_context("fork")) as workers:
        todo = [workers.submit(_compile, nth, device.capability) for nth in range(len(distinct))]
        list(tqdm(as_completed(todo), "compiling", len(todo), leave=False, disable=None))


def _compile(nth: int, capability: int) -> None:
    runtime.compiler.compile_kernel(_inherited[nth], capability, None)
