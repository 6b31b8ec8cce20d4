"""Orders the pool's device memory between CUDA streams, with events and no host sync."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor


def current_stream_id(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else 0


@dataclass
class _Slot:
    written: torch.cuda.Event
    readers: dict[int, torch.cuda.Stream] = field(default_factory=dict)  # since then, by id


class SlotOrder:
    """A slot is read only after it was written, and written only after its readers are done."""

    def __init__(self, slots: int, device: torch.device) -> None:
        """Make it on the stream that allocates the slots' memory."""
        self._device = device
        self._slots: list[_Slot] = []
        if device.type == "cuda":
            self._allocator = torch.cuda.current_stream(device)
            # To wait for that stream as a reader is also to wait for the memory to be zeroed.
            readers, now = (
                {current_stream_id(device): self._allocator},
                self._allocator.record_event(),
            )
            self._slots = [_Slot(now, dict(readers)) for _ in range(slots)]

    def before_reading(self, slots: Iterable[int]) -> None:
        """For work that is about to be queued on the current stream."""
        if self._slots:
            stream_id = current_stream_id(self._device)
            for slot in (self._slots[each] for each in slots):
                if stream_id not in slot.readers:
                    stream = torch.cuda.current_stream(self._device)
                    stream.wait_event(slot.written)
                    slot.readers[stream_id] = stream

    @contextmanager
    def writing(self, slot: int) -> Iterator[None]:
        if not self._slots:
            yield
            return
        stream = torch.cuda.current_stream(self._device)
        self._wait(stream, self._slots[slot])
        try:
            yield
        finally:
            self._slots[slot] = _Slot(stream.record_event())

    def before_freeing(self) -> None:
        """torch reuses freed memory at once on the stream that allocated it."""
        for slot in self._slots:
            self._wait(self._allocator, slot)

    @staticmethod
    def _wait(stream: torch.cuda.Stream, slot: _Slot) -> None:
        stream.wait_event(slot.written)
        for reader in list(slot.readers.values()):
            if reader != stream:
                stream.wait_stream(reader)


class GraphTable:
    """The one selection that captured graphs read. With none, it has -1 names.

    It is written on a stream of its own, so that writes land in the order in which they were made.
    Until a graph has been captured nothing reads it, and no other stream has to wait for it.
    """

    def __init__(self, shape: tuple[int, int], device: torch.device) -> None:
        self.values = torch.full(shape, -1, dtype=torch.int32, device=device)
        self.captured = False
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(device))
            self.values.record_stream(self._stream)

    def show(self, table: Tensor | None) -> None:
        """After the replays queued on the current stream, and before those still to come."""
        if self._stream is None:
            return self._write(table)
        caller = torch.cuda.current_stream(self.values.device)
        ordered = self.captured and not torch.cuda.is_current_stream_capturing()
        if ordered:
            self._stream.wait_stream(caller)
        with torch.cuda.stream(self._stream):
            self._write(table)
        if ordered:
            caller.wait_stream(self._stream)

    def _write(self, table: Tensor | None) -> None:
        if table is None:
            self.values[0].fill_(-1)
        else:
            self.values[: len(table)].copy_(table, non_blocking=True)
