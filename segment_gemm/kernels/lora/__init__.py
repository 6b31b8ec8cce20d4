"""The launchers of the LoRA calls are in `launch`, and that of `lora.linear` is in `linear`."""

from . import launch, linear, selection

__all__ = ["launch", "linear", "selection"]
