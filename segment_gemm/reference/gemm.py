"""References for argument packing, the padding mapping and the segment GEMM."""

import itertools
from typing import Any

import torch
from torch import Tensor

from segment_gemm.runtime import calls, checks

from .fp8 import scaled_product
from .packed import matrix


def indptr_of(offsets: Tensor, form: str, count: int, rows: int) -> Tensor:
    """`count` + 1 non-decreasing offsets in [0, rows], from an "indptr", "ends" or "lens"."""
    values = offsets[: count + (form == "indptr")].long().clamp(-(2**31), 2**31 - 1)
    if form != "indptr":
        values = torch.nn.functional.pad(values.cumsum(0) if form == "lens" else values, (1, 0))
    return values.clamp(0, rows).cummax(0).values


def pad_segments(call: calls.PadSegments[Tensor]) -> None:
    indptr, multiple = call.indptr, call.multiple
    padded, padded_rows = call.both[: len(indptr)], call.both[len(indptr) :]
    count, rows = len(indptr) - 1, len(padded_rows)
    clamped = indptr_of(indptr, "indptr", count, rows)
    tiles = (clamped.diff() + multiple - 1) // multiple
    padded.copy_(torch.nn.functional.pad(tiles.cumsum(0) * multiple, (1, 0)))
    row = torch.arange(rows, device=indptr.device)
    segment = torch.searchsorted(clamped, row, right=True) - 1
    inside = (segment >= 0) & (segment < count)
    padded_rows.copy_(torch.where(inside, row + (padded - clamped)[segment], -1))


def product(
    x: Tensor, w: Tensor, x_scale: Tensor | None = None, w_scale: Tensor | None = None
) -> Tensor:
    """x @ w.T in fp32."""
    if checks.format_of(w.dtype).scaled:
        return scaled_product(x, w, x_scale, w_scale)
    return x.float() @ w.float().T


def part(scale: Tensor | None, index: Any) -> Tensor | None:
    return scale if scale is None or not scale.ndim else scale[index]


def segment_gemm(call: calls.SegmentGemm[Tensor]) -> None:
    out, x, listed = call.out, call.x, call.listed
    w_scale = call.weights.scales if call.format.scaled else None
    if w_scale is not None and w_scale.ndim == 3 and not call.column_major:
        w_scale = w_scale.mT
    edges = indptr_of(call.offsets, call.form, call.count, len(x)).tolist()
    chosen = range(call.count) if call.indices is None else call.indices.tolist()
    if call.fill:
        out[: edges[0]] = 0
        out[edges[-1] :] = 0
    for (start, end), weight in zip(itertools.pairwise(edges), chosen, strict=False):
        rows = slice(start, end)
        if not 0 <= weight < call.bank_shape[0]:
            out[rows] = 0 if weight == -1 else torch.nan
        elif start < end:
            w = listed[weight] if listed else matrix(call.weights, weight)
            w = w if call.column_major else w.T
            out[rows] = product(x[rows], w, part(call.x_scale, rows), part(w_scale, weight))


def masked_gemm(call: calls.MaskedGemm[Tensor]) -> None:
    for weight, count in enumerate(call.counts[: len(call.x)].tolist()):
        if call.fill:
            call.out[weight, max(count, 0) :] = 0
        if count > 0:
            rows = weight, slice(count)
            x_scale, w_scale = part(call.x_scale, rows), part(call.weights.scales, weight)
            call.out[rows] = product(call.x[rows], call.weights.values[weight], x_scale, w_scale)


def contiguous_gemm(call: calls.ContiguousGemm[Tensor]) -> None:
    indices, lengths = call.m_indices[: len(call.x)].unique_consecutive(return_counts=True)
    segment_gemm(call.segments(torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), indices))


def ragged_k(call: calls.RaggedK[Tensor]) -> None:
    edges = indptr_of(call.offs, "ends", len(call.out), len(call.a)).tolist()
    for out, (start, end) in zip(call.out, itertools.pairwise(edges), strict=True):
        out.copy_(product(call.a[start:end].T, call.b[start:end].T))


def grouped_results(call: calls.GroupedGemm[Tensor]) -> list[Tensor]:
    """Each problem's result, as a view of the output."""
    return [
        call.out.narrow(0, start, len(x) * w.shape[1]).view(len(x), w.shape[1])
        for x, w, start in zip(call.xs, call.ws, call.starts(), strict=False)
    ]


def grouped_gemm(call: calls.GroupedGemm[Tensor]) -> None:
    for result, x, w in zip(grouped_results(call), call.xs, call.ws, strict=True):
        result.copy_(product(x, w.T))
