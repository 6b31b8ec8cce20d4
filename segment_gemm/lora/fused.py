"""A linear layer and its LoRA delta in one call."""

from typing import Any

import torch
from torch import Tensor

from .. import checks, devices, kernels, ops
from ..kernels.operands import Operand
from ..scheduler import linear as scheduler
from . import delta
from .delta import Slices
from .planning import Plan


def linear(
    x: Tensor,
    weight: Tensor,
    a: Slices,
    b: Slices,
    plan: Plan,
    *,
    bias: Tensor | None = None,
    ranks: Tensor | None = None,
    scales: Tensor | None = None,
    affine: Slices = (),
    out: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """`add_delta(F.linear(x, weight, bias), x, a, b, plan, ...)`, fused where that is faster.

    `weight` is [the slices' widths summed, in], and `bias` as long; both have x's dtype. `out` is
    overwritten and returned. The other arguments are `add_delta`'s.
    """
    factors = delta.listed(a), delta.listed(b), plan, ranks, scales, delta.listed(affine)
    return run(out, x, weight, bias, None, *factors, backend)


def run(
    out: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    h: Tensor | None,
    a: list[Tensor],
    b: list[Tensor],
    plan: Plan,
    ranks: Tensor | None,
    scales: Tensor | None,
    affine: list[Tensor],
    backend: str = "auto",
) -> Tensor:
    """`h` is None, or `shrink_parts` of these same arguments, which saves folding a shrink."""
    buffer, sizes = delta.opened(plan)
    return _linear(out, x, weight, bias, h, a, b, buffer, ranks, scales, affine, *sizes, backend)


def _check(
    out: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any
) -> Tensor:
    checks.tensor("x", x, 2, checks.FLOATS)
    checks.tensor("weight", weight, 2, (x.dtype,), x.device)
    checks.shape("weight", weight, (weight.shape[0], x.shape[1]))
    if bias is not None:
        checks.tensor("bias", bias, 1, (x.dtype,), x.device)
        checks.shape("bias", bias, (weight.shape[0],))
    if out is not None:
        checks.tensor("out", out, 2, (x.dtype,), x.device)
    out = checks.output(out, x, (x.shape[0], weight.shape[0]))
    others: Any = *args[1:], "the product of x and weight"
    return delta.check_add_delta(out, x, *others)


def form_of(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    a: list[Tensor],
    b: list[Tensor],
    affine: bool,
    path: str,
) -> str:
    """The call's form: "beside", "folded", or "apart" for torch's GEMM and then `add_delta`."""
    if path != "sm90" or x.itemsize != 2:
        return "apart"
    tma, facts = kernels.tma, devices.facts(x.device)
    if any(tma.why_not("", Operand.of(0, tensor)) for tensor in (x, weight)):
        return "apart"
    if len(x) <= scheduler.FEW_ROWS:
        return "beside" if len({weights.stride(-1) for weights in a}) == 1 else "apart"
    stored = tma.why_not_stored("", Operand.of(0, out))
    if (
        affine
        or stored
        or any(tma.why_not("", kernels.lora.stack(Operand.of(0, w)), True) for w in b)
    ):
        return "apart"
    widths = [weights.shape[-2] for weights in b]
    return "folded" if scheduler.folds(len(x), widths, x.shape[1], facts) else "apart"


@ops.define(
    "lora_linear(Tensor(a!) out, Tensor x, Tensor weight, Tensor? bias, Tensor? h, Tensor[] a, "
    "Tensor[] b, Tensor plan, Tensor? ranks, Tensor? scales, Tensor[] affine, SymInt capacity, "
    "SymInt slots, str backend)",
    _check,
)
def _linear(*args: Any) -> object:
    out, x, weight, bias, _, a, b, buffer, ranks, scales, affine, capacity, slots, backend = args
    form = form_of(out, x, weight, a, b, bool(affine), devices.path(backend, x.device))
    if form != "apart":
        return kernels.program.run(getattr(kernels.lora_linear, form), *args[:-1])
    if bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)
    options = {"ranks": ranks, "scales": scales, "affine": affine, "backend": backend}
    delta.add_delta(out, x, a, b, Plan(capacity, slots, buffer), **options)
    return None
