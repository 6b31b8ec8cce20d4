"""Checks and times cases in a worker process, so that a peer's crash costs one case."""

import contextlib
import functools
import importlib.metadata
import multiprocessing
import os
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from segment_gemm.bench import measure
from segment_gemm.bench.job import (
    INVARIANT,
    OURS,
    TIMES,
    Contender,
    Inputs,
    Job,
    Unsupported,
    Workload,
)
from segment_gemm.runtime import devices

# A case's result: "error", with the lists of `TIMES` (one entry a pass), or else one of
# "failed", "missing" and "unsupported" with the reason.
Result = dict[str, Any]


class Case(NamedTuple):
    job: Job
    name: str  # job/workload/contender
    workload: Workload
    contender: Contender
    invariant: bool = False  # whether it runs in the batch-invariant mode


def select(
    jobs: Sequence[Job], device: torch.device, backend: str, only: re.Pattern[str]
) -> list[Case]:
    cases = [
        Case(job, f"{job.name}/{load.name}/{name}", load, contender)
        for job in jobs
        for load in (job.workloads if device.type == "cuda" else job.cpu_workloads)
        for name, contender in job.contenders(device, backend).items()
    ]
    if chosen := [case for case in cases if only.search(case.name)]:
        return chosen
    raise ValueError(
        f"--only {only.pattern!r} matches no case; on {device.type} they are named like "
        f"{cases[0].name!r} and {cases[-1].name!r}"
    )


def in_both_modes(cases: Sequence[Case]) -> list[Case]:
    """The cases, with each of `OURS` followed by the same call in the batch-invariant mode."""
    both = []
    for case in cases:
        both.append(case)
        workload, _, contender = case.name.rpartition("/")
        if contender == OURS:
            both.append(case._replace(name=f"{workload}/{INVARIANT}", invariant=True))
    if len(both) == len(cases):
        raise ValueError(f"--batch-invariant repeats the cases of {OURS}, and --only keeps none")
    return both


def library_versions(jobs: Sequence[Job]) -> dict[str, str]:
    versions = {}
    for name in dict.fromkeys(name for job in jobs for name in job.libraries):
        try:
            stated = getattr(importlib.import_module(name), "__version__", None)
            installed = (each.version for each in importlib.metadata.distributions(name=name))
            versions[name] = str(stated or next(filter(None, installed), "unknown"))
        except Exception as error:  # a broken peer must not stop the others from being measured
            versions[name] = f"unavailable ({error})"
    return versions


def run(
    cases: Sequence[Case], device: torch.device, passes: int = 1, *, spacer: bool = False
) -> Iterator[dict[str, Result]]:
    """Yield all the results so far after each case. Passes alternate direction, to cancel drift.

    With no passes, each case is checked and none is timed.
    """
    results: dict[str, Result] = {}
    order = [case for index in range(passes or 1) for case in cases[:: -1 if index % 2 else 1]]
    worker = _worker()
    try:
        for case in (progress := tqdm(order, unit="case", leave=False, disable=None)):
            earlier = results.get(case.name, {})
            if earlier and "us" not in earlier:
                continue
            progress.set_description(case.name)
            try:
                result = worker.submit(run_case, case, device, passes > 0, spacer).result()
            except BrokenProcessPool:
                result = {"failed": "the worker process died"}
            if "failed" in result and not _usable(worker, device):
                _stop(worker)
                worker = _worker()
            for key in TIMES:
                if key in result:
                    result[key] = earlier.get(key, []) + result[key]
            results[case.name] = result
            yield results
    finally:
        _stop(worker)


def run_case(case: Case, device: torch.device, timed: bool = True, spacer: bool = False) -> Result:
    """Check one contender on one workload against fp32, and time it if it is right.

    With a `spacer`, a tiny kernel follows each call. The times include it.
    """
    job, earlier_mode = case.job, devices.is_batch_invariant()
    try:
        with measure.side_stream(device):
            copies, reference, reset, options = _inputs(job.inputs, case.workload, device)
            reset()
            devices.set_batch_invariant(case.invariant)
            first = case.contender(*copies[0], **options)
            first.run()
            if first.reference:
                reference = first.reference()
            result: Result = {"error": measure.worst_row_error(first.output(), reference)}
            if result["error"] > first.tolerance:
                return result | {"failed": f"wrong result: a row is off by {result['error']:.2g}"}
            if not timed:
                return result
            runs = [first.run] + [case.contender(*own, **options).run for own in copies[1:]]
            if spacer:
                between = measure.spacer(device)
                result["spacer_us"] = [measure.call_us([between], device)]
                runs = measure.spaced(runs, between)
            result |= {"copies": len(copies), "us": [measure.call_us(runs, device)]}
            if device.type == "cuda":
                if case.workload.name in job.host_timed:
                    result["host_us"] = [measure.host_us(first.run)]
                torch.cuda.synchronize()
                torch.cuda.empty_cache()  # returns the memory of earlier cases' graphs
            return result
    except Unsupported as reason:
        return {"unsupported": str(reason)}
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name in job.libraries:
            return {"missing": f"{error.name} is not installed"}
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        return {"failed": summary, "traceback": traceback.format_exc()[-1500:]}
    finally:
        devices.set_batch_invariant(earlier_mode)


@functools.lru_cache(maxsize=1)
def _inputs(
    build: Callable[[Workload, torch.device], Inputs], load: Workload, device: torch.device
) -> Inputs:
    return build(load, device)


def _usable(worker: ProcessPoolExecutor, device: torch.device) -> bool:
    """False if the process died, or if a fault on the GPU has spoiled its CUDA context."""
    try:
        worker.submit(_touch, device).result()
    except RuntimeError:  # BrokenProcessPool is one too
        return False
    return True


def _stop(worker: ProcessPoolExecutor) -> None:
    """A worker waits for its children as it exits, and SonicMoE's compilers never end."""
    with contextlib.suppress(BrokenProcessPool):
        worker.submit(_end_children).result()
    worker.shutdown()


def _end_children() -> None:
    for child in multiprocessing.active_children():
        child.kill()


def _touch(device: torch.device) -> float:
    return torch.randn((), device=device).item()


def _worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_start_worker)


def _start_worker() -> None:
    # Peers print while they compile: send that to stderr, so that stdout is the report alone.
    os.dup2(2, 1)
    # On a busy CPU, waiting for other threads takes a hundred times as long as a small call.
    torch.set_num_threads(1)
