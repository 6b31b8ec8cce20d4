"""`bench --model` reads a model's own shapes and formats, and says what it cannot read."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers

from segment_gemm.bench import measure, model_config, model_jobs, runner
from segment_gemm.bench.model_config import Model
from segment_gemm.bench.model_jobs import Setup, suite
from segment_gemm.cli import main

CPU, ALL = torch.device("cpu"), re.compile("")
DENSE = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
MOE = DENSE | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}


def saved(name, **settings):
    return json.loads(transformers.AutoConfig.for_model(name, **settings).to_json_string())


def shapes(config, tp=1):
    return {name: (d_in, *d_outs) for name, d_in, d_outs in Model(config, tp).projections()}


def quantised(method, **settings):
    return {"quantization_config": {"quant_method": method, **settings}}


def compressed(format, **weights):
    groups = {"0": {"targets": ["Linear"], "weights": weights}}
    return quantised("compressed-tensors", format=format, config_groups=groups)


@pytest.mark.parametrize(
    ("name", "tp", "expected"),
    [
        ("mistral", 1, {"qkv": (4096, 4096, 1024, 1024), "gateup": (4096, 14336, 14336)}),
        ("mistral", 4, {"qkv": (4096, 1024, 256, 256), "o": (1024, 4096), "down": (3584, 4096)}),
        ("mistral", 16, {"qkv": (4096, 256, 128, 128)}),
        ("gemma3", 1, {"qkv": (2304, 2048, 1024, 1024), "o": (2048, 2304)}),
        ("gemma3n", 1, {"down": (16384, 2048)}),
        ("qwen3_5_moe", 1, {"qkv": (2048, 8192, 512, 512), "shared-down": (512, 2048)}),
        ("deepseek_v3", 8, {"q_a-kv_a": (7168, 1536, 576), "q_b": (1536, 3072)}),
        ("deepseek_v3", 8, {"kv_b": (512, 4096), "o": (2048, 7168), "shared-down": (256, 7168)}),
        ("llama4", 1, {"shared-gateup": (5120, 8192, 8192)}),
        ("ernie4_5_moe", 1, {"shared-down": (3072, 2560)}),
        ("nemotron_h", 1, {"shared-up": (4096, 7688)}),
        ("phi3", 1, {"qkv": (3072, 9216), "gateup": (3072, 16384)}),
        ("gpt2", 2, {"qkv": (768, 1152), "up": (768, 1536)}),
    ],
)
def test_projections_of_transformers_own_configs(name, tp, expected):
    assert expected.items() <= shapes(saved(name), tp).items()


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("qwen3_moe", {}, (128, 8, 2048, 384, "silu", True)),
        ("olmoe", {}, (64, 8, 2048, 1024, "silu", True)),
        ("glm4_moe", {}, (128, 8, 4096, 704, "silu", True)),
        ("ernie4_5_moe", {}, (64, 6, 2560, 768, "silu", True)),
        ("gpt_oss", {}, (128, 4, 2880, 1440, "gpt_oss", True)),
        ("nemotron_h", {"moe_latent_size": 1024}, (8, 2, 1024, 3844, "relu2", False)),
    ],
)
def test_experts_on_one_of_two_ranks(name, settings, expected):
    assert Model(saved(name, **settings), tp=2).experts() == expected


def test_keys_that_a_family_leaves_out_or_leaves_unused():
    short = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240}
    assert shapes({"model_type": "gemma3", "text_config": short})["qkv"] == (2560, 2048, 1024, 1024)
    assert shapes(saved("deepseek_v3", q_lora_rank=None))["q-kv_a"] == (7168, 24576, 576)
    dense = saved("nemotron_h", layers_block_type=["full_attention", "mlp"])
    assert shapes(dense)["up"] == (4096, 21504)


@pytest.mark.parametrize(
    ("changes", "job", "fields"),
    [
        ({"hidden_act": "gelu_pytorch_tanh"}, "moe", {"activation": "gelu_tanh"}),
        ({"model_type": "gpt_oss"}, "moe", {"activation": "gpt_oss"}),
        (quantised("fp8", weight_block_size=[128, 128]), "moe-fp8", {"block": (128, 128)}),
        (quantised("fp8") | {"model_type": "gpt_oss"}, "moe-fp8", {"block": (None, None)}),
        (
            compressed("float-quantized", type="float", num_bits=8, strategy="channel"),
            "moe-fp8",
            {"block": (1, None)},
        ),
        (quantised("awq", bits=4, group_size=128), "moe4", {"zero_points": True, "group": 64}),
        (quantised("gptq", bits=4, group_size=32, sym=True), "moe4", {"zero_points": False}),
        (
            quantised("mxfp4") | {"model_type": "gpt_oss", "intermediate_size": 160},
            "moe4",
            {"format": "mxfp4", "intermediate": 96},
        ),
        *(
            (
                {"model_type": "nemotron_h", "hybrid_override_pattern": "M*E"}
                | {"mlp_hidden_act": "relu2", **format},
                job,
                {"gated": False, **fields},
            )
            for format, job, fields in (
                ({}, "moe", {}),
                (quantised("modelopt", quant_algo="FP8"), "moe-fp8", {}),
                (quantised("modelopt", quant_algo="NVFP4"), "moe4", {"format": "nvfp4"}),
            )
        ),
    ],
)
def test_experts_run_in_the_models_own_format_and_pass_the_check(changes, job, fields):
    (found,), _ = suite(Setup("m", MOE | changes, ["moe"], [16], tp=2), on_cpu=True)
    assert found.name == job and fields.items() <= vars(found.workloads[0]).items()
    for case in runner.select([found], CPU, "auto", ALL):
        result = runner.run_case(case, CPU, timed=False)
        assert list(result) == ["error"], (case.name, result)


GPTQ = quantised("gptq", bits=4, group_size=128)


@pytest.mark.parametrize(
    ("changes", "fields"),
    [
        (quantised("fp8", weight_block_size=[128, 128]), {"format": "fp8", "height": 128}),
        (quantised("fp8"), {"format": "fp8", "height": None}),
        (
            compressed("float-quantized", type="float", num_bits=8, strategy="channel"),
            {"format": "fp8", "height": 1, "group": None},
        ),
        (quantised("awq", bits=4, group_size=128), {"zero_points": True, "group": 64}),
        (quantised("modelopt", quant_algo="NVFP4"), {"format": "nvfp4"}),
    ],
)
def test_projections_run_in_the_models_own_format_and_pass_the_check(changes, fields):
    (job,), _ = suite(Setup("m", DENSE | changes, ["linear"], [5], tp=2), on_cpu=True)
    assert fields.items() <= vars(job.workloads[-1]).items()
    for case in runner.select([job], CPU, "auto", re.compile("down")):
        result = runner.run_case(case, CPU, timed=False)
        assert list(result) == ["error"], (case.name, result)


@pytest.mark.parametrize(
    ("settings", "plain"),
    [
        ({"modules_to_not_convert": ["lm_head", "mlp.gate", "model.layers.1"]}, ""),
        ({"modules_to_not_convert": ["model.layers.*.self_attn"]}, "qkv o"),
        ({"ignore": ["re:.*shared_experts.*"]}, "shared-gateup shared-down"),
        ({"ignore": ["model.language_model.layers.12.self_attn.o_proj"]}, "o"),
        ({"dynamic": {"-:.*attn.*": {}}}, "qkv o"),
        ({"dynamic": {".*q_proj": {"bits": 8}}}, "qkv"),
        ({"quant_method": "bitsandbytes"}, "qkv o shared-gateup shared-down"),
    ],
)
def test_projections_that_are_skipped_or_in_another_format_are_in_bf16(settings, plain):
    config = MOE | {"num_hidden_layers": 24, "n_shared_experts": 1}
    config["quantization_config"] = GPTQ["quantization_config"] | settings
    (job,), notes = suite(Setup("m", config, ["linear"], [1]), on_cpu=True)
    assert [each.projection for each in job.workloads if each.format == "bf16"] == plain.split()
    assert sum("on our own GEMM" in note for note in notes) == 4 - len(plain.split())


def test_peers_that_have_only_swiglu_decline_another_gate():
    (job,), _ = suite(Setup("m", MOE | {"hidden_act": "gelu"}, ["moe"], [1]), on_cpu=False)
    for case in runner.select([job], torch.device("cuda"), "auto", re.compile("vllm|triton")):
        assert "SwiGLU" in runner.run_case(case, CPU)["unsupported"]


def test_a_large_model_is_whole_on_a_gpu_and_reduced_on_a_cpu(monkeypatch):
    setup = Setup("m", saved("deepseek_v3"))
    (whole, *_), notes = suite(setup, on_cpu=False)
    assert [(load.tokens, load.experts) for load in whole.workloads] == [
        (tokens, 256) for tokens in (1, 64, 4096)
    ]
    assert "Reduced" not in str(notes)
    small_gpu = SimpleNamespace(total_memory=16 * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: small_gpu)
    with pytest.raises(ValueError, match=r"needs about 21\.0 GiB"):
        model_jobs.check_fits("moe/t1", whole.workloads[0], torch.device("cuda"))

    jobs, notes = suite(setup, on_cpu=True)
    assert "Reduced for the CPU to top 8 of 16, hidden size 768, intermediate size 128." in notes
    assert sum("Reduced" in note for note in notes) == 2
    assert max(load.bytes_moved() for job in jobs for load in job.cpu_workloads) < 2**25


@pytest.mark.parametrize("tokens", [1, 256, 257, 1000, 4099])
def test_every_job_has_the_batch_that_was_asked_for(tokens):
    (delta, linear), _ = suite(Setup("m", DENSE, tokens=[tokens], rank=8, adapters=3), False)
    delta, step = delta.workloads[0], linear.workloads[0].step
    assert (delta.tokens, delta.rank, delta.adapters) == (tokens, 8, 3)
    assert (len(step.token_slots()), step.rank, step.slots) == (tokens, 8, 3)


def test_the_command_times_a_model_and_its_file_gives_the_same_report(tmp_path, capsys):
    folder, results = tmp_path / "a|b<i>", str(tmp_path / "results.json")
    folder.mkdir()
    text = json.dumps(MOE | {"model_type": "*new*\n# type"}, indent=1)
    (folder / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    options = ["--tokens", "3", "--tp", "2", "--adapters", "2", "--device", "cpu"]
    assert main(["bench", "--model", str(folder), *options, "--json", results]) == 0
    report = capsys.readouterr().out
    assert r"a\|b\<i\> (\*new\* # type)" in report and "is not known" in report
    assert "qkv 256 to 128+32+32" in report and "Not timed" not in report
    assert re.findall(r"^(\S+) on CPU", report, re.MULTILINE) == ["moe", "lora", "linear"]
    assert main(["bench", "--from", results]) == 0
    assert capsys.readouterr().out == report
    cases = json.loads(Path(results).read_text())["cases"]
    alone = sum(case["us"][0] for name, case in cases.items() if name.endswith("/base-alone"))
    assert re.search(rf"^\| t3 +\| {alone:.1f} ", report, re.MULTILINE)  # each layer counts once


def test_a_hub_id_fetches_only_its_settings(tmp_path, monkeypatch):
    (path := tmp_path / "config.json").write_text(json.dumps(DENSE))
    files = {("org/model", "config.json", "hf_quant_config.json"): str(tmp_path)}

    def download(repo, revision, allow_patterns, **_):
        return files[(repo, *allow_patterns)]

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert model_config.load("org/model") == model_config.load(str(path)) == DENSE
    with pytest.raises(ValueError, match="no folder org/other, and the Hub gave no"):
        model_config.load("org/other")


@pytest.mark.parametrize("source", ["", "config.json"])
@pytest.mark.parametrize(
    ("own", "algorithm", "job"),
    [({}, "NVFP4", "moe4"), ({}, None, "moe"), (quantised("fp8"), "NVFP4", "moe-fp8")],
)
def test_the_format_may_be_in_modelopts_own_file(source, own, algorithm, job, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MOE | own))
    settings = {"quantization": {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    setup = Setup("model", model_config.load(str(tmp_path / source)), ["moe"])
    assert [each.name for each in suite(setup, on_cpu=True).jobs] == [job]


def test_tiny_weights_get_a_bounded_number_of_copies_and_a_note(monkeypatch):
    config = MOE | {"hidden_size": 136, "moe_intermediate_size": 8}
    jobs, notes = suite(Setup("tiny", config, tokens=[1]), on_cpu=False)
    assert sum("may stay in the GPU's cache" in note for note in notes) == len(jobs) == 3
    count = measure.weight_copies

    def as_on_a_gpu(size, device, *most):
        return count(size, torch.device("cuda"), *most)

    for job, most in zip(jobs, (128, 1024, 1024), strict=True):
        monkeypatch.setattr(f"{job.inputs.__module__}.weight_copies", as_on_a_gpu)
        assert len(job.inputs(job.workloads[-1], torch.device("cpu")).copies) == most


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        (None, "", "there is no file 'config.json'"),
        ("{", "", "is not valid JSON"),
        pytest.param("[" * 10**5, "", "is not valid JSON", id="deep"),
        ("[]", "", "should hold an object"),
        ({}, "", "no hidden_size (nor n_embd)"),
        (DENSE | {"num_attention_heads": None}, "", "no num_attention_heads"),
        (DENSE | {"hidden_size": "256"}, "", "hidden_size is '256'"),
        (DENSE | {"head_dim": 0}, "", "head_dim is 0"),
        (DENSE | {"intermediate_size": [1, 2]}, "", "intermediate_size is [1, 2]"),
        (DENSE | {"kv_lora_rank": 64}, "", "no qk_nope_head_dim"),
        (DENSE | {"model_type": "mixtral"}, "", "no num_experts"),
        (MOE | {"num_experts_per_tok": 5}, "", "num_experts_per_tok is 5"),
        (MOE | {"hidden_act": ["mish"]}, "", "hidden_act is ['mish']"),
        (MOE | quantised("bitsandbytes"), "", "quant_method is 'bitsandbytes'"),
        (DENSE, "--tp 3", "--tp 3 does not divide num_attention_heads, which is 8"),
        (DENSE | {"num_key_value_heads": 3}, "--tp 2", "not divide num_key_value_heads"),
        (DENSE, "--tokens 0", "--tokens is 0; it should be from 1 to 65536"),
        (DENSE, "--rank 513", "--rank is 513"),
        (MOE, "--tokens 65536", "GFLOP a call"),
        (DENSE, "--rank 512 --adapters 4096", "GiB"),
        (DENSE, "--job moe", "not one of this model's: lora, linear"),
        (MOE, "--only ^moe --rank 8", "none runs"),
        (MOE, "--job lora moe-lora --experts int4", "the moe job, which does not run"),
        (MOE, "--job moe4", "pass --job moe and --experts"),
        (DENSE, "--job moe-lora", "not one of this model's: lora, linear"),
        (DENSE, "--backend torch", "no choice of backend"),
        (DENSE, "--from config.json", "--from runs nothing"),
    ],
)
def test_bad_input_names_its_cause(config, options, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if config is not None:
        text = config if isinstance(config, str) else json.dumps(config)
        (tmp_path / "config.json").write_text(text)
    assert main(["bench", "--model", ".", "--device", "cpu", *options.split()]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--tokens", "--tp", "--rank", "--adapters"])
def test_a_models_options_need_a_model(option, capsys):
    assert main(["bench", option, "1"]) == 2
    assert f"{option} is an option of --model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "format", "job"),
    [
        (MOE, "int4", "moe4"),
        (MOE | {"model_type": "gpt_oss"} | quantised("mxfp4"), "bf16", "moe"),
        (MOE | {"model_type": "nemotron_h", "hybrid_override_pattern": "E"}, "fp8", "moe-fp8"),
    ],
)
def test_another_format_and_adapters_on_the_experts(config, format, job, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(config))
    results = tmp_path / "results.json"
    options = f"--job moe moe-lora --experts {format} --rank 8 --tokens 3 --passes 0 --device cpu"
    assert main(["bench", "--model", str(tmp_path), "--json", str(results), *options.split()]) == 0
    printed, cases = capsys.readouterr().out, json.loads(results.read_text())["cases"]
    assert {name.partition("/")[0] for name in cases} == {job, "moe-lora"}
    assert main(["bench", "--from", str(results)]) == 0
    assert capsys.readouterr().out == printed and "8 of rank 8" in printed
