"""`segment-gemm check` reaches every kernel, passes right results, and names what is wrong."""

import json
import os
import re
import time
from functools import cache, partial

import fingerprint
import pytest
import torch
from interpreter import repair_interpreter
from support import DEVICE, GPU, H100, KERNEL_PATHS, present

import segment_gemm as sg
from segment_gemm import cli
from segment_gemm.check import calls, runner
from segment_gemm.check.cases import FAMILIES, Case, Family, cases_for
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler import Device, gpus

RUN = sg.SegmentGEMMWrapper.run
SMALL_GEMM = Family("GEMM", partial(calls.gemm, n=80, k=96), rows=[40])
PADDING = Family("pad_segments", calls.padding, rows=[40])


@cache
def reached(gpu, path):
    with present(gpu) as device:
        cases = [case for case in cases_for(gpu) if case.path == path]
        sizes = [(case, rows) for case in cases for rows in case.family.rows]
        return {each.kernel.fn for case, rows in sizes for each in case.launches(device, rows)}


def names(kernels):
    return sorted(kernel.__name__ for kernel in kernels)


@pytest.mark.kernels
def test_every_kernel_is_reached_on_hopper():
    """If this fails, give a family in check/cases.py a size that launches the missing kernel."""
    every = set(fingerprint.every_kernel())
    assert len(every) > 25
    # No call launches this one. It copies adapters for the vLLM plug-in, and only on Hopper.
    assert names(every ^ (reached(H100, "sm90") | reached(H100, "sm80"))) == ["write_slots"]


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["A100", "RTX 5090"])
def test_other_gpus_miss_no_kernel_of_the_sm80_path_that_they_can_launch(name):
    gpu = gpus.named(name)
    unused = {"expand_by_rank", "expand_streamed"}
    unused |= {"quantize", "widen_ue8m0"} if gpu.capability < 89 else set()
    assert set(names(reached(H100, "sm80") - reached(gpu, "sm80"))) <= unused
    assert {case.path for case in cases_for(gpu)} == {"sm80"}
    assert any(case.format == "fp8" for case in cases_for(gpu)) == (gpu.capability >= 89)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_each_family_passes_on_a_cpu(family):
    cases = [case for case in cases_for(Device("cpu")) if case.family.name == family.name]
    assert [case.format for case in cases] == list(family.formats)
    assert cases[0].fault("cpu") == ""


@pytest.mark.parametrize("format", next(each for each in FAMILIES if each.name == "GEMM").formats)
@pytest.mark.parametrize("path", ["torch", pytest.param("sm80", marks=pytest.mark.gpu)])
def test_each_format_passes(format, path):
    if GPU and "fp8" in format and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    device = "cpu" if path == "torch" else str(DEVICE)
    assert Case(SMALL_GEMM, format, path).fault(device, graph=device != "cpu") == ""


def one_row_off(y):
    y[y.nan_to_num().abs().amax(1).argmax()] *= 1.01


def one_element_unwritten(y):
    y[y.nan_to_num().abs().amax(1).argmax(), -1] = torch.nan


def write_past_a_row(y):
    y.as_strided((1,), (1,), y.storage_offset() + y.shape[1]).zero_()


def write_before(y):
    y.as_strided((1,), (1,), y.storage_offset() - y.stride(0)).zero_()


def write_a_row_in_no_segment(y):
    y[y.isnan().all(1).int().argmax()] = 0


@pytest.mark.parametrize(
    "spoil",
    [one_row_off, one_element_unwritten, write_past_a_row, write_before, write_a_row_in_no_segment],
)
def test_a_planted_fault_is_found(spoil, monkeypatch):
    def run(*args, **options):
        if (y := RUN(*args, **options)).dtype == torch.float16:  # the reference's is fp32
            spoil(y)

    monkeypatch.setattr(sg.SegmentGEMMWrapper, "run", run)
    assert Case(SMALL_GEMM, "fp16", "torch").fault("cpu") == "wrong rows: 1, in a call of 40 rows"


@pytest.mark.gpu
def test_a_graph_that_ignores_new_operands_is_found():
    def frozen(d, rows):
        x = d.normal(rows, 8).clone()
        return lambda: [x + 0]

    case = Case(Family("frozen", frozen, rows=[3]), "bf16", "sm80")
    assert case.fault(str(DEVICE), graph=True) == "wrong rows: 3, in a graph of 3 rows"


def gemm_with_a_broken_kernel(d, rows):
    """Only the worker's process is patched: the command's own only rehearses, on meta tensors."""
    launch = Program.launch

    def with_no_ctas(self, kernel, grid, *args, **options):
        launch(self, kernel, (0,) if kernel is sm80.pointer_gemm else grid, *args, **options)

    if d.path and d.device != "meta":
        from segment_gemm.kernels.gemm import sm80

        Program.launch = with_no_ctas
        if not GPU:
            repair_interpreter()
    return SMALL_GEMM.draw(d, rows)


def crash(d, rows):
    if not GPU:
        os._exit(1)
    x, outside = d.normal(rows), d.integers(rows, rows, 1)
    return lambda: [x[outside].cpu()]  # a failed assertion on the GPU, which spoils the context


def hang(d, rows):
    time.sleep(60)


@pytest.mark.kernels
@pytest.mark.skipif(not KERNEL_PATHS, reason="needs Triton")
def test_a_broken_kernel_is_named_and_a_crash_hides_nothing(monkeypatch, tmp_path, capsys):
    cases = [
        Case(Family("crash", crash, rows=[4]), "fp32", "torch"),
        Case(SMALL_GEMM._replace(draw=gemm_with_a_broken_kernel), "fp16", "sm80"),
        Case(PADDING, "int32", "torch"),
    ]
    monkeypatch.setattr(cli, "cases_for", lambda device: cases)
    assert cli.main(["check", "--workers", "1", "--json", str(tmp_path / "check.json")]) == 1
    text, log = capsys.readouterr()
    lines = [line.split() for line in text.splitlines() if line.startswith(("ok", "FAILED"))]
    assert lines == [
        ["FAILED", "torch", "fp32", "crash"],
        ["FAILED", "sm80", "fp16", "GEMM"],
        ["ok", "torch", "int32", "pad_segments"],
    ]
    assert re.search(r"1 of 3 cases passed.\nOnly cases that failed launch .*pointer_gemm", text)
    assert f"torch         {torch.__version__}" in text and "checking" not in text + log
    saved = json.loads((tmp_path / "check.json").read_text())
    crashed, broken, passed = saved["cases"]
    assert re.search("its process died" + "|CUDA" * GPU, crashed["fault"])  # torch may abort
    assert broken["fault"].startswith("wrong rows") and "pointer_gemm" in broken["kernels"]
    assert passed["fault"] == "" and saved["versions"]["segment_gemm"] == sg.__version__


def test_a_case_that_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr(runner, "MOST_SECONDS", 0.1)
    (result,) = runner.run([Case(Family("hang", hang), "fp32", "torch")], "cpu", workers=1)
    assert "stopped after 0.1 s" in result.fault


def test_a_cpu_says_that_no_kernel_ran(monkeypatch, capsys):
    monkeypatch.setattr("segment_gemm.check.cases.FAMILIES", [PADDING])
    assert cli.main(["check", "--device", "cpu"]) == 0
    assert "1 of 1 cases passed.\nNo kernel ran" in capsys.readouterr().out


def test_bad_input_is_refused_before_anything_runs(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(runner, "run", None)
    assert cli.main(["check", "--json", str(tmp_path / "absent" / "check.json")]) == 2
    assert "does not exist" in capsys.readouterr().err
    with present(Device("Tesla T4", 75, cuda=True)) as device:
        monkeypatch.setattr(cli, "_device", lambda requested: device)
        assert cli.main(["check", "--device", "cuda"]) == 2
    assert "Tesla T4 (compute capability 7.5)" in capsys.readouterr().err
