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
from segment_gemm.runtime.operands import Bank, Operand, bank
from segment_gemm.scheduler.formats import PACKED_K, PACKED_WORDS, Encoding

_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)
_STEP, _SLICE = tl.constexpr(PACKED_K), tl.constexpr(PACKED_WORDS)


@dataclass(frozen=True)
class Loop:
    """What `packed_product` is compiled for."""

    encoding: Encoding
    depth: int  # as a constant, it leaves a mask along K only on slices that can reach past the end
    stages: int

    @property
    def steps(self) -> int:
        return self.encoding.steps(self.depth)

    @property
    def whole_slices(self) -> int:
        """Of the last step."""
        return ((self.depth - 1) % PACKED_K + 1) // PACKED_WORDS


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
def decode_ptx(encoding: Encoding, dtype: tl.dtype, place: int) -> str:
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
    lines += [f"mov.b32 b, {_both(_SIGN)}", f"fma.rn.{half.ptx} $0, a, $2, b"]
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
) -> tl.tensor:
    """The weights at one place of `words`: a slice of 32 along K, in the dtype of `scale`."""
    dtype: tl.constexpr = scale.dtype
    if _COMPILED and dtype != tl.float32:
        operands = (words, scale)  # type: tuple[tl.tensor, ...]
        if ENCODING.zero_points:
            operands += (_as(field >> 16 | negated_whole(dtype), dtype),)
        ptx: tl.constexpr = decode_ptx(ENCODING, dtype, PLACE)
        registers: tl.constexpr = "=r,r,r,r" if ENCODING.zero_points else "=r,r,r"
        return tl.inline_asm_elementwise(ptx, registers, operands, scale.dtype, True, 2)
    else:
        zero = field >> 16 if ENCODING.zero_points else 8
        return _decode_plainly(words, scale, zero, PLACE, ENCODING)


@triton.jit
def packed_product(
    x_rows: tl.tensor,
    x_live: tl.tensor,
    stride_xk: tl.tensor,
    words: Bank,
    scales: Bank,
    weight: tl.tensor,
    w_rows: tl.tensor,
    w_live: tl.tensor,
    LOOP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """[m, n] from pointers to m rows of x, and the numbers of n rows of one weight.

    The banks are those of `banks`. A column that is not `w_live` repeats the weight's first row.
    """
    dtype: tl.constexpr = x_rows.dtype.element_ty
    ENCODING: tl.constexpr = LOOP.encoding
    STEP_BITS: tl.constexpr = ENCODING.step_bits
    STEP_WORDS: tl.constexpr = ENCODING.step_words
    i, n, weight = tl.arange(0, _SLICE), tl.where(w_live, w_rows, 0), weight.to(tl.int64)
    word_ptrs = words.ptr + weight * words.stride_weight
    word_ptrs += (n.to(tl.int64)[:, None] * _SLICE + i[None, :]) * words.stride_n
    scale_ptrs = scales.ptr + weight * scales.stride_weight + n.to(tl.int64) * scales.stride_n
    x_ptrs = x_rows[None, :] + i.to(tl.int64)[:, None] * stride_xk
    word_step, scale_step = tl.cast(words.stride_k, tl.int64), tl.cast(scales.stride_k, tl.int64)
    x_step = tl.cast(stride_xk, tl.int64) * _SLICE
    multipliers = tl.load(scale_ptrs).to(tl.float32, bitcast=True)
    acc = tl.zeros((w_rows.shape[0], x_rows.shape[0]), tl.float32)
    # Triton loads the scales ahead only if the loop itself names its stages.
    for step in tl.range(LOOP.steps, num_stages=LOOP.stages):
        codes = tl.load(word_ptrs)
        scale_words = ()  # type: tuple[tl.tensor, ...]
        for word in tl.static_range(STEP_WORDS):
            scale_words += (tl.load(scale_ptrs + (1 + step * STEP_BITS // 32 + word) * scale_step),)
        for place in tl.static_range(4):
            live = x_live[None, :]
            if place >= LOOP.whole_slices:
                live &= i[:, None] < LOOP.depth - step * _STEP - place * _SLICE
            rows = tl.load(x_ptrs + place * x_step, live, 0.0)
            own, field = scales_at(scale_words, step, place, ENCODING, dtype)
            weights = decode(codes, _side_by_side(own), field, place, ENCODING)
            acc = tl.dot(weights, rows, acc, input_precision=PRECISION)
        word_ptrs += word_step
        x_ptrs += 4 * x_step
    return (acc * multipliers[:, None]).T


def banks(packed: calls.Packed[Operand]) -> tuple[Bank, Bank]:
    """The words and the scales. `stride_k` leads to the next step, or the next word of scales."""
    return bank(packed.words.transposed()), bank(packed.scales.transposed())
