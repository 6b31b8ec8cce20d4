"""MXFP4 weights as FP8, for a product with FP8 rows.

A group's scale goes into its weights' exponent. They become e5m2, whose range holds them exactly
for scales down to 2^-26 of their row's largest, where e4m3 would end at 2^-14. Smaller groups are
zero, as they are beside fp16 rows.

A group has eight magnitudes, which fill two registers, and prmt looks four weights up in those at
once. Its selector is a nibble for each weight. Integer products move the codes' bits there, since
they do not share a pipe with prmt and lop3.
"""

from typing import NamedTuple

from segment_gemm.runtime.gluon_compat import gl, gluon

LEAST_FIELD = 228  # with this scale, a code of 0.5 is the smallest normal e5m2
EXCESS = gl.constexpr(2.0**12)  # the weights come out this much too large
_IO = gl.constexpr("=r,r,r,r,r,r,r")
_SPREAD = gl.constexpr("".join(f"mov.b32 ${nth}, $4;" for nth in range(4)))
_BYTES = 0x01010101
_E5M2 = {0: 0, 0.5: 4, 1: 8, 1.5: 10, 2: 12, 3: 14, 4: 16, 6: 18}  # with that scale


class _Bits(NamedTuple):
    """Some bits of a code's magnitude."""

    byte: str  # of its word
    mask: int
    shift: int = 0  # to the left, which puts them beside the others


class _Code(NamedTuple):
    parts: tuple[_Bits, ...]
    lowest: int  # of the three bits, once they are side by side
    sign: int  # its bit in the high byte
    magnitudes: tuple[float, ...] = tuple(_E5M2)  # by selector


_PLACES = (
    _Code((_Bits("low", 0xC0), _Bits("high", 0x01, 5)), 5, 7, (0, 2, 0.5, 3, 1, 4, 1.5, 6)),
    _Code((_Bits("low", 0x38),), 3, 4),
    _Code((_Bits("low", 0x07),), 0, 1),
    _Code((_Bits("high", 0x20), _Bits("high", 0x0C, 1)), 3, 6, (0, 1, 2, 4, 0.5, 1.5, 3, 6)),
)


@gluon.constexpr_function
def decode_ptx(place: int) -> str:
    """$0 = four weights, from four words in $1 and $2, and their step's scales in $3.

    ptxas computes once what repeats: a place's table, and the words' bytes.
    """
    code = _PLACES[place]
    lines = [
        ".reg .b32 low, high, signs, exponent, tiny, table0, table1, codes, a",
        "prmt.b32 low, $1, $2, 0x6240",  # of words 0, 2, 1 and 3
        "prmt.b32 high, $1, $2, 0x7351",
        "prmt.b32 signs, $1, $2, 0x7531",
        f"dp4a.u32.s32 exponent, $3, {1 << 8 * place}, {-LEAST_FIELD}",
        "shr.s32 tiny, exponent, 31",
        "mov.b32 codes, 0",
    ]
    for half in range(2):
        own = code.magnitudes[4 * half :][:4]
        least = int.from_bytes(bytes(_E5M2[each] for each in own), "little")
        doubling = int.from_bytes(bytes(4 * (each > 0) for each in own), "little")
        lines.append(f"mad.lo.u32 table{half}, exponent, {doubling}, {least}")
    for byte, mask, shift in code.parts:
        lines.append(f"lop3.b32 a, {byte}, {mask * _BYTES}, tiny, 0x40")  # a & b & ~c
        lines.append(f"mad.lo.u32 codes, a, {1 << shift}, codes")
    if code.lowest:  # in either way, the low half is that of (codes | codes >> 12) >> lowest
        lines.append(f"mul.hi.u32 a, codes, {0x1001 << 20 - code.lowest}")
    else:
        lines.append("dp2a.lo.u32.u32 a, codes, 0x1001, 0")
    lines.append("prmt.b32 a, table0, table1, a")
    if code.sign == 7:
        lines.append(f"lop3.b32 $0, signs, {_BYTES << 7}, a, 0xEA")  # a & b | c
    else:  # the factor's top bit is lost in the product, but keeps ptxas from making it a shift
        lines.append(f"and.b32 signs, signs, {_BYTES << code.sign}")
        lines.append(f"mad.lo.u32 $0, signs, {1 << 7 - code.sign | 1 << 31}, a")
    return f"{{ {'; '.join(lines)}; }}"


@gluon.jit
def decode(words: gl.tensor, scales: gl.tensor) -> gl.tensor:
    """A whole step of weights from its `words`, of which a thread holds runs of four in a row."""
    operands = words, scales[:, None]
    at = ()  # type: tuple[gl.tensor, ...]
    for place in gl.static_range(4):
        at += (gl.inline_asm_elementwise(decode_ptx(place), _IO, operands, gl.float8e5, False, 4),)
    joined = gl.join(gl.join(at[0], at[2]), gl.join(at[1], at[3])).permute(0, 2, 3, 1)
    joined = joined.reshape(words.shape[0], 4 * words.shape[1])
    joined = gl.convert_layout(joined, words.type.layout, assert_trivial=True)
    return gl.inline_asm_elementwise(_SPREAD, "=r,=r,=r,=r,r", (joined,), gl.int32, True, 4)


@gluon.jit
def operand(held: gl.tensor) -> gl.tensor:
    """From what `decode` returned. FP8 itself would be taken apart into bytes between two steps."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", (held,), gl.float8e5, True, 4)


@gluon.jit
def add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """Triton 3.9 would move a plain sum past the next product, which needs the registers of `b`."""
    return gl.inline_asm_elementwise("add.f32 $0, $1, $2;", "=r,r,r", (a, b), gl.float32, False, 1)
