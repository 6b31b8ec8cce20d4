"""Finds the heads, biases and rows of embeddings that an adapter replaces with other values."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from segment_gemm.lora.model import bypasses, sharding
from segment_gemm.lora.model.targets import Target
from segment_gemm.lora.peft.config import MERGE
from segment_gemm.lora.peft.entries import ModuleTensors
from segment_gemm.lora.peft.files import Source
from segment_gemm.lora.peft.keys import Key, Role, unwrapped
from segment_gemm.lora.pool.layers.embeddings import OutputEmbedding
from segment_gemm.lora.pool.layers.linear import Head
from segment_gemm.lora.pool.layers.token_rows import Rows
from segment_gemm.runtime.checks import FLOATS

from . import base
from .room import Capacity


@dataclass
class Replacement:
    """For one module."""

    weight: Tensor | None = None  # of a head that is replaced whole
    bias: Tensor | None = None
    rows: Rows | None = None


class _Copy(NamedTuple):
    name: str
    key: Key
    value: Tensor


class _Tokens(NamedTuple):
    name: str
    ids: list[int]


def find(
    source: Source, entries: Mapping[nn.Module, ModuleTensors], capacity: Capacity
) -> dict[nn.Module, Replacement]:
    """Raises for what cannot be replaced for some rows of a batch only."""
    copies, tokens = (
        _changed_copies(source, entries, capacity),
        _trainable(source, entries, capacity),
    )
    changes = [(m, c.name, c.key.attribute) for m, own in copies.items() for c in own.values()]
    changes += [(module, own.name, "weight") for module, own in tokens.items()]
    targets = [_replaceable(capacity, *change) for change in changes]
    if missing := [target for target in targets if target.module not in capacity.layers]:
        heads = all("head" in target.groups for target in missing)
        capacity.ask_for(missing, "head" if heads else None)

    found: dict[nn.Module, Replacement] = defaultdict(Replacement)
    for module, own in copies.items():
        if "bias" in own:
            found[module].bias = own["bias"].value
        if "weight" in own and isinstance(capacity.layers[module], Head):
            found[module].weight = own["weight"].value
        elif "weight" in own:
            found[module].rows = _differing_rows(capacity, module, own["weight"])
    for module, each in tokens.items():
        _add_tokens(found[module], source, capacity, capacity.targets[module], each)
    return dict(found)


def _changed_copies(
    source: Source, entries: Mapping[nn.Module, ModuleTensors], capacity: Capacity
) -> dict[nn.Module, dict[str, _Copy]]:
    """By module and attribute."""
    changed: dict[nn.Module, dict[str, _Copy]] = defaultdict(dict)
    for module, entry in entries.items():
        target = capacity.targets.get(module)
        for name, key in entry.copies:
            saved, own = source.read(name), base.own(module, key.attribute)
            # Other ranks may find that their part differs, and all of them must decide alike.
            is_part = saved.shape != source.shapes[name]
            varies = key.attribute == "bias" and target is not None and target.bias_varies
            if not (is_part or varies) and own is not None and _same(saved, own.to(saved.device)):
                continue
            if is_part and not _replaces_part(target, key.attribute):
                raise ValueError(
                    f"{name} may differ from the model's own, of which this rank has only a part "
                    "to compare; if it is unchanged, leave it out (in PEFT, with "
                    f"save_embedding_layers=False), or else {sharding.MERGE_FIRST}"
                )
            _replaceable(capacity, module, name, key.attribute)
            copy = _Copy(name, key, source.finite(name))
            first = changed[module].setdefault(key.attribute, copy)
            if first is not copy and not torch.equal(first.value.to(saved), saved):
                raise ValueError(f"{name} is saved twice; pass one adapter's tensors only")

    # PEFT writes a copy into the base model's own weight, unless it is of a module to save.
    for module, copy in [(m, own["weight"]) for m, own in changed.items() if "weight" in own]:
        shared = isinstance(module, nn.Embedding) and not source.config.unties(copy.key.path)
        for other in (
            capacity.modules.tied_to(module) if shared or copy.key.role is Role.BASE else ()
        ):
            if not _has_own_weight(entries.get(other)):
                changed[other].setdefault("weight", copy)
    return changed


def _replaces_part(target: Target | None, attribute: str) -> bool:
    if target is None or target.shard is None:
        return False
    return attribute == "bias" or target.replaceable


def _has_own_weight(entry: ModuleTensors | None) -> bool:
    copies = entry.copies if entry else ()
    return any(key.role is Role.SAVED and key.attribute == "weight" for _, key in copies)


def _trainable(
    source: Source, entries: Mapping[nn.Module, ModuleTensors], capacity: Capacity
) -> dict[nn.Module, _Tokens]:
    """An embedding's tokens also reach the layers tied to it, unless one of those has others."""
    config, found = source.config, {}
    saved = {module: entry.tokens for module, entry in entries.items() if entry.tokens}
    for module, name in saved.items():
        if (ids := config.tokens_of(entries[module].path)) is not None:
            found[module] = _Tokens(name, ids)
    for module, own in list(found.items()):
        tied = capacity.modules.tied_to(module) if isinstance(module, nn.Embedding) else []
        if all(found.get(other, own).ids == own.ids for other in tied):
            for other in tied:
                if not _has_own_weight(entries.get(other)):
                    found.setdefault(other, own._replace(name=saved.get(other, own.name)))
    for module in saved.keys() - found.keys():
        raise ValueError(
            f"{saved[module]} holds rows for tokens that trainable_token_indices does not list; "
            "check that the config is this adapter's"
        )
    paths = [entries[module].path for module in found if module in entries]
    paths += [
        unwrapped(capacity.targets[module].path) for module in found if module in capacity.targets
    ]
    for end, ids in config.tokens.items():
        if ids and not any(path.endswith(end) for path in paths):
            raise ValueError(
                f"trainable_token_indices lists tokens of {end or 'the embedding'}, but no tensor "
                "holds their rows; save the adapter again"
            )
    return {module: own for module, own in found.items() if own.ids}


def _replaceable(capacity: Capacity, module: nn.Module, name: str, attribute: str) -> Target:
    target = capacity.targets.get(module)
    if target is not None and target.why_not_sharded is not None:
        raise ValueError(f"{name} differs from the model's own, but {target.why_not_sharded}")
    if target is not None and target.aliased:
        raise ValueError(
            f"{name} changes {target.path}, which the model holds in several places, and PEFT "
            "changes only some; run it with PEFT"
        )
    if target is not None and target.experts is None:
        if reader := bypasses.reader_of(capacity.modules.model, target.path, attribute):
            raise ValueError(
                f"{name} changes the {attribute} of {target.path}, which {reader} reads without "
                f"calling the layer, so it cannot differ from row to row; {MERGE}"
            )
        if attribute == "bias":
            if target.row_parallel and target.shard and target.shard.reach is sharding.Reach.HOOK:
                raise ValueError(
                    f"{name} is for a layer whose ranks' biases are summed with their outputs, "
                    f"so the model's whole one is unknown; {sharding.MERGE_FIRST}"
                )
            return target
        if attribute == "weight" and isinstance(module, nn.Embedding):
            if module.max_norm is not None:
                raise ValueError(f"{name} is for an embedding with max_norm; {MERGE}")
            return target
        if attribute == "weight" and "head" in target.groups:
            if not target.replaceable:
                raise ValueError(
                    f"it replaces {target.path}, a row-parallel or hand-made sharded head; "
                    f"{sharding.MERGE_FIRST}"
                )
            return target
    raise ValueError(
        f"{name} differs from the model's own, and only heads, token embeddings and the biases of "
        f"linear layers can be replaced for some rows; check the base model, or {MERGE}"
    )


def _differing_rows(capacity: Capacity, module: nn.Module, copy: _Copy) -> Rows:
    """For an embedding, or for a head that has no room for a whole copy but changes little."""
    target, saved, own = capacity.targets[module], copy.value, base.own(module, "weight")
    if own is not None and own.dtype in FLOATS and own.shape == saved.shape:
        own = own.to(saved.device)
        differ = (saved.to(own.dtype) != own).any(1) & (saved != own.to(saved.dtype)).any(1)
    else:  # quantised
        differ = saved.new_ones(len(saved), dtype=torch.bool)
    ids = differ.nonzero().flatten()
    is_little = isinstance(capacity.layers[module], OutputEmbedding) and 2 * len(ids) <= len(saved)
    if isinstance(module, nn.Embedding) or is_little:
        return Rows(ids.cpu(), saved[ids])
    if capacity.head_bytes_needed is None:
        capacity.ask_for([target], "head")
    raise ValueError(
        f"it replaces {target.path}, which takes a copy in every slot; attach with "
        f"max_head_bytes={capacity.head_bytes_needed}, or with fewer slots"
    )


def _add_tokens(
    found: Replacement, source: Source, capacity: Capacity, target: Target, tokens: _Tokens
) -> None:
    """They go on top of a saved weight."""
    vocabulary, width = target.inputs, target.outputs
    if not isinstance(target.module, nn.Embedding):
        vocabulary, width = width, vocabulary
        if not isinstance(capacity.layers[target.module], OutputEmbedding):
            raise ValueError(
                f"it trains tokens of {target.path}, which is sharded or is no output embedding; "
                f"{MERGE}"
            )
    source.expect(tokens.name, (len(tokens.ids), width), "for its trainable_token_indices")
    if outside := [each for each in tokens.ids if not 0 <= each < vocabulary]:
        raise ValueError(
            f"it trains token {outside[0]}, but {target.path} has {vocabulary} tokens; resize the "
            "model's vocabulary before attaching"
        )
    ids, values = torch.tensor(tokens.ids, device="cpu"), source.floats(tokens.name)
    if found.weight is not None:
        weight = found.weight.float()
        found.weight = weight.index_copy(0, ids.to(weight.device), values.to(weight))
        return
    if found.rows is not None:
        kept = ~torch.isin(found.rows.ids, ids)
        others = found.rows.values[kept].to(values.device)
        ids, values = torch.cat([found.rows.ids[kept], ids]), torch.cat([others, values])
    ids, order = ids.sort()
    found.rows = Rows(ids, values[order.to(values.device, non_blocking=True)])


def _same(saved: Tensor, own: Tensor) -> bool:
    """Equal, but for one having been rounded to the other's dtype."""
    if saved.is_floating_point() != own.is_floating_point():
        return False
    return torch.equal(saved.to(own.dtype), own) or torch.equal(saved, own.to(saved.dtype))
