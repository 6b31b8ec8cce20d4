"""The scheduler and the TMA rules, which are pure functions, and `explain`."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import GPUS, H100, each_kernel_backend, operands

import segment_gemm as sg
from segment_gemm.runtime import devices
from segment_gemm.runtime.operands import Operand
from segment_gemm.scheduler import Device, gpus, linear, lora, moe, path_for
from segment_gemm.scheduler.formats import FP32, HALF
from segment_gemm.scheduler.gemm import candidates, choose
from segment_gemm.scheduler.menus import GemmProblem


def test_paths():
    assert {c: path_for("auto", gpu) for c, gpu in GPUS.items() if c != 90} == dict.fromkeys(
        (80, 86, 89, 120), "sm80"
    )
    assert path_for("auto", H100) == "sm90"
    assert path_for("auto", Device("cpu")) == path_for("torch", H100) == "torch"


@pytest.mark.parametrize(
    "backend,device,message",
    [
        ("sm90", GPUS[80], r"9\.0, but the tensors are on A100 \(compute capability 8\.0\)"),
        ("sm80", Device("cpu"), "pass backend='torch'"),
        (
            "auto",
            Device("T4", 75, cuda=True),
            r"8\.0 or higher.*; move them to such a GPU, or to the CPU$",
        ),
    ],
)
def test_a_gpu_never_falls_back_to_the_reference(backend, device, message):
    with pytest.raises(ValueError, match=message):
        path_for(backend, device)


def test_every_choice_is_one_that_warmup_compiles():
    rng = random.Random(0)
    for _ in range(3000):
        rows, segments, n, k = (int(2 ** rng.uniform(0, top)) for top in (20, 11, 15, 15))
        problem, gpu = (
            GemmProblem(rows, segments - 1, n, k, rng.choice([HALF, FP32])),
            rng.choice([*GPUS.values()]),
        )
        path = path_for("auto", gpu)
        tile = choose(problem, gpu, path).tile
        assert tile in candidates(replace(problem, rows=1, segments=1), gpu, path)
        assert not tile.scan_width or problem.segments + 2 <= tile.scan_width


def test_regimes():
    prefill = GemmProblem(8192, 16, 4096, 2048, HALF)
    assert choose(prefill, H100, "sm90").tile.kernel == "gluon"
    assert choose(prefill, replace(H100, gluon=False), "sm90").tile.kernel == "tma"
    assert choose(replace(prefill, no_tma_store="why"), H100, "sm90").tile.kernel == "tma"
    assert choose(replace(prefill, rows=40), H100, "sm90").tile.swap_ab
    for thin in (8, 16, 64):
        for rows in (20, 8192):
            assert choose(replace(prefill, rows=rows, n=thin), H100, "sm90").tile.scan_width
            assert choose(replace(prefill, rows=rows, k=thin), H100, "sm90").tile.scan_width


def test_every_family_of_rules_reads_the_devices_own_tuning():
    def tuned(**thresholds):
        return replace(H100, tuning=replace(H100.tuning, **thresholds))

    experts = GemmProblem(40, 128, 4096, 2048, HALF)
    assert choose(experts, H100, "sm90").tile.m == 16
    assert choose(experts, tuned(few_mean_rows=0), "sm90").tile.m == 32
    assert not moe.sorts(40, 128, HALF, H100)
    assert moe.sorts(40, 128, HALF, tuned(unsorted_pairs=32))
    layer = lora.LoraProblem(rows=4096, slots=8, rank=16, slices=1, k=4096, n=4096, format=HALF)
    assert lora.shrink(layer, H100).tile.m == 64
    assert lora.shrink(layer, tuned(lora_prefill_rows=4096)).tile.m == 16
    assert linear.shares_shrink(layer, H100)
    assert not linear.shares_shrink(layer, tuned(concurrent_rows=4096))


@pytest.mark.parametrize("card", ["H100", "H200"])
@pytest.mark.parametrize(
    ("rows", "slots", "k", "widths"),
    [(600, 8, 3584, [14336] * 2), (1020, 16, 4096, [14336] * 2), (4000, 8, 4096, [4096])],
)
def test_a_faster_memory_does_not_stop_a_layer_from_folding(card, rows, slots, k, widths):
    """On an H200, two passes take 8 to 11% longer on these."""
    layer = lora.LoraProblem(rows, slots, 16, len(widths), k, sum(widths), HALF)
    choice = linear.choose(
        layer, widths, linear.Operands(True, True, True), gpus.named(card), "sm90"
    )
    assert choice.form is linear.Form.FOLDED


def test_long_segments_run_in_lockstep_but_experts_do_not():
    few_waves = GemmProblem(8192, 8, 4096, 8192, HALF)
    many_waves = replace(few_waves, n=32768)
    for problem, one_launch in ((few_waves, True), (many_waves, False)):
        tile = choose(problem, H100, "sm90").tile
        assert tile.lockstep and bool(tile.scan_width) == one_launch
        assert not moe.choose(problem, H100, "sm90", plain=True, slots=0).tile.lockstep
    assert not choose(GemmProblem(12800, 128, 4096, 1024, HALF), H100, "sm90").tile.lockstep


def test_half_full_deep_tiles_are_plain_only_where_tma_reads_them():
    problem = GemmProblem(448, 8, 8192, 8192, HALF)
    assert choose(problem, H100, "sm90").tile.kernel == "tma"
    assert choose(replace(problem, listed=True), H100, "sm90").tile.kernel == "gluon"
    assert moe.choose(problem, H100, "sm90", plain=False, slots=0).tile.kernel == "gluon"


@pytest.mark.kernels
@pytest.mark.parametrize(
    "change,store,reason",
    [
        ({}, True, ""),
        ({"shape": (4, 60)}, False, ""),
        ({"shape": (4, 60)}, True, "a row of x is not a whole number of 16-byte chunks"),
        ({"aligned": False}, False, "x does not start at a multiple of 16 bytes"),
        ({"strides": (100, 1)}, False, "x has a stride of 200 bytes"),
        ({"strides": (0, 1)}, False, "x has a stride of 0 bytes"),
        ({"strides": (128, 2)}, False, "x has no contiguous last axis"),
        ({"shape": (0, 64)}, False, "x is empty"),
        ({"shape": (1,) * 6}, False, "x has 6 axes"),
    ],
)
def test_which_operands_tma_can_address(change, store, reason):
    pytest.importorskip("triton")
    from segment_gemm.kernels.common import tma

    found = tma.why_not("x", replace(Operand.dense(0, torch.half, 4, 64), **change), store)
    assert found.startswith(reason) and bool(found) == bool(reason)


@pytest.mark.kernels
def test_boxes_and_swizzles():
    pytest.importorskip("triton")
    from segment_gemm.kernels.common import tma

    assert [tma.swizzle((64, k), 2) for k in (8, 16, 32, 64, 256)] == [0, 32, 64, 128, 128]
    for box in ((64, 4), (512, 64), (48, 64)):
        with pytest.raises(ValueError, match="box is"):
            tma.swizzle(box, 2)


@each_kernel_backend
def test_explain(backend):
    assert sg.explain(*operands(8, 2, 128, 128), 2, True, backend=backend).path == backend
    choice = sg.explain(*operands(8, 2, 128, 100), 2, True, backend=backend)
    assert (choice.path, choice.tile.kernel) == (backend, "pointer")
    assert ("x has a stride of 200 bytes" in str(choice)) == (backend == "sm90")


@pytest.mark.parametrize(("major", "gluon"), [(8, False), (9, True), (10, False)])
def test_only_hopper_has_the_gluon_kernel(monkeypatch, major, gluon):
    pytest.importorskip("triton")
    sizes = {"multi_processor_count": 100, "shared_memory_per_block_optin": 2**17}
    sizes |= {"memory_clock_rate": 10**6, "memory_bus_width": 4096, "L2_cache_size": 2**25}
    gpu = SimpleNamespace(name="a GPU", major=major, minor=0, **sizes)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    assert devices.facts.__wrapped__(torch.device("cuda", 0)).gluon == gluon
