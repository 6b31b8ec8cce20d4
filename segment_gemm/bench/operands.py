"""Weights and activations, in bf16, block-scaled FP8 or 4 bits, and their product in fp32."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 128
Block = tuple[int | None, int | None]  # the rows and columns that share a scale; None for all
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def with_scales(
    random: Callable[..., Tensor],
    itemsize: int,
    *shape: int,
    std: float = 1.0,
    block: Block = (BLOCK, BLOCK),
) -> tuple[Tensor, Tensor | None]:
    """Activations [rows, K] or weights [E, N, K]. FP8 ones get a random scale for each block.

    The scales of activations are column-major, as DeepGEMM wants them.
    """
    if itemsize > 1:
        return random(*shape, std=std), None
    values = random(*shape).to(torch.float8_e4m3fn)
    if len(shape) == 2:
        spread = random(-(-shape[1] // BLOCK), shape[0]).T
    elif block == (None, None):
        spread = random(shape[0])
    else:
        sides = zip(shape[1:], block, strict=True)
        spread = random(shape[0], *(-(-size // (side or size)) for size, side in sides))
    return values, std * (0.5 + spread.float().sigmoid())


def in_fp32(values: Tensor, scale: Tensor | None) -> Tensor:
    """A matrix times its scales, which are for all of it, each row, or 1x128 or 128x128 blocks."""
    if scale is None:
        return values.float()
    if scale.ndim == 0:
        return values.float() * scale
    if len(scale) != len(values):
        scale = scale.repeat_interleave(BLOCK, 0)[: len(values)]
    if scale.shape[1] > 1:
        scale = scale.repeat_interleave(BLOCK, 1)[:, : values.shape[1]]
    return values.float() * scale


def each_in_fp32(w: Tensor, scales: Tensor | None) -> Iterator[Tensor]:
    for index, matrix in enumerate(w):
        yield in_fp32(matrix, None if scales is None else scales[index])


def product(
    x: Tensor,
    w: Tensor,
    indptr: Tensor,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
) -> Tensor:
    segments = in_fp32(x, x_scale).split(indptr.diff().tolist())
    pairs = zip(segments, each_in_fp32(w, w_scale), strict=True)
    return torch.cat([rows @ matrix.T for rows, matrix in pairs])


class FourBit(NamedTuple):
    """Weights [E, N, K] before any library has repacked them, in the terms of `pack_4bit`."""

    format: str
    codes: Tensor
    scales: Tensor
    zero_points: Tensor | None
    bias: Tensor | None
    global_scale: Tensor | None = None

    @property
    def group(self) -> int:
        return 2 * self.codes.shape[2] // self.scales.shape[2]

    def each_in_fp32(self) -> Iterator[Tensor]:
        for index, (pairs, scales) in enumerate(zip(self.codes, self.scales, strict=True)):
            codes = torch.stack((pairs & 15, pairs >> 4), 2).view(*scales.shape, -1).int()
            scales = scales.float()[:, :, None]
            if self.format == "mxfp4":
                scales = (scales - 127).exp2()
            if self.global_scale is not None:
                scales = scales * self.global_scale[index]
            if self.format != "int4":
                values = scales.new_tensor([*E2M1, *(-value for value in E2M1)])[codes]
            else:
                values = codes - (
                    8 if self.zero_points is None else self.zero_points[index, ..., None]
                )
            yield (values * scales).flatten(1)


class Base(NamedTuple):
    """A linear layer's weight: [N, K], or in 4 bits a batch of one."""

    weight: Tensor | FourBit
    scale: Tensor | None = None  # of an FP8 weight
    row_block: tuple[int, int] = (1, -1)  # in which the rows are then quantised


class Padding:
    """Where rows go when segments are padded to a multiple; if `masked`, all to one length."""

    def __init__(self, indptr: Tensor, multiple: int, masked: bool) -> None:
        lens = indptr.diff()
        room = (lens + multiple - 1) // multiple * multiple
        if masked:
            room = room.max().expand_as(room)
        self.segments, shift = torch.repeat_interleave(lens), room.cumsum(0) - room - indptr[:-1]
        self.places = torch.arange(len(self.segments), device=lens.device) + shift[self.segments]
        self.rows = (len(lens), int(room[0])) if masked else (int(room.sum()),)

    def m_indices(self) -> Tensor:
        """Each padded row's segment, or -1."""
        indices = self.places.new_full(self.rows, -1, dtype=torch.int32)
        indices[self.places] = self.segments.int()
        return indices

    def pad(self, x: Tensor) -> Tensor:
        padded = x.new_zeros((*self.rows, x.shape[1]))
        padded.view(torch.uint8).flatten(0, -2)[self.places] = x.view(torch.uint8)
        return padded

    def pad_scales(self, scale: Tensor | None) -> Tensor | None:
        if scale is None:
            return None
        padded = scale.new_ones((*self.rows, scale.shape[1]))
        padded.flatten(0, -2)[self.places] = scale
        return padded.mT.contiguous().mT
