"""The base GEMM of a linear layer in its concurrent form, where shrink runs at the same time."""

import triton
import triton.language as tl

from segment_gemm.kernels.common.intrinsics import (
    pdl_launch_dependents,
    pdl_wait,
    pdl_wait_and_launch,
)
from segment_gemm.kernels.common.tma import ragged_at
from segment_gemm.runtime import l2_hints
from segment_gemm.runtime.operands import Matrix, Vector


@triton.jit
def _zeros(w_desc: tl.tensor_descriptor, ROWS: tl.constexpr, SWAP_AB: tl.constexpr) -> tl.tensor:
    WIDTH: tl.constexpr = w_desc.block_shape[1]
    return tl.zeros((WIDTH, ROWS) if SWAP_AB else (ROWS, WIDTH), tl.float32)


@triton.jit
def base_product(
    x_desc: tl.tensor_descriptor,
    w_desc: tl.tensor_descriptor,
    second_w_desc: tl.tensor_descriptor,
    base: Matrix,
    bias: Vector,
    T: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    depth: tl.tensor,
    ROW_BOXES: tl.constexpr,
    COLUMNS: tl.constexpr,
    SWAP_AB: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (tiles, splits). Each split of K, `depth` long, has T rows of `base`.

    A box's sides are powers of two, so a tile has ROW_BOXES equal boxes of x, and one or two
    boxes of the weight, COLUMNS wide in all. TMA is several times slower on rows past the end than
    on real ones, so a box that would have such rows starts earlier, and repeats some.
    """
    ROWS: tl.constexpr = x_desc.block_shape[2]
    BLOCK_K: tl.constexpr = w_desc.block_shape[2]
    pdl_wait_and_launch(PDL)
    row_tiles, split = tl.cdiv(T, ROW_BOXES * ROWS), tl.program_id(1)
    l2_hints.evict_first(True, PDL)  # the tiles that share a weight run together
    first, col = tl.program_id(0) % row_tiles * ROW_BOXES, tl.program_id(0) // row_tiles * COLUMNS
    descs, cols = (w_desc,), (col,)  # type: tuple[tl.tensor_descriptor, ...], tuple[tl.tensor, ...]
    if second_w_desc is not None:
        descs, cols = descs + (second_w_desc,), cols + (col + w_desc.block_shape[1],)
    starts, accs = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
    for i in tl.static_range(ROW_BOXES):
        starts += (tl.maximum(tl.minimum((first + i) * ROWS, T - ROWS), 0),)
        for j in tl.static_range(len(descs)):
            accs += (_zeros(descs[j], ROWS, SWAP_AB),)
    for k in range(split * depth, tl.minimum(split * depth + depth, K), BLOCK_K):
        ws, sums = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
        for j in tl.static_range(len(descs)):
            ws += (descs[j].load([0, cols[j], k]).reshape(descs[j].block_shape[1], BLOCK_K),)
        for i in tl.static_range(ROW_BOXES):
            x = x_desc.load(ragged_at(starts[i], T, k)).reshape(ROWS, BLOCK_K)
            for j in tl.static_range(len(descs)):
                acc = accs[i * len(descs) + j]
                sums += (tl.dot(ws[j], x.T, acc) if SWAP_AB else tl.dot(x, ws[j].T, acc),)
        accs = sums
    for i in tl.static_range(ROW_BOXES):
        m = starts[i] + tl.arange(0, ROWS)[:, None]
        rows = base.ptr + (split * T + m).to(tl.int64) * base.stride_row
        own = (m >= (first + i) * ROWS) & (m < T)
        for j in tl.static_range(len(descs)):
            acc = accs[i * len(descs) + j].T if SWAP_AB else accs[i * len(descs) + j]
            n = (cols[j] + tl.arange(0, acc.shape[1])).to(tl.int64)[None, :]
            if bias is not None:
                acc += tl.load(bias.ptr + n * bias.stride, (n < N) & (split == 0), 0.0)
            tl.store(rows + n * base.stride_col, acc.to(base.ptr.dtype.element_ty), own & (n < N))


@triton.jit
def sum_base(
    y: Matrix,
    base_ptr: tl.tensor,
    N: tl.tensor,
    splits: tl.tensor,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (column tiles, rows). It lets `expand` start at once, to load B meanwhile."""
    pdl_launch_dependents(PDL)
    row, n = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        at = (split * tl.num_programs(1) + row) * N + n
        total += tl.load(base_ptr + at, (n < N) & (split < splits), 0.0)
    outs = y.ptr + row * y.stride_row + n.to(tl.int64) * y.stride_col
    tl.store(outs, total.to(y.ptr.dtype.element_ty), n < N)
