"""The bf16 LoRA delta job.

A contender takes x [tokens, K], per-slice lists a of [slots, R, K] and b of [slots, N_i, R], the
base layer's output y [tokens, sum of N_i], and the int64 slot of each request, on the device.
Requests have equal lengths. It adds to y in place. Per-batch metadata is not timed, since all the
layers of a model share it.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import segment_gemm as sg
from segment_gemm.bench.job import OURS, Inputs, Job, Ready
from segment_gemm.bench.measure import seeded_normal, weight_copies
from segment_gemm.bench.peers import lora as peers
from segment_gemm.bench.workloads import LORA, LORA_CPU, Lora, Step


def inputs(load: Lora, device: torch.device) -> Inputs:
    random = seeded_normal(device)

    def weights(d_in: int, d_out: int) -> Tensor:
        return random(load.adapters, d_out, d_in, std=d_in**-0.5)

    adapters = load.request_adapters()
    slots = torch.tensor(adapters, device=device)
    x, base = random(load.tokens, load.d_in), random(load.tokens, sum(load.d_outs))
    banks = [
        (
            [weights(load.d_in, load.rank) for _ in load.d_outs],
            [weights(load.rank, d_out) for d_out in load.d_outs],
        )
        for _ in range(weight_copies(load.weight_bytes(), device))
    ]
    slices = list(zip(*banks[0], strict=True))
    deltas = [
        torch.cat([rows @ a[slot].float().T @ b[slot].float().T for a, b in slices], dim=1)
        for rows, slot in zip(x.float().split(load.tokens_per_request), adapters, strict=True)
    ]
    y = base.clone()
    copies = [(x, a, b, y, slots) for a, b in banks]
    return Inputs(copies, base + torch.cat(deltas), reset=partial(y.copy_, base))


def served(ranks: list[int], device: torch.device) -> dict[str, Any]:
    """The ranks and scales that a server passes, and that make the kernels do more."""
    return {
        "ranks": torch.tensor(ranks, dtype=torch.int32, device=device),
        "scales": torch.ones(len(ranks), device=device),
    }


def as_stored(b: Tensor, step: Step) -> Tensor:
    """The pool and the plug-ins keep B with the rank first in slots that are padded."""
    return b.mT.contiguous().mT if step.is_padded else b


def ours(x: Tensor, a: list[Tensor], b: list[Tensor], y: Tensor, slots: Tensor) -> Ready:
    count, rank, _ = a[0].shape
    plan, tables = (
        sg.lora.plan(peers.token_slots(x, slots), count),
        served([rank] * count, x.device),
    )
    return Ready(lambda: sg.lora.add_delta(y, x, a, b, plan, **tables), lambda: y)


JOB = Job(
    name="lora",
    workloads=LORA,
    cpu_workloads=LORA_CPU,
    host_timed=frozenset({"llama8b-qkv-r16-b32"}),
    libraries=("sglang", "vllm"),
    inputs=inputs,
    own={OURS: ours},
    gpu_peers=peers.ON_GPU,
    cpu_peers=peers.ON_CPU,
    takes_backend=False,
)
