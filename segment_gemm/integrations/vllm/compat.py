"""What each part of the plug-in needs of vLLM, and how older releases differ."""

import pkgutil
from typing import Any

import vllm

from ..engine.hooks import Hook, first_change

_LORA, _MOE = "vllm.lora.layers", "vllm.model_executor.layers.fused_moe"
_BASE = "vllm.model_executor.layers.linear"
_LINEAR = f"{_LORA}.base_linear:BaseLinearLayerWithLoRA"
_EXPERTS = f"{_MOE}.experts.triton_moe:TritonExperts"
_WRAPPER = "vllm.lora.punica_wrapper.punica_gpu"
STOCK_WRAPPER = f"{_WRAPPER}.PunicaWrapperGPU"
METHODS = "vllm.model_executor.layers.quantization"
# The modules of the FP8 kernels that leave a weight as it is stored. 0.34 has the second folder.
KERNELS = "vllm.model_executor.kernels.linear.fp8", "vllm.model_executor.kernels.linear.scaled_mm"
ROW_KERNELS = [f"{folder}.cutlass" for folder in KERNELS]
BLOCK_KERNELS = [
    f"{folder}.{name}"
    for folder in KERNELS
    for name in ("cutlass", "deep_gemm", "flashinfer", "triton")
]

# Both tables are as of vLLM 0.36. These names can be imported from this module.
NAMES = {
    "vllm.config": "LoRAConfig get_current_vllm_config",
    "vllm.lora": "layers",
    f"{_LORA}.base_linear": "BaseLinearLayerWithLoRA",
    _WRAPPER: "PunicaWrapperGPU",
    _BASE: "ColumnParallelLinear LinearMethodBase RowParallelLinear UnquantizedLinearMethod",
    _MOE: "FusedMoEMethodBase RoutedExperts unquantized_fused_moe_method",
    f"{_MOE}.config": "biased_moe_quant_config",
    f"{_MOE}.experts.triton_moe": "TritonExperts",
    f"{_MOE}.oracle": "unquantized",
    f"{_MOE}.oracle.base": "make_moe_kernel",
    f"{_MOE}.oracle.unquantized.UnquantizedMoEKernelOracle": "maybe_skip_for_requantization_source",
    f"{METHODS}.utils": "quant_utils",
    "vllm.model_executor.model_loader.reload": "direct",
    "vllm.model_executor.model_loader.reload.direct": "_module_refusal",
    "vllm.platforms.interface.Platform": "get_moe_backends",
    "vllm.utils.math_utils": "round_up",
    "vllm.utils.torch_utils": "direct_register_custom_op",
    "vllm.v1.worker.worker_base": "WorkerBase",
}
# By the parts that need them.
HOOKS = {
    "lora lora4 moe moe4": (
        Hook("vllm.envs:compile_factors"),
        Hook(f"{_WRAPPER}:PunicaWrapperGPU.update_metadata", 5),
        Hook(f"{_WRAPPER}:PunicaWrapperGPU.add_expand", 7),
        Hook(f"{_LORA}:BaseLayerWithLoRA.set_lora", 4, replaced=True),
        Hook(f"{_LORA}:BaseLayerWithLoRA.reset_lora", 2, replaced=True),
    ),
    "lora4": (
        Hook(f"{_BASE}:LinearMethodBase.apply", 4, replaced=True),
        Hook(f"{_BASE}:LinearMethodBase.process_weights_after_loading", 2, replaced=True),
    ),
    "lora lora4": (
        Hook(f"{_LINEAR}._apply_sync", 3, replaced=True),
        Hook(f"{_LINEAR}._apply_lora_to_output", 3, replaced=True),
    ),
    "moe moe4": (
        Hook(f"{_EXPERTS}.set_lora_context", 2),
        Hook(f"{_EXPERTS}.is_supported_config", 5, replaced=True),
        Hook(f"{_EXPERTS}.workspace_shapes", 9),
        Hook(
            f"{_EXPERTS}.apply",
            1,
            "output hidden_states w1 w2 topk_weights topk_ids activation global_num_experts "
            "expert_map a1q_scale a2_scale workspace13 workspace2 expert_tokens_meta "
            "apply_router_weight_on_input",
            replaced=True,
        ),
    ),
    "moe": (
        Hook(
            f"{_MOE}.unquantized_fused_moe_method:select_unquantized_moe_backend",
            keywords="moe_config",
            replaced=True,
        ),
    ),
    "moe4": (
        Hook(f"{_MOE}:RoutedExperts._get_quant_method", 4, replaced=True),
        Hook(f"{_MOE}:RoutedExperts._expert_routing_tables", 1),
        Hook(f"{_MOE}:FusedMoEMethodBase.process_weights_after_loading", 2, replaced=True),
        Hook(f"{_MOE}.config:biased_moe_quant_config", 2),
        Hook(f"{_MOE}.oracle.base:make_moe_kernel", 4),
    ),
}
# The names that an older release lacks, and that we do without. They are then None.
LACKS = {(0, 34): ("maybe_skip_for_requantization_source", "get_moe_backends", "_module_refusal")}


def why_not(part: str) -> str:
    needed = (hook for parts, hooks in HOOKS.items() if part in parts.split() for hook in hooks)
    return first_change(needed)


def has_plain_forward(layer: Any) -> bool:
    """Whether a linear layer only applies its method. LoRA calls the forward of any other."""
    plain = map(__getattr__, ("ColumnParallelLinear", "RowParallelLinear"))
    return type(layer).forward in [cls.forward for cls in plain]


def __getattr__(name: str) -> Any:
    """So each of vLLM's modules is imported only by the part that needs it."""
    if name in LACKS.get(vllm.__version_tuple__[:2], ()):
        return None
    for owner, names in NAMES.items():
        if name in names.split():
            return pkgutil.resolve_name(f"{owner}.{name}")
    raise AttributeError(f"{__name__} has no {name}")
