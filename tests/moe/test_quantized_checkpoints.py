"""A quantised checkpoint loads as the matrices that it states, or is refused by name."""

import copy
import json
import pickle
import re
import shutil
from functools import partial
from itertools import accumulate
from unittest import mock

import pytest
import quantized_files as files
import torch
from quantized_files import AWQ, CASES, FP8_BLOCKS, FP8_GROUP, GPTQ, INT4_GROUP, Checkpoint, ct
from safetensors.torch import load_file, save_file
from support import DEVICE, FACTS, GPU, assert_rows, captured, ints, randn

from segment_gemm.moe import ExpertLora, MoE

FP32 = torch.float32
each_kind = pytest.mark.parametrize("name", ["awq", "gpt-oss", "fp8 blocks"])


@pytest.fixture(autouse=True)
def _inference(request):
    name = getattr(request.node, "callspec", None) and request.node.callspec.params.get("name")
    if "fp8" in str(name) and GPU and FACTS.capability < 89:
        pytest.skip("this GPU has no FP8")
    with torch.no_grad():
        yield


def loaded(checkpoint, folder, **options):
    return MoE.from_pretrained(checkpoint.save(folder), 1, **options)


def twin_of(checkpoint, folder):
    return MoE.from_pretrained(checkpoint.save_twin(folder / "twin"), 1)


def rows_for(layer, dtype=FP32, count=9):
    return randn(count, layer.w2.shape[1], dtype=dtype)


def matrices(layer):
    shared = layer.shared_expert
    for weights in (layer.w13, layer.w2, *((shared.w13, shared.w2) if shared else ())):
        if hasattr(weights, "dequantize") and not isinstance(weights, torch.Tensor):
            yield weights.dequantize().squeeze(0)
        else:
            yield getattr(weights, "weight", weights)


def assert_close(got, want, name):
    """The rows of an FP8 layer are quantised too."""
    if "fp8" in name:
        assert ((got - want).norm(dim=1) < 0.1 * want.norm(dim=1)).all()
    else:
        assert_rows(got, want, roundings=4)


def assert_is_twin(layer, twin, name=""):
    for got, want in zip(matrices(layer), matrices(twin), strict=True):
        torch.testing.assert_close(got, want, rtol=3e-7, atol=0)
    x = rows_for(layer)
    assert_close(layer(x), twin(x), name)


@pytest.mark.parametrize("name", CASES)
def test_each_format_stays_quantised_and_means_its_matrices(name, tmp_path, monkeypatch):
    monkeypatch.setattr("segment_gemm.weights.matrix.MIN_RUN", 2048)
    layer = loaded(checkpoint := Checkpoint(name), tmp_path)
    for owner in filter(None, (layer, layer.shared_expert)):
        assert owner.w2.encoding.startswith(CASES[name].encoding)
    assert_is_twin(layer, twin_of(checkpoint, tmp_path), name)


@each_kind
def test_loading_holds_less_than_one_expert_more(name, tmp_path):
    """The profiler sees every allocation, and counts a mapping of the file as one of its size."""
    folder = Checkpoint(name, experts=2, hidden=1024, inner=1024).save(tmp_path)
    with (
        mock.patch("segment_gemm.weights.matrix.MIN_RUN", 1),
        torch.profiler.profile(profile_memory=True) as profile,
    ):
        layer = MoE.from_pretrained(folder, 1, device="cpu")
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
    mapping = (folder / "model.safetensors").stat().st_size
    peak = max(accumulate(change for change in changes if abs(change) != mapping))
    expert = sum(each.nbytes for own in (layer.w13, layer.w2) for each in own.buffers()) / 2
    assert 0 < peak - sum(each.nbytes for each in layer.state_dict().values()) < expert


def test_fp8_blocks_stay_blocks_and_symmetric_files_hold_no_zero_points(tmp_path):
    assert loaded(Checkpoint("fp8 blocks"), tmp_path).w13.encoding == "fp8-128x128"
    assert loaded(Checkpoint("ct fp8 blocks"), tmp_path).w13.encoding == "fp8-1x128"
    assert loaded(Checkpoint("gptq sym"), tmp_path).w13.encoding == "int4-g128-fp16"


def test_settings_are_found_where_libraries_put_them(tmp_path):
    checkpoint = Checkpoint("modelopt nvfp4")
    twin, settings = twin_of(checkpoint, tmp_path), checkpoint.config.pop("quantization_config")
    base = checkpoint.config
    for config in (
        base | {"compression_config": settings},
        {"model_type": "vision", "text_config": base | {"quantization_config": settings}},
        {"model_type": "vision", "text_config": base, "quantization_config": settings},
    ):
        checkpoint.config = config
        folder = checkpoint.save(tmp_path, f"language_model.{files.BLOCK}")
        assert_is_twin(MoE.from_pretrained(folder, 1), twin)
    checkpoint.config = base
    with pytest.raises(ValueError, match=r"dtype U8, but there is no quantization_config"):
        loaded(checkpoint, tmp_path)
    older = {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(older))
    assert_is_twin(MoE.from_pretrained(tmp_path, 1), twin)


def test_a_hub_id_fetches_modelopts_own_file(tmp_path, monkeypatch):
    checkpoint = Checkpoint("modelopt nvfp4")
    settings = {"quantization": checkpoint.config.pop("quantization_config")}
    hub = checkpoint.save(tmp_path / "hub")
    (hub / "hf_quant_config.json").write_text(json.dumps(settings))
    (cache := tmp_path / "c0ffee").mkdir()

    def download(repo, revision, allow_patterns, **_):
        for path in hub.iterdir():
            if path.name in allow_patterns:
                shutil.copy(path, cache)
        return str(cache)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert_is_twin(MoE.from_pretrained("some/model", 1), twin_of(checkpoint, tmp_path))


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_the_dtype_is_the_configurations_and_fp16_scales_are_kept(key, tmp_path):
    checkpoint = Checkpoint("gptq")
    twin = twin_of(checkpoint, tmp_path)
    checkpoint.config |= {"dtype": None, key: "bfloat16"}
    layer = loaded(checkpoint, tmp_path)
    assert layer(rows_for(layer, torch.bfloat16)).dtype == torch.bfloat16
    assert torch.equal(layer.w2.dequantize(), twin.w2)
    with pytest.raises(TypeError, match=r"it should be torch\.bfloat16"):
        layer(rows_for(layer))
    assert_is_twin(loaded(checkpoint, tmp_path, dtype=FP32), twin)


gptq_64 = partial(files.gptq, group=64, symmetric=True)
fp8_rows = partial(files.fp8, height=1, group=None)
MIXED = {
    f"model.language_model.layers.1.mlp.{name}": {"quant_algo": algorithm}
    for name, algorithm in [("experts", "W4A16_NVFP4"), ("shared_expert", "MXFP8")]
}
QUARK_FP8 = CASES["quark fp8"].settings["global_quant_config"]
ATTENTION = INT4_GROUP(targets=["re:.*self_attn"], num_bits=8)


@pytest.mark.parametrize(
    ("name", "packers", "settings", "quantised"),
    [
        ("ct int4", {"shared_expert.": files.plain}, {}, (True, False)),
        ("ct int4", {"_proj": files.plain}, {}, (False, False)),
        ("ct int4", {"shared_expert.down": files.plain}, {}, (True, False)),
        ("ct int4", {".experts.": files.plain}, {}, (False, True)),
        ("gptq", {".gate.": files.gptq}, {}, (True, True)),
        (
            "gptq",
            {".gate.": files.int8, "shared_expert": files.int8},
            {"dynamic": {r"+:.*\.(gate$|shared_expert)": {"bits": 8}}},
            (True, False),
        ),
        (
            "autoround zeros",
            {".gate.": partial(files.autoround, less=0)},
            {"extra_config": {r"layers\.0\.": {"bits": 2}, "lm_head": {"bits": 16}}},
            (True, True),
        ),
        (
            "autoround",
            {"shared_expert.": files.int8},
            {"extra_config": {r"shared_expert\.": {"bits": 8, "sym": False, "act_bits": 16}}},
            (True, False),
        ),
        (
            "ct int4",
            {"shared_expert.": partial(files.int8, library="ct")},
            ct(INT4_GROUP(), INT4_GROUP(targets=["re:.*shared"], num_bits=8, symmetric=False)),
            (True, False),
        ),
        (
            "modelopt nvfp4",
            {"shared_expert.": partial(files.fp8, height=1, group=32, dtype=torch.float8_e8m0fnu)},
            files.modelopt("MIXED_PRECISION", quantized_layers=MIXED),
            (True, False),
        ),
        (
            "quark mxfp4",
            {"shared_expert.": fp8_rows},
            {"layer_quant_config": {"*shared_expert.*": QUARK_FP8}},
            (True, True),
        ),
        (
            "gptq",
            {"down_proj": gptq_64},
            {"dynamic": {"-:.*attn": {}, r"+:.*\.down_proj": {"group_size": 64, "sym": True}}},
            (True, True),
        ),
        (
            "ct int4",
            {"shared_expert.": fp8_rows},
            ct(ATTENTION, INT4_GROUP(), FP8_GROUP(targets=["re:.*shared"], strategy="channel")),
            (True, True),
        ),
        (
            "ct int4",
            {"_proj": files.ct_int4},
            ct(
                INT4_GROUP(targets=[f"{files.BLOCK}experts", f"{files.BLOCK}shared_expert"]),
                INT4_GROUP(targets=["Linear", "re:.*_proj"], num_bits=8),
                sparsity_config={"format": "dense"},
                transform_config={
                    "config_groups": {"R1": {"apply": [{"location": "weight_input"}]}}
                },
            ),
            (True, True),
        ),
    ],
)
def test_each_matrix_has_its_own_settings(name, packers, settings, quantised, tmp_path):
    checkpoint = Checkpoint(name, packers, experts=8)
    checkpoint.config["quantization_config"] = CASES[name].settings | settings
    layer = loaded(checkpoint, tmp_path, device="cpu").to(DEVICE)
    assert tuple(hasattr(own.w2, "encoding") for own in (layer, layer.shared_expert)) == quantised
    assert_is_twin(layer, twin_of(checkpoint, tmp_path), "fp8" * (fp8_rows in packers.values()))


@pytest.mark.parametrize(
    ("name", "transposed", "joint", "inner"),
    [
        ("fp8 blocks", True, "_", 256),
        ("fp8 blocks", False, "_", 128),
        ("ct fp8 rows", True, ".", 96),
        ("modelopt fp8 rows", False, "_", 48),
        ("ct int4", False, ".", 96),
        ("quark mxfp4", True, "_", 96),
    ],
)
def test_experts_that_are_stacked(name, transposed, joint, inner, tmp_path):
    checkpoint = Checkpoint(name, inner=inner)
    checkpoint.tensors = files.stacked(checkpoint.tensors, transposed, joint)
    assert_is_twin(loaded(checkpoint, tmp_path), twin_of(checkpoint, tmp_path), name)


AS_COMPRESSED = files.AUTOROUND | {"packing_format": "auto_round:llm_compressor"}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("awq", files.AUTOROUND | {"packing_format": "auto_round:auto_awq", "sym": True}),
        ("ct mxfp4", AS_COMPRESSED | {"data_type": "mx_fp"}),
        ("ct nvfp4", AS_COMPRESSED | {"data_type": "nv_fp4_with_static_gs", "group_size": 16}),
        ("modelopt fp8", files.quark("fp8_e4m3", "per_tensor", symmetric=True)),
        ("ct fp8 blocks", files.quark("fp8_e4m3", "per_block", block_size=[128, 128])),
    ],
)
def test_a_library_that_saves_anothers_layout(name, settings, tmp_path):
    checkpoint = Checkpoint(name)
    checkpoint.config["quantization_config"] = settings
    assert_is_twin(loaded(checkpoint, tmp_path), twin_of(checkpoint, tmp_path), name)


@pytest.mark.parametrize("shape", [(), (3,), (3, 1, 1)])
def test_a_stack_may_have_one_scale_for_each_expert_or_for_all(shape, tmp_path):
    checkpoint = Checkpoint("ct fp8 rows")
    checkpoint.config["quantization_config"] = files.modelopt("FP8")
    tensors = {k: v for k, v in files.stacked(checkpoint.tensors).items() if "shared" not in k}
    scales = torch.rand(shape) + 0.5
    tensors |= {f"experts.{name}_proj_scale": scales.clone() for name in ("gate_up", "down")}
    checkpoint.tensors, checkpoint.config["model_type"] = tensors, "qwen3_moe"
    want = tensors["experts.down_proj"].float() * scales.view(-1, 1, 1)
    assert torch.equal(loaded(checkpoint, tmp_path, device="cpu").w2.dequantize(), want)


def test_experts_that_are_numbered_after_their_projection(tmp_path):
    checkpoint, usual = Checkpoint("modelopt nvfp4"), re.compile(r"^experts\.(\d+)\.(\w+)")
    checkpoint.tensors = {usual.sub(r"experts.\2.\1", k): v for k, v in checkpoint.tensors.items()}
    assert_is_twin(loaded(checkpoint, tmp_path), twin_of(checkpoint, tmp_path))


@pytest.mark.parametrize(
    ("name", "packer", "settings"),
    [
        ("gptq", files.int8, GPTQ | {"bits": 8}),
        ("ct int4", partial(files.int8, library="ct"), ct(INT4_GROUP(num_bits=8, symmetric=False))),
        ("modelopt fp8", partial(files.fp8, height=1, group=32), files.modelopt("MXFP8")),
    ],
)
def test_routed_experts_are_never_dequantised(name, packer, settings, tmp_path):
    checkpoint = Checkpoint(name, {"_proj": packer})
    checkpoint.config["quantization_config"] = settings
    with pytest.raises(ValueError, match=r"experts\.0\.gate_proj is .*(INT8|of 32).* the kernels"):
        loaded(checkpoint, tmp_path)


ROTATED = {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("gptq", GPTQ | {"quant_method": "qqq"}, "quant_method is 'qqq'"),
        ("gptq", GPTQ | {"bits": 3}, "bits is 3"),
        ("autoround", files.AUTOROUND | {"packing_format": "gguf"}, "packing_format is 'gguf'"),
        ("autoround", files.AUTOROUND | {"data_type": "int_sym_dq"}, "data_type is 'int_sym_dq'"),
        ("autoround", files.AUTOROUND | {"rotation_config": {"size": 32}}, "rotation_config is"),
        ("quark mxfp4", files.quark("uint4", "per_group"), "qscheme is 'uint4 per_group'"),
        ("quark mxfp4", files.quark("fp4", "per_group", scale_format="e4m3"), "format is 'e4m3'"),
        ("quark fp8", files.quark("fp8_e4m3", "per_channel", ch_axis=1), "ch_axis is 1"),
        ("quark fp8", {"quant_method": "quark", "algo_config": [{"name": "rotation"}]}, "rotation"),
        ("modelopt nvfp4", files.modelopt("MIXED_PRECISION"), "quantized_layers has no entry"),
        ("gptq", GPTQ | {"dynamic": {r".*\.1\.up": {"bits": 2}}}, r"1\.up_proj: .*bits is 2"),
        ("gptq", GPTQ | {"dynamic": {"(": {}}}, r"dynamic has the key '\('"),
        ("gptq", GPTQ | {"dynamic": ["all"]}, "dynamic is .*an object"),
        ("gptq", GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("gptq", GPTQ | {"format": "gptq_p"}, "format is 'gptq_p'"),
        ("gptq", GPTQ | {"format": "gptq", "checkpoint_format": "gptq_v2"}, "different layouts"),
        ("gptq", GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq", GPTQ | {"sym": True}, "zero points other than 8"),
        ("gptq", GPTQ | {"group_size": 16}, "group_size is 16"),
        ("gptq", AWQ, r"qweight has shape .* of AWQ|scales has shape"),
        ("awq", AWQ | {"version": "GEMV_FAST"}, "version is 'GEMV_FAST'"),
        ("awq", AWQ | {"group_size": 64}, r"shape \(3, 160\); .* groups of 64 .* \(2, 160\)"),
        ("ct int4", ct(INT4_GROUP(num_bits=2)), "num_bits is 2"),
        ("ct int4", ct(INT4_GROUP(symmetric=False)), r"has no .*weight_zero_point"),
        ("ct int4", ct(INT4_GROUP(actorder="group")), r"has no .*weight_g_idx"),
        ("ct int4", ct(INT4_GROUP() | {"format": "marlin-24"}), "format is 'marlin-24'"),
        ("ct int4", ct(INT4_GROUP(), transform_config=ROTATED), "rotates at run time"),
        ("ct int4", ct(INT4_GROUP(), sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        ("ct int4", ct(ATTENTION, INT4_GROUP(targets=["lm_head"])), "no target that matches"),
        ("ct int4 zeros", ct(INT4_GROUP(group_size=64)), r"no place for .*weight_zero_point"),
        ("ct fp8 rows", ct(FP8_GROUP(strategy="tensor")), r"one scale it should be \(\)"),
        ("fp8 blocks", FP8_BLOCKS | {"weight_block_size": [64, 64]}, r"size is \[64, 64\]"),
        ("fp8 blocks", FP8_BLOCKS | {"expert_dtype": "fp4"}, "expert_dtype is 'fp4'"),
        ("modelopt nvfp4", FP8_BLOCKS, "has dtype U8; for FP8"),
        ("modelopt nvfp4", {"quant_algo": "W4A8_AWQ"}, "quant_algo is 'W4A8_AWQ'"),
        ("gpt-oss", "mxfp4", "quantization_config is 'mxfp4'"),
    ],
)
def test_other_settings_are_refused_by_name(name, settings, cause, tmp_path):
    checkpoint = Checkpoint(name)
    checkpoint.config["quantization_config"] = settings
    with pytest.raises(ValueError, match=cause):
        loaded(checkpoint, tmp_path)


@pytest.mark.parametrize(
    ("name", "suffix", "value", "cause"),
    [
        ("gptq", "g_idx", (torch.arange(96) % 3).int(), "shuffles the groups"),
        ("gptq", "bias", torch.ones(64), "bias, which is not all zeros"),
        ("ct int4", "weight_shape", torch.tensor([160, 90]), r"holds \[160, 90\]"),
        ("ct int4", "weight", torch.ones(160, 96), r"no place for .*up_proj\.weight "),
        ("modelopt nvfp4", "pre_quant_scale", torch.ones(96), "no place for .*pre_quant_scale"),
        ("fp8 blocks", "weight_scale", torch.ones(2, 2), "no place for .*weight_scale"),
    ],
)
def test_tensors_that_change_the_meaning_are_refused(name, suffix, value, cause, tmp_path):
    checkpoint = Checkpoint(name)
    checkpoint.tensors[f"experts.2.up_proj.{suffix}"] = value
    with pytest.raises(ValueError, match=cause):
        loaded(checkpoint, tmp_path)


@pytest.mark.parametrize("name", ["ct int4 zeros", "gptq", "ct nvfp4", "gpt-oss", "fp8 blocks"])
def test_any_tensor_that_is_missing_or_misshapen_is_refused(name, tmp_path):
    checkpoint = Checkpoint(name)
    good = checkpoint.tensors
    for key in good:
        if key.startswith(("experts.0.", "experts.d", "experts.g", "shared_expert.down")):
            if key.endswith((".bias", "input_global_scale")):
                continue
            wrong = torch.cat([good[key], good[key]])
            for changes in ({}, {key: wrong}, {key: wrong[None]}, {key: wrong[:0]}):
                checkpoint.tensors = {k: v for k, v in good.items() if k != key} | changes
                with pytest.raises(ValueError, match=r"has no |has shape|it should be"):
                    loaded(checkpoint, tmp_path)


@pytest.mark.parametrize("plain", ["experts.1.", "experts.0.", "down_proj", "experts.2.up"])
def test_experts_that_differ_in_format_are_refused(plain, tmp_path):
    with pytest.raises(ValueError, match=r"is not quantised.* all have one format"):
        loaded(Checkpoint("ct int4", {plain: files.plain}), tmp_path)


@each_kind
def test_copies_and_saved_states_are_the_same_layer(name, tmp_path):
    layer = loaded(Checkpoint(name), tmp_path)
    save_file(layer.state_dict(), tmp_path / "state")
    state = {key: value.clone() for key, value in load_file(tmp_path / "state").items()}  # aligned
    filled, assigned = (MoE.from_pretrained(tmp_path, 1, device="meta") for _ in range(2))
    filled.to_empty(device=DEVICE).load_state_dict(state)
    assigned.load_state_dict(state, assign=True)
    x = rows_for(layer)
    for other in (filled, assigned, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(other.to("cpu").to(DEVICE)(x), layer(x))
        other.load_state_dict(state)


@pytest.mark.parametrize(("name", "other"), [("awq", "ct int4"), ("fp8 e8m0", "ct fp8 rows")])
def test_a_state_of_another_encoding_changes_nothing(name, other, tmp_path):
    layer = loaded(Checkpoint(name), tmp_path)
    before, state = (
        copy.deepcopy(layer.state_dict()),
        loaded(Checkpoint(other), tmp_path).state_dict(),
    )
    state["router.weight"] += 1
    with pytest.raises(ValueError, match=r"w(13|2)\..*it should be"):
        layer.load_state_dict(state)
    assert all(torch.equal(value, before[key]) for key, value in layer.state_dict().items())
    with pytest.raises(ValueError, match="only plain ones"):
        layer.reset_parameters()


@each_kind
def test_casts_change_the_rows_dtype_and_no_weight(name, tmp_path):
    layer = loaded(Checkpoint(name), tmp_path)
    before = list(matrices(layer))
    for dtype in (torch.float16, torch.bfloat16, FP32):
        assert layer.to(dtype)(rows_for(layer, dtype)).dtype == dtype
        assert all(map(torch.equal, matrices(layer), before))


@each_kind
def test_adapters_and_whole_graphs(name, tmp_path):
    torch._dynamo.reset()
    layer, twin = loaded(checkpoint := Checkpoint(name), tmp_path), twin_of(checkpoint, tmp_path)
    experts, hidden, inner = layer.w2.shape
    shapes = (4, hidden), (2 * inner, 4), (4, inner), (hidden, 4)
    factors = [randn(2, experts, *shape, dtype=FP32, scale=shape[1] ** -0.5) for shape in shapes]
    lora, x = ExpertLora(ints([0, 1, -1] * 5), *factors), rows_for(layer)
    assert (twin(x, lora=lora) - twin(x)).abs().max() > 0.5
    assert_close(layer(x, lora=lora), twin(x, lora=lora), name)
    backend = "inductor" if GPU else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (x, x[:5].clone()):
            assert_rows(compiled(rows, lora=lora), layer(rows, lora=lora))


@pytest.mark.gpu
@each_kind
def test_a_graph_replays_new_tokens(name, tmp_path):
    layer = loaded(Checkpoint(name), tmp_path, dtype=torch.bfloat16)
    x = rows_for(layer, torch.bfloat16)
    graph, y = captured(lambda: layer(x))
    x.normal_()
    graph.replay()
    assert torch.equal(y, layer(x))
