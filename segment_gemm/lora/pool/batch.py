"""Which adapter each token has: from one name per batch row to a plan for a layer's input."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from math import prod
from operator import mul
from typing import Any

import torch
from torch import Tensor, nn

from segment_gemm.lora.model.targets import Layout, Target
from segment_gemm.lora.planning import Plan, plan

from .memory import on_host

MAX_NAMES = 2**16
_UNEQUAL_MEDIA = "the rows are not known to hold equal amounts of images or audio"
_MAIN_INPUTS = ("input_ids", "inputs_embeds", "decoder_input_ids", "decoder_inputs_embeds")


@dataclass(eq=False)
class Tokens:
    slots: Tensor  # of each token; -1 for no adapter
    num_slots: int

    @cached_property
    def plan(self) -> Plan:
        """Made on first use: experts need none."""
        return plan(self.slots, self.num_slots)


@dataclass
class Forward:
    """What is known during one call of the model. Nothing in it outlives the call."""

    rows: int | None
    trusted: bool  # a Transformers model, whose inputs are known to be batch-first
    input_ids: Tensor | None
    depth: int = 0
    shapes: list[torch.Size] = field(default_factory=list)  # of the inputs seen
    by_shape: dict[tuple[Any, ...], Tokens] = field(default_factory=dict)
    by_count: dict[tuple[int, int, bool], Tokens] = field(default_factory=dict)
    shrunk: dict[int, Any] = field(default_factory=dict)  # by family of projections


class Batch:
    """The selection that `Pool.use` made, as the layers see it."""

    def __init__(self, slots: int, device: torch.device, placeholders: Sequence[int]) -> None:
        self.device = device
        self.on_gpu = device.type == "cuda"
        self.active: frozenset[int] = frozenset()  # rows of the rank table that are in use
        self.affine = False  # some adapter in use has gains or biases
        self.forward: Forward | None = None
        self._num_slots = slots
        self._placeholders = placeholders
        self._names = 0
        self._uniform = True
        self._encoded_early: Target | None = None  # a media layer that ran before the text was seen
        # The number of names, the slot of each, then -1s. Captured graphs read it.
        self._table = torch.full((MAX_NAMES + 2,), -1, dtype=torch.int32, device=device)

    def select(self, slots: list[int], active: frozenset[int], affine: bool) -> None:
        """One slot or -1 for each name. No names means the base model."""
        self.forward = self._encoded_early = None
        self.active, self._names, self._uniform = active, len(slots), len(set(slots)) <= 1
        self.affine = affine
        self._table.fill_(-1)
        if slots:
            values = on_host([len(slots), *slots], torch.int32, self.device)
            self._table[: len(values)].copy_(values, non_blocking=True)

    def capturing(self) -> bool:
        return self.on_gpu and torch.cuda.is_current_stream_capturing()

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The pre-hook of the model and of its sub-models, which `generate` may call directly."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.enter)(module, args, kwargs)
        if not (self._names or self.capturing()):
            return None
        named = (kwargs.get(name) for name in _MAIN_INPUTS)
        inputs = [t for t in (*named, *args, *kwargs.values()) if isinstance(t, Tensor) and t.ndim]
        if self.forward is None:
            rows = len(inputs[0]) if inputs else None
            if rows and self._names and rows % self._names:
                raise ValueError(
                    f"the batch has {rows} rows, but pool.use was given {self._names} names; "
                    "it should get one name per row, with None for the base model"
                )
            ids = inputs[0] if inputs and not inputs[0].is_floating_point() else None
            early, self._encoded_early = self._encoded_early, None
            if early is not None and not self._equal_media(ids):
                raise _unmatched(early, "inputs", self._names, _UNEQUAL_MEDIA)
            self.forward = Forward(rows, hasattr(module, "main_input_name"), ids)
        self.forward.depth += 1
        self.forward.shapes += [t.shape for t in inputs]
        return None

    def leave(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        """The matching hook, which also runs after an exception."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.leave)(module, args, output)
        if self.forward is not None:
            self.forward.depth -= 1
            if not self.forward.depth:
                self.forward = None
        return None

    def tokens(self, target: Target, shape: torch.Size, swapped: bool, capturing: bool) -> Tokens:
        """For an input whose tokens have `shape`; `swapped` if its first axes are transposed."""
        forward = self.forward or Forward(None, False, None)
        key = (shape, target.layout.value, swapped, capturing)
        if (found := forward.by_shape.get(key)) is not None:
            return found
        count, rows = prod(shape), forward.rows or (shape[0] if shape else 1)
        if (rows == 1 and self._names <= 1) or (self._uniform and not capturing):
            rows = 1
        elif (doubt := self._doubt(forward, target, shape, rows, swapped, capturing)) is not None:
            raise _unmatched(target, f"tokens of shape {tuple(shape)}", self._names or rows, doubt)
        if (found := forward.by_count.get((count, rows, capturing))) is None:
            by_row = self._replayable(rows) if capturing else self._current(rows)
            slots = by_row[:, None].expand(-1, count // len(by_row)).contiguous().view(-1)
            found = Tokens(slots, self._num_slots)
        forward.by_shape[key] = forward.by_count[count, rows, capturing] = found
        forward.shapes.append(shape)
        return found

    def _current(self, rows: int) -> Tensor:
        return self._table[1 : 1 + min(rows, self._names)]

    def _replayable(self, rows: int) -> Tensor:
        """The slot of each row, from whatever names the table holds when the graph is replayed."""
        names = self._table[:1].long()
        repeat = (rows // names * (rows % names == 0)).clamp(min=1)
        name_of_row = torch.arange(rows, device=self.device) // repeat
        return self._table[1:].index_select(0, name_of_row.clamp(max=MAX_NAMES))

    def _doubt(
        self,
        forward: Forward,
        target: Target,
        shape: torch.Size,
        rows: int,
        swapped: bool,
        capturing: bool,
    ) -> str | None:
        """Why the tokens may not be an equal run for each row, in the order of the rows."""
        names = self._names or rows
        if target.layout is Layout.SEQUENCE_FIRST or (swapped and shape[1] == rows):
            return "it runs sequence-first"
        if not shape or shape[0] % rows or rows % names:
            return "the first axis is no multiple of that"
        if target.layout is Layout.MEDIA:
            if self.forward is None and not capturing:  # `generate` may encode images first
                self._encoded_early = target
            elif capturing or not self._equal_media(forward.input_ids):
                return _UNEQUAL_MEDIA
        elif len(shape) > 1:
            if target.shard is not None and shape[0] != rows:
                return "it is sharded, and may have gathered the rows of other ranks"
            batch = rows if forward.trusted else names
            if shape[0] != batch and shape[1] == batch:
                return "the batch may be on the second axis"
        elif forward.rows and not any(shape[0] in accumulate(s, mul) for s in forward.shapes):
            return "they are not all the tokens of the batch, as in a loop over experts"
        return None

    def _equal_media(self, ids: Tensor | None) -> bool:
        if ids is None or ids.ndim != 2:
            return False
        counts = torch.stack([(ids == token).sum(1) for token in self._placeholders], 1)
        return bool(counts.any() and (counts == counts[0]).all())


def _unmatched(target: Target, what: str, rows: int, doubt: str) -> ValueError:
    return ValueError(
        f"{target.path or 'the layer'} got {what} that cannot be matched to {rows} rows: {doubt}. "
        "Give every row the same adapter and run eagerly, or leave this layer out of the adapter "
        "and of targets="
    )
