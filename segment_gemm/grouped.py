"""Products of unrelated sizes, from tensors in separate allocations."""

import itertools
from collections.abc import Sequence

from torch import Tensor

from . import checks, devices, kernels, ops
from .reference.gemm import product

ALIGNMENT = 16  # elements between the starts of results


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
    if not checks.count("the number of problems", len(xs), 0, checks.MOST_LISTED):
        return []
    out = _grouped(None, list(xs), list(ws), backend)
    return _results(out, xs, ws)


def _starts(xs: Sequence[Tensor], ws: Sequence[Tensor]) -> list[int]:
    sizes = (x.shape[0] * w.shape[1] for x, w in zip(xs, ws, strict=True))
    return [
        0,
        *itertools.accumulate([(size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT for size in sizes]),
    ]


def _results(out: Tensor, xs: Sequence[Tensor], ws: Sequence[Tensor]) -> list[Tensor]:
    problems = zip(xs, ws, _starts(xs, ws), strict=False)
    return [
        out.narrow(0, at, len(x) * w.shape[1]).view(len(x), w.shape[1]) for x, w, at in problems
    ]


def _check(out: Tensor | None, xs: list[Tensor], ws: list[Tensor], backend: str) -> Tensor:
    checks.tensor("xs[0]", xs[0], 2, checks.FLOATS)
    for i, (x, w) in enumerate(zip(xs, ws, strict=True)):
        checks.tensor(f"xs[{i}]", x, 2, (xs[0].dtype,), xs[0].device)
        checks.tensor(f"ws[{i}]", w, 2, (x.dtype,), x.device)
        checks.shape(f"ws[{i}]", w, (x.shape[1], w.shape[1]))
        for size in (*x.shape, w.shape[1]):
            checks.count(f"a size of problem {i}", size)
    return xs[0].new_empty(_starts(xs, ws)[-1]) if out is None else out


@ops.define("grouped_gemm(Tensor(a!) out, Tensor[] xs, Tensor[] ws, str backend)", _check)
def _grouped(out: Tensor, xs: list[Tensor], ws: list[Tensor], backend: str) -> object:
    if (path := devices.path(backend, out.device)) != "torch":
        return kernels.program.run(kernels.grouped.build, out, xs, ws, _starts(xs, ws), path)
    for result, x, w in zip(_results(out, xs, ws), xs, ws, strict=True):
        result.copy_(product(x, w.T))
    return None
