"""Compiles an engine's expert layers before their first step."""

from typing import Any

import torch
from torch import Tensor

from segment_gemm import moe
from segment_gemm.weights.packed import PackedWeights


def warm_up(
    weights: tuple[Tensor | PackedWeights, ...],
    top_k: int,
    dtype: torch.dtype,
    options: dict[str, Any],
    warmed: set[object],
) -> None:
    """For w13 and w2, and `options` of `moe.warmup`. Layers of one kind are `warmed` once.

    A layer with adapters also runs without them, in a step that has none.
    """
    (w13, w2), options = weights, dict(options)
    adapters, (count, hidden, inner) = options.pop("lora", None), w2.shape
    sizes = count, hidden, inner, top_k, dtype
    options |= {"gated": w13.shape[1] != inner, "device": w2.device}
    formats = [each.encoding if isinstance(each, PackedWeights) else each.dtype for each in weights]
    kind = *sizes, *formats, *options.values()
    options |= {"weight_dtype": w2.dtype} if isinstance(w2, Tensor) else {"packed": weights}
    for lora in (None, adapters):
        if (key := (kind, lora is None)) not in warmed:
            warmed.add(key)
            moe.warmup(*sizes, **options, lora=lora)
