"""The pool under torch.compile, where one graph serves every selection.

A graph holds operators that name a layer by its handle. When they run, they read the selection and
the slots as the eager hooks do. So neither is an input of the graph, and no change to them is a
reason to compile again.
"""

import itertools
import weakref
from math import prod
from typing import Any

import torch
from torch import Tensor

from segment_gemm.lora.planning import Plan
from segment_gemm.runtime import autograd

from .forward import Forward, Tokens, Traced
from .selections import BASE_MODEL

_layers: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_handles = itertools.count()
_library = torch.library.Library("segment_gemm", "FRAGMENT")


def new_handle(layer: Any) -> int:
    _layers[handle := next(_handles)] = layer
    return handle


def tokens(layer: Any, x: Tensor, shape: torch.Size, swapped: bool) -> Tokens:
    """`Batch.tokens`, while tracing. Layers that see the whole batch share one result."""
    forward = layer.batch.tracing.forward or Forward(BASE_MODEL)
    if (kept := forward.kept_positions(layer.target, shape)) is not None:
        whole = _shared(layer, x, forward, forward.main_shape[:2])
        return Tokens(whole.choices[kept], layer.batch.num_slots)
    doubt = forward.doubt(layer.target, shape, swapped)
    forward.shapes.append(shape)
    if doubt or "head" in layer.target.groups:
        return _chosen(layer, x, forward, shape, doubt, shared=False)
    return _shared(layer, x, forward, shape)


def _shared(layer: Any, x: Tensor, forward: Forward, shape: tuple[int, ...]) -> Tokens:
    count, rows = prod(shape), forward.rows(shape)
    for each in forward.traced:
        if each.count == count and each.rows == rows:
            return each.tokens
    found = _chosen(layer, x, forward, shape, "", shared=True)
    forward.traced.append(Traced(count, rows, found))
    return found


def _chosen(
    layer: Any, x: Tensor, forward: Forward, shape: tuple[int, ...], doubt: str, shared: bool
) -> Tokens:
    choose = torch.ops.segment_gemm.pool_choose.default
    choices = choose(x.detach(), layer.handle, list(shape), list(forward.main_shape), doubt, shared)
    return Tokens(choices, layer.batch.num_slots)


def _choose(
    x: Tensor, handle: int, shape: list[int], main_shape: list[int], doubt: str, shared: bool
) -> Tensor:
    """`x` only keeps the compiler from taking the result for a constant."""
    layer = _layers[handle]
    batch = layer.batch
    forward, capturing = Forward(batch.selection, main_shape=tuple(main_shape)), batch.capturing()
    selection = BASE_MODEL if layer.idle() and not shared else forward.selection
    if batch.forward is None and selection is not BASE_MODEL:
        batch.start(forward)
    rows = forward.rows(tuple(shape))
    rows = batch.matched_rows(selection, layer.target, shape, rows, doubt, capturing)
    choices: Tensor = batch.choose(selection, prod(shape), rows, capturing)
    return choices


def add(layer: Any, y: Tensor, x: Tensor, chosen: Tokens) -> None:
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


def linear(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None, chosen: Tokens) -> Tensor:
    """`Linear.fused`, while tracing with autograd off."""
    fused = torch.ops.segment_gemm.pool_linear.default
    y: Tensor = fused(x, weight, bias, chosen.choices, chosen.plan._buffer, layer.handle)
    return y


def _linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, choices: Tensor, plan: Tensor, handle: int
) -> Tensor:
    if (layer := _layers[handle]).idle():
        return torch.nn.functional.linear(layer.flat(x), weight, bias)
    y: Tensor = layer.fused(x, weight, bias, _opened(layer, choices, plan))
    return y


def _opened(layer: Any, choices: Tensor, plan: Tensor) -> Tokens:
    slots = layer.batch.num_slots
    return Tokens(choices, slots, Plan(choices.shape[0], slots, plan))


def _define(name: str, schema: str, run: Any, fake: Any) -> None:
    _library.define(name + schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"segment_gemm::{name}", fake, lib=_library)


_define(
    "pool_choose",
    "(Tensor x, SymInt handle, SymInt[] shape, SymInt[] main, str doubt, bool shared) -> Tensor",
    _choose,
    lambda x, handle, shape, *_: x.new_empty((prod(shape), 2), dtype=torch.int32),
)
_define(
    "pool_add",
    "(Tensor(a!) y, Tensor x, Tensor choices, Tensor plan, SymInt handle) -> ()",
    _add,
    lambda *_: None,
)
_define(
    "pool_linear",
    "(Tensor x, Tensor weight, Tensor? bias, Tensor choices, Tensor plan, SymInt handle) -> Tensor",
    _linear,
    lambda x, weight, *_: x.new_empty((prod(x.shape[:-1]), weight.shape[0])),
)
