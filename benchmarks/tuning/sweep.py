"""The scheduler's pick on random shapes and routings, beside our other tiles and torch.

    python benchmarks/tuning/sweep.py [--shapes 200] [--seed 0] [--json FILE]

Every tile is checked against fp32, then timed in a CUDA graph with its weights rotated. The table
lists the shapes on which the pick is over 10% behind our best tile, or behind torch's grouped_mm.
"""

import contextlib
import json
import math
import multiprocessing
import random
import statistics
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).parents[1]))  # for what the benchmarks share

import script
import torch
from choices import key_of
from tabulate import tabulate
from torch import Tensor
from torch.nn import functional

import segment_gemm as sg
from segment_gemm.bench import measure
from segment_gemm.bench.workloads import Gemm
from segment_gemm.runtime import checks, devices, ops
from segment_gemm.scheduler import Device, path_for
from segment_gemm.scheduler import gemm as scheduler
from segment_gemm.scheduler.menus import GemmProblem
from segment_gemm.scheduler.tiles import Tile

GPU = torch.device("cuda", 0)
DTYPES = {2: torch.bfloat16, 1: torch.float8_e4m3fn}
MAX_FLOPS, POOL = 4e11, 2**29  # the pool's elements hold x, and every copy of the weights


def shapes(seed: int) -> Iterator[Gemm]:
    """A quarter are FP8, and a fifth thin. Sizes are log-uniform."""
    rng = random.Random(seed)

    def size(least: float, most: float, step: int = 1) -> int:
        return step * math.ceil(least * (most / least) ** rng.random() / step)

    while True:
        kind, groups = rng.random(), size(0.7, 256)
        k, n = (size(512, 16384, 128 if kind < 0.25 else 64) for _ in range(2))
        if kind > 0.8:
            k, n = rng.sample([k, rng.choice([16, 32, 64])], 2)
        rows, skew = size(groups / 2, groups * 2048), rng.choice([0, 0.5, 1.0])
        load = Gemm("", "", rows, groups, k, n, skew, 1 if kind < 0.25 else 2)
        if load.flops() < MAX_FLOPS and max(groups * n * k, rows * max(n, k)) < POOL:
            yield load


def tiles(load: Gemm, device: Device) -> list[Tile]:
    """The pick, then every other tile for these weights in its best form for these segments."""
    format = checks.format_of(DTYPES[load.itemsize])
    problem = GemmProblem(load.rows, load.groups, load.d_out, load.d_in, format)
    path, found = path_for("auto", device), {}
    pick = scheduler.tile_for(problem, device, path)
    for tile in [pick, *scheduler.candidates(problem, device, path)]:
        if tile.takes(load.groups) and (tile is pick or load.rows <= 64 * load.groups * tile.m):
            found.setdefault(tile if tile.per_sm else replace(tile, scan_width=0), tile)
    return list(found.values())


@contextlib.contextmanager
def forcing(tile: Tile) -> Iterator[None]:
    ops.programs.clear()
    with mock.patch.object(scheduler, "tile_for", lambda *_: tile):
        yield


def compile_menu(load: Gemm) -> None:
    sg.warmup([(load.groups, load.d_out, load.d_in)], DTYPES[load.itemsize], device=GPU)


def times(load: Gemm, pool: Tensor) -> dict[str, float]:
    """Microseconds by tile, the pick first, and then torch's in bf16."""
    (rows, k), shape = (load.rows, load.d_in), (load.groups, load.d_out, load.d_in)
    lens, size = load.seg_lens(), math.prod(shape)
    copies = min(measure.weight_copies(load.weight_bytes(), GPU), POOL // size, 64)
    x, ws = pool[-rows * k :].view(rows, k), pool[: copies * size].view(copies, *shape)
    indptr = torch.tensor([0, *accumulate(lens)], dtype=torch.int32, device=GPU)
    want = torch.cat([a.float() @ w.float().T for a, w in zip(x.split(lens), ws[0], strict=True)])
    out, scales = torch.empty_like(want, dtype=torch.bfloat16), {}
    if load.itemsize == 1:
        scales["x_scale"] = torch.ones(k // 128, rows, device=GPU).T
        scales["w_scale"] = torch.ones(load.groups, load.d_out // 128, k // 128, device=GPU)
    run = partial(sg.SegmentGEMMWrapper().run, seg_indptr=indptr, **scales)
    ours = [partial(run, x, w, load.groups, True, out) for w in ws]

    def tile_us(tile: Tile) -> float:
        with forcing(tile):
            out.fill_(math.nan)
            if not (error := measure.worst_row_error(ours[0](), want)) < measure.TOLERANCE:
                raise AssertionError(f"{tile} has a row that is off by {error:.2g} on {load}")
            return measure.call_us(ours, GPU, brief=True)

    timers: dict[str, Callable[[], float]] = {
        key_of(tile): partial(tile_us, tile) for tile in tiles(load, devices.facts(GPU))
    }
    if load.itemsize == 2:
        theirs = [partial(functional.grouped_mm, x, w.mT, offs=indptr[1:]) for w in ws]
        timers["torch"] = partial(measure.call_us, theirs, GPU, brief=True)
    us = {name: timer() for name, timer in timers.items()}
    best = min(us.values())
    if next(iter(us.values())) > 1.03 * best:  # the first in line meets a GPU that is still hot
        for name in reversed([name for name in us if us[name] < 1.5 * best]):
            us[name] = min(us[name], timers[name]())
    return us


def main() -> None:
    parser = script.parser(__doc__)
    parser.add_argument("--shapes", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = script.parse(parser, None)
    loads = list(islice(shapes(args.seed), args.shapes))
    device = devices.facts(GPU)
    with_tile = {(tile, load.itemsize): load for load in loads for tile in tiles(load, device)}
    with ProcessPoolExecutor(8, multiprocessing.get_context("spawn")) as workers:
        list(workers.map(compile_menu, set(with_tile.values())))
    values = measure.seeded_normal(GPU)(POOL)
    pools = {size: values.to(dtype) for size, dtype in DTYPES.items()}
    cases, behind, to_best, to_torch = [], [], [], []
    with measure.side_stream(GPU):
        for load in loads:
            us = times(load, pools[load.itemsize])
            sizes = {key: value for key, value in asdict(load).items() if value != ""}
            cases.append(sizes | {"us": {name: round(time, 2) for name, time in us.items()}})
            theirs, pick = us.pop("torch", math.inf), next(iter(us))
            best = min(us, key=us.__getitem__)
            to_best.append(us[pick] / us[best])
            to_torch += [theirs / us[pick]] * (load.itemsize == 2)
            if to_best[-1] > 1.1 or theirs < us[pick]:
                behind.append([*sizes.values(), pick, us[pick], best, us[best], theirs])
    print(tabulate(behind, [*sizes, "pick", "us", "best", "us", "torch"], floatfmt=".1f"))
    mean = statistics.geometric_mean
    print(f"the pick over our best time: {mean(to_best):.3f}, at worst {max(to_best):.2f}")
    print(f"torch's time over the pick's: {mean(to_torch):.2f}, at worst {min(to_torch):.2f}")
    if args.json:
        results = script.about(GPU) | {"seed": args.seed, "cases": cases}
        args.json.write_text(json.dumps(results).replace(', {"rows', ',\n{"rows') + "\n")


if __name__ == "__main__":
    main()
