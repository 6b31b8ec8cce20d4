"""What can be done before a LoRA call: say what it would launch, and compile its kernels."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from segment_gemm.gemm.explanation import weights_stand_in
from segment_gemm.runtime import calls, checks, devices, warming
from segment_gemm.runtime.rehearsal import Explanation, Rehearsal, meta
from segment_gemm.scheduler.linear import row_ranges
from segment_gemm.scheduler.lora import keeps_rank_first
from segment_gemm.weights.packed import PackedWeights, fields_of

from . import delta, fused_linear, planning
from .delta import Slices

ROW_COUNTS = sorted({*warming.ROW_COUNTS, *row_ranges()})


def explain(
    x: Tensor,
    weight: Tensor | PackedWeights | None,
    a: Slices,
    b: Slices,
    plan: planning.Plan,
    *,
    w_scale: Tensor | None = None,
    x_fp8: Tensor | None = None,
    x_scale: Tensor | None = None,
    bias: Tensor | None = None,
    ranks: Tensor | None = None,
    scales: Tensor | None = None,
    affine: Slices = (),
    out: Tensor | None = None,
    backend: str = "auto",
    gpu: str | None = None,
) -> Explanation:
    """The `path`, `form`, `reason` and `launches` of `linear` with these arguments.

    With `weight=None` it explains `add_delta`, whose `y` is `out`, or by default a new tensor.
    Any tensor may be a meta tensor. `gpu` names a GPU to answer for, such as "H100", in place of
    the tensors' own device. Nothing is allocated, compiled or launched.
    """
    rehearsal = Rehearsal(gpu)
    given = {"x": x, "a": a, "b": b, "ranks": ranks, "scales": scales, "affine": affine}
    args = {name: rehearsal.stand_in(name, value) for name, value in given.items()}
    lora = calls.LinearAdapters(*delta.lora_fields(plan, a, b))
    args["plan"] = replace(plan, _buffer=rehearsal.stand_in("plan", lora.plan))
    args["backend"], out = backend, rehearsal.stand_in("out", out)
    base = {"weight": weight, "bias": bias, "w_scale": w_scale, "x_fp8": x_fp8, "x_scale": x_scale}
    if weight is not None:
        args |= {name: weights_stand_in(rehearsal, name, value) for name, value in base.items()}
        return rehearsal.run(functools.partial(fused_linear.linear, out=out, **args), backend)
    if name := next((name for name, value in base.items() if value is not None), None):
        raise ValueError(f"{name} is that of lora.linear; pass its weight as well, or leave it out")
    if out is None:
        checks.tensor("x", x, 2, checks.FLOATS)
        widths = (each.shape[-2] for each in lora.b if (checks.ndim_of(each) or 0) > 1)
        out = meta(x.dtype, x.shape[0], sum(widths))
    return rehearsal.run(functools.partial(delta.add_delta, out, **args), backend)


def warmup(
    d_in: int,
    d_outs: Sequence[int],
    max_rank: int,
    dtype: torch.dtype = torch.bfloat16,
    *,
    num_slots: int,
    ranks: bool = False,
    scales: bool = False,
    affine: bool = False,
    linear: bool = False,
    bias: bool = False,
    weight: Tensor | PackedWeights | None = None,
    w_scale: Tensor | None = None,
    rank_first: bool = False,
    out_dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> None:
    """Compile `plan`, `add_delta`, `shrink` and `expand` for one projection and any token count.

    `ranks`, `scales` and `affine` say whether the calls will pass them, the scales in fp32.
    `linear` also compiles that call, with a `bias` or without. If its weight is quantised, pass
    the `weight` and any `w_scale`, which may be on the meta device. `out_dtype` is that of `y`, if
    it is not `dtype`. `rank_first` says that each `b` will be the `.mT` of [slots, R, out].
    """
    checks.floating("dtype", dtype)
    for name, size in (("d_in", d_in), ("max_rank", max_rank), *(("d_outs", n) for n in d_outs)):
        checks.count(name, size, least=1)
    checks.count("the number of d_outs", len(d_outs), least=1)
    checks.count("num_slots", num_slots, 1, planning.MAX_SLOTS)
    for name, given in (("bias", bias or None), ("weight", weight), ("w_scale", w_scale)):
        if given is not None and not linear:
            raise ValueError(f"{name} is that of lora.linear; pass linear=True as well, or omit it")
    checks.floating("out_dtype", out_dtype := out_dtype or dtype)
    if linear and out_dtype != dtype:
        raise ValueError(f"out_dtype is {out_dtype}, but lora.linear gives {dtype}; leave one out")
    a = [meta(dtype, num_slots, max_rank, d_in) for _ in d_outs]
    by_rank = [meta(dtype, num_slots, max_rank, width).mT for width in d_outs]
    by_output = [meta(dtype, num_slots, width, max_rank) for width in d_outs]
    b, facts = by_rank if rank_first else by_output, devices.facts(devices.resolve(device))
    of_a_pool = by_rank if keeps_rank_first(max_rank, checks.format_of(dtype), facts) else by_output
    weight = meta(dtype, sum(d_outs), d_in) if weight is None else weight
    base = weights_stand_in(Rehearsal(None), "weight", weight)
    w_scale = Rehearsal(None).stand_in("w_scale", w_scale)
    biases = meta(dtype, sum(d_outs)) if bias else None
    tables: dict[str, Any] = {
        "ranks": meta(torch.int32, num_slots) if ranks else None,
        "scales": meta(torch.float32, num_slots) if scales else None,
        "affine": [meta(torch.float32, num_slots, 2, width) for width in d_outs if affine],
    }

    def each_call(rows: int) -> None:
        x, y = meta(dtype, rows, d_in), meta(out_dtype, rows, sum(d_outs))
        plan = planning.plan(meta(torch.int32, rows), num_slots)
        delta.add_delta(y, x, a, b, plan, **tables)
        delta.expand(y, delta.shrink(x, a, plan, ranks=tables["ranks"]), b, plan, **tables)
        if linear:
            fused_linear.linear(x, base, a, b, plan, w_scale=w_scale, bias=biases, **tables)
        if affine:
            lora = calls.LinearAdapters(*delta.lora_fields(plan, a, of_a_pool, **tables))
            held = calls.Weights(*fields_of(base, w_scale, "w_scale"))
            call = calls.LoraLinear(y, x, held, None, None, biases, None, lora, "auto")
            _calls_of_a_pool(call, linear)

    warming.compile_calls(each_call, device, ROW_COUNTS)


def _calls_of_a_pool(call: calls.LoraLinear[Tensor], linear: bool) -> None:
    """Its plans hold strengths, and it may share a shrink among projections, or omit `affine`."""
    rows, lora = call.x.shape[0], call.lora
    choices, table = meta(torch.int32, rows, 2), meta(torch.int32, 2, 3)
    planning.token_slots_op(choices, table, 1, "auto")
    plan = planning.plan_with_strengths(choices, lora.slots)._buffer
    shared = meta(torch.float32, 1, len(lora.a), rows, lora.a[0].shape[1])
    delta.add_delta_op.run(replace(call.delta(), lora=replace(lora, plan=plan)))
    delta.expand_op.run(call.delta().expand(shared))
    for h, affine in product((None, shared), (lora.affine, [])) if linear else ():
        for buffer in (plan, lora.plan):
            own = replace(lora, plan=buffer, affine=affine)
            fused_linear.linear_op.run(replace(call, h=h, lora=own))
