"""Quantises tensors to FP8, with the scales that the GEMMs take."""

import torch
from torch import Tensor

from segment_gemm import kernels
from segment_gemm.reference import fp8 as reference
from segment_gemm.runtime import calls, checks, ops
from segment_gemm.scheduler.formats import SCALE_BLOCK
from segment_gemm.scheduler.tiles import ceil_div

BLOCKS = ((1, SCALE_BLOCK), (SCALE_BLOCK, SCALE_BLOCK), (1, -1))


def quantize_fp8(
    x: Tensor, block: tuple[int, int], *, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """e4m3 values and fp32 multipliers whose product is `x`, which is 2-D or 3-D.

    Each `block` of the last two axes, (1, 128), (128, 128) or (1, -1) for whole rows, gets the
    multiplier that takes its largest magnitude to 448; one of zeros gets 1.
    """
    if not isinstance(block, tuple | list) or tuple(block) not in BLOCKS:
        raise ValueError(f"block is {block!r}; it should be one of {BLOCKS}")
    checks.tensor("x", x, 3 if isinstance(x, Tensor) and x.ndim == 3 else 2, checks.FLOATS)
    *items, m, k = x.shape
    checks.count("the length of x's rows", k, least=1)
    shape = *items, ceil_div(m, block[0]), 1 if block[1] == -1 else ceil_div(k, block[1])
    scales = x.new_empty(shape, dtype=torch.float32)
    values = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    rows, columns = block
    return values, _quantize(scales, values, x, rows, columns, backend)


_quantize = ops.Op(
    "quantize_fp8",
    calls.QuantizeFp8[Tensor],
    check=lambda call: call.scales,
    launcher=lambda: kernels.gemm.quantize_fp8,
    reference=reference.quantize_fp8,
)
