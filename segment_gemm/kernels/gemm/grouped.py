"""Problems of unrelated sizes in separate allocations, in one persistent launch.

The host packs the table, since it knows every size. A CTA builds its own TMA descriptors when
it reaches a problem, and keeps them for all its tiles of that problem. They are only read
through, and a tile has consumed all its loads before the next problem's are built, so no
descriptor is rewritten while in use.
"""

from typing import Any

import triton
import triton.language as tl

from segment_gemm.kernels.common import pointers, tma
from segment_gemm.kernels.common.intrinsics import pdl_wait_and_launch
from segment_gemm.kernels.common.mainloop import pointer_product
from segment_gemm.kernels.common.segments import swizzle_tile
from segment_gemm.runtime import calls
from segment_gemm.runtime.operands import VECTOR, Operand
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler import gemm as scheduler
from segment_gemm.scheduler.tiles import ceil_div

# A row of the table: first tile, kind, M, N, K, addresses of x, w and out, strides of x and w.
FIELDS = tl.constexpr(12)
ANY_STRIDES, N_MAJOR, K_MAJOR = (tl.constexpr(kind) for kind in range(3))
SEARCH = tl.constexpr(512)
_VECTOR = tl.constexpr(VECTOR)


@triton.jit
def _whole_vectors(size: tl.tensor) -> tl.tensor:
    return size // _VECTOR * _VECTOR


@triton.jit
def _described_product(
    x_desc: tl.tensor_descriptor,
    row: tl.tensor,
    w_desc: tl.tensor_descriptor,
    col: tl.tensor,
    K: tl.tensor,
    K_LAST: tl.constexpr,
    SWAP_AB: tl.constexpr,
) -> tl.tensor:
    M: tl.constexpr = x_desc.block_shape[0]
    N: tl.constexpr = w_desc.block_shape[0 if K_LAST else 1]
    acc = tl.zeros((N, M) if SWAP_AB else (M, N), tl.float32)
    for k in range(0, K, x_desc.block_shape[1]):
        a, b = x_desc.load([row, k]), w_desc.load([col, k]) if K_LAST else w_desc.load([k, col]).T
        acc = tl.dot(b, a.T, acc) if SWAP_AB else tl.dot(a, b.T, acc)
    return acc.T if SWAP_AB else acc


@triton.jit
def _run_problem(
    entry: tl.tensor,
    tile: tl.tensor,
    like: tl.tensor,
    KIND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """This CTA's tiles of one problem, from `tile` on. Returns its first tile after them."""
    SWAP_AB: tl.constexpr = BLOCK_M < 64 and KIND != ANY_STRIDES
    # Loads of single elements take many registers, so such a tile is done in small parts.
    ROWS: tl.constexpr = 32 if KIND == ANY_STRIDES else BLOCK_M
    COLUMNS: tl.constexpr = 64 if KIND == ANY_STRIDES else BLOCK_N
    DEPTH: tl.constexpr = 32 if KIND == ANY_STRIDES else BLOCK_K
    first, M = tl.load(entry).to(tl.int32), tl.load(entry + 2).to(tl.int32)
    N, K = tl.load(entry + 3).to(tl.int32), tl.load(entry + 4).to(tl.int32)
    x, w = tl.load(entry + 5).to(like.dtype), tl.load(entry + 6).to(like.dtype)
    out = tl.load(entry + 7).to(like.dtype)
    x_row, x_k = tl.load(entry + 8), tl.load(entry + 9)
    w_k, w_n = tl.load(entry + 10), tl.load(entry + 11)
    if KIND != ANY_STRIDES:
        x, w, out = tl.multiple_of(x, 16), tl.multiple_of(w, 16), tl.multiple_of(out, 16)
        N, K, x_row = _whole_vectors(N), _whole_vectors(K), _whole_vectors(x_row)
        lead = _whole_vectors(w_n if KIND == K_MAJOR else w_k)
        x_k, w_n, w_k = 1, lead if KIND == K_MAJOR else 1, 1 if KIND == K_MAJOR else lead
        if TMA:
            x_desc = tl.make_tensor_descriptor(x, [M, K], [x_row, 1], [BLOCK_M, BLOCK_K])
            if KIND == K_MAJOR:
                w_desc = tl.make_tensor_descriptor(w, [N, K], [lead, 1], [BLOCK_N, BLOCK_K])
            else:
                w_desc = tl.make_tensor_descriptor(w, [K, N], [lead, 1], [BLOCK_K, BLOCK_N])
    col_tiles = tl.cdiv(N, BLOCK_N)
    while tile < first + tl.cdiv(M, BLOCK_M) * col_tiles:
        row, col = swizzle_tile(tile - first, 0, M, col_tiles, BLOCK_M)
        for part in range(BLOCK_M // ROWS * (BLOCK_N // COLUMNS)):
            top = row + part % (BLOCK_M // ROWS) * ROWS
            left = col * BLOCK_N + part // (BLOCK_M // ROWS) * COLUMNS
            m = (top + tl.arange(0, ROWS)).to(tl.int64)
            n = (left + tl.arange(0, COLUMNS)).to(tl.int64)
            if TMA and KIND != ANY_STRIDES:
                acc = _described_product(x_desc, top, w_desc, left, K, KIND == K_MAJOR, SWAP_AB)
            else:
                xs, ws = x + m * x_row, w + n * w_n
                acc = pointer_product(
                    xs, m < M, x_k, ws, n < N, w_k, K, DEPTH, SWAP_AB, 1, PRECISION
                )
            inside = (m < M)[:, None] & (n < N)
            tl.store(out + m[:, None] * N + n, acc.to(like.dtype.element_ty), inside)
        tile += tl.num_programs(0)
    return tile


@triton.jit
def grouped_gemm(
    table: tl.tensor,
    like: tl.tensor,
    count: tl.tensor,
    total: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    KINDS: tl.constexpr,
    TMA: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """KINDS has a bit for each kind of problem in the table; `like` gives the operands' type."""
    pdl_wait_and_launch(PDL)
    tile = tl.program_id(0)
    while tile < total:
        problem = -1
        for base in range(0, count, SEARCH):
            at = base + tl.arange(0, SEARCH)
            problem += tl.sum(
                (tl.load(table + at * FIELDS, at < count, total) <= tile).to(tl.int32)
            )
        entry = table + problem * FIELDS
        kind = tl.load(entry + 1)
        for KIND in tl.static_range(3):
            if KINDS >> KIND & 1:
                if kind == KIND:
                    tile = _run_problem(
                        entry, tile, like, KIND, BLOCK_M, BLOCK_N, BLOCK_K, TMA, PRECISION
                    )


def _kind(out: Operand, x: Operand, w: Operand) -> int:
    """`w` is [K, N]."""
    whole = out.aligned and all(size % VECTOR == 0 for size in w.shape)
    operands = x, w.as_stored()
    if not whole or any(tma.why_not("", o) or not o.is_vectorizable() for o in operands):
        return int(ANY_STRIDES.value)
    return int((N_MAJOR if w.is_row_major() else K_MAJOR).value)


def launch(program: Program, call: calls.GroupedGemm[Operand]) -> None:
    out, every = call.out, zip(call.xs, call.ws, call.starts(), strict=False)
    problems = [(x, w, start) for x, w, start in every if x.shape[0] and w.shape[1]]
    if not problems:
        return
    rows = sum(x.shape[0] for x, _, _ in problems)
    tile = scheduler.separate(rows, len(problems), call.format, program.device, program.path)
    words: list[Any] = []
    total = kinds = 0
    for x, w, start in problems:
        (m, k), n = x.shape, w.shape[1]
        result = out.narrow(0, start, m * n)
        kind = _kind(result, x, w)
        words += total, kind, m, n, k, x, w, result, *x.strides, *w.strides
        total, kinds = total + ceil_div(m, tile.m) * ceil_div(n, tile.n), kinds | 1 << kind
    program.launch(
        grouped_gemm,
        (min(total, tile.per_sm * program.device.sms),),
        pointers.upload(program, words),
        out,
        len(problems),
        total,
        BLOCK_M=tile.m,
        BLOCK_N=tile.n,
        BLOCK_K=tile.k,
        KINDS=kinds,
        TMA=tile.kernel == "tma",
        PRECISION=program.precision(out.dtype),
        warps=tile.warps,
        stages=tile.stages,
    )
