"""Every private name of Triton that the runtime uses. Gluon's are in `gluon_compat`.

On a release that is not listed, the runtime keeps to Triton's public launcher and leaves the PTX as
it is. That costs host time and a little speed, and changes no result.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import triton
from triton.runtime.jit import mangle_type

from .devices import KNOWN_TRITON_RELEASES

KNOWN_RELEASE = ".".join(triton.__version__.split(".")[:2]) in KNOWN_TRITON_RELEASES


def type_name(arg: Any) -> str:
    """How a kernel's signature spells the type of a pointer or a TMA descriptor."""
    return str(mangle_type(arg))


def source_of(
    kernel: Any, digest: str, types: Any, constexprs: dict[Any, Any], attributes: dict[Any, Any]
) -> Any:
    """What `triton.compile` takes. `digest` stands for the kernel's source in the disk cache."""
    source_type = triton.compiler.ASTSource
    if kernel.is_gluon():
        from .gluon_compat import GluonASTSource

        source_type = GluonASTSource
    # Triton 3.6's own digest depends on what was compiled earlier, so its disk cache would miss.
    kernel.hash = digest
    signature = dict(zip(kernel.arg_names, types, strict=True))
    return source_type(kernel, signature, constexprs, attributes)


def replace_ptx(code: Any, ptx: str, options: dict[str, Any], key: str) -> None:
    """Assemble `ptx` as the code of a kernel that is not yet loaded. `key` names it on disk."""
    from triton.compiler.compiler import make_backend
    from triton.runtime.cache import get_cache_manager

    target, cache, name = code.metadata.target, get_cache_manager(key), "hinted.cubin"
    if (path := cache.get_file(name)) is None:
        backend = make_backend(target)
        cubin = backend.make_cubin(ptx, {}, backend.parse_options(options), target.arch)
        path = cache.put(cubin, name)
    with open(path, "rb") as file:
        code.kernel = file.read()
    code.asm.update(ptx=ptx, cubin=code.kernel)


def needs_global_scratch(code: Any) -> bool:
    """Whether it builds TMA descriptors on the device."""
    return bool(getattr(code.metadata, "global_scratch_size", True))


def deferred_launcher(code: Any) -> Callable[..., Callable[[], None]]:
    """A function of (grid, stream, arguments) that returns the launch instead of making it.

    Triton's launcher encodes every TMA descriptor anew before its C call, which takes longer than
    the call. So a copy of the launcher runs up to that point, and the C call is what is returned.
    """
    from triton.backends.nvidia.driver import wrap_handle_tensordesc

    if isinstance(launcher := code.run, partial):  # it failed to load before: this raises why
        launcher()
    in_c = launcher.launch
    if inspect.isfunction(in_c):
        in_c = inspect.getclosurevars(in_c).nonlocals["launcher"]
    descriptors = getattr(code.metadata, "tensordesc_meta", None)
    encode = wrap_handle_tensordesc(partial(partial, in_c), code.src.signature, descriptors)
    header = code.function, code.packed_metadata, None, None, None  # and no launch hooks

    def defer(grid: tuple[int, ...], stream: int, args: tuple[Any, ...]) -> Any:
        deferred, stopped = [], copied(launcher)
        stopped.launch = lambda *arguments: deferred.append(encode(*arguments))
        stopped(*grid, stream, *header, *args)
        return deferred[0]

    return defer


def copied(original: Any) -> Any:
    """As `copy.copy`, in a fifth of the time."""
    duplicate = object.__new__(type(original))
    duplicate.__dict__.update(original.__dict__)
    return duplicate
