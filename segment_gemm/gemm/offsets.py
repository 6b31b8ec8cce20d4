"""The padding mapping: segments laid out again, each from a multiple of a tile's height."""

import torch
from torch import Tensor

from segment_gemm import kernels
from segment_gemm.reference import gemm as reference
from segment_gemm.runtime import calls, checks, ops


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
