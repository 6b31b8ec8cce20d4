"""The check and the timers that every contender goes through."""

import contextlib
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

TOLERANCE = 0.015  # of a row's norm; rounding to bf16 costs about 0.002
ROTATED_BYTES = 160e6  # of weights read between two uses of one copy; an H100's L2 holds 50 MB
# Each copy is drawn, packed and captured, which for tiny weights would take minutes. A copy of a
# layer's experts costs as much again for each of them.
MAX_COPIES, MAX_EXPERT_COPIES = 1024, 128
REPLAYS = 11

Run = Callable[[], object]
Rows = Tensor | list[Tensor]  # a matrix, or one for each of a call's results


def seeded_normal(device: torch.device) -> Callable[..., Tensor]:
    """A source of bf16 tensors that is the same in every run."""
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int, std: float = 1.0) -> Tensor:
        empty = torch.empty(shape, dtype=torch.bfloat16, device=device)
        return empty.normal_(std=std, generator=generator)

    return random


def weight_copies(weight_bytes: int, device: torch.device, most: int = MAX_COPIES) -> int:
    """How many copies of the weights keep them out of the GPU's cache, as in a real model."""
    return min(math.ceil(ROTATED_BYTES / weight_bytes), most) if device.type == "cuda" else 1


def worst_row_error(out: Rows, reference: Rows) -> float:
    """The largest relative error of any row; infinite if there is a NaN."""
    if isinstance(out, list) or isinstance(reference, list):
        return max(worst_row_error(*pair) for pair in zip(out, reference, strict=True))
    if out.shape != reference.shape:
        raise ValueError(f"the result has shape {list(out.shape)}, not {list(reference.shape)}")
    distances = (out.float() - reference).norm(dim=1)
    errors = (distances / reference.norm(dim=1)).where(distances != 0, 0)  # a row may be all zeros
    return errors.nan_to_num(math.inf, math.inf).max().item()


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def side_stream(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Leave the default stream, on which a CUDA graph cannot be captured."""
    return torch.cuda.stream(_stream(device)) if device.type == "cuda" else contextlib.nullcontext()


def call_us(runs: Sequence[Run], device: torch.device, brief: bool = False) -> float:
    """Median microseconds a call, taking the `runs` in turn. On a GPU, needs a `side_stream`.

    A GPU replays a graph of 1 ms or more after a rest: these are burst times, not those of a
    GPU held at its power limit. A `brief` measurement takes a tenth as long, and is noisier.
    """
    for run in runs:
        run()
    if device.type != "cuda":
        return statistics.median(_wall_us(runs) for _ in range(REPLAYS))
    graph = capture(runs)
    rounds = math.ceil((0.3 if brief else 1.0) / replay_ms(graph, 1))
    if rounds > 1:
        graph = capture(list(runs) * rounds)
    time.sleep(0.005 if brief else 0.1)
    return 1000 * replay_ms(graph, 5 if brief else REPLAYS) / (rounds * len(runs))


def spread(passes: Sequence[float]) -> float:
    """The range of the passes over their median."""
    return (max(passes) - min(passes)) / statistics.median(passes)


def spacer(device: torch.device) -> Run:
    """A tiny kernel that takes no part in dependent launch, so its neighbours cannot overlap."""
    return torch.zeros(1, device=device).neg_


def spaced(runs: Sequence[Run], between: Run) -> list[Run]:
    def then_between(run: Run) -> None:
        run()
        between()

    return [functools.partial(then_between, run) for run in runs]


def host_us(run: Run) -> float:
    """Median microseconds to issue one eager call, not waiting for the GPU."""
    samples = []
    for _ in range(15):
        torch.cuda.synchronize()
        samples.append(_wall_us([run] * 10))
    return statistics.median(samples)


def _wall_us(runs: Sequence[Run]) -> float:
    start = time.perf_counter()
    for run in runs:
        run()
    return (time.perf_counter() - start) * 1e6 / len(runs)


def capture(runs: Sequence[Run]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    graph.capture_begin()
    try:
        for run in runs:
            run()
    finally:
        graph.capture_end()
    return graph


def replay_ms(graph: torch.cuda.CUDAGraph, count: int) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    graph.replay()
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events))
