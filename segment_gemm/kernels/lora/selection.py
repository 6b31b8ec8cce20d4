"""Each token's slot and strength under a pool's selection, which a graph reads when replayed."""

import triton
import triton.language as tl

from segment_gemm.kernels.common.intrinsics import pdl_wait_and_launch
from segment_gemm.runtime import calls
from segment_gemm.runtime.operands import Operand
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler.lora import MAX_NAMES
from segment_gemm.scheduler.tiles import ceil_div

BLOCK = 512
NAN_BITS = tl.constexpr(0x7FC00000)
SEARCH_STEPS, FIRST_STEP = tl.constexpr(MAX_NAMES.bit_length()), tl.constexpr(MAX_NAMES)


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
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    names = tl.minimum(tl.load(table_ptr), entries - 1)
    has_lengths = tl.load(table_ptr + 1) == 1
    too_few = tokens < tl.load(table_ptr + 3 * names + 2, has_lengths, 0)
    if has_lengths:  # search for the number of names that end by this token
        name, step = 0 * token, FIRST_STEP + 0 * names
        for _ in range(SEARCH_STEPS):
            trial, step = name + step, step // 2
            end = tl.load(table_ptr + 3 * trial + 2, trial <= names, tokens)
            name = tl.where(end <= token, trial, name)
    else:
        shared_out = (names > 0) & (rows % tl.maximum(names, 1) == 0)
        name = token // (tokens // tl.where(shared_out, names, rows))
    outs, entry = out_ptr + 2 * token.to(tl.int64), table_ptr + 3 * (1 + name.to(tl.int64))
    tl.store(outs, tl.load(entry, name < names, -1), token < tokens)
    strength = tl.load(entry + 1, name < names, 0)
    tl.store(outs + 1, tl.where(too_few, NAN_BITS, strength), token < tokens)


def token_slots(program: Program, call: calls.TokenSlots[Operand]) -> None:
    tokens, entries = call.out.shape[0], call.table.shape[0]
    grid = (ceil_div(tokens, BLOCK),)
    program.launch(
        select_slots, grid, call.out, call.table, entries, tokens, call.rows, BLOCK=BLOCK
    )
