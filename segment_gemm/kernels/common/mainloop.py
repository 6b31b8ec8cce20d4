"""The Triton kernels' main loops: one tile of x @ w.T in fp32, through pointers or by TMA."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .scales import load_each, load_scales, sides
from .tma import ragged_at


class PointerRows(NamedTuple):
    """One operand of a tile, read through pointers."""

    ptrs: Any  # to the start of each row
    live: Any
    stride_k: Any


class WeightBox(NamedTuple):
    """Where TMA finds a tile's weights."""

    desc: Any
    weight: Any
    row: Any


@triton.jit
def _widened(operand: tl.tensor, other: tl.tensor) -> tl.tensor:
    """FP8 weights in the dtype of wider rows, exactly. Ada cannot convert them straight to bf16."""
    if operand.dtype.primitive_bitwidth < other.dtype.primitive_bitwidth:
        return operand.to(tl.float16).to(tl.float32).to(other.dtype)
    else:
        return operand


@triton.jit
def _scaled_step(
    left: tl.tensor,
    right: tl.tensor,
    acc: tl.tensor,
    now: tl.tuple,
    both: tl.tuple,
    next_k: tl.tensor,
    depth: tl.tensor,
    PRECISION: tl.constexpr,
) -> Any:
    """FP8 tensor cores sum with few bits, so each step's product is added to `acc` in fp32."""
    following = load_each(both, next_k, depth)
    product = tl.dot(_widened(left, right), _widened(right, left), input_precision=PRECISION)
    return tl.fma(product, now[0][:, None] * now[1][None, :], acc), following


@triton.jit
def pointer_product(
    x_rows: tl.tensor,
    x_live: tl.tensor,
    stride_xk: tl.tensor,
    w_rows: tl.tensor,
    w_live: tl.tensor,
    stride_wk: tl.tensor,
    depth: tl.tensor,
    BLOCK_K: tl.constexpr,
    SWAP_AB: tl.constexpr,
    K_SLICES: tl.constexpr = 1,
    PRECISION: tl.constexpr = "ieee",
    initial: tl.tensor = None,
    scales: tl.tuple = None,
    w_box: tl.tuple = None,
    EVICT_X_FIRST: tl.constexpr = False,
) -> tl.tensor:
    """[m, n] from vectors of pointers to the m rows of x and the n rows of w, `depth` long.

    With K_SLICES above 1, each warp takes its own part of every step. That shortens the chain of
    dependent tensor-core instructions when a tile is too small to share among the warps.
    FP8 operands need `scales`, from `scales.sides`, and then `scales.by_channel`. With SWAP_AB, TMA
    can load the rows of w instead, from `w_box`. Without SWAP_AB, EVICT_X_FIRST marks x to leave L2
    first. That needs a loop of one stage, for the reason in `l2_hints`.
    """
    x, w = PointerRows(x_rows, x_live, stride_xk), PointerRows(w_rows, w_live, stride_wk)
    if SWAP_AB:
        return _accumulate(
            w,
            x,
            None if initial is None else initial.T,
            None if scales is None else (scales[1], scales[0]),
            depth,
            BLOCK_K,
            K_SLICES,
            PRECISION,
            w_box,
        ).T
    else:
        return _accumulate(
            x, w, initial, scales, depth, BLOCK_K, K_SLICES, PRECISION, None, EVICT_X_FIRST
        )


@triton.jit
def _accumulate(
    left: PointerRows,
    right: PointerRows,
    acc: tl.tensor,
    scales: tl.tuple,
    depth: tl.tensor,
    BLOCK_K: tl.constexpr,
    K_SLICES: tl.constexpr,
    PRECISION: tl.constexpr,
    box: WeightBox,
    EVICT_FIRST: tl.constexpr = False,
) -> tl.tensor:
    # Each side is loaded the way round that the product takes it: Triton does not copy a tile
    # asynchronously if it is contiguous along its rows and then transposed.
    M: tl.constexpr = left.ptrs.shape[0]
    N: tl.constexpr = right.ptrs.shape[0]
    across, down = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_K)[:, None]
    if K_SLICES > 1:
        start = tl.arange(0, K_SLICES)[:, None, None] * BLOCK_K
        across, down = start + across, start + down
    a_ptrs = left.ptrs[:, None] + across.to(tl.int64) * left.stride_k
    b_ptrs = right.ptrs[None, :] + down.to(tl.int64) * right.stride_k
    if acc is None:
        acc = tl.zeros((K_SLICES, M, N) if K_SLICES > 1 else (M, N), tl.float32)
    if scales is not None:
        now = load_each(scales, 0, depth)
    for done in range(0, depth, K_SLICES * BLOCK_K):
        if box is None:
            live = left.live[:, None] & (across < depth - done)
            a = tl.load(a_ptrs, live, 0.0, eviction_policy="evict_first" if EVICT_FIRST else "")
        else:
            a = box.desc.load([box.weight, box.row, done]).reshape(M, BLOCK_K)
        b = tl.load(b_ptrs, right.live[None, :] & (down < depth - done), 0.0)
        if scales is None:
            acc = tl.dot(a, b, acc, input_precision=PRECISION)
        else:
            acc, now = _scaled_step(a, b, acc, now, scales, done + BLOCK_K, depth, PRECISION)
        a_ptrs += tl.cast(left.stride_k, tl.int64) * (K_SLICES * BLOCK_K)
        b_ptrs += tl.cast(right.stride_k, tl.int64) * (K_SLICES * BLOCK_K)
    return tl.sum(acc, 0) if K_SLICES > 1 else acc


@triton.jit
def tma_product(
    x_desc: tl.tensor_descriptor,
    row: tl.tensor,
    end: tl.tensor,
    w_desc: tl.tensor_descriptor,
    weight: tl.tensor,
    col: tl.tensor,
    depth: tl.tensor,
    K_MAJOR: tl.constexpr,
    SWAP_AB: tl.constexpr,
    start: tl.tensor = 0,
    scales: tl.tuple = None,
    K_SLICES: tl.constexpr = 1,
    STAGES: tl.constexpr = None,
) -> tl.tensor:
    """The tile at (row, col) of x[:end, start:depth] @ w[weight].T. The boxes give its size.

    FP8 tiles are swapped, and lie within one block of the weights' `scales`. Those for each channel
    are left to the caller. A step takes K_SLICES boxes, and STAGES has the scales loaded with them.
    """
    M: tl.constexpr = x_desc.block_shape[2]
    BLOCK_K: tl.constexpr = x_desc.block_shape[3]
    N: tl.constexpr = w_desc.block_shape[1 if K_MAJOR else 2]
    acc = tl.zeros((N, M) if SWAP_AB else (M, N), tl.float32)
    if scales is not None:
        m = row + tl.arange(0, M)
        x_side, w_side = sides(scales, m, m < end, col, scales.w_shift != 0, weight)
    for done in tl.range(start, depth, K_SLICES * BLOCK_K, num_stages=STAGES):
        for i in tl.static_range(K_SLICES):
            k = done + i * BLOCK_K
            a = x_desc.load(ragged_at(row, end, k)).reshape(M, BLOCK_K)
            if K_MAJOR:
                b = w_desc.load([weight, col, k]).reshape(N, BLOCK_K)
            else:
                b = w_desc.load([weight, k, col]).reshape(BLOCK_K, N).T
            left, right = (b, a.T) if SWAP_AB else (a, b.T)
            if scales is None:
                acc = tl.dot(left, right, acc)
            else:
                scale = load_scales(x_side, k, depth) * load_scales(w_side, k, depth)
                acc = tl.fma(tl.dot(left, right), scale[None, :], acc)
    return acc.T if SWAP_AB else acc
