"""Humming's layers, in the steps of vLLM's. Written against its 0.1.21 and vLLM 0.35.0.

Its `indexed` GEMMs gather their own rows. The `grouped` ones take rows that were sorted first.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from segment_gemm.bench.job import Contender, Ready
from segment_gemm.bench.operands import BLOCK, FourBit
from segment_gemm.bench.peers.gemm import poisoned
from segment_gemm.bench.peers.moe import ROUNDED_ROWS_TOLERANCE, require_block_scales


class Projection(NamedTuple):
    layer: Any  # Humming's description of it
    tensors: dict[str, Tensor]
    n: int


class _Gemm(NamedTuple):
    run: Callable[..., None]
    out: Tensor
    tile_rows: int


def _repacked(tensors: dict[str, Tensor], n: int, k: int, schema: Any, **rows: Any) -> Projection:
    from humming.schema import HummingInputSchema
    from humming.transform import prepare_and_transform_humming_tensors as transform

    inputs, weight = HummingInputSchema(**rows), tensors["weight"]
    experts = len(weight) if weight.ndim == 3 else None
    layer, tensors = transform(
        tensors, n, k, schema, inputs, experts, 256, 128, False, torch.bfloat16, weight.device
    )
    return Projection(layer, tensors, n)


def in_4_bits(w: FourBit, fp8_rows: bool, dense: bool = False) -> Projection:
    from humming.schema import BaseWeightSchema

    (experts, n, _), k = w.codes.shape, 2 * w.codes.shape[2]
    stored: dict[str, Any] = {"quant_method": "mxfp4"}
    if w.format == "int4":
        stored = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
        stored |= {"type": "int", "num_bits": 4, "strategy": "group", "group_size": w.group}
    codes, scales = (w.codes[0], w.scales[0]) if dense else (w.codes, w.scales)
    tensors = {"weight": codes, "weight_packed": codes.view(torch.int32), "weight_scale": scales}
    schema, tensors = BaseWeightSchema.from_config(stored).convert_humming(
        tensors, [n], [k], torch.bfloat16, None if dense else experts
    )
    return _repacked(tensors, n, k, schema, **({"a_dtype": "float8e4m3"} if fp8_rows else {}))


def in_fp8(w: Tensor, scales: Tensor) -> Projection:
    from humming.schema import HummingWeightSchema

    blocks = {"weight_scale_group_size": BLOCK, "weight_scale_group_size_n": BLOCK}
    schema, (n, k) = HummingWeightSchema(b_dtype="float8e4m3", **blocks), w.shape[-2:]
    tensors = {"weight": w.view(torch.int32), "weight_scale": scales}
    return _repacked(tensors, n, k, schema, a_dtype="float8e4m3", input_scale_group_size=BLOCK)


def dense(x: Tensor, w: Projection) -> Callable[[], Tensor]:
    """One matrix's product, with any rounding of the rows."""
    from humming.forward import humming_forward
    from humming.tune import get_heuristics_config

    tiles, locks = get_heuristics_config(w.layer, len(x)), x.new_zeros(2**15, dtype=torch.int32)
    fixed = {"compute_config": {"gemm_type": "dense"}, "tuning_config": tiles, "locks": locks}
    return partial(humming_forward, w.layer, x, **w.tensors, **fixed)


def _gemm(x: Tensor, w: Projection, pairs: int, form: str) -> _Gemm:
    from humming.forward import humming_forward, may_process_input
    from humming.tune import get_heuristics_config

    # vLLM compiles the tiles of every batch size. These are the ones that it would pick.
    tiles, out = get_heuristics_config(w.layer, pairs, gemm_type=form), x.new_empty(pairs, w.n)
    fixed = {"compute_config": {"gemm_type": form}, "tuning_config": tiles, "valid_shape_m": pairs}
    fixed |= {"outputs": out, "locks": x.new_zeros(2**15, dtype=torch.int32), **w.tensors}

    def run(source: Tensor, before: dict[str, Any], **options: Any) -> None:
        rows, by_group, by_row = may_process_input(w.layer, source, **before)
        scale = by_row if by_group is None else by_group
        humming_forward(w.layer, rows, input_scale=scale, **fixed, **options)

    return _Gemm(run, out, tiles["block_shape"][0])


def layer(
    x: Tensor,
    projections: list[Projection],
    ids: Tensor,
    weights: Tensor,
    fp8_rows: bool,
    grouped: bool,
) -> Ready:
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum
    from vllm.model_executor.layers.quantization.utils.humming import activation

    pairs, experts, ids = ids.numel(), len(projections[0].tensors["weight"]), ids.int()
    form = "grouped_contiguous" if grouped else "indexed"
    up, down = (_gemm(x, w, pairs, form) for w in projections)
    rows = partial(x.new_empty, pairs, dtype=torch.float8_e4m3fn if fp8_rows else x.dtype)
    gate = activation.get_humming_activation(MoEActivation.SILU)
    gate, y = {**gate, "outputs": rows(up.out.shape[1] // 2)}, poisoned(x, *x.shape)

    def align(height: int) -> dict[str, Tensor]:
        tables = moe_align_block_size(ids, height, experts, ignore_invalid_experts=True)
        return dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), tables, strict=False))

    def run_indexed() -> None:
        first = align(up.tile_rows)
        second = first if down.tile_rows == up.tile_rows else align(down.tile_rows)
        up.run(x, {}, top_k=ids.shape[1], **first)
        down.run(up.out, gate, **second)
        moe_fused_mul_sum(down.out.view(*ids.shape, -1), weights, y, ids)

    def run_grouped() -> None:
        ends, places = permute.moe_prepare_scatter(ids, None, scratch)
        valid = {"num_valid_tokens": ends[-1:]}
        scatter = {"outputs": sorted_rows, "layout": "scatter", "scatter_idx": places}
        up.run(x, scatter | valid, expert_layout=ends)
        down.run(up.out, gate | valid, expert_layout=ends)
        permute.moe_unpermute(y, down.out, weights, places.flatten(), ends)

    if grouped:
        from vllm.model_executor.layers.fused_moe import moe_permute_unpermute as permute

        sorted_rows = rows(x.shape[1])
        scratch = permute.MoEPermuteScratch(experts, experts, x.device)
    ready = Ready(run_grouped if grouped else run_indexed, lambda: y)
    return ready._replace(tolerance=ROUNDED_ROWS_TOLERANCE) if fp8_rows else ready


def fp8_layer(
    x: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, weights: Tensor, *scales: Tensor, grouped: bool
) -> Ready:
    require_block_scales(w13, scales[0])
    projections = [in_fp8(*each) for each in zip((w13, w2), scales, strict=True)]
    return layer(x, projections, ids, weights, fp8_rows=True, grouped=grouped)


def both_forms(peer: Contender) -> dict[str, Contender]:
    return {"humming": partial(peer, grouped=False), "humming-grouped": partial(peer, grouped=True)}
