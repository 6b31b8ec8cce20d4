"""Turns an adapter's tensors into the contents of a slot. Every tensor is used, or it raises."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import torch
from torch import Tensor, nn

from segment_gemm.lora.model import sharding
from segment_gemm.lora.model.targets import Target, is_expert
from segment_gemm.lora.peft import keys
from segment_gemm.lora.peft.config import MERGE
from segment_gemm.lora.peft.expert_files import ExpertFile, module_path
from segment_gemm.lora.peft.files import Source
from segment_gemm.lora.peft.keys import Role
from segment_gemm.moe import hf_experts

from . import base
from .embeddings import Embedding
from .experts import Experts
from .layers import Head, Layer, Linear
from .memory import Contents

MAX_RANK = 512


@dataclass
class _Entry:
    """The keys that belong to one module."""

    path: str = ""  # as the file spells it, which is what alpha_pattern matches
    factors: dict[Role, str] = field(default_factory=dict)
    copies: list[tuple[str, keys.Key]] = field(default_factory=list)
    on_experts: list[tuple[str, keys.Key]] = field(default_factory=list)


class Loader:
    """Matches adapters to the layers of one pool."""

    def __init__(
        self,
        model: nn.Module,
        targets: Sequence[Target],
        layers: Sequence[Layer],
        selectors: list[str],
        max_rank: int,
        head_bytes_needed: int | None,
    ) -> None:
        self._model = model
        self._modules = keys.Modules(model)
        self._targets_by_module = {target.module: target for target in targets}
        self._layers = {layer.target.module: layer for layer in layers}
        self._selectors = selectors
        self._max_rank = max_rank
        self._head_bytes_needed = head_bytes_needed  # set if max_head_bytes left saved heads out

    def read(self, source: Source) -> Contents:
        entries, repeats = self._entries(source)
        self._check_targets(entries)
        ranks = [self._check_shapes(source, module, entry) for module, entry in entries.items()]
        experts = {
            module: ExpertFile(source, self._targets_by_module[module], entry.on_experts)
            for module, entry in entries.items()
            if entry.on_experts
        }
        ranks += [file.rank for file in experts.values()]
        repeats += [pair for file in experts.values() for pair in file.repeats]
        if (rank := max(ranks, default=0)) > self._max_rank:
            way = f"attach with max_rank={rank}" if rank <= MAX_RANK else MERGE
            raise ValueError(f"it has rank {rank}, over the pool's {self._max_rank}; {way}")

        parts = {n: p for m, e in entries.items() for n, p in self._parts(m, e).items()}
        source = source.cut(parts | {b: parts[a] for a, b in repeats if a in parts})
        for first, second in repeats:
            if not torch.equal(_tensor(source, first), _tensor(source, second)):
                raise ValueError(f"{first} and {second} differ; pass one adapter's tensors only")
        contents = Contents()
        for module, entry in entries.items():
            changed = self._changed(source, module, entry)
            layer = self._layers.get(module)
            if isinstance(layer, Experts) and entry.on_experts:
                _experts(contents, source, layer, experts[module])
            elif isinstance(layer, Embedding) and entry.factors:
                _embedding(contents, source, layer, entry)
            elif isinstance(layer, Linear) and (entry.factors or changed):
                _linear(contents, source, layer, entry, changed)
        if not contents.ranks:
            raise ValueError("it has no LoRA tensors, so it would change nothing")
        return contents

    def _entries(self, source: Source) -> tuple[dict[nn.Module, _Entry], list[tuple[str, str]]]:
        """The keys by module, and the pairs of keys that mean the same tensor."""
        entries: dict[nn.Module, _Entry] = defaultdict(_Entry)
        repeats = []
        find = functools.cache(self._modules.get)  # thousands of keys may share a renamed path
        for name in source.shapes:
            if (key := keys.parse(name)) is None:
                continue
            owner = find(module_path(key.path))
            if owner is not None and hf_experts.is_stacked(owner) and not key.attribute:
                entries[owner].path = module_path(key.path)
                entries[owner].on_experts.append((name, key))
                continue
            if is_expert(key.path) and not key.attribute:
                raise ValueError(
                    f"{name} is on an expert, and this {type(self._model).__name__} has no experts "
                    "there that Transformers can run with experts_implementation="
                    f'"{hf_experts.BACKEND}"; check the base model, or {MERGE}'
                )
            if (module := find(key.path)) is None:
                raise ValueError(
                    f"{name} is for {key.path!r}, which this {type(self._model).__name__} lacks; "
                    "attach to the model that the adapter was trained on"
                )
            entry = entries[module]
            if key.attribute:
                entry.copies.append((name, key))
            elif (first := entry.factors.setdefault(key.role, name)) == name:
                entry.path = _pattern_path(
                    source, key.path, module, self._targets_by_module.get(module)
                )
            else:
                _expect(source, name, source.shapes[first], f"like {first}")
                repeats.append((first, name))
        return entries, repeats

    def _parts(self, module: nn.Module, entry: _Entry) -> dict[str, sharding.Part]:
        """What this rank needs of each tensor that it does not need whole."""
        target, parts = self._targets_by_module.get(module), {}
        for name, key in entry.copies:
            try:
                part = base.part_of(module, target, key.attribute)
            except ValueError as error:
                raise ValueError(
                    f"{name} cannot be compared with the model's: {error}; {sharding.MERGE_FIRST}"
                ) from None
            if part is not None:
                parts[name] = part
        if target is not None and target.shard is not None:
            for role, name in entry.factors.items():
                if (role is Role.A) == target.row_parallel:
                    parts[name] = target.shard.part
        return parts

    def _check_targets(self, entries: dict[nn.Module, _Entry]) -> None:
        missing = []
        for module, entry in entries.items():
            if not entry.factors and not entry.on_experts:
                continue
            if (target := self._targets_by_module.get(module)) is None:
                raise ValueError(
                    f"{entry.path} is a {type(module).__name__}, and only linear and token "
                    f"embedding layers, stacked experts and linear routers are served; {MERGE}"
                )
            if target.obstacle is not None:
                then = "" if module in self._layers else ", then attach"
                raise ValueError(f"it changes {target.path}, but {target.obstacle}{then}")
            if target.aliased:
                raise ValueError(
                    f"the model holds {entry.path} in several places, and PEFT adapts only some; "
                    "run it with PEFT"
                )
            if module not in self._layers:
                missing.append(target)
        if missing:
            self._ask_for(
                missing, [target.groups[0] if target.groups else target.path for target in missing]
            )

    def _ask_for(self, targets: Sequence[Target], more: Sequence[str]) -> NoReturn:
        selectors = list(dict.fromkeys([*self._selectors, *more]))
        again = ""
        if selectors == self._selectors:
            again = " again, now that the experts run on segment_gemm,"
        raise ValueError(
            f"it changes {targets[0].path}, for which the pool has no room; "
            f"attach{again} with targets={selectors}"
        )

    def _check_shapes(self, source: Source, module: nn.Module, entry: _Entry) -> int:
        """Returns the rank, or 0 where there are no factors."""
        parts = self._parts(module, entry)
        for name, key in entry.copies:
            own = base.own(module, key.attribute)
            if own is None:
                raise ValueError(
                    f"{name} is neither a LoRA tensor nor a tensor of the model; "
                    "attach to the model that the adapter was trained on"
                )
            why = "like the model's: resize its vocabulary or set its num_labels before attaching"
            shape = parts[name].whole(own.shape) if name in parts else tuple(own.shape)
            _expect(source, name, shape, why)
        if not (factors := entry.factors):
            return 0

        layer = self._layers[module]
        target = layer.target
        if isinstance(layer, Embedding):
            if source.config.dora:
                raise ValueError(f"DoRA on the embedding {entry.path} is not served; {MERGE}")
            needed, optional = [Role.EMBEDDING_A, Role.EMBEDDING_B], []
        else:
            needed, optional = [Role.A, Role.B], [Role.B_BIAS]
            if source.config.dora and target.experts is not None:
                raise ValueError(f"DoRA on the router {entry.path} is not served; {MERGE}")
            if source.config.dora and (reason := base.dora_obstacle(target)) is not None:
                raise ValueError(
                    f"DoRA on {target.path} is not served: {reason}; {sharding.MERGE_FIRST}"
                )
            if source.config.dora:
                needed, optional = [*needed, Role.MAGNITUDE], []
        for role, name in factors.items():
            if role not in needed + optional:
                raise ValueError(
                    f"{name} does not belong on a {type(module).__name__} with "
                    f"use_dora={source.config.dora}; check that the config is this adapter's"
                )
        for role in needed:
            if role not in factors:
                raise ValueError(f"{entry.path} has no {role.value}; save the adapter again")

        a, b = factors[needed[0]], factors[needed[1]]
        rank = max(source.shapes[a][0], 1) if source.shapes[a] else 1
        outputs, inputs = target.whole
        why = f"for {target.path}, which maps {inputs} to {outputs}: check the base model"
        _expect(source, a, (rank, inputs), why)
        _expect(source, b, (outputs, rank), why)
        for role in factors.keys() & {Role.B_BIAS, Role.MAGNITUDE}:
            _expect(source, factors[role], (outputs,), why)
        source.config.check_rank(entry.path, rank)
        return rank

    def _changed(self, source: Source, module: nn.Module, entry: _Entry) -> dict[str, Tensor]:
        """The saved weight and bias that differ from the model's. Equal copies need no serving."""
        changed: dict[str, Tensor] = {}
        for name, key in entry.copies:
            saved, own = source.read(name).detach().cpu(), base.own(module, key.attribute)
            if own is not None and _same(saved, own.cpu()):
                continue
            self._check_replaceable(name, key, module)
            saved = _tensor(source, name)
            if not torch.equal(changed.setdefault(key.attribute, saved), saved):
                raise ValueError(f"{name} is saved twice; pass one adapter's tensors only")
        return changed

    def _check_replaceable(self, name: str, key: keys.Key, module: nn.Module) -> None:
        target, layer = self._targets_by_module.get(module), self._layers.get(module)
        if target is not None and target.unserved is not None:
            raise ValueError(f"{name} differs from the model's own, but {target.unserved}")
        plain = target is not None and target.experts is None and not target.aliased
        if target is not None and plain and not isinstance(module, nn.Embedding):
            if key.attribute == "bias":
                if (
                    target.row_parallel
                    and target.shard
                    and target.shard.reach is sharding.Reach.HOOK
                ):
                    raise ValueError(
                        f"{name} differs from this rank's, and the ranks' biases are summed with "
                        f"their outputs, so the whole one is unknown; {sharding.MERGE_FIRST}"
                    )
                if layer is None:
                    self._ask_for([target], target.groups[:1])
                return
            untied = key.role is Role.SAVED or not self._tied(module)
            if key.attribute == "weight" and "head" in target.groups and untied:
                if isinstance(layer, Head):
                    return
                if not target.replaceable:
                    raise ValueError(
                        f"it replaces {target.path}, a row-parallel or hand-made sharded head; "
                        f"{sharding.MERGE_FIRST}"
                    )
                if layer is None or self._head_bytes_needed is None:
                    self._ask_for([target], ["head"])
                raise ValueError(
                    f"it replaces {target.path}, which takes a copy in every slot; attach with "
                    f"max_head_bytes={self._head_bytes_needed}, or with fewer slots"
                )
        raise ValueError(
            f"{name} differs from the model's own, and only heads and the biases of linear "
            f"layers can be replaced for some rows; check the base model, or {MERGE}"
        )

    def _tied(self, module: nn.Module) -> bool:
        parameters = self._model.named_parameters(remove_duplicate=False)
        return sum(parameter is module.weight for _, parameter in parameters) > 1


def _pattern_path(source: Source, path: str, module: nn.Module, target: Target | None) -> str:
    """What alpha_pattern matches: the weight's own path, if target_parameters chose it."""
    if not source.config.targets_parameter(f"{path}.weight"):
        return path
    if target is not None and target.experts is None and not isinstance(module, nn.Linear):
        raise ValueError(
            f"target_parameters on the weight of {path}, a {type(module).__name__}, "
            f"is not served; {MERGE}"
        )
    return f"{path}.weight"


def _expect(source: Source, name: str, shape: tuple[int, ...], why: str) -> None:
    if source.shapes[name] != shape:
        raise ValueError(f"{name} has shape {source.shapes[name]}; it should be {shape} {why}")


def _same(saved: Tensor, own: Tensor) -> bool:
    """Equal, but for one having been rounded to the other's dtype."""
    if saved.is_floating_point() != own.is_floating_point():
        return False
    return torch.equal(saved.to(own.dtype), own) or torch.equal(saved, own.to(saved.dtype))


def _tensor(source: Source, name: str) -> Tensor:
    value = source.read(name).detach()
    if not value.is_floating_point() or value.itemsize < 2:
        raise ValueError(f"{name} has dtype {value.dtype}; it should be a float of 16 bits or more")
    value = value.to("cpu", torch.float32)
    if not value.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity; use an earlier checkpoint")
    return value


def _cast(value: Tensor, layer: Layer) -> Tensor:
    value = value.to(layer.dtype)
    if not value.isfinite().all():
        raise ValueError(
            f"its weights for {layer.target.path} overflow {layer.dtype}; run the model in bfloat16"
        )
    return value


def _experts(contents: Contents, source: Source, layer: Experts, file: ExpertFile) -> None:
    for which, (a, b, scale) in file.factors(functools.partial(_tensor, source)).items():
        own = layer.projections[which]
        contents.matrices[own.a], contents.matrices[own.b] = _cast(a, layer), _cast(b, layer)
        contents.ranks[own.row], contents.scales[own.row] = a.shape[1], scale


def _embedding(contents: Contents, source: Source, layer: Embedding, entry: _Entry) -> None:
    a, b = (_tensor(source, entry.factors[role]) for role in (Role.EMBEDDING_A, Role.EMBEDDING_B))
    contents.matrices[layer.a_cell] = _cast(a.T, layer)
    contents.matrices[layer.b_cell] = _cast(b, layer)
    contents.ranks[layer.row] = len(a)
    embed_scale = float(getattr(layer.target.module, "embed_scale", 1.0))
    contents.scales[layer.row] = source.config.scale(entry.path, len(a)) * embed_scale


def _linear(
    contents: Contents, source: Source, layer: Linear, entry: _Entry, changed: dict[str, Tensor]
) -> None:
    factors = {role: _tensor(source, name) for role, name in entry.factors.items()}
    scale = source.config.scale(entry.path, len(factors[Role.A])) if factors else 1.0
    bias_alone = "bias" in changed and "weight" not in changed
    if bias_alone or Role.MAGNITUDE in factors:  # copies, as the caller's tensors may change later
        factors = {role: value.clone() for role, value in factors.items()}
        changed = {name: value.clone() for name, value in changed.items()}
        fill = functools.partial(_fill_linear, layer, factors, changed, scale)
        contents.from_base[layer.target.module] = fill
    _fill_linear(layer, factors, changed, scale, contents)


def _fill_linear(
    layer: Linear,
    factors: dict[Role, Tensor],
    changed: dict[str, Tensor],
    scale: float,
    contents: Contents,
) -> None:
    target = layer.target
    contents.matrices.pop(layer.affine_cell, None)
    weight = changed.get("weight")
    ones = torch.ones(target.outputs, dtype=torch.float32, device="cpu")
    needs_bias = changed or Role.MAGNITUDE in factors
    bias = base.bias(layer) if needs_bias else 0 * ones  # what the output holds before the delta
    wanted_bias = changed.get("bias", bias)

    if weight is not None:
        assert isinstance(layer, Head)
        weight, bias = base.out_by_in(target.module, weight), wanted_bias
        contents.matrices[layer.saved_cell] = _cast(weight, layer)
        contents.matrices[layer.saved_affine_cell] = torch.stack([ones, bias])
        contents.ranks[layer.saved_row] = target.inputs
        if not factors:
            return

    # A changed bias alone rides on zero factors of rank 1: the kernels skip rank 0.
    a = factors[Role.A] if factors else ones.new_zeros(1, target.inputs)
    b = factors[Role.B] if factors else ones.new_zeros(target.outputs, 1)
    contents.matrices[layer.a_cell] = _cast(a, layer)
    contents.matrices[layer.b_cell] = _cast(b, layer)
    contents.ranks[layer.row], contents.scales[layer.row] = len(a), scale

    gain = ones
    if Role.MAGNITUDE in factors:
        device = layer.batch.device
        weight = base.weight(layer) if weight is None else weight.to(device)
        merged = torch.addmm(weight, b.to(device), a.to(device), alpha=scale)
        gain = factors[Role.MAGNITUDE] / merged.norm(dim=1).cpu()
        if not gain.isfinite().all():
            raise ValueError(f"DoRA divides by a zero row of {target.path}; check the base model")
    shift = wanted_bias - gain * bias + scale * factors.get(Role.B_BIAS, 0.0)
    if target.row_parallel and target.shard is not None and not target.shard.part.first:
        return  # the ranks' outputs are summed, so one of them adds the shift
    if gain is not ones or shift.any():
        contents.matrices[layer.affine_cell] = torch.stack([gain, shift])
