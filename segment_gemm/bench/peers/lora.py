"""Other libraries' LoRA deltas, with their routing built before the clock starts.

Written against vLLM 0.35.0 and SGLang 1.0.1.
"""

import dataclasses
import itertools
from functools import partial

import torch
from torch import Tensor

from segment_gemm.bench.job import Contender, Ready
from segment_gemm.bench.peers.gemm import vllm_lora_metadata


def token_slots(x: Tensor, slots: Tensor) -> Tensor:
    return slots.int().repeat_interleave(len(x) // len(slots))


def _column_slices(y: Tensor, b: list[Tensor]) -> tuple[Tensor, ...]:
    return y.split([part.shape[1] for part in b], dim=1)


def mm_loop(x: Tensor, a: list[Tensor], b: list[Tensor], y: Tensor, slots: Tensor) -> Ready:
    """Dense GEMMs for each request. Needs the batch on the host, so a graph fixes it."""
    all_a, rank, length = torch.cat(a, 1), a[0].shape[1], len(x) // len(slots)
    outputs = [_column_slices(rows, b) for rows in y.split(length)]
    requests = list(zip(x.split(length), outputs, slots.tolist(), strict=True))

    def run() -> None:
        for rows, outs, slot in requests:
            lows = (rows @ all_a[slot].T).split(rank, 1)
            for out, low, part in zip(outs, lows, b, strict=True):
                out.addmm_(low, part[slot].T)

    return Ready(run, lambda: y)


def torch_grouped(x: Tensor, a: list[Tensor], b: list[Tensor], y: Tensor, slots: Tensor) -> Ready:
    """Gather the tokens by adapter, grouped_mm twice, and add back in the tokens' order."""
    mapping = token_slots(x, slots)
    order = mapping.argsort(stable=True)
    back, ends = order.argsort(), mapping.bincount(minlength=len(a[0])).cumsum(0).int()
    mm = partial(torch.nn.functional.grouped_mm, offs=ends)
    all_a, rank, outs = torch.cat(a, 1).mT, a[0].shape[1], _column_slices(y, b)

    def run() -> None:
        lows = mm(x.index_select(0, order), all_a).split(rank, 1)
        for out, low, part in zip(outs, lows, b, strict=True):
            out.add_(mm(low, part.mT).index_select(0, back))

    return Ready(run, lambda: y)


def vllm(x: Tensor, a: list[Tensor], b: list[Tensor], y: Tensor, slots: Tensor) -> Ready:
    """The two kernels of PunicaWrapperGPU.add_lora_linear, with their default tiles."""
    from vllm.lora.ops.triton_ops import lora_expand_op, lora_shrink_op

    meta = vllm_lora_metadata(a + b, token_slots(x, slots))
    shape = len(a), len(x), a[0].shape[1]

    def run() -> None:
        low = torch.empty(shape, dtype=torch.float32, device=x.device)
        lora_shrink_op.lora_shrink(x, a, low, *meta, 1.0)
        lora_expand_op.lora_expand(low, b, y, *meta, 0, True)

    return Ready(run, lambda: y)


def sglang_v2(x: Tensor, a: list[Tensor], b: list[Tensor], y: Tensor, slots: Tensor) -> Ready:
    """--lora-backend triton_v2 with its tuned plans, and no base GEMM to overlap with."""
    from sglang.kernels.ops.lora.common import routing
    from sglang.srt.lora.dense.plan import DenseLoraKind, Overlap
    from sglang.srt.lora.dense.runner import DenseLoraRunner
    from sglang.srt.lora.utils import Phase
    from sglang.srt.lora.workspace import LoraWorkspace

    # The first run builds the route and later ones reuse it. Have Triton build it at every
    # batch size, so that SGLang's CUDA extension is not needed.
    routing._LARGE_ROUTE_MIN_PAIRS = routing._SMALL_ROUTE_MAX_PAIRS + 1
    count, rank, d_in = a[0].shape
    runner = DenseLoraRunner(LoraWorkspace(), max_loras=count, device=x.device)
    runner.begin_batch(
        token_slots=token_slots(x, slots),
        lora_ranks=torch.full((count,), rank, dtype=torch.int32, device=x.device),
        scalings=torch.ones(count, device=x.device),
        num_tokens=len(x),
        phase=Phase.DECODE if len(x) == len(slots) else Phase.PREFILL,
        graph_mode=True,
    )
    plan = runner.plan_for(DenseLoraKind.LINEAR, rank, d_in, y.shape[1], num_tokens=len(x))
    plan = dataclasses.replace(plan, overlap=Overlap.NONE)
    offsets = (0, *itertools.accumulate(part.shape[1] for part in b))
    weights = {"a": torch.cat(a, 1), "b": torch.cat(b, 1), "offsets": offsets}
    return Ready(partial(runner.apply, x, lambda: y, plan, **weights), lambda: y)


ON_GPU: dict[str, Contender] = {
    "sglang-v2": sglang_v2,
    "vllm": vllm,
    "torch-grouped": torch_grouped,
    "cublas-loop": mm_loop,
}
ON_CPU: dict[str, Contender] = {"torch-grouped": torch_grouped, "mm-loop": mm_loop}
