"""Orders the pool's device memory between CUDA streams, with events and no host sync."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from segment_gemm.runtime import torch_compat


def current_stream_id(device: torch.device) -> int:
    return torch_compat.raw_stream(device.index) if device.type == "cuda" else 0


@dataclass
class _Slot:
    written: torch.cuda.Event
    readers: dict[int, torch.cuda.Stream] = field(default_factory=dict)  # since then, by id


class SlotOrder:
    """A slot is read only after it was written, and written only after its readers are done."""

    def __init__(self, slots: int, device: torch.device) -> None:
        """Make it on the stream that allocates the slots' memory."""
        self.device = device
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
            stream_id = current_stream_id(self.device)
            for slot in (self._slots[each] for each in slots):
                if stream_id not in slot.readers:
                    stream = torch.cuda.current_stream(self.device)
                    stream.wait_event(slot.written)
                    slot.readers[stream_id] = stream

    @contextmanager
    def writing(self, slot: int) -> Iterator[None]:
        if not self._slots:
            yield
            return
        stream = torch.cuda.current_stream(self.device)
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
