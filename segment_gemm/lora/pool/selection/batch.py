"""Which adapter each token has: from the names of a selection to a plan for a layer's input."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.module_tracker import ModuleTracker

from segment_gemm.lora.model.targets import Layout, Target
from segment_gemm.lora.planning import token_slots_op
from segment_gemm.lora.pool.slots.streams import SlotOrder, current_stream_id
from segment_gemm.runtime import torch_compat

from . import media, ownership
from .forward import Forward, TokenAdapters, check_batch, unmatched
from .generation import Generation
from .replays import Replays
from .selections import Selection, Selections

_AUTOGRAD = ModuleTracker()  # it tells whether a backward pass is running
_SQUARE = "the model has run a layer sequence-first, and in a square batch either axis may be first"


class Batch:
    """The selections that `Pool.use` has made, as the layers see them.

    A forward finds its selection when it starts, and keeps it to its end.
    """

    def __init__(self, slots: int, device: torch.device, placeholders: Sequence[int]) -> None:
        self.device, self.on_gpu = device, device.type == "cuda"
        self.selections = Selections()
        self.order = SlotOrder(slots, device)
        self.replays = Replays(self.selections, self.order, self.prepare)
        self.num_slots, self._placeholders = slots, placeholders
        self.traced: Forward | None = None  # exists only inside torch.compile's tracer
        self.check_layers: Callable[[Selection], None] = lambda selection: None
        self._forwards: dict[int, Forward] = {}  # by thread
        self._transposes = False  # some layer has had the batch on its second axis
        self._under_autograd = False  # adapters have run in a forward that backward may repeat
        self._in_autograd_function = torch_compat.function_detector("lora.attach")
        for hook in (Batch.enter, Batch.leave):  # so that compiled operators find a forward
            torch_compat.never_compile(hook, "lora.attach")

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(
            "the model holds its LoRA pool through a wrapper that was added after attach, so a "
            "copy would hold the adapters too; remove the wrapper, or detach the pool first"
        )

    @property
    def forward(self) -> Forward | None:
        return self._forwards.get(get_ident())

    @property
    def selection(self) -> Selection:
        forward = self._forwards.get(get_ident())
        return self._current() if forward is None else forward.selection

    def _current(self) -> Selection:
        selection = self.selections.current()
        if (self._under_autograd or selection.adapters) and _AUTOGRAD.is_bw:
            raise RuntimeError(
                "backward is repeating a checkpointed forward, and cannot know which adapters that "
                "had; a pool is for inference, so detach it before training"
            )
        return selection

    @contextmanager
    def block(self, select: Callable[[], Selection]) -> Iterator[None]:
        """A `use` block. `select` runs under the lock, so that nothing is evicted in between."""
        block = self.selections.new_block()
        try:
            with self.selections.lock:
                selection = select()
                self.forget_forward()
                self.selections.open(block, selection)
            yield
            self._close(block)
        except BaseException as error:  # an interrupt in the line above too
            self._close(block, is_dropped=isinstance(error, GeneratorExit))
            raise

    def _close(self, block: ownership.Block, is_dropped: bool = False) -> None:
        if (selection := self.selections.close(block)) is not None:
            self.forget_forward(of=selection)
        if not is_dropped:  # the collector may have stopped this context in the middle of a change
            ownership.leave(block)

    def generate(self, model: nn.Module, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`model.generate` in a block of its own, so that it keeps its adapters to the end."""
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        generation = Generation.of(model, args, kwargs)
        with self.block(lambda: replace(self.selection, generation=generation)):
            return original(*args, **kwargs)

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
        if torch.compiler.is_dynamo_compiling():
            return
        forward = self.forward
        if is_outermost := forward is None or forward.module is module:
            self.forget_forward()
            with self.selections.lock:  # so that its adapters are not evicted in between
                forward = self._forwards[get_ident()] = Forward(self._current(), module)
        assert forward is not None
        forward.depth += 1
        if forward.selection.names or self.capturing():
            forward.see(module, args, kwargs)
            if is_outermost:
                self.start(forward)
            if is_outermost and self.capturing():
                self.replays.keep([*args, *kwargs.values()])

    def start(self, forward: Forward) -> None:
        selection = forward.selection
        check_batch(selection, forward.main_shape)
        if selection.generation and not selection.uniform and forward.main_shape:
            selection.generation.check_rows(forward.module, forward.main_shape[0])
        self.prepare(selection)

    def prepare(self, selection: Selection) -> None:
        """Before a forward or a replay."""
        if selection.adapters:
            self.check_layers(selection)
        if selection.before_forward is not None and not self.capturing():
            selection.before_forward(selection)

    def leave(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        """The matching hook, which also runs after an exception."""
        if torch.compiler.is_dynamo_compiling():
            return
        if (forward := self.forward) is not None:
            forward.depth -= 1
            if not forward.depth:
                self.forget_forward()

    def tokens(
        self, forward: Forward, target: Target, shape: torch.Size, swapped: bool
    ) -> TokenAdapters:
        """For an input whose tokens have `shape`; `swapped` if its first axes are transposed."""
        capturing, stream = self.capturing(), current_stream_id(self.device)
        key = (shape, target.layout.value, swapped, capturing, stream)
        if (kept := forward.kept_positions(target, shape)) is not None:
            if capturing or forward.selection.tokens is not None:
                whole = self._shared(forward, forward.main_shape[1], 1, capturing)
                return TokenAdapters(whole.choices[kept].clone(), self.num_slots)
        if (found := forward.by_shape.get(key)) is not None:
            return found
        selection, ambiguity = forward.selection, forward.ambiguity(target, shape, swapped)
        if target.layout is Layout.MEDIA and not (capturing or selection.uniform):
            found = self._media_tokens(forward, target, shape)
        if found is None:
            rows = self.matched_rows(
                selection, target, shape, forward.rows(shape), ambiguity, capturing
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
        ambiguity: str,
        capturing: bool,
    ) -> int:
        """How many rows the tokens are in. Raises if that, or their order, is not certain."""
        names = selection.names
        if len(shape) > 1 and target.layout is Layout.ROWS and selection.tokens is None:
            if ambiguity and shape[1] == rows != shape[0]:
                self._transposes = True
            elif self._transposes and shape[0] == shape[1] > 1:
                ambiguity = ambiguity or _SQUARE
        if selection.uniform and not capturing:
            return 1
        if selection.tokens is not None:
            if prod(shape) != selection.tokens:
                ambiguity = f"lengths add up to {selection.tokens}"
            elif not (capturing or target.layout is Layout.MEDIA):
                return 1  # a single run has only one order
        elif rows == 1 and names <= 1:
            return 1
        elif not selection.fits(rows):
            ambiguity = f"the batch has {rows}"
        if ambiguity:
            raise unmatched(target, f"tokens of shape {tuple(shape)}", names or rows, ambiguity)
        return rows

    def _shared(self, forward: Forward, count: int, rows: int, capturing: bool) -> TokenAdapters:
        key = count, rows, capturing, current_stream_id(self.device)
        if (found := forward.by_count.get(key)) is None:
            choices = self.choose(forward.selection, count, rows, capturing)
            found = forward.by_count[key] = TokenAdapters(choices, self.num_slots)
        return found

    def choose(self, selection: Selection, count: int, rows: int, capturing: bool) -> Tensor:
        """The slot and strength of each of `count` tokens, which are in `rows` equal runs."""
        if capturing:  # from whatever the table holds when the graph is replayed
            table = self.replays.table_for_capture(rows)
        elif selection.table is None:
            return torch.full((count, 2), -1, dtype=torch.int32, device=self.device)
        else:
            if selection.adapters:
                self._check_mode()
            self.order.before_reading(selection.adapters)
            table = selection.table.to(self.device, non_blocking=True)
            if selection.uniform:
                return table[1:2, :2].repeat(count, 1)
        return token_slots_op(table.new_empty(count, 2), table, rows, "auto")

    def _check_mode(self) -> None:
        """Before adapters run eagerly, since something may be recording the forward."""
        if torch.jit.is_tracing() or get_proxy_mode() is not None:
            raise RuntimeError(
                "a trace of a model under pool.use would keep its slots, and run any adapter that "
                "they hold next; use torch.compile or a CUDA graph, or merge the adapter first"
            )
        self._under_autograd |= torch.is_grad_enabled() or self._in_autograd_function()

    def _media_tokens(
        self, forward: Forward, target: Target, shape: torch.Size
    ) -> TokenAdapters | None:
        selection, ids = forward.selection, forward.input_ids
        if forward.module is None and selection.generation:
            ids = selection.generation.prompts
        if ids is None:
            return None
        check_batch(selection, ids.shape)
        if selection.tokens is None and media.rows_hold_equal_amounts(ids, self._placeholders):
            if shape and shape[0] % len(ids) == 0:
                return self._shared(forward, prod(shape), len(ids), False)
        if (places := media.text_positions(ids, self._placeholders, shape)) is None:
            return None
        text = self._shared(forward, ids.numel(), len(ids), False)
        return TokenAdapters(text.choices[places.to(self.device)], self.num_slots)
