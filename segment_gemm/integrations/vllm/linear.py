"""vLLM's linear layers with LoRA.

One compiled graph serves batches with and without adapters, so it would freeze a Python `if`. The
choice is made inside two operators instead. They find their layer by the address of its `ranks`:
a name among the arguments would make each layer's graph differ, and so be compiled anew.
"""

import copy
from functools import cache
from types import SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm import envs

from ..engine.hooks import tried
from ..engine.linear import Adapters, Use
from ..engine.slots import store_rank_first
from .batch import track_ranks
from .compat import BaseLinearLayerWithLoRA, direct_register_custom_op, layers
from .products import PACKED, PLAIN, Product

# These reach their adapters only through the two methods that we replace. A subclass may not.
SERVED = (
    layers.ColumnParallelLinearWithLoRA,
    layers.MergedColumnParallelLinearWithLoRA,
    layers.MergedColumnParallelLinearVariableSliceWithLoRA,
    layers.MergedQKVParallelLinearWithLoRA,
    layers.QKVParallelLinearWithLoRA,
    layers.ReplicatedLinearWithLoRA,
    layers.RowParallelLinearWithLoRA,
)

_by_address: WeakValueDictionary[int, Any] = WeakValueDictionary()
_stock_apply = BaseLinearLayerWithLoRA._apply_sync
_stock_add = BaseLinearLayerWithLoRA._apply_lora_to_output


def why_not(layer: Any, product: Product | None) -> str:
    if layer.lora_config.fully_sharded_loras:
        return "fully_sharded_loras is set"
    if envs.VLLM_LORA_ENABLE_DUAL_STREAM:
        return "VLLM_LORA_ENABLE_DUAL_STREAM is set"
    if type(layer) not in SERVED:
        return f"{type(layer).__name__} has a forward of its own"
    return tried(_why_not_plain, layer, product)


def _why_not_plain(layer: Any, product: Product | None) -> str:
    """Tries the two methods that we replace, with a wrapper whose delta is 1 if it is asked for
    what we would compute. The rows are of the identity, so that no kernel's order matters."""
    a, b, trial = layer.lora_a_stacked, layer.lora_b_stacked, copy.copy(layer)
    x = torch.eye(2, a[0].shape[-1], dtype=a[0].dtype, device=a[0].device)

    def add_lora_linear(y: Tensor, rows: Tensor, *rest: Any) -> Tensor:
        return y.add_(torch.equal(rows, x) and rest == (a, b, 1.0, layer.output_slices))

    trial._segment_gemm_ranks = None
    trial.punica_wrapper = SimpleNamespace(add_lora_linear=add_lora_linear)
    y = x.new_zeros(2, sum(layer.output_slices))
    if product and product.format == PLAIN:
        got, y = _stock_apply(trial, x, y[0] + 2), F.linear(x, layer.base_layer.weight, y[0] + 2)
    elif product:  # whose method need not run, and so be compiled
        trial._get_quant_method = lambda: SimpleNamespace(apply=lambda _, x, bias: y + bias)
        got = _stock_apply(trial, x, y[0] + 2) - 2
    else:
        got = _stock_add(trial, x, y.clone())
    same = torch.allclose(got, y + 1, rtol=2**-6, equal_nan=True)
    return "" if same else "vLLM's are more than a product and a delta"


def take_over(layer: Any, product: Product | None) -> Use:
    """With no `product`, vLLM computes the base layer."""
    layer._segment_gemm_ranks = ranks = track_ranks(layer)
    layer._segment_gemm_product = product
    _by_address[ranks.data_ptr()] = layer
    base, a, b = layer.base_layer, layer.lora_a_stacked, layer.lora_b_stacked
    store_rank_first(b)
    layer._segment_gemm_adapters = adapters = Adapters(layer.punica_wrapper, a, b, ranks)
    if not product:
        return Use(adapters, out_dtype=getattr(base, "out_dtype", None))  # a router's may be fp32
    # Only the first rank of a row-parallel layer adds the bias.
    adds_bias = layer.tp_rank == 0 or type(layer) is not layers.RowParallelLinearWithLoRA
    bias = base.bias if adds_bias and not base.skip_bias_add else None
    weight, w_scale, *_ = *product.weights(base), None
    return Use(adapters, weight, bias, w_scale=w_scale, x_scale=product.x_scale)


def _linear(
    x: Tensor, n: int, bias: Tensor | None, operands: list[Tensor], ranks: Tensor
) -> Tensor:
    layer = _by_address[ranks.data_ptr()]
    product, adapters = layer._segment_gemm_product, layer._segment_gemm_adapters
    if adapters.steps.idle and product.format != PACKED:  # vLLM's kernels cannot read our layout
        return product.stock(layer.base_layer, x, bias, operands)
    weight, *fp8 = operands or product.weights(layer.base_layer)
    return adapters.linear(x, weight, bias, *fp8)


def _add_delta(y: Tensor, x: Tensor, ranks: Tensor) -> None:
    if not (layer := _by_address[ranks.data_ptr()]).punica_wrapper.idle:
        layer._segment_gemm_adapters.add_delta(y, x)


def _apply_sync(self: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    if (product := self._segment_gemm_product) is None:
        return _stock_apply(self, x, bias)
    rows, n = x.reshape(-1, x.shape[-1]), sum(self.output_slices)
    operands = product.operands(self.base_layer, rows)
    y = torch.ops.vllm.segment_gemm_linear(rows, n, bias, operands, self._segment_gemm_ranks)
    return y.view(*x.shape[:-1], n)


def _apply_lora_to_output(self: Any, x: Tensor, output: Tensor) -> Tensor:
    if self._segment_gemm_ranks is None:
        return _stock_add(self, x, output)
    y = output.reshape(-1, output.shape[-1])
    torch.ops.vllm.segment_gemm_add_delta(y, x.reshape(-1, x.shape[-1]), self._segment_gemm_ranks)
    return y.view(output.shape)


@cache
def install() -> None:
    """vLLM has no registry for these methods. A layer that is not taken over runs as before."""
    for name, function, written, fake in (
        ("segment_gemm_linear", _linear, [], lambda x, n, *_: x.new_empty(x.shape[0], n)),
        ("segment_gemm_add_delta", _add_delta, ["y"], lambda y, x, ranks: None),
    ):
        direct_register_custom_op(
            name, function, written, fake, dispatch_key="CompositeExplicitAutograd"
        )
    BaseLinearLayerWithLoRA._segment_gemm_ranks = None
    BaseLinearLayerWithLoRA._segment_gemm_product = None
    BaseLinearLayerWithLoRA._apply_sync = _apply_sync
    BaseLinearLayerWithLoRA._apply_lora_to_output = _apply_lora_to_output
