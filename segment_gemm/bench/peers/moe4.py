"""Other libraries' expert layers with 4-bit weights, each with its own sorting on the clock.

Written against vLLM 0.35.0, Humming 0.1.20 and triton_kernels 3.5.1.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from segment_gemm.bench.job import Contender, Ready, Unsupported
from segment_gemm.bench.operands import FourBit
from segment_gemm.bench.peers.gemm import poisoned, returning
from segment_gemm.bench.peers.moe import ALPHA, LIMIT


def _require(w: FourBit, *formats: str, plain: bool = False) -> None:
    if w.format not in formats:
        raise Unsupported(f"the benchmark sets it up only for {' and '.join(formats)}")
    if plain and (w.bias is not None or w.zero_points is not None):
        raise Unsupported("the benchmark does not set it up for biases or zero points")


def _locks(x: Tensor) -> Tensor:
    return torch.zeros(2048, dtype=torch.int32, device=x.device)


class _HummingGemm(NamedTuple):
    layer: Any
    tile_rows: int
    run: Callable[..., object]
    out: Tensor


def _humming_gemm(x: Tensor, w: FourBit, pairs: int, top_k: int) -> _HummingGemm:
    from humming.forward import humming_forward
    from humming.schema import BaseWeightSchema, HummingInputSchema
    from humming.transform import prepare_and_transform_humming_tensors
    from humming.tune import get_heuristics_config

    (experts, n, _), k = w.codes.shape, 2 * w.codes.shape[2]
    stored: dict[str, Any] = {"quant_method": "mxfp4"}
    if w.format == "int4":
        stored = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
        stored |= {"type": "int", "num_bits": 4, "strategy": "group", "group_size": w.group}
    tensors = {"weight": w.codes, "weight_packed": w.codes.view(torch.int32)}
    schema, tensors = BaseWeightSchema.from_config(stored).convert_humming(
        tensors | {"weight_scale": w.scales}, [n], [k], x.dtype, experts
    )
    layer, tensors = prepare_and_transform_humming_tensors(
        tensors, n, k, schema, HummingInputSchema(), experts, 256, 128, False, x.dtype, x.device
    )
    # vLLM compiles the tiles of every batch size. These are the ones that it would pick.
    tiles, out = get_heuristics_config(layer, pairs, gemm_type="indexed"), x.new_empty(pairs, n)
    options = {"outputs": out, "locks": _locks(x), "top_k": top_k, "valid_shape_m": pairs}
    options["compute_config"] = json.dumps({"gemm_type": "indexed"})
    options["tuning_config"] = json.dumps(tiles)
    run = partial(humming_forward, layer, **tensors, **options)
    return _HummingGemm(layer, tiles["block_shape"][0], run, out)


def humming(x: Tensor, w13: FourBit, w2: FourBit, ids: Tensor, weights: Tensor) -> Ready:
    """vLLM's first choice for INT4 on Hopper, in the steps of its HummingIndexedExperts."""
    _require(w13, "int4", "mxfp4", plain=True)
    from humming.forward import may_process_input
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum
    from vllm.model_executor.layers.quantization.utils.humming import activation

    pairs = ids.numel()
    up, down = _humming_gemm(x, w13, pairs, ids.shape[1]), _humming_gemm(x, w2, pairs, 1)
    h, y = x.new_empty(pairs, up.out.shape[1] // 2), poisoned(x, *x.shape)
    gate = activation.get_humming_activation(MoEActivation.SILU)

    def align(rows: int) -> dict[str, Tensor]:
        tables = moe_align_block_size(ids, rows, len(w2.codes), ignore_invalid_experts=True)
        return dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), tables, strict=False))

    def run() -> None:
        first = align(up.tile_rows)
        second = first if down.tile_rows == up.tile_rows else align(down.tile_rows)
        up.run(x, **first)
        down.run(may_process_input(down.layer, up.out, outputs=h, **gate)[0], **second)
        moe_fused_mul_sum(down.out.view(*ids.shape, -1), weights, y, ids)

    return Ready(run, lambda: y)


def _marlin_weights(w: FourBit, parts: int, n: int, k: int) -> tuple[Tensor, Tensor]:
    """Padded with zeros to `parts` runs of n rows by k."""
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4

    def padded(tensor: Tensor, width: int) -> Tensor:
        runs = tensor.unflatten(1, (parts, -1))
        return pad(runs, (0, width - runs.shape[3], 0, n - runs.shape[2])).flatten(1, 2)

    codes, scales, rows = padded(w.codes, k // 2), padded(w.scales, k // w.group), parts * n
    if w.format == "mxfp4":
        scales = (scales.float() - 127).exp2().bfloat16()
    scales = marlin_utils.marlin_permute_scales(scales.mT, k, rows, w.group)
    if w.format == "mxfp4":
        scales = marlin_utils_fp4.mxfp4_marlin_process_scales(scales)
    return marlin_utils_fp4._repack_marlin_experts(codes, rows, k), scales.view(
        len(codes), -1, rows
    )


def marlin(x: Tensor, w13: FourBit, w2: FourBit, ids: Tensor, weights: Tensor) -> Ready:
    """fused_marlin_moe, on sizes rounded up as vLLM rounds them. Padding x is not timed."""
    _require(w13, "int4", "mxfp4", plain=True)
    from vllm import _custom_ops
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.scalar_type import scalar_types

    rows, inner = pad(x, (0, -x.shape[1] % 256)), 2 * w2.codes.shape[2]
    hidden, inner = rows.shape[1], inner + -inner % 128
    up, up_scales = _marlin_weights(w13, 2, inner, hidden)
    down, down_scales = _marlin_weights(w2, 1, hidden, inner)
    kind = scalar_types.uint4b8 if w13.format == "int4" else scalar_types.float4_e2m1f
    y, no_biases = poisoned(x, *rows.shape), (None, None)
    arguments = rows, up, down, *no_biases, up_scales, down_scales, weights, ids, kind.id

    def total(results: Tensor, out: Tensor, *_: object) -> None:
        _custom_ops.moe_sum(results, out)

    run = partial(fused_marlin_moe, *arguments, workspace=_locks(x), output=y, moe_sum=total)
    return Ready(run, lambda: y[:, : x.shape[1]])


def vllm_wna16(x: Tensor, w13: FourBit, w2: FourBit, ids: Tensor, weights: Tensor) -> Ready:
    """vLLM's fused_experts, which runs its Triton kernel, or a CUDA one for a few rows."""
    _require(w13, "int4")
    if w13.bias is not None:
        raise Unsupported("the benchmark does not set it up for biases")
    from vllm.model_executor.layers.fused_moe import config, fused_moe

    zeros = (
        None if z is None else z[:, ::2] | z[:, 1::2] << 4
        for z in (w13.zero_points, w2.zero_points)
    )
    scheme = config.int4_w4a16_moe_quant_config(
        w13.scales, w2.scales, *zeros, block_shape=[0, w13.group]
    )
    layer = x, w13.codes, w2.codes, weights, ids
    return returning(partial(fused_moe.fused_experts, *layer, quant_config=scheme))


def _swizzled(w: FourBit) -> dict[str, Any]:
    """matmul_ogs's arguments for one projection, in its layouts for Hopper."""
    from triton_kernels.matmul_ogs import PrecisionConfig
    from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
    from triton_kernels.tensor_details.layout import HopperMXScaleLayout, HopperMXValueLayout

    scales = wrap_torch_tensor(pad(w.scales, (0, -w.scales.shape[2] % 4)).mT)
    scales = convert_layout(scales, HopperMXScaleLayout, mx_axis=1, num_warps=8)
    return {
        "w": convert_layout(wrap_torch_tensor(w.codes.mT, FP4), HopperMXValueLayout, mx_axis=1),
        "bias": None if w.bias is None else w.bias.float(),
        "precision_config": PrecisionConfig(weight_scale=scales),
    }


def triton_kernels_ogs(
    x: Tensor, w13: FourBit, w2: FourBit, ids: Tensor, weights: Tensor, *, from_logits: bool
) -> Ready:
    """vLLM's first choice for GPT-OSS. On one GPU it starts from logits, which is faster."""
    _require(w13, "mxfp4")
    from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, matmul_ogs
    from triton_kernels.matmul_ogs_details import opt_flags
    from triton_kernels.routing import routing
    from triton_kernels.swiglu import swiglu_fn
    from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as glue

    from segment_gemm.bench.peers.ogs_gate import interleaved_swiglu

    if torch.cuda.get_device_capability() != (9, 0):
        raise Unsupported("the benchmark sets up only its layouts for compute capability 9.0")
    gate = FusedActivation(FnSpecs("swiglu", swiglu_fn, ("alpha", "limit")), (ALPHA, LIMIT), 2)
    if w13.bias is None:
        gate = FusedActivation(FnSpecs("plain_swiglu", interleaved_swiglu, ()), (), 2)
        codes, scales = (
            torch.stack(t.chunk(2, 1), 2).flatten(1, 2) for t in (w13.codes, w13.scales)
        )
        w13 = w13._replace(codes=codes, scales=scales)
    up, down, experts = _swizzled(w13), _swizzled(w2), len(w2.codes)
    route = partial(glue.make_routing_data, ids.short(), weights.bfloat16(), experts)
    if from_logits:
        logits = weights.new_full((len(x), experts), -1e4).scatter_(1, ids.long(), weights.log())
        route = partial(routing, logits, ids.shape[1])

    def compute() -> Tensor:
        opt_flags.update_opt_flags_constraints({"split_k": 1})  # as vLLM does on Hopper
        try:
            plan, gather, scatter = route()
            h = matmul_ogs(x, **up, routing_data=plan, gather_indx=gather, fused_activation=gate)
            return matmul_ogs(
                h, **down, routing_data=plan, scatter_indx=scatter, gammas=plan.gate_scal
            )
        finally:  # they are the whole process's, and other jobs time this library too
            opt_flags.reset_opt_flags_constraints()

    return returning(compute)


ON_GPU: dict[str, Contender] = {
    "humming": humming,
    "marlin": marlin,
    "vllm-wna16": vllm_wna16,
    "triton-kernels": partial(triton_kernels_ogs, from_logits=False),
    "triton-kernels-logits": partial(triton_kernels_ogs, from_logits=True),
}
