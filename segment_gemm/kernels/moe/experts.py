"""The pointer kernels of an expert layer: a GEMM over (token, expert) pairs, and their sum.

Between kernels, a pair's row is its place in sorted order or, with no sort, its own number.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from segment_gemm.kernels.common.dequantize import packed_product
from segment_gemm.kernels.common.fusions import (
    Epilogue,
    biases_of,
    finish,
    gate_and_up,
)
from segment_gemm.kernels.common.intrinsics import (
    discard,
    pdl_wait_and_launch,
    prefetch_l2,
)
from segment_gemm.kernels.common.mainloop import WeightBox, pointer_product
from segment_gemm.kernels.common.packing import coordinates_of
from segment_gemm.kernels.common.scales import Scales, by_channel, sides
from segment_gemm.kernels.common.segments import swizzle_tile
from segment_gemm.kernels.common.sorting import Keys, bucket_of
from segment_gemm.runtime import l2_hints
from segment_gemm.runtime.operands import Bank, Matrix

from .adapters import Delta, add_delta, prefetch_b


class Sorted(NamedTuple):
    table: Any
    order: Any


class NextWeights(NamedTuple):
    """Each CTA prefetches `count` elements of its expert's weights for the next GEMM."""

    ptr: Any
    stride_weight: Any
    count: Any


@triton.jit
def _unsorted_tile(keys: Keys, pair: tl.tensor, BLOCK_M: tl.constexpr, WIDTH: tl.constexpr) -> Any:
    """An expert's pairs in order form tiles, each run by the CTA of its first pair."""
    at = tl.arange(0, WIDTH)
    buckets = bucket_of(keys, at)
    expert = bucket_of(keys, pair)
    same = buckets == expert
    nth = tl.cumsum(same.to(tl.int32), 0) - 1
    mine = tl.sum((same & (at < pair)).to(tl.int32))
    hit = same[None, :] & (nth[None, :] == mine + tl.arange(0, BLOCK_M)[:, None])
    return (expert >= 0) & (mine % BLOCK_M == 0), expert, tl.max(tl.where(hit, at[None, :], -1), 1)


@triton.jit
def expert_gemm(
    w_desc: tl.tensor_descriptor,
    out: Matrix,
    x: Matrix,
    w: Bank,
    route: tl.tuple,
    share: tl.tensor,
    scales: Scales | Bank,
    epilogue: Epilogue,
    lora: Delta,
    prefetch: NextWeights,
    N: tl.tensor,
    K: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
    PACKED: tl.constexpr,
    SWAP_AB: tl.constexpr,
    SCAN_WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LAYOUT: tl.constexpr,
    FAST: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out[row of a pair] = epilogue(w[its expert] @ x[pair // share]), N columns wide.

    `route` is `Sorted` or, with a SCAN_WIDTH that covers all pairs, the `Keys`. With no `share`, x
    has the pairs in the same rows as `out`. `w_desc`, if given, loads the weights. BLOCK_R is 0
    with no adapters. For 4-bit weights, PACKED is their `Loop`, and `w` and `scales` their banks.
    """
    COLUMNS: tl.constexpr = BLOCK_N if LAYOUT == "plain" else BLOCK_N // 2
    EARLY: tl.constexpr = (
        SCAN_WIDTH != 0 and share is None
    )  # a later kernel, so it may read the ids
    if BLOCK_R:
        lora = lora  # or Triton 3.6 loses a nested constant inside a branch
    if not EARLY:
        pdl_wait_and_launch(PDL)
    tile, col_tiles = tl.program_id(0), tl.cdiv(N, COLUMNS)
    if SCAN_WIDTH:
        active, expert, pairs = _unsorted_tile(route, tile // col_tiles, BLOCK_M, SCAN_WIDTH)
        col, live = tile % col_tiles, pairs >= 0
        pairs = tl.maximum(pairs, 0)
        rows = pairs
    else:
        active = tile < tl.load(route.table) * col_tiles
        start, end, expert, first = coordinates_of(route.table, tile // col_tiles)
    if EARLY:
        pdl_wait_and_launch(PDL)
    if active:
        if not SCAN_WIDTH:
            row, col = swizzle_tile(tile, first, end - start, col_tiles, BLOCK_M)
            rows = start + row + tl.arange(0, BLOCK_M)
            live = rows < end
            pairs = tl.load(route.order + rows, live, 0)
        i = tl.arange(0, BLOCK_N)
        if LAYOUT == "halves":
            j = col * COLUMNS + i % COLUMNS
            w_rows, w_live = j + i // COLUMNS * N, j < N
        else:
            w_rows = col * BLOCK_N + i
            w_live = w_rows < N * (BLOCK_N // COLUMNS)
        w_rows, weight, places = w_rows.to(tl.int64), expert.to(tl.int64), rows.to(tl.int64)
        sources = places if share is None else (pairs // share).to(tl.int64)
        if w_desc is not None:
            l2_hints.evict_first(1 if SCAN_WIDTH else end - start <= BLOCK_M, PDL)
        if BLOCK_R:
            slots = tl.load(lora.slots_ptr + places, live, -1)
            if PDL and BLOCK_M <= 32:
                prefetch_b(lora, slots, expert, col * COLUMNS, N, COLUMNS, LAYOUT)
        if PACKED is not None:
            acc = packed_product(
                x, sources, live, w, scales, weight, w_rows, w_live, PACKED, PRECISION
            )
        else:
            acc = pointer_product(
                x.ptr + sources * x.stride_row,
                live,
                x.stride_col,
                w.ptr + weight * w.stride_weight + w_rows * w.stride_n,
                w_live,
                w.stride_k,
                K,
                BLOCK_K,
                SWAP_AB,
                PRECISION=PRECISION,
                scales=None
                if scales is None
                else sides(scales, sources, live, w_rows, w_live, expert),
                w_box=None
                if w_desc is None
                else WeightBox(w_desc, expert * w_desc.block_shape[0], col * w_desc.block_shape[1]),
            )
            if scales is not None:
                acc = by_channel(acc, scales, w_rows, w_live, expert)
        if BLOCK_R:
            acc = add_delta(
                acc,
                lora,
                slots,
                places,
                expert,
                w_rows,
                w_live,
                N,
                BLOCK_R,
                SWAP_AB,
                LAYOUT,
                PRECISION,
            )
        if prefetch is not None and PDL:  # memory would idle until the next kernel starts
            own = prefetch.ptr + weight * prefetch.stride_weight
            prefetch_l2(own + col * prefetch.count, prefetch.count)
        n = col * COLUMNS + tl.arange(0, COLUMNS)
        if ACTIVATION != "none":
            gate, up = gate_and_up(acc, LAYOUT)
            biases = biases_of(epilogue, n, N, expert, LAYOUT)
            acc = finish(gate, up, pairs[:, None], biases, epilogue, ACTIVATION, LAYOUT, FAST)
        outs = out.ptr + places[:, None] * out.stride_row + n * out.stride_col
        tl.store(outs, acc.to(out.ptr.dtype.element_ty), live[:, None] & (n < N))


@triton.jit
def combine(
    out: Matrix,
    rows: Matrix,
    deltas: Matrix,
    places_ptr: tl.tensor,
    keys: Keys,
    weights: Matrix,
    bias: Matrix,
    N: tl.tensor,
    dropped: tl.tensor,
    TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out[i] = the sum of weight * (row + delta + bias) over pairs [i, i + 1) * TERMS, in order.

    `dropped` is N to discard the rows once they are read, and otherwise 0.
    """
    if places_ptr is not None:  # else it needs only the ids at first, which this call only reads
        pdl_wait_and_launch(PDL)
    col_tiles = tl.cdiv(N, BLOCK)
    i, n = tl.program_id(0) // col_tiles, tl.program_id(0) % col_tiles * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    found = ()  # type: tuple[Any, ...]
    for term in tl.static_range(TERMS):  # every place first, so that the rows load together
        pair = i * TERMS + term
        if places_ptr is None:
            found += (tl.where(bucket_of(keys, pair) >= 0, pair, -1),)
        else:
            found += (tl.load(places_ptr + pair),)
    if places_ptr is None:
        pdl_wait_and_launch(PDL)
    loaded, added = (), ()  # type: tuple[Any, ...], tuple[Any, ...]
    for term in tl.static_range(TERMS):
        source = rows.ptr + found[term].to(tl.int64) * rows.stride_row + n * rows.stride_col
        exists = (n < N) & (found[term] >= 0)
        # Rows that the GEMM has just written stay in L2, if those already summed leave it first.
        loaded += (tl.load(source, exists, 0.0, eviction_policy="evict_first"),)
        if deltas is not None:
            source = deltas.ptr + found[term].to(tl.int64) * deltas.stride_row + n
            added += (tl.load(source, exists, 0.0),)
    for term in tl.static_range(TERMS):
        pair, used, row = i * TERMS + term, found[term] >= 0, loaded[term].to(tl.float32)
        if deltas is not None:
            row += added[term].to(tl.float32)
        if bias is not None:
            expert = bucket_of(keys, pair).to(tl.int64)
            biases = bias.ptr + expert * bias.stride_row + n.to(tl.int64) * bias.stride_col
            row += tl.load(biases, (n < N) & used, 0.0).to(tl.float32)
        if weights is not None:  # a skipped pair's weight may be NaN
            at = i.to(tl.int64) * weights.stride_row + term * tl.cast(weights.stride_col, tl.int64)
            row *= tl.where(used, tl.load(weights.ptr + at).to(tl.float32), 0.0)
        total += row
    outs = out.ptr + i.to(tl.int64) * out.stride_row + n.to(tl.int64) * out.stride_col
    tl.store(outs, total.to(out.ptr.dtype.element_ty), n < N)
    if PDL and places_ptr is not None:
        LINE: tl.constexpr = 1024 // rows.ptr.dtype.element_ty.primitive_bitwidth
        terms = tl.arange(0, triton.next_power_of_2(TERMS))[:, None]
        starts = tl.program_id(0) % col_tiles * BLOCK + tl.arange(0, BLOCK // LINE) * LINE
        places = tl.load(places_ptr + i * TERMS + terms, terms < TERMS, -1)
        tl.debug_barrier()  # every thread has its part of the rows
        lines = rows.ptr + places.to(tl.int64) * rows.stride_row + starts
        discard(lines, (places >= 0) & (starts < dropped))
