"""The scales of Transformers' FP8 experts, in the layouts that the kernels take.

DeepSeek's fp32 scales for 128x128 blocks pass as they are. Others are converted on each call.
"""

from typing import Any

import torch
from torch import Tensor

from segment_gemm.moe import hf_experts
from segment_gemm.runtime.checks import FLOATS
from segment_gemm.scheduler.formats import SCALE_BLOCK as BLOCK
from segment_gemm.scheduler.tiles import ceil_div


def scales_of(module: Any) -> tuple[Tensor, Tensor]:
    """The scales of the up and of the down projection."""
    (w13, w2), block = hf_experts.weights(module), module.block_size
    up_name, down_name = hf_experts.scale_names(module)
    up, down = _stored(module, up_name), _stored(module, down_name)
    down = _convert(down_name, down, w2, block)
    rows = w13.shape[1]
    whole, half = (ceil_div(n, block[0]) if block else 1 for n in (rows, rows // 2))
    if not module.has_gate or up.shape[1] == whole or up.shape[1] != 2 * half:
        return _convert(up_name, up, w13, block), down
    # The gate and the up projection were quantised separately, so a block of the joined matrix
    # could span both. Each row gets scales of its own instead.
    halves = [_convert(up_name, half, w13[:, : rows // 2], block) for half in up.chunk(2, 1)]
    if up.shape[2] == 1:  # one scale along K, which the faster kernels take
        halves = [half[:, :, :1] for half in halves]
    return torch.cat([_spread(half, 1, BLOCK, 1, rows // 2) for half in halves], 1), down


def _stored(module: Any, name: str) -> Tensor:
    scale = getattr(module, name)
    if scale.dtype not in (*FLOATS, torch.float8_e8m0fnu):
        raise ValueError(f"{name} has dtype {scale.dtype}; it should be ue8m0 or one of {FLOATS}")
    if not module.block_size and scale.ndim in (1, 2):
        scale = scale.reshape(scale.shape[0], -1, 1)
    if scale.ndim != 3:
        raise ValueError(f"{name} has shape {list(scale.shape)}; it should have 3 dimensions")
    return scale.float()


def _convert(name: str, scale: Tensor, weight: Tensor, block: tuple[int, int] | None) -> Tensor:
    experts, n, k = weight.shape
    height, width = block or (n, k)
    shape = experts, ceil_div(n, height), ceil_div(k, width)
    if scale.shape != shape:
        raise ValueError(
            f"{name} has shape {list(scale.shape)}; for weights of {list(weight.shape)} and "
            f"block_size {block} it should be {list(shape)}"
        )
    if (height >= n or height % BLOCK == 0) and (width >= k or width % BLOCK == 0):
        return _spread(_spread(scale, 1, height, BLOCK, n), 2, width, BLOCK, k)
    if width >= k:
        return _spread(scale, 1, height, 1, n)
    raise ValueError(
        f"block_size is {block}; segment_gemm takes None, multiples of {BLOCK}, or blocks as wide "
        "as the weights. Load the model dequantised, or use another experts_implementation"
    )


def _spread(scale: Tensor, dim: int, old: int, new: int, size: int) -> Tensor:
    """From a scale for every `old` of an axis's `size` elements to one for every `new`."""
    shape = list(scale.shape)
    shape[dim] = ceil_div(size, new)
    if scale.shape[dim] in (1, shape[dim]):
        return scale.expand(shape)
    return scale.repeat_interleave(old // new, dim).narrow(dim, 0, shape[dim])
