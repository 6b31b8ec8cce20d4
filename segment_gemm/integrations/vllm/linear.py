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

from segment_gemm import lora

from ..engine.hooks import tried
from ..engine.slots import store_rank_first
from .batch import track_ranks
from .compat import (
    BaseLinearLayerWithLoRA,
    UnquantizedLinearMethod,
    direct_register_custom_op,
    layers,
)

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


def why_not(layer: Any) -> str:
    if layer.lora_config.fully_sharded_loras:
        return "fully_sharded_loras is set"
    if envs.VLLM_LORA_ENABLE_DUAL_STREAM:
        return "VLLM_LORA_ENABLE_DUAL_STREAM is set"
    if type(layer) not in SERVED:
        return f"{type(layer).__name__} has a forward of its own"
    return tried(_why_not_plain, layer)


def _why_not_plain(layer: Any) -> str:
    """Tries the two methods that we replace, with a wrapper whose delta is 1 if it is asked for
    what we would compute. The rows are of the identity, so that no kernel's order matters."""
    a, b, trial = layer.lora_a_stacked, layer.lora_b_stacked, copy.copy(layer)
    x = torch.eye(2, a[0].shape[-1], dtype=a[0].dtype, device=a[0].device)

    def add_lora_linear(y: Tensor, rows: Tensor, *rest: Any) -> Tensor:
        return y.add_(torch.equal(rows, x) and rest == (a, b, 1.0, layer.output_slices))

    trial._segment_gemm_ranks = None
    trial.punica_wrapper = SimpleNamespace(add_lora_linear=add_lora_linear)
    y = x.new_zeros(2, sum(layer.output_slices))
    if is_fused(layer):
        got, y = _stock_apply(trial, x, y[0] + 2), F.linear(x, layer.base_layer.weight, y[0] + 2)
    else:
        got = _stock_add(trial, x, y.clone())
    same = torch.allclose(got, y + 1, rtol=2**-6, equal_nan=True)
    return "" if same else "vLLM's are more than a product and a delta"


def is_fused(layer: Any) -> bool:
    """Whether its base product is known to be a plain one, which `lora.linear` may then compute."""
    return (
        type(layer.base_layer.quant_method) is UnquantizedLinearMethod
        and type(layer) is not layers.ReplicatedLinearWithLoRA  # it calls the base layer's forward
    )


def take_over(layer: Any) -> None:
    layer._segment_gemm_ranks = ranks = track_ranks(layer)
    layer._segment_gemm_fused = fused = is_fused(layer)
    _by_address[ranks.data_ptr()] = layer
    (slots, _, rank, inputs), dtype = layer.lora_a_stacked[0].shape, layer.lora_a_stacked[0].dtype
    rank_first = store_rank_first(layer.lora_b_stacked)
    base = layer.base_layer
    # Only the first rank of a row-parallel layer adds the bias.
    adds_bias = layer.tp_rank == 0 or type(layer) is not layers.RowParallelLinearWithLoRA
    _warmup(
        inputs,
        tuple(layer.output_slices),
        rank,
        dtype,
        num_slots=slots,
        ranks=True,
        rank_first=rank_first,
        linear=fused,
        bias=fused and base.bias is not None and adds_bias and not base.skip_bias_add,
        out_dtype=None if fused else getattr(base, "out_dtype", None),  # a router's may be fp32
        device=ranks.device,
    )


_warmup = cache(lora.warmup)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, ranks: Tensor) -> Tensor:
    layer = _by_address[ranks.data_ptr()]
    batch, a, b = layer.punica_wrapper, layer.lora_a_stacked, layer.lora_b_stacked
    if batch.idle:
        return layer.base_layer.quant_method.apply(layer.base_layer, x, bias)
    return lora.linear(x, weight, a, b, batch.plan, bias=bias, ranks=ranks)


def _add_delta(y: Tensor, x: Tensor, ranks: Tensor) -> None:
    layer = _by_address[ranks.data_ptr()]
    if not (batch := layer.punica_wrapper).idle:
        lora.add_delta(y, x, layer.lora_a_stacked, layer.lora_b_stacked, batch.plan, ranks=ranks)


def _apply_sync(self: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    if not self._segment_gemm_fused:
        return _stock_apply(self, x, bias)
    weight, ranks = self.base_layer.weight, self._segment_gemm_ranks
    y = torch.ops.vllm.segment_gemm_linear(x.reshape(-1, x.shape[-1]), weight, bias, ranks)
    return y.view(*x.shape[:-1], weight.shape[0])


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
        ("segment_gemm_linear", _linear, [], lambda x, w, *_: x.new_empty(x.shape[0], w.shape[0])),
        ("segment_gemm_add_delta", _add_delta, ["y"], lambda y, x, ranks: None),
    ):
        direct_register_custom_op(
            name, function, written, fake, dispatch_key="CompositeExplicitAutograd"
        )
    BaseLinearLayerWithLoRA._segment_gemm_ranks = None
    BaseLinearLayerWithLoRA._segment_gemm_fused = False
    BaseLinearLayerWithLoRA._apply_sync = _apply_sync
    BaseLinearLayerWithLoRA._apply_lora_to_output = _apply_lora_to_output
