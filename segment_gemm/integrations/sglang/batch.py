"""Follows SGLang's LoRA back end, and keeps each step's adapters as our kernels take them."""

from typing import Any

import numpy as np
import torch
from sglang.srt.environ import envs
from sglang.srt.lora.utils import get_batch_token_counts
from sglang.srt.model_executor.runner_utils.capture_mode import get_is_capture_mode
from sglang.srt.runtime_context import get_exec, get_parallel

from segment_gemm.runtime.devices import is_batch_invariant

from ..engine.steps import RankedSteps as Step

BACKENDS = ("csgmv", "triton", "triton_v2")
EAGER_ROWS = 16384  # at first. The kernels are compiled for up to this many
SPARE_ROWS = 1024  # SGLang may pad an eager step for a collective, after it has told the back end


def why_not(manager: Any) -> str:
    """Why no adapter can be ours. Under most of these, a layer's rows are not the batch's."""
    name = manager.lora_backend.name
    obstacles = {
        f"lora_backend is {name}, and not one of {', '.join(BACKENDS)}": name not in BACKENDS,
        "attention is data-parallel": manager.attn_dp_enabled,
        "attention is context-parallel": get_parallel().attn_cp_size > 1,
        "enable_two_batch_overlap is set": get_exec().overlap.enable_two_batch_overlap,
        "enable_torch_compile is set": get_exec().graph.enable_torch_compile,
        "SGLANG_EXPERIMENTAL_LORA_OPTI is set": envs.SGLANG_EXPERIMENTAL_LORA_OPTI.get(),
        "an adapter already has a slot": manager.memory_pool.uid_to_buffer_id.keys() - {None},
    }
    return next((why for why, holds in obstacles.items() if holds), "")


class Batch:
    """The back end still prepares its own metadata, for the layers that stay with it.

    Decode graphs, prefill graphs and eager steps each have a `Step`. SGLang prepares a batch before
    it captures or replays a graph, and never inside one, so a graph only reads its `Step`.
    """

    def __init__(self, backend: Any) -> None:
        self.backend, self._prepare = backend, backend.prepare_lora_batch
        self._init_decode = backend.init_decode_cuda_graph_batch_info
        self._init_prefill = backend.init_prefill_cuda_graph_batch_info
        self._kept: list[Step] = []  # another stream may still be reading one that is outgrown
        self.step = self._eager = self._new_step(EAGER_ROWS)
        self._last: object = None  # what the last batch was prepared from
        # Our kernels then serve every batch, since a row's bits may differ on SGLang's.
        backend.skip_inactive_dense_lora &= not is_batch_invariant()
        backend.prepare_lora_batch = self.prepare
        backend.init_decode_cuda_graph_batch_info = self.init_decode
        backend.init_prefill_cuda_graph_batch_info = self.init_prefill

    @torch.inference_mode(False)  # so that it can be refilled in either mode
    def _new_step(self, capacity: int) -> Step:
        self._kept.append(Step(capacity, self.backend.max_device_loras, self.backend.device))
        return self._kept[-1]

    def init_decode(self, max_bs_in_cuda_graph: int, num_tokens_per_req: int) -> None:
        self._init_decode(max_bs_in_cuda_graph, num_tokens_per_req)
        self._last = None
        self._decode = self._new_step(max_bs_in_cuda_graph * num_tokens_per_req)

    def init_prefill(self, max_num_tokens: int, max_num_requests: int | None = None) -> None:
        self._init_prefill(max_num_tokens, max_num_requests)
        self._prefill = self._new_step(max_num_tokens)

    def prepare(
        self,
        forward_batch: Any,
        weight_indices: list[int],
        lora_ranks: list[int],
        scalings: list[float],
        use_decode_cuda_graph: bool,
        use_prefill_cuda_graph: bool = False,
    ) -> None:
        graphs = use_decode_cuda_graph, use_prefill_cuda_graph
        tokens, lengths = get_batch_token_counts(forward_batch)
        given = [*weight_indices], [*lora_ranks], [*scalings], tokens, graphs
        replays = use_decode_cuda_graph and not get_is_capture_mode()
        if replays and given == self._last and self.backend.batch_info is not None:
            return  # the graph's metadata is all in place, and the host often bounds such a step
        self._last = None
        self._prepare(forward_batch, weight_indices, lora_ranks, scalings, *graphs)
        if forward_batch.forward_mode.is_extend_without_speculative():
            lengths = forward_batch.extend_seq_lens_cpu
        if any(graphs):
            self.step = self._decode if use_decode_cuda_graph else self._prefill
        else:
            if self._eager.plan.capacity < tokens + SPARE_ROWS:
                self._eager = self._new_step(2 * tokens)
            self.step = self._eager
        # A request with no adapter has a slot too, of rank 0.
        slots = [slot if lora_ranks[slot] else -1 for slot in weight_indices]
        # A graph is captured on a batch with no adapter, and must serve those that have some.
        self.step.idle = not (any(graphs) or is_batch_invariant()) and max(slots, default=-1) < 0
        if not self.step.idle:
            self.step.hold(np.repeat(np.array(slots, np.int32), lengths), lora_ranks)
        self._last = given
