"""Stops start-up unless every rank runs the plug-in alike."""

from datetime import timedelta

import torch.distributed as dist

PATIENCE = timedelta(minutes=2)


def agree(variable: str, choice: str) -> None:
    """Each rank posts its `choice` in the group's store. One without the plug-in would join no
    collective of ours, but it shows there by its silence."""
    if (world := dist.get_world_size()) == 1:
        return
    store = dist.distributed_c10d._get_default_store()
    store.set(f"{variable}/{dist.get_rank()}", choice)
    for rank in range(world):
        try:
            store.wait([key := f"{variable}/{rank}"], PATIENCE)
            theirs = store.get(key).decode()
        except RuntimeError:
            theirs = "no sign of the plug-in"
        if theirs != choice:
            raise RuntimeError(
                f"rank {dist.get_rank()} has {choice}, but rank {rank} has {theirs}; install "
                f"segment_gemm on every node, and give {variable} the same value there"
            )
