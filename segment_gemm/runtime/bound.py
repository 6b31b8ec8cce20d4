"""A call that goes straight to its launches, for a caller that makes it again and again."""

import math
from collections.abc import Sequence
from itertools import compress, repeat
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from . import devices
from .cache import Replay
from .torch_compat import TensorGuards, dual_level, increment_versions, share_storage

_address = Tensor.data_ptr


class Bound:
    """Made by `Op.bind`. Ask whether it `accepts` the guarded tensors, and then `run` it."""

    def __init__(
        self,
        replay: Replay,
        shape: Sequence[int] | None,
        guarded: dict[str, Any],
        trusted: Sequence[str],
        inputs: list[tuple[str, Tensor]],  # with their fields' names, in the record's order
    ) -> None:
        self._run, self._values, self._shape = replay.variant.program.run, replay.values, shape
        self._invariant = devices.invariant
        self._types = [*map(type, guarded.values())]
        self._present = [example is not None for example in guarded.values()]
        examples = compress(guarded.values(), self._present)
        self._guards = TensorGuards(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        # `run` lines up the output, its arguments and the kept tensors, and then picks from them.
        given = [*guarded, *(name for name, _ in inputs if name in trusted)]
        places, self._kept = [] if shape is None else [0], list[Tensor]()
        for name, tensor in inputs:
            if name in given:
                given[at := given.index(name)] = ""  # a list's next tensor has the next place
                places.append(1 + at)
            else:
                self._kept.append(tensor)
                places.append(len(given) + len(self._kept))
        self._in_order = itemgetter(*places)

    def accepts(self, *guarded: Any) -> bool:
        """Whether they are like their examples, and no tracer or autograd has to see the call."""
        if [*map(type, guarded)] != self._types or torch.is_grad_enabled() or dual_level() != -1:
            return False
        if self._invariant is not devices.invariant:
            return False
        if not self._guards.check(*(tensors := [*compress(guarded, self._present)])):
            return False
        if self._shape is None and any(map(share_storage, repeat(tensors[0]), tensors[1:])):
            return False
        addresses = [*map(_address, tensors)]  # 0 for a storage that has been freed
        return 0 not in addresses and math.gcd(*addresses) % 16 == 0

    def run(self, *given: Any) -> Tensor:
        """Takes the guarded tensors, and then the trusted ones. A new output is like the first."""
        out: Tensor = given[0]
        if self._shape is None:
            increment_versions((out,))
        else:
            out = out.new_empty(*self._shape)  # torch parses plain numbers twice as fast
        tensors = self._in_order([out, *given, *self._kept])
        self._run(tensors, [*map(_address, tensors)], self._values)
        return out
