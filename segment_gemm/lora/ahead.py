"""Compiles the LoRA kernels ahead of the first request."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .. import ahead, checks, devices, kernels
from ..kernels.operands import Operand
from ..scheduler import Device
from ..scheduler.lora import layout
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
    device: torch.device | str | None = None,
) -> None:
    """Compile `plan`, `add_delta`, `shrink` and `expand` for one projection and any token count.

    `ranks` and `scales` say whether the calls will pass them, the scales in fp32.
    """
    checks.floating("dtype", dtype)
    for name, size in (("d_in", d_in), ("max_rank", max_rank), *(("d_outs", n) for n in d_outs)):
        checks.count(name, size, least=1)
    checks.count("the number of d_outs", len(d_outs), least=1)
    checks.count("num_slots", num_slots, 1, MOST_SLOTS)
    target = devices.resolve(device)
    if devices.path("auto", target) != "torch":
        options = dtype, num_slots, ranks, scales, devices.facts(target), target.index
        ahead.load(list(programs(d_in, d_outs, max_rank, *options)))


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
) -> Iterator[Any]:
    """Each call's program, at a decode size and at a prefill size."""
    dense, build = Operand.dense, kernels.lora
    a = [dense(0, dtype, slots, rank, d_in) for _ in d_outs]
    b = [dense(0, dtype, slots, width, rank) for width in d_outs]
    ranks = dense(0, torch.int32, slots) if ranked else None
    scales = dense(0, torch.float32, slots) if scaled else None
    for rows in (1, 4096):
        x, y = dense(0, dtype, rows, d_in), dense(0, dtype, rows, sum(d_outs))
        h, plan = (
            dense(0, torch.float32, len(a), rows, rank),
            dense(0, torch.int32, layout(rows, slots).size),
        )
        for call, *args in (
            (build.plan, plan, dense(0, torch.int32, rows), rows, slots),
            (build.add_delta, y, x, a, b, plan, ranks, scales, [], rows, slots),
            (build.shrink, h, x, a, plan, ranks, rows, slots, True),
            (build.expand, y, h, b, plan, ranks, scales, [], rows, slots, True),
        ):
            call(program := kernels.program.Program(device, index), *args)
            yield program
