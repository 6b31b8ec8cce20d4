"""Compiles an expert layer's kernels ahead of the first request."""

from collections.abc import Iterator
from typing import Any

import torch

from .. import ahead, checks, devices, kernels
from ..kernels.operands import Operand
from ..scheduler import Device
from .experts import ACTIVATIONS, MOST_EXPERTS, MOST_TOP_K

# Each is a tenth more than the last, which no tile's range of token counts falls between.
TOKEN_COUNTS = sorted({int(1.1**power) for power in range(140)})


def warmup(
    num_experts: int,
    hidden: int,
    intermediate: int,
    top_k: int,
    dtype: torch.dtype = torch.bfloat16,
    *,
    activation: str = "silu",
    device: torch.device | str | None = None,
    backend: str = "auto",
) -> None:
    """Compile `fused_experts` for any token count: gated, in the default layout, with no biases.

    The routing weights are taken to be fp32 or of `dtype`.
    """
    checks.floating("dtype", dtype)
    checks.count("num_experts", num_experts, 1, MOST_EXPERTS)
    checks.count("hidden", hidden, least=1)
    checks.count("intermediate", intermediate, least=1)
    checks.count("top_k", top_k, 1, MOST_TOP_K)
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; it should be one of {ACTIVATIONS}")
    target = devices.resolve(device)
    if (path := devices.path(backend, target)) != "torch":
        shape = num_experts, hidden, intermediate, top_k, dtype
        ahead.load(list(programs(*shape, devices.facts(target), path, activation, target.index)))


def programs(*layer: Any) -> Iterator[Any]:
    """A program for each distinct set of launches, from `program_for`'s later arguments."""
    seen = set()
    for tokens in TOKEN_COUNTS:
        program = program_for(tokens, *layer)
        launches = frozenset(
            (s.kernel.fn, *s.constants.items(), *s.options.items()) for s in program.launches
        )
        if launches not in seen:
            seen.add(launches)
            yield program
            yield program_for(tokens, *layer, wide_weights=False)


def program_for(
    tokens: int,
    experts: int,
    hidden: int,
    inner: int,
    top_k: int,
    dtype: torch.dtype,
    device: Device,
    path: str,
    activation: str = "silu",
    index: int | None = None,
    *,
    wide_weights: bool = True,
) -> Any:
    dense, program = Operand.dense, kernels.program.Program(device, index)
    x, ids = dense(0, dtype, tokens, hidden), dense(0, torch.int32, tokens, top_k)
    w13, w2 = dense(0, dtype, experts, 2 * inner, hidden), dense(0, dtype, experts, hidden, inner)
    weights = dense(0, torch.float32 if wide_weights else dtype, tokens, top_k)
    options: Any = [], (activation, "halves", 0.0, 0.0), False, 0, path
    kernels.moe.fused(program, x, x, w13, w2, ids, weights, *[None] * 5, *options)
    return program
