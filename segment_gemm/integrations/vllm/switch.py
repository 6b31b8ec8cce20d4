"""The variable that turns the plug-in on, and the parts that each value asks for."""

import os

SWITCH = "SEGMENT_GEMM_VLLM"
PARTS = {"": (), "0": (), "1": ("lora", "moe"), "lora": ("lora",), "moe": ("moe",)}


def is_on() -> bool:
    """False for a value that `requested` refuses."""
    return bool(PARTS.get(os.environ.get(SWITCH, "")))


def requested() -> tuple[str, ...]:
    value = os.environ.get(SWITCH, "")
    if value not in PARTS:
        raise ValueError(f"{SWITCH} is {value!r}; it should be 1, lora, moe or 0")
    return PARTS[value]
