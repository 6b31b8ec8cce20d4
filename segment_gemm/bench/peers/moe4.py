"""Other libraries' expert layers with 4-bit weights, each with its own sorting on the clock.

Written against vLLM 0.35.0 and triton_kernels 3.5.1.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from segment_gemm.bench.job import Contender, Ready, Unsupported
from segment_gemm.bench.operands import FourBit
from segment_gemm.bench.peers import humming
from segment_gemm.bench.peers.gemm import poisoned, returning
from segment_gemm.bench.peers.moe import ALPHA, LIMIT


def _require(w: FourBit, *formats: str, plain: bool = False) -> None:
    if w.format not in formats:
        raise Unsupported(f"the benchmark sets it up only for {' and '.join(formats)}")
    if plain and (w.bias is not None or w.zero_points is not None):
        raise Unsupported("the benchmark does not set it up for biases or zero points")


def humming_layer(
    x: Tensor,
    w13: FourBit,
    w2: FourBit,
    ids: Tensor,
    weights: Tensor,
    *,
    fp8_rows: bool = False,
    grouped: bool = False,
) -> Ready:
    """vLLM's first choice for INT4 on Hopper."""
    _require(w13, "int4", "mxfp4", plain=True)
    projections = [humming.in_4_bits(w, fp8_rows) for w in (w13, w2)]
    return humming.layer(x, projections, ids, weights, fp8_rows, grouped)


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

    locks = x.new_zeros(2048, dtype=torch.int32)
    run = partial(fused_marlin_moe, *arguments, workspace=locks, output=y, moe_sum=total)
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
    **humming.both_forms(humming_layer),
    "marlin": marlin,
    "vllm-wna16": vllm_wna16,
    "triton-kernels": partial(triton_kernels_ogs, from_logits=False),
    "triton-kernels-logits": partial(triton_kernels_ogs, from_logits=True),
}
FP8_ROWS_ON_GPU = humming.both_forms(partial(humming_layer, fp8_rows=True))
