"""Finds the fastest choices for each step of a layer, and keeps those that beat the rules'."""

import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from tqdm import tqdm

from segment_gemm.bench import measure
from segment_gemm.runtime.tuning_file import Steps
from segment_gemm.scheduler.decisions import Choices

from .cases import Case
from .trials import SHAPING, Trials, compile_all

# Each range of rows is searched at its end, which is also where engines pad their batches to.
ENDS = 1, 2, 4, 8, 16, 32, 48, *range(64, 256, 32), *range(256, 1024, 64)
ENDS += *range(1024, 1536, 128), 1536, 1792, 2048, 2560, 3072, 4096, 8192
RANGES = [(low + 1, high) for low, high in pairwise((0, *ENDS))]
NOISE = 1.015  # between two timings of one graph
HOPELESS = 1.25  # no tiles make up for a form that is this far behind
OTHER_FORM = 1.03  # a form that is this much faster at a range's start has the range halved
LEAST_HALF = 16  # rows
PASSES = 5  # of the rules' choices and a winner, in turn


class Timed(NamedTuple):
    us: float
    choices: Choices


class Result(NamedTuple):
    """Of one range. `speedup` is that at its end, and 1 if the rules' choices are kept."""

    layer: str
    steps: Steps | None = None
    speedup: float = 1
    fault: str = ""


Results = dict[str, list[Result]]  # by layer


def explore(trials: Trials) -> list[Timed]:
    """All that it timed, the rules' own first. In each form, it varies one decision after another,
    and goes on from the best so far."""

    def timed(choices: Choices) -> Timed:
        found.append(Timed(trials.times(choices)[0][0], choices))
        return found[-1]

    found: list[Timed] = []
    for best in sorted(map(timed, trials.starts()), key=_us):
        if best.us > HOPELESS * min(map(_us, found)) and not trials.every:
            break
        done = {*SHAPING}
        while left := [each for each in trials.others(best.choices).items() if each[0] not in done]:
            name, options = left[0]
            done.add(name)
            rival = min((timed({**best.choices, name: o}) for o in options), key=_us, default=best)
            best = rival if rival.us < 0.995 * best.us else best
    return found


def _us(timed: Timed) -> float:
    return timed.us


def speedups(trials: Trials, choices: Choices) -> list[float]:
    """Over the rules, in each of several new passes."""
    return [ruled / own for ruled, own in trials.times({}, choices, passes=PASSES)]


def tune_range(layer: Case, first: int, last: int, device: torch.device) -> Result:
    """The winner at `last` rows serves as far down the range as it is not slower than the rules."""
    trials = Trials(layer.at(last), device)
    name, (ruled, *others) = trials.rehearse({})[0].layer, explore(trials)
    finalists = [each.choices for each in sorted(others, key=_us)[:3] if each.us < ruled.us]
    if not finalists:
        return Result(name)
    again = map(statistics.median, zip(*trials.times(*finalists, passes=3), strict=True))
    best = min(map(Timed, again, finalists), key=_us).choices
    gains = speedups(trials, best)
    if statistics.median(gains) < NOISE or min(gains) < 1:
        return Result(name)
    faults, served = [trials.fault(best)], last
    if (other := layer.at(last, other_traffic=True)) != trials.case:
        trials = Trials(other, device)
        if statistics.median(speedups(trials, best)) * NOISE < 1:
            return Result(name)
    stride = max((last - first + 1) // 4, 32)
    for rows in sorted({first, *range(last, first, -stride)} - {last}, reverse=True):
        trials = Trials(layer.at(rows), device)
        if statistics.median(speedups(trials, best)) < 1:
            break
        served = rows
    faults += [Trials(layer.at(served), device).fault(best)] if served < last else []
    if fault := next(filter(None, faults), ""):
        return Result(name, fault=f"{best}: {fault}")
    return Result(name, Steps(served, last, best), statistics.median(gains))


def tune_halves(layer: Case, first: int, last: int, device: torch.device) -> list[Result]:
    """Our tiles take the same time all along a range, and cuBLAS's time follows the rows. So where
    another form wins at its start, the lower half is tuned again, as a range of its own."""
    whole, middle = tune_range(layer, first, last, device), (first + last) // 2
    if middle - first + 1 < LEAST_HALF:
        return [whole]
    trials, steps = Trials(layer.at(first), device), whole.steps
    serving = steps.choices if steps and steps.first == first else {}
    passes = trials.times(serving, *trials.starts(), passes=3)
    own, *others = map(statistics.median, zip(*passes, strict=True))
    if own < OTHER_FORM * min(others):
        return [whole]
    upper = steps and steps._replace(first=max(steps.first, middle + 1))
    return [*tune_halves(layer, first, middle, device), whole._replace(steps=upper)]


def tune(layers: Sequence[Case], device: torch.device, tokens: Sequence[int] = ()) -> Results:
    """In the ranges that hold any of `tokens`, or with none, in all."""
    if beyond := [count for count in tokens if count > RANGES[-1][1]]:
        raise ValueError(f"--tokens is {beyond[0]}; only steps of up to {RANGES[-1][1]} are tuned")
    ranges = [(a, b) for a, b in RANGES if not tokens or any(a <= n <= b for n in tokens)]
    todo = [(layer, *each) for layer in dict.fromkeys(layers) for each in ranges]
    compile_all((Trials(layer.at(last), device) for layer, _, last in todo), device)
    results: Results = {}
    with measure.side_stream(device), torch.no_grad():
        for each in tqdm(todo, "timing", unit="step", leave=False, disable=None):
            try:
                found = tune_halves(*each, device)
            except torch.OutOfMemoryError:
                advice = "stop other work on it, lower --rank or --adapters, or raise --tp"
                raise ValueError(f"the GPU is out of memory at {each[2]} rows; {advice}") from None
            results.setdefault(found[0].layer, []).extend(found)
    return results


def report(results: Results) -> str:
    lines = []
    for layer, own in results.items():
        won, gains = sum(bool(each.steps) for each in own), [each.speedup for each in own]
        speed = f"{statistics.geometric_mean(gains):.3f} times the rules' speed"
        lines += [layer, f"  {won} of {len(own)} ranges tuned: {speed}, at most {max(gains):.2f}"]
        lines += [f"  WRONG, and left out: {each.fault}" for each in own if each.fault]
    return "\n".join(lines)
