"""Ten times the rows, or ten times the segments, must cost at most eleven times the time.

    python benchmarks/scaling.py [--json FILE]
    python benchmarks/scaling.py --tiny     # a dry run on the CPU

Segments are slots for LoRA, whose time includes its plan, and experts for MoE. Rows are routed at
random, and calls are timed in a CUDA graph. The exit status is 1 if a step on a GPU is too steep.
"""

import itertools
import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import script
import torch
from torch import Tensor

import segment_gemm as sg
from segment_gemm.bench import measure

LIMIT, WEIGHTS, RANK, TOP_K, MAX_COPIES = 11.0, 8, 16, 2, 4
ROWS = (16, 160, 1600, 16_000, 160_000)
SEGMENTS = (4, 40, 400, 4000, 40_000)
SLOTS = SEGMENTS[:-1]  # the most is 4,096, as for experts

Build = Callable[[int, int, int, torch.device], partial[Tensor]]


def normal(device: torch.device, *shape: int, weights: bool = False) -> Tensor:
    empty = torch.empty(shape, dtype=torch.bfloat16, device=device)
    return empty.normal_(std=shape[-1] ** -0.5 if weights else 1.0)


def gemm(rows: int, segments: int, width: int, device: torch.device) -> partial[Tensor]:
    x, out = normal(device, rows, width), normal(device, rows, width)
    w = normal(device, WEIGHTS, width, width, weights=True)
    lens = torch.randint(segments, (rows,)).bincount(minlength=segments).to(device)
    indices = torch.randint(WEIGHTS, (segments,), device=device)
    return partial(sg.SegmentGEMMWrapper().run, x, w, segments, True, out, lens, None, indices)


def planned_delta(y: Tensor, x: Tensor, a: Tensor, b: Tensor, token_slots: Tensor) -> Tensor:
    return sg.lora.add_delta(y, x, a, b, sg.lora.plan(token_slots, len(a)))


def lora(rows: int, slots: int, width: int, device: torch.device) -> partial[Tensor]:
    y, x = normal(device, rows, width), normal(device, rows, width)
    a = normal(device, slots, RANK, width, weights=True)
    b = normal(device, slots, width, RANK, weights=True)
    return partial(planned_delta, y, x, a, b, torch.randint(slots, (rows,), device=device))


def moe(tokens: int, experts: int, width: int, device: torch.device) -> partial[Tensor]:
    hidden, inner = width // 2, width // 4  # so that 4,000 experts take 3 GB
    x, out = normal(device, tokens, hidden), normal(device, tokens, hidden)
    w13 = normal(device, experts, 2 * inner, hidden, weights=True)
    w2 = normal(device, experts, hidden, inner, weights=True)
    ids = torch.randint(experts, (tokens, TOP_K), device=device)
    weights = torch.rand(tokens, TOP_K, device=device)
    return partial(sg.moe.fused_experts, x, w13, w2, ids, weights, out=out)


LADDERS: dict[str, tuple[Build, list[tuple[int, int]]]] = {
    "moe rows": (moe, [(rows, 16) for rows in ROWS]),
    "moe experts": (moe, [(4000, experts) for experts in SLOTS]),
    "moe both": (moe, [(4 * experts, experts) for experts in SLOTS]),
    "gemm rows": (gemm, [(rows, 8) for rows in ROWS]),
    "gemm segments": (gemm, [(40_000, segments) for segments in SEGMENTS]),
    "gemm both": (gemm, [(4 * segments, segments) for segments in SEGMENTS]),
    "lora rows": (lora, [(rows, 8) for rows in ROWS]),
    "lora slots": (lora, [(4000, slots) for slots in SLOTS]),
    "lora both": (lora, [(4 * slots, slots) for slots in SLOTS]),
}


def run_once(make: Callable[[], partial[Tensor]]) -> None:
    make()()


def step_us(make: Callable[[], partial[Tensor]], device: torch.device) -> float:
    """Copies take turns, so that a step is not flattered by just fitting in the GPU's cache."""
    first = make()
    size = sum(arg.nbytes for arg in first.args if isinstance(arg, Tensor))
    copies = min(measure.weight_copies(size, device), MAX_COPIES)
    return measure.call_us([first, *(make() for _ in range(copies - 1))], device)


def main(argv: Sequence[str] | None = None) -> int:
    parser = script.parser(__doc__, "two narrow steps, on the CPU")
    parser.add_argument("--workers", type=int, help="processes that compile first; 0 for none")
    args = script.parse(parser, argv)
    device = torch.device("cpu") if args.tiny else torch.device("cuda", 0)
    width, height = (32, 2) if args.tiny else (1024, None)
    ladders = {
        name: [partial(build, *sizes, width, device) for sizes in steps[:height]]
        for name, (build, steps) in LADDERS.items()
    }
    if args.workers is None:
        args.workers = 0 if args.tiny else min(os.cpu_count() or 1, 14)
    if args.workers > 0:  # they fill Triton's cache on disk, and are gone before the timing
        with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(run_once, itertools.chain(*ladders.values())))

    torch.manual_seed(0)
    steps: list[dict[str, Any]] = []
    with torch.no_grad(), measure.side_stream(device):
        for name, ladder in ladders.items():
            for i, make in enumerate(ladder):
                (rows, segments), us = make.args[:2], step_us(make, device)
                step = {"ladder": name, "rows": rows, "segments": segments, "us": us}
                steps.append(step | {"ratio": us / steps[-1]["us"]} if i else step)
                ratio = f"{steps[-1]['ratio']:6.2f}x" if i else ""
                print(f"{name:<14}{rows:7} rows {segments:6} segments {us:9.1f} us {ratio}")
    worst = max(steps, key=lambda step: step.get("ratio", 0))
    passed = args.tiny or worst["ratio"] <= LIMIT
    verdict = "not judged on a CPU" if args.tiny else "ok" if passed else "TOO STEEP"
    print("worst: {ratio:.2f}x in {ladder}, to {rows} rows:".format(**worst), verdict)
    if args.json:
        results = script.about(device) | {"limit": LIMIT, "worst": worst, "steps": steps}
        args.json.write_text(json.dumps(results, indent=1) + "\n")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
