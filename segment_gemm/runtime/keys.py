"""How a call's arguments become a cache key, and which of their sizes become symbolic."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from . import checks, sizes, subclasses
from .operands import Operand

_NO_MEMORY = -1  # in place of the alignment of a tensor whose address does not hold its values


def describe(
    args: Any, places: Iterable[int], tensors: list[Tensor], addresses: list[int]
) -> list[Any]:
    """Each argument's part of a cache key. It also collects the tensors and their addresses.

    Only the arguments at `places` can hold tensors. The others stand for themselves.
    """
    key = [*args]
    for at in places:
        if (arg := key[at]) is None:
            continue
        if (kind := type(arg)) is list:
            key[at] = (list, *describe(arg, range(len(arg)), tensors, addresses)) if arg else ()
        elif kind is Tensor or subclasses.is_plain_tensor(arg):
            try:
                address = arg.data_ptr()
            except RuntimeError:  # it has no storage, which `check_memory` will say
                key[at] = object()
                continue
            tensors.append(arg)
            addresses.append(address)
            alignment = address & 15 if address and not arg.is_neg() else _NO_MEMORY
            key[at] = arg.shape, arg.stride(), arg.dtype, arg.get_device(), alignment
    return key


def family_of(key: tuple[Any, ...], batched: list[int]) -> tuple[tuple[Any, ...], list[int]]:
    """The key without the sizes of the `batched` arguments, and those sizes."""
    family, batch = [*key, "family"], []
    for at in batched:
        if type(item := key[at]) is int:
            family[at] = int
            batch.append(item)
        elif item:
            family[at] = _without_sizes(item, batch)
    return tuple(family), batch


def _without_sizes(described: tuple[Any, ...], batch: list[int]) -> tuple[Any, ...]:
    shape, strides, dtype, device, alignment = described
    batch += shape
    batch += strides
    return len(shape), dtype, device, alignment


def symbolic(operand: Any, tensors: list[Tensor], trace: sizes.Trace) -> Any:
    """A batched argument with its sizes as inputs of `trace`, in the order of `family_of`."""
    if not isinstance(operand, Operand):
        return trace.input(operand) if type(operand) is int else operand
    shape, strides = (tuple(map(trace.input, each)) for each in (operand.shape, operand.strides))
    if len(shape) > 1:  # the last axis holds features, not rows
        shape = (*shape[:-1], shape[-1].pin())
    if not tensors[operand.slot].data_ptr():
        bool(math.prod(shape))  # a guard: only an empty tensor may be at address 0
    return dataclasses.replace(operand, shape=shape, strides=strides)


def stand_in(operand: Any, tensors: list[Tensor]) -> Any:
    if isinstance(operand, Operand):
        return checks.StandIn(operand.shape, operand.dtype, tensors[operand.slot].device)
    return [stand_in(item, tensors) for item in operand] if isinstance(operand, list) else operand
