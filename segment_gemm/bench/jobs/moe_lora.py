"""The expert layer with LoRA, on a server's steps. The yardstick is the same call without it.

A contender takes the MoE job's arguments, each token's slot, and the four factors of `ExpertLora`.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from segment_gemm.bench.job import BASE, OURS, Inputs, Job, Ready
from segment_gemm.bench.jobs import moe
from segment_gemm.bench.jobs.lora import served
from segment_gemm.bench.measure import seeded_normal, weight_copies
from segment_gemm.bench.peers.moe import activate
from segment_gemm.bench.workloads import MOE_LORA, MOE_LORA_CPU, MoeLora
from segment_gemm.moe import ExpertLora


def inputs(load: MoeLora, device: torch.device) -> Inputs:
    random, step = seeded_normal(device), load.step
    ids, slots = (torch.tensor(each, device=device) for each in (load.topk_ids, step.token_slots()))
    x, weights = random(load.tokens, load.hidden), random(*ids.shape).float().softmax(1)
    shapes = load.shapes
    factor_shapes = [shape for n, k in shapes for shape in ((step.rank, k), (n, step.rank))]
    banks = [
        (
            [random(load.experts, n, k, std=k**-0.5) for n, k in shapes],
            [random(step.slots, load.experts, n, k, std=k**-0.5) for n, k in factor_shapes],
        )
        for _ in range(weight_copies(load.weight_bytes(), device))
    ]
    layer, factors = banks[0]

    def delta(projection: int, expert: int, tokens: Tensor, rows: Tensor) -> Tensor:
        a, b = (bank[slots[tokens], expert].float() for bank in factors[2 * projection :][:2])
        return (b @ (a @ rows[:, :, None]))[:, :, 0]

    copies = [(x, *own, ids, weights, slots, *adapters) for own, adapters in banks]
    gate = partial(activate, activation=load.activation, gated=load.gated)
    expected = moe.layer_in_fp32(x, layer[0], layer[1], ids, weights, delta, gate)
    return Inputs(copies, expected, options=moe.gate_options(load))


def ours(*operands: Tensor, **options: Any) -> Ready:
    layer, adapters = operands[:5], operands[5:]
    return moe.ours(*layer, lora=ExpertLora(*adapters, **served(adapters[1])), **options)


def base(
    x: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, weights: Tensor, *_: Tensor, **options: Any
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
