"""Each token's slot under a pool's selection, for a graph that must read it when it is replayed."""

import triton
import triton.language as tl

from segment_gemm.kernels.common.intrinsics import pdl_wait_and_launch
from segment_gemm.runtime import calls
from segment_gemm.runtime.operands import Operand
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler.tiles import ceil_div

BLOCK = 512


@triton.jit
def select_slots(
    out_ptr: tl.tensor,
    table_ptr: tl.tensor,
    entries: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait_and_launch(PDL)
    token, names = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.load(table_ptr)
    shared_out = (names > 0) & (rows % tl.maximum(names, 1) == 0)
    at = 1 + token // (tokens // tl.where(shared_out, names, rows))
    tl.store(out_ptr + token, tl.load(table_ptr + at, at < entries, -1), token < tokens)


def token_slots(program: Program, call: calls.TokenSlots[Operand]) -> None:
    (tokens,), (entries,) = call.out.shape, call.table.shape
    grid = (ceil_div(tokens, BLOCK),)
    program.launch(
        select_slots, grid, call.out, call.table, entries, tokens, call.rows, BLOCK=BLOCK
    )
