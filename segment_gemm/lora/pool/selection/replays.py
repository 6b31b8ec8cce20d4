"""Gives each replay of a CUDA graph the selection of the code that asks for it.

A captured forward reads its selection from a table on the device. torch does not say which graph
is being captured, or when one is replayed, so two methods of `CUDAGraph` are wrapped when a pool is
first attached on a GPU. They change nothing for a graph that holds no pool's layers.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from segment_gemm.lora.pool.slots.memory import on_host
from segment_gemm.lora.pool.slots.streams import SlotOrder
from segment_gemm.runtime import devices
from segment_gemm.scheduler.lora import MAX_NAMES

from .selections import TABLE_COLUMNS, Selection, Selections

_READS = "_segment_gemm_reads"  # of a graph: each pool's `Replays`, with its `Captured`
_capture = threading.local()  # `graph` is the one that this thread last began to capture


@dataclass
class Captured:
    """What a graph holds of one pool's model."""

    batches: set[int] = field(default_factory=set)  # the numbers of rows
    inputs: list[Any] = field(default_factory=list)  # once freed, they could be another request's
    invariant: bool = field(default_factory=devices.is_batch_invariant)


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
            for replays, captured in vars(graph).get(_READS, {}).items():
                if captured.invariant != devices.invariant:
                    raise RuntimeError(
                        f"this CUDA graph was captured with set_batch_invariant"
                        f"({captured.invariant}), and keeps that mode's kernels; capture it again"
                    )
                stack.enter_context(replays.lock)
                replays.show(captured.batches)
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
        self._shown: tuple[weakref.ref[Selection], set[int]] | None = None
        self.lock = selections.lock
        self.is_superseded: Callable[[], bool] = lambda: False
        self._turns = SlotOrder(1, self._device)  # the table is read and written like a slot
        if self._device.type == "cuda":
            watch_graphs(torch.cuda.CUDAGraph)

    def keep(self, inputs: Iterable[Any]) -> None:
        """The model's own arguments, for as long as the graph that reads them."""
        self._captured().inputs += [each.detach() for each in inputs if isinstance(each, Tensor)]

    def table_for_capture(self, rows: int) -> Tensor:
        """For tokens in that many rows."""
        self._captured().batches.add(rows)
        return self._table

    def _captured(self) -> Captured:
        """Of the graph that this thread is capturing."""
        graph = _capture.graph() if hasattr(_capture, "graph") else None
        if graph is None:
            raise RuntimeError(
                "a model with a pool can be captured only by torch.cuda.CUDAGraph, on the thread "
                "that began the capture"
            )
        captured: Captured = vars(graph).setdefault(_READS, {}).setdefault(self, Captured())
        return captured

    def show(self, batches: set[int]) -> None:
        """Before a replay on the current stream. The caller holds the lock until that is queued."""
        if self.is_superseded():
            raise RuntimeError(
                "this CUDA graph was captured with a pool that has been detached, so it cannot "
                "run the adapters of the model's new pool; capture it again"
            )
        selection = self._selections.current()
        self._check(selection)
        if self._shown != (wanted := (weakref.ref(selection), batches.copy())):
            table, self._shown = self._fitted(selection, batches), None
            with self._turns.writing(0):
                if table is None:
                    self._table[0].fill_(-1)
                else:
                    self._table[: len(table)].copy_(table, non_blocking=True)
            self._shown = wanted
        self._turns.before_reading([0])
        self._order.before_reading(selection.adapters)

    def _fitted(self, selection: Selection, batches: set[int]) -> Tensor | None:
        """The table that gives row i name i, and the rows past the names no adapter."""
        table, names = selection.table if selection.adapters else None, selection.names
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
