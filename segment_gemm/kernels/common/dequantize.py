"""The main loop for 4-bit weights. `reference.packed` describes their layout.

The weights are dequantised in registers, so they are the product's left operand, and the rows of x
its right one. The PTX works on two weights at once. `_decode_plainly` computes the same values for
fp32 rows and for Triton's interpreter.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from segment_gemm.runtime import calls
from segment_gemm.runtime.operands import Bank, Matrix, Operand, bank
from segment_gemm.scheduler import Device
from segment_gemm.scheduler.formats import PACKED_K, PACKED_WORDS, Encoding
from segment_gemm.scheduler.gemm import scales_sums
from segment_gemm.scheduler.tiles import Tile, ceil_div

_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)
_STEP, _SLICE = tl.constexpr(PACKED_K), tl.constexpr(PACKED_WORDS)


@dataclass(frozen=True)
class Loop:
    """What `packed_product` is compiled for."""

    encoding: Encoding
    depth: int  # as a constant, it leaves a mask along K only on slices that can reach past the end
    stages: int
    k_slices: int = 1  # runs of steps, each for warps of its own
    scales_sums: bool = False  # a step is one group, whose scale multiplies its few sums instead

    @property
    def steps(self) -> int:
        return self.encoding.steps(self.depth)

    @property
    def run(self) -> int:
        """The steps of one slice. It starts at the start of a word of scales."""
        shared = 2 if self.k_slices > 1 and self.encoding.step_bits < 32 else 1
        return ceil_div(self.steps, self.k_slices * shared) * shared

    @property
    def whole_places(self) -> int:
        """Those that lie within K in every step."""
        last_step = self.depth - (self.k_slices * self.run - 1) * PACKED_K
        return max(last_step, 0) // PACKED_WORDS


def loop_of(packed: calls.Weights[Operand], tile: Tile, device: Device) -> Loop:
    sums = scales_sums(packed.encoding, tile, device)
    return Loop(packed.encoding, packed.depth, tile.stages, tile.k_slices, sums)


class _Half(NamedTuple):
    """Bit patterns of a 16-bit type."""

    ptx: str
    one: int
    whole: int  # the power of two whose last mantissa bit counts 1


_HALVES = {"bf16": _Half("bf16x2", 0x3F80, 0x4300), "fp16": _Half("f16x2", 0x3C00, 0x6400)}
_SIGN = 0x8000

# Where an E2M1 code's bits go: (shift to the left, mask) for each of a word's four places. They
# then read as the value over 2^126 in bf16, and over 2^14 in fp16. The scale makes up for that.
_E2M1_MOVES = {
    "bf16": (
        ((0, 0x81C0),),
        ((3, 0x81C0),),
        ((6, 0x81C0),),
        ((1, _SIGN), (-3, 0x0180), (-7, 0x0040)),
    ),
    "fp16": (
        ((0, _SIGN), (3, 0x0E00)),
        ((3, _SIGN), (6, 0x0E00)),
        ((6, _SIGN), (9, 0x0E00)),
        ((1, _SIGN), (0, 0x0C00), (-4, 0x0200)),
    ),
}


@triton.constexpr_function
def _both(bits: int) -> str:
    return f"0x{bits:04x}{bits:04x}"


@triton.constexpr_function
def negated_whole(dtype: tl.dtype) -> int:
    """With a zero point z in its last bits, this takes whole + q to q - z."""
    return _SIGN | _HALVES[dtype.name].whole


@triton.constexpr_function
def decode_ptx(encoding: Encoding, dtype: tl.dtype, place: int, scaled: bool = True) -> str:
    """$0 = two weights, from two words in $1, their scale in $2 and any zero point's offset in $3.

    lop3 with 0xea is (a & b) | c. Before sm90, fma is the only arithmetic on bf16.
    """
    half, codes = _HALVES[dtype.name], encoding.codes
    start = half.whole if codes == "int4" else 0
    moves = ((-4 * place, 0x000F),) if codes == "int4" else _E2M1_MOVES[dtype.name][place]
    lines = [".reg .b32 a, b, c", f"mov.b32 a, {_both(start)}"]
    for shift, mask in moves:
        lines.append(f"{'shl' if shift >= 0 else 'shr'}.b32 b, $1, {abs(shift)}")
        lines.append(f"lop3.b32 a, b, {_both(mask)}, a, 0xea")
    if codes == "int4":
        offset = "$3" if encoding.zero_points else _both(negated_whole(dtype) | 8)
        lines += [f"mov.b32 b, {_both(half.one)}", f"mov.b32 c, {offset}"]
        lines.append(f"fma.rn.{half.ptx} a, a, b, c")
    if scaled:
        lines += [f"mov.b32 b, {_both(_SIGN)}", f"fma.rn.{half.ptx} a, a, $2, b"]
    lines.append("mov.b32 $0, a")
    return f"{{ {'; '.join(lines)}; }}"


@triton.jit
def _as(bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return bits.to(tl.int16).to(dtype, bitcast=True)


@triton.jit
def _scale(field: tl.tensor, ENCODING: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """In `dtype`. An E2M1 scale is 2^14 too large in fp16, and otherwise 2^126."""
    if ENCODING.codes == "int4":
        return _as(field, tl.bfloat16 if ENCODING.scale == "bf16" else tl.float16).to(dtype)
    else:
        E8M0: tl.constexpr = ENCODING.scale == "e8m0"
        byte = field & 255
        if dtype == tl.float16:  # its five exponent bits are the last of bf16's eight
            return _as(tl.maximum(byte - 224, 0) << 10 if E8M0 else byte << 7, dtype)
        else:
            return _as(byte << 7 if E8M0 else byte << 4 | 224 << 7, tl.bfloat16).to(dtype)


@triton.jit
def _field(
    words: tl.tuple, step: tl.tensor, GROUP: tl.constexpr, ENCODING: tl.constexpr
) -> tl.tensor:
    """Of a step's group number GROUP, in the low bits."""
    BITS: tl.constexpr = ENCODING.field_bits
    if ENCODING.step_bits < 32:  # two steps share a word
        return words[0] >> step % 2 * BITS
    else:
        return words[GROUP * BITS // 32] >> GROUP * BITS % 32


@triton.jit
def _decode_plainly(
    words: tl.tensor, scale: tl.tensor, zero: tl.tensor, PLACE: tl.constexpr, ENCODING: tl.constexpr
) -> tl.tensor:
    bits = words.to(tl.int32)
    if ENCODING.codes == "int4":
        values = ((bits >> 4 * PLACE & 15) - zero).to(tl.float32)
    else:
        if PLACE < 3:
            bits = bits << 3 * PLACE & 0x81C0
        else:
            bits = bits << 1 & 0x8000 | bits >> 3 & 0x0180 | bits >> 7 & 0x0040
        values = (bits << 16).to(tl.float32, bitcast=True)
        if scale.dtype == tl.float16:
            values *= 2.0**112
    return (values * scale.to(tl.float32)).to(scale.dtype)


@triton.jit
def scales_at(
    words: tl.tuple,
    step: tl.tensor,
    PLACE: tl.constexpr,
    ENCODING: tl.constexpr,
    dtype: tl.constexpr,
) -> Any:
    """A column of scales for each of the one or two groups at a place, and the first one's field.

    `words` are the step's words of scales.
    """
    FIRST: tl.constexpr = PLACE * _SLICE // ENCODING.group
    field = _field(words, step, FIRST, ENCODING)[:, None]
    scales = (_scale(field, ENCODING, dtype),)  # type: tuple[tl.tensor, ...]
    if _COMPILED and ENCODING.scale == "e8m0" and dtype == tl.bfloat16:
        # The same bits in one instruction, which does not share a pipe with the weights' lop3.
        asm: tl.constexpr = f"dp4a.u32.u32 $0, $1, {128 << 8 * FIRST}, 0;"
        bits = tl.inline_asm_elementwise(asm, "=r,r", [words[0]], tl.int32, True, 1)
        scales = (_as(bits[:, None], dtype),)
    if ENCODING.group < _SLICE:
        scales += (_scale(_field(words, step, FIRST + 1, ENCODING)[:, None], ENCODING, dtype),)
    return scales, field


@triton.jit
def _side_by_side(scales: tl.tuple) -> tl.tensor:
    """If the weights depended on a constant tensor, such as a mask, Triton would compute them in
    another layout and pass them through shared memory."""
    if len(scales) == 1:
        return scales[0]
    else:
        both = tl.join(scales[0], scales[1]).broadcast_to(scales[0].shape[0], _SLICE // 2, 2)
        return both.permute(0, 2, 1).reshape(scales[0].shape[0], _SLICE)


@triton.jit
def decode(
    words: tl.tensor,
    scale: tl.tensor,
    field: tl.tensor,
    PLACE: tl.constexpr,
    ENCODING: tl.constexpr,
    SCALED: tl.constexpr = True,
) -> tl.tensor:
    """The weights at one place of `words`: a slice of 32 along K, in the dtype of `scale`."""
    dtype: tl.constexpr = scale.dtype
    if _COMPILED and dtype != tl.float32:
        operands = (words, scale)  # type: tuple[tl.tensor, ...]
        if ENCODING.zero_points:
            operands += (_as(field >> 16 | negated_whole(dtype), dtype),)
        ptx: tl.constexpr = decode_ptx(ENCODING, dtype, PLACE, SCALED)
        registers: tl.constexpr = "=r,r,r,r" if ENCODING.zero_points else "=r,r,r"
        return tl.inline_asm_elementwise(ptx, registers, operands, scale.dtype, True, 2)
    else:
        zero = field >> 16 if ENCODING.zero_points else 8
        factor = scale if SCALED else tl.zeros_like(scale) + 1
        return _decode_plainly(words, factor, zero, PLACE, ENCODING)


@triton.jit
def _for_each_slice(values: tl.tensor, LOOP: tl.constexpr) -> Any:
    """`values` once for each slice of K, and the slice of each entry."""
    SLICES: tl.constexpr = LOOP.k_slices
    COUNT: tl.constexpr = values.shape[0]
    if SLICES == 1:
        return values, 0
    else:
        repeated = values[None, :].broadcast_to(SLICES, COUNT).reshape(SLICES * COUNT)
        return repeated, tl.arange(0, SLICES * COUNT) // COUNT


@triton.jit
def packed_product(
    x: Matrix,
    x_rows: tl.tensor,
    x_live: tl.tensor,
    words: Bank,
    scales: Bank,
    weight: tl.tensor,
    w_rows: tl.tensor,
    w_live: tl.tensor,
    LOOP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """[m, n] from the numbers of m rows of x, and of n rows of one weight.

    The banks are those of `banks`. A column that is not `w_live` repeats the weight's first row.

    Slices of K stand side by side in one wider product, as further rows of both operands. With few
    rows of x that costs nothing, since the tensor cores take at least eight. The blocks on its
    diagonal are then added up.
    """
    dtype: tl.constexpr = x.ptr.dtype.element_ty
    ENCODING: tl.constexpr = LOOP.encoding
    SLICES: tl.constexpr = LOOP.k_slices
    STEP_BITS: tl.constexpr = ENCODING.step_bits
    STEP_WORDS: tl.constexpr = ENCODING.step_words
    SCALED: tl.constexpr = not LOOP.scales_sums
    word_step, scale_step = tl.cast(words.stride_k, tl.int64), tl.cast(scales.stride_k, tl.int64)
    i, own, weight = tl.arange(0, _SLICE), tl.where(w_live, w_rows, 0), weight.to(tl.int64)
    first_scales = scales.ptr + weight * scales.stride_weight
    multipliers = tl.load(first_scales + own.to(tl.int64) * scales.stride_n)

    n, w_slice = _for_each_slice(own.to(tl.int64), LOOP)
    m, x_slice = _for_each_slice(x_rows.to(tl.int64), LOOP)
    x_live, _ = _for_each_slice(x_live, LOOP)
    skipped = tl.zeros(n.shape, tl.int32) + w_slice * LOOP.run  # steps
    k = i[:, None] + x_slice * (LOOP.run * _STEP)
    word_ptrs = words.ptr + weight * words.stride_weight + skipped[:, None] * word_step
    word_ptrs += (n[:, None] * _SLICE + i[None, :]) * words.stride_n
    scale_ptrs = first_scales + n * scales.stride_n + (1 + skipped * STEP_BITS // 32) * scale_step
    x_ptrs = x.ptr + m[None, :] * x.stride_row + k.to(tl.int64) * x.stride_col
    x_step = tl.cast(x.stride_col, tl.int64) * _SLICE
    acc = tl.zeros((n.shape[0], m.shape[0]), tl.float32)
    # Triton loads the scales ahead only if the loop itself names its stages.
    for step in tl.range(LOOP.run, num_stages=LOOP.stages):
        exists = tl.full(n.shape, True, tl.int1)
        if SLICES * LOOP.run > LOOP.steps:
            exists = skipped < LOOP.steps - step
        codes = tl.load(word_ptrs, exists[:, None], 0)
        scale_words = ()  # type: tuple[tl.tensor, ...]
        for word in tl.static_range(STEP_WORDS):
            at = (step * STEP_BITS // 32 + word) * scale_step
            scale_words += (tl.load(scale_ptrs + at, exists, 0),)
        sums = acc if SCALED else tl.zeros_like(acc)
        for place in tl.static_range(4):
            live = x_live[None, :]
            if place >= LOOP.whole_places:
                live &= k < LOOP.depth - step * _STEP - place * _SLICE
            rows = tl.load(x_ptrs + place * x_step, live, 0.0)
            columns, field = scales_at(scale_words, step, place, ENCODING, dtype)
            weights = decode(codes, _side_by_side(columns), field, place, ENCODING, SCALED)
            sums = tl.dot(weights, rows, sums, input_precision=PRECISION)
        acc = sums if SCALED else acc + sums * columns[0].to(tl.float32)
        word_ptrs += word_step
        x_ptrs += 4 * x_step
    if SLICES > 1:
        acc = tl.where(w_slice[:, None] == x_slice[None, :], acc, 0.0)
        acc = tl.sum(tl.sum(acc.reshape(SLICES, own.shape[0], SLICES, x_rows.shape[0]), 2), 0)
    return (acc * multipliers.to(tl.float32, bitcast=True)[:, None]).T


def banks(packed: calls.Weights[Operand]) -> tuple[Bank, Bank]:
    """The words and the scales. `stride_k` leads to the next step, or the next word of scales."""
    return bank(packed.values.transposed()), bank(packed.packed_scales.transposed())
