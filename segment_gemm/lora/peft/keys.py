"""Reads the keys of PEFT's state dicts, and finds the module that each one means."""

import re
from enum import Enum
from typing import Any, NamedTuple

from torch import nn

_PREFIX = "base_model.model."
_NAME = r"(?:\.[^.]+)?"  # the adapter's name, which PEFT strips on saving
_TRAINING_ONLY = re.compile(r"\.lora_(velora_embed|monteclora_sampler)(\.|$)")
_WRAPPER = re.compile(rf"\.(modules_to_save{_NAME}|base_layer|original_module)(?=\.)")


class Role(Enum):
    A = "lora_A"
    B = "lora_B"
    B_BIAS = "lora_B.bias"
    MAGNITUDE = "lora_magnitude_vector"
    EMBEDDING_A = "lora_embedding_A"
    EMBEDDING_B = "lora_embedding_B"
    SAVED = "a saved tensor"  # a module's own parameter or buffer, to be replaced
    BASE = "a copy of the base"  # the same, but PEFT would write it over the base model's


_ROLES = [
    (re.compile(rf"(.+)\.{ending}"), role)
    for ending, role in [
        (rf"lora_A{_NAME}\.weight", Role.A),
        (rf"lora_B{_NAME}\.weight", Role.B),
        (rf"lora_B{_NAME}\.bias", Role.B_BIAS),
        (rf"lora_magnitude_vector{_NAME}(?:\.weight)?", Role.MAGNITUDE),
        (rf"lora_embedding_A{_NAME}", Role.EMBEDDING_A),
        (rf"lora_embedding_B{_NAME}", Role.EMBEDDING_B),
    ]
]


class Key(NamedTuple):
    path: str  # of the module, as the file spells it
    role: Role
    attribute: str = ""  # for SAVED and BASE


def parse(key: str) -> Key | None:
    """None for a tensor that plays no part in inference."""
    if _TRAINING_ONLY.search(key):
        return None
    key = key.removeprefix(_PREFIX)
    for pattern, role in _ROLES:
        if match := pattern.fullmatch(key):
            return Key(_WRAPPER.sub("", match[1] + ".")[:-1], role)
    of_base = ".base_layer." in key or ".original_module." in key
    path, _, attribute = _WRAPPER.sub("", key).rpartition(".")
    return Key(path, Role.BASE if of_base else Role.SAVED, attribute)


class Modules:
    """A model's modules, by their paths now and in earlier releases of Transformers."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._by_path = dict(model.named_modules(remove_duplicate=False))
        self._renamings: list[Any] | None = None

    def get(self, path: str) -> nn.Module | None:
        if path in self._by_path:
            return self._by_path[path]
        spellings = [path]
        if prefix := getattr(self._model, "base_model_prefix", ""):  # with or without a task head
            spellings += [f"{prefix}.{path}", path.removeprefix(f"{prefix}.")]
        for spelling in (*map(self._renamed, spellings), *spellings):
            if spelling in self._by_path:
                return self._by_path[spelling]
        return None

    def _renamed(self, path: str) -> str:
        if self._renamings is None:
            self._renamings = _renamings(self._model)
        key = f"{path}.weight"
        for renaming in self._renamings:
            key = renaming.rename_source_key(key)[0]
        return key.removesuffix(".weight")


def _renamings(model: nn.Module) -> list[Any]:
    if not any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__):
        return []
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming
    except ImportError:  # Transformers 4
        return []
    transforms = get_model_conversion_mapping(model)  # type: ignore[arg-type]
    return [transform for transform in transforms if isinstance(transform, WeightRenaming)]
