"""TMA descriptors: which operands qualify and why not, and builders for Triton and Gluon.

Every problem gets bounds of its own. Weights keep their three axes, so that tiles past the end
of K or N read zeros instead of the next weight. Rows go through Triton's ragged descriptor, so
that tiles past a segment's end read zeros and write nothing.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import triton
import triton.language as tl
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from segment_gemm.runtime.operands import Descriptor, Operand

CHUNK = 16  # bytes: the unit of TMA's addresses, strides and stores
MAX_AXES = 5
MAX_BOX = 256
RAGGED_ROWS = tl.constexpr(2**30)
STRIDE_LIMIT = 2**34  # elements: a ragged descriptor takes the row stride from this


def why_not(name: str, operand: Operand, whole_chunks: bool = False) -> str:
    """Why TMA cannot address `operand` with its last axis innermost; empty if it can."""
    size, (*outer, inner) = operand.dtype.itemsize, operand.strides
    if not 1 <= len(operand.shape) <= MAX_AXES:
        return f"{name} has {len(operand.shape)} axes, more than {MAX_AXES}"
    if not all(operand.shape):
        return f"{name} is empty"
    if inner != 1:
        return f"{name} has no contiguous last axis (strides {operand.strides})"
    if not operand.aligned:
        return f"{name} does not start at a multiple of {CHUNK} bytes"
    for stride in outer:
        if stride * size % CHUNK or not 0 < stride < STRIDE_LIMIT:
            return (
                f"{name} has a stride of {stride * size} bytes, not a positive multiple of "
                f"{CHUNK} below {STRIDE_LIMIT * size}"
            )
    if whole_chunks and operand.shape[-1] * size % CHUNK:
        return f"a row of {name} is not a whole number of {CHUNK}-byte chunks"
    return ""


def why_not_stored(name: str, operand: Operand) -> str:
    """The same for a result, which the TMA kernels stage in 16-bit buffers."""
    if reason := why_not(name, operand, whole_chunks=True):
        return reason
    return f"{name} is fp32" if operand.dtype.itemsize > 2 else ""


def swizzle(box: Sequence[int], itemsize: int) -> int:
    """The widest shared-memory swizzle, in bytes, that a legal `box` allows; 0 for none."""
    if any(side > MAX_BOX or side & (side - 1) for side in box):
        raise ValueError(f"box is {box}; its sides should be powers of two up to {MAX_BOX}")
    row = box[-1] * itemsize
    if row < CHUNK:
        raise ValueError(f"box is {box}; its rows should hold at least {CHUNK} bytes")
    return min(row, 128) if row >= 32 else 0


def _descriptor(
    operand: Operand, shape: Sequence[int], strides: Sequence[int], box: Sequence[int], gluon: bool
) -> Descriptor:
    width = swizzle(box, operand.dtype.itemsize)
    fields = [[int(size) for size in sizes] for sizes in (shape, strides, box)]
    if not gluon:
        return Descriptor(operand, lambda base: TensorDescriptor(base, *fields))
    from segment_gemm.runtime.gluon_compat import GluonDescriptor, gl

    layout = gl.NVMMASharedLayout(width, 8 * operand.dtype.itemsize, rank=len(box))
    return Descriptor(operand, lambda base: GluonDescriptor(base, *fields, layout))


def weights(w: Operand, n: int, k: int, gluon: bool = False, count: int = 1) -> Descriptor:
    """Tiles of n by k from `count` weights of `w` [weight, N, K], described in memory order."""
    stored, box = w.as_stored(), (count, n, k) if w.is_row_major() else (count, k, n)
    return _descriptor(stored, stored.shape, stored.strides, box, gluon)


def factors(b: Operand, n: int, r: int) -> Descriptor:
    """For Gluon: tiles of n by r from LoRA's `b` [slot, expert, N, R], in memory order."""
    stored, box = b.as_stored(), (1, 1, n, r) if b.is_row_major() else (1, 1, r, n)
    return _descriptor(stored, stored.shape, stored.strides, box, gluon=True)


def as_rank_rows(b: Operand) -> Operand | None:
    """A `b` with the rank first as one matrix [rows, N], if every rank of it is one of the rows."""
    (slots, experts, n, rank), (slot, expert, _, stride) = b.shape, b.strides
    if b.is_row_major() or slot % stride or expert % stride:
        return None
    rows = ((slots - 1) * slot + (experts - 1) * expert) // stride + rank
    return replace(b, shape=(rows, n), strides=(stride, 1)) if rows < RAGGED_ROWS.value else None


def takes_factors(b: Sequence[Operand]) -> bool:
    """Whether one kernel can read all of LoRA's `b` that way, and the rows of h too."""
    if len({each.is_row_major() for each in b}) > 1 or b[0].shape[-1] * b[0].dtype.itemsize % CHUNK:
        return False
    return not any(why_not("b", each.as_stored()) for each in b)


class _Rows:
    """What `create_ragged_descriptor` asks of a tensor."""

    def __init__(self, operand: Operand) -> None:
        # The descriptor does not depend on the number of rows, so it serves any batch.
        self.shape, self.dtype = (1, int(operand.shape[1])), operand.dtype
        self.stride, self.data_ptr = [int(each) for each in operand.strides].__getitem__, int


def ragged(rows: Operand, m: int, n: int, gluon: bool = False) -> Descriptor:
    """Tiles of m by n from a matrix, cut off at a row that each access names."""
    model = create_ragged_descriptor(_Rows(rows), [m, n])
    return _descriptor(rows, model.shape, model.strides, model.block_shape, gluon)


@triton.jit
def ragged_at(row: tl.tensor, end: tl.tensor, col: tl.tensor) -> Any:
    """Coordinates in a ragged descriptor of the tile at (row, col), cut off at row `end`."""
    rows = tl.cast(RAGGED_ROWS, tl.int32)
    return [rows, end, rows - (end - row), col]
