"""Calls that cannot simply be launched: those under a tracer, and those on wrapped tensors.

A launch takes raw addresses, so torch never sees it, and a tensor subclass that only wraps others
has no address. A tracer would record an empty graph, and such a tensor would crash the GPU.
"""

from typing import Any

from torch import Tensor

_NO_DISPATCH = Tensor.__torch_dispatch__


class Wrapped(Exception):
    """Raised for an argument that has to go through `unwrap`."""


def _dispatches(value: Tensor) -> bool:
    return type(value).__torch_dispatch__ is not _NO_DISPATCH


def is_plain_tensor(value: object) -> bool:
    """False for what is no tensor. Raises `Wrapped` for a subclass with its own operators."""
    if not isinstance(value, Tensor):
        return False
    if _dispatches(value):
        raise Wrapped
    return True


def is_traced(value: object) -> bool:
    return type(value).__name__ in ("FakeTensor", "FunctionalTensor")


def unwrap(name: str, value: Any) -> Any:
    """An argument as plain or traced tensors. The result of a collective is waited for."""
    if isinstance(value, list):
        return [unwrap(name, item) for item in value]
    if not isinstance(value, Tensor) or not _dispatches(value) or is_traced(value):
        return value
    kind = type(value).__name__
    if kind == "AsyncCollectiveTensor":
        return unwrap(name, value.wait())  # type: ignore[attr-defined]
    raise TypeError(
        f"{name} is a {kind}, a subclass whose memory the kernels cannot read; it should be a "
        "plain tensor, such as a DTensor's to_local() or a quantised weight's dequantize()"
    )


def check_memory(name: str, value: Tensor) -> None:
    """Raises unless the tensor's address holds its values."""
    if value.is_neg():
        raise TypeError(f"{name} is a lazily negated view; pass {name}.resolve_neg()")
    try:
        usable = value.is_meta or not value.numel() or value.untyped_storage().data_ptr() != 0
    except RuntimeError:
        usable = False
    if not usable:
        raise TypeError(f"{name} has no memory of its own; it should be a dense, allocated tensor")
