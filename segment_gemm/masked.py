"""The masked layout of expert-parallel decoding: each weight has room for M rows, and a count."""

from typing import Any

from torch import Tensor

from . import checks, devices, fp8, kernels, ops
from .reference import gemm as reference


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

    `x` is [E, M, K], `weights` [E, N, K] and `counts` [E]. Rows past a count are never written,
    even in a new output. Counts on the GPU are clamped to [0, M]. `x_scale` is [], [E, M, 1] or
    [E, M, ceil(K / 128)], and `w_scale` as for the wrapper. `expected_rows`, the mean count, picks
    the tile; the default is M, and any value gives the right result.
    """
    expected = -1 if expected_rows is None else checks.count("expected_rows", expected_rows)
    return _masked(out, x, weights, counts, x_scale, w_scale, expected, backend)


def _check(
    out: Tensor | None,
    x: Tensor,
    weights: Tensor,
    counts: Tensor,
    x_scale: Tensor | None,
    w_scale: Tensor | None,
    *options: object,
) -> Tensor:
    checks.tensor("x", x, 3, checks.FLOATS + checks.FP8)
    checks.tensor("weights", weights, 3, checks.partners(x.dtype), x.device)
    (count, height, k), n = x.shape, weights.shape[1]
    checks.shape("weights", weights, (count, n, k))
    for name, size in (("E * M", count * height), ("N", n), ("K", k)):
        checks.count(name, size)
    checks.metadata("counts", counts, count, x.device)
    fp8.check_x_scale(x_scale, x)
    fp8.check_w_scale("w_scale", w_scale, weights, weights.shape)
    return checks.output(out, x, (count, height, n))


@ops.define(
    "masked_gemm(Tensor(a!) out, Tensor x, Tensor weights, Tensor counts, Tensor? x_scale, "
    "Tensor? w_scale, SymInt expected, str backend)",
    _check,
)
def _masked(*args: Any) -> object:
    out, x, weights, counts, *_, expected, backend = args
    path, (count, height, _) = devices.path(backend, x.device, x.itemsize == 1), x.shape
    if counts.is_cpu:
        checks.not_capturing("counts on the CPU", x)
        checks.in_range("counts", counts[:count].numpy(), 0, height, "the rows of x[e]")
    if counts.device != x.device:
        _masked(out, x, weights, checks.to_device(counts, x.device), *args[4:])
    elif path == "torch":
        reference.masked_gemm(*args[:6])
    else:
        expected = height if expected < 0 else min(max(expected, 1), height)
        return kernels.program.run(kernels.gemm.build_masked, *args[:6], expected, path)
    return None
