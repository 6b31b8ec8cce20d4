"""Other libraries' products of bf16 rows with one quantised matrix. In FP8 they round the rows.

Written against vLLM 0.35.0, DeepGEMM 2.8.1 and Humming 0.1.21.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from segment_gemm.bench.job import Unsupported
from segment_gemm.bench.operands import BLOCK, Base, FourBit
from segment_gemm.bench.peers import humming

Product = Callable[[], Tensor]


def _fp8(w: Base, in_blocks: bool | None = None) -> tuple[Tensor, Tensor]:
    """The values and the scales, for a peer that takes scales `in_blocks`, by channel or both."""
    if not isinstance(w.weight, Tensor) or w.scale is None:
        raise Unsupported("it takes only FP8 weights")
    if in_blocks not in (None, w.row_block[1] == BLOCK):
        scales = "of 128x128 blocks" if in_blocks else "by channel"
        raise Unsupported(f"the benchmark sets it up only for scales {scales}")
    return w.weight, w.scale


def _rounding(x: Tensor, w: Base, for_tma: bool = False) -> Callable[[], tuple[Tensor, Tensor]]:
    """vLLM's kernel for the rows and their scales."""
    import vllm._custom_ops as ops
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    if w.row_block[1] != BLOCK:
        return partial(ops.scaled_fp8_quant, x, use_per_token_if_dynamic=True)
    layout = {"column_major_scales": True, "tma_aligned_scales": for_tma}
    return partial(per_token_group_quant_fp8, x, BLOCK, **layout)


def _machete(x: Tensor, w: FourBit) -> Product:
    import vllm._custom_ops as ops
    from vllm.scalar_type import scalar_types

    kind, scales = scalar_types.uint4b8, w.scales[0].T.contiguous()
    words = ops.machete_prepack_B(w.codes[0].view(torch.int32).T, x.dtype, kind, x.dtype)
    return partial(ops.machete_mm, x, words, kind, b_group_scales=scales, b_group_size=w.group)


def vllm(x: Tensor, w: Base) -> Product:
    """Its own kernels on Hopper: CUTLASS's in FP8, and Machete in INT4."""
    import vllm._custom_ops as ops

    if isinstance(w.weight, FourBit):
        return _machete(x, w.weight)
    (values, scales), rounded = _fp8(w), _rounding(x, w)

    def product() -> Tensor:
        rows, row_scales = rounded()
        return ops.cutlass_scaled_mm(rows, values.T, row_scales, scales.T, x.dtype)

    return product


def torch_scaled(x: Tensor, w: Base) -> Product:
    (values, scales), rounded = _fp8(w, in_blocks=False), _rounding(x, w)
    multiply = partial(torch._scaled_mm, out_dtype=x.dtype, use_fast_accum=True)

    def product() -> Tensor:
        rows, row_scales = rounded()
        return multiply(rows, values.T, row_scales, scales.T)

    return product


def deepgemm(x: Tensor, w: Base) -> Product:
    values, scales = _fp8(w, in_blocks=True)
    import deep_gemm

    deep_gemm.set_pdl(True)
    rounded = _rounding(x, w, for_tma=True)

    def product() -> Tensor:
        y = x.new_empty(len(x), len(values))
        deep_gemm.fp8_gemm_nt(rounded(), (values, scales), y)
        return y

    return product


def humming_dense(x: Tensor, w: Base) -> Product:
    if isinstance(w.weight, FourBit):
        return humming.dense(x, humming.in_4_bits(w.weight, fp8_rows=False, dense=True))
    return humming.dense(x, humming.in_fp8(*_fp8(w, in_blocks=True)))


PRODUCTS = {"vllm": vllm, "torch": torch_scaled, "deepgemm": deepgemm, "humming": humming_dense}
