"""`SegmentGEMMWrapper`: validates a segment GEMM and runs it on the scheduler's path."""

from torch import Tensor

from . import checks, devices, kernels, ops
from .reference import gemm as reference
from .scheduler import BACKENDS

OFFSET_NAMES = {"indptr": "seg_indptr", "lens": "seg_lens", "ends": "offs"}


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
        weights: Tensor,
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
            x: [rows, K], in fp16, bf16 or fp32.
            weights: [E, N, K] if `weight_column_major`, else [E, K, N]; of x's dtype.
            batch_size: the number of segments. Longer metadata is cut to it.
            out: [rows, N], overwritten and returned. Rows in no segment are left as they
                were; in a new output they are zero.
            seg_lens, seg_indptr: the segments' lengths, or their `batch_size` + 1 offsets,
                which win if both are given. int32 or int64, on x's device or the CPU.
            weight_indices: each segment's weight, by default its own number. -1 gives zeros.
            x_scale, w_scale: reserved for FP8 operands; they must be None.
            check: also validate metadata that is on the GPU, which costs a sync. Without it,
                bad offsets are clamped and a bad weight index gives rows of NaN.
        """
        if x_scale is not None or w_scale is not None:
            raise ValueError("x_scale and w_scale are for FP8 operands; they should be None")
        offsets, form = (seg_lens, "lens") if seg_indptr is None else (seg_indptr, "indptr")
        if offsets is None:
            raise ValueError("seg_lens and seg_indptr are both None; pass one of them")
        if type(batch_size) is not int:
            batch_size = checks.count("batch_size", batch_size)
        options = form, batch_size, bool(weight_column_major), out is None, self.backend, check
        return segment_gemm(out, x, weights, offsets, weight_indices, *options)

    forward = run


def check_operands(
    x: Tensor,
    weights: Tensor,
    column_major: bool,
    out: Tensor | None,
    names: tuple[str, str] = ("x", "weights"),
) -> tuple[int, int]:
    """Return the result's shape."""
    checks.tensor(names[0], x, 2, checks.FLOATS)
    device = x.device
    checks.tensor(names[1], weights, 3, (x.dtype,), device)
    (rows, k), (experts, n, depth) = x.shape, weights.shape
    if not column_major:
        n, depth = depth, n
    if depth != k:
        layout = f"[E, N, {k}] (column-major)" if column_major else f"[E, {k}, N]"
        raise ValueError(
            f"{names[1]} has shape {tuple(weights.shape)}; for {names[0]} of shape "
            f"{tuple(x.shape)} it should be {layout}"
        )
    if rows > checks.MOST or k > checks.MOST or n > checks.MOST or experts > checks.MOST:
        raise ValueError(
            f"{names[0]} and {names[1]} have shapes {tuple(x.shape)} and {tuple(weights.shape)}; "
            f"no axis should be longer than {checks.MOST}"
        )
    if out is not None:
        checks.tensor("out", out, 2, checks.FLOATS, device)
        checks.shape("out", out, (rows, n))
    return rows, n


def _check(
    out: Tensor | None,
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    indices: Tensor | None,
    form: str,
    count: int,
    column_major: bool,
    *options: object,
) -> Tensor:
    names = ("mat_a", "mat_b") if form == "ends" else ("x", "weights")
    shape = check_operands(x, weights, column_major, out, names)
    checks.count("batch_size", count)
    checks.metadata(OFFSET_NAMES[form], offsets, count + int(form == "indptr"), x.device)
    if form == "ends":
        checks.shape("offs", offsets, (count,))
    if indices is not None:
        checks.metadata("weight_indices", indices, count, x.device)
    elif count > weights.shape[0]:
        raise ValueError(
            f"batch_size is {count}; without weight_indices it should be at most the "
            f"{weights.shape[0]} weights"
        )
    return x.new_empty(shape) if out is None else out


@ops.define(
    "segment_gemm(Tensor(a!) out, Tensor x, Tensor weights, Tensor offsets, Tensor? indices, "
    "str form, SymInt count, bool column_major, bool fill, str backend, bool check)",
    _check,
)
def segment_gemm(
    out: Tensor,
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    indices: Tensor | None,
    form: str,
    count: int,
    column_major: bool,
    fill: bool,
    backend: str,
    check: bool,
) -> object:
    path, options = devices.path(backend, x.device), (form, count, column_major, fill)
    given = offsets, indices
    if check:
        checks.not_capturing("check=True", x)
    if check or offsets.is_cpu:
        name, offsets = OFFSET_NAMES[form], offsets[: count + int(form == "indptr")]
        checks.not_capturing(f"{name} on the CPU", x)
        checks.offsets(name, offsets.numpy(force=True), form == "lens", x.shape[0])
        offsets = checks.to_device(offsets, x.device)
    if indices is not None and (check or indices.is_cpu):
        indices, last = indices[:count], weights.shape[0] - 1
        checks.not_capturing("weight_indices on the CPU", x)
        checks.in_range("weight_indices", indices.numpy(force=True), -1, last, "-1 for no weight")
        indices = checks.to_device(indices, x.device)
    args = out, x, weights, offsets, indices, *options
    if path == "torch":
        reference.segment_gemm(*args)
    elif offsets is given[0] and indices is given[1]:
        return kernels.program.run(kernels.gemm.build, *args, path)
    elif x.is_cuda:  # the values must be read each time, so only the call that follows is kept
        segment_gemm(*args, backend, False)
    else:
        kernels.program.run(kernels.gemm.build, *args, path)
    return None
