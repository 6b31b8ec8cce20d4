"""The variable that turns a plug-in on, and the parts that each value asks for."""

import os


def requested(variable: str, parts: tuple[str, ...], usual: str = "") -> tuple[str, ...]:
    """The value 1 asks for all the parts, or only for the `usual` one if that is given."""
    value = os.environ.get(variable, "")
    words = set() if value in ("", "0") else {word.strip() for word in value.split(",")}
    if not words <= {"1", *parts}:
        raise ValueError(
            f"{variable} is {value!r}; it should be 0, or any of 1, {', '.join(parts)} "
            "with commas between them"
        )
    return tuple(p for p in parts if p in words or ("1" in words and usual in ("", p)))
