"""Says which path and tile a segment GEMM would take, and why."""

from typing import Any

import torch
from torch import Tensor

from segment_gemm import kernels
from segment_gemm.runtime import calls, checks
from segment_gemm.runtime.operands import Operand
from segment_gemm.runtime.rehearsal import Rehearsal, why_torch
from segment_gemm.scheduler import gemm as scheduler
from segment_gemm.scheduler import path_for
from segment_gemm.weights.packed import PackedWeights, opened

from .wrapper import Weights, check_operands, check_packed, listed


def explain(
    x: Tensor,
    weights: Weights | PackedWeights,
    batch_size: int,
    weight_column_major: bool,
    out: Tensor | None = None,
    *,
    backend: str = "auto",
    gpu: str | None = None,
) -> scheduler.Choice:
    """The `path`, `tile` and `reason` of `SegmentGEMMWrapper.run` with these arguments.

    Any tensor may be a meta tensor. `gpu` names a GPU to answer for, such as "H100", in place of
    the tensors' own device.
    """
    rehearsal = Rehearsal(gpu)
    x = rehearsal.stand_in("x", x)
    operands: list[Operand] | PackedWeights
    if isinstance(weights, PackedWeights):
        operands = weights_stand_in(rehearsal, "weights", weights)
        shape = check_packed(x, opened(operands), weight_column_major)
    else:
        tensors = rehearsal.stand_in("weights", listed(weights))
        shape = check_operands(x, tensors, weight_column_major)
        operands = [Operand.of(2, w) for w in tensors]
    batch_size = checks.count("batch_size", batch_size)
    result = Operand.of(0, checks.output(rehearsal.stand_in("out", out), x, shape))
    device = rehearsal.device
    path = path_for(backend, device, checks.format_of(x.dtype))
    if path == "torch":
        return scheduler.Choice(path, None, why_torch(backend))
    call = plain_call(result, Operand.of(1, x), operands, batch_size, weight_column_major)
    return scheduler.choose(kernels.gemm.problem_of(call), device, path)


def weights_stand_in(rehearsal: Rehearsal, name: str, weights: Any) -> Any:
    """`Rehearsal.stand_in`, for weights that may be 4-bit."""
    if not isinstance(weights, PackedWeights):
        return rehearsal.stand_in(name, weights)
    copy = PackedWeights(weights.shape, weights.encoding, "meta")
    copy.words, copy.scales = rehearsal.stand_in(name, [weights.words, weights.scales])
    return copy


def plain_call(
    out: Operand, x: Operand, weights: list[Operand] | PackedWeights, count: int, column_major: bool
) -> calls.SegmentGemm[Operand]:
    """The form of the metadata changes neither the tile nor the compiled code."""
    if isinstance(weights, PackedWeights):
        call = plain_call(out, x, [Operand.of(2, weights.words)], count, column_major)
        fields: dict[str, Any] = vars(call) | {"w_scale": Operand.of(4, weights.scales)}
        return calls.PackedSegmentGemm(**fields, encoding=weights.encoding, depth=weights.shape[2])
    return calls.SegmentGemm(
        out=out,
        x=x,
        weights=weights,
        offsets=Operand.dense(3, torch.int32, count),
        indices=None,
        x_scale=None,
        w_scale=None,
        form="lens",
        count=count,
        column_major=column_major,
        fill=True,
        backend="auto",
        check=False,
    )
