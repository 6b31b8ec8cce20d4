"""Checks of arguments. Each error names the argument, what it was and what it should be."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from segment_gemm.scheduler import formats
from segment_gemm.scheduler.formats import SCALE_BLOCK, Format
from segment_gemm.scheduler.tiles import ceil_div

from .sizes import Size
from .torch_compat import share_storage

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FORMATS = {
    torch.bfloat16: formats.HALF,
    torch.float16: formats.HALF,
    torch.float32: formats.FP32,
    **dict.fromkeys(FP8, formats.FP8),
}
SCALES = (torch.float32, torch.float8_e8m0fnu)  # of FP8 operands; the second is DeepGEMM's ue8m0
INTEGERS = (torch.int32, torch.int64)
MAX_SIZE = 2**30  # rows, segments, weights, K or N: the limit of a ragged TMA descriptor
MAX_LISTED = 4096  # tensors in a list


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


@dataclass(frozen=True)
class StandIn:
    """All that a check may ask of a tensor, with sizes that may be symbolic. See `sizes`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    def new_empty(self, shape: Sequence[int], dtype: torch.dtype) -> "StandIn":
        return StandIn(tuple(shape), dtype, self.device)


def ndim_of(value: Any) -> int | None:
    """None if it is no tensor."""
    return value.ndim if isinstance(value, (Tensor, StandIn)) else None


def tensor(
    name: str,
    value: object,
    ndim: int,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device | None = None,
) -> None:
    if not isinstance(value, (Tensor, StandIn)):
        raise TypeError(f"{name} is a {type(value).__name__}; it should be a torch.Tensor")
    if value.dtype not in dtypes:
        wanted = " or ".join(str(dtype) for dtype in dtypes)
        raise TypeError(f"{name} has dtype {value.dtype}; it should be {wanted}")
    if value.ndim != ndim:
        raise ValueError(f"{name} has shape {tuple(value.shape)}; it should be {ndim}-D")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}; it should be on {device}, like the input")


def floating(name: str, dtype: object) -> None:
    if dtype not in FLOATS:
        raise TypeError(f"{name} is {dtype}; it should be one of {FLOATS}")


def shape(name: str, value: Shaped, wanted: tuple[int, ...]) -> None:
    if value.shape != wanted:
        raise ValueError(f"{name} has shape {tuple(value.shape)}; it should be {wanted}")


def format_of(dtype: torch.dtype) -> Format:
    """The format of a GEMM whose weights have `dtype`."""
    return FORMATS[dtype]


def partners(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    """The dtypes that an operand of `dtype` can be multiplied with."""
    return FP8 if dtype in FP8 else (dtype,)


def result_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype in FP8 else dtype


def output(out: Tensor | None, x: Tensor, wanted: tuple[int, ...]) -> Tensor:
    """`out`, checked, or a new tensor for a product of `x`."""
    if out is None:
        return x.new_empty(wanted, dtype=result_dtype(x.dtype))
    tensor("out", out, len(wanted), FLOATS, x.device)
    shape("out", out, wanted)
    return out


def count(name: str, value: int, least: int = 0, most: int = MAX_SIZE) -> int:
    if not isinstance(value, (int, torch.SymInt, Size)):
        if not hasattr(value, "__index__"):
            raise TypeError(f"{name} is a {type(value).__name__}; it should be an integer")
        value = operator.index(value)
    if not least <= value <= most:
        raise ValueError(f"{name} is {value}; it should be from {least} to {most}")
    return value


def metadata(name: str, value: Tensor, entries: int, device: torch.device) -> None:
    """An integer vector of at least `entries`, on the host or on `device`."""
    tensor(name, value, 1, INTEGERS)
    if not value.is_cpu and value.device != device:
        raise ValueError(f"{name} is on {value.device}; it should be on {device} or the CPU")
    if value.shape[0] < entries:
        raise ValueError(f"{name} has {value.shape[0]} entries; it should have at least {entries}")


def per_slot(
    name: str,
    values: Tensor | None,
    dtypes: tuple[torch.dtype, ...],
    like: Tensor,
    slices: int,
    slots: int,
) -> None:
    """A table of LoRA's, with an entry for each slot and perhaps a row for each slice."""
    if values is not None:
        by_slice = ndim_of(values) == 2
        tensor(name, values, 2 if by_slice else 1, dtypes, like.device)
        if values.shape[-1] < slots or (by_slice and values.shape[0] != slices):
            raise ValueError(
                f"{name} has shape {tuple(values.shape)}; it should be ({slots},) or "
                f"({slices}, {slots})"
            )


def not_capturing(what: str, like: Tensor) -> None:
    if like.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError(f"{what} cannot be captured in a CUDA graph: a replay would not repeat it")


def in_range(name: str, values: np.ndarray, least: int, most: int, meaning: str) -> None:
    if values.size and (values.min() < least or values.max() > most):
        at = np.argwhere((values < least) | (values > most))[0].tolist()
        raise ValueError(
            f"{name}{at} is {values[tuple(at)]}; it should be from {least} to {most} ({meaning})"
        )


def ids(name: str, values: Tensor, count: int, noun: str) -> None:
    """If they are on the host. Engines mark padding with -1 or with the count itself."""
    if values.is_cpu:
        in_range(name, values.numpy(), -1, count, f"-1 and {count} mean no {noun}")


def offsets(name: str, values: np.ndarray, lengths: bool, rows: int) -> None:
    in_range(name, values, 0, rows, "the number of rows")
    if lengths:
        if (total := values.sum(dtype=np.int64)) > rows:
            raise ValueError(f"{name} sums to {total}; it should sum to at most the {rows} rows")
    elif len(drops := np.flatnonzero(values[1:] < values[:-1])):
        at = drops[0] + 1
        raise ValueError(
            f"{name}[{at}] is {values[at]}, after {values[at - 1]}; it should never decrease"
        )


def _scale(name: str, scale: Tensor | None, of: Tensor, forms: dict[str, tuple[int, ...]]) -> None:
    if scale is None:
        return
    if of.dtype not in FP8:
        raise ValueError(f"{name} is for FP8 operands, and these are {of.dtype}; it should be None")
    tensor(name, scale, getattr(scale, "ndim", 0), SCALES, of.device)
    if not any(scale.shape == shape for shape in forms.values()):
        accepted = ", ".join(f"{shape} for {meaning}" for meaning, shape in forms.items())
        raise ValueError(f"{name} has shape {tuple(scale.shape)}; it should be one of: {accepted}")


def scales_given(operand: Tensor, **scales: Tensor | None) -> None:
    """Without its scales, a quantised operand gives a result that is off by orders of magnitude."""
    for name, scale in scales.items():
        if scale is None and operand.dtype in FP8:
            raise ValueError(
                f"{name} is None; an FP8 operand needs its scales, as quantize_fp8 returns them. "
                "If it was only cast, pass ones"
            )


def x_scale(scale: Tensor | None, x: Tensor) -> None:
    *rows, k = x.shape
    forms = {
        "the whole tensor": (),
        "each row": (*rows, 1),
        "1x128 blocks": (*rows, ceil_div(k, SCALE_BLOCK)),
    }
    _scale("x_scale", scale, x, forms)


def w_scale(
    name: str,
    scale: Tensor | None,
    like: Tensor,
    shape: tuple[int, ...],
    column_major: bool = True,
    by_row_blocks: bool = False,
) -> None:
    """For weights of `shape`, a bank or one matrix, with the dtype and device of `like`."""
    *count, rows, columns = shape
    forms = {
        "each weight": (*count,),
        "each output channel": (*count, rows, 1) if column_major else (*count, 1, columns),
        "128x128 blocks": (*count, ceil_div(rows, SCALE_BLOCK), ceil_div(columns, SCALE_BLOCK)),
    }
    if by_row_blocks:
        forms["1x128 blocks"] = (*count, rows, ceil_div(columns, SCALE_BLOCK))
    _scale(name, scale, like, forms)


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Without a sync. The copy is not pinned, so the caller may change `values` at once."""
    return values.clone().to(device, non_blocking=True)


def _span(value: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True))
    return value.data_ptr(), value.data_ptr() + (last + 1) * value.itemsize


def _overlap(a: Tensor, b: Tensor) -> bool:
    """May be true of disjoint views, but not of row or column ranges of one matrix."""
    (a_start, a_end), (b_start, b_end) = _span(a), _span(b)
    if not (a.numel() and b.numel()) or a_end <= b_start or b_end <= a_start:
        return False
    if a.ndim == b.ndim == 2 and a.stride() == b.stride() and a.itemsize == b.itemsize:
        axis = int(a.stride(1) <= a.stride(0))
        pitch, step = a.stride(1 - axis), a.stride(axis)
        gap = (b_start - a_start) // a.itemsize % pitch
        after = (a.shape[axis] - 1) * step < gap < pitch - (b.shape[axis] - 1) * step
        return not (after or (step and pitch % step == 0 and gap % step))
    return True


def writable(name: str, out: Tensor, inputs: Iterable[tuple[str, Tensor]]) -> None:
    """CTAs write `out` while others still read, so it must not share memory with an input."""
    strides = out.stride()
    if 0 in strides and any(n > 1 and not s for n, s in zip(out.shape, strides, strict=True)):
        if out.numel():
            raise ValueError(f"{name} has strides {strides}; its elements should be distinct")
    for other, value in inputs:
        if share_storage(out, value) and _overlap(out, value):
            raise ValueError(f"{name} shares memory with {other}; it should be separate")
