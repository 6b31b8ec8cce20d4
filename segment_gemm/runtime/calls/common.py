"""What the records of all operators share."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from segment_gemm.runtime import checks
from segment_gemm.runtime.operands import Operand
from segment_gemm.scheduler import formats
from segment_gemm.scheduler.formats import ENCODINGS, PACKED_WORDS, Encoding, Format

T = TypeVar("T", Tensor, Operand)
Count = Annotated[int, "SymInt"]  # it may vary under torch.compile without a new graph
WRITTEN = "written"  # marks an output other than the first


@dataclass
class Call:
    # The fields whose sizes follow the batch. One recorded program serves a range of those sizes.
    BATCHED: ClassVar[str] = ""

    @property
    def format(self) -> Format:
        """Of the weights. It picks the tiles and the main loop, and may rule out a GPU."""
        return formats.HALF


@dataclass
class Weights(Generic[T]):
    """Weights in any format: plain, FP8 with scales, or 4-bit as `reference.packed` lays out."""

    values: T
    scales: T | None = None
    name: str = ""  # of the encoding, if they are 4-bit
    depth: int = 0  # and then their K

    @property
    def encoding(self) -> Encoding:
        return ENCODINGS[self.name]

    @property
    def packed_scales(self) -> T:
        assert self.scales is not None, "4-bit weights always have scales"
        return self.scales

    @property
    def shape(self) -> tuple[int, ...]:
        if not self.name:
            return self.values.shape
        count, _, n = self.packed_scales.shape
        return count, n, self.depth

    def format(self, x: T, keep_rows: bool = False) -> Format:
        """Of their product with `x`, which FP8 weights quantise unless `keep_rows` is set."""
        if keep_rows and self.values.dtype in checks.FP8:
            return formats.W8A32 if x.dtype == torch.float32 else formats.W8A16
        if not self.name:
            return checks.format_of(self.values.dtype)
        return formats.W4A32 if x.dtype == torch.float32 else formats.W4A16

    def narrow(self, start: int, length: int) -> "Weights[T]":
        """Some of the E weights."""
        scales = None if self.scales is None else self.scales.narrow(0, start, length)
        return replace(self, values=self.values.narrow(0, start, length), scales=scales)

    def check(
        self,
        name: str,
        dtypes: tuple[torch.dtype, ...],
        device: torch.device,
        scale_name: str = "w_scale",
        listed: int = 0,
        **scale_forms: bool,
    ) -> None:
        """They are 4-bit, or of one of `dtypes`: a 3-D bank, or the first of `listed` matrices."""
        values: Any = self.values
        scales: Any = self.scales
        if not self.name:
            checks.tensor(name, values, 2 if listed else 3, dtypes, device)
            shape = (listed, *self.shape) if listed else self.shape
            return checks.w_scale(scale_name, scales, values, shape, **scale_forms)
        # The kernels trust the buffers' shapes, which a cast or an assignment could have changed.
        if self.name not in ENCODINGS:
            raise ValueError(f"{name} has the unknown encoding {self.name!r}")
        checks.tensor(name, values, 3, (torch.int16,), device)
        checks.tensor(f"{name}.scales", scales, 3, (torch.int32,), device)
        count, n, k = self.shape
        checks.shape(f"{name}.words", values, (count, self.encoding.steps(k), n * PACKED_WORDS))
        checks.shape(f"{name}.scales", scales, (count, 1 + self.encoding.scale_words(k), n))
