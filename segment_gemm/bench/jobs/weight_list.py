"""The segment GEMM on a list of separately allocated weights, beside our own stacked call."""

from dataclasses import replace

from torch import Tensor

from segment_gemm.bench.job import OURS, Ready
from segment_gemm.bench.jobs import gemm
from segment_gemm.bench.workloads import GEMM, GEMM_CPU


def ours(x: Tensor, w: Tensor, indptr: Tensor, *, backend: str) -> Ready:
    return gemm.ours(x, [matrix.clone() for matrix in w], indptr, backend=backend)


JOB = replace(
    gemm.JOB,
    name="list",
    workloads=[load for load in GEMM if load.regime != "skinny"],
    cpu_workloads=GEMM_CPU[:2],
    libraries=(),
    own={OURS: ours, "our-stacked": gemm.ours},
    gpu_peers={},
    cpu_peers={},
)
