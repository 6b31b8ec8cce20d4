"""The LoRA, linear and MoE rules on random model shapes, beside our other choices.

    python benchmarks/sweep_layers.py [--job lora linear moe] [--shapes 80] [--seed 0] [--json FILE]

A call makes several decisions. Each is varied while the others stay as the scheduler made them, and
then the best of each are run together. Every variant is checked, and timed in a CUDA graph with its
weights rotated. The table lists the shapes on which the pick is over 10% behind the best variant.
"""

import contextlib
import dataclasses
import json
import math
import multiprocessing
import statistics
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple
from unittest import mock

import script
import sweep_cases
import sweep_options
import torch
from sweep_cases import Case
from tabulate import tabulate
from torch import Tensor

from segment_gemm.bench import measure
from segment_gemm.runtime import compiler, devices
from segment_gemm.runtime.operands import Launch, Operand
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler import Device

GPU = torch.device("cuda", 0)
Choices = dict[str, Any]  # by decision, such as "moe.choose 1" for that function's second call
_launches: list[Launch] = []  # for forked workers to compile


class Decision(NamedTuple):
    pick: Any
    others: list[Any]


class Recording(NamedTuple):
    program: Program
    decisions: dict[str, Decision]


def record(case: Case, call: Any, device: Device, forced: Choices) -> Recording:
    """The call's program, with the `forced` choices in place of the scheduler's own."""
    decisions, seen = {}, Counter[str]()

    def decide(rule: sweep_options.Rule, original: Any, *args: Any, **named: Any) -> Any:
        key, pick = f"{rule.name} {seen[rule.name] * rule.by_call}", original(*args, **named)
        seen[rule.name] += 1
        others = [each for each in rule.options(*args, **named) if each != pick]
        decisions[key] = Decision(pick, list(dict.fromkeys(others)))
        return forced[key] if forced.get(key) in others else pick

    with contextlib.ExitStack() as stack:
        for rule in sweep_options.RULES[case.job]:
            original = getattr(rule.module, rule.function)
            stack.enter_context(
                mock.patch.object(rule.module, rule.function, partial(decide, rule, original))
            )
        return Recording(case.op.program(call, device, GPU.index), decisions)


def variants(case: Case, device: Device) -> Iterator[Choices]:
    """The pick, and each single change to it. A change may bring decisions of its own."""
    call = case.meta_call()
    made = record(case, call, device, {}).decisions
    yield {}
    for key, decision in made.items():
        for other in decision.others:
            yield {key: other}
            for later, own in record(case, call, device, {key: other}).decisions.items():
                if later not in made:
                    yield from ({key: other, later: each} for each in own.others)


def name_of(choices: Choices) -> str:
    return "; ".join(f"{key}: {sweep_options.text(value)}" for key, value in choices.items())


def picks(case: Case, device: Device) -> str:
    made = record(case, case.meta_call(), device, {}).decisions
    return name_of({key: decision.pick for key, decision in made.items()})


def _compile(nth: int, capability: int) -> None:
    compiler.compile_kernel(_launches[nth], capability, None)


def compile_all(plans: list[tuple[Case, list[Choices]]], device: Device) -> None:
    """Fills Triton's cache on disk, on every core."""
    found = {}
    for case, tried in plans:
        call = case.meta_call()
        for choices in tried:
            for launch in record(case, call, device, choices).program.launches:
                found[compiler.specialization(launch)] = launch
    _launches[:] = found.values()
    with multiprocessing.get_context("fork").Pool() as workers:
        workers.map(partial(_compile, capability=device.capability), range(len(found)), 1)


def _tensors(call: Any) -> list[Tensor]:
    found: list[Tensor] = []
    Operand.of_each([getattr(call, field.name) for field in dataclasses.fields(call)], found)
    return found


def _run(program: Program, tensors: list[Tensor]) -> None:
    program.run(tensors, [tensor.data_ptr() for tensor in tensors])


def times(case: Case, tried: list[Choices], pool: Tensor, device: Device) -> dict[str, float]:
    """Microseconds by variant. The pick's name is empty."""
    torch.cuda.empty_cache()  # every graph leaves a pool of its own
    calls, want = case.calls(pool)
    copies = [_tensors(call) for call in calls]
    runs, us = {}, {}

    def add(choices: Choices) -> None:
        name, program = name_of(choices), record(case, calls[0], device, choices).program
        program.load()
        out = copies[0][0].fill_(0 if case.job == "lora" else math.nan)
        _run(program, copies[0])
        if not (error := measure.worst_row_error(out, want)) < measure.TOLERANCE:
            raise AssertionError(f"{name or 'the pick'} has a row off by {error:.2g} on {case}")
        runs[name] = [partial(_run, program, tensors) for tensors in copies]
        us[name] = measure.call_us(runs[name], GPU, brief=True)

    for choices in tried:
        add(choices)
    together: Choices = {}
    for choices in sorted(tried, key=lambda each: -us[name_of(each)]):
        if us[name_of(choices)] < us[""]:
            together |= choices
    if name_of(together) not in us:
        add(together)
    for name in [*sorted(us, key=us.__getitem__)[:2], ""]:  # the first met a GPU that was still hot
        us[name] = min(us[name], measure.call_us(runs[name], GPU, brief=True))
    return us


def main() -> None:
    parser = script.parser(__doc__)
    parser.add_argument("--job", nargs="+", choices=sweep_cases.JOBS, default=sweep_cases.JOBS)
    parser.add_argument("--shapes", type=int, default=80, help="for each job")
    parser.add_argument("--seed", type=int, default=0)
    args = script.parse(parser, None)
    device, saved = devices.facts(GPU), []
    cases = [c for job in args.job for c in islice(sweep_cases.cases(job, args.seed), args.shapes)]
    plans = [(case, list(variants(case, device))) for case in cases]
    compile_all(plans, device)
    pool = measure.seeded_normal(GPU)(sweep_cases.POOL, std=0.03)
    behind, to_best = [], {job: list[float]() for job in args.job}
    with measure.side_stream(GPU), torch.no_grad():
        for case, tried in plans:
            us = {name: round(time, 2) for name, time in times(case, tried, pool, device).items()}
            saved.append(case._asdict() | {"pick": picks(case, device), "us": us})
            best = min(us, key=us.__getitem__)
            to_best[case.job].append(us[""] / us[best])
            if us[""] > 1.1 * us[best]:
                behind.append([str(tuple(case)), us[""], us[best], best])
    print(tabulate(behind, ["case", "pick us", "best us", "best"], floatfmt=".1f"))
    for job, ratios in to_best.items():
        mean, near = statistics.geometric_mean(ratios), sum(ratio <= 1.1 for ratio in ratios)
        print(f"{job}: {mean:.3f} of our best, at worst {max(ratios):.2f}; {near} are within 10%")
    if args.json:
        results = script.about(GPU) | {"seed": args.seed, "cases": saved}
        args.json.write_text(json.dumps(results).replace(', {"job', ',\n{"job') + "\n")


if __name__ == "__main__":
    main()
