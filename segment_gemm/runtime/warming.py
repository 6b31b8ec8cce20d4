"""Compiles the kernels of a public call ahead of time, by rehearsing it at every size."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from tqdm import tqdm

from segment_gemm import runtime

from . import devices
from .program import Program
from .rehearsal import Rehearsal

# Each is a tenth more than the last, and no tile's range of row counts falls between two.
ROW_COUNTS = sorted({int(1.1**power) for power in range(140)})


def compile_calls(
    calls: Callable[[int], object],
    device: torch.device | str | None,
    row_counts: Iterable[int] = ROW_COUNTS,
) -> None:
    """`calls` makes public calls on meta tensors, for a number of rows."""
    load(_distinct(calls, devices.resolve(device), row_counts))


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
