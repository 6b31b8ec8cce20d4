"""Fills one rank's part of an MoE layer, from a whole layer in memory or from a checkpoint."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from .. import devices
from ..moe import checkpoint
from ..moe.layer import MoE

READS = 64  # a read spans at most this fraction of the rank's weights, or LEAST_READ bytes
LEAST_READ = 2**18

Part = tuple[str, Tensor, list[range]]  # a stored tensor, where it goes, and which of it does


def _cut(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)


class Resident:
    """A whole layer in memory."""

    def __init__(self, layer: MoE) -> None:
        self.layer = layer

    def open(self) -> tuple[MoE, torch.device]:
        if not isinstance(self.layer, MoE):
            raise TypeError(f"layer is a {type(self.layer).__name__}; it should be a moe.MoE")
        if self.layer.w2.is_meta:
            raise ValueError("layer is on the meta device; use ParallelMoE.from_pretrained")
        return self.layer, self.layer.w2.device

    def fill(self, shard: Any) -> None:
        layer, experts, inner = self.layer, _cut(shard.experts), _cut(shard.intermediate)
        for own, whole in ((shard.w13, layer.w13), (shard.w13_bias, layer.w13_bias)):
            if whole is not None:
                halves = whole[experts].unflatten(1, (-1, layer.w2.shape[2]))[:, :, inner]
                own.view(halves.shape).copy_(halves)
        shard.w2.copy_(layer.w2[experts, :, inner])
        if shard.w2_bias is not None and layer.w2_bias is not None:
            shard.w2_bias.copy_(layer.w2_bias[experts])
        shard.router.load_state_dict(layer.router.state_dict())
        if layer.shared_expert is not None:
            shard.shared_expert.load_state_dict(layer.shared_expert.state_dict())


@dataclass
class Stored:
    """A layer of a safetensors checkpoint. The fields are `MoE.from_pretrained`'s arguments."""

    source: str | os.PathLike[str]
    layer: int | str
    revision: str | None
    device: torch.device | str | int | None
    dtype: torch.dtype | None
    options: dict[str, Any]

    def open(self) -> tuple[MoE, torch.device]:
        """The layer on the meta device, checked against the files' headers, and where it goes."""
        self.found = found = checkpoint.Layer(self.source, self.layer, self.revision)
        options = found.options(self.options)
        self.interleaved = options.pop("interleaved", False)
        self.whole = MoE(**options, device="meta", dtype=self.dtype or found.dtype)
        found.pieces(self.whole, self.interleaved)
        return self.whole, devices.resolve(self.device)

    def fill(self, shard: Any) -> None:
        most = max(sum(p.nbytes for p in shard.parameters()) // READS, LEAST_READ)
        routed = self._fused(shard) if self.found.fused else self._separate(shard)
        parts = [*self._replicated(shard), *routed]
        for part in tqdm(parts, self.found.prefix, leave=False, disable=None, delay=2):
            self.found.copy_part(*part, most)

    def _replicated(self, shard: Any) -> Iterator[Part]:
        self.whole.router, self.whole.shared_expert = shard.router, shard.shared_expert
        for name, target, *_ in self.found.pieces(self.whole, self.interleaved):
            if not name.startswith("experts."):
                yield name, target, [range(size) for size in target.shape]

    def _separate(self, shard: Any) -> Iterator[Part]:
        hidden, inner = range(self.found.hidden), shard.intermediate
        for expert, w13, w2 in zip(shard.experts, shard.w13, shard.w2, strict=True):
            for name, target in self.found.expert(expert, w13, w2).items():
                yield name, target, [hidden, inner] if target is w2 else [inner, hidden]

    def _fused(self, shard: Any) -> Iterator[Part]:
        hidden, inner, full = range(self.found.hidden), shard.intermediate, self.whole.w2.shape[2]
        if self.interleaved:
            halves = [range(2 * inner.start + half, 2 * inner.stop, 2) for half in (0, 1)]
        else:
            halves = [inner, range(full + inner.start, full + inner.stop)]
        for at, expert in enumerate(shard.experts):
            parts = [("down_proj", shard.w2[at], [hidden, inner])]
            if shard.w2_bias is not None:
                parts.append(("down_proj_bias", shard.w2_bias[at], [hidden]))
            for half, rows in enumerate(halves):
                parts.append(("gate_up_proj", shard.w13[at].chunk(2)[half], [rows, hidden]))
                if shard.w13_bias is not None:
                    parts.append(("gate_up_proj_bias", shard.w13_bias[at].chunk(2)[half], [rows]))
            for name, target, box in parts:
                if self.found.transposed:
                    target, box = target.t(), box[::-1]
                yield f"experts.{name}", target[None], [range(expert, expert + 1), *box]
