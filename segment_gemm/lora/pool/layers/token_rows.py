"""Where adapters keep the rows of an embedding that they replace.

A few rows fit in the adapter's slot. More get a table, which is on the device for as long as the
adapter is loaded.
"""

import itertools
import threading
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from segment_gemm.lora.model.targets import Target
from segment_gemm.lora.pool.selection.selections import Selection
from segment_gemm.lora.pool.slots.memory import Contents, Memory, check_finite


class Rows(NamedTuple):
    ids: Tensor  # of the tokens, rising, on the host
    values: Tensor  # [tokens, width]


class Table(NamedTuple):
    number: int  # what the rank table holds for a slot whose adapter has this table
    index: Tensor  # type: ignore[assignment]  # as `_index` makes it
    values: Tensor


@dataclass(eq=False)
class _Lease:
    """The table is an adapter's for as long as this lives."""

    table: Table


class TokenRows:
    """Those of one layer."""

    def __init__(
        self, target: Target, dtype: torch.dtype, memory: Memory, count: int, width: int
    ) -> None:
        self.slot_row, self.table_row = memory.reserve_row(), memory.reserve_row()
        self.rows = frozenset([self.slot_row, self.table_row])
        self._index_cell = memory.reserve((2, count), torch.int64)
        self._values_cell = memory.reserve((count, width), dtype)
        self._count, self._width, self._path = count, width, target.path
        self._tables = _Tables(memory.device)

    def bind(self, memory: Memory) -> None:
        self.ids, self.places = self._index_cell.tensor.unbind(1)  # each is [slots, count]
        self.values = self._values_cell.tensor
        self.slot_ranks, self.numbers = memory.ranks[self.slot_row], memory.ranks[self.table_row]

    def adapted(self) -> Tensor:
        return (self.slot_ranks > 0) | (self.numbers > 0)

    def fill(self, contents: Contents, rows: Rows) -> None:
        if len(rows.ids) <= self._count:
            contents.matrices[self._index_cell] = _index(rows.ids, self._count)
            contents.matrices[self._values_cell] = rows.values
            contents.ranks[self.slot_row] = self._width
            return
        check_finite([rows.values])
        what = f"it replaces {len(rows.ids)} rows of {self._path}, where a slot holds {self._count}"
        try:
            lease = self._tables.lease(rows)
        except torch.OutOfMemoryError:
            raise ValueError(f"{what}, and the GPU has no memory left for them") from None
        if lease is None:
            raise ValueError(
                f"{what}, and the CUDA graphs captured so far could not read any more; attach with "
                f"max_saved_tokens={len(rows.ids)}, or load it before the first capture"
            )
        contents.leases[self.table_row] = lease
        contents.ranks[self.table_row] = lease.table.number

    def tables(self, selection: Selection, capturing: bool) -> list[Table]:
        """Those that a forward on the current stream has to read."""
        if capturing:
            return self._tables.for_graphs()
        leases = (each.host.leases.get(self.table_row) for each in selection.adapters.values())
        tables = [lease.table for lease in leases if lease is not None]
        for tensor in (tensor for table in tables for tensor in (table.index, table.values)):
            if tensor.is_cuda:  # the adapter may be unloaded while this work is queued
                tensor.record_stream(torch.cuda.current_stream(tensor.device))
        return tables


class _Tables:
    """A table is freed with its adapter, until a graph is captured.

    A graph reads the tables that exist by then. So those stay, for one adapter after another, and
    no more are made.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._lock, self._numbers = device, threading.Lock(), itertools.count(1)
        self._leases = weakref.WeakValueDictionary[int, _Lease]()  # by the table's number
        self._in_graphs: list[Table] | None = None

    def for_graphs(self) -> list[Table]:
        with self._lock:
            if self._in_graphs is None:
                self._in_graphs = [lease.table for lease in self._leases.values()]
            return self._in_graphs

    def lease(self, rows: Rows) -> _Lease | None:
        with self._lock:
            if (table := self._free_table(rows.values)) is None:
                return None
            lease = self._leases[table.number] = _Lease(table)
        self._wait()  # for replays that read its last adapter
        table.index.copy_(_index(rows.ids, len(table.values)))
        table.values[: len(rows.ids)] = rows.values
        self._wait()  # so that any stream may read it
        return lease

    def _free_table(self, values: Tensor) -> Table | None:
        if self._in_graphs is not None:
            free = (table for table in self._in_graphs if table.number not in self._leases)
            fitting = (table for table in free if len(table.values) >= len(values))
            return min(fitting, key=lambda table: len(table.values), default=None)
        with torch.inference_mode(False):  # it may be written again, in any mode
            index = torch.empty(2, len(values), dtype=torch.int64, device=self._device)
            room = torch.empty(values.shape, dtype=values.dtype, device=self._device)
        return Table(next(self._numbers), index, room)

    def _wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


def _index(ids: Tensor, count: int) -> Tensor:
    """[2, count]: token ids, and the place of each one's row. The last is repeated to fill it."""
    places = torch.arange(count, device="cpu").clamp(max=len(ids) - 1)
    return torch.stack([ids[places], places])
