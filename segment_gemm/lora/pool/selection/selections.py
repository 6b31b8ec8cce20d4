"""The selections that open `use` blocks have made, and the one that captured graphs see."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segment_gemm.lora.model.targets import Target
from segment_gemm.lora.pool.slots.memory import on_host
from segment_gemm.lora.pool.slots.streams import GraphTable
from segment_gemm.scheduler.lora import MAX_NAMES

from . import ownership

TABLE_COLUMNS = 3
_GRAPHS_OVERLAP = (
    "a CUDA graph was captured with this pool, and a replay cannot tell whose selection to read, "
    "so pool.use blocks may nest but not overlap; take turns with a lock, or put both requests in "
    "one batch"
)


@dataclass(eq=False)
class Selection:
    """The adapters of one `use` block. The default is the base model."""

    names: int = 0  # how many were given
    uniform: bool = True  # they are all the same, and of the same strength
    tokens: int | None = None  # the sum of their lengths, if they have any
    adapters: dict[int, Any] = field(default_factory=dict)  # by slot
    active: frozenset[int] = frozenset()  # the rows of the rank table that they use
    affine: bool = False  # some adapter has gains or biases
    table: Tensor | None = None  # on the host, as `calls.TokenSlots` takes it
    before_forward: Callable[["Selection"], None] | None = None
    # By thread: a layer on images or audio that ran before the text was seen.
    encoded_early: dict[int, Target] = field(default_factory=dict)


BASE_MODEL = Selection()


def table_of(
    slots: Sequence[int],
    strengths: Sequence[float],
    lengths: Sequence[int] | None,
    device: torch.device,
) -> Tensor:
    if lengths is not None and len({*zip(slots, strengths, strict=True)}) == 1:
        slots, strengths, lengths = slots[:1], strengths[:1], None  # it then suits any layer
    table = np.zeros((1 + len(slots), TABLE_COLUMNS), np.int32)
    table[0, :2] = len(slots), lengths is not None
    table[1:, 0], table[1:, 1] = slots, np.array(strengths, np.float32).view(np.int32)
    if lengths is not None:
        table[1:, 2] = list(accumulate(lengths))
    return on_host(table.ravel().tolist(), torch.int32, device).view(table.shape)


class Selections:
    """The garbage collector can close a dropped generator's block at any point of any thread, even
    one that holds `lock`. So that is re-entrant, and `close` changes nothing that is iterated."""

    def __init__(self, device: torch.device) -> None:
        self.lock = threading.RLock()  # it guards the pool's adapters and slots too
        self.for_graphs = GraphTable((1 + MAX_NAMES, TABLE_COLUMNS), device)
        self._key = object()
        self._open: dict[ownership.Block, Selection] = {}  # oldest first
        self._shown: Selection | None = BASE_MODEL  # None while it is being changed

    def all_open(self) -> list[Selection]:
        return list(self._open.copy().values())

    def current(self) -> Selection:
        """The one that the calling code runs under."""
        if not self._open:
            return BASE_MODEL
        selections = self._open.copy()
        block = ownership.current(self._key, list(selections))
        return BASE_MODEL if block is None else selections.get(block, BASE_MODEL)

    def new_block(self) -> ownership.Block:
        block = ownership.new_block(self._key)
        if self.for_graphs.captured:
            self._refuse_overlap(block)
        return block

    def open(self, block: ownership.Block, selection: Selection) -> None:
        self._open[block] = selection
        ownership.enter(block)
        self._show_newest()

    def close(self, block: ownership.Block) -> None:
        with self.lock:
            block.closed = True
            self._open.pop(block, None)
            self._show_newest()

    def table_for_graphs(self) -> Tensor:
        """For a forward that is being captured."""
        if not self.for_graphs.captured:
            with self.lock:
                self._refuse_overlap(ownership.new_block(self._key))
                self.for_graphs.captured = True
        return self.for_graphs.values

    def _refuse_overlap(self, block: ownership.Block) -> None:
        if not ownership.nests(block, list(self._open.copy())):
            raise RuntimeError(_GRAPHS_OVERLAP)

    def _show_newest(self) -> None:
        # A call from the collector finds None here, and leaves the change to the one it
        # interrupted.
        while self._shown not in (None, newest := [BASE_MODEL, *self.all_open()][-1]):
            self._shown = None
            try:
                self.for_graphs.show(newest.table)
            finally:
                self._shown = newest
