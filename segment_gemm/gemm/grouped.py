"""Products of unrelated sizes, from tensors in separate allocations."""

from collections.abc import Sequence

from torch import Tensor

from segment_gemm import kernels
from segment_gemm.reference import gemm as reference
from segment_gemm.runtime import calls, checks, ops


def grouped_gemm(
    xs: Sequence[Tensor], ws: Sequence[Tensor], *, backend: str = "auto"
) -> list[Tensor]:
    """[x @ w for x, w in zip(xs, ws)] in one GEMM launch.

    Any sizes and strides, in one of fp16, bf16 and fp32. The results are contiguous views of one
    new allocation.
    """
    for name, tensors in (("xs", xs), ("ws", ws)):
        if not isinstance(tensors, list | tuple):
            raise TypeError(f"{name} is a {type(tensors).__name__}; it should be a list of tensors")
    if len(xs) != len(ws):
        raise ValueError(f"xs has {len(xs)} tensors and ws has {len(ws)}; they should match")
    if not checks.count("the number of problems", len(xs), 0, checks.MAX_LISTED):
        return []
    out = _grouped(None, list(xs), list(ws), backend)
    return reference.grouped_results(calls.GroupedGemm(out, list(xs), list(ws), backend))


def _check(call: calls.GroupedGemm[Tensor]) -> Tensor:
    first = call.xs[0]
    checks.tensor("xs[0]", first, 2, checks.FLOATS)
    for i, (x, w) in enumerate(zip(call.xs, call.ws, strict=True)):
        checks.tensor(f"xs[{i}]", x, 2, (first.dtype,), first.device)
        checks.tensor(f"ws[{i}]", w, 2, (x.dtype,), x.device)
        checks.shape(f"ws[{i}]", w, (x.shape[1], w.shape[1]))
        for size in (*x.shape, w.shape[1]):
            checks.count(f"a size of problem {i}", size)
    if call.out is not None:
        return call.out
    # No kernel writes the gaps that align the results, and saving one result saves them too.
    size = call.starts()[-1]
    used = sum(x.shape[0] * w.shape[1] for x, w in zip(call.xs, call.ws, strict=True))
    return first.new_empty(size) if size == used else first.new_zeros(size)


_grouped = ops.Op(
    "grouped_gemm",
    calls.GroupedGemm[Tensor],
    check=_check,
    launcher=lambda: kernels.gemm.grouped_gemm,
    reference=reference.grouped_gemm,
)
