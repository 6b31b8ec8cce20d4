"""What can be done before a LoRA call: say what it would launch, and compile its kernels."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from segment_gemm.gemm.precompile import ROW_COUNTS, distinct, load, meta
from segment_gemm.runtime import calls, checks, devices
from segment_gemm.runtime.program import Program
from segment_gemm.runtime.rehearsal import Explanation, Rehearsal
from segment_gemm.scheduler import Device
from segment_gemm.scheduler.lora import plan_size

from . import delta, fused_linear, planning
from .delta import Slices

# The form of a linear layer can change with every 64 rows.
_WHOLE_TILES = range(64, 2048, 64)


def explain(
    x: Tensor,
    weight: Tensor | None,
    a: Slices,
    b: Slices,
    plan: planning.Plan,
    *,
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
    buffer, capacity, slots = delta.opened(plan)
    args["plan"] = planning.Plan(capacity, slots, rehearsal.stand_in("plan", buffer))
    args["backend"], out = backend, rehearsal.stand_in("out", out)
    if weight is not None:
        weight, bias = rehearsal.stand_in("weight", weight), rehearsal.stand_in("bias", bias)
        call = functools.partial(fused_linear.linear, weight=weight, bias=bias, out=out, **args)
        return rehearsal.run(call, backend)
    if bias is not None:
        raise ValueError("bias is that of lora.linear; pass its weight as well, or leave it out")
    if out is None:
        checks.tensor("x", x, 2, checks.FLOATS)
        widths = (each.shape[-2] for each in delta.listed(b) if (checks.ndim_of(each) or 0) > 1)
        out = meta(x.dtype, x.shape[0], sum(widths))
    return rehearsal.run(functools.partial(delta.add_delta, out, **args), backend)


class Projection(NamedTuple):
    """`warmup` documents the fields."""

    d_in: int
    d_outs: Sequence[int]
    max_rank: int
    dtype: torch.dtype
    num_slots: int
    ranks: bool = False
    scales: bool = False
    affine: bool = False
    linear: bool = False
    bias: bool = False
    out_dtype: torch.dtype | None = None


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
    out_dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> None:
    """Compile `plan`, `add_delta`, `shrink` and `expand` for one projection and any token count.

    `ranks`, `scales` and `affine` say whether the calls will pass them, the scales in fp32.
    `linear` also compiles that call, with a `bias` or without. `out_dtype` is that of `y`, if it is
    not `dtype`.
    """
    checks.floating("dtype", dtype)
    for name, size in (("d_in", d_in), ("max_rank", max_rank), *(("d_outs", n) for n in d_outs)):
        checks.count(name, size, least=1)
    checks.count("the number of d_outs", len(d_outs), least=1)
    checks.count("num_slots", num_slots, 1, planning.MAX_SLOTS)
    if bias and not linear:
        raise ValueError("bias is that of lora.linear; pass linear=True as well, or leave it out")
    checks.floating("out_dtype", out_dtype := out_dtype or dtype)
    if linear and out_dtype != dtype:
        raise ValueError(f"out_dtype is {out_dtype}, but lora.linear gives {dtype}; leave one out")
    target = devices.resolve(device)
    if devices.path("auto", target) != "torch":
        projection = Projection(
            d_in, d_outs, max_rank, dtype, num_slots, ranks, scales, affine, linear, bias, out_dtype
        )
        load(programs(projection, devices.facts(target), target.index))


def programs(projection: Projection, device: Device, index: int | None = None) -> Iterator[Program]:
    """A program for each distinct set of kernels."""
    counts = sorted({*ROW_COUNTS, *_WHOLE_TILES, *(rows + 1 for rows in _WHOLE_TILES)})
    return distinct(each for rows in counts for each in _programs(projection, rows, device, index))


def _programs(p: Projection, rows: int, device: Device, index: int | None) -> Iterator[Program]:
    slots, n = p.num_slots, sum(p.d_outs)
    call = calls.LoraLinear(
        out=meta(p.out_dtype or p.dtype, rows, n),
        x=meta(p.dtype, rows, p.d_in),
        weight=meta(p.dtype, n, p.d_in),
        bias=meta(p.dtype, n) if p.bias else None,
        h=None,
        a=[meta(p.dtype, slots, p.max_rank, p.d_in) for _ in p.d_outs],
        b=[meta(p.dtype, slots, width, p.max_rank) for width in p.d_outs],
        plan=meta(torch.int32, plan_size(rows, slots)),
        ranks=meta(torch.int32, slots) if p.ranks else None,
        scales=meta(torch.float32, slots) if p.scales else None,
        affine=[meta(torch.float32, slots, 2, width) for width in p.d_outs if p.affine],
        capacity=rows,
        slots=slots,
        backend="auto",
    )
    h = meta(torch.float32, len(p.d_outs), rows, p.max_rank)
    plan = calls.LoraPlan(call.plan, meta(torch.int32, rows), rows, slots, "auto")
    shrink = calls.LoraShrink(
        h,
        call.x,
        call.a,
        call.plan,
        call.ranks,
        rows,
        slots,
        fill=True,
        split=False,
        backend="auto",
    )
    yield planning.plan_op.program(plan, device, index)
    yield delta.add_delta_op.program(call.delta(), device, index)
    yield delta.shrink_op.program(shrink, device, index)
    yield delta.expand_op.program(call.delta().expand(h), device, index)
    forms = [call]
    if p.affine:  # the pool may share one shrink among projections, and leave `affine` out
        partial = meta(torch.float32, 1, *h.shape)
        yield delta.expand_op.program(call.delta().expand(partial), device, index)
        choices = product((None, partial), (call.affine, []))
        forms = [replace(call, h=given, affine=affine) for given, affine in choices]
        # And its plans hold strengths.
        longer = meta(torch.int32, plan_size(rows, slots) + rows)
        forms += [replace(form, plan=longer) for form in forms if form.h is None]
        yield delta.add_delta_op.program(replace(call.delta(), plan=longer), device, index)
        table = meta(torch.int32, 2, 3)
        choose = calls.TokenSlots(meta(torch.int32, rows, 2), table, 1, "auto")
        yield planning.token_slots_op.program(choose, device, index)
    if p.linear:
        yield from (fused_linear.linear_op.program(form, device, index) for form in forms)
