"""The records of the LoRA calls."""

from dataclasses import dataclass
from typing import Generic

from segment_gemm.scheduler.formats import SCALE_BLOCK, Format

from .common import Call, Count, T, Weights
from .gemm import QuantizeFp8


@dataclass
class LoraPlan(Call, Generic[T]):
    BATCHED = "plan token_slots capacity"

    plan: T  # laid out by `scheduler.lora.layout`
    token_slots: T
    capacity: Count
    slots: Count
    backend: str


@dataclass
class TokenSlots(Call, Generic[T]):
    """Gives each token its request's adapter. Both tensors are dense, and int32.

    The table's first row holds the number of names, and 1 if they have lengths. Each name then has
    a row: its slot, the bits of its fp32 strength, and the end of its tokens. With no lengths, the
    names share out the `rows` of the batch if they can; otherwise each has one row. Any tokens that
    are left get slot -1. If there are fewer tokens than the lengths add up to, whose they are is
    unknown, and every strength is NaN.
    """

    BATCHED = "out table rows"

    out: T  # [tokens, 2]: the first two columns of each token's name
    table: T  # [1 + names or more, 3]
    rows: Count
    backend: str


@dataclass
class LinearAdapters(Generic[T]):
    """LoRA on a linear layer, by slice. Shrink leaves `b` empty, and expand leaves `a` empty."""

    a: list[T]
    b: list[T]
    plan: T
    ranks: T | None
    scales: T | None
    affine: list[T]
    capacity: Count  # this and `slots` are the plan's
    slots: Count


@dataclass
class LoraShrink(Call, Generic[T]):
    BATCHED = "out x lora_plan lora_capacity"

    out: T  # h: [slices, T, R], or [splits, slices, T, R] with `split`
    x: T
    lora: LinearAdapters[T]
    fill: bool  # rows with no adapter are written as zero
    split: bool  # the partial sums along K are left for expand to add
    backend: str


@dataclass
class LoraExpand(Call, Generic[T]):
    BATCHED = "y h lora_plan lora_capacity"

    y: T
    h: T
    lora: LinearAdapters[T]
    accumulate: bool
    backend: str


@dataclass
class LoraAddDelta(Call, Generic[T]):
    BATCHED = "y x lora_plan lora_capacity"

    y: T
    x: T
    lora: LinearAdapters[T]
    backend: str

    def expand(self, h: T) -> LoraExpand[T]:
        """Its second half."""
        return LoraExpand(self.y, h, self.lora, accumulate=True, backend=self.backend)


@dataclass
class LoraLinear(Call, Generic[T]):
    BATCHED = "out x x_fp8 x_scale h lora_plan lora_capacity"

    out: T
    x: T
    weight: Weights[T]  # one matrix
    x_fp8: T | None  # x as an FP8 weight takes it, if the caller has already quantised it
    x_scale: T | None
    bias: T | None
    h: T | None  # shrink's partial sums, if the caller already has them
    lora: LinearAdapters[T]
    backend: str

    @property
    def format(self) -> Format:
        return self.weight.format(self.x)

    @property
    def scales_per_row(self) -> int:
        """Of x, once it is quantised for an FP8 weight: as many as that has along K."""
        scales = self.weight.scales
        return scales.shape[1] if scales is not None and scales.ndim else 1

    def quantize(self, values: T, scales: T) -> QuantizeFp8[T]:
        columns = SCALE_BLOCK if self.scales_per_row > 1 else -1
        return QuantizeFp8(scales, values, self.x, rows=1, columns=columns, backend=self.backend)

    def delta(self) -> LoraAddDelta[T]:
        """What it adds to the base product."""
        return LoraAddDelta(self.out, self.x, self.lora, self.backend)
