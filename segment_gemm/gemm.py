"""The GEMM calls beside the wrapper. The module's name and the wrapper in it are FlashInfer's."""

import torch
from torch import Tensor

from . import checks, devices, kernels, ops
from .reference import gemm as reference
from .wrapper import SegmentGEMMWrapper, check_operands, segment_gemm

__all__ = ["SegmentGEMMWrapper", "grouped_mm", "pad_segments"]


def grouped_mm(
    mat_a: Tensor, mat_b: Tensor, *, offs: Tensor, out_dtype: torch.dtype | None = None
) -> Tensor:
    """y[offs[i - 1]:offs[i]] = mat_a[offs[i - 1]:offs[i]] @ mat_b[i], as torch's grouped_mm.

    `mat_a` is [rows, K], `mat_b` [E, K, N] with any strides, and `offs` [E] holds the groups'
    ends. Rows past the last end are zero.
    """
    shape = check_operands(mat_a, mat_b, False, None, ("mat_a", "mat_b"))
    groups = mat_b.shape[0]
    checks.metadata("offs", offs, groups, mat_a.device)
    checks.shape("offs", offs, (groups,))
    if out_dtype is not None and out_dtype not in checks.FLOATS:
        raise TypeError(f"out_dtype is {out_dtype}; it should be None or one of {checks.FLOATS}")
    out = mat_a.new_empty(shape, dtype=out_dtype)
    return segment_gemm(out, mat_a, mat_b, offs, None, "ends", groups, False, True, "auto", False)


def pad_segments(seg_indptr: Tensor, multiple: int, num_rows: int) -> tuple[Tensor, Tensor]:
    """Lay the segments out again, each starting at a multiple of `multiple`.

    Returns the padded offsets, which start at 0, and the padded row of each of the `num_rows`
    real rows (-1 for a row in no segment), with the dtype and device of `seg_indptr`.
    """
    checks.tensor("seg_indptr", seg_indptr, 1, checks.INTEGERS)
    entries = checks.count("the length of seg_indptr", seg_indptr.shape[0], least=1)
    multiple = checks.count("multiple", multiple, least=1)
    num_rows = checks.count("num_rows", num_rows)
    if seg_indptr.dtype == torch.int32 and num_rows + (entries - 1) * (multiple - 1) >= 2**31:
        raise ValueError("seg_indptr is int32, which padded rows may overflow; pass it as int64")
    both = _pad_segments(seg_indptr.new_empty(entries + num_rows), seg_indptr, multiple, "auto")
    return both[:entries], both[entries:]


@ops.writes_first("pad_segments(Tensor(a!) both, Tensor indptr, SymInt multiple, str backend)")
def _pad_segments(both: Tensor, indptr: Tensor, multiple: int, backend: str) -> None:
    padded, padded_rows = both[: len(indptr)], both[len(indptr) :]
    if indptr.is_cpu:
        checks.offsets("seg_indptr", indptr.numpy(), False, len(padded_rows))
    if devices.path(backend, indptr.device) == "torch":
        reference.pad_segments(padded, padded_rows, indptr, multiple)
    else:
        kernels.program.run(kernels.padding.build, (padded, padded_rows, indptr), multiple)
