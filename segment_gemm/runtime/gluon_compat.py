"""Gluon under one set of names for Triton 3.6 to 3.9. Only this module knows the differences."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor

__all__ = ["GluonASTSource", "GluonDescriptor", "gl", "gluon", "hopper", "mbarrier"]


def _either(owner: Any, new: str, old: str) -> Any:
    """The new name comes first: 3.9 keeps some old names only to raise."""
    return getattr(owner, new, None) or getattr(owner, old)


barrier = _either(gl, "barrier", "thread_barrier")
copy_async = _either(async_copy, "async_load", "async_copy_global_to_shared")
copies_arrive = async_copy.mbarrier_arrive
reinterpret = _either(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")
tma_load = _either(tma, "async_load", "async_copy_global_to_shared")
tma_store = _either(tma, "async_store", "async_copy_shared_to_global")
tma_store_wait = tma.store_wait
