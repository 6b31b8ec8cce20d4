"""References for the FP8 kernels."""

import torch
from torch import Tensor
from torch.nn import functional

from segment_gemm.runtime import calls
from segment_gemm.scheduler.formats import SCALE_BLOCK


def quantize_fp8(call: calls.QuantizeFp8[Tensor]) -> None:
    if call.x.numel():
        quantize(call.values, call.scales, call.x, (call.rows, call.columns))


def quantize(values: Tensor, scales: Tensor, x: Tensor, block: tuple[int, int]) -> None:
    (m, k), height = x.shape[-2:], block[0]
    width = k if block[1] == -1 else block[1]
    padded = functional.pad(x.float(), (0, -k % width, 0, -m % height))
    blocks = padded.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))
    largest = blocks.abs().nan_to_num(0, torch.inf).amax((-3, -1), keepdim=True)
    scale = torch.where(largest > 0, (largest * (1 / 448)).clamp(min=1e-30), 1)
    scales.copy_(scale.squeeze((-3, -1)))
    values.copy_((blocks * (1 / scale)).clamp(-448, 448).reshape(padded.shape)[..., :m, :k])


def round_trip(x: Tensor, block: int = SCALE_BLOCK) -> Tensor:
    """Rows as an FP8 GEMM sees them once they are quantised in blocks, in fp32."""
    values = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty((len(x), -(-x.shape[1] // block)), dtype=torch.float32)
    quantize(values, scales, x, (1, block))
    return values.float() * scales.repeat_interleave(block, 1)[:, : x.shape[1]]


def scaled_product(x: Tensor, w: Tensor, x_scale: Tensor | None, w_scale: Tensor | None) -> Tensor:
    """x @ w.T in fp32 for one weight, a block of K at a time so that it is never widened whole."""
    n, total = len(w), x.new_zeros((len(x), len(w)), dtype=torch.float32)
    x_scale, w_scale = (None if scale is None else scale.float() for scale in (x_scale, w_scale))
    if w_scale is not None and w_scale.ndim and len(w_scale) != n:
        w_scale = w_scale.repeat_interleave(SCALE_BLOCK, 0)[:n]
    for step, start in enumerate(range(0, x.shape[1], SCALE_BLOCK)):
        x_part, w_part = (
            side[:, start : start + SCALE_BLOCK].to(total.dtype, copy=True) for side in (x, w)
        )
        for part, scale in ((x_part, x_scale), (w_part, w_scale)):
            if scale is not None:
                part *= scale[:, step % scale.shape[1], None] if scale.ndim else scale
        total.addmm_(x_part, w_part.T)
    return total
