"""What a model's config.json may say that no options of `MoE` state."""

from collections.abc import Callable
from typing import Any, NamedTuple

from segment_gemm.reference.moe import CLAMPED_GATES
from segment_gemm.weights.hub import language_model, sections

from .families import FAMILIES, family_of

# These families' swiglu_limit belongs to a clamped gate that MoE has.
KNOWN_CLAMPS = ("glm5_next", "gpt_oss", "minimax_m3_vl", "openai_privacy_filter")
# Transformers knows these activations, and MoE does not.
OTHER_ACTIVATIONS = (
    *("gelu_10", "hardswish", "laplace", "leaky_relu", "linear", "mish", "prelu"),
    *("quick_gelu", "relu6", "sigmoid", "sqrtsoftplus", "tanh", "xielu"),
)

CLAMPS = "clamps its routed experts by a limit of their own"
CLAMPS_SHARED = "clamps its shared expert by a limit of its own"
SOFT_CAPS = "soft-caps its experts' gate and up projections"
BIASES_LOGITS = "adds its correction bias to the logits instead of the scores"
NORMS_OUTPUT = "normalises each expert's output"
NORMS_ROUTER = "normalises the router's input and gives each expert a learned scale"
ROUTES_SHARED = "weighs its shared experts with the router"
DROPS_TOKENS = "drops the tokens that exceed an expert's capacity"

# What a family does that no option states. A row also covers its model_type with "_text" added.
REFUSED_FAMILIES = {
    "axk1": "normalises the layer's output",
    "deepseek_v4": "scores experts with sqrtsoftplus, or looks them up by token",
    "diffusion_gemma": NORMS_ROUTER,
    "doge": "looks up its experts by product keys",
    "ergo": NORMS_OUTPUT,
    "ernie4_5_vl_moe": "sends text and image tokens to separate sets of experts",
    "gemma4": NORMS_ROUTER,
    "hy_v4": CLAMPS,
    "hy_v4_vl": CLAMPS,
    "inkling": ROUTES_SHARED,
    "inkling_mm_model": ROUTES_SHARED,
    "inkling2": SOFT_CAPS,
    "inkling2_loop": SOFT_CAPS,
    "jetmoe": "adds a bias to the layer's output",
    "kolibri1": BIASES_LOGITS,
    "kolibri1_1": BIASES_LOGITS,
    "muse_spark": NORMS_OUTPUT,
    "nllb-moe": DROPS_TOKENS,
    "phimoe": "routes with sparsemixer",
    "switch_transformers": DROPS_TOKENS,
    "vitpose_backbone": "chooses an expert by data set instead of with a router",
    "zaya": "routes with an MLP that carries state from layer to layer",
}


class Setting(NamedTuple):
    """What a key of config.json makes a layer do, and which of its values do that."""

    does: str
    applies: Callable[[Any], bool] = bool


OTHER_ACTIVATION = Setting("uses another activation", OTHER_ACTIVATIONS.__contains__)

# These are refused in any family. A list holds one value for each layer.
REFUSED_SETTINGS = {
    "expert_capacity": Setting(DROPS_TOKENS),
    "expert_swiglu_limit_list": Setting(CLAMPS),
    "hidden_act": OTHER_ACTIVATION,
    "mlp_gate_softcap": Setting(SOFT_CAPS),
    "mlp_hidden_act": OTHER_ACTIVATION,
    "mlp_up_softcap": Setting(SOFT_CAPS),
    "moe_latent_size": Setting("runs its experts between two latent projections"),
    "moe_normalize_expert_weights": Setting(
        "divides the routing weights by a norm other than their sum",
        lambda order: order not in (None, False, 1),
    ),
    "moe_router_logit_softcapping": Setting("soft-caps the router's logits"),
    "scoring_func": Setting(
        "scores experts with neither softmax nor sigmoid",
        lambda name: name not in (None, "softmax", "sigmoid"),
    ),
    "share_expert_swiglu_limit_list": Setting(CLAMPS_SHARED),
    "shared_expert_combination_strategy": Setting(
        "averages the shared and the routed experts", lambda name: name == "average"
    ),
    "swiglu_limits": Setting(CLAMPS),
    "swiglu_limits_shared": Setting(CLAMPS_SHARED),
    "zero_expert_num": Setting("has experts that return their input"),
}
# The setting on the left has no effect where the one on the right is 0 or absent.
DEPENDS_ON = {"shared_expert_combination_strategy": "num_shared_experts"}
# Transformers assumes these values where a family's config.json leaves them out.
DEFAULTS = {"cohere2_moe": {"shared_expert_combination_strategy": "average"}}


def check_supported(config: dict[str, Any], layer: int | str) -> None:
    """Raises if the layer computes something that no options of `MoE` state."""
    for section in sections(config):
        family = family_of(section)
        if family in REFUSED_FAMILIES:
            raise _refusal(config, section, REFUSED_FAMILIES[family])
        settings = DEFAULTS.get(family, {}) | section
        for key, (does, applies) in REFUSED_SETTINGS.items():
            if key in DEPENDS_ON and not settings.get(DEPENDS_ON[key]):
                continue
            for value in _values_for(layer, settings.get(key)):
                if applies(value):
                    raise _refusal(config, section, f"{does} ({key} is {value!r:.80})")


def check_clamp(config: dict[str, Any], activation: str | None) -> None:
    """Raises if swiglu_limit is set and the layer's gate would not be clamped.

    The key does not say which gate it clamps, so for an unknown family `activation` decides.
    """
    own = language_model(config)
    for section in sections(config):
        family = family_of(section if section.get("model_type") else own)
        limit = section.get("swiglu_limit")
        if not limit or family in KNOWN_CLAMPS:
            continue
        does = f"clamps its experts (swiglu_limit is {limit!r:.80})"
        if family in FAMILIES:
            raise _refusal(config, section, f"{does}, unlike the rest of its family")
        if activation not in CLAMPED_GATES:
            raise ValueError(
                f"model_type {family!r} {does}; pass as activation the one of "
                f"{(*CLAMPED_GATES,)} that its code computes"
            )


def _values_for(layer: int | str, value: Any) -> list[Any]:
    """A setting's value for one layer, or for all if its list has no entry for that layer."""
    if not isinstance(value, list):
        return [value]
    numbers = [int(part) for part in str(layer).split(".") if part.isdecimal()]
    return [value[numbers[0]]] if numbers and numbers[0] < len(value) else value


def _refusal(config: dict[str, Any], section: dict[str, Any], does: str) -> ValueError:
    outer, inner = config.get("model_type"), section.get("model_type")
    name = f"{inner!r} (in {outer!r})" if inner and inner != outer else repr(outer)
    return ValueError(
        f"model_type {name} {does}, which MoE cannot do with any options; "
        "use the model's own layer instead"
    )
