"""Takes tokens to the ranks that hold their experts, and sums what comes back.

A token travels as one packet: its row, then its int32 expert ids and fp32 weights. Both parts are
padded to 16 bytes, so that the kernels read the rows where they land.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .groups import Axis

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]  # (rows, ids, weights) -> this rank's part


def _padded(size: int) -> int:
    return -(-size // 16) * 16


def _fields(packets: Tensor, x: Tensor, top_k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the rows, the ids and the weights in int64 `packets`."""
    hidden = x.shape[1]
    at = _padded(hidden * x.itemsize) // 4
    return (
        packets.view(x.dtype)[:, :hidden],
        packets.view(torch.int32)[:, at : at + top_k],
        packets.view(torch.float32)[:, at + top_k : at + 2 * top_k],
    )


def _pack(x: Tensor, ids: Tensor, weights: Tensor, count: int) -> Tensor:
    """`count` packets. Those past the tokens have ids of -1: no expert."""
    top_k = ids.shape[1]
    words = (_padded(x.shape[1] * x.itemsize) + _padded(8 * top_k)) // 8
    packets = x.new_empty((count, words), dtype=torch.int64)
    packets[len(x) :].fill_(-1)
    for field, value in zip(_fields(packets, x, top_k), (x, ids, weights), strict=True):
        field[: len(x)].copy_(value)
    return packets


def exact(
    axis: Axis, owners: Tensor, experts: Experts, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """Send a token once to each rank that owns any of its experts. Reads the counts on the host."""
    tokens, top_k = ids.shape
    goes = x.new_zeros((axis.size, tokens), dtype=torch.bool)
    goes.scatter_(0, owners[ids.long()].T, True)
    counts = goes.sum(1)
    sent, got = torch.stack([counts, axis.all_to_all(torch.empty_like(counts), counts)]).tolist()

    packets = _pack(x, ids, weights, tokens)[goes.nonzero()[:, 1]]
    arrived = axis.all_to_all(packets.new_empty((sum(got), packets.shape[1])), packets, got, sent)
    results = experts(*_fields(arrived, x, top_k))

    # A gather and a sum, where a scatter would add in no fixed order. The last row stands for
    # every rank that a token did not go to.
    returned = x.new_empty((len(packets) + 1, x.shape[1]))
    returned[-1].zero_()
    axis.all_to_all(returned[:-1], results, sent, got)
    places = (goes.flatten().cumsum(0) - 1).view_as(goes).masked_fill_(~goes, len(packets))
    if axis.size > top_k:
        places = places.topk(top_k, dim=0, largest=False).values
    return returned[places].sum(0)


def fixed(
    axis: Axis, capacity: int, experts: Experts, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """Send every rank `capacity` packets, so that no size depends on routing and all tokens fit."""
    packets = _pack(x, ids, weights, capacity).expand(axis.size, -1, -1).contiguous().flatten(0, 1)
    arrived = axis.all_to_all(torch.empty_like(packets), packets)
    results = experts(*_fields(arrived, x, ids.shape[1]))
    returned = axis.all_to_all(torch.empty_like(results), results)
    return returned.view(axis.size, capacity, -1)[:, : len(x)].sum(0)
