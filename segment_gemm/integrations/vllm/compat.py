"""What each part of the plug-in needs of vLLM, and how older releases differ."""

import inspect
import pkgutil
from typing import Any, NamedTuple

import vllm


class Hook(NamedTuple):
    """Something of the engine's, and for a function, the call that passes between us and it.

    The names of positional parameters do not matter. Nor does a new optional parameter, unless we
    replace the function: the engine could then ask us for something that we would not do.
    """

    path: str  # "module:name"
    positional: int = 0  # with `self`
    keywords: str = ""
    replaced: bool = False

    def why_not(self) -> str:
        try:
            found = pkgutil.resolve_name(self.path)
        except (ImportError, AttributeError) as error:
            return f"{self.path} is missing ({error})"
        if not (self.positional or self.keywords):
            return ""
        signature = inspect.signature(found)
        try:
            call = signature.bind(*range(self.positional), **dict.fromkeys(self.keywords.split()))
        except TypeError as error:
            return f"{self.path} takes other arguments ({error})"
        unknown = sorted(signature.parameters.keys() - call.arguments.keys())
        return f"{self.path} has a new parameter, {unknown[0]}" if self.replaced and unknown else ""


_LORA, _MOE = "vllm.lora.layers", "vllm.model_executor.layers.fused_moe"
_LINEAR = f"{_LORA}.base_linear:BaseLinearLayerWithLoRA"
_EXPERTS = f"{_MOE}.experts.triton_moe:TritonExperts"
_PLATFORM = "vllm.platforms.interface:Platform"
_WRAPPER = "vllm.lora.punica_wrapper.punica_gpu:PunicaWrapperGPU"
_ORACLE = f"{_MOE}.oracle.unquantized:UnquantizedMoEKernelOracle"

# As of vLLM 0.36, by the parts that need them.
HOOKS = {
    "lora moe moe4": {
        "compile_factors": Hook("vllm.envs:compile_factors"),
        "get_punica_wrapper": Hook(f"{_PLATFORM}.get_punica_wrapper"),
        "update_metadata": Hook(f"{_WRAPPER}.update_metadata", 5),
        "set_lora": Hook(f"{_LORA}:BaseLayerWithLoRA.set_lora", 4, replaced=True),
        "reset_lora": Hook(f"{_LORA}:BaseLayerWithLoRA.reset_lora", 2, replaced=True),
    },
    "lora": {
        "apply_sync": Hook(f"{_LINEAR}._apply_sync", 3, replaced=True),
        "apply_lora_to_output": Hook(f"{_LINEAR}._apply_lora_to_output", 3, replaced=True),
    },
    "moe moe4": {
        "set_lora_context": Hook(f"{_EXPERTS}.set_lora_context", 2),
        "is_supported_config": Hook(f"{_EXPERTS}.is_supported_config", 5, replaced=True),
        "workspace_shapes": Hook(f"{_EXPERTS}.workspace_shapes", 9),
        "apply": Hook(
            f"{_EXPERTS}.apply",
            1,
            "output hidden_states w1 w2 topk_weights topk_ids activation global_num_experts "
            "expert_map a1q_scale a2_scale workspace13 workspace2 expert_tokens_meta "
            "apply_router_weight_on_input",
            replaced=True,
        ),
    },
    "moe": {
        "select_unquantized_moe_backend": Hook(
            f"{_MOE}.unquantized_fused_moe_method:select_unquantized_moe_backend",
            keywords="moe_config",
            replaced=True,
        ),
        "is_requantized": Hook(f"{_ORACLE}.maybe_skip_for_requantization_source"),
        "get_moe_backends": Hook(f"{_PLATFORM}.get_moe_backends"),
    },
    "moe4": {
        "get_quant_method": Hook(f"{_MOE}:RoutedExperts._get_quant_method", 4, replaced=True),
        "routing_tables": Hook(f"{_MOE}:RoutedExperts._expert_routing_tables", 1),
        "process_weights": Hook(
            f"{_MOE}:FusedMoEMethodBase.process_weights_after_loading", 2, replaced=True
        ),
        "biased_moe_quant_config": Hook(f"{_MOE}.config:biased_moe_quant_config", 2),
        "make_moe_kernel": Hook(f"{_MOE}.oracle.base:make_moe_kernel", 4),
    },
}
# What an older release lacks, and we do without. Those names are then None.
LACKS = {(0, 34): ("is_requantized", "get_moe_backends")}

_lacking = LACKS.get(vllm.__version_tuple__[:2], ())


def why_not(part: str) -> str:
    needed = (each for parts in HOOKS if part in parts.split() for each in HOOKS[parts].items())
    faults = (hook.why_not() for name, hook in needed if name not in _lacking)
    return next(filter(None, faults), "")


def __getattr__(name: str) -> Any:
    """Each of vLLM's modules is imported only by the part that needs it."""
    for hooks in HOOKS.values():
        if name in hooks:
            return None if name in _lacking else pkgutil.resolve_name(hooks[name].path)
    raise AttributeError(f"{__name__} has no {name}")
