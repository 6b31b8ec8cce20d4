"""Forward hooks that add each token's adapter to a layer's output, one class per kind of layer."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import sharding
from .batch import Batch, Tokens
from .delta import add_delta, expand, shrink_parts
from .memory import Memory
from .sharding import Reach
from .splices import AtProduct, InWrapper
from .targets import Site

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
_SPLICES = {Reach.WRAPPED: InWrapper, Reach.PRODUCT: AtProduct}


class Layer:
    """Reserves its memory when it is made, and takes views of it in `bind`."""

    def __init__(self, site: Site, dtype: torch.dtype, memory: Memory, batch: Batch) -> None:
        self.site = site
        self.dtype = dtype
        self.batch = batch
        self.row = memory.reserve_row()
        self.rows = frozenset([self.row])  # it runs eagerly when one of them is in use

    def bind(self, memory: Memory) -> None:
        self.ranks, self.scales = memory.ranks[self.row], memory.scales[self.row]

    def hook(self) -> Any:
        """Starts to act on the module. The result's `remove()` ends that."""
        site = self.site
        if site.shard is not None and site.shard.reach in _SPLICES:
            return _SPLICES[site.shard.reach](site.path, site.module, self, self.idle)
        return site.module.register_forward_hook(self, prepend=True, with_kwargs=True)

    def idle(self) -> bool:
        return self.rows.isdisjoint(self.batch.active) and not self.batch.capturing()

    def token_shape(self, x: Tensor) -> torch.Size:
        return x.shape[:-1]

    def tokens_of(self, x: Tensor, capturing: bool) -> Tokens:
        shape = self.token_shape(x)
        swapped = len(shape) > 1 and not x.is_contiguous() and 0 < x.stride(0) < x.stride(1)
        return self.batch.tokens(self.site, shape, swapped, capturing)

    def add(self, y: Tensor, x: Tensor, tokens: Tokens, capturing: bool) -> None:
        """Changes `y`, [tokens, outputs], in place. `x` is the module's own input."""
        raise NotImplementedError

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> Tensor | None:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.__call__)(module, args, kwargs, output)
        batch, site = self.batch, self.site
        capturing = batch.capturing()
        if not capturing and self.rows.isdisjoint(batch.active):
            return None
        x = args[0] if args else next(iter(kwargs.values()))
        if type(x) is not Tensor or type(output) is not Tensor:
            if sharding.is_dtensor(x) or sharding.is_dtensor(output):
                return self._on_dtensors(x, output)
            x, output = sharding.local(x), sharding.local(output)
        shape = self.token_shape(x)
        if not isinstance(output, Tensor) or output.shape != (*shape, site.outputs):
            raise ValueError(
                f"{site.path} did not return {site.outputs} values for each token, so it does "
                "not act as a linear layer; leave it out of the adapter and of targets="
            )
        if output.device != batch.device:
            raise ValueError(
                f"{site.path} ran on {output.device}, but the pool is on {batch.device}; "
                "attach after moving the model"
            )
        if not output.numel():
            return None
        tokens = self.tokens_of(x, capturing)
        if output.dtype == self.dtype:
            output = output.contiguous()
            self.add(output.view(-1, site.outputs), x, tokens, capturing)
            return output
        # Autocast, or a quantised layer: rows with no adapter must not be rounded on the way.
        base = output.reshape(-1, site.outputs)
        y = base.to(self.dtype)
        self.add(y, x, tokens, capturing)
        changed = (tokens.slots >= 0) & self.adapted()[tokens.slots]
        return torch.where(changed[:, None], y.to(base.dtype), base).view(output.shape)

    def _on_dtensors(self, x: Tensor, output: Tensor) -> Tensor | None:
        output = sharding.as_local_product(self.site.path, self.site.shard, x, output)
        y = sharding.local(output)
        y = y.clone() if y.requires_grad else y  # autograd forbids writing to this view
        changed = self(self.site.module, (sharding.local(x),), {}, y)
        return None if changed is None else sharding.like(changed, output)

    def adapted(self) -> Tensor:
        """Whether each slot changes this layer."""
        return self.ranks > 0


class _Shrunk(NamedTuple):
    x: Tensor
    version: int | None
    tokens: Tokens
    first: int
    end: int
    h: Tensor


class Linear(Layer):
    def __init__(
        self, site: Site, dtype: torch.dtype, memory: Memory, batch: Batch, rank: int
    ) -> None:
        super().__init__(site, dtype, memory, batch)
        self.a_cell = memory.reserve((rank, site.inputs), dtype)
        self.b_cell = memory.reserve((site.outputs, rank), dtype)
        self.affine_cell = memory.reserve_affine(site.outputs)
        self.family: Family | None = None

    def bind(self, memory: Memory) -> None:
        super().bind(memory)
        self.a, self.b = [self.a_cell.tensor], [self.b_cell.tensor]
        self.affine = [self.affine_cell.tensor]

    def flat(self, x: Tensor) -> Tensor:
        x = x.reshape(-1, self.site.inputs)
        return x if x.dtype == self.dtype else x.to(self.dtype)

    def add(self, y: Tensor, x: Tensor, tokens: Tokens, capturing: bool) -> None:
        h = self.family.shrunk(self, x, tokens, capturing) if self.family else None
        ranks, scales, affine = self.ranks, self.scales, self.affine
        if h is None:
            x = self.flat(x)
            add_delta(y, x, self.a, self.b, tokens.plan, ranks=ranks, scales=scales, affine=affine)
        else:
            expand(y, h, self.b, tokens.plan, ranks=ranks, scales=scales, affine=affine)


class Family:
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
        # Inference tensors keep no count of writes. Transformers' blocks are known to make none.
        self._read_only = type(members[0].site.parent).__module__.startswith("transformers.")

    def shrunk(self, layer: Linear, x: Tensor, tokens: Tokens, capturing: bool) -> Tensor | None:
        """The layer's slice of a shared shrink, or None if there is nobody to share with."""
        forward = layer.batch.forward
        version = None if x.is_inference() else x._version
        if forward is None or (version is None and not self._read_only):
            return None
        at = layer.row - self._row
        kept: _Shrunk | None = forward.shrunk.pop(self._row, None)
        if not (
            kept is not None
            and kept.x is x
            and kept.version == version
            and kept.tokens is tokens
            and kept.first <= at < kept.end
        ):
            end = self._size
            while not capturing and self._row + end - 1 not in layer.batch.active:
                end -= 1
            if end - at < 2:
                return None
            a, ranks = self._spans[at, end]
            h = shrink_parts(layer.flat(x), a, tokens.plan, ranks=ranks)
            kept = _Shrunk(x, version, tokens, at, end, h)
        if at + 1 < kept.end:
            forward.shrunk[self._row] = kept
        return kept.h.narrow(1, at - kept.first, 1)


class Head(Linear):
    """A linear layer that an adapter may also replace whole."""

    def __init__(
        self, site: Site, dtype: torch.dtype, memory: Memory, batch: Batch, rank: int
    ) -> None:
        super().__init__(site, dtype, memory, batch, rank)
        self.saved_row = memory.reserve_row()
        self.rows |= {self.saved_row}
        self.saved_cell = memory.reserve((site.outputs, site.inputs), dtype)
        self.saved_affine_cell = memory.reserve_affine(site.outputs)

    def bind(self, memory: Memory) -> None:
        super().bind(memory)
        self.saved, self.saved_affine = [self.saved_cell.tensor], [self.saved_affine_cell.tensor]
        self.saved_ranks = memory.ranks[self.saved_row]

    def add(self, y: Tensor, x: Tensor, tokens: Tokens, capturing: bool) -> None:
        if capturing or self.saved_row in self.batch.active:
            h, ranks, affine = self.flat(x)[None], self.saved_ranks, self.saved_affine
            expand(y, h, self.saved, tokens.plan, ranks=ranks, affine=affine, accumulate=False)
        if capturing or self.row in self.batch.active:
            super().add(y, x, tokens, capturing)

    def adapted(self) -> Tensor:
        return (self.ranks > 0) | (self.saved_ranks > 0)


class Embedding(Layer):
    def __init__(
        self, site: Site, dtype: torch.dtype, memory: Memory, batch: Batch, rank: int
    ) -> None:
        super().__init__(site, dtype, memory, batch)
        self.a_cell = memory.reserve((site.inputs, rank), dtype)  # A transposed: a row per token
        self.b_cell = memory.reserve((site.outputs, rank), dtype)

    def bind(self, memory: Memory) -> None:
        super().bind(memory)
        self.a, self.b = self.a_cell.tensor, [self.b_cell.tensor]

    def token_shape(self, x: Tensor) -> torch.Size:
        return x.shape

    def add(self, y: Tensor, x: Tensor, tokens: Tokens, capturing: bool) -> None:
        h = self.a[tokens.slots, x.reshape(-1)]  # slot -1 reads the last one, which is not used
        expand(y, h[None], self.b, tokens.plan, ranks=self.ranks, scales=self.scales)


def families(sites: Sequence[Site], dtypes: dict[str, torch.dtype]) -> list[list[Site]]:
    """Every site once: siblings that may share an input together, the others alone."""
    places = {name: (f, at) for f, names in enumerate(_FAMILIES) for at, name in enumerate(names)}
    found: dict[object, list[tuple[int, Site]]] = defaultdict(list)
    for site in sites:
        above, _, name = site.path.rpartition(".")
        rewrapped = site.shard is not None and site.shard.reach is Reach.DTENSOR_HOOK
        if name in places and site.groups == ("linear",) and not rewrapped:
            family, at = places[name]
            found[above, family, site.inputs, dtypes[site.path]].append((at, site))
        else:
            found[site.path].append((0, site))
    return [[site for _, site in sorted(group, key=lambda m: m[0])] for group in found.values()]
