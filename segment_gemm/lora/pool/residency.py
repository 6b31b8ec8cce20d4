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
    """The caller holds the pool's lock. One table says who has which slot, and an adapter enters it
    only once its slot is written, so an interrupt at any point leaves it true."""

    def __init__(self, memory: Memory, batch: Batch) -> None:
        self._memory, self._batch = memory, batch
        self.mixes: dict[tuple[Scaled, ...], Adapter] = {}  # those that have a slot
        self.slots: OrderedDict[Adapter, int] = OrderedDict()  # least recently used first
        self._retired: set[Adapter] = set()  # out of date, but their slots may still be in use
        self._held: set[Adapter] = set()  # by the latest step of `generate_batch`

    def in_use(self) -> set[Adapter]:
        return self._selected() | self._held

    def taken(self) -> set[Adapter]:
        """The adapters whose slots `hold` cannot have."""
        return self._selected().union(each for each in self.slots if each.pinned)

    def hold(self, adapters: list[Adapter]) -> None:
        """Keeps these in slots outside any block, in place of those that it last kept."""
        self._held = set(adapters)
        self.bring_in(adapters)

    def admit(self, adapter: Adapter, replaced: Adapter | None) -> None:
        """Gives a new adapter a slot if one is free, or if it is pinned."""
        self._free_retired()
        if replaced is not None and replaced not in self.in_use():
            self._evict(replaced)  # if it was pinned there is now a slot, so nothing is refused
        if adapter.pinned or len(self.slots) < self._memory.slots:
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
            if adapter not in self.slots:
                if len(self.slots) == slots:
                    self._evict(next(other for other in self.slots if other not in held))
                slot = min(set(range(slots)).difference(self.slots.values()))
                self.write(slot, adapter.host)
                self.slots[adapter] = slot
                if adapter.parts:
                    self.mixes[adapter.parts] = adapter
            self.slots.move_to_end(adapter)

    def write(self, slot: int, host: HostAdapter) -> None:
        with self._batch.order.writing(slot):
            self._memory.write(slot, host)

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
        if self.slots.pop(adapter, None) is not None:
            self.mixes.pop(adapter.parts, None)
