"""Turns a segment GEMM into launches: describes it to the scheduler and follows its choice."""

from dataclasses import replace

from segment_gemm.kernels.common import packing, pointers, split_sums, tma
from segment_gemm.kernels.common.product import Product, packed_problem
from segment_gemm.kernels.common.scales import scales_of
from segment_gemm.kernels.common.segments import Segments, describe, max_row_tiles
from segment_gemm.runtime import calls
from segment_gemm.runtime.operands import Operand
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler import gemm as scheduler
from segment_gemm.scheduler import split_k
from segment_gemm.scheduler.menus import GemmProblem
from segment_gemm.scheduler.tiles import Tile, ceil_div, grid_size

from . import packed, rowwise, runs, sm80, sm90, spare_rows


def _launch(program: Program, product: Product, segments: Segments, tile: Tile, ctas: int) -> None:
    if tile.kernel == "rowwise":
        rowwise.launch(program, product, segments, tile)
    elif tile.kernel == "pointer":
        sm80.launch(program, product, segments, tile, ctas)
    else:
        tiles: Segments | Operand = segments
        if not tile.scan_width:
            tiles = packing.pack(program, segments, tile.m, lockstep=tile.lockstep)
        if tile.kernel == "tma":
            sm90.launch(program, product, tiles, tile, ctas)
        else:
            from segment_gemm.kernels.hopper import kernel

            kernel.launch(program, product, tiles, tile)


def _listed(call: calls.SegmentGemm[Operand]) -> list[Operand]:
    """With N before K."""
    return call.listed if call.column_major else [w.transposed() for w in call.listed]


def _bank(call: calls.SegmentGemm[Operand]) -> Operand:
    if listed := _listed(call):
        return pointers.as_bank(listed)
    return call.weights.values if call.column_major else call.weights.values.transposed()


def problem_of(call: calls.SegmentGemm[Operand]) -> GemmProblem:
    if call.weights.name:
        problem = packed_problem(call.out, call.x, call.weights, call.count)
    else:
        problem = Product(call.out, call.x, _bank(call)).problem(call.count)
    may_split = not (call.listed or tma.why_not("x", call.x))
    return replace(problem, listed=bool(call.listed), may_split=may_split)


def segment_gemm(
    program: Program,
    call: calls.SegmentGemm[Operand],
    tile: Tile | None = None,
    skips: bool = False,
) -> None:
    """A given `tile` overrides the scheduler's choice. `skips` is as in `Segments`."""
    if not all(call.out.shape):
        return
    problem, w, w_scale = problem_of(call), _bank(call), call.weights.scales
    if w_scale and w_scale.ndim == 3 and not call.column_major:
        w_scale = w_scale.transposed()
    tile = tile or scheduler.tile_for(problem, program.device, program.path)
    scales = scales_of(program, call.x_scale, w_scale, w) if call.format.scaled else None
    listed = pointers.listed(program, _listed(call)) if problem.listed else None
    metadata = call.offsets, call.form, call.count, problem.rows, call.indices
    segments = describe(*metadata, w.shape[0], call.fill, skips)
    row_tiles = max_row_tiles(problem.rows, call.count, tile.m)
    ctas = grid_size(tile, row_tiles, problem.n, program.device)
    if tile.kernel == "split":
        from segment_gemm.kernels.hopper.split_k import kernel

        choice = split_k.choose(problem, program.device, [tile])
        weights = call.weights if call.weights.name else calls.Weights(w)
        sums = kernel.launch(program, call.out, call.x, weights, choice, scales, segments=segments)
        split_sums.launch(program, call.out, sums, choice.splits, segments)
    elif call.weights.name:
        packed.launch(program, call, segments, tile, ctas)
    else:
        _launch(program, Product(call.out, call.x, w, scales, listed), segments, tile, ctas)


def contiguous_gemm(program: Program, call: calls.ContiguousGemm[Operand]) -> None:
    if not all(call.out.shape):
        return
    by_segment, experts = runs.as_segments(program, call), call.weights.shape[0]
    problem = replace(problem_of(by_segment), segments=experts, spare=by_segment.count - experts)
    tile = scheduler.tile_for(problem, program.device, program.path)
    runs.zero_padding(program, call, lockstep=tile.lockstep and tile.scan_width > 0)
    segment_gemm(program, by_segment, tile, skips=True)


def _one_weight(call: calls.MaskedGemm[Operand], i: int) -> calls.MaskedGemm[Operand]:
    scale = call.x_scale
    return replace(
        call,
        out=call.out.narrow(0, i, 1),
        x=call.x.narrow(0, i, 1),
        weights=call.weights.narrow(i, 1),
        counts=call.counts.narrow(0, i, 1),
        x_scale=scale.narrow(0, i, 1) if scale and scale.ndim else scale,
    )


def masked_gemm(program: Program, call: calls.MaskedGemm[Operand]) -> None:
    if all(call.out.shape):
        _masked_product(program, call)
        if call.fill:
            spare_rows.launch(program, call)


def _masked_product(program: Program, call: calls.MaskedGemm[Operand]) -> None:
    (count, height, n), out, x = call.out.shape, call.out.as_rows(), call.x.as_rows()
    if out is None or x is None:  # no single descriptor fits, so each weight gets a launch
        for i in range(count):
            _masked_product(program, _one_weight(call, i))
        return
    expected = height if call.expected < 0 else min(max(call.expected, 1), height)
    w, w_scale = call.weights.values, call.weights.scales
    scales = scales_of(program, call.x_scale, w_scale, w) if call.format.scaled else None
    product = Product(out, x, w, scales)
    problem = replace(product.problem(count), rows=count * expected, masked=True)
    tile = scheduler.tile_for(problem, program.device, program.path)
    row_tiles = count * ceil_div(height, tile.m)
    if tile.kernel == "tma":  # it strides over the tiles, so spare rows need no CTAs
        row_tiles = min(row_tiles, max_row_tiles(2 * count * expected, count, tile.m))
    segments = describe(call.counts, "counts", count, count * height, num_weights=count)
    _launch(program, product, segments, tile, grid_size(tile, row_tiles, n, program.device))
