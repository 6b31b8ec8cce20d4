"""How each model family's config.json states its routing, as options of `MoE`."""

from typing import Any

ACTIVATIONS = {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
FAMILIES = ("deepseek_v2", "deepseek_v3", "gpt_oss", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe")
ROUTING = ("top_k", "scoring", "renormalize", "routed_scale", "num_groups", "activation")


def options_of(config: dict[str, Any]) -> dict[str, Any]:
    """None stands for what the configuration leaves open."""
    family, get = config["model_type"], config.get
    options = {
        "top_k": get("num_experts_per_tok"),
        "scoring": "softmax",
        "renormalize": family in ("mixtral", "gpt_oss") or get("norm_topk_prob"),
        "routed_scale": 1.0,
        "num_groups": 1,
        "activation": ACTIVATIONS.get(str(get("hidden_act")), get("hidden_act")),
        "interleaved": family == "gpt_oss",
    }
    if family == "gpt_oss":
        options |= {"activation": "gpt_oss", "limit": get("swiglu_limit", 7.0)}
    if family.startswith("deepseek"):
        v3 = family == "deepseek_v3"
        method = get("topk_method", "noaux_tc" if v3 else None)
        options["scoring"] = get("scoring_func", "sigmoid" if v3 else "softmax")
        options |= {"routed_scale": get("routed_scaling_factor"), "fp32_router": True}
        if method == ("noaux_tc" if v3 else "group_limited_greedy"):
            options |= {"num_groups": get("n_group"), "top_groups": get("topk_group")}
            options["group_score"] = "top2" if v3 else "max"
        elif v3 or method != "greedy":
            options["num_groups"] = None
        if not v3 and options["renormalize"]:  # Transformers ignores this setting
            options["renormalize"] = None
    return options
