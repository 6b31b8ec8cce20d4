"""The LoRA, linear and MoE rules on random model shapes, beside our other choices.

    python benchmarks/tuning/sweep_layers.py [--job JOB ...] [--shapes 80] [--seed 0] [--json FILE]

It searches as `segment-gemm tune` does, and checks every variant against fp32. The table lists the
shapes on which the pick is over 10% behind the best variant.
"""

import json
import math
import statistics
import sys
from itertools import islice
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # for what the benchmarks share

import script
import sweep_cases
import torch
from choices import key_of
from tabulate import tabulate

from segment_gemm.bench import measure
from segment_gemm.scheduler.decisions import Choices
from segment_gemm.tune import search
from segment_gemm.tune.search import Timed
from segment_gemm.tune.trials import Trials, compile_all

GPU = torch.device("cuda", 0)


def keys_of(trials: Trials, choices: Choices) -> dict[str, str]:
    """Of every decision, since forcing one may move others."""
    made = trials.rehearse(choices)[0].decisions.made
    return {name: key_of(choice) for name, choice in made.items()}


def times(trials: Trials) -> list[Timed]:
    """The pick comes first."""
    found = [each for each in search.explore(trials) if math.isfinite(each.us)]
    for each in found:
        if fault := trials.fault(each.choices):
            raise AssertionError(f"{each.choices} on {trials.case}: {fault}")
    again = [found[0], *sorted(found[1:], key=lambda each: each.us)[:2]]
    (later,) = trials.times(*(each.choices for each in again))  # the first met a GPU still hot
    for each, us in zip(again, later, strict=True):
        found[found.index(each)] = each._replace(us=min(each.us, us))
    return found


def saved_times(trials: Trials, found: list[Timed]) -> dict[str, Any]:
    """The pick's decisions, and each time with the decisions in which it differs from those."""
    pick = keys_of(trials, {})

    def changes(choices: Choices) -> dict[str, str]:
        return {
            name: key for name, key in keys_of(trials, choices).items() if key != pick.get(name)
        }

    return {"pick": pick, "times": [changes(t.choices) | {"us": round(t.us, 2)} for t in found]}


def main() -> None:
    parser = script.parser(__doc__)
    parser.add_argument("--job", nargs="+", choices=sweep_cases.JOBS, default=sweep_cases.JOBS)
    parser.add_argument("--shapes", type=int, default=80, help="for each job")
    parser.add_argument("--seed", type=int, default=0)
    args = script.parse(parser, None)
    cases = [c for job in args.job for c in islice(sweep_cases.cases(job, args.seed), args.shapes)]
    compile_all((Trials(case, GPU) for case in cases), GPU)
    saved, behind, to_best = [], [], {job: list[float]() for job in args.job}
    with measure.side_stream(GPU), torch.no_grad():
        for case in cases:
            found = times(trials := Trials(case, GPU))
            saved.append(sweep_cases.saved(case) | saved_times(trials, found))
            pick, best = found[0], min(found, key=lambda each: each.us)
            to_best[case.job].append(pick.us / best.us)
            if pick.us > 1.1 * best.us:
                behind.append([str(sweep_cases.saved(case)), pick.us, best.us, str(best.choices)])
    print(tabulate(behind, ["case", "pick us", "best us", "best"], floatfmt=".1f"))
    for job, ratios in to_best.items():
        mean, near = statistics.geometric_mean(ratios), sum(ratio <= 1.1 for ratio in ratios)
        print(f"{job}: {mean:.3f} of our best, at worst {max(ratios):.2f}; {near} are within 10%")
    if args.json:
        results = script.about(GPU) | {"seed": args.seed, "cases": saved}
        args.json.write_text(json.dumps(results).replace(', {"job', ',\n{"job') + "\n")


if __name__ == "__main__":
    main()
