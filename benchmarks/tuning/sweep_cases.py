"""Random layers and engine steps for `sweep_layers`."""

import math
import random
from collections.abc import Iterator
from typing import Any

from segment_gemm.bench.workloads import Step
from segment_gemm.tune.cases import Case

JOBS = ("lora", "linear", "moe")
MAX_FLOPS, MAX_ELEMENTS = 5e11, 8e8
_STEP_SIZES = "singles", "prompt_tokens", "slots", "rank"
_SAVED = "job", "step", "k", "widths", "experts", "top_k", "padded"


def _step(singles: int, prompt_tokens: int, slots: int, rank: int) -> Step:
    return Step("", singles, prompt_tokens, slots, active=slots, rank=rank)


def saved(case: Case) -> dict[str, Any]:
    step = {name: getattr(case.step, name) for name in _STEP_SIZES}
    return {name: getattr(case, name) for name in _SAVED} | {"step": step}


def from_saved(fields: dict[str, Any]) -> Case:
    case = Case(**{name: fields[name] for name in _SAVED if name in fields})
    return case._replace(step=_step(**fields["step"]), widths=tuple(case.widths))


def cases(job: str, seed: int) -> Iterator[Case]:
    """Sizes are log-uniform. Half of the steps are pure decode, and half of the experts adapted."""
    rng = random.Random(f"{job} {seed}")

    def size(least: float, most: float, step: int = 1) -> int:
        return step * math.ceil(least * (most / least) ** rng.random() / step)

    while True:
        hidden, decode = size(1024, 8192, 256), rng.random() < 0.5
        singles = size(2, 1024) // 2 if decode else rng.choice([0, size(4, 256)])
        sizes = singles, 0 if decode else size(128, 8192), size(1, 64)
        rank, inner = rng.choice([8, 16, 16, 32, 64, 128]), size(2.5 * hidden, 4 * hidden, 128)
        if job == "moe":
            count, rank = 2 ** rng.randint(3, 8), rng.choice([0, 0, 0, 16, 16, 64])
            top_k = rng.choice([2] if count <= 16 else [4, 6, 8])
            case = Case(job, _step(*sizes, rank), hidden, (size(256, 8192, 128),), count, top_k)
        else:
            kv = size(128, hidden, 128)
            projections = (hidden, (hidden, kv, kv)), (hidden, (hidden,))
            projections += (hidden, (inner, inner)), (inner, (hidden,))
            case = Case(job, _step(*sizes, rank), *rng.choice(projections))
            case = case._replace(padded=job == "linear" and rank >= 32 and rng.random() < 0.8)
        matrices = 3 * case.experts if job == "moe" else 1
        weights = matrices * case.k * sum(case.widths)
        factors = matrices * case.step.slots * rank * sum(case.k + n for n in case.widths)
        flops = 2 * case.step.tokens * case.top_k * weights / case.experts * (job != "lora")
        if flops < MAX_FLOPS and max(weights, factors) < MAX_ELEMENTS:
            yield case
