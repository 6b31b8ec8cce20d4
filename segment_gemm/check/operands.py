"""Random operands, of which a kernel and the fp32 reference each get a copy."""

from typing import Any

import torch
from torch import Tensor

from segment_gemm.scheduler.formats import ENCODINGS, SCALE_BLOCK
from segment_gemm.scheduler.tiles import ceil_div
from segment_gemm.weights.packed import pack_4bit

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
GUARD = 16  # columns after each row of an output


class Draw:
    """Values are drawn on `source` and put on `device`. The same seed gives the same ones.

    `format` is one of `DTYPES`, "fp8", "fp8-ue8m0", "fp8-channel", or a 4-bit encoding. With no
    `path` the operands are the reference's: what was rounded to 16 bits is then widened to fp32.
    """

    def __init__(self, format: str, seed: int, source: str, device: str, path: str = "") -> None:
        self.format, self.device, self.path, self.backend = format, device, path, path or "torch"
        self.dtype = next((DTYPES[name] for name in DTYPES if name in format), torch.bfloat16)
        generator = None if source == "meta" else torch.Generator(source).manual_seed(seed)
        self._random: dict[str, Any] = {"generator": generator, "device": source}
        self.tensors: list[Tensor] = []
        self.outputs: list[Tensor] = []  # with their guards

    def keep(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        widened = not self.path and dtype in DTYPES.values()
        self.tensors.append(values.to(dtype).to(self.device, torch.float32 if widened else dtype))
        return self.tensors[-1]

    def normal(self, *shape: int, std: float = 1, dtype: torch.dtype | None = None) -> Tensor:
        return self.keep(torch.randn(shape, **self._random).mul_(std), dtype or self.dtype)

    def scales(self, *shape: int, size: float = 1, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.keep((torch.rand(shape, **self._random) + 0.5) * size, dtype)

    def integers(self, least: int, most: int, *shape: int, ordered: bool = False) -> Tensor:
        values = torch.randint(least, most + 1, shape, **self._random)
        return self.keep(values.sort().values if ordered else values, torch.int32)

    def output(self, *shape: int, random: bool = False) -> Tensor:
        """A view in a buffer of NaN. It is NaN too, unless it is `random`."""
        buffer = self.normal(shape[0] + 2, *shape[1:-1], shape[-1] + GUARD)
        buffer[0] = buffer[-1] = buffer[..., shape[-1] * random :] = torch.nan
        self.outputs.append(buffer)
        return buffer[1:-1, ..., : shape[-1]]

    def matrices(self, *shape: int, weights: bool = True) -> tuple[Any, Tensor | None]:
        """In the format, with the scales that FP8 has. Weights keep a product near 1."""
        (*count, n, k), size = shape, shape[-1] ** -0.5 if weights else 1
        if self.format.startswith("fp8"):
            blocks = *count, ceil_div(n, SCALE_BLOCK) if weights else n, ceil_div(k, SCALE_BLOCK)
            blocks = (*count, n, 1) if "channel" in self.format else blocks
            dtype = E8M0 if "ue8m0" in self.format else torch.float32
            return self.normal(*shape, dtype=E4M3), self.scales(*blocks, size=size, dtype=dtype)
        if not (weights and (encoding := ENCODINGS.get(self.format))):
            return self.normal(*shape, std=size), None
        groups, name = (*count, n, ceil_div(k, encoding.group)), self.format.partition("-")[0]
        stored = {"e8m0": E8M0, "e5m3": E4M3}.get(encoding.scale, self.dtype)
        packed = pack_4bit(
            self.integers(0, 255, *count, n, k // 2).byte(),
            self.scales(*groups, dtype=stored).to(stored),
            name,
            group_size=encoding.group,
            zero_points=self.integers(0, 15, *groups).byte() if encoding.zero_points else None,
            global_scale=self.scales(*count, size=size / 4),
        )
        self.tensors += packed.buffers()
        return packed, None
