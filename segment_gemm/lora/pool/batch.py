"""Which adapter each token has: from one name per batch row to a plan for a layer's input."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from math import prod
from operator import mul
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from segment_gemm.lora.model.targets import Layout, Target
from segment_gemm.lora.planning import Plan, plan, token_slots_op

from .selections import BASE_MODEL, MAX_NAMES, Selection, Selections
from .streams import SlotOrder, current_stream_id

_UNEQUAL_MEDIA = "the rows are not known to hold equal amounts of images or audio"
_MAIN_INPUTS = ("input_ids", "inputs_embeds", "decoder_input_ids", "decoder_inputs_embeds")


@dataclass(eq=False)
class Tokens:
    """The adapters of one input's tokens, made on the stream that uses them."""

    slots: Tensor  # of each token; -1 for no adapter
    num_slots: int

    @cached_property
    def plan(self) -> Plan:
        """Made on first use: experts need none."""
        return plan(self.slots, self.num_slots)


@dataclass
class Forward:
    """What is known during one call of the model. Nothing in it outlives the call."""

    selection: Selection
    module: nn.Module | None = None  # the outermost one
    rows: int | None = None
    trusted: bool = False  # a Transformers model, whose inputs are known to be batch-first
    input_ids: Tensor | None = None
    depth: int = 0
    shapes: list[torch.Size] = field(default_factory=list)  # of the inputs seen
    by_shape: dict[tuple[Any, ...], Tokens] = field(default_factory=dict)
    by_count: dict[tuple[Any, ...], Tokens] = field(default_factory=dict)
    shrunk: dict[int, Any] = field(default_factory=dict)  # by family of projections


class Batch:
    """The selections that `Pool.use` has made, as the layers see them.

    A forward finds its selection when it starts, and keeps it to its end.
    """

    def __init__(self, slots: int, device: torch.device, placeholders: Sequence[int]) -> None:
        self.device, self.on_gpu = device, device.type == "cuda"
        self.selections = Selections(MAX_NAMES + 2, device)
        self.order = SlotOrder(slots, device)
        self._num_slots, self._placeholders = slots, placeholders
        self._forwards: dict[int, Forward] = {}  # by thread

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model has no pool that could select anything, so it is the base model."""
        return Batch, (self._num_slots, self.device, self._placeholders)

    @property
    def forward(self) -> Forward | None:
        return self._forwards.get(get_ident())

    @property
    def selection(self) -> Selection:
        forward = self._forwards.get(get_ident())
        return self.selections.current() if forward is None else forward.selection

    def in_use(self) -> list[Selection]:
        """A forward on another thread may outlast the block whose selection it took."""
        running = [forward.selection for forward in self._forwards.copy().values()]
        return self.selections.all_open() + running

    def forget_forward(self, of: Selection | None = None) -> None:
        """This thread's, when a block opens or closes. An interrupted one never called `leave`."""
        if (forward := self.forward) is not None and of in (None, forward.selection):
            self._forwards.pop(get_ident(), None)

    def capturing(self) -> bool:
        return self.on_gpu and torch.cuda.is_current_stream_capturing()

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The pre-hook of the model and of its sub-models, which `generate` may call directly."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.enter)(module, args, kwargs)
        forward = self.forward
        if is_outermost := forward is None or forward.module is module:
            self.forget_forward()
            with self.selections.lock:  # so that its adapters are not evicted in between
                forward = self._forwards[get_ident()] = Forward(self.selections.current(), module)
        assert forward is not None
        forward.depth += 1
        if forward.selection is not BASE_MODEL or self.capturing():
            named = (kwargs.get(name) for name in _MAIN_INPUTS)
            every = *named, *args, *kwargs.values()
            inputs = [t for t in every if isinstance(t, Tensor) and t.ndim and not t.is_nested]
            forward.shapes += [t.shape for t in inputs]
            if is_outermost:
                self._start(forward, inputs[0] if inputs else None)
        return None

    def _start(self, forward: Forward, main_input: Tensor | None) -> None:
        selection = forward.selection
        forward.trusted = hasattr(forward.module, "main_input_name")
        if main_input is not None:
            forward.rows = len(main_input)
            forward.input_ids = None if main_input.is_floating_point() else main_input
        if forward.rows and selection.names and forward.rows % selection.names:
            raise ValueError(
                f"the batch has {forward.rows} rows, but pool.use was given {selection.names} "
                "names; it should get one name per row, with None for the base model"
            )
        early = selection.encoded_early.pop(get_ident(), None)
        if early is not None and not self._equal_media(forward.input_ids):
            raise _unmatched(early, "inputs", selection.names, _UNEQUAL_MEDIA)
        if selection.before_forward is not None and not self.capturing():
            selection.before_forward(selection)

    def leave(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        """The matching hook, which also runs after an exception."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.leave)(module, args, output)
        if (forward := self.forward) is not None:
            forward.depth -= 1
            if not forward.depth:
                self.forget_forward()
        return None

    def tokens(self, target: Target, shape: torch.Size, swapped: bool, capturing: bool) -> Tokens:
        """For an input whose tokens have `shape`; `swapped` if its first axes are transposed."""
        forward, stream = self.forward or Forward(self.selection), current_stream_id(self.device)
        key = (shape, target.layout.value, swapped, capturing, stream)
        if (found := forward.by_shape.get(key)) is not None:
            return found
        selection = forward.selection
        count, rows = prod(shape), forward.rows or (shape[0] if shape else 1)
        if (rows == 1 and selection.names <= 1) or (selection.uniform and not capturing):
            rows = 1
        elif (doubt := self._doubt(forward, target, shape, rows, swapped, capturing)) is not None:
            what = f"tokens of shape {tuple(shape)}"
            raise _unmatched(target, what, selection.names or rows, doubt)
        if (found := forward.by_count.get((count, rows, capturing, stream))) is None:
            found = self._make_tokens(selection, count, rows, capturing)
        forward.by_shape[key] = forward.by_count[count, rows, capturing, stream] = found
        forward.shapes.append(shape)
        return found

    def _make_tokens(self, selection: Selection, count: int, rows: int, capturing: bool) -> Tokens:
        if capturing:  # from whatever the table holds when the graph is replayed
            table = self.selections.table_for_graphs()
            return Tokens(
                token_slots_op(table.new_empty(count), table, rows, "auto"), self._num_slots
            )
        self.order.before_reading(selection.adapters)
        by_row = selection.table_on(self.device).narrow(0, 1, min(rows, selection.names))
        slots = by_row[:, None].expand(-1, count // len(by_row)).contiguous().view(-1)
        return Tokens(slots, self._num_slots)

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
        names = forward.selection.names or rows
        if target.layout is Layout.SEQUENCE_FIRST or (swapped and shape[1] == rows):
            return "it runs sequence-first"
        if not shape or shape[0] % rows or rows % names:
            return "the first axis is no multiple of that"
        if target.layout is Layout.MEDIA:
            if self.forward is None and not capturing:  # `generate` may encode images first
                forward.selection.encoded_early[get_ident()] = target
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
