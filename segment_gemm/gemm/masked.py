"""The masked layout of expert-parallel decoding: each weight has room for M rows, and a count."""

from dataclasses import replace

from torch import Tensor

from segment_gemm import kernels
from segment_gemm.reference import gemm as reference
from segment_gemm.runtime import calls, checks, ops


def masked_gemm(
    x: Tensor,
    weights: Tensor,
    counts: Tensor,
    *,
    out: Tensor | None = None,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    expected_rows: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """y[e, :counts[e]] = x[e, :counts[e]] @ weights[e].T

    `x` is [E, M, K], `weights` [E, N, K] and `counts` [E]. Rows past a count are zero in a new
    output, and left as they were in `out`. Counts on the GPU are clamped to [0, M]. FP8 operands
    need `x_scale`, which is [], [E, M, 1] or [E, M, ceil(K / 128)], and `w_scale`, as for the
    wrapper. `expected_rows`, the mean count, picks the tile; the default is M, and any value gives
    the right result.
    """
    expected = -1 if expected_rows is None else checks.count("expected_rows", expected_rows)
    return _masked(out, x, weights, w_scale, "", 0, counts, x_scale, expected, out is None, backend)


def _check(call: calls.MaskedGemm[Tensor]) -> Tensor:
    x, weights = call.x, call.weights
    checks.tensor("x", x, 3, checks.FLOATS + checks.FP8)
    weights.check("weights", checks.partners(x.dtype), x.device)
    (count, height, k), n = x.shape, weights.shape[1]
    checks.shape("weights", weights, (count, n, k))
    for name, size in (("E * M", count * height), ("N", n), ("K", k)):
        checks.count(name, size)
    checks.metadata("counts", call.counts, count, x.device)
    checks.scales_given(x, x_scale=call.x_scale, w_scale=weights.scales)
    checks.x_scale(call.x_scale, x)
    return checks.output(call.out, x, (count, height, n))


def _stage(call: calls.MaskedGemm[Tensor]) -> calls.MaskedGemm[Tensor]:
    if not call.counts.is_cpu:
        return call
    count, height, _ = call.x.shape
    checks.not_capturing("counts on the CPU", call.x)
    checks.in_range("counts", call.counts[:count].numpy(), 0, height, "the rows of x[e]")
    return replace(call, counts=checks.to_device(call.counts, call.x.device))


_masked = ops.Op(
    "masked_gemm",
    calls.MaskedGemm[Tensor],
    check=_check,
    stage=_stage,
    launcher=lambda: kernels.gemm.masked_gemm,
    reference=reference.masked_gemm,
)
