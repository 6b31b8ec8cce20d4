"""Turns a segment GEMM into launches: describes it to the scheduler and follows its choice."""

import triton

from ..scheduler import gemm as scheduler
from ..scheduler.tiles import Tile
from . import sm80, sm90, tma
from .operands import Operand
from .program import Program
from .segments import describe, most_row_tiles


def is_k_major(w: Operand) -> bool:
    return w.strides[2] <= w.strides[1]


def problem_of(out: Operand, x: Operand, w: Operand, segments: int) -> scheduler.Problem:
    """`w` is indexed [weight, N, K]."""
    stored = w if is_k_major(w) else w.transposed()
    no_load = tma.why_not("x", x) or tma.why_not("weights", stored)
    no_store = tma.why_not("out", out, store=True) or "out is fp32" * (out.dtype.itemsize > 2)
    (rows, k), n = x.shape, w.shape[1]
    return scheduler.Problem(rows, segments, n, k, x.dtype.itemsize, no_load, no_store)


def build(
    program: Program,
    out: Operand,
    x: Operand,
    weights: Operand,
    offsets: Operand,
    indices: Operand | None,
    form: str,
    count: int,
    column_major: bool,
    fill: bool,
    path: str,
    tile: Tile | None = None,
) -> None:
    w = weights if column_major else weights.transposed()
    problem, k_major = problem_of(out, x, w, count), is_k_major(w)
    tile = tile or scheduler.choose(problem, program.device, path).tile
    assert tile is not None
    segments = describe(offsets, form, count, problem.rows, indices, w.shape[0], fill)
    blocks = most_row_tiles(problem.rows, count, tile.m) * triton.cdiv(problem.n, tile.n)
    blocks = min(blocks, tile.per_sm * program.device.sms or blocks)
    args = program, out, x, w, segments, tile, blocks, k_major
    if tile.kernel == "pointer":
        sm80.launch(*args)
    elif tile.kernel == "tma":
        sm90.launch(*args, not problem.no_tma_store)
    else:
        from . import sm90_specialized  # Gluon is imported only on releases known to compile it

        sm90_specialized.launch(*args)
