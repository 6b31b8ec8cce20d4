"""Compiles an expert layer's kernels ahead of the first request."""

from typing import Any

import torch

from segment_gemm.gemm.explanation import weights_stand_in
from segment_gemm.runtime import checks, warming
from segment_gemm.runtime.rehearsal import Rehearsal, meta
from segment_gemm.scheduler.formats import SCALE_BLOCK
from segment_gemm.scheduler.tiles import ceil_div
from segment_gemm.weights.packed import PackedWeights

from . import expert_lora, experts
from .expert_lora import ExpertLora


def warmup(
    num_experts: int,
    hidden: int,
    intermediate: int,
    top_k: int,
    dtype: torch.dtype = torch.bfloat16,
    *,
    activation: str = "silu",
    weight_dtype: torch.dtype | None = None,
    row_dtype: torch.dtype | None = None,
    packed: tuple[PackedWeights, PackedWeights] | None = None,
    gated: bool = True,
    interleaved: bool = False,
    bias: bool = False,
    expert_map: bool = False,
    weight_on_input: bool = False,
    lora: ExpertLora | None = None,
    device: torch.device | str | None = None,
    backend: str = "auto",
) -> None:
    """Compile `fused_experts` for any token count.

    `weight_dtype` is for FP8 weights, with any form of scales, and `packed` is (w13, w2) for 4-bit
    ones. `bias` and `expert_map` say whether the calls will pass them, the biases in `dtype`. The
    routing weights may be fp32 or of `dtype`.
    With `lora`, it compiles the calls that pass adapters of those shapes, strides and dtypes, and
    not those that pass none. Their values are not read, so they may be on the meta device.
    """
    checks.floating("dtype", dtype)
    checks.count("num_experts", num_experts, 1, experts.MAX_EXPERTS)
    checks.count("hidden", hidden, least=1)
    checks.count("intermediate", intermediate, least=1)
    checks.count("top_k", top_k, 1, experts.MAX_TOP_K)
    if activation not in experts.ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; it should be one of {experts.ACTIVATIONS}")
    if packed is not None:
        if weight_dtype is not None:
            raise ValueError("weight_dtype is for FP8 weights; leave it out with packed")
        if not isinstance(packed, tuple | list) or [*map(type, packed)] != [PackedWeights] * 2:
            raise TypeError("packed should be a pair of PackedWeights, (w13, w2)")
    if (weight_dtype := weight_dtype or dtype) not in (dtype, *checks.FP8):
        raise TypeError(f"weight_dtype is {weight_dtype}; it should be {dtype} or in {checks.FP8}")
    layer: dict[str, Any] = {"expert_map": meta(torch.int32, num_experts) if expert_map else None}
    sizes = {"w13": (intermediate * (2 if gated else 1), hidden), "w2": (hidden, intermediate)}
    for nth, (name, (n, k)) in enumerate(sizes.items()):
        if packed is None:
            layer[name] = meta(weight_dtype, num_experts, n, k)
        else:
            checks.shape(f"packed[{nth}]", packed[nth], (num_experts, n, k))
            layer[name] = weights_stand_in(Rehearsal(None), name, packed[nth])
        if weight_dtype in checks.FP8:
            blocks = ceil_div(n, SCALE_BLOCK), ceil_div(k, SCALE_BLOCK)
            layer[f"{name}_scale"] = meta(torch.float32, num_experts, *blocks)
        if bias:
            layer[f"{name}_bias"] = meta(dtype, num_experts, n)
    if lora is not None:
        lora = expert_lora.mapped(lora, lambda field: Rehearsal(None).stand_in("lora", field))

    def each_call(tokens: int) -> None:
        if lora is not None:
            slots = meta(expert_lora.opened(lora).token_slots.dtype, tokens)
            layer["lora"] = expert_lora.for_tokens(lora, slots)
        for routing_dtype in dict.fromkeys((torch.float32, dtype)):
            experts.fused_experts(
                meta(dtype, tokens, hidden),
                topk_ids=meta(torch.int32, tokens, top_k),
                topk_weights=meta(routing_dtype, tokens, top_k),
                activation=activation,
                interleaved=interleaved,
                limit=experts.DEFAULT_LIMIT,  # any other runs the same code
                weight_on_input=weight_on_input,
                row_dtype=row_dtype,
                backend=backend,
                **layer,
            )

    warming.compile_calls(each_call, device)
