"""From a public call to its launches: checks, the call cache, compiling and launching.

`compiler` and `launcher` import Triton, so they load on first use.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["compiler", "launcher"]

if TYPE_CHECKING:
    from . import compiler, launcher
else:

    def __getattr__(name: str) -> ModuleType:
        if name not in __all__:
            raise AttributeError(name)
        return importlib.import_module(f"{__name__}.{name}")
