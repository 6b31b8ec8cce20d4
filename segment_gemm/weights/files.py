"""The files of a Hugging Face safetensors checkpoint, on disk or on the Hub."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from . import hub

CONFIG, INDEX, SINGLE = "config.json", "model.safetensors.index.json", "model.safetensors"
MAX_INDEX_BYTES = 256 * 2**20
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
_ONE_OF_SEVERAL = re.compile(r"-\d+-of-(?!0*1\.)\d+\.")


class TensorHeader(NamedTuple):
    """A tensor, as its file's header describes it."""

    key: str  # its whole name in the file
    path: Path
    shape: tuple[int, ...]
    dtype: str  # safetensors' name for it


class Files:
    """A checkpoint, from its folder, its Hub id or one of its files."""

    def __init__(
        self, source: str | os.PathLike[str], revision: str | None, **options: Any
    ) -> None:
        self.folder, self._file = hub.locate(source, "checkpoint", revision, **options)
        self.config = self.folder.settings(CONFIG)
        self.lone_shard: Path | None = None  # one of several, with no index of the others

    def shards(self) -> dict[str, str]:
        """The name of each tensor's file. A shard brings those that its index lists."""
        path = self._file or self._main_file()
        if path.suffix == ".json":
            return read_index(path)
        with opened(path) as file:
            own = dict.fromkeys(file.keys(), path.name)
        if path.name != SINGLE and (index := self.folder.find(INDEX)):
            if path.name in (listed := read_index(index)).values():
                return listed | own
        self.lone_shard = path if _ONE_OF_SEVERAL.search(path.name) else None
        return own

    def _main_file(self) -> Path:
        """The one that Transformers reads. Saving again as one file leaves the old index behind."""
        if named := hub.setting(self.config, "transformers_weights", str):
            _check_beside(f"{CONFIG}'s transformers_weights", named)
        names = [named] if named else [SINGLE, INDEX]
        return self.folder.find(*names) or self.folder.fetch() / names[0]

    def headers(self, shards: dict[str, str], prefix: str) -> Iterator[TensorHeader]:
        """The tensors whose names start so, with any that their files hold and the index omits."""
        listed: dict[str, list[str]] = {}
        for key, shard in shards.items():
            if key.startswith(prefix):
                listed.setdefault(shard, []).append(key)
        folder = self.folder.fetch(*listed)
        for shard, keys in sorted(listed.items()):
            with opened(path := folder / shard) as file:
                held = file.keys()
                if absent := set(keys).difference(held):
                    raise ValueError(f"{path} has no {min(absent)}, though the index puts it there")
                for key in held:
                    if key.startswith(prefix) and shards.get(key, shard) == shard:
                        view = file.get_slice(key)
                        yield TensorHeader(key, path, tuple(view.get_shape()), view.get_dtype())


class Box(NamedTuple):
    """Some of a stored tensor."""

    header: TensorHeader
    indices: Sequence[range]  # on each of its first axes


class OpenFiles(ExitStack):
    """Reads tensors, and closes the files each time that it has read `most` bytes.

    The pages of a mapped file count as memory until it is closed, but opening it parses its whole
    header. So files are neither kept open throughout nor opened for each tensor.
    """

    def __init__(self, most: int) -> None:
        super().__init__()
        self.most, self._touched = most, 0
        self._files: dict[Path, Any] = {}

    def view(self, box: Box) -> Tensor:
        """It keeps its file mapped, so it should be copied and then dropped."""
        if self._touched >= self.most:
            self.close()
            self._files, self._touched = {}, 0
        if (path := box.header.path) not in self._files:
            self._files[path] = self.enter_context(opened(path))
        span = tuple(slice(indices[0], indices[-1] + 1) for indices in box.indices)
        value: Tensor = self._files[path].get_slice(box.header.key)[span]
        steps = zip(value.shape, value.stride(), strict=True)
        self._touched += value.itemsize * (1 + sum((size - 1) * step for size, step in steps))
        return value[tuple(slice(None, None, indices.step) for indices in box.indices)]


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    if not os.path.isfile(path):
        raise ValueError(f"there is no file {path}; the checkpoint should be whole, as safetensors")
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(
            f"{path} is damaged, a Git LFS pointer or not safetensors ({error}); fetch it again"
        ) from error


def read_index(path: Path) -> dict[str, str]:
    shards = hub.read_json(path, MAX_INDEX_BYTES).get("weight_map") if path.is_file() else None
    if not isinstance(shards, dict):
        raise ValueError(f"{path} has no weight_map; pass the checkpoint's folder or its {INDEX}")
    for key, shard in shards.items():
        _check_beside(f"the file of {key} in the index's weight_map", shard)
    return shards


def _check_beside(what: str, name: object) -> None:
    if not isinstance(name, str) or os.path.basename(name) != name:
        raise ValueError(f"{what} is {name!r:.80}; it should name a file beside it")
