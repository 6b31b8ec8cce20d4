"""The variable that turns the plug-in on, and the parts that each value asks for."""

import os

SWITCH = "SEGMENT_GEMM_VLLM"
PARTS = ("lora", "moe", "moe4")


def refusal(cause: str) -> RuntimeError:
    return RuntimeError(f"segment_gemm cannot go on: {cause}. Unset {SWITCH} to run without it.")


def requested() -> tuple[str, ...]:
    value = os.environ.get(SWITCH, "")
    words = set() if value in ("", "0") else {word.strip() for word in value.split(",")}
    if not words <= {"1", *PARTS}:
        raise ValueError(
            f"{SWITCH} is {value!r}; it should be 0, or any of 1, {', '.join(PARTS)} "
            "with commas between them"
        )
    return tuple(part for part in PARTS if words & {part, "1"})
