"""`SegmentGEMMWrapper`: validates a segment GEMM and runs it on the scheduler's path."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from segment_gemm import kernels
from segment_gemm.reference import gemm as reference
from segment_gemm.runtime import calls, checks, ops
from segment_gemm.scheduler import BACKENDS
from segment_gemm.weights.packed import PackedWeights, fields_of

OFFSET_NAMES = {"indptr": "seg_indptr", "lens": "seg_lens", "ends": "offs"}

AnyWeights = Tensor | Sequence[Tensor] | nn.ParameterList | nn.ModuleList | PackedWeights


class SegmentGEMMWrapper:
    """A drop-in for FlashInfer's class of this name. It keeps no state but its backend.

    `backend` is "auto", "sm90", "sm80" or "torch". The workspace is accepted and unused: each
    call takes its few kilobytes of scratch from torch, so threads and streams share nothing.
    """

    def __init__(self, float_workspace_buffer: Tensor | None = None, backend: str = "auto") -> None:
        if backend not in BACKENDS:
            raise ValueError(f"backend is {backend!r}; it should be one of {BACKENDS}")
        self.backend = backend

    def reset_workspace_buffer(
        self,
        float_workspace_buffer: Tensor | None = None,
        int_workspace_buffer: Tensor | None = None,
    ) -> None:
        """Accepted for FlashInfer's sake; there is no workspace to reset."""

    def run(
        self,
        x: Tensor,
        weights: AnyWeights,
        batch_size: int,
        weight_column_major: bool,
        out: Tensor | None = None,
        seg_lens: Tensor | None = None,
        seg_indptr: Tensor | None = None,
        weight_indices: Tensor | None = None,
        *,
        x_scale: Tensor | None = None,
        w_scale: Tensor | None = None,
        check: bool = False,
    ) -> Tensor:
        """y[indptr[i]:indptr[i + 1]] = x[indptr[i]:indptr[i + 1]] @ W[weight_indices[i]]

        Args:
            x: [rows, K], in fp16, bf16, fp32 or FP8.
            weights: [E, N, K] if `weight_column_major`, else [E, K, N]; of x's dtype. Or a
                list of the E matrices, or of modules that hold them as `weight`. Or 4-bit
                weights from `pack_4bit`, which are column-major.
            batch_size: the number of segments. Longer metadata is cut to it.
            out: [rows, N], overwritten and returned. Rows in no segment are left as they
                were; in a new output they are zero.
            seg_lens, seg_indptr: the segments' lengths, or their `batch_size` + 1 offsets,
                which win if both are given. int32 or int64, on x's device or the CPU.
            weight_indices: each segment's weight, by default its own number. -1 gives zeros.
            x_scale, w_scale: fp32 multipliers of FP8 operands, 1 if missing. For x, [], [rows, 1]
                or [rows, ceil(K / 128)]. For the weights, [E], or 3-D in their own axis order,
                for each output channel or each 128x128 block. A new output is then bf16.
            check: also validate metadata that is on the GPU, which costs a sync. Without it,
                bad offsets are clamped and a bad weight index gives rows of NaN.
        """
        offsets, form = (seg_lens, "lens") if seg_indptr is None else (seg_indptr, "indptr")
        if offsets is None:
            raise ValueError("seg_lens and seg_indptr are both None; pass one of them")
        if type(batch_size) is not int:
            batch_size = checks.count("batch_size", batch_size)
        return segment_gemm(
            out,
            x,
            *weight_fields(weights, w_scale),
            offsets,
            weight_indices,
            x_scale,
            form,
            batch_size,
            bool(weight_column_major),
            out is None,
            self.backend,
            bool(check),
        )

    forward = run


def weight_fields(
    weights: AnyWeights, scale: Tensor | None, name: str = "weights"
) -> tuple[Any, ...]:
    """Those of a `calls.SegmentGemm`'s `weights`, and then its `other_weights`."""
    if type(weights) is PackedWeights or (isinstance(weights, Tensor) and weights.ndim == 3):
        return *fields_of(weights, scale, "w_scale"), []
    if not isinstance(weights, list | tuple | nn.ParameterList | nn.ModuleList):
        checks.tensor(name, weights, 3, checks.FLOATS + checks.FP8)
    assert not isinstance(weights, PackedWeights)
    checks.count(f"the length of {name}", len(weights), 1, checks.MAX_LISTED)
    if isinstance(weights, nn.ModuleList) and any(
        getattr(m, "bias", None) is not None for m in weights
    ):
        raise ValueError(
            f"a module in {name} has a bias, which would be left out; pass the weights alone"
        )
    found: list[Any] = [w if isinstance(w, Tensor) else getattr(w, "weight", w) for w in weights]
    checks.tensor(f"{name}[0]", found[0], 2, checks.FLOATS + checks.FP8)
    return *fields_of(found[0], scale, "w_scale"), found[1:]


def _check_operands(call: calls.SegmentGemm[Tensor], x_name: str, name: str) -> tuple[int, int]:
    """Return the result's shape."""
    x, weights, column_major = call.x, call.weights, call.column_major
    checks.tensor(x_name, x, 2, checks.FLOATS if weights.name else checks.FLOATS + checks.FP8)
    if weights.name and not column_major:
        raise ValueError("weight_column_major is False; 4-bit weights are [E, N, K], so pass True")
    dtypes, listed = checks.partners(x.dtype), len(call.listed)
    weights.check(name, dtypes, x.device, listed=listed, column_major=column_major)
    for i, w in enumerate(call.other_weights, 1):
        checks.tensor(f"{name}[{i}]", w, 2, (weights.values.dtype,), x.device)
        checks.shape(f"{name}[{i}]", w, tuple(weights.shape))
    (rows, k), stored = x.shape, call.bank_shape
    n, depth = (stored[1], stored[2]) if column_major else (stored[2], stored[1])
    if depth != k:
        layout = f"[E, N, {k}] (column-major)" if column_major else f"[E, {k}, N]"
        raise ValueError(
            f"{name} has shape {stored}; for {x_name} of shape {tuple(x.shape)} it should "
            f"be {layout}"
        )
    if any(size > checks.MAX_SIZE for size in (rows, *stored)):
        raise ValueError(
            f"{x_name} and {name} have shapes {tuple(x.shape)} and {stored}; "
            f"no axis should be longer than {checks.MAX_SIZE}"
        )
    return rows, n


def _check(call: calls.SegmentGemm[Tensor]) -> Tensor:
    x, count = call.x, call.count
    shape = _check_operands(
        call, *(("mat_a", "mat_b") if call.form == "ends" else ("x", "weights"))
    )
    checks.x_scale(call.x_scale, x)
    checks.count("batch_size", count)
    checks.metadata(OFFSET_NAMES[call.form], call.offsets, call.num_offsets, x.device)
    if call.form == "ends":
        checks.shape("offs", call.offsets, (count,))
    if call.indices is not None:
        checks.metadata("weight_indices", call.indices, count, x.device)
    elif count > call.bank_shape[0]:
        raise ValueError(
            f"batch_size is {count}; without weight_indices it should be at most the "
            f"{call.bank_shape[0]} weights"
        )
    return checks.output(call.out, x, shape)


def staged_offsets(name: str, offsets: Tensor, lengths: bool, x: Tensor) -> Tensor:
    """Validated on the host against the rows of `x`, and then on its device."""
    checks.not_capturing(f"{name} on the CPU", x)
    checks.offsets(name, offsets.numpy(force=True), lengths, x.shape[0])
    return checks.to_device(offsets, x.device)


def _stage(call: calls.SegmentGemm[Tensor]) -> calls.SegmentGemm[Tensor]:
    x, offsets, indices = call.x, call.offsets, call.indices
    if call.check:
        checks.not_capturing("check=True", x)
    if call.check or offsets.is_cpu:
        name, offsets = OFFSET_NAMES[call.form], offsets[: call.num_offsets]
        offsets = staged_offsets(name, offsets, call.form == "lens", x)
    if indices is not None and (call.check or indices.is_cpu):
        indices, last = indices[: call.count], call.bank_shape[0] - 1
        checks.not_capturing("weight_indices on the CPU", x)
        checks.in_range("weight_indices", indices.numpy(force=True), -1, last, "-1 for no weight")
        indices = checks.to_device(indices, x.device)
    if offsets is call.offsets and indices is call.indices:
        return call
    return replace(call, offsets=offsets, indices=indices, check=False)


segment_gemm = ops.Op(
    "segment_gemm",
    calls.SegmentGemm[Tensor],
    check=_check,
    stage=_stage,
    launcher=lambda: kernels.gemm.segment_gemm,
    reference=reference.segment_gemm,
)
