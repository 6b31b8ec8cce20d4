"""Twins of argument packing, the padding mapping and the segment GEMM."""

import itertools

import torch
from torch import Tensor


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


def product(x: Tensor, w: Tensor) -> Tensor:
    """x @ w.T in fp32, whatever autocast says."""
    with torch.autocast(x.device.type, enabled=False):
        return x.float() @ w.float().T


def segment_gemm(
    out: Tensor,
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    indices: Tensor | None,
    form: str,
    count: int,
    column_major: bool,
    fill: bool,
) -> None:
    w, edges = (
        weights if column_major else weights.mT,
        indptr_of(offsets, form, count, len(x)).tolist(),
    )
    chosen = range(count) if indices is None else indices.tolist()
    if fill:
        out[: edges[0]] = 0
        out[edges[-1] :] = 0
    for (start, end), weight in zip(itertools.pairwise(edges), chosen, strict=False):
        if start == end:
            continue
        if 0 <= weight < len(w):
            out[start:end] = product(x[start:end], w[weight])
        else:
            out[start:end] = 0 if weight == -1 else torch.nan
