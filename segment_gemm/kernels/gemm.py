"""Turns a segment GEMM into launches: describes it to the scheduler and follows its choice."""

import triton

from .. import kernels
from ..scheduler import gemm as scheduler
from ..scheduler.tiles import Tile
from . import packing, sm80, sm90, tma
from .operands import Operand
from .program import Program
from .segments import describe, most_row_tiles


def problem_of(out: Operand, x: Operand, w: Operand, segments: int) -> scheduler.Problem:
    """`w` is indexed [weight, N, K]."""
    no_load = tma.why_not("x", x) or tma.why_not("weights", w.as_stored())
    (_, n, k), no_store = w.shape, tma.why_not_stored("out", out)
    return scheduler.Problem(out.shape[0], segments, n, k, x.dtype.itemsize, no_load, no_store)


def grid_of(program: Program, tile: Tile, row_tiles: int, n: int) -> int:
    blocks = row_tiles * triton.cdiv(n, tile.n)
    return min(blocks, tile.per_sm * program.device.sms or blocks)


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
    problem = problem_of(out, x, w, count)
    tile = tile or scheduler.choose(problem, program.device, path).tile
    assert tile is not None
    segments = describe(offsets, form, count, problem.rows, indices, w.shape[0], fill)
    blocks = grid_of(program, tile, most_row_tiles(problem.rows, count, tile.m), problem.n)
    if not blocks:
        return
    if tile.kernel == "pointer":
        sm80.launch(program, out, x, w, segments, tile, blocks)
        return
    tiles = segments if tile.inline else packing.pack(program, segments, tile.m)
    if tile.kernel == "tma":
        sm90.launch(program, out, x, w, tiles, tile, blocks)
    else:  # Gluon is imported only on releases that are known to compile it
        kernels.sm90_specialized.launch(program, out, x, w, tiles, tile)
