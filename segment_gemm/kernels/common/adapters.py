"""What all kernels that apply LoRA share: each slot's rank and scale, and loads up to a rank."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from segment_gemm.runtime.operands import VECTOR, Matrix, Operand, Vector, integers

from .intrinsics import load_integers

_VECTOR = tl.constexpr(VECTOR)
_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)
NO_MORE = tl.constexpr(2**30)  # above any slot


class Ranks(NamedTuple):
    vector: Any  # by slot
    stride_slice: Any


def ranks_of(ranks: Operand | None, first_slice: int = 0) -> Ranks | None:
    if ranks is None:
        return None
    words = integers(ranks.at_least(2).narrow(0, first_slice, 1))
    return Ranks(words, stride_slice=words.ptr.strides[0])


def strengths_of(bits: Operand | None) -> Vector | None:
    """From a vector of int32 that holds their bits."""
    if bits is None:
        return None
    return Vector(replace(bits, dtype=torch.float32, aligned=False), bits.strides[0])


def scales_of(scales: Operand | None) -> Matrix | None:
    return Matrix(replace(scales, aligned=False), *scales.at_least(2).strides) if scales else None


@triton.jit
def rank_of(ranks: Ranks, slice_id: tl.tensor, slot: tl.tensor, R: tl.tensor) -> tl.tensor:
    if ranks is None:
        return tl.cast(R, tl.int32)
    else:
        rank = load_integers(ranks.vector, slot, slot >= 0, slice_id * ranks.stride_slice)
        return tl.minimum(tl.maximum(rank, 0), R)


@triton.jit
def scale_of(scales: Matrix, slice_id: tl.tensor, slot: tl.tensor) -> tl.tensor:
    if scales is None:
        return tl.cast(1.0, tl.float32)
    else:
        at = slice_id * scales.stride_row + slot.to(tl.int64) * scales.stride_col
        return tl.load(scales.ptr + at).to(tl.float32)


@triton.jit
def next_slot(slots: tl.tensor, after: tl.tensor) -> tl.tensor:
    """The lowest of a tile's `slots` above `after`, or NO_MORE."""
    return tl.min(tl.where(slots > after, slots, NO_MORE), 0)


@triton.jit
def load_ranked(
    ptrs: tl.tensor,
    mask: tl.tensor,
    r: tl.tensor,
    rank: tl.tensor,
    R: tl.tensor,
    RANKED: tl.constexpr,
) -> tl.tensor:
    """Whole vectors up to the rank. What the last one holds past it is for `trimmed` to drop."""
    if RANKED:
        mask &= r < tl.cdiv(rank, _VECTOR) * _VECTOR
    return tl.load(ptrs, mask & (r < R), 0.0)


@triton.jit
def trimmed(tile: tl.tensor, r: tl.tensor, rank: tl.tensor, RANKED: tl.constexpr) -> tl.tensor:
    if not RANKED:
        return tile
    elif _COMPILED and tile.dtype.primitive_bitwidth == 16:  # a select would unpack each pair
        kept = tl.where(r < rank, -1, 0).to(tl.int16)
        return tl.inline_asm_elementwise(
            "and.b32 $0, $1, $2;", "=r,r,r", [tile, kept], tile.dtype, True, 2
        )
    else:
        return tl.where(r < rank, tile, tl.zeros_like(tile))
