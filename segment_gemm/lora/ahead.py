"""Compiles the LoRA kernels ahead of the first request."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .. import ahead, checks, devices, kernels
from ..kernels.operands import Operand
from ..scheduler import Device
from ..scheduler import linear as fusion
from ..scheduler.lora import KEPT_IN_L2, layout
from .planning import MOST_SLOTS


def warmup(
    d_in: int,
    d_outs: Sequence[int],
    max_rank: int,
    dtype: torch.dtype = torch.bfloat16,
    *,
    num_slots: int,
    ranks: bool = False,
    scales: bool = False,
    linear: bool = False,
    bias: bool = False,
    device: torch.device | str | None = None,
) -> None:
    """Compile `plan`, `add_delta`, `shrink` and `expand` for one projection and any token count.

    `ranks` and `scales` say whether the calls will pass them, the scales in fp32. `linear`
    also compiles that call, with a `bias` or without.
    """
    checks.floating("dtype", dtype)
    for name, size in (("d_in", d_in), ("max_rank", max_rank), *(("d_outs", n) for n in d_outs)):
        checks.count(name, size, least=1)
    checks.count("the number of d_outs", len(d_outs), least=1)
    checks.count("num_slots", num_slots, 1, MOST_SLOTS)
    target = devices.resolve(device)
    if devices.path("auto", target) != "torch":
        options = dtype, num_slots, ranks, scales, devices.facts(target), target.index
        ahead.load(list(programs(d_in, d_outs, max_rank, *options, linear=linear, bias=bias)))


def programs(
    d_in: int,
    d_outs: Sequence[int],
    rank: int,
    dtype: torch.dtype,
    slots: int,
    ranked: bool,
    scaled: bool,
    device: Device,
    index: int | None = None,
    linear: bool = False,
    bias: bool = False,
) -> Iterator[Any]:
    """Each call's program, at row counts that reach every tile."""
    dense, build = Operand.dense, kernels.lora
    a = [dense(0, dtype, slots, rank, d_in) for _ in d_outs]
    b = [dense(0, dtype, slots, width, rank) for width in d_outs]
    ranks = dense(0, torch.int32, slots) if ranked else None
    scales = dense(0, torch.float32, slots) if scaled else None
    n, fused = sum(d_outs), kernels.lora_linear
    base = dense(0, dtype, n, d_in), dense(0, dtype, n) if bias else None, None
    linear &= device.capability == 90 and dtype.itemsize == 2 and d_in % 8 == 0
    folds = n % 8 == rank % 8 == 0 and fusion.foldable(d_outs, device)
    kept = max(KEPT_IN_L2 // (n * dtype.itemsize), 1)
    for rows in (1, *(32, 64) * linear, kept, kept + 4096):
        x, y = dense(0, dtype, rows, d_in), dense(0, dtype, rows, n)
        h = dense(0, torch.float32, len(a), rows, rank)
        plan = dense(0, torch.int32, layout(rows, slots).size)
        factors: Any = a, b, plan, ranks, scales, [], rows, slots
        calls: list[Any] = [
            (build.plan, plan, dense(0, torch.int32, rows), rows, slots),
            (build.add_delta, y, x, *factors),
            (build.shrink, h, x, a, plan, ranks, rows, slots, True),
            (build.expand, y, h, b, plan, ranks, scales, [], rows, slots, True),
        ]
        if linear and rows <= fusion.FEW_ROWS:
            calls.append((fused.beside, y, x, *base, *factors))
        if linear and folds and (rows == 1 or rows > kept):  # after each of shrink's regimes
            calls.append((fused.folded, y, x, *base, *factors))
        for call, *args in calls:
            call(program := kernels.program.Program(device, index), *args)
            yield program
