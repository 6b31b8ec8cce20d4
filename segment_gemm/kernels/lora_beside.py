"""A linear layer with LoRA for a few rows: shrink runs beside the base GEMM, in one launch."""

import triton
import triton.language as tl

from . import streaming
from .common import depend, start_next_kernel, wait_for_earlier_kernels
from .lora_shrink import Shrink, shrink_block
from .mainloop import tma_product
from .operands import Matrix


@triton.jit
def products(
    x_desc: tl.tensor_descriptor,
    w_desc: tl.tensor_descriptor,
    base: Matrix,
    bias: tl.tuple,
    N: tl.tensor,
    depth: tl.tensor,
    work: Shrink,
    grid: tl.tuple,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP: tl.constexpr,
    SLICES: tl.constexpr,
    GRAIN: tl.constexpr,
    ALIGNED: tl.constexpr,
    PRECISION: tl.constexpr,
    BASE_SWAP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The first blocks are shrink's `grid`. Each `depth` of K has its own T rows of `base`."""
    ROWS: tl.constexpr = x_desc.block_shape[2]
    COLUMNS: tl.constexpr = w_desc.block_shape[1]
    depend(PDL)
    streaming.read_once(1, PDL)
    block = tl.program_id(0)
    columns, parts, tiles = grid
    if block < columns * parts * tiles:
        mine = block % columns, block // columns % parts, block // columns // parts
        shrink_block(
            work,
            mine,
            columns,
            tiles,
            BLOCK_M,
            BLOCK_N,
            BLOCK_K,
            SWAP,
            SLICES,
            GRAIN,
            ALIGNED,
            PRECISION,
        )
    else:
        block, across = block - columns * parts * tiles, tl.cdiv(N, COLUMNS)
        part, col = block // across, block % across * COLUMNS
        end = tl.minimum(part * depth + depth, work.K)
        acc = tma_product(
            x_desc, 0, work.T, w_desc, 0, col, end, True, BASE_SWAP, start=part * depth
        )
        m, n = tl.arange(0, ROWS)[:, None], col + tl.arange(0, COLUMNS)
        if bias is not None:
            acc += tl.load(bias[0] + n.to(tl.int64) * bias[1], (n < N) & (part == 0), 0.0)[None, :]
        outs = base.ptr + (part * work.T + m).to(tl.int64) * base.stride_row
        outs += n.to(tl.int64) * base.stride_col
        tl.store(outs, acc.to(base.ptr.dtype.element_ty), (m < work.T) & (n < N))


@triton.jit
def sum_base(
    y: Matrix,
    base_ptr: tl.tensor,
    N: tl.tensor,
    parts: tl.tensor,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (column tiles, rows). It lets `expand` start at once, to load B meanwhile."""
    start_next_kernel(PDL)
    row, n = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wait_for_earlier_kernels(PDL)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        at = (part * tl.num_programs(1) + row) * N + n
        total += tl.load(base_ptr + at, (n < N) & (part < parts), 0.0)
    outs = y.ptr + row * y.stride_row + n.to(tl.int64) * y.stride_col
    tl.store(outs, total.to(y.ptr.dtype.element_ty), n < N)
