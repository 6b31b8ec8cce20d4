"""The vLLM plug-in's entry point. vLLM calls it in each of its processes, on or off."""

import sys
from typing import Any

from ..engine.switch import requested
from .switch import PARTS, SWITCH


def platform() -> None:
    """For `vllm.platform_plugins`. It claims no platform, and adds `register` to the general ones.

    vLLM gives up its Rust front end as soon as another package declares a general plug-in, even one
    that is switched off. Nor can `register` run here, where vLLM is only partly imported.
    """
    plugins: Any = sys.modules["vllm.plugins"]
    load, general = plugins.load_plugins_by_group, plugins.DEFAULT_PLUGINS_GROUP

    def load_with_ours(group: str, *args: Any, **kwargs: Any) -> Any:
        found = load(group, *args, **kwargs)
        return found | {"segment_gemm": register} if group == general else found

    plugins.load_plugins_by_group = load_with_ours


def register() -> None:
    if parts := requested(SWITCH, PARTS):
        from . import startup

        startup.register(parts)
