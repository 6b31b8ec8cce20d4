"""Opens an adapter: a folder, a Hub id or a state dict. Shapes come first, data on request."""

import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from segment_gemm.lora.model.sharding import HeldPart, is_dtensor
from segment_gemm.weights import hub

from .config import Config, parse

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
MAX_CONFIG_BYTES = 8 * 2**20

Location = str | os.PathLike[str] | Mapping[str, Tensor]


@dataclass(frozen=True)
class Source:
    config: Config
    shapes: dict[str, tuple[int, ...]]
    read: Callable[[str], Tensor]

    def expect(self, name: str, shape: tuple[int, ...], why: str) -> None:
        if self.shapes[name] != shape:
            raise ValueError(f"{name} has shape {self.shapes[name]}; it should be {shape} {why}")

    def floats(self, name: str) -> Tensor:
        """On its own device and in its own dtype, with its values unchecked."""
        value = self.read(name)
        if not value.is_floating_point() or value.itemsize < 2:
            raise ValueError(
                f"{name} has dtype {value.dtype}; it should be a float of 16 bits or more"
            )
        return value

    def finite(self, name: str) -> Tensor:
        """The same with its values checked, which waits for its device."""
        if not (value := self.floats(name)).isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity; use an earlier checkpoint")
        return value

    def cut(self, parts: Mapping[str, HeldPart]) -> "Source":
        """One that gives only these parts of these tensors. `shapes` stay whole."""

        def read(name: str) -> Tensor:
            if (part := parts.get(name)) is None:
                return self.read(name)
            whole = self.read(name)
            runs = [whole.narrow(part.axis, run.start, len(run)) for run in part.runs]
            return torch.cat(runs, part.axis)

        return replace(self, read=read) if parts else self


@contextmanager
def opened(
    source: Location, config: Any, subfolder: str | None, revision: str | None
) -> Iterator[Source]:
    if isinstance(source, Mapping):
        if config is None:
            raise ValueError("a state dict needs config=, a dict or PEFT's LoraConfig")
        if subfolder or revision:
            raise ValueError("a state dict has no subfolder= or revision=; leave them out")
        yield _in_memory(_given(config), source)
        return
    if not isinstance(source, str | os.PathLike):
        raise ValueError(
            f"source is a {type(source).__name__}; it should be a folder, a Hub id or a state dict"
        )
    if (given := Path(os.path.expanduser(source))).is_file():
        raise ValueError(f"{given} is a file; pass the adapter's folder, {given.parent}")
    folder = hub.Folder(source, "adapter", revision, subfolder)
    parsed = parse(_read_config(folder)) if config is None else _given(config)
    if (path := folder.find(*WEIGHTS)) is None:
        raise ValueError(f"{folder.fetch()} has neither {' nor '.join(WEIGHTS)}")
    hub.refuse_pointer(path)
    if path.suffix == ".bin":
        yield _in_memory(parsed, _unpickle(path))
        return
    try:
        with safe_open(path, framework="pt") as file:
            shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}
            yield Source(parsed, shapes, file.get_tensor)
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or cut short ({error}); copy it again") from error


def _given(config: Any) -> Config:
    return parse(config.to_dict() if hasattr(config, "to_dict") else config)


def _in_memory(config: Config, tensors: object) -> Source:
    if not isinstance(tensors, Mapping):
        raise ValueError(f"the weights are a {type(tensors).__name__}; they should be a state dict")
    for key, value in tensors.items():
        if not isinstance(key, str) or not isinstance(value, Tensor):
            raise ValueError(
                f"the state dict maps {key!r} to a {type(value).__name__}; "
                "it should map names to tensors"
            )
        if is_dtensor(value):
            raise ValueError(f"{key} is a DTensor; every rank should be given the whole tensor")
        if value.is_meta or value.layout != torch.strided:
            raise ValueError(f"{key} is a meta or sparse tensor; it should hold dense data")
    shapes = {key: tuple(value.shape) for key, value in tensors.items()}
    return Source(config, shapes, tensors.__getitem__)


def _read_config(folder: hub.Folder) -> object:
    if (path := folder.find(CONFIG)) is None:
        inner = sorted(found.parent.name for found in folder.fetch().glob(f"*/{CONFIG}"))
        hint = f"; pass subfolder=, one of {inner[:8]}" if inner else ""
        raise ValueError(f"{folder.fetch()} has no {CONFIG}{hint}")
    return hub.read_json(path, MAX_CONFIG_BYTES)


def _unpickle(path: Path) -> object:
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(
            f"{path} is damaged or holds more than tensors ({type(error).__name__}); "
            "copy it again, or save the adapter as safetensors"
        ) from error
