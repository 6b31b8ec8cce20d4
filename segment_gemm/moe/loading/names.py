"""What a checkpoint's names and headers say of one MoE layer: its matrices, sizes and options."""

import os
import re
from collections.abc import Iterable
from typing import Any

import torch

from segment_gemm.weights import files, hub
from segment_gemm.weights.files import CONFIG, DTYPES, TensorHeader
from segment_gemm.weights.schemes import MODELOPT_FILE, Quantization, settings_beside
from segment_gemm.weights.stored import Scheme

from . import families, refusals
from .experts import Expert, ExpertFiles, Share, plain_name
from .families import FAMILIES, ROUTING, Options

CONFIG_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


class LayerFiles(ExpertFiles):
    """The experts with their router, any shared expert, and what config.json says of them."""

    def __init__(
        self, source: str | os.PathLike[str], layer: int | str, revision: str | None
    ) -> None:
        self._files = files.Files(source, revision)
        self.config = self._files.config
        refusals.check_supported(self.config, layer)
        self._quantization = Quantization.of(self.config)
        shards, family = self._files.shards(), self.config.get("model_type")
        title = f"the checkpoint of model_type {family!r}" if family else "the checkpoint"
        prefix = _prefix(shards, layer, title)
        super().__init__(self._files.headers(shards, prefix), prefix, title, self._scheme_of)

        self.router = self.first("gate", "router")
        plural = any(name.startswith("shared_experts.") for name in self.headers)
        self.shared = "shared_experts" if plural else "shared_expert"
        self.experts, self.hidden = self._size(self.router)

    def _scheme_of(self, key: str, header: TensorHeader) -> Scheme:
        if self._quantization is None:
            if not (settings := settings_beside(self._files.folder)):
                raise ValueError(
                    f"{header.key} has dtype {header.dtype}, but there is no "
                    f"quantization_config in {CONFIG} and no {MODELOPT_FILE} to describe it"
                )
            self._quantization = Quantization(settings)
        return self._quantization.scheme_of(key)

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
    def shared_width(self) -> int:
        down, up = f"{self.shared}.down_proj", f"{self.shared}.up_proj"
        return self._size(self.first(down))[1] if self.has(down) or self.has(up) else 0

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

    def shared_expert(self) -> Expert:
        return self._apart(self.shared, range(self.shared_width), numbered=False)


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
