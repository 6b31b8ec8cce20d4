"""Gives a model's layers their slots, and hooks them."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

from torch import nn

from segment_gemm.lora.model import targets as targeting
from segment_gemm.lora.model.patches import ForwardPatch, Override, PlainCopies, Unchanged, wrap
from segment_gemm.scheduler.tiles import ceil_div

from .layers import compiled
from .layers.embeddings import Embedding, OutputEmbedding, SavedOutputEmbedding
from .layers.experts import Experts, Router
from .layers.fused import FusedForward, can_fuse
from .layers.linear import Factors, Head, Layer, Linear, SharedShrink, families
from .layers.places import Places
from .loading.loader import Loader
from .loading.room import Capacity
from .residency import Residency
from .selection.batch import Batch
from .slots.memory import Memory

_RANK_MULTIPLE = 8  # rows of B start 16 bytes apart


@dataclass
class Attachment:
    """All that `detach` lets go of."""

    memory: Memory
    batch: Batch
    layers: list[Layer]
    loader: Loader
    hooks: list[Any]  # each has remove()

    @cached_property
    def residency(self) -> Residency:
        return Residency(self.memory, self.batch)

    @cached_property
    def factors(self) -> list[Factors]:
        return [each for layer in self.layers for each in layer.factors()]

    @cached_property
    def factor_rows(self) -> frozenset[int]:
        return frozenset(each.row for each in self.factors)

    def keep_out_of_copies(self) -> None:
        """Makes a copy or a pickle of any module that is hooked so far the plain module."""
        overrides = defaultdict(list)
        for hook in self.hooks:
            if isinstance(hook, Override):
                overrides[hook.owner].append(hook)
        ids = {hook.id for hook in self.hooks if not isinstance(hook, Override)}
        for module in {*overrides, *(layer.target.module for layer in self.layers)}:
            self.hooks.append(PlainCopies(module, overrides[module], ids))


def has_layer(module: nn.Module) -> bool:
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values(), module.forward)
    owners = (getattr(hook, "__self__", hook) for hook in hooks)
    return any(isinstance(owner, Layer | ForwardPatch | Batch) for owner in owners)


def make(
    model: nn.Module,
    every_target: list[targeting.Target],
    slots: int,
    max_rank: int,
    targets: list[str],
    max_head_bytes: int,
    max_saved_tokens: int,
    fuse: bool,
) -> Attachment:
    chosen = targeting.select(every_target, targets)
    device = targeting.device_of(model, chosen)
    dtypes = {target.path: targeting.dtype_of(model, target) for target in chosen}
    heads = {  # over all ranks, so that they agree on whether there is room
        target.path: slots * prod(target.whole) * dtypes[target.path].itemsize
        for target in chosen
        if target.replaceable and any(t != "linear" and targeting.picks(t, target) for t in targets)
    }
    head_bytes = sum(heads.values())
    heads_fit = head_bytes <= max_head_bytes

    memory = Memory(slots, device)
    batch = Batch(slots, device, targeting.placeholder_tokens(model))
    rank = ceil_div(max_rank, _RANK_MULTIPLE) * _RANK_MULTIPLE

    def layer_for(target: targeting.Target) -> Layer:
        if target.experts is not None:
            part = Experts if target.module is target.experts else Router
            return part(target, dtypes[target.path], memory, batch, rank)
        if isinstance(target.module, nn.Embedding):
            return Embedding(target, dtypes[target.path], memory, batch, rank, max_saved_tokens)
        is_saved = heads_fit and target.path in heads
        if target.path in heads and target.scores_tokens:
            output = SavedOutputEmbedding if is_saved else OutputEmbedding
            return output(target, dtypes[target.path], memory, batch, rank, max_saved_tokens)
        return (Head if is_saved else Linear)(target, dtypes[target.path], memory, batch, rank)

    groups = [[layer_for(target) for target in group] for group in families(chosen, dtypes)]
    layers: list[Layer] = [layer for group in groups for layer in group]
    memory.allocate()
    for layer in layers:
        layer.bind(memory)
    for group in groups:
        if len(members := [layer for layer in group if isinstance(layer, Linear)]) > 1:
            shared = SharedShrink(members, memory)
            for member in members:
                member.shared_shrink = shared

    capacity = Capacity(model, every_target, layers, targets, None if heads_fit else head_bytes)
    loader = Loader(capacity, memory, max_rank)
    hooks = [FusedForward(layer) if fuse and can_fuse(layer) else layer.hook() for layer in layers]
    hooks += [Unchanged(each.module) for each in chosen if "forward" not in vars(each.module)]
    for module in targeting.entries(model):
        hooks.insert(
            0, compiled.TracedForward(module, batch)
        )  # it is on top, so it is removed first
        hooks.append(module.register_forward_pre_hook(batch.enter, with_kwargs=True))
        hooks.append(module.register_forward_hook(batch.leave, always_call=True))
        if callable(getattr(module, "generate", None)):
            hooks.append(wrap(module, "generate", batch.generate))
    batch.check_layers = Places(model, layers).check
    return Attachment(memory, batch, layers, loader, hooks)
