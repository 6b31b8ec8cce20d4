"""Tracers, dispatch modes, tensor subclasses and threads: a right result or a clear error."""

import subprocess
import sys

import pytest
import torch
from support import DEVICE, KERNEL_PATHS, assert_rows, ints, operands, randn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import segment_gemm as sg

BACKEND = (KERNEL_PATHS or ["torch"])[0]


def gemm(x, w, lens):
    return sg.SegmentGEMMWrapper(backend=BACKEND).run(x, w, 2, True, None, lens)


def linear(x, w, slots):
    plan = sg.lora.plan(slots, 2, capacity=8, backend=BACKEND)
    return sg.lora.linear(x, w[0], w[:, :8], w[:, :, :8], plan, backend=BACKEND)


def experts(x, w, ids):
    ids = ids.clamp(max=1).expand(x.shape[0], 2)
    return sg.moe.fused_experts(x, w, w, ids, x[:, :2], backend=BACKEND)


each_call = pytest.mark.parametrize("call", [gemm, linear, experts])


def arguments():
    return *operands(8, 2, 64, 64), ints([1, 0])


@each_call
@pytest.mark.parametrize(
    "options",
    [{}, {"tracing_mode": "fake"}, {"pre_dispatch": True}, {"tracing_mode": "symbolic"}],
    ids=str,
)
def test_make_fx_records_the_operator(call, options):
    call(*arguments())  # so that a cached program is there to be wrongly replayed
    graph, args = make_fx(call, **options)(*arguments()), arguments()
    assert "segment_gemm" in graph.code
    assert torch.equal(graph(*args), call(*args))


@each_call
def test_fake_tensors_launch_nothing(call):
    args = arguments()
    want, mode = call(*args), FakeTensorMode()
    fakes = [mode.from_tensor(arg) for arg in args]
    with mode:
        inside = call(*fakes)
    for got in (inside, call(*fakes)):
        assert (got.shape, got.dtype, got.device) == (want.shape, want.dtype, want.device)
    assert torch.equal(call(*args), want)


@each_call
def test_other_modes_work_and_functionalize_refuses(call):
    args = arguments()
    want = call(*args)
    with FlopCounterMode(display=False):
        assert torch.equal(call(*args), want)
    with pytest.raises(RuntimeError, match="segment_gemm::"):  # torch's refusal of such operators
        torch.func.functionalize(call)(*args)


@each_call
def test_a_collectives_result_is_waited_for(call):
    x, w, metadata = arguments()
    assert torch.equal(call(AsyncCollectiveTensor(x), w, metadata), call(x, w, metadata))


class Packed(torch.Tensor):
    """Like a DTensor or a torchao weight, it has a shape and no memory."""

    def __new__(cls, like):
        return cls._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def test_a_subclass_with_no_memory_is_refused_and_one_with_memory_works():
    x, w, lens = arguments()
    want = gemm(x, w, lens)
    with pytest.raises(TypeError, match="weights is a Packed"):
        gemm(x, Packed(w), lens)
    with pytest.raises(TypeError, match="x is a Packed"):
        gemm(Packed(x), w, lens)
    assert torch.equal(gemm(x, w.as_subclass(type("Marked", (torch.Tensor,), {})), lens), want)


@pytest.mark.skipif(not KERNEL_PATHS, reason="needs Triton")
def test_a_tensor_whose_address_lacks_its_values_is_refused():
    x, w, ids = arguments()
    want = experts(x, w, ids)
    with pytest.raises(TypeError, match="w13 is a lazily negated view"):
        experts(x, torch._neg_view(w), ids)
    (freed := w.clone()).untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="w13 has no memory"):
        experts(x, freed, ids)
    assert torch.equal(experts(x, w, ids), want)


FIRST_CALLS = """
import torch, segment_gemm as sg
from concurrent.futures import ThreadPoolExecutor
shapes = (256, 256), (256, 2048), (16, 512), (99, 16)
calls = [(torch.randn(8, k).half().cuda(), torch.randn(1, k, n).half().cuda()) for n, k in shapes]
offs = torch.tensor([8], device="cuda")
def worst(_):
    pairs = [(sg.grouped_mm(x, w, offs=offs), x @ w[0]) for x, w in calls]
    return max(float((got - want).norm() / want.norm()) for got, want in pairs)
print(max(ThreadPoolExecutor(8).map(worst, range(8))))
"""


@pytest.mark.gpu
def test_first_calls_from_eight_threads():
    for _ in range(2):  # the second process finds the kernels on disk, and only has to load them
        assert float(subprocess.check_output([sys.executable, "-c", FIRST_CALLS])) < 0.01


@pytest.mark.gpu
def test_a_call_works_after_its_kernel_failed_to_load(monkeypatch):
    import triton

    def fail(*args):
        raise RuntimeError("out of memory")

    x, w, offs = randn(8, 72), randn(1, 72, 40), torch.tensor([8], device=DEVICE)
    monkeypatch.setattr(sg.runtime.compiler, "compiled", {})
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="out of memory"):
        patch.setattr(triton.runtime.driver.active.utils, "load_binary", fail)
        sg.grouped_mm(x, w, offs=offs)
    assert_rows(sg.grouped_mm(x, w, offs=offs), x.float() @ w[0].float())
