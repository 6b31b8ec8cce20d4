"""Computes what each kind of layer holds in a slot, from tensors whose shapes have been checked.

Plain factors are passed on untouched, wherever they are. `Memory.pack` casts and checks them.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from segment_gemm.lora.peft.config import MERGE
from segment_gemm.lora.peft.entries import LoraPiece
from segment_gemm.lora.peft.expert_files import ExpertFile
from segment_gemm.lora.peft.files import Source
from segment_gemm.lora.peft.keys import Role
from segment_gemm.lora.pool.layers.embeddings import Embedding, OutputEmbedding
from segment_gemm.lora.pool.layers.experts import Experts
from segment_gemm.lora.pool.layers.linear import Head, Linear
from segment_gemm.lora.pool.layers.token_rows import Rows
from segment_gemm.lora.pool.slots.memory import Contents, NotFinite

from . import base
from .replacements import Replacement


class _Delta(NamedTuple):
    """A linear layer gains `scale * b @ a @ x + bias`."""

    a: Tensor
    b: Tensor
    scale: float
    bias: Tensor | None = None
    magnitudes: Sequence[tuple[range, Tensor]] = ()  # DoRA's, each for some of the outputs


def experts(contents: Contents, layer: Experts, file: ExpertFile) -> None:
    for which, (a, b, scale) in file.factors().items():
        own = layer.projections[which]
        contents.matrices[own.a], contents.matrices[own.b] = a, b
        contents.ranks[own.row], contents.scales[own.row] = a.shape[1], scale


def embedding(
    contents: Contents,
    source: Source,
    layer: Embedding,
    pieces: Sequence[LoraPiece],
    new: Replacement,
) -> None:
    embed_scale = getattr(layer.target.module, "embed_scale", 1.0)
    for piece in pieces:
        a, b = (source.floats(piece.names[role]) for role in (Role.EMBEDDING_A, Role.EMBEDDING_B))
        contents.matrices[layer.a_cell], contents.matrices[layer.b_cell] = a.T, b
        contents.ranks[layer.row] = len(a)
        contents.scales[layer.row] = source.config.scale(piece.path, len(a)) * float(embed_scale)
    if new.rows is not None:
        values = new.rows.values.to(layer.dtype)
        if isinstance(embed_scale, Tensor):  # rounded as the layer's own forward rounds it
            embed_scale = embed_scale.to(values)
        _rows(contents, layer, Rows(new.rows.ids, values * embed_scale))


def _rows(contents: Contents, layer: Embedding | OutputEmbedding, rows: Rows) -> None:
    layer.replaced.fill(contents, Rows(rows.ids, rows.values.to(layer.dtype)))


def linear(
    contents: Contents, source: Source, layer: Linear, pieces: Sequence[LoraPiece], new: Replacement
) -> None:
    delta = _joined(source, layer, pieces) if pieces else None
    is_dora = delta is not None and bool(delta.magnitudes)
    if new.rows is not None:
        assert isinstance(layer, OutputEmbedding)
        if is_dora:
            raise ValueError(f"it has both DoRA and new rows on {layer.target.path}; {MERGE}")
        _rows(contents, layer, new.rows)
    if is_dora or new.weight is not None or new.bias is not None:
        follows_base = is_dora or new.weight is None
        # What is kept to compute it again is copied, as the caller's tensors may change later.
        weight = _on_host(new.weight) if is_dora and new.weight is not None else new.weight
        bias = None if new.bias is None else _on_host(new.bias)
        fill = functools.partial(_with_base, layer, delta and _delta_on_host(delta), weight, bias)
        if follows_base:
            contents.from_base[layer.target.module] = fill
        fill(contents)
    elif delta is not None:
        _put_factors(contents, layer, delta)
        if delta.bias is not None:
            _put_affine(contents, layer, torch.ones_like(delta.bias), delta.bias)


def _joined(source: Source, layer: Linear, pieces: Sequence[LoraPiece]) -> _Delta:
    """The projections of a fused layer each keep their own ranks."""
    deltas = [_read(source, piece) for piece in pieces]
    if len(pieces) == 1 and len(pieces[0].outputs) == layer.target.whole[0]:
        return deltas[0]
    a, first = torch.cat([delta.a for delta in deltas]), 0
    b = a.new_zeros(layer.target.outputs, len(a), dtype=torch.float32)
    bias = b.new_zeros(len(b)) if any(delta.bias is not None for delta in deltas) else None
    # A slot has one scale, so B makes up the difference where the projections have several.
    scale = max((delta.scale for delta in deltas), key=abs)
    for piece, delta in zip(pieces, deltas, strict=True):
        rows, end = slice(piece.outputs.start, piece.outputs.stop), first + len(delta.a)
        b[rows, first:end] = (
            delta.b if delta.scale == scale else delta.b.float() * delta.scale / scale
        )
        if bias is not None and delta.bias is not None:
            bias[rows] += delta.bias
        first = end
    return _Delta(a, b, scale, bias, [each for delta in deltas for each in delta.magnitudes])


def _read(source: Source, piece: LoraPiece) -> _Delta:
    names = piece.names
    a, b = source.floats(names[Role.A]), source.floats(names[Role.B])
    scale = source.config.scale(piece.path, a.shape[0])
    if Role.B_BIAS in names:
        return _Delta(a, b, scale, bias=scale * source.floats(names[Role.B_BIAS]).float())
    if Role.MAGNITUDE in names:
        magnitude = _on_host(source.floats(names[Role.MAGNITUDE]))
        start = piece.outputs.start  # a rank of a sharded layer reads only its own part
        return _Delta(a, b, scale, magnitudes=[(range(start, start + len(magnitude)), magnitude)])
    return _Delta(a, b, scale)


def _on_host(value: Tensor) -> Tensor:
    return value.to("cpu", torch.float32, copy=True)


def _delta_on_host(delta: _Delta) -> _Delta:
    bias = None if delta.bias is None else _on_host(delta.bias)
    return delta._replace(a=_on_host(delta.a), b=_on_host(delta.b), bias=bias)


def _with_base(
    layer: Linear,
    delta: _Delta | None,
    weight: Tensor | None,
    wanted_bias: Tensor | None,
    contents: Contents,
) -> None:
    """For a layer whose slot depends on its own weight or bias."""
    target = layer.target
    contents.matrices.pop(layer.affine_cell, None)
    ones = torch.ones(target.outputs, dtype=torch.float32, device="cpu")
    bias = base.bias(layer)  # what the output holds before the delta
    wanted_bias = bias if wanted_bias is None else wanted_bias

    if weight is not None:
        assert isinstance(layer, Head)
        weight, bias = base.out_by_in(target.module, weight), wanted_bias
        contents.matrices[layer.saved_cell] = weight
        contents.matrices[layer.saved_affine_cell] = torch.stack([ones, bias])
        contents.ranks[layer.saved_row] = target.inputs
        if delta is None:
            return

    if delta is None:  # A changed bias alone rides on zero factors: the kernels skip rank 0.
        delta = _Delta(ones.new_zeros(1, target.inputs), ones.new_zeros(target.outputs, 1), 1.0)
    _put_factors(contents, layer, delta)

    gain = _gain(layer, delta, weight) if delta.magnitudes else ones
    if not gain.isfinite().all():
        if target.shard is None:
            raise NotFinite(f"DoRA divides by a zero row of {target.path}; check the base model")
        # The other ranks cannot see that row and take the adapter, so this one gives NaN for it.
        gain, contents.scales[layer.row] = ones, torch.nan
    shift = wanted_bias - gain * bias + (0.0 if delta.bias is None else delta.bias)
    if gain is not ones or shift.any():
        _put_affine(contents, layer, gain, shift)


def _gain(layer: Linear, delta: _Delta, weight: Tensor | None) -> Tensor:
    """DoRA's, and 1 for the outputs of a fused projection that it leaves alone."""
    device = layer.batch.device
    weight = base.weight(layer) if weight is None else weight.to(device)
    merged = torch.addmm(weight, delta.b.to(device), delta.a.to(device), alpha=delta.scale)
    norms = merged.norm(dim=1).cpu()
    gain = torch.ones_like(norms)
    for rows, magnitude in delta.magnitudes:
        gain[rows.start : rows.stop] = magnitude / norms[rows.start : rows.stop]
    return gain


def _put_factors(contents: Contents, layer: Linear, delta: _Delta) -> None:
    contents.matrices[layer.a_cell], contents.matrices[layer.b_cell] = delta.a, delta.b
    contents.ranks[layer.row], contents.scales[layer.row] = delta.a.shape[0], delta.scale


def _put_affine(contents: Contents, layer: Linear, gain: Tensor, shift: Tensor) -> None:
    target = layer.target
    if target.row_parallel and target.shard is not None and not target.shard.part.first:
        return  # the ranks' outputs are summed, so one of them adds the shift
    contents.matrices[layer.affine_cell] = torch.stack([gain, shift])
