"""The LoRA delta on tensors: y[row] += scale * B[slot] @ A[slot] @ x[row], for the row's slot."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import checks, devices, kernels, ops
from ..reference import lora as reference
from ..scheduler import lora as scheduler
from .planning import Plan

MOST_SLICES = 16

Slices = Tensor | Sequence[Tensor]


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
    buffer, sizes = opened(plan)
    slices = listed(a), listed(b)
    return _add_delta(y, x, *slices, buffer, ranks, scales, listed(affine), *sizes, backend)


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
    buffer, sizes = opened(plan)
    return _shrink(out, x, listed(a), buffer, ranks, *sizes, out is None, False, backend)


def shrink_parts(
    x: Tensor, a: Slices, plan: Plan, *, ranks: Tensor | None = None, backend: str = "auto"
) -> Tensor:
    """`shrink` less its last launch: partial sums [parts, slices, T, R], for `expand` alone."""
    buffer, sizes = opened(plan)
    return _shrink(None, x, listed(a), buffer, ranks, *sizes, True, True, backend)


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
    buffer, sizes = opened(plan)
    options = *sizes, bool(accumulate), backend
    return _expand(y, h, listed(b), buffer, ranks, scales, listed(affine), *options)


def listed(slices: Slices) -> list[Tensor]:
    return list(slices) if isinstance(slices, list | tuple) else [slices]  # type: ignore[list-item]


def opened(plan: Plan) -> tuple[Tensor, tuple[int, int]]:
    if not isinstance(plan, Plan):
        raise TypeError(f"plan is a {type(plan).__name__}; it should be a result of lora.plan")
    return plan._buffer, (plan.capacity, plan.num_slots)


def _check_rows(name: str, rows: Tensor, buffer: Tensor, capacity: int) -> None:
    checks.tensor(name, rows, 2, checks.FLOATS)
    if buffer.device != rows.device:
        raise ValueError(
            f"plan is on {buffer.device}; make it from token_slots on {rows.device}, like {name}"
        )
    if rows.shape[0] > capacity:
        raise ValueError(
            f"{name} has {rows.shape[0]} rows, but plan serves at most {capacity}; make it with "
            f"capacity={rows.shape[0]} or more"
        )


def _check_slices(
    name: str, slices: list[Tensor], dtypes: tuple[torch.dtype, ...], like: Tensor, slots: int
) -> list[tuple[int, int]]:
    """Returns each slice's last two sizes."""
    checks.count(f"the number of slices in {name}", len(slices), 1, MOST_SLICES)
    for i, weights in enumerate(slices):
        padded = isinstance(weights, Tensor) and weights.ndim == 4 and weights.shape[1] == 1
        checks.tensor(f"{name}[{i}]", weights, 3 + padded, dtypes, like.device)
        dtypes = (weights.dtype,)
        if weights.shape[0] < slots:
            raise ValueError(f"{name}[{i}] has {weights.shape[0]} slots; the plan has {slots}")
    return [(weights.shape[-2], weights.shape[-1]) for weights in slices]


def _check_per_slot(
    name: str,
    values: Tensor | None,
    dtypes: tuple[torch.dtype, ...],
    like: Tensor,
    slices: int,
    slots: int,
) -> None:
    if values is not None:
        by_slice = isinstance(values, Tensor) and values.ndim == 2
        checks.tensor(name, values, 1 + by_slice, dtypes, like.device)
        if values.shape[-1] < slots or (by_slice and values.shape[0] != slices):
            raise ValueError(
                f"{name} has shape {tuple(values.shape)}; it should be ({slots},) or "
                f"({slices}, {slots})"
            )


def _check_a(
    x: Tensor, a: list[Tensor], buffer: Tensor, ranks: Tensor | None, capacity: int, slots: int
) -> int:
    """Returns R."""
    _check_rows("x", x, buffer, capacity)
    sizes = _check_slices("a", a, (x.dtype,), x, slots)
    rank = checks.count("the rank of a", sizes[0][0], least=1)
    for i, weights in enumerate(a):
        checks.shape(f"a[{i}]", weights, (*weights.shape[:-2], rank, x.shape[1]))
    _check_per_slot("ranks", ranks, checks.INTEGERS, x, len(a), slots)
    return rank


def _check_b(
    y: Tensor,
    low: tuple[int, ...],
    b: list[Tensor],
    dtypes: tuple[torch.dtype, ...],
    scales: Tensor | None,
    affine: list[Tensor],
    slots: int,
    y_name: str = "y",
) -> None:
    """`low` is (slices, T, R)."""
    widths = [width for width, _ in _check_slices("b", b, dtypes, y, slots)]
    for name, given in (("b", b), ("affine", affine or b)):
        if len(given) != low[0]:
            raise ValueError(f"{name} has {len(given)} slices; it should have {low[0]}")
    for i, weights in enumerate(b):
        checks.shape(f"b[{i}]", weights, (*weights.shape[:-1], low[2]))
    checks.shape(y_name, y, (low[1], sum(widths)))
    _check_per_slot("scales", scales, checks.FLOATS, y, len(b), slots)
    if affine:
        _check_slices("affine", affine, (torch.float32,), y, slots)
        for i, terms in enumerate(affine):
            checks.shape(f"affine[{i}]", terms, (terms.shape[0], 2, widths[i]))


def check_add_delta(
    y: Tensor,
    x: Tensor,
    a: list[Tensor],
    b: list[Tensor],
    buffer: Tensor,
    ranks: Tensor | None,
    scales: Tensor | None,
    affine: list[Tensor],
    capacity: int,
    slots: int,
    backend: str,
    name: str = "y",
) -> Tensor:
    rank = _check_a(x, a, buffer, ranks, capacity, slots)
    checks.tensor(name, y, 2, checks.FLOATS, x.device)
    _check_b(y, (len(a), x.shape[0], rank), b, (x.dtype,), scales, affine, slots, name)
    return y


def _check_shrink(
    out: Tensor | None,
    x: Tensor,
    a: list[Tensor],
    buffer: Tensor,
    ranks: Tensor | None,
    capacity: int,
    slots: int,
    fill: bool,
    split: bool,
    backend: str,
) -> Tensor:
    rank = _check_a(x, a, buffer, ranks, capacity, slots)
    shape: tuple[int, ...] = len(a), x.shape[0], rank
    if split:
        shape = scheduler.parts(x.shape[0], slots, x.shape[1], rank, len(a)), *shape
    if out is None:
        return x.new_empty(shape, dtype=torch.float32)
    checks.tensor("out", out, len(shape), (torch.float32,), x.device)
    checks.shape("out", out, shape)
    return out


def _check_expand(
    y: Tensor,
    h: Tensor,
    b: list[Tensor],
    buffer: Tensor,
    ranks: Tensor | None,
    scales: Tensor | None,
    affine: list[Tensor],
    capacity: int,
    slots: int,
    *options: object,
) -> Tensor:
    _check_rows("y", y, buffer, capacity)
    split = isinstance(h, Tensor) and h.ndim == 4 and h.shape[0] <= scheduler.MOST_PARTS
    checks.tensor("h", h, 3 + split, checks.FLOATS, y.device)
    checks.count("the rank of h", h.shape[-1], least=1)
    _check_b(y, h.shape[-3:], b, checks.FLOATS, scales, affine, slots)
    _check_per_slot("ranks", ranks, checks.INTEGERS, y, len(b), slots)
    return y


@ops.define(
    "lora_add_delta(Tensor(a!) y, Tensor x, Tensor[] a, Tensor[] b, Tensor plan, Tensor? ranks, "
    "Tensor? scales, Tensor[] affine, SymInt capacity, SymInt slots, str backend)",
    check_add_delta,
)
def _add_delta(*args: Any) -> object:
    y, x, a, b, buffer, ranks, scales, affine, capacity, slots, backend = args
    if devices.path(backend, x.device) != "torch":
        return kernels.program.run(kernels.lora.add_delta, *args[:-1])
    h = x.new_empty((len(a), len(x), a[0].shape[-2]), dtype=torch.float32)
    slot_of_row = reference.row_slots(buffer, capacity, slots, len(x))
    reference.shrink(h, x, a, slot_of_row, ranks, False)
    reference.expand(y, h, b, slot_of_row, ranks, scales, affine, True)
    return None


@ops.define(
    "lora_shrink(Tensor(a!) out, Tensor x, Tensor[] a, Tensor plan, Tensor? ranks, "
    "SymInt capacity, SymInt slots, bool fill, bool split, str backend)",
    _check_shrink,
)
def _shrink(*args: Any) -> object:
    h, x, a, buffer, ranks, capacity, slots, fill, split, backend = args
    if devices.path(backend, x.device) != "torch":
        return kernels.program.run(kernels.lora.shrink, *args[:-2])
    slot_of_row = reference.row_slots(buffer, capacity, slots, len(x))
    reference.shrink(h.zero_()[0] if split else h, x, a, slot_of_row, ranks, fill)
    return None


@ops.define(
    "lora_expand(Tensor(a!) y, Tensor h, Tensor[] b, Tensor plan, Tensor? ranks, Tensor? scales, "
    "Tensor[] affine, SymInt capacity, SymInt slots, bool accumulate, str backend)",
    _check_expand,
)
def _expand(*args: Any) -> object:
    y, h, b, buffer, ranks, scales, affine, capacity, slots, accumulate, backend = args
    if devices.path(backend, y.device) != "torch":
        return kernels.program.run(kernels.lora.expand, *args[:-1])
    slot_of_row = reference.row_slots(buffer, capacity, slots, len(y))
    low = h.sum(0) if h.ndim == 4 else h
    reference.expand(y, low, b, slot_of_row, ranks, scales, affine, accumulate)
    return None
