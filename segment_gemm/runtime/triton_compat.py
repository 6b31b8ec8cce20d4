"""Every private name of Triton that the runtime uses. Gluon's are in `gluon_compat`.

On a release that is not listed, the runtime keeps to Triton's public launcher and leaves the PTX as
it is. That costs host time and a little speed, and changes no result.
"""

import hashlib
import inspect
import sysconfig
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton
from triton.runtime.jit import mangle_type

from .devices import KNOWN_TRITON_RELEASES

KNOWN_RELEASE = ".".join(triton.__version__.split(".")[:2]) in KNOWN_TRITON_RELEASES
_one_at_a_time, _loading = threading.Lock(), threading.Lock()


def load(code: Any) -> None:
    """Load a kernel on the current GPU, while no other thread does.

    Triton starts its driver with no lock. And 3.6 imports every kernel's launcher under one name,
    so of two kernels that load together, one can get the other's launcher.
    """
    if KNOWN_RELEASE and code.module is None:
        _build_launcher(code)
    with _loading:
        code[1, 1, 1]


def _build_launcher(code: Any) -> None:
    """Into Triton 3.6's cache, so that threads do not wait for each other's C compiler."""
    from triton.backends.nvidia import driver
    from triton.runtime import build
    from triton.runtime.cache import get_cache_manager

    if not hasattr(driver, "make_launcher"):  # from 3.7, all kernels share one
        return
    descriptors = getattr(code.metadata, "tensordesc_meta", None)
    source, name = driver.make_launcher({}, code.src.signature, descriptors), "__triton_launcher"
    cache = get_cache_manager(hashlib.sha256((source + build.platform_key()).encode()).hexdigest())
    if not cache.get_file(file := name + sysconfig.get_config_var("EXT_SUFFIX")):
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, f"{name}.c")).write_text(source)
            libraries = driver.library_dirs(), driver.include_dirs, driver.libraries
            built = build._build(name, str(path), folder, *libraries, [])
            cache.put(Path(built).read_bytes(), file)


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
    source = source_type(kernel, signature, constexprs, attributes)
    make_ir = source.make_ir

    def make_ir_alone(*args: Any, **kwargs: Any) -> Any:
        """This stage is Python, and parsing is not safe across threads before Python 3.11.8."""
        with _one_at_a_time:
            return make_ir(*args, **kwargs)

    source.make_ir = make_ir_alone
    return source


def ptxas_release(capability: int) -> str:
    """The release of the ptxas that is in use now, for a cache key.

    torch.compile switches a running process to torch's own ptxas, but Triton's key keeps naming the
    first. Newer PTX would then be served to a process whose ptxas refuses it in `replace_ptx`.
    """
    if not KNOWN_RELEASE:
        return ""
    from triton.backends.nvidia.compiler import get_ptxas

    return str(get_ptxas(capability).version)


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


def can_launch_directly(code: Any) -> bool:
    """Not if it needs scratch from Triton's launcher, as for descriptors built on the device."""
    metadata = code.metadata
    if not KNOWN_RELEASE or getattr(metadata, "instrumentation_mode", False):
        return False
    return not (metadata.global_scratch_size or metadata.profile_scratch_size)


def encode_descriptor(code: Any, nth: int, descriptor: Any) -> tuple[Any, ...]:
    """The arguments that the kernel's `nth` TMA descriptor becomes in the C call."""
    from triton.backends.nvidia.driver import make_tensordesc_arg as encode

    unused = [None] if encode.__code__.co_argcount > 2 else []  # from Triton 3.8
    return tuple(encode(descriptor, code.metadata.tensordesc_meta[nth], *unused))


def c_call(
    code: Any, grid: tuple[Any, ...], stream: Any, args: tuple[Any, ...]
) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """The C function that launches a loaded kernel, and the arguments that Triton would give it.

    A copy of Triton's launcher arranges them without reading them, so any may be a placeholder.
    Descriptors are left as they are.
    """
    in_c, arranged, launcher = code.run.launch, [], copied(code.run)
    if inspect.isfunction(in_c):  # a wrapper that encodes the descriptors
        in_c = inspect.getclosurevars(in_c).nonlocals["launcher"]
    launcher.launch = lambda *arguments: arranged.append(arguments)
    launch_metadata = enter_hook = exit_hook = None
    header = code.function, code.packed_metadata, launch_metadata, enter_hook, exit_hook
    launcher(*grid, stream, *header, *args)
    return in_c, arranged[0]


def copied(original: Any) -> Any:
    """As `copy.copy`, in a fifth of the time."""
    duplicate = object.__new__(type(original))
    duplicate.__dict__.update(original.__dict__)
    return duplicate
