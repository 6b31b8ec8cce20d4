"""The benchmark's job for 4-bit experts."""

import re

import pytest
import torch

from segment_gemm import cli
from segment_gemm.bench import JOBS, report, runner
from segment_gemm.bench.peers import moe4 as peers

CPU, JOB = torch.device("cpu"), JOBS["moe4"]


def test_the_command_checks_and_times_both_of_our_layers(capsys):
    assert cli.main(["bench", "--job", "moe4", "--device", "cpu"]) == 0
    text = capsys.readouterr().out
    assert "Not timed" not in text and "segment_gemm-bf16" in text
    for load in JOB.cpu_workloads:
        assert re.search(rf"\| {load.name} +\| - +\| \d+\.\d +\| \d+\.\d +\|", text)


@pytest.mark.parametrize(
    "workload,field",
    [("mxfp4-t4", "scales"), ("int4", "codes"), ("own-gate", "bias"), ("asymm", "zero_points")],
)
def test_a_contender_that_mixes_up_part_of_the_weights_fails(workload, field):
    ours, _ = runner.select([JOB], CPU, "auto", re.compile(workload))

    def reverses(x, w13, *rest):
        return ours.contender(x, w13._replace(**{field: getattr(w13, field).flip(1)}), *rest)

    result = runner.run_case(ours._replace(contender=reverses), CPU)
    assert result["failed"].startswith("wrong result")


def test_peers_decline_the_layers_that_they_are_not_set_up_for():
    *_, own_gate, asymmetric = JOB.cpu_workloads
    for load, able in ((own_gate, "triton-kernels"), (asymmetric, "vllm-wna16")):
        for name, peer in peers.ON_GPU.items():
            if not name.startswith(able):
                assert list(runner.run_case(runner.Case(JOB, name, load, peer), CPU)) == [
                    "unsupported"
                ]


def test_the_floor_reads_four_bits_and_scales_and_our_bf16_layer_is_no_peer():
    times = {"segment_gemm": 30, "segment_gemm-bf16": 20, "marlin": 45}
    cases = {
        f"moe4/{load}-t1/{name}": {"us": [us]}
        for load in ("gpt-oss-120b", "qwen3-30b-int4")
        for name, us in times.items()
    }
    mxfp4, int4 = report.rows({"device": "NVIDIA H100 80GB HBM3", "cases": cases}, JOB)
    assert mxfp4.floor_us == pytest.approx((4 * 3 * 2880**2 * 17 / 32 + 4 * 2880) / 3.16e6)
    assert int4.floor_us == pytest.approx((8 * 3 * 2048 * 768 * 66 / 128 + 4 * 2048) / 3.16e6)
    assert (int4.fastest(), int4.speedup()) == ("marlin", 1.5)
