"""The SGLang plug-in's entry point. SGLang calls it in each of its processes, on or off."""

from ..engine.switch import requested
from .switch import PARTS, SWITCH


def register() -> None:
    try:
        parts = requested(SWITCH, PARTS)
    except ValueError as error:
        raise SystemExit(str(error)) from None  # SGLang would log an Exception, and carry on
    if parts:
        from . import startup

        startup.register(parts)
