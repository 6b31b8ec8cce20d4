"""The records of the GEMM calls."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Any, Generic

from segment_gemm.runtime.checks import format_of
from segment_gemm.scheduler import formats
from segment_gemm.scheduler.formats import Format
from segment_gemm.scheduler.tiles import ceil_div

from .common import WRITTEN, Call, Count, T, Weights

GROUPED_ALIGNMENT = 16  # elements between the starts of `GroupedGemm`'s results


class _Product(Call):
    @property
    def format(self: Any) -> Format:
        return Weights.format(self.weights, self.x)


@dataclass
class SegmentGemm(_Product, Generic[T]):
    BATCHED = "out x offsets indices x_scale count"

    out: T
    x: T
    weights: Weights[T]  # a 3-D bank, or the first of a list of matrices
    other_weights: list[T]  # the rest of that list
    offsets: T
    indices: T | None
    x_scale: T | None
    form: str  # of `offsets`: "indptr", "ends" or "lens"
    count: Count  # of segments
    column_major: bool
    fill: bool  # rows in no segment are written as zero
    backend: str
    check: bool

    @property
    def listed(self) -> list[T]:
        """The matrices, or none for a bank."""
        matrices: list[Any] = [self.weights.values, *self.other_weights]
        return matrices if matrices[0].ndim == 2 else []

    @property
    def bank_shape(self) -> tuple[int, ...]:
        """Of the weights, as if they were stacked."""
        shape: tuple[int, ...] = self.weights.shape
        return (1 + len(self.other_weights), *shape) if len(shape) == 2 else (*shape,)

    @property
    def num_offsets(self) -> int:
        return self.count + 1 if self.form == "indptr" else self.count


@dataclass
class MaskedGemm(_Product, Generic[T]):
    BATCHED = "out x x_scale expected"

    out: T
    x: T
    weights: Weights[T]
    counts: T
    x_scale: T | None
    expected: Count  # the mean of `counts`, or -1 if it is not known
    fill: bool  # rows past a count are written as zero
    backend: str


@dataclass
class ContiguousGemm(_Product, Generic[T]):
    BATCHED = "out x m_indices x_scale"

    out: T
    x: T
    weights: Weights[T]
    m_indices: T
    x_scale: T | None
    backend: str

    @property
    def max_runs(self) -> int:
        """Of equal indices: one for each expert or for each block of DeepGEMM's, whichever are
        more, with padding before, between and after them."""
        return 2 * max(self.weights.shape[0], ceil_div(self.x.shape[0], 128)) + 1

    def segments(self, indptr: T, indices: T) -> SegmentGemm[T]:
        """The same product, given its runs."""
        return SegmentGemm(
            out=self.out,
            x=self.x,
            weights=self.weights,
            other_weights=[],
            offsets=indptr,
            indices=indices,
            x_scale=self.x_scale,
            form="indptr",
            count=indices.shape[0],
            column_major=True,
            fill=False,
            backend=self.backend,
            check=False,
        )


@dataclass
class RaggedK(Call, Generic[T]):
    """out[group] = a[its rows].T @ b[its rows]"""

    BATCHED = "a b"

    out: T  # [G, M, N]
    a: T  # [K, M]
    b: T  # [K, N]
    offs: T  # the groups' ends
    backend: str

    @property
    def format(self) -> Format:
        return format_of(self.b.dtype)


@dataclass
class GroupedGemm(Call, Generic[T]):
    out: T  # flat; it holds each problem's result, contiguous, from its entry in `starts`
    xs: list[T]
    ws: list[T]
    backend: str

    @property
    def format(self) -> Format:
        return format_of(self.ws[0].dtype)

    def starts(self) -> list[int]:
        """Where each result starts, and then the size of `out`."""
        sizes = (x.shape[0] * w.shape[1] for x, w in zip(self.xs, self.ws, strict=True))
        padded: list[int] = [
            ceil_div(size, GROUPED_ALIGNMENT) * GROUPED_ALIGNMENT for size in sizes
        ]
        return [0, *accumulate(padded)]


@dataclass
class PadSegments(Call, Generic[T]):
    BATCHED = "both indptr"

    both: T  # the padded offsets, then each row's padded row
    indptr: T
    multiple: Count
    backend: str


@dataclass
class QuantizeFp8(Call, Generic[T]):
    BATCHED = "scales values x"

    scales: T
    values: Annotated[T, WRITTEN]
    x: T
    rows: int  # of a block that shares a scale
    columns: int  # -1 for whole rows
    backend: str

    @property
    def format(self) -> Format:
        return formats.FP8
