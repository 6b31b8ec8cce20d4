"""From a router's logits to each token's experts and their weights."""

import torch
from torch import Tensor


def _best_first(merit: Tensor) -> Tensor:
    return merit.argsort(dim=1, descending=True, stable=True)


def route(
    weights: Tensor,
    ids: Tensor,
    logits: Tensor,
    bias: Tensor | None,
    sigmoid: bool,
    renormalize: bool,
    scale: float,
    groups: int,
    top_groups: int,
    best_two: bool,
) -> None:
    logits = logits.float()
    scores = logits.sigmoid() if sigmoid else logits.softmax(1)
    merit = scores + bias if bias is not None else scores if best_two else logits
    merit = merit.masked_fill(merit.isnan(), torch.inf)
    order = _best_first(merit)
    if groups > 1:
        size = logits.shape[1] // groups
        group_merit = merit.unflatten(1, (groups, size)).topk(1 + best_two).values.sum(2)
        kept = _best_first(group_merit).argsort(1) < top_groups
        order = order.gather(1, _best_first(kept.gather(1, order // size).int()))
    order = order[:, : ids.shape[1]]
    chosen = scores.gather(1, order)
    if renormalize:
        chosen = chosen / (chosen.sum(1, keepdim=True) + 1e-20)
    weights.copy_(chosen * scale)
    ids.copy_(order)
