"""Transformers' modules of stacked experts, recognised without importing Transformers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from segment_gemm.runtime.checks import FLOATS
from segment_gemm.weights.fp8 import Quantized

BACKEND = "segment_gemm"
DOWN = "down_proj"
_FLAGS = ("config", "has_gate", "has_bias", "is_transposed", "is_concatenated")


def is_stacked(module: nn.Module) -> bool:
    """Whether its forward goes through Transformers' registry of expert back ends."""
    return all(hasattr(module, flag) for flag in _FLAGS)


def up_name(module: Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


def weights(module: Any) -> tuple[Any, Any]:
    """The up and the down projection, each [experts, outputs, inputs]: views, or packed weights."""
    up, down = getattr(module, up_name(module)), module.down_proj
    return (up.mT, down.mT) if module.is_transposed and not is_packed(module) else (up, down)


def is_packed(module: Any) -> bool:
    """Whether `sg.from_pretrained` has given it quantised weights."""
    return isinstance(module._modules.get(DOWN), Quantized)


def hold(module: nn.Module, packed: Sequence[Quantized]) -> None:
    """Makes these its up and down projection."""
    for name, own in zip((up_name(module), DOWN), packed, strict=True):
        delattr(module, name)
        module.add_module(name, own)
    module.register_forward_pre_hook(_check_backend)


def _check_backend(module: Any, _: object) -> None:
    if (name := module.config._experts_implementation) != BACKEND:
        raise ValueError(f"the experts are packed, so they run on {BACKEND!r} and not on {name!r}")


def has_norm(module: Any) -> bool:
    """Whether each expert's result goes through a norm before it is weighted."""
    return getattr(module, "has_post_expert_norm", False)


def scale_names(module: Any) -> tuple[str, str]:
    return f"{up_name(module)}_scale_inv", f"{DOWN}_scale_inv"


def is_fp8(module: Any) -> bool:
    """Whether it holds FP8 weights with their scales, as Transformers' `FP8Experts` does."""
    scaled = all(hasattr(module, name) for name in (*scale_names(module), "block_size"))
    return scaled and module.down_proj.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)


def is_quantized(module: Any) -> bool:
    """Whether its weights serve rows of any dtype."""
    return is_packed(module) or is_fp8(module)


def why_not(module: Any) -> str | None:
    """Why a stacked module does not run on the back end, with the way out."""
    dtype = getattr(getattr(module, DOWN, None), "dtype", None)
    if dtype not in FLOATS and not is_quantized(module):
        return unsupported(dtype)
    if (name := module.config._experts_implementation) != BACKEND:
        return (
            f"the experts run on {name!r}; call segment_gemm.register_transformers() and "
            f'model.set_experts_implementation("{BACKEND}")'
        )
    return None


def unsupported(dtype: object) -> str:
    packed = " (packed FP4)" if dtype == torch.int8 else ""
    return (
        f"the experts' weights have dtype {dtype}{packed}, and segment_gemm takes {FLOATS} or FP8 "
        "with scales; load the model in one of those, dequantised if need be, or use another "
        "experts_implementation"
    )
