"""Several adapters as one: their factors side by side, so that a mix runs like any adapter."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from segment_gemm.lora.pool.layers.linear import Factors
from segment_gemm.lora.pool.slots.memory import Cell, Contents, HostAdapter


class ScaledAdapter(NamedTuple):
    host: HostAdapter
    strength: float


def mixed(parts: Sequence[ScaledAdapter], places: Sequence[Factors], max_rank: int) -> Contents:
    """The sum of each part's delta times its strength. No part has gains or saved weights."""
    contents, matrices = Contents(), [part.host.matrices() for part in parts]
    for place in places:
        present = [
            (own, part.strength, part.strength * float(part.host.scales[place.row]))
            for part, own in zip(parts, matrices, strict=True)
            if place.row in part.host.rows
        ]
        if not present:
            continue
        if (rank := sum(own[place.b].shape[-1] for own, _, _ in present)) > max_rank:
            raise ValueError(
                f"their ranks add up to {rank}, over the pool's {max_rank}; attach with "
                f"max_rank={rank}"
            )
        # The slot has one scale. With the largest, no part's B can overflow.
        largest = max((scale for _, _, scale in present), key=abs) or 1.0
        a = [own[place.a] for own, _, _ in present]
        b = [own[place.b] * (scale / largest) for own, _, scale in present]
        contents.matrices[place.a] = torch.cat(a, place.rank_axis)
        contents.matrices[place.b] = torch.cat(b, -1)
        contents.ranks[place.row], contents.scales[place.row] = rank, largest
        if place.affine is not None:
            _add_biases(contents, place.affine, [(own, strength) for own, strength, _ in present])
    return contents


def _add_biases(
    contents: Contents, cell: Cell, parts: Sequence[tuple[dict[Cell, Tensor], float]]
) -> None:
    if biases := [strength * own[cell][1] for own, strength in parts if cell in own]:
        total = torch.stack(biases).sum(0)
        contents.matrices[cell] = torch.stack([torch.ones_like(total), total])
