"""Other libraries' expert layers, each with its own sorting on the clock.

Written against vLLM 0.35.0, DeepGEMM 2.8.1, triton_kernels 3.5.1, FlashInfer 0.7.8 and
SonicMoE 0.1.2.
"""

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from segment_gemm.bench.job import Contender, Ready, Unsupported
from segment_gemm.bench.operands import BLOCK
from segment_gemm.bench.peers.gemm import poisoned, returning
from segment_gemm.reference.moe import ACTIVATIONS

ALPHA, LIMIT = 1.702, 7.0  # of GPT-OSS's gate
FP8_TOLERANCE = 0.045  # rounding the gate's result to e4m3 costs about 0.026
# For a layer whose own scales round the input rows too, as vLLM's powers of two do.
ROUNDED_ROWS_TOLERANCE = 0.12  # its worst row is off by about 0.06, or 0.09 on a narrow shard


def activate(rows: Tensor, activation: str = "silu", gated: bool = True) -> Tensor:
    if activation == "gpt_oss":
        gate, up = rows[:, ::2].clamp(max=LIMIT), rows[:, 1::2].clamp(-LIMIT, LIMIT)
        return (up + 1) * gate * torch.sigmoid(ALPHA * gate)
    if not gated:
        return ACTIVATIONS[activation](rows)
    gate, up = rows.chunk(2, 1)
    return ACTIVATIONS[activation](gate) * up


def swiglu_only(peer: Contender, *operands: Any, **options: Any) -> Ready:
    if options:
        raise Unsupported("the benchmark sets it up only for SwiGLU")
    return peer(*operands)


def torch_grouped(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    ids: Tensor,
    weights: Tensor,
    *,
    activation: str = "silu",
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
) -> Ready:
    """Sort, gather, two calls of grouped_mm and a weighted sum."""
    flat, weights = ids.flatten().int(), weights.to(x.dtype)[:, None]
    every = torch.arange(len(w2), dtype=torch.int32, device=x.device)
    positions = torch.arange(len(flat), device=x.device)

    def compute() -> Tensor:
        experts, order = flat.sort()
        ends = torch.searchsorted(experts, every, right=True, out_int32=True)

        def project(rows: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
            rows = torch.nn.functional.grouped_mm(rows, w.mT, offs=ends)
            return rows if bias is None else rows + bias.index_select(0, experts)

        rows = project(x.index_select(0, order // ids.shape[1]), w13, w13_bias)
        rows = project(activate(rows, activation, w13.shape[1] > w2.shape[2]), w2, w2_bias)
        back = torch.empty_like(order).scatter_(0, order, positions)
        return torch.bmm(weights, rows.index_select(0, back).view(*ids.shape, -1))[:, 0]

    return returning(compute)


def vllm(x: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, weights: Tensor) -> Ready:
    from vllm.model_executor.layers.fused_moe import fused_moe

    return returning(partial(fused_moe.fused_experts, x, w13, w2, weights, ids.int()))


def require_block_scales(w: Tensor, scales: Tensor) -> None:
    if scales.shape[1:2] != (-(-w.shape[1] // BLOCK),):
        raise Unsupported("the benchmark sets it up only for scales of 128x128 blocks")


def vllm_fp8(
    x: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, weights: Tensor, *scales: Tensor
) -> Ready:
    from vllm.model_executor.layers.fused_moe import config, fused_moe

    require_block_scales(w13, scales[0])
    scheme = config.fp8_w8a8_moe_quant_config(*scales, block_shape=[BLOCK, BLOCK])
    run = partial(fused_moe.fused_experts, x, w13, w2, weights, ids.int(), quant_config=scheme)
    return returning(run)._replace(tolerance=ROUNDED_ROWS_TOLERANCE)


def deepgemm(
    x: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, weights: Tensor, *scales: Tensor
) -> Ready:
    """The whole FP8 layer, in the steps of vLLM's DeepGemmExperts."""
    require_block_scales(w13, scales[0])
    import deep_gemm
    from vllm.model_executor.layers.fused_moe import deep_gemm_utils as glue
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    deep_gemm.set_pdl(True)
    gemm = partial(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, use_psum_layout=True)
    (experts, hidden, inner), ids, y = w2.shape, ids.int(), poisoned(x, *x.shape)
    rows, alignment = glue.compute_aligned_M_and_alignment(*ids.shape, experts, BLOCK, None)
    gate_up, outputs = x.new_zeros(rows, 2 * inner), x.new_zeros(rows, hidden)

    def run() -> None:
        rounded = fp8_utils.per_token_group_quant_fp8(x, BLOCK)
        *sorted_rows, ends, places, _ = glue.deepgemm_moe_permute(
            *rounded, ids, experts, None, None, use_psum_layout=True
        )
        gemm(tuple(sorted_rows), (w13, scales[0]), gate_up, ends)
        h = fp8_utils.silu_mul_per_token_group_quant_fp8_colmajor(
            gate_up, expert_ends=ends, expert_alignment=alignment
        )
        gemm(h, (w2, scales[1]), outputs, ends)
        glue.deepgemm_unpermute_and_reduce(outputs, ids, weights, places, None, y)

    return Ready(run, lambda: y, ROUNDED_ROWS_TOLERANCE)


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


def _interleaved(w13: Tensor) -> Tensor:
    return torch.stack(w13.chunk(2, 1), 2).flatten(1, 2)


def triton_kernels_ogs(x: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, weights: Tensor) -> Ready:
    """Two calls of matmul_ogs with fused gather, SwiGLU and scatter, routed as vLLM does it."""
    from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, matmul_ogs
    from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as glue

    from segment_gemm.bench.peers.ogs_gate import interleaved_swiglu

    interleaved = _interleaved(w13).mT
    gate = FusedActivation(FnSpecs("plain_swiglu", interleaved_swiglu, ()), (), 2)
    ids, weights = ids.short(), weights.bfloat16()

    def compute() -> Tensor:
        routing, gather, scatter = glue.make_routing_data(ids, weights, len(w2))
        h = matmul_ogs(x, interleaved, None, routing, gather, fused_activation=gate)
        return matmul_ogs(h, w2.mT, None, routing, None, scatter, gammas=routing.gate_scal)

    return returning(compute)


def flashinfer_moe(
    x: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, weights: Tensor, *, atomic: bool
) -> Ready:
    """vLLM's first choice on Hopper, tuned. Its `atomic` form sums in no fixed order."""
    import flashinfer

    if torch.cuda.get_device_capability() != (9, 0) or w2.shape[2] % 32 or x.shape[1] % 8:
        raise Unsupported("it needs compute capability 9.0, and I and H in multiples of 32 and 8")
    up_then_gate = w13.unflatten(1, (2, -1, 32)).flip(1).transpose(1, 2).flatten(1, 3)
    layer = x, ids.int(), weights, up_then_gate, w2, len(w2), ids.shape[1]
    compute = partial(flashinfer.cute_dsl_fused_moe_bf16, *layer, use_fused_finalize=atomic)
    with flashinfer.autotune(True):
        compute()
    return returning(compute)


def sonicmoe(x: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, weights: Tensor) -> Ready:
    """Its one public call that takes the caller's routing, in inference mode."""
    from sonicmoe import enums, moe_general_routing_inputs

    tokens = torch.arange(ids.numel(), dtype=torch.int32, device=x.device) // ids.shape[1]
    up, down = (w.permute(1, 2, 0) for w in (_interleaved(w13), w2))
    layer = x, weights.flatten(), tokens, ids.flatten().int(), up, None, down, None, len(w2)
    options = {"activation_type": enums.ActivationType.SWIGLU, "is_inference_mode_enabled": True}
    return returning(lambda: moe_general_routing_inputs(*layer, stream_id=0, **options)[0])


ON_CPU: dict[str, Contender] = {"torch-grouped": torch_grouped}
ON_GPU: dict[str, Contender] = {
    "vllm": partial(swiglu_only, vllm),
    "vllm-h200-table": partial(swiglu_only, vllm_h200_table),
    "triton-kernels": partial(swiglu_only, triton_kernels_ogs),
    "flashinfer": partial(swiglu_only, partial(flashinfer_moe, atomic=False)),
    "flashinfer-atomic": partial(swiglu_only, partial(flashinfer_moe, atomic=True)),
    "sonicmoe": partial(swiglu_only, sonicmoe),
    **ON_CPU,
}
FP8_ON_GPU: dict[str, Contender] = {"vllm": vllm_fp8, "deepgemm": deepgemm}
