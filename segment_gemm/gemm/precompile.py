"""Compiles a segment GEMM's kernels ahead of the first call."""

from collections.abc import Iterator, Sequence

import torch

from segment_gemm import kernels
from segment_gemm.runtime import calls, checks, devices, warming
from segment_gemm.runtime.operands import Operand
from segment_gemm.runtime.program import Program
from segment_gemm.runtime.rehearsal import Rehearsal, meta
from segment_gemm.scheduler import gemm as scheduler
from segment_gemm.weights.packed import PackedWeights

from .explanation import plain_call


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
    todo = [_call(shape, dtype, out_dtype, weight_column_major) for shape in weight_shapes]
    target = devices.resolve(device)
    if (path := devices.path(backend, target, checks.format_of(dtype))) != "torch":
        warming.load(program for call in todo for program in _programs(call, target, path))


def _call(
    shape: Sequence[int] | PackedWeights, dtype: torch.dtype, out: torch.dtype, column_major: bool
) -> calls.SegmentGemm[Operand]:
    if not isinstance(shape, PackedWeights):
        if not isinstance(shape, Sequence) or len(shape) != 3:
            raise ValueError(f"weight_shapes holds {shape!r}; it should be a list of 3-D shapes")
        for size in shape:
            checks.count("a size in weight_shapes", size, least=1)
    weights = shape if isinstance(shape, PackedWeights) else meta(dtype, *shape)
    n, k = weights.shape[1:] if column_major else weights.shape[:0:-1]
    return plain_call(Rehearsal(None), meta(out, 1, n), meta(dtype, 1, k), weights, 1, column_major)


def _programs(
    call: calls.SegmentGemm[Operand], device: torch.device, path: str
) -> Iterator[Program]:
    """One for each tile that the scheduler may pick for these weights."""
    facts = devices.facts(device)
    for tile in scheduler.candidates(kernels.gemm.problem_of(call), facts, path):
        program = Program(facts, device.index, path)
        kernels.gemm.segment_gemm(program, call, tile)
        yield program
