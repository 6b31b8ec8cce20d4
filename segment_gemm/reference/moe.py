"""Twins of the expert kernels."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..scheduler.moe import GRANULE
from .fp8 import round_trip
from .gemm import part, product

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


def activate(y: Tensor, name: str, layout: str, alpha: float, limit: float) -> Tensor:
    """`layout` is "plain", or says where the gate's columns are: "halves" or "interleaved"."""
    if layout == "plain":
        return ACTIVATIONS[name](y)
    gate, up = y.chunk(2, 1) if layout == "halves" else (y[:, ::2], y[:, 1::2])
    if name == "gpt_oss":
        gate = gate.clamp(max=limit)
        return (up.clamp(-limit, limit) + 1) * gate * torch.sigmoid(alpha * gate)
    return ACTIVATIONS[name](gate) * up


def project(
    x: Tensor,
    w: Tensor,
    scale: Tensor | None,
    experts: Tensor,
    adapter: Sequence[Tensor],
    slots: int,
    which: int,
) -> Tensor:
    """fp32 [pairs, N]: each pair's row of `x` by its expert, or zero where `experts` is -1.

    `x` has a row for each token or for each pair. `adapter` is empty, or (token slots, columns
    in use, A, B).
    """
    y = x.new_zeros((len(experts), w.shape[1]), dtype=torch.float32)
    for expert in experts[experts >= 0].unique().tolist():
        pairs = (experts == expert).nonzero().flatten()
        rows = x[pairs // (len(experts) // len(x))]
        y[pairs] = product(
            round_trip(rows) if w.itemsize == 1 else rows, w[expert], None, part(scale, expert)
        )
        if adapter:
            token_slots, columns, a, b = adapter
            used = min(max(int(columns[which]), 0), a.shape[1])
            owner = torch.arange(used, device=x.device) // GRANULE % slots
            mine = token_slots[pairs // (len(experts) // len(token_slots)), None] == owner
            low = product(rows, a[expert, :used]).where(mine, 0).to(x.dtype)
            y[pairs] += product(low, b[expert, :, :used])
    return y


def finish(y: Tensor, experts: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    if scale is not None:
        y = y * scale.reshape(-1, 1)
    return y if bias is None else y + bias[experts]


def combine(rows: Tensor, experts: Tensor, weights: Tensor | None, top_k: int) -> Tensor:
    """Each token's `top_k` rows, weighted and summed in fp32, first to last."""
    rows = rows.float() if weights is None else rows.float() * weights.reshape(-1, 1)
    parts = rows.where(experts[:, None] >= 0, 0).unflatten(0, (-1, top_k)).unbind(1)
    return sum(parts[1:], parts[0])
