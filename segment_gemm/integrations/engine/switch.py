"""The variable that turns a plug-in on, and the parts that each value asks for."""

import os


def requested(variable: str, parts: tuple[str, ...]) -> tuple[str, ...]:
    value = os.environ.get(variable, "")
    words = set() if value in ("", "0") else {word.strip() for word in value.split(",")}
    if not words <= {"1", *parts}:
        raise ValueError(
            f"{variable} is {value!r}; it should be 0, or any of 1, {', '.join(parts)} "
            "with commas between them"
        )
    return tuple(part for part in parts if words & {part, "1"})
