"""Which of Transformers' gates the kernels compute themselves. Any other runs as it is."""

import importlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import activations
from transformers.integrations.moe import _default_apply_gate

from ..reference.moe import activate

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


class Gate(NamedTuple):
    """The arguments of `fused_experts` that say what happens between its GEMMs."""

    activation: str | Callable[[Tensor], Tensor]
    interleaved: bool = False
    alpha: float = 1.0
    limit: float = 0.0


def _clamped_gates() -> Iterator[tuple[object, bool, str, str]]:
    """The overrides that, in the installed release, agree with the kernels' clamped gate."""
    rows = torch.linspace(-9, 9, 64, dtype=torch.float32, device="cpu").view(4, 16).T
    for family, name, interleaved, alpha, limit in _CLAMPED_FAMILIES:
        try:
            source = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
            function = getattr(source, name)._apply_gate
            theirs = function(SimpleNamespace(**{alpha: 1.25, limit: 3.0}), rows)
        except (ImportError, AttributeError):
            continue
        ours = activate(rows, "gpt_oss", "interleaved" if interleaved else "halves", 1.25, 3.0)
        if theirs.shape == ours.shape and torch.allclose(theirs, ours, atol=1e-5):
            yield function, interleaved, alpha, limit


_CLAMPED = tuple(_clamped_gates())


def gate_of(module: Any) -> Gate:
    if not module.has_gate:
        return Gate(_name_of(module.act_fn) or module.act_fn)
    if "_apply_gate" not in module.__dict__:
        function = type(module)._apply_gate
        if function is _default_apply_gate:
            return Gate(_name_of(module.act_fn) or module._apply_gate)
        for known, interleaved, alpha, limit in _CLAMPED:
            if function is known and getattr(module, limit) is not None:
                return Gate("gpt_oss", interleaved, getattr(module, alpha), getattr(module, limit))
    return Gate(module._apply_gate)


def _name_of(activation: object) -> str | None:
    kind = type(activation) if isinstance(activation, nn.Module) else activation
    for known, name in _ACTIVATIONS:
        if kind is known:
            return name
    return None
