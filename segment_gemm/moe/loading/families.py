"""What a model's config.json says of its MoE layers, as options of `MoE`."""

from collections.abc import Callable
from typing import Any

from segment_gemm.weights.hub import Config, language_model, sections

Read = Callable[[Config], Any]  # None stands for what the configuration leaves open

ACTIVATIONS = {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
ROUTING = ("top_k", "scoring", "renormalize", "routed_scale", "num_groups", "activation")


def _key(name: str, default: Any = None) -> Read:
    return lambda config: default if config.get(name) is None else config[name]


def _activation(name: str) -> Read:
    return lambda config: ACTIVATIONS.get(str(config.get(name)), config.get(name))


def _by_method(default: str | None = None, **choices: Any) -> Read:
    """DeepSeek's `topk_method` says whether the experts form groups."""
    return lambda config: _read(choices.get(str(config.get("topk_method", default))), config)


def _read(source: Any, config: Config) -> Any:
    return source(config) if callable(source) else source


# Each option of a family is a value, or a function that reads it from the configuration.
_MIXTRAL: dict[str, Any] = {
    "top_k": _key("num_experts_per_tok"),
    "scoring": "softmax",
    "renormalize": True,
    "routed_scale": 1.0,
    "num_groups": 1,
    "activation": _activation("hidden_act"),
    "interleaved": False,
}
_QWEN = _MIXTRAL | {"renormalize": _key("norm_topk_prob")}
_DEEPSEEK_V3 = _QWEN | {
    "scoring": _key("scoring_func", "sigmoid"),
    "routed_scale": _key("routed_scaling_factor"),
    "num_groups": _by_method("noaux_tc", noaux_tc=_key("n_group")),
    "top_groups": _key("topk_group"),
    "fp32_router": True,
}

# A row also covers its model_type with "_text" added.
FAMILIES: dict[str, dict[str, Any]] = {
    "deepseek_v2": _DEEPSEEK_V3
    | {
        "scoring": _key("scoring_func", "softmax"),
        # Transformers ignores a true norm_topk_prob, and DeepSeek's own code does not.
        "renormalize": lambda config: {False: False}.get(config.get("norm_topk_prob")),
        "num_groups": _by_method(greedy=1, group_limited_greedy=_key("n_group")),
        "group_score": "max",
    },
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V3,
    "dots1": _DEEPSEEK_V3,
    "ernie4_5_moe": _MIXTRAL | {"top_k": _key("moe_k"), "fp32_router": True},
    "glm4_moe": _DEEPSEEK_V3,
    "glm4_moe_lite": _DEEPSEEK_V3,
    "glm4v_moe": _DEEPSEEK_V3,
    "glm_moe_dsa": _DEEPSEEK_V3,
    "gpt_oss": _MIXTRAL | {"activation": "gpt_oss", "interleaved": True},
    "granitemoe": _MIXTRAL,
    "granitemoe_swa": _MIXTRAL,
    "granitemoehybrid": _MIXTRAL,
    "granitemoeshared": _MIXTRAL,
    "kimi_k2": _DEEPSEEK_V3,
    "kimi_linear": _DEEPSEEK_V3
    | {
        "top_k": _key("num_experts_per_token"),
        "scoring": _key("moe_router_activation_func", "sigmoid"),
        "renormalize": _key("moe_renormalize"),
        "num_groups": _key("num_expert_group"),
    },
    "llama4": _MIXTRAL | {"scoring": "sigmoid", "renormalize": False, "weight_on_input": True},
    "mimo_v2_flash": _DEEPSEEK_V3 | {"routed_scale": _key("routed_scaling_factor", 1.0)},
    "minimax": _MIXTRAL,
    "minimax_m2": _MIXTRAL | {"scoring": "sigmoid"},
    "mixtral": _MIXTRAL,
    "nemotron_h": _DEEPSEEK_V3 | {"activation": _activation("mlp_hidden_act")},
    "olmoe": _QWEN,
    "qwen2_moe": _QWEN,
    "qwen3_5_moe": _MIXTRAL,
    "qwen3_moe": _QWEN,
    "qwen3_next": _QWEN,
    "qwen3_vl_moe": _MIXTRAL,
    "qwen4_moe": _QWEN,
}


def options_of(config: Config, given: dict[str, Any]) -> dict[str, Any]:
    """The family's options, under those `given`. An unknown family has none of its own."""
    settings = language_model(config)
    family = FAMILIES.get(family_of(settings), {})
    options = {name: _read(source, settings) for name, source in family.items()}
    if settings.get("moe_apply_router_weight_on_input"):
        options["weight_on_input"] = True
    if (options | given).get("num_groups") == 1:
        options.pop("top_groups", None)
    if (options | given).get("activation") == "gpt_oss":
        for section in sections(config):
            constants = {"alpha": section.get("swiglu_alpha"), "limit": section.get("swiglu_limit")}
            options |= {name: value for name, value in constants.items() if value}
    return options | given


def family_of(section: Config) -> str:
    return str(section.get("model_type")).removesuffix("_text")
