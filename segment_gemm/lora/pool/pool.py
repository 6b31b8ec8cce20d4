"""The pool: named adapters, the slots that they take turns in, and the hooks on a model."""

import difflib
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from tabulate import tabulate
from torch import nn

from segment_gemm.lora.model import sharding
from segment_gemm.lora.model import targets as targeting
from segment_gemm.lora.model.patches import ForwardPatch
from segment_gemm.lora.peft import files
from segment_gemm.lora.planning import MAX_SLOTS
from segment_gemm.runtime import checks

from .batch import MAX_NAMES, Batch
from .experts import Experts, Router
from .layers import Embedding, Family, FusedForward, Head, Layer, Linear, can_fuse, families
from .loader import MAX_RANK, Loader
from .memory import HostAdapter, Memory

_RANK_MULTIPLE = 8  # rows of B start 16 bytes apart


@dataclass(eq=False)
class _Adapter:
    host: HostAdapter
    rank: int
    slot: int | None = None
    pinned: bool = False


@dataclass(eq=False)
class _Use:
    """One open `use` block."""

    rows: list[_Adapter | None]
    thread: int


@dataclass
class _Attachment:
    """All that `detach` lets go of."""

    memory: Memory
    batch: Batch
    layers: list[Layer]
    loader: Loader
    hooks: list[Any]  # each has remove()


def attach(
    model: nn.Module,
    *,
    slots: int = 8,
    max_rank: int = 64,
    targets: str | Iterable[str] | None = None,
    max_head_bytes: int = 2**31,
    shards: Mapping[str, sharding.Declaration] | None = None,
    fuse: bool = True,
) -> "Pool":
    """Hooks a pool of LoRA adapters to `model`, and allocates all its slots.

    `targets` holds module names or the groups "linear" (the default), "experts", "embedding" and
    "head"; "all" is every group. Targeted heads also get room for a saved copy in every slot
    (PEFT's `modules_to_save`), unless that takes more than `max_head_bytes` in all.

    Layers sharded by torch's or Transformers' tensor parallelism get slots for this rank's shard.
    `shards` describes hand-made ones: {module name: ("column" or "row", range held, total)}.

    With `fuse`, plain linear layers run as `lora.linear` where that is faster. Without it, the base
    product is always torch's, so rows with no adapter keep the base model's exact bits.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it should be a torch.nn.Module")
    slots = checks.count("slots", slots, 1, MAX_SLOTS)
    max_rank = checks.count("max_rank", max_rank, 1, MAX_RANK)
    max_head_bytes = checks.count("max_head_bytes", max_head_bytes, 0, 2**62)
    if any(map(_has_layer, model.modules())):
        raise ValueError("the model already has a pool; use that one, or detach() it first")
    with torch.inference_mode(False):  # the slots are written later, in any mode
        every_target = targeting.find(model, sharding.declared(model, shards))
        attachment = _attach(
            model, every_target, slots, max_rank, targeting.names(targets), max_head_bytes, fuse
        )
    return Pool(attachment, max_rank)


def _has_layer(module: nn.Module) -> bool:
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values(), module.forward)
    return any(isinstance(getattr(hook, "__self__", hook), Layer | ForwardPatch) for hook in hooks)


def _attach(
    model: nn.Module,
    every_target: list[targeting.Target],
    slots: int,
    max_rank: int,
    targets: list[str],
    max_head_bytes: int,
    fuse: bool,
) -> _Attachment:
    chosen = targeting.select(every_target, targets)
    device = targeting.device_of(model, chosen)
    dtypes = {target.path: targeting.dtype_of(model, target) for target in chosen}
    heads = {
        target.path: slots * target.inputs * target.outputs * dtypes[target.path].itemsize
        for target in chosen
        if target.replaceable and any(t != "linear" and targeting.picks(t, target) for t in targets)
    }
    head_bytes = sum(heads.values())
    heads_fit = head_bytes <= max_head_bytes

    memory = Memory(slots, device)
    batch = Batch(slots, device, targeting.placeholder_tokens(model))
    rank = -(-max_rank // _RANK_MULTIPLE) * _RANK_MULTIPLE

    def make(target: targeting.Target) -> Layer:
        if target.experts is not None:
            part = Experts if target.module is target.experts else Router
            return part(target, dtypes[target.path], memory, batch, rank)
        if isinstance(target.module, nn.Embedding):
            return Embedding(target, dtypes[target.path], memory, batch, rank)
        kind = Head if heads_fit and target.path in heads else Linear
        return kind(target, dtypes[target.path], memory, batch, rank)

    groups = [[make(target) for target in group] for group in families(chosen, dtypes)]
    layers: list[Layer] = [layer for group in groups for layer in group]
    memory.allocate()
    for layer in layers:
        layer.bind(memory)
    for group in groups:
        if len(members := [layer for layer in group if isinstance(layer, Linear)]) > 1:
            family = Family(members, memory)
            for member in members:
                member.family = family

    loader = Loader(
        model, every_target, layers, targets, max_rank, None if heads_fit else head_bytes
    )
    hooks = [FusedForward(layer) if fuse and can_fuse(layer) else layer.hook() for layer in layers]
    for module in targeting.entries(model):
        hooks.append(module.register_forward_pre_hook(batch.enter, with_kwargs=True))
        hooks.append(module.register_forward_hook(batch.leave, always_call=True))
    return _Attachment(memory, batch, layers, loader, hooks)


class Pool:
    """Named LoRA adapters for one model. Made by `attach`."""

    def __init__(self, attachment: _Attachment, max_rank: int) -> None:
        self._attachment: _Attachment | None = attachment
        self._max_rank = max_rank
        self._adapters: dict[str, _Adapter] = {}
        self._resident: OrderedDict[_Adapter, None] = OrderedDict()  # least recently used first
        self._free = list(reversed(range(attachment.memory.slots)))
        self._uses: list[_Use] = []
        self._lock = threading.Lock()

    def load(
        self,
        name: str,
        source: files.Location,
        *,
        config: Any = None,
        subfolder: str | None = None,
        revision: str | None = None,
        pin: bool = False,
    ) -> None:
        """Reads a PEFT adapter from a folder, a Hub id, or a state dict with its `config`.

        It takes a free slot, or waits in host memory until it is used. A failure raises
        ValueError and changes nothing.
        """
        attached = self._attached("load")
        if not isinstance(name, str):
            raise TypeError(f"name is a {type(name).__name__}; it should be a string")
        self._check_new(name)
        try:
            with (
                torch.no_grad(),
                torch.autocast(attached.memory.device.type, enabled=False),
                files.opened(source, config, subfolder, revision) as opened,
            ):
                contents = attached.loader.read(opened)
                host = attached.memory.pack(contents)
        except (ValueError, OSError) as error:
            raise ValueError(f"cannot load adapter {name!r}: {error}") from error
        adapter = _Adapter(host, max((contents.ranks[row] for row in contents.scales), default=0))
        with self._lock:
            self._attached("load")
            self._check_new(name)
            if pin or self._free:
                self._bring_in([adapter])
            adapter.pinned = pin
            self._adapters[name] = adapter

    def unload(self, name: str) -> None:
        """Forgets an adapter, pinned or not. Raises ValueError while it is in use."""
        with self._lock:
            self._attached("unload")
            adapter = self._named(name)
            if adapter in self._in_use():
                raise ValueError(f"adapter {name!r} is in use; unload it after the use block")
            self._evict(adapter)
            del self._adapters[name]

    def pin(self, name: str) -> None:
        """Keeps an adapter in a slot until `unpin` or `unload`."""
        with self._lock:
            self._attached("pin")
            adapter = self._named(name)
            self._bring_in([adapter])
            adapter.pinned = True

    def unpin(self, name: str) -> None:
        """Lets an adapter be evicted again."""
        with self._lock:
            self._attached("unpin")
            self._named(name).pinned = False

    @contextmanager
    def use(self, names: Sequence[str | None]) -> Iterator[None]:
        """Runs row i of every batch with adapter `names[i]`, or with none for None.

        A batch with k times as many rows, as with beams, uses each name for k rows in turn.
        """
        if isinstance(names, str | bytes | set | frozenset | dict) or not hasattr(names, "__len__"):
            raise TypeError(
                f"names is a {type(names).__name__}; it should be a list with one name per row"
            )
        checks.count("the number of names", len(names), 1, MAX_NAMES)
        with self._lock:
            attached = self._attached("use")
            rows = [None if name is None else self._named(name) for name in names]
            use = _Use(rows, threading.get_ident())
            if self._uses and self._uses[-1].thread != use.thread:
                raise RuntimeError(
                    "another thread is inside pool.use, and a model has one selection at a time; "
                    "take turns with a lock, or put both requests in one batch"
                )
            self._bring_in([adapter for adapter in dict.fromkeys(rows) if adapter is not None])
            self._uses.append(use)
        try:
            self._select(attached)
            yield
        finally:
            with self._lock:
                self._uses.remove(use)
                self._select(attached)

    def detach(self) -> None:
        """Removes the hooks and frees the slots. Graphs captured with the pool must not be run."""
        with self._lock:
            if self._attachment is None:
                return
            if self._uses:
                raise ValueError("the pool is in use; detach it after the use block")
            for hook in self._attached("detach").hooks:
                hook.remove()
            self._attachment = None
            self._adapters.clear()
            self._resident.clear()

    def __contains__(self, name: object) -> bool:
        return name in self._adapters

    def __repr__(self) -> str:
        if self._attachment is None:
            return "LoRA pool, detached"
        memory, layers = self._attachment.memory, self._attachment.layers
        kinds = Counter(layer.target.path.rpartition(".")[2] or "the model" for layer in layers)
        lines = [
            f"LoRA pool on {memory.device}: {memory.slots} slots of rank {self._max_rank}, "
            f"{len(self._resident)} taken, {_size(memory.nbytes)}",
            f"{len(layers)} layers: " + ", ".join(f"{n} x {kind}" for kind, n in kinds.items()),
        ]
        table = [
            (
                repr(name),
                _place(adapter),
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

    def _attached(self, action: str) -> _Attachment:
        if self._attachment is None:
            raise ValueError(f"cannot {action}: the pool is detached; attach a new one")
        if self._attachment.batch.capturing():
            raise ValueError(
                f"pool.{action} cannot be captured in a CUDA graph; "
                "call it around the capture or the replay"
            )
        return self._attachment

    def _check_new(self, name: str) -> None:
        if name in self._adapters:
            raise ValueError(f"adapter {name!r} is already loaded; unload it first")

    def _named(self, name: str) -> _Adapter:
        if not isinstance(name, str):
            raise TypeError(f"an adapter's name is {name!r:.80}; it should be a string")
        if name not in self._adapters:
            near = difflib.get_close_matches(name, self._adapters, n=8, cutoff=0)
            hint = f"the nearest names are {near}" if near else "the pool is empty"
            raise ValueError(f"no adapter {name!r} is loaded; {hint}, and None is the base model")
        return self._adapters[name]

    def _in_use(self) -> set[_Adapter]:
        return {adapter for use in self._uses for adapter in use.rows if adapter is not None}

    def _bring_in(self, wanted: Sequence[_Adapter]) -> None:
        """Gives each a slot, or raises before any slot changes."""
        assert self._attachment is not None
        memory = self._attachment.memory
        held = self._in_use().union(a for a in self._resident if a.pinned).difference(wanted)
        if len(wanted) + len(held) > memory.slots:
            others = f", and {len(held)} more are pinned or in use" if held else ""
            raise ValueError(
                f"{len(wanted)} adapters need a slot at once{others}, but the pool has "
                f"{memory.slots} slots; split the batch, unpin adapters, or attach with "
                f"slots={len(wanted) + len(held)}"
            )
        held.update(wanted)
        for adapter in wanted:
            if adapter.slot is None:
                if not self._free:
                    self._evict(next(other for other in self._resident if other not in held))
                memory.write(self._free[-1], adapter.host)
                adapter.slot = self._free.pop()
                self._resident[adapter] = None
            self._resident.move_to_end(adapter)

    def _evict(self, adapter: _Adapter) -> None:
        assert self._attachment is not None
        if adapter.slot is not None:
            self._attachment.memory.clear(adapter.slot)
            self._free.append(adapter.slot)
            adapter.slot = None
            del self._resident[adapter]

    def _select(self, attached: _Attachment) -> None:
        """Shows the layers the innermost open `use`."""
        rows = self._uses[-1].rows if self._uses else []
        slots = [
            -1 if adapter is None or adapter.slot is None else adapter.slot for adapter in rows
        ]
        hosts = {a.slot: a.host for a in set(rows) if a is not None and a.slot is not None}
        active = frozenset().union(*(host.rows for host in hosts.values()))
        affine = any(bank.affine for host in hosts.values() for bank, _, _ in host.stacks)
        attached.batch.select(slots, active, affine)
        attached.memory.show(hosts)


def _place(adapter: _Adapter) -> str:
    if adapter.slot is None:
        return "host"
    return f"{adapter.slot}, pinned" if adapter.pinned else str(adapter.slot)


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB" if nbytes >= 2**20 else f"{nbytes / 2**10:.1f} KiB"
