"""What can be done before a call: say which path it would take, and compile its kernels."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from . import checks, devices, kernels
from .kernels.operands import Operand
from .scheduler import Device
from .scheduler import gemm as scheduler
from .wrapper import Weights, check_operands, listed


def explain(
    x: Tensor,
    weights: Weights,
    batch_size: int,
    weight_column_major: bool,
    out: Tensor | None = None,
    *,
    backend: str = "auto",
) -> scheduler.Choice:
    """The `path`, `tile` and `reason` of `SegmentGEMMWrapper.run` with these arguments."""
    tensors = listed(weights)
    shape = check_operands(x, tensors, weight_column_major)
    batch_size = checks.count("batch_size", batch_size)
    path = devices.path(backend, x.device, x.itemsize == 1)
    if path == "torch":
        reason = "it was asked for" if backend == "torch" else "the tensors are on the CPU"
        return scheduler.Choice(path, None, reason)
    result = Operand.dense(0, checks.result_dtype(x.dtype), *shape)
    if out is not None:
        result = Operand.of(0, checks.output(out, x, shape))
    operands = [Operand.of(2, w if weight_column_major else w.mT) for w in tensors]
    separate = tensors[0].ndim == 2
    w = kernels.directory.as_bank(operands) if separate else operands[0]
    problem = kernels.gemm.problem_of(result, Operand.of(1, x), w, batch_size, separate)
    return scheduler.choose(problem, devices.facts(x.device), path)


def warmup(
    weight_shapes: Sequence[Sequence[int]],
    dtype: torch.dtype = torch.bfloat16,
    *,
    weight_column_major: bool = True,
    out_dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    backend: str = "auto",
) -> None:
    """Compile every kernel that a segment GEMM can choose for weights of these 3-D shapes.

    Afterwards no number of rows or segments, and no form of metadata, causes compilation.
    Operands are taken to be laid out as new tensors are. Nothing is allocated or launched.
    """
    checks.floating("dtype", checks.result_dtype(dtype))
    checks.floating("out_dtype", out_dtype := out_dtype or checks.result_dtype(dtype))
    for shape in weight_shapes:
        if not isinstance(shape, Sequence) or len(shape) != 3:
            raise ValueError(f"weight_shapes holds {shape!r}; it should be a list of 3-D shapes")
        for size in shape:
            checks.count("a size in weight_shapes", size, least=1)
    target = devices.resolve(device)
    path = devices.path(backend, target, dtype.itemsize == 1)
    if path == "torch":
        return
    options = dtype, out_dtype, weight_column_major, devices.facts(target), path
    load([p for shape in weight_shapes for p in programs(shape, *options, target.index)])


def load(todo: list[Any]) -> None:
    """Compile programs, with a progress bar once it takes more than two seconds."""
    for program in tqdm(todo, "segment_gemm: compiling", delay=2, leave=False):
        program.load()


def programs(
    shape: Sequence[int],
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    column_major: bool,
    device: Device,
    path: str,
    index: int | None = None,
) -> Iterator[Any]:
    """One program for each tile that the scheduler may pick for these weights."""
    weights = Operand.dense(2, dtype, *shape)
    w = weights if column_major else weights.transposed()
    out, x = Operand.dense(0, out_dtype, 1, w.shape[1]), Operand.dense(1, dtype, 1, w.shape[2])
    args = (
        out,
        x,
        [weights],
        Operand.dense(3, torch.int32, 1),
        None,
        None,
        None,
        "lens",
        1,
        column_major,
        True,
    )
    for tile in scheduler.candidates(kernels.gemm.problem_of(out, x, w, 1), device, path):
        program = kernels.program.Program(device, index)
        kernels.gemm.build(program, *args, path, tile)
        yield program
