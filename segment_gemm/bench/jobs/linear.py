"""A linear layer with LoRA. The yardstick is torch's GEMM on the base layer alone.

A contender takes x, the base weight, and the rest of the LoRA job's arguments.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

import segment_gemm as sg
from segment_gemm.bench.job import OURS, Contender, Job, Problem, Ready
from segment_gemm.bench.jobs import lora
from segment_gemm.bench.measure import seeded_normal
from segment_gemm.bench.peers.lora import token_slots
from segment_gemm.bench.workloads import GATE_UP, QKV, Lora

PROJECTIONS = {
    "qkv": (4096, QKV),
    "o": (4096, (4096,)),
    "gateup": (4096, GATE_UP),
    "down": (14336, (4096,)),
}
BATCHES = {"decode": (32, 1, 16), "prefill": (8, 512, 8)}  # requests, their tokens, adapters


@dataclass(frozen=True)
class Linear(Lora):
    def request_adapters(self) -> list[int]:
        """Every adapter is in use."""
        return [request % self.adapters for request in range(self.requests)]

    def flops(self) -> int:
        return super().flops() + 2 * self.tokens * self.d_in * sum(self.d_outs)

    def weight_bytes(self) -> int:
        return super().weight_bytes() + 2 * self.d_in * sum(self.d_outs)

    def bytes_moved(self) -> int:
        return self.weight_bytes() + 2 * self.tokens * (self.d_in + sum(self.d_outs))


def problem(load: Linear, device: torch.device) -> Problem:
    delta, random = lora.problem(load, device), seeded_normal(device)
    shape = sum(load.d_outs), load.d_in
    copies = [(x, random(*shape, std=load.d_in**-0.5), *rest) for x, *rest in delta.copies]
    x, weight, _, _, y, _ = copies[0]
    return Problem(copies, delta.reference - y + x.float() @ weight.float().T)


def ours(x: Tensor, w: Tensor, a: list[Tensor], b: list[Tensor], y: Tensor, slots: Tensor) -> Ready:
    plan = sg.lora.plan(token_slots(x, slots), len(a[0]))
    return Ready(lambda: sg.lora.linear(x, w, a, b, plan, out=y), lambda: y)


def unfused(
    x: Tensor, w: Tensor, a: list[Tensor], b: list[Tensor], y: Tensor, slots: Tensor
) -> Ready:
    add_delta = lora.ours(x, a, b, y, slots).run
    return Ready(lambda: (torch.mm(x, w.T, out=y), add_delta()), lambda: y)


def base(x: Tensor, w: Tensor, a: list[Tensor], b: list[Tensor], y: Tensor, slots: Tensor) -> Ready:
    return Ready(
        lambda: torch.mm(x, w.T, out=y), lambda: y, reference=lambda: x.float() @ w.float().T
    )


def contenders(device: torch.device, backend: str) -> dict[str, Contender]:
    if backend != "auto":
        raise ValueError(f"the linear job has no choice of backend: leave out --backend {backend}")
    return {OURS: ours, "base-alone": base, "base-then-delta": unfused}


JOB = Job(
    name="linear",
    workloads=[
        Linear(f"llama8b-{name}-{regime}", regime, *batch, 16, *shape)
        for regime, batch in BATCHES.items()
        for name, shape in PROJECTIONS.items()
    ],
    cpu_workloads=[Linear("small-qkv-decode", "decode", 8, 1, 4, 16, 256, (256, 64, 64))],
    host_timed=frozenset({"llama8b-qkv-decode"}),
    libraries=(),
    problem=problem,
    contenders=contenders,
)
