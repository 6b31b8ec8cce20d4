"""DeepGEMM's contiguous layout: each row names its expert, and an expert's rows are adjacent."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from segment_gemm import kernels
from segment_gemm.reference import gemm as reference
from segment_gemm.runtime import calls, checks, ops


def contiguous_gemm(
    x: Tensor,
    weights: Tensor,
    m_indices: Tensor,
    *,
    out: Tensor | None = None,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """y[row] = x[row] @ weights[m_indices[row]].T

    `x` is [M, K], `weights` [E, N, K] and `m_indices` [M]. Each expert's rows are adjacent, in any
    order of experts and with any padding or none. Padding has the index -1: it is not read, and its
    result is zero. FP8 operands need both scales, in the wrapper's forms.
    """
    return _contiguous(out, x, weights, w_scale, "", 0, m_indices, x_scale, backend)


def _check(call: calls.ContiguousGemm[Tensor]) -> Tensor:
    x, weights = call.x, call.weights
    checks.tensor("x", x, 2, checks.FLOATS + checks.FP8)
    weights.check("weights", checks.partners(x.dtype), x.device)
    (rows, k), (count, n, _) = x.shape, weights.shape
    checks.shape("weights", weights, (count, n, k))
    for name, size in (("M", rows), ("N", n), ("K", k)):
        checks.count(name, size)
    checks.count("the number of weights", count, 1, checks.MAX_SIZE // 4)
    checks.metadata("m_indices", call.m_indices, rows, x.device)
    checks.scales_given(x, x_scale=call.x_scale, w_scale=weights.scales)
    checks.x_scale(call.x_scale, x)
    return checks.output(call.out, x, (rows, n))


def _stage(call: calls.ContiguousGemm[Tensor]) -> calls.ContiguousGemm[Tensor]:
    if not call.m_indices.is_cpu:
        return call
    checks.not_capturing("m_indices on the CPU", call.x)
    indices = call.m_indices[: len(call.x)].numpy()
    checks.in_range("m_indices", indices, -1, call.weights.shape[0] - 1, "-1 for padding")
    runs = indices[np.diff(indices, prepend=-1) != 0]
    experts, counts = np.unique(runs[runs >= 0], return_counts=True)
    if len(split := experts[counts > 1]):
        raise ValueError(
            f"m_indices has expert {split[0]} in several runs; an expert's rows should be adjacent"
        )
    return replace(call, m_indices=checks.to_device(call.m_indices, call.x.device))


_contiguous = ops.Op(
    "contiguous_gemm",
    calls.ContiguousGemm[Tensor],
    check=_check,
    stage=_stage,
    launcher=lambda: kernels.gemm.contiguous_gemm,
    reference=reference.contiguous_gemm,
)
