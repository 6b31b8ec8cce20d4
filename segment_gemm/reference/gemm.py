"""Twins of argument packing, the padding mapping and the segment GEMM."""

import itertools
from typing import Any

import torch
from torch import Tensor

from .fp8 import scaled_product


def indptr_of(offsets: Tensor, form: str, count: int, rows: int) -> Tensor:
    """`count` + 1 non-decreasing offsets in [0, rows], from an "indptr", "ends" or "lens"."""
    values = offsets[: count + (form == "indptr")].long().clamp(-(2**31), 2**31 - 1)
    if form != "indptr":
        values = torch.nn.functional.pad(values.cumsum(0) if form == "lens" else values, (1, 0))
    return values.clamp(0, rows).cummax(0).values


def pad_segments(padded: Tensor, padded_rows: Tensor, indptr: Tensor, multiple: int) -> None:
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
    """x @ w.T in fp32, whatever autocast says."""
    with torch.autocast(x.device.type, enabled=False):
        if w.itemsize == 1:
            return scaled_product(x, w, x_scale, w_scale)
        return x.float() @ w.float().T


def part(scale: Tensor | None, index: Any) -> Tensor | None:
    return scale if scale is None or not scale.ndim else scale[index]


def segment_gemm(
    out: Tensor,
    x: Tensor,
    weights: list[Tensor],
    offsets: Tensor,
    indices: Tensor | None,
    x_scale: Tensor | None,
    w_scale: Tensor | None,
    form: str,
    count: int,
    column_major: bool,
    fill: bool,
) -> None:
    """`weights` holds one 3-D bank, or a 2-D tensor for each weight."""
    bank = weights[0] if weights[0].ndim == 3 else weights
    if w_scale is not None and w_scale.ndim == 3 and not column_major:
        w_scale = w_scale.mT
    edges = indptr_of(offsets, form, count, len(x)).tolist()
    chosen = range(count) if indices is None else indices.tolist()
    if fill:
        out[: edges[0]] = 0
        out[edges[-1] :] = 0
    for (start, end), weight in zip(itertools.pairwise(edges), chosen, strict=False):
        rows = slice(start, end)
        if not 0 <= weight < len(bank):
            out[rows] = 0 if weight == -1 else torch.nan
        elif start < end:
            w = bank[weight] if column_major else bank[weight].T
            out[rows] = product(x[rows], w, part(x_scale, rows), part(w_scale, weight))


def masked_gemm(
    out: Tensor,
    x: Tensor,
    w: Tensor,
    counts: Tensor,
    x_scale: Tensor | None,
    w_scale: Tensor | None,
) -> None:
    for weight, count in enumerate(counts[: len(x)].tolist()):
        if count > 0:
            rows = weight, slice(count)
            out[rows] = product(x[rows], w[weight], part(x_scale, rows), part(w_scale, weight))
