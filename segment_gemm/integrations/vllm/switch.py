"""The variable that turns the plug-in on, and the parts that each value asks for."""

import os

SWITCH = "SEGMENT_GEMM_VLLM"
PARTS = ("lora", "moe", "moe4")


def refusal(cause: str) -> RuntimeError:
    return RuntimeError(f"segment_gemm cannot start: {cause}. Unset {SWITCH} to run without it.")


def _words() -> set[str]:
    value = os.environ.get(SWITCH, "")
    return set() if value in ("", "0") else {word.strip() for word in value.split(",")}


def is_on() -> bool:
    """False for a value that `requested` refuses."""
    return bool(words := _words()) and words <= {"1", *PARTS}


def requested() -> tuple[str, ...]:
    if (words := _words()) and not is_on():
        raise ValueError(
            f"{SWITCH} is {os.environ[SWITCH]!r}; it should be 0, or any of 1, {', '.join(PARTS)} "
            "with commas between them"
        )
    return tuple(part for part in PARTS if words & {part, "1"})
