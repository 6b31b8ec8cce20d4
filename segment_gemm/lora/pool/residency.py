"""Which adapters are in the slots: they come in when needed, and the least recently used leave."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .selection.batch import Batch
from .slots.memory import Contents, HostAdapter, Memory
from .slots.watch import Watch


@dataclass(eq=False)
class Adapter:
    host: HostAdapter
    rank: int
    slot: int | None = None
    pinned: bool = False
    # Only for an adapter that was computed from the base weights, to do so again if they change.
    contents: Contents | None = None
    watch: Watch | None = None
    parts: "tuple[Scaled, ...]" = ()  # only for a mix

    def involves(self, other: "Adapter") -> bool:
        return other is self or any(part.adapter is other for part in self.parts)


class Scaled(NamedTuple):
    adapter: Adapter | None  # None is the base model
    strength: float = 1.0


class Residency:
    """The caller holds the pool's lock."""

    def __init__(self, memory: Memory, batch: Batch) -> None:
        self._memory, self._batch = memory, batch
        self.mixes: dict[tuple[Scaled, ...], Adapter] = {}  # those that have a slot
        self._resident: OrderedDict[Adapter, None] = OrderedDict()  # least recently used first
        self._free = list(reversed(range(memory.slots)))
        self._retired: set[Adapter] = set()  # out of date, but their slots may still be in use
        self._held: set[Adapter] = set()  # by the latest step of `generate_batch`

    @property
    def count(self) -> int:
        return len(self._resident)

    def in_use(self) -> set[Adapter]:
        return self._selected() | self._held

    def taken(self) -> set[Adapter]:
        """The adapters whose slots `hold` cannot have."""
        return self._selected().union(each for each in self._resident if each.pinned)

    def hold(self, adapters: list[Adapter]) -> None:
        """Keeps these in slots outside any block, in place of those that it last kept."""
        self._held = set(adapters)
        self.bring_in(adapters)

    def admit(self, adapter: Adapter, replaced: Adapter | None) -> None:
        """Gives a new adapter a slot if one is free, or if it is pinned."""
        self._free_retired()
        if replaced is not None and replaced not in self.in_use():
            self._evict(replaced)  # if it was pinned there is now a slot, so nothing is refused
        if adapter.pinned or self._free:
            self.bring_in([adapter])
        if replaced is not None:
            self.retire(replaced)

    def retire(self, adapter: Adapter) -> None:
        """It has lost its name. Its slot, and those of its mixes, are freed once out of use."""
        adapter.pinned = False
        stale = [parts for parts, mix in self.mixes.items() if mix.involves(adapter)]
        self._retired.update([adapter, *map(self.mixes.pop, stale)])
        self._free_retired()

    def bring_in(self, wanted: Sequence[Adapter]) -> None:
        """Gives each a slot, or raises before any slot changes."""
        self._free_retired()
        held, slots = (self.taken() | self._held).difference(wanted), self._memory.slots
        if len(wanted) + len(held) > slots:
            others = f", and {len(held)} more are pinned or in use" if held else ""
            raise ValueError(
                f"{len(wanted)} adapters need a slot at once{others}, but the pool has {slots} "
                "slots; split the batch, unpin adapters, or attach with "
                f"slots={len(wanted) + len(held)}"
            )
        held.update(wanted)
        for adapter in wanted:
            if adapter.slot is None:
                if not self._free:
                    self._evict(next(other for other in self._resident if other not in held))
                self.write(self._free[-1], adapter)
                adapter.slot = self._free.pop()
                self._resident[adapter] = None
                if adapter.parts:
                    self.mixes[adapter.parts] = adapter
            self._resident.move_to_end(adapter)

    def write(self, slot: int, adapter: Adapter) -> None:
        with self._batch.order.writing(slot):
            self._memory.write(slot, adapter.host)

    def _selected(self) -> set[Adapter]:
        selections = self._batch.in_use()
        return {adapter for selection in selections for adapter in selection.adapters.values()}

    def _free_retired(self) -> None:
        if self._retired:
            for adapter in self._retired - self.in_use():
                self._evict(adapter)
                self._retired.remove(adapter)

    def _evict(self, adapter: Adapter) -> None:
        """No selection names its slot any more, so the memory can stay as it is."""
        if adapter.slot is not None:
            self._free.append(adapter.slot)
            adapter.slot = None
            del self._resident[adapter]
            self.mixes.pop(adapter.parts, None)
