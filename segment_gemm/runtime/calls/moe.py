"""The records of the MoE calls."""

from dataclasses import dataclass
from typing import Annotated, Any, Generic, NamedTuple

from segment_gemm.scheduler.formats import W4A8, Format

from .common import WRITTEN, Call, T, Weights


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
        every: list[Any] = [self.token_slots, *self.a, *self.b, self.ranks, self.scales]
        return [each for each in every if each is not None]

    def projection(self, down: bool, start: int, length: int) -> "Adapters[T]":
        """The slices of the up or of the down projection, for `length` tokens from `start`."""
        first, count = (len(self.a) - 1, 1) if down else (0, len(self.a) - 1)
        ranks, scales = (
            table if table is None or table.ndim == 1 else table.narrow(0, first, count)
            for table in (self.ranks, self.scales)
        )
        a, b = self.a[first : first + count], self.b[first : first + count]
        return Adapters(self.token_slots.narrow(0, start, length), a, b, ranks, scales)


def _format(w: Weights[T], x: T, keep_rows: bool) -> Format:
    return W4A8 if w.name and not keep_rows else w.format(x, keep_rows)


@dataclass
class FusedExperts(Call, Generic[T]):
    BATCHED = "out x topk_ids topk_weights lora_token_slots"

    out: T
    x: T
    w13: Weights[T]
    w2: Weights[T]
    topk_ids: T
    topk_weights: T
    w13_bias: T | None
    w2_bias: T | None
    expert_map: T | None
    lora: Adapters[T] | None
    activation: str
    interleaved: bool
    alpha: float
    limit: float
    weight_on_input: bool
    keep_rows: bool  # unquantised; otherwise they are rounded to FP8
    backend: str

    @property
    def format(self) -> Format:
        return _format(self.w2, self.x, self.keep_rows)

    @property
    def gate(self) -> Gate:
        if self.w13.shape[1] == self.w2.shape[2]:
            layout = "plain"
        else:
            layout = "interleaved" if self.interleaved else "halves"
        return Gate(self.activation, layout, self.alpha, self.limit)

    def up(self, h: T, start: int, length: int) -> "Project[T]":
        """The up projection of `length` tokens from `start`, into `h`."""
        return Project(
            out=h,
            x=self.x.narrow(0, start, length),
            w=self.w13,
            topk_ids=self.topk_ids.narrow(0, start, length),
            early=self.topk_weights.narrow(0, start, length) if self.weight_on_input else None,
            late=None,
            bias=self.w13_bias,
            expert_map=self.expert_map,
            lora=None if self.lora is None else self.lora.projection(False, start, length),
            keep_rows=self.keep_rows,
            backend=self.backend,
        )

    def down(self, h: T, start: int, length: int) -> "Project[T]":
        """The down projection of those tokens, from their activations `h`."""
        return Project(
            out=self.out.narrow(0, start, length),
            x=h,
            w=self.w2,
            topk_ids=self.topk_ids.narrow(0, start, length),
            early=None,
            late=None if self.weight_on_input else self.topk_weights.narrow(0, start, length),
            bias=self.w2_bias,
            expert_map=self.expert_map,
            lora=None if self.lora is None else self.lora.projection(True, start, length),
            keep_rows=self.keep_rows,
            backend=self.backend,
        )


@dataclass
class Project(Call, Generic[T]):
    """One projection of the experts: late * (early * w[e] @ x + bias[e]) for each pair.

    `x` and `out` each have a row for every pair or for every token. A token's results are summed.
    """

    BATCHED = "out x topk_ids early late lora_token_slots"

    out: T
    x: T
    w: Weights[T]
    topk_ids: T
    early: T | None  # routing weights, applied before the product
    late: T | None  # or after it
    bias: T | None
    expert_map: T | None
    lora: Adapters[T] | None  # this projection's slices
    keep_rows: bool
    backend: str

    @property
    def format(self) -> Format:
        return _format(self.w, self.x, self.keep_rows)
