"""The bf16 SwiGLU expert layer, from top-k ids and weights to the summed output.

A contender takes x [tokens, H], w13 [E, 2I, H] with the gate's rows first, w2 [E, H, I], int64 ids
and fp32 weights [tokens, top_k], on the device. Routing differs in each layer, so sorting is timed.
"""

from functools import partial

import torch
from torch import Tensor

from segment_gemm.bench import moe_peers as peers
from segment_gemm.bench.gemm_peers import poisoned
from segment_gemm.bench.job import OURS, Contender, Job, Problem, Ready
from segment_gemm.bench.measure import seeded_normal, weight_copies
from segment_gemm.bench.workloads import MOE, MOE_CPU, Moe
from segment_gemm.moe import fused_experts


def problem(load: Moe, device: torch.device) -> Problem:
    random, hidden, inner = seeded_normal(device), load.hidden, load.intermediate
    ids = torch.tensor(load.topk_ids, device=device)
    x, weights = random(load.tokens, hidden), random(*ids.shape).float().softmax(1)
    banks = [
        (
            random(load.experts, 2 * inner, hidden, std=hidden**-0.5),
            random(load.experts, hidden, inner, std=inner**-0.5),
        )
        for _ in range(weight_copies(load.weight_bytes(), device))
    ]
    reference = torch.zeros_like(x, dtype=torch.float32)
    for expert, (w13, w2) in enumerate(zip(*banks[0], strict=True)):
        tokens, slots = torch.where(ids == expert)
        rows = peers.swiglu(x[tokens].float() @ w13.float().T) @ w2.float().T
        reference[tokens] += rows * weights[tokens, slots, None]
    return Problem([(x, w13, w2, ids, weights) for w13, w2 in banks], reference)


def ours(x: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, weights: Tensor, backend: str) -> Ready:
    y = poisoned(x, *x.shape)
    run = partial(fused_experts, x, w13, w2, ids, weights, out=y, backend=backend)
    return Ready(run, lambda: y)


def contenders(device: torch.device, backend: str) -> dict[str, Contender]:
    others = peers.ON_GPU if device.type == "cuda" else peers.ON_CPU
    return {OURS: partial(ours, backend=backend), **others}


JOB = Job(
    name="moe",
    workloads=MOE,
    cpu_workloads=MOE_CPU,
    host_timed=frozenset({"qwen3-30b-t64"}),
    libraries=("triton_kernels", "vllm"),
    problem=problem,
    contenders=contenders,
)
