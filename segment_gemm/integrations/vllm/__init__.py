"""The vLLM plug-in's entry points. vLLM calls both in each of its processes, on or off."""

from . import switch


def platform() -> str | None:
    """For `vllm.platform_plugins`. vLLM would swallow an error here, so `register` raises them."""
    if not switch.is_on():
        return None
    from vllm.platforms import cuda_platform_plugin

    return f"{__name__}.cuda.Platform" if cuda_platform_plugin() else None


def register() -> None:
    """For `vllm.general_plugins`."""
    if switch.requested():
        from . import startup

        startup.register()
