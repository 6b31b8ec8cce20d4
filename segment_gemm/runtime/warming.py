"""Compiles the kernels of a public call ahead of time, by rehearsing it at every size."""

import gc
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from functools import cache, partial
from itertools import pairwise

import torch
from tqdm import tqdm

from segment_gemm import runtime
from segment_gemm.scheduler import Device

from . import devices, tuned
from .operands import Launch
from .program import Program
from .rehearsal import Rehearsal

# Each is a tenth more than the last, and no rule changes its choice and back again between two.
ROW_COUNTS = sorted({int(1.1**power) for power in range(140)})
_inherited: list[Launch] = []  # by forked processes, since a launch cannot be pickled


def compile_calls(
    calls: Callable[[int], object],
    device: torch.device | str | None,
    row_counts: Iterable[int] | None = None,
) -> None:
    """`calls` makes public calls on meta tensors, for a number of rows.

    With no `row_counts` it is tried at any that could launch another kernel.
    """
    target = devices.resolve(device)
    needed: dict[Program, set[object]] = {}

    @cache
    def kernels_at(rows: int) -> set[object]:
        programs = Rehearsal(None, target).record(partial(calls, rows))
        for program in programs:
            needed[program] = {*map(runtime.compiler.specialization, program.launches)}
        return set[object]().union(*(needed[program] for program in programs))

    def search(low: int, high: int) -> None:
        """Two rules' thresholds may lie close together, with a kernel that runs only between."""
        if high - low > 1 and kernels_at(low) != kernels_at(high):
            search(low, middle := (low + high) // 2)
            search(middle, high)

    counts = [*(ROW_COUNTS if row_counts is None else row_counts)]
    counts += sorted(rows for rows in tuned.row_counts() - {*counts} if rows < max(counts))
    if all(map(kernels_at, counts)):  # else the reference runs them, so they are only checked
        for low, high in pairwise(ROW_COUNTS if row_counts is None else ()):
            search(low, high)
    load(_distinct(needed))


def _distinct(needed: dict[Program, set[object]]) -> Iterator[Program]:
    """The programs that launch a kernel which no earlier one does."""
    seen: set[object] = set()
    for program, kernels in needed.items():
        if not seen.issuperset(kernels):
            seen |= kernels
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
    gc.collect()  # a fork that finalised a dropped CUDA graph would abort
    cores = min(len(os.sched_getaffinity(0)), 32)
    with ProcessPoolExecutor(cores, multiprocessing.get_context("fork")) as workers:
        todo = [workers.submit(_compile, nth, device.capability) for nth in range(len(distinct))]
        list(tqdm(as_completed(todo), "compiling", len(todo), leave=False, disable=None))


def _compile(nth: int, capability: int) -> None:
    runtime.compiler.compile_kernel(_inherited[nth], capability, None)
