"""Places the factors of separate projections, such as q, k and v, in the layer that fuses them."""

import re
from collections.abc import Mapping
from itertools import accumulate

from segment_gemm.lora.model import sharding
from segment_gemm.lora.model.targets import Target

from .config import MERGE

_QKV, _GATE_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
_LINEAR_QKV = ("in_proj_q", "in_proj_k", "in_proj_v")  # of linear attention, as Tinker trains it
# The projections of a fused layer, in the order of its outputs.
_PARTS = {"qkv_proj": _QKV, "Wqkv": _QKV, "gate_up_proj": _GATE_UP, "in_proj_qkv": _LINEAR_QKV}
# These hold q, k and v too, in an order that differs from one model to the next.
_UNORDERED = ("query_key_value", "c_attn", "wqkv", "qkv")
# The layers that depart from _PARTS, by the class of their parent. None is for interleaved outputs.
_EXCEPTIONS = {
    "(CodeGen|Moss)Attention": None,
    r"MiniMax\w*LightningAttention": None,
    "Phi4MultimodalAudioMLP": _GATE_UP[::-1],
}


def holders(path: str) -> list[str]:
    """The paths of the fused layers that could hold the projection at `path`."""
    above, dot, name = path.rpartition(".")
    names = [fused for fused, parts in _PARTS.items() if name in parts]
    return [above + dot + fused for fused in (*names, *(_UNORDERED if name in _QKV else ()))]


def outputs_of(target: Target, widths: Mapping[str, int]) -> dict[str, range]:
    """Each projection's outputs in the fused layer. `widths` are those that the adapter has."""
    parts = _PARTS.get(target.path.rpartition(".")[2])
    for pattern, order in _EXCEPTIONS.items():
        if re.fullmatch(pattern, type(target.parent).__name__):
            parts = order
    what = f"it adapts {' and '.join(widths)}, which the model fuses in {target.path}"
    if parts is None:
        raise ValueError(
            f"{what}, and that layer is not known to keep them one after another; {MERGE}"
        )
    if target.shard is not None:
        raise ValueError(f"{what}, and that layer is sharded; {sharding.MERGE_FIRST}")
    sizes = _qkv_sizes(target, widths) if parts is _QKV else [target.outputs // 2] * 2
    if parts is _LINEAR_QKV:
        sizes = [getattr(target.parent, f"{name}_dim", 0) for name in ("key", "key", "value")]
    if sum(sizes) != target.outputs or min(sizes) < 1:
        raise ValueError(
            f"{what}, but widths of {dict(widths)} do not fit its {target.outputs} outputs; "
            "check the base model"
        )
    ends = accumulate(sizes)
    return {p: range(end - size, end) for p, size, end in zip(parts, sizes, ends, strict=True)}


def _qkv_sizes(target: Target, widths: Mapping[str, int]) -> list[int]:
    """By the model's numbers of heads, or else by the adapter's widths, with k as wide as v."""
    config = getattr(target.parent, "config", None)
    heads, kv_heads = (getattr(config, f"num_{n}_heads", 0) for n in ("attention", "key_value"))
    if heads and kv_heads and target.outputs % (heads + 2 * kv_heads) == 0:
        head_dim = target.outputs // (heads + 2 * kv_heads)
        return [heads * head_dim, kv_heads * head_dim, kv_heads * head_dim]
    q, k, v = (widths.get(name) for name in _QKV)
    kv = k or v or (target.outputs - (q or 0)) // 2
    return [q or target.outputs - (k or kv) - (v or kv), k or kv, v or kv]
