"""The base layer's own weight and bias, as far as this rank holds them."""

from typing import Any

import torch
from torch import Tensor, nn

from ..checks import FLOATS
from . import sharding
from .fusing import Fusing
from .layers import Linear
from .sharding import Part
from .targets import Site

_PROBE_ROWS = 2048


def own(module: nn.Module, attribute: str) -> Tensor | None:
    value = getattr(module, attribute, None)
    return sharding.local(value).detach() if isinstance(value, Tensor) else None


def part_of(module: nn.Module, site: Site | None, attribute: str) -> Part | None:
    """The part of the module's tensor that `own` returns, or None for all of it."""
    value = getattr(module, attribute, None)
    if sharding.is_dtensor(value) or site is None or site.shard is None:
        return sharding.held(value)
    split = attribute == "weight" or (attribute == "bias" and not site.row_parallel)
    return site.shard.part if split else None


def dora_obstacle(site: Site) -> str | None:
    """Why this rank cannot rescale the layer's outputs exactly."""
    if site.shard is None:
        return None
    if site.row_parallel:
        return "it is row-parallel, and the norm of each row needs the weights of every rank"
    if site.dtype not in FLOATS:
        return "it is sharded and quantised, so its weight cannot be read"
    if site.shard.reach is sharding.Reach.PRODUCT and own(site.module, "bias") is not None:
        return "its own forward may add the bias before or after the adapter"
    return None


def _is_conv1d(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"


def out_by_in(module: nn.Module, weight: Tensor) -> Tensor:
    return weight.T if _is_conv1d(module) else weight


def _respond(layer: Linear, x: Tensor) -> Tensor:
    """The base layer's output. Calling `forward` leaves out the hooks."""
    forward: Any = layer.site.module.forward
    splice = getattr(forward, "__self__", None)
    return (splice.original if isinstance(splice, Fusing) else forward)(x.to(layer.dtype)).float()


def bias(layer: Linear) -> Tensor:
    if layer.site.shard is not None:  # calling it would start a collective
        held = own(layer.site.module, "bias")
        shape = (layer.site.outputs,)
        return torch.zeros(shape, device="cpu").float() if held is None else held.float().cpu()
    zero = torch.zeros(1, layer.site.inputs, device=layer.batch.device)
    return _respond(layer, zero)[0].cpu()


def weight(layer: Linear) -> Tensor:
    """[outputs, inputs] in fp32. A quantised layer reveals it in its response to the identity."""
    module, inputs, device = layer.site.module, layer.site.inputs, layer.batch.device
    held = getattr(module, "weight", None)
    if layer.site.shard is not None:
        return sharding.local(held).float()
    plain = type(module).forward is nn.Linear.forward or _is_conv1d(module)
    if plain and type(held) is nn.Parameter:
        return out_by_in(module, held).float()
    columns = torch.arange(inputs, device=device)
    responses = [_respond(layer, some[:, None] == columns) for some in columns.split(_PROBE_ROWS)]
    return (torch.cat(responses) - bias(layer).to(device)).T
