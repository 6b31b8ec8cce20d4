"""The experts' forward when gradients are needed, on the differentiable `grouped_mm`."""

from typing import Any

import torch
from torch import Tensor

from segment_gemm.gemm.torch_forms import grouped_mm
from segment_gemm.moe import hf_experts


def needs_gradients(module: Any, *inputs: Tensor) -> bool:
    return torch.is_grad_enabled() and any(
        tensor.requires_grad
        for tensor in (*inputs, *module.parameters(), *hf_experts.weights(module))
    )


def experts_forward(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Rows move only by permutations, so no gradient is summed in an order that could vary."""
    (w13, w2), (tokens, top_k) = hf_experts.weights(module), ids.shape
    count, hidden = w2.shape[:2]
    # A pair of another rank's expert goes last, where `grouped_mm` reads and passes back nothing.
    experts, order = ids.where((ids >= 0) & (ids < count), count).flatten().sort(stable=True)
    numbers = torch.arange(count, dtype=experts.dtype, device=ids.device)
    ends, is_used = torch.searchsorted(experts, numbers, right=True), experts[:, None] < count
    rows = x.to(w2.dtype).repeat_interleave(top_k, 0)[order]

    up_bias = getattr(module, hf_experts.up_name(module) + "_bias") if module.has_bias else None
    rows = grouped_mm(rows, w13.mT, ends, up_bias)
    rows = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
    down_bias = module.down_proj_bias if module.has_bias else None
    rows = grouped_mm(rows.to(w2.dtype), w2.mT, ends, down_bias)
    if hf_experts.has_norm(module):
        rows = module._apply_post_expert_norm(rows, experts.clamp(max=count - 1))

    rows = (rows * weights.reshape(-1, 1)[order].where(is_used, 0)).where(is_used, 0)
    return rows[order.argsort()].view(tokens, top_k, hidden).sum(1).to(x.dtype)
