"""The expert layer with 4-bit weights, on bf16 rows or on rows that it rounds to FP8.

A contender takes the MoE job's arguments, with a `FourBit` for w13 and for w2. Repacking them is
not timed. Weights with biases are GPT-OSS's: they have its gate, on the even rows of w13.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from segment_gemm.bench.job import OURS, Inputs, Job, Ready
from segment_gemm.bench.jobs import moe
from segment_gemm.bench.measure import MAX_EXPERT_COPIES, seeded_normal, weight_copies
from segment_gemm.bench.operands import FourBit
from segment_gemm.bench.peers import moe4 as peers
from segment_gemm.bench.peers.moe import ROUNDED_ROWS_TOLERANCE, swiglu_only
from segment_gemm.bench.workloads import MOE4, MOE4_CPU, AdaptedLinear, Moe4
from segment_gemm.weights.packed import PackedWeights, pack_4bit

CODE_RMS = {"int4": 4.6, "mxfp4": 2.9, "nvfp4": 2.9}  # of uniform codes; the scales undo it


def weights_of(load: Moe4 | AdaptedLinear, n: int, k: int, generator: torch.Generator) -> FourBit:
    source: dict[str, Any] = {"generator": generator, "device": generator.device}
    count = load.experts if isinstance(load, Moe4) else 1
    groups = count, n, k // (load.group or k)
    codes = torch.randint(256, (count, n, k // 2), dtype=torch.uint8, **source)
    scales, size = torch.rand(groups, **source) + 0.5, k**-0.5 / CODE_RMS[load.format]
    global_scale = None
    if load.format == "nvfp4":
        scales, global_scale = scales.to(torch.float8_e4m3fn), scales[:, 0, 0] * size
    elif load.format == "mxfp4":
        scales = ((scales * size).log2().round() + 127).byte()
    else:
        scales = (scales * size).bfloat16()
    biased = isinstance(load, Moe4) and load.activation == "gpt_oss"
    return FourBit(
        load.format,
        codes,
        scales,
        torch.randint(16, groups, dtype=torch.uint8, **source) if load.zero_points else None,
        torch.randn(count, n, dtype=torch.bfloat16, **source) if biased else None,
        global_scale,
    )


def inputs(load: Moe4, device: torch.device) -> Inputs:
    random, generator = seeded_normal(device), torch.Generator(device).manual_seed(1)
    ids = torch.tensor(load.topk_ids, dtype=torch.int32, device=device)
    x, weights = random(load.tokens, load.hidden), random(*ids.shape).float().softmax(1)
    banks = [
        [weights_of(load, n, k, generator) for n, k in load.shapes]
        for _ in range(weight_copies(load.weight_bytes(), device, MAX_EXPERT_COPIES))
    ]
    w13, w2 = (each.each_in_fp32() for each in banks[0])
    reference = moe.reference(load, (x, w13, w2, ids, weights), [each.bias for each in banks[0]])
    options = {} if load.activation == "gpt_oss" else moe.gate_options(load)
    return Inputs([(x, *bank, ids, weights) for bank in banks], reference, options=options)


def packed(w: FourBit) -> PackedWeights:
    return pack_4bit(
        w.codes, w.scales, w.format, zero_points=w.zero_points, global_scale=w.global_scale
    )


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
        options |= {"activation": "gpt_oss", "w13_bias": w13.bias, "w2_bias": w2.bias}
    return moe.ours(x, prepare(w13), prepare(w2), *routing, **options)


def ours_on_fp8_rows(*operands: Any, **options: Any) -> Ready:
    ready = ours(packed, *operands, row_dtype=torch.float8_e4m3fn, **options)
    return ready._replace(tolerance=ROUNDED_ROWS_TOLERANCE)


JOB = Job(
    name="moe4",
    workloads=MOE4,
    cpu_workloads=MOE4_CPU,
    host_timed=frozenset({"qwen3-30b-int4-t64"}),
    libraries=("humming", "triton_kernels", "vllm"),
    inputs=inputs,
    own={OURS: partial(ours, packed), f"{OURS}-bf16": partial(ours, in_bf16)},
    gpu_peers={name: partial(swiglu_only, peer) for name, peer in peers.ON_GPU.items()},
)
FP8_ROWS_JOB = replace(
    JOB,
    name="moe4-fp8-rows",
    workloads=[load for load in MOE4 if load.format == "mxfp4" and load.regime != "variants"],
    cpu_workloads=[load for load in MOE4_CPU if load.format == "mxfp4"],
    libraries=("humming", "vllm"),
    own={OURS: ours_on_fp8_rows, "our-bf16-rows": partial(ours, packed)},
    gpu_peers=peers.FP8_ROWS_ON_GPU,
)
