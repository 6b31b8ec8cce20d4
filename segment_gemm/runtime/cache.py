"""Recorded programs, by the calls that they serve.

A call that was seen before finds its `Replay` by its exact shapes. Any other looks for its family:
the calls that differ from it only in the sizes of the batch. A family is a tree of `Variant`s.
"""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .program import Program
from .sizes import Evaluate

MAX_BYTES = 64 * 2**20  # of host memory, as estimated below
BYTES_PER_TENSOR = 400  # in a key
BYTES_PER_CHARACTER = 4  # of generated source, once it is compiled


class Variant(NamedTuple):
    """A program, for the sizes that pass its guards."""

    program: Program
    evaluate: Evaluate
    dtype: torch.dtype  # of the output
    device: torch.device
    after_guard: dict[int, "Variant"]  # where to look next if that guard fails


class Replay(NamedTuple):
    variant: Variant
    shape: tuple[int, ...]  # of the output
    values: tuple[int, ...]  # of the program's symbolic sizes


class DeadEnd(NamedTuple):
    """Where a family's tree has no variant for some sizes."""

    variant: Variant
    guard: int


def find(variant: Variant, sizes: Sequence[int]) -> Replay | DeadEnd:
    while isinstance(found := variant.evaluate(sizes), int):
        if (following := variant.after_guard.get(found)) is None:
            return DeadEnd(variant, found)
        variant = following
    return Replay(variant, *found)


class Cache:
    """A mapping that drops its oldest entries, one at a time, to stay within a size in bytes."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.nbytes = max_bytes, 0
        self._entries: dict[Any, Any] = {}
        self._sizes: OrderedDict[Any, int] = OrderedDict()
        self._lock = threading.RLock()
        self.get = self._entries.get  # a hit takes no lock, and changes nothing

    def put(self, key: Any, value: Any, nbytes: int) -> None:
        """If the key is there already, `nbytes` is added to its size and it becomes the newest."""
        with self._lock:
            self._entries[key] = value
            self._sizes[key] = self._sizes.pop(key, 0) + nbytes
            self.nbytes += nbytes
            while self.nbytes > self.max_bytes:
                oldest, size = self._sizes.popitem(last=False)
                del self._entries[oldest]
                self.nbytes -= size

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._sizes.clear()
            self.nbytes = 0
