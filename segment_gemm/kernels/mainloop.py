"""The two plain main loops: one tile of x @ w.T in fp32, read through pointers or by TMA."""

from typing import Any

import triton
import triton.language as tl

from .fp8 import load_each, load_scales, sides
from .tma import ragged_at


@triton.jit
def _scaled_step(
    left: tl.tensor,
    right: tl.tensor,
    acc: tl.tensor,
    now: tl.tuple,
    both: tl.tuple,
    next_k: tl.tensor,
    depth: tl.tensor,
) -> Any:
    """FP8 tensor cores sum with few bits, so each step's product is added to `acc` in fp32."""
    following = load_each(both, next_k, depth)
    return acc + tl.dot(left, right) * (now[0][:, None] * now[1][None, :]), following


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
    SWAP: tl.constexpr,
    SLICES: tl.constexpr = 1,
    PRECISION: tl.constexpr = "ieee",
    initial: tl.tensor = None,
    scales: tl.tuple = None,
    w_box: tl.tuple = None,
    STREAM_X: tl.constexpr = False,
) -> tl.tensor:
    """[m, n] from vectors of pointers to the m rows of x and the n rows of w, `depth` long.

    With SLICES above 1, each warp takes its own part of every step. That shortens the chain of
    dependent tensor-core instructions when a tile is too small to share among the warps.
    FP8 operands need `scales`, from `fp8.sides`. With SWAP, TMA can load the same rows of w
    instead, from a `w_box` of (descriptor, weight, row). Without it, STREAM_X lets x leave L2
    first, which needs a loop of one stage: see `streaming`.
    """
    x, w = (x_rows, x_live, stride_xk), (w_rows, w_live, stride_wk)
    if SWAP:
        return _accumulate(
            w,
            x,
            None if initial is None else initial.T,
            None if scales is None else (scales[1], scales[0]),
            depth,
            BLOCK_K,
            SLICES,
            PRECISION,
            w_box,
        ).T
    else:
        return _accumulate(x, w, initial, scales, depth, BLOCK_K, SLICES, PRECISION, None, STREAM_X)


@triton.jit
def _accumulate(
    left: tl.tuple,
    right: tl.tuple,
    acc: tl.tensor,
    scales: tl.tuple,
    depth: tl.tensor,
    BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr,
    PRECISION: tl.constexpr,
    box: tl.tuple,
    STREAM: tl.constexpr = False,
) -> tl.tensor:
    # Each side is loaded the way round that the product takes it: Triton does not copy a tile
    # asynchronously if it is contiguous along its rows and then transposed.
    M: tl.constexpr = left[0].shape[0]
    N: tl.constexpr = right[0].shape[0]
    across, down = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_K)[:, None]
    if SLICES > 1:
        start = tl.arange(0, SLICES)[:, None, None] * BLOCK_K
        across, down = start + across, start + down
    a_ptrs = left[0][:, None] + across.to(tl.int64) * left[2]
    b_ptrs = right[0][None, :] + down.to(tl.int64) * right[2]
    if acc is None:
        acc = tl.zeros((SLICES, M, N) if SLICES > 1 else (M, N), tl.float32)
    if scales is not None:
        now = load_each(scales, 0, depth)
    for done in range(0, depth, SLICES * BLOCK_K):
        if box is None:
            live = left[1][:, None] & (across < depth - done)
            a = tl.load(a_ptrs, live, 0.0, eviction_policy="evict_first" if STREAM else "")
        else:
            a = box[0].load([box[1], box[2], done]).reshape(M, BLOCK_K)
        b = tl.load(b_ptrs, right[1][None, :] & (down < depth - done), 0.0)
        if scales is None:
            acc = tl.dot(a, b, acc, input_precision=PRECISION)
        else:
            acc, now = _scaled_step(a, b, acc, now, scales, done + BLOCK_K, depth)
        a_ptrs += tl.cast(left[2], tl.int64) * (SLICES * BLOCK_K)
        b_ptrs += tl.cast(right[2], tl.int64) * (SLICES * BLOCK_K)
    return tl.sum(acc, 0) if SLICES > 1 else acc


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
    SWAP: tl.constexpr,
    start: tl.tensor = 0,
    scales: tl.tuple = None,
    SLICES: tl.constexpr = 1,
    STAGES: tl.constexpr = None,
) -> tl.tensor:
    """The tile at (row, col) of x[:end, start:depth] @ w[weight].T. The boxes give its size.

    FP8 tiles are swapped, and lie within one block of the weights' `scales`. Those for each channel
    are left to the caller. A step takes SLICES boxes, and STAGES has the scales loaded with them.
    """
    M: tl.constexpr = x_desc.block_shape[2]
    BLOCK_K: tl.constexpr = x_desc.block_shape[3]
    N: tl.constexpr = w_desc.block_shape[1 if K_MAJOR else 2]
    acc = tl.zeros((N, M) if SWAP else (M, N), tl.float32)
    if scales is not None:
        m = row + tl.arange(0, M)
        x_side, w_side = sides(scales, m, m < end, col, scales.w_shift != 0, weight)
    for done in tl.range(start, depth, SLICES * BLOCK_K, num_stages=STAGES):
        for i in tl.static_range(SLICES):
            k = done + i * BLOCK_K
            a = x_desc.load(ragged_at(row, end, k)).reshape(M, BLOCK_K)
            if K_MAJOR:
                b = w_desc.load([weight, col, k]).reshape(N, BLOCK_K)
            else:
                b = w_desc.load([weight, k, col]).reshape(BLOCK_K, N).T
            left, right = (b, a.T) if SWAP else (a, b.T)
            if scales is None:
                acc = tl.dot(left, right, acc)
            else:
                scale = load_scales(x_side, k, depth) * load_scales(w_side, k, depth)
                acc += tl.dot(left, right) * scale[None, :]
    return acc.T if SWAP else acc
