"""torch's `grouped_mm`: its four forms, as calls of two kernels, and its gradients."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from segment_gemm import kernels
from segment_gemm.reference import gemm as reference
from segment_gemm.runtime import calls, checks, ops, torch_compat
from segment_gemm.weights.packed import fields_of

from .wrapper import segment_gemm, staged_offsets, weight_fields


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """A product for each of G groups, as torch's grouped_mm. It is differentiable, but not in FP8.

        mat_a      mat_b      result     `offs` [G] holds the groups' ends along
        [M, K]     [G, K, N]  [M, N]     M
        [G, M, K]  [K, N]     [M, N]     N
        [M, K]     [K, N]     [G, M, N]  K
        [G, M, K]  [G, K, N]  [G, M, N]  nothing, and is None

    Any strides will do. What lies past the last end is never read, and its result is zero.
    `bias` is broadcast over each group's result. With an axis of G first, each group has its own;
    in the first form that may also be [G, N].
    """
    if out_dtype is not None:
        checks.floating("out_dtype", out_dtype)
    if not isinstance(mat_b, Tensor):  # separate allocations, which have no backward
        checks.tensor("mat_a", mat_a, 2, checks.FLOATS + checks.FP8)
        first, _, encoding, _, others = weight_fields(mat_b, None, "mat_b")
        if encoding:
            raise TypeError("mat_b is a PackedWeights; pass it to SegmentGEMMWrapper.run instead")
        shape = mat_a.shape[0], first.shape[1]
        out = mat_a.new_empty(shape, dtype=out_dtype or checks.result_dtype(mat_a.dtype))
        biases = _biases(bias, out, 0, 1 + len(others))
        return _add_bias(_ragged_rows(out, mat_a, [first, *others], offs), biases, 0, offs)
    groups = _check(mat_a, mat_b, offs)
    dtype = out_dtype or checks.result_dtype(mat_a.dtype)
    if bias is None:
        return _differentiable(mat_a, mat_b, offs, dtype)
    ragged_axis = {(2, 3): 0, (3, 2): 1}.get((mat_a.ndim, mat_b.ndim))
    like = mat_a.new_empty((), dtype=dtype).expand(mat_a.shape[-2], mat_b.shape[-1])
    biases = _biases(bias, like, ragged_axis, groups)
    return _add_bias(_differentiable(mat_a, mat_b, offs, dtype), biases, ragged_axis, offs)


def _check(a: Tensor, b: Tensor, offs: Tensor | None) -> int:
    """Returns the number of groups."""
    checks.tensor("mat_a", a, 3 if checks.ndim_of(a) == 3 else 2, checks.FLOATS + checks.FP8)
    checks.tensor("mat_b", b, 2 if b.ndim == 2 else 3, checks.partners(a.dtype), a.device)
    if a.shape[-1] != b.shape[-2] or (a.ndim == b.ndim == 3 and a.shape[0] != b.shape[0]):
        groups = f"{a.shape[0]}, " if a.ndim == b.ndim == 3 else "E, " if b.ndim == 3 else ""
        raise ValueError(
            f"mat_b has shape {tuple(b.shape)}; for mat_a of shape {tuple(a.shape)} it should be "
            f"[{groups}{a.shape[-1]}, N]"
        )
    if a.ndim == b.ndim == 3:
        if offs is not None:
            raise ValueError("offs is for a 2-D operand, and both are 3-D; it should be None")
        return a.shape[0]
    if offs is None:
        raise ValueError("offs is None; with a 2-D operand it should hold the groups' ends")
    checks.metadata("offs", offs, 0, a.device)
    if a.ndim != b.ndim:
        checks.shape("offs", offs, ((a if a.ndim == 3 else b).shape[0],))
    return offs.shape[0]


def _biases(
    bias: Tensor | None, like: Tensor, ragged_axis: int | None, groups: int
) -> Tensor | None:
    """As [G, M, N] in the result's dtype, with 1 in place of a ragged axis. `like` is [M, N]."""
    if bias is None:
        return None
    checks.tensor("bias", bias, checks.ndim_of(bias) or 0, checks.FLOATS, like.device)
    wanted = [groups, *like.shape]
    if ragged_axis is not None:
        wanted[1 + ragged_axis] = 1
    own = bias[:, None] if ragged_axis == 0 and bias.ndim == 2 else bias
    sizes = zip(reversed(own.shape), reversed(wanted), strict=False)
    if own.ndim > 3 or any(size != 1 and size != most for size, most in sizes):
        raise ValueError(
            f"bias has shape {tuple(bias.shape)}; it should broadcast to {tuple(wanted)}, which "
            "has an axis for the groups first"
        )
    return own.to(like.dtype).expand(wanted)


def _add_bias(
    y: Tensor, biases: Tensor | None, ragged_axis: int | None, offs: Tensor | None
) -> Tensor:
    """A product with ones spreads each group's bias over its part, and sums its gradient."""
    if biases is None:
        return y
    if ragged_axis == 0:
        biases = _differentiable(y.new_ones(y.shape[0], 1), biases, offs, y.dtype)
    elif ragged_axis == 1:
        biases = _differentiable(biases, y.new_ones(1, y.shape[1]), offs, y.dtype)
    return y + biases


def _differentiable(a: Tensor, b: Tensor, offs: Tensor | None, dtype: torch.dtype) -> Tensor:
    needs_grad = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    if a.dtype in checks.FLOATS and (needs_grad or _is_transformed(a, b, offs)):
        # torch.compile cannot trace a function that is given the same tensor twice.
        result: Tensor = _GroupedMm.apply(a, b.view_as(b) if b is a else b, offs, dtype)  # type: ignore[no-untyped-call]
        return result
    return _product(a, b, offs, dtype)


def _is_transformed(*tensors: Tensor | None) -> bool:
    """By torch.func, whose wrappers have no memory. Forward mode is left for `ops` to refuse."""
    if torch.compiler.is_compiling() or torch_compat.dual_level() != -1:
        return False
    return any(each is not None and torch.func.debug_unwrap(each) is not each for each in tensors)


class _GroupedMm(torch.autograd.Function):
    """In every form the gradients are grad @ b.T and a.T @ grad, each in another of the forms."""

    @staticmethod
    def forward(a: Tensor, b: Tensor, offs: Tensor | None, dtype: torch.dtype) -> Tensor:
        return _product(a, b, offs, dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:3])

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
        """A call for each entry of the batch."""
        count, pairs = info.batch_size, zip(inputs, axes, strict=True)
        each = ([value] * count if axis is None else value.unbind(axis) for value, axis in pairs)
        return torch.stack([*map(_differentiable, *each)]), 0

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b, offs = ctx.saved_tensors
        grad = grad.to(a.dtype).contiguous()  # that of a sum has strides of 0, which TMA refuses
        grad_a = _laid_out_like(a, grad, b.mT, offs) if ctx.needs_input_grad[0] else None
        grad_b = _laid_out_like(b, a.mT, grad, offs) if ctx.needs_input_grad[1] else None
        return grad_a, grad_b, None, None


def _laid_out_like(operand: Tensor, left: Tensor, right: Tensor, offs: Tensor | None) -> Tensor:
    """The gradient of a transposed weight is transposed too, or autograd would have to copy it."""
    if operand.stride(-2) < operand.stride(-1):
        return _differentiable(right.mT, left.mT, offs, operand.dtype).mT
    return _differentiable(left, right, offs, operand.dtype)


def _product(a: Tensor, b: Tensor, offs: Tensor | None, dtype: torch.dtype) -> Tensor:
    m, n = a.shape[-2], b.shape[-1]
    if offs is None:
        groups = a.shape[0]
        out, ends = a.new_empty((groups, m, n), dtype=dtype), torch.arange(groups, device=a.device)
        _ragged_rows(out.view(groups * m, n), a.flatten(0, 1), [b], (ends + 1) * m)
    elif a.ndim == b.ndim:
        if a.dtype in checks.FP8:  # bf16 holds every FP8 value, and this kernel has no FP8 form
            a, b = a.bfloat16(), b.bfloat16()
        out = ragged_k(a.new_empty((offs.shape[0], m, n), dtype=dtype), a.T, b, offs, "auto")
    elif a.ndim == 2:
        out = _ragged_rows(a.new_empty((m, n), dtype=dtype), a, [b], offs)
    else:
        out = a.new_empty((m, n), dtype=dtype)
        _ragged_rows(out.T, b.T, [a.mT], offs)
    return out


def _ragged_rows(out: Tensor, x: Tensor, weights: list[Tensor], offs: Any) -> Tensor:
    """`weights` holds one bank, or each matrix."""
    count = weights[0].shape[0] if weights[0].ndim == 3 else len(weights)
    fields = *fields_of(weights[0], None, ""), weights[1:]
    indices, x_scale, column_major, fill, check = None, None, False, True, False
    return segment_gemm(
        out, x, *fields, offs, indices, x_scale, "ends", count, column_major, fill, "auto", check
    )


def _check_ragged_k(call: calls.RaggedK[Tensor]) -> Tensor:
    (k, m), n = call.a.shape, call.b.shape[1]
    for name, size in (("M", m), ("N", n), ("K", k), ("the length of offs", call.offs.shape[0])):
        checks.count(name, size)
    checks.shape("mat_b", call.b, (k, n))
    checks.shape("out", call.out, (call.offs.shape[0], m, n))
    return call.out


def _stage_ragged_k(call: calls.RaggedK[Tensor]) -> calls.RaggedK[Tensor]:
    if not call.offs.is_cpu:
        return call
    return replace(call, offs=staged_offsets("offs", call.offs, False, call.b))


ragged_k = ops.Op(
    "ragged_k_gemm",
    calls.RaggedK[Tensor],
    check=_check_ragged_k,
    stage=_stage_ragged_k,
    launcher=lambda: kernels.gemm.ragged_k,
    reference=reference.ragged_k,
)
