"""Which of Transformers' gates the kernels compute themselves. Any other runs as it is."""

import importlib
from collections.abc import Callable, Iterator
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
# The experts that have an `_apply_gate` of their own, by family.
_OWN_GATES = {
    "bailing_hybrid": "BailingHybridExperts",
    "deepseek_v4": "DeepseekV4Experts",
    "glm5_next": "Glm5NextTextExperts",
    "gpt_oss": "GptOssExperts",
    "hy_v4": "HYV4Experts",
    "hy_v4_vl": "HYV4VLExperts",
    "minimax_m3_vl": "MiniMaxM3VLExperts",
    "openai_privacy_filter": "OpenAIPrivacyFilterExperts",
    "step3p7": "Step3p7Experts",
}
_ALPHAS, _LIMITS = {"alpha": 1.25, "swiglu_alpha": 1.25}, {"limit": 3.0, "swiglu_limit": 3.0}
_SILU = {"act_fn": nn.functional.silu, **_LIMITS}
# Each is tried on them: a gate of the kernels, whether it is interleaved, and a module's settings.
_TRIALS: tuple[tuple[str, bool, dict[str, object]], ...] = (
    ("gelu", False, {"act_fn": nn.functional.gelu}),  # which stands for any `act_fn`
    ("gpt_oss", False, {**_ALPHAS, **_LIMITS}),
    ("gpt_oss", True, {**_ALPHAS, **_LIMITS}),
    ("clamped_silu", False, _SILU),
    ("silu_then_clamp", False, _SILU | {"limit_after_act": True}),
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


class _Branch(NamedTuple):
    """A way through an `_apply_gate`. That of `FP8Experts` gains some from release to release."""

    function: object
    activation: str
    interleaved: bool
    is_set: dict[str, bool]  # for each attribute that it reads on the way
    alpha: str | None  # the attributes that hold these
    limit: str | None


def _branches(function: Any) -> Iterator[_Branch]:
    """Those that, in the installed release, agree with a gate of the kernels."""
    # In no order, so that the gate and the up projection each pass both limits in either layout.
    rows = 9 * torch.arange(256, dtype=torch.float32, device="cpu").sin().view(16, 16)
    for activation, interleaved, given in _TRIALS:
        try:
            theirs = function(settings := _Settings(**given), rows)
        except (AttributeError, RuntimeError, TypeError):
            continue
        ours = activate(rows, activation, "interleaved" if interleaved else "halves", 1.25, 3.0)
        if theirs.shape == ours.shape and torch.allclose(theirs, ours, atol=1e-5):
            is_set = {name: name in given for name in settings.read}
            found = [[name for name in names if is_set.get(name)] for names in (_ALPHAS, _LIMITS)]
            if all(len(names) < 2 for names in found):
                alpha, limit = (next(iter(names), None) for names in found)
                yield _Branch(function, activation, interleaved, is_set, alpha, limit)


def _known_branches() -> Iterator[_Branch]:
    yield from _branches(FP8Experts._apply_gate)
    for family, name in _OWN_GATES.items():
        try:
            source = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
            yield from _branches(getattr(source, name)._apply_gate)
        except (ImportError, AttributeError):
            continue


_KNOWN = tuple(_known_branches())


def gate_of(module: Any) -> GateOptions:
    if not module.has_gate:
        return GateOptions(_name_of(module.act_fn) or module.act_fn)
    function = None if "_apply_gate" in module.__dict__ else type(module)._apply_gate
    if function is _default_apply_gate:
        return GateOptions(_name_of(module.act_fn) or module._apply_gate)
    for known in _KNOWN:
        if function is not known.function or not _takes(module, known):
            continue
        if known.limit is None:
            return GateOptions(_name_of(module.act_fn) or module._apply_gate)
        alpha = DEFAULT_ALPHA if known.alpha is None else getattr(module, known.alpha)
        limit = getattr(module, known.limit)
        if limit > 0 and ("act_fn" not in known.is_set or _name_of(module.act_fn) == "silu"):
            return GateOptions(known.activation, known.interleaved, alpha, limit)
    return GateOptions(module._apply_gate)


def _takes(module: Any, branch: _Branch) -> bool:
    values = ((getattr(module, name, None), is_set) for name, is_set in branch.is_set.items())
    return all((value is not None and value is not False) == is_set for value, is_set in values)


def _name_of(activation: object) -> str | None:
    kind = type(activation) if isinstance(activation, nn.Module) else activation
    for known, name in _ACTIVATIONS:
        if kind is known:
            return name
    return None
