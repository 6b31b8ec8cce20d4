"""What is known of one call of a model, and whether a layer's tokens can be matched to its rows."""

from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from segment_gemm.lora.model.targets import Layout, Target
from segment_gemm.lora.planning import Plan, plan_with_strengths

from .selections import Selection

_UNEQUAL_MEDIA = "the rows are not known to hold equal amounts of images or audio"
_MAIN_INPUTS = ("input_ids", "inputs_embeds", "decoder_input_ids", "decoder_inputs_embeds")


class TokenAdapters:
    """The adapters of one input's tokens, made on the stream that uses them."""

    def __init__(self, choices: Tensor, num_slots: int, plan: Plan | None = None) -> None:
        self.choices = choices  # as `calls.TokenSlots` writes them
        self.compiled = plan is not None  # they are a compiled graph's, and made for one call
        self._num_slots, self._plan = num_slots, plan

    @property
    def slots(self) -> Tensor:
        """Of each token; -1 for no adapter."""
        return self.choices[:, 0]

    @property
    def strengths(self) -> Tensor:
        return self.choices[:, 1].view(torch.float32)

    @property
    def plan(self) -> Plan:
        """Made on first use: experts need none."""
        if self._plan is None:
            self._plan = plan_with_strengths(self.choices, self._num_slots)
        return self._plan


class Traced(NamedTuple):
    """Tokens in a graph. Their sizes may be symbolic, and so cannot be the keys of a dict."""

    count: int  # type: ignore[assignment]
    rows: int
    tokens: TokenAdapters


@dataclass
class Forward:
    """Nothing in it outlives the call."""

    selection: Selection  # while the call is being traced, that of the base model
    module: nn.Module | None = None  # the outermost one
    main_shape: tuple[int, ...] = ()  # of its first input, if that is known
    trusted: bool = False  # a Transformers model, whose inputs are known to be batch-first
    input_ids: Tensor | None = None
    logits_to_keep: Tensor | int = 0  # Transformers' argument: the positions that the head gets
    depth: int = 0
    shapes: list[tuple[int, ...]] = field(default_factory=list)  # of the inputs seen
    arguments: list[tuple[int, ...]] = field(default_factory=list)  # those of the models alone
    by_shape: dict[tuple[Any, ...], TokenAdapters] = field(default_factory=dict)
    by_count: dict[tuple[Any, ...], TokenAdapters] = field(default_factory=dict)
    traced: list[Traced] = field(default_factory=list)
    shrunk: dict[int, Any] = field(default_factory=dict)  # by family of projections

    def see(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The arguments of the model, or of one of its sub-models."""
        every = [*(kwargs.get(name) for name in _MAIN_INPUTS), *args, *kwargs.values()]
        inputs = [t for t in every if isinstance(t, Tensor) and t.ndim and not t.is_nested]
        self.shapes += [t.shape for t in inputs]
        self.arguments += [t.shape for t in inputs]
        if module is self.module:
            self.trusted = hasattr(module, "main_input_name")
            self.logits_to_keep = kwargs.get("logits_to_keep", 0)
            if inputs:
                self.main_shape = inputs[0].shape
                self.input_ids = None if inputs[0].is_floating_point() else inputs[0]

    def rows(self, shape: tuple[int, ...]) -> int:
        """Of the batch, for a layer whose tokens have `shape`."""
        if self.main_shape and self.main_shape[0]:
            return self.main_shape[0]
        return shape[0] if shape else 1

    def kept_positions(self, target: Target, shape: tuple[int, ...]) -> Tensor | slice | None:
        """For a head that gets only some tokens of a single row, which may be a packed batch."""
        kept, whole = self.logits_to_keep, self.main_shape
        if "head" not in target.groups or len(shape) != 2 or len(whole) < 2 or whole[0] != 1:
            return None
        if isinstance(kept, Tensor):
            return kept if kept.ndim == 1 and kept.shape[0] == shape[1] else None
        return slice(-kept, None) if kept and kept == shape[1] else None

    def ambiguity(self, target: Target, shape: tuple[int, ...], swapped: bool) -> str:
        """Why the tokens may not be an equal run for each row, in the order of the rows."""
        rows = self.rows(shape)
        if target.layout is Layout.SEQUENCE_FIRST or (swapped and shape[1] == rows):
            return "it runs sequence-first"
        if target.layout is Layout.MEDIA:
            return _UNEQUAL_MEDIA
        if not shape or shape[0] % rows:
            return "the first axis is no multiple of that"
        if len(shape) > 1:
            if target.shard is not None and shape[0] != rows:
                return "it is sharded, and may have gathered the rows of other ranks"
            if shape[0] == rows:
                return ""
            if shape[1] == rows:
                return "the batch may be on the second axis"
            # Transformers' models split a row into windows or chunks that stay side by side.
            is_split = self.trusted and all(each[0] != shape[0] for each in self.arguments)
            if not (is_split or self._is_flattened(shape[0], rows)):
                return "its first axis is not the batch's, and rows can be repeated in any order"
        elif self.main_shape and not self._is_flattened(shape[0], rows):
            return "they are not all the tokens of the batch, as in a loop over experts"
        return ""

    def _is_flattened(self, count: int, rows: int) -> bool:
        """Whether the leading axes of some input of whole rows multiply to `count`."""
        for shape in self.shapes:
            if shape and (shape[0] == rows or (self.trusted and shape[0] % rows == 0)):
                for axes in range(len(shape)):
                    if prod(shape[: axes + 1]) == count:
                        return True
        return False


def is_swapped(x: Tensor, token_shape: torch.Size) -> bool:
    """Whether its first two axes are transposed."""
    return len(token_shape) > 1 and not x.is_contiguous() and 0 < x.stride(0) < x.stride(1)


def check_batch(selection: Selection, main_shape: tuple[int, ...]) -> None:
    """Of the first input of a model."""
    if not (main_shape and main_shape[0] and selection.names):
        return
    rows, total = main_shape[0], selection.tokens
    if total is not None:
        if rows != total and tuple(main_shape[:2]) != (1, total):
            raise ValueError(
                f"lengths add up to {total}, but the input has shape {tuple(main_shape)}; it "
                f"should be packed as [1, {total}] or flat as [{total}, ...]"
            )
    elif not selection.fits(rows):
        raise ValueError(
            f"the batch has {rows} rows, but pool.use was given {selection.names} names; it "
            "should get one name per row, with None for the base model, or lengths= for a packed "
            "or flat batch. If the model repeats rows, as for guidance, repeat the names in the "
            "same order. If it drops finished rows, give every row the same adapter"
        )


def unmatched(target: Target, what: str, rows: int, ambiguity: str) -> ValueError:
    return ValueError(
        f"{target.path or 'the layer'} got {what} that cannot be matched to {rows} rows: "
        f"{ambiguity}. Give every row the same adapter and run eagerly, or leave this layer out of "
        "the adapter and of targets="
    )
