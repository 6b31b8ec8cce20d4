"""What a PEFT `adapter_config.json` says about an adapter's arithmetic."""

import contextlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from . import unsloth
from .keys import unwrapped
from .patterns import Patterns

MERGE = "merge it into a copy of the base model with PEFT's merge_and_unload() and serve that"

# These select tensors, describe training, or matter only with an initialisation that is refused.
_INERT = frozenset(
    """astra_config base_model_name_or_path corda_config eva_config exclude_modules fan_in_fan_out
    inference_mode layers_pattern layers_to_transform loftq_config lora_dropout lora_ga_config
    megatron_core merge_weights monteclora_config qalora_group_size revision runtime_config
    target_modules velora_config""".split()
)
# Trainers and people add keys of their own. One with any of these words only describes the run,
_DESCRIPTIVE = frozenset(
    """4bit 8bit architectures author axolotl batch checkpoint checkpointing comment comments commit
    created dataset datasets date description dropout dtype epoch epochs framework gradient learning
    library license llamafactory loraplus lorap loss lr metadata name note notes optimizer path
    remark remarks seed seq step steps swift tags timestamp tokenizer train trained trainer training
    trl unsloth url version wandb warmup""".split()
)
# unless it also speaks of the arithmetic.
_ARITHMETIC = re.compile(r"alpha|scal|rank|layout|init|merge|fuse|transpos|dora|rslora|pissa")
_READ = frozenset(
    """alpha_pattern auto_mapping bias ensure_weight_tying init_lora_weights lora_alpha lora_bias
    lora_B_layout modules_to_save peft_type peft_version r rank_pattern target_parameters task_type
    trainable_token_indices unsloth_fused_expert_lora use_dora use_rslora""".split()
)
_REFUSED = {
    "alora_invocation_tokens": "an aLoRA adapter starts in the middle of a row; run it with PEFT",
    "arrow_config": "Arrow routes tokens between adapters; load those adapters one by one",
    "enable_lora": f"this is the retired MergedLinear layout; {MERGE}",
    "kasa_config": f"KaSA changes the base weights; {MERGE}",
    "layer_replication": f"it adds layers to the base model; {MERGE}",
    "megatron_config": f"its factors are sharded for Megatron; {MERGE}",
    "use_bdlora": f"its factors are block-diagonal; {MERGE}",
    "use_qalora": "QA-LoRA pools the layer's input; run it with PEFT",
}
_PLAIN_INITS = ("true", "false", "gaussian", "orthogonal", "mica", "nora", "eva")
_BIASES = ("none", "all", "lora_only")
# PEFT saves these for a task_type, and its early releases did not list them in modules_to_save.
_TASK_HEADS = {
    "SEQ_CLS": ("classifier", "score"),
    "TOKEN_CLS": ("classifier", "score"),
    "QUESTION_ANS": ("qa_outputs",),
}
_PEFT_DEFAULT_ALPHA = 8


@dataclass(frozen=True)
class Config:
    alpha: float
    alpha_pattern: Patterns
    rslora: bool
    dora: bool
    parameters: tuple[str, ...]  # target_parameters
    version: str | None  # of PEFT
    rank: int | None
    rank_pattern: Patterns
    b_layouts: unsloth.BLayouts
    bias: str  # which of the model's biases were trained
    lora_bias: bool
    saved: tuple[str, ...]  # modules_to_save
    keeps_ties: bool  # ensure_weight_tying
    tokens: Mapping[str, list[int]]  # trainable_token_indices, by the end of a module's path

    def unties(self, path: str) -> bool:
        """Whether PEFT gives the embedding at `path` a weight that no other module shares."""
        return path.endswith(self.saved) and not self.keeps_ties

    def tokens_of(self, path: str) -> list[int] | None:
        return next((ids for end, ids in self.tokens.items() if path.endswith(end)), None)

    def targets_parameter(self, path: str) -> bool:
        return any(f".{path}".endswith(f".{target}") for target in self.parameters)

    def stated_ranks(self, path: str) -> list[int]:
        """Those that the config may mean for `path`. Some releases reorder the patterns."""
        return [] if self.rank is None else [*map(int, self.rank_pattern.matching(path)), self.rank]

    def check_rank(self, path: str, rank: int) -> None:
        """The scale depends on the rank, so a config that states another leaves it in doubt."""
        if self.rank is None or rank in (self.rank_pattern.candidates(path) or [self.rank]):
            return
        if rank not in (stated := [*self.rank_pattern.matching(path)] or [self.rank]):
            raise ValueError(
                f"{path} has factors of rank {rank}, but the config says {int(stated[0])}, so its "
                "scale is not known; remove any padding from the factors, or correct r and "
                "rank_pattern"
            )

    def scale(self, path: str, rank: int) -> float:
        """For the module that the file calls `path`."""
        alpha = next(self.alpha_pattern.matching(path), self.alpha)
        return alpha / (math.sqrt(rank) if self.rslora else rank)


def parse(raw: object) -> Config:
    """Raises ValueError unless the adapter is one whose arithmetic the kernels reproduce."""
    if not isinstance(raw, Mapping):
        raise ValueError(f"the config is a {type(raw).__name__}; it should be a JSON object")
    _check_format(raw)
    for key, value in raw.items():
        if key in _INERT or key in _READ or not value or _only_describes(str(key)):
            continue
        unknown = "this setting is unknown and may change the result; remove it if it does not"
        raise ValueError(f"the config sets {key} to {value!r:.80}: {_REFUSED.get(key, unknown)}")
    _check_init(raw.get("init_lora_weights"))
    return Config(
        alpha=_number("lora_alpha", raw.get("lora_alpha", _PEFT_DEFAULT_ALPHA)),
        alpha_pattern=_patterns("alpha_pattern", raw.get("alpha_pattern") or {}),
        rslora=_rslora(raw),
        dora=_flag(raw, "use_dora"),
        parameters=_names(raw, "target_parameters"),
        version=str(raw["peft_version"]) if raw.get("peft_version") else None,
        rank=_rank(raw.get("r")),
        rank_pattern=_patterns("rank_pattern", raw.get("rank_pattern") or {}),
        b_layouts=unsloth.b_layouts(raw),
        bias=_bias(raw.get("bias")),
        lora_bias=_flag(raw, "lora_bias"),
        saved=_names(raw, "modules_to_save") + _task_heads(raw.get("task_type")),
        keeps_ties=_flag(raw, "ensure_weight_tying"),
        tokens=_tokens(raw.get("trainable_token_indices") or {}),
    )


def _only_describes(key: str) -> bool:
    words = re.split(r"[\W_]+", key.lower())
    is_remark = key.startswith(("_comment", "//", "#"))
    return is_remark or not (_DESCRIPTIVE.isdisjoint(words) or _ARITHMETIC.search(key.lower()))


def _rank(value: object) -> int | None:
    return None if value is None else _whole_number("r", value)


def _tokens(raw: object) -> dict[str, list[int]]:
    """A list is for the input embedding, whatever its path."""
    name, found = "trainable_token_indices", {}
    for end, ids in (raw if isinstance(raw, Mapping) else {"": raw}).items():
        if not isinstance(ids, list | tuple | range):
            raise ValueError(f"{name} holds {ids!r:.80}; it should hold lists of token ids")
        found[unwrapped(str(end))] = own = [_whole_number(f"an id in {name}", each) for each in ids]
        if len(set(own)) < len(own):
            raise ValueError(f"{name} lists a token twice, so its row is in doubt")
    return found


def _bias(value: object) -> str:
    if (bias := str(value or "none").strip().lower()) not in _BIASES:
        raise ValueError(f"bias is {value!r:.80}; it should be one of {_BIASES}")
    return bias


def _task_heads(task: object) -> tuple[str, ...]:
    return _TASK_HEADS.get(str(task).strip().upper().removeprefix("TASKTYPE."), ())


def _check_format(raw: Mapping[str, Any]) -> None:
    if "lora_parameters" in raw:
        raise ValueError(
            "the config has lora_parameters, so MLX wrote it; convert the adapter to PEFT's format"
        )
    kind = raw.get("peft_type") or None
    if kind is None and "lora_alpha" not in raw:
        found = [key for key in ("rank", "alpha") if key in raw]
        seen = f"has {' and '.join(found)}" if found else "has neither peft_type nor lora_alpha"
        raise ValueError(
            f"the config {seen}, so PEFT did not write it; "
            'it should be like {"peft_type": "LORA", "r": 8, "lora_alpha": 16}'
        )
    if kind is not None and str(kind).strip().upper().removeprefix("PEFTTYPE.") != "LORA":
        raise ValueError(f"peft_type is {kind!r}; only 'LORA' is served, so run it with PEFT")


def _check_init(init: object) -> None:
    if init is None or str(init).strip().lower() in _PLAIN_INITS:
        return
    raise ValueError(
        f"init_lora_weights is {init!r}, so the adapter may belong to edited base weights; "
        "export it as plain LoRA with PEFT's "
        f"save_pretrained(path_initial_model_for_weight_conversion=...), or {MERGE}"
    )


def _number(name: str, value: object) -> float:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = float(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e30:
        raise ValueError(f"{name} is {value!r:.80}; it should be a finite number")
    return float(value)


def _whole_number(name: str, value: object) -> int:
    if not (number := _number(name, value)).is_integer():
        raise ValueError(f"{name} is {value!r:.80}; it should be a whole number")
    return int(number)


def _flag(raw: Mapping[str, Any], key: str) -> bool:
    value = raw.get(key)
    if isinstance(value, str):
        value = {"true": True, "false": False}.get(value.strip().lower(), value)
    if value not in (None, False, True):
        raise ValueError(f"{key} is {value!r:.80}; it should be true or false")
    return bool(value)


def _rslora(raw: Mapping[str, Any]) -> bool:
    """No tensor shows which scale was trained, so the config must leave no doubt."""
    if not (rslora := _flag(raw, "use_rslora")) and raw.get("use_rslora"):
        raise ValueError(
            f"use_rslora is the text {raw['use_rslora']!r}, which PEFT takes for true; it should "
            "be true or false, with no quotes"
        )
    return rslora


def _names(raw: Mapping[str, Any], key: str) -> tuple[str, ...]:
    names = raw.get(key) or ()
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, list | tuple | set) or not all(isinstance(n, str) for n in names):
        raise ValueError(f"{key} is {names!r:.80}; it should be a list of names")
    return tuple(map(unwrapped, names))


def _patterns(name: str, raw: object) -> Patterns:
    if not isinstance(raw, Mapping):
        raise ValueError(f"{name} is {raw!r:.80}; it should map module names to numbers")
    return Patterns(
        name, {unwrapped(str(key)): _number(f"{name}[{key!r:.80}]", raw[key]) for key in raw}
    )
