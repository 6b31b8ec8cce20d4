"""Chooses each token's experts: a linear layer, then one kernel for all the rest."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from segment_gemm import kernels
from segment_gemm.gemm.linear import linear
from segment_gemm.reference import router as reference
from segment_gemm.runtime import autograd, calls, checks, ops

MAX_EXPERTS = 4096  # a token's scores stay in one CTA's registers
CHOICES = {"scoring": ("softmax", "sigmoid"), "group_score": ("top2", "max")}


@dataclass(frozen=True)
class Rule:
    """How logits become experts and weights. `MoE` documents the fields."""

    num_experts: int
    top_k: int
    scoring: str = "softmax"
    renormalize: bool = True
    routed_scale: float = 1.0
    num_groups: int = 1
    top_groups: int | None = None
    group_score: str = "top2"

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} is {value!r}; it should be one of {choices}")
        if self.renormalize not in (True, False):
            raise TypeError(f"renormalize is {self.renormalize!r}; it should be True or False")
        if not isinstance(self.routed_scale, int | float) or not math.isfinite(self.routed_scale):
            raise ValueError(f"routed_scale is {self.routed_scale!r}; it should be a finite number")
        experts = checks.count("num_experts", self.num_experts, 1, MAX_EXPERTS)
        groups = checks.count("num_groups", self.num_groups, 1, experts)
        if experts % groups:
            raise ValueError(f"num_groups is {groups}; it should divide the {experts} experts")
        if groups > 1 and self.top_groups is None:
            raise ValueError(f"num_groups is {groups}; pass top_groups, how many a token may use")
        allowed = 1 if self.top_groups is None else self.top_groups
        checks.count("top_groups", allowed, 1, groups)
        if groups == experts > 1 and self.group_score == "top2":
            raise ValueError("group_score is 'top2', but a group has one expert; pass 'max'")
        checks.count("top_k", self.top_k, 1, allowed * experts // groups)


def route(
    logits: Tensor, rule: Rule, *, correction_bias: Tensor | None = None, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """int32 ids and fp32 weights, [tokens, top_k], best first and ties to the lowest id.

    `correction_bias` is added to the scores to choose experts, but not to weigh them. A row of
    NaN gets distinct, valid ids and NaN weights.
    """
    checks.tensor("logits", logits, 2, checks.FLOATS)
    shape = logits.shape[0], rule.top_k
    checks.shape("logits", logits, (shape[0], rule.num_experts))
    ids = logits.new_empty(shape, dtype=torch.int32)
    weights = _route(
        None,
        ids,
        logits,
        correction_bias,
        rule.scoring == "sigmoid",
        bool(rule.renormalize),
        float(rule.routed_scale),
        rule.num_groups,
        rule.top_groups or 1,
        rule.num_groups > 1 and rule.group_score == "top2",
        backend,
    )
    return ids, weights


def _check(call: calls.Route[Tensor]) -> Tensor:
    tokens, experts = call.logits.shape
    checks.count("the number of tokens", tokens)
    if call.bias is not None:
        checks.tensor("correction_bias", call.bias, 1, checks.FLOATS, call.logits.device)
        checks.shape("correction_bias", call.bias, (experts,))
    if call.weights is None:
        return call.ids.new_empty(call.ids.shape, dtype=torch.float32)
    return call.weights


_route = ops.Op(
    "route",
    calls.Route[Tensor],
    check=_check,
    launcher=lambda: kernels.moe.route,
    reference=reference.route,
)


class Router(nn.Linear):
    """Maps x [tokens, hidden] to logits, which `choose` turns into ids and weights."""

    correction_bias: Tensor | None

    def __init__(
        self, hidden_size: int, rule: Rule, *, bias: bool, corrected: bool, fp32: bool, **like: Any
    ) -> None:
        super().__init__(hidden_size, rule.num_experts, bias, **like)
        self.rule, self.fp32 = rule, fp32
        zeros = self.weight.new_zeros(rule.num_experts, dtype=torch.float32)
        self.register_buffer("correction_bias", zeros if corrected else None)

    def forward(self, x: Tensor) -> Tensor:
        with autograd.without_autocast(x):
            return linear(x, self.weight, self.bias, self.fp32)

    def choose(self, logits: Tensor, backend: str) -> tuple[Tensor, Tensor]:
        return route(logits, self.rule, correction_bias=self.correction_bias, backend=backend)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Router":
        """Casts leave the correction bias in fp32: rounding it would choose other experts."""
        exact = self.correction_bias
        super()._apply(fn, recurse)
        if exact is not None and (cast := self.correction_bias) is not None:
            self.correction_bias = cast if cast.dtype == exact.dtype else exact.to(cast.device)
        return self

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.rule}"
