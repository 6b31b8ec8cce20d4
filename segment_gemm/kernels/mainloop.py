"""The two plain main loops: one tile of x @ w.T in fp32, read through pointers or by TMA."""

from typing import Any

import triton
import triton.language as tl

from .tma import ragged_at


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
    EVICT: tl.constexpr = "",
) -> tl.tensor:
    """[m, n] from vectors of pointers to the m rows of x and the n rows of w, `depth` long.

    With SLICES above 1, each warp takes its own part of every step. That shortens the chain of
    dependent tensor-core instructions when a tile is too small to share among the warps.
    """
    M: tl.constexpr = x_rows.shape[0]
    N: tl.constexpr = w_rows.shape[0]
    k = tl.arange(0, BLOCK_K)[None, :]
    if SLICES > 1:
        k = tl.arange(0, SLICES)[:, None, None] * BLOCK_K + k
        acc = tl.zeros((SLICES, N, M) if SWAP else (SLICES, M, N), tl.float32)
    else:
        acc = tl.zeros((N, M) if SWAP else (M, N), tl.float32)
    xs = x_rows[:, None] + k.to(tl.int64) * stride_xk
    ws = w_rows[:, None] + k.to(tl.int64) * stride_wk
    for done in range(0, depth, SLICES * BLOCK_K):
        inside = k < depth - done
        a = tl.load(xs, x_live[:, None] & inside, 0.0)
        b = tl.load(ws, w_live[:, None] & inside, 0.0, eviction_policy=EVICT)
        if SWAP:
            acc = tl.dot(b, _turned(a), acc, input_precision=PRECISION)
        else:
            acc = tl.dot(a, _turned(b), acc, input_precision=PRECISION)
        xs += tl.cast(stride_xk, tl.int64) * (SLICES * BLOCK_K)
        ws += tl.cast(stride_wk, tl.int64) * (SLICES * BLOCK_K)
    if SLICES > 1:
        acc = tl.sum(acc, 0)
    return acc.T if SWAP else acc


@triton.jit
def _turned(tile: tl.tensor) -> tl.tensor:
    return tl.permute(tile, (0, 2, 1)) if len(tile.shape) == 3 else tile.T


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
) -> tl.tensor:
    """The tile at (row, col) of x[:end] @ w[weight].T. The descriptors' boxes give its size."""
    M: tl.constexpr = x_desc.block_shape[2]
    BLOCK_K: tl.constexpr = x_desc.block_shape[3]
    N: tl.constexpr = w_desc.block_shape[1 if K_MAJOR else 2]
    acc = tl.zeros((N, M) if SWAP else (M, N), tl.float32)
    for k in range(0, depth, BLOCK_K):
        a = x_desc.load(ragged_at(row, end, k)).reshape(M, BLOCK_K)
        if K_MAJOR:
            b = w_desc.load([weight, col, k]).reshape(N, BLOCK_K)
        else:
            b = w_desc.load([weight, k, col]).reshape(BLOCK_K, N).T
        acc = tl.dot(b, a.T, acc) if SWAP else tl.dot(a, b.T, acc)
    return acc.T if SWAP else acc
