"""A checkpoint loads as the block that saved it, or is refused with what `MoE` cannot do."""

import copy
import json

import pytest
import test_moe_layer
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import DEVICE, assert_rows, randn

from segment_gemm.moe import MoE
from segment_gemm.moe.loading import families

SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
SIZES |= {"num_experts_per_tok": 2, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
ROUTING = {"top_k": 2, "scoring": "softmax", "renormalize": True, "routed_scale": 1.0}
ROUTING |= {"num_groups": 1, "activation": "silu"}
QWEN = {"num_experts": 6, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 40}
GROUPED = {"n_routed_experts": 12, "moe_intermediate_size": 24, "n_shared_experts": 1}
GROUPED |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "first_k_dense_replace": 0}
LATENT = GROUPED | {"q_lora_rank": 8, "kv_lora_rank": 8, "head_dim": None}
LOCAL = {"num_local_experts": 5}
# The first seven families are in test_moe_layer.py, and Kimi K2 has no class of its own.
MODELS = {
    "deepseek_v32": LATENT,
    "dots1": GROUPED | {"norm_topk_prob": False},
    "ernie4_5_moe": {"moe_num_experts": 6, "moe_k": 3, "moe_intermediate_size": 24},
    "glm4_moe": GROUPED,
    "glm4_moe_lite": LATENT,
    "glm4v_moe_text": GROUPED,
    "glm5_next_text": LATENT
    | {"swiglu_limit": 0.5, "mlp_layer_types": ["sparse"] * 2, "linear_num_heads": 2}
    | {"linear_head_dim": 8, "first_k_dense_replace": None},
    "glm_moe_dsa": LATENT,
    "granitemoe": LOCAL,
    "granitemoe_swa": LOCAL,
    "granitemoehybrid": LOCAL | {"layer_types": ["attention"] * 2, "mamba_n_heads": 2},
    "granitemoeshared": LOCAL | {"shared_intermediate_size": 8},
    "kimi_linear": {"num_experts": 8, "moe_intermediate_size": 24, "num_expert_group": 2},
    "llama4_text": LOCAL | {"intermediate_size_mlp": 16},
    "mimo_v2_flash": GROUPED,
    "minimax": LOCAL,
    "minimax_m2": LOCAL,
    "nemotron_h": GROUPED
    | {"layers_block_type": ["attention", "moe"], "num_hidden_layers": None}
    | {"moe_shared_expert_intermediate_size": 40, "moe_intermediate_size": 32},
    "qwen3_5_moe_text": QWEN,
    "qwen3_next": QWEN | {"norm_topk_prob": False},
    "qwen3_vl_moe_text": QWEN,
    "qwen4_moe_text": QWEN,
}
TEXT_MODELS = {"glm4v_moe_text": "Glm4vMoeTextModel", "qwen3_vl_moe_text": "Qwen3VLMoeTextModel"}
TEXT_MODELS |= {"glm5_next_text": "Glm5NextTextModel"}


def saved_model(family, folder, original=True, **settings):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this Transformers has no {family}")
    settings = {key: value for key, value in (SIZES | settings).items() if value is not None}
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))
    if family in TEXT_MODELS:
        build = getattr(transformers, TEXT_MODELS[family])._from_config
    else:
        build = transformers.AutoModelForCausalLM.from_config
    model = build(config, experts_implementation="eager")
    torch.manual_seed(0)
    for tensor in filter(torch.is_floating_point, model.state_dict().values()):
        tensor.normal_(std=0.2)
    model.save_pretrained(folder, save_original_format=original)
    return model.eval().to(DEVICE)


@torch.no_grad()
def assert_is_block(layer, model):
    blocks = {name: each for name, each in model.named_modules() if hasattr(each, "experts")}
    (block,) = (each for name, each in blocks.items() if ".1." in name)
    x = randn(2, 19, 32, dtype=torch.float32)
    want = block(x)
    assert_rows(layer(x), (want[0] if isinstance(want, tuple) else want).view(x.shape), roundings=4)


def edit_config(folder, change):
    path = folder / "config.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    save_file({key: value.clone() for key, value in change(load_file(path)).items()}, path)


@pytest.mark.parametrize("original", [True, False], ids=["as published", "as in memory"])
@pytest.mark.parametrize("family", MODELS)
def test_a_family_loads_with_no_options(family, original, tmp_path):
    model = saved_model(family, tmp_path, original, **MODELS[family])
    assert_is_block(MoE.from_pretrained(tmp_path, 1), model)


def test_every_family_is_compared_with_its_block():
    tested = {name.removesuffix("_text") for name in [*MODELS, *test_moe_layer.MODELS, "kimi_k2"]}
    assert families.FAMILIES.keys() <= tested | {"minimax_m3_vl"}


def test_minimax_m3_whose_language_model_has_no_model_type(tmp_path):
    sizes = LOCAL | {
        "shared_intermediate_size": 8,
        "swiglu_limit": 0.5,
        "dense_intermediate_size": 8,
    }
    model = saved_model("minimax_m3_vl_text", tmp_path, False, **sizes, routed_scaling_factor=1.5)

    def published(held):
        for key in [key for key in held if "shared_experts.gate_up" in key]:
            for name, half in zip(("gate", "up"), held.pop(key).chunk(2), strict=True):
                held[key.replace("gate_up", name)] = half
        return held

    edit_tensors(tmp_path, published)
    outer, gate = {"model_type": "minimax_m3_vl"}, {"hidden_act": "swigluoai"}
    edit_config(tmp_path, lambda own: own.pop("model_type") and outer | {"text_config": own | gate})
    assert_is_block(MoE.from_pretrained(tmp_path, 1), model)


@pytest.mark.parametrize(
    "nest",
    [
        lambda text: {"model_type": "kimi_k25", "text_config": text | {"model_type": "kimi_k2"}},
        lambda text: {"model_type": "internvl_chat", "llm_config": text},
        lambda text: {"model_type": text.pop("model_type"), "text_config": text},
    ],
)
def test_the_settings_may_be_a_language_models(nest, tmp_path):
    model = saved_model("deepseek_v3", tmp_path, **LATENT)
    edit_config(tmp_path, nest)
    edit_tensors(tmp_path, lambda held: {f"language_model.{k}": v for k, v in held.items()})
    assert_is_block(MoE.from_pretrained(tmp_path, 1), model)


def test_a_layers_number_is_not_that_of_a_prediction_head(tmp_path):
    model = saved_model("qwen3_next", tmp_path, **QWEN)
    head = lambda held: {k.replace("model.", "mtp."): 0 * v for k, v in held.items() if "mlp" in k}  # noqa: E731
    edit_tensors(tmp_path, lambda held: held | head(held))
    assert_is_block(MoE.from_pretrained(tmp_path, 1), model)
    assert not MoE.from_pretrained(tmp_path, "mtp.layers.1.mlp").w13.any()


def test_a_router_that_is_stored_in_fp32_stays_so(tmp_path):
    model = saved_model("minimax_m2", tmp_path, **LOCAL)
    edit_tensors(
        tmp_path, lambda held: {k: v.bfloat16() if "experts" in k else v for k, v in held.items()}
    )
    layer, gate = MoE.from_pretrained(tmp_path, 1), model.model.layers[1].mlp.gate
    assert layer.w2.dtype == torch.bfloat16 and torch.equal(layer.router.weight, gate.weight)
    assert layer(randn(3, 32, dtype=torch.bfloat16)).isfinite().all()


def test_one_group_may_be_asked_for_over_a_familys_groups(tmp_path):
    saved_model("glm4_moe", tmp_path, **GROUPED)
    assert MoE.from_pretrained(tmp_path, 1, **ROUTING).router.rule.num_groups == 1


@torch.no_grad()
def test_route_gives_the_experts_and_weights_of_the_models_router(tmp_path):
    gate = saved_model("glm4_moe", tmp_path, **GROUPED).model.layers[1].mlp.gate
    x = randn(2, 19, 32, dtype=torch.float32)
    got, (_, weights, ids) = MoE.from_pretrained(tmp_path, 1).route(x), gate(x)
    assert got.ids.shape == got.weights.shape == (2, 19, 2)

    def dense(ids, weights):
        return x.new_zeros(38, 12).scatter(1, ids.view(38, 2).long(), weights.view(38, 2))

    assert_rows(dense(*got), dense(ids, weights))


def test_experts_under_unknown_names_are_refused_by_family(tmp_path):
    with_config(tmp_path, model_type="new")
    edit_tensors(tmp_path, lambda held: {k.replace("experts", "ffns"): v for k, v in held.items()})
    with pytest.raises(ValueError, match=r"model_type 'new' .* under names that MoE cannot read"):
        MoE.from_pretrained(tmp_path, 1)


def with_config(folder, **config):
    """A checkpoint whose layers 0 and 1 have two experts, stored apart."""
    shapes = {f"experts.{e}.{name}.weight": (8, 8) for e in (0, 1) for name in ("w1", "w2", "w3")}
    shapes["gate.weight"] = (2, 8)
    tensors = {f"layers.{n}.mlp.{k}": torch.ones(v) for n in (0, 1) for k, v in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("phimoe", {"num_local_experts": 4}, "sparsemixer"),
        ("cohere2_moe", {"num_experts": 4, "num_shared_experts": 1}, "averages"),
    ],
)
def test_a_family_is_refused_whatever_the_options(family, settings, cause, tmp_path):
    saved_model(family, tmp_path, **settings)
    for options in ({}, ROUTING | {"interleaved": False}):
        with pytest.raises(ValueError, match=f"model_type '{family}' .*{cause}"):
            MoE.from_pretrained(tmp_path, 1, **options)


@pytest.mark.parametrize(
    "settings", [{}, {"num_shared_experts": 1, "shared_expert_combination_strategy": "sum"}]
)
@torch.no_grad()
def test_a_family_loads_where_its_settings_allow(settings, tmp_path):
    block = saved_model("cohere2_moe", tmp_path, num_experts=4, **settings).model.layers[1].mlp
    x = randn(1, 19, 32, dtype=torch.float32)
    assert_rows(MoE.from_pretrained(tmp_path, 1, **ROUTING)(x), block(x), roundings=4)


@pytest.mark.parametrize(
    ("nested", "cause"),
    [
        ({"text_config": {"model_type": "gemma4_text"}}, r"'gemma4_text' \(in 'outer'\)"),
        ({"thinker_config": {"text_config": {"model_type": "phimoe"}}}, "'phimoe'"),
        ({"ffn_config": {"moe_normalize_expert_weights": 2}}, "'outer' divides .* is 2"),
    ],
)
def test_a_nested_configuration_is_refused_before_any_tensor_is_sought(nested, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "outer"} | nested))
    with pytest.raises(ValueError, match=cause):
        MoE.from_pretrained(tmp_path, 1)


def test_a_vision_towers_settings_are_not_the_layers(tmp_path):
    vision = {"swiglu_limit": 10.0, "hidden_act": "quick_gelu"}
    MoE.from_pretrained(with_config(tmp_path, model_type="new", vision_config=vision), 1, **ROUTING)


@pytest.mark.parametrize("family", ["mixtral", "new"])
@pytest.mark.parametrize(
    ("key", "harmless", "refused"),
    [
        ("moe_router_logit_softcapping", 0.0, 30.0),
        ("scoring_func", "softmax", "sqrtsoftplus"),
        ("hidden_act", "silu", "mish"),
        ("swiglu_limit", None, 10.0),
        ("swiglu_limits", [7.0, 0], [0, 7.0]),
    ],
)
def test_a_setting_is_refused_in_any_family(family, key, harmless, refused, tmp_path):
    for layer in (1, "layers.1.mlp"):
        with_config(tmp_path, model_type=family, **{key: harmless})
        MoE.from_pretrained(tmp_path, layer, **ROUTING)
        with_config(tmp_path, model_type=family, **{key: refused})
        with pytest.raises(ValueError, match=f"model_type '{family}' .*{key} is"):
            MoE.from_pretrained(tmp_path, layer, **ROUTING)


def test_a_gpt_oss_gate_takes_its_constants_from_the_configuration(tmp_path):
    options, gate = ROUTING | {"activation": "gpt_oss"}, {"swiglu_alpha": 1.5, "swiglu_limit": 3.0}
    saved_model("gpt_oss", tmp_path, **LOCAL)
    for family in ("gpt_oss", "new"):
        edit_config(tmp_path, lambda config, family=family: config | gate | {"model_type": family})
        layer = MoE.from_pretrained(tmp_path, 1, **options, interleaved=True)
        assert (layer.alpha, layer.limit) == (1.5, 3.0)
    assert MoE.from_pretrained(tmp_path, 1, **options, interleaved=True, limit=5.0).limit == 5.0
    for family in ("hy_v4", "mixtral"):
        with pytest.raises(ValueError, match=f"'{family}' clamps"):
            MoE.from_pretrained(with_config(tmp_path, model_type=family, **gate), 1, **options)


def test_an_unknown_family_says_which_gate_its_limit_clamps(tmp_path):
    with_config(tmp_path, model_type="new", swiglu_limit=3.0)
    with pytest.raises(ValueError, match=r"pass as activation .*'clamped_silu'"):
        MoE.from_pretrained(tmp_path, 1, **ROUTING)
    layer = MoE.from_pretrained(tmp_path, 1, **ROUTING | {"activation": "clamped_silu"})
    assert (layer.activation, layer.limit) == ("clamped_silu", 3.0)


def test_an_option_that_would_have_no_effect_is_refused(tmp_path):
    with_config(tmp_path, model_type="new")
    MoE.from_pretrained(tmp_path, 1, **ROUTING, interleaved=False)
    with pytest.raises(ValueError, match="interleaved=True describes a fused"):
        MoE.from_pretrained(tmp_path, 1, **ROUTING, interleaved=True)
    with pytest.raises(ValueError, match=r"revision= is for a Hub id, and .* is a folder"):
        MoE.from_pretrained(tmp_path, 1, **ROUTING, revision="v1")
