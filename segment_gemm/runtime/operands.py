"""Stand-ins for kernel arguments: everything about a tensor except its address."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

VECTOR = 8  # elements in a 16-byte access of a 16-bit type


@dataclass(frozen=True, slots=True)
class Operand:
    """A view of the call's tensor number `slot`, starting `offset` bytes into it."""

    slot: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    aligned: bool = True  # the address is known to be a multiple of 16
    offset: int = 0

    @classmethod
    def of(cls, slot: int, tensor: torch.Tensor) -> "Operand":
        aligned = tensor.data_ptr() % 16 == 0
        return cls(slot, tensor.dtype, tuple(tensor.shape), tensor.stride(), aligned)

    @classmethod
    def of_each(cls, args: Sequence[Any], tensors: list[torch.Tensor]) -> list[Any]:
        """`args` with a stand-in for each tensor, alone or in a list. Those go into `tensors`."""
        result: list[Any] = []
        for arg in args:
            if isinstance(arg, torch.Tensor):
                result.append(cls.of(len(tensors), arg))
                tensors.append(arg)
            else:
                result.append(cls.of_each(arg, tensors) if isinstance(arg, list) else arg)
        return result

    @classmethod
    def dense(cls, slot: int, dtype: torch.dtype, *shape: int) -> "Operand":
        strides = [1] * len(shape)
        for axis in range(len(shape) - 1, 0, -1):
            strides[axis - 1] = strides[axis] * shape[axis]
        return cls(slot, dtype, shape, tuple(strides))

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> "Operand":
        """`length` entries of `axis`, from `start`, `step` apart."""
        shape, strides = list(self.shape), list(self.strides)
        shift = start * strides[axis] * self.dtype.itemsize
        shape[axis], strides[axis] = length, strides[axis] * step
        aligned = self.aligned and shift % 16 == 0
        return Operand(self.slot, self.dtype, (*shape,), (*strides,), aligned, self.offset + shift)

    def select(self, axis: int, index: int) -> "Operand":
        """One entry of `axis`, without that axis."""
        one = self.narrow(axis, index, 1)
        shape, strides = (each[:axis] + each[axis + 1 :] for each in (one.shape, one.strides))
        return replace(one, shape=shape, strides=strides)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def vector(self) -> int:
        """Elements in the accesses that kernels are specialised on."""
        return 2 * VECTOR if self.dtype.itemsize == 1 else VECTOR

    def is_row_major(self) -> bool:
        return self.strides[-1] <= self.strides[-2]

    def as_stored(self) -> "Operand":
        """With the last two axes in memory order."""
        return self if self.is_row_major() else self.transposed()

    def is_vectorizable(self) -> bool:
        """Every row is contiguous and starts at a multiple of `vector` elements."""
        *outer, inner = self.strides
        return self.aligned and inner == 1 and all(stride % self.vector == 0 for stride in outer)

    def at_least(self, ndim: int) -> "Operand":
        """With leading axes of size 1 and stride 0 added, up to `ndim` axes."""
        added = max(ndim - self.ndim, 0)
        return replace(self, shape=(1,) * added + self.shape, strides=(0,) * added + self.strides)

    def as_rows(self) -> "Operand | None":
        """[E, M, columns] as [E * M, columns], if its strides allow it."""
        (count, height, width), (outer, stride, inner) = self.shape, self.strides
        if count > 1 and height > 1 and outer != height * stride:
            return None
        strides = stride if height > 1 else outer, inner
        return replace(self, shape=(count * height, width), strides=strides)

    def transposed(self) -> "Operand":
        """With the last two axes exchanged."""
        (*shape, rows, cols), (*strides, down, across) = self.shape, self.strides
        return replace(self, shape=(*shape, cols, rows), strides=(*strides, across, down))


@dataclass(frozen=True, slots=True)
class Hint:
    """An integer that the kernel is specialised on: whether it is 1, or whole vectors.

    Plain integers are never specialised, so counts of rows and segments cause no compilation.
    """

    value: int


@dataclass(frozen=True, slots=True)
class Descriptor:
    """One of Triton's host TMA descriptors, to be pointed at `operand` on each call."""

    operand: Operand
    make: Callable[[Any], Any]  # from a base tensor


@dataclass(frozen=True, slots=True)
class Word:
    """An int64 argument: a number, or an operand's address."""

    value: Operand | int


class Vector(NamedTuple):
    ptr: Any
    stride: Any


class Matrix(NamedTuple):
    ptr: Any
    stride_row: Any
    stride_col: Any


class Bank(NamedTuple):
    """Stacked weights, indexed [weight, output column, k] whatever their order in memory."""

    ptr: Any
    stride_weight: Any
    stride_n: Any
    stride_k: Any


class Integers(NamedTuple):
    """An int32 or int64 vector seen as 32-bit words, so that one compiled kernel reads both."""

    ptr: Any
    stride: Any
    wide: Any


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]  # the kernel's leading parameters
    constants: dict[str, Any]  # and the constexprs after them
    options: dict[str, Any]


def matrix(operand: Operand) -> Matrix:
    return Matrix(operand, *map(Hint, operand.strides))


def bank(operand: Operand) -> Bank:
    return Bank(operand, *map(Hint, operand.strides))


def integers(operand: Operand) -> Integers:
    words = operand.dtype.itemsize // 4
    strides = tuple(stride * words for stride in operand.strides)
    view = replace(operand, dtype=torch.int32, strides=strides, aligned=False)
    return Integers(view, strides[-1], words - 1)


def same_kind(model: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """`items` in a tuple, or a named tuple, of the type of `model`."""
    return tuple(items) if type(model) is tuple else type(model)(*items)


def map_leaves(function: Any, arg: Any) -> Any:
    """Apply `function` to each argument inside nested tuples."""
    if isinstance(arg, tuple):
        return same_kind(arg, [map_leaves(function, item) for item in arg])
    return function(arg)
