"""LoRA adapters on experts, as a caller passes them, and their checks."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from segment_gemm.runtime import calls, checks
from segment_gemm.scheduler.lora import MAX_SLOTS

Factors = Tensor | Sequence[Tensor]


class ExpertLora:
    """One batch's adapters for `fused_experts`. The tensors are read in place, with any strides.

    For a token of slot s, each projection of expert e gains
    scales[s] * b[s, e, :, :r] @ a[s, e, :r], with r = ranks[s]. Weights past a rank are never used.

    Args:
        token_slots: int32 or int64, [T] or longer. -1 and the number of slots mean no adapter.
            Any other slot out of range raises on the CPU, and means no adapter on the GPU.
        w13_a, w13_b: [slots, E, R, H] and [slots, E, rows of w13, R], of x's dtype. Or each is a
            list of two, for the gate and for the up projection, with I rows in each b.
        w2_a, w2_b: [slots, E, R, I] and [slots, E, H, R], with an R of their own.
        ranks, scales: [slots], or with a row for each pair of factors: (gate, up, down) or
            (w13, down). By default R and 1.

    E counts the weights that the call is given. A factor whose E is 1 is shared by all of them.
    """

    def __init__(
        self,
        token_slots: Tensor,
        w13_a: Factors,
        w13_b: Factors,
        w2_a: Tensor,
        w2_b: Tensor,
        *,
        ranks: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> None:
        a, b = _listed("w13_a", w13_a), _listed("w13_b", w13_b)
        if len(a) != len(b):
            raise ValueError(f"w13_b has {len(b)} tensors; it should have {len(a)}, like w13_a")
        checks.tensor("token_slots", token_slots, 1, checks.INTEGERS)
        checks.tensor("w2_a", w2_a, 4, checks.FLOATS)
        checks.tensor("w2_b", w2_b, 4, checks.FLOATS)
        if ranks is not None:
            checks.tensor("ranks", ranks, 2 if checks.ndim_of(ranks) == 2 else 1, checks.INTEGERS)
        if scales is not None:
            checks.tensor("scales", scales, 2 if checks.ndim_of(scales) == 2 else 1, checks.FLOATS)
        self._adapters = calls.Adapters(token_slots, [*a, w2_a], [*b, w2_b], ranks, scales)


def _listed(name: str, factors: Factors) -> list[Tensor]:
    if not isinstance(factors, (list, tuple)):
        checks.tensor(name, factors, 4, checks.FLOATS)
        return [factors]  # type: ignore[list-item]
    checks.count(f"the number of tensors in {name}", len(factors), 1, 2)
    for i, factor in enumerate(factors):
        checks.tensor(f"{name}[{i}]", factor, 4, checks.FLOATS)
    return list(factors)


def opened(lora: ExpertLora) -> calls.Adapters[Tensor]:
    if not isinstance(lora, ExpertLora):
        raise TypeError(f"lora is a {type(lora).__name__}; it should be a moe.ExpertLora")
    return lora._adapters


def fields_of(lora: ExpertLora | None) -> tuple[Any, ...]:
    """Those of a `calls.Adapters` that may be absent."""
    if lora is None:
        return None, [], [], None, None
    own = opened(lora)
    return own.token_slots, own.a, own.b, own.ranks, own.scales


def mapped(lora: ExpertLora, function: Callable[[Any], Any]) -> ExpertLora:
    """With `function` applied to each field: a tensor, a list of them, or None."""
    result = copy.copy(lora)
    result._adapters = calls.Adapters(*map(function, fields_of(lora)))
    return result


def for_tokens(lora: ExpertLora, token_slots: Tensor) -> ExpertLora:
    """The same adapters, for other tokens."""
    own = opened(lora)
    (*w13_a, w2_a), (*w13_b, w2_b) = own.a, own.b
    return ExpertLora(token_slots, w13_a, w13_b, w2_a, w2_b, ranks=own.ranks, scales=own.scales)


def with_strengths(lora: ExpertLora, choices: Tensor) -> ExpertLora:
    """For the pool, whose `choices` give each token a slot and a strength. `lora` is changed."""
    opened(lora).token_slots = choices
    return lora


def check_token_slots(token_slots: Tensor, x: Tensor) -> None:
    has_strengths = token_slots.shape[1:] == (2,) and token_slots.dtype == torch.int32
    checks.tensor("token_slots", token_slots, 1 + has_strengths, checks.INTEGERS, x.device)
    if token_slots.shape[0] < x.shape[0]:
        raise ValueError(
            f"token_slots has {token_slots.shape[0]} entries; it should have at least "
            f"{x.shape[0]}, one for each token"
        )


def check(call: calls.FusedExperts[Tensor], adapters: calls.Adapters[Tensor]) -> None:
    """Of the adapters, against a layer that has been checked."""
    x, (experts, hidden, inner), pairs = call.x, call.w2.shape, len(adapters.a)
    check_token_slots(adapters.token_slots, x)
    slots = checks.count("the number of slots in w13_a", adapters.a[0].shape[0], 1, MAX_SLOTS)
    if pairs == 2:
        projections = [("w13_a", "w13_b", call.w13.shape[1], hidden)]
    elif call.gate.layout == "plain":
        raise ValueError(
            "w13_a has 2 tensors, for a gate and an up projection; it should have 1, since w13 of "
            f"shape {tuple(call.w13.shape)} has no gate"
        )
    else:
        projections = [(f"w13_a[{i}]", f"w13_b[{i}]", inner, hidden) for i in range(2)]
    projections.append(("w2_a", "w2_b", hidden, inner))

    for i, (a_name, b_name, outputs, inputs) in enumerate(projections):
        ranked = adapters.a[i if i == pairs - 1 else 0]  # the gate and the up projection have one R
        rank = checks.count(f"the rank of {a_name}", ranked.shape[2], least=1)
        _check_factor(a_name, adapters.a[i], x, (slots, experts, rank, inputs))
        _check_factor(b_name, adapters.b[i], x, (slots, experts, outputs, rank))
    checks.per_slot("ranks", adapters.ranks, checks.INTEGERS, x, pairs, slots)
    checks.per_slot("scales", adapters.scales, checks.FLOATS, x, pairs, slots)


def _check_factor(name: str, factor: Tensor, x: Tensor, wanted: tuple[int, ...]) -> None:
    checks.tensor(name, factor, 4, (x.dtype,), x.device)
    shared = (wanted[0], 1, *wanted[2:])
    if factor.shape != wanted and factor.shape != shared:
        raise ValueError(
            f"{name} has shape {tuple(factor.shape)}; it should be {wanted}, or {shared} to be "
            "shared by all experts"
        )
