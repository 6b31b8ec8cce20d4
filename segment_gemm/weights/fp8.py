"""Quantised experts as a layer holds them: FP8 here, and 4-bit as `PackedWeights`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from segment_gemm.runtime import checks
from segment_gemm.scheduler.formats import SCALE_BLOCK
from segment_gemm.scheduler.tiles import ceil_div

from .packed import PackedWeights


class Fp8Weights(nn.Module):
    """e4m3 weights [E, N, K] and their fp32 scales, with the methods of `PackedWeights`.

    `height` rows share a scale, 1 or 128. So do 128 columns if it is `grouped`, and otherwise all.
    The buffers are integers, which no cast of the module rounds and which, unlike FP8, unpickle.
    """

    value_bits: Tensor
    scale_bits: Tensor

    def __init__(
        self, shape: Sequence[int], height: int, grouped: bool, device: torch.device
    ) -> None:
        super().__init__()
        count, n, k = self.shape = torch.Size(shape)
        self.height, self.grouped = height, grouped
        scales = count, ceil_div(n, height), ceil_div(k, SCALE_BLOCK) if grouped else 1
        self.register_buffer("value_bits", torch.empty(shape, dtype=torch.uint8, device=device))
        self.register_buffer("scale_bits", torch.empty(scales, dtype=torch.int32, device=device))

    @property
    def values(self) -> Tensor:
        return self.value_bits.view(torch.float8_e4m3fn)

    @property
    def scales(self) -> Tensor:
        return self.scale_bits.view(torch.float32)

    @property
    def device(self) -> torch.device:
        return self.value_bits.device

    @property
    def is_meta(self) -> bool:
        return self.value_bits.is_meta

    @property
    def encoding(self) -> str:
        return f"fp8-{self.height}x{SCALE_BLOCK}" if self.grouped else "fp8-rows"

    @property
    def group_size(self) -> int:
        """The columns can be cut at multiples of this."""
        return SCALE_BLOCK if self.grouped else 1

    def dequantize(self) -> Tensor:
        """The weights in fp32."""
        (_, n, k), scales = self.shape, self.scales.repeat_interleave(self.height, 1)
        return self.values.float() * scales.repeat_interleave(self.group_size, 2)[:, :n, :k]

    def part(self, experts: range, rows: Sequence[int], columns: range) -> "Fp8Weights":
        """A copy of some of the weights. `columns` is a run that starts at the start of a group."""
        height = block_height([row // self.height for row in rows], self.height)
        shape = len(experts), len(rows), len(columns)
        result = Fp8Weights(shape, height, self.grouped, self.device)
        chosen = torch.tensor(rows, device=self.device)
        first = columns.start // SCALE_BLOCK if self.grouped else 0
        groups = slice(first, first + result.scale_bits.shape[2])
        for at, expert in enumerate(experts):
            result.value_bits[at] = self.value_bits[expert, chosen, columns.start : columns.stop]
            result.scale_bits[at] = self.scale_bits[expert, chosen[::height] // self.height, groups]
        return result

    def check_saved(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Raises unless the entries under `prefix`, if there are any, can be loaded whole."""
        own = dict(self.named_buffers(prefix.removesuffix(".")))
        if own.keys() & state_dict.keys():
            for key, buffer in own.items():
                if key not in state_dict:
                    raise ValueError(f"the state has no {key}, without which {self} cannot be read")
                checks.tensor(key, state_dict[key], 3, (buffer.dtype,))
                checks.shape(key, state_dict[key], tuple(buffer.shape))

    def extra_repr(self) -> str:
        return f"{list(self.shape)}, {self.encoding}"


Quantized = PackedWeights | Fp8Weights


def block_height(blocks: Sequence[object], height: int) -> int:
    """`height` if each run of that many rows comes from one block, given each row's; or else 1."""
    whole = all(block == blocks[at - at % height] for at, block in enumerate(blocks))
    return height if whole else 1


def operands(w13: Tensor | Quantized, w2: Tensor | Quantized) -> dict[str, Any]:
    """The arguments of `fused_experts` that stand for these weights."""
    if isinstance(w13, Fp8Weights) and isinstance(w2, Fp8Weights):
        return {"w13": w13.values, "w2": w2.values, "w13_scale": w13.scales, "w2_scale": w2.scales}
    return {"w13": w13, "w2": w2}


def hold(module: nn.Module, weights: Sequence[Quantized], dtype: torch.dtype) -> None:
    """Make `weights` the module's w13 and w2, for rows of `dtype`."""
    module.register_load_state_dict_pre_hook(_check_saved)
    for name, value in zip(("w13", "w2"), weights, strict=True):
        if hasattr(module, name):
            delattr(module, name)
        module.add_module(name, value)
    # Casts of the module change this empty tensor, as they would change plain weights.
    like_rows = torch.empty(0, dtype=dtype, device=weights[0].device)
    module.register_buffer("like_rows", like_rows)


def dtype_of(layer: Any) -> torch.dtype:
    """Of the rows that an `MoE` takes, or one rank's part of it."""
    dtype: torch.dtype = (layer.w2 if isinstance(layer.w2, Tensor) else layer.like_rows).dtype
    return dtype


def _check_saved(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Before the module loads anything, so that a refusal leaves all of it as it was."""
    for name, child in module.named_modules():
        if isinstance(child, Quantized):
            child.check_saved(state_dict, f"{prefix}{name}.")
