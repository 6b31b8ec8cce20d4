"""The seconds that a new process's first call takes, and the host time of later calls.

    python benchmarks/start.py [--json FILE]
    python benchmarks/start.py --tiny     # a dry run on the CPU

A cold start has an empty Triton cache, and a warm one the cache that it left. The jobs start side
by side. A first call includes importing Triton, but not creating the CUDA context. Host times are
then taken with nothing else running, beside `torch.mm` as a yardstick of the CPU.

The exit status is 1 if a process fails, a result is not finite, or a warm start compiles.
"""

import gc
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import script
import torch
from torch import Tensor

import segment_gemm as sg
from segment_gemm.bench import measure
from segment_gemm.runtime import ops

GEMMS = {  # rows, N, K
    "thin gemm": (32, 16, 4096),
    "decode gemm": (32, 4096, 4096),
    "prefill gemm": (4096, 4096, 2048),
}
JOBS = (*GEMMS, "plan + add_delta", "fused_experts")
SEGMENTS, RANK, TOKENS, MAX_COUNT = 8, 16, 32, 2048
CHILD = """
import json, sys, time
start = time.perf_counter()
import torch
middle = time.perf_counter()
import segment_gemm
seconds = {"import torch": middle - start, "import segment_gemm": time.perf_counter() - middle}
sys.path.insert(0, sys.argv[1])
from start import first_call
seconds["first call"] = first_call(*sys.argv[2:])
print(json.dumps(seconds))
"""

Calls = dict[str, Callable[[], Tensor]]


def with_and_without_out(name: str, call: Callable[..., Tensor], out: Tensor) -> Calls:
    return {name: call, f"{name}, out=": partial(call, out=out)}


def calls_of(job: str, device: torch.device) -> Calls:
    """The job under its own name, and its variants."""
    random, shrink = measure.seeded_normal(device), 1 if device.type == "cuda" else 16
    if job in GEMMS:
        rows, n, k = (max(size // shrink, 16) for size in GEMMS[job])
        x, w = random(rows, k), random(SEGMENTS, n, k, std=k**-0.5)
        indptr = torch.arange(SEGMENTS + 1, device=device) * (rows // SEGMENTS)
        run = partial(sg.SegmentGEMMWrapper().run, x, w, SEGMENTS, True, seg_indptr=indptr)
        return with_and_without_out(job, run, random(rows, n))
    width = 2048 // shrink
    x, y = random(TOKENS, width), random(TOKENS, width)
    if job == "torch.mm":
        return with_and_without_out(job, partial(torch.mm, x, random(width, width)), y)
    if job == "fused_experts":
        w13, w2 = random(SEGMENTS, width, width, std=0.02), random(SEGMENTS, width, width // 2)
        weights, ids = random(TOKENS, SEGMENTS).softmax(1).topk(2)
        return with_and_without_out(job, partial(sg.moe.fused_experts, x, w13, w2, ids, weights), y)
    a, b = random(SEGMENTS, RANK, width, std=0.02), random(SEGMENTS, width, RANK)
    slots, plan = torch.arange(TOKENS, device=device) % SEGMENTS, None

    def planned() -> Tensor:
        nonlocal plan
        plan = sg.lora.plan(slots, SEGMENTS)
        return sg.lora.add_delta(y, x, a, b, plan)

    return {job: planned, "add_delta": lambda: sg.lora.add_delta(y, x, a, b, plan)}


def first_call(job: str, device_name: str) -> float:
    device = torch.device(device_name)
    call, wait = calls_of(job, device)[job], torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    result = call()
    wait()
    seconds = time.perf_counter() - start
    if not result.isfinite().all():
        raise RuntimeError(f"the result of {job} is not finite")
    return seconds


def in_new_process(device: torch.device, job: str, cache: Path) -> dict[str, float]:
    before = len(list(cache.rglob("*.cubin")))
    command = [sys.executable, "-c", CHILD, str(Path(__file__).parent), job, str(device)]
    env = os.environ | {"TRITON_CACHE_DIR": str(cache)}
    printed = subprocess.check_output(command, env=env, text=True)
    compiled = len(list(cache.rglob("*.cubin"))) - before
    return json.loads(printed.splitlines()[-1]) | {"kernels compiled": compiled}


def host_times(device: torch.device) -> dict[str, float]:
    times = {}
    for job in ("torch.mm", *JOBS):
        for name, call in calls_of(job, device).items():
            call()
            on_gpu = device.type == "cuda"
            times[name] = measure.host_us(call) if on_gpu else measure.call_us([call], device)
            print(f"host  {name:<20}{times[name]:8.1f} us", flush=True)
    return times


def calls_by_count(device: torch.device) -> dict[str, Callable[[int], Callable[[], object]]]:
    """For each job, a function from a token count to a call on that many tokens."""
    random, width = measure.seeded_normal(device), 2048 if device.type == "cuda" else 64
    x, y = random(MAX_COUNT, width), random(MAX_COUNT, width)
    w, w2 = random(SEGMENTS, width, width, std=0.02), random(SEGMENTS, width, width // 2)
    a, b = random(SEGMENTS, RANK, width, std=0.02), random(SEGMENTS, width, RANK, std=0.02)
    weights, ids = random(MAX_COUNT, SEGMENTS).softmax(1).topk(2)
    lens = torch.ones(SEGMENTS, dtype=torch.int32, device=device) * (device.type == "cuda")
    slots, wrapper = ids[:, 0].contiguous(), sg.SegmentGEMMWrapper()

    def plan(n: int) -> Any:
        return sg.lora.plan(slots[:n], SEGMENTS)

    return {
        "segment gemm": lambda n: partial(wrapper.run, x[:n], w, SEGMENTS, True, seg_lens=lens),
        "plan": lambda n: partial(sg.lora.plan, slots[:n], SEGMENTS),
        "add_delta": lambda n: partial(sg.lora.add_delta, y[:n], x[:n], a, b, plan(n)),
        "linear": lambda n: partial(sg.lora.linear, x[:n], w[0], a, b, plan(n)),
        "fused_experts": lambda n: partial(
            sg.moe.fused_experts, x[:n], w, w2, ids[:n], weights[:n]
        ),
    }


def new_count_times(device: torch.device) -> dict[str, dict[str, float]]:
    """Host time of a call at each token count, in random order: first new, and then seen."""
    counts = list(range(1, MAX_COUNT + 1 if device.type == "cuda" else 5))
    Random(0).shuffle(counts)
    synchronize, results = torch.get_device_module(device).synchronize, {}

    def times(calls: list[Callable[[], object]]) -> list[float]:
        found = []
        for nth, call in enumerate(calls):
            if nth % 64 == 0:  # so that the queue of launches never fills
                synchronize()
            start = time.perf_counter()
            call()
            found.append((time.perf_counter() - start) * 1e6)
        return found

    for job, make in calls_by_count(device).items():
        calls = [make(count) for count in counts]
        times(calls)  # compiles, and fills torch's allocator
        ops.programs.clear()
        gc.collect()  # or the garbage of compiling would be collected during a timed call
        new, seen = times(calls), times(calls)
        results[job] = {
            "seen": statistics.median(seen),
            "new": statistics.median(new),
            "new, mean": statistics.mean(new),
            "recordings": sum(us > 20 * statistics.median(seen) for us in new),
            "slowest": max(new),
        }
        print(f"counts  {job:<16}" + ", ".join(f"{k} {v:.1f}" for k, v in results[job].items()))
    return results


def main(argv: Sequence[str] | None = None) -> int:
    parser = script.parser(__doc__, "narrow operands, on the CPU")
    args = script.parse(parser, argv)
    device = torch.device("cpu") if args.tiny else torch.device("cuda", 0)
    results = script.about(device)

    side_by_side = max((os.cpu_count() or 1) // 2, 1)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(side_by_side) as pool:
        caches = [Path(tempfile.mkdtemp(dir=folder)) for _ in JOBS]
        for start in ("cold", "warm"):
            found = pool.map(partial(in_new_process, device), JOBS, caches)
            results[start] = dict(zip(JOBS, found, strict=True))
            for job, figures in results[start].items():
                text = ", ".join(f"{label} {value:.3g}" for label, value in figures.items())
                print(f"{start}  {job:<20}{text}", flush=True)
        os.environ["TRITON_CACHE_DIR"] = merged = os.path.join(folder, "merged")
        for cache in caches:
            shutil.copytree(cache, merged, dirs_exist_ok=True)
        with torch.no_grad():
            results["host us"] = host_times(device)
            results["host us by token count"] = new_count_times(device)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")
    if again := [job for job, figures in results["warm"].items() if figures["kernels compiled"]]:
        print(f"FAILED: a warm start compiled again for {again}")
    return int(bool(again))


if __name__ == "__main__":
    sys.exit(main())
