"""Reads the keys of PEFT's state dicts, and finds the module that each one means."""

import functools
import re
from collections import defaultdict
from enum import Enum
from itertools import dropwhile
from typing import Any, NamedTuple

from torch import nn

from segment_gemm.lora.model.targets import placeholder_tokens

_PREFIX = re.compile(r"^(?:(?:module|model|pretrained_model)\.)*base_model\.model\.")
_NAME = r"(?:\.[^.]+)?"  # the adapter's name, which PEFT strips on saving
_TRAINING_ONLY = re.compile(
    r"\.(lora_velora_embed|lora_monteclora_sampler|trainable_tokens_original)(\.|$)"
)
_PEFT_WRAPPER = re.compile(
    rf"\.(modules_to_save{_NAME}|base_layer|original_module|token_adapter)(?=\.)"
)
# Of torch.compile, FSDP, activation checkpointing and Lightning. They may be anywhere in a path.
_TRAINING_WRAPPER = re.compile(
    r"\b_(orig_mod|fsdp_wrapped_module|fpw_module|checkpoint_wrapped_module|forward_module"
    r"|original_module)\\?\."
)
# What stands before a language model's own modules, alone or as a part of a larger model.
_CONTAINERS = frozenset(["base_model", "model", "language_model", "llm", "thinker"])
# Tinker's names for parts of a path.
_OTHER_NAMES = {"unembed_tokens": "lm_head", "attn": "self_attn"}
_CACHED_KEYS = 2**12  # a training loop brings the same ones at every step


class Role(Enum):
    A = "lora_A"
    B = "lora_B"
    B_BIAS = "lora_B.bias"
    MAGNITUDE = "lora_magnitude_vector"
    EMBEDDING_A = "lora_embedding_A"
    EMBEDDING_B = "lora_embedding_B"
    TOKENS = "trainable_tokens_delta"  # despite its name, the tokens' new rows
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
        (rf"trainable_tokens_delta{_NAME}", Role.TOKENS),
    ]
]


class Key(NamedTuple):
    path: str  # of the module, as the file spells it
    role: Role
    attribute: str = ""  # for SAVED and BASE


def unwrapped(path: str) -> str:
    """A path, or a regex for one, as it would be with no training wrapper around any module."""
    return _TRAINING_WRAPPER.sub("", path)


@functools.lru_cache(_CACHED_KEYS)
def parse(key: str) -> Key | None:
    """None for a tensor that plays no part in inference."""
    if _TRAINING_ONLY.search(key):
        return None
    key = _PREFIX.sub("", unwrapped(key))
    for pattern, role in _ROLES:
        if match := pattern.fullmatch(key):
            return Key(_PEFT_WRAPPER.sub("", match[1] + ".")[:-1], role)
    of_base = ".base_layer." in key or ".original_module." in key
    path, _, attribute = _PEFT_WRAPPER.sub("", key).rpartition(".")
    return Key(path, Role.BASE if of_base else Role.SAVED, attribute)


class Modules:
    """A model's modules, by their paths here, in earlier releases and in related models."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._by_path = dict(model.named_modules(remove_duplicate=False))

    def get(self, path: str) -> nn.Module | None:
        if path in self._by_path:
            return self._by_path[path]
        spellings = [path]
        if prefix := getattr(self.model, "base_model_prefix", ""):  # with or without a task head
            spellings += [f"{prefix}.{path}", path.removeprefix(f"{prefix}.")]
        spellings = [*map(self._renamed, spellings), *spellings]
        for spelling in spellings:
            if spelling in self._by_path:
                return self._by_path[spelling]
        for spelling in spellings:
            if len(found := self._by_inner_path.get(self._inner(spelling), ())) == 1:
                return next(iter(found))
        return None

    def tied_to(self, module: nn.Module) -> list[nn.Module]:
        """The other modules that have the same weight."""
        every = dict.fromkeys(self._by_path.values())
        weight = module.weight
        return [m for m in every if m is not module and m._parameters.get("weight") is weight]

    @functools.cached_property
    def _containers(self) -> frozenset[str]:
        # In a dual encoder such as CLIP, a path without "text_model" may be the other tower's.
        writes_text = hasattr(self.model, "generate") or placeholder_tokens(self.model)
        return _CONTAINERS | {"text_model"} if writes_text else _CONTAINERS

    def _inner(self, path: str) -> str:
        """The part of a path that a text model shares with a model that holds it."""
        parts = (part for part in unwrapped(path).split(".") if part != "module")  # DDP's wrapper
        inner = dropwhile(self._containers.__contains__, parts)
        return ".".join(_OTHER_NAMES.get(part, part) for part in inner)

    @functools.cached_property
    def _by_inner_path(self) -> dict[str, set[nn.Module]]:
        found = defaultdict(set)
        for path, module in self._by_path.items():
            found[self._inner(path)].add(module)
        return found

    def _renamed(self, path: str) -> str:
        key = f"{path}.weight"
        for renaming in self._renamings:
            key = renaming.rename_source_key(key)[0]
        return key.removesuffix(".weight")

    @functools.cached_property
    def _renamings(self) -> list[Any]:
        if not any(kind.__name__ == "PreTrainedModel" for kind in type(self.model).__mro__):
            return []
        try:
            from transformers.conversion_mapping import get_model_conversion_mapping
            from transformers.core_model_loading import WeightRenaming
        except ImportError:  # Transformers 4
            return []
        transforms = get_model_conversion_mapping(self.model)  # type: ignore[arg-type]
        return [transform for transform in transforms if isinstance(transform, WeightRenaming)]
