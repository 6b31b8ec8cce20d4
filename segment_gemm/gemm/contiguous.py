"""DeepGEMM's contiguous layout: each row names its expert, and equal indices come in runs."""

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

    `x` is [M, K], `weights` [E, N, K] and `m_indices` [M]. Equal indices come in runs, in any order
    and at most 2 * max(E, ceil(M / 128)) + 1 of them. Padding has the index -1: it is not read, and
    its result is zero. FP8 operands need both scales, in the wrapper's forms.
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
    if (runs := np.count_nonzero(np.diff(indices)) + 1) > call.max_runs:
        raise ValueError(
            f"m_indices has {runs} runs of equal indices; it should have at most {call.max_runs}, "
            "so sort the rows by expert"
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
