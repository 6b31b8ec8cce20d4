"""Forward hooks that add each token's adapter to a layer's output, one class per kind of layer."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from segment_gemm.gemm import linear as plain
from segment_gemm.lora import fused_linear
from segment_gemm.lora.delta import add_delta, expand, lora_fields, shrink_split
from segment_gemm.lora.model import sharding
from segment_gemm.lora.model.patches import AtProduct, InWrapper
from segment_gemm.lora.model.sharding import Reach
from segment_gemm.lora.model.targets import Target
from segment_gemm.lora.planning import plan
from segment_gemm.lora.pool.selection.batch import Batch
from segment_gemm.lora.pool.selection.forward import Forward, TokenAdapters, is_swapped
from segment_gemm.lora.pool.slots.memory import Cell, Memory
from segment_gemm.runtime import devices, torch_compat
from segment_gemm.runtime.checks import format_of
from segment_gemm.scheduler import linear as scheduler
from segment_gemm.scheduler.formats import HALF
from segment_gemm.scheduler.lora import LoraProblem, keeps_rank_first

from . import compiled

# Siblings that usually read one input, in the order in which they are called.
_FAMILIES = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("query_proj", "key_proj", "value_proj"),
    ("q", "k", "v"),
    ("q_lin", "k_lin", "v_lin"),
    ("wq", "wk", "wv"),
    ("to_q", "to_k", "to_v"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
)
_PATCHES = {Reach.WRAPPED: InWrapper, Reach.PRODUCT: AtProduct}
Base = tuple[Tensor, Tensor | None, Tensor | None]  # a weight, its bias, and for FP8 its scales


class Factors(NamedTuple):
    """Where a layer keeps one pair of LoRA factors. The rank is the last axis of `b`."""

    row: int  # of the rank and scale tables
    a: Cell
    b: Cell
    rank_axis: int = -2  # of `a`
    affine: Cell | None = None


class Layer:
    """Reserves its memory when it is made, and takes views of it in `bind`."""

    def __init__(self, target: Target, dtype: torch.dtype, memory: Memory, batch: Batch) -> None:
        self.target = target
        self.dtype = dtype
        self.batch = batch
        self.row = memory.reserve_row()
        self.rows = frozenset([self.row])  # it runs eagerly when one of them is in use
        self.handle = compiled.new_handle(self)

    def bind(self, memory: Memory) -> None:
        self.ranks, self.scales = memory.ranks[self.row], memory.scales[self.row]

    def factors(self) -> list[Factors]:
        """An adapter that uses any other row of the layer's can be neither scaled nor mixed."""
        raise NotImplementedError

    def hook(self) -> Any:
        """Starts to act on the module. The result's `remove()` ends that."""
        target = self.target
        if target.shard is not None and target.shard.reach in _PATCHES:
            return _PATCHES[target.shard.reach](target.path, target.module, self, self.idle)
        return target.module.register_forward_hook(self, prepend=True, with_kwargs=True)

    def idle(self) -> bool:
        """Whether it has nothing to add. A graph must be ready for any selection."""
        if torch.compiler.is_dynamo_compiling():
            return False
        return self.rows.isdisjoint(self.batch.selection.active) and not self.batch.capturing()

    def token_shape(self, x: Tensor) -> torch.Size:
        return x.shape[:-1]

    def tokens_of(self, x: Tensor) -> TokenAdapters:
        if torch.compiler.is_dynamo_compiling():
            return compiled.tokens(self, self.handle, x)
        forward, shape = self.batch.forward or Forward(self.batch.selection), self.token_shape(x)
        return self.batch.tokens(forward, self.target, shape, is_swapped(x, shape))

    def add(self, y: Tensor, x: Tensor, tokens: TokenAdapters, capturing: bool) -> None:
        """Changes `y`, [tokens, outputs], in place. `x` is the module's own input."""
        raise NotImplementedError

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> Tensor | None:
        batch, target = self.batch, self.target
        if torch.compiler.is_dynamo_compiling() and target.shard is not None:
            return torch.compiler.disable(self.__call__)(module, args, kwargs, output)
        if self.idle():
            return None
        x = args[0] if args else next(iter(kwargs.values()))
        if (
            type(x) is not Tensor or type(output) is not Tensor
        ) and not torch.compiler.is_dynamo_compiling():
            if sharding.is_dtensor(x) or sharding.is_dtensor(output):
                return self._on_dtensors(x, output)
            x, output = sharding.local(x), sharding.local(output)
        if x.is_nested:
            raise ValueError(
                f"{target.path} got a nested tensor, whose tokens cannot be matched to rows; "
                "pad the batch, and build nn.TransformerEncoder with enable_nested_tensor=False"
            )
        shape = self.token_shape(x)
        if not isinstance(output, Tensor) or output.shape != (*shape, target.outputs):
            raise ValueError(
                f"{target.path} did not return {target.outputs} values for each token, so it does "
                "not act as a linear layer; leave it out of the adapter and of targets="
            )
        if output.device != batch.device:
            raise ValueError(
                f"{target.path} ran on {output.device}, but the pool is on {batch.device}; "
                "attach after moving the model"
            )
        if not output.numel():
            return None
        tokens = self.tokens_of(x)
        if output.dtype == self.dtype:
            output = output.contiguous()
            self._add(output.view(-1, target.outputs), x, tokens)
            return output
        # Autocast, or a quantised layer: rows with no adapter must not be rounded on the way.
        base = output.reshape(-1, target.outputs)
        y = base.to(self.dtype)
        self._add(y, x, tokens)
        changed = (tokens.slots >= 0) & self.adapted()[tokens.slots]
        return torch.where(changed[:, None], y.to(base.dtype), base).view(output.shape)

    def _add(self, y: Tensor, x: Tensor, tokens: TokenAdapters) -> None:
        if torch.compiler.is_dynamo_compiling():
            compiled.add(self, y, x, tokens)
        else:
            self.add(y, x, tokens, self.batch.capturing())

    def _on_dtensors(self, x: Tensor, output: Tensor) -> Tensor | None:
        output = sharding.as_local_product(self.target.path, self.target.shard, x, output)
        y = sharding.local(output)
        y = y.clone() if y.requires_grad else y  # autograd forbids writing to this view
        changed = self(self.target.module, (sharding.local(x),), {}, y)
        return None if changed is None else sharding.like(changed, output)

    def adapted(self) -> Tensor:
        """Whether each slot changes this layer."""
        return self.ranks > 0


class _Shrunk(NamedTuple):
    x: Tensor
    version: int | None
    tokens: TokenAdapters
    first: int
    end: int
    h: Tensor


class Linear(Layer):
    def __init__(
        self, target: Target, dtype: torch.dtype, memory: Memory, batch: Batch, rank: int
    ) -> None:
        super().__init__(target, dtype, memory, batch)
        self.a_cell = memory.reserve((rank, target.inputs), dtype)
        self.rank_first = keeps_rank_first(rank, format_of(dtype), devices.facts(memory.device))
        self.b_cell = memory.reserve((target.outputs, rank), dtype, transposed=self.rank_first)
        self.affine_cell = memory.reserve_affine(target.outputs)
        self.shared_shrink: SharedShrink | None = None

    def bind(self, memory: Memory) -> None:
        super().bind(memory)
        self.a, self.b = [self.a_cell.tensor], [self.b_cell.tensor]
        self.affine = [self.affine_cell.tensor]
        (slots, outputs, rank), inputs = self.b[0].shape, self.target.inputs
        self._problem = LoraProblem(0, slots, rank, 1, inputs, outputs, HALF, self.rank_first)

    def factors(self) -> list[Factors]:
        return [Factors(self.row, self.a_cell, self.b_cell, affine=self.affine_cell)]

    def flat(self, x: Tensor) -> Tensor:
        x = x.reshape(-1, self.target.inputs)
        return x if x.dtype == self.dtype else x.to(self.dtype)

    def add(self, y: Tensor, x: Tensor, tokens: TokenAdapters, capturing: bool) -> None:
        h = self.shared_shrink.shrunk(self, x, tokens, capturing) if self.shared_shrink else None
        ranks, scales, affine = self.ranks, self.scales, self.affine
        if h is None:
            x = self.flat(x)
            add_delta(y, x, self.a, self.b, tokens.plan, ranks=ranks, scales=scales, affine=affine)
        else:
            expand(y, h, self.b, tokens.plan, ranks=ranks, scales=scales, affine=affine)

    def unadapted(self, x: Tensor, base: Base) -> Tensor:
        """The base product alone, [tokens, outputs]."""
        rows, (weight, bias, w_scale) = self.flat(x), base
        if w_scale is None:
            return plain.linear(rows, weight, bias)
        nobody = plan(x.new_full([len(rows)], -1, dtype=torch.int32), self.batch.num_slots)
        return fused_linear.linear(rows, weight, self.a, self.b, nobody, bias=bias, w_scale=w_scale)

    def fused_call(self, x: Tensor, base: Base, tokens: TokenAdapters) -> tuple[Any, ...]:
        """The arguments of `linear_op`, for the base product with its delta."""
        rows, h, (weight, bias, w_scale) = self.flat(x), None, base
        if self.shared_shrink and w_scale is None and self.takes_h(len(rows)):
            h = self.shared_shrink.shrunk(self, x, tokens, self.batch.capturing())
        affine = self.affine_in_use()
        fields = lora_fields(tokens.plan, self.a, self.b, self.ranks, self.scales, affine)
        return fused_linear.arguments(rows, weight, bias, h, fields, w_scale=w_scale)

    def takes_h(self, rows: int) -> bool:
        return _takes_h(rows, self._problem, self.batch.device, devices.invariant)

    def affine_in_use(self) -> list[Tensor]:
        """A graph must be ready for adapters with gains or biases."""
        return self.affine if self.batch.capturing() or self.batch.selection.affine else []


class SharedShrink:
    """Projections that share one shrink whenever they are in fact given the same tensor."""

    def __init__(self, members: Sequence[Linear], memory: Memory) -> None:
        self._row, self._size = members[0].row, len(members)
        self._spans = {
            (first, end): (
                [member.a[0] for member in members[first:end]],
                memory.ranks[self._row + first : self._row + end],
            )
            for end in range(len(members) + 1)
            for first in range(end - 1)
        }
        self._version = torch_compat.version_reader("lora.attach")
        # Inference tensors keep no count of writes. Transformers' blocks are known to make none.
        self._read_only = type(members[0].target.parent).__module__.startswith("transformers.")

    def shrunk(
        self, layer: Linear, x: Tensor, tokens: TokenAdapters, capturing: bool
    ) -> Tensor | None:
        """The layer's slice of a shared shrink, or None if there is nobody to share with."""
        forward = layer.batch.forward
        version = None if x.is_inference() else self._version(x)
        if forward is None or tokens.compiled or (version is None and not self._read_only):
            return None
        at = layer.row - self._row
        cached: _Shrunk | None = forward.shrunk.pop(self._row, None)
        if not (
            cached is not None
            and cached.x is x
            and cached.version == version
            and cached.tokens is tokens
            and cached.first <= at < cached.end
        ):
            end = self._size
            while not capturing and self._row + end - 1 not in forward.selection.active:
                end -= 1
            if end - at < 2:
                return None
            a, ranks = self._spans[at, end]
            h = shrink_split(layer.flat(x), a, tokens.plan, ranks=ranks)
            cached = _Shrunk(x, version, tokens, at, end, h)
        if at + 1 < cached.end:
            forward.shrunk[self._row] = cached
        return cached.h.narrow(1, at - cached.first, 1)


class Head(Linear):
    """A linear layer that an adapter may also replace whole."""

    def __init__(
        self, target: Target, dtype: torch.dtype, memory: Memory, batch: Batch, rank: int
    ) -> None:
        super().__init__(target, dtype, memory, batch, rank)
        self.saved_row = memory.reserve_row()
        self.rows |= {self.saved_row}
        self.saved_cell = memory.reserve((target.outputs, target.inputs), dtype)
        self.saved_affine_cell = memory.reserve_affine(target.outputs)

    def bind(self, memory: Memory) -> None:
        super().bind(memory)
        self.saved, self.saved_affine = [self.saved_cell.tensor], [self.saved_affine_cell.tensor]
        self.saved_ranks = memory.ranks[self.saved_row]

    def add(self, y: Tensor, x: Tensor, tokens: TokenAdapters, capturing: bool) -> None:
        if capturing or self.saved_row in self.batch.selection.active:
            h, ranks, affine = self.flat(x)[None], self.saved_ranks, self.saved_affine
            expand(y, h, self.saved, tokens.plan, ranks=ranks, affine=affine, accumulate=False)
        if capturing or self.row in self.batch.selection.active:
            super().add(y, x, tokens, capturing)

    def adapted(self) -> Tensor:
        return (self.ranks > 0) | (self.saved_ranks > 0)


def families(targets: Sequence[Target], dtypes: dict[str, torch.dtype]) -> list[list[Target]]:
    """Every target once: siblings that may share an input together, the others alone."""
    places = {name: (f, at) for f, names in enumerate(_FAMILIES) for at, name in enumerate(names)}
    found: dict[object, list[tuple[int, Target]]] = defaultdict(list)
    for target in targets:
        above, _, name = target.path.rpartition(".")
        rewrapped = target.shard is not None and target.shard.reach is Reach.DTENSOR_HOOK
        if name in places and target.groups == ("linear",) and not rewrapped:
            family, at = places[name]
            found[above, family, target.inputs, dtypes[target.path]].append((at, target))
        else:
            found[target.path].append((0, target))
    return [[target for _, target in sorted(group, key=lambda m: m[0])] for group in found.values()]


@lru_cache(maxsize=4096)
def _takes_h(rows: int, layer: LoraProblem, device: torch.device, invariant: bool) -> bool:
    """The mode is among the device's facts, and so must be in the key."""
    return scheduler.shares_shrink(layer._replace(rows=rows), devices.facts(device))
