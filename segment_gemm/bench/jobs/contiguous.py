"""The GEMM jobs in DeepGEMM's contiguous layout, in bf16 and block-scaled FP8.

A contender takes x [M, K], w [E, N, K], int32 m_indices [M], and both operands' scales or None.
Each segment is padded to a multiple of 128 rows, and padding has the index -1.
"""

from functools import partial

import torch
from torch import Tensor

import segment_gemm as sg
from segment_gemm.bench.job import OURS, Inputs, Job, Ready
from segment_gemm.bench.jobs import gemm
from segment_gemm.bench.operands import BLOCK, Padding
from segment_gemm.bench.peers import gemm as peers
from segment_gemm.bench.workloads import GEMM, GEMM_CPU, Gemm


def inputs(load: Gemm, device: torch.device) -> Inputs:
    packed = gemm.inputs(load, device)
    x, _, indptr, *scales = packed.copies[0]
    padding = Padding(indptr, BLOCK, masked=False)
    x, indices = padding.pad(x), padding.m_indices()
    x_scale = padding.pad_scales(scales[0] if scales else None)
    copies = [(x, w, indices, x_scale, own[1] if own else None) for _, w, _, *own in packed.copies]
    return Inputs(copies, packed.reference)


def ours(
    x: Tensor,
    w: Tensor,
    m_indices: Tensor,
    x_scale: Tensor | None,
    w_scale: Tensor | None,
    *,
    backend: str,
) -> Ready:
    y = peers.poisoned(x, len(x), w.shape[1])
    call = partial(sg.contiguous_gemm, x_scale=x_scale, w_scale=w_scale, backend=backend)
    return Ready(partial(call, x, w, m_indices, out=y), lambda: y[m_indices >= 0])


JOB = Job(
    name="contiguous",
    workloads=[load for load in GEMM if load.regime != "skinny"],
    cpu_workloads=GEMM_CPU[:2],
    host_timed=frozenset({"even-8x64"}),
    libraries=("deep_gemm",),
    inputs=inputs,
    own={OURS: ours},
    gpu_peers={"deepgemm-contiguous": peers.deepgemm_contiguous},
)
FP8_JOB = JOB.in_fp8()
