"""The LoRA delta on tensors: y[row] += scale * B[slot] @ A[slot] @ x[row], for the row's slot."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from segment_gemm import kernels
from segment_gemm.reference import lora as reference
from segment_gemm.runtime import calls, checks, devices, ops
from segment_gemm.scheduler import lora as scheduler

from .planning import Plan

MAX_SLICES = 16

Slices = Tensor | Sequence[Tensor]
_LISTS = list, tuple


def add_delta(
    y: Tensor,
    x: Tensor,
    a: Slices,
    b: Slices,
    plan: Plan,
    *,
    ranks: Tensor | None = None,
    scales: Tensor | None = None,
    affine: Slices = (),
    backend: str = "auto",
) -> Tensor:
    """y[t, slice i] += scales[s] * b[i][s][:, :r] @ a[i][s][:r] @ x[t], in place; returns y.

    s is row t's slot in `plan` and r is ranks[s]. Rows with no adapter, or of rank 0, keep their
    bits, and weights past a rank are never used.

    Args:
        y: [T, the slices' widths summed].
        x: [T, in], in fp16, bf16 or fp32.
        a, b: a tensor for each slice, [slots, R, in] and [slots, out_i, R], of x's dtype. vLLM's
            extra axis of 1 after the slots is accepted.
        ranks, scales: [slots], or [slices, slots], on the device. By default R and 1.
        affine: for each slice, fp32 [slots, 2, out_i] of (gain, bias). An adapter's rows then
            become gain * (y + delta) + bias, which is what DoRA and LoRA biases need.
    """
    return add_delta_op(y, x, *lora_fields(plan, a, b, ranks, scales, affine), backend)


def shrink(
    x: Tensor,
    a: Slices,
    plan: Plan,
    *,
    ranks: Tensor | None = None,
    out: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """h[i, t] = a[i][s] @ x[t], in fp32 [slices, T, R]: the first half of `add_delta`.

    Entries past a row's rank are zero. Rows with no adapter are zero in a new result, and left
    as they were in `out`.
    """
    fill, split = out is None, False
    return shrink_op(out, x, *lora_fields(plan, a, ranks=ranks), fill, split, backend)


def shrink_split(
    x: Tensor, a: Slices, plan: Plan, *, ranks: Tensor | None = None, backend: str = "auto"
) -> Tensor:
    """`shrink` less its last launch: partial sums [splits, slices, T, R], for `expand` alone."""
    fill = split = True
    return shrink_op(None, x, *lora_fields(plan, a, ranks=ranks), fill, split, backend)


def expand(
    y: Tensor,
    h: Tensor,
    b: Slices,
    plan: Plan,
    *,
    ranks: Tensor | None = None,
    scales: Tensor | None = None,
    accumulate: bool = True,
    affine: Slices = (),
    backend: str = "auto",
) -> Tensor:
    """y[t, slice i] += scales[s] * b[i][s] @ h[i, t]: the second half of `add_delta`.

    Without `accumulate`, the rows that have an adapter are overwritten instead.
    """
    fields = lora_fields(plan, (), b, ranks, scales, affine)
    return expand_op(y, h, *fields, bool(accumulate), backend)


def lora_fields(
    plan: Plan,
    a: Any,
    b: Any = (),
    ranks: Tensor | None = None,
    scales: Tensor | None = None,
    affine: Any = (),
) -> tuple[Any, ...]:
    """Those of a `calls.LinearAdapters`. `a`, `b` and `affine` are `Slices`."""
    if not isinstance(plan, Plan):
        raise TypeError(f"plan is a {type(plan).__name__}; it should be a result of lora.plan")
    a = [*a] if isinstance(a, _LISTS) else [a]
    b = [*b] if isinstance(b, _LISTS) else [b]
    affine = [*affine] if isinstance(affine, _LISTS) else [affine]
    return a, b, plan._buffer, ranks, scales, affine, plan.capacity, plan.num_slots


def _check_rows(name: str, rows: Tensor, lora: calls.LinearAdapters[Tensor]) -> None:
    checks.tensor(name, rows, 2, checks.FLOATS)
    if (device := lora.plan.device) != rows.device:
        raise ValueError(
            f"plan is on {device}; make it from token_slots on {rows.device}, like {name}"
        )
    if rows.shape[0] > (capacity := lora.capacity):
        raise ValueError(
            f"{name} has {rows.shape[0]} rows, but plan serves at most {capacity}; make it with "
            f"capacity={rows.shape[0]} or more"
        )


def _check_slices(
    name: str, slices: list[Tensor], dtypes: tuple[torch.dtype, ...], like: Tensor, slots: int
) -> list[tuple[int, int]]:
    """Returns each slice's last two sizes."""
    checks.count(f"the number of slices in {name}", len(slices), 1, MAX_SLICES)
    for i, weights in enumerate(slices):
        padded = checks.ndim_of(weights) == 4 and weights.shape[1] == 1
        checks.tensor(f"{name}[{i}]", weights, 4 if padded else 3, dtypes, like.device)
        dtypes = (weights.dtype,)
        if weights.shape[0] < slots:
            raise ValueError(f"{name}[{i}] has {weights.shape[0]} slots; the plan has {slots}")
    return [(weights.shape[-2], weights.shape[-1]) for weights in slices]


def _check_a(call: calls.LoraShrink[Tensor] | calls.LoraAddDelta[Tensor]) -> int:
    """Returns R."""
    x, lora, a = call.x, call.lora, call.lora.a
    _check_rows("x", x, call.lora)
    sizes = _check_slices("a", a, (x.dtype,), x, lora.slots)
    rank = checks.count("the rank of a", sizes[0][0], least=1)
    for i, weights in enumerate(a):
        checks.shape(f"a[{i}]", weights, (*weights.shape[:-2], rank, x.shape[1]))
    checks.per_slot("ranks", lora.ranks, checks.INTEGERS, x, len(a), lora.slots)
    return rank


def _check_b(
    call: calls.LoraExpand[Tensor] | calls.LoraAddDelta[Tensor],
    h_shape: Sequence[int],
    dtypes: tuple[torch.dtype, ...],
    y_name: str = "y",
) -> None:
    y, lora, (slices, rows, rank) = call.y, call.lora, h_shape
    b, affine = lora.b, lora.affine
    widths = [width for width, _ in _check_slices("b", b, dtypes, y, lora.slots)]
    for name, given in (("b", b), ("affine", affine or b)):
        if len(given) != slices:
            raise ValueError(f"{name} has {len(given)} slices; it should have {slices}")
    for i, weights in enumerate(b):
        checks.shape(f"b[{i}]", weights, (*weights.shape[:-1], rank))
    checks.shape(y_name, y, (rows, sum(widths)))
    checks.per_slot("scales", lora.scales, checks.FLOATS, y, len(b), lora.slots)
    if affine:
        _check_slices("affine", affine, (torch.float32,), y, lora.slots)
        for i, terms in enumerate(affine):
            checks.shape(f"affine[{i}]", terms, (terms.shape[0], 2, widths[i]))


def check_add_delta(call: calls.LoraAddDelta[Tensor], y_name: str = "y") -> Tensor:
    rank = _check_a(call)
    checks.tensor(y_name, call.y, 2, checks.FLOATS, call.x.device)
    _check_b(call, (len(call.lora.a), call.x.shape[0], rank), (call.x.dtype,), y_name)
    return call.y


def _check_shrink(call: calls.LoraShrink[Tensor]) -> Tensor:
    rank, x, lora, slices = _check_a(call), call.x, call.lora, len(call.lora.a)
    rows, k = x.shape
    shape: tuple[int, ...] = slices, rows, rank
    if call.split:
        format, device = checks.format_of(x.dtype), devices.facts(x.device)
        problem = scheduler.LoraProblem(rows, lora.slots, rank, slices, k, 0, format)
        shape = scheduler.shrink(problem, device).splits, *shape
    if call.out is None:
        return x.new_empty(shape, dtype=torch.float32)
    checks.tensor("out", call.out, len(shape), (torch.float32,), x.device)
    checks.shape("out", call.out, shape)
    return call.out


def _check_expand(call: calls.LoraExpand[Tensor]) -> Tensor:
    y, h, lora = call.y, call.h, call.lora
    _check_rows("y", y, call.lora)
    split = checks.ndim_of(h) == 4 and h.shape[0] <= scheduler.MAX_SPLITS
    checks.tensor("h", h, 4 if split else 3, checks.FLOATS, y.device)
    checks.count("the rank of h", h.shape[-1], least=1)
    _check_b(call, h.shape[-3:], checks.FLOATS)
    checks.per_slot("ranks", lora.ranks, checks.INTEGERS, y, len(lora.b), lora.slots)
    return y


add_delta_op = ops.Op(
    "lora_add_delta",
    calls.LoraAddDelta[Tensor],
    check=check_add_delta,
    launcher=lambda: kernels.lora.launch.add_delta,
    reference=reference.add_delta,
)
shrink_op = ops.Op(
    "lora_shrink",
    calls.LoraShrink[Tensor],
    check=_check_shrink,
    launcher=lambda: kernels.lora.launch.shrink,
    reference=reference.shrink,
)
expand_op = ops.Op(
    "lora_expand",
    calls.LoraExpand[Tensor],
    check=_check_expand,
    launcher=lambda: kernels.lora.launch.expand,
    reference=reference.expand,
)
