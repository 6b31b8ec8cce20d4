"""Joins vLLM's worker, decides which parts can act there, and installs their hooks."""

from functools import cache, partial, wraps
from importlib import import_module
from typing import Any

import vllm
from vllm import envs, platforms
from vllm.logger import init_logger

from ..engine.hooks import tried
from . import compat
from .switch import SWITCH

logger = init_logger("vllm.segment_gemm")  # vLLM prints only the loggers under its own

MODULES = {"lora": "linear", "moe": "experts", "moe4": "four_bit"}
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
    changed = {} if why else check_hooks(parts)
    if why or not (parts := tuple(part for part in parts if part not in changed)):
        why = why or "; ".join(dict.fromkeys(changed.values()))
        logger.warning("segment_gemm takes over nothing, as %s.", why)
        return load(*args, **kwargs)
    for part, why in changed.items():
        logger.warning("segment_gemm leaves %s to vLLM, as %s.", part, why)
    install(parts)
    result = load(*args, **kwargs)
    from .swaps import keep_residents
    from .takeover import take_over

    keep_residents(worker)
    models = [each for each in (worker.get_model(), worker.get_draft_model()) if each is not None]
    logger.info_once("%s", take_over(models, parts, changed))
    return result


def why_not(worker: Any) -> str:
    """Why everything stays with vLLM here, if it does."""
    platform = platforms.current_platform
    if not (platform.is_cuda() and platform.is_device_capability(90)):
        return "its kernels have been measured against vLLM's only on Hopper GPUs"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set, and its order of summation depends on the batch"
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
