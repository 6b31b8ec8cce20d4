"""Random 4-bit weights as checkpoints store them, with their values from the formats' formulas."""

from dataclasses import dataclass

import torch
from support import DEVICE
from torch import Tensor

import segment_gemm as sg

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
KINDS = {  # format, group size, dtype of the scales, and whether there are zero points
    "mxfp4": ("mxfp4", 32, torch.uint8, False),
    "nvfp4": ("nvfp4", 16, torch.float8_e4m3fn, False),
    "g32": ("int4", 32, torch.bfloat16, False),
    "g64": ("int4", 64, torch.float16, False),
    "g128": ("int4", 128, torch.bfloat16, False),
    "g32 zp": ("int4", 32, torch.float16, True),
    "g64 zp": ("int4", 64, torch.bfloat16, True),
    "g128 zp": ("int4", 128, torch.float16, True),
}


@dataclass
class Stored:
    codes: Tensor  # one in each byte
    scales: Tensor
    format: str
    group: int
    zero_points: Tensor | None = None
    global_scale: Tensor | None = None

    def pack(self):
        return sg.pack_4bit(
            self.codes[..., ::2] | self.codes[..., 1::2] << 4,
            self.scales,
            self.format,
            group_size=self.group,
            zero_points=self.zero_points,
            global_scale=self.global_scale,
        )

    def values(self):
        group = torch.arange(self.codes.shape[2], device=DEVICE) // self.group
        scales = self.scales.double()
        if self.format == "mxfp4":
            scales = (2 ** (scales - 127)).where(scales < 255, torch.nan)
        if self.format != "int4":
            values = scales.new_tensor(E2M1)[self.codes.long()]
        elif self.zero_points is None:
            values = self.codes.double() - 8
        else:
            values = self.codes.double() - self.zero_points[..., group]
        if self.global_scale is not None:
            scales = scales * self.global_scale.reshape(len(scales), -1, 1)
        return (values * scales[..., group]).float()


def stored(kind, count, n, k):
    """The weights are about as large as those of `support.operands`."""
    format, group, dtype, asymmetric = KINDS[kind]

    def nibbles(*shape):
        return torch.randint(16, shape, dtype=torch.uint8, device=DEVICE)

    shape, global_scale = (count, n, -(-k // group)), None
    scales = (torch.rand(shape, device=DEVICE) + 0.2) / (4 * k**0.5)
    if format == "mxfp4":
        scales = scales.log2().round() + 127
    elif format == "nvfp4":
        global_scale = (torch.rand(count, n, device=DEVICE) + 1) / 4000
        scales = (scales / global_scale[..., None]).clamp(max=448)
    zero_points = nibbles(*shape) if asymmetric else None
    return Stored(nibbles(count, n, k), scales.to(dtype), format, group, zero_points, global_scale)
