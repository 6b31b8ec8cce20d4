"""Reads benchmark results and writes them as Markdown."""

import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tabulate import tabulate

from segment_gemm.bench import measure
from segment_gemm.bench.job import BASE, INVARIANT, NOT_PEERS, OURS, TIMES, Job
from segment_gemm.bench.workloads import AdaptedLinear, MoeLora
from segment_gemm.weights import hub

CPU = "CPU"
FLASHINFER = "flashinfer"
# Measured rates a microsecond: bytes in a plain read, and dense cuBLAS's operations by item size.
CEILINGS = {
    "NVIDIA H100 80GB HBM3": (3.16e6, {2: 790e6, 1: 1431e6}),
    "NVIDIA H200": (4.45e6, {2: 790e6, 1: 1431e6}),
}
MAX_RESULTS_BYTES = 256 * 2**20  # they hold a model's config, indented
_NOT_TIMED = ("failed", "missing", "unsupported")


@dataclass(frozen=True)
class Row:
    """One workload, with the result of each contender."""

    name: str
    regime: str
    floor_us: float | None
    results: dict[str, dict[str, Any]]

    @property
    def we_failed(self) -> bool:
        return "failed" in self.results.get(OURS, {})

    def times(self, key: str = "us") -> dict[str, float]:
        return {
            name: statistics.median(result[key])
            for name, result in self.results.items()
            if result.get(key) and "failed" not in result
        }

    def spread(self, name: str) -> float | None:
        if name not in self.times() or len(passes := self.results[name]["us"]) < 2:
            return None
        return measure.spread(passes)

    def fastest(self, prefix: str = "") -> str | None:
        """Of the contenders whose names start with `prefix`, or by default of the peers."""
        times = self.times()
        names = [
            n for n in times if n.startswith(prefix) and (prefix or not n.startswith(NOT_PEERS))
        ]
        return min(names, key=times.__getitem__, default=None)

    def speedup(self, prefix: str = "") -> float | None:
        """The time of `fastest(prefix)`, over ours."""
        times, other = self.times(), self.fastest(prefix)
        return times[other] / times[OURS] if other and OURS in times else None


def rivals(rows: Sequence[Row]) -> dict[str, str]:
    """What our times can be compared with: each one's title, and its prefix for `Row.fastest`."""
    names = {BASE if n.startswith(BASE) else n for row in rows for n in row.results}
    own = sorted(name for name in names - {OURS} if name.startswith(NOT_PEERS))
    named = {"FlashInfer": FLASHINFER, "fastest peer": ""} | {name: name for name in own}
    return {title: at for title, at in named.items() if any(row.fastest(at) for row in rows)}


def load(path: Path) -> dict[str, Any]:
    results = hub.read_json(path, MAX_RESULTS_BYTES)
    for key, kind in (("device", str), ("torch", str), ("cases", dict)):
        if not isinstance(results.get(key), kind):
            raise ValueError(f"{path} is not a benchmark result: it has no {kind.__name__} {key!r}")
    if not isinstance(results.get("versions", {}), dict):
        raise ValueError(f"{path}: 'versions' must be an object")
    for name, result in results["cases"].items():
        if name.count("/") != 2 or not isinstance(result, dict):
            raise ValueError(f"{path}: case {name!r} must be an object at job/workload/contender")
        for key in TIMES:
            times = result.get(key, [])
            if not isinstance(times, list) or not all(
                isinstance(time, int | float) and 0 < time < math.inf for time in times
            ):
                raise ValueError(f"{path}: {key!r} of {name!r} must list positive times: {times!r}")
    return results


def rows(results: dict[str, Any], job: Job) -> list[Row]:
    """The job's workloads that the results hold, in the job's order and then any others."""
    found: dict[str, dict[str, Any]] = {}
    for case, result in results["cases"].items():
        job_name, workload, contender = case.split("/")
        if job_name == job.name:
            found.setdefault(workload, {})[contender] = result
    if not found:
        raise ValueError(f"the results hold no selected case of the job {job.name!r}")
    rates, known = CEILINGS.get(results["device"]), []
    for load in (*job.workloads, *job.cpu_workloads):
        if load.name in found:
            floor = None
            if rates:
                floor = max(load.bytes_moved() / rates[0], load.flops() / rates[1][load.itemsize])
            known.append(Row(load.name, load.regime, floor, found.pop(load.name)))
    return known + [Row(name, "other", None, cases) for name, cases in found.items()]


def any_of_ours_failed(results: dict[str, Any], job: Job) -> bool:
    """In any of our ways to do the job. A peer's failure does not count."""
    ours = (*job.own, INVARIANT)
    return any("failed" in row.results.get(name, {}) for row in rows(results, job) for name in ours)


def document(
    results: dict[str, Any], jobs: Sequence[Job], notes: Sequence[str], title: str | None
) -> str:
    """One run's report. With a `title`, it has headings, to stand beside those of other runs."""
    parts = [title and f"# {_text(title)}", "\n".join(f"- {_text(line)}" for line in notes)]
    for job in jobs:
        parts += [title and f"## {job.name}", markdown(results, job, rows(results, job))]
    found = ", ".join(f"{name} {value}" for name, value in results.get("versions", {}).items())
    return "\n\n".join(filter(None, [*parts, found and _text(f"Versions: {found}.")]))


def markdown(results: dict[str, Any], job: Job, rows: Sequence[Row]) -> str:
    title = f"{job.name} on {results['device']}, torch {results['torch']}"
    if results.get("backend", "auto") != "auto":
        title += f", backend {results['backend']}"
    caption = f"{_text(title)}. Median microseconds a call."
    if results["device"] == CPU:
        caption += " These are small shapes on the PyTorch path: no GPU kernel or GPU peer ran."
    if not any(row.times() for row in rows):
        passed = sum(set(_NOT_TIMED).isdisjoint(r) for row in rows for r in row.results.values())
        caption = f"{_text(title)}. Cases that passed the check: {passed}. None was timed."
        return "\n\n".join([caption, "\n".join(_not_timed(rows))]).strip()
    if any(row.floor_us for row in rows):
        caption += " The floor is the longer of moving each byte once and of dense cuBLAS's math."
    if (passes := max(len(r.get("us", ())) for row in rows for r in row.results.values())) > 1:
        caption += f" A spread is the range of {passes} passes over their median."
    if spacers := [us for row in rows for us in row.times("spacer_us").values()]:
        alone = _figure(statistics.median(spacers))
        caption += f" Each time includes a kernel after the call, which alone takes {alone}."
    parts = [caption, _comparison(rows)]
    if steps := _steps(job, rows, results["device"]):
        parts += [
            "Each step's layers summed, and what the adapters add to the fastest base:",
            steps,
        ]
    if hosts := {row.name: times for row in rows if (times := row.times("host_us"))}:
        names = dict.fromkeys(name for times in hosts.values() for name in times)
        body = [
            [_text(name), *(_figure(times.get(name)) for times in hosts.values())] for name in names
        ]
        parts.append(_table(["host time of an eager call", *map(_text, hosts)], body))
    if reasons := _not_timed(rows):
        parts.append("Not timed:\n\n" + "\n".join(reasons))
    return "\n\n".join(parts)


def _comparison(rows: Sequence[Row]) -> str:
    others = {_text(title): prefix for title, prefix in rivals(rows).items()}
    spreads = ["our spread", "peer's spread"][: 1 + ("" in others.values())]
    if all(row.spread(name) is None for row in rows for name in row.results):
        spreads = []
    body = []
    for regime in dict.fromkeys(row.regime for row in rows):
        group = [row for row in rows if row.regime == regime]
        for row in group:
            times, peer = row.times(), row.fastest() or ""
            ours = "FAILED" if row.we_failed else _figure(times.get(OURS))
            line = [_text(row.name), _figure(row.floor_us), ours]
            for prefix in others.values():
                time = _figure(times.get(row.fastest(prefix) or ""))
                line.append(time if prefix else f"{time} {_text(peer)}".strip())
            line += [_mean_speedup([row], prefix) for prefix in others.values()]
            body.append(
                line + [_figure(row.spread(name), ".1%") for name in (OURS, peer)[: len(spreads)]]
            )
        if means := [f"**{_mean_speedup(group, prefix)}**" for prefix in others.values()]:
            title = f"**{regime}, geometric mean**"
            body.append([title, *[""] * (2 + len(means)), *means, *[""] * len(spreads)])
    ratios = [f"vs {title.removesuffix(' peer')}" for title in others]
    return _table(["workload", "floor", OURS, *others, *ratios, *spreads], body)


def _steps(job: Job, rows: Sequence[Row], device: str) -> str:
    """Empty unless the rows are layers of steps. A sum that lacks a layer is not given."""
    found, rates = {row.name: row for row in rows}, CEILINGS.get(device)
    layers: dict[str, list[AdaptedLinear | MoeLora]] = {}
    for load in dict.fromkeys((*job.workloads, *job.cpu_workloads)):
        if isinstance(load, AdaptedLinear | MoeLora):
            layers.setdefault(load.step.name, []).append(load)
    others = {OURS: OURS} | {title: at for title, at in rivals(rows).items() if at != BASE}
    body = []
    for name, loads in layers.items():
        own = [found.get(load.name, Row(load.name, load.regime, None, {})) for load in loads]
        if not any(row.results for row in own):
            continue
        base = _sum(own, BASE)
        line = [name, _figure(base)]
        for prefix in others.values():
            total = _sum(own, prefix)
            failed = any("failed" in row.results.get(prefix, {}) for row in own)
            line.append("FAILED" if failed else _figure(total))
            line.append(f"{total / base - 1:.1%}" if total and base else "-")
        if rates:
            reading = sum(load.adapter_bytes() for load in loads) / rates[0]
            line.append(f"{reading / base:.1%}" if base else "-")
        body.append(line)
    headers = ["step", BASE, *(header for name in others for header in (_text(name), "added"))]
    return _table(headers + ["reading the adapters"] * bool(rates), body) if body else ""


def _sum(rows: Sequence[Row], prefix: str) -> float | None:
    times = [row.times()[name] for row in rows if (name := row.fastest(prefix))]
    return sum(times) if len(times) == len(rows) else None


def _mean_speedup(rows: Sequence[Row], prefix: str) -> str:
    if any(row.we_failed for row in rows):
        return "FAILED"
    ratios = [ratio for row in rows if (ratio := row.speedup(prefix))]
    if not ratios:
        return "-"
    partial = f" ({len(ratios)} of {len(rows)})" if len(ratios) < len(rows) else ""
    return f"{statistics.geometric_mean(ratios):.2f}x{partial}"


def _not_timed(rows: Sequence[Row]) -> list[str]:
    where: dict[tuple[str, str, str], list[str]] = {}
    for row in rows:
        for name, result in row.results.items():
            for status in _NOT_TIMED:
                if status in result:  # the last line, in case the reason is a whole traceback
                    reason = str(result[status]).strip().rpartition("\n")[2]
                    where.setdefault((name, status, reason), []).append(row.name)
    return [
        "- " + _text(f"{name}, {status} on {_some(names)}: {reason}")
        for (name, status, reason), names in where.items()
    ]


def _some(workloads: Sequence[str]) -> str:
    return ", ".join(workloads) if len(workloads) <= 3 else f"{len(workloads)} workloads"


def _table(headers: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    return tabulate(body, headers, tablefmt="github", disable_numparse=True)


def _figure(value: float | None, form: str = ".1f") -> str:
    return "-" if value is None else format(value, form)


def _text(value: str) -> str:
    """Escape text from a file, so that Markdown shows it as it is, on one line."""
    printable = "".join(char if char.isprintable() else " " for char in value)
    return re.sub(r"[\\`*|<>\[\]&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable)
