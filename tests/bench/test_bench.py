"""The benchmark checks before it times, hides no failure, and does its sums right."""

import contextlib
import json
import multiprocessing
import os
import re
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import segment_gemm as sg
from segment_gemm.bench import JOBS, measure, plot, report, runner
from segment_gemm.bench.job import Unsupported
from segment_gemm.bench.jobs import lora, moe
from segment_gemm.bench.jobs.gemm import JOB
from segment_gemm.bench.operands import each_in_fp32, in_fp32
from segment_gemm.bench.peers import gemm as gemm_peers
from segment_gemm.bench.peers import lora as lora_peers
from segment_gemm.bench.peers import moe as moe_peers
from segment_gemm.bench.workloads import (
    GEMM,
    GEMM_CPU,
    LINEAR,
    LINEAR_PADDED,
    LORA,
    LORA_CPU,
    MOE_CPU,
    MOE_LORA,
)

CPU = torch.device("cpu")
H100 = "NVIDIA H100 80GB HBM3"


def case(contender):
    return runner.Case(JOB, f"gemm/small/{contender.__name__}", GEMM_CPU[-1], contender)


def results(cases, device=H100):
    cases = {f"gemm/{name}": result for name, result in cases.items()}
    return {"device": device, "torch": "2.11.0", "cases": cases}


def render(saved):
    return report.markdown(saved, JOB, report.rows(saved, JOB))


def cells(text):
    lines = [line.strip("|").split(" | ") for line in text.splitlines() if line.startswith("| ")]
    return {line[0].strip(): [cell.strip() for cell in line[1:]] for line in lines}


def crashes(x, w, indptr):
    os._exit(1)


def leaves_a_child(*operands):
    multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,)).start()
    return gemm_peers.mm_loop(*operands)


@pytest.mark.parametrize("load", GEMM + GEMM_CPU, ids=lambda load: load.name)
def test_workloads_deal_every_row_the_same_way_each_time(load):
    lens = load.seg_lens()
    assert (len(lens), sum(lens)) == (load.groups, load.rows)
    assert lens == load.seg_lens()


@pytest.mark.parametrize("value", [0.0, float("nan")])
def test_one_bad_row_fails_the_check_and_is_not_timed(value):
    def spoils_a_row(x, w, indptr):
        ready = gemm_peers.mm_loop(x, w, indptr)
        return ready._replace(output=lambda: ready.output().index_fill(0, torch.tensor(7), value))

    result = runner.run_case(case(spoils_a_row), CPU)
    assert result["failed"].startswith("wrong result")
    assert "us" not in result


@pytest.mark.parametrize("fails", [False, True])
def test_a_case_is_built_and_run_in_its_own_mode_which_then_ends(fails):
    def notes_the_mode(*operands):
        modes.add(sg.is_batch_invariant())
        ready = gemm_peers.mm_loop(*operands)
        ready.run()
        return ready._replace(run=lambda: (modes.add(sg.is_batch_invariant()), 1 / (not fails)))

    ours = case(notes_the_mode)._replace(name="gemm/small/segment_gemm")
    for each, mode in zip(runner.in_both_modes([ours]), (False, True), strict=True):
        modes = set()
        assert ("failed" in runner.run_case(each, CPU)) == fails
        assert modes == {mode} and not sg.is_batch_invariant()


def test_missing_unsupported_and_broken_peers_are_told_apart(monkeypatch):
    def declines(x, w, indptr):
        raise Unsupported("too thin")

    def raises(x, w, indptr):
        raise RuntimeError("out of luck\nand some advice")

    def missing(x, w, indptr):
        return gemm_peers.deepgemm(x, w, indptr, masked=False)

    monkeypatch.setitem(sys.modules, "deep_gemm", None)
    assert runner.run_case(case(missing), CPU) == {"missing": "deep_gemm is not installed"}
    assert runner.run_case(case(declines), CPU) == {"unsupported": "too thin"}
    assert runner.run_case(case(raises), CPU)["failed"] == "RuntimeError: out of luck"


@pytest.mark.parametrize("load", LORA + LORA_CPU, ids=lambda load: load.name)
def test_lora_workloads_give_every_request_an_adapter(load):
    adapters = load.request_adapters()
    assert len(adapters) == load.requests and set(adapters) <= set(range(load.adapters))
    assert adapters == load.request_adapters()


def test_lora_contenders_each_start_from_the_base_output():
    cases = runner.select([lora.JOB], CPU, "auto", re.compile(""))
    assert len(cases) == 3 * len(LORA_CPU)
    for each in cases:
        result = runner.run_case(each, CPU)
        assert "failed" not in result and result["us"][0] > 0, each.name


def test_a_lora_contender_that_mixes_up_adapters_fails():
    def reverses(x, a, b, y, slots):
        return lora_peers.mm_loop(x, a, b, y, slots.flip(0))

    result = runner.run_case(runner.Case(lora.JOB, "lora/a/b", LORA_CPU[0], reverses), CPU)
    assert result["failed"].startswith("wrong result")


def test_lora_floor_reads_each_weight_once_and_both_reads_and_writes_y():
    saved = {"device": H100, "cases": {"lora/llama8b-o-r16-b1/segment_gemm": {"us": [4]}}}
    (row,) = report.rows(saved, lora.JOB)
    assert row.floor_us == pytest.approx(2 * (2 * 16 * 4096 + 3 * 4096) / 3.16e6)


def test_moe_contenders_pass_and_one_that_mixes_up_weights_fails():
    def reverses(x, w13, w2, ids, weights):
        return moe_peers.torch_grouped(x, w13, w2, ids, weights.flip(1))

    cases = runner.select([moe.JOB], CPU, "auto", re.compile(""))
    assert len(cases) == 2 * len(MOE_CPU)
    for each in cases:
        result = runner.run_case(each, CPU)
        assert "failed" not in result and result["us"][0] > 0, each.name
    result = runner.run_case(runner.Case(moe.JOB, "moe/a/b", MOE_CPU[0], reverses), CPU)
    assert result["failed"].startswith("wrong result")


def test_moe_floor_reads_only_the_chosen_experts_and_a_lower_bound_is_no_peer():
    times = {"segment_gemm": 30, "vllm": 45}
    cases = {f"moe/qwen3-30b-t1/{name}": {"us": [us]} for name, us in times.items()}
    (row,) = report.rows({"device": H100, "cases": cases}, moe.JOB)
    assert row.floor_us == pytest.approx(2 * (8 * 3 * 2048 * 768 + 2 * 2048) / 3.16e6)
    assert (row.fastest(), row.speedup()) == ("vllm", 1.5)


@pytest.mark.parametrize(
    "name",
    [
        "gemm-fp8",
        "masked",
        "masked-fp8",
        "contiguous",
        "contiguous-fp8",
        "training",
        "list",
        "moe-fp8",
        "linear",
        "linear-padded",
        "linear-quantized",
        "moe-lora",
    ],
)
def test_the_contenders_of_the_other_jobs_pass(name):
    for each in runner.select([JOBS[name]], CPU, "auto", re.compile("")):
        result = runner.run_case(each, CPU, timed=False)
        assert list(result) == ["error"], (each.name, result)


@pytest.mark.parametrize("name", ["gemm-fp8", "masked-fp8", "contiguous-fp8", "moe-fp8"])
def test_an_fp8_contender_that_mixes_up_scales_fails(name):
    ours, *_ = runner.select([JOBS[name]], CPU, "auto", re.compile(""))
    mixed = ours._replace(contender=lambda *args: ours.contender(*args[:-1], args[-1].flip(1)))
    assert runner.run_case(mixed, CPU)["failed"].startswith("wrong result")


@pytest.mark.parametrize(
    "step",
    dict.fromkeys(load.step for load in LINEAR + LINEAR_PADDED[:24] + MOE_LORA),
    ids=lambda step: step.name,
)
def test_a_step_gives_every_token_one_of_its_active_slots(step):
    slots = step.token_slots()
    assert len(slots) == step.tokens and slots == step.token_slots()
    assert set(slots) <= set(range(step.slots)) and len(set(slots)) <= step.active


@pytest.mark.parametrize("name", ["linear", "moe-lora"])
def test_a_contender_that_mixes_up_a_steps_slots_fails(name):
    ours, *_ = runner.select([JOBS[name]], CPU, "auto", re.compile(""))

    def reverses(*args, **options):
        return ours.contender(*args[:5], args[5].flip(0), *args[6:], **options)

    result = runner.run_case(ours._replace(contender=reverses), CPU)
    assert result["failed"].startswith("wrong result")


@pytest.mark.parametrize("name", ["linear-padded", "moe-lora"])
def test_padded_slots_have_the_rank_first_and_their_padding_must_not_be_used(name):
    *_, ours = runner.select([JOBS[name]], CPU, "auto", re.compile("/segment_gemm"))

    def uses_padding(*args, **options):
        b = args[-1].b if name == "moe-lora" else args[3]
        assert all(each.stride(-2) == 1 for each in b)
        if name == "moe-lora":
            return ours.contender(*args[:-1], args[-1]._replace(tables={}))
        return ours.contender(*args)

    result = runner.run_case(ours._replace(contender=uses_padding), CPU)
    assert result["failed"].startswith("wrong result")


def test_a_step_is_charged_against_the_fastest_base_of_each_layer():
    times = {"segment_gemm": 12, "base-alone": 11, "base-alone-vllm": 10, "vllm-then-delta": 15}
    cases = {
        f"linear-quantized/int4-decode-1-{layer}/{contender}": {"us": [us]}
        for layer in ("qkv", "o", "gateup", "down")
        for contender, us in times.items()
    }
    cases["linear-quantized/int4-decode-1-o/base-alone-humming"] = {"us": [2]}
    saved, job = {"device": H100, "torch": "2.11.0", "cases": cases}, JOBS["linear-quantized"]
    table = cells(report.markdown(saved, job, report.rows(saved, job)))
    assert table["int4-decode-1"][:5] == ["32.0", "48.0", "50.0%", "60.0", "87.5%"]


def test_a_peers_base_gets_the_weight_and_scales_that_ours_does(monkeypatch):
    def fp8_gemm_nt(rows, weight, y):
        y.copy_(in_fp32(*rows) @ in_fp32(*weight).T)

    def cutlass_scaled_mm(rows, weight, row_scales, scales, dtype):
        return (in_fp32(rows, row_scales) @ in_fp32(weight.T, scales.T).T).to(dtype)

    ops = SimpleNamespace(
        scaled_fp8_quant=lambda x, use_per_token_if_dynamic: sg.quantize_fp8(x, (1, -1)),
        cutlass_scaled_mm=cutlass_scaled_mm,
    )
    libraries = {
        "vllm": SimpleNamespace(_custom_ops=ops),
        "vllm._custom_ops": ops,
        "vllm.model_executor.layers.quantization.utils.fp8_utils": SimpleNamespace(
            per_token_group_quant_fp8=lambda x, group, **layout: sg.quantize_fp8(x, (1, group))
        ),
        "deep_gemm": SimpleNamespace(set_pdl=lambda on: None, fp8_gemm_nt=fp8_gemm_nt),
    }
    for name, library in libraries.items():
        monkeypatch.setitem(sys.modules, name, library)
    job, found = JOBS["linear-quantized"], {}
    for load in (load for load in job.cpu_workloads if load.format == "fp8"):
        for name in ("base-alone-vllm", "vllm-then-delta", "deepgemm-then-delta"):
            result = runner.run_case(runner.Case(job, name, load, job.gpu_peers[name]), CPU, False)
            found[name, load.group] = list(result)
    assert found.pop(("deepgemm-then-delta", None)) == ["unsupported"]
    assert list(found.values()) == [["error"]] * 5


@pytest.mark.parametrize(
    ("cases", "call"),
    [
        ("^lora/.*/segment_gemm", "add_delta"),
        ("^linear/.*/segment_gemm", "linear"),
        ("^linear/.*/base-then-delta", "add_delta"),
    ],
)
def test_lora_is_timed_with_ranks_and_scales(cases, call):
    first, *_ = runner.select(list(JOBS.values()), CPU, "auto", re.compile(cases))
    with mock.patch.object(sg.lora, call, wraps=getattr(sg.lora, call)) as spy:
        assert list(runner.run_case(first, CPU, timed=False)) == ["error"]
    assert {"ranks", "scales"} <= spy.call_args.kwargs.keys()


def test_a_step_sums_its_layers_and_hides_no_gap():
    cases = {
        f"linear/{step}-{layer}/{contender}": {"us": [us + 10 * i]}
        for step in ("decode-1", "decode-32", "decode-96")
        for i, layer in enumerate(("qkv", "o", "gateup", "down"))
        for contender, us in {"segment_gemm": 11, "base-alone": 10, "base-then-delta": 15}.items()
    }
    del cases["linear/decode-32-o/segment_gemm"]
    cases["linear/decode-96-o/segment_gemm"] = {"failed": "a fault"}
    saved, job = {"device": H100, "torch": "2.11.0", "cases": cases}, JOBS["linear"]
    table = cells(report.markdown(saved, job, report.rows(saved, job)))
    assert table["decode-1"] == ["100.0", "104.0", "4.0%", "120.0", "20.0%", "0.8%"]
    assert table["decode-32"][:5] == ["100.0", "-", "-", "120.0", "20.0%"]
    assert table["decode-96"][1:3] == ["FAILED", "-"] and "decode-256" not in table


def test_a_steps_floor_counts_only_the_adapters_in_use():
    cases = {"linear/decode-1-o/segment_gemm": {}, "moe-lora/decode-64-one-of-32/segment_gemm": {}}
    (linear,), (experts,) = (
        report.rows({"device": H100, "cases": cases}, JOBS[name]) for name in ("linear", "moe-lora")
    )
    assert linear.floor_us == pytest.approx(2 * (4096 + 2 * 16 + 2) * 4096 / 3.16e6)
    used, expert = len(set().union(*MOE_LORA[0].topk_ids)), 3 * 2048 * 768 + 16 * 6400
    assert experts.floor_us == pytest.approx(2 * (used * expert + 2 * 64 * 2048) / 3.16e6)


def test_a_leftover_folder_of_metadata_does_not_hide_a_peers_version(tmp_path, monkeypatch):
    for folder in ("whole", "leftover"):
        (tmp_path / folder / "some_peer-1.2.dist-info").mkdir(parents=True)
        monkeypatch.syspath_prepend(tmp_path / folder)
    (tmp_path / "whole/some_peer-1.2.dist-info/METADATA").write_text("Version: 1.2\n")
    monkeypatch.setitem(sys.modules, "some_peer", SimpleNamespace())
    job = SimpleNamespace(libraries=["some_peer"])
    assert runner.library_versions([job]) == {"some_peer": "1.2"}


def test_the_saved_results_are_reported():
    saved = report.load(Path(__file__).parents[2] / "benchmarks" / "results" / "peers.json")
    rows = report.rows(saved, job := JOBS["lora"])
    assert rows and {row.name for row in rows} <= cells(report.markdown(saved, job, rows)).keys()


def test_a_peer_without_block_scales_is_checked_on_the_bare_values():
    def in_bf16(x, w, indptr):
        return gemm_peers.mm_loop(x.bfloat16(), w.bfloat16(), indptr)

    ours, *_ = runner.select([JOBS["gemm-fp8"]], CPU, "auto", re.compile("decode"))
    peer = ours._replace(contender=partial(gemm_peers.unscaled, in_bf16))
    assert runner.run_case(peer, CPU, timed=False)["error"] < 0.005


@pytest.mark.parametrize(
    "name", ["gemm", "gemm-fp8", "masked", "masked-fp8", "contiguous", "contiguous-fp8"]
)
def test_deepgemm_is_given_its_padded_layouts(name, monkeypatch):
    def matrix(operand, index):
        values, scale = operand if isinstance(operand, tuple) else (operand, None)
        return in_fp32(values[index], None if scale is None else scale[index])

    def masked(a, b, y, counts, expected):
        for e, count in enumerate(counts):
            y[e, :count] = matrix(a, e)[:count] @ matrix(b, e).T

    def contiguous(a, b, y, groups):
        for tile in range(0, len(y), 128):
            rows = slice(tile, tile + 128)
            y[rows] = matrix(a, rows) @ matrix(b, groups[tile]).T

    kernels = {
        f"m_grouped_{dtype}_gemm_nt_{kernel.__name__}": kernel
        for dtype in ("bf16", "fp8")
        for kernel in (masked, contiguous)
    }
    library = SimpleNamespace(
        set_pdl=lambda on: None,
        get_mk_alignment_for_contiguous_layout=lambda: 128,
        get_mn_major_tma_aligned_tensor=lambda scale: scale,
        **kernels,
    )
    monkeypatch.setitem(sys.modules, "deep_gemm", library)
    for each in runner.select([JOBS[name]], torch.device("cuda"), "auto", re.compile("x64/deep")):
        small = each._replace(workload=each.job.cpu_workloads[0])
        result = runner.run_case(small, CPU, timed=False)
        assert list(result) == ["error"], (each.name, result)


@pytest.mark.parametrize(("gain", "passes"), [(1.0, True), (1.15, False)])
def test_vllm_may_quantise_rows_with_powers_of_two(gain, passes, monkeypatch):
    def rounded(rows):
        blocks = rows.float().unflatten(1, (-1, 128))
        scale = (blocks.abs().amax(2, keepdim=True) / 448).log2().ceil().exp2()
        return ((blocks / scale).to(torch.float8_e4m3fn).float() * scale).flatten(1)

    def fused_experts(x, w13, w2, weights, ids, quant_config):
        w13, w2 = map(each_in_fp32, (w13, w2), quant_config)
        layer = rounded(x), w13, w2, ids, weights
        return gain * moe.layer_in_fp32(*layer, gate=lambda h: rounded(moe_peers.activate(h)))

    library = SimpleNamespace(
        config=SimpleNamespace(fp8_w8a8_moe_quant_config=lambda *scales, block_shape: scales),
        fused_moe=SimpleNamespace(fused_experts=fused_experts),
    )
    monkeypatch.setitem(sys.modules, "vllm.model_executor.layers.fused_moe", library)
    (peer,) = runner.select([JOBS["moe-fp8"]], torch.device("cuda"), "auto", re.compile("t64/vllm"))
    result = runner.run_case(peer._replace(workload=peer.job.cpu_workloads[1]), CPU, timed=False)
    assert result["error"] > moe_peers.FP8_TOLERANCE
    assert ("failed" not in result) == passes


def flashinfer_by_its_docs(x, ids, weights, w1, w2, num_experts, top_k, use_fused_finalize):
    up, gate = (half.flatten(1, 2) for half in w1.unflatten(1, (-1, 2, 32)).unbind(2))
    assert (ids.dtype, num_experts, top_k) == (torch.int32, len(w2), ids.shape[1])
    return moe.layer_in_fp32(x, torch.cat([gate, up], 1), w2, ids, weights)


def sonicmoe_by_its_docs(x, scores, tokens, experts, w1, b1, w2, b2, count, **options):
    w1, w2 = w1.permute(2, 0, 1), w2.permute(2, 0, 1)
    pairs = x[tokens], torch.cat([w1[:, ::2], w1[:, 1::2]], 1), w2, experts[:, None]
    y = torch.zeros(x.shape).index_add_(0, tokens, moe.layer_in_fp32(*pairs, scores[:, None]))
    return y, experts.bincount(minlength=count)


@pytest.mark.parametrize("name", ["flashinfer", "flashinfer-atomic", "sonicmoe"])
def test_the_fused_moe_peers_get_their_own_layouts(name, monkeypatch):
    library = SimpleNamespace(
        cute_dsl_fused_moe_bf16=flashinfer_by_its_docs,
        autotune=contextlib.nullcontext,
        moe_general_routing_inputs=sonicmoe_by_its_docs,
        enums=SimpleNamespace(ActivationType=SimpleNamespace(SWIGLU="swiglu")),
    )
    monkeypatch.setitem(sys.modules, name.partition("-")[0], library)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    case = runner.Case(JOBS["moe"], name, JOBS["moe"].cpu_workloads[1], moe_peers.ON_GPU[name])
    assert list(runner.run_case(case, CPU, timed=False)) == ["error"]


def test_the_fp8_floor_has_one_byte_operands_and_the_fp8_rate():
    names = "even-16x512", "even-8x64"
    cases = {f"gemm-fp8/{name}/segment_gemm": {"us": [1]} for name in names}
    compute, memory = report.rows({"device": H100, "cases": cases}, JOBS["gemm-fp8"])
    assert compute.floor_us == pytest.approx(2 * 8192 * 4096**2 / 1431e6)
    assert memory.floor_us == pytest.approx((8 * 4096**2 + 3 * 512 * 4096) / 3.16e6)


@pytest.mark.parametrize("part", [0, 1, 2], ids=["result", "x's gradient", "w's gradient"])
def test_training_checks_the_result_and_both_gradients(part):
    ours, _ = runner.select([JOBS["training"]], CPU, "auto", re.compile(""))

    def spoils_a_row(*operands):
        ready = ours.contender(*operands)
        ready.run()
        parts = ready.output()
        parts[part][-1] = 0
        return ready._replace(output=lambda: parts)

    result = runner.run_case(ours._replace(contender=spoils_a_row), CPU)
    assert result["failed"].startswith("wrong result")


def test_the_training_floor_has_three_products():
    cases = {"training/even-16x512/segment_gemm": {"us": [1]}}
    (row,) = report.rows({"device": H100, "cases": cases}, JOBS["training"])
    assert row.floor_us == pytest.approx(3 * 2 * 8192 * 4096**2 / 790e6)


def test_a_row_of_zeros_must_be_exact():
    zeros = torch.zeros(2, 3)
    assert measure.worst_row_error(zeros, zeros) == 0
    assert measure.worst_row_error(zeros + 1e-9, zeros) == float("inf")
    assert measure.worst_row_error(zeros + torch.nan, zeros) == float("inf")


def test_a_spacer_follows_every_timed_call_and_is_reported(monkeypatch):
    order = []

    def logs(x, w, indptr):
        ready = gemm_peers.mm_loop(x, w, indptr)
        return ready._replace(run=lambda: (order.append("c"), ready.run()))

    monkeypatch.setattr(measure, "spacer", lambda device: partial(order.append, "s"))
    result = runner.run_case(case(logs), CPU, spacer=True)
    calls = 1 + measure.REPLAYS
    assert "".join(order) == "c" + "s" * calls + "cs" * calls
    text = render(results({"even-8x64/segment_gemm": result | {"spacer_us": [1.5]}}))
    assert "a kernel after the call, which alone takes 1.5" in text


def test_a_crash_costs_one_case():
    *_, found = runner.run([case(crashes), case(gemm_peers.mm_loop)], CPU)
    assert "died" in found["gemm/small/crashes"]["failed"]
    assert found["gemm/small/mm_loop"]["us"][0] > 0


def test_a_peers_own_processes_do_not_keep_the_run_from_ending():
    start = time.monotonic()
    *_, found = runner.run([case(leaves_a_child)], CPU, passes=0)
    assert list(found["gemm/small/leaves_a_child"]) == ["error"]
    assert time.monotonic() - start < 90


def test_table_has_floor_medians_fastest_peer_and_geometric_mean():
    cases = {
        "even-16x512/segment_gemm": {"us": [390, 400, 900], "host_us": [30]},
        "even-16x512/flashinfer-sm90": {"us": [800]},
        "even-16x512/flashinfer-sm80": {"us": [9000]},
        "even-16x512/cublas-loop": {"us": [200]},
        "even-16x512/torch-grouped": {"us": [1], "failed": "wrong result"},
        "qwen3-up-prefill/segment_gemm": {"us": [100]},
        "qwen3-up-prefill/flashinfer-sm90": {"us": [800]},
    }
    table = cells(render(results(cases)))
    expected = ["347.9", "400.0", "800.0", "200.0 cublas-loop", "2.00x", "0.50x", "127.5%", "-"]
    assert table["even-16x512"] == expected
    assert table["**compute, geometric mean**"][4:6] == ["**4.00x**", "**2.00x**"]
    assert table["segment_gemm"] == ["30.0"]
    assert cells(render(results(cases, "another GPU")))["even-16x512"][0] == "-"


@pytest.mark.parametrize(
    ("ours", "mean"), [({"failed": "a fault"}, "**FAILED**"), ({"us": [5]}, "**2.00x (1 of 2)**")]
)
def test_a_mean_does_not_hide_a_gap(ours, mean):
    cases = {
        "even-16x512/segment_gemm": {"us": [100]},
        "even-16x512/cublas-loop": {"us": [200]},
        "qwen3-up-prefill/segment_gemm": ours,
        "qwen3-up-prefill/cublas-loop": {"missing": "not here"},
    }
    text = render(results(cases))
    assert cells(text)["**compute, geometric mean**"][-1] == mean
    assert "cublas-loop, missing on qwen3-up-prefill: not here" in text


def test_names_from_a_file_stay_text(tmp_path):
    name = "a|b\n<i>$\\oops$"
    saved = results({f"{name}/segment_gemm": {"us": [1]}, f"{name}/_1e3_": {"us": [2]}}, "$\\no$")
    assert cells(render(saved))[r"a\|b \<i\>\$\\oops\$"][2] == r"2.0 \_1e3\_"
    plot.draw([(saved["device"], report.rows(saved, JOB))], tmp_path / "plot.svg")
    assert "$\\no$" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "is not valid JSON"),
        ("{}", "has no str 'device'"),
        (json.dumps(results({"no-contender": {}})), "job/workload/contender"),
        (json.dumps(results({"a/b": {"us": [0]}})), "must list positive times"),
        (json.dumps(results({"a/b": {"us": 3}})), "must list positive times"),
        (json.dumps(results({})), "no selected case of the job 'gemm'"),
    ],
)
def test_a_bad_results_file_is_refused(text, cause, tmp_path):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(ValueError, match=cause):
        render(report.load(tmp_path / "results.json"))
