"""The pool: its named adapters, and the calls that load and select them."""

import bisect
import difflib
import threading
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor, nn

from segment_gemm.lora.model import sharding
from segment_gemm.lora.model import targets as targeting
from segment_gemm.lora.peft import files
from segment_gemm.lora.planning import MAX_SLOTS
from segment_gemm.runtime import checks

from . import attachment as attaching
from . import continuous
from .attachment import Attachment
from .loading import mixes
from .loading.loader import MAX_RANK
from .residency import Adapter, Scaled
from .selection import requests
from .selection.selections import Selection, table_of
from .slots.watch import Sums, Watch

_COMPARED_NAMES, _COMPARED_LENGTH = 64, 100  # to suggest a name in place of an unknown one


def attach(
    model: nn.Module,
    *,
    slots: int = 8,
    max_rank: int = 64,
    targets: str | Iterable[str] | None = None,
    max_head_bytes: int = 2**31,
    shards: Mapping[str, sharding.Declaration] | None = None,
    fuse: bool = True,
    max_saved_tokens: int = 64,
) -> "Pool":
    """Hooks a pool of LoRA adapters to `model`, and allocates all its slots.

    `targets` holds module names or the groups "linear" (the default), "experts", "embedding" and
    "head"; "all" is every group. Targeted heads also get room for a saved copy in every slot
    (PEFT's `modules_to_save`), unless that takes more than `max_head_bytes` in all. A targeted
    embedding gets room for `max_saved_tokens` replaced rows in every slot. An adapter that replaces
    more takes device memory of its own, which a CUDA graph captured earlier cannot read.

    Layers sharded by torch's or Transformers' tensor parallelism get slots for this rank's shard.
    `shards` describes hand-made ones: {module name: ("column" or "row", range held, total)}.

    With `fuse`, 16-bit and FP8 linear layers run as `lora.linear` on Hopper. Without it, the base
    product is always the layer's own, so rows with no adapter keep the base model's exact bits.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it should be a torch.nn.Module")
    slots = checks.count("slots", slots, 1, MAX_SLOTS)
    max_rank = checks.count("max_rank", max_rank, 1, MAX_RANK)
    max_head_bytes = checks.count("max_head_bytes", max_head_bytes, 0, 2**62)
    max_saved_tokens = checks.count("max_saved_tokens", max_saved_tokens, 1, 2**31)
    if any(map(attaching.has_layer, model.modules())):
        raise ValueError("the model already has a pool; use that one, or detach() it first")
    with torch.inference_mode(False):  # the slots are written later, in any mode
        every_target = targeting.find(model, sharding.declared(model, shards))
        selectors = targeting.names(targets)
        attachment = attaching.make(
            model, every_target, slots, max_rank, selectors, max_head_bytes, max_saved_tokens, fuse
        )
    return Pool(model, attachment, max_rank)


class Pool:
    """Named LoRA adapters for one model. Made by `attach`."""

    def __init__(self, model: nn.Module, attachment: Attachment, max_rank: int) -> None:
        self._model: Any = model
        self._attachment: Attachment | None = attachment
        self._max_rank = max_rank
        self._adapters: dict[str, Adapter] = {}
        self._lock = attachment.batch.selections.lock
        self._awaited: set[Adapter] = set()  # by any request of `generate_batch`
        residency, batch = attachment.residency, attachment.batch
        self._lent = continuous.Slots(
            total=attachment.memory.slots,
            lock=self._lock,
            turn=threading.RLock(),
            taken=residency.taken,
            hold=residency.hold,
            select=lambda rows, counts: batch.block(lambda: self._select(rows, counts)),
            current=lambda: batch.selection.entries,
            base=Scaled(None),
        )
        attachment.hooks += continuous.overrides(model, self._lent)
        attachment.keep_out_of_copies()

    def load(
        self,
        name: str,
        source: files.Location,
        *,
        config: Any = None,
        subfolder: str | None = None,
        revision: str | None = None,
        pin: bool = False,
        replace: bool = False,
    ) -> None:
        """Reads a PEFT adapter from a folder, a Hub id, or a state dict with its `config`.

        It takes a free slot, or waits in host memory until it is used. A failure raises
        ValueError and changes nothing.

        With `replace`, it takes the place and the pin of any adapter of that name. Work that is
        already queued, and `use` blocks that are already open, keep the old weights.
        """
        attached = self._attached("load")
        if not isinstance(name, str):
            raise TypeError(f"name is a {type(name).__name__}; it should be a string")
        self._check_new(name, replace)
        try:
            with _exact(attached), files.opened(source, config, subfolder, revision) as opened:
                (contents, host), alpha = attached.loader.read(opened), opened.config.alpha
                rank = max((contents.ranks[row] for row in contents.scales), default=0)
                adapter = Adapter(host, rank)
                if contents.from_base:
                    adapter.contents = contents.detached()
                    adapter.watch = Watch(list(contents.from_base), attached.memory.device)
        except (ValueError, OSError) as error:
            raise ValueError(f"cannot load adapter {name!r}: {error}") from error
        if alpha == 0 or (contents.scales and not any(contents.scales.values())):
            warnings.warn(
                f"adapter {name!r} has a lora_alpha of 0, so the factors that it scales change "
                "nothing; correct lora_alpha or alpha_pattern in its config",
                stacklevel=2,
            )
        with self._lock:
            self._attached("load")
            self._check_new(name, replace)
            old = self._adapters.get(name)
            adapter.pinned = pin or (old is not None and old.pinned)
            attached.residency.admit(adapter, old)
            host.staged.clear()
            self._adapters[name] = adapter

    def unload(self, name: str) -> None:
        """Forgets an adapter, pinned or not. Raises ValueError while it is in use."""
        with self._lock:
            residency, adapter = self._attached("unload").residency, self._named(name)
            if any(each.involves(adapter) for each in residency.in_use() | self._awaited):
                raise ValueError(f"adapter {name!r} is in use; unload it after the use block")
            residency.retire(self._adapters.pop(name))

    def pin(self, name: str) -> None:
        """Keeps an adapter in a slot until `unpin` or `unload`."""
        with self._lock:
            residency, adapter = self._attached("pin").residency, self._named(name)
            residency.bring_in([adapter])
            adapter.pinned = True

    def unpin(self, name: str) -> None:
        """Lets an adapter be evicted again."""
        with self._lock:
            self._attached("unpin")
            self._named(name).pinned = False

    def use(
        self, names: Sequence[requests.Entry], *, lengths: Sequence[int] | Tensor | None = None
    ) -> AbstractContextManager[None]:
        """Runs row i of every batch with adapter `names[i]`, or with none for None.

        An entry may also be {name: strength, ...}, which adds that multiple of each one's delta.
        `generate` gives a prompt's beams and return sequences its entry. With `lengths`, the batch
        is packed as [1, T] or [T, ...], and entry i has that many tokens.

        The selection belongs to the thread, task or generator that makes it. Others may overlap it.
        """
        entries = requests.strengths_of(names)
        counts = requests.lengths_of(lengths, len(entries))

        def select() -> Selection:
            selection = self._select(self._rows(entries), counts)
            self._attached("use").batch.prepare(selection)  # a layer may be called on its own
            return selection

        return self._attached("use").batch.block(select)

    def generate_batch(
        self, inputs: Sequence[Sequence[int]], names: Sequence[requests.Entry], **options: Any
    ) -> dict[str, Any]:
        """Transformers' `model.generate_batch(inputs, **options)`, with `names[i]` for prompt i.

        Entries are as in `use`, and may name more adapters than there are slots. Every request
        runs with the weights that its adapters had when the call began. Calls take turns.
        """
        self._attached("generate_batch")
        prompts = continuous.prompts_of(self._model, inputs)
        entries = requests.strengths_of(names) if prompts or names else []
        with self._lent.turn:
            try:
                with self._lock:
                    rows = self._rows(entries)
                    self._awaited = {row.adapter for row in rows if row.adapter}
                return continuous.generate(self._model, prompts, rows, self._lent, options)
            finally:
                self._awaited = set()

    def detach(self) -> None:
        """Removes the hooks, and frees the slots once no CUDA graph that reads them is left."""
        with self._lock:
            if self._attachment is None:
                return
            if self._awaited or any(each.names for each in self._attachment.batch.in_use()):
                raise ValueError("the pool is in use; detach it after the use block")
            for hook in self._attached("detach").hooks:
                hook.remove()
            self._attachment.batch.order.before_freeing()
            self._attachment.batch.replays.is_superseded = partial(attaching.has_layer, self._model)
            self._attachment = self._model = None
            del self._lent
            self._adapters.clear()

    def __contains__(self, name: object) -> bool:
        return name in self._adapters

    def __repr__(self) -> str:
        if self._attachment is None:
            return "LoRA pool, detached"
        memory, layers = self._attachment.memory, self._attachment.layers
        slots = self._attachment.residency.slots.copy()
        kinds = Counter(layer.target.path.rpartition(".")[2] or "the model" for layer in layers)
        lines = [
            f"LoRA pool on {memory.device}: {memory.slots} slots of rank {self._max_rank}, "
            f"{len(slots)} taken, {_size(memory.nbytes)}",
            f"{len(layers)} layers: " + ", ".join(f"{n} x {kind}" for kind, n in kinds.items()),
        ]
        table = [
            (
                repr(name),
                _place(adapter, slots.get(adapter)),
                adapter.rank,
                sum(not layer.rows.isdisjoint(adapter.host.rows) for layer in layers),
                _size(adapter.host.nbytes),
            )
            for name, adapter in list(self._adapters.items())
        ]
        if table:
            headers = ("adapter", "slot", "rank", "layers", "host memory")
            lines.append(tabulate(table, headers, disable_numparse=True))
        return "\n".join(lines)

    def _attached(self, action: str) -> Attachment:
        if self._attachment is None:
            raise ValueError(f"cannot {action}: the pool is detached; attach a new one")
        if self._attachment.batch.capturing():
            raise ValueError(
                f"pool.{action} cannot be captured in a CUDA graph; "
                "call it around the capture or the replay"
            )
        return self._attachment

    def _check_new(self, name: str, replace: bool) -> None:
        if name in self._adapters and not replace:
            raise ValueError(
                f"adapter {name!r} is already loaded; unload it first, or pass replace=True"
            )

    def _named(self, name: str) -> Adapter:
        if not isinstance(name, str):
            raise TypeError(f"an adapter's name is {name!r:.80}; it should be a string")
        if name not in self._adapters:
            near = _nearest(name, self._adapters)
            hint = f"the nearest names are {near}" if near else "the pool is empty"
            raise ValueError(
                f"no adapter {name!r:.200} is loaded; {hint}, and None is the base model"
            )
        return self._adapters[name]

    def _rows(self, entries: list[dict[str, float]]) -> list[Scaled]:
        self._attached("use")
        new_mixes: dict[Any, Adapter] = {}
        return [self._scaled(entry, new_mixes) for entry in entries]

    def _scaled(self, strengths: dict[str, float], new: dict[Any, Adapter]) -> Scaled:
        """One adapter for an entry of `use`. A mix that has no slot yet is added to `new`."""
        assert self._attachment is not None
        adapters = {name: self._named(name) for name in strengths}
        names = sorted(name for name, strength in strengths.items() if strength)
        parts = tuple(Scaled(adapters[name], strengths[name]) for name in names)
        if len(parts) == 1 and parts[0].strength == 1:
            return parts[0]
        for name in names:
            if adapters[name].watch or not adapters[name].host.rows <= self._attachment.factor_rows:
                raise ValueError(
                    f"adapter {name!r} uses DoRA or replaces weights or biases, so it has no delta "
                    "to scale or to mix; give it by name alone"
                )
        if not parts:
            return Scaled(None)
        if len(parts) == 1 and not adapters[names[0]].host.affine:  # no strength reaches a bias
            return parts[0]
        resident = self._attachment.residency.mixes
        if parts not in resident and parts not in new:
            new[parts] = self._mix(parts, names)
        return Scaled(resident.get(parts) or new[parts])

    def _mix(self, parts: tuple[Scaled, ...], names: list[str]) -> Adapter:
        attached = self._attached("use")
        hosts = [
            mixes.ScaledAdapter(part.adapter.host, part.strength) for part in parts if part.adapter
        ]
        try:
            with _exact(attached):
                contents = mixes.mixed(hosts, attached.factors, self._max_rank)
        except ValueError as error:
            raise ValueError(f"cannot mix the adapters {names}: {error}") from None
        return Adapter(attached.memory.pack(contents), max(contents.ranks.values()), parts=parts)

    def _select(self, rows: list[Scaled], lengths: list[int] | None) -> Selection:
        """Gives the rows' adapters slots. The caller holds the lock."""
        attached = self._attached("use")
        attached.residency.bring_in(list(dict.fromkeys(row.adapter for row in rows if row.adapter)))
        slots = [attached.residency.slots[each] if each else -1 for each, _ in rows]
        adapters = {slot: row.adapter for slot, row in zip(slots, rows, strict=True) if row.adapter}
        hosts = [adapter.host for adapter in adapters.values()]
        watched = any(adapter.watch for adapter in adapters.values())
        return Selection(
            names=len(slots),
            uniform=len(set(rows)) == 1,
            tokens=None if lengths is None else sum(lengths),
            entries=rows,
            adapters=adapters,
            active=frozenset().union(*(host.rows for host in hosts)),
            affine=watched or any(host.affine for host in hosts),
            table=table_of(slots, [row.strength for row in rows], lengths, attached.memory.device),
            before_forward=self._follow_base if watched else None,
        )

    def _follow_base(self, selection: Selection) -> None:
        """Computes adapters again whose base weights have changed."""
        attached = self._attachment
        assert attached is not None
        sums: Sums = {}
        for slot, adapter in selection.adapters.items():
            if adapter.watch is None:
                continue
            with self._lock, _exact(attached):
                if adapter.watch.has_changed(sums):
                    contents = adapter.contents
                    watch = Watch(list(contents.from_base), attached.memory.device)
                    for fill in contents.from_base.values():
                        fill(contents)
                    host = attached.memory.pack(contents)
                    attached.residency.write(slot, host)
                    adapter.host, adapter.watch = host, watch
                elif attached.batch.on_gpu:
                    # The host cannot know yet. Until it does, NaN is better than a stale result.
                    differ = adapter.watch.compare_values(sums)
                    attached.batch.order.before_reading([slot])
                    attached.memory.scales[:, slot].masked_fill_(differ, torch.nan)


@contextmanager
def _exact(attached: Attachment) -> Iterator[None]:
    """For computing an adapter's contents, whatever mode the caller is in."""
    with torch.no_grad(), torch.autocast(attached.memory.device.type, enabled=False):
        yield


def _nearest(name: str, names: Iterable[str]) -> list[str]:
    """Among many names, only its neighbours in sorted order are compared, to stay quick."""
    ordered = sorted(names)
    start = min(bisect.bisect(ordered, name) - _COMPARED_NAMES // 2, len(ordered) - _COMPARED_NAMES)
    some = [each[:_COMPARED_LENGTH] for each in ordered[max(start, 0) :][:_COMPARED_NAMES]]
    return difflib.get_close_matches(name[:_COMPARED_LENGTH], some, n=8, cutoff=0)


def _place(adapter: Adapter, slot: int | None) -> str:
    if slot is None:
        return "host"
    return f"{slot}, pinned" if adapter.pinned else str(slot)


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB" if nbytes >= 2**20 else f"{nbytes / 2**10:.1f} KiB"
