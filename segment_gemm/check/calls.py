"""Each function draws the operands of a call of some `rows`, and returns the call.

A call writes to `Draw.output`s, or else returns its results in a sequence. No size is a multiple of
a tile, and the metadata has empty segments, and rows with no weight, adapter or expert.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from segment_gemm import lora, moe
from segment_gemm.gemm import SegmentGEMMWrapper, grouped_mm, pad_segments
from segment_gemm.gemm.contiguous import contiguous_gemm
from segment_gemm.gemm.grouped import grouped_gemm
from segment_gemm.gemm.masked import masked_gemm
from segment_gemm.gemm.quantize import BLOCKS, quantize_fp8
from segment_gemm.lora.planning import token_slots_op
from segment_gemm.moe import routing
from segment_gemm.scheduler.formats import ENCODINGS

from .operands import Draw

Call = Callable[[], Any]
WEIGHTS, SEGMENTS, N, K = 5, 7, 528, 2592


def gemm(d: Draw, rows: int, n: int = N, k: int = K, layout: str = "") -> Call:
    (x, x_scale), (w, w_scale) = d.matrices(rows, k, weights=False), d.matrices(WEIGHTS, n, k)
    w = list(w) if layout == "listed" else d.normal(WEIGHTS, k, n) if layout == "by row" else w
    indptr = d.integers(0, rows, SEGMENTS + 1, ordered=True)
    indices, out = d.integers(-1, WEIGHTS - 1, SEGMENTS), d.output(rows, n)
    args = x, w, SEGMENTS, layout != "by row", out, None, indptr, indices
    return partial(SegmentGEMMWrapper(None, d.backend).run, *args, x_scale=x_scale, w_scale=w_scale)


def masked(d: Draw, rows: int) -> Call:
    height = rows // WEIGHTS + 1
    x, x_scale = d.matrices(WEIGHTS, height, K, weights=False)
    (w, w_scale), counts = d.matrices(WEIGHTS, N, K), d.integers(0, height, WEIGHTS)
    return lambda: [masked_gemm(x, w, counts, x_scale=x_scale, w_scale=w_scale, backend=d.backend)]


def contiguous(d: Draw, rows: int) -> Call:
    (x, x_scale), (w, w_scale) = d.matrices(rows, K, weights=False), d.matrices(WEIGHTS, N, K)
    call = partial(contiguous_gemm, x, w, d.integers(-1, WEIGHTS - 1, rows, ordered=True))
    return partial(call, out=d.output(rows, N), x_scale=x_scale, w_scale=w_scale, backend=d.backend)


def grouped(d: Draw, rows: int) -> Call:
    xs = [d.normal(rows, K), d.normal(rows // 2, 77), d.normal(1, 144)]
    ws = [d.normal(N, K).T, d.normal(77, 131), d.normal(144, N)]
    return partial(grouped_gemm, xs, ws, backend=d.backend)


def ragged_k(d: Draw, rows: int, n: int = N, k: int = K) -> Call:
    a, b, ends = d.normal(rows, k), d.normal(rows, n), d.integers(0, rows, SEGMENTS, ordered=True)
    return lambda: [grouped_mm(a.T, b, ends)]


def padding(d: Draw, rows: int) -> Call:
    return partial(pad_segments, d.integers(0, rows, SEGMENTS + 1, ordered=True), 48, rows)


def quantize(d: Draw, rows: int) -> Call:
    x = d.normal(rows, K)
    return lambda: [each for size in BLOCKS for each in quantize_fp8(x, size, backend=d.backend)]


def adapters(
    d: Draw,
    rows: int,
    call: str = "add_delta",
    k: int = 4112,
    widths: Sequence[int] = (1024, 256, 272),
    slots: int = 5,
    rank: int = 16,
    extras: Sequence[str] = (),
) -> Call:
    """`extras` may have "scales", "affine" and "rank first"."""
    x, a = d.normal(rows, k), [d.normal(slots, rank, k, std=k**-0.5) for _ in widths]
    normal, by_rank = partial(d.normal, std=rank**-0.5), "rank first" in extras
    b = [normal(slots, rank, n).mT if by_rank else normal(slots, n, rank) for n in widths]
    plan = partial(lora.plan, d.integers(-1, slots - 1, rows), slots, backend=d.backend)
    ranks: dict[str, Any] = {"ranks": d.integers(1, rank, slots), "backend": d.backend}
    tables: dict[str, Any] = ranks | {"scales": d.scales(slots) if "scales" in extras else None}
    tables["affine"] = [d.scales(slots, 2, n) for n in widths if "affine" in extras]
    y = d.output(rows, sum(widths), random=call != "linear")
    if call == "linear":
        weight, tables["w_scale"] = d.matrices(*[1] * (d.format in ENCODINGS), sum(widths), k)
        bias = d.normal(sum(widths))
        return lambda: lora.linear(x, weight, a, b, plan(), bias=bias, out=y, **tables)
    if call == "expand":
        return lambda: lora.expand(y, lora.shrink(x, a, plan(), **ranks), b, plan(), **tables)
    return lambda: lora.add_delta(y, x, a, b, plan(), **tables)


def selection(d: Draw, rows: int) -> Call:
    """As a pool asks for its tokens' slots, here for two names that have half of the rows each."""
    table = d.keep(torch.tensor([[2, 0, 0], [3, 7, 0], [1, 9, 0]]), torch.int32)
    return lambda: [token_slots_op(table.new_empty(2 * rows, 2), table, 2, d.backend)]


def router(d: Draw, rows: int, **rule: Any) -> Call:
    logits, own = d.normal(rows, 72), routing.Rule(72, top_k=6, **rule)
    return partial(routing.route, logits, own, backend=d.backend)


def experts(d: Draw, rows: int, rank: int = 0, activation: str = "silu", **options: Any) -> Call:
    count, hidden, inner, top_k, slots = 11, 1056, 384, 3, 19
    w13, w13_scale = d.matrices(count, 2 * inner, hidden)
    w2, w2_scale = d.matrices(count, hidden, inner)
    options |= {"w13_scale": w13_scale, "w2_scale": w2_scale, "backend": d.backend}
    if activation == "gpt_oss":
        options |= {"w13_bias": d.normal(count, 2 * inner), "w2_bias": d.normal(count, hidden)}
        options |= {"activation": activation, "interleaved": True}
    if rank:
        shapes = (rank, hidden), (2 * inner, rank), (rank, inner), (hidden, rank)
        factors = [d.normal(slots, count, n, k, std=k**-0.5) for n, k in shapes]
        token_slots, ranks = d.integers(-1, slots - 1, rows), d.integers(1, rank, slots)
        options["lora"] = moe.ExpertLora(token_slots, *factors, ranks=ranks)
    routed = d.integers(-1, count - 1, rows, top_k), d.scales(rows, top_k)
    x, out = d.normal(rows, hidden), d.output(rows, hidden)
    return partial(moe.fused_experts, x, w13, w2, *routed, out=out, **options)
