"""An MoE layer whose experts are spread over the ranks of torch.distributed groups."""

import copy
import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from segment_gemm.moe.expert_lora import ExpertLora
from segment_gemm.moe.layer import MoE, Routing, routing_of, rows_of
from segment_gemm.moe.loading.experts import Share
from segment_gemm.runtime import checks, devices
from segment_gemm.scheduler.tiles import ceil_div
from segment_gemm.weights import fp8
from segment_gemm.weights.fp8 import Quantized

from . import adapters, agreement, exchange, groups
from .adapters import RankAdapters
from .exchange import RoutedTokens
from .shards import Resident, Stored

FORMS = ("replicated", "sharded")


class _ForwardOnly(torch.autograd.Function):
    """Collectives cut the graph, so without this backward would silently leave the experts out."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Tensor], *inputs: Tensor) -> Tensor:
        return run()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError("ParallelMoE is for inference and has no backward")


def _unit(whole: MoE) -> int:
    """Ranks split the intermediate size at multiples of this, so that no scale's group is cut."""
    return whole.w2.group_size if isinstance(whole.w2, Quantized) else 1


class ParallelMoE(nn.Module):
    """This rank's part of a `moe.MoE`. All ranks build it together, and call it together.

    Args:
        layer: the whole layer, the same on every rank. This rank's part of it is copied.
        expert_group: the ranks that split the experts, as a ProcessGroup or a 1-D DeviceMesh.
            With neither group, all ranks do.
        tensor_group: the ranks that split each expert's intermediate size. They pass the same x.
        tokens: "replicated" if the ranks of `expert_group` pass the same x, or "sharded" if each
            passes its own, of any length.
        decode_capacity: the most tokens that a rank may pass to `decode`.

    Attributes:
        experts, intermediate: the ranges of expert ids and of intermediate units on this rank.
    """

    w13: Any  # as in `MoE`
    w2: Any
    expert_map: Tensor | None
    owners: Tensor

    def __init__(
        self,
        layer: MoE | Stored,
        *,
        expert_group: Any = None,
        tensor_group: Any = None,
        tokens: str = "replicated",
        decode_capacity: int | None = None,
    ) -> None:
        super().__init__()
        self._ep, self._tp = groups.axes(expert_group, tensor_group)
        self.tokens, self.decode_capacity = tokens, decode_capacity
        source = layer if isinstance(layer, Stored) else Resident(layer)
        facts, error, device = {}, None, None
        try:
            with torch.no_grad():
                whole, device = source.open()
                self._check(whole)
                self._allocate(source, whole, device)
                source.fill(self)
            facts = self._facts(whole)
        except Exception as caught:  # raised by `settle`, once the other ranks know of it
            error = caught
        agreement.settle(self._ep, self._tp, facts, error, device)
        self.eval()

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        layer: int | str,
        *,
        expert_group: Any = None,
        tensor_group: Any = None,
        tokens: str = "replicated",
        decode_capacity: int | None = None,
        revision: str | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> "ParallelMoE":
        """Read only this rank's slices of a checkpoint. See also `MoE.from_pretrained`."""
        return cls(
            Stored(source, layer, revision, device, dtype, options),
            expert_group=expert_group,
            tensor_group=tensor_group,
            tokens=tokens,
            decode_capacity=decode_capacity,
        )

    def _check(self, whole: MoE) -> None:
        if self.tokens not in FORMS:
            raise ValueError(f"tokens is {self.tokens!r}; it should be one of {FORMS}")
        if self.decode_capacity is not None:
            checks.count("decode_capacity", self.decode_capacity, least=1)
        unit = _unit(whole)
        units = "the intermediate size" + (f" in scale groups of {unit}" if unit > 1 else "")
        for name, axis, count, what in (
            ("expert_group", self._ep, whole.w2.shape[0], "the number of experts"),
            ("tensor_group", self._tp, ceil_div(whole.w2.shape[2], unit), units),
        ):
            if axis.size > count:
                raise ValueError(
                    f"{name} has {axis.size} ranks; it should have at most {count}, {what}"
                )

    def _allocate(self, source: Resident | Stored, whole: MoE, device: torch.device) -> None:
        (count, hidden, inner), unit, dtype = (
            whole.w2.shape,
            _unit(whole),
            fp8.dtype_of(whole),
        )
        units = self._tp.share(ceil_div(inner, unit))
        self.experts = self._ep.share(count)
        self.intermediate = range(units.start * unit, min(units.stop * unit, inner))
        self.activation, self.alpha, self.limit = whole.activation, whole.alpha, whole.limit
        self.weight_on_input, self.backend = whole.weight_on_input, whole.backend

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(len(self.experts), *shape, dtype=dtype, device=device))

        rows = whole.w13.shape[1] // inner * len(self.intermediate)
        if isinstance(whole.w2, Quantized):
            fp8.hold(self, source.quantized(Share(self.experts, self.intermediate)), dtype)
        else:
            self.w13, self.w2 = parameter(rows, hidden), parameter(hidden, len(self.intermediate))
        self.w13_bias = None if whole.w13_bias is None else parameter(rows)
        adds_bias = whole.w2_bias is not None and self._tp.rank == 0  # once in the sum
        self.w2_bias = parameter(hidden) if adds_bias else None
        self.router = copy.deepcopy(whole.router).to_empty(device=device)
        shared = whole.shared_expert
        self.shared_expert = shared and copy.deepcopy(shared).to_empty(device=device)

        parts = self._ep.size
        owners = [rank for rank in range(parts) for _ in groups.share(count, parts, rank)]
        local = [e - self.experts.start if e in self.experts else -1 for e in range(count)]
        expert_map = torch.tensor(local, dtype=torch.int32, device=device) if parts > 1 else None
        self.register_buffer("owners", torch.tensor(owners, device=device), persistent=False)
        self.register_buffer("expert_map", expert_map, persistent=False)

    def _facts(self, whole: MoE) -> dict[str, Any]:
        shared = whole.shared_expert
        settings = "tokens", "decode_capacity", "activation", "alpha", "limit", "weight_on_input"
        return {
            "hidden_size": whole.w2.shape[1],
            "intermediate_size": whole.w2.shape[2],
            **dataclasses.asdict(whole.router.rule),
            **{name: getattr(self, name) for name in settings},
            "dtype": str(fp8.dtype_of(whole)),
            "the experts' encoding": [getattr(w, "encoding", None) for w in (whole.w13, whole.w2)],
            "gated": whole.w13.shape[1] != whole.w2.shape[2],
            "expert_bias": whole.w2_bias is not None,
            "fp32_router": whole.router.fp32,
            "shared_intermediate_size": shared.width if shared else 0,
            "shared_gate": shared is not None and shared.gate is not None,
            "the checksum of the router's weights": agreement.checksum(self.router),
        }

    def forward(self, x: Tensor, *, lora: ExpertLora | None = None) -> Tensor:
        """The whole layer's result for x [..., hidden_size]. Sharded tokens cost host syncs.

        `lora` has the slots of x's tokens, and this rank's part of every adapter, cut as its
        weights are. Either all ranks pass one, with the same adapter in each slot, or none does.
        If they disagree, a call that syncs raises on every rank, and any other gives NaN.
        """
        return self._call(rows_of(x, self), None, lora).view(x.shape)

    def route(self, x: Tensor) -> Routing:
        """As `MoE.route`, with the whole layer's ids. It needs no other rank."""
        return routing_of(self, x)

    def decode(self, x: Tensor, *, lora: ExpertLora | None = None) -> Tensor:
        """`forward` with buffers of a fixed size and no host sync, for a CUDA graph."""
        rows, capacity = rows_of(x, self), self.decode_capacity
        if capacity is None and self.tokens == "sharded":
            raise ValueError("decode needs fixed buffers; build the layer with decode_capacity=")
        if capacity is not None and len(rows) > capacity:
            raise ValueError(
                f"x has {len(rows)} tokens; decode takes at most decode_capacity={capacity}"
            )
        return self._call(rows, capacity, lora).view(x.shape)

    def _call(self, rows: Tensor, capacity: int | None, lora: ExpertLora | None) -> Tensor:
        if devices.invariant and max(self._ep.size, self._tp.size) > 2:
            raise ValueError(
                "set_batch_invariant is on, but the order of a sum over more than two ranks "
                "depends on the batch; turn that mode off, or use groups of at most two ranks"
            )
        own = RankAdapters(lora, rows)
        if torch.is_grad_enabled():
            inputs = rows, *self.parameters(), *own.tensors()
            return _ForwardOnly.apply(lambda: self._run(rows, capacity, own), *inputs)
        return self._run(rows, capacity, own)

    def _run(self, rows: Tensor, capacity: int | None, own: RankAdapters) -> Tensor:
        ids, weights = self.router.choose(self.router(rows), self.backend)
        experts = functools.partial(own.run, self)
        travels = self.tokens == "sharded" and (capacity is not None or self._ep.size > 1)
        tokens = RoutedTokens(rows, ids, weights, own.slots_to_send(len(rows)) if travels else None)
        if not travels:
            y, _ = adapters.checked_sum(self._ep, experts(tokens), own.stamp)
        elif capacity is not None:
            y = exchange.fixed(self._ep, capacity, experts, tokens, own.stamp)
        else:
            checks.not_capturing("forward on sharded tokens, unlike decode,", rows)
            if (sums := exchange.exact(self._ep, self.owners, experts, tokens, own.stamp)) is None:
                sums, own.stamp = rows.new_full(rows.shape, torch.nan), adapters.INVALID
            y = sums
        y, differ = adapters.checked_sum(self._tp, y, own.stamp)
        if own.error is not None:
            raise own.error
        # Only this form may wait for the GPU. The others return NaN.
        if travels and capacity is None and (own.stamp == adapters.INVALID or differ):
            raise ValueError(adapters.DISAGREEMENT)
        if self.shared_expert is not None:
            y += self.shared_expert(rows, self.activation, self.alpha, self.limit, self.backend)
        return y

    def extra_repr(self) -> str:
        return f"experts={self.experts}, intermediate={self.intermediate}, tokens={self.tokens!r}"
