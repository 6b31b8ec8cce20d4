"""Pure functions from a problem and a device's facts to a path and a tile."""

from .paths import BACKENDS, Device, path_for, usable_paths

__all__ = ["BACKENDS", "Device", "path_for", "usable_paths"]
