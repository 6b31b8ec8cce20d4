"""The segment GEMM on a list of separately allocated weights, beside our own stacked call."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from segment_gemm.bench.job import OURS, Contender, Ready
from segment_gemm.bench.jobs import gemm
from segment_gemm.bench.workloads import GEMM, GEMM_CPU


def ours(x: Tensor, w: Tensor, indptr: Tensor, *, backend: str) -> Ready:
    return gemm.ours(x, [matrix.clone() for matrix in w], indptr, backend=backend)


def contenders(device: torch.device, backend: str) -> dict[str, Contender]:
    return {
        OURS: partial(ours, backend=backend),
        "our-stacked": partial(gemm.ours, backend=backend),
    }


JOB = replace(
    gemm.JOB,
    name="list",
    workloads=[load for load in GEMM if load.regime != "skinny"],
    cpu_workloads=GEMM_CPU[:2],
    libraries=(),
    contenders=contenders,
)
