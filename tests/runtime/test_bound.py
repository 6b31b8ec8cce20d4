"""`Op.bind`, and the pool's repeated step on it, with stand-ins for an H100's launches."""

import pytest
import torch
from support import H100, KERNEL_PATHS
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import segment_gemm as sg
from segment_gemm.runtime import bound, devices, ops
from segment_gemm.runtime.program import Program

pytestmark = pytest.mark.skipif(not KERNEL_PATHS, reason="needs Triton")


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


@pytest.fixture(params=[False, True], ids=["no bias", "bias"])
def step(request, monkeypatch, unchecked_ids):
    """A layer, and a function that runs it and gives (whether it was a repeat, the addresses)."""
    layer = nn.Linear(256, 256, bias=request.param, dtype=torch.bfloat16)
    launched, repeats, run = [], [], bound.Bound.run
    monkeypatch.setattr(devices, "facts", lambda device: H100)
    monkeypatch.setattr(devices, "path", lambda *args: "sm90")
    monkeypatch.setattr(Program, "load", lambda program: None)
    monkeypatch.setattr(Program, "run", lambda _, *args: launched.append(args))
    monkeypatch.setattr(bound.Bound, "run", lambda *args: repeats.append(0) or run(*args))
    pool = sg.lora.attach(model := nn.Sequential(layer), max_rank=16)
    names = (f"base_model.model.0.lora_{factor}.weight" for factor in "AB")
    factors = dict(zip(names, (torch.ones(8, 256), torch.ones(256, 8)), strict=True))
    pool.load("a", factors, config={"peft_type": "LORA", "r": 8, "lora_alpha": 8})

    def forward(x):
        repeats.clear()
        with pool.use(["a", None]):
            y = model(x)
        tensors, addresses, _ = launched[-1]
        assert addresses == [tensor.data_ptr() for tensor in tensors]
        assert addresses[:3] == [y.data_ptr(), x.data_ptr(), layer.weight.data_ptr()]
        assert y.shape == x.shape
        return bool(repeats), tensors

    with torch.no_grad():
        yield layer, forward
    ops.programs.clear()


def rows(tokens=3):
    return torch.ones(2, tokens, 256, dtype=torch.bfloat16)


def test_a_repeat_launches_on_the_tensors_that_the_operator_would(step):
    layer, forward = step
    (was_repeat, first), (is_repeat, second) = forward(rows()), forward(rows())
    assert (was_repeat, is_repeat) == (False, True)
    assert [each.numel() for each in first] == [each.numel() for each in second]
    renewed = [a.data_ptr() != b.data_ptr() for a, b in zip(first, second, strict=True)]
    assert renewed[:3] == [True, True, False] and sum(renewed) <= 3  # out, x and the plan
    layer.weight = nn.Parameter(layer.weight.clone())
    assert forward(rows())[0]


def test_any_other_call_is_no_repeat(step):
    layer, forward = step

    def repeats(x):
        return forward(x)[0]

    assert not repeats(rows()) and not repeats(rows(4)) and repeats(rows(4))
    assert not repeats(rows(5).flatten()[1:2049].view(2, 4, 256))
    with torch.enable_grad():
        assert not repeats(rows(4))
    with torch.autograd.forward_ad.dual_level():
        assert not repeats(rows(4))
    with Watching():
        assert not repeats(rows(4))
    assert repeats(rows(4))
    layer.bias = nn.Parameter(rows()[0, 0]) if layer.bias is None else None
    assert not repeats(rows(4)) and repeats(rows(4))
