"""Which tile a CTA runs next.

Tiles are numbered, and a CTA starts with its own number as its `ticket`. On a static schedule it
then adds the number of CTAs. On a dynamic one it draws from a counter in memory. A static
schedule needs no packing launch, but it balances unequal tiles badly.

At full speed, long or deep tiles ask for more than L2 can deliver. L2 merges equal requests that
neighbouring SMs make at the same time, which saves 40% of them on Mixtral's down projection on an
H100. So such tiles run in lockstep: on a static schedule, and only once the kernel before has left
the GPU, since consecutive CTAs land on neighbouring SMs only if it is idle. With a table, a barrier
also starts each wave together. Experts and LoRA get that barrier for MANY_WAVES of deep tiles.
"""

from typing import Any, NamedTuple

from segment_gemm.kernels.common import packing
from segment_gemm.kernels.common.segments import Problems, scan, scan_start, swizzle_tile
from segment_gemm.runtime.gluon_compat import gl, gluon
from segment_gemm.scheduler import menus

from .work import HALF, ROWS, TALL, WIDE, Schedule

MANY_WAVES = gl.constexpr(menus.MANY_WAVES)
MAX_POLLS = gl.constexpr(200)  # about as long as the deepest tile


class Tickets(NamedTuple):
    """The first `whole` tickets are whole tiles. Each later tile is cut into 2**shift tickets."""

    col_tiles: Any
    tiles: Any
    whole: Any
    split: Any  # how many tiles are cut
    shift: Any


class Assignment(NamedTuple):
    """The part of the result that one ticket stands for. It may be empty."""

    row: Any
    end: Any  # of its segment
    col: Any
    weight: Any
    wide: Any
    tall: Any
    alone: Any  # no other tile reads its weights
    code: Any  # `col`, with the flags WIDE and TALL


@gluon.jit
def count_tickets(
    schedule: Schedule, SCALED: gl.constexpr, SCAN_WIDTH: gl.constexpr, LAYOUT: gl.constexpr
) -> Any:
    """The `Tickets`, and the scanned `Problems` if there is no table."""
    COLUMNS: gl.constexpr = 2 * HALF if LAYOUT == "plain" else HALF
    col_tiles, ctas = (schedule.N + COLUMNS - 1) // COLUMNS, gl.num_programs(0)
    if SCAN_WIDTH:
        lanes = gl.arange(0, SCAN_WIDTH, gl.BlockedLayout([SCAN_WIDTH // 32], [32], [1], [0]))
        problems, carry = scan(schedule.tiles, lanes, scan_start(), 2 * ROWS)
        tiles = carry.tiles * col_tiles
    elif schedule.dense is not None:
        problems, tiles = (), (schedule.dense.rows + 2 * ROWS - 1) // (2 * ROWS) * col_tiles
    else:
        problems, tiles = (), gl.load(schedule.tiles) * col_tiles
    # Half a tile takes about 0.6 of the time, so the last wave is cut only if it then still fits.
    # On a dynamic schedule a half that lies past N costs nothing, as its CTA draws another ticket.
    dynamic = (SCAN_WIDTH == 0) & (schedule.lockstep == 0)
    halves = gl.where(dynamic, (schedule.N + HALF - 1) // HALF, 2 * col_tiles)
    rest = tiles % ctas
    if schedule.dense is not None:
        rest = gl.minimum((tiles + schedule.dense.late) % ctas, tiles)
    split = gl.where((LAYOUT == "plain") & (rest * halves <= ctas * col_tiles), rest, 0)
    whole, shift = tiles - split, gl.where((not SCALED) & (split <= ctas // 4), 2, 1)
    return Tickets(col_tiles, tiles, whole, split, shift), problems


@gluon.jit
def owner(p: Problems, row_tile: gl.tensor) -> Any:
    """As `segments.owner`, but by plain sums.

    After a sum ptxas knows that the lanes agree. It then keeps the loop of loads on the uniform
    datapath, where it is a third faster.
    """
    hit = ((p.first <= row_tile) & (row_tile < p.last)).to(gl.int32)
    return gl.sum(p.start * hit), gl.sum(p.end * hit), gl.sum(p.weight * hit), gl.sum(p.first * hit)


@gluon.jit
def assignment(
    schedule: Schedule,
    tickets: Tickets,
    problems: Problems,
    ticket: gl.tensor,
    SCAN_WIDTH: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> Assignment:
    COLUMNS: gl.constexpr = 2 * HALF if LAYOUT == "plain" else HALF
    late = gl.maximum(ticket - tickets.whole, 0)
    tile = ticket - late + (late >> tickets.shift)
    quarter = (ticket >= tickets.whole) & (tickets.shift == 2)
    if SCAN_WIDTH:
        start, end, weight, first = owner(problems, tile // tickets.col_tiles)
    elif schedule.dense is not None:
        start, end, weight, first = 0 * tile, schedule.dense.rows, 0 * tile, 0 * tile
    else:
        start, end, weight, first = packing.coordinates_of(
            schedule.tiles, tile // tickets.col_tiles
        )
    row, col = swizzle_tile(tile, first, end - start, tickets.col_tiles, 2 * ROWS)
    row += start + gl.where(quarter, late // 2 % 2 * ROWS, 0)
    col = col * COLUMNS + late % 2 * HALF
    wide = (ticket < tickets.whole) & ((schedule.N - col > HALF) | (LAYOUT != "plain"))
    tall, alone = (end - row > schedule.short) & (quarter == 0), end - start <= 2 * ROWS
    code = col + wide.to(gl.int32) * WIDE + tall.to(gl.int32) * TALL
    return Assignment(row, end, col, weight, wide, tall, alone, code)


@gluon.jit
def has_wave_barrier(schedule: Schedule, tickets: Tickets) -> gl.tensor:
    many_deep = (schedule.short == 0) & (tickets.tiles >= MANY_WAVES * gl.num_programs(0))
    return (schedule.lockstep != 0) | many_deep


@gluon.jit
def _wave_barrier(counter: gl.tensor, ticket: gl.tensor, drawn: gl.tensor) -> gl.tensor:
    """Waits for most of a wave to be drawn: deep tiles share L2 only if they start together.

    Returns False if it gives up, as it does when other work holds some of the SMs.
    """
    ctas = gl.num_programs(0)
    seen, needed, polls = drawn + 1, ticket // ctas * ctas - ctas // 8, 0
    while (seen < needed) & (polls < MAX_POLLS):
        seen, polls = gl.load(counter, volatile=True), polls + 1
    return seen >= needed


@gluon.jit
def next_ticket(
    schedule: Schedule,
    tickets: Tickets,
    ticket: gl.tensor,
    waits: gl.tensor,
    SCAN_WIDTH: gl.constexpr,
) -> Any:
    """The ticket after `ticket`, and whether the CTA still `waits` at the start of each wave."""
    ctas = gl.num_programs(0)
    if SCAN_WIDTH:
        ticket += ctas
    else:
        counter = schedule.tiles + 1 if schedule.dense is None else schedule.dense.counter
        drawn = gl.atomic_add(counter, 1, sem="relaxed")
        ticket = ctas + gl.where(schedule.lockstep != 0, ticket, drawn)
        if waits & (ticket < tickets.whole):
            waits = _wave_barrier(counter, ticket, drawn)
    return ticket, waits
