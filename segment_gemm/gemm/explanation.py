"""Says which path and tile a segment GEMM would take, and why."""

from typing import Any

import torch
from torch import Tensor

from segment_gemm import kernels
from segment_gemm.runtime import calls, checks
from segment_gemm.runtime.operands import Operand
from segment_gemm.runtime.rehearsal import Rehearsal, meta, why_torch
from segment_gemm.scheduler import gemm as scheduler
from segment_gemm.scheduler import path_for
from segment_gemm.weights.packed import PackedWeights

from .wrapper import AnyWeights, segment_gemm, weight_fields


def explain(
    x: Tensor,
    weights: AnyWeights,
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
    call = plain_call(rehearsal, out, x, weights, batch_size, weight_column_major)
    device = rehearsal.device
    path = path_for(backend, device, call.format)
    if path == "torch":
        return scheduler.Choice(path, None, why_torch(backend))
    return scheduler.choose(kernels.gemm.problem_of(call), device, path)


def weights_stand_in(rehearsal: Rehearsal, name: str, weights: Any) -> Any:
    """`Rehearsal.stand_in`, for weights that may be 4-bit."""
    if not isinstance(weights, PackedWeights):
        return rehearsal.stand_in(name, weights)
    copy = PackedWeights(weights.shape, weights.encoding, "meta")
    copy.words, copy.scales = rehearsal.stand_in(name, [weights.words, weights.scales])
    return copy


def plain_call(
    rehearsal: Rehearsal,
    out: Tensor | None,
    x: Tensor,
    weights: AnyWeights,
    count: int,
    column_major: bool,
) -> calls.SegmentGemm[Operand]:
    """It has been checked. The form of the metadata changes neither the tile nor the code."""
    x = rehearsal.stand_in("x", x)
    *bank, others = (rehearsal.stand_in("weights", each) for each in weight_fields(weights, None))
    metadata = meta(torch.int32, count := checks.count("batch_size", count))
    call = calls.SegmentGemm(
        out=rehearsal.stand_in("out", out),
        x=x,
        weights=calls.Weights(*bank),
        other_weights=others,
        offsets=metadata,
        indices=metadata,
        x_scale=None,
        form="lens",
        count=count,
        column_major=column_major,
        fill=True,
        backend="auto",
        check=False,
    )
    operands: calls.SegmentGemm[Operand] = segment_gemm.operands(call)
    return operands
