"""Which of Transformers' gates the kernels compute themselves. Any other runs as it is."""

import importlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import activations
from transformers.integrations.finegrained_fp8 import FP8Experts
from transformers.integrations.moe import _default_apply_gate

from segment_gemm.moe.experts import DEFAULT_ALPHA, DEFAULT_LIMIT
from segment_gemm.reference.moe import activate

# By identity: a subclass or a wrapper may compute something else.
_ACTIVATIONS = (
    (activations.SiLUActivation, "silu"),
    (nn.SiLU, "silu"),
    (nn.functional.silu, "silu"),
    (activations.GELUActivation, "gelu"),
    (activations.GELUTanh, "gelu_tanh"),
    (activations.NewGELUActivation, "gelu_tanh"),
    (nn.ReLU, "relu"),
    (activations.ReLUSquaredActivation, "relu2"),
)
# The family, its class, whether the gate is interleaved, and where it keeps alpha and the limit.
_CLAMPED_FAMILIES = (
    ("gpt_oss", "GptOssExperts", True, "alpha", "limit"),
    ("openai_privacy_filter", "OpenAIPrivacyFilterExperts", False, "alpha", "limit"),
    ("minimax_m3_vl", "MiniMaxM3VLExperts", False, "swiglu_alpha", "swiglu_limit"),
)


class GateOptions(NamedTuple):
    """The arguments of `fused_experts` that say what happens between its GEMMs."""

    activation: str | Callable[[Tensor], Tensor]
    interleaved: bool = False
    alpha: float = DEFAULT_ALPHA
    limit: float = DEFAULT_LIMIT


class _Settings:
    """Stands in for a module, and notes which attributes are read. Those not given are None."""

    def __init__(self, **given: object) -> None:
        self.given = given
        self.read: list[str] = []

    def __getattr__(self, name: str) -> object:
        self.read.append(name)
        return self.given.get(name)


def _agrees(function: Any, module: object, activation: str, interleaved: bool = False) -> bool:
    """Whether an `_apply_gate` computes the kernels' gate, with alpha 1.25 and limit 3."""
    rows = torch.linspace(-9, 9, 64, dtype=torch.float32, device="cpu").view(4, 16).T
    try:
        theirs = function(module, rows)
    except (AttributeError, TypeError):
        return False
    ours = activate(rows, activation, "interleaved" if interleaved else "halves", 1.25, 3.0)
    return theirs.shape == ours.shape and torch.allclose(theirs, ours, atol=1e-5)


def _fp8_branch(activation: str, **given: object) -> dict[str, bool] | None:
    """The attributes that `FP8Experts` reads on its way to that gate, and which of them are set.

    Its one `_apply_gate` serves every family, and gains branches from release to release.
    """
    settings = _Settings(**given)
    if not _agrees(FP8Experts._apply_gate, settings, activation):
        return None
    return {name: name in given for name in settings.read}


def _clamped_gates() -> Iterator[tuple[object, bool, str, str]]:
    """The overrides that, in the installed release, agree with the kernels' clamped gate."""
    for family, name, interleaved, alpha, limit in _CLAMPED_FAMILIES:
        try:
            source = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
            function = getattr(source, name)._apply_gate
        except (ImportError, AttributeError):
            continue
        if _agrees(function, SimpleNamespace(**{alpha: 1.25, limit: 3.0}), "gpt_oss", interleaved):
            yield function, interleaved, alpha, limit


_CLAMPED = tuple(_clamped_gates())
_FP8_GATE = FP8Experts._apply_gate
_FP8_PLAIN = _fp8_branch("gelu", act_fn=nn.functional.gelu)
_FP8_CLAMPED = _fp8_branch("gpt_oss", swiglu_alpha=1.25, swiglu_limit=3.0, limit=3.0)


def gate_of(module: Any) -> GateOptions:
    if not module.has_gate:
        return GateOptions(_name_of(module.act_fn) or module.act_fn)
    if "_apply_gate" not in module.__dict__:
        function = type(module)._apply_gate
        fp8 = function is _FP8_GATE
        if function is _default_apply_gate or (fp8 and _takes(module, _FP8_PLAIN)):
            return GateOptions(_name_of(module.act_fn) or module._apply_gate)
        if fp8 and _FP8_CLAMPED and _takes(module, _FP8_CLAMPED):
            limit = "swiglu_limit" if "swiglu_limit" in _FP8_CLAMPED else "limit"
            return GateOptions("gpt_oss", False, module.swiglu_alpha, getattr(module, limit))
        for known, interleaved, alpha, limit in _CLAMPED:
            if function is known and getattr(module, limit) is not None:
                return GateOptions(
                    "gpt_oss", interleaved, getattr(module, alpha), getattr(module, limit)
                )
    return GateOptions(module._apply_gate)


def _takes(module: Any, branch: dict[str, bool] | None) -> bool:
    return branch is not None and all(
        (getattr(module, name, None) is not None) == is_set for name, is_set in branch.items()
    )


def _name_of(activation: object) -> str | None:
    kind = type(activation) if isinstance(activation, nn.Module) else activation
    for known, name in _ACTIVATIONS:
        if kind is known:
            return name
    return None
