"""Requests on a pool, and random GEMM, LoRA and MoE calls on four streams and in CUDA graphs.

    python tests/soak/soak.py [--calls 20000] [--forwards 80000] [--seed 0] [--json FILE]
    python tests/soak/soak.py --only 1234     # that call alone
    python tests/soak/soak.py --tiny          # a dry run on the CPU

Each call is compared with fp32 row by row, and must leave the bits around its output as they were.
A graph is replayed after its inputs and metadata have changed. Between calls, GPU memory must not
grow; nor must the process, once every shape has run. The exit status is 1 if anything fails.
"""

import contextlib
import functools
import gc
import json
import mmap
import multiprocessing
import os
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))  # for the command line

import script
import torch
from soak_cases import KINDS
from soak_operands import ROWS, SHAPES, Draw
from soak_pool import FORWARDS, PoolSoak

STREAMS, ROUND, CHECKPOINT, REPORTED = 4, 8, 2000, 10
POOL_CHECKPOINT, POOL_PROCESSES = 8000, 4
HOLD_CYCLES = 5_000_000  # about 3 ms, in which the host queues a round's calls
RSS_SLACK = 32 * 2**20  # for the library's bounded cache of launch arguments, and the driver's


def place_of(number: int) -> tuple[str, int]:
    """A call's kind, and its class of row count."""
    turn, kind = divmod(number % SHAPES, len(KINDS))
    return list(KINDS)[kind], (turn + kind) % len(ROWS)


class Trial:
    """One call. All its tensors are allocated, used and checked on one stream."""

    def __init__(self, seed: int, number: int, device: torch.device) -> None:
        self.seed, self.number, (self.name, size) = seed, number, place_of(number)
        self.kind = KINDS[self.name]
        self.draw = Draw(seed, number, size, self.kind.layout, self.kind.dtype.itemsize, device)
        self.fault = ""

    def __str__(self) -> str:
        notes = [self.name, self.draw.tile, "in a graph" * self.draw.graphed, *self.draw.views]
        return f"--seed {self.seed} --only {self.number} ({', '.join(filter(None, notes))})"

    def prepare(self) -> None:
        self.case = self.kind.build(self.kind, self.draw)
        self.draw.fill()

    def capture(self, pool: Any) -> None:
        self.case.call()
        self.graph = torch.cuda.CUDAGraph()
        self.graph.capture_begin(pool)
        try:
            self.result = self.case.call()
        finally:
            self.graph.capture_end()
        self.draw.fill()

    def launch(self) -> None:
        if self.draw.graphed:
            self.graph.replay()
        else:
            self.result = self.case.call()

    def check(self) -> None:
        self.fault = self.draw.faults(self.result, *self.case.expect(), self.case.roundings)

    def close(self) -> None:
        self.draw.fills.clear()  # they refer to the draw, and a cycle would keep its memory


class Lane:
    """A stream, and a pool for its graphs, which replay in the order of their capture."""

    def __init__(self) -> None:
        self.stream, self.anchor = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.anchor, stream=self.stream):  # a pool dies with its last graph
            torch.zeros(1, device="cuda")


class Findings(NamedTuple):
    counts: Counter[str]
    failures: list[str]
    memory: dict[str, list[dict[str, int]]]


class Soak:
    def __init__(self, seed: int, device: torch.device) -> None:
        self.seed, self.device = seed, device
        self.lanes = [Lane() for _ in range(STREAMS)] if device.type == "cuda" else []
        self.counts: Counter[str] = Counter()
        self.tiles: Counter[str] = Counter()
        self.failures: list[str] = []
        self.memory: dict[str, list[dict[str, int]]] = {}

    def fail(self, message: str) -> None:
        self.counts["failures"] += 1
        if len(self.failures) < REPORTED:
            self.failures.append(message)
            print(f"FAILED {message}", flush=True)

    @contextlib.contextmanager
    def turn_of(self, trial: Trial) -> Iterator[Any]:
        """On the trial's lane, with an exception taken as its fault."""
        lane = self.lanes[trial.number % STREAMS] if self.lanes else None
        try:
            with torch.cuda.stream(lane.stream) if lane else contextlib.nullcontext():
                yield lane
        except Exception as error:
            trial.fault = f"{type(error).__name__}: {error}"

    def hold_streams(self) -> torch.cuda.Event:
        """Until the event, so that calls start together however slowly the host issues them."""
        torch.cuda.synchronize()
        torch.cuda._sleep(HOLD_CYCLES)
        release = torch.cuda.current_stream().record_event()
        for lane in self.lanes:
            lane.stream.wait_event(release)
        return release

    def round(self, numbers: Sequence[int]) -> None:
        trials = [Trial(self.seed, number, self.device) for number in numbers]
        for trial in trials:
            with self.turn_of(trial) as lane:
                trial.prepare()
                if trial.draw.graphed:
                    trial.capture(lane.anchor.pool())
        release = self.hold_streams() if self.lanes else None
        for trial in (t for t in trials if not t.fault):
            with self.turn_of(trial):
                trial.launch()
                self.counts["queued together"] += release is not None and not release.query()
        for trial in (t for t in trials if not t.fault):
            with self.turn_of(trial):
                trial.check()
        for trial in trials:
            self.counts.update({"calls": 1, "in a graph": int(trial.draw.graphed)})
            self.tiles.update(filter(None, [trial.draw.tile]))
            if trial.fault:
                self.fail(f"{trial}: {trial.fault}")
            trial.close()
        if self.lanes:
            torch.cuda.synchronize()  # raises if a fault has spoiled the context

    def checkpoint(self, part: str = "calls") -> None:
        gc.collect()
        if self.lanes:
            torch._C._cuda_clearCublasWorkspaces()  # the references', which come and go
        calls, gpu = self.counts["calls"], torch.cuda.memory_allocated() if self.lanes else 0
        statm = Path("/proc/self/statm")
        rss = int(statm.read_text().split()[1]) * mmap.PAGESIZE if statm.exists() else 0
        calls += self.counts["pool forwards"]
        print(f"{calls:6} calls: {gpu} bytes on the GPU, RSS {rss / 2**20:.1f} MiB", flush=True)
        points = self.memory.setdefault(part, [])
        points.append({"calls": calls, "gpu": gpu, "rss": rss})
        if (grown := gpu - points[0]["gpu"]) > 0:
            self.fail(f"GPU memory has grown by {grown} bytes after {calls} calls")
        settled = next((point["rss"] for point in points if point["calls"] >= SHAPES), rss)
        if rss - settled > RSS_SLACK:
            self.fail(f"RSS has grown by {rss - settled} bytes after {calls} calls")

    def run(self, numbers: Sequence[int]) -> None:
        for start in range(0, len(numbers), ROUND):
            try:
                self.round(numbers[start : start + ROUND])
            except RuntimeError as error:
                self.fail(f"the device is lost, in calls from {numbers[start]}: {error}")
                return
            if (start + ROUND) % CHECKPOINT == 0 or start + ROUND >= len(numbers):
                self.checkpoint()

    def run_pool(self, forwards: int) -> None:
        pool, left = PoolSoak(self.seed, self.device), -(-forwards // FORWARDS)
        while left > 0:
            requests = min(left, POOL_CHECKPOINT // FORWARDS)
            if wrong := pool.run(requests):
                self.fail(f"the pool of seed {self.seed} gave {wrong} wrong rows")
            self.counts["pool forwards"] += requests * FORWARDS
            self.checkpoint(f"pool {self.seed}")
            left -= requests
        self.counts["pool loads"] = pool.loads

    def add(self, other: Findings) -> None:
        self.counts.update(other.counts)
        self.failures += other.failures
        self.memory |= other.memory


def soak_pool(seed: int, forwards: int, device: torch.device) -> Findings:
    soak = Soak(seed, device)
    with torch.no_grad():
        soak.run_pool(forwards)
    return Findings(soak.counts, soak.failures, soak.memory)


def run_unchecked(seed: int, device: torch.device, numbers: list[int]) -> None:
    for number in numbers:
        with contextlib.suppress(Exception):  # the soak will meet it too, and report it
            trial = Trial(seed, number, device)
            trial.prepare()
            trial.case.call()
            trial.close()


def compile_ahead(seed: int, calls: int, workers: int, device: torch.device) -> None:
    """Fill Triton's cache on disk. The longest rows go first: their kernels take longest."""
    shares = defaultdict(list)
    for number in sorted(
        range(min(calls, SHAPES)), key=lambda n: (-place_of(n)[1], n % len(KINDS))
    ):
        shares[place_of(number)].append(number)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(functools.partial(run_unchecked, seed, device), shares.values()))


def main(argv: Sequence[str] | None = None) -> int:
    parser = script.parser(__doc__, "tiny sizes, on the CPU")
    parser.add_argument("--calls", type=int, default=20000)
    parser.add_argument("--forwards", type=int, help="on the pool; by default four for each call")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int, metavar="N", help="run call N alone")
    parser.add_argument("--workers", type=int, help="processes that compile ahead; 0 for none")
    args = script.parse(parser, argv)
    if args.calls < 1 or min(args.seed, args.only or 0, args.workers or 0, args.forwards or 0) < 0:
        parser.error("--calls should be positive, and no other number negative")
    device = torch.device("cpu") if args.tiny else torch.device("cuda", 0)
    if args.workers is None:
        args.workers = 0 if args.tiny else min(os.cpu_count() or 1, 14)

    start, soak, whole = time.perf_counter(), Soak(args.seed, device), args.only is None
    if not args.tiny:
        torch.backends.cuda.matmul.fp32_precision = "ieee"
    # A pool is bound by the host, so on a GPU several run meanwhile, in processes of their own.
    spawn, count = multiprocessing.get_context("spawn"), 1 if args.tiny else POOL_PROCESSES
    with ThreadPoolExecutor(1) if args.tiny else ProcessPoolExecutor(count, spawn) as background:
        forwards = 4 * args.calls if args.forwards is None else args.forwards
        seeds, each = range(args.seed * count, (args.seed + 1) * count), -(-forwards // count)
        pools = [background.submit(soak_pool, seed, each * whole, device) for seed in seeds]
        if args.tiny:  # the two parts would see each other's memory
            wait(pools)
        if args.workers and whole:
            compile_ahead(args.seed, args.calls, args.workers, device)
        with torch.no_grad():
            soak.run(range(args.calls) if whole else [args.only])
        for pool in pools:
            soak.add(pool.result())
    seconds = time.perf_counter() - start
    figures = {"seed": args.seed, "seconds": seconds, "counts": {"failures": 0, **soak.counts}}
    figures["wrapper's tiles"] = dict(sorted(soak.tiles.items()))
    for label, value in figures.items():
        print(f"{label}: {value}")
    if args.json:
        figures |= {"memory": soak.memory, "failures": soak.failures}
        args.json.write_text(json.dumps(script.about(device) | figures, indent=1) + "\n")
    return int(bool(soak.failures))


if __name__ == "__main__":
    sys.exit(main())
