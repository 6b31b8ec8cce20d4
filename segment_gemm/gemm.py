"""The GEMM calls beside the wrapper. The module's name and the wrapper in it are FlashInfer's."""

import torch
from torch import Tensor

from . import checks, devices, kernels, ops
from .reference import gemm as reference
from .wrapper import SegmentGEMMWrapper, bank_shape, check_operands, listed, segment_gemm

__all__ = ["SegmentGEMMWrapper", "grouped_mm", "pad_segments"]


def grouped_mm(
    mat_a: Tensor, mat_b: Tensor, *, offs: Tensor, out_dtype: torch.dtype | None = None
) -> Tensor:
    """y[offs[i - 1]:offs[i]] = mat_a[offs[i - 1]:offs[i]] @ mat_b[i], as torch's grouped_mm.

    `mat_a` is [rows, K], `mat_b` [E, K, N] with any strides, and `offs` [E] holds the groups'
    ends. Rows past the last end are zero.
    """
    out, weights = None, listed(mat_b, "mat_b")
    if out_dtype is not None:
        checks.floating("out_dtype", out_dtype)
        out = mat_a.new_empty(
            check_operands(mat_a, weights, False, ("mat_a", "mat_b")), dtype=out_dtype
        )
    options = "ends", bank_shape(weights)[0], False, True, "auto", False
    return segment_gemm(out, mat_a, weights, offs, None, None, None, *options)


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


@ops.define(
    "pad_segments(Tensor(a!) both, Tensor indptr, SymInt multiple, str backend)",
    lambda both, *args: both,
)
def _pad_segments(both: Tensor, indptr: Tensor, multiple: int, backend: str) -> object:
    if indptr.is_cpu:
        checks.offsets("seg_indptr", indptr.numpy(), False, len(both) - len(indptr))
    if devices.path(backend, indptr.device) != "torch":
        return kernels.program.run(kernels.padding.build, both, indptr, multiple)
    reference.pad_segments(both[: len(indptr)], both[len(indptr) :], indptr, multiple)
    return None
