"""Checks what a caller passes to `Pool.use`, and puts it in one form."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from torch import Tensor

from segment_gemm.lora.planning import MAX_ROWS
from segment_gemm.runtime import checks
from segment_gemm.scheduler.lora import MAX_NAMES

MAX_STRENGTH = 1000.0  # it multiplies x @ A.T, which may then be rounded to fp16

Entry = str | Mapping[str, float] | None


def strengths_of(names: Sequence[Entry]) -> list[dict[str, float]]:
    """For each entry, the strength of each name in it."""
    if isinstance(names, str | bytes | set | frozenset | Mapping) or not hasattr(names, "__len__"):
        raise TypeError(
            f"names is a {type(names).__name__}; it should be a list with one name per row"
        )
    checks.count("the number of names", len(names), 1, MAX_NAMES)
    return [_strengths(entry) for entry in names]


def _strengths(entry: Any) -> dict[str, float]:
    if entry is None:
        return {}
    if isinstance(entry, str):
        return {entry: 1.0}
    if not isinstance(entry, Mapping):
        raise TypeError(
            f"an adapter's name is {entry!r:.80}; it should be a string, None or {{name: strength}}"
        )
    for name, strength in entry.items():
        if not isinstance(strength, Real) or isinstance(strength, bool):
            raise TypeError(
                f"the strength of {name!r:.80} is {strength!r:.80}; it should be a number"
            )
        if not math.fabs(strength) <= MAX_STRENGTH:
            raise ValueError(
                f"the strength of {name!r:.80} is {strength}; it should be from {-MAX_STRENGTH:g} "
                f"to {MAX_STRENGTH:g}"
            )
    return {name: float(strength) for name, strength in entry.items()}


def lengths_of(lengths: Sequence[int] | Tensor | None, names: int) -> list[int] | None:
    if lengths is None:
        return None
    values: Any = lengths.tolist() if hasattr(lengths, "tolist") else lengths
    if not isinstance(values, Sequence) or isinstance(values, str | bytes):
        raise TypeError(f"lengths is {lengths!r:.80}; it should be a list of integers")
    if len(values) != names:
        raise ValueError(f"lengths has {len(values)} entries; it should have {names}, like names")
    checked = [checks.count("an entry of lengths", length, 0, MAX_ROWS) for length in values]
    checks.count("the sum of lengths", sum(checked), 0, MAX_ROWS)
    return checked
