"""The expert layer with 4-bit weights and bf16 rows.

A contender takes the MoE job's arguments, with a `FourBit` for w13 and for w2. Repacking them is
not timed. Weights with biases are GPT-OSS's: they have its gate, on the even rows of w13.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from segment_gemm.bench.job import OURS, Contender, Job, Problem, Ready
from segment_gemm.bench.jobs import moe
from segment_gemm.bench.measure import seeded_normal, weight_copies
from segment_gemm.bench.operands import FourBit
from segment_gemm.bench.peers import moe4 as peers
from segment_gemm.bench.peers.moe import swiglu
from segment_gemm.bench.workloads import MOE4, MOE4_CPU, Moe4
from segment_gemm.gemm.packed import PackedWeights, pack_4bit

CODE_RMS = {"int4": 4.6, "mxfp4": 2.9}  # of uniform codes; scales undo it, to keep the rows near 1


def _weights(load: Moe4, n: int, k: int, generator: torch.Generator) -> FourBit:
    source: dict[str, Any] = {"generator": generator, "device": generator.device}
    groups = load.experts, n, k // load.group
    codes = torch.randint(256, (load.experts, n, k // 2), dtype=torch.uint8, **source)
    scales = (torch.rand(groups, **source) + 0.5) * k**-0.5 / CODE_RMS[load.format]
    return FourBit(
        load.format,
        codes,
        (scales.log2().round() + 127).byte() if load.format == "mxfp4" else scales.bfloat16(),
        torch.randint(16, groups, dtype=torch.uint8, **source) if load.zero_points else None,
        torch.randn(load.experts, n, dtype=torch.bfloat16, **source) if load.gpt_oss else None,
    )


def _gpt_oss_gate(rows: Tensor) -> Tensor:
    gate, up = rows[:, ::2].clamp(max=peers.LIMIT), rows[:, 1::2].clamp(-peers.LIMIT, peers.LIMIT)
    return (up + 1) * gate * torch.sigmoid(peers.ALPHA * gate)


def problem(load: Moe4, device: torch.device) -> Problem:
    random, generator = seeded_normal(device), torch.Generator(device).manual_seed(1)
    ids = torch.tensor(load.topk_ids, dtype=torch.int32, device=device)
    x, weights = random(load.tokens, load.hidden), random(*ids.shape).float().softmax(1)
    shapes = (2 * load.intermediate, load.hidden), (load.hidden, load.intermediate)
    banks = [
        [_weights(load, n, k, generator) for n, k in shapes]
        for _ in range(weight_copies(load.weight_bytes(), device))
    ]

    def bias(projection: int, expert: int, *_: Tensor) -> Tensor | int:
        return 0 if (own := banks[0][projection].bias) is None else own[expert]

    w13, w2 = (each.each_in_fp32() for each in banks[0])
    gate = _gpt_oss_gate if load.gpt_oss else swiglu
    reference = moe.layer_in_fp32(x, w13, w2, ids, weights, bias, gate)
    return Problem([(x, *bank, ids, weights) for bank in banks], reference)


def packed(w: FourBit) -> PackedWeights:
    return pack_4bit(w.codes, w.scales, w.format, zero_points=w.zero_points)


def in_bf16(w: FourBit) -> Tensor:
    return torch.stack([matrix.bfloat16() for matrix in w.each_in_fp32()])


def ours(
    prepare: Callable[[FourBit], object],
    x: Tensor,
    w13: FourBit,
    w2: FourBit,
    *routing: Tensor,
    **options: Any,
) -> Ready:
    if w13.bias is not None:
        options |= {"activation": "gpt_oss", "interleaved": True}
        options |= {"w13_bias": w13.bias, "w2_bias": w2.bias}
    return moe.ours(x, prepare(w13), prepare(w2), *routing, **options)


def contenders(device: torch.device, backend: str) -> dict[str, Contender]:
    return {
        OURS: partial(ours, packed, backend=backend),
        f"{OURS}-bf16": partial(ours, in_bf16, backend=backend),
        **(peers.ON_GPU if device.type == "cuda" else {}),
    }


JOB = Job(
    name="moe4",
    workloads=MOE4,
    cpu_workloads=MOE4_CPU,
    host_timed=frozenset({"qwen3-30b-int4-t64"}),
    libraries=("humming", "triton_kernels", "vllm"),
    problem=problem,
    contenders=contenders,
)
