"""Rehearses, compiles, times and checks a case with some choices in place of the rules'."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from triton.errors import TritonError

from segment_gemm.bench import measure
from segment_gemm.check import cases as checked
from segment_gemm.check.operands import Draw
from segment_gemm.runtime import compiler, devices, ops, tuned, warming
from segment_gemm.runtime.program import Program
from segment_gemm.runtime.rehearsal import Rehearsal
from segment_gemm.scheduler.decisions import Choices

from .cases import Case

SHAPING = ("form", "quantised form", "sort", "adapters")  # they decide a call's other decisions
GRAPH_MS = 0.25  # a replay lasts at least this long
SPARE_BYTES = 2**31  # that earlier graphs may leave in torch's cache


@contextlib.contextmanager
def forcing(choices: Choices, lists_others: bool = False) -> Iterator[tuned.Trial]:
    ops.programs.clear()
    token = tuned.trial.set(trial := tuned.Trial(choices, lists_others))
    try:
        yield trial
    finally:
        tuned.trial.reset(token)
        ops.programs.clear()


class Trials:
    """Of one case. With `every`, options that the scheduler finds unpromising are tried too."""

    def __init__(
        self, case: Case, device: torch.device, backend: str = "auto", every: bool = False
    ) -> None:
        self.case, self.device, self.backend, self.every = case, device, backend, every
        self._on_meta = case.draw(Draw(case.format, 0, "meta", "meta", backend))
        self._runs: list[measure.Run] = []

    def rehearse(self, choices: Choices, lists_others: bool = False) -> tuple[tuned.Trial, Program]:
        with forcing(choices, lists_others) as trial:
            (program,) = Rehearsal(None, self.device).record(self._on_meta)
        return trial, program

    def others(self, choices: Choices) -> dict[str, list[str]]:
        """The options that each decision could take instead."""
        found = self.rehearse(choices, lists_others=True)[0].decisions.others
        return {name: [o.name for o in found[name] if o.promising or self.every] for name in found}

    def starts(self) -> list[Choices]:
        """The rules' own call, and that in each other form."""
        others = self.others({})
        return [{}, *({name: option} for name in SHAPING for option in others.get(name, ()))]

    def single_changes(self) -> Iterator[Choices]:
        for start in self.starts():
            yield start
            for name, options in self.others(start).items():
                yield from ({**start, name: each} for each in options if name not in SHAPING)

    def times(self, *contenders: Choices, passes: int = 1) -> list[list[float]]:
        """For each pass, each one's microseconds in a graph. Infinite if it cannot run here."""
        if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > SPARE_BYTES:
            torch.cuda.empty_cache()
        if not self._runs:
            runs = self._runs = [*self.case.copies(self.device, self.backend)]
            self._runs = runs * math.ceil(GRAPH_MS / measure.replay_ms(self._captured({}), 1))
        graphs, scale = [*map(self._graph, contenders)], 1000 / len(self._runs)
        return [
            [scale * measure.replay_ms(graph, 5) if graph else math.inf for graph in graphs]
            for _ in range(passes)
        ]

    def _captured(self, choices: Choices) -> torch.cuda.CUDAGraph:
        with forcing(choices) as trial:
            self._runs[0]()
            if trial.decisions.lacking:
                raise LookupError(trial.decisions.lacking)
            return measure.capture(self._runs)

    def _graph(self, choices: Choices) -> torch.cuda.CUDAGraph | None:
        with contextlib.suppress(*(TritonError, LookupError) if choices else ()):
            return self._captured(choices)  # a tile may not fit a GPU that it has never met
        return None

    def fault(self, choices: Choices) -> str:
        """What is wrong with the result, against fp32, if anything."""
        name = "experts" if self.case.job == "moe" else self.case.job
        family = checked.Family(name, self.case.draw, rows=[self.case.step.tokens])
        with forcing(choices):
            case = checked.Case(family, self.case.format, self.backend)
            return case.fault(str(self.device), source=str(self.device))


def compile_all(every: Iterable[Trials], device: torch.device) -> None:
    """The kernels of all single changes. Few combinations of them need any other."""
    programs: dict[object, Program] = {}
    seen = set[object]()
    for trials in every:
        for choices in trials.single_changes():
            key = trials.case.at(1), *choices.items()
            if key not in seen or {*choices} <= {*SHAPING}:  # the rules' picks follow the rows
                seen.add(key)
                program = trials.rehearse(choices)[1]
                programs |= {compiler.specialization(each): program for each in program.launches}
    distinct = dict.fromkeys(programs.values())
    warming.fill_disk_cache((x for each in distinct for x in each.launches), devices.facts(device))
    with ThreadPoolExecutor() as threads:  # loading builds launchers in C; errors recur later
        for program in distinct:
            threads.submit(program.load)
