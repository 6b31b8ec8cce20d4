"""The LoRA, linear and MoE rules on random model shapes, beside our other choices.

    python benchmarks/tuning/sweep_layers.py [--job JOB ...] [--shapes 80] [--seed 0] [--json FILE]

A call makes several decisions. Each is varied while the others stay as the scheduler made them, and
then the best of each are run together. Every variant is checked, and timed in a CUDA graph with its
weights rotated. The table lists the shapes on which the pick is over 10% behind the best variant.
"""

import contextlib
import json
import math
import multiprocessing
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

sys.path.append(str(Path(__file__).parents[1]))  # for what the benchmarks share

import script
import sweep_cases
import sweep_options
import torch
from choices import key_of
from sweep_cases import Case
from tabulate import tabulate
from torch import Tensor

from segment_gemm.bench import measure
from segment_gemm.runtime import compiler, devices, ops
from segment_gemm.runtime.operands import Launch
from segment_gemm.runtime.program import Program

GPU = torch.device("cuda", 0)
Choices = dict[str, Any]  # by decision, such as "GEMM 1" for the tile of a layer's second GEMM
_launches: list[Launch] = []  # for forked workers to compile


class Recording(NamedTuple):
    made: Choices
    others: dict[str, list[Any]]  # what each decision could have been instead
    launches: list[Launch]


@contextlib.contextmanager
def deciding(job: str, decide: Callable[[str, Any, Callable[[], Any]], Any]) -> Iterator[None]:
    """Gives each decision to `decide`, with the scheduler's pick and a source of other choices."""
    calls = Counter[str]()

    def rule_of(rule: sweep_options.Rule, original: Any, *args: Any) -> Any:
        name = f"{rule.decision} {calls[rule.decision]}" if rule.by_call else rule.decision
        calls[rule.decision] += 1
        return decide(name, original(*args), partial(rule.options, *args))

    with contextlib.ExitStack() as stack:
        for rule in sweep_options.RULES[job]:
            replaced = partial(rule_of, rule, getattr(rule.module, rule.function))
            stack.enter_context(mock.patch.object(rule.module, rule.function, replaced))
        yield


def record(case: Case, forced: Choices, gpu: str | None = None) -> Recording:
    """What the call does with the `forced` choices in place of the scheduler's own."""
    found, build = Recording({}, {}, []), ops.Op._build

    def decide(name: str, pick: Any, options: Callable[[], Any]) -> Any:
        others = {key_of(each): each for each in options() if key_of(each) != key_of(pick)}
        found.others[name] = list(others.values())
        found.made[name] = others.get(key_of(forced.get(name, pick)), pick)
        return found.made[name]

    def built(*args: Any) -> Program:
        found.launches.extend((program := build(*args)).launches)
        return program

    with deciding(case.job, decide), mock.patch.object(ops.Op, "_build", built):
        case.explain(gpu)
    return found


def variants(case: Case, gpu: str | None = None) -> Iterator[Choices]:
    """The pick, and each single change to it. A change may bring decisions of its own."""
    first = record(case, {}, gpu).others
    yield {}
    for name, others in first.items():
        for other in others:
            yield {name: other}
            for later, own in record(case, {name: other}, gpu).others.items():
                if later not in first:
                    yield from ({name: other, later: each} for each in own)


def keys_of(choices: Choices) -> dict[str, str]:
    return {name: key_of(choice) for name, choice in choices.items()}


def _compile(nth: int, capability: int) -> None:
    compiler.compile_kernel(_launches[nth], capability, None)


def compile_all(plans: list[tuple[Case, list[Choices]]]) -> None:
    """Fills Triton's cache on disk, on every core."""
    found = {}
    for case, tried in plans:
        for choices in tried:
            for launch in record(case, choices).launches:
                found[compiler.specialization(launch)] = launch
    _launches[:] = found.values()
    compile_one = partial(_compile, capability=devices.facts(GPU).capability)
    with multiprocessing.get_context("fork").Pool() as workers:
        workers.map(compile_one, range(len(found)), 1)


@contextlib.contextmanager
def forcing(case: Case, made: Choices) -> Iterator[None]:
    ops.programs.clear()
    with deciding(case.job, lambda name, pick, _: made.get(name, pick)):
        yield


@dataclass
class Timed:
    forced: Choices
    made: Choices  # every decision, since forcing one may move others
    us: float = math.inf


def times(case: Case, tried: list[Choices], pool: Tensor) -> list[Timed]:
    """The pick comes first."""
    torch.cuda.empty_cache()  # every graph leaves a pool of its own
    copies = case.copies(pool)
    out, runs = copies[0]["out"], [partial(case.run, args) for args in copies]
    want = case.run(copies[0] | {"out": torch.zeros_like(out)}, backend="torch").float()

    def timed(variant: Timed) -> Timed:
        with forcing(case, variant.made):
            out.fill_(0 if case.job == "lora" else math.nan)
            if not (error := measure.worst_row_error(runs[0](), want)) < measure.TOLERANCE:
                raise AssertionError(f"{keys_of(variant.made)} is off by {error:.2g} on {case}")
            variant.us = min(variant.us, measure.call_us(runs, GPU, brief=True))
        return variant

    found = [timed(Timed(forced, record(case, forced).made)) for forced in tried]
    pick, together = found[0], {}
    for variant in sorted(found, key=lambda each: -each.us):
        if variant.us < pick.us:
            together |= variant.forced
    if together not in tried:
        found.append(timed(Timed(together, record(case, together).made)))
    for variant in [*sorted(found, key=lambda each: each.us)[:2], pick]:
        timed(variant)  # the first met a GPU that was still hot
    return found


def saved_times(found: list[Timed]) -> dict[str, Any]:
    """The pick's decisions, and each time with the decisions in which it differs from those."""
    pick = keys_of(found[0].made)

    def changes(made: Choices) -> dict[str, str]:
        return {name: key for name, key in keys_of(made).items() if key != pick.get(name)}

    return {"pick": pick, "times": [changes(t.made) | {"us": round(t.us, 2)} for t in found]}


def main() -> None:
    parser = script.parser(__doc__)
    parser.add_argument("--job", nargs="+", choices=sweep_cases.JOBS, default=sweep_cases.JOBS)
    parser.add_argument("--shapes", type=int, default=80, help="for each job")
    parser.add_argument("--seed", type=int, default=0)
    args = script.parse(parser, None)
    cases = [c for job in args.job for c in islice(sweep_cases.cases(job, args.seed), args.shapes)]
    plans = [(case, list(variants(case))) for case in cases]
    compile_all(plans)
    pool = measure.seeded_normal(GPU)(sweep_cases.POOL, std=0.03)
    saved, behind, to_best = [], [], {job: list[float]() for job in args.job}
    with measure.side_stream(GPU), torch.no_grad():
        for case, tried in plans:
            found = times(case, tried, pool)
            saved.append(case.saved() | saved_times(found))
            pick, best = found[0], min(found, key=lambda each: each.us)
            to_best[case.job].append(pick.us / best.us)
            if pick.us > 1.1 * best.us:
                behind.append([str(case.saved()), pick.us, best.us, str(keys_of(best.forced))])
    print(tabulate(behind, ["case", "pick us", "best us", "best"], floatfmt=".1f"))
    for job, ratios in to_best.items():
        mean, near = statistics.geometric_mean(ratios), sum(ratio <= 1.1 for ratio in ratios)
        print(f"{job}: {mean:.3f} of our best, at worst {max(ratios):.2f}; {near} are within 10%")
    if args.json:
        results = script.about(GPU) | {"seed": args.seed, "cases": saved}
        args.json.write_text(json.dumps(results).replace(', {"job', ',\n{"job') + "\n")


if __name__ == "__main__":
    main()
