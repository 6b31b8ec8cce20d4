"""The check at set-up that all ranks built the same layer. It raises on every rank or on none."""

import hashlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from .groups import GroupAxis


class Report(NamedTuple):
    rank: int
    place: tuple[int, int]  # in the expert group and in the tensor group
    facts: dict[str, Any]
    failure: str | None


def checksum(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:12]


def settle(
    experts: GroupAxis,
    tensor: GroupAxis,
    facts: dict[str, Any],
    error: Exception | None,
    device: torch.device | None,
) -> None:
    """Compare `facts` with all other ranks'. `error` is what stopped this rank, if anything did."""
    sizes = {"the size of expert_group": experts.size, "the size of tensor_group": tensor.size}
    failure = None if error is None else f"{type(error).__name__}: {error}"
    own = Report(dist.get_rank(), (experts.rank, tensor.rank), sizes | facts, failure)
    grid: list[list[Report]] = tensor.gather(experts.gather(own, device), device)
    if error is not None:
        raise error
    first, *others = reports = [report for row in grid for report in row]
    for report in reports:
        if report.failure:
            raise ValueError(f"rank {report.rank} could not set up the layer: {report.failure}")
    for name, value in first.facts.items():
        for other in others:
            if other.facts.get(name) != value:
                raise ValueError(
                    f"ranks disagree on {name}: rank {first.rank} has {value!r} and rank "
                    f"{other.rank} has {other.facts.get(name)!r}; all should pass the same layer "
                    "and options"
                )
    for t, row in enumerate(grid):
        if any(report.place != (e, t) for e, report in enumerate(row)):
            raise ValueError(
                "expert_group and tensor_group should cross in this rank alone, as two dimensions "
                f"of a DeviceMesh do; they give the grid {[[r.rank for r in row] for row in grid]}"
            )
