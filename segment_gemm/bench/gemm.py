"""The bf16 segment GEMM job.

A contender takes x [rows, K], w [segments, N, K] and int64 indptr [segments + 1], on the device.
"""

import itertools
from functools import partial

import torch
from torch import Tensor

import segment_gemm as sg
from segment_gemm.bench import gemm_peers as peers
from segment_gemm.bench.job import OURS, Contender, Job, Problem, Ready
from segment_gemm.bench.measure import seeded_normal, weight_copies
from segment_gemm.bench.workloads import GEMM, GEMM_CPU, Gemm


def problem(load: Gemm, device: torch.device) -> Problem:
    random = seeded_normal(device)
    lens = load.seg_lens()
    indptr = torch.tensor([0, *itertools.accumulate(lens)], device=device)
    x = random(load.rows, load.d_in)
    banks = [
        random(load.groups, load.d_out, load.d_in, std=load.d_in**-0.5)
        for _ in range(weight_copies(load.weight_bytes(), device))
    ]
    pairs = zip(x.split(lens), banks[0], strict=True)
    reference = torch.cat([rows.float() @ w.float().T for rows, w in pairs])
    return Problem([(x, w, indptr) for w in banks], reference)


def ours(x: Tensor, w: Tensor, indptr: Tensor, *, backend: str) -> Ready:
    """The same call that FlashInfer gets. It pays for its own argument packing."""
    wrapper, y = sg.SegmentGEMMWrapper(backend=backend), peers.poisoned(x, len(x), w.shape[1])
    segments, indices = len(w), torch.arange(len(w), device=x.device)
    return Ready(lambda: wrapper.run(x, w, segments, True, y, None, indptr, indices), lambda: y)


def contenders(device: torch.device, backend: str) -> dict[str, Contender]:
    others = peers.ON_GPU if device.type == "cuda" else peers.ON_CPU
    return {OURS: partial(ours, backend=backend), **others}


JOB = Job(
    name="gemm",
    workloads=GEMM,
    cpu_workloads=GEMM_CPU,
    host_timed=frozenset({"shrink-r16-decode", "even-8x64"}),
    libraries=("flashinfer", "deep_gemm", "triton_kernels", "vllm"),
    problem=problem,
    contenders=contenders,
)
