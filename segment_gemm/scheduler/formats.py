"""The number formats of a GEMM's operands. Code asks the format, never a dtype's size."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

SCALE_BLOCK = 128  # FP8 scales cover this much of K, and of N


class Format(NamedTuple):
    name: str
    x_bits: int  # of one activation, as the tensor cores read it
    w_bits: int  # of one weight
    scale_k: int = 0  # how much of K shares a scale of x; 0 if x has no scales
    min_capability: int = 80

    @property
    def scaled(self) -> bool:
        return self.scale_k > 0

    @property
    def packed(self) -> bool:
        return self.w_bits == 4


HALF = Format("16-bit", x_bits=16, w_bits=16)
FP32 = Format("fp32", x_bits=32, w_bits=32)
FP8 = Format("FP8", x_bits=8, w_bits=8, scale_k=SCALE_BLOCK, min_capability=89)
W8A16 = Format("FP8", x_bits=16, w_bits=8, min_capability=89)  # only experts take these two
W8A32 = Format("FP8", x_bits=32, w_bits=8, min_capability=89)
W4A16 = Format("4-bit", x_bits=16, w_bits=4)  # its scales are part of the packed weights
W4A32 = Format("4-bit", x_bits=32, w_bits=4)
W4A8 = Format("FP8", x_bits=8, w_bits=4, min_capability=89)  # MXFP4 experts, and a scale a row

PACKED_K = 128  # a step of the 4-bit main loop, in which a row of weights is 32 words of 16 bits
PACKED_WORDS = PACKED_K // 4


@dataclass(frozen=True)
class Encoding:
    """What 4-bit weights mean. `reference.packed` has their layout in memory."""

    codes: Literal["int4", "e2m1"]
    group: int  # how much of K shares a scale
    scale: Literal["bf16", "fp16", "e8m0", "e5m3"]
    zero_points: bool = False

    @property
    def field_bits(self) -> int:
        """Of one group's scale, with its zero point."""
        return 32 if self.zero_points else 16 if self.codes == "int4" else 8

    @property
    def step_bits(self) -> int:
        """Of a row's fields in one step."""
        return PACKED_K // self.group * self.field_bits

    @property
    def step_words(self) -> int:
        """The 32-bit words that hold them. Two steps may share one."""
        return max(self.step_bits // 32, 1)

    def steps(self, k: int) -> int:
        return -(-k // PACKED_K)

    def scale_words(self, k: int) -> int:
        """The 32-bit words that hold the fields of one row, padded to whole steps."""
        return -(-self.steps(k) * self.step_bits // 32)


def int4_name(group: int, scale: str, zero_points: bool) -> str:
    return f"int4-g{group}-{scale}{'-zp' if zero_points else ''}"


# Saved weights state these names, so they never change.
ENCODINGS = {
    "mxfp4": Encoding("e2m1", 32, "e8m0"),
    "nvfp4": Encoding("e2m1", 16, "e5m3"),
    **{
        int4_name(group, scale, zero_points): Encoding("int4", group, scale, zero_points)
        for group in (32, 64, 128)
        for scale in ("bf16", "fp16")
        for zero_points in (False, True)
    },
}
