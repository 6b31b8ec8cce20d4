"""Checks an adapter against the pool, and packs it. Every tensor is used, or it raises."""

from collections.abc import Mapping

import torch
from torch import nn

from segment_gemm.lora.model import sharding
from segment_gemm.lora.model.targets import Target
from segment_gemm.lora.peft import completeness, fused, keys
from segment_gemm.lora.peft.config import MERGE
from segment_gemm.lora.peft.entries import WHOLE, AdapterTensors, LoraPiece, ModuleTensors
from segment_gemm.lora.peft.expert_files import ExpertFile
from segment_gemm.lora.peft.files import Source
from segment_gemm.lora.peft.keys import Role
from segment_gemm.lora.pool.layers.embeddings import Embedding
from segment_gemm.lora.pool.layers.experts import Experts
from segment_gemm.lora.pool.layers.linear import Linear
from segment_gemm.lora.pool.slots.memory import (
    Contents,
    HostAdapter,
    Memory,
    NotFinite,
    check_finite,
)

from . import base, filling, replacements
from .replacements import Replacement
from .room import Capacity

MAX_RANK = 512
_FACTORS = (Role.A, Role.B)


class Loader:
    """Matches adapters to the layers of one pool."""

    def __init__(self, capacity: Capacity, memory: Memory, max_rank: int) -> None:
        self._capacity, self._memory, self._max_rank = capacity, memory, max_rank

    def read(self, source: Source) -> tuple[Contents, HostAdapter]:
        """The contents may still share memory with the source. The packed adapter does not."""
        found = AdapterTensors(source, self._capacity.modules)
        entries = found.by_module
        self._check_targets(entries)
        parts = {n: p for m, e in entries.items() for n, p in self._parts(m, e).items()}
        ranks = {m: self._check_shapes(source, m, entry, parts) for m, entry in entries.items()}
        experts = {
            module: ExpertFile(source, self._capacity.targets[module], entry.on_experts)
            for module, entry in entries.items()
            if entry.on_experts
        }
        self._check_ranks(ranks | {module: file.rank for module, file in experts.items()})
        completeness.check(
            source.config, self._capacity.modules.model, entries, self._capacity.targets
        )

        repeats = found.repeats + [pair for file in experts.values() for pair in file.repeats]
        for first, second in repeats:
            if not torch.equal(*(source.finite(name).float().cpu() for name in (first, second))):
                raise ValueError(f"{first} and {second} differ; pass one adapter's tensors only")
        try:
            self._check_other_shards(source, entries)
            contents = self._contents(source.cut(parts), entries, experts)
            return contents, self._memory.pack(contents)
        except NotFinite:  # Only now is it worth a sync for each tensor, to name the one at fault.
            for name in source.shapes:
                if (key := keys.parse(name)) is not None and not key.attribute:
                    source.finite(name)
            raise

    def _check_other_shards(
        self, source: Source, entries: Mapping[nn.Module, ModuleTensors]
    ) -> None:
        """A value that another rank would refuse, this one refuses too: ranks never confer."""
        extremes = []
        for module, entry in entries.items():
            layer = self._capacity.layers.get(module)
            if layer is None or layer.target.shard is None:
                continue
            for piece in entry.pieces.values():
                for role, name in piece.names.items():
                    ends = torch.stack(source.floats(name).aminmax())
                    if role is Role.B_BIAS:
                        rank = source.shapes[piece.names[Role.A]][0]
                        ends = ends.float() * source.config.scale(piece.path, rank)
                    extremes.append(ends.to(layer.dtype) if role in _FACTORS else ends.float())
            for attribute in ("weight", "bias"):
                names = [name for name, key in entry.copies if key.attribute == attribute]
                for value in map(source.finite, names):
                    ends = torch.stack(value.aminmax())
                    extremes.append(ends.to(layer.dtype) if attribute == "weight" else ends.float())
                    if not torch.equal(source.read(names[0]).to(value), value):
                        raise ValueError(
                            f"{names[0]} is saved twice; pass one adapter's tensors only"
                        )
        check_finite(extremes)

    def _contents(
        self,
        source: Source,
        entries: Mapping[nn.Module, ModuleTensors],
        experts: Mapping[nn.Module, ExpertFile],
    ) -> Contents:
        contents, replaced = Contents(), replacements.find(source, entries, self._capacity)
        for module in {**entries, **replaced}:
            layer, new = self._capacity.layers.get(module), replaced.get(module, Replacement())
            pieces = list(entries[module].pieces.values()) if module in entries else []
            if isinstance(layer, Experts) and module in experts:
                filling.experts(contents, layer, experts[module])
            elif isinstance(layer, Embedding):
                filling.embedding(contents, source, layer, pieces, new)
            elif isinstance(layer, Linear):
                filling.linear(contents, source, layer, pieces, new)
        if not contents.ranks:
            raise ValueError("it has no LoRA tensors, so it would change nothing")
        return contents

    def _parts(self, module: nn.Module, entry: ModuleTensors) -> dict[str, sharding.HeldPart]:
        """What this rank needs of each tensor that it does not need whole."""
        target, parts = self._capacity.targets.get(module), {}
        for name, key in entry.copies:
            try:
                part = base.part_of(module, target, key.attribute)
            except ValueError as error:
                raise ValueError(
                    f"{name} cannot be compared with the model's: {error}; {sharding.MERGE_FIRST}"
                ) from None
            if part is not None:
                parts[name] = part
        if target is not None and target.shard is not None and WHOLE in entry.pieces:
            for role, name in entry.pieces[WHOLE].names.items():
                if (role is Role.A) == target.row_parallel:
                    parts[name] = target.shard.part
        return parts

    def _check_targets(self, entries: Mapping[nn.Module, ModuleTensors]) -> None:
        missing = []
        for module, entry in entries.items():
            if not entry.pieces and not entry.on_experts:
                continue
            if (target := self._capacity.targets.get(module)) is None:
                raise ValueError(
                    f"{entry.path} is a {type(module).__name__}, and only linear and token "
                    f"embedding layers, stacked experts and linear routers are served; {MERGE}"
                )
            if target.why_not is not None:
                then = "" if module in self._capacity.layers else ", then attach"
                raise ValueError(f"it changes {target.path}, but {target.why_not}{then}")
            if target.aliased:
                raise ValueError(
                    f"the model holds {entry.path} in several places, and PEFT adapts only some; "
                    "run it with PEFT"
                )
            if module not in self._capacity.layers:
                missing.append(target)
        if missing:
            self._capacity.ask_for(missing)

    def _check_ranks(self, ranks: Mapping[nn.Module, int]) -> None:
        if (rank := max(ranks.values(), default=0)) > self._max_rank:
            path = self._capacity.targets[max(ranks, key=ranks.__getitem__)].path
            way = f"attach with max_rank={rank}" if rank <= MAX_RANK else MERGE
            raise ValueError(
                f"it has rank {rank}, over the pool's {self._max_rank}, in {path} (the ranks of "
                f"projections that a layer fuses add up); {way}"
            )

    def _check_shapes(
        self,
        source: Source,
        module: nn.Module,
        entry: ModuleTensors,
        parts: Mapping[str, sharding.HeldPart],
    ) -> int:
        """Returns the rank, or 0 where there are no factors. Each piece learns its outputs."""
        target = self._capacity.targets.get(module)
        for name, key in entry.copies:
            own = base.own(module, key.attribute)
            if key.attribute == "bias" and target is not None and target.bias_varies:
                own = torch.empty(target.outputs, device="meta")
            if own is None:
                raise ValueError(
                    f"{name} is neither a LoRA tensor nor a tensor of the model; "
                    "attach to the model that the adapter was trained on"
                )
            why = "like the model's: resize its vocabulary or set its num_labels before attaching"
            shape = parts[name].whole(own.shape) if name in parts else tuple(own.shape)
            source.expect(name, shape, why)
        if target is None or not entry.pieces:
            return 0

        for piece in entry.pieces.values():
            _check_roles(source, target, piece)
        outputs = {WHOLE: range(target.whole[0])}
        if separate := {name: piece for name, piece in entry.pieces.items() if name != WHOLE}:
            if WHOLE in entry.pieces:
                raise ValueError(
                    f"it adapts both {target.path} and its {next(iter(separate))}; pass one "
                    "adapter's tensors only"
                )
            shapes = {name: source.shapes[piece.names[Role.B]] for name, piece in separate.items()}
            outputs = fused.outputs_of(target, {name: sum(b[:1]) for name, b in shapes.items()})
        for name, piece in entry.pieces.items():
            piece.outputs, piece.path = outputs[name], _pattern_path(source, piece.path, target)
        return sum(_rank_of(source, target, piece) for piece in entry.pieces.values())


def _factor_roles(target: Target) -> tuple[Role, Role]:
    if isinstance(target.module, nn.Embedding):
        return Role.EMBEDDING_A, Role.EMBEDDING_B
    return Role.A, Role.B


def _check_roles(source: Source, target: Target, piece: LoraPiece) -> None:
    is_embedding = isinstance(target.module, nn.Embedding)
    needed, optional = [*_factor_roles(target)], [] if is_embedding else [Role.B_BIAS]
    if source.config.dora:
        if is_embedding or target.experts is not None:
            kind = "embedding" if is_embedding else "router"
            raise ValueError(f"DoRA on the {kind} {piece.path} is not served; {MERGE}")
        if (reason := base.why_not_dora(target)) is not None:
            raise ValueError(
                f"DoRA on {target.path} is not served: {reason}; {sharding.MERGE_FIRST}"
            )
        needed, optional = [*needed, Role.MAGNITUDE], []
    elif source.config.lora_bias:
        needed += optional
    for role, name in piece.names.items():
        if role not in needed + optional:
            raise ValueError(
                f"{name} does not belong on a {type(target.module).__name__} with "
                f"use_dora={source.config.dora}; check that the config is this adapter's"
            )
    for role in needed:
        if role not in piece.names:
            raise ValueError(f"{piece.path} has no {role.value}; save the adapter again")


def _rank_of(source: Source, target: Target, piece: LoraPiece) -> int:
    """Checks the shapes of its tensors."""
    a, b = (piece.names[role] for role in _factor_roles(target))
    rank = max(source.shapes[a][0], 1) if source.shapes[a] else 1
    (outputs, inputs), own = target.whole, len(piece.outputs)
    why = f"for {target.path}, which maps {inputs} to {outputs}: check the base model"
    shapes = {a: (rank, inputs), b: (own, rank)}
    for name in piece.names.values():
        source.expect(name, shapes.get(name, (own,)), why)
    source.config.check_rank(piece.path, rank)
    return rank


def _pattern_path(source: Source, path: str, target: Target) -> str:
    """What alpha_pattern matches: the weight's own path, if target_parameters chose it."""
    if not source.config.targets_parameter(f"{path}.weight"):
        return path
    if target.experts is None and not isinstance(target.module, nn.Linear):
        raise ValueError(
            f"target_parameters on the weight of {path}, a {type(target.module).__name__}, "
            f"is not served; {MERGE}"
        )
    return f"{path}.weight"
