"""FP8: quantising, and the forms that scales may take."""

import torch
from torch import Tensor

from . import checks, devices, kernels, ops
from .reference import fp8 as reference
from .scheduler.tiles import SCALE_BLOCK, ceil_div

BLOCKS = ((1, SCALE_BLOCK), (SCALE_BLOCK, SCALE_BLOCK), (1, -1))


def quantize_fp8(
    x: Tensor, block: tuple[int, int], *, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """e4m3 values and fp32 multipliers whose product is `x`, which is 2-D or 3-D.

    Each `block` of the last two axes, (1, 128), (128, 128) or (1, -1) for whole rows, gets the
    multiplier that takes its largest magnitude to 448; one of zeros gets 1.
    """
    if not isinstance(block, tuple | list) or tuple(block) not in BLOCKS:
        raise ValueError(f"block is {block!r}; it should be one of {BLOCKS}")
    checks.tensor("x", x, 3 if isinstance(x, Tensor) and x.ndim == 3 else 2, checks.FLOATS)
    *items, m, k = x.shape
    checks.count("the length of x's rows", k, least=1)
    shape = *items, ceil_div(m, block[0]), 1 if block[1] == -1 else ceil_div(k, block[1])
    scales = x.new_empty(shape, dtype=torch.float32)
    values = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    return values, _quantize(scales, values, x, *block, backend)


@ops.define(
    "quantize_fp8(Tensor(a!) scales, Tensor(b!) values, Tensor x, int rows, int columns, "
    "str backend)",
    lambda scales, *args: scales,
)
def _quantize(
    scales: Tensor, values: Tensor, x: Tensor, rows: int, columns: int, backend: str
) -> object:
    if devices.path(backend, x.device, fp8=True) != "torch":
        return kernels.program.run(kernels.fp8.build_quantize, scales, values, x, (rows, columns))
    if x.numel():
        reference.quantize(values, scales, x, (rows, columns))
    return None


def _check_scale(
    name: str, scale: Tensor | None, of: Tensor, forms: dict[str, tuple[int, ...]]
) -> None:
    if scale is None:
        return
    if of.dtype not in checks.FP8:
        raise ValueError(f"{name} is for FP8 operands, and these are {of.dtype}; it should be None")
    checks.tensor(name, scale, getattr(scale, "ndim", 0), (torch.float32,), of.device)
    if not any(scale.shape == shape for shape in forms.values()):
        accepted = ", ".join(f"{shape} for {meaning}" for meaning, shape in forms.items())
        raise ValueError(f"{name} has shape {tuple(scale.shape)}; it should be one of: {accepted}")


def check_x_scale(scale: Tensor | None, x: Tensor) -> None:
    *rows, k = x.shape
    forms = {
        "the whole tensor": (),
        "each row": (*rows, 1),
        "1x128 blocks": (*rows, ceil_div(k, SCALE_BLOCK)),
    }
    _check_scale("x_scale", scale, x, forms)


def check_w_scale(
    name: str, scale: Tensor | None, like: Tensor, shape: tuple[int, ...], column_major: bool = True
) -> None:
    """For weights of `shape`, with the dtype and device of `like`."""
    count, rows, columns = shape
    forms = {
        "each weight": (count,),
        "each output channel": (count, rows, 1) if column_major else (count, 1, columns),
        "128x128 blocks": (count, ceil_div(rows, SCALE_BLOCK), ceil_div(columns, SCALE_BLOCK)),
    }
    _check_scale(name, scale, like, forms)
