"""The segment GEMM jobs, in bf16 and block-scaled FP8.

A contender takes x [rows, K], w [segments, N, K] and int64 indptr [segments + 1], on the device.
In FP8, the scales of x and of w follow.
"""

import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor

import segment_gemm as sg
from segment_gemm.bench.job import OURS, Inputs, Job, Ready
from segment_gemm.bench.measure import seeded_normal, weight_copies
from segment_gemm.bench.operands import product, with_scales
from segment_gemm.bench.peers import gemm as peers
from segment_gemm.bench.workloads import GEMM, GEMM_CPU, Gemm


def inputs(load: Gemm, device: torch.device) -> Inputs:
    random = seeded_normal(device)
    indptr = torch.tensor([0, *itertools.accumulate(load.seg_lens())], device=device)
    x, x_scale = with_scales(random, load.itemsize, load.rows, load.d_in)
    shape = load.groups, load.d_out, load.d_in
    copies: list[tuple[Any, ...]] = []
    for _ in range(weight_copies(load.weight_bytes(), device)):
        w, w_scale = with_scales(random, load.itemsize, *shape, std=load.d_in**-0.5)
        copies.append((x, w, indptr) if w_scale is None else (x, w, indptr, x_scale, w_scale))
    return Inputs(copies, product(*copies[0]))


def ours(
    x: Tensor,
    w: Tensor | list[Tensor],
    indptr: Tensor,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    *,
    backend: str,
) -> Ready:
    """The same call that FlashInfer gets. It pays for its own argument packing."""
    wrapper, y = sg.SegmentGEMMWrapper(backend=backend), peers.poisoned(x, len(x), len(w[0]))
    args = x, w, len(w), True, y, None, indptr, torch.arange(len(w), device=x.device)
    return Ready(partial(wrapper.run, *args, x_scale=x_scale, w_scale=w_scale), lambda: y)


JOB = Job(
    name="gemm",
    workloads=GEMM,
    cpu_workloads=GEMM_CPU,
    host_timed=frozenset({"shrink-r16-decode", "even-8x64"}),
    libraries=("flashinfer", "deep_gemm", "triton_kernels", "vllm"),
    inputs=inputs,
    own={OURS: ours},
    gpu_peers=peers.ON_GPU,
    cpu_peers=peers.ON_CPU,
)
FP8_JOB = JOB.in_fp8(
    libraries=("flashinfer", "deep_gemm"), gpu_peers=peers.FP8_ON_GPU, cpu_peers={}
)
