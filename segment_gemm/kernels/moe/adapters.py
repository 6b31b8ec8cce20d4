"""LoRA on experts: its first product as a kernel, and its second as the end of a pointer tile.

An expert's pairs are not sorted by slot. A tile instead visits each slot that its rows have, so the
work follows the adapters in the batch and their own ranks.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from segment_gemm.kernels.common.adapters import (
    NO_MORE,
    load_ranked,
    next_slot,
    rank_of,
    scale_of,
    trimmed,
)
from segment_gemm.kernels.common.intrinsics import pdl_wait_and_launch, prefetch_l2
from segment_gemm.kernels.common.mainloop import pointer_product
from segment_gemm.kernels.common.packing import coordinates_of
from segment_gemm.kernels.common.sorting import Keys, bucket_of
from segment_gemm.kernels.lora.shrink import ShrinkShare, ShrinkWork, factor_of, shrink_rows


class Pairs(NamedTuple):
    """How to find a pair's expert, slot and rows."""

    experts: Keys
    slots: Keys  # by token
    places_ptr: Any  # None with no sort
    share: Any  # pairs for each row of x; None if x is in sorted order


class Delta(NamedTuple):
    """What `add_delta` reads. The first two are what `shrink` wrote."""

    h_ptr: Any  # [slices, rows, R]
    slots_ptr: Any  # by row
    b: Any  # for each slice, a Bank over slots
    expert_strides: Any  # and that of its expert axis
    ranks: Any
    scales: Any
    rows: Any
    R: Any
    dense: Any  # the rows that B is stored in are adjacent, and whole vectors
    rank_first: Any  # each of them is one rank


@triton.jit
def _clear_past_ranks(
    work: ShrinkWork, slots: tl.tensor, places: tl.tensor, WIDTH: tl.constexpr, GRAIN: tl.constexpr
) -> None:
    """Zeroes the WIDTH entries of h that follow what `shrink_rows` writes."""
    for i in tl.static_range(len(work.a)):
        ends = tl.cdiv(rank_of(work.ranks, i, slots, work.R), GRAIN) * GRAIN
        r = ends[:, None] + tl.arange(0, WIDTH)[None, :]
        ptrs = work.partial_ptr + (places[:, None] + i * work.T.to(tl.int64)) * work.R + r
        tl.store(ptrs, 0.0, (slots[:, None] >= 0) & (r < work.R))


@triton.jit
def _shrink_slots(
    work: ShrinkWork,
    share: ShrinkShare,
    row_slots: tl.tensor,
    AT_ONCE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GRAIN: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """As `shrink_rows`, for several slots side by side, so that x is read once for them all.

    `share.slot` has an entry for each column. A row keeps only the columns of its own slot.
    """
    WIDTH: tl.constexpr = share.slot.shape[0] // AT_ONCE // len(work.a)
    x, a, n = work.x, work.a, tl.arange(0, share.slot.shape[0])
    r, second = (n % WIDTH).to(tl.int64), n // WIDTH % len(a)
    slot = tl.where(share.slot < NO_MORE, share.slot, -1)
    ends = tl.cdiv(rank_of(work.ranks, second, slot, work.R), GRAIN) * GRAIN
    a_rows, wanted = factor_of(work, share, 0) + r * a[0].stride_n, (slot >= 0) & (r < ends)
    if len(a) > 1:
        a_rows = tl.where(second > 0, factor_of(work, share, 1) + r * a[1].stride_n, a_rows)
        if ALIGNED:  # Triton 3.9 forgets it across a select
            a_rows = tl.multiple_of(a_rows, 16)
    h = pointer_product(
        x.ptr + share.sources * x.stride_row,
        share.live,
        x.stride_col,
        a_rows,
        wanted,
        a[0].stride_k,
        work.K,
        BLOCK_K,
        SWAP_AB=False,
        PRECISION="ieee",
    )
    if work.strengths is not None:
        at = share.tokens.to(tl.int64) * work.strengths.stride
        h *= tl.load(work.strengths.ptr + at, share.live, 0.0)[:, None]
    rows = share.targets[:, None] + (second * work.T.to(tl.int64))[None, :]
    own = (row_slots[:, None] == slot[None, :]) & wanted[None, :]
    own = tl.max_constancy(own, (1, GRAIN))
    tl.store(work.partial_ptr + rows * work.R + r, h.to(work.partial_ptr.dtype.element_ty), own)


@triton.jit
def shrink(
    work: ShrinkWork,
    slots_ptr: tl.tensor,
    pairs: Pairs,
    columns: tl.tensor,
    lanes: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP_AB: tl.constexpr,
    K_SLICES: tl.constexpr,
    GRAIN: tl.constexpr,
    ALIGNED: tl.constexpr,
    PRECISION: tl.constexpr,
    CLEARED: tl.constexpr,
    AT_ONCE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes each pair's h and slot, at its place, with CLEARED zeros past the rank.

    A tile has `columns * lanes` CTAs, and the lanes take its slots in turn, AT_ONCE at a time.
    With no table, each pair is a tile.
    """
    pdl_wait_and_launch(PDL)
    work, pairs = work, pairs  # or Triton 3.6 loses a nested constant inside a branch
    cta, m = tl.program_id(0), tl.arange(0, BLOCK_M)
    column, lane, tile = cta % columns, cta // columns % lanes, cta // columns // lanes
    if work.table is None:
        expert = bucket_of(pairs.experts, tile)
        slot = bucket_of(pairs.slots, tile // pairs.experts.width)
        place = tile if pairs.places_ptr is None else tl.load(pairs.places_ptr + tile)
        tl.store(slots_ptr + place, slot, (expert >= 0) & (column == 0))
        if (expert >= 0) & (slot >= 0):
            places = (place + 0 * m).to(tl.int64)
            sources = places if pairs.share is None else (tile // pairs.share + 0 * m).to(tl.int64)
            tokens = tile // pairs.experts.width + 0 * m
            if CLEARED:
                _clear_past_ranks(work, tl.where(m + column == 0, slot, -1), places, CLEARED, GRAIN)
            shrink_rows(
                work,
                ShrinkShare(
                    slot, expert, tokens, sources, places, m == 0, column, columns, 0 * tile
                ),
                BLOCK_N,
                BLOCK_K,
                SWAP_AB,
                K_SLICES,
                GRAIN,
                ALIGNED,
                PRECISION,
            )
    else:
        count, entry = tl.load(work.table), coordinates_of(work.table, tile)
        if tile < count:
            places = (entry.start + (tile - entry.first) * BLOCK_M + m).to(tl.int64)
            own = tl.load(work.order_ptr + places, places < entry.end, pairs.experts.count)
            tokens = own // pairs.experts.width
            slots = bucket_of(pairs.slots, tokens)
            tl.store(slots_ptr + places, slots, (places < entry.end) & (column + lane == 0))
            if CLEARED:
                once = tl.where(column + lane == 0, slots, -1)
                _clear_past_ranks(work, once, places, CLEARED, GRAIN)
            sources = places if pairs.share is None else (own // pairs.share).to(tl.int64)
            slot, nth = next_slot(slots, -1), 0
            while slot < NO_MORE:
                first, each = slot, slot
                for i in tl.static_range(1, AT_ONCE):
                    slot = next_slot(slots, slot)
                    each = tl.where(tl.arange(0, BLOCK_N) // (BLOCK_N // AT_ONCE) == i, slot, each)
                if nth % lanes == lane:
                    live, expert = (first <= slots) & (slots <= slot), entry.weight
                    share = ShrinkShare(
                        each, expert, tokens, sources, places, live, column, columns, 0 * tile
                    )
                    if AT_ONCE > 1:
                        _shrink_slots(work, share, slots, AT_ONCE, BLOCK_K, GRAIN, ALIGNED)
                    else:
                        shrink_rows(
                            work,
                            share,
                            BLOCK_N,
                            BLOCK_K,
                            SWAP_AB,
                            K_SLICES,
                            GRAIN,
                            ALIGNED,
                            PRECISION,
                        )
                slot, nth = next_slot(slots, slot), nth + 1


@triton.jit
def prefetch_b(
    lora: Delta,
    slots: tl.tensor,
    expert: tl.tensor,
    first: tl.tensor,
    N: tl.tensor,
    COLUMNS: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Sends to L2 what `add_delta` will read, one slot after another, for columns from `first`.

    With the rank first those columns are scattered, but the adapter's own ranks are one run of
    memory. So the CTAs of a row of tiles each send a part of that run, for one another.
    """
    lora = lora  # or Triton 3.6 loses a nested constant inside a branch
    JOINED: tl.constexpr = len(lora.b) == 1
    ROWS_EACH: tl.constexpr = 2 if LAYOUT == "interleaved" and JOINED else 1  # of B, for a column
    if JOINED or LAYOUT != "plain":
        for run in tl.static_range(2 if LAYOUT == "halves" else len(lora.b)):
            b = lora.b[0 if JOINED else run]
            rank = rank_of(lora.ranks, 0 if JOINED else run, slots, lora.R)
            row = tl.cast(first * ROWS_EACH + (run * N if JOINED else 0), tl.int64)
            length = tl.where(lora.rank_first != 0, rank, lora.R)
            ptrs = b.ptr + slots.to(tl.int64) * b.stride_weight + row * length
            ptrs += expert.to(tl.int64) * lora.expert_strides[0 if JOINED else run]
            wanted = (slots >= 0) & (2 * rank >= length) & (lora.dense != 0)
            count = tl.minimum(N - first, COLUMNS) * ROWS_EACH * length
            prefetch_l2(ptrs, tl.where(wanted, count, 0), slots.shape[0])


@triton.jit
def add_delta(
    acc: tl.tensor,
    lora: Delta,
    slots: tl.tensor,
    places: tl.tensor,
    expert: tl.tensor,
    w_rows: tl.tensor,
    w_live: tl.tensor,
    N: tl.tensor,
    BLOCK_R: tl.constexpr,
    SWAP_AB: tl.constexpr,
    LAYOUT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`acc` [row, row of the weight] with each row's own adapter added, in fp32."""
    RANKED: tl.constexpr = lora.ranks is not None
    lora = lora  # or Triton 3.6 loses a nested constant inside a branch
    b, R = lora.b, lora.R
    slot = next_slot(slots, -1)
    while slot < NO_MORE:
        mine = slots == slot
        for i in tl.static_range(len(b)):
            rank, scale = rank_of(lora.ranks, i, slot, R), scale_of(lora.scales, i, slot)
            if len(b) == 1:
                own, n = w_live, w_rows
            elif LAYOUT == "interleaved":
                own, n = w_live & (w_rows % 2 == i), w_rows // 2
            else:  # with a plain layout, the caller's own gate splits the result
                width = N if LAYOUT == "halves" else N // 2
                own, n = w_live & (w_rows >= width if i else w_rows < width), w_rows - i * width
            h_rows = lora.h_ptr + (places + i * lora.rows.to(tl.int64)) * R
            b_rows = b[i].ptr + slot.to(tl.int64) * b[i].stride_weight + n * b[i].stride_n
            b_rows += expert.to(tl.int64) * lora.expert_strides[i]
            for done in tl.range(0, rank, BLOCK_R, num_stages=1):
                r = done + tl.arange(0, BLOCK_R)[None, :]
                h = load_ranked(h_rows[:, None] + r, mine[:, None], r, rank, R, RANKED)
                b_ptrs = b_rows[:, None] + r.to(tl.int64) * b[i].stride_k
                w = load_ranked(b_ptrs, own[:, None], r, rank, R, RANKED)
                h, w = trimmed(h, r, rank, RANKED), trimmed(w, r, rank, RANKED)
                if SWAP_AB:
                    product = tl.dot(w, h.T, input_precision=PRECISION).T
                else:
                    product = tl.dot(h, w.T, input_precision=PRECISION)
                # A select, since zero times a NaN of this adapter would reach the other rows.
                acc = tl.where(mine[:, None], tl.fma(product, scale, acc), acc)
        slot = next_slot(slots, slot)
    return acc
