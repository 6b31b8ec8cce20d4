"""The files of a Hugging Face safetensors checkpoint, on disk or on the Hub."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

CONFIG, INDEX, SINGLE = "config.json", "model.safetensors.index.json", "model.safetensors"
FLOATS = ("BF16", "F16", "F32")
DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I32": torch.int32,
    "U8": torch.uint8,
}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Entry(NamedTuple):
    """A tensor, as its file's header describes it."""

    key: str  # its whole name in the file
    path: Path
    shape: tuple[int, ...]
    dtype: str  # safetensors' name for it


class Files:
    """A checkpoint. A Hub id's files are downloaded as they are needed, all from one commit."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None) -> None:
        self._path, self._repo = Path(source).expanduser(), None
        if not self._path.exists():
            if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
                raise ValueError(f"there is no file or folder {self._path}")
            self._path, self._repo = _download(source, revision, [CONFIG, INDEX]), source
        elif revision is not None:
            raise ValueError(
                f"revision is {revision!r}, but {self._path} is a local path; leave it out, "
                "or pass a Hub id that is not also a local path"
            )
        self._folder = self._path if self._path.is_dir() else self._path.parent

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON file beside the tensors, which is empty if it is absent."""
        if not (path := self._folder / name).exists():
            self._fetch([name])
        return _read_json(path) if path.exists() else {}

    def shards(self) -> dict[str, str]:
        """The name of each tensor's file."""
        path = self._path
        if path.is_dir():
            path /= INDEX if (path / INDEX).exists() else SINGLE
        if path.suffix == ".json":
            return _read_index(path)
        self._fetch([SINGLE])
        with opened(path) as file:
            return dict.fromkeys(file.keys(), path.name)

    def entries(self, shards: dict[str, str]) -> Iterator[Entry]:
        """Those of some of `shards()`. Only headers are read."""
        self._fetch(needed := sorted(set(shards.values())))
        for shard in needed:
            with opened(path := self._folder / shard) as file:
                for key in (key for key in shards if shards[key] == shard):
                    view = file.get_slice(key)
                    yield Entry(key, path, tuple(view.get_shape()), view.get_dtype())

    def _fetch(self, names: list[str]) -> None:
        if self._repo:
            _download(self._repo, self._folder.name, names)


class Box(NamedTuple):
    """Some of a stored tensor."""

    entry: Entry
    indices: Sequence[range]  # on each of its first axes


def view_of(file: Any, box: Box) -> Tensor:
    """It keeps the file mapped, and the pages that it touches count as memory until it is freed."""
    span = tuple(slice(indices[0], indices[-1] + 1) for indices in box.indices)
    value: Tensor = file.get_slice(box.entry.key)[span]
    return value[tuple(slice(None, None, indices.step) for indices in box.indices)]


def read(boxes: Iterable[Box], device: torch.device) -> dict[Entry, Tensor]:
    """Contiguous copies. Opening a file parses its whole header, so each is opened once."""
    boxes, values = list(boxes), {}
    for path in {box.entry.path for box in boxes}:
        with opened(path) as file:
            for box in (box for box in boxes if box.entry.path == path):
                values[box.entry] = view_of(file, box).to(
                    device, copy=True, memory_format=torch.contiguous_format
                )
    return values


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise ValueError(f"there is no file {path}; the checkpoint should be whole, as safetensors")
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(
            f"{path} is damaged, a Git LFS pointer or not safetensors ({error}); fetch it again"
        ) from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} holds a {type(value).__name__}; it should hold an object")
    return value


def _read_index(path: Path) -> dict[str, str]:
    shards = _read_json(path).get("weight_map")
    if not isinstance(shards, dict):
        raise ValueError(f"{path} has no weight_map; pass the checkpoint's folder or its {INDEX}")
    for key, shard in shards.items():
        if not isinstance(shard, str) or os.path.basename(shard) != shard:
            raise ValueError(f"{path} puts {key} in {shard!r}; it should name a file beside it")
    return shards


def _download(repo: str, revision: str | None, names: list[str]) -> Path:
    """The folder of the files, whose name is their commit."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repo, revision=revision, allow_patterns=names))
    except Exception as error:  # the client's errors and its HTTP library's share no base class
        raise ValueError(
            f"there is no folder {repo}, and the Hub gave no checkpoint of that id: {error}"
        ) from error
