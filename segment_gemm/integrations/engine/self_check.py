"""Tries the kernels on a GPU that the project has never run. Each answer is "" or what is wrong."""

from collections.abc import Iterable, Sequence
from functools import cache, partial

from torch import Tensor

from segment_gemm import runtime
from segment_gemm.check import calls
from segment_gemm.check.cases import ROWS, Case, Family
from segment_gemm.check.operands import DTYPES
from segment_gemm.runtime.warming import ROW_COUNTS

FORMATS = {dtype: name for name, dtype in DTYPES.items()}


def of_adapters(a: Sequence[Tensor], b: Sequence[Tensor], most_rows: int) -> str:
    """Of a linear layer with such slots, on the fewest rows that launch each compiled kernel."""
    sizes = a[0].shape[-1], tuple(each.shape[-2] for each in b), len(a[0]), a[0].shape[-2]
    return _of_adapters(str(a[0].device), FORMATS[a[0].dtype], most_rows, *sizes)


@cache
def _of_adapters(
    device: str, format: str, most_rows: int, k: int, widths: Sequence[int], slots: int, rank: int
) -> str:
    family = Family("LoRA", partial(calls.adapters, k=k, widths=widths, slots=slots, rank=rank))
    fewest = {
        runtime.compiler.specialization(launch): rows
        for rows in [most_rows, *(n for n in ROW_COUNTS[::-1] if ROWS[0] <= n < most_rows)]
        for launch in Case(family, format, "auto").launches(device, rows)
    }
    family = family._replace(rows=sorted({ROWS[0], *fewest.values()}))
    return Case(family, format, "auto").fault(device, source=device)


def of_experts(device: str, formats: Iterable[str], rank: int) -> str:
    """Of a small layer, with no adapters and with those of `rank`."""
    draws = [partial(calls.experts, rank=each) for each in {0, rank}]
    cases = (Case(Family("experts", draw), format, "auto") for format in formats for draw in draws)
    return next(filter(None, (case.fault(device, source=device) for case in cases)), "")
