"""Takes tokens to the ranks that hold their experts, and sums what comes back.

A token travels as one packet: its row, then its int32 expert ids, its fp32 weights, its int32 slot
and, in the last word, the stamp of its rank's adapters. The row and the rest are each padded to 16
bytes, so that the kernels read the rows where they land. Adapters do not change a packet's size,
since ranks that disagreed on that would abort or hang.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .groups import GroupAxis


class RoutedTokens(NamedTuple):
    rows: Tensor
    ids: Tensor
    weights: Tensor
    slots: Tensor | None  # of their adapters


Experts = Callable[[RoutedTokens], Tensor]  # this rank's part of their results


def _padded(size: int) -> int:
    return -(-size // 16) * 16


def _fields(packets: Tensor, like: RoutedTokens) -> RoutedTokens:
    """Views of int64 `packets`."""
    hidden, top_k = like.rows.shape[1], like.ids.shape[1]
    at = _padded(hidden * like.rows.itemsize) // 4
    return RoutedTokens(
        packets.view(like.rows.dtype)[:, :hidden],
        packets.view(torch.int32)[:, at : at + top_k],
        packets.view(torch.float32)[:, at + top_k : at + 2 * top_k],
        packets.view(torch.int32)[:, at + 2 * top_k],
    )


def _pack(own: RoutedTokens, capacity: int | None = None) -> Tensor:
    """A packet for each token. Up to `capacity`, all else is -1: no expert, and no adapter."""
    x, entries = own.rows, 2 * own.ids.shape[1] + 3
    words = (_padded(x.shape[1] * x.itemsize) + _padded(4 * entries)) // 8
    packets = x.new_empty((capacity or len(x), words), dtype=torch.int64)
    if capacity:
        packets.fill_(-1)
    for field, value in zip(_fields(packets, own), own, strict=True):
        if field is not None and value is not None:
            field[: len(x)].copy_(value)
    return packets


def exact(
    axis: GroupAxis, owners: Tensor, experts: Experts, own: RoutedTokens, stamp: int
) -> Tensor | None:
    """Send a token once to each rank that owns any of its experts. Reads the counts on the host.

    If the stamps differ, every rank returns None.
    """
    x, (tokens, top_k) = own.rows, own.ids.shape
    goes = x.new_zeros((axis.size, tokens), dtype=torch.bool)
    goes.scatter_(0, owners[own.ids.long()].T, True)
    counts = goes.sum(1)
    header = torch.stack([counts, torch.full_like(counts, stamp)], 1)
    theirs = axis.all_to_all(torch.empty_like(header), header)
    sent, got, stamps = torch.cat([counts[None], theirs.T]).tolist()
    if len(set(stamps)) > 1:
        return None

    packets = _pack(own)[goes.nonzero()[:, 1]]
    arrived = axis.all_to_all(packets.new_empty((sum(got), packets.shape[1])), packets, got, sent)
    results = experts(_fields(arrived, own))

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
    axis: GroupAxis, capacity: int, experts: Experts, own: RoutedTokens, stamp: int
) -> Tensor:
    """Send every rank `capacity` packets, so that no size depends on routing and all tokens fit.

    If the stamps differ, every rank returns NaN.
    """
    packets = _pack(own, capacity)
    packets[:, -1].fill_(stamp)
    packets = packets.expand(axis.size, -1, -1).contiguous().flatten(0, 1)
    arrived = axis.all_to_all(torch.empty_like(packets), packets)
    results = experts(_fields(arrived, own))
    returned = axis.all_to_all(torch.empty_like(results), results)
    y = returned.view(axis.size, capacity, -1)[:, : len(own.rows)].sum(0)
    return y.masked_fill_((arrived[::capacity, -1] != stamp).any(), torch.nan)
