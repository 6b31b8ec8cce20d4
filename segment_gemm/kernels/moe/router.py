"""From a router's logits to each token's experts and their weights, one CTA a token."""

import triton
import triton.language as tl

from segment_gemm.kernels.common.intrinsics import pdl_wait_and_launch
from segment_gemm.runtime import calls
from segment_gemm.runtime.operands import Operand
from segment_gemm.runtime.program import Program

TAKEN = tl.constexpr(-0x7FFFFFFF)  # below the key of every float
NOWHERE = tl.constexpr(0x7FFFFFFF)


@triton.jit
def _key(value: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats, with NaN on top: a warp reduces them in one step."""
    bits = value.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    return tl.where((bits < 0) & (size <= 0x7F800000), -size, tl.minimum(size, 0x7F800001))


@triton.jit
def _places(key: tl.tensor, index: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The places of the `count` largest keys, ties to the lowest index; -1 for the others."""
    places = tl.full(key.shape, -1, tl.int32)
    for place in range(count):
        best = index == tl.min(tl.where(key == tl.max(key), index, NOWHERE))
        places = tl.where(best, place, places)
        key = tl.where(best, TAKEN, key)
    return places


@triton.jit
def route(
    weights_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    stride_token: tl.tensor,
    stride_expert: tl.tensor,
    stride_bias: tl.tensor,
    top_k: tl.tensor,
    groups: tl.tensor,
    group_size: tl.tensor,
    top_groups: tl.tensor,
    scale: tl.tensor,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BEST_TWO: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait_and_launch(PDL)
    token = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, GROUPS), tl.arange(0, WIDTH)[None, :]
    real = (group[:, None] < groups) & (member < group_size)
    expert = tl.where(real, group[:, None] * group_size + member, NOWHERE)
    at = expert.to(tl.int64)
    logits = tl.load(logits_ptr + token * stride_token + at * stride_expert, real, 0.0)
    logits = tl.where(real, logits.to(tl.float32), -float("inf"))
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-logits))
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores = scores / tl.sum(scores)

    merit = logits  # in the scores' order, without the ties that their rounding makes
    if bias_ptr is not None:
        merit = scores + tl.load(bias_ptr + at * stride_bias, real, 0.0).to(tl.float32)
    elif BEST_TWO:
        merit = scores
    merit = tl.where(real, tl.where(merit == merit, merit, float("inf")), -float("inf"))
    key = tl.where(real, _key(merit), TAKEN)
    if GROUPS > 1:
        group_merit = tl.max(merit, 1)
        if BEST_TWO:
            first = tl.min(tl.where(merit == group_merit[:, None], member, NOWHERE), 1)
            group_merit += tl.max(tl.where(member == first[:, None], -float("inf"), merit), 1)
        allowed = _places(tl.where(group < groups, _key(group_merit), TAKEN), group, top_groups)
        key = tl.where(allowed[:, None] >= 0, key, TAKEN)

    places = _places(key, expert, top_k)
    chosen = places >= 0
    if RENORMALIZE:
        scores = scores / (tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20)
    tl.store(weights_ptr + token * top_k + places, scores * scale, chosen)
    tl.store(ids_ptr + token * top_k + places, expert, chosen)


def launch(program: Program, call: calls.Route[Operand]) -> None:
    (tokens, top_k), group_size = call.ids.shape, call.logits.shape[1] // call.groups
    height, width = triton.next_power_of_2(call.groups), triton.next_power_of_2(group_size)
    program.launch(
        route,
        (tokens,),
        call.weights,
        call.ids,
        call.logits,
        call.bias,
        *call.logits.strides,
        call.bias.strides[0] if call.bias else 0,
        top_k,
        call.groups,
        group_size,
        call.top_groups,
        call.scale,
        SIGMOID=call.sigmoid,
        RENORMALIZE=call.renormalize,
        BEST_TWO=call.best_two,
        GROUPS=height,
        WIDTH=width,
        warps=min(max(height * width // 256, 1), 16),
    )
