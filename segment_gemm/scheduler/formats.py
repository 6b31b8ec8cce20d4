"""The number formats of a GEMM's operands. Code asks the format, never a dtype's size."""

from typing import NamedTuple

SCALE_BLOCK = 128  # FP8 scales cover this much of K, and of N


class Format(NamedTuple):
    name: str
    x_bits: int  # of one activation, as the tensor cores read it
    w_bits: int  # of one weight
    scale_k: int = 0  # how much of K shares a scale; 0 for a format with no scales
    min_capability: int = 80

    @property
    def scaled(self) -> bool:
        return self.scale_k > 0


HALF = Format("16-bit", x_bits=16, w_bits=16)
FP32 = Format("fp32", x_bits=32, w_bits=32)
FP8 = Format("FP8", x_bits=8, w_bits=8, scale_k=SCALE_BLOCK, min_capability=89)
