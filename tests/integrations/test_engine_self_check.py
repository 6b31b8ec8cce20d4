"""The self-check that a plug-in makes on a GPU that the project has never run."""

import pytest
import torch
from support import DEVICE, FACTS, GPUS, kernels_of, present

from segment_gemm import lora
from segment_gemm.check.cases import Case
from segment_gemm.integrations.engine import self_check
from segment_gemm.runtime import compiler
from segment_gemm.runtime.rehearsal import Rehearsal, meta

ADD_DELTA = lora.add_delta
on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param(DEVICE, marks=pytest.mark.gpu)]
)


@pytest.fixture(autouse=True)
def forgotten():
    self_check._of_adapters.cache_clear()


def slots(k, widths, rank, count=4, device="meta", dtype=torch.bfloat16):
    """As vLLM holds them."""
    a = [torch.empty(count, 1, rank, k, dtype=dtype, device=device) for _ in widths]
    return a, [torch.empty(count, 1, n, rank, dtype=dtype, device=device) for n in widths]


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("capability", "k", "widths", "rank"),
    [(80, 4096, (4096, 1024, 1024), 16), (89, 4096, (14336, 14336), 64), (120, 14336, (4096,), 8)],
)
def test_it_tries_every_kernel_that_the_layer_can_launch(monkeypatch, capability, k, widths, rank):
    (a, b), tried, launched = slots(k, widths, rank, count=16), set(), set()

    def fault(case, device, source):
        for rows in case.family.rows:
            tried.update(map(compiler.specialization, case.launches(device, rows)))
        assert len(case.family.rows) <= 8 and max(case.family.rows) < 4096  # so it is quick
        return ""

    def step(rows):
        plan = lora.plan(meta(torch.int32, rows), 16, capacity=8192)
        x, weight = meta(torch.bfloat16, rows, k), meta(torch.bfloat16, sum(widths), k)
        lora.linear(x, weight, a, b, plan, ranks=meta(torch.int32, 16))

    monkeypatch.setattr(Case, "fault", fault)
    with present(GPUS[capability]) as device:
        assert self_check._of_adapters(str(device), "bf16", 8192, k, widths, 16, rank) == ""
        for rows in (1, 2, 16, 17, 48, 64, 100, 128, 129, 256, 400, 512, 513, 1000, 2048, 8192):
            launched |= kernels_of(Rehearsal(None, device).record(lambda n=rows: step(n)))
    assert len(launched) > 4 and launched <= tried


@on_each_device
def test_right_kernels_pass_and_leave_the_random_state_alone(device):
    before = torch.get_rng_state()
    assert self_check.of_adapters(*slots(256, (256, 64), 16, device=device), 600) == ""
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.gpu
def test_right_experts_pass():
    formats = ["bf16", "mxfp4", *["fp8"] * (FACTS.capability >= 89)]
    assert self_check.of_experts(str(DEVICE), formats, rank=0) == ""


@on_each_device
def test_a_wrong_row_is_found(monkeypatch, device):
    def wrong(y, *args, **options):
        ADD_DELTA(y, *args, **options)
        if y.dtype == torch.bfloat16:  # the reference's is fp32
            y[0] *= 1.1

    monkeypatch.setattr(lora, "add_delta", wrong)
    fault = self_check.of_adapters(*slots(256, (256, 64), 16, device=device), 600)
    assert fault == "wrong rows: 1, in a call of 5 rows"
