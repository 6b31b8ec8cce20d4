"""A checkpoint loads as the block that saved it, or is refused with what `MoE` cannot do."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import DEVICE, assert_rows, randn

from segment_gemm.moe import MoE

SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
SIZES |= {"num_experts_per_tok": 2, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
ROUTING = {"top_k": 2, "scoring": "softmax", "renormalize": True, "routed_scale": 1.0}
ROUTING |= {"num_groups": 1, "activation": "silu"}


def saved_model(family, folder, **settings):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this Transformers has no {family}")
    config = transformers.AutoConfig.for_model(family, **SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    torch.manual_seed(0)
    for tensor in model.state_dict().values():
        tensor.normal_(std=0.2)
    model.save_pretrained(folder)
    return model.eval().to(DEVICE)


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
        ("llama4_text", {"num_local_experts": 4, "intermediate_size_mlp": 16}, "expert's input"),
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
        ({"text_config": {"model_type": "llama4_text"}}, r"'llama4_text' \(in 'outer'\)"),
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
    for family in ("gpt_oss", "new"):
        layer = MoE.from_pretrained(with_config(tmp_path, model_type=family, **gate), 1, **options)
        assert (layer.alpha, layer.limit) == (1.5, 3.0)
    assert MoE.from_pretrained(tmp_path, 1, **options, limit=5.0).limit == 5.0
    for family in ("hy_v4", "mixtral"):
        with pytest.raises(ValueError, match=f"'{family}' clamps"):
            MoE.from_pretrained(with_config(tmp_path, model_type=family, **gate), 1, **options)


def test_an_option_that_would_have_no_effect_is_refused(tmp_path):
    with_config(tmp_path, model_type="new")
    MoE.from_pretrained(tmp_path, 1, **ROUTING, interleaved=False)
    with pytest.raises(ValueError, match="interleaved=True describes a fused"):
        MoE.from_pretrained(tmp_path, 1, **ROUTING, interleaved=True)
    with pytest.raises(ValueError, match=r"revision is 'v1', but .* is a local path"):
        MoE.from_pretrained(tmp_path, 1, **ROUTING, revision="v1")
