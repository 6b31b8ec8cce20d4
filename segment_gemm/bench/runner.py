"""Checks and times cases in a worker process, so that a peer's crash costs one case."""

import functools
import importlib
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
from segment_gemm.bench.job import Contender, Job, Problem, Unsupported, Workload

# A case's result: "error", with the lists "us" and "host_us" (one entry a pass), or else one of
# "failed", "missing" and "unsupported" with the reason.
Result = dict[str, Any]


class Case(NamedTuple):
    job: Job
    name: str  # job/workload/contender
    workload: Workload
    contender: Contender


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


def library_versions(jobs: Sequence[Job]) -> dict[str, str]:
    versions = {}
    for name in dict.fromkeys(name for job in jobs for name in job.libraries):
        try:
            versions[name] = str(getattr(importlib.import_module(name), "__version__", "unknown"))
        except Exception as error:  # a broken peer must not stop the others from being measured
            versions[name] = f"unavailable ({error})"
    return versions


def run(
    cases: Sequence[Case], device: torch.device, passes: int = 1
) -> Iterator[dict[str, Result]]:
    """Yield all the results so far after each case. Passes alternate direction, to cancel drift.

    With no passes, each case is checked and none is timed.
    """
    results: dict[str, Result] = {}
    order = [case for index in range(passes or 1) for case in cases[:: -1 if index % 2 else 1]]
    worker = _worker()
    try:
        for case in (progress := tqdm(order, unit="case", leave=False)):
            earlier = results.get(case.name, {})
            if earlier and "us" not in earlier:
                continue
            progress.set_description(case.name)
            try:
                result = worker.submit(run_case, case, device, passes > 0).result()
            except BrokenProcessPool:
                result = {"failed": "the worker process died"}
            if "failed" in result and not _usable(worker, device):
                worker.shutdown()
                worker = _worker()
            for key in ("us", "host_us"):
                if key in result:
                    result[key] = earlier.get(key, []) + result[key]
            results[case.name] = result
            yield results
    finally:
        worker.shutdown()


def run_case(case: Case, device: torch.device, timed: bool = True) -> Result:
    """Check one contender on one workload against fp32, and time it if it is right."""
    job = case.job
    try:
        with measure.side_stream(device):
            copies, reference, reset = _problem(job.problem, case.workload, device)
            reset()
            first = case.contender(*copies[0])
            first.run()
            if first.reference:
                reference = first.reference()
            result: Result = {"error": measure.worst_row_error(first.output(), reference)}
            if result["error"] > first.tolerance:
                return result | {"failed": f"wrong result: a row is off by {result['error']:.2g}"}
            if not timed:
                return result
            runs = [first.run] + [case.contender(*operands).run for operands in copies[1:]]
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


@functools.lru_cache(maxsize=1)
def _problem(
    build: Callable[[Workload, torch.device], Problem], load: Workload, device: torch.device
) -> Problem:
    return build(load, device)


def _usable(worker: ProcessPoolExecutor, device: torch.device) -> bool:
    """False if the process died, or if a fault on the GPU has spoiled its CUDA context."""
    try:
        worker.submit(_touch, device).result()
    except RuntimeError:  # BrokenProcessPool is one too
        return False
    return True


def _touch(device: torch.device) -> float:
    return torch.randn((), device=device).item()


def _worker() -> ProcessPoolExecutor:
    # Peers print while they compile: send that to stderr, so that stdout is the report alone.
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, initializer=os.dup2, initargs=(2, 1))
