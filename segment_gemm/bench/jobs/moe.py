"""The expert layer, from top-k ids and weights to the summed output.

A contender takes x [tokens, H], w13 [E, 2I, H] with the gate's rows first, w2 [E, H, I], int64 ids
and fp32 weights [tokens, top_k], on the device. Routing differs in each layer, so sorting is timed.
With FP8 weights their block scales follow, and our own layer in bf16 is timed beside it. A
layer that is not SwiGLU also has the keywords `activation`, and for GPT-OSS its two biases.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import segment_gemm as sg
from segment_gemm.bench.job import OURS, Inputs, Job, Ready
from segment_gemm.bench.measure import MAX_EXPERT_COPIES, seeded_normal, weight_copies
from segment_gemm.bench.operands import BLOCK, each_in_fp32, in_fp32, with_scales
from segment_gemm.bench.peers import humming
from segment_gemm.bench.peers import moe as peers
from segment_gemm.bench.peers.gemm import poisoned
from segment_gemm.bench.workloads import MOE, MOE_CPU, Moe
from segment_gemm.moe import fused_experts


def layer_in_fp32(
    x: Tensor,
    w13: Iterable[Tensor],
    w2: Iterable[Tensor],
    ids: Tensor,
    weights: Tensor,
    delta: Callable[[int, int, Tensor, Tensor], Tensor | int] = lambda *_: 0,
    gate: Callable[[Tensor], Tensor] = peers.activate,
) -> Tensor:
    """`delta(projection, expert, tokens, their rows)` is added to each product."""
    y = torch.zeros_like(x, dtype=torch.float32)
    for expert, (up, down) in enumerate(zip(w13, w2, strict=True)):
        tokens, places = torch.where(ids == expert)
        rows = x[tokens].float()
        rows = gate(rows @ up.float().T + delta(0, expert, tokens, rows))
        rows = rows @ down.float().T + delta(1, expert, tokens, rows)
        y[tokens] += rows * weights[tokens, places, None]
    return y


def reference(load: Moe, layer: tuple[Any, ...], biases: Sequence[Tensor | None]) -> Tensor:
    """`layer_in_fp32` on the operands in `layer`, with the workload's gate."""

    def bias(projection: int, expert: int, *_: Tensor) -> Tensor | int:
        return 0 if (own := biases[projection]) is None else own[expert]

    x, w13, w2, ids, weights = layer
    gate = partial(peers.activate, activation=load.activation, gated=load.gated)
    return layer_in_fp32(x, w13, w2, ids, weights, bias, gate)


def gate_options(load: Moe) -> dict[str, Any]:
    return {} if load.activation == "silu" and load.gated else {"activation": load.activation}


def inputs(load: Moe, device: torch.device) -> Inputs:
    random, hidden = seeded_normal(device), load.hidden
    ids = torch.tensor(load.topk_ids, device=device)
    x, weights = random(load.tokens, hidden), random(*ids.shape).float().softmax(1)
    if load.itemsize == 1:  # rows that survive quantisation, so that the check can be tighter
        x = in_fp32(*sg.quantize_fp8(x, (1, BLOCK))).to(x.dtype)
    banks = [
        [
            with_scales(random, load.itemsize, load.experts, n, k, std=k**-0.5, block=load.block)
            for n, k in load.shapes
        ]
        for _ in range(weight_copies(load.weight_bytes(), device, MAX_EXPERT_COPIES))
    ]
    w13, w2 = (each_in_fp32(*projection) for projection in banks[0])
    copies = [
        (x, up[0], down[0], ids, weights, *((up[1], down[1]) if load.itemsize == 1 else ()))
        for up, down in banks
    ]
    options, names = gate_options(load), ("w13_bias", "w2_bias")
    if load.activation == "gpt_oss":
        options |= {
            name: random(load.experts, n) for name, (n, _) in zip(names, load.shapes, strict=True)
        }
    expected = reference(load, (x, w13, w2, ids, weights), [options.get(name) for name in names])
    return Inputs(copies, expected, options=options)


def ours(x: Tensor, *operands: Any, **options: Any) -> Ready:
    y = poisoned(x, *x.shape)
    options["interleaved"] = options.get("activation") == "gpt_oss"
    return Ready(partial(fused_experts, x, *operands, out=y, **options), lambda: y)


def ours_in_fp8(*operands: Tensor, **options: Any) -> Ready:
    *rest, w13_scale, w2_scale = operands
    ready = ours(*rest, w13_scale=w13_scale, w2_scale=w2_scale, **options)
    return ready._replace(tolerance=peers.FP8_TOLERANCE)


def ours_in_bf16(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    ids: Tensor,
    weights: Tensor,
    *scales: Tensor,
    **options: Any,
) -> Ready:
    """On weights that are dequantised before the clock starts."""
    w13, w2 = (
        torch.stack([matrix.to(x.dtype) for matrix in each_in_fp32(w, scale)])
        for w, scale in zip((w13, w2), scales, strict=True)
    )
    return ours(x, w13, w2, ids, weights, **options)


JOB = Job(
    name="moe",
    workloads=MOE,
    cpu_workloads=MOE_CPU,
    host_timed=frozenset({"qwen3-30b-t64"}),
    libraries=("flashinfer", "sonicmoe", "triton_kernels", "vllm"),
    inputs=inputs,
    own={OURS: ours},
    gpu_peers=peers.ON_GPU,
    cpu_peers=peers.ON_CPU,
)
FP8_JOB = JOB.in_fp8(
    workloads=[load for load in MOE if load.name.startswith("qwen3-30b")],
    libraries=("deep_gemm", "humming", "vllm"),
    own={OURS: ours_in_fp8, "our-bf16": ours_in_bf16},
    gpu_peers={
        name: partial(peers.swiglu_only, peer)
        for name, peer in (peers.FP8_ON_GPU | humming.both_forms(humming.fp8_layer)).items()
    },
    cpu_peers={},
)
