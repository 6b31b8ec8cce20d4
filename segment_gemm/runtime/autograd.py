"""Forward works with autograd or autocast on. Asking for a derivative, in either mode, raises."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from . import torch_compat

NO_BACKWARD = (
    "this call of segment_gemm is for inference and has no backward pass; detach its result, or "
    "train on grouped_mm or the Transformers back end, without FP8 and without a LoRA pool"
)


class _Written(torch.autograd.Function):
    """Makes `out` depend on the inputs, so that backward raises instead of leaving them out."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        ctx.mark_dirty(out)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError(NO_BACKWARD)


# torch.compile traces backward ahead of time, so there the error has to come from an operator.
@torch.library.custom_op("segment_gemm::no_backward", mutates_args=())
def _no_backward(grad: Tensor) -> Tensor:
    raise RuntimeError(NO_BACKWARD)


@torch.library.custom_op("segment_gemm::written", mutates_args=())
def _written(value: Tensor, inputs: list[Tensor]) -> Tensor:
    return value.clone()


def _remember(ctx: Any, inputs: tuple[Tensor, list[Tensor]], output: Tensor) -> None:
    ctx.inputs = [(tensor.shape, tensor.dtype) for tensor in inputs[1]]


def _refuse(ctx: Any, grad: Tensor) -> tuple[None, list[Tensor]]:
    raised = _no_backward(grad)
    return None, [raised.to(dtype).expand(shape) for shape, dtype in ctx.inputs]


_no_backward.register_fake(lambda grad: grad.new_empty(()))
_written.register_fake(lambda value, inputs: torch.empty_like(value))
_written.register_autograd(_refuse, setup_context=_remember)


def refuse_tangents(tensors: Iterable[Tensor], traced: bool) -> None:
    """Under a tracer or a function transform a tangent may be out of sight, so one is assumed."""
    if (level := torch_compat.dual_level()) != -1 and (
        (traced and level is not None) or any(unpack_dual(t).tangent is not None for t in tensors)
    ):
        raise NotImplementedError(
            "segment_gemm has no forward-mode derivative, as jvp and dual tensors ask for; make "
            "this call outside forward-mode AD, or train on grouped_mm with backward"
        )


def without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    """The kernels ignore autocast, so the arithmetic that is left to torch must ignore it too."""
    if like.is_meta or not torch.is_autocast_enabled(like.device.type):
        return nullcontext()
    return torch.autocast(like.device.type, enabled=False)


def needing_grad(args: Any) -> list[Tensor]:
    found = []
    for arg in args:
        if isinstance(arg, Tensor):
            if arg.requires_grad:
                found.append(arg)
        elif isinstance(arg, list):
            found += needing_grad(arg)
    return found


def write(function: Any, out: Tensor, args: tuple[Any, ...], inputs: list[Tensor]) -> Tensor:
    """Run `function(out, *args)`, and record that `out` now depends on `inputs`."""
    if torch.compiler.is_compiling():
        with torch.no_grad():
            value = function(out.detach().clone(), *args)
        return out.copy_(_written(value, inputs))
    if out.requires_grad and torch_compat.base_of(out).is_leaf:
        raise ValueError("the output is a leaf tensor that requires grad; it should be detached")
    with torch.no_grad():
        function(out, *args)
    others = [tensor for tensor in inputs if tensor is not out]
    result: Tensor = _Written.apply(out, *others)  # type: ignore[no-untyped-call]
    return result
