"""Compiles a segment GEMM's kernels ahead of the first call."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from segment_gemm import kernels, runtime
from segment_gemm.runtime import checks, devices
from segment_gemm.runtime.operands import Operand
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler import Device
from segment_gemm.scheduler import gemm as scheduler
from segment_gemm.weights.packed import PackedWeights, opened

from .explanation import plain_call
from .wrapper import check_packed

# Each is a tenth more than the last, and no tile's range of row counts falls between two.
ROW_COUNTS = sorted({int(1.1**power) for power in range(140)})


def warmup(
    weight_shapes: Sequence[Sequence[int] | PackedWeights],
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
    For 4-bit weights, pass them in place of their shape.
    """
    checks.floating("dtype", checks.result_dtype(dtype))
    checks.floating("out_dtype", out_dtype := out_dtype or checks.result_dtype(dtype))
    for shape in weight_shapes:
        if isinstance(shape, PackedWeights):
            x = torch.empty(0, shape.shape[2], dtype=dtype, device=shape.device)
            check_packed(x, opened(shape), weight_column_major)
            continue
        if not isinstance(shape, Sequence) or len(shape) != 3:
            raise ValueError(f"weight_shapes holds {shape!r}; it should be a list of 3-D shapes")
        for size in shape:
            checks.count("a size in weight_shapes", size, least=1)
    target = devices.resolve(device)
    path = devices.path(backend, target, checks.format_of(dtype))
    if path == "torch":
        return
    facts = devices.facts(target)
    load(
        program
        for shape in weight_shapes
        for program in programs(
            shape, dtype, out_dtype, weight_column_major, facts, path, target.index
        )
    )


def load(todo: Iterable[Program]) -> None:
    """Compile programs, with a progress bar once it takes more than two seconds."""
    for program in tqdm(list(todo), "segment_gemm: compiling", delay=2, leave=False):
        program.load()


def distinct(programs: Iterable[Program]) -> Iterator[Program]:
    """Those that launch a kernel which no earlier one does."""
    seen: set[object] = set()
    for program in programs:
        needed = [runtime.compiler.specialization(launch) for launch in program.launches]
        if not seen.issuperset(needed):
            seen.update(needed)
            yield program


def meta(dtype: torch.dtype, *shape: int) -> Tensor:
    """A tensor with no memory, to describe an argument of a call that is only compiled."""
    return torch.empty(shape, dtype=dtype, device="meta")


def programs(
    shape: Sequence[int] | PackedWeights,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    column_major: bool,
    device: Device,
    path: str,
    index: int | None = None,
) -> Iterator[Program]:
    """One program for each tile that the scheduler may pick for these weights."""
    weights = shape if isinstance(shape, PackedWeights) else [Operand.dense(2, dtype, *shape)]
    _, n, k = shape.shape if isinstance(shape, PackedWeights) else shape
    n, k = (n, k) if column_major else (k, n)
    out, x = Operand.dense(0, out_dtype, 1, n), Operand.dense(1, dtype, 1, k)
    call = plain_call(out, x, weights, 1, column_major)
    for tile in scheduler.candidates(kernels.gemm.problem_of(call), device, path):
        program = Program(device, index, path)
        kernels.gemm.segment_gemm(program, call, tile)
        yield program
