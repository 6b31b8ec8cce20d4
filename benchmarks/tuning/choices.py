"""The key under which the sweeps save the time of one of the scheduler's choices."""

import dataclasses
from enum import Enum
from typing import Any

from segment_gemm.scheduler.tiles import Tile


def _fields(choice: Any) -> dict[str, Any]:
    """Of a tile or of a named tuple, less those that have their default."""
    if isinstance(choice, Tile):
        defaults = {field.name: field.default for field in dataclasses.fields(Tile)}
        values = dataclasses.asdict(choice)
    else:
        defaults, values = choice._field_defaults, choice._asdict()
    found = {}
    for name, value in values.items():
        if isinstance(value, Tile):
            found |= _fields(value)
        elif name != "reason" and (name, value) not in defaults.items():
            found[name] = value.name.lower() if isinstance(value, Enum) else value
    return found


def key_of(choice: Any) -> str:
    """Its fields by name, so that neither a new wording nor a new optional field changes it."""
    if choice is None or isinstance(choice, bool):
        return "yes" if choice else "no"
    return " ".join(f"{name}={value}" for name, value in sorted(_fields(choice).items()))
