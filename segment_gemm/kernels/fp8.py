"""FP8 scales as the main loops read them, and the kernel that quantises."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..scheduler.tiles import SCALE_BLOCK, ceil_div
from .common import depend
from .operands import Bank, Hint, Operand, bank
from .program import ALL_REGISTERS, Program

BLOCK = tl.constexpr(SCALE_BLOCK)
BLOCK_SHIFT = tl.constexpr(SCALE_BLOCK.bit_length() - 1)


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


def scales_of(x: Operand | None, w: Operand | None, weights: Operand) -> Scales:
    """`w` is [E], or 3-D and indexed like `weights`, [E, N, K]."""

    def pointer(scale: Operand | None) -> Operand:
        absent = Operand(weights.slot, torch.float32, (0,), (1,))
        return replace(scale or absent, aligned=False)

    def strides(scale: Operand | None) -> list[int]:
        sizes, steps = (scale.shape, scale.strides) if scale else ((), ())
        return [step * (size > 1) for size, step in zip(sizes, steps, strict=True)]

    x_weight, x_row, x_step = [0, 0, 0, *strides(x)][-3:]
    if x and len(x.shape) == 3:
        x_weight -= x.shape[1] * x_row  # rows are numbered on from one weight to the next
    per_channel = w and w.shape[1:] == (weights.shape[1], 1)
    w_fields = [*strides(w), 0, 0, 0][:3] + [0 if per_channel else BLOCK_SHIFT.value]
    x_fields = pointer(x), x_row, x_step, x_weight, int(x is not None)
    return Scales(*x_fields, pointer(w), *w_fields, int(w is not None))  # type: ignore[call-arg]


@triton.jit
def of_rows(scales: Scales, rows: tl.tensor, live: tl.tensor, weight: tl.tensor) -> Any:
    """For `load_scales`: the scales of these rows of x."""
    at = rows.to(tl.int64) * scales.x_row + weight.to(tl.int64) * scales.x_weight
    return scales.x_ptr + at, live & (scales.x_given != 0) & (weight >= 0), scales.x_step


@triton.jit
def of_columns(scales: Scales, n: tl.tensor, live: tl.tensor, weight: tl.tensor) -> Any:
    """For `load_scales`: the scales of these output columns."""
    at = weight.to(tl.int64) * scales.w_weight + (n >> scales.w_shift).to(tl.int64) * scales.w_col
    return scales.w_ptr + at, live & (scales.w_given != 0) & (weight >= 0), scales.w_step


@triton.jit
def sides(
    scales: Scales,
    rows: tl.tensor,
    live: tl.tensor,
    n: tl.tensor,
    inside: tl.tensor,
    weight: tl.tensor,
) -> Any:
    return of_rows(scales, rows, live, weight), of_columns(scales, n, inside, weight)


@triton.jit
def load_scales(side: tl.tuple, k: tl.tensor, depth: tl.tensor) -> tl.tensor:
    """The scales at `k` of `depth`; 1 where there is none."""
    return tl.load(side[0] + tl.cast(k // BLOCK, tl.int64) * side[2], side[1] & (k < depth), 1.0)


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
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOGETHER: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A block takes ROWS rows by `span` steps, with a scale for each or one TOGETHER."""
    depend(PDL)
    across, down = tl.cdiv(K, span * COLUMNS), tl.cdiv(M, ROWS)
    block = tl.program_id(0).to(tl.int64)
    col, row, item = block % across, block // across % down, block // across // down
    m, k = (
        row * ROWS + tl.arange(0, ROWS)[:, None],
        col * span * COLUMNS + tl.arange(0, COLUMNS)[None, :],
    )
    xs = x.ptr + item * x.stride_weight + m * x.stride_n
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
    first_row = row + tl.zeros((1, 1), tl.int64) if TOGETHER else m
    where = (
        scales.ptr
        + item * scales.stride_weight
        + first_row * scales.stride_n
        + col * scales.stride_k
    )
    tl.store(where, scale, first_row < M)
    outs = values.ptr + item * values.stride_weight + m * values.stride_n
    tl.store(outs + k, (first * inverse).to(tl.float8e4nv), (m < M) & (k < K))
    for step in range(1, span):
        at = k + step * COLUMNS
        more = tl.load(xs + at * x.stride_k, (m < M) & (at < K), 0.0).to(tl.float32)
        tl.store(outs + at, (more * inverse).to(tl.float8e4nv), (m < M) & (at < K))


@triton.jit
def _size(x: tl.tensor) -> tl.tensor:
    """A NaN does not count, so that it spoils only itself."""
    return tl.where(x == x, tl.abs(x), 0.0)


def build_quantize(
    program: Program, scales: Operand, values: Operand, x: Operand, block: tuple[int, int]
) -> None:
    def stacked(operand: Operand) -> Operand:
        flat = len(operand.shape) == 2
        return replace(
            operand, shape=(1,) * flat + operand.shape, strides=(0,) * flat + operand.strides
        )

    (items, m, k), whole_rows, together = stacked(x).shape, block[1] == -1, block[0] > 1
    rows, columns = (2, 2048) if whole_rows else (block[0] if together else 32, SCALE_BLOCK)
    span = ceil_div(k, columns) if whole_rows else 1
    grid = (items * ceil_div(m, rows) * (1 if whole_rows else ceil_div(k, columns)),)
    loose = Bank(replace(scales, aligned=False), *stacked(scales).strides)
    args = bank(stacked(values)), loose, bank(stacked(x)), m, Hint(k), span
    options: dict[str, Any] = {"ROWS": rows, "COLUMNS": columns, "TOGETHER": together}
    options["registers"] = ALL_REGISTERS if whole_rows else None
    program.launch(quantize, grid, *args, warps=8 if together else 4, **options)
