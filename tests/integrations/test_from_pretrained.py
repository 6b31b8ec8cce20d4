"""A whole quantised model is Transformers' own on the dequantised weights, or is refused."""

import copy
import importlib
import json
import shutil
import warnings
from functools import partial
from itertools import accumulate

import adapters
import moe_models
import pytest
import quantized_files as files
import torch
import transformers as tf
from adapters import logits, tokens, tuned
from quantized_files import CASES, GPTQ, INT4_GROUP, ct
from quantized_models import Model
from support import DEVICE, FACTS, GPU, assert_rows, dequantized, needs_fp8, randn

import segment_gemm as sg
from segment_gemm.lora.model import bypasses
from segment_gemm.moe import hf_experts

EXPERTS = "model.layers.0.mlp.experts"
ATTENTION = "model.layers.0.self_attn.o_proj"
# The other cases differ from these only in how a matrix is decoded, which a layer's tests cover.
FORMATS = [
    *("gpt-oss", "ct int4", "ct int4 zeros", "awq", "gptq", "autoround", "ct mxfp4", "quark mxfp4"),
    *("ct nvfp4", "modelopt nvfp4", "fp8 blocks", "ct fp8 rows", "fp8 tensor"),
]


def made(folder, name, family=None, **options):
    if "fp8" in name and GPU and FACTS.capability < 89:
        pytest.skip("this GPU has no FP8")
    family = family or ("gpt_oss" if name == "gpt-oss" else "qwen3_moe")
    return Model(folder, name, family, **{"num_hidden_layers": 1} | options)


def loaded(saved, **options):
    return sg.from_pretrained(saved.save(), **{"device_map": DEVICE} | options)


def assert_close(got, want, most=1e-4):
    assert ((got.float() - want).norm(dim=-1) / want.norm(dim=-1)).max() < most


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_with_and_without_adapters_on_its_experts(name, tmp_path):
    saved, ids = made(tmp_path, name), tokens(3)
    model, twin = loaded(saved), saved.twin
    assert type(model) is type(twin) and model.name_or_path == str(tmp_path)
    own, plain = (hf_experts.weights(each.get_submodule(EXPERTS)) for each in (model, twin))
    for packed, weights in zip(own, plain, strict=True):
        torch.testing.assert_close(packed.dequantize(), weights, rtol=3e-7, atol=0)
    if name != "gpt-oss":  # whose attention is plain
        exact = twin.get_submodule(ATTENTION).weight[None]
        packed = model.get_submodule(ATTENTION).packed
        torch.testing.assert_close(packed.dequantize(), exact, rtol=3e-7, atol=0)
    assert_close(logits(model, ids), unadapted := logits(twin, ids))

    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    oracles = {
        "both": tuned(twin, target_modules=["o_proj"], target_parameters=stacks, lora_alpha=24),
        "up": tuned(twin, target_modules=[], target_parameters=stacks[:1], r=8, lora_alpha=48),
    }
    pool = sg.lora.attach(model, slots=2, max_rank=8, targets=["linear", "experts"])
    for each, oracle in oracles.items():
        adapters.load(pool, each, oracle)
    with pool.use(["up", None, "both"]):
        got = logits(model, ids)
    for row, oracle in enumerate([oracles["up"], twin, oracles["both"]]):
        assert_close(got[row], want := logits(oracle, ids)[row])
        assert oracle is twin or (want - unadapted[row]).norm() > 0.16 * want.norm()


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "nemotron_h"])
def test_other_families_generate_as_their_twins(family, tmp_path):
    saved = made(tmp_path, "awq", family, num_hidden_layers=None if "nemo" in family else 2)
    tf.GenerationConfig(max_new_tokens=4, pad_token_id=0).save_pretrained(tmp_path)
    model, ids = loaded(saved), tokens(3)
    assert_close(logits(model, ids), logits(saved.twin, ids))
    assert torch.equal(model.generate(ids), saved.twin.generate(ids, max_new_tokens=4))


def test_stacked_experts_in_a_model_under_another_name(tmp_path):
    saved, ids, mlp = made(tmp_path, "fp8 blocks", "deepseek_v3"), tokens(3), "model.layers.0.mlp."
    inside = {key[len(mlp) :]: saved.tensors.pop(key) for key in [*saved.tensors] if mlp in key}
    saved.tensors |= {mlp + key: each for key, each in files.stacked(inside, True).items()}
    saved.config |= {"model_type": "kimi_k2", "architectures": None}
    assert_close(logits(loaded(saved), ids), logits(saved.twin, ids))


@needs_fp8
@pytest.mark.parametrize("name", ["fp8 blocks", "gpt-oss"])
def test_experts_quantise_their_rows_on_request(name, tmp_path):
    saved, ids = made(tmp_path, name, packers={"self_attn": None}), tokens(3)
    got, want = logits(loaded(saved, row_dtype=files.E4M3), ids), logits(saved.twin, ids)
    assert_close(got, want, 0.08)
    assert (got - want).norm() > 1e-3 * want.norm()


@pytest.mark.parametrize(("name", "block"), [("fp8 blocks", 128), ("ct fp8 rows", -1)])
def test_fp8_linear_layers_quantise_their_rows_on_request(name, block, tmp_path):
    saved = made(tmp_path, name, hidden_size=256)
    path, x = "model.layers.0.self_attn.q_proj", randn(5, 256)
    want = dequantized(*sg.quantize_fp8(x, (1, block))) @ saved.twin.get_submodule(path).weight.T
    assert_rows(loaded(saved, row_dtype=files.E4M3).get_submodule(path)(x), want, roundings=2)


@pytest.mark.parametrize("name", ["awq", "fp8 tensor"])
def test_packed_linear_layers_keep_their_bias_and_take_dora(name, tmp_path):
    saved, ids = made(tmp_path, name, attention_bias=True), tokens(2)
    with torch.no_grad():
        saved.tensors[f"{ATTENTION}.bias"] = (
            saved.twin.get_submodule(ATTENTION).bias.normal_().cpu()
        )
    oracle = tuned(saved.twin, target_modules=["q_proj", "v_proj", "o_proj"], use_dora=True)
    pool = sg.lora.attach(model := loaded(saved), max_rank=8)
    adapters.load(pool, "a", oracle)
    with pool.use(["a", None]):
        got = logits(model, ids)
    for row, each in enumerate([oracle, saved.twin]):
        assert_close(got[row], logits(each, ids)[row])
    pool.detach()
    layer = model.get_submodule(ATTENTION)
    assert layer(randn(0, layer.in_features)).shape == (0, 128)
    with pytest.raises(ValueError, match="not supported"):  # or PEFT's merge would be lost
        tuned(model, target_modules=["o_proj"])


def test_a_dense_model_stays_packed(tmp_path, monkeypatch):
    monkeypatch.setitem(moe_models.FAMILIES, "llama", {})
    saved, ids = made(tmp_path, "ct int4", "llama"), tokens(3)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*segment_gemm")
        model = loaded(saved)
    assert list(sg.transformers_layers(model).values()) == ["linear, int4"] * 7
    assert_close(logits(model, ids), logits(saved.twin, ids))


def test_a_layer_whose_weight_the_model_reads_is_dequantised(tmp_path, monkeypatch):
    kind = tf.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeAttention
    original = kind.forward

    def forward(self, hidden_states, **options):
        return original(self, hidden_states.to(self.o_proj.weight.dtype), **options)

    monkeypatch.setattr(kind, "forward", forward)
    monkeypatch.setattr(bypasses, "_forward_source", bypasses._forward_source.__wrapped__)
    saved, ids = made(tmp_path, "awq"), tokens(3)
    model = loaded(saved)
    assert sg.transformers_layers(model)[ATTENTION].startswith("dequantised")
    assert_close(logits(model, ids), logits(saved.twin, ids))


def test_the_report_names_what_is_packed_and_what_was_dequantised(tmp_path):
    packers = {"layers.1.mlp": files.plain, "_attn.o_proj": files.int8, ".gate.": files.gptq}
    saved = made(tmp_path, "gptq", packers=packers | {"lm_head": files.gptq}, num_hidden_layers=2)
    saved.config["quantization_config"] = GPTQ | {"dynamic": {".*o_proj": {"bits": 8}}}
    saved.tensors[f"{ATTENTION}.k_scale"] = torch.ones(())
    saved.tensors["model.layers.2.mlp.experts.0.up_proj.qweight"] = torch.ones(1).int()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*segment_gemm")
        report = sg.transformers_layers(model := loaded(saved))
    assert report[EXPERTS] == "fused silu, int4"
    assert report["model.layers.1.mlp.experts"] == "fused silu"
    assert report["model.layers.0.self_attn.q_proj"] == "linear, int4"
    assert report["lm_head"] == "dequantised from GPTQ in groups of 32"
    assert report[ATTENTION] == "dequantised from GPTQ INT8 in groups of 32"
    assert "model.layers.0.mlp.gate" in report
    assert_close(logits(model, ids := tokens(3)), logits(saved.twin, ids))


@pytest.mark.parametrize("name", ["gpt-oss", "fp8 blocks"])
def test_it_is_cast_copied_and_compiled_like_any_model(name, tmp_path):
    torch._dynamo.reset()
    saved, ids = made(tmp_path, name), tokens(3)
    model, info = loaded(saved, dtype="bfloat16", output_loading_info=True, use_cache=False)
    assert model.dtype == torch.bfloat16 and not model.config.use_cache and not any(info.values())
    got, want = logits(model, ids), logits(saved.twin, ids)
    assert ((got - want).norm(dim=-1) / want.norm(dim=-1)).median() < 0.06
    other = copy.deepcopy(model).to("cpu", torch.float32).to(DEVICE)
    compiled = torch.compile(other, fullgraph=True, backend="inductor" if GPU else "aot_eager")
    assert_close(logits(compiled, ids), logits(other, ids))
    assert "segment_gemm" in repr(model.config)
    with pytest.raises(ValueError, match="not serializable"):
        model.save_pretrained(tmp_path / "again")
    model.set_experts_implementation("eager")
    with pytest.raises(ValueError, match="the experts are packed"):
        logits(model, ids)


@pytest.mark.gpu
def test_generating_with_a_static_cache_follows_each_rows_adapter(tmp_path):
    torch._dynamo.reset()
    saved, ids = made(tmp_path, "ct int4"), tokens(2)
    oracle = tuned(saved.twin, target_modules=[], target_parameters=["experts.down_proj"])
    pool = sg.lora.attach(model := loaded(saved), max_rank=8, targets="experts")
    adapters.load(pool, "a", oracle)
    with pool.use(["a", None]):
        got = model.generate(ids, max_new_tokens=4, cache_implementation="static")
    for row, each in enumerate([oracle, saved.twin]):
        assert torch.equal(got[row], each.generate(input_ids=ids, max_new_tokens=4)[row])


def test_loading_peaks_near_the_checkpoints_size(tmp_path):
    """The profiler sees every allocation, and counts a mapping of the file as one of its size."""
    sizes = {"hidden_size": 512, "moe_intermediate_size": 256, "num_experts": 32}
    folder = made(tmp_path, "ct int4", **sizes).save()
    with torch.profiler.profile(profile_memory=True) as profile:
        sg.from_pretrained(folder, dtype=torch.bfloat16)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
    size = (folder / "model.safetensors").stat().st_size
    assert 0.9 < max(accumulate(change for change in changes if abs(change) != size)) / size < 1.2


@pytest.fixture(scope="module")
def int4(tmp_path_factory):
    return made(tmp_path_factory.mktemp("int4"), "ct int4")


def changed(saved, tensors=(), config=()):
    other = copy.copy(saved)
    merged = saved.tensors | dict(tensors)
    other.tensors = {key: value for key, value in merged.items() if value is not None}
    other.config = saved.config | dict(config)
    return other


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        ({"model.norm.weight": None}, {}, "has no model.norm.weight"),
        ({"model.norm.weight": torch.ones(128).to(files.E4M3)}, {}, "has no .*weight_packed"),
        ({f"{EXPERTS}.3.up_proj.weight_scale": None}, {}, "has no .*3.up_proj.weight_scale"),
        (
            {f"{EXPERTS}.3.up_proj.weight": torch.ones(128, 128)},
            {},
            "no place for .*up_proj.weight",
        ),
        ({f"{EXPERTS}.3.up_proj.bias": torch.ones(128)}, {}, "no place for .*up_proj.bias"),
        ({f"{ATTENTION}.weight": torch.ones(128, 32)}, {}, "no place for .*o_proj.weight"),
        ({f"{ATTENTION}.pre_quant_scale": torch.ones(32)}, {}, "no place for .*pre_quant_scale"),
        ({"lm_head.weight_scale": torch.ones(1)}, {}, "no place for lm_head.weight_scale"),
        ({}, {"num_local_experts": 3, "num_experts": 3}, r"no place for .*experts\.3\."),
        ({}, {"num_local_experts": 5, "num_experts": 5}, r"has no .*experts\.4\."),
        ({}, {"moe_intermediate_size": 64}, "for a 128x64 matrix|for a 64x128 matrix"),
    ],
)
def test_tensors_that_do_not_make_the_model_are_refused(int4, tensors, config, cause):
    with pytest.raises(ValueError, match=cause):
        loaded(changed(int4, tensors, config))


def test_a_tensor_of_another_shape_is_refused_by_us_or_by_transformers(int4):
    with pytest.raises((ValueError, RuntimeError), match=r"the shape \[1\]|mismatched_sizes"):
        loaded(changed(int4, {"model.norm.weight": torch.ones(1)}))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"experts_implementation": "eager"}, "experts_implementation is 'eager'"),
        ({"row_dtype": files.E4M3}, "row_dtype is for FP8 weights"),
        ({"variant": "fp16"}, "variant is not served"),
        ({"dtype": torch.float64}, "dtype is torch.float64"),
        ({"device_map": {"model": "cpu", "lm_head": "disk"}}, "cannot be offloaded"),
        ({"device_map": "auto", "max_memory": {"cpu": 1000}}, "cannot be offloaded"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(int4, options, cause):
    with pytest.raises(ValueError, match=cause):
        loaded(int4, **options)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folder `hub` as "some/model", and returns the folder that it is downloaded to."""
    (cache := tmp_path / "c0ffee").mkdir()

    def download(repo, revision, allow_patterns, token):
        assert (repo, token) == ("some/model", "mine")
        for name in allow_patterns:
            if (tmp_path / "hub" / name).exists():
                shutil.copy(tmp_path / "hub" / name, cache)
        return str(cache)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    return cache


def test_a_hub_id_whose_settings_are_in_modelopts_own_file(tmp_path, hub):
    saved, ids = made(tmp_path / "hub", "modelopt nvfp4"), tokens(3)
    settings = {"quantization": saved.config.pop("quantization_config")}
    (saved.save() / "hf_quant_config.json").write_text(json.dumps(settings))
    model = sg.from_pretrained("some/model", token="mine").to(DEVICE)
    assert_close(logits(model, ids), logits(saved.twin, ids))


LLAMA4 = {"model_type": "llama4_text", "architectures": None, "num_hidden_layers": 1}
only_layer_0 = partial(INT4_GROUP, targets=[r"re:.*layers\.0\.mlp\.experts\.2"])


@pytest.mark.parametrize(
    ("config", "indexed", "cause"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, False, "quant_method is 'hqq'"),
        ({"quantization_config": GPTQ | {"bits": 3}}, False, "bits is 3"),
        ({"quantization_config": GPTQ | {"bits": 8}}, False, "is GPTQ INT8"),
        ({"quantization_config": GPTQ | {"desc_act": True}}, False, "shuffles the groups"),
        ({"quantization_config": ct(INT4_GROUP(), only_layer_0(num_bits=8))}, True, "2.* INT8"),
        ({"quantization_config": ct(INT4_GROUP(actorder="group"))}, False, "shuffles the groups"),
        ({"model_type": "new"}, False, "no language model of model_type 'new'"),
        (LLAMA4, False, "Llama4TextExperts, without Transformers' expert back ends"),
    ],
)
def test_refusals_come_before_any_weight_is_downloaded(int4, config, indexed, cause, tmp_path, hub):
    shutil.copytree(changed(int4, config=config).save(), tmp_path / "hub")
    if indexed:
        index = {"weight_map": dict.fromkeys(int4.tensors, "model.safetensors")}
        (tmp_path / "hub/model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match=cause):
        sg.from_pretrained("some/model", token="mine")
    assert not any(hub.glob("*.safetensors"))


def test_a_plain_checkpoint_loads_on_the_back_end(tmp_path):
    (base := moe_models.build("mixtral")).save_pretrained(tmp_path)
    model, ids = sg.from_pretrained(tmp_path, device_map=DEVICE), tokens(3)
    assert list(sg.transformers_layers(model).values()) == ["fused silu"] * 2
    assert_close(logits(model, ids), logits(base, ids))


def test_a_model_that_has_nothing_for_the_back_end_says_so(tmp_path):
    adapters.build().save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="runs no layer of this LlamaForCausalLM: it has no"):
        sg.from_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="runs no layer .* the experts run on 'eager'"):
        assert sg.transformers_layers(moe_models.build()) == {}


def test_a_model_that_transformers_has_dequantised_says_so(tmp_path):
    sg.register_transformers()
    model = tf.AutoModelForCausalLM.from_pretrained(
        made(tmp_path, "gpt-oss").save(),
        experts_implementation="segment_gemm",
        quantization_config=tf.Mxfp4Config(dequantize=True),
    )
    with pytest.warns(UserWarning, match="Transformers holds its experts dequantised"):
        report = sg.transformers_layers(model)
    assert report == {EXPERTS: "fused gpt_oss, dequantised by Transformers"}

    model = moe_models.on_ours(moe_models.build())
    model.config.quantization_config = CASES["ct int4"].settings
    with pytest.warns(UserWarning, match="from_pretrained keeps them packed"):
        logits(model, tokens(1))


def test_the_benchmark_checks_and_times_both_models(tmp_path):
    main, path = importlib.import_module("packed_model").main, tmp_path / "figures.json"
    assert main(["--tiny", "--json", str(path)]) == 0
    results = json.loads(path.read_text())
    assert results["generate 16: mxfp4"] > 0 and results["generate 1: bf16 on grouped_mm"] > 0
