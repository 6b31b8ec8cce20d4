"""The two plain main loops: one tile of x @ w.T in fp32, read through pointers or by TMA."""

from typing import Any

import triton
import triton.language as tl

from .fp8 import load_each
from .tma import ragged_at


@triton.jit
def _scaled_step(
    left: tl.tensor,
    right: tl.tensor,
    acc: tl.tensor,
    now: tl.tuple,
    sides: tl.tuple,
    next_k: tl.tensor,
    depth: tl.tensor,
) -> Any:
    """FP8 tensor cores sum with few bits, so each step's product is added to `acc` in fp32."""
    following = load_each(sides, next_k, depth)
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
) -> tl.tensor:
    """[m, n] from vectors of pointers to the m rows of x and the n rows of w, `depth` long.

    With SLICES above 1, each warp takes its own part of every step. That shortens the chain of
    dependent tensor-core instructions when a tile is too small to share among the warps.
    FP8 operands need `scales`, from `fp8.sides`.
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
        ).T
    else:
        return _accumulate(x, w, initial, scales, depth, BLOCK_K, SLICES, PRECISION)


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
        a = tl.load(a_ptrs, left[1][:, None] & (across < depth - done), 0.0)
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
    scales: tl.tuple = None,
) -> tl.tensor:
    """The tile at (row, col) of x[:end] @ w[weight].T. The descriptors' boxes give its size."""
    M: tl.constexpr = x_desc.block_shape[2]
    BLOCK_K: tl.constexpr = x_desc.block_shape[3]
    N: tl.constexpr = w_desc.block_shape[1 if K_MAJOR else 2]
    acc = tl.zeros((N, M) if SWAP else (M, N), tl.float32)
    if scales is not None:
        sides = (scales[1], scales[0]) if SWAP else scales
        now = load_each(sides, 0, depth)
    for k in range(0, depth, BLOCK_K):
        a = x_desc.load(ragged_at(row, end, k)).reshape(M, BLOCK_K)
        if K_MAJOR:
            b = w_desc.load([weight, col, k]).reshape(N, BLOCK_K)
        else:
            b = w_desc.load([weight, k, col]).reshape(BLOCK_K, N).T
        left, right = (b, a.T) if SWAP else (a, b.T)
        if scales is None:
            acc = tl.dot(left, right, acc)
        else:
            acc, now = _scaled_step(left, right, acc, now, sides, k + BLOCK_K, depth)
    return acc.T if SWAP else acc
