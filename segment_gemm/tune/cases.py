"""A layer in one step of an engine, its random operands, and a model's layers."""

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from segment_gemm import lora, moe
from segment_gemm.bench import measure, model_config, model_jobs
from segment_gemm.bench.workloads import AdaptedLinear, Step
from segment_gemm.check.calls import Call
from segment_gemm.check.operands import Draw
from segment_gemm.scheduler import Device
from segment_gemm.scheduler.formats import ENCODINGS, HALF, int4_name
from segment_gemm.scheduler.lora import keeps_rank_first

MAX_COPIES = 24  # of the weights
SINGLES = 128  # beside the prompts of a long step


class Case(NamedTuple):
    job: str  # "linear", "lora" for `add_delta`, or "moe"
    step: Step  # with rank 0, experts have no adapters
    k: int  # the hidden size, for experts
    widths: tuple[int, ...]  # their intermediate size
    experts: int = 1
    top_k: int = 1
    padded: bool = False  # B has the rank first, and most adapters do not fill their slots
    format: str = "bf16"  # of the weights, as `Draw` names it
    activation: str = "silu"
    gated: bool = True
    full_ranks: bool = False  # even in padded slots

    def at(self, rows: int, other_traffic: bool = False) -> "Case":
        """The other traffic has full ranks, and no single tokens beside its prompts."""
        singles = rows if rows <= model_jobs.MAX_DECODE else 0 if other_traffic else SINGLES
        step = replace(self.step, singles=singles, prompt_tokens=rows - singles)
        return self._replace(step=step, full_ranks=other_traffic and self.padded)

    def draw(self, d: Draw, rows: int = 0) -> Call:
        """As a family of `check` does, but with its own rows."""
        return self._call(d, self._batch(d))

    def copies(self, device: torch.device, backend: str) -> list[Call]:
        """One for each copy of the weights that it takes to keep them out of the GPU's cache."""
        step, matrices = self.step, 2 + self.gated if self.job == "moe" else 1
        bits = 4 if self.format in ENCODINGS else 8 if "fp8" in self.format else 16
        read = self.k * sum(self.widths) * matrices * min(step.tokens * self.top_k, self.experts)
        if self.job == "lora":
            read = len({*step.token_slots()}) * step.rank * sum(self.k + n for n in self.widths)
        count = measure.weight_copies(math.ceil(read * bits / 8), device, MAX_COPIES)
        d = Draw(self.format, 0, str(device), str(device), backend)
        batch = self._batch(d)
        return [self._call(d, batch) for _ in range(count)]

    def _batch(self, d: Draw) -> dict[str, Any]:
        rows, slots = self.step.tokens, d.keep(torch.tensor(self.step.token_slots()), torch.int32)
        d.outputs.append(out := d.normal(rows, self.k if self.job == "moe" else sum(self.widths)))
        batch = {"x": d.normal(rows, self.k), "out": out, "backend": d.backend}
        if self.job != "moe":
            return batch | {"plan": lora.plan(slots, self.step.slots, backend=d.backend)}
        weights, ids = d.scales(rows, self.experts).topk(self.top_k)
        return batch | {"topk_ids": ids.int(), "topk_weights": weights, "lora": slots}

    def _call(self, d: Draw, batch: dict[str, Any]) -> Call:
        if self.job == "moe":
            return self._experts(d, batch)
        args = batch | self._adapters(d, [(n, self.k) for n in self.widths])
        if self.job == "lora":
            return partial(lora.add_delta, args.pop("out"), **args)
        weight, scale = d.matrices(*[1] * (self.format in ENCODINGS), sum(self.widths), self.k)
        return partial(lora.linear, weight=weight, w_scale=scale, **args)

    def _experts(self, d: Draw, batch: dict[str, Any]) -> Call:
        (inner,), gpt_oss = self.widths, self.activation == "gpt_oss"
        shapes = {"w13": ((1 + self.gated) * inner, self.k), "w2": (self.k, inner)}
        args = dict[str, Any](batch, activation=self.activation, interleaved=gpt_oss)
        for name, (n, k) in shapes.items():
            args[name], args[f"{name}_scale"] = d.matrices(self.experts, n, k)
            args[f"{name}_bias"] = d.normal(self.experts, n) if gpt_oss else None
        slots = args.pop("lora")
        if self.step.rank:  # the gate has an adapter of its own, unless its rows interleave
            ups = [(inner, self.k)] * 2 if self.gated and not gpt_oss else [shapes["w13"]]
            own = self._adapters(d, [*ups, shapes["w2"]], self.experts)
            a, b = own.pop("a"), own.pop("b")
            args["lora"] = moe.ExpertLora(slots, a[:-1], b[:-1], a[-1], b[-1], **own)
        return partial(moe.fused_experts, **args)

    def _adapters(self, d: Draw, shapes: list[tuple[int, int]], *experts: int) -> dict[str, Any]:
        slots, rank = self.step.slots, self.step.rank
        normal, std = partial(d.normal, slots, *experts), rank**-0.5
        shares = (8, 4, 2, 1) if self.padded and not self.full_ranks else (1,)
        ranks = [rank // share for share in random.Random(0).choices(shares, k=slots)]
        return {
            "a": [normal(rank, k, std=k**-0.5) for _, k in shapes],
            "b": [
                normal(rank, n, std=std).mT if self.padded else normal(n, rank, std=std)
                for n, _ in shapes
            ],
            "ranks": d.keep(torch.tensor(ranks), torch.int32),
            "scales": None if self.padded else d.scales(slots),
        }


def _format_of(load: Any) -> str:
    name = getattr(load, "format", "fp8" if load.itemsize == 1 else "bf16")
    return (
        int4_name(math.gcd(load.group, 128), "bf16", load.zero_points) if name == "int4" else name
    )


def _projection(load: AdaptedLinear, step: Step, device: Device) -> Case:
    """As the vLLM plug-in calls it: whole, or as `add_delta` after the engine's own product."""
    format = _format_of(load) + "-channel" * (load.format == "fp8" and load.height in (1, None))
    if format != "bf16" and not device.gluon:
        return Case("lora", step, load.d_in, load.d_outs)
    return Case("linear", step, load.d_in, load.d_outs, format=format)


def layers_of(setup: model_jobs.Setup, device: Device) -> Iterator[Case]:
    """Experts are in the model's format, and slots of either layout that the device uses."""
    parts = ["linear", *["moe"] * model_config.Model(setup.config, setup.tp).has_experts]
    jobs = model_jobs.suite(replace(setup, parts=parts, tokens=[1]), on_cpu=False).jobs
    step = Step("", 1, 0, setup.adapters, setup.adapters, setup.rank)
    load: Any
    for load in (load for job in jobs for load in job.workloads):
        if isinstance(load, AdaptedLinear):
            case = _projection(load, step, device)
        else:
            sizes = load.hidden, (load.intermediate,), load.experts, load.top_k
            case = Case("moe", step, *sizes, format=_format_of(load), gated=load.gated)
            case = case._replace(activation=load.activation)
            yield case._replace(step=replace(step, rank=0))
        yield case
        if keeps_rank_first(setup.rank, HALF, device):
            yield case._replace(padded=True)
