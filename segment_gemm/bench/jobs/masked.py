"""The masked GEMM jobs, in bf16 and block-scaled FP8.

A contender takes x [E, M, K], w [E, N, K], int32 counts [E], the mean count, and both operands'
scales or None. M is the longest segment, rounded up to 128.
"""

from functools import partial

import torch
from torch import Tensor

import segment_gemm as sg
from segment_gemm.bench.job import OURS, Inputs, Job, Ready
from segment_gemm.bench.jobs import gemm
from segment_gemm.bench.operands import BLOCK, Padding
from segment_gemm.bench.peers import gemm as peers
from segment_gemm.bench.workloads import GEMM_CPU, MASKED, Gemm


def inputs(load: Gemm, device: torch.device) -> Inputs:
    packed = gemm.inputs(load, device)
    x, _, indptr, *scales = packed.copies[0]
    padding, counts = Padding(indptr, BLOCK, masked=True), indptr.diff().int()
    x, x_scale = padding.pad(x), padding.pad_scales(scales[0] if scales else None)
    expected = -(-load.rows // load.groups)
    copies = [
        (x, w, counts, expected, x_scale, scales[1] if scales else None)
        for _, w, _, *scales in packed.copies
    ]
    return Inputs(copies, packed.reference)


def ours(
    x: Tensor,
    w: Tensor,
    counts: Tensor,
    expected: int,
    x_scale: Tensor | None,
    w_scale: Tensor | None,
) -> Ready:
    y = peers.poisoned(x, *x.shape[:2], w.shape[1])
    call = partial(sg.masked_gemm, x_scale=x_scale, w_scale=w_scale, expected_rows=expected)
    return Ready(partial(call, x, w, counts, out=y), partial(peers.counted_rows, y, counts))


JOB = Job(
    name="masked",
    workloads=MASKED,
    cpu_workloads=GEMM_CPU[:2],
    host_timed=frozenset({"even-8x64"}),
    libraries=("deep_gemm",),
    inputs=inputs,
    own={OURS: ours},
    gpu_peers={"deepgemm-masked": peers.deepgemm_masked},
    takes_backend=False,
)
FP8_JOB = JOB.in_fp8()
