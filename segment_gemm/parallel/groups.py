"""One process group: who owns what, and the collectives that the parallel layers use."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from segment_gemm.runtime import checks


def share(count: int, parts: int, part: int) -> range:
    """Consecutive runs, of which the first `count % parts` are one longer."""
    length, longer = divmod(count, parts)
    return range(part * length + min(part, longer), (part + 1) * length + min(part + 1, longer))


class GroupAxis:
    """The ranks that split one dimension. Given None, this rank has all of it."""

    def __init__(self, name: str, group: Any) -> None:
        self.group, self.rank, self.size = None, 0, 1
        self._on_host = False
        if group is None:
            return
        if isinstance(group, dist.DeviceMesh):
            if group.ndim != 1:
                raise ValueError(
                    f"{name} is a {group.ndim}-D DeviceMesh; pass one dimension, as mesh[name]"
                )
            group = group.get_group()
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"{name} is a {type(group).__name__}; it should be a ProcessGroup that this rank "
                "belongs to, or a 1-D DeviceMesh"
            )
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        self._on_host = "cuda:nccl" not in dist.get_backend_config(group)

    def share(self, count: int) -> range:
        return share(count, self.size, self.rank)

    def gather(self, value: object, device: torch.device | None) -> list[Any]:
        """Every rank's `value`. NCCL sends it from `device`, or else from the current GPU."""
        values = [value] * self.size
        if self.size > 1:
            with torch.cuda.device(device) if device and device.type == "cuda" else nullcontext():
                dist.all_gather_object(values, value, self.group)
        return values

    def sum_(self, x: Tensor) -> None:
        if self.size > 1:
            staged = self._staged(x)
            dist.all_reduce(staged, group=self.group)
            if staged is not x:
                x.copy_(staged)

    def all_to_all(
        self, out: Tensor, x: Tensor, got: list[int] | None = None, sent: list[int] | None = None
    ) -> Tensor:
        """Send each rank its `sent` rows of `x`, or an equal part, and fill `out` in rank order."""
        if self.group is None:
            return out.copy_(x)
        staged = self._staged(x)
        landed = out if staged is x else torch.empty_like(out, device="cpu")
        dist.all_to_all_single(landed, staged, got, sent, group=self.group)
        return out if landed is out else out.copy_(landed)

    def _staged(self, x: Tensor) -> Tensor:
        """Gloo's support for GPU tensors varies by collective and by release."""
        if not (x.is_cuda and self._on_host):
            return x
        checks.not_capturing("a collective on a group without NCCL", x)
        return x.cpu()


def axes(expert_group: Any, tensor_group: Any) -> tuple[GroupAxis, GroupAxis]:
    """With neither group, all ranks split the experts."""
    if not dist.is_available():
        raise RuntimeError("this build of torch has no torch.distributed")
    if not dist.is_initialized():
        raise RuntimeError(
            "there is no process group; start the program with torchrun and call "
            "torch.distributed.init_process_group() first"
        )
    if expert_group is None and tensor_group is None:
        expert_group = dist.group.WORLD
    return GroupAxis("expert_group", expert_group), GroupAxis("tensor_group", tensor_group)
