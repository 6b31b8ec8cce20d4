"""The expert layer with LoRA, on a server's steps. The yardstick is the same call without it.

A contender takes the MoE job's arguments, each token's slot, and the `Adapters`.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from segment_gemm.bench.job import BASE, OURS, Inputs, Job, Ready
from segment_gemm.bench.jobs import moe
from segment_gemm.bench.jobs.lora import as_stored, served
from segment_gemm.bench.measure import seeded_normal, weight_copies
from segment_gemm.bench.peers.moe import activate
from segment_gemm.bench.workloads import MOE_LORA, MOE_LORA_CPU, MoeLora
from segment_gemm.moe import ExpertLora


class Adapters(NamedTuple):
    a: list[Tensor]  # for each of the workload's `adapted_shapes`
    b: list[Tensor]
    tables: dict[str, Any]  # the slots' ranks and scales


def inputs(load: MoeLora, device: torch.device) -> Inputs:
    random, step = seeded_normal(device), load.step
    ids, slots = (torch.tensor(each, device=device) for each in (load.topk_ids, step.token_slots()))
    x, weights = random(load.tokens, load.hidden), random(*ids.shape).float().softmax(1)

    def matrices(n: int, k: int, *count: int) -> Tensor:
        return random(*count, load.experts, n, k, std=k**-0.5)

    def bank() -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        shapes = load.adapted_shapes
        a = [matrices(step.rank, k, step.slots) for _, k in shapes]
        b = [as_stored(matrices(n, step.rank, step.slots), step) for n, _ in shapes]
        return [matrices(n, k) for n, k in load.shapes], a, b

    banks = [bank() for _ in range(weight_copies(load.weight_bytes(), device))]
    (layer, all_a, all_b), tables = banks[0], served(step.ranks, device)
    within_rank = torch.arange(step.rank, device=device) < tables["ranks"][:, None]

    def delta(projection: int, expert: int, tokens: Tensor, rows: Tensor) -> Tensor:
        own, parts = slots[tokens], []
        pairs = list(zip(all_a, all_b, strict=True))
        for a, b in pairs[-1:] if projection else pairs[:-1]:
            h = a[own, expert].float() @ rows[:, :, None] * within_rank[own, :, None]
            parts.append((b[own, expert].float() @ h)[:, :, 0])
        return torch.cat(parts, 1)

    copies = [(x, *own, ids, weights, slots, Adapters(a, b, tables)) for own, a, b in banks]
    gate = partial(activate, activation=load.activation, gated=load.gated)
    expected = moe.layer_in_fp32(x, layer[0], layer[1], ids, weights, delta, gate)
    return Inputs(copies, expected, options=moe.gate_options(load))


def ours(*operands: Any, **options: Any) -> Ready:
    *layer, slots, (a, b, tables) = operands
    w13_a, w13_b = (each[:2] if len(each) == 3 else each[0] for each in (a, b))
    return moe.ours(*layer, lora=ExpertLora(slots, w13_a, w13_b, a[-1], b[-1], **tables), **options)


def base(
    x: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, weights: Tensor, *_: Any, **options: Any
) -> Ready:
    layer, gated = (x, w13, w2, ids, weights), w13.shape[1] != w2.shape[2]
    gate = partial(activate, activation=options.get("activation", "silu"), gated=gated)
    expected = partial(moe.layer_in_fp32, *layer, gate=gate)
    return moe.ours(*layer, **options)._replace(reference=expected)


JOB = Job(
    name="moe-lora",
    workloads=MOE_LORA,
    cpu_workloads=MOE_LORA_CPU,
    host_timed=frozenset({"decode-64-8"}),
    libraries=(),
    inputs=inputs,
    own={OURS: ours, BASE: base},
)
