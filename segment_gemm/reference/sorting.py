"""The reference of the counting sort."""

import torch
from torch import Tensor


def buckets_of(values: Tensor, buckets: int, lookup: Tensor | None = None) -> Tensor:
    """Each key's bucket, or -1."""
    keys = values.flatten().long()
    if lookup is not None:
        known = (keys >= 0) & (keys < len(lookup))
        keys = torch.nn.functional.pad(lookup.long(), (0, 1), value=-1)[keys.where(known, -1)]
    return keys.where((keys >= 0) & (keys < buckets), -1)


def sort(keys: Tensor, buckets: int, order: Tensor, tables: list[tuple[Tensor, int]]) -> None:
    """`keys` comes from `buckets_of`, and each table has four columns."""
    rows = (keys >= 0).nonzero().flatten()
    order[: len(rows)] = rows[keys[rows].argsort(stable=True)]
    counts = keys[rows].bincount(minlength=buckets)
    ends = counts.cumsum(0)
    for table, block_m in tables:
        tiles = (counts + block_m - 1) // block_m
        fields = ends - counts, ends, torch.arange(buckets).to(ends), tiles.cumsum(0) - tiles
        entries = torch.stack(fields, 1).repeat_interleave(tiles, 0)
        table[0, :2] = torch.tensor([len(entries), 0])
        table[1 : 1 + len(entries)] = entries
