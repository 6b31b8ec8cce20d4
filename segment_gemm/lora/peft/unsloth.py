"""What Unsloth adds to a config: the order of the columns in stacked experts' lora_B."""

from collections.abc import Mapping
from typing import Any, NamedTuple

RECORD, B_LAYOUT = "unsloth_fused_expert_lora", "lora_B_layout"
RANK_MAJOR, BY_EXPERT = "rank_major", "grouped_by_expert"


class BLayouts(NamedTuple):
    by_parameter: dict[str, str]
    default: str | None

    def of(self, parameter: str) -> str | None:
        """None if the config does not tell."""
        return self.by_parameter.get(parameter, self.default)


def b_layouts(raw: Mapping[str, Any]) -> BLayouts:
    """PEFT's is rank-major. Unsloth has written both, and at first did not say which.

    It also keeps a copy of its keys in `auto_mapping`, which survives when PEFT saves the config.
    """
    mapping = raw.get("auto_mapping")
    mapping = mapping if isinstance(mapping, Mapping) else {}
    stated = raw if raw.get(RECORD) or raw.get(B_LAYOUT) else mapping
    record = _object(RECORD, stated.get(RECORD), ("lora_A_layout", B_LAYOUT, "parameters"))
    _layout(f"{RECORD}.lora_A_layout", record.get("lora_A_layout"), (BY_EXPERT,))
    by_parameter = {}
    for name, entry in _object(f"{RECORD}.parameters", record.get("parameters")).items():
        where = f"{RECORD}.parameters.{name:.80}"
        entry = _object(where, entry, (B_LAYOUT, "num_experts"))
        if layout := _layout(f"{where}.{B_LAYOUT}", entry.get(B_LAYOUT)):
            by_parameter[name] = layout
    flat = _layout(B_LAYOUT, stated.get(B_LAYOUT))
    unstated = None if record or mapping.get("unsloth_fixed") else RANK_MAJOR
    default = _layout(f"{RECORD}.{B_LAYOUT}", record.get(B_LAYOUT)) or flat or unstated
    return BLayouts(by_parameter, default)


def _object(name: str, value: object, known: tuple[str, ...] | None = None) -> dict[str, Any]:
    if not isinstance(value := {} if value is None else value, Mapping):
        raise ValueError(f"{name} is {value!r:.80}; it should be a JSON object")
    for key in value:
        if known is not None and key not in known:
            raise ValueError(
                f"{name} has {key!r:.80}: this setting is unknown and may change the result; "
                "remove it if it does not"
            )
    return {str(key): each for key, each in value.items()}


def _layout(name: str, value: Any, known: tuple[str, ...] = (RANK_MAJOR, BY_EXPERT)) -> str | None:
    if value is not None and value not in known:
        raise ValueError(f"{name} is {value!r:.80}; it should be one of {known}")
    return value
