"""The selections that open `use` blocks have made."""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segment_gemm.lora.pool.slots.memory import on_host

from . import ownership
from .generation import Generation

TABLE_COLUMNS = 3


@dataclass(eq=False)
class Selection:
    """The adapters of one `use` block. The default is the base model."""

    names: int = 0  # how many were given
    uniform: bool = True  # they are all the same, and of the same strength
    tokens: int | None = None  # the sum of their lengths, if they have any
    entries: Sequence[Any] = ()  # for each name, its `adapter` and its `strength`
    adapters: dict[int, Any] = field(default_factory=dict)  # by slot
    active: frozenset[int] = frozenset()  # the rows of the rank table that they use
    affine: bool = False  # some adapter has gains or biases
    table: Tensor | None = None  # on the host, as `calls.TokenSlots` takes it
    before_forward: Callable[["Selection"], None] | None = None
    generation: Generation | None = None  # of the `generate` that is running with it

    def fits(self, rows: int) -> bool:
        """Whether it is known whose each of that many rows is. Only `generate` repeats rows."""
        repeats = self.generation.repeats if self.generation else 1
        return self.uniform or rows in (self.names, self.names * repeats)


BASE_MODEL = Selection()


def table_of(
    slots: Sequence[int],
    strengths: Sequence[float],
    lengths: Sequence[int] | None,
    device: torch.device,
) -> Tensor:
    if len({*zip(slots, strengths, strict=True)}) == 1:
        slots, strengths, lengths = slots[:1], strengths[:1], None  # it then suits any layer
    table = np.zeros((1 + len(slots), TABLE_COLUMNS), np.int32)
    table[0, :2] = len(slots), lengths is not None
    table[1:, 0], table[1:, 1] = slots, np.array(strengths, np.float32).view(np.int32)
    if lengths is not None:
        table[1:, 2] = list(accumulate(lengths))
    return on_host(table.ravel().tolist(), torch.int32, device).view(table.shape)


class Selections:
    """The garbage collector can close a dropped generator's block at any point of any thread. So
    `close` takes no lock, and changes nothing that is being iterated."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # it guards the pool's adapters and slots too
        self._key = object()
        self._open: dict[ownership.Block, Selection] = {}  # oldest first
        # True for a thread that began during a block, and has not come here since. It may have been
        # started to work for that block, and be too late to be told that it has none.
        self._is_late = weakref.WeakKeyDictionary[threading.Thread, bool]()

    def all_open(self) -> list[Selection]:
        return list(self._open.copy().values())

    def current(self) -> Selection:
        """The one that the calling code runs under."""
        is_late = self._is_late.get(thread := threading.current_thread())
        self._is_late[thread] = False
        while True:  # another thread may open or close a block in between
            selections = self._open.copy()
            block = ownership.current(self._key, list(selections))
            if block is None and is_late:
                raise RuntimeError(ownership.ENDED)
            if block is None or block in selections:
                return BASE_MODEL if block is None else selections[block]

    def new_block(self) -> ownership.Block:
        return ownership.new_block(self._key)

    def open(self, block: ownership.Block, selection: Selection) -> None:
        block.has_adapters = bool(selection.adapters)
        block.older_threads = threading.enumerate() if block.has_adapters else ()
        self._is_late[block.owner.thread] = False
        self._open[block] = selection
        ownership.enter(block)

    def close(self, block: ownership.Block) -> Selection | None:
        if block.older_threads:
            for thread in set(threading.enumerate()).difference(block.older_threads):
                self._is_late.setdefault(thread, True)
        block.closed, block.older_threads = True, ()
        return self._open.pop(block, None)
