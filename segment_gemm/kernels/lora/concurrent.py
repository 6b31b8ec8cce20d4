"""A linear layer with LoRA for a few rows: shrink and the base GEMM share one launch."""

import triton
import triton.language as tl

from segment_gemm.kernels.common.intrinsics import (
    pdl_launch_dependents,
    pdl_wait,
    pdl_wait_and_launch,
)
from segment_gemm.kernels.common.mainloop import tma_product
from segment_gemm.runtime import l2_hints
from segment_gemm.runtime.operands import Matrix, Vector

from .shrink import Shrink, shrink_cta


@triton.jit
def products(
    x_desc: tl.tensor_descriptor,
    w_desc: tl.tensor_descriptor,
    base: Matrix,
    bias: Vector,
    N: tl.tensor,
    depth: tl.tensor,
    work: Shrink,
    grid: tl.tuple,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP_AB: tl.constexpr,
    K_SLICES: tl.constexpr,
    GRAIN: tl.constexpr,
    ALIGNED: tl.constexpr,
    PRECISION: tl.constexpr,
    BASE_SWAP_AB: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The first CTAs are shrink's `grid`. Each split of K, `depth` long, has T rows of `base`."""
    ROWS: tl.constexpr = x_desc.block_shape[2]
    COLUMNS: tl.constexpr = w_desc.block_shape[1]
    pdl_wait_and_launch(PDL)
    l2_hints.evict_first(1, PDL)
    cta = tl.program_id(0)
    columns, splits, tiles = grid
    if cta < columns * splits * tiles:
        mine = cta % columns, cta // columns % splits, cta // columns // splits
        shrink_cta(
            work,
            mine,
            columns,
            tiles,
            BLOCK_M,
            BLOCK_N,
            BLOCK_K,
            SWAP_AB,
            K_SLICES,
            GRAIN,
            ALIGNED,
            PRECISION,
        )
    else:
        cta, across = cta - columns * splits * tiles, tl.cdiv(N, COLUMNS)
        split, col = cta // across, cta % across * COLUMNS
        end = tl.minimum(split * depth + depth, work.K)
        acc = tma_product(
            x_desc, 0, work.T, w_desc, 0, col, end, True, BASE_SWAP_AB, start=split * depth
        )
        m, n = tl.arange(0, ROWS)[:, None], col + tl.arange(0, COLUMNS)
        if bias is not None:
            acc += tl.load(bias.ptr + n.to(tl.int64) * bias.stride, (n < N) & (split == 0), 0.0)[
                None, :
            ]
        outs = base.ptr + (split * work.T + m).to(tl.int64) * base.stride_row
        outs += n.to(tl.int64) * base.stride_col
        tl.store(outs, acc.to(base.ptr.dtype.element_ty), (m < work.T) & (n < N))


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
