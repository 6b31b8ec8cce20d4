"""Pure functions from a problem and a device's facts to every decision about its launches.

These decisions let the rest of a batch change a row's order of summation, or its rounding:

- `gemm.regimes`: ROWWISE sums without tensor cores, and K_IN_2 and K_IN_4 share K among warps.
- `gemm.scales_sums`: a low tile scales its sums, and a taller one the 4-bit weights.
- `lora.shrink` and `lora.splits`: how many CTAs share K, and the tile's `k_slices`.
- `moe.shrink`: the tile's `k_slices`.
- `linear.choose`: the folded form rounds y once, and the others round the base product first.
- `lora.has_crowds`: in that form, a row among many adapters is rounded as in the others.
- `concurrent.base` and `concurrent.shrink`: how many CTAs share K.
- `linear.folded_shrink`: an early shrink does not split K, and one that runs first may.
- `linear.shares_shrink`: a shared shrink has more slices, and so may split K another way.
"""

from .paths import BACKENDS, Device, path_for, usable_paths

__all__ = ["BACKENDS", "Device", "path_for", "usable_paths"]
