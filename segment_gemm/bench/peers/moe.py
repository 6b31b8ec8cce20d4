"""Other libraries' expert layers, each with its own sorting on the clock.

Written against vLLM 0.35.0 and triton_kernels 3.5.1.
"""

import json
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from segment_gemm.bench.job import Contender, Ready, Unsupported
from segment_gemm.bench.peers.gemm import returning


def swiglu(rows: Tensor) -> Tensor:
    gate, up = rows.chunk(2, 1)
    return torch.nn.functional.silu(gate) * up


def torch_grouped(x: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, weights: Tensor) -> Ready:
    """Sort, gather, two calls of grouped_mm and a weighted sum."""
    flat, weights = ids.flatten().int(), weights.to(x.dtype)[:, None]
    every = torch.arange(len(w2), dtype=torch.int32, device=x.device)
    positions = torch.arange(len(flat), device=x.device)

    def compute() -> Tensor:
        experts, order = flat.sort()
        ends = torch.searchsorted(experts, every, right=True, out_int32=True)
        mm = partial(torch.nn.functional.grouped_mm, offs=ends)
        rows = mm(swiglu(mm(x.index_select(0, order // ids.shape[1]), w13.mT)), w2.mT)
        back = torch.empty_like(order).scatter_(0, order, positions)
        return torch.bmm(weights, rows.index_select(0, back).view(*ids.shape, -1))[:, 0]

    return returning(compute)


def vllm(x: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, weights: Tensor) -> Ready:
    from vllm.model_executor.layers.fused_moe import fused_moe

    return returning(partial(fused_moe.fused_experts, x, w13, w2, weights, ids.int()))


def vllm_h200_table(x: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, weights: Tensor) -> Ready:
    """With the tiles that vLLM tuned for the H200: it has none for these shapes on the H100."""
    from vllm.model_executor.layers.fused_moe import fused_moe, override_config

    name = f"E={len(w2)},N={w2.shape[2]},device_name=NVIDIA_H200.json"
    path = Path(fused_moe.__file__).parent / "configs" / name
    if not path.exists() or torch.cuda.get_device_capability() != (9, 0):
        raise Unsupported("no table for this shape and GPU")
    tables = {int(m): tiles for m, tiles in json.loads(path.read_bytes()).items() if m.isdigit()}
    tiles = tables[min(tables, key=lambda tokens: abs(tokens - len(x)))]
    plain = vllm(x, w13, w2, ids, weights)

    def run() -> None:
        with override_config(tiles):
            plain.run()

    return plain._replace(run=run)


def triton_kernels_ogs(x: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, weights: Tensor) -> Ready:
    """Two calls of matmul_ogs with fused gather, SwiGLU and scatter, routed as vLLM does it."""
    from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, matmul_ogs
    from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as glue

    from segment_gemm.bench.peers.ogs_gate import interleaved_swiglu

    interleaved = torch.stack(w13.chunk(2, 1), 2).flatten(1, 2).mT
    gate = FusedActivation(FnSpecs("plain_swiglu", interleaved_swiglu, ()), (), 2)
    ids, weights = ids.short(), weights.bfloat16()

    def compute() -> Tensor:
        routing, gather, scatter = glue.make_routing_data(ids, weights, len(w2))
        h = matmul_ogs(x, interleaved, None, routing, gather, fused_activation=gate)
        return matmul_ogs(h, w2.mT, None, routing, None, scatter, gammas=routing.gate_scal)

    return returning(compute)


ON_CPU: dict[str, Contender] = {"torch-grouped": torch_grouped}
ON_GPU: dict[str, Contender] = {
    "vllm": vllm,
    "vllm-h200-table": vllm_h200_table,
    "triton-kernels": triton_kernels_ogs,
    **ON_CPU,
}
