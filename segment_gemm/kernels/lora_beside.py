"""A linear layer with LoRA for a few rows: shrink runs beside the base GEMM, in one launch.

Both write partial sums along K, and a second kernel adds them up and expands each row.
"""

import triton
import triton.language as tl

from . import streaming
from .common import depend, start_next_kernel, wait_for_earlier_kernels
from .lora_expand import Low, load_ranked, pick, slice_of, summed, trimmed
from .lora_shrink import Ranks, Shrink, rank_of, shrink_block
from .mainloop import tma_product
from .operands import Matrix


@triton.jit
def products(
    x_desc: tl.tensor_descriptor,
    w_desc: tl.tensor_descriptor,
    base_ptr: tl.tensor,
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
    """The first blocks are shrink's `grid`. The others write base[part, row], `depth` of K each."""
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
        outs = base_ptr + (part * work.T + m).to(tl.int64) * N + n
        tl.store(outs, acc, (m < work.T) & (n < N))


@triton.jit
def finish(
    y: Matrix,
    base: tl.tuple,
    bias: tl.tuple,
    h: Low,
    b: tl.tuple,
    widths: tl.tuple,
    affine: tl.tuple,
    slots_ptr: tl.tensor,
    ranks: Ranks,
    scales: Matrix,
    R: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
    PARTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (rows, column tiles). It reads B before it waits for `products`."""
    RANKED: tl.constexpr = ranks is not None
    start_next_kernel(PDL)
    row = tl.program_id(0).to(tl.int64)
    span, piece, offset, width = slice_of(widths, tl.program_id(1), BLOCK_N)
    n, r = span * BLOCK_N + tl.arange(0, BLOCK_N).to(tl.int64), tl.arange(0, BLOCK_R)[None, :]
    inside, slot = n < width, tl.load(slots_ptr + row).to(tl.int64)
    rank, scale = tl.where(slot >= 0, rank_of(ranks, piece, slot, R), 0), 1.0
    b_base, stride_slot, stride_n, stride_r = pick(b, piece)
    b_rows, adapted = b_base + slot * stride_slot + n[:, None] * stride_n, inside & (rank > 0)
    w = load_ranked(b_rows + r.to(tl.int64) * stride_r, adapted[:, None], r, rank, R, RANKED)
    if scales is not None:
        scale = tl.load(
            scales.ptr + piece * scales.stride_row + slot * scales.stride_col, rank > 0, 0.0
        )
    total = tl.zeros((BLOCK_N,), tl.float32)
    if bias is not None:
        total += tl.load(bias[0] + (offset + n) * bias[1], inside)
    wait_for_earlier_kernels(PDL)

    base_ptr, N, parts = base
    for part in tl.static_range(PARTS):
        at = (part * tl.num_programs(0) + row) * N + offset + n
        total += tl.load(base_ptr + at, inside & (part < parts), 0.0)
    h_row = h.ptr + tl.cast(piece, tl.int64) * h.stride_slice + row * h.stride_row
    terms = trimmed(w, r, rank, RANKED) * summed(h, h_row, rank > 0, r, rank, R, RANKED, PARTS)
    for done in range(BLOCK_R, rank, BLOCK_R):
        more = r + done
        w = load_ranked(
            b_rows + more.to(tl.int64) * stride_r, adapted[:, None], more, rank, R, RANKED
        )
        terms += trimmed(w, more, rank, RANKED) * summed(
            h, h_row, rank > 0, more, rank, R, RANKED, PARTS
        )
    total += tl.sum(terms, 1) * scale
    if affine is not None:
        gains, stride_pair, stride_term, stride_col = pick(affine, piece)
        gains += slot * stride_pair + n * stride_col
        total = total * tl.load(gains, adapted, 1.0) + tl.load(gains + stride_term, adapted, 0.0)
    outs = y.ptr + row * y.stride_row + (offset + n) * y.stride_col
    tl.store(outs, total.to(y.ptr.dtype.element_ty), inside)
