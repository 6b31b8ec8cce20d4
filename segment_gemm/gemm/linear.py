"""The plain linear layers that our modules own, which follow the batch-invariant mode."""

import torch
from torch import Tensor, nn

from segment_gemm.runtime import devices

from .wrapper import SegmentGEMMWrapper

_GEMM = SegmentGEMMWrapper()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, fp32: bool = False) -> Tensor:
    """`F.linear`, with a result in `fp32` if asked. cuBLAS picks its order of summation by the
    batch, so in that mode this is the segment GEMM, which gives the base of `lora.linear` too."""
    is_ours = devices.is_batch_invariant()
    if fp32 and not (is_ours and x.dtype == weight.dtype):  # 16-bit products are exact in fp32
        x, weight, bias = x.float(), weight.float(), None if bias is None else bias.float()
    if not is_ours:
        return nn.functional.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1])
    y = rows.new_empty(rows.shape[0], weight.shape[0], dtype=torch.float32 if fp32 else None)
    y = _GEMM.run(rows, weight[None], 1, True, y, x.new_full([1], rows.shape[0], dtype=torch.int32))
    return (y if bias is None else y + bias).view(*x.shape[:-1], weight.shape[0])


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
