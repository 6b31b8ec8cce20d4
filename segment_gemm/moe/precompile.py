"""Compiles an expert layer's kernels ahead of the first request."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from segment_gemm.gemm.precompile import ROW_COUNTS, distinct, load, meta
from segment_gemm.runtime import calls, checks, devices
from segment_gemm.runtime.program import Program
from segment_gemm.runtime.rehearsal import meta_like
from segment_gemm.scheduler import Device
from segment_gemm.scheduler.formats import SCALE_BLOCK
from segment_gemm.scheduler.tiles import ceil_div
from segment_gemm.weights.packed import PackedWeights

from . import experts
from .expert_lora import ExpertLora, opened


class Layer(NamedTuple):
    """`warmup` documents the fields."""

    num_experts: int
    hidden: int
    intermediate: int
    top_k: int
    dtype: torch.dtype
    weight_dtype: torch.dtype
    activation: str = "silu"
    gated: bool = True
    interleaved: bool = False
    bias: bool = False
    expert_map: bool = False
    weight_on_input: bool = False
    lora: ExpertLora | None = None
    backend: str = "auto"
    packed: tuple[PackedWeights, PackedWeights] | None = None


def warmup(
    num_experts: int,
    hidden: int,
    intermediate: int,
    top_k: int,
    dtype: torch.dtype = torch.bfloat16,
    *,
    activation: str = "silu",
    weight_dtype: torch.dtype | None = None,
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
        _check_packed(packed, num_experts, hidden, intermediate, gated)
    if (weight_dtype := weight_dtype or dtype) not in (dtype, *checks.FP8):
        raise TypeError(f"weight_dtype is {weight_dtype}; it should be {dtype} or in {checks.FP8}")
    layer = Layer(
        num_experts,
        hidden,
        intermediate,
        top_k,
        dtype,
        weight_dtype,
        activation=activation,
        gated=gated,
        interleaved=interleaved,
        bias=bias,
        expert_map=expert_map,
        weight_on_input=weight_on_input,
        lora=lora,
        backend=backend,
        packed=packed,
    )
    experts.fused.check(call := call_of(layer, 1, dtype))
    target = devices.resolve(device)
    if devices.path(backend, target, call.format) != "torch":
        load(programs(layer, devices.facts(target), target.index))


def _check_packed(packed: Any, count: int, hidden: int, inner: int, gated: bool) -> None:
    if not isinstance(packed, tuple | list) or [*map(type, packed)] != [PackedWeights] * 2:
        raise TypeError("packed should be a pair of PackedWeights, (w13, w2)")
    checks.shape("packed[0]", packed[0], (count, 2 * inner if gated else inner, hidden))
    checks.shape("packed[1]", packed[1], (count, hidden, inner))


def programs(layer: Layer, device: Device, index: int | None = None) -> Iterator[Program]:
    """A program for each distinct set of kernels."""
    operator = experts.fused if layer.packed is None else experts.fused_packed
    return distinct(
        operator.program(call_of(layer, tokens, routing_dtype), device, index)
        for tokens in ROW_COUNTS
        for routing_dtype in dict.fromkeys((torch.float32, layer.dtype))
    )


def call_of(layer: Layer, tokens: int, routing_dtype: torch.dtype) -> calls.FusedExperts[Tensor]:
    count, hidden, inner = layer.num_experts, layer.hidden, layer.intermediate
    rows = 2 * inner if layer.gated else inner

    def scale(n: int, k: int) -> Tensor | None:
        blocks = ceil_div(n, SCALE_BLOCK), ceil_div(k, SCALE_BLOCK)
        return meta(torch.float32, count, *blocks) if layer.weight_dtype in checks.FP8 else None

    lora = []
    if layer.lora is not None:
        token_slots, *rest = opened(layer.lora).tensors()
        lora = [meta(token_slots.dtype, tokens), *map(meta_like, rest)]
    call = calls.FusedExperts(
        out=meta(layer.dtype, tokens, hidden),
        x=meta(layer.dtype, tokens, hidden),
        w13=meta(layer.weight_dtype, count, rows, hidden),
        w2=meta(layer.weight_dtype, count, hidden, inner),
        topk_ids=meta(torch.int32, tokens, layer.top_k),
        topk_weights=meta(routing_dtype, tokens, layer.top_k),
        w13_bias=meta(layer.dtype, count, rows) if layer.bias else None,
        w2_bias=meta(layer.dtype, count, hidden) if layer.bias else None,
        w13_scale=scale(rows, hidden),
        w2_scale=scale(hidden, inner),
        expert_map=meta(torch.int32, count) if layer.expert_map else None,
        lora=lora,
        activation=layer.activation,
        interleaved=layer.interleaved,
        alpha=experts.DEFAULT_ALPHA,
        limit=experts.DEFAULT_LIMIT,
        weight_on_input=layer.weight_on_input,
        slots=len(lora[1]) if lora else 0,
        backend=layer.backend,
    )
    if layer.packed is None:
        return call
    fields = vars(call)
    for name, weights in zip(("w13", "w2"), layer.packed, strict=True):
        fields[name], fields[f"{name}_scale"] = map(meta_like, (weights.words, weights.scales))
        fields[f"{name}_encoding"], fields[f"{name}_depth"] = weights.encoding, weights.shape[2]
    return calls.PackedExperts(**fields)
