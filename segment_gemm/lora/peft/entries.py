"""Sorts an adapter's keys by the module of the model that they change."""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn

from segment_gemm.lora.model.targets import is_expert
from segment_gemm.moe import hf_experts

from . import expert_files, fused, keys
from .config import MERGE
from .expert_files import ExpertKey
from .files import Source
from .keys import Key, Role

WHOLE = ""
_PAIRS = ({Role.A, Role.B}, {Role.EMBEDDING_A, Role.EMBEDDING_B})


@dataclass
class LoraPiece:
    """The factors of a layer, or of one of the projections that it fuses."""

    path: str  # as the file spells it, which is what alpha_pattern matches
    names: dict[Role, str] = field(default_factory=dict)
    outputs: range = range(0)  # of the layer, once the shapes are checked


@dataclass
class ModuleTensors:
    """The keys that belong to one module."""

    path: str  # as the file spells it
    pieces: dict[str, LoraPiece] = field(default_factory=dict)  # by projection, or WHOLE
    copies: list[tuple[str, Key]] = field(default_factory=list)
    tokens: str | None = None  # the key of its trainable tokens
    on_experts: list[ExpertKey] = field(default_factory=list)


class AdapterTensors:
    def __init__(self, source: Source, modules: keys.Modules) -> None:
        self.by_module: dict[nn.Module, ModuleTensors] = {}
        self.repeats: list[tuple[str, str]] = []  # pairs of keys that mean the same tensor
        self._source, self._model = source, type(modules.model).__name__
        # Thousands of keys may share a renamed path.
        self._find: Callable[[str], nn.Module | None] = functools.cache(modules.get)
        lacking: dict[str, dict[str, Role]] = defaultdict(dict)
        for name in source.shapes:
            if (key := keys.parse(name)) is not None and not self._place(name, key):
                lacking[key.path][name] = key.role
        for path, roles in lacking.items():
            if not self.by_module or not self._changes_nothing(roles):
                raise ValueError(
                    f"{next(iter(roles))} is for {path!r}, which this {self._model} lacks; only "
                    "untrained factors can be left out, so attach to the model that the adapter "
                    "was trained on"
                )

    def _place(self, name: str, key: Key) -> bool:
        """Returns whether the model has a place for it."""
        module, projection = self._find(key.path), WHOLE
        if not key.attribute and (module is None or hf_experts.is_stacked(module)):
            for reading in expert_files.readings(name, key):
                owner = self._find(reading.owner)
                if owner is not None and hf_experts.is_stacked(owner):
                    self._entry(owner, reading.owner).on_experts.append(reading)
                    return True
        if not key.attribute and is_expert(key.path):
            raise ValueError(
                f"{name} is on an expert, and this {self._model} has no experts there that "
                f'Transformers can run with experts_implementation="{hf_experts.BACKEND}"; check '
                f"the base model, or {MERGE}"
            )
        if module is None:
            holders = (self._find(path) for path in fused.holders(key.path))
            if (module := next((each for each in holders if each is not None), None)) is None:
                return False
            if key.attribute or key.role is Role.TOKENS:
                raise ValueError(
                    f"{name} replaces a part of a layer that the model fuses, where only LoRA "
                    f"factors are served; {MERGE}"
                )
            projection = key.path.rpartition(".")[2]
        entry, first = self._entry(module, key.path), name
        if key.attribute:
            entry.copies.append((name, key))
        elif key.role is Role.TOKENS:
            first = entry.tokens = entry.tokens or name
        else:
            piece = entry.pieces.setdefault(projection, LoraPiece(key.path))
            first = piece.names.setdefault(key.role, name)
        if first != name:
            self._source.expect(name, self._source.shapes[first], f"like {first}")
            self.repeats.append((first, name))
        return True

    def _entry(self, module: nn.Module, path: str) -> ModuleTensors:
        if module not in self.by_module:
            self.by_module[module] = ModuleTensors(path)
        return self.by_module[module]

    def _changes_nothing(self, roles: dict[str, Role]) -> bool:
        """Whether these keys of one module are a pair of factors whose delta is zero."""
        if set(roles.values()) - {Role.B_BIAS} not in _PAIRS:
            return False
        trained = {role for name, role in roles.items() if self._source.read(name).any()}
        return Role.B_BIAS not in trained and trained not in _PAIRS
