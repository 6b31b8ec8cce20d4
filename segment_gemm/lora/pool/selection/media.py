"""Matches the tokens of an image or audio tower to the text, through its placeholder tokens."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor


def rows_hold_equal_amounts(ids: Tensor | None, placeholders: Sequence[int]) -> bool:
    if ids is None or ids.ndim != 2:
        return False
    counts = torch.stack([(ids == token).sum(1) for token in placeholders], 1)
    return bool(counts.any() and (counts == counts[0]).all())


def text_positions(
    ids: Tensor | None, placeholders: Sequence[int], shape: torch.Size
) -> Tensor | None:
    """For each of a tower's tokens, a place in the flattened `ids` that belongs to its request.

    A tower may run once for images and once for videos, and nothing says which run this is. So it
    is None unless the placeholders of just one kind, or of all kinds together, fit the shape.
    """
    if ids is None or ids.ndim != 2 or not shape:
        return None
    kinds = [mask for token in placeholders if (mask := ids == token).any()]
    if len(kinds) > 1:
        kinds.append(torch.stack(kinds).any(0))
    fits = [found for mask in kinds if (found := _fitted(mask, shape)) is not None]
    return fits[0] if len(fits) == 1 else None


def _fitted(mask: Tensor, shape: torch.Size) -> Tensor | None:
    places, count = mask.flatten().nonzero().flatten(), prod(shape)
    if shape[0] in (1, count) and count % len(places) == 0:  # a flat run of every image's patches
        return places.repeat_interleave(count // len(places))
    if len(places) % shape[0]:
        return None
    # Each image, on the first axis, should then have an equal and unbroken run of placeholders.
    runs, length = places.view(shape[0], -1), mask.shape[1]
    first, last = runs[:, 0], runs[:, -1]
    if ((last - first != runs.shape[1] - 1) | (first // length != last // length)).any():
        return None
    return first.repeat_interleave(count // shape[0])
