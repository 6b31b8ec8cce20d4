"""Calls that take the segments as offsets alone: torch's `grouped_mm`, and the padding mapping."""

import torch
from torch import Tensor

from segment_gemm import kernels
from segment_gemm.reference import gemm as reference
from segment_gemm.runtime import calls, checks, ops

from .wrapper import bank_shape, check_operands, listed, segment_gemm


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
        shape = check_operands(mat_a, weights, False, ("mat_a", "mat_b"))
        out = mat_a.new_empty(shape, dtype=out_dtype)
    indices = x_scale = w_scale = None
    count, column_major, fill, check = bank_shape(weights)[0], False, True, False
    return segment_gemm(
        out,
        mat_a,
        weights,
        offs,
        indices,
        x_scale,
        w_scale,
        "ends",
        count,
        column_major,
        fill,
        "auto",
        check,
    )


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


def _stage(call: calls.PadSegments[Tensor]) -> calls.PadSegments[Tensor]:
    if call.indptr.is_cpu:
        checks.offsets("seg_indptr", call.indptr.numpy(), False, len(call.both) - len(call.indptr))
    return call


_pad_segments = ops.Op(
    "pad_segments",
    calls.PadSegments[Tensor],
    check=lambda call: call.both,
    stage=_stage,
    launcher=lambda: kernels.gemm.pad_segments,
    reference=reference.pad_segments,
)
