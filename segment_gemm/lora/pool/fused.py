"""The forward of a plain linear layer, as one call for its base product and its adapters."""

from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from segment_gemm.lora.fused_linear import linear_op
from segment_gemm.lora.model.patches import ForwardPatch
from segment_gemm.runtime import devices, keys, ops
from segment_gemm.runtime.cache import Replay

from . import compiled
from .forward import Tokens
from .layers import Layer, Linear


def can_fuse(layer: Layer) -> TypeGuard[Linear]:
    """Its forward is known to be the product that the fused kernels compute, on their hardware."""
    module = layer.target.module
    return (
        type(layer) is Linear
        and layer.target.shard is None
        and type(module).forward is nn.Linear.forward
        and "forward" not in vars(module)
        # It has a fast path that skips its layers' forward, unless they have hooks.
        and not isinstance(layer.target.parent, nn.TransformerEncoderLayer)
        and layer.dtype in (torch.bfloat16, torch.float16)
        and devices.facts(layer.batch.device).capability == 90
    )


class _Step(NamedTuple):
    """The layer's last call, which a decode loop makes again and again."""

    key: list[Any]  # all that can differ between two calls, apart from addresses
    replay: Replay
    shape: tuple[int, ...]  # of the result


class FusedForward(ForwardPatch):
    """Stands in for the layer's hook. Unusual inputs get the module's forward, then the hook."""

    traceable = True

    def __init__(self, layer: Linear) -> None:
        super().__init__(layer.target.path, layer.target.module, layer, layer.idle)
        self._layer, self._device_type = layer, layer.batch.device.type
        self._last: _Step | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": None}  # loaded kernels can be neither copied nor saved

    def _adapted(self, input: Tensor) -> Tensor:
        module: Any = self._module
        layer, x, weight, bias = self._layer, input, module.weight, module.bias
        if not (self._is_plain(x, weight, bias) and x.numel()):
            return self._changed(x, self.original(x))
        tokens = layer.tokens_of(x)
        if torch.compiler.is_compiling():
            y = compiled.linear(layer, x, weight, bias, tokens)
        elif ops.is_unobserved() and x.is_contiguous():
            return self._step(x, weight, bias, tokens)
        else:
            y = layer.fused(x, weight, bias, tokens)
        return y.view(*x.shape[:-1], -1)

    def _step(self, x: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tokens) -> Tensor:
        """Eager decoding is bound by the host, so a call like the last goes straight to its
        launches. The pool's own tensors never change their layout, and need no describing."""
        layer, last = self._layer, self._last
        affine, plan = layer.affine_in_use(), tokens.plan
        tensors: list[Tensor] = []
        addresses: list[int] = []
        key = keys.describe((x, weight, bias, plan.capacity, len(affine)), tensors, addresses)
        if last is not None and last.key == key:
            y = x.new_empty(last.shape)
            own = [*layer.a, *layer.b, plan._buffer, layer.ranks, layer.scales, *affine]
            addresses = [y.data_ptr(), *addresses, *map(Tensor.data_ptr, own)]
            last.replay.variant.program.run([y, *tensors, *own], addresses, last.replay.values)
            return y
        call = layer.fused_call(x, weight, bias, tokens)
        y = linear_op.run(call).view(*x.shape[:-1], -1)
        # Longer batches may share a shrink, or call torch on a flattened x.
        if not layer.takes_h(len(call.x)) and (replay := linear_op.replay_of(call)):
            if replay.variant.program.prologue is None:
                self._last = _Step(key, replay, y.shape)
        return y

    def _is_plain(self, x: Any, weight: Any, bias: Any) -> bool:
        """Checked on each call: a model can be quantised, cast or moved after `attach`."""
        layer = self._layer
        return (
            type(x) is Tensor
            and not x.is_nested
            and type(weight) is nn.Parameter
            and (bias is None or (type(bias) is nn.Parameter and bias.dtype == layer.dtype))
            and x.dtype == weight.dtype == layer.dtype
            and x.device == weight.device == layer.batch.device
            and x.shape[-1:] == (layer.target.inputs,)
            and not torch.is_autocast_enabled(self._device_type)
            and not (torch.compiler.is_compiling() and torch.is_grad_enabled())
        )
