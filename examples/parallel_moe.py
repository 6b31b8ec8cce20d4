"""Spread an MoE layer over processes, and check each form against the whole layer.

    torchrun --nproc-per-node 2 examples/parallel_moe.py
    torchrun --nproc-per-node 4 examples/parallel_moe.py --tensor-ranks 2

It uses NCCL with a GPU for each process, and gloo on CPUs or where processes share a GPU.
"""

import argparse
import datetime
import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import segment_gemm as sg


def connect() -> torch.device:
    gpus, device = torch.cuda.device_count(), torch.device("cpu")
    if gpus:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(device)
    backend = "nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo"
    dist.init_process_group(backend, timeout=datetime.timedelta(minutes=2))
    return device


@torch.no_grad()
def run(device: torch.device, tensor_ranks: int) -> None:
    groups: dict[str, Any] = {}
    place = dist.get_rank()
    if tensor_ranks > 1:
        backend, names = dist.get_backend(), ("expert", "tensor")
        shape = dist.get_world_size() // tensor_ranks, tensor_ranks
        mesh = init_device_mesh(
            "cuda" if backend == "nccl" else "cpu",
            shape,
            mesh_dim_names=names,
            backend_override=dict.fromkeys(names, backend),  # or torch may add NCCL to gloo
        )
        groups = {"expert_group": mesh["expert"], "tensor_group": mesh["tensor"]}
        place = mesh.get_local_rank("expert")

    # The same seed gives every rank the same layer. For a real checkpoint, use
    # ParallelMoE.from_pretrained, which never holds the whole of it.
    torch.manual_seed(0)
    whole = sg.moe.MoE(256, 128, 15, 3).to(device, torch.bfloat16)
    batch = torch.randn(16, 256).to(device, torch.bfloat16)
    own = batch[place % 16 :]

    replicated = sg.parallel.ParallelMoE(whole, **groups)
    sharded = sg.parallel.ParallelMoE(whole, **groups, tokens="sharded", decode_capacity=16)
    for call, x in ((replicated, batch), (sharded, own), (sharded.decode, own)):
        torch.testing.assert_close(call(x), whole(x), atol=0.005, rtol=0.02)
    print(f"rank {dist.get_rank()} on {device} matches the whole layer: {sharded.extra_repr()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tensor-ranks", type=int, default=1, help="ranks that split one expert")
    tensor_ranks = parser.parse_args().tensor_ranks
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun, as in: torchrun --nproc-per-node 2 " + __file__)
    if tensor_ranks < 1 or int(os.environ["WORLD_SIZE"]) % tensor_ranks:
        parser.error(f"--tensor-ranks is {tensor_ranks}; it should divide the number of processes")
    run(connect(), tensor_ranks)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
