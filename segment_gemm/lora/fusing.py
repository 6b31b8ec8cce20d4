"""Runs a plain `nn.Linear` and its adapters as one fused call, for the batches where that wins."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import devices
from ..scheduler import linear as scheduler
from ..scheduler.gemm import SPECIALIZED
from . import fused
from .layers import Layer, Linear
from .splices import Splice


def suits(layer: Layer) -> bool:
    """Its forward is known to be the product that the fused kernels compute, on their hardware."""
    module = layer.site.module
    return (
        type(layer) is Linear
        and layer.site.shard is None
        and type(module).forward is nn.Linear.forward
        and "forward" not in vars(module)
        and layer.dtype.itemsize == 2
        and devices.facts(layer.batch.device).capability == 90
    )


class Fusing(Splice):
    """Stands in for the layer's hook. Other batches get the module's forward, and then the hook."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer.site.path, layer.site.module, layer, layer.idle)
        self._layer: Linear = layer
        self._facts = devices.facts(layer.batch.device)

    def _adapted(self, input: Tensor) -> Tensor:
        module: Any = self._module
        layer, x, weight, bias = self._layer, input, module.weight, module.bias
        batch, site = layer.batch, layer.site
        if not self._is_plain(x, weight, bias):
            return self._changed(x, self.original(x))
        rows, capturing, h = x.numel() // site.inputs, batch.capturing(), None
        few = 0 < rows <= scheduler.FEW_ROWS
        if not (few or self._folds(x, rows, capturing)):
            return self._changed(x, self.original(x))
        tokens = layer.tokens_of(x, capturing)
        if layer.family and not few:
            h = layer.family.shrunk(layer, x, tokens, capturing)
        options = h, layer.a, layer.b, tokens.plan, layer.ranks, layer.scales, layer.affine * few
        return fused.run(None, layer.flat(x), weight, bias, *options).view(*x.shape[:-1], -1)

    def _folds(self, x: Tensor, rows: int, capturing: bool) -> bool:
        """Folding takes no gains or biases, and a graph must be ready for adapters with them."""
        site, length = self._layer.site, x.shape[-2] if x.ndim > 1 else 1
        whole = length % SPECIALIZED.m == 0 or length >= 4 * SPECIALIZED.m  # few tiles mix requests
        if capturing or self._layer.batch.affine or not whole:
            return False
        return scheduler.folds(rows, [site.outputs], site.inputs, self._facts)

    def _is_plain(self, x: Any, weight: Any, bias: Any) -> bool:
        """Checked on each call: a model can be quantised, cast or moved after `attach`."""
        layer = self._layer
        return (
            type(x) is Tensor
            and type(weight) is nn.Parameter
            and (bias is None or (type(bias) is nn.Parameter and bias.dtype == layer.dtype))
            and x.dtype == weight.dtype == layer.dtype
            and x.device == weight.device == layer.batch.device
            and x.shape[-1:] == (layer.site.inputs,)
            and not torch.is_autocast_enabled(x.device.type)
        )
