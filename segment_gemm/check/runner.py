"""Runs the cases in other processes. One that fails is replaced, as a crash spoils its context."""

import faulthandler
import multiprocessing
import sys
import textwrap
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from itertools import chain
from queue import LifoQueue
from typing import NamedTuple

import torch
from tqdm import tqdm

from segment_gemm.runtime import devices, warming
from segment_gemm.runtime.operands import Launch

from .cases import Case

MOST_SECONDS = 300  # for a case, whose kernel may never end


class Result(NamedTuple):
    path: str
    family: str
    format: str
    fault: str  # empty if the case passed
    kernels: list[str]


def run(cases: Sequence[Case], device: str, workers: int) -> list[Result]:
    launches = [_launches(case, device) for case in cases]
    if device != "cpu":
        warming.fill_disk_cache(chain(*launches), devices.facts(torch.device(device)))
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload(["torch"])
    bar = tqdm(desc="checking", total=len(cases), unit="case", leave=False, disable=None)
    idle: LifoQueue[ProcessPoolExecutor] = LifoQueue()
    for _ in range(workers):
        idle.put(ProcessPoolExecutor(1, context))

    def isolated(case: Case, own: list[Launch]) -> Result:
        worker = idle.get()
        try:
            fault = worker.submit(_fault, case, device, MOST_SECONDS).result()
        except BrokenProcessPool:
            fault = f"its process died, or was stopped after {MOST_SECONDS} s"
        except Exception as error:
            fault = f"{type(error).__name__}: {error}".strip()
        if fault:
            worker.shutdown()
        idle.put(ProcessPoolExecutor(1, context) if fault else worker)
        bar.update()
        kernels = sorted({each.kernel.fn.__name__ for each in own})
        return Result(case.path, case.family.name, case.format, fault, kernels)

    with bar, ThreadPoolExecutor(workers) as threads:
        results = list(threads.map(isolated, cases, launches))
        list(threads.map(ProcessPoolExecutor.shutdown, idle.queue))
    return results


def _launches(case: Case, device: str) -> list[Launch]:
    sizes = case.family.rows if case.path != "torch" else ()
    with suppress(Exception):  # the case's own process will meet it too, and report it
        return [launch for rows in sizes for launch in case.launches(device, rows)]
    return []


def _fault(case: Case, device: str, most_seconds: float) -> str:
    faulthandler.dump_traceback_later(most_seconds, exit=True)
    torch.set_num_threads(1)
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    fault = case.fault(device, graph=device != "cpu")
    faulthandler.cancel_dump_traceback_later()
    return fault


def report(results: Sequence[Result]) -> str:
    """A line for each case. A kernel that no passing case launches is the likely cause."""
    lines, failed = [], [each for each in results if each.fault]
    for each in results:
        verdict, kernels = "FAILED" if each.fault else "ok", ", ".join(each.kernels) or "none"
        lines.append(f"{verdict:<8}{each.path:<7}{each.format:<18}{each.family}")
        lines += [textwrap.indent(f"{each.fault}\nkernels: {kernels}", " " * 8)] * bool(each.fault)
    lines.append(f"{len(results) - len(failed)} of {len(results)} cases passed.")
    cleared = {name for each in results if not each.fault for name in each.kernels}
    if suspects := {name for each in failed for name in each.kernels} - cleared:
        lines.append(f"Only cases that failed launch {', '.join(sorted(suspects))}.")
    if all(each.path == "torch" for each in results):
        lines.append("No kernel ran: a CPU takes the PyTorch path.")
    return "\n".join(lines)
