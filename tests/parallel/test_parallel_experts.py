"""Real processes on the loopback address. Each group runs many cases of expert_ranks.py."""

import contextlib
import functools
import json
import math
import os
import signal
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import numpy
import pytest
import torch
from quantized_files import CASES as FORMATS
from quantized_files import Checkpoint
from safetensors.torch import load_file, save_file

import segment_gemm as sg

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's loopback device and /proc"),
    pytest.mark.xdist_group("parallel_experts"),
]

ROOT = Path(__file__).parents[2]
ROUTINGS = [
    "different_token_counts",
    "rank_with_no_tokens",
    "skewed_routing",
    "rank_whose_experts_get_none",
    "tensor_parallel",
    "adapters",
    "adapters_that_disagree",
]
COMMON = [*ROUTINGS, "no_tokens_at_all", "nan_stays_in_its_row", "layer_options", "device_mesh"]
COMMON += ["checkpoints", "quantized_checkpoints", "bytes_sent", "disagreement", "bad_calls"]
PAIR_ONLY = ["peak_memory", "transformers_plan", "interpreted_kernels"]
CASES = {  # killing a rank ends its group
    ("cpu", "gloo", 2): [*COMMON, *PAIR_ONLY, "killed_rank"],
    ("cpu", "gloo", 4): [*COMMON, "killed_rank"],
    ("cuda", "gloo", 2): [*ROUTINGS, "peak_memory"],
    ("cuda", "nccl", 1): ["different_token_counts", "graph_of_decode"],
}


def environment(device, **more):
    paths = [str(ROOT), str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    env |= {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
    if device == "cpu":
        env |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    return env | {name: str(value) for name, value in more.items()}


def save_small_models(folder):
    from moe_models import build

    for family in ("mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"):
        build(family).save_pretrained(folder / family)
    model = build("qwen3_moe")
    model.config.save_pretrained(folder / "fused")
    save_file(model.state_dict(), folder / "fused" / "model.safetensors")
    assert any("gate_up_proj" in key for key in load_file(folder / "fused" / "model.safetensors"))


def save_quantized_layers(base):
    for name in FORMATS:
        Checkpoint(name).save(base / "quantized" / name)
    Checkpoint("fp8 blocks", inner=128).save(base / "one_block")


def save_large_layer(folder):
    shapes = {f"experts.{e}.w{n}.weight": (4096, 4096) for e in (0, 1) for n in (1, 2, 3)}
    shapes["gate.weight"] = 2, 4096
    tensors = {f"layers.0.{k}": torch.ones(s, dtype=torch.bfloat16) for k, s in shapes.items()}
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    config = {"model_type": "mixtral", "num_experts_per_tok": 1, "hidden_act": "silu"}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Runs a group once, and gives its folder and its ranks' exit codes."""
    base = tmp_path_factory.mktemp("ranks")
    save_large_layer(base / "large")

    @functools.cache
    def run(device, backend, size):
        if device == "cpu" and not (base / "models").exists():
            save_small_models(base / "models")
            save_quantized_layers(base)
        (folder := base / f"{device}-{backend}-{size}").mkdir()
        ranks, deadline = [], time.monotonic() + (240 if device == "cpu" else 90)
        try:
            for rank in range(size):
                command = [
                    sys.executable,
                    Path(__file__).with_name("expert_ranks.py"),
                    folder,
                    backend,
                ]
                command += [str(rank), str(size), *CASES[device, backend, size]]
                env = environment(device, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size)
                with open(folder / f"{rank}.log", "w") as log:
                    ranks.append(subprocess.Popen(command, env=env, stdout=log, stderr=log))
            with contextlib.suppress(subprocess.TimeoutExpired):
                for process in ranks:
                    process.wait(deadline - time.monotonic())
        finally:
            for process in ranks:
                process.kill()
        return folder, [process.wait() for process in ranks]

    yield run
    (base / "large" / "model.safetensors").unlink()


@pytest.mark.parametrize(
    ("device", "backend", "size", "case"),
    [
        pytest.param(*group, case, marks=[pytest.mark.gpu] * (group[0] == "cuda"))
        for group, cases in CASES.items()
        for case in cases
    ],
)
def test_ranks(finished, device, backend, size, case):
    if case == "interpreted_kernels" and numpy.lib.NumpyVersion(numpy.__version__) >= "2.4.0":
        if metadata.version("triton").startswith("3.6."):
            pytest.skip("Triton 3.6's interpreter needs numpy before 2.4")
    folder, codes = finished(device, backend, size)
    if case == "killed_rank":
        assert codes == [0] * (size - 1) + [-signal.SIGKILL]
    for rank in range(size - (case == "killed_rank")):
        path = folder / f"{rank}.json"
        outcome = json.loads(path.read_text()).get(case) if path.exists() else None
        assert outcome == "passed", outcome or (folder / f"{rank}.log").read_text()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_example_under_torchrun(device):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [ROOT / "examples" / "parallel_moe.py"]
    done = subprocess.run(
        command, env=environment(device), capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(f"on {device}") == 2


def test_benchmark_dry_run(tmp_path):
    command = [sys.executable, ROOT / "benchmarks" / "parallel_layer.py", "--tiny", "--json"]
    subprocess.run([*command, tmp_path / "r"], env=environment("cpu"), check=True, timeout=120)
    rows = json.loads((tmp_path / "r").read_text())["rows"]
    assert len(rows) == 10 and all(row["us"] > 0 for row in rows)


def test_documented_estimates_follow_from_the_counted_bytes():
    """`bytes_sent` counts these sizes of a row and of a packet, for the same layer."""
    page, row, packet = (ROOT / "docs" / "parallel.md").read_text(), 4096, 4176
    for ranks in (8, 64):
        trips = (ranks - 1) * (1 - math.comb(128 - 128 // ranks, 8) / math.comb(128, 8))
        sizes = 2 * (ranks - 1) * row, trips * (packet + row), (ranks - 1) * (packet + row)
        assert f"| {ranks} | " + " | ".join(f"{size / 1000:.0f} kB" for size in sizes) in page


def test_needs_a_process_group(monkeypatch):
    layer = sg.moe.MoE(8, 8, 2, 1)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: False)
    with pytest.raises(RuntimeError, match="init_process_group"):
        sg.parallel.ParallelMoE(layer)
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match=r"no torch\.distributed"):
        sg.parallel.ParallelMoE(layer)
