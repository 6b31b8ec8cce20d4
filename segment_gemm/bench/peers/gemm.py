"""Other libraries' segment GEMMs, each in its cheapest form.

FlashInfer and torch start from offsets on the device and pay for their scheduling, as we do.
The others get their padding, tile tables or host-side lengths before the clock starts.
Written against FlashInfer 0.7.8, DeepGEMM 2.8.1, triton_kernels 3.5.1 and vLLM 0.35.0.
"""

import functools
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from segment_gemm.bench.job import Contender, Ready, Unsupported
from segment_gemm.bench.measure import Rows
from segment_gemm.bench.operands import BLOCK, Padding, product

FAST_ACCUMULATION_TOLERANCE = 0.03  # for FP8 sums that stay in the tensor cores along all of K


def poisoned(like: Tensor, *shape: int) -> Tensor:
    """An output in which any element left unwritten fails the check."""
    dtype = torch.bfloat16 if like.element_size() == 1 else like.dtype
    return like.new_full(shape, float("nan"), dtype=dtype)


def counted_rows(y: Tensor, counts: Tensor) -> Tensor:
    """The real rows of a masked result [E, M, N], segment after segment."""
    return y[torch.arange(y.shape[1], device=y.device) < counts[:, None]]


def returning(compute: Callable[[], Rows]) -> Ready:
    """For a peer that allocates its own result."""
    last: list[Rows] = []

    def run() -> None:
        last.clear()
        last.append(compute())

    return Ready(run, lambda: last[0])


def _segment_of_row(indptr: Tensor) -> Tensor:
    return torch.repeat_interleave(indptr.diff()).int()


@functools.cache
def _flashinfer_wrapper(backend: str) -> Any:
    import flashinfer

    if backend == "sm90" and torch.cuda.get_device_capability() != (9, 0):
        raise Unsupported("needs compute capability 9.0")
    workspace = torch.empty(128 << 20, dtype=torch.int8, device="cuda")
    return flashinfer.SegmentGEMMWrapper(workspace, backend=backend)


def flashinfer_gemm(x: Tensor, w: Tensor, indptr: Tensor, backend: str) -> Ready:
    """With `out` given (no zero fill) and int64 `seg_indptr` (no cumsum or cast)."""
    wrapper, y = _flashinfer_wrapper(backend), poisoned(x, len(x), w.shape[1])
    segments, indices = len(w), torch.arange(len(w), device=x.device)

    def run() -> None:
        if backend == "sm80":  # this backend adds to `out`, where sm90 overwrites it
            y.zero_()
        wrapper.run(x, w, segments, True, out=y, seg_indptr=indptr, weight_indices=indices)

    return Ready(run, lambda: y)


def torch_grouped(x: Tensor, w: Tensor, indptr: Tensor) -> Ready:
    return returning(partial(torch.nn.functional.grouped_mm, x, w.mT, offs=indptr[1:].int()))


def torch_scaled_grouped(x: Tensor, w: Tensor, indptr: Tensor) -> Ready:
    """It takes a scale for each row and each output channel. All are 1."""
    rows, channels = (torch.ones(shape, device=x.device) for shape in (x.shape[:1], w.shape[:2]))
    options: dict[str, Any] = {
        "offs": indptr[1:].int(),
        "out_dtype": torch.bfloat16,
        "use_fast_accum": True,
    }
    return returning(partial(torch._scaled_grouped_mm, x, w.mT, rows, channels, **options))


def unscaled(peer: Contender, x: Tensor, w: Tensor, indptr: Tensor, *scales: Tensor) -> Ready:
    """For a peer with no block scales: it is checked against the product of the bare values."""
    reference = partial(product, x, w, indptr)
    return peer(x, w, indptr)._replace(reference=reference, tolerance=FAST_ACCUMULATION_TOLERANCE)


def mm_loop(x: Tensor, w: Tensor, indptr: Tensor) -> Ready:
    """One dense GEMM per segment. Needs the lengths on the host, so a graph fixes them."""
    y, spans = poisoned(x, len(x), w.shape[1]), enumerate(itertools.pairwise(indptr.tolist()))
    calls = [(x[lo:hi], w[i].T, y[lo:hi]) for i, (lo, hi) in spans if hi > lo]
    return Ready(lambda: [torch.mm(a, b, out=c) for a, b, c in calls], lambda: y)


def _deepgemm_call(
    layout: str, x: Tensor, w: Tensor, x_scale: Tensor | None, w_scale: Tensor | None
) -> Callable[..., object]:
    """DeepGEMM's kernel for `layout`, with its two operands bound."""
    import deep_gemm

    deep_gemm.set_pdl(True)  # as vLLM does
    if w.shape[2] % (multiple := BLOCK // w.element_size()):
        raise Unsupported(f"d_in is not a multiple of {multiple}")
    if x_scale is None:
        return partial(getattr(deep_gemm, f"m_grouped_bf16_gemm_nt_{layout}"), x, w)
    operands = (x, deep_gemm.get_mn_major_tma_aligned_tensor(x_scale)), (w, w_scale)
    return partial(getattr(deep_gemm, f"m_grouped_fp8_gemm_nt_{layout}"), *operands)


def deepgemm_masked(
    x: Tensor,
    w: Tensor,
    counts: Tensor,
    expected: int,
    x_scale: Tensor | None,
    w_scale: Tensor | None,
) -> Ready:
    call, y = (
        _deepgemm_call("masked", x, w, x_scale, w_scale),
        poisoned(x, *x.shape[:2], w.shape[1]),
    )
    return Ready(partial(call, y, counts, expected), partial(counted_rows, y, counts))


def deepgemm_contiguous(
    x: Tensor, w: Tensor, m_indices: Tensor, x_scale: Tensor | None, w_scale: Tensor | None
) -> Ready:
    call, y = _deepgemm_call("contiguous", x, w, x_scale, w_scale), poisoned(x, len(x), w.shape[1])
    return Ready(partial(call, y, m_indices), lambda: y[m_indices >= 0])


def deepgemm(
    x: Tensor,
    w: Tensor,
    indptr: Tensor,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    *,
    masked: bool,
) -> Ready:
    """The kernel alone, on input already padded to its layout, leaving padded output."""
    import deep_gemm

    padding = Padding(indptr, deep_gemm.get_mk_alignment_for_contiguous_layout(), masked)
    padded, scales = padding.pad(x), (padding.pad_scales(x_scale), w_scale)
    if masked:
        return deepgemm_masked(padded, w, indptr.diff().int(), -(-len(x) // len(w)), *scales)
    return deepgemm_contiguous(padded, w, padding.m_indices(), *scales)


def triton_kernels_ogs(x: Tensor, w: Tensor, indptr: Tensor) -> Ready:
    """matmul_ogs, with its tile schedule built beforehand."""
    from triton_kernels.matmul_ogs import matmul_ogs
    from triton_kernels.routing import RoutingData, compute_expt_data_torch

    lens = indptr.diff().int()
    routing = RoutingData(None, lens, len(w), 1, compute_expt_data_torch(lens, len(w), len(x)))
    return returning(partial(matmul_ogs, x, w.mT, None, routing))


def vllm_moe(x: Tensor, w: Tensor, indptr: Tensor) -> Ready:
    """fused_moe_kernel alone, with its alignment done beforehand.

    It picks tiles by the number of tokens, taken to be rows / 2 for up to 16 weights and
    rows / 8 for more, as in the models that the workloads come from.
    """
    import triton.language as tl
    from vllm.model_executor.layers.fused_moe import fused_moe

    experts, n, k = w.shape
    top_k = 2 if experts <= 16 else 8
    config = fused_moe.get_default_config(max(len(x) // top_k, 1), experts, n, k, top_k, None)
    ids = _segment_of_row(indptr)[:, None]
    tables = fused_moe.moe_align_block_size(ids, config["BLOCK_SIZE_M"], experts)
    y = poisoned(x, len(x), 1, n)
    no_scales, no_quantization = [None] * 3, [False] * 5
    args = x, w, y, *no_scales, *tables, False, 1, config, tl.bfloat16, *no_quantization
    return Ready(partial(fused_moe.invoke_fused_moe_triton_kernel, *args), lambda: y[:, 0])


def vllm_lora_metadata(weights: list[Tensor], token_slots: Tensor) -> tuple[Any, ...]:
    """The batch's arguments of lora_shrink and lora_expand."""
    from vllm.lora.ops.triton_ops import utils
    from vllm.lora.ops.triton_ops.lora_kernel_metadata import LoRAKernelMeta

    # vLLM remembers strides by address, which goes stale when a freed address is used again.
    addresses = {w.data_ptr() for w in weights}
    for known in (utils._LORA_A_PTR_DICT, utils._LORA_B_PTR_DICT):
        for key in [key for key in known if key[0] in addresses]:
            del known[key]
    metadata = LoRAKernelMeta.make(len(weights[0]), len(token_slots), token_slots.device)
    metadata.prepare_tensors(token_slots)
    return metadata.meta_args(len(token_slots), specialize_active_lora=True)


def vllm_lora(x: Tensor, w: Tensor, indptr: Tensor) -> Ready:
    """lora_shrink (fp32 output, as in vLLM) or lora_expand, where one side is a LoRA rank."""
    from vllm.lora.ops.triton_ops import lora_expand_op, lora_shrink_op

    _, n, k = w.shape
    if min(n, k) > 256:
        raise Unsupported("neither side is a LoRA rank")
    meta = vllm_lora_metadata([w], _segment_of_row(indptr))
    if n < k:
        low = poisoned(x, 1, len(x), n).float()
        return Ready(partial(lora_shrink_op.lora_shrink, x, [w], low, *meta, 1.0), lambda: low[0])
    y = poisoned(x, len(x), n)
    return Ready(partial(lora_expand_op.lora_expand, x[None], [w], y, *meta, 0, False), lambda: y)


ON_GPU: dict[str, Contender] = {
    "flashinfer-sm90": partial(flashinfer_gemm, backend="sm90"),
    "flashinfer-sm80": partial(flashinfer_gemm, backend="sm80"),
    "torch-grouped": torch_grouped,
    "cublas-loop": mm_loop,
    "deepgemm-contiguous": partial(deepgemm, masked=False),
    "deepgemm-masked": partial(deepgemm, masked=True),
    "triton-kernels": triton_kernels_ogs,
    "vllm-moe-kernel": vllm_moe,
    "vllm-lora-kernel": vllm_lora,
}
FP8_ON_GPU: dict[str, Contender] = {
    "flashinfer-sm90": partial(unscaled, ON_GPU["flashinfer-sm90"]),
    "torch-grouped": partial(unscaled, torch_scaled_grouped),
    **{name: ON_GPU[name] for name in ("deepgemm-contiguous", "deepgemm-masked")},
}
ON_CPU: dict[str, Contender] = {"torch-grouped": torch_grouped, "mm-loop": mm_loop}
