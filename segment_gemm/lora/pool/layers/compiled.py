"""The pool under torch.compile, where one graph serves every selection.

A graph holds operators that name a layer by its handle. When they run, they read the selection and
the slots as the eager hooks do. So neither is an input of the graph, and no change to them is a
reason to compile again.
"""

import functools
import itertools
import weakref
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from segment_gemm.lora.fused_linear import linear_op
from segment_gemm.lora.model.patches import TransparentForward
from segment_gemm.lora.planning import Plan
from segment_gemm.lora.pool.selection.batch import Batch
from segment_gemm.lora.pool.selection.forward import Forward, TokenAdapters, Traced, is_swapped
from segment_gemm.lora.pool.selection.selections import BASE_MODEL
from segment_gemm.runtime import autograd, devices

_layers: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_handles = itertools.count()
_library = torch.library.Library("segment_gemm", "FRAGMENT")


def new_handle(layer: Any) -> int:
    _layers[handle := next(_handles)] = layer
    return handle


class TracedForward(TransparentForward):
    """Stands in for the forward of a model or a sub-model, so that a trace sees its arguments."""

    def __init__(self, module: nn.Module, batch: Batch) -> None:
        forward = functools.partial(_call, batch, module, module.forward)
        # Transformers reads the signature of `forward`.
        super().__init__(module, functools.update_wrapper(forward, module.forward))


def _call(batch: Batch, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return forward(*args, **kwargs)
    outer = batch.traced
    batch.traced = outer or Forward(BASE_MODEL, module)
    batch.traced.see(module, args, kwargs)
    try:  # a graph break in here sends this whole frame to eager, so `traced` never leaves a trace
        return forward(*args, **kwargs)
    finally:
        batch.traced = outer


def tokens(layer: Any, handle: int, x: Tensor) -> TokenAdapters:
    """`Batch.tokens`, while tracing. Layers that see the whole batch share one result.

    `layer` is the one that has `handle`, or one whose tokens are laid out in the same way.
    """
    devices.is_batch_invariant()  # torch's CUDA graphs of the other mode must not be replayed
    forward, shape = layer.batch.traced or Forward(BASE_MODEL), layer.token_shape(x)
    swapped = is_swapped(x, shape)
    if (kept := forward.kept_positions(layer.target, shape)) is not None:
        whole = _shared(layer, handle, x, forward, forward.main_shape[:2])
        return TokenAdapters(whole.choices[kept], layer.batch.num_slots)
    ambiguity = forward.ambiguity(layer.target, shape, swapped)
    forward.shapes.append(shape)
    if forward.module is not None and not ambiguity and "head" not in layer.target.groups:
        return _shared(layer, handle, x, forward, shape)
    choose = torch.ops.segment_gemm.pool_choose_for_layer.default
    choices = choose(x.detach(), handle, [*shape], [*forward.main_shape], swapped, ambiguity)
    return TokenAdapters(choices, layer.batch.num_slots)


def _shared(
    layer: Any, handle: int, x: Tensor, forward: Forward, shape: tuple[int, ...]
) -> TokenAdapters:
    count, rows = prod(shape), forward.rows(shape)
    for each in forward.traced:
        if each.count == count and each.rows == rows:
            return each.tokens
    choose = torch.ops.segment_gemm.pool_choose.default
    choices = choose(x.detach(), handle, [*shape], [*forward.main_shape])
    forward.traced.append(Traced(count, rows, TokenAdapters(choices, layer.batch.num_slots)))
    return forward.traced[-1].tokens


def _choose(
    x: Tensor, handle: int, shape: list[int], main_shape: list[int], ambiguity: str = ""
) -> Tensor:
    """`x` only keeps the compiler from taking the result for a constant."""
    target, batch = _layers[handle].target, _layers[handle].batch
    forward, capturing = Forward(batch.selection, main_shape=tuple(main_shape)), batch.capturing()
    if batch.forward is None:
        batch.start(forward)
    rows = forward.rows(tuple(shape))
    rows = batch.matched_rows(forward.selection, target, shape, rows, ambiguity, capturing)
    choices: Tensor = batch.choose(forward.selection, prod(shape), rows, capturing)
    return choices


def _choose_for_layer(
    x: Tensor, handle: int, shape: list[int], main_shape: list[int], swapped: bool, ambiguity: str
) -> Tensor:
    """For tokens that may not match the rows, which matters only if the layer has an adapter."""
    layer = _layers[handle]
    batch: Batch = layer.batch
    if layer.idle():
        return batch.choose(BASE_MODEL, prod(shape), 1, capturing=False)
    if batch.forward is None:
        return _choose(x, handle, shape, main_shape, ambiguity)
    # A CUDA graph's memory must not be kept in the forward, nor the forward's be read by a graph.
    forward = replace(batch.forward, by_shape={}, by_count={})
    if batch.capturing() and isinstance(forward.logits_to_keep, Tensor):
        forward.logits_to_keep = 0
    return batch.tokens(forward, layer.target, torch.Size(shape), swapped).choices


def add(layer: Any, y: Tensor, x: Tensor, chosen: TokenAdapters) -> None:
    """`Layer.add`, while tracing."""
    args = x, chosen.choices, chosen.plan._buffer, layer.handle
    if torch.is_grad_enabled() and (inputs := autograd.needing_grad((y, x))):
        autograd.write(_added, y, args, inputs)
    else:
        _added(y, *args)


def _added(y: Tensor, *args: Any) -> Tensor:
    torch.ops.segment_gemm.pool_add.default(y, *args)
    return y


def _add(y: Tensor, x: Tensor, choices: Tensor, plan: Tensor, handle: int) -> None:
    if not (layer := _layers[handle]).idle():
        with torch.no_grad():
            layer.add(y, x, _opened(layer, choices, plan), layer.batch.capturing())


def linear(handle: int, x: Tensor, base: tuple[Any, ...], chosen: TokenAdapters) -> Tensor:
    """`Linear.fused_call`, while tracing with autograd off."""
    fused = torch.ops.segment_gemm.pool_linear.default
    y: Tensor = fused(x, chosen.choices, chosen.plan._buffer, handle, *base)
    return y


def _linear(x: Tensor, choices: Tensor, plan: Tensor, handle: int, *base: Tensor | None) -> Any:
    if (layer := _layers[handle]).idle():
        return layer.unadapted(x, base)
    return linear_op(*layer.fused_call(x, base, _opened(layer, choices, plan)))


def _opened(layer: Any, choices: Tensor, plan: Tensor) -> TokenAdapters:
    slots = layer.batch.num_slots
    return TokenAdapters(choices, slots, Plan(choices.shape[0], slots, plan))


def _define(name: str, schema: str, run: Any, fake: Any) -> None:
    _library.define(name + schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"segment_gemm::{name}", fake, lib=_library)


def _fake_choices(x: Tensor, handle: int, shape: list[int], *_: Any) -> Tensor:
    return x.new_empty((prod(shape), 2), dtype=torch.int32)


_CHOOSE = "Tensor x, SymInt handle, SymInt[] shape, SymInt[] main_shape"
_define("pool_choose", f"({_CHOOSE}) -> Tensor", _choose, _fake_choices)
_define(
    "pool_choose_for_layer",
    f"({_CHOOSE}, bool swapped, str ambiguity) -> Tensor",
    _choose_for_layer,
    _fake_choices,
)
_CHOSEN = "Tensor choices, Tensor plan, SymInt handle"
_define("pool_add", f"(Tensor(a!) y, Tensor x, {_CHOSEN}) -> ()", _add, lambda *_: None)
_define(
    "pool_linear",
    f"(Tensor x, {_CHOSEN}, Tensor weight, Tensor? bias, Tensor? w_scale) -> Tensor",
    _linear,
    lambda x, choices, plan, handle, weight, *_: x.new_empty((prod(x.shape[:-1]), weight.shape[0])),
)
