"""The base GEMM of a linear layer in its concurrent form, where shrink runs at the same time."""

import torch
import triton
import triton.language as tl

from segment_gemm.kernels.common import pointers, tma
from segment_gemm.kernels.common.intrinsics import pdl_wait_and_launch
from segment_gemm.kernels.common.tma import ragged_at
from segment_gemm.runtime import calls, l2_hints
from segment_gemm.runtime.operands import Hint, Matrix, Operand, Vector, matrix
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler.concurrent import Base
from segment_gemm.scheduler.tiles import ceil_div


@triton.jit
def _zeros(w_desc: tl.tensor_descriptor, x_desc: tl.tensor_descriptor) -> tl.tensor:
    WIDTH: tl.constexpr = w_desc.block_shape[1]
    HEIGHT: tl.constexpr = x_desc.block_shape[2]
    return tl.zeros((WIDTH, HEIGHT), tl.float32)


@triton.jit
def base_product(
    x_desc: tl.tensor_descriptor,
    second_x_desc: tl.tensor_descriptor,
    w_desc: tl.tensor_descriptor,
    second_w_desc: tl.tensor_descriptor,
    base: Matrix,
    bias: Vector,
    T: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    depth: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (tiles, splits). Each split of K, `depth` long, has T rows of `base`.

    The weight takes the tensor cores' 64-row side, so that a tile need not have a multiple of 64
    ROWS. A box's sides are powers of two, so those are one or two boxes of x, and the COLUMNS one
    or two of the weight. TMA is several times slower on rows past the end than on real ones, so a
    box that would have such rows starts earlier, and repeats some.

    The result is marked to stay in L2, or B would push it out before expand has added to it.
    """
    BLOCK_K: tl.constexpr = w_desc.block_shape[2]
    pdl_wait_and_launch(PDL)
    x_descs, w_descs = (x_desc,), (w_desc,)  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
    if second_x_desc is not None:
        x_descs += (second_x_desc,)
    if second_w_desc is not None:
        w_descs += (second_w_desc,)
    row_tiles, split = tl.cdiv(T, ROWS), tl.program_id(1)
    l2_hints.evict_first(True, PDL)  # the tiles that share a weight run together
    row, col = tl.program_id(0) % row_tiles * ROWS, tl.program_id(0) // row_tiles * COLUMNS
    cols = col, col + w_desc.block_shape[1]
    firsts, starts, accs = (), (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...], tuple[tl.tensor, ...]
    for i in tl.static_range(len(x_descs)):
        firsts += (row,)
        starts += (tl.maximum(tl.minimum(row, T - x_descs[i].block_shape[2]), 0),)
        row += x_descs[i].block_shape[2]
        for j in tl.static_range(len(w_descs)):
            accs += (_zeros(w_descs[j], x_descs[i]),)
    for k in range(split * depth, tl.minimum(split * depth + depth, K), BLOCK_K):
        ws, sums = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
        for j in tl.static_range(len(w_descs)):
            ws += (w_descs[j].load([0, cols[j], k]).reshape(w_descs[j].block_shape[1], BLOCK_K),)
        xs = ()  # type: tuple[tl.tensor, ...]
        for i in tl.static_range(len(x_descs)):
            x = x_descs[i].load(ragged_at(starts[i], T, k))
            xs += (x.reshape(x_descs[i].block_shape[2], BLOCK_K),)
        for i in tl.static_range(len(x_descs)):
            for j in tl.static_range(len(w_descs)):
                sums += (tl.dot(ws[j], xs[i].T, accs[i * len(w_descs) + j]),)
        accs = sums
    for i in tl.static_range(len(x_descs)):
        m = starts[i] + tl.arange(0, x_descs[i].block_shape[2])[:, None]
        rows = base.ptr + (split * T + m).to(tl.int64) * base.stride_row
        for j in tl.static_range(len(w_descs)):
            acc = accs[i * len(w_descs) + j].T
            n = (cols[j] + tl.arange(0, acc.shape[1])).to(tl.int64)[None, :]
            if bias is not None:
                acc += tl.load(bias.ptr + n * bias.stride, (n < N) & (split == 0), 0.0)
            own = (m >= firsts[i]) & (m < T) & (n < N)
            tl.store(
                rows + n * base.stride_col,
                acc.to(base.ptr.dtype.element_ty),
                own,
                eviction_policy="evict_last",
            )


def launch(program: Program, call: calls.LoraLinear[Operand], choice: Base, early: bool) -> Operand:
    """Returns what it writes: the partial sums, if K is split."""
    tile, (rows, k), n = choice.tile, call.x.shape, call.out.shape[1]
    weight = pointers.as_bank([call.weight.values])
    base = (
        program.scratch(torch.float32, choice.splits * rows, n) if choice.splits > 1 else call.out
    )
    program.launch(
        base_product,
        (ceil_div(rows, tile.m) * ceil_div(n, tile.n), choice.splits),
        *(tma.ragged(call.x, height, tile.k) if height else None for height in choice.heights),
        *(tma.weights(weight, width, tile.k) if width else None for width in choice.widths),
        matrix(base),
        Vector(call.bias, Hint(call.bias.strides[0])) if call.bias else None,
        rows,
        Hint(n),
        k,
        ceil_div(k, choice.splits * tile.k) * tile.k,
        ROWS=tile.m,
        COLUMNS=tile.n,
        warps=tile.warps,
        stages=tile.stages,
        registers=choice.registers,
        early=early,
    )
    return base
