"""The launcher on a CPU, with Triton's own Python launcher in front of a stub for its C call."""

import gc
import os
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

import triton
from triton.backends.nvidia import driver

from segment_gemm.kernels.common import tma
from segment_gemm.runtime import compiler, launcher, sizes, triton_compat, warming
from segment_gemm.runtime.operands import Hint, Launch, Matrix, Operand, Word

pytestmark = pytest.mark.kernels
STREAM, FUNCTION, GRID = 77, 1234, (5, 2)
X = Operand.dense(0, torch.half, 64, 64).narrow(0, 2, 8)
W = Operand.dense(1, torch.half, 2, 64, 64)
ROWS = sizes.Trace().input(4)
ARGS = tma.weights(W, 16, 64), Matrix(X, Hint(64), Hint(1)), None, (Word(W),), ROWS, 0.5
SIGNATURE = ["tensordesc<fp16[1, 16, 64]>", ("*fp16", "i32", "constexpr"), "constexpr", ("i64",)]


class Code:
    """Stands in for a compiled kernel, and lists what reaches C."""

    function, packed_metadata = FUNCTION, (4, 1, 0)

    def __init__(self):
        self.calls = []
        box = {"swizzle": 3, "elem_size": 2, "elem_type": 6, "block_size": [1, 16, 64]}
        boxes = [box | {"fp4_padded": False}]
        self.metadata = SimpleNamespace(
            global_scratch_size=0, profile_scratch_size=0, tensordesc_meta=boxes
        )
        self.src = SimpleNamespace(signature=dict(enumerate([*SIGNATURE, "i32", "fp32"])))
        self.run = object.__new__(driver.CudaLauncher)
        vars(self.run).update(
            dict.fromkeys(["global_scratch_size", "profile_scratch_size", "gsan_enabled"], 0),
            **dict.fromkeys(["global_scratch_align", "profile_scratch_align", "num_ctas"], 1),
            **dict.fromkeys(["launch_cooperative_grid", "launch_pdl"], False),
            **dict.fromkeys(["arg_annotations", "kernel_signature"]),
            launch=driver.wrap_handle_tensordesc(self.in_c, self.src.signature, boxes),
        )

    def in_c(self, *args):
        self.calls.append(args)

    def __getitem__(self, grid):
        header = self.function, self.packed_metadata, None, None, None
        return lambda *args, stream: self.run(*grid, stream, *header, *args)


@pytest.fixture(autouse=True)
def no_driver(monkeypatch):
    def encode(address, *fields):
        return f"descriptor at {address}"

    utils = SimpleNamespace(fill_tma_descriptor=encode, fill_tma_descriptor_tiled=encode)
    monkeypatch.setattr(
        triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(utils=utils))
    )


def leaves(value):
    if isinstance(value, tuple | list):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def launched(*each_addresses):
    writer = launcher.Writer()
    writer.add(code := Code(), Launch(None, GRID, ARGS, {}, {}))
    launch = writer.define()
    for addresses in each_addresses:
        launch(STREAM, addresses, [9])
    return [leaves(call) for call in code.calls]


def test_each_launch_gets_its_own_addresses():
    addresses = [4096, 8192], [16384, 32768], [4096, 8192]
    for call, (x, w) in zip(launched(*addresses), addresses, strict=True):
        assert call[:5] == [5, 2, 1, STREAM, FUNCTION]
        descriptor = [f"descriptor at {w}", 2, 64, 64, 4096, 64, 1]
        assert call[-14:] == [*descriptor, x + 256, 64, 1, None, w, 9, 0.5]


def test_a_launcher_keeps_its_kernel_loaded():
    writer, code = launcher.Writer(), Code()
    code.run.launch = print
    writer.add(code, Launch(None, GRID, (X,), {}, {}))
    launch, kernel = writer.define(), weakref.ref(code)
    del writer, code
    gc.collect()
    assert kernel() is not None
    del launch
    gc.collect()
    assert kernel() is None


def test_an_unknown_release_launches_the_same_through_the_public_launcher(monkeypatch):
    fast = launched([4096, 8192])
    monkeypatch.setattr(triton_compat, "KNOWN_RELEASE", False)
    monkeypatch.delattr(triton_compat, "c_call")
    assert launched([4096, 8192]) == fast


def test_a_missing_source_folder_is_an_error(monkeypatch):
    monkeypatch.setattr(compiler, "SOURCE_FOLDERS", ("kernels", "moved"))
    with pytest.raises(RuntimeError, match="moved has no sources"):
        compiler._sources.__wrapped__()


def test_a_kernel_that_failed_to_load_is_not_served_again(monkeypatch):
    class OutOfMemory:
        module = object()

        def __getitem__(self, grid):
            raise RuntimeError("out of memory")

    monkeypatch.setattr(compiler, "compiled", {"fails": (code := OutOfMemory()), "other": None})
    with pytest.raises(RuntimeError, match="out of memory"):
        compiler.load(code)
    assert list(compiler.compiled) == ["other"]


class Unloaded:
    """A kernel of so many arguments, for which Triton builds a real launcher."""

    module = None

    def __init__(self, count):
        self.src = SimpleNamespace(signature=dict.fromkeys(range(count), "i32"))
        self.metadata = SimpleNamespace(**vars(Code().run), tensordesc_meta=None)

    def __getitem__(self, grid):
        self.run = driver.CudaLauncher(self.src, self.metadata)


@pytest.fixture
def no_libcuda(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(driver, "libraries", [])
    monkeypatch.setattr(driver, "library_dirs", list)
    flags = sys.getdlopenflags()
    sys.setdlopenflags(os.RTLD_LAZY)
    yield
    sys.setdlopenflags(flags)


@pytest.mark.skipif(not hasattr(driver, "make_launcher"), reason="all kernels share one launcher")
def test_kernels_that_load_together_get_their_own_launchers(monkeypatch, no_libcuda):
    from triton.runtime import build

    built_in_turn, compile_c, import_module = [], build._build, build._load_module_from_path

    def noted(*args):
        built_in_turn.append(triton_compat._loading.locked())
        return compile_c(*args)

    def slowly(*args):
        module = import_module(*args)
        time.sleep(0.01)
        return module

    monkeypatch.setattr(build, "_build", noted)
    monkeypatch.setattr(build, "_load_module_from_path", slowly)
    for code in (alone := [Unloaded(1), Unloaded(2)]):
        compiler.load(code)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(compiler.load, codes := [Unloaded(count) for count in (1, 2) * 4]))
    assert [code.run.launch for code in codes] == [code.run.launch for code in alone] * 4
    assert built_in_turn == [False, False]


def test_a_forked_compiler_never_finalises_what_its_parent_dropped(monkeypatch, tmp_path):
    class Graph:
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    monkeypatch.setattr(compiler, "specialization", id)
    monkeypatch.setattr(compiler, "compile_kernel", lambda *args: gc.collect())
    gc.disable()
    try:
        graph = Graph()
        graph.cycle = graph
        del graph
        kernel = SimpleNamespace(is_gluon=bool)
        warming.fill_disk_cache([SimpleNamespace(kernel=kernel)], SimpleNamespace(capability=90))
    finally:
        gc.enable()
    gc.collect()
    assert [path.name for path in tmp_path.iterdir()] == [str(os.getpid())]
