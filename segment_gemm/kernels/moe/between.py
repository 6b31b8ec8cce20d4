"""All of an expert layer's LoRA in one kernel, between two GEMMs that know nothing of it.

In decode nearly every row of an expert has another adapter, and a GEMM's tile that visits them all
stops reading its weights meanwhile. Here a CTA instead takes a group: a few pairs that share their
expert and their slot. It streams that adapter's four factors once. It adds the first delta to the
up GEMM's result, applies the gate, and leaves the second delta for `combine`. Pairs with no adapter
form groups too, of rank 0.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from segment_gemm.kernels.common.adapters import load_ranked, rank_of, scale_of, trimmed
from segment_gemm.kernels.common.fusions import Epilogue, biases_of, finish, gate_and_up, halves
from segment_gemm.kernels.common.intrinsics import pdl_wait_and_launch
from segment_gemm.kernels.common.mainloop import pointer_product
from segment_gemm.kernels.common.packing import coordinates_of
from segment_gemm.runtime.operands import Matrix

WARPS = tl.constexpr(4)  # which share K in a shrink


class Factor(NamedTuple):
    """A or B of one slice, for every slot and expert. A column is an input of A, or an output."""

    ptr: Any
    stride_slot: Any
    stride_expert: Any
    stride_rank: Any
    stride_column: Any
    R: Any


class Work(NamedTuple):
    x: Matrix  # by token; the next three have a pair's row at its place
    gate_up: Matrix
    activations: Matrix
    deltas: Matrix
    a: Any  # a Factor for each slice, the down projection's last
    b: Any
    ranks: Any
    scales: Any
    strengths: Any
    epilogue: Epilogue
    hidden: Any
    inner: Any


class Group(NamedTuple):
    expert: Any
    slot: Any
    ranks: Any  # for each slice
    pairs: Any
    places: Any
    live: Any


@triton.jit
def _start(factor: Factor, group: Group) -> tl.tensor:
    slot, expert = group.slot.to(tl.int64), group.expert.to(tl.int64)
    return factor.ptr + slot * factor.stride_slot + expert * factor.stride_expert


@triton.jit
def _shrunk(
    work: Work,
    group: Group,
    x: Matrix,
    rows: tl.tensor,
    depth: tl.tensor,
    FIRST: tl.constexpr,
    LAST: tl.constexpr,
    RANK: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """h for one slice, or for two side by side, with zeros past each one's rank."""
    WIDTH: tl.constexpr = (LAST - FIRST + 1) * RANK
    r, a = tl.arange(0, WIDTH).to(tl.int64), work.a[FIRST]
    a_rows, live = _start(a, group) + r * a.stride_rank, r < group.ranks[FIRST]
    if LAST > FIRST:
        second = _start(work.a[LAST], group) + (r - RANK) * work.a[LAST].stride_rank
        a_rows = tl.multiple_of(tl.where(r < RANK, a_rows, second), 16)
        live = tl.where(r < RANK, live, r - RANK < group.ranks[LAST])
    depth = tl.where(group.ranks[FIRST] + group.ranks[LAST] > 0, depth, 0)
    h = pointer_product(
        x.ptr + rows.to(tl.int64) * x.stride_row,
        group.live,
        x.stride_col,
        a_rows,
        live,
        a.stride_column,
        depth,
        BLOCK_K=max(STEP // WIDTH // WARPS, 16),
        SWAP_AB=True,
        K_SLICES=WARPS,
        PRECISION="ieee",
    )
    if work.strengths is not None:
        tokens = (group.pairs // work.epilogue.top_k).to(tl.int64)
        h *= tl.load(work.strengths.ptr + tokens * work.strengths.stride, group.live, 0.0)[:, None]
    return tl.where(live[None, :], h, 0.0).to(x.ptr.dtype.element_ty)


@triton.jit
def _scale(work: Work, group: Group, SLICE: tl.constexpr) -> tl.tensor:
    scale = scale_of(work.scales, SLICE, tl.maximum(group.slot, 0))
    return tl.where(group.ranks[SLICE] > 0, scale, 0.0)


@triton.jit
def _expanded(
    work: Work,
    group: Group,
    h: tl.tensor,
    n: tl.tensor,
    inside: tl.tensor,
    SLICE: tl.constexpr,
    RANK_FIRST: tl.constexpr,
) -> tl.tensor:
    """Columns `n` of h @ B.T."""
    RANKED: tl.constexpr = work.ranks is not None
    b, rank, r = work.b[SLICE], group.ranks[SLICE], tl.arange(0, h.shape[1])[None, :]
    ptrs = _start(b, group) + n[:, None].to(tl.int64) * b.stride_column
    ptrs += r.to(tl.int64) * b.stride_rank
    if RANK_FIRST:
        w = tl.load(ptrs, inside[:, None] & (r < rank), 0.0)
    else:
        w = load_ranked(ptrs, inside[:, None] & (rank > 0), r, rank, b.R, RANKED)
        w = trimmed(w, r, rank, RANKED)
    return tl.dot(w, h.T).T


@triton.jit
def _at(rows: Matrix, group: Group, n: tl.tensor) -> tl.tensor:
    return rows.ptr + group.places[:, None].to(tl.int64) * rows.stride_row + n[None, :]


@triton.jit
def _adapt(
    work: Work,
    group: Group,
    RANK: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    RANK_FIRST: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LAYOUT: tl.constexpr,
    FAST: tl.constexpr,
) -> None:
    """Every step of its four loops loads STEP elements of the factors."""
    DOWN: tl.constexpr = len(work.a) - 1
    WIDTH: tl.constexpr = STEP // RANK
    COLUMNS: tl.constexpr = WIDTH if LAYOUT == "plain" else WIDTH // 2
    DTYPE: tl.constexpr = work.x.ptr.dtype.element_ty
    N, live, pairs = work.inner, group.live[:, None], group.pairs[:, None]
    tokens, i = group.pairs // work.epilogue.top_k, tl.arange(0, WIDTH)
    h = _shrunk(work, group, work.x, tokens, work.hidden, 0, DOWN - 1, RANK, STEP)
    scale, up_scale, up_h = _scale(work, group, 0), _scale(work, group, DOWN - 1), h
    if DOWN == 2:
        h, up_h = halves(h)
    for first in tl.range(0, N, COLUMNS, num_stages=STAGES):
        n = first + tl.arange(0, COLUMNS)
        if LAYOUT == "halves":
            gate = tl.load(_at(work.gate_up, group, n), live & (n < N)[None, :], 0.0)
            up = tl.load(_at(work.gate_up, group, N + n), live & (n < N)[None, :], 0.0)
        else:
            both = first * (WIDTH // COLUMNS) + i
            inside = both < N * (WIDTH // COLUMNS)
            sums = tl.load(_at(work.gate_up, group, both), live & inside[None, :], 0.0)
            if DOWN == 1:
                sums += scale * _expanded(work, group, h, both, inside, 0, RANK_FIRST[0])
            gate, up = gate_and_up(sums, LAYOUT)
        if DOWN == 2 or LAYOUT == "halves":
            own = n if DOWN == 2 else N + n
            gate += scale * _expanded(work, group, h, n, n < N, 0, RANK_FIRST[0])
            up += up_scale * _expanded(
                work, group, up_h, own, n < N, DOWN - 1, RANK_FIRST[DOWN - 1]
            )
        biases = biases_of(work.epilogue, n, N, group.expert, LAYOUT)
        out = finish(gate, up, pairs, biases, work.epilogue, ACTIVATION, LAYOUT, FAST)
        tl.store(_at(work.activations, group, n), out.to(DTYPE), live & (n < N)[None, :])
    tl.debug_barrier()  # every thread has stored its activations
    h = _shrunk(work, group, work.activations, group.places, N, DOWN, DOWN, RANK, STEP)
    scale = _scale(work, group, DOWN)
    for first in tl.range(0, work.hidden, WIDTH, num_stages=STAGES):
        columns = first + i
        exist = columns < work.hidden
        delta = scale * _expanded(work, group, h, columns, exist, DOWN, RANK_FIRST[DOWN])
        tl.store(_at(work.deltas, group, columns), delta.to(DTYPE), live & exist[None, :])


@triton.jit
def adapt_groups(
    work: Work,
    table: tl.tensor,
    order_ptr: tl.tensor,
    BLOCK_M: tl.constexpr,
    DEPTHS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    RANK_FIRST: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LAYOUT: tl.constexpr,
    FAST: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A CTA for each group. Its loops are compiled for ranks of up to 16, 32 and so on."""
    pdl_wait_and_launch(PDL)
    work = work  # or Triton 3.6 loses a nested constant inside a branch
    count, entry = tl.load(table + 1), coordinates_of(table, tl.program_id(0))
    if tl.program_id(0) < count:
        start, end, expert, slot = entry
        places, ranks, most = start + tl.arange(0, BLOCK_M), (), 1  # type: Any, Any, Any
        for i in tl.static_range(len(work.a)):
            ranks += (tl.where(slot >= 0, rank_of(work.ranks, i, slot, work.a[i].R), 0),)
            most = tl.maximum(most, ranks[i])
        pairs = tl.load(order_ptr + places, places < end, 0)
        group = Group(expert, slot, ranks, pairs, places, places < end)
        for doubled in tl.static_range(DEPTHS):
            if (most > (8 << doubled) * (doubled > 0)) & (most <= 16 << doubled):
                _adapt(
                    work, group, 16 << doubled, STEP, STAGES, RANK_FIRST, ACTIVATION, LAYOUT, FAST
                )
