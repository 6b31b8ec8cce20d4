"""Ways into other libraries. Each is imported only when it is asked for."""

import importlib
import os
from types import ModuleType
from typing import Any

from torch import nn

__all__ = ["from_pretrained", "register_transformers", "transformers_layers"]


def from_pretrained(source: str | os.PathLike[str], **options: Any) -> Any:
    """A Transformers model on the back end, whose 4-bit or FP8 experts stay quantised.

    `source` is a folder or a Hub id, and `options`, such as `device_map`, go to Transformers.
    Linear layers stay quantised if `lora.linear` takes their format; `transformers_layers` names
    any that do not. FP8 weights and MXFP4 experts take their rows unquantised, unless `row_dtype`
    is torch.float8_e4m3fn, which asks for FP8 arithmetic.
    """
    (backend := _transformers("backend")).register()
    loaded = _transformers("pretrained").load(source, options)
    backend.layers(loaded[0] if isinstance(loaded, tuple) else loaded)  # for its warnings
    return loaded


def register_transformers() -> None:
    """Lets Transformers take `experts_implementation="segment_gemm"`. Call it before loading."""
    _transformers("backend").register()


def transformers_layers(model: nn.Module) -> dict[str, str]:
    """The path of each experts module that runs on segment_gemm, and how it runs.

    Each other layer that `from_pretrained` packed or dequantised follows. Some families accept the
    back end's name and never call it. It warns of those, and of experts that Transformers has
    dequantised.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it should be a torch.nn.Module")
    report: dict[str, str] = _transformers("backend").layers(model)
    return report


def _transformers(name: str) -> ModuleType:
    try:
        return importlib.import_module(f".transformers.{name}", __name__)
    except ImportError as error:
        raise ImportError(
            f"the back end needs Transformers 5.17 or later ({error}); "
            "pip install 'transformers>=5.17'"
        ) from error
