"""Triton and Gluon kernels, each beside its launcher.

The packages load on first use, so that the CPU path works where Triton is not installed.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["gemm", "lora", "moe"]

if TYPE_CHECKING:
    from . import gemm, lora, moe
else:

    def __getattr__(name: str) -> ModuleType:
        if name not in __all__:
            raise AttributeError(name)
        return importlib.import_module(f"{__name__}.{name}")
