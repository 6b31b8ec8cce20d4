"""LoRA's first product, h = x @ A[slot].T, for all slices at once, as partial sums along K."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from segment_gemm.kernels.common.adapters import Ranks, rank_of
from segment_gemm.kernels.common.intrinsics import (
    pdl_launch_dependents,
    pdl_wait,
    pdl_wait_and_launch,
)
from segment_gemm.kernels.common.mainloop import pointer_product
from segment_gemm.kernels.common.packing import coordinates_of
from segment_gemm.kernels.common.segments import TileRow
from segment_gemm.runtime.operands import Matrix


@triton.jit
def rows_of(
    order_ptr: tl.tensor, entry: TileRow, tile: tl.tensor, T: tl.tensor, BLOCK_M: tl.constexpr
) -> Any:
    """The rows of a tile, and which of them exist in a call of T rows."""
    at = entry.start + (tile - entry.first) * BLOCK_M + tl.arange(0, BLOCK_M)
    rows = tl.load(order_ptr + at, at < entry.end, T)
    return rows.to(tl.int64), rows < T


class ShrinkWork(NamedTuple):
    partial_ptr: Any  # [splits, slices, T, R]
    x: Any
    a: Any  # for each slice, a Bank over slots
    expert_strides: Any  # for each slice, if `a` has an axis of experts too
    table: Any
    order_ptr: Any
    ranks: Any
    strengths: Any  # a Vector of fp32 by token, which multiply h; or None
    T: Any
    K: Any
    R: Any
    steps: Any  # of K, in one split
    planes: Any  # slices in the partial sums, of which `a` may hold only some


@triton.jit
def shrink(
    work: ShrinkWork,
    counter_ptr: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP_AB: tl.constexpr,
    K_SLICES: tl.constexpr,
    GRAIN: tl.constexpr,
    ALIGNED: tl.constexpr,
    PRECISION: tl.constexpr,
    EVICT_X_FIRST: tl.constexpr,
    CONCURRENT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (column tiles, splits, row tiles). It zeroes a counter for the next kernel.

    If it is CONCURRENT with the kernel before, it needs nothing from that, and waits at its end.
    """
    pdl_wait(PDL and not CONCURRENT)
    pdl_launch_dependents(PDL)
    work = work  # or Triton 3.6 loses a nested constant inside a branch
    column, split, tile = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if counter_ptr is not None:
        tl.store(counter_ptr, 0, column + split + tile == 0)
    count, entry = tl.load(work.table), coordinates_of(work.table, tile)
    while tile < count:
        rows, live = rows_of(work.order_ptr, entry, tile, work.T, BLOCK_M)
        shrink_rows(
            work,
            ShrinkShare(entry.weight, 0, rows, rows, rows, live, column, tl.num_programs(0), split),
            BLOCK_N,
            BLOCK_K,
            SWAP_AB,
            K_SLICES,
            GRAIN,
            ALIGNED,
            PRECISION,
            EVICT_X_FIRST,
        )
        tile += tl.num_programs(2)
        column = (column + 1) % tl.num_programs(0)  # a low rank has work for only the first ones
        entry = coordinates_of(work.table, tl.minimum(tile, count - 1))
    pdl_wait(PDL and CONCURRENT)  # so that the kernels after this one also wait for that one


class ShrinkShare(NamedTuple):
    """What one CTA computes: some rows of one slot, and one split of K."""

    slot: Any
    expert: Any
    tokens: Any
    sources: Any  # rows of x
    targets: Any  # rows of h
    live: Any
    column: Any  # it takes this column tile,
    columns: Any  # and every one this much further on
    split: Any


@triton.jit
def factor_of(work: ShrinkWork, share: ShrinkShare, SLICE: tl.constexpr) -> tl.tensor:
    ptr = work.a[SLICE].ptr + share.slot.to(tl.int64) * work.a[SLICE].stride_weight
    if work.expert_strides is not None:
        ptr += share.expert.to(tl.int64) * work.expert_strides[SLICE]
    return ptr


@triton.jit
def shrink_rows(
    work: ShrinkWork,
    share: ShrinkShare,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP_AB: tl.constexpr,
    K_SLICES: tl.constexpr,
    GRAIN: tl.constexpr,
    ALIGNED: tl.constexpr,
    PRECISION: tl.constexpr,
    EVICT_X_FIRST: tl.constexpr = False,
) -> None:
    """Writes partial[split, slice, row, :rank].

    Columns run over the slot's own ranks, slice after slice, so a small adapter costs little
    and x is read once for all slices. Ranks are rounded up to GRAIN, which divides R, so that
    stores are whole vectors; what that puts past a rank is never used.
    """
    x, a, T, R, slot = work.x, work.a, work.T, work.R, share.slot
    skipped = share.split * work.steps * (BLOCK_K * K_SLICES)
    depth = tl.minimum(work.steps * (BLOCK_K * K_SLICES), work.K - skipped)
    total, starts, firsts = 0, (), ()  # type: Any, tuple[Any, ...], tuple[Any, ...]
    for i in tl.static_range(len(a)):
        starts, firsts = starts + (total,), firsts + (factor_of(work, share, i),)
        total += tl.cdiv(rank_of(work.ranks, i, slot, R), GRAIN) * GRAIN
    if work.strengths is not None:
        at = share.tokens.to(tl.int64) * work.strengths.stride
        strengths = tl.load(work.strengths.ptr + at, share.live, 0.0)
    for base in range(share.column * BLOCK_N, total, share.columns * BLOCK_N):
        n = base + tl.arange(0, BLOCK_N).to(tl.int64)
        a_rows = firsts[0] + n * a[0].stride_n
        target = n
        for i in tl.static_range(1, len(a)):
            r = n - starts[i]
            mine = firsts[i] + r * a[i].stride_n
            a_rows = tl.where(r >= 0, mine, a_rows)
            target = tl.where(r >= 0, T.to(tl.int64) * R * i + r, target)
        if ALIGNED and len(a) > 1:  # Triton 3.9 forgets it across a select
            a_rows = tl.multiple_of(a_rows, 16)
        acc = pointer_product(
            x.ptr + share.sources * x.stride_row + skipped.to(tl.int64) * x.stride_col,
            share.live,
            x.stride_col,
            a_rows + skipped.to(tl.int64) * a[0].stride_k,
            n < total,
            a[0].stride_k,
            depth,
            BLOCK_K,
            SWAP_AB,
            K_SLICES,
            PRECISION,
            EVICT_X_FIRST=EVICT_X_FIRST,
        )
        if work.strengths is not None:
            acc *= strengths[:, None]
        target = tl.max_contiguous(tl.multiple_of(target, GRAIN), GRAIN)
        rows = tl.cast(share.split, tl.int64) * work.planes * T + share.targets[:, None]
        h = acc.to(work.partial_ptr.dtype.element_ty)
        tl.store(work.partial_ptr + rows * R + target, h, share.live[:, None] & (n < total))


@triton.jit
def sum_splits(
    h: Matrix,
    stride_slice: tl.tensor,
    partial_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    ranks: Ranks,
    T: tl.tensor,
    R: tl.tensor,
    splits: tl.tensor,
    fill: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Adds up h, with zeros past the rank. A row with no adapter is zeroed only if `fill`."""
    pdl_wait_and_launch(PDL)
    slice_id, r = tl.program_id(2), tl.program_id(1) * BLOCK_R + tl.arange(0, BLOCK_R)
    rows = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    slot = tl.load(slots_ptr + rows, rows < T, -1)
    rank = tl.where(slot >= 0, rank_of(ranks, slice_id, slot, R), 0)
    total = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
    for split in range(splits):
        plane = (split * tl.num_programs(2) + slice_id).to(tl.int64) * T
        total += tl.load(partial_ptr + (plane + rows) * R + r, r < rank, 0.0)
    outs = (
        h.ptr
        + slice_id.to(tl.int64) * stride_slice
        + rows * h.stride_row
        + r.to(tl.int64) * h.stride_col
    )
    tl.store(outs, total, (rows < T) & (r < R) & ((rank > 0) | (fill != 0)))
