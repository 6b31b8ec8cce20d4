"""The gate that triton_kernels fuses for us. Apart, because importing it needs Triton."""

import triton
import triton.language as tl


@triton.jit
def interleaved_swiglu(tile: tl.tensor) -> tl.tensor:
    gate, up = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
    return gate * tl.sigmoid(gate) * up
