"""The base GEMM of a linear layer with few rows, which runs while shrink still does."""

import triton
import triton.language as tl

from segment_gemm.kernels.common.intrinsics import pdl_launch_dependents, pdl_wait
from segment_gemm.kernels.common.tma import ragged_at
from segment_gemm.runtime import l2_hints
from segment_gemm.runtime.operands import Matrix, Vector


@triton.jit
def base_product(
    x_desc: tl.tensor_descriptor,
    w_desc: tl.tensor_descriptor,
    base: Matrix,
    bias: Vector,
    T: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    depth: tl.tensor,
    BOXES: tl.constexpr,
    SWAP_AB: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (tiles, splits). Each split of K, `depth` long, has T rows of `base`.

    A tile has BOXES boxes of rows. TMA is several times slower on rows past the end than on real
    ones, so a box that would have such rows starts earlier, and repeats some.
    """
    ROWS: tl.constexpr = x_desc.block_shape[2]
    COLUMNS: tl.constexpr = w_desc.block_shape[1]
    BLOCK_K: tl.constexpr = w_desc.block_shape[2]
    pdl_launch_dependents(PDL)
    row_tiles, split = tl.cdiv(T, BOXES * ROWS), tl.program_id(1)
    l2_hints.evict_first(row_tiles == 1, PDL)
    first, col = tl.program_id(0) % row_tiles * BOXES, tl.program_id(0) // row_tiles * COLUMNS
    starts, accs = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
    for i in tl.static_range(BOXES):
        starts += (tl.maximum(tl.minimum((first + i) * ROWS, T - ROWS), 0),)
        accs += (tl.zeros((COLUMNS, ROWS) if SWAP_AB else (ROWS, COLUMNS), tl.float32),)
    for k in range(split * depth, tl.minimum(split * depth + depth, K), BLOCK_K):
        w, sums = w_desc.load([0, col, k]).reshape(COLUMNS, BLOCK_K), ()  # type: tl.tensor, tuple[tl.tensor, ...]
        for i in tl.static_range(BOXES):
            x = x_desc.load(ragged_at(starts[i], T, k)).reshape(ROWS, BLOCK_K)
            sums += (tl.dot(w, x.T, accs[i]) if SWAP_AB else tl.dot(x, w.T, accs[i]),)
        accs = sums
    n = (col + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    for i in tl.static_range(BOXES):
        acc, m = accs[i].T if SWAP_AB else accs[i], starts[i] + tl.arange(0, ROWS)[:, None]
        if bias is not None:
            acc += tl.load(bias.ptr + n * bias.stride, (n < N) & (split == 0), 0.0)
        outs = base.ptr + (split * T + m).to(tl.int64) * base.stride_row + n * base.stride_col
        own = (m >= (first + i) * ROWS) & (m < T)
        tl.store(outs, acc.to(base.ptr.dtype.element_ty), own & (n < N))
    pdl_wait(PDL)  # so that the kernels after this one also wait for shrink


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
