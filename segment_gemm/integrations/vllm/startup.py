"""Decides whether the plug-in can act in this process, and installs its hooks."""

import importlib
import inspect
import pkgutil
from functools import cache

import vllm
from vllm import envs
from vllm.logger import init_logger

from .formats import FORMATS
from .switch import SWITCH, refusal, requested

logger = init_logger("vllm.segment_gemm")  # vLLM prints only the loggers under its own

_LORA, _MOE = "vllm.lora.layers", "vllm.model_executor.layers.fused_moe"
_EXPERTS = f"{_MOE}.experts.triton_moe:TritonExperts"
# What we override, replace or depend on, with its parameters in vLLM 0.35.
HOOKS = {
    "vllm.platforms.interface:Platform.check_and_update_config": "vllm_config",
    "vllm.platforms.interface:Platform.get_punica_wrapper": "",
    "vllm.platforms.interface:Platform.get_moe_backends": "",
    "vllm.envs:compile_factors": "",
    "vllm.lora.punica_wrapper.punica_gpu:PunicaWrapperGPU.update_metadata": (
        "self mapping lora_index_to_id max_loras vocab_size kwargs"
    ),
    f"{_LORA}.base:BaseLayerWithLoRA.set_lora": "self index lora_a lora_b",
    f"{_LORA}.base:BaseLayerWithLoRA.reset_lora": "self index",
    f"{_LORA}.base_linear:BaseLinearLayerWithLoRA._apply_sync": "self x bias",
    f"{_LORA}.base_linear:BaseLinearLayerWithLoRA._apply_lora_to_output": "self x output",
    f"{_MOE}.unquantized_fused_moe_method:select_unquantized_moe_backend": "moe_config",
    f"{_EXPERTS}.set_lora_context": "self ctx",
    f"{_EXPERTS}.is_supported_config": "cls moe_config weight_key activation_key activation_format",
    f"{_EXPERTS}.workspace_shapes": (
        "self M N K topk global_num_experts local_num_experts expert_tokens_meta activation"
    ),
    f"{_EXPERTS}.apply": (
        "self output hidden_states w1 w2 topk_weights topk_ids activation global_num_experts "
        "expert_map a1q_scale a2_scale workspace13 workspace2 expert_tokens_meta "
        "apply_router_weight_on_input"
    ),
}
# And for the part moe4 alone.
HOOKS_4BIT = {
    f"{_MOE}.routed_experts:RoutedExperts._get_quant_method": "self prefix quant_config moe_config",
    f"{_MOE}.routed_experts:RoutedExperts._expert_routing_tables": "self",
    f"{_MOE}.config:biased_moe_quant_config": (
        "w1_bias w2_bias gemm1_alpha gemm1_beta gemm1_clamp_limit"
    ),
    f"{_MOE}.oracle.base:make_moe_kernel": (
        "moe_quant_config moe_config experts_cls routing_tables prepare_finalize_kwargs "
        "experts_kwargs experts_log"
    ),
    **{
        f"{method}.{name}": parameters
        for method in FORMATS
        if hasattr(importlib.import_module(method.partition(":")[0]), method.partition(":")[2])
        for name, parameters in {
            "maybe_roundup_sizes": (
                "self hidden_size intermediate_size_per_partition act_dtype moe_parallel_config"
            ),
            "process_weights_after_loading": "self layer",
            "get_fused_moe_quant_config": "self layer",
            "apply": "self layer x topk_weights topk_ids shared_experts shared_experts_input",
        }.items()
    },
}


def check_hooks(parts: tuple[str, ...]) -> None:
    for name, expected in (HOOKS | HOOKS_4BIT if "moe4" in parts else HOOKS).items():
        try:
            found = " ".join(inspect.signature(pkgutil.resolve_name(name)).parameters)
            fault = found != expected and f"takes ({found}), not ({expected})"
        except (ImportError, AttributeError) as error:
            fault = f"is missing ({error})"
        if fault:
            raise refusal(f"it is written for vLLM 0.35, and in {vllm.__version__}, {name} {fault}")


def obstacle() -> str:
    """Why everything stays with vLLM here, if it does."""
    from vllm.platforms import current_platform

    if not (current_platform.is_cuda() and current_platform.is_device_capability(90)):
        return "its kernels have been measured against vLLM's only on Hopper GPUs"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set, and its order of summation depends on the batch"
    return ""


def active() -> tuple[str, ...]:
    return () if obstacle() else requested()


def register() -> None:
    from vllm.platforms import current_platform

    platform = type(current_platform).__module__
    if not platform.startswith(("vllm.", f"{__package__}.")):
        raise refusal(f"vLLM allows one platform plug-in, and {platform} is active")
    if why := obstacle():
        logger.warning("segment_gemm takes over nothing: %s.", why)
        return
    check_hooks(requested())
    if platform.startswith("vllm."):
        raise refusal("vLLM did not load its platform plug-in; set the variable before vLLM starts")
    install(requested())


@cache
def install(parts: tuple[str, ...]) -> None:
    from . import experts, linear

    # vLLM keys its compile cache by the variables in this table, and knows nothing of plug-ins.
    envs.environment_variables[f"{SWITCH}_PARTS"] = lambda: " ".join(parts)
    if "lora" in parts:
        linear.install()
    if "moe" in parts:
        experts.install()
    if "moe4" in parts:
        from . import four_bit

        four_bit.install()
