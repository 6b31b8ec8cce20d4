"""The selections that open `use` blocks have made, and the one that captured graphs see."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from segment_gemm.lora.model.targets import Target

from . import ownership
from .streams import GraphTable, current_stream_id

MAX_NAMES = 2**16
_GRAPHS_OVERLAP = (
    "a CUDA graph was captured with this pool, and a replay cannot tell whose selection to read, "
    "so pool.use blocks may nest but not overlap; take turns with a lock, or put both requests in "
    "one batch"
)


@dataclass(eq=False)
class Selection:
    """The adapters of one `use` block. The default is the base model."""

    names: int = 0  # how many were given
    uniform: bool = True  # they are all the same
    adapters: dict[int, Any] = field(default_factory=dict)  # by slot
    active: frozenset[int] = frozenset()  # the rows of the rank table that they use
    affine: bool = False  # some adapter has gains or biases
    # On the host: the number of names, and then each name's slot.
    table: Tensor | None = None
    before_forward: Callable[["Selection"], None] | None = None
    # By thread: a layer on images or audio that ran before the text was seen.
    encoded_early: dict[int, Target] = field(default_factory=dict)
    _by_stream: dict[int, Tensor] = field(default_factory=dict)

    def table_on(self, device: torch.device) -> Tensor:
        """Each stream gets a copy of its own, so that none has to wait for another."""
        assert self.table is not None
        if (stream := current_stream_id(device)) not in self._by_stream:
            self._by_stream[stream] = self.table.to(device, non_blocking=True)
        return self._by_stream[stream]


BASE_MODEL = Selection()


class Selections:
    """The garbage collector can close a dropped generator's block at any point of any thread, even
    one that holds `lock`. So that is re-entrant, and `close` changes nothing that is iterated."""

    def __init__(self, table_size: int, device: torch.device) -> None:
        self.lock = threading.RLock()  # it guards the pool's adapters and slots too
        self.for_graphs = GraphTable(table_size, device)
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
