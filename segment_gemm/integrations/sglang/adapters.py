"""Joins SGLang's loading of adapters, which reads only `r` and `lora_alpha` from a config.

It is the same for files and for tensors. SGLang turns an error here into a refusal of that adapter.
"""

from typing import Any

from sglang.srt.runtime_context import get_lora
from torch import Tensor

from ..engine.adapters import PlainAdapter

STACKED_WITH = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


def read_config(stock: Any, config: Any, *args: Any, **options: Any) -> None:
    """SGLang's own scale becomes 1, since each B will hold its module's."""
    stock(config, *args, **options)
    config._segment_gemm = PlainAdapter(config.hf_config)
    config.r = config.lora_alpha = config._segment_gemm.rank
    if config.r > (get_lora().max_lora_rank or config.r):  # at start-up, SGLang does not check
        raise ValueError(f"r or rank_pattern asks for rank {config.r}; raise --max-lora-rank")


def read_tensor(stock: Any, adapter: Any, name: str, tensor: Tensor, targets: Any) -> None:
    if (factor := adapter.config._segment_gemm.factor(name, tensor)) is not None:
        stock(adapter, name, factor, targets)


def stack(stock: Any, adapter: Any) -> None:
    """SGLang drops a projection's factors if the one that it stacks them under has none."""
    stock(adapter)
    parts = {part for layer in adapter.layers for name in layer.weights for part in name.split(".")}
    for name in sorted(parts & STACKED_WITH.keys()):
        if not any(path.endswith(f".{name}") for path, _ in adapter.base_model.named_modules()):
            raise ValueError(
                f"target_modules has {name} without {STACKED_WITH[name]}, so SGLang would drop "
                f"it; add factors of zeros for {STACKED_WITH[name]}"
            )
