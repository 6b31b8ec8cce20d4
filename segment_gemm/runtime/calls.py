"""The arguments of each operator, declared once.

`ops.Op` derives the operator's torch schema from a record's fields. The check and the reference
get a record of tensors, and the launcher gets the same record of `Operand`s. The first field is the
output, which the operator writes.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Any, ClassVar, Generic, NamedTuple, TypeVar

from torch import Tensor

from segment_gemm.scheduler import formats
from segment_gemm.scheduler.formats import ENCODINGS, Encoding, Format
from segment_gemm.scheduler.tiles import ceil_div

from .checks import format_of, packed_format
from .operands import Operand

T = TypeVar("T", Tensor, Operand)
Count = Annotated[int, "SymInt"]  # it may vary under torch.compile without a new graph
WRITTEN = "written"  # marks an output other than the first

GROUPED_ALIGNMENT = 16  # elements between the starts of `GroupedGemm`'s results


@dataclass
class Call:
    # The fields whose sizes follow the batch. One recorded program serves a range of those sizes.
    BATCHED: ClassVar[str] = ""

    @property
    def format(self) -> Format:
        """Of the weights. It picks the tiles and the main loop, and may rule out a GPU."""
        return formats.HALF


@dataclass
class Packed(Generic[T]):
    """4-bit weights. `reference.packed` describes the two tensors."""

    words: T
    scales: T
    name: str  # of the encoding
    depth: int  # K

    @property
    def encoding(self) -> Encoding:
        return ENCODINGS[self.name]

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.scales.shape[0], self.scales.shape[2], self.depth

    def narrow(self, start: int, length: int) -> "Packed[T]":
        """Some of the E weights."""
        words, scales = self.words.narrow(0, start, length), self.scales.narrow(0, start, length)
        return Packed(words, scales, self.name, self.depth)


@dataclass
class SegmentGemm(Call, Generic[T]):
    BATCHED = "out x offsets indices x_scale count"

    out: T
    x: T
    weights: list[T]  # one 3-D bank, or a 2-D tensor for each weight
    offsets: T
    indices: T | None
    x_scale: T | None
    w_scale: T | None
    form: str  # of `offsets`: "indptr", "ends" or "lens"
    count: Count  # of segments
    column_major: bool
    fill: bool  # rows in no segment are written as zero
    backend: str
    check: bool

    @property
    def format(self) -> Format:
        return format_of(self.weights[0].dtype)

    @property
    def num_offsets(self) -> int:
        return self.count + 1 if self.form == "indptr" else self.count


@dataclass
class PackedSegmentGemm(SegmentGemm[T]):
    """With 4-bit weights, whose words are the one entry of `weights`."""

    w_scale: T
    encoding: str
    depth: int

    @property
    def format(self) -> Format:
        return packed_format(self.x.dtype)

    @property
    def packed(self) -> Packed[T]:
        return Packed(self.weights[0], self.w_scale, self.encoding, self.depth)


@dataclass
class MaskedGemm(Call, Generic[T]):
    BATCHED = "out x x_scale expected"

    out: T
    x: T
    weights: T
    counts: T
    x_scale: T | None
    w_scale: T | None
    expected: Count  # the mean of `counts`, or -1 if it is not known
    fill: bool  # rows past a count are written as zero
    backend: str

    @property
    def format(self) -> Format:
        return format_of(self.weights.dtype)


@dataclass
class ContiguousGemm(Call, Generic[T]):
    BATCHED = "out x m_indices x_scale"

    out: T
    x: T
    weights: T
    m_indices: T
    x_scale: T | None
    w_scale: T | None
    backend: str

    @property
    def format(self) -> Format:
        return format_of(self.weights.dtype)

    @property
    def max_runs(self) -> int:
        """Of equal indices: every expert, with padding before, between and after them."""
        return 2 * self.weights.shape[0] + 1

    def segments(self, indptr: T, indices: T) -> SegmentGemm[T]:
        """The same product, given its runs."""
        return SegmentGemm(
            out=self.out,
            x=self.x,
            weights=[self.weights],
            offsets=indptr,
            indices=indices,
            x_scale=self.x_scale,
            w_scale=self.w_scale,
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
class LoraShrink(Call, Generic[T]):
    BATCHED = "out x plan capacity"

    out: T  # h: [slices, T, R], or [splits, slices, T, R] with `split`
    x: T
    a: list[T]
    plan: T
    ranks: T | None
    capacity: Count
    slots: Count
    fill: bool  # rows with no adapter are written as zero
    split: bool  # the partial sums along K are left for expand to add
    backend: str


@dataclass
class LoraExpand(Call, Generic[T]):
    BATCHED = "y h plan capacity"

    y: T
    h: T
    b: list[T]
    plan: T
    ranks: T | None
    scales: T | None
    affine: list[T]
    capacity: Count
    slots: Count
    accumulate: bool
    backend: str


@dataclass
class LoraAddDelta(Call, Generic[T]):
    BATCHED = "y x plan capacity"

    y: T
    x: T
    a: list[T]
    b: list[T]
    plan: T
    ranks: T | None
    scales: T | None
    affine: list[T]
    capacity: Count
    slots: Count
    backend: str

    def expand(self, h: T) -> LoraExpand[T]:
        """Its second half."""
        return LoraExpand(
            y=self.y,
            h=h,
            b=self.b,
            plan=self.plan,
            ranks=self.ranks,
            scales=self.scales,
            affine=self.affine,
            capacity=self.capacity,
            slots=self.slots,
            accumulate=True,
            backend=self.backend,
        )


@dataclass
class LoraLinear(Call, Generic[T]):
    BATCHED = "out x h plan capacity"

    out: T
    x: T
    weight: T
    bias: T | None
    h: T | None  # shrink's partial sums, if the caller already has them
    a: list[T]
    b: list[T]
    plan: T
    ranks: T | None
    scales: T | None
    affine: list[T]
    capacity: Count
    slots: Count
    backend: str

    def delta(self) -> LoraAddDelta[T]:
        """What it adds to the base product."""
        return LoraAddDelta(
            y=self.out,
            x=self.x,
            a=self.a,
            b=self.b,
            plan=self.plan,
            ranks=self.ranks,
            scales=self.scales,
            affine=self.affine,
            capacity=self.capacity,
            slots=self.slots,
            backend=self.backend,
        )


@dataclass
class Route(Call, Generic[T]):
    BATCHED = "weights ids logits"

    weights: T  # this and `ids` are dense [tokens, top_k]
    ids: Annotated[T, WRITTEN]
    logits: T
    bias: T | None
    sigmoid: bool
    renormalize: bool
    scale: float
    groups: int
    top_groups: int
    best_two: bool  # a group's merit is the sum of its two best scores
    backend: str


class Gate(NamedTuple):
    """What happens between an expert's two GEMMs."""

    activation: str
    layout: str  # "plain" with no gate; else where its rows are: "halves" or "interleaved"
    alpha: float
    limit: float


@dataclass
class Adapters(Generic[T]):
    """LoRA on experts, with a pair of factors for each slice: (gate, up, down) or (w13, down)."""

    token_slots: T  # [tokens]; or from the pool, the `out` of `TokenSlots`
    a: list[T]  # [slots, E or 1, R, inputs]
    b: list[T]  # [slots, E or 1, outputs, R]
    ranks: T | None  # [slots], or [slices, slots]
    scales: T | None

    @property
    def slots(self) -> T:
        """Of each token."""
        return self.token_slots if self.token_slots.ndim == 1 else self.token_slots.select(1, 0)

    @property
    def strength_bits(self) -> T | None:
        return None if self.token_slots.ndim == 1 else self.token_slots.select(1, 1)

    def tensors(self) -> list[T]:
        """As an operator takes them."""
        every: list[Any] = [self.token_slots, *self.a, *self.b, self.ranks, self.scales]
        return [each for each in every if each is not None]

    @classmethod
    def of(cls, tensors: list[T]) -> "Adapters[T]":
        """The inverse of `tensors`. Only factors have four axes, and only ranks are integers."""
        token_slots, rest = tensors[0], tensors[1:]
        factors = [each for each in rest if each.ndim == 4]
        tables = {each.dtype.is_floating_point: each for each in rest[len(factors) :]}
        slices = len(factors) // 2
        return cls(
            token_slots, factors[:slices], factors[slices:], tables.get(False), tables.get(True)
        )

    def projection(self, which: int) -> "Adapters[T]":
        """The slices of the up projection (0), or of the down projection (1)."""
        first, count = (len(self.a) - 1, 1) if which else (0, len(self.a) - 1)
        ranks, scales = (
            table if table is None or table.ndim == 1 else table.narrow(0, first, count)
            for table in (self.ranks, self.scales)
        )
        own = slice(first, first + count)
        return Adapters(self.token_slots, self.a[own], self.b[own], ranks, scales)


@dataclass
class FusedExperts(Call, Generic[T]):
    BATCHED = "out x topk_ids topk_weights lora"

    out: T
    x: T
    w13: T
    w2: T
    topk_ids: T
    topk_weights: T
    w13_bias: T | None
    w2_bias: T | None
    w13_scale: T | None
    w2_scale: T | None
    expert_map: T | None
    lora: list[T]  # empty, or `Adapters.tensors()`
    activation: str
    interleaved: bool
    alpha: float
    limit: float
    weight_on_input: bool
    slots: Count
    backend: str

    @property
    def format(self) -> Format:
        return format_of(self.w2.dtype)

    @property
    def up_weights(self) -> T | Packed[T]:
        return self.w13

    @property
    def down_weights(self) -> T | Packed[T]:
        return self.w2

    @property
    def gate(self) -> Gate:
        if self.up_weights.shape[1] == self.down_weights.shape[2]:
            layout = "plain"
        else:
            layout = "interleaved" if self.interleaved else "halves"
        return Gate(self.activation, layout, self.alpha, self.limit)

    def _lora(self, start: int, length: int) -> list[T]:
        return [slots.narrow(0, start, length) for slots in self.lora[:1]] + self.lora[1:]

    def _project(self, which: int, **fields: Any) -> "Project[T]":
        return Project(which=which, **fields)

    def up(self, h: T, start: int, length: int) -> "Project[T]":
        """The up projection of `length` tokens from `start`, into `h`."""
        return self._project(
            out=h,
            x=self.x.narrow(0, start, length),
            w=self.w13,
            topk_ids=self.topk_ids.narrow(0, start, length),
            early=self.topk_weights.narrow(0, start, length) if self.weight_on_input else None,
            late=None,
            bias=self.w13_bias,
            scale=self.w13_scale,
            expert_map=self.expert_map,
            lora=self._lora(start, length),
            slots=self.slots,
            which=0,
            backend=self.backend,
        )

    def down(self, h: T, start: int, length: int) -> "Project[T]":
        """The down projection of those tokens, from their activations `h`."""
        return self._project(
            out=self.out.narrow(0, start, length),
            x=h,
            w=self.w2,
            topk_ids=self.topk_ids.narrow(0, start, length),
            early=None,
            late=None if self.weight_on_input else self.topk_weights.narrow(0, start, length),
            bias=self.w2_bias,
            scale=self.w2_scale,
            expert_map=self.expert_map,
            lora=self._lora(start, length),
            slots=self.slots,
            which=1,
            backend=self.backend,
        )


@dataclass
class Project(Call, Generic[T]):
    """One projection of the experts: late * (early * w[e] @ x + bias[e]) for each pair.

    `x` and `out` each have a row for every pair or for every token. A token's results are summed.
    """

    BATCHED = "out x topk_ids early late lora"

    out: T
    x: T
    w: T
    topk_ids: T
    early: T | None  # routing weights, applied before the product
    late: T | None  # or after it
    bias: T | None
    scale: T | None
    expert_map: T | None
    lora: list[T]  # empty, or `Adapters.tensors()` of the whole layer
    slots: Count
    which: int  # 0 for the up projection, 1 for the down projection
    backend: str

    @property
    def format(self) -> Format:
        return format_of(self.w.dtype)

    @property
    def adapters(self) -> Adapters[T] | None:
        return Adapters.of(self.lora).projection(self.which) if self.lora else None

    @property
    def weights(self) -> T | Packed[T]:
        return self.w


@dataclass
class PackedProject(Project[T]):
    """With 4-bit weights, whose words are `w`."""

    scale: T
    encoding: str
    depth: int

    @property
    def format(self) -> Format:
        return packed_format(self.x.dtype)

    @property
    def weights(self) -> Packed[T]:
        return Packed(self.w, self.scale, self.encoding, self.depth)


@dataclass
class PackedExperts(FusedExperts[T]):
    """With 4-bit weights, whose words are `w13` and `w2`."""

    w13_scale: T
    w2_scale: T
    w13_encoding: str
    w13_depth: int
    w2_encoding: str
    w2_depth: int

    @property
    def format(self) -> Format:
        return packed_format(self.x.dtype)

    @property
    def up_weights(self) -> Packed[T]:
        return Packed(self.w13, self.w13_scale, self.w13_encoding, self.w13_depth)

    @property
    def down_weights(self) -> Packed[T]:
        return Packed(self.w2, self.w2_scale, self.w2_encoding, self.w2_depth)

    def _project(self, which: int, **fields: Any) -> PackedProject[T]:
        own = self.down_weights if which else self.up_weights
        return PackedProject(which=which, encoding=own.name, depth=own.depth, **fields)
