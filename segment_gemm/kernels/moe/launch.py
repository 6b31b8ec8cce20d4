"""Turns an expert layer into launches: sort, up GEMM, down GEMM, weighted sum."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from segment_gemm.kernels.common import dequantize, packing, sorting, tma
from segment_gemm.kernels.common.fusions import Epilogue, Gather
from segment_gemm.kernels.common.product import Product, packed_problem, why_not_copied
from segment_gemm.kernels.common.scales import Scales, in_row_blocks, quantize_fp8, scales_of
from segment_gemm.kernels.gemm import sm90
from segment_gemm.runtime import calls
from segment_gemm.runtime.operands import Descriptor, Hint, Matrix, Operand, bank, matrix
from segment_gemm.runtime.program import Note, Program
from segment_gemm.scheduler import Device
from segment_gemm.scheduler import moe as scheduler
from segment_gemm.scheduler.formats import FP32, SCALE_BLOCK, W4A8, W8A16
from segment_gemm.scheduler.menus import GemmProblem
from segment_gemm.scheduler.tiles import Tile, ceil_div, grid_size, max_tiles

from . import experts
from .groups import Between
from .lora import ProjectionLora

SORTED = Note("sorted", "enough (token, expert) pairs share an expert to repay sorting them")
UNSORTED = Note("unsorted", "so few (token, expert) pairs that each CTA finds its own rows")


class PairGemm(NamedTuple):
    """One GEMM over the (token, expert) pairs. See `experts.expert_gemm`."""

    out: Operand
    x: Operand
    w: Operand
    share: int | None = None  # pairs for each row of x; None if x is already in sorted order
    epilogue: Epilogue | None = None
    activation: str = "none"  # with no epilogue; one that only scales has "identity"
    layout: str = "plain"
    scales: Scales | None = None
    row_blocks: bool = False  # the weights' scales are for 1x128 blocks
    quantize: calls.QuantizeFp8[Operand] | None = None  # runs first, and makes x
    lora: ProjectionLora | None = None
    packed: calls.Weights[Operand] | None = None  # 4-bit weights, whose words are `w`
    fp8_rows: bool = False  # x is to be rounded to FP8 for them

    @property
    def product(self) -> Product:
        return Product(self.out, self.x, self.w, self.scales)

    @property
    def widens(self) -> bool:
        """Whether its FP8 weights are converted to the dtype of x."""
        return self.scales is not None and self.quantize is None

    @property
    def problem(self) -> GemmProblem:
        if self.widens:
            format = FP32 if self.x.dtype == torch.float32 else W8A16
            return replace(self.product.problem(segments=self.w.shape[0]), format=format)
        if self.packed is None:
            return self.product.problem(segments=self.w.shape[0])
        return packed_problem(self.out, self.x, self.packed, segments=self.w.shape[0])


def _loose(operand: Operand | None) -> Matrix | None:
    """A matrix read one element at a time, so that no layout needs code of its own."""
    return Matrix(replace(operand, aligned=False), *operand.strides) if operand else None


def _completed(program: Program, step: PairGemm, call: calls.Project[Operand]) -> PairGemm:
    """`step` with its adapters, and with its input quantised for FP8 weights."""
    source, step = step.x, step._replace(lora=ProjectionLora.of(program, call, step.x))
    if call.w.name:
        return step._replace(packed=call.w, fp8_rows=call.format == W4A8)
    if call.format.scaled:
        program.announce("widen scales", "the GEMMs read fp32 scales, and these are ue8m0")
        (rows, k), block = source.shape, call.format.scale_k
        x = program.scratch(torch.float8_e4m3fn, rows, k)
        x_scale = program.scratch(torch.float32, ceil_div(k, block), rows).transposed()
        quantize = calls.QuantizeFp8(
            x_scale, x, source, rows=1, columns=block, backend=call.backend
        )
        step = step._replace(
            x=x, scales=scales_of(program, x_scale, call.w.scales, step.w), quantize=quantize
        )
        step = step._replace(row_blocks=in_row_blocks(call.w.scales, step.w))
    elif call.w.scales is not None:
        program.announce("widen scales", "the GEMMs read fp32 scales, and these are ue8m0")
        step = step._replace(scales=scales_of(program, None, call.w.scales, step.w))
    return step


def _rounded(program: Program, step: PairGemm, tile: Tile, places: Operand | None) -> PairGemm:
    """`step` on FP8 rows. Only a Gluon tile takes those, sorted; any other gets them widened."""
    (rows, k), dtype = step.x.shape, step.x.dtype
    why = "the rows are rounded to FP8, but this GEMM multiplies them in x's dtype"
    if narrow := tile.kernel == "gluon" and scheduler.takes_fp8_rows(step.problem, program.device):
        rows, dtype, why = step.out.shape[0], torch.float8_e4m3fn, "the GEMM multiplies in FP8"
    x, scales = program.scratch(dtype, rows, k), program.scratch(torch.float32, rows, 1)
    call = calls.QuantizeFp8(scales, x, step.x, rows=1, columns=-1, backend="auto")
    program.announce("quantize", why)
    quantize_fp8(program, call, places if narrow and step.share else None, step.share)
    return step._replace(x=x, quantize=call if narrow else None)


def _why_pointer_kernel(step: PairGemm) -> str:
    """Empty if the other kernels can run it too."""
    if step.widens:
        return "only the pointer kernel takes FP8 weights with unquantised rows"
    if step.row_blocks:
        return "only the pointer kernel takes weights' scales in 1x128 blocks"
    if step.share and (reason := why_not_copied(step.x, step.x.shape[0])):
        return reason
    if step.lora and (step.packed or not step.lora.suits_gluon(step.layout)):
        return "only the pointer kernel takes these adapters with these weights"
    # The Gluon kernel takes one scale for each 128 columns of the gate, and of its partner.
    whole_blocks = step.layout == "halves" and step.out.shape[1] % SCALE_BLOCK == 0
    if step.scales is not None and step.layout != "plain" and not whole_blocks:
        return "the gate and the up projection do not have blocks of scales of their own"
    return ""


def _tile(program: Program, step: PairGemm) -> scheduler.TileChoice:
    problem = step.problem
    if step.fp8_rows and scheduler.takes_fp8_rows(problem, program.device):
        problem = replace(problem, format=W4A8)
    if reason := _why_pointer_kernel(step):
        problem = replace(problem, no_tma_load=reason)
    plain = not (step.share or step.epilogue or step.lora)
    slots = step.lora.slots if step.lora else 0
    return scheduler.choose(problem, program.device, program.path, plain, slots)


def _weight_descriptor(step: PairGemm, tile: Tile) -> Descriptor | None:
    """For TMA to load the weights, if it can. A gate's two halves become two weights."""
    w, halves = step.w, 2 if step.layout == "halves" else 1
    (count, n, k), (outer, stride, inner) = w.shape, w.strides
    if halves == 2:
        w = replace(w, shape=(2 * count, n // 2, k), strides=(n // 2 * stride, stride, inner))
    if tma.why_not("w", w) or (halves == 2 and outer != n * stride):
        return None
    return tma.weights(w, tile.n // halves, tile.k, count=halves)


def _next_weights(w: Operand, pairs: int, ctas: int, device: Device) -> experts.NextWeights | None:
    """Each CTA prefetches a part of its own expert's `w`."""
    (_, n, k), itemsize = w.shape, w.dtype.itemsize
    if not w.is_vectorizable() or w.strides[1] < k:
        return None
    total = scheduler.prefetch_between_gemms(pairs, n * k * itemsize, device) // itemsize
    return experts.NextWeights(w, w.strides[0], count=total // ctas // w.vector * w.vector)


def _first_weights(w: Operand, pairs: int, device: Device) -> sorting.Prefetch | None:
    """What the sort prefetches, if the weights are one run of memory."""
    (count, n, k), stored = w.shape, w.as_stored()
    dense = stored.strides == Operand.dense(0, w.dtype, *stored.shape).strides
    if not (dense and stored.is_vectorizable()):
        return None
    wanted = scheduler.prefetch_during_sort(pairs, count, device) // w.dtype.itemsize
    return sorting.Prefetch(w, min(wanted, count * n * k))


def _pointer_gemm(
    program: Program,
    step: PairGemm,
    tile: Tile,
    route: experts.Sorted | sorting.Keys,
    keys: sorting.Keys,
    ctas: int,
    next_w: Operand | None,
) -> None:
    w_desc = prefetch = None
    if scheduler.loads_by_tma(tile, step.problem.format, program.device, program.path):
        w_desc = _weight_descriptor(step, tile)
    if scheduler.is_latency_bound(tile, program.path):
        prefetch = _next_weights(next_w, keys.count, ctas, program.device) if next_w else None
    w, scales = dequantize.banks(step.packed) if step.packed else (bank(step.w), step.scales)
    program.launch(
        experts.expert_gemm,
        (ctas,),
        w_desc,
        matrix(step.out),
        matrix(step.x),
        w,
        route,
        step.share,
        scales,
        step.epilogue,
        step.lora.delta() if step.lora else None,
        prefetch,
        Hint(step.out.shape[1]),
        Hint(step.x.shape[1]),
        BLOCK_M=tile.m,
        BLOCK_N=tile.n,
        BLOCK_K=tile.k,
        BLOCK_R=scheduler.rank_step(step.lora.rank, tile, program.device) if step.lora else 0,
        PACKED=step.packed and dequantize.loop_of(step.packed, tile, program.device),
        SWAP_AB=tile.swap_ab,
        SCAN_WIDTH=tile.scan_width,
        ACTIVATION=step.activation,
        LAYOUT=step.layout,
        FAST=program.device.cuda and step.out.dtype == torch.bfloat16,
        PRECISION=program.precision(step.out.dtype),
        warps=tile.warps,
        stages=tile.stages,
        registers=scheduler.register_cap(step.problem.format, adapted=step.lora is not None),
    )


def _gluon_gemm(program: Program, step: PairGemm, tile: Tile, route: experts.Sorted) -> None:
    from segment_gemm.kernels.hopper import kernel
    from segment_gemm.kernels.hopper.packed import kernel as packed

    gather = lora = None
    if step.share:
        gather = Gather(step.x, Hint(step.x.strides[0]), route.order, step.share)
    if step.lora:
        own, h, row_slots = step.lora.adapters, step.lora.h, step.lora.row_slots
        lora = kernel.LoraOperands(
            h, own.b, row_slots, own.ranks, own.scales, step.lora.ends_at_rank
        )
    output = kernel.Output(step.epilogue, activation=step.activation, layout=step.layout)
    options: dict[str, Any] = {"gather": gather, "output": output}
    if step.packed:
        operands = step.out, step.x, step.packed
        x_scales = step.quantize.scales if step.quantize else None
        packed.launch(program, *operands, route.table, tile, x_scales=x_scales, **options)
    else:
        kernel.launch(program, step.product, route.table, tile, lora=lora, **options)


def _combine(
    program: Program,
    call: calls.Project[Operand],
    rows: Operand,
    deltas: Operand | None,
    places: Operand | None,
    keys: sorting.Keys,
) -> None:
    count, width = call.out.shape
    is_sorted = places is not None
    choice = scheduler.combine(
        keys.count, width, rows.dtype.itemsize, is_sorted, program.device, program.path
    )
    program.announce("combine", "it brings the pairs' rows back to their tokens' order, and sums")
    program.launch(
        experts.combine,
        (count * ceil_div(width, choice.columns),),
        matrix(call.out),
        matrix(rows),
        matrix(deltas) if deltas else None,
        places,
        keys,
        _loose(call.late),
        matrix(call.bias) if call.bias else None,
        Hint(width),
        width if choice.discards else 0,
        TERMS=keys.count // count,
        BLOCK=choice.columns,
        warps=choice.warps,
        registers=choice.registers,
    )


def _run(
    program: Program,
    steps: list[PairGemm],
    last: calls.Project[Operand],
    between: Between | None = None,
) -> None:
    """Sort the pairs, run the steps, and sum the last one's rows into the output of `last`."""
    keys = sorting.keys_of(last.topk_ids, last.w.shape[0], last.expert_map)
    pairs, device = keys.count, program.device
    tiles, reasons = zip(*(_tile(program, step) for step in steps), strict=True)
    bounds = [
        pairs if tile.scan_width else max_tiles(pairs, keys.buckets, tile.m) for tile in tiles
    ]
    routes: list[experts.Sorted | sorting.Keys] = [keys] * len(steps)
    order = places = None
    is_sorted = scheduler.sorts(pairs, keys.buckets, last.format, device)
    program.form = program.form or (SORTED if is_sorted else UNSORTED)
    if is_sorted:
        order, places = program.scratch(torch.int32, pairs), program.scratch(torch.int32, pairs)
        # Each step has its own table, as the Gluon kernel counts the tiles it takes in the header.
        tables = [
            sorting.TileTable(packing.new_table(program, row_tiles), tile.m)
            for row_tiles, tile in zip(bounds, tiles, strict=True)
        ]
        routes = [experts.Sorted(table.ptr, order) for table in tables]
        tables += [step.lora.table for step in steps if step.lora and step.lora.table]
        tables += [between.table] if between else []
        prefetch = _first_weights(steps[0].w, pairs, device) if program.path == "sm90" else None
        program.announce("sort", "it groups the pairs by expert, and lists the GEMMs' tiles")
        sorting.sort(program, keys, order, places, tables, places=True, prefetch=prefetch)
        if between:
            between.list_groups(program, keys, order, places)
    names = ["GEMM"] if len(steps) == 1 else ["up GEMM", "down GEMM"]
    for name, step, tile, why, row_tiles, route in zip(
        names, steps, tiles, reasons, bounds, routes, strict=True
    ):
        if between and order and step is steps[-1]:
            between.launch(program, order)
        if step.lora:
            step.lora.shrink(program, keys, order, places, step.share, tile)
        if step.quantize:
            program.announce("quantize", "FP8 weights multiply FP8 rows")
            quantize_fp8(program, step.quantize)
        elif step.fp8_rows:
            step = _rounded(program, step, tile, places)
        program.announce(name, why, tile)
        ctas = grid_size(tile, row_tiles, step.problem.n, device)
        if tile.kernel == "pointer":
            next_w = steps[-1].w if name == "up GEMM" else None
            _pointer_gemm(program, step, tile, route, keys, ctas, next_w)
            continue
        assert isinstance(route, experts.Sorted), "only the pointer kernel finds its own rows"
        if tile.kernel == "tma":
            sm90.launch(program, step.product, route.table, tile, ctas)
        else:
            _gluon_gemm(program, step, tile, route)
    _combine(program, last, steps[-1].out, between.deltas if between else None, places, keys)


def _scratch_per_token(call: calls.FusedExperts[Operand]) -> int:
    top_k, (_, hidden, inner) = call.topk_ids.shape[1], call.w2.shape
    columns = hidden + inner
    if call.lora:  # at most, what passes between the GEMMs and their adapters
        columns += max(sum(a.shape[2] for a in call.lora.a), call.w13.shape[1] + hidden)
    size = top_k * columns * call.x.dtype.itemsize
    if call.format.scaled:  # quantised rows, and 4 bytes of scale for each 128 of them
        size += (top_k * inner + hidden) * 33 // 32
    elif call.format == W4A8:  # at most, the rounded rows of each pair and their scales
        size += top_k * ((inner + hidden) * call.x.dtype.itemsize + 8)
    return size


def fused_experts(program: Program, call: calls.FusedExperts[Operand]) -> None:
    (tokens, top_k), (_, hidden, inner) = call.topk_ids.shape, call.w2.shape
    gate = call.gate
    for start, length in scheduler.chunks(tokens if hidden else 0, _scratch_per_token(call)):
        program.reuse_scratch()
        h = program.scratch(call.x.dtype, length * top_k, inner)
        rows = program.scratch(call.x.dtype, length * top_k, hidden)
        up, down = call.up(h, start, length), call.down(h, start, length)
        epilogue = Epilogue(_loose(up.early), top_k, _loose(up.bias), gate.alpha, gate.limit)
        gated = PairGemm(h, up.x, up.w.values, top_k, epilogue, gate.activation, gate.layout)
        between = Between.of(program, call, up, epilogue) if program.path == "sm90" else None
        if between:
            gated = PairGemm(between.gate_up, up.x, up.w.values, top_k)
            up, down = replace(up, lora=None), replace(down, lora=None)
        steps = [
            _completed(program, gated, up),
            _completed(program, PairGemm(rows, h, down.w.values), down),
        ]
        _run(program, steps, down, between)


def project(program: Program, call: calls.Project[Operand]) -> None:
    """One projection alone, for a gate or a norm that the caller runs between two of them."""
    tokens, top_k = call.topk_ids.shape
    rows = program.scratch(call.x.dtype, tokens * top_k, call.w.shape[1])
    step = PairGemm(rows, call.x, call.w.values, share=tokens * top_k // call.x.shape[0])
    if call.early:
        epilogue = Epilogue(_loose(call.early), top_k, bias=None, alpha=0.0, limit=0.0)
        step = step._replace(epilogue=epilogue, activation="identity")
    _run(program, [_completed(program, step, call)], call)
