"""The `segment-gemm` command, as a user runs it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import segment_gemm as sg
from segment_gemm import scheduler
from segment_gemm.cli import main
from segment_gemm.runtime import devices


def test_info_runs_as_a_module():
    command = [sys.executable, "-m", "segment_gemm", "info"]
    root = Path(__file__).parents[2]
    lines = subprocess.check_output(command, text=True, cwd=root).splitlines()
    fields = dict(line.split(maxsplit=1) for line in lines)
    assert fields["segment_gemm"] == sg.__version__
    assert fields["torch"] == torch.__version__
    assert "torch" in fields["paths"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_demo_prints_path_error_and_time(device, capsys):
    assert main(["demo", "--device", device]) == 0
    fields = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert ("torch" if device == "cpu" else "sm") in fields["path"]
    assert 0 < float(fields["error"].split()[0]) < 0.01
    assert float(fields["time"].split()[0]) > 0


def test_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(sg.SegmentGEMMWrapper, "run", lambda *args, **options: None)
    assert main(["demo", "--device", "cpu"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_bench_on_the_cpu_says_so_and_its_file_gives_the_same_report(tmp_path, capsys):
    saved, picture = tmp_path / "results.json", tmp_path / "plot.png"
    options = ["--device", "cpu", "--only", "shrink", "--passes", "2", "--json", str(saved)]
    assert main(["bench", *options]) == 0
    table = capsys.readouterr().out
    assert "no GPU kernel" in table and "range of 2 passes" in table
    assert f"Versions: segment_gemm {sg.__version__}, python" in table

    results = json.loads(saved.read_text())
    assert results["versions"]["segment_gemm"] == sg.__version__
    assert len(results["cases"]) == 3
    assert all(len(case["us"]) == 2 and case["error"] < 0.01 for case in results["cases"].values())

    assert main(["bench", "--from", str(saved), "--plot", str(picture)]) == 0
    assert capsys.readouterr().out == table
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_several_jobs_share_one_file_and_no_passes_only_checks(tmp_path, capsys):
    saved = tmp_path / "results.json"
    options = "--device cpu --job gemm lora --job moe --only decode/seg|t4/seg --passes 0 --json"
    assert main(["bench", *options.split(), str(saved)]) == 0
    assert capsys.readouterr().out.count("passed the check: 1. None was timed") == 2
    cases = json.loads(saved.read_text())["cases"]
    assert list(cases) == ["gemm/small-decode/segment_gemm", "moe/small-t4/segment_gemm"]
    assert all(list(case) == ["error"] for case in cases.values())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_batch_invariant_mode_is_timed_beside_the_default(device, tmp_path, capsys):
    saved = tmp_path / "results.json"
    options = f"--device {device} --only shrink.*/segment_gemm --batch-invariant --json"
    assert main(["bench", *options.split(), str(saved)]) == 0
    assert "vs our-invariant" in capsys.readouterr().out
    cases = json.loads(saved.read_text())["cases"]
    names = [name.rpartition("/")[2] for name in cases]
    assert names == ["segment_gemm", "our-invariant"] * (len(cases) // 2)
    assert all(case["us"][0] > 0 and case["error"] < 0.01 for case in cases.values())


@pytest.mark.gpu
def test_bench_on_the_gpu_rotates_weights_and_times_the_host(tmp_path):
    saved = tmp_path / "results.json"
    assert main(["bench", "--only", "shrink-r16-decode/segment_gemm", "--json", str(saved)]) == 0
    (case,) = json.loads(saved.read_text())["cases"].values()
    assert case["copies"] > 1 and case["us"][0] > 0 and case["host_us"][0] > 0


@pytest.mark.parametrize(
    ("options", "jobs"),
    [("", ["gemm", "lora"]), ("--job lora", ["lora"]), ("--only ^lora", ["lora"])],
)
def test_a_saved_file_is_reported_for_each_job_in_it(options, jobs, tmp_path, capsys):
    cases = {
        "gemm/even-8x64/segment_gemm": {"us": [9.0]},
        "lora/llama8b-qkv-r16-b32/segment_gemm": {"us": [8.0]},
        "lora/llama8b-qkv-r16-b32/sglang-v2": {"us": [12.0]},
    }
    saved = tmp_path / "results.json"
    saved.write_text(json.dumps({"device": "a GPU", "torch": "2.11", "cases": cases}))
    assert main(["bench", "--from", str(saved), *options.split()]) == 0
    text = capsys.readouterr().out
    assert [line.split()[0] for line in text.splitlines() if " on a GPU" in line] == jobs
    assert "12.0 sglang-v2" in text and "1.50x" in text and "FlashInfer" not in text


@pytest.mark.parametrize(
    ("job", "loser", "status"),
    [
        ("gemm", "segment_gemm", 1),
        ("gemm", "our-invariant", 1),
        ("list", "our-stacked", 1),
        ("linear-quantized", "base-then-delta", 1),
        ("gemm", "torch-grouped", 0),
        ("linear-quantized", "base-alone-vllm", 0),
    ],
)
def test_only_our_own_failure_fails_the_command(job, loser, status, tmp_path, capsys):
    cases = {f"{job}/even-8x64/{name}": {"us": [9.0]} for name in ("segment_gemm", "torch-grouped")}
    cases[f"{job}/even-8x64/{loser}"] = {"failed": "wrong result"}
    saved = tmp_path / "results.json"
    saved.write_text(json.dumps({"device": "a GPU", "torch": "2.11", "cases": cases}))
    assert main(["bench", "--from", str(saved)]) == status
    assert f"{loser}, failed on even-8x64: wrong result" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("bench --device cpu --only nothing", "'nothing' matches no case"),
        ("bench --from absent.json", "absent.json"),
        ("bench --json absent/results.json", "the folder absent does not exist"),
        ("bench --plot plot.txt", "extension must be one of"),
        ("bench --job lora --device cpu --backend sm80", "no choice of backend"),
        ("bench --device cpu --spacer", "times nothing on a GPU"),
        ("bench --from absent.json --spacer", "--from runs nothing"),
        ("bench --from absent.json --batch-invariant", "--from runs nothing"),
        ("bench --device cpu --only /torch --batch-invariant", "--only keeps none"),
        ("demo --device cpu --backend sm90", "sm90"),
    ],
)
def test_bad_input_names_its_cause(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    plain_cpu = scheduler.Device("cpu")  # as it is outside Triton's interpreter
    monkeypatch.setattr(devices, "path", lambda backend, *_: scheduler.path_for(backend, plain_cpu))
    assert main(arguments.split()) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("bench --only (", "not a regular expression"), ("bench --passes -1", "from 0 up")],
)
def test_bad_option_values_are_refused(arguments, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert cause in capsys.readouterr().err


def test_asking_for_an_absent_gpu_is_an_error(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["demo", "--device", "cuda"]) == 2
    assert "sees no GPU" in capsys.readouterr().err


BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def test_the_long_tables_are_those_of_the_saved_results(capsys):
    text = (BENCHMARKS / "RESULTS.md").read_text()
    names = re.findall(r"^# (\w+\.json)$", text, re.MULTILINE)
    assert main(["bench", "--from", *(str(BENCHMARKS / "results" / name) for name in names)]) == 0
    assert capsys.readouterr().out == text


def test_a_plot_names_each_job_and_only_peers_are_called_peers(tmp_path, capsys):
    saved = [str(BENCHMARKS / "results" / name) for name in ("linear.json", "experts.json")]
    picture = tmp_path / "plot.svg"
    assert main(["bench", "--from", *saved, "--plot", str(picture)]) == 0
    drawn = picture.read_text()
    assert (
        "job linear" in drawn and "job moe-lora" in drawn and "the base with no adapters" in drawn
    )
    assert "peer" not in drawn + capsys.readouterr().out
