"""From a router's logits to each token's experts and their weights."""

import torch
from torch import Tensor

from segment_gemm.runtime import calls


def _best_first(merit: Tensor) -> Tensor:
    return merit.argsort(dim=1, descending=True, stable=True)


def route(call: calls.Route[Tensor]) -> None:
    logits, bias, groups, best_two = call.logits.float(), call.bias, call.groups, call.best_two
    scores = logits.sigmoid() if call.sigmoid else logits.softmax(1)
    merit = scores + bias if bias is not None else scores if best_two else logits
    merit = merit.masked_fill(merit.isnan(), torch.inf)
    order = _best_first(merit)
    if groups > 1:
        size = logits.shape[1] // groups
        group_merit = merit.unflatten(1, (groups, size)).topk(2 if best_two else 1).values.sum(2)
        allowed = _best_first(group_merit).argsort(1) < call.top_groups
        order = order.gather(1, _best_first(allowed.gather(1, order // size).int()))
    order = order[:, : call.ids.shape[1]]
    chosen = scores.gather(1, order)
    if call.renormalize:
        chosen = chosen / (chosen.sum(1, keepdim=True) + 1e-20)
    call.weights.copy_(chosen * call.scale)
    call.ids.copy_(order)
