"""A PEFT adapter, for an engine that knows only plain pairs of factors, all of one rank."""

import re

import torch.nn.functional as F
from torch import Tensor

from segment_gemm.lora.peft import config, keys
from segment_gemm.lora.peft.keys import Role

_RANK_AXES = {Role.A: -2, Role.EMBEDDING_A: -2, Role.B: -1, Role.EMBEDDING_B: -1}
# The settings that put other tensors in a file.
_SETTINGS = {
    Role.B_BIAS: "lora_bias",
    Role.MAGNITUDE: "use_dora",
    Role.TOKENS: "trainable_token_indices",
    Role.SAVED: "modules_to_save, bias or task_type",
    Role.BASE: "bias or modules_to_save",
}
# PEFT saves these frozen weights beside any factors on an embedding or the head.
_FROZEN = re.compile(r"(embed_tokens|lm_head)\.base_layer\.weight$")


class PlainAdapter:
    """Every setting is either applied to the factors, or refused by name with a ValueError."""

    def __init__(self, raw_config: object) -> None:
        self.config = parsed = config.parse(raw_config)
        self.rank = int(max([parsed.rank or 0, *parsed.rank_pattern.values.values()]))
        for setting, value in (("use_dora", parsed.dora), ("target_parameters", parsed.parameters)):
            if value:
                raise _refusal(f"the config sets {setting}")

    def factor(self, name: str, tensor: Tensor) -> Tensor | None:
        """Padded to `rank`, and for a B, times its module's scale. None if it plays no part."""
        key = keys.parse(re.sub(r"\.lora_[AB]$", r"\g<0>.weight", name))
        if key is None or _FROZEN.search(name):
            return None
        if (axis := _RANK_AXES.get(key.role)) is None:
            raise _refusal(f"{name} comes of {_SETTINGS[key.role]}")
        if key.role is Role.EMBEDDING_A and self.config.keeps_ties:
            raise _refusal("the config sets ensure_weight_tying")
        # An empty tensor stands for an absent one, and Inkling may stack four projections' A.
        if not tensor.numel() or (axis == -2 and key.path.endswith("qkvr")):
            return tensor
        self.config.check_rank(key.path, rank := tensor.shape[axis])
        scaled = tensor if axis == -2 else tensor * self.config.scale(key.path, rank)
        padding = (0, 0) * (axis == -2) + (0, self.rank - rank)
        return scaled if rank == self.rank else F.pad(scaled, padding)  # that would copy it


def _refusal(what: str) -> ValueError:
    return ValueError(f"{what}, which this engine cannot apply; {config.MERGE}")
