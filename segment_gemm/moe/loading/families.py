"""What a model's config.json says of its MoE layers, as options of `MoE`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from segment_gemm.reference.moe import CLAMPED_GATES
from segment_gemm.weights.hub import Config, language_model, sections, setting

ACTIVATIONS = {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
ROUTING = ("top_k", "scoring", "renormalize", "routed_scale", "num_groups", "activation")
EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
SHARED_EXPERTS = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
SHARED_WIDTH = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size")


class Options(NamedTuple):
    values: dict[str, Any]
    origins: dict[str, str]  # for errors: what the configuration says of those that it gave


class _KeysRead:
    """Reads the keys of one option, and remembers them."""

    def __init__(self, config: Config) -> None:
        self.config, self.seen = config, dict[str, Any]()

    def get(self, kind: type, *keys: str, default: Any = None) -> Any:
        """The first of the keys that is set."""
        key = next((key for key in keys if self.config.get(key) is not None), keys[0])
        self.seen[key] = self.config.get(key)
        return setting(self.config, key, kind, default)

    def read(self, source: Any) -> Any:
        return source(self) if callable(source) else source


Read = Callable[[_KeysRead], Any]  # None stands for what the configuration leaves open


def _key(kind: type, *keys: str, default: Any = None) -> Read:
    return lambda own: own.get(kind, *keys, default=default)


def _activation(key: str) -> Read:
    return lambda own: ACTIVATIONS.get(name := own.get(str, key), name)


def _by_method(default: str | None = None, **choices: Any) -> Read:
    """DeepSeek's `topk_method` says whether the experts form groups, and have a correction."""
    return lambda own: own.read(choices.get(own.get(str, "topk_method", default=default)))


def _shared(keys: tuple[str, ...], times: Any = 1) -> Read:
    """A shared expert's least width. Null says that there is none; by default there is."""

    def width(own: _KeysRead) -> Any:
        default = int(own.config.keys().isdisjoint(keys))
        return own.get(int, *keys, default=default) * own.read(times)

    return width


def _any_of(kind: type, *keys: str) -> Read:
    """In a family that is not known, a key may have another type, such as a list by layer."""
    return lambda own: any(own.get(kind, key) for key in keys if type(own.config.get(key)) is kind)


# Each option of a family is a value, or a function that reads it from the configuration. The
# tensors decide the sizes and the optional parts, so for those it is the least that they must hold.
_WIDTH = _key(int, "moe_intermediate_size", default=1)
_MIXTRAL: dict[str, Any] = {
    "top_k": _key(int, "num_experts_per_tok"),
    "scoring": "softmax",
    "renormalize": True,
    "routed_scale": 1.0,
    "num_groups": 1,
    "activation": _activation("hidden_act"),
    "interleaved": False,
    "num_experts": _key(int, *EXPERTS),
    "intermediate_size": _key(int, "intermediate_size"),
    "gated": True,
}
_OLMOE = _MIXTRAL | {"renormalize": _key(bool, "norm_topk_prob")}
_QWEN = _OLMOE | {"intermediate_size": _WIDTH}
_QWEN_SHARED = _QWEN | {
    "shared_intermediate_size": _shared(SHARED_WIDTH),
    "shared_gate": lambda own: own.read(_shared(SHARED_WIDTH)) > 0,
}
_DEEPSEEK_V3 = _QWEN | {
    "scoring": _key(str, "scoring_func", default="sigmoid"),
    "routed_scale": _key(float, "routed_scaling_factor"),
    "num_groups": _by_method("noaux_tc", noaux_tc=_key(int, "n_group")),
    "top_groups": _key(int, "topk_group"),
    "fp32_router": True,
    "correction_bias": _by_method("noaux_tc", noaux_tc=True),
    "shared_intermediate_size": _shared(SHARED_EXPERTS, _WIDTH),
}
_CORRECTED = _any_of(bool, "use_routing_bias", "use_expert_bias", "moe_router_enable_expert_bias")
_UNKNOWN: dict[str, Any] = {
    "correction_bias": lambda own: own.read(_by_method(noaux_tc=True)) or own.read(_CORRECTED),
    "shared_intermediate_size": _any_of(int, *SHARED_EXPERTS, *SHARED_WIDTH),
}

# A row also covers its model_type with "_text" added.
FAMILIES: dict[str, dict[str, Any]] = {
    "deepseek_v2": _DEEPSEEK_V3
    | {
        "scoring": _key(str, "scoring_func", default="softmax"),
        # Transformers ignores a true norm_topk_prob, and DeepSeek's own code does not.
        "renormalize": lambda own: {False: False}.get(own.get(bool, "norm_topk_prob")),
        "num_groups": _by_method(greedy=1, group_limited_greedy=_key(int, "n_group")),
        "group_score": "max",
        "correction_bias": _by_method(noaux_tc=True),
        "expert_bias": _key(bool, "mlp_bias"),
    },
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V3,
    "dots1": _DEEPSEEK_V3,
    "ernie4_5_moe": _QWEN
    | {
        "top_k": _key(int, "moe_k"),
        "renormalize": True,
        "fp32_router": True,
        "correction_bias": _key(bool, "moe_use_aux_free", default=True),
        "shared_intermediate_size": _shared(SHARED_EXPERTS, _WIDTH),
        "expert_bias": _key(bool, "use_bias"),
    },
    "glm4_moe": _DEEPSEEK_V3,
    "glm4_moe_lite": _DEEPSEEK_V3,
    "glm4v_moe": _DEEPSEEK_V3,
    "glm5_next": _DEEPSEEK_V3
    | {
        "activation": lambda own: {"silu": "clamped_silu"}.get(own.get(str, "hidden_act")),
        "limit": _key(float, "swiglu_limit", default=10.0),
    },
    "glm_moe_dsa": _DEEPSEEK_V3,
    "gpt_oss": _MIXTRAL
    | {"activation": "gpt_oss", "interleaved": True, "expert_bias": True, "router_bias": True},
    "granitemoe": _MIXTRAL,
    "granitemoe_swa": _MIXTRAL,
    "granitemoehybrid": _MIXTRAL,
    "granitemoeshared": _MIXTRAL,
    "kimi_k2": _DEEPSEEK_V3,
    "kimi_linear": _DEEPSEEK_V3
    | {
        "top_k": _key(int, "num_experts_per_token"),
        "scoring": _key(str, "moe_router_activation_func", default="sigmoid"),
        "renormalize": _key(bool, "moe_renormalize"),
        "num_groups": _key(int, "num_expert_group"),
    },
    "llama4": _MIXTRAL
    | {
        "scoring": "sigmoid",
        "renormalize": False,
        "weight_on_input": True,
        "shared_intermediate_size": _shared(("intermediate_size",)),
    },
    "mimo_v2_flash": _DEEPSEEK_V3
    | {
        "routed_scale": _key(float, "routed_scaling_factor", default=1.0),
        "shared_intermediate_size": 0,
    },
    "minimax": _MIXTRAL,
    "minimax_m2": _MIXTRAL
    | {"scoring": "sigmoid", "correction_bias": _key(bool, "use_routing_bias", default=True)},
    "minimax_m3_vl": _MIXTRAL
    | {
        "scoring": _key(str, "scoring_func", default="sigmoid"),
        "routed_scale": _key(float, "routed_scaling_factor", default=2.0),
        "activation": "gpt_oss",
        "correction_bias": _key(bool, "use_routing_bias", default=True),
        "shared_intermediate_size": _shared(("shared_intermediate_size",)),
    },
    "mixtral": _MIXTRAL,
    "nemotron_h": _DEEPSEEK_V3
    | {
        "activation": _activation("mlp_hidden_act"),
        "gated": False,
        "shared_intermediate_size": _shared(SHARED_WIDTH[::-1]),
        "expert_bias": _key(bool, "mlp_bias"),
    },
    "olmoe": _OLMOE,
    "qwen2_moe": _QWEN_SHARED,
    "qwen3_5_moe": _QWEN_SHARED | {"renormalize": True},
    "qwen3_moe": _QWEN,
    "qwen3_next": _QWEN_SHARED,
    "qwen3_vl_moe": _QWEN | {"renormalize": True},
    "qwen4_moe": _QWEN_SHARED,
}


def options_of(config: Config, given: dict[str, Any]) -> Options:
    """The family's options, under those `given`. An unknown family has no routing of its own."""
    settings, options, origins = language_model(config), {}, {}
    for name, source in FAMILIES.get(family_of(settings), _UNKNOWN).items():
        if name not in given:
            options[name] = (own := _KeysRead(settings)).read(source)
            seen = own.seen or {"model_type": settings.get("model_type")}
            origins[name] = " and ".join(f"{key} is {value!r:.80}" for key, value in seen.items())
    if setting(settings, "moe_apply_router_weight_on_input", bool):
        options["weight_on_input"] = True
    if (options | given).get("num_groups") == 1:
        options.pop("top_groups", None)
    if (options | given).get("activation") in CLAMPED_GATES:
        for section in sections(config):
            for name in {"alpha", "limit"} - given.keys():
                if value := setting(section, f"swiglu_{name}", float):
                    options[name], origins[name] = value, f"swiglu_{name} is {value!r}"
    return Options(options | given, origins)


def family_of(section: Config) -> str:
    return str(section.get("model_type")).removesuffix("_text")
