"""The two plain main loops: one tile of x @ w.T in fp32, read through pointers or by TMA."""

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
    initial: tl.tensor = None,
) -> tl.tensor:
    """[m, n] from vectors of pointers to the m rows of x and the n rows of w, `depth` long.

    With SLICES above 1, each warp takes its own part of every step. That shortens the chain of
    dependent tensor-core instructions when a tile is too small to share among the warps.
    """
    x, w = (x_rows, x_live, stride_xk), (w_rows, w_live, stride_wk)
    if SWAP:
        return _accumulate(
            w, x, None if initial is None else initial.T, depth, BLOCK_K, SLICES, PRECISION
        ).T
    else:
        return _accumulate(x, w, initial, depth, BLOCK_K, SLICES, PRECISION)


@triton.jit
def _accumulate(
    left: tl.tuple,
    right: tl.tuple,
    acc: tl.tensor,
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
    for done in range(0, depth, SLICES * BLOCK_K):
        a = tl.load(a_ptrs, left[1][:, None] & (across < depth - done), 0.0)
        b = tl.load(b_ptrs, right[1][None, :] & (down < depth - done), 0.0)
        acc = tl.dot(a, b, acc, input_precision=PRECISION)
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
