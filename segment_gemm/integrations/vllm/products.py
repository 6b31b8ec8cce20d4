"""The base products that `lora.linear` can compute in vLLM's place, by the weight's format."""

from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from segment_gemm.scheduler.formats import SCALE_BLOCK
from segment_gemm.scheduler.tiles import ceil_div

from ..engine.hooks import tried
from .compat import BLOCK_KERNELS, ROW_KERNELS, UnquantizedLinearMethod, has_plain_forward
from .packed import PackedMethod

PLAIN, PACKED, FP8 = "", "4-bit ", "FP8 "  # as the log line says them


@dataclass
class Product:
    """For FP8 by tensor or by channel, the quantiser of vLLM's `kernel` stays in the compiled
    graph, where it is fused with the norm or the gate before it. Rows in blocks have a kernel of
    their own in vLLM too, so we quantise those."""

    format: str
    kernel: Any = None
    x_scale: str = ""  # as in `Use`

    def weights(self, base: Any) -> list[Any]:
        """As `lora.linear` takes them, with any FP8 scales."""
        if self.kernel is not None:
            weight, scales, _, _ = self.kernel._get_layer_params(base)
            return [weight.T, scales.view(() if scales.numel() == 1 else (-1, 1))]
        if self.format == FP8:
            inverse = getattr(base, "weight_scale_inv", None)  # which multiplies, despite its name
            return [base.weight, base.weight_scale if inverse is None else inverse]
        return [base.quant_method.packed if self.format == PACKED else base.weight]

    def operands(self, base: Any, x: Tensor) -> list[Tensor]:
        """What the compiled graph gives our operator."""
        if self.kernel is None:
            return [] if self.format == PACKED else self.weights(base)
        x_fp8, scale = self.kernel.quant_fp8(x, *self.kernel._get_layer_params(base)[2:])
        return [*self.weights(base), x_fp8, scale.view((-1, 1) if self.x_scale == "row" else ())]

    def stock(self, base: Any, x: Tensor, bias: Tensor | None, operands: list[Tensor]) -> Tensor:
        if self.kernel is None:
            return base.quant_method.apply(base, x, bias)
        weight, w_scale, x_fp8, x_scale = operands
        result = {"bias": bias, "out_dtype": x.dtype, "output_shape": [x.shape[0], weight.shape[0]]}
        return self.kernel.apply_scaled_mm(A=x_fp8, B=weight.T, As=x_scale, Bs=w_scale, **result)


def product_of(layer: Any, fp8: bool) -> Product | None:
    """Of a layer with LoRA, if its base product is known to be nothing more than that."""
    if not has_plain_forward(base := layer.base_layer):
        return None
    if (method := type(base.quant_method)) in (UnquantizedLinearMethod, PackedMethod):
        return Product(PACKED if method is PackedMethod else PLAIN)
    owner = getattr(base, "scheme", base.quant_method)
    kernel = getattr(owner, "fp8_linear", None) or getattr(owner, "kernel", None)
    return None if not fp8 or tried(_why_not_fp8, layer, kernel) else _fp8_product(kernel)


def describe(layers: str, product: Product | None, base: Any) -> str:
    """For the log line."""
    if not product:
        why = getattr(base, "_segment_gemm_why_not", "")
        return f"{layers} (the adapters only{why and f', as {why}'})"
    return product.format + layers


def _fp8_product(kernel: Any) -> Product:
    if hasattr(kernel, "apply_block_scaled_mm"):
        return Product(FP8)
    return Product(FP8, kernel, "row" if kernel.quant_fp8.group_shape.is_per_token() else "tensor")


def _why_not_fp8(layer: Any, kernel: Any) -> str:
    base, a, product = layer.base_layer, layer.lora_a_stacked[0], _fp8_product(kernel)
    (weight, scales), n, k = product.weights(base), sum(layer.output_slices), a.shape[-1]
    if product.kernel is None:
        known, square = BLOCK_KERNELS, kernel.weight_group_shape == (SCALE_BLOCK, SCALE_BLOCK)
        fits = square and scales.shape == (ceil_div(n, SCALE_BLOCK), ceil_div(k, SCALE_BLOCK))
    else:
        known, fits = ROW_KERNELS, scales.shape in ((), (n, 1))
    if type(kernel).__module__ not in known or weight.shape != (n, k) or not fits:
        return "its weight is repacked or padded, or has other scales"
    dtypes = weight.dtype, scales.dtype, kernel.config.out_dtype or a.dtype
    if dtypes != (torch.float8_e4m3fn, torch.float32, a.dtype):
        return "its dtypes are others"
    given = base, a.new_zeros(2, k), a.new_zeros(n)
    with mock.patch.object(kernel, "apply_weights", lambda layer, x, bias=None: (layer, x, bias)):
        asked = base.quant_method.apply(*given)
    return "" if [*map(id, asked)] == [*map(id, given)] else "its method does more"
