"""Random layers and engine steps for `sweep_layers`, and their operands."""

import math
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import segment_gemm as sg
from segment_gemm.bench import measure
from segment_gemm.bench.workloads import Step

JOBS = ("lora", "linear", "moe")
POOL = 2**31  # elements, for x and every copy of the weights
MAX_FLOPS, MAX_WEIGHTS, MAX_COPIES = 5e11, 4e8, 24

Source = Callable[..., Tensor]  # from a shape to random bf16 values
Arguments = dict[str, Any]  # of the job's public call, by name
_STEP_SIZES = "singles", "prompt_tokens", "slots", "rank"


def _step(singles: int, prompt_tokens: int, slots: int, rank: int) -> Step:
    return Step("", singles, prompt_tokens, slots, active=slots, rank=rank)


class Case(NamedTuple):
    """A layer in one step of an engine. Experts whose step has rank 0 have no adapters."""

    job: str
    step: Step
    k: int  # the hidden size, for experts
    widths: tuple[int, ...]  # their intermediate size
    experts: int = 1
    top_k: int = 1
    padded: bool = False  # its adapters have lower ranks than their slots, and B has the rank first

    def saved(self) -> dict[str, Any]:
        step = {name: getattr(self.step, name) for name in _STEP_SIZES}
        return self._asdict() | {"step": step}

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Case":
        case = cls(**{name: saved[name] for name in cls._fields if name in saved})
        return case._replace(step=_step(**saved["step"]), widths=tuple(case.widths))

    @property
    def weights(self) -> int:
        """Elements of the base layer."""
        return self.k * sum(self.widths) * (3 * self.experts if self.job == "moe" else 1)

    @property
    def factors(self) -> int:
        """Elements of one adapter."""
        each = self.step.rank * sum(self.k + width for width in self.widths)
        return each * (3 * self.experts if self.job == "moe" else 1)

    def run(self, args: Arguments, backend: str = "auto") -> Tensor:
        if self.job == "lora":
            others = {name: value for name, value in args.items() if name not in ("out", "weight")}
            return sg.lora.add_delta(args["out"], **others, backend=backend)
        call = sg.moe.fused_experts if self.job == "moe" else sg.lora.linear
        return call(**args, backend=backend)

    def explain(self, gpu: str | None) -> None:
        """Takes the call through the scheduler, with no memory. None is the current GPU."""
        device = torch.device("meta")
        args = self._arguments(lambda *shape: torch.empty(shape, device=device).bfloat16(), device)
        (sg.moe if self.job == "moe" else sg.lora).explain(**args, gpu=gpu)

    def copies(self, pool: Tensor) -> list[Arguments]:
        """The arguments with each copy of the weights. All else is shared."""
        used = 0

        def source(*shape: int) -> Tensor:
            nonlocal used
            start, used = used, used + -(-math.prod(shape) // 256) * 256
            return pool[start : start + math.prod(shape)].view(shape)

        first = self._arguments(source, pool.device)
        if self.job == "lora":
            read = len(set(self.step.token_slots())) * self.factors
        else:
            read = math.ceil(self.weights * min(self.step.tokens * self.top_k / self.experts, 1))
        count = min(measure.weight_copies(2 * read, pool.device), MAX_COPIES, POOL // used)
        shared = {name: first[name] for name in ("x", "out", "plan") if name in first}
        return [first, *(self._arguments(source, pool.device) | shared for _ in range(count - 1))]

    def _arguments(self, source: Source, device: torch.device) -> Arguments:
        rows, slots, rank, k = self.step.tokens, self.step.slots, self.step.rank, self.k
        x, token_slots = source(rows, k), torch.tensor(self.step.token_slots(), device=device)
        tables = {
            "ranks": torch.full((slots,), rank, dtype=torch.int32, device=device),
            "scales": torch.full((slots,), 2.0, device=device),
        }
        if self.job == "moe":
            return self._expert_arguments(source, x, token_slots, tables)
        b = [source(slots, width, rank) for width in self.widths]
        if self.padded:
            own = random.Random(0).choices([rank // 8, rank // 4, rank // 2, rank], k=slots)
            tables = {"ranks": torch.tensor(own, dtype=torch.int32, device=device)}
            b = [each.view(slots, rank, -1).mT for each in b]
        return tables | {
            "x": x,
            "weight": source(sum(self.widths), k) if self.job == "linear" else None,
            "a": [source(slots, rank, k) for _ in self.widths],
            "b": b,
            "plan": sg.lora.plan(token_slots, slots),
            "out": x.new_empty(rows, sum(self.widths)),
        }

    def _expert_arguments(
        self, source: Source, x: Tensor, token_slots: Tensor, tables: Arguments
    ) -> Arguments:
        count, hidden, (inner,), lora = self.experts, self.k, self.widths, None
        scores = torch.rand(len(x), count, generator=torch.Generator().manual_seed(0))
        weights, ids = (each.to(x.device) for each in scores.topk(self.top_k))
        if rank := self.step.rank:
            a = [source(self.step.slots, count, rank, size) for size in (hidden, hidden, inner)]
            b = [source(self.step.slots, count, size, rank) for size in (inner, inner, hidden)]
            lora = sg.moe.ExpertLora(token_slots, a[:2], b[:2], a[2], b[2], **tables)
        return {
            "x": x,
            "w13": source(count, 2 * inner, hidden),
            "w2": source(count, hidden, inner),
            "topk_ids": ids,
            "topk_weights": weights,
            "lora": lora,
            "out": torch.empty_like(x),
        }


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
        flops = 2 * case.step.tokens * case.top_k * case.weights / case.experts * (job != "lora")
        if (
            flops < MAX_FLOPS
            and max(case.weights, case.step.slots * case.factors) < MAX_WEIGHTS * 2
        ):
            yield case
