"""Adapters from other trainers, from related models and from edited configs."""

import copy

import pytest
import torch
import transformers as tf
from adapters import assert_served, build, logits, serving, state, tokens, tuned
from support import DEVICE
from torch import nn

import segment_gemm as sg

PREFIX = "base_model.model."
CONFIG = {"r": 4, "lora_alpha": 12}


def assert_loads_as(oracle, base, weights, config=CONFIG):
    model, pool = serving(base, {}, targets="all")
    pool.load("a", weights, config=config)
    with pool.use(["a", None]):
        got = logits(model, ids := tokens(2))
    assert_served(got, base, [oracle, None], ids)


def respelled(oracle, old, new):
    assert any(old in key for key in state(oracle))
    return {key.replace(old, new, 1): value for key, value in state(oracle).items()}


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    return (base := build()), tuned(base, target_modules=["q_proj", "lm_head"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (PREFIX, f"_orig_mod.{PREFIX}"),
        (PREFIX, f"module._orig_mod.{PREFIX}"),
        (PREFIX, f"{PREFIX}module."),
        (PREFIX, "module."),
        (PREFIX, PREFIX * 2),
        (PREFIX, f"_fsdp_wrapped_module.{PREFIX}_orig_mod."),
        (".self_attn", "._fsdp_wrapped_module._checkpoint_wrapped_module.self_attn"),
        (".weight", ".default._fsdp_wrapped_module.weight"),
        ("model.layers", "model.language_model.layers"),
        (PREFIX, f"{PREFIX}language_model."),
        (PREFIX, f"{PREFIX}thinker."),
        ("lm_head", "model.unembed_tokens"),
        (".self_attn", ".attn"),
    ],
)
def test_keys_through_wrappers_and_from_a_multimodal_model(llama, old, new):
    base, oracle = llama
    assert_loads_as(oracle, base, respelled(oracle, old, new))


def test_a_pattern_that_was_saved_through_a_wrapper_still_matches():
    path = "model.layers.0.self_attn.q_proj"
    oracle = tuned(base := build(), alpha_pattern={path: 50})
    config = CONFIG | {"alpha_pattern": {f"_orig_mod.{path}": 50}}
    assert_loads_as(oracle, base, respelled(oracle, PREFIX, f"{PREFIX}_orig_mod."), config)


def test_a_text_adapter_reaches_the_text_model_and_not_the_tower():
    oracle = tuned(base := build("llava"), target_modules=".*language_model.*q_proj|lm_head")
    assert_loads_as(oracle, base, respelled(oracle, ".language_model", ""))


def test_a_path_that_could_be_either_tower_is_refused():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 1, "vocab_size": 8, "image_size": 4, "patch_size": 4}
    pool = sg.lora.attach(tf.CLIPModel(tf.CLIPConfig(text_config=sizes, vision_config=sizes)))
    weights = {f"encoder.layers.0.mlp.fc1.lora_{side}.weight": torch.ones(8, 8) for side in "AB"}
    with pytest.raises(ValueError, match="CLIPModel lacks"):
        pool.load("a", weights, config={"lora_alpha": 8})


def test_factors_for_a_missing_module_are_left_out_only_if_their_delta_is_zero(llama):
    base, oracle = llama
    path = f"{PREFIX}model.layers.1.self_attn.gone"
    a, b = f"{path}.lora_A.weight", f"{path}.lora_B.weight"
    untrained = {a: torch.ones(4, 32), b: torch.zeros(32, 4)}
    assert_loads_as(oracle, base, state(oracle) | untrained)
    _, pool = serving(base, {}, targets="all")
    for more in (
        {b: torch.eye(32, 4)},
        {f"{path}.lora_B.bias": torch.ones(32)},
        {f"{path}.lora_magnitude_vector": torch.ones(32)},
    ):
        with pytest.raises(ValueError, match="gone', which this LlamaForCausalLM lacks"):
            pool.load("a", state(oracle) | untrained | more, config=CONFIG)
    with pytest.raises(ValueError, match="lacks"):
        pool.load("a", untrained, config=CONFIG)


@pytest.mark.parametrize(
    "edits",
    [
        {"peft_type": "lora", "lora_alpha": "12", "r": "4", "init_lora_weights": "True"},
        {"peft_type": "PeftType.LORA", "lora_alpha": " 12.0", "r": 4.0, "use_dora": "false"},
        {"lora_alpha": 1, "alpha_pattern": {"q_proj|lm_head": "6"}, "use_rslora": "true"},
        {"unsloth_training_method": "qlora", "unsloth_load_in_4bit": True, "_comment": "rank 4"},
        {"lorap_lr_ratio": 16, "lora_dtype": "bf16", "use_gradient_checkpointing": True},
    ],
)
def test_edited_and_annotated_configs(llama, edits):
    base, oracle = llama
    assert_loads_as(oracle, base, state(oracle), CONFIG | edits)


FUSED = {
    "self_attn.qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "mlp.gate_up_proj": ("gate_proj", "up_proj"),
}


@pytest.fixture(scope="module")
def twins():
    """One model, with its projections apart and with them fused."""
    torch.manual_seed(0)
    apart = build(attention_bias=False, rms_norm_eps=1e-5)
    weights = apart.state_dict()
    for layer in range(2):
        for name, parts in FUSED.items():
            above = f"model.layers.{layer}.{name.partition('.')[0]}"
            joined = torch.cat([weights.pop(f"{above}.{part}.weight") for part in parts])
            weights[f"model.layers.{layer}.{name}.weight"] = joined
    (fused := build("phi3", num_key_value_heads=1)).load_state_dict(weights)
    return apart, fused


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "use_rslora": True},
        {"target_modules": ["k_proj", "up_proj"]},
        {"rank_pattern": {"v_proj": 7}, "alpha_pattern": {"q_proj": -5}},
        {"target_modules": ["q_proj", "v_proj", "gate_proj"], "use_dora": True},
        {"lora_bias": True},
    ],
)
def test_separate_projections_on_a_model_that_fuses_them(twins, options):
    apart, fused = twins
    oracle = tuned(apart, **options)
    assert_loads_as(oracle, fused, state(oracle), oracle.peft_config["default"])


def test_fused_projections_that_do_not_fit(twins):
    apart, fused = twins
    with pytest.raises(ValueError, match=r"fuses add up.*max_rank=8"):
        serving(fused, {"a": tuned(apart)}, max_rank=4)
    with pytest.raises(ValueError, match=r"\(32, 4\); it should be \(16, 4\)"):
        serving(fused, {"a": tuned(build(num_key_value_heads=2))})


@torch.no_grad()
@pytest.mark.parametrize("parts", ["qkv", "v"])
def test_tinkers_separate_projections_of_linear_attention(parts):
    sizes = {"linear_key_head_dim": 8, "linear_num_key_heads": 2, "linear_value_head_dim": 8}
    sizes |= {"linear_num_value_heads": 4, "hidden_size": 8}
    config = tf.AutoConfig.for_model("qwen3_5_text", **sizes)
    model = tf.models.qwen3_5.modeling_qwen3_5.Qwen3_5GatedDeltaNet(config, 0).to(DEVICE)
    merged, weights = copy.deepcopy(model), {}
    for name, rows in zip("qkv", merged.in_proj_qkv.weight.split([16, 16, 32]), strict=True):
        if name in parts:
            a, b = torch.randn(4, 8), torch.randn(len(rows), 4) / 10
            weights |= {f"in_proj_{name}.lora_A.weight": a, f"in_proj_{name}.lora_B.weight": b}
            rows += 3 * (b @ a).to(DEVICE)
    pool, x = sg.lora.attach(model), torch.randn(1, 5, 8, device=DEVICE)
    pool.load("a", weights, config=CONFIG)
    with pool.use(["a"]):
        torch.testing.assert_close(model(x), merged(x), atol=1e-3, rtol=0)


def holding(kind, name, outputs):
    module = type(kind, (nn.Module,), {"forward": lambda self, x: getattr(self, name)(x)})()
    module.add_module(name, nn.Linear(8, outputs, device=DEVICE))
    return module


@pytest.mark.parametrize(
    ("kind", "name", "part", "rows"),
    [
        ("Attention", "qkv_proj", "q_proj", slice(0, 8)),
        ("Attention", "Wqkv", "k_proj", slice(8, 12)),
        ("Attention", "qkv_proj", "v_proj", slice(12, 16)),
        ("Phi4MultimodalAudioMLP", "gate_up_proj", "gate_proj", slice(8, 16)),
    ],
)
@torch.no_grad()
def test_a_fused_layer_with_no_config(kind, name, part, rows):
    merged, x = copy.deepcopy(model := holding(kind, name, 16)), torch.randn(1, 8, device=DEVICE)
    a, b = torch.randn(4, 8), torch.randn(rows.stop - rows.start, 4) / 10
    getattr(merged, name).weight[rows] += 3 * (b @ a).to(DEVICE)
    pool = sg.lora.attach(model)
    pool.load("a", {f"{part}.lora_A.weight": a, f"{part}.lora_B.weight": b}, config=CONFIG)
    with pool.use(["a"]):
        torch.testing.assert_close(model(x), merged(x), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("kind", "name"), [("CodeGenAttention", "qkv_proj"), ("Attention", "query_key_value")]
)
def test_interleaved_projections_are_refused(kind, name):
    weights = {"q_proj.lora_A.weight": torch.ones(4, 8), "q_proj.lora_B.weight": torch.ones(8, 4)}
    with pytest.raises(ValueError, match="not known to keep them one after another"):
        sg.lora.attach(holding(kind, name, 24)).load("a", weights, config=CONFIG)
