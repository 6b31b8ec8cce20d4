"""Which adapter each token has: from the names of a selection to a plan for a layer's input."""

from collections.abc import Sequence
from math import prod
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame

from segment_gemm.lora.model.targets import Layout, Target
from segment_gemm.lora.planning import token_slots_op
from segment_gemm.lora.pool.slots.streams import SlotOrder, current_stream_id

from . import media
from .forward import UNEQUAL_MEDIA, Forward, Tokens, check_batch, unmatched
from .generation import Generation
from .selections import BASE_MODEL, Selection, Selections


class Batch:
    """The selections that `Pool.use` has made, as the layers see them.

    A forward finds its selection when it starts, and keeps it to its end.
    """

    def __init__(self, slots: int, device: torch.device, placeholders: Sequence[int]) -> None:
        self.device, self.on_gpu = device, device.type == "cuda"
        self.selections = Selections(device)
        self.order = SlotOrder(slots, device)
        self.num_slots, self._placeholders = slots, placeholders
        self.traced: Forward | None = None  # exists only inside torch.compile's tracer
        self.generations: dict[int, Generation] = {}  # by thread
        self._forwards: dict[int, Forward] = {}  # by thread

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model has no pool that could select anything, so it is the base model."""
        return Batch, (self.num_slots, self.device, self._placeholders)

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
            return
        forward = self.forward
        if is_outermost := forward is None or forward.module is module:
            self.forget_forward()
            with self.selections.lock:  # so that its adapters are not evicted in between
                forward = self._forwards[get_ident()] = Forward(self.selections.current(), module)
        assert forward is not None
        forward.depth += 1
        if forward.selection is not BASE_MODEL or self.capturing():
            forward.see(module, args, kwargs)
            if is_outermost:
                self.start(forward)

    def start(self, forward: Forward) -> None:
        selection = forward.selection
        check_batch(selection, forward.main_shape)
        generation = self.generations.get(get_ident())
        if (
            generation
            and forward.module is not None
            and forward.main_shape
            and not selection.uniform
        ):
            generation.check_rows(forward.module, forward.main_shape[0])
        early = selection.encoded_early.pop(get_ident(), None)
        if early is not None and not self._equal_media(forward.input_ids):
            raise unmatched(early, "inputs", selection.names, UNEQUAL_MEDIA)
        if selection.before_forward is not None and not self.capturing():
            selection.before_forward(selection)

    def leave(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        """The matching hook, which also runs after an exception."""
        if torch.compiler.is_compiling():
            return
        if (forward := self.forward) is not None:
            forward.depth -= 1
            if not forward.depth:
                self.forget_forward()

    def tokens(self, forward: Forward, target: Target, shape: torch.Size, swapped: bool) -> Tokens:
        """For an input whose tokens have `shape`; `swapped` if its first axes are transposed."""
        capturing, stream = self.capturing(), current_stream_id(self.device)
        key = (shape, target.layout.value, swapped, capturing, stream)
        if (kept := forward.kept_positions(target, shape)) is not None:
            if capturing or forward.selection.tokens is not None:
                whole = self._shared(forward, forward.main_shape[1], 1, capturing)
                return Tokens(whole.choices[kept].clone(), self.num_slots)
        if (found := forward.by_shape.get(key)) is not None:
            return found
        selection, doubt = forward.selection, forward.doubt(target, shape, swapped)
        if target.layout is Layout.MEDIA and not (capturing or selection.uniform):
            found = self._media_tokens(forward, target, shape)
        if found is None:
            rows = self.matched_rows(
                selection, target, shape, forward.rows(shape), doubt, capturing
            )
            found = self._shared(forward, prod(shape), rows, capturing)
        forward.by_shape[key] = found
        forward.shapes.append(shape)
        return found

    def matched_rows(
        self,
        selection: Selection,
        target: Target,
        shape: Sequence[int],
        rows: int,
        doubt: str,
        capturing: bool,
    ) -> int:
        """How many rows the tokens are in. Raises if that, or their order, is in doubt."""
        names = selection.names
        if selection.uniform and not capturing:
            return 1
        if selection.tokens is not None:
            if prod(shape) != selection.tokens:
                doubt = f"lengths add up to {selection.tokens}"
            elif not (capturing or target.layout is Layout.MEDIA):
                return 1  # a single run has only one order
        elif rows == 1 and names <= 1:
            return 1
        elif names and rows % names and not selection.uniform:
            doubt = "the first axis is no multiple of that"
        if doubt:
            raise unmatched(target, f"tokens of shape {tuple(shape)}", names or rows, doubt)
        return rows

    def _shared(self, forward: Forward, count: int, rows: int, capturing: bool) -> Tokens:
        key = count, rows, capturing, current_stream_id(self.device)
        if (found := forward.by_count.get(key)) is None:
            choices = self.choose(forward.selection, count, rows, capturing)
            found = forward.by_count[key] = Tokens(choices, self.num_slots)
        return found

    def choose(self, selection: Selection, count: int, rows: int, capturing: bool) -> Tensor:
        """The slot and strength of each of `count` tokens, which are in `rows` equal runs."""
        if capturing:  # from whatever the table holds when the graph is replayed
            table = self.selections.table_for_graphs()
        elif selection.table is None:
            return torch.full((count, 2), -1, dtype=torch.int32, device=self.device)
        else:
            self.order.before_reading(selection.adapters)
            table = selection.table.to(self.device, non_blocking=True)
            if selection.uniform:
                return table[1:2, :2].repeat(count, 1)
        return token_slots_op(table.new_empty(count, 2), table, rows, "auto")

    def _media_tokens(self, forward: Forward, target: Target, shape: torch.Size) -> Tokens | None:
        selection = forward.selection
        ids, generation = forward.input_ids, self.generations.get(get_ident())
        if forward.module is None and generation:
            ids = generation.prompts
        is_early = ids is None and forward.module is None
        if selection.tokens is None and (is_early or self._equal_media(ids)):
            rows = selection.names if ids is None else len(ids)
            if shape and shape[0] % rows == rows % selection.names == 0:
                if is_early:  # the forward that gets the text will check it
                    selection.encoded_early[get_ident()] = target
                return self._shared(forward, prod(shape), rows, False)
        if ids is None or (places := media.text_positions(ids, self._placeholders, shape)) is None:
            return None
        check_batch(selection, ids.shape)
        text = self._shared(forward, ids.numel(), len(ids), False)
        return Tokens(text.choices[places.to(self.device)], self.num_slots)

    def _equal_media(self, ids: Tensor | None) -> bool:
        return media.rows_hold_equal_amounts(ids, self._placeholders)


# torch.compile would trace the hooks of the module that it is given as frames of their own. They
# and all that they call run eagerly instead, so the operators in its graphs find a forward.
for _hook in (Batch.enter, Batch.leave):
    _skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(_hook.__code__, eval_frame._FrameExecStrategy(_skip, _skip))
