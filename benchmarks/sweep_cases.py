"""Random layers and engine steps for `sweep_layers`, and their operands."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import segment_gemm as sg
from segment_gemm.bench import measure
from segment_gemm.gemm.precompile import meta
from segment_gemm.lora.delta import add_delta_op
from segment_gemm.lora.fused_linear import linear_op
from segment_gemm.moe import experts
from segment_gemm.runtime import calls
from segment_gemm.scheduler.lora import plan_size

JOBS = ("lora", "linear", "moe")
POOL = 2**31  # elements, for x and every copy of the weights
MAX_FLOPS, MAX_WEIGHTS, MAX_COPIES = 5e11, 4e8, 24

Source = Callable[..., Tensor]  # from a shape to random bf16 values


class Case(NamedTuple):
    """Single tokens and then prompts, each with any adapter. Experts with rank 0 have none."""

    job: str
    singles: int
    prompt_tokens: int
    slots: int
    rank: int
    k: int  # the hidden size, for experts
    widths: tuple[int, ...]  # their intermediate size
    experts: int = 1
    top_k: int = 1

    @property
    def rows(self) -> int:
        return self.singles + self.prompt_tokens

    @property
    def op(self) -> Any:
        return {"lora": add_delta_op, "linear": linear_op, "moe": experts.fused}[self.job]

    @property
    def weights(self) -> int:
        """Elements of the base layer."""
        return self.k * sum(self.widths) * (3 * self.experts if self.job == "moe" else 1)

    @property
    def factors(self) -> int:
        """Elements of one adapter."""
        each = self.rank * sum(self.k + width for width in self.widths)
        return each * (3 * self.experts if self.job == "moe" else 1)

    def token_slots(self) -> list[int]:
        rng = random.Random(self.rows)
        slots = [rng.randrange(self.slots) for _ in range(self.singles)]
        while len(slots) < self.rows:
            slots += [rng.randrange(self.slots)] * rng.randint(40, 900)
        return slots[: self.rows]

    def meta_call(self) -> Any:
        plan = meta(torch.int32, plan_size(self.rows, self.slots))
        return self._call(lambda *shape: meta(torch.bfloat16, *shape), plan, torch.device("meta"))

    def calls(self, pool: Tensor) -> tuple[list[Any], Tensor]:
        """One call for each copy of the weights, and the reference's result for the first."""
        used = 0

        def source(*shape: int) -> Tensor:
            nonlocal used
            start, used = used, used + -(-math.prod(shape) // 256) * 256
            return pool[start : start + math.prod(shape)].view(shape)

        slots = torch.tensor(self.token_slots(), device=pool.device)
        plan, touched = sg.lora.plan(slots, self.slots)._buffer, len(slots.unique())
        made = [first := self._call(source, plan, pool.device)]
        if self.job == "lora":
            read, shared = touched * self.factors, ("y", "x")
        else:
            share = min(self.rows * self.top_k / self.experts, 1)
            read, shared = math.ceil(self.weights * share), ("out", "x")
        copies = min(measure.weight_copies(2 * read, pool.device), MAX_COPIES, POOL // used)
        for _ in range(copies - 1):
            call = self._call(source, plan, pool.device)
            made.append(replace(call, **{name: getattr(first, name) for name in shared}))
        want = torch.zeros_like(getattr(first, shared[0]))
        self.op.run(replace(first, backend="torch", **{shared[0]: want}))
        return made, want.float()

    def _call(self, source: Source, plan: Tensor, device: torch.device) -> Any:
        rows, slots, rank, k = self.rows, self.slots, self.rank, self.k
        ranks = torch.full((slots,), rank, dtype=torch.int32, device=device)
        scales, x = torch.full((slots,), 2.0, device=device), source(rows, k)
        if self.job == "moe":
            return self._experts_call(source, x, ranks, scales)
        call = calls.LoraLinear(
            out=x.new_empty(rows, sum(self.widths)),
            x=x,
            weight=source(sum(self.widths), k) if self.job == "linear" else x,
            bias=None,
            h=None,
            a=[source(slots, rank, k) for _ in self.widths],
            b=[source(slots, width, rank) for width in self.widths],
            plan=plan,
            ranks=ranks,
            scales=scales,
            affine=[],
            capacity=rows,
            slots=slots,
            backend="auto",
        )
        return call if self.job == "linear" else call.delta()

    def _experts_call(self, source: Source, x: Tensor, ranks: Tensor, scales: Tensor) -> Any:
        count, hidden, (inner,), lora = self.experts, self.k, self.widths, []
        scores = torch.rand(self.rows, count, generator=torch.Generator().manual_seed(0))
        weights, ids = (each.to(x.device) for each in scores.topk(self.top_k))
        if self.rank:
            a = [source(self.slots, count, self.rank, size) for size in (hidden, hidden, inner)]
            b = [source(self.slots, count, size, self.rank) for size in (inner, inner, hidden)]
            slots = torch.tensor(self.token_slots(), device=x.device)
            lora = calls.Adapters(slots, a, b, ranks, scales).tensors()
        return calls.FusedExperts(
            out=torch.empty_like(x),
            x=x,
            w13=source(count, 2 * inner, hidden),
            w2=source(count, hidden, inner),
            topk_ids=ids,
            topk_weights=weights,
            w13_bias=None,
            w2_bias=None,
            w13_scale=None,
            w2_scale=None,
            expert_map=None,
            lora=lora,
            activation="silu",
            interleaved=False,
            alpha=experts.DEFAULT_ALPHA,
            limit=experts.DEFAULT_LIMIT,
            weight_on_input=False,
            slots=self.slots if lora else 0,
            backend="auto",
        )


def cases(job: str, seed: int) -> Iterator[Case]:
    """Sizes are log-uniform. Half of the steps are pure decode, and half of the experts adapted."""
    rng = random.Random(f"{job} {seed}")

    def size(least: float, most: float, step: int = 1) -> int:
        return step * math.ceil(least * (most / least) ** rng.random() / step)

    while True:
        hidden, decode = size(1024, 8192, 256), rng.random() < 0.5
        singles = size(2, 1024) // 2 if decode else rng.choice([0, size(4, 256)])
        step = singles, 0 if decode else size(128, 8192), size(1, 64)
        rank, inner = rng.choice([8, 16, 16, 32, 64, 128]), size(2.5 * hidden, 4 * hidden, 128)
        if job == "moe":
            count, rank = 2 ** rng.randint(3, 8), rng.choice([0, 0, 0, 16, 16, 64])
            top_k = rng.choice([2] if count <= 16 else [4, 6, 8])
            case = Case(job, *step, rank, hidden, (size(256, 8192, 128),), count, top_k)
        else:
            kv = size(128, hidden, 128)
            projections = (hidden, (hidden, kv, kv)), (hidden, (hidden,))
            projections += (hidden, (inner, inner)), (inner, (hidden,))
            case = Case(job, *step, rank, *rng.choice(projections))
        flops = 2 * case.rows * case.top_k * case.weights / case.experts * (job != "lora")
        if flops < MAX_FLOPS and max(case.weights, case.slots * case.factors) < MAX_WEIGHTS * 2:
            yield case
