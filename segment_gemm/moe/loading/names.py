"""What a checkpoint's names and headers say of one MoE layer: its matrices, sizes and options."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from segment_gemm.weights import files, hub
from segment_gemm.weights.files import CONFIG, DTYPES, FLOATS, TensorHeader
from segment_gemm.weights.matrix import StoredMatrix
from segment_gemm.weights.schemes import MODELOPT_FILE, Quantization
from segment_gemm.weights.stored import VALUE_SUFFIXES

from . import families, refusals
from .families import FAMILIES, ROUTING, Options

CONFIG_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

STACKED = {"experts.gate_up_proj", "experts.up_proj", "experts.down_proj"}
# Other families' names within a layer, and those that this reader uses for them.
RENAMED = {
    "e_score_correction_bias": "gate.e_score_correction_bias",
    "gate.moe_statics.e_score_correction_bias": "gate.e_score_correction_bias",
    "moe_statics.e_score_correction_bias": "gate.e_score_correction_bias",
    "input_linear.weight": "experts.gate_up_proj",
    "output_linear.weight": "experts.down_proj",
    "router.layer.weight": "router.weight",
}


class Share(NamedTuple):
    """What a module holds of a layer's routed experts."""

    experts: range
    intermediate: range


class MatrixPiece(NamedTuple):
    """Some of a stored matrix W[N, K], plain or quantised."""

    stem: str  # the matrix's name, without that of any of its tensors
    expert: int | None  # where all experts are stacked
    rows: range
    columns: range


class Expert(NamedTuple):
    """The pieces that make an expert's two matrices, each one below the last."""

    w13: list[MatrixPiece]
    w2: list[MatrixPiece]


class LayerFiles:
    """One layer's tensors, by their names after the layer's prefix. Opening reads only headers."""

    def __init__(
        self, source: str | os.PathLike[str], layer: int | str, revision: str | None
    ) -> None:
        self._files = files.Files(source, revision)
        self.config = self._files.config
        refusals.check_supported(self.config, layer)
        self._quantization = Quantization.of(self.config)
        shards = self._files.shards()
        self.prefix = _prefix(shards, layer, self.title)
        self.headers: dict[str, TensorHeader] = {}
        for header in self._files.headers(shards, self.prefix):
            name = RENAMED.get(name := header.key.removeprefix(self.prefix), name)
            if name in self.headers:
                other = self.headers[name].key
                raise ValueError(f"{header.key} and {other} are the same thing twice")
            self.headers[name] = header
        self.quantized = dict(self._quantized_matrices())

        self.router = self.first("gate", "router")
        self.down = self.first("experts.down_proj", "experts.0.down_proj", "experts.0.w2")
        self.fused = self.down == "experts.down_proj"
        gates = "experts.gate_up_proj", "experts.0.gate_proj", "experts.0.w3"
        self.gated = any(map(self.has, gates))
        plural = any(name.startswith("shared_experts.") for name in self.headers)
        self.shared = "shared_experts" if plural else "shared_expert"
        self.experts = self._rows(self.router)
        quantized_router = self.router in self.quantized
        self.hidden = self._rows(self.down) if quantized_router else self._shape(self.router)[1]

    def _quantized_matrices(self) -> Iterator[tuple[str, StoredMatrix]]:
        for name, header in self.headers.items():
            suffix = next(filter(name.endswith, VALUE_SUFFIXES), None)
            if suffix is None or (suffix == ".weight" and header.dtype in FLOATS):
                continue
            if self._quantization is None:
                if not (settings := self._files.folder.settings(MODELOPT_FILE)):
                    raise ValueError(
                        f"{header.key} has dtype {header.dtype}, but there is no "
                        f"quantization_config in {CONFIG} and no {MODELOPT_FILE} to describe it"
                    )
                self._quantization = Quantization(settings)
            stem, key = name.removesuffix(suffix), header.key.removesuffix(suffix)
            yield stem, StoredMatrix(stem, key, self._quantization.scheme_of(key), self.headers)

    def has(self, stem: str) -> bool:
        return stem in self.quantized or plain_name(stem) in self.headers

    def first(self, *stems: str) -> str:
        for stem in stems:
            if self.has(stem):
                return stem
        raise self._missing(*map(plain_name, stems))

    def _missing(self, *names: str) -> ValueError:
        return ValueError(f"{self.title} has no {' or '.join(self.prefix + n for n in names)}")

    @property
    def title(self) -> str:
        family = self.config.get("model_type")
        return f"the checkpoint of model_type {family!r}" if family else "the checkpoint"

    def plain(self, name: str) -> TensorHeader:
        if (header := self.headers.get(name)) is None:
            raise self._missing(name)
        if header.dtype not in FLOATS:
            raise ValueError(
                f"{header.key} has dtype {header.dtype}; MoE reads it only as {' or '.join(FLOATS)}"
            )
        return header

    def _shape(self, stem: str) -> tuple[int, ...]:
        """Of a plain matrix."""
        header, ndim = self.plain(plain_name(stem)), 3 if stem in STACKED else 2
        if len(header.shape) != ndim:
            raise ValueError(f"{header.key} has shape {header.shape}; it should be {ndim}-D")
        return header.shape

    def _rows(self, stem: str) -> int:
        return self.quantized[stem].rows if stem in self.quantized else self._shape(stem)[-2]

    def _width(self, down: str) -> int:
        """An expert's intermediate size. Packing may pad the columns of its down projection."""
        if down not in self.quantized:
            return self._shape(down)[-2 if down in STACKED and self.transposed else -1]
        if down in STACKED:
            return self._rows(self._fused_up) // (1 + self.gated)
        return self._rows(down.replace("down_proj", "up_proj").replace("w2", "w3"))

    @property
    def _fused_up(self) -> str:
        return "experts.gate_up_proj" if self.gated else "experts.up_proj"

    @property
    def dtype(self) -> torch.dtype:
        """A quantised model's is in its configuration, since scales have dtypes of their own."""
        if self._quantization is not None:
            for section in (hub.language_model(self.config), self.config):
                for key in ("dtype", "torch_dtype"):
                    if dtype := CONFIG_DTYPES.get(hub.setting(section, key, str)):
                        return dtype
        for stem in (self.down, self.router):
            if stem not in self.quantized:
                return DTYPES[self.plain(plain_name(stem)).dtype]
        return torch.float16  # GPTQ's, whose files are those with a quantised router

    @property
    def has_fp32_router(self) -> bool:
        """Beside narrower experts, so on purpose: rounding it would choose other experts."""
        header = self.headers.get(plain_name(self.router))
        return header is not None and header.dtype == "F32" and self.dtype != torch.float32

    @property
    def transposed(self) -> bool:
        """Either matrix may be square, but not both, so together their shapes tell."""
        if not (self.fused and self.gated) or self.quantized.keys() & STACKED:
            return False
        return self._shape(self._fused_up)[1] == self._shape(self.down)[2] == self.hidden

    @property
    def intermediate(self) -> int:
        return self._width(self.down)

    @property
    def shared_width(self) -> int:
        down, up = f"{self.shared}.down_proj", f"{self.shared}.up_proj"
        return self._width(self.first(down)) if self.has(down) or self.has(up) else 0

    @property
    def whole_share(self) -> Share:
        return Share(range(self.experts), range(self.intermediate))

    def options(self, given: dict[str, Any]) -> Options:
        """`MoE`'s arguments and `interleaved`: from the tensors, the configuration and `given`."""
        refusals.check_clamp(self.config, given.get("activation"))
        stored = self.headers.__contains__
        sizes = {
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_experts": self.experts,
            "gated": self.gated,
            "expert_bias": stored("experts.down_proj_bias"),
            "router_bias": stored(f"{self.router}.bias"),
            "correction_bias": stored(f"{self.router}.e_score_correction_bias"),
            "shared_intermediate_size": self.shared_width,
            "shared_gate": self.has("shared_expert_gate"),
        }
        if fixed := sorted(given.keys() & sizes.keys()):
            raise TypeError(f"the checkpoint's tensors decide {', '.join(fixed)}; leave it out")
        if given.get("interleaved") and not (self.fused and self.gated):
            raise ValueError(
                "interleaved=True describes a fused experts.gate_up_proj, but this checkpoint "
                "has none; leave it out"
            )
        options, origins = families.options_of(self.config, given)
        settings = hub.language_model(self.config)
        known = families.family_of(settings) in FAMILIES
        if self._files.lone_shard and not known:
            raise ValueError(
                f"{self._files.lone_shard} is one of several shards, and nothing says that it "
                f"holds the whole layer; put the checkpoint's {files.INDEX} beside it"
            )
        for name, found in sizes.items():
            if found < (least := options.get(name) or 0):
                wanted = True if isinstance(found, bool) else f"at least {int(least)}"
                raise ValueError(
                    f"{self.title} holds only part of the layer: its tensors give {name}={found}, "
                    f"and it should be {wanted}, since in {CONFIG} {origins[name]}; pass a folder "
                    "that has all of the layer's shards, and their index"
                )
        if self.has_fp32_router and "fp32_router" not in given:
            options["fp32_router"] = True
        needed = (*ROUTING, "interleaved") if self.fused and self.gated else ROUTING
        if missing := [name for name in needed if options.get(name) is None]:
            cause = f"the routing of model_type {settings.get('model_type')!r} is untested"
            if known:
                unsettled = ", ".join(origins.get(name, f"{name} is None") for name in missing)
                cause = f"{CONFIG} does not settle every option ({unsettled})"
            names = ", ".join(f"{name}=" for name in missing)
            raise ValueError(f"{cause if self.config else f'there is no {CONFIG}'}; pass {names}")
        return Options(options | sizes, origins)

    def routed(self, share: Share, interleaved: bool) -> list[Expert]:
        inner, full = share.intermediate, self.intermediate
        if not self.fused:
            numbered = self.down.endswith("w2")
            return [self._apart(f"experts.{e}", inner, numbered) for e in share.experts]
        if interleaved:
            runs = [range(2 * inner.start + half, 2 * inner.stop, 2) for half in (0, 1)]
        else:
            runs = [inner, range(full + inner.start, full + inner.stop)][: 1 + self.gated]
        hidden = range(self.hidden)
        return [
            Expert(
                [MatrixPiece(self._fused_up, expert, rows, hidden) for rows in runs],
                [MatrixPiece(self.down, expert, hidden, inner)],
            )
            for expert in share.experts
        ]

    def shared_expert(self) -> Expert:
        return self._apart(self.shared, range(self.shared_width), numbered=False)

    def _apart(self, owner: str, inner: range, numbered: bool) -> Expert:
        """An expert whose matrices have names of their own."""
        *ups, down = ("w1", "w3", "w2") if numbered else ("gate_proj", "up_proj", "down_proj")
        hidden = range(self.hidden)
        return Expert(
            [MatrixPiece(f"{owner}.{up}", None, inner, hidden) for up in ups[not self.gated :]],
            [MatrixPiece(f"{owner}.{down}", None, hidden, inner)],
        )


def plain_name(stem: str) -> str:
    """Of the tensor that holds a matrix that is not quantised."""
    return stem if stem in STACKED else f"{stem}.weight"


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
