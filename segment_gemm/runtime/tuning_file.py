"""The file that `segment-gemm tune` writes. Users keep it, so its format has a version."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from segment_gemm.scheduler.decisions import Choices

FORMAT, VERSION = "segment_gemm tuning", 1
MAX_BYTES, MAX_ROWS = 2**20, 2**16


class Steps(NamedTuple):
    """A layer's choices for the calls that have from `first` to `last` rows."""

    first: int
    last: int
    choices: Choices


class TuningFile(NamedTuple):
    gpu: str
    sms: int
    layers: Mapping[str, Sequence[Steps]]  # by `tuned.layer_of`


def write(path: Path, file: TuningFile) -> None:
    """The old file stays until the new one is whole."""
    layers = {name: [each._asdict() for each in steps] for name, steps in file.layers.items()}
    saved = {"format": FORMAT, "version": VERSION, **file._replace(layers=layers)._asdict()}  # type: ignore[arg-type]
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("w") as opened:
            print(json.dumps(saved, indent=1), file=opened, flush=True)
            os.fsync(opened.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path) -> TuningFile:
    """A `ValueError` says what is wrong with it."""
    if not path.is_file():
        raise ValueError("there is no such file")
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(f"it has {size} bytes, and the limit is {MAX_BYTES}")
    try:
        saved = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is damaged: {error}") from None
    if not isinstance(saved, dict) or saved.pop("format", None) != FORMAT:
        raise ValueError("it is not a tuning file")
    if type(version := saved.pop("version", None)) is not int or version != VERSION:
        raise ValueError(f"it has version {version!r:.20}, and this release reads {VERSION}")
    gpu, sms, layers = _fields("the file", saved, gpu=str, sms=int, layers=dict)
    _fields("layers", layers, **dict.fromkeys(layers, list))
    found = {name: [_steps(f"{name!r:.200}", each) for each in layers[name]] for name in layers}
    return TuningFile(gpu, sms, found)


def _steps(layer: str, saved: Any) -> Steps:
    steps = Steps(*_fields(f"an entry of {layer}", saved, first=int, last=int, choices=dict))
    _fields(f"the choices of {layer}", steps.choices, **dict.fromkeys(steps.choices, str))
    if not 1 <= steps.first <= steps.last <= MAX_ROWS:
        rows = f"{steps.first} to {steps.last}"
        raise ValueError(f"it is damaged: {layer} has rows {rows:.40}, not within 1 to {MAX_ROWS}")
    return steps


def _fields(place: str, saved: Any, /, **types: type) -> list[Any]:
    """The values of an object that has just these keys."""
    if not isinstance(saved, dict):
        raise ValueError(f"it is damaged: {place} is {saved!r:.60}, and not an object")
    for key in types | saved:
        if type(saved.get(key)) is not types.get(key):
            fault = f"needs {key!r:.200} as {types[key].__name__}" if key in types else ""
            raise ValueError(f"it is damaged: {place} {fault or f'has the unknown {key!r:.60}'}")
    return [saved[key] for key in types]
