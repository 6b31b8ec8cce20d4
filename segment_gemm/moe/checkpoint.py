"""Reads one MoE layer of a Hugging Face safetensors checkpoint, whole or one rank's share."""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from . import families, refusals
from .families import FAMILIES, ROUTING

CONFIG, INDEX, SINGLE = "config.json", "model.safetensors.index.json", "model.safetensors"
DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
UNQUANTISED = "pass a bf16, fp16 or fp32 checkpoint, such as one dequantised and saved again"
READS = 64  # one read spans at most this fraction of the module's weights, or MIN_READ bytes
MIN_READ = 2**18
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")

# Other families' names within a layer, and those that this reader uses for them.
RENAMED = {
    "e_score_correction_bias": "gate.e_score_correction_bias",
    "gate.moe_statics.e_score_correction_bias": "gate.e_score_correction_bias",
    "moe_statics.e_score_correction_bias": "gate.e_score_correction_bias",
    "input_linear.weight": "experts.gate_up_proj",
    "output_linear.weight": "experts.down_proj",
    "router.layer.weight": "router.weight",
}


class Entry(NamedTuple):
    key: str  # its whole name in the file
    path: Path
    shape: tuple[int, ...]
    dtype: torch.dtype


class Part(NamedTuple):
    """Some of a stored tensor, and where it goes."""

    name: str
    target: Tensor
    box: list[range]  # the indices on each axis of the stored tensor


class Share(NamedTuple):
    """What a module holds of a layer's routed experts."""

    experts: range
    intermediate: range


class Layer:
    """One layer's tensors, by their names after the layer's prefix. Opening reads only headers."""

    def __init__(
        self, source: str | os.PathLike[str], layer: int | str, revision: str | None
    ) -> None:
        path, repo = Path(source).expanduser(), None
        if not path.exists():
            if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
                raise ValueError(f"there is no file or folder {path}")
            path = _download(repo := source, revision, [CONFIG, INDEX])
        elif revision is not None:
            raise ValueError(
                f"revision is {revision!r}, but {path} is a local path; leave it out, "
                "or pass a Hub id that is not also a local path"
            )
        folder = path if path.is_dir() else path.parent
        self.config = _read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
        refusals.check_supported(self.config, layer)
        if self.config.get("quantization_config"):
            raise ValueError(f"{source} is quantised ({CONFIG} says so); {UNQUANTISED}")
        if path.is_dir():
            path /= INDEX if (path / INDEX).exists() else SINGLE
        if path.suffix == ".json":
            shards = _read_index(path)
        else:
            if repo:
                _download(repo, folder.name, [SINGLE])
            with _opened(path) as file:
                shards = dict.fromkeys(file.keys(), path.name)
        self.prefix = _prefix(shards, layer, self._title)
        shards = {key: shard for key, shard in shards.items() if key.startswith(self.prefix)}
        needed = sorted(set(shards.values()))
        if repo:
            _download(repo, folder.name, needed)
        self.entries: dict[str, Entry] = {}
        for shard in needed:
            self._read_header(folder / shard, [key for key in shards if shards[key] == shard])

        self.router = self._first("gate.weight", "router.weight").removesuffix("weight")
        self.experts, self.hidden = self._shape(f"{self.router}weight", 2)
        self.down = self._first(
            "experts.down_proj", "experts.0.down_proj.weight", "experts.0.w2.weight"
        )
        self.fused = self.down == "experts.down_proj"
        gates = "experts.gate_up_proj", "experts.0.gate_proj.weight", "experts.0.w3.weight"
        self.gated = any(name in self.entries for name in gates)
        plural = "shared_experts.down_proj.weight" in self.entries
        self.shared = "shared_experts" if plural else "shared_expert"

    def _read_header(self, path: Path, keys: list[str]) -> None:
        with _opened(path) as file:
            for key in keys:
                view = file.get_slice(key)
                if (dtype := view.get_dtype()) not in DTYPES:
                    raise ValueError(f"{key} has dtype {dtype}; {UNQUANTISED}")
                name = RENAMED.get(name := key.removeprefix(self.prefix), name)
                if name in self.entries:
                    raise ValueError(f"{key} and {self.entries[name].key} are the same thing twice")
                self.entries[name] = Entry(key, path, tuple(view.get_shape()), DTYPES[dtype])

    def _first(self, *names: str) -> str:
        for name in names:
            if name in self.entries:
                return name
        raise ValueError(f"{self._title} has no {' or '.join(self.prefix + n for n in names)}")

    @property
    def _title(self) -> str:
        family = self.config.get("model_type")
        return f"the checkpoint of model_type {family!r}" if family else "the checkpoint"

    def _shape(self, name: str, ndim: int) -> tuple[int, ...]:
        if len(shape := self.entries[self._first(name)].shape) != ndim:
            raise ValueError(f"{self.entries[name].key} has shape {shape}; it should be {ndim}-D")
        return shape

    @property
    def dtype(self) -> torch.dtype:
        return self.entries[self.down].dtype

    @property
    def has_fp32_router(self) -> bool:
        """Beside narrower experts, so on purpose: rounding it would choose other experts."""
        return self.entries[f"{self.router}weight"].dtype == torch.float32 != self.dtype

    @property
    def transposed(self) -> bool:
        """Either matrix may be square, but not both, so together their shapes tell."""
        if not (self.fused and self.gated):
            return False
        up, down = self._shape("experts.gate_up_proj", 3), self._shape(self.down, 3)
        return up[1] == down[2] == self.hidden

    @property
    def intermediate(self) -> int:
        return self._shape(self.down, 3 if self.fused else 2)[-2 if self.transposed else -1]

    @property
    def whole_share(self) -> Share:
        return Share(range(self.experts), range(self.intermediate))

    def options(self, given: dict[str, Any]) -> dict[str, Any]:
        """`MoE`'s arguments and `interleaved`: from the tensors, the configuration and `given`."""
        refusals.check_clamp(self.config, given.get("activation"))
        has = self.entries.__contains__
        shared_down = f"{self.shared}.down_proj.weight"
        sizes = {
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_experts": self.experts,
            "gated": self.gated,
            "expert_bias": has("experts.down_proj_bias"),
            "router_bias": has(f"{self.router}bias"),
            "correction_bias": has(f"{self.router}e_score_correction_bias"),
            "shared_intermediate_size": self._shape(shared_down, 2)[1] if has(shared_down) else 0,
            "shared_gate": has("shared_expert_gate.weight"),
        }
        if fixed := sorted(given.keys() & sizes.keys()):
            raise TypeError(f"the checkpoint's tensors decide {', '.join(fixed)}; leave it out")
        if given.get("interleaved") and not (self.fused and self.gated):
            raise ValueError(
                "interleaved=True describes a fused experts.gate_up_proj, but this checkpoint "
                "has none; leave it out"
            )
        options = families.options_of(self.config, given)
        if self.has_fp32_router and "fp32_router" not in given:
            options["fp32_router"] = True
        needed = (*ROUTING, "interleaved") if self.fused and self.gated else ROUTING
        if missing := ", ".join(f"{name}=" for name in needed if options.get(name) is None):
            settings = families.language_model(self.config)
            cause = f"the routing of model_type {settings.get('model_type')!r} is untested"
            if families.family_of(settings) in FAMILIES:
                cause = f"{CONFIG} does not settle every option"
            raise ValueError(f"{cause if self.config else f'there is no {CONFIG}'}; pass {missing}")
        return options | sizes

    def check(self, whole: Any, interleaved: bool) -> None:
        """Raises unless the tensors match those of a whole `MoE`, one to one. It may be on meta."""
        shapes: dict[str, tuple[int, ...]] = {}
        for part in self._parts(whole, self.whole_share, interleaved):
            ends = tuple(indices[-1] + 1 for indices in part.box)
            shapes[part.name] = tuple(map(max, ends, shapes.get(part.name, ends)))
        for name, wanted in shapes.items():
            if (entry := self.entries[self._first(name)]).shape != wanted:
                raise ValueError(f"{entry.key} has shape {entry.shape}; it should be {wanted}")
        unused = self.entries.keys() - shapes.keys()
        if f"{self.shared}.down_proj.weight" in unused:  # a shared expert of width 0
            unused = {name for name in unused if not name.startswith("shared_expert")}
        if unused:
            raise ValueError(
                f"MoE has no place for {self.entries[min(unused)].key} ({len(unused)} such tensors "
                f"in {self._title}); call fused_experts from the model's own layer instead"
            )

    def read_into(self, module: Any, share: Share, interleaved: bool) -> None:
        """Fill an `MoE`, or one rank's part of it, reading nothing that it does not hold."""
        most = max(sum(p.nbytes for p in module.parameters()) // READS, MIN_READ)
        parts = list(self._parts(module, share, interleaved))
        with torch.no_grad():
            for part in tqdm(parts, self.prefix, leave=False, disable=None, delay=2):
                self._copy(part, most)

    def _parts(self, module: Any, share: Share, interleaved: bool) -> Iterator[Part]:
        router, shared = module.router, module.shared_expert
        corrected, correction = f"{self.router}e_score_correction_bias", router.correction_bias
        if correction is not None and len(self.entries[corrected].shape) == 2:  # ERNIE's is a row
            correction = correction[None]
        replicated = {
            f"{self.router}weight": router.weight,
            f"{self.router}bias": router.bias,
            corrected: correction,
        }
        if shared is not None:
            replicated |= _projections(self.shared, shared.w13.weight, shared.w2.weight)
            replicated["shared_expert_gate.weight"] = shared.gate and shared.gate.weight
        for name, target in replicated.items():
            if target is not None:
                yield Part(name, target, [range(size) for size in target.shape])
        yield from (
            self._fused(module, share, interleaved) if self.fused else self._separate(module, share)
        )

    def _separate(self, module: Any, share: Share) -> Iterator[Part]:
        """Each expert's matrices have names of their own."""
        hidden, inner, numbered = range(self.hidden), share.intermediate, "w2" in self.down
        for expert, w13, w2 in zip(share.experts, module.w13, module.w2, strict=True):
            for name, target in _projections(f"experts.{expert}", w13, w2, numbered).items():
                yield Part(name, target, [hidden, inner] if target is w2 else [inner, hidden])

    def _fused(self, module: Any, share: Share, interleaved: bool) -> Iterator[Part]:
        """All experts are stacked, and any gate is one tensor with the up projection."""
        hidden, inner, full = range(self.hidden), share.intermediate, self.intermediate
        up = "gate_up_proj" if self.gated else "up_proj"
        if interleaved:
            runs = [range(2 * inner.start + half, 2 * inner.stop, 2) for half in (0, 1)]
        else:
            runs = [inner, range(full + inner.start, full + inner.stop)][: 1 + self.gated]
        for at, expert in enumerate(share.experts):
            parts = [
                Part(up, target, [rows, hidden])
                for target, rows in zip(module.w13[at].chunk(len(runs)), runs, strict=True)
            ]
            parts.append(Part("down_proj", module.w2[at], [hidden, inner]))
            if module.w13_bias is not None:
                for target, rows in zip(module.w13_bias[at].chunk(len(runs)), runs, strict=True):
                    parts.append(Part(f"{up}_bias", target, [rows]))
            if module.w2_bias is not None:
                parts.append(Part("down_proj_bias", module.w2_bias[at], [hidden]))
            for name, target, box in parts:
                if self.transposed:
                    target, box = target.t(), box[::-1]
                yield Part(f"experts.{name}", target[None], [range(expert, expert + 1), *box])

    def _copy(self, part: Part, most: int) -> None:
        """Pages of a mapped file count as memory until it is closed, so about `most` bytes are read
        each time that it is opened."""
        entry, box = self.entries[part.name], part.box
        axis = max(len(box) - 2, 0)
        row_bytes = math.prod(entry.shape[axis + 1 :]) * entry.dtype.itemsize * box[axis].step
        rows = max(most // row_bytes, 1)
        for start in range(0, len(box[axis]), rows):
            some = [*box[:axis], box[axis][start : start + rows], *box[axis + 1 :]]
            with _opened(entry.path) as file:
                span = tuple(slice(indices[0], indices[-1] + 1) for indices in some)
                value = file.get_slice(entry.key)[span]
                value = value[tuple(slice(None, None, indices.step) for indices in some)]
                part.target.narrow(axis, start, len(some[axis])).copy_(value)
                del value  # which keeps the mapping alive


def _projections(stem: str, w13: Tensor, w2: Tensor, numbered: bool = False) -> dict[str, Tensor]:
    names = ("w1", "w3", "w2") if numbered else ("gate_proj", "up_proj", "down_proj")
    matrices = *w13.split(w2.shape[1]), w2
    pairs = zip(names[-len(matrices) :], matrices, strict=True)
    return {f"{stem}.{name}.weight": matrix for name, matrix in pairs}


def _prefix(keys: Iterable[str], layer: int | str, title: str) -> str:
    blocks = {m[1] for key in keys if (m := re.match(r"(|.*?\.)(experts|router\.layer)\.", key))}
    if not blocks:
        raise ValueError(f"{title} has no experts, or has them under names that MoE cannot read")
    if isinstance(layer, str):
        found = [block for block in blocks if block.rstrip(".") == layer.rstrip(".")]
    else:  # the heads for multi-token prediction number their layers anew
        found = [block for block in blocks if f".{layer}." in f".{block}"]
        found = [block for block in found if "mtp" not in block] or found
    if len(found) == 1:
        return found[0]
    names = [b.rstrip(".") for b in sorted(found or blocks, key=lambda b: (len(b), b))]
    if found:
        raise ValueError(f"layer {layer} is ambiguous; pass one of {names} as layer")
    some = names if len(names) <= 4 else [*names[:2], "...", names[-1]]
    raise ValueError(f"layer {layer!r} has no experts; the layers that do are {some}")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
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
