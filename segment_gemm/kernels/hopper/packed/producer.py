"""The warps that claim tiles, and load their words, scales and rows."""

from typing import Any, NamedTuple

from segment_gemm.kernels.common import packing, tma
from segment_gemm.kernels.common.segments import swizzle_tile
from segment_gemm.kernels.hopper import pipeline
from segment_gemm.runtime import l2_hints
from segment_gemm.runtime.gluon_compat import (
    copies_arrive,
    copy_async,
    gl,
    gluon,
    hopper,
    mbarrier,
    reinterpret,
    tma_load,
)

from .work import BLOCK, STEP, PackedShared, PackedWork, Place, columns_of


class Sources(NamedTuple):
    """Some rows of x, one step deep."""

    ptr: Any
    offsets: Any  # in 32 bits, which leaves registers for all of a step's addresses
    k: Any
    live: Any


@gluon.jit
def _sources(work: PackedWork, row: gl.tensor, end: gl.tensor, ROWS: gl.constexpr) -> Sources:
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    k = gl.arange(0, STEP, gl.SliceLayout(0, layout))[None, :]
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    ptr, live = work.x.ptr, row + rows < end
    if work.x.order is None:
        ptr += row.to(gl.int64) * work.x.stride_row
    else:
        rows = gl.load(work.x.order + row + rows, live, 0) // work.x.share
    return Sources(ptr, rows * work.x.stride_row + k, k, live)


@gluon.jit
def _copy_rows(
    box: gl.shared_memory_descriptor, x: Sources, depth: gl.tensor, K: gl.tensor
) -> None:
    if depth + STEP <= K:  # this mask then stays in predicates from step to step
        copy_async(box, x.ptr + (x.offsets + depth), x.live)
    else:
        copy_async(box, x.ptr + (x.offsets + depth), x.live & (x.k < K - depth))


@gluon.jit
def _load_fp8_rows(
    x_desc: hopper.tma.tensor_descriptor,
    shared: PackedShared,
    tile: Place,
    slot: gl.tensor,
    depth: gl.tensor,
) -> None:
    shape: gl.constexpr = [shared.x.shape[0]] + x_desc.block_type.shape
    box = reinterpret(shared.x, x_desc.dtype, shape, x_desc.layout).index(slot)
    tma_load(x_desc, tma.ragged_at(tile.row, tile.end, depth), shared.stages.full.index(slot), box)


@gluon.jit
def _scale_rows(work: PackedWork, col: gl.tensor, i: gl.tensor, LAYOUT: gl.constexpr) -> Any:
    """For entries `i` of a stage's scales: the word, the row of the weight, and if it exists."""
    word, block = i // (4 * BLOCK), i // BLOCK % 4
    if LAYOUT == "plain":
        n = col + i % (4 * BLOCK)
        return word, n, n < work.N
    else:
        n, partner = col + block // 2 * BLOCK + i % BLOCK, block % 2
        return word, n + partner * work.N if LAYOUT == "halves" else 2 * n + partner, n < work.N


@gluon.jit
def _load_tile(
    words_desc: hopper.tma.tensor_descriptor,
    x_desc: hopper.tma.tensor_descriptor,
    work: PackedWork,
    shared: PackedShared,
    tile: Place,
    halves: gl.tuple,
    step: gl.tensor,
    ENCODING: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    HALF: gl.constexpr = shared.x.shape[1] // 2
    FP8: gl.constexpr = shared.x.dtype.is_fp8()
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    steps, i = (work.K + STEP - 1) // STEP, gl.arange(0, shared.scales.shape[1], layout)
    words, w_rows, live = _scale_rows(work, tile.col, i, LAYOUT)
    scales = work.scales.ptr + tile.weight.to(gl.int64) * work.scales.stride_weight
    fields = scales + w_rows + (1 + words) * work.scales.stride_k
    _, w_rows, own = _scale_rows(work, tile.col, gl.arange(0, 4 * BLOCK, layout), LAYOUT)
    for s in range(steps):
        slot = pipeline.when_empty(shared.stages, step + s)
        full, matrix = shared.stages.full.index(slot), tile.weight * steps + s
        mbarrier.expect(full, 4 * BLOCK * STEP // 2 + (2 * HALF * STEP if FP8 else 0))
        at = [matrix * words_desc.block_type.shape[0], tile.col, 0]
        tma_load(words_desc, at, full, shared.words.index(slot))
        ahead = gl.cast(s * ENCODING.step_bits // 32, gl.int64) * work.scales.stride_k
        copy_async(shared.scales.index(slot), fields + ahead, live)
        if s == steps - 1:
            copy_async(shared.multipliers.index(slot), scales + w_rows, own)
            if FP8:
                m = tile.row + gl.arange(0, 2 * HALF, layout)
                copy_async(shared.x_scales.index(slot), work.x_scales + m, m < tile.end)
        if FP8:
            _load_fp8_rows(x_desc, shared, tile, slot, s * STEP)
        else:
            _copy_rows(shared.x.index(slot).slice(0, HALF), halves[0], s * STEP, work.K)
            if tile.row + HALF < tile.end:  # otherwise no product is wide enough to read them
                _copy_rows(shared.x.index(slot).slice(HALF, HALF), halves[1], s * STEP, work.K)
        copies_arrive(full, increment_count=False)


@gluon.jit
def produce(
    words_desc: hopper.tma.tensor_descriptor,
    x_desc: hopper.tma.tensor_descriptor,
    work: PackedWork,
    shared: PackedShared,
    ENCODING: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    HEIGHT: gl.constexpr = shared.x.shape[1]
    spans = (work.N + work.span - 1) // work.span
    turn, step, ticket, tickets = 0, 0, gl.program_id(0), gl.load(work.table) * spans
    while ticket < tickets:
        start, end, weight, first = packing.coordinates_of(work.table, ticket // spans)
        row, nth = swizzle_tile(ticket, first, end - start, spans, HEIGHT)
        halves = (
            _sources(work, start + row, end, HEIGHT // 2),
            _sources(work, start + row + HEIGHT // 2, end, HEIGHT // 2),
        )
        l2_hints.evict_first(end - start <= HEIGHT, True)
        last = gl.minimum((nth + 1) * work.span, work.N)
        for col in range(nth * work.span, last, 2 * columns_of(LAYOUT)):
            pipeline.announce(shared, turn, start + row, end, col, weight)
            turn += 1
            if weight >= 0:
                tile = Place(start + row, end, col, weight)
                _load_tile(words_desc, x_desc, work, shared, tile, halves, step, ENCODING, LAYOUT)
                step += (work.K + STEP - 1) // STEP
        ticket = gl.num_programs(0) + gl.atomic_add(work.table + 1, 1, sem="relaxed")
    pipeline.announce(shared, turn, 0, 0, 0, 0)  # a tile that ends at row 0 stops the consumers
