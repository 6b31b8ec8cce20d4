"""Every private name of torch that the package uses. A torch release may drop any of them.

Most are only a quicker way to something public, which then stands in. One that has no equivalent
is looked up by the feature that needs it, so that nothing else fails without it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def _find(path: str, fallback: Any = None) -> Any:
    """torch's attribute at the dotted `path`, which may also go through its lazy modules."""
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except (AttributeError, ImportError):
        return fallback


def _required(path: str, feature: str) -> Any:
    if (found := _find(path)) is None:
        raise RuntimeError(
            f"{feature} needs torch.{path}, which torch {torch.__version__} does not have; "
            "install a later segment_gemm or an earlier torch"
        )
    return found


share_storage: Callable[[Tensor, Tensor], bool] = _find(
    "_C._is_alias_of", lambda a, b: a.untyped_storage() is b.untyped_storage()
)
increment_versions: Callable[[tuple[Tensor, ...]], None] = _find(
    "_C._increment_version", torch.autograd.graph.increment_version
)
current_device: Callable[[], int] = _find("_C._cuda_getDevice", torch.cuda.current_device)
raw_stream: Callable[[int], int] = _find(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
# Inductor's way to the caching allocator of the current GPU, in a third of `torch.empty`'s time.
empty_strided_cuda: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor] = _find(
    "_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
# Compares tensors' types, layouts and dispatch keys, with the thread's modes, in one C call.
TensorGuards = _find("_C._dynamo.guards.TensorGuards")


def _mode_detector() -> Callable[[], bool]:
    """Every dispatch mode, tracer and function transform adds a key to the thread's own set."""
    try:
        private: Any = torch._C
        included, key = private._dispatch_tls_local_include_set, private.DispatchKey
        inference = private.DispatchKeySet(key.BackendSelect)
        ordinary = {inference.raw_repr(), inference.add(key.ADInplaceOrView).raw_repr()}
    except AttributeError:  # every call then goes through torch's dispatcher, which is slower
        return lambda: True
    return lambda: included().raw_repr() not in ordinary


may_be_intercepted = _mode_detector()


def dual_level() -> int | None:
    """Of forward-mode AD: -1 while it is off, and None if this torch does not say."""
    return getattr(forward_ad, "_current_level", None)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or itself."""
    base: Tensor | None = getattr(tensor, "_base", None)
    return tensor if base is None else base


def version_reader(feature: str) -> Callable[[Tensor], int]:
    """A function that counts the writes to a tensor, unless that was made in inference mode."""
    reader: Callable[[Tensor], int] = _required("Tensor._version", feature).__get__
    return reader


def function_detector(feature: str) -> Callable[[], bool]:
    """A function that says whether the caller is in the forward of an `autograd.Function`."""
    forward_mode = _required("_C._is_fwd_grad_enabled", feature)
    return lambda: not (forward_mode() or torch.is_inference_mode_enabled())


def mark_static_address(tensor: Tensor) -> None:
    """As an input of a compiled CUDA graph, it is otherwise copied for each replay."""
    if (mark := _find("_dynamo.mark_static_address")) is not None:
        mark(tensor, guard=False)


def never_compile(function: Callable[..., Any], feature: str) -> None:
    """Where torch.compile would trace it as a frame of its own, it and its callees run eagerly."""
    action, strategy, set_strategy = (
        _required(f"_C._dynamo.eval_frame.{name}", feature)
        for name in ("_FrameAction.SKIP", "_FrameExecStrategy", "set_code_exec_strategy")
    )
    set_strategy(function.__code__, strategy(action, action))
