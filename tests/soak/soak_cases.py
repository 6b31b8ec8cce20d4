"""The soak's random calls, each with its reference in plain fp32 PyTorch.

A `Kind` fixes what kernels are specialised on, so that few are compiled. Everything else is drawn
for each call. References multiply every row by every weight and then select, so they need no sync.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from soak_operands import Draw
from torch import Tensor
from torch.nn import functional

import segment_gemm as sg

BF16, FP16, FP32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn


class Case(NamedTuple):
    call: Callable[[], Tensor]
    expect: Callable[[], tuple[Tensor, Tensor | None]]  # the result; which rows, if not all
    roundings: int  # of the result's dtype, that a row may be off by


@dataclass(frozen=True)
class Kind:
    build: Callable[["Kind", Draw], Case]
    dtype: torch.dtype = BF16
    layout: str = "aligned"  # see `Draw`
    n: tuple[int, int] = (136, 2560)  # of each slice for LoRA, and the inner size for experts
    k: tuple[int, int] = (72, 1024)
    options: str = ""
    slices: int = 1  # of LoRA; on experts, of w13's
    rank: int = 16
    top_k: int = 2

    def has(self, option: str) -> bool:
        return option in self.options.split()

    @property
    def result(self) -> torch.dtype:
        return FP32 if self.has("fp32-out") else BF16 if self.dtype == FP8 else self.dtype


def quantized(d: Draw, dtype: torch.dtype, *shape: int, weights: bool) -> tuple[Tensor, Any]:
    """Random values, with block scales if they are FP8. Weights keep a product near 1."""
    size = shape[-1] ** -0.5 if weights else 1.0
    if dtype != FP8:
        return d.normal(dtype, *shape, std=size), None
    *items, rows, k = shape
    blocks = *items, math.ceil(rows / 128) if weights else rows, math.ceil(k / 128)
    return d.normal(dtype, *shape), d.uniform(*blocks, size=size)


def experts_of(kind: Kind, d: Draw, count: int, n: int, k: int) -> tuple[Any, Any]:
    """As `quantized`, or with the option "mxfp4" in that format."""
    if not kind.has("mxfp4"):
        return quantized(d, kind.dtype, count, n, k, weights=True)
    weights, smallest = (
        sg.PackedWeights((count, n, k), "mxfp4", d.device),
        124 - k.bit_length() // 2,
    )

    def refill() -> None:
        options: dict[str, Any] = {"dtype": torch.uint8, "device": d.device}
        codes = torch.randint(256, (count, n, k // 2), generator=d.generator, **options)
        scales = codes[..., : math.ceil(k / 32)] % 3 + smallest
        weights.load_state_dict(sg.pack_4bit(codes, scales, "mxfp4").state_dict())

    d.each_fill(refill)
    return weights, None


def real(values: Any, scale: Tensor | None) -> Tensor:
    if isinstance(values, sg.PackedWeights):
        return values.dequantize()
    if scale is None:
        return values.float()
    rows, k = values.shape[-2:]
    if scale.shape[-2] != rows:
        scale = scale.repeat_interleave(128, -2)[..., :rows, :]
    return values.float() * scale.repeat_interleave(128, -1)[..., :k]


def by_every_weight(x: Tensor, w: Tensor) -> Tensor:
    """[rows, E, N] from fp32 [rows, K] and [E, N, K]."""
    return (x @ w.flatten(0, 1).T).unflatten(1, w.shape[:2])


def gemm(kind: Kind, d: Draw) -> Case:
    rows, n, k, experts = d.rows(), d.width(kind.n), d.width(kind.k), d.between(1, 8)
    most = 600 if kind.has("many-segments") and d.chance(0.3) else 24
    indexed, column_major = d.chance(0.7), not kind.has("row-major")
    count = d.between(1, most if indexed else experts)
    x, x_scale = quantized(d, kind.dtype, rows, k, weights=False)
    weights: Any
    if kind.has("list"):
        weights, w_scale = [d.normal(kind.dtype, n, k, std=k**-0.5) for _ in range(experts)], None
    elif column_major:
        weights, w_scale = quantized(d, kind.dtype, experts, n, k, weights=True)
    else:
        weights, w_scale = d.normal(kind.dtype, experts, k, n, std=k**-0.5), None
    as_lens, on_host = d.chance(0.5), d.chance(0.1) and not d.graphed
    offsets = d.integers(lambda: d.offsets(rows, count, as_lens), on_host)
    indices = d.integers(lambda: d.data.integers(-1, experts, count), on_host) if indexed else None
    out = d.output(kind.result, rows, n, optional=not kind.has("fp32-out"))
    args = x, weights, count, column_major, out
    metadata = (offsets, None, indices) if as_lens else (None, offsets, indices)
    tile = sg.explain(*args).tile
    d.tile = f"{tile.kernel} {tile.m}x{tile.n}" if tile else "torch"

    def expect() -> tuple[Tensor, Tensor | None]:
        w = real(torch.stack(weights) if kind.has("list") else weights, w_scale)
        indptr = (functional.pad(offsets.cumsum(0), (1, 0)) if as_lens else offsets).to(x.device)
        row = torch.arange(rows, device=x.device)
        segment = (row[:, None] >= indptr).sum(1) - 1
        inside, weight = (segment >= 0) & (segment < count), segment.clamp(0, count - 1)
        if indices is not None:
            weight = indices.to(x.device).long()[weight]
        y = by_every_weight(real(x, x_scale), w if column_major else w.mT)[row, weight.clamp(min=0)]
        return y.where((inside & (weight >= 0))[:, None], 0), None if out is None else inside

    run, roundings = sg.SegmentGEMMWrapper().run, 1 + (kind.dtype == FP8)
    return Case(lambda: run(*args, *metadata, x_scale=x_scale, w_scale=w_scale), expect, roundings)


def masked(kind: Kind, d: Draw) -> Case:
    n, k, experts = d.width(kind.n), d.width(kind.k), d.between(1, 8)
    height = math.ceil(d.rows() / experts)
    x, x_scale = quantized(d, kind.dtype, experts, height, k, weights=False)
    w, w_scale = quantized(d, kind.dtype, experts, n, k, weights=True)
    counts = d.integers(lambda: d.lengths(experts * height * 2 // 3, experts).clip(max=height))
    options = {"out": d.output(kind.result, experts, height, n), "x_scale": x_scale}
    options |= {"w_scale": w_scale, "expected_rows": d.between(1, height)}

    def expect() -> tuple[Tensor, Tensor]:
        written = torch.arange(height, device=x.device) < counts[:, None]
        return real(x, x_scale) @ real(w, w_scale).mT, written

    return Case(lambda: sg.masked_gemm(x, w, counts, **options), expect, 1 + (kind.dtype == FP8))


def grouped(kind: Kind, d: Draw) -> Case:
    """It has no `out`. Its results are padded to one width and joined."""
    count, xs, ws = d.between(2, 6), [], []
    for i in range(count):
        rows, n, k = d.rows() // count + (i < 2), d.width(kind.n), d.width(kind.k)
        xs.append(d.normal(kind.dtype, rows, k))
        ws.append(d.normal(kind.dtype, n, k).T if i % 2 else d.normal(kind.dtype, k, n))

    def joined(ys: list[Tensor]) -> Tensor:
        widest = max(y.shape[1] for y in ys)
        return torch.cat([functional.pad(y, (0, widest - y.shape[1])) for y in ys])

    def expect() -> tuple[Tensor, None]:
        return joined([x.float() @ w.float() for x, w in zip(xs, ws, strict=True)]), None

    return Case(lambda: joined(sg.grouped_gemm(xs, ws)), expect, 1)


def lora(kind: Kind, d: Draw) -> Case:
    """`add_delta`, or with the option "linear" the call that includes the base layer."""
    rows, k, slots, rank = d.rows(), d.width(kind.k), d.between(1, 16), kind.rank
    step = 256 if d.chance(0.5) else 1  # as a model's are, or ragged
    widths = [d.width(kind.n, step) for _ in range(kind.slices)]
    x, fused = d.normal(kind.dtype, rows, k), kind.has("linear")
    a = [d.normal(kind.dtype, slots, rank, k, std=k**-0.5) for _ in widths]
    b = [d.normal(kind.dtype, slots, width, rank, std=rank**-0.5) for width in widths]
    token_slots, capacity = d.integers(lambda: d.slots(rows, slots)), rows + 37 * d.chance(0.3)
    shape = (kind.slices, slots) if d.chance(0.5) else (slots,)
    ranks = d.integers(lambda: d.data.integers(0, rank + 1, shape)) if kind.has("ranks") else None
    scales = d.uniform(*shape) if kind.has("scales") else None
    weight = d.normal(kind.dtype, sum(widths), k, std=k**-0.5) if fused else None
    bias = d.normal(kind.dtype, 1, sum(widths))[0] if kind.has("bias") else None
    y = d.output(kind.dtype, rows, sum(widths), optional=fused, random=not fused)

    def in_use() -> Tensor:
        """[slices, slots, R]"""
        used = torch.arange(rank, device=x.device) < (rank if ranks is None else ranks[..., None])
        return used.expand(kind.slices, slots, rank)

    def poison_unused_ranks() -> None:
        for a_i, b_i, unused in zip(a, b, ~in_use(), strict=True):
            a_i.masked_fill_(unused[:, :, None], math.nan)
            b_i.masked_fill_(unused[:, None, :], math.nan)

    d.each_fill(poison_unused_ranks)

    def call() -> Tensor:
        plan = sg.lora.plan(token_slots, slots, capacity=capacity)
        if weight is None:
            return sg.lora.add_delta(y, x, a, b, plan, ranks=ranks, scales=scales)
        return sg.lora.linear(x, weight, a, b, plan, bias=bias, ranks=ranks, scales=scales, out=y)

    def expect() -> tuple[Tensor, Tensor | None]:
        mine = token_slots[:, None] == torch.arange(slots, device=x.device)
        used, wide, deltas = in_use()[:, None] & mine[:, :, None], x.float(), []
        for i in range(kind.slices):
            h = by_every_weight(wide, a[i].float()).where(used[i], 0)
            if scales is not None:
                h *= scales.expand(kind.slices, slots)[i, :, None]
            deltas.append(h.flatten(1) @ b[i].float().nan_to_num().mT.flatten(0, 1))
        if weight is None:
            return d.output_before().float() + torch.cat(deltas, 1), used.any(0).flatten(1).any(1)
        base = wide @ weight.float().T + (0 if bias is None else bias.float())
        return base + torch.cat(deltas, 1), None

    return Case(call, expect, 3)


def through_fp8(rows: Tensor) -> Tensor:
    """Quantised in blocks of 128, and widened again."""
    blocks = functional.pad(rows, (0, -rows.shape[-1] % 128)).unflatten(-1, (-1, 128))
    scale = (blocks.abs().amax(-1, keepdim=True) * (1 / 448)).clamp(min=1e-30)
    return ((blocks * (1 / scale)).to(FP8).float() * scale).flatten(-2)[..., : rows.shape[-1]]


class ExpertAdapters:
    """Random adapters on gated experts. Pairs of factors are (gate, up, down) or (w13, down)."""

    def __init__(self, kind: Kind, d: Draw, x: Tensor, w2: Tensor) -> None:
        (experts, hidden, inner), slots, rank = w2.shape, d.between(1, 4), kind.rank
        outer = 1 if kind.has("shared") else experts  # on the side of the hidden size
        up = (outer, hidden, experts, 2 * inner // kind.slices)
        sizes = [*[up] * kind.slices, (experts, inner, outer, hidden)]
        self.a = [d.normal(x.dtype, slots, e, rank, k, std=k**-0.5) for e, k, _, _ in sizes]
        like_b = partial(d.normal, x.dtype, slots, std=rank**-0.5)
        first = rank > 16 and d.chance(0.5)  # as padded slots store it
        self.b = [like_b(e, rank, n).mT if first else like_b(e, n, rank) for _, _, e, n in sizes]
        self.token_slots = d.integers(lambda: d.slots(len(x), slots))
        self.ranks = d.integers(lambda: d.data.integers(0, rank + 1, (len(sizes), slots)))
        self.scales, self.experts = d.uniform(len(sizes), slots, size=0.5), experts
        d.each_fill(self._poison_unused_ranks)
        factors = self.a[:-1], self.b[:-1], self.a[-1], self.b[-1]
        tables = {"ranks": self.ranks, "scales": self.scales}
        self.lora = sg.moe.ExpertLora(self.token_slots, *factors, **tables)

    def _poison_unused_ranks(self) -> None:
        unused = torch.arange(self.a[0].shape[2], device=self.ranks.device) >= self.ranks[..., None]
        for a, b, past in zip(self.a, self.b, unused, strict=True):
            a.masked_fill_(past[:, None, :, None], math.nan)
            b.masked_fill_(past[:, None, None, :], math.nan)

    def delta(self, pair: int, rows: Tensor, result: str) -> Tensor:
        """Of fp32 [T, E, inputs]. The `result` is "ten" for each expert, or "tn" for their sum."""
        a, b = (
            each[pair].float().nan_to_num().expand(-1, self.experts, -1, -1)
            for each in (self.a, self.b)
        )
        mine = self.token_slots[:, None] == torch.arange(len(a), device=rows.device)
        h = torch.einsum("tek,serk->tesr", rows, a) * (mine * self.scales[pair])[:, None, :, None]
        return torch.einsum(f"tesr,senr->{result}", h, b)


def moe(kind: Kind, d: Draw) -> Case:
    tokens, hidden, inner = d.rows(), d.width(kind.k), d.width(kind.n, 128 * (kind.dtype == FP8))
    adapted = d.chance(0.4)
    experts = d.between(2, 8 if tokens > 1000 else 16 if adapted else 32)
    activation = "gelu" if kind.has("gelu") else "silu"
    x = d.normal(kind.result, tokens, hidden)
    w13, w13_scale = experts_of(kind, d, experts, 2 * inner, hidden)
    w2, w2_scale = experts_of(kind, d, experts, hidden, inner)
    ids = d.integers(lambda: d.experts(tokens * kind.top_k, experts).reshape(tokens, -1))
    weights = d.uniform(tokens, kind.top_k)
    options = {"activation": activation, "w13_scale": w13_scale, "w2_scale": w2_scale}
    options["out"] = d.output(kind.result, tokens, hidden, optional=True)
    adapters = ExpertAdapters(kind, d, x, w2) if adapted else None
    options["lora"] = adapters and adapters.lora

    def expect() -> tuple[Tensor, None]:
        given = through_fp8 if kind.dtype == FP8 else Tensor.float
        h = by_every_weight(given(x.float()), real(w13, w13_scale))
        if adapters:
            rows = x.float()[:, None].expand(-1, experts, -1)
            h += torch.cat([adapters.delta(i, rows, "ten") for i in range(kind.slices)], 2)
        gate, up = h.chunk(2, 2)
        h = (getattr(functional, activation)(gate) * up).to(x.dtype).float()
        chosen = ids[:, :, None] == torch.arange(experts, device=x.device)
        share = (chosen * weights[:, :, None]).sum(1)[:, :, None]
        y = (given(h) * share).flatten(1) @ real(w2, w2_scale).mT.flatten(0, 1)
        return y + adapters.delta(-1, h * share, "tn") if adapters else y, None

    roundings = 16 if kind.dtype == FP8 else 4  # a near tie in quantising h moves it by 7%
    return Case(
        lambda: sg.moe.fused_experts(x, w13, w2, ids, weights, **options), expect, roundings
    )


SLICE, INNER = (64, 1280), (128, 640)
KINDS = {
    "moe fp8": Kind(moe, FP8, n=(256, 512), k=(256, 1024)),
    "moe bf16": Kind(moe, n=INNER, k=(256, 1024), slices=2, rank=24, top_k=4),
    "moe 4-bit": Kind(moe, n=(352, 352), k=(608, 608), options="mxfp4"),
    "moe fp16 unaligned": Kind(moe, FP16, "odd", (72, 256), (72, 512), "gelu shared", rank=13),
    "linear qkv": Kind(lora, n=SLICE, k=(256, 2048), options="linear bias ranks scales", slices=3),
    "linear down": Kind(lora, k=(256, 2048), options="linear", rank=64),
    "linear fp16": Kind(lora, FP16, n=SLICE, options="linear ranks", slices=2, rank=32),
    "linear unaligned": Kind(lora, BF16, "odd", SLICE, options="linear bias scales", rank=8),
    "delta qkv": Kind(lora, n=SLICE, k=(256, 4096), options="ranks scales", slices=3),
    "delta deep rank": Kind(lora, FP16, options="ranks", rank=128),
    "delta unaligned": Kind(lora, BF16, "odd", SLICE, options="scales", slices=2, rank=12),
    "gemm bf16": Kind(gemm, options="many-segments"),
    "gemm deep": Kind(gemm, n=(136, 1024), k=(1032, 4608)),
    "gemm fp16 row-major": Kind(gemm, FP16, options="row-major"),
    "gemm fp8": Kind(gemm, FP8, k=(128, 2048)),
    "gemm list": Kind(gemm, k=(256, 1024), options="list"),
    "gemm fp32 out": Kind(gemm, options="fp32-out"),
    "gemm fp32": Kind(gemm, FP32, n=(64, 1024)),
    "gemm unaligned": Kind(gemm, BF16, "odd"),
    "gemm shifted": Kind(gemm, FP16, "shifted", options="row-major"),
    "gemm thin k": Kind(gemm, k=(8, 64)),
    "gemm thin n": Kind(gemm, n=(16, 64), k=(512, 4096)),
    "masked bf16": Kind(masked),
    "masked fp8": Kind(masked, FP8, k=(128, 2048)),
    "grouped bf16": Kind(grouped, n=(16, 1024), k=(16, 1024)),
    "grouped unaligned": Kind(grouped, FP16, "odd", (16, 512), (16, 512)),
}
