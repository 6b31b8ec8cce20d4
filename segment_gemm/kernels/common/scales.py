"""FP8 scales as the main loops read them, and the kernel that quantises."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from segment_gemm.runtime import calls
from segment_gemm.runtime.operands import Bank, Hint, Operand, bank
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler.formats import SCALE_BLOCK
from segment_gemm.scheduler.tiles import ceil_div, power_of_two

from .intrinsics import pdl_wait_and_launch

BLOCK = tl.constexpr(SCALE_BLOCK)
BLOCK_SHIFT = tl.constexpr(SCALE_BLOCK.bit_length() - 1)
WIDENED_AT_ONCE = 1024


class Scales(NamedTuple):
    """Every form of scale as strides, so that one compiled kernel takes them all."""

    x_ptr: Any
    x_row: Any
    x_step: Any  # for each BLOCK of K
    x_weight: Any  # in the masked layout, where each weight's rows have scales of their own
    x_given: Any
    w_ptr: Any
    w_weight: Any
    w_col: Any
    w_step: Any
    w_shift: Any  # output column n has scale number n >> w_shift
    w_given: Any


class Side(NamedTuple):
    """The scales of a tile's rows, or of its columns."""

    ptr: Any  # to the scales of the first K step
    live: Any
    step: Any


def in_row_blocks(scale: Operand | None, weights: Operand) -> bool:
    """Whether each row of the weights has scales along K. Only the pointer kernels read those."""
    if scale is None or scale.ndim != 3:
        return False
    return scale.shape[1] == weights.shape[1] > 1 and scale.shape[2] > 1


@triton.jit
def widen_ue8m0(
    out_ptr: tl.tensor,
    scales: Bank,
    rows: tl.tensor,
    columns: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A byte is an fp32's exponent. But 0 stands for 2^-127 and not zero, and 255 for NaN."""
    pdl_wait_and_launch(PDL)
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    source = scales.ptr + at // columns // rows * scales.stride_weight
    source += at // columns % rows * scales.stride_n + at % columns * scales.stride_k
    byte = tl.load(source, at < count, 0).to(tl.int32)
    bits = byte << 23 | tl.where((byte == 0) | (byte == 255), 1 << 22, 0)
    tl.store(out_ptr + at, bits.to(tl.float32, bitcast=True), at < count)


def _in_fp32(program: Program, scale: Operand | None) -> Operand | None:
    """The Gluon kernel copies scales asynchronously, which takes at least 4 bytes at a time."""
    if scale is None or scale.dtype == torch.float32:
        return scale
    wide = program.scratch(torch.float32, *scale.shape)
    stored = replace(scale, dtype=torch.uint8, aligned=False).at_least(3)
    count, source = math.prod(stored.shape), Bank(stored, *stored.strides)
    grid = (ceil_div(count, WIDENED_AT_ONCE),)
    program.launch(widen_ue8m0, grid, wide, source, *stored.shape[1:], count, BLOCK=WIDENED_AT_ONCE)
    return wide


def scales_of(program: Program, x: Operand | None, w: Operand | None, weights: Operand) -> Scales:
    """`w` is [E], or 3-D and indexed like `weights`, [E, N, K]."""
    x, w = _in_fp32(program, x), _in_fp32(program, w)

    def pointer(scale: Operand | None) -> Operand:
        absent = Operand(weights.slot, torch.float32, (0,), (1,))
        return replace(scale or absent, aligned=False)

    def strides(scale: Operand | None) -> list[int]:
        sizes, steps = (scale.shape, scale.strides) if scale else ((), ())
        return [step if size > 1 else 0 for size, step in zip(sizes, steps, strict=True)]

    x_weight = x_row = x_step = w_weight = w_col = w_step = 0
    if x and x.ndim == 2:
        x_row, x_step = strides(x)
    elif x and x.ndim == 3:
        x_weight, x_row, x_step = strides(x)
        x_weight -= x.shape[1] * x_row  # rows are numbered on from one weight to the next
    if w and w.ndim == 1:
        (w_weight,) = strides(w)
    elif w:
        w_weight, w_col, w_step = strides(w)
    per_channel = w and (w.shape[1:] == (weights.shape[1], 1) or in_row_blocks(w, weights))
    return Scales(
        x_ptr=pointer(x),
        x_row=x_row,
        x_step=x_step,
        x_weight=x_weight,
        x_given=int(x is not None),
        w_ptr=pointer(w),
        w_weight=w_weight,
        w_col=w_col,
        w_step=w_step,
        w_shift=0 if per_channel else BLOCK_SHIFT.value,
        w_given=int(w is not None),
    )


@triton.jit
def of_rows(scales: Scales, rows: tl.tensor, live: tl.tensor, weight: tl.tensor) -> Side:
    """The scales of these rows of x."""
    at = rows.to(tl.int64) * scales.x_row + weight.to(tl.int64) * scales.x_weight
    return Side(scales.x_ptr + at, live & (scales.x_given != 0) & (weight >= 0), scales.x_step)


@triton.jit
def of_columns(scales: Scales, n: tl.tensor, live: tl.tensor, weight: tl.tensor) -> Side:
    """The scales of these output columns."""
    at = weight.to(tl.int64) * scales.w_weight + (n >> scales.w_shift).to(tl.int64) * scales.w_col
    return Side(scales.w_ptr + at, live & (scales.w_given != 0) & (weight >= 0), scales.w_step)


@triton.jit
def sides(
    scales: Scales,
    rows: tl.tensor,
    live: tl.tensor,
    n: tl.tensor,
    inside: tl.tensor,
    weight: tl.tensor,
) -> Any:
    """Those that a main loop applies. It leaves the scales of whole channels to `by_channel`."""
    inside = inside & ((scales.w_shift | scales.w_step) != 0)
    return of_rows(scales, rows, live, weight), of_columns(scales, n, inside, weight)


@triton.jit
def by_channel(
    acc: tl.tensor, scales: Scales, n: tl.tensor, inside: tl.tensor, weight: tl.tensor
) -> tl.tensor:
    """Every kernel applies these once, to the finished sums, so that all round alike."""
    channels = of_columns(scales, n, inside & ((scales.w_shift | scales.w_step) == 0), weight)
    return acc * load_scales(channels, 0, 1)[None, :]


@triton.jit
def load_scales(side: Side, k: tl.tensor, depth: tl.tensor) -> tl.tensor:
    """The scales at `k` of `depth`; 1 where there is none."""
    ptrs = side.ptr + tl.cast(k // BLOCK, tl.int64) * side.step
    return tl.load(ptrs, side.live & (k < depth), 1.0)


@triton.jit
def load_each(several: tl.tuple, k: tl.tensor, depth: tl.tensor) -> Any:
    loaded = ()  # type: tuple[Any, ...]
    for i in tl.static_range(len(several)):
        loaded += (load_scales(several[i], k, depth),)
    return loaded


@triton.jit
def quantize(
    values: Bank,
    scales: Bank,
    x: Bank,
    M: tl.tensor,
    K: tl.tensor,
    span: tl.tensor,
    places: tl.tensor,
    share: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOGETHER: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A CTA takes ROWS rows by `span` steps, with a scale for each or one TOGETHER.

    With `places`, row m is read from row m // share, and written at places[m] unless that is -1.
    """
    pdl_wait_and_launch(PDL)
    across, down = tl.cdiv(K, span * COLUMNS), tl.cdiv(M, ROWS)
    cta = tl.program_id(0).to(tl.int64)
    col, row, item = cta % across, cta // across % down, cta // across // down
    m = row * ROWS + tl.arange(0, ROWS)[:, None]
    k = col * span * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    xs = x.ptr + item * x.stride_weight + (m if places is None else m // share) * x.stride_n
    first = tl.load(xs + k * x.stride_k, (m < M) & (k < K), 0.0).to(tl.float32)
    largest = tl.max(_size(first), 1, keep_dims=True)
    for step in range(1, span):
        at = k + step * COLUMNS
        more = tl.load(xs + at * x.stride_k, (m < M) & (at < K), 0.0).to(tl.float32)
        largest = tl.maximum(largest, tl.max(_size(more), 1, keep_dims=True))
    if TOGETHER:
        largest = tl.max(largest, 0, keep_dims=True)
    scale = tl.where(largest > 0, tl.maximum(largest * (1 / 448), 1e-30), 1.0)
    inverse = tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
    if places is not None:
        m = tl.load(places + m, m < M, -1).to(tl.int64)
        m = tl.where(m < 0, M, m)
    first_row = row + tl.zeros((1, 1), tl.int64) if TOGETHER else m
    where = (
        scales.ptr
        + item * scales.stride_weight
        + first_row * scales.stride_n
        + col * scales.stride_k
    )
    tl.store(where, scale, first_row < M)
    outs = values.ptr + item * values.stride_weight + m * values.stride_n
    tl.store(outs + k, _rounded(first * inverse, scale, outs), (m < M) & (k < K))
    for step in range(1, span):
        at = k + step * COLUMNS
        more = tl.load(xs + at * x.stride_k, (m < M) & (at < K), 0.0).to(tl.float32)
        tl.store(outs + at, _rounded(more * inverse, scale, outs), (m < M) & (at < K))


@triton.jit
def _rounded(x: tl.tensor, scale: tl.tensor, outs: tl.tensor) -> tl.tensor:
    """An output that is wider than FP8 gets the values that the FP8 ones stand for."""
    values = x.to(tl.float8e4nv)
    return values if outs.dtype.element_ty.is_fp8() else values.to(tl.float32) * scale


@triton.jit
def _size(x: tl.tensor) -> tl.tensor:
    """A NaN does not count, so that it spoils only itself."""
    return tl.where(x == x, tl.abs(x), 0.0)


def quantize_fp8(
    program: Program,
    call: calls.QuantizeFp8[Operand],
    places: Operand | None = None,
    share: int | None = None,
) -> None:
    x, whole_rows, together = call.x.at_least(3), call.columns == -1, call.rows > 1
    items, m, k = call.values.at_least(3).shape
    if whole_rows:
        columns = power_of_two(2048, k, 16384)  # a row that fits is read only once
        rows, steps, column_ctas = max(4096 // columns, 1), ceil_div(k, columns), 1
    else:
        rows, columns = call.rows if together else 32, SCALE_BLOCK
        steps, column_ctas = 1, ceil_div(k, columns)
    program.launch(
        quantize,
        (items * ceil_div(m, rows) * column_ctas,),
        bank(call.values.at_least(3)),
        Bank(replace(call.scales, aligned=False), *call.scales.at_least(3).strides),
        bank(x),
        m,
        Hint(k),
        Hint(steps),
        places,
        share if places else None,
        ROWS=rows,
        COLUMNS=columns,
        TOGETHER=together,
        warps=8 if together else rows * columns // 1024,
        registers=128 if steps > 1 else 64 if whole_rows else None,
    )
