"""LoRA's first product, h = x @ A[slot].T, for all slices at once, as partial sums along K."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from segment_gemm.kernels.common.intrinsics import load_integers, pdl_wait_and_launch
from segment_gemm.kernels.common.mainloop import pointer_product
from segment_gemm.kernels.common.packing import coordinates_of
from segment_gemm.kernels.common.segments import Entry
from segment_gemm.runtime.operands import Matrix


class Ranks(NamedTuple):
    vector: Any  # by slot
    stride_slice: Any


@triton.jit
def rank_of(ranks: Ranks, slice_id: tl.tensor, slot: tl.tensor, R: tl.tensor) -> tl.tensor:
    if ranks is None:
        return tl.cast(R, tl.int32)
    else:
        rank = load_integers(ranks.vector, slot, slot >= 0, slice_id * ranks.stride_slice)
        return tl.minimum(tl.maximum(rank, 0), R)


@triton.jit
def rows_of(
    order_ptr: tl.tensor, entry: Entry, tile: tl.tensor, T: tl.tensor, BLOCK_M: tl.constexpr
) -> Any:
    """The rows of a tile, and which of them exist in a call of T rows."""
    at = entry.start + (tile - entry.first) * BLOCK_M + tl.arange(0, BLOCK_M)
    rows = tl.load(order_ptr + at, at < entry.end, T)
    return rows.to(tl.int64), rows < T


class Shrink(NamedTuple):
    partial_ptr: Any  # fp32 [splits, slices, T, R]
    x: Any
    a: Any
    table: Any
    order_ptr: Any
    ranks: Any
    T: Any
    K: Any
    R: Any
    steps: Any  # of K, in one split
    planes: Any  # slices in the partial sums, of which `a` may hold only some


@triton.jit
def shrink(
    work: Shrink,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP_AB: tl.constexpr,
    K_SLICES: tl.constexpr,
    GRAIN: tl.constexpr,
    ALIGNED: tl.constexpr,
    PRECISION: tl.constexpr,
    EVICT_X_FIRST: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait_and_launch(PDL)
    cta = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    shrink_cta(
        work,
        cta,
        tl.num_programs(0),
        tl.num_programs(2),
        BLOCK_M,
        BLOCK_N,
        BLOCK_K,
        SWAP_AB,
        K_SLICES,
        GRAIN,
        ALIGNED,
        PRECISION,
        EVICT_X_FIRST,
    )


@triton.jit
def shrink_cta(
    work: Shrink,
    cta: tl.tuple,
    columns: tl.tensor,
    tiles: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP_AB: tl.constexpr,
    K_SLICES: tl.constexpr,
    GRAIN: tl.constexpr,
    ALIGNED: tl.constexpr,
    PRECISION: tl.constexpr,
    EVICT_X_FIRST: tl.constexpr = False,
) -> None:
    """Writes partial[split, slice, row, :rank], as one CTA of a grid (columns, splits, tiles).

    Columns run over the slot's own ranks, slice after slice, so a small adapter costs little
    and x is read once for all slices. Ranks are rounded up to GRAIN, which divides R, so that
    stores are whole vectors; what that puts past a rank is never used.
    """
    partial_ptr, x, a, table, order_ptr, ranks, T, K, R, steps, planes = work
    column, split, tile = cta
    count, entry = tl.load(table), coordinates_of(table, tile)
    skipped = split * steps * (BLOCK_K * K_SLICES)
    depth = tl.minimum(steps * (BLOCK_K * K_SLICES), K - skipped)
    while tile < count:
        slot, total, starts = entry.weight, 0, ()  # type: Any, Any, tuple[Any, ...]
        rows, live = rows_of(order_ptr, entry, tile, T, BLOCK_M)
        for i in tl.static_range(len(a)):
            starts += (total,)
            total += tl.cdiv(rank_of(ranks, i, slot, R), GRAIN) * GRAIN
        for base in range(column * BLOCK_N, total, columns * BLOCK_N):
            n = base + tl.arange(0, BLOCK_N).to(tl.int64)
            a_rows = a[0].ptr + slot.to(tl.int64) * a[0].stride_weight + n * a[0].stride_n
            target = n
            for i in tl.static_range(1, len(a)):
                r = n - starts[i]
                mine = a[i].ptr + slot.to(tl.int64) * a[i].stride_weight + r * a[i].stride_n
                a_rows = tl.where(r >= 0, mine, a_rows)
                target = tl.where(r >= 0, T.to(tl.int64) * R * i + r, target)
            if ALIGNED and len(a) > 1:  # Triton 3.9 forgets it across a select
                a_rows = tl.multiple_of(a_rows, 16)
            acc = pointer_product(
                x.ptr + rows * x.stride_row + skipped.to(tl.int64) * x.stride_col,
                live,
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
            target = tl.max_contiguous(tl.multiple_of(target, GRAIN), GRAIN)
            outs = partial_ptr + (split.to(tl.int64) * planes * T + rows[:, None]) * R + target
            tl.store(outs, acc, live[:, None] & (n < total))
        tile += tiles
        entry = coordinates_of(table, tl.minimum(tile, count - 1))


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
