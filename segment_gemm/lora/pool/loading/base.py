"""The base layer's own weight and bias, as far as this rank holds them."""

from typing import Any

import torch
from torch import Tensor, nn

from segment_gemm.lora.model import sharding
from segment_gemm.lora.model.sharding import HeldPart
from segment_gemm.lora.model.targets import Target
from segment_gemm.lora.pool.layers.fused import FusedForward
from segment_gemm.lora.pool.layers.linear import Linear
from segment_gemm.runtime.checks import FLOATS

_PROBE_ROWS = 2048


def own(module: nn.Module, attribute: str) -> Tensor | None:
    value = getattr(module, attribute, None)
    return sharding.local(value).detach() if isinstance(value, Tensor) else None


def part_of(module: nn.Module, target: Target | None, attribute: str) -> HeldPart | None:
    """The part of the module's tensor that `own` returns, or None for all of it."""
    value = getattr(module, attribute, None)
    if sharding.is_dtensor(value) or target is None or target.shard is None:
        return sharding.held(value)
    split = attribute == "weight" or (attribute == "bias" and not target.row_parallel)
    return target.shard.part if split else None


def why_not_dora(target: Target) -> str | None:
    """Why this rank cannot rescale the layer's outputs exactly."""
    if target.shard is None:
        return None
    if target.row_parallel:
        return "it is row-parallel, and the norm of each row needs the weights of every rank"
    if target.dtype not in FLOATS:
        return "it is sharded and quantised, so its weight cannot be read"
    if target.shard.reach is sharding.Reach.PRODUCT and own(target.module, "bias") is not None:
        return "its own forward may add the bias before or after the adapter"
    return None


def _is_conv1d(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"


def out_by_in(module: nn.Module, weight: Tensor) -> Tensor:
    return weight.T if _is_conv1d(module) else weight


def _respond(layer: Linear, x: Tensor) -> Tensor:
    """The base layer's output. Calling `forward` leaves out the hooks."""
    forward: Any = layer.target.module.forward
    unpatched = forward.original if isinstance(forward, FusedForward) else forward
    return unpatched(x.to(layer.dtype)).float()


def bias(layer: Linear) -> Tensor:
    if layer.target.shard is not None:  # calling it would start a collective
        held = own(layer.target.module, "bias")
        shape = (layer.target.outputs,)
        return torch.zeros(shape, device="cpu").float() if held is None else held.float().cpu()
    zero = torch.zeros(1, layer.target.inputs, device=layer.batch.device)
    return _respond(layer, zero)[0].cpu()


def weight(layer: Linear) -> Tensor:
    """[outputs, inputs] in fp32. A quantised layer reveals it in its response to the identity."""
    module, inputs, device = layer.target.module, layer.target.inputs, layer.batch.device
    held = getattr(module, "weight", None)
    if layer.target.shard is not None:
        return sharding.local(held).float()
    plain = type(module).forward is nn.Linear.forward or _is_conv1d(module)
    if plain and type(held) is nn.Parameter:
        return out_by_in(module, held).float()
    columns = torch.arange(inputs, device=device)
    responses = [_respond(layer, some[:, None] == columns) for some in columns.split(_PROBE_ROWS)]
    return (torch.cat(responses) - bias(layer).to(device)).T
