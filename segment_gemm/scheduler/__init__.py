"""Pure functions from a problem and a device's facts to every decision about its launches.

Tensor cores give the same bits on any tile that walks K in one chain. So only these decisions let
the rest of a batch change a row's bits, and each is fixed if the device is `invariant`:

- `menus.menu_for`: ROWWISE sums without tensor cores, and K_IN_2 and K_IN_4 share K among warps.
- `menus.needs_16_rows`: on a lower tile, Triton reorders K for some quantised weights.
- `gemm.scales_sums`: a low tile scales its sums, and a taller one the 4-bit weights.
- `tiles.fit`: a shallower FP8 tile adds its products in fp32 more often.
- `lora.shrink`, `concurrent.shrink` and `moe.shrink`: how many CTAs or warps share K.
- `moe.takes_fp8_rows`: a Gluon tile multiplies MXFP4 weights in FP8, and the others in 16 bits.
- `moe.rank_step`: how much of an adapter's rank is added to a tile at a time.
- `linear.choose` and `choose_quantized`: folding rounds y once, and cuBLAS has orders of its own.
- `concurrent.base` and `split_k.menu`: how many CTAs share K.
"""

from .paths import BACKENDS, Device, path_for, usable_paths

__all__ = ["BACKENDS", "Device", "path_for", "usable_paths"]
