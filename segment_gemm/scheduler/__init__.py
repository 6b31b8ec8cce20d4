"""Pure functions from a problem and a device's facts to every decision about its launches."""

from .paths import BACKENDS, Device, path_for, usable_paths

__all__ = ["BACKENDS", "Device", "path_for", "usable_paths"]
