"""The Gluon kernel's form for groups that divide K: out[group] = a[its rows].T @ b[its rows].

The consumers are those of the segment GEMM, and see the groups' results as one tall matrix. Only
the producer differs. It announces each tile's number of steps where it would announce a weight.
"""

from typing import Any, NamedTuple

from segment_gemm.kernels.common import tma
from segment_gemm.kernels.common.intrinsics import pdl_wait_and_launch
from segment_gemm.kernels.common.segments import swizzle_tile
from segment_gemm.runtime.gluon_compat import gl, gluon, hopper, mbarrier, tma_load
from segment_gemm.runtime.operands import Operand
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler.tiles import Tile

from . import pipeline
from .consumer import consume
from .kernel import LOWER, REGISTERS, UPPER
from .work import BYTES, HALF, ROWS, TALL, WIDE, Finish, Loads, Schedule, Work, depth_of

K_MAJOR, NO_LORA = gl.constexpr(False), gl.constexpr(None)
NO_ACTIVATION, PLAIN = gl.constexpr("none"), gl.constexpr("plain")


class Groups(NamedTuple):
    table: Any  # a row with the counter of tickets, then each group's start and end
    count: Any  # type: ignore[assignment]
    M: Any
    N: Any


@gluon.jit
def _produce(
    a_desc: hopper.tma.tensor_descriptor,
    b_desc: hopper.tma.tensor_descriptor,
    groups: Groups,
    shared: pipeline.Shared,
) -> None:
    DEPTH: gl.constexpr = depth_of(shared.w.dtype)
    row_tiles = (groups.M + 2 * ROWS - 1) // (2 * ROWS)
    col_tiles = (groups.N + 2 * HALF - 1) // (2 * HALF)
    turn, step, ticket = 0, 0, gl.program_id(0)
    while ticket < groups.count * row_tiles * col_tiles:
        group = ticket // (row_tiles * col_tiles)
        start, end = gl.load(groups.table + 2 * group + 2), gl.load(groups.table + 2 * group + 3)
        row, nth = swizzle_tile(ticket, group * row_tiles, groups.M, col_tiles, 2 * ROWS)
        col, top, steps = nth * 2 * HALF, group * groups.M, (end - start + DEPTH - 1) // DEPTH
        depth = gl.where(steps > 0, steps, -1)  # as with no weight, the result is then zero
        pipeline.announce(shared, turn, top + row, top + groups.M, col + WIDE + TALL, depth)
        for k in range(start, end, DEPTH):
            slot = pipeline.when_empty(shared.stages, step)
            full = shared.stages.full.index(slot)
            mbarrier.expect(full, 2 * (ROWS + HALF) * BYTES)
            for i in gl.static_range(2):  # the descriptors give zeros past `end`
                box = 2 * slot + i
                tma_load(a_desc, tma.ragged_at(k, end, row + i * ROWS), full, shared.x.index(box))
                tma_load(b_desc, tma.ragged_at(k, end, col + i * HALF), full, shared.w.index(box))
            step += 1
        turn += 1
        ticket = gl.num_programs(0) + gl.atomic_add(groups.table, 1, sem="relaxed")
    pipeline.announce(shared, turn, 0, 0, 0, 0)  # a tile that ends at row 0 stops the consumers


@gluon.jit
def gluon_ragged_k(
    out_desc: hopper.tma.tensor_descriptor,
    a_desc: hopper.tma.tensor_descriptor,
    b_desc: hopper.tma.tensor_descriptor,
    groups: Groups,
    work: Work,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    shared = pipeline.allocate(a_desc, b_desc, out_desc, STAGES, 1, 2)
    pdl_wait_and_launch(PDL)
    gl.warp_specialize(
        [
            (consume, (out_desc, work, shared, UPPER, K_MAJOR, NO_ACTIVATION, PLAIN, NO_LORA)),
            (consume, (out_desc, work, shared, LOWER, K_MAJOR, NO_ACTIVATION, PLAIN, NO_LORA)),
            (_produce, (a_desc, b_desc, groups, shared)),
        ],
        [4, 1],
        [232, 40],
    )


def launch(
    program: Program, rows: Operand, a: Operand, b: Operand, table: Operand, tile: Tile
) -> None:
    """`rows` is the result as [groups * M, N]."""
    m, n = a.shape[1], b.shape[1]
    schedule = Schedule(tiles=None, dense=None, N=n, K=None, short=None, lockstep=None)
    program.launch(
        gluon_ragged_k,
        (program.device.sms,),
        tma.ragged(rows, ROWS.value, ROWS.value, gluon=True),
        tma.ragged(a, tile.k, ROWS.value, gluon=True),
        tma.ragged(b, tile.k, HALF.value, gluon=True),
        Groups(table, table.shape[0] - 1, m, n),
        Work(schedule, Loads(None, None, None), None, Finish(None, None)),
        STAGES=tile.stages,
        registers=REGISTERS.value,
    )
