"""A linear layer of a whole model whose weight stays in 4 bits or FP8."""

import torch
from torch import Tensor, nn

from segment_gemm.gemm import SegmentGEMMWrapper
from segment_gemm.gemm.quantize import quantize_fp8
from segment_gemm.moe.experts import project
from segment_gemm.runtime import calls
from segment_gemm.weights.fp8 import Fp8Weights, Quantized

_gemm = SegmentGEMMWrapper()


class PackedLinear(nn.Module):
    """The quantiser turns an `nn.Linear` into one. A pool adds its delta after this forward.

    It has no `weight`: a write to a dequantised copy, as in merging an adapter, would be lost.
    """

    in_features: int
    out_features: int
    bias: Tensor | None
    packed: Quantized  # (1, N, K)
    keeps_rows: bool  # an FP8 weight takes them unquantised

    def forward(self, input: Tensor) -> Tensor:
        y = self._product(input.reshape(-1, input.shape[-1]))
        y = y if self.bias is None else y + self.bias.to(y.dtype)
        return y.view(*input.shape[:-1], self.out_features)

    def _product(self, x: Tensor) -> Tensor:
        w, rows = self.packed, x.shape[0]
        y = x.new_empty(rows, self.out_features)
        if rows == 0:
            return y
        if isinstance(w, Fp8Weights) and self.keeps_rows:  # only the experts' kernel can do that
            weights, ids = calls.Weights(w.values, w.scales), x.new_zeros(rows, 1, dtype=torch.int)
            unused = dict.fromkeys(("early", "late", "bias", "expert_map", "lora"))
            call = calls.Project(y, x, weights, ids, **unused, keep_rows=True, backend="auto")
            return project.run(call)
        lens = x.new_full((1,), rows, dtype=torch.int32)
        if not isinstance(w, Fp8Weights):
            return _gemm.run(x, w, 1, True, y, lens)
        x, scale = quantize_fp8(x, (1, w.group_size if w.grouped else -1))
        return _gemm.run(x, w.values, 1, True, y, lens, x_scale=scale, w_scale=w.scales)
