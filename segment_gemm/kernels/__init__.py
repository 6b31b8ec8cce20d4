"""Triton and Gluon kernels, each beside its launcher.

Modules load on first use, so that the CPU path works where Triton is not installed.
"""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.{name}")
