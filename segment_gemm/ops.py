"""Makes a function that writes its first argument work under torch.compile and autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

NO_BACKWARD = (
    "segment_gemm is for inference and has no backward pass; detach its result, or train with "
    "the plain PyTorch layer"
)

_library = torch.library.Library("segment_gemm", "FRAGMENT")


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


def _needing_grad(args: Any) -> list[Tensor]:
    found = []
    for arg in args:
        if isinstance(arg, Tensor):
            if arg.requires_grad:
                found.append(arg)
        elif isinstance(arg, list):
            found += _needing_grad(arg)
    return found


def writes_first(schema: str) -> Callable[[Callable[..., None]], Callable[..., Tensor]]:
    """Register a function as an operator, and return a caller that gives back its first argument.

    Eager calls go straight to the function: the dispatcher would add half to their host time.
    """

    def register(function: Callable[..., None]) -> Callable[..., Tensor]:
        name = _library.define(f"{schema} -> ()")
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"segment_gemm::{name}", lambda *args: None, lib=_library)
        operator = getattr(torch.ops.segment_gemm, name).default

        def call(out: Tensor, *args: Any) -> Tensor:
            tracked = _needing_grad((out, *args)) if torch.is_grad_enabled() else None
            if tracked:
                return tracking(out, args, tracked)
            if torch.compiler.is_compiling():
                operator(out, *args)
            else:
                function(out, *args)
                torch.autograd.graph.increment_version(out)
            return out

        def tracking(out: Tensor, args: tuple[Any, ...], tracked: list[Tensor]) -> Tensor:
            if torch.compiler.is_compiling():
                with torch.no_grad():
                    value = call(out.detach().clone(), *args)
                return out.copy_(_written(value, tracked))
            if out.requires_grad and (out if out._base is None else out._base).is_leaf:
                raise ValueError("the output is a leaf tensor that requires grad; detach it first")
            with torch.no_grad():
                function(out, *args)
            result: Tensor = _Written.apply(out, *tracked)  # type: ignore[no-untyped-call]
            return result

        return call

    return register
