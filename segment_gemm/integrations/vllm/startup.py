"""Joins vLLM's worker, decides which parts can act there, and installs their hooks."""

from functools import cache, partial, wraps
from importlib import import_module
from typing import Any

import vllm
from vllm import envs, platforms
from vllm.logger import init_logger

from segment_gemm.runtime.devices import set_batch_invariant

from ..engine import self_check
from ..engine.hooks import tried
from ..engine.switch import requested
from . import compat
from .switch import PARTS, SWITCH

logger = init_logger("vllm.segment_gemm")  # vLLM prints only the loggers under its own

MODULES = {"lora": "linear", "lora4": "packed", "moe": "experts", "moe4": "four_bit"}
_WRAPPER = f"{__package__}.batch.Batch"


@cache
def register(parts: tuple[str, ...]) -> None:
    """All else waits for a worker to load its model, so other processes import no layers."""
    build = compat.WorkerBase.__init__

    @wraps(build)
    def build_and_join(worker: Any, *args: Any, **kwargs: Any) -> None:
        build(worker, *args, **kwargs)
        worker.load_model = partial(_load_model, parts, worker, worker.load_model)

    compat.WorkerBase.__init__ = build_and_join


def _load_model(parts: tuple[str, ...], worker: Any, load: Any, *args: Any, **kwargs: Any) -> Any:
    """We get the model before anything is traced, profiled or captured."""
    why = why_not(worker)
    if untried := not (why or platforms.current_platform.is_device_capability(90)):
        parts = requested(SWITCH, PARTS, usual="lora")
    if untried or "lora" not in parts:  # repacked layers could not be given back after a self-check
        parts = tuple(part for part in parts if part != "lora4")
    changed = {} if why else check_hooks(parts)
    if why or not (parts := tuple(part for part in parts if part not in changed)):
        why = why or "; ".join(dict.fromkeys(changed.values()))
        logger.warning("segment_gemm takes over nothing, as %s.", why)
        return load(*args, **kwargs)
    for part, why in changed.items():
        logger.warning("segment_gemm leaves %s to vLLM, as %s.", part, why)
    if envs.VLLM_BATCH_INVARIANT:
        set_batch_invariant(True)
    left = {part: f"vLLM's hooks for {part} have changed" for part in changed}
    # Experts cannot be given back once they are built. Linear layers are tried at their own sizes.
    install(parts := _passing(parts, left, worker, "moe", "moe4") if untried else parts)
    result = load(*args, **kwargs)
    install(parts := _passing(parts, left, worker, "lora") if untried else parts)
    from .swaps import keep_residents
    from .takeover import take_over

    keep_residents(worker)
    logger.info_once("%s", line := take_over(_models(worker), parts, left, hopper=not untried))
    envs.environment_variables[f"{SWITCH}_LAYERS"] = lambda: line  # each kind has its own graph
    return result


def _models(worker: Any) -> list[Any]:
    return [each for each in (worker.get_model(), worker.get_draft_model()) if each is not None]


def _passing(
    parts: tuple[str, ...], left: dict[str, str], worker: Any, *due: str
) -> tuple[str, ...]:
    """The parts, less those that are `due` for a self-check and fail it, which join `left`."""
    for part in parts:
        if part in due and (fault := tried(_self_check, part, worker)):
            left[part] = "its self-check failed"
            logger.warning("segment_gemm leaves %s to vLLM, as %s: %s.", part, left[part], fault)
    return tuple(part for part in parts if part not in left)


def _self_check(part: str, worker: Any) -> str:
    if part != "lora":
        config = worker.vllm_config
        rank = config.lora_config.max_lora_rank if config.lora_config else 0
        quantized = ["fp8"] if part == "moe" else ["mxfp4", "int4-g128-bf16"]
        formats = [self_check.FORMATS[config.model_config.dtype]] * (part == "moe")
        formats += quantized if config.quant_config else []
        return self_check.of_experts(str(worker.device), formats, rank)
    for layer in (each for model in _models(worker) for each in model.modules()):
        if isinstance(layer, compat.BaseLinearLayerWithLoRA):
            slots = layer.lora_a_stacked, layer.lora_b_stacked
            if fault := self_check.of_adapters(*slots, layer.punica_wrapper.plan.capacity):
                return fault
    return ""


def why_not(worker: Any) -> str:
    """Why everything stays with vLLM here, if it does."""
    platform = platforms.current_platform
    if not (platform.is_cuda() and platform.has_device_capability(80)):
        return "its kernels need an NVIDIA GPU of compute capability 8.0 or higher"
    if (wrapper := platform.get_punica_wrapper()) not in (compat.STOCK_WRAPPER, _WRAPPER):
        return f"the platform has a LoRA wrapper of its own, {wrapper}"
    if not all(hasattr(worker, name) for name in ("get_model", "get_draft_model")):
        return f"{type(worker).__name__} does not show its models"
    return ""


def check_hooks(parts: tuple[str, ...]) -> dict[str, str]:
    """The parts that this release of vLLM rules out, each with the reason."""
    faults = {part: compat.why_not(part) or tried(_why_not_imported, part) for part in parts}
    return {part: f"in vLLM {vllm.__version__}, {why}" for part, why in faults.items() if why}


def _why_not_imported(part: str) -> str:
    for module in (MODULES[part], "takeover"):
        import_module(f"{__package__}.{module}")
    return import_module(f"{__package__}.batch").why_not()


@cache
def install(parts: tuple[str, ...]) -> None:
    # vLLM keys its compile cache by the variables in this table, and knows nothing of plug-ins.
    envs.environment_variables[f"{SWITCH}_PARTS"] = lambda: " ".join(parts)
    platforms.current_platform.get_punica_wrapper = lambda: _WRAPPER
    for part in parts:
        import_module(f"{__package__}.{MODULES[part]}").install()
