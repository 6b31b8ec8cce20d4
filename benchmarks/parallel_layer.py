"""What ParallelMoE costs on one rank, beside fused_experts, on Qwen3-30B-A3B's layer.

Times are of eager calls, taken in turns. One rank sends nothing, so this says nothing of a network.
"""

import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import configs
import script
import torch
import torch.distributed as dist
from tabulate import tabulate
from torch import Tensor

import segment_gemm as sg
from segment_gemm.bench.measure import TOLERANCE, worst_row_error

ROUNDS, CALLS = 11, 5
BASE = "fused_experts"
LAYER_SIZES = "hidden_size", "moe_intermediate_size", "num_experts", "num_experts_per_tok"


def sample_us(call: Callable[[], Tensor], device: torch.device) -> float:
    if device.type == "cpu":
        began = time.perf_counter()
        call()
        return (time.perf_counter() - began) * 1e6
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    time.sleep(0.02)  # so that no contender inherits a GPU at its power limit
    call()
    start.record()
    for _ in range(CALLS):
        call()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end) / CALLS


def reference(layer: sg.moe.MoE, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    y = torch.zeros_like(x, dtype=torch.float32)
    for expert, (w13, w2) in enumerate(zip(layer.w13, layer.w2, strict=True)):
        rows, slots = (ids == expert).nonzero(as_tuple=True)
        gate, up = (x[rows].float() @ w13.float().T).chunk(2, 1)
        y[rows] += (gate * gate.sigmoid() * up) @ w2.float().T * weights[rows, slots, None]
    return y


def measure(layer: sg.moe.MoE, tokens: int) -> list[dict[str, Any]]:
    x = layer.w2.new_empty(tokens, layer.w2.shape[1]).normal_()
    choice = layer.router.choose(layer.router(x), "auto")
    replicated = sg.parallel.ParallelMoE(layer)
    sharded = sg.parallel.ParallelMoE(layer, tokens="sharded", decode_capacity=tokens)
    calls: dict[str, Callable[[], Tensor]] = {
        BASE: lambda: sg.moe.fused_experts(x, layer.w13, layer.w2, *choice),
        f"router + {BASE}": lambda: layer(x),
        "replicated": lambda: replicated(x),
        "sharded": lambda: sharded(x),
        "sharded, decode": lambda: sharded.decode(x),
    }
    want = reference(layer, x, *choice)
    for name, call in calls.items():
        if (error := worst_row_error(call(), want)) > TOLERANCE:
            raise SystemExit(f"{name} is wrong at {tokens} tokens: a row is off by {error:.3g}")
    rounds = [[sample_us(call, x.device) for call in calls.values()] for _ in range(ROUNDS)]
    times = dict(zip(calls, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    return [
        {"tokens": tokens, "call": name, "us": round(us, 1), "ratio": round(us / times[BASE], 3)}
        for name, us in times.items()
    ]


@torch.no_grad()
def main() -> None:
    parser = script.parser(__doc__, "a dry run on the CPU")
    args = script.parse(parser, None)
    model = configs.TINY_QWEN3 if args.tiny else configs.QWEN3_30B
    sizes, counts = [model[key] for key in LAYER_SIZES], (8, 32) if args.tiny else (1024, 8192)
    device, backend = ("cpu", "gloo") if args.tiny else ("cuda", "nccl")
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        torch.manual_seed(0)
        layer = sg.moe.MoE(*sizes, device=device, dtype=torch.bfloat16)
        rows = [row for tokens in counts for row in measure(layer, tokens)]
        print(tabulate(rows, headers="keys"), flush=True)
        if args.json:
            about = script.about(torch.device(device)) | {"backend": backend, "layer": sizes}
            args.json.write_text(json.dumps(about | {"rows": rows}, indent=1) + "\n")
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
