"""Finds the rows whose tile of the folded GEMM would have too many adapters."""

import triton
import triton.language as tl

from segment_gemm.kernels.common.adapters import NO_MORE, next_slot
from segment_gemm.kernels.common.intrinsics import pdl_wait_and_launch
from segment_gemm.scheduler import lora
from segment_gemm.scheduler.menus import GLUON_TILE

CROWD, CROWD_ROWS = tl.constexpr(lora.CROWD), tl.constexpr(GLUON_TILE.m)


@triton.jit
def find_crowds(
    crowded_ptr: tl.tensor,
    folded_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    T: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    """Each row's slot goes to one of two vectors, and -1 to the other."""
    pdl_wait_and_launch(PDL)
    rows = tl.program_id(0) * CROWD_ROWS + tl.arange(0, CROWD_ROWS)
    slots = tl.load(slots_ptr + rows, rows < T, -1)
    slot = next_slot(slots, -1)
    for _ in tl.static_range(CROWD):
        slot = next_slot(slots, slot)
    tl.store(crowded_ptr + rows, tl.where(slot < NO_MORE, slots, -1), rows < T)
    tl.store(folded_ptr + rows, tl.where(slot < NO_MORE, -1, slots), rows < T)
