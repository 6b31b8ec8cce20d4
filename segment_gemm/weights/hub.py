"""A model's or an adapter's files: a folder or a Hub id, JSON, and a config's language model."""

import glob
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

Config = dict[str, Any]

MAX_CONFIG_BYTES = 32 * 2**20
MAX_DEPTH = 32  # of objects and lists in one another
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)")
_LFS_POINTER = b"version https://git-lfs"
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "a string",
    list: "a list",
    dict: "an object",
}

LANGUAGE_MODELS = ("text_config", "llm_config", "language_config")
# Keys that may lead to the MoE layers of a model. Vision and audio settings are left unread.
NESTED = re.compile("text|llm|vlm|language|thinker|talker|decoder|ffn|moe")


class Folder:
    """On disk, or on the Hub, whose files are downloaded as they are needed, all from one commit.

    `kind` says what it should hold, such as "adapter", for errors. `options` are the Hub client's.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        kind: str,
        revision: str | None = None,
        subfolder: str | None = None,
        **options: Any,
    ) -> None:
        self._root, self._inner = Path(os.path.expanduser(source)), PurePosixPath(subfolder or "")
        self._kind, self._revision, self._repo = kind, revision, None
        self._asked: set[str] = set()
        self._options = options
        if _is_hub_id(source):
            self._repo = str(source)
        elif not source or not os.path.isdir(self._root / self._inner):
            raise ValueError(f"there is no folder {self._root / self._inner if source else ''}")
        elif revision:
            raise ValueError(f"revision= is for a Hub id, and {source} is a folder; leave it out")

    def fetch(self, *names: str) -> Path:
        """The folder on disk, with those of these files that exist."""
        held = self._root / self._inner  # after the first download, a commit's, which never changes
        names = tuple(name for name in names if not (self._asked and (held / name).is_file()))
        if self._repo and not self._asked.issuperset(names):
            from huggingface_hub import constants, snapshot_download

            if constants.HF_HUB_OFFLINE:  # or it lists a commit's files
                self._options["local_files_only"] = True
            wanted = [glob.escape(str(self._inner / name)) for name in names]
            try:
                root = snapshot_download(
                    self._repo, revision=self._revision, allow_patterns=wanted, **self._options
                )
            except Exception as error:  # the client's and its HTTP library's share no base class
                raise ValueError(
                    f"there is no folder {self._repo}, and the Hub gave no {self._kind} "
                    f"of that id: {error}"
                ) from error
            self._root, self._revision = Path(root), Path(root).name  # it is named for the commit
            self._asked.update(names)
        return self._root / self._inner

    def find(self, *names: str) -> Path | None:
        """The first of these files that exists. The later ones are not downloaded."""
        return next(
            (path for name in names if os.path.isfile(path := self.fetch(name) / name)), None
        )

    def settings(self, name: str) -> Config:
        """A JSON file's object, which is empty if there is no such file."""
        return read_json(path) if (path := self.find(name)) else {}


def _is_hub_id(source: str | os.PathLike[str]) -> bool:
    return (
        isinstance(source, str) and bool(_HUB_ID.fullmatch(source)) and not os.path.exists(source)
    )


def locate(
    source: str | os.PathLike[str], kind: str, revision: str | None = None, **options: Any
) -> tuple[Folder, Path | None]:
    """For a source that may also be one of the folder's files: the folder, and that file."""
    if os.path.isfile(path := Path(os.path.expanduser(source))):
        return Folder(path.parent, kind, revision), path
    if not os.path.isdir(path) and not _is_hub_id(source):
        raise ValueError(f"there is no file or folder {path}")
    return Folder(source, kind, revision, **options), None


def read_json(path: Path, max_bytes: int = MAX_CONFIG_BYTES) -> Config:
    if (size := path.stat().st_size) > max_bytes:
        raise ValueError(f"{path} has {size} bytes; it should have at most {max_bytes}")
    refuse_pointer(path)
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} holds a {type(value).__name__}; it should hold an object")
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [inner for each in members for inner in each if isinstance(inner, (dict, list))]
    if level:
        raise ValueError(f"{path} is nested too deeply; it should have at most {MAX_DEPTH} levels")
    return value


def refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")


def setting(section: Config, key: str, kind: type, default: Any = None) -> Any:
    """A value of that JSON type, or `default` where the key is absent or null."""
    if (value := section.get(key)) is None:
        return default
    if kind is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    if kind in (int, float):
        fits = type(value) in (int, kind) and abs(value) < 2**63
    else:
        fits = isinstance(value, kind) or (kind is bool and value in (0, 1))
    if not fits:
        raise ValueError(f"the setting {key} is {value!r:.80}; it should be {_KINDS[kind]}")
    return value


def language_model(config: Config) -> Config:
    """The settings of a multimodal model's language model, or else the model's own."""
    for key in LANGUAGE_MODELS:
        if inner := setting(config, key, dict):
            return language_model({"model_type": config.get("model_type")} | inner)
    return config


def sections(config: Config) -> Iterator[Config]:
    """The configuration, then those of the language models inside it."""
    yield config
    for key, value in config.items():
        if isinstance(value, dict) and NESTED.search(key):
            yield from sections(value)
