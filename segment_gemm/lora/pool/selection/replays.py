"""Gives each replay of a CUDA graph the selection of the code that asks for it.

A captured forward reads its selection from a table on the device. torch does not say which graph
is being captured, or when one is replayed, so two methods of `CUDAGraph` are wrapped when a pool is
first attached on a GPU. They change nothing for a graph that holds no pool's layers.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from segment_gemm.lora.pool.slots.memory import on_host
from segment_gemm.lora.pool.slots.streams import SlotOrder
from segment_gemm.scheduler.lora import MAX_NAMES

from .selections import TABLE_COLUMNS, Selection, Selections

_READS = "_segment_gemm_reads"  # of a graph: each pool's `Replays`, with the batches' sizes
_capture = threading.local()  # `graph` is the one that this thread last began to capture


@functools.cache
def watch_graphs(kind: Any) -> None:
    begin, replay = kind.capture_begin, kind.replay

    @functools.wraps(begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        begin(graph, *args, **kwargs)
        vars(graph).pop(_READS, None)
        _capture.graph = weakref.ref(graph)

    @functools.wraps(replay)
    def replay_with_selections(graph: Any) -> None:
        with ExitStack() as stack:
            for replays, batches in vars(graph).get(_READS, {}).items():
                stack.enter_context(replays.shown(batches))
            replay(graph)

    kind.capture_begin, kind.replay = capture_begin, replay_with_selections


class Replays:
    """One pool's table. A graph holds this, and through it all the memory that the graph reads."""

    def __init__(
        self, selections: Selections, order: SlotOrder, check: Callable[[Selection], None]
    ) -> None:
        self._selections, self._order, self._check = selections, order, check
        self._device = order.device
        shape = 1 + MAX_NAMES, TABLE_COLUMNS
        self._table = torch.full(shape, -1, dtype=torch.int32, device=self._device)  # no names
        self._header = self._table[0]
        self.is_superseded: Callable[[], bool] = lambda: False
        self._turns = SlotOrder(1, self._device)  # the table is one slot, which each replay writes
        if self._device.type == "cuda":
            watch_graphs(torch.cuda.CUDAGraph)

    def table_for_capture(self, rows: int) -> Tensor:
        """For tokens in that many rows, in the graph that this thread is capturing."""
        graph = _capture.graph() if hasattr(_capture, "graph") else None
        if graph is None:
            raise RuntimeError(
                "a model with a pool can be captured only by torch.cuda.CUDAGraph, on the thread "
                "that began the capture"
            )
        vars(graph).setdefault(_READS, {}).setdefault(self, set()).add(rows)
        return self._table

    @contextmanager
    def shown(self, batches: set[int]) -> Iterator[None]:
        """Around a replay on the current stream. Replays on other streams take turns with it."""
        if self.is_superseded():
            raise RuntimeError(
                "this CUDA graph was captured with a pool that has been detached, so it cannot "
                "run the adapters of the model's new pool; capture it again"
            )
        with self._selections.lock:
            selection = self._selections.current()
            self._check(selection)
            table = self._fitted(selection, batches) if selection.adapters else None
            self._order.before_reading(selection.adapters)
            with self._turns.writing(0):
                try:
                    if table is not None:
                        self._table[: len(table)].copy_(table, non_blocking=True)
                    yield
                finally:
                    if table is not None:
                        self._header.fill_(-1)

    def _fitted(self, selection: Selection, batches: set[int]) -> Tensor | None:
        """The table that gives row i name i, and the rows past the names no adapter."""
        table, names = selection.table, selection.names
        if table is None or selection.tokens is not None or all(map(selection.fits, batches)):
            return table
        if names > max(batches):
            raise ValueError(
                f"the graph has {max(batches)} rows, but pool.use was given {names} names; it "
                "should get one name per row, or lengths= for a packed batch"
            )
        # The kernel gives each name several rows if their number divides the rows.
        padded = names
        while any(rows > padded and rows % padded == 0 for rows in batches):
            padded += 1
        values = [padded, *table.flatten().tolist()[1:], *(-1, 0, 0) * (padded - names)]
        return on_host(values, torch.int32, self._device).view(-1, TABLE_COLUMNS)
