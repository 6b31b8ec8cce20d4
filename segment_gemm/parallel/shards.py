"""Fills one rank's part of an MoE layer, from a whole layer in memory or from a checkpoint."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from segment_gemm.moe.layer import MoE
from segment_gemm.moe.loading.experts import Share
from segment_gemm.moe.loading.reader import StoredLayer
from segment_gemm.runtime import devices
from segment_gemm.weights.fp8 import Quantized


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

    def quantized(self, share: Share) -> list[Quantized]:
        """A copy of the share of a quantised w13 and w2, which leaves `fill` the rest."""
        w13, w2 = self.layer.w13, self.layer.w2
        _, hidden, inner = w2.shape
        rows = [half + row for half in range(0, w13.shape[1], inner) for row in share.intermediate]
        return [
            w13.part(share.experts, rows, range(hidden)),
            w2.part(share.experts, range(hidden), share.intermediate),
        ]

    def fill(self, shard: Any) -> None:
        layer, experts, inner = self.layer, _cut(shard.experts), _cut(shard.intermediate)
        for own, whole in ((shard.w13, layer.w13), (shard.w13_bias, layer.w13_bias)):
            if isinstance(whole, torch.Tensor):
                halves = whole[experts].unflatten(1, (-1, layer.w2.shape[2]))[:, :, inner]
                own.view(halves.shape).copy_(halves)
        if isinstance(layer.w2, torch.Tensor):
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
        self._stored = StoredLayer(
            MoE, self.source, self.layer, self.revision, self.dtype, self.options
        )
        return self._stored.whole, devices.resolve(self.device)

    def quantized(self, share: Share) -> list[Quantized]:
        """A quantised w13 and w2 for `fill` to read the share into."""
        return self._stored.allocate(share, devices.resolve(self.device))

    def fill(self, shard: Any) -> None:
        self._stored.read_into(shard, Share(shard.experts, shard.intermediate))
