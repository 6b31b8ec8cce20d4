"""The plan: a batch's rows grouped by adapter, once, for every layer."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from segment_gemm import kernels
from segment_gemm.reference import lora as reference
from segment_gemm.runtime import calls, checks, devices, ops, rehearsal
from segment_gemm.scheduler import BACKENDS
from segment_gemm.scheduler.lora import MAX_SLOTS, plan_size

MAX_ROWS = 2**26


@dataclass(frozen=True, eq=False)
class Plan:
    """Made by `plan`. It serves any call of up to `capacity` rows."""

    capacity: int
    num_slots: int
    _buffer: Tensor


def plan(
    token_slots: Tensor,
    num_slots: int,
    *,
    indptr: Tensor | None = None,
    capacity: int | None = None,
    out: Plan | None = None,
    backend: str = "auto",
) -> Plan:
    """Group rows by `token_slots` (int32 or int64, in any order), on its device and with no sync.

    Slots -1 and `num_slots`, and rows past len(token_slots), have no adapter. Any other slot out of
    range raises on the CPU, and has no adapter on the GPU. `capacity` defaults to len(token_slots).
    `out` is refilled at the same addresses, so that a captured graph sees the new batch;
    `token_slots` may then also be on the CPU. A plan of a meta tensor holds nothing, and is for
    `explain`.

    With `indptr`, `token_slots` has one slot for each request, and request i owns the rows
    indptr[i]:indptr[i + 1]. If that is on the GPU, `capacity` or `out` must give the most rows.
    """
    checks.tensor("token_slots", token_slots, 1, checks.INTEGERS)
    num_slots = checks.count("num_slots", num_slots, 1, MAX_SLOTS)
    if not (out is None or isinstance(out, Plan)):
        raise TypeError(f"out is a {type(out).__name__}; it should be a result of lora.plan")
    if indptr is not None:
        most = capacity if out is None else out.capacity
        token_slots = _slots_of_rows(token_slots, num_slots, indptr, most)
    rows = token_slots.shape[0]
    if out is None:
        capacity = checks.count("capacity", rows if capacity is None else capacity, 0, MAX_ROWS)
        size = plan_size(capacity, num_slots)
        out = Plan(capacity, num_slots, token_slots.new_empty(size, dtype=torch.int32))
    elif out.num_slots != num_slots or capacity not in (None, out.capacity):
        raise ValueError(
            f"out is a plan of {out.num_slots} slots and capacity {out.capacity}; num_slots and "
            f"capacity are {num_slots} and {capacity}, and should be the same"
        )
    if rows > out.capacity:
        raise ValueError(f"token_slots has {rows} rows; the plan's capacity is only {out.capacity}")
    if out._buffer.is_meta and backend in BACKENDS and rehearsal.current.get() is None:
        if not devices.facts(out._buffer.device).cuda:
            return out  # there is nothing to fill, and no device to run on
    plan_op(out._buffer, token_slots, out.capacity, num_slots, backend)
    return out


def _slots_of_rows(slots: Tensor, num_slots: int, indptr: Tensor, capacity: int | None) -> Tensor:
    """Each row's slot, from each request's. If `indptr` ever decreases, no row has an owner."""
    requests = slots.shape[0]
    checks.metadata("indptr", indptr, requests + 1, slots.device)
    indptr = indptr[: requests + 1]
    if capacity is not None:
        capacity = checks.count("capacity", capacity, 0, MAX_ROWS)
    if indptr.is_cpu and not torch.compiler.is_compiling():
        checks.ids("token_slots", slots, num_slots, "adapter")
        checks.offsets("indptr", indptr.numpy(), False, MAX_ROWS if capacity is None else capacity)
        capacity = int(indptr[-1]) if capacity is None else capacity
    elif capacity is None:
        raise ValueError(
            f"indptr is on {indptr.device} or being traced, so its last entry cannot be read; pass "
            "capacity=, the most rows that a batch can have"
        )
    if indptr.device != slots.device:
        checks.not_capturing("indptr on the CPU", slots)
        indptr = checks.to_device(indptr, slots.device)
    rows = torch.arange(capacity, dtype=indptr.dtype, device=slots.device)
    # 0 for the rows before the first request, and requests + 1 for those after the last.
    owners = torch.searchsorted(indptr.contiguous(), rows, right=True)
    return torch.nn.functional.pad(slots, (1, 1), value=-1)[owners * (indptr.diff() >= 0).all()]


def plan_with_strengths(choices: Tensor, num_slots: int) -> Plan:
    """For the pool, from what `token_slots_op` wrote. A row's strength multiplies its delta."""
    rows = checks.count("the number of tokens", choices.shape[0], 0, MAX_ROWS)
    size = plan_size(rows, num_slots)
    buffer = choices.new_empty(size + rows)
    buffer[size:] = choices[:, 1]
    return plan(choices[:, 0], num_slots, out=Plan(rows, num_slots, buffer))


def _check(call: calls.LoraPlan[Tensor]) -> Tensor:
    checks.metadata("token_slots", call.token_slots, 0, call.plan.device)
    return call.plan


def _stage(call: calls.LoraPlan[Tensor]) -> calls.LoraPlan[Tensor]:
    checks.ids("token_slots", call.token_slots, call.slots, "adapter")
    if call.token_slots.device == call.plan.device:
        return call
    checks.not_capturing("token_slots on the CPU", call.plan)
    return replace(call, token_slots=checks.to_device(call.token_slots, call.plan.device))


plan_op = ops.Op(
    "lora_plan",
    calls.LoraPlan[Tensor],
    check=_check,
    stage=_stage,
    launcher=lambda: kernels.lora.launch.plan,
    reference=reference.plan,
)
token_slots_op = ops.Op(
    "lora_token_slots",
    calls.TokenSlots[Tensor],
    check=lambda call: call.out,  # only the pool calls it
    launcher=lambda: kernels.lora.selection.token_slots,
    reference=reference.token_slots,
)
