"""Ways into other libraries. Each is imported only when it is asked for."""

from types import ModuleType

from torch import nn

from segment_gemm.moe import hf_experts

__all__ = ["register_transformers", "transformers_layers"]


def register_transformers() -> None:
    """Lets Transformers take `experts_implementation="segment_gemm"`. Call it before loading."""
    _transformers().register()


def transformers_layers(model: nn.Module) -> dict[str, str]:
    """The path of each experts module that runs on segment_gemm, and how it runs.

    Some families accept the back end's name and never call it: for those the result is empty.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it should be a torch.nn.Module")
    found = {
        path: _transformers().describe(module)
        for path, module in model.named_modules()
        if hf_experts.is_stacked(module) and hf_experts.why_not(module) is None
    }
    return {path: how for path, how in found.items() if how}


def _transformers() -> ModuleType:
    try:
        from .transformers import backend
    except ImportError as error:
        raise ImportError(
            f"the back end needs Transformers 5.17 or later ({error}); "
            "pip install 'transformers>=5.17'"
        ) from error
    return backend
