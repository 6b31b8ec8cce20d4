"""Brings an adapter into its slot with one launch, where vLLM has four for each projection."""

import copy
from collections import deque
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segment_gemm.kernels.lora import slots
from segment_gemm.runtime import devices
from segment_gemm.runtime.program import Program

_Pending = tuple[tuple[int, ...], Tensor | None]  # the fields of a `slots.Write`, and its source
_NOTHING: tuple[Tensor | None, tuple[int, int]] = None, (0, 0)


class _Stack:
    """Stands in for one slice's A or B while vLLM's `set_lora` runs, to see what it would write.

    Anything raises but clearing a slot, and copying to its corner what the kernel can read.
    """

    def __init__(self, stack: Tensor) -> None:
        self._stack, self._transposed, self._slot = stack, not stack.is_contiguous(), -1
        self._slots, _, self._rows, self._columns = stack.shape
        self._in_memory = (stack.mT if self._transposed else stack).shape[2:]
        self.source, self.filled = _NOTHING

    def __setitem__(self, slot: int, value: int) -> None:
        if value != 0 or not 0 <= slot < self._slots:
            raise NotImplementedError
        self._slot, (self.source, self.filled) = slot, _NOTHING

    def __getitem__(self, key: Any) -> "_Stack":
        self._key = key
        return self

    def copy_(self, source: Tensor, non_blocking: bool = False) -> None:
        rows, columns = source.shape
        if not (
            self._key == (self._slot, 0, slice(rows), slice(columns))
            and rows <= self._rows
            and columns <= self._columns
            and source.dtype == self._stack.dtype
            and source.is_contiguous()
            and (source.data_ptr() | source.nbytes) % 16 == 0
            and source.is_pinned()
        ):
            raise NotImplementedError
        self.source, self.filled = source, (rows, columns)

    def take(self, slot: int, rank_address: int, rank: int) -> _Pending:
        if self._slot != slot:
            raise NotImplementedError
        (height, width), source = self._in_memory, self.source
        address = 0 if source is None else source.data_ptr()
        target = self._stack.data_ptr() + 2 * slot * height * width
        filled = self.filled[::-1] if self._transposed else self.filled
        self._slot, self.source = -1, None
        write = address, target, height, width, *filled, self._transposed, rank_address, rank
        return write, source


class Swaps:
    """Gathers the writes that a LoRA manager makes while it activates an adapter."""

    def __init__(self, manager: Any, layers: list[Any]) -> None:
        """`layers` are the linear ones that we have taken over."""
        # By layer. It is None at other times, when vLLM's own methods write at once.
        self._gathered: dict[Any, list[_Pending]] | None = None
        self._being_read: deque[tuple[torch.cuda.Event, Any]] = deque()
        self._activate, manager.activate_adapter = manager.activate_adapter, self._activate_adapter
        for layer in layers:
            self._serve(layer, layer._segment_gemm_ranks)

    def _serve(self, layer: Any, ranks: Tensor) -> None:
        held = *layer.lora_a_stacked, *layer.lora_b_stacked
        if not all(t.itemsize == 2 and (t.is_contiguous() or t.mT.is_contiguous()) for t in held):
            return
        self._device = ranks.device
        _program(1, ranks.device)  # compiles the kernel
        stand_in, stacks = copy.copy(layer), tuple(map(_Stack, held))
        del stand_in.set_lora, stand_in.reset_lora
        stand_in.lora_a_stacked = a = stacks[: len(layer.lora_a_stacked)]
        stand_in.lora_b_stacked = stacks[len(a) :]

        def gather(own: Any, seen: Any, slot: int, *factors: Any) -> Any:
            if (gathered := self._gathered) is None:
                return own(slot, *factors)
            try:
                seen(slot, *factors)
                at, rank = ranks.data_ptr() + 4 * slot, max([each.filled[0] for each in a])
                gathered[layer] = [each.take(slot, at, rank) for each in stacks]
            except Exception:  # vLLM's own method can do it, or will say what is wrong
                gathered.pop(layer, None)
                self._gathered = None  # or its `reset_lora` would be put off until after it
                own(slot, *factors)
                self._gathered = gathered

        layer.set_lora = partial(gather, layer.set_lora, stand_in.set_lora)
        layer.reset_lora = partial(gather, layer.reset_lora, stand_in.reset_lora)

    def _activate_adapter(self, *args: Any, **kwargs: Any) -> Any:
        gathered = self._gathered = {}
        try:
            return self._activate(*args, **kwargs)
        finally:
            self._gathered = None
            while self._being_read and self._being_read[0][0].query():
                self._being_read.popleft()
            if gathered:
                self._launch(*zip(*chain(*gathered.values()), strict=True))

    def _launch(self, writes: Any, sources: Any) -> None:
        table = torch.from_numpy(np.fromiter(chain(*writes), np.int64))
        if on_gpu := self._device.type == "cuda":
            table = table.pin_memory().to(self._device, non_blocking=True)
        _program(len(writes), self._device).run([table], [table.data_ptr()])
        if on_gpu:  # torch cannot know that the kernel reads the sources
            done = torch.cuda.current_stream(self._device).record_event()
            self._being_read.append((done, sources))


@cache
def _program(count: int, device: torch.device) -> Program:
    slots.write(program := Program(devices.facts(device), device.index), count)
    program.load()
    return program


def keep_residents(worker: Any) -> None:
    """Has each step ask first for the adapters that already have slots.

    vLLM goes through them in any order, and a newcomer takes the slot that was asked for longest
    ago. If that adapter is in this step too, it comes back and evicts the next, and so on.
    """
    try:
        worker_manager = worker.model_runner.lora_manager
        set_active, manager = worker_manager.set_active_adapters, worker.get_model().lora_manager
    except AttributeError:  # LoRA is off
        return

    def residents_first(requests: Any, *args: Any, **kwargs: Any) -> Any:
        held = set(getattr(manager, "lora_index_to_id", ()))
        ordered = sorted(filter(None, requests), key=lambda each: each.lora_int_id not in held)
        return set_active(dict.fromkeys(ordered).keys(), *args, **kwargs)

    worker_manager.set_active_adapters = residents_first
