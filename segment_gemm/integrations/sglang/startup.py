"""Joins SGLang's model runner, and decides which layers to take once its model is loaded.

SGLang swallows what a plug-in raises while it is registered, so that changes nothing but the hooks.
We first decide, without changing a layer, and by facts that all ranks share. A failure there leaves
the layer to SGLang. A failure after that stops start-up, since the ranks could disagree.
"""

import logging
from functools import partial
from importlib import import_module
from typing import Any

import sglang
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from segment_gemm.runtime import devices

from ..engine import ranks
from ..engine.hooks import Hook, first_change, tried
from . import adapters
from .switch import SWITCH

logger = logging.getLogger(__name__)
NOTHING = "segment_gemm takes over nothing, as %s."
CHANGED = f"in SGLang {sglang.__version__}, "

_LORA, _MOE = "sglang.srt.lora", "sglang.srt.layers.moe"
_BACKEND = f"{_LORA}.backend.base_backend:BaseLoRABackend"
_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"
# As of SGLang 1.0.1.
HOOKS = (
    Hook(f"{_BACKEND}.uses_max_rank_spaced_lora_layout"),
    Hook(f"{_BACKEND}.prepare_lora_batch", 6, "use_prefill_cuda_graph", replaced=True),
    Hook(f"{_BACKEND}.forward_with_base", 8, "all_reduce kind pruned_batch_info", replaced=True),
    Hook(f"{_BACKEND}.init_decode_cuda_graph_batch_info", 3, replaced=True),
    Hook(f"{_BACKEND}.init_prefill_cuda_graph_batch_info", 3, replaced=True),
    Hook(f"{_LORA}.utils:get_batch_token_counts", 1),
    Hook(f"{_MOE}.fused_moe_triton.layer:FusedMoE.run_moe_core", 2, replaced=True),
    Hook(f"{_MOE}.moe_runner.runner:MoeRunner.run", 3, "lora_info", replaced=True),
)


def register(parts: tuple[str, ...]) -> None:
    joined: dict[Hook, Any] = {
        Hook(f"{_RUNNER}.initialize", 1, replaced=True): partial(join, parts),
        Hook(f"{_LORA}.lora_config:LoRAConfig.__init__", 1): adapters.read_config,
        Hook(f"{_LORA}.lora:LoRAAdapter._process_weight", 4, replaced=True): adapters.read_tensor,
        Hook(f"{_LORA}.lora:LoRAAdapter._normalize_weights", 1, replaced=True): adapters.stack,
    }
    if why := first_change(joined):
        return logger.warning(NOTHING, CHANGED + why)
    for hook, ours in joined.items():
        HookRegistry.register(hook.path.replace(":", "."), ours, HookType.AROUND)


def join(parts: tuple[str, ...], initialize: Any, runner: Any) -> None:
    """We get the model before any adapter has a slot, and before anything is run or captured."""
    why = tried(why_not, runner)
    ranks.agree(SWITCH, f"{SWITCH}={','.join(parts)}" + (why and f" but is off, as {why}"))
    initialize(runner)
    if why:
        return logger.warning(NOTHING, why)
    from .takeover import take_over

    logger.info("%s", take_over(runner.model, runner.lora_manager, parts))


def why_not(runner: Any) -> str:
    """Why everything stays with SGLang here, if it does."""
    from sglang.srt.runtime_context import get_exec

    if not is_hopper(runner.device):
        return "its kernels are tuned only for Hopper GPUs"
    if get_exec().graph.cuda_graph_persistence:
        return "cuda_graph_persistence is set, and a saved graph may hold SGLang's kernels"
    if why := first_change(HOOKS):
        return CHANGED + why
    import_module(f"{__package__}.takeover")
    return ""


def is_hopper(device: str) -> bool:
    return devices.facts(devices.resolve(device)).capability == 90
