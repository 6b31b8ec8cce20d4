"""Which part of a linear layer this rank holds under tensor parallelism. It never communicates."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from segment_gemm.runtime.checks import FLOATS

COLUMN, ROW = 0, 1  # the axis of the weight, [outputs, inputs], that is split
INNER_FORWARD = "original_forward"  # in the closure of Transformers' wrapper
MERGE_FIRST = "merge the adapter before sharding"
_KINDS = {"column": COLUMN, "row": ROW}
_STYLES = {
    "ColwiseParallel": COLUMN,
    "UnitColwiseParallel": COLUMN,
    "RowwiseParallel": ROW,
    "UnitRowwiseParallel": ROW,
}
_STYLES_FOR_BACKWARD_ONLY = ("MlaKvAProjParallel",)

Declaration = tuple[str, range | Sequence[range], int]


class Reach(Enum):
    """Where the local product can be changed, before any collective."""

    HOOK = auto()  # it is the output of `forward`
    DTENSOR_HOOK = auto()  # the same, in a DTensor
    WRAPPED = auto()  # Transformers wraps `forward` in its collectives
    PRODUCT = auto()  # a hand-made `forward` makes it with F.linear


@dataclass(frozen=True)
class HeldPart:
    """Runs along one axis of a tensor. Joined in order, they are what this rank holds."""

    axis: int
    runs: tuple[range, ...]
    total: int

    @property
    def size(self) -> int:
        return sum(map(len, self.runs))

    @property
    def first(self) -> bool:
        """True on one of the ranks whose results are summed."""
        return any(run.start == 0 for run in self.runs)

    def whole(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[: self.axis], self.total, *shape[self.axis + 1 :])


@dataclass(frozen=True)
class Shard:
    part: HeldPart  # of the weight
    reach: Reach
    mesh_axis: int | None = None


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(value: Any) -> Any:
    """This rank's data, once any collective that produces it is done."""
    value = value.to_local() if is_dtensor(value) else value
    return value.wait() if type(value).__name__ == "AsyncCollectiveTensor" else value


def like(value: Tensor, dtensor: Any) -> Tensor:
    """Contiguous local data, placed as `dtensor` is."""
    stride = torch.empty(dtensor.shape, device="meta").stride()
    return type(dtensor).from_local(
        value, dtensor.device_mesh, dtensor.placements, shape=dtensor.shape, stride=stride
    )


def as_local_product(path: str, shard: Shard | None, x: Any, output: Any) -> Any:
    """`output`, placed so that this rank can add the product of its own input and factors to it.

    DTensor chooses how to run each product. For a small layer it may gather the operands and return
    the whole result on every rank. One rank then keeps that as its term of a partial sum, and the
    others take zeros, so rows with no adapter keep their bits.
    """
    if is_dtensor(x) and is_dtensor(output):
        from torch.distributed.tensor import Partial, Replicate

        mesh, last = output.device_mesh, output.ndim - 1
        split = None if shard is None else shard.mesh_axis
        row_parallel = shard is not None and shard.part.axis == ROW

        def fits(at: int, given: Any, made: Any) -> bool:
            if at != split:
                return given.is_replicate() and made.is_replicate()
            if row_parallel:
                return given.is_shard(last)
            return given.is_replicate() and made.is_shard(last)

        pairs = enumerate(zip(x.placements, output.placements, strict=True))
        if all(mesh.size(at) == 1 or fits(at, *pair) for at, pair in pairs):
            if split is None or not row_parallel or output.placements[split].is_partial("sum"):
                return output
            placements: list[Any] = [Replicate()] * mesh.ndim
            term = local(output.redistribute(placements=placements))
            placements[split] = Partial()
            term = term if mesh.get_local_rank(split) == 0 else torch.zeros_like(term)
            return type(output).from_local(term, mesh, placements)
    given, made = (getattr(value, "placements", "a local tensor") for value in (x, output))
    way = "attach after sharding the model" if shard is None else MERGE_FIRST
    raise ValueError(
        f"{path} turned {given} into {made}, which does not fit the shard in its slots; {way}"
    )


def held(tensor: Any) -> HeldPart | None:
    """A DTensor's local part, or None if it is whole."""
    if not is_dtensor(tensor) or not (split := _split_axes(tensor)):
        return None
    placement = tensor.placements[split[0]]
    if len(split) > 1 or type(placement).__name__ != "Shard":
        raise ValueError(f"it is placed as {tensor.placements}, and only one plain Shard is served")
    axis, mesh = placement.dim % tensor.ndim, tensor.device_mesh
    total, ranks = tensor.shape[axis], mesh.size(split[0])
    step = -(-total // ranks)
    if step * (ranks - 1) >= total:
        raise ValueError(f"its {total} features leave one of the {ranks} ranks with none")
    start = step * mesh.get_local_rank(split[0])
    return HeldPart(axis, (range(start, min(start + step, total)),), total)


def _split_axes(tensor: Any) -> list[int]:
    return [at for at, placement in enumerate(tensor.placements) if not placement.is_replicate()]


def is_split(module: nn.Module) -> bool:
    return any(is_dtensor(p) and _split_axes(p) for p in module.parameters())


def style_of(module: nn.Module) -> str | None:
    """The name of the Transformers style that wraps the module's forward."""
    forward: Any = module.forward
    if getattr(forward, "__name__", None) != "tp_forward":
        return None
    cells = dict(zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True))
    known = "self" in cells and INNER_FORWARD in cells
    return type(cells["self"].cell_contents).__name__ if known else "an unknown style"


def detect(module: nn.Module, inputs: int, outputs: int, gathered: bool) -> Shard | None:
    """None for a whole layer. Raises ValueError, with the reason, for one that is not served.

    `gathered` says that FSDP makes the weights whole for each call.
    """
    weight: Any = getattr(module, "weight", None)
    style, styled_by_torch = style_of(module), hasattr(module, "_distribute_module_applied")
    if style in _STYLES_FOR_BACKWARD_ONLY:
        style = None
    if style is None and not is_split(module):
        if _looks_cut(weight, inputs, outputs) and hasattr(module, "in_features"):
            raise ValueError(
                f"its weight is {tuple(weight.shape)}, a part of {(outputs, inputs)}; "
                "describe the part in shards="
            )
        return None
    if style is None and not styled_by_torch and gathered:
        return None
    try:
        if isinstance(module, nn.Embedding):
            raise ValueError("it is a sharded embedding, which is not served")
        part = held(weight)
        if part is None or not hasattr(module, "in_features") or weight.shape != (outputs, inputs):
            raise ValueError("it is sharded, and its weight is no split [outputs, inputs] DTensor")
        if style is not None and _STYLES.get(style) == part.axis:
            return Shard(part, Reach.WRAPPED, _split_axes(weight)[0])
        if style is None and styled_by_torch and _is_plain(module):
            return Shard(part, Reach.DTENSOR_HOOK, _split_axes(weight)[0])
        raise ValueError(f"it is sharded by {style or 'code of its own'}, which is not served")
    except ValueError as error:
        raise ValueError(f"{error}; {MERGE_FIRST}") from None


def _looks_cut(weight: Any, inputs: int, outputs: int) -> bool:
    if type(weight) is not nn.Parameter or weight.ndim != 2 or weight.dtype not in FLOATS:
        return False
    rows, columns = weight.shape
    return (rows == outputs and columns < inputs) or (columns == inputs and rows < outputs)


def _is_plain(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is nn.Linear.forward


def declared(model: nn.Module, shards: Mapping[str, Declaration] | None) -> dict[nn.Module, Shard]:
    """The hand-made layers that `shards` names, each by the last whole parts of its path."""
    if shards is None:
        return {}
    if not isinstance(shards, Mapping):
        raise TypeError(f"shards is a {type(shards).__name__}; it should be a dict by module name")
    found: dict[nn.Module, Shard] = {}
    for name, declaration in shards.items():
        part = _parse(name, declaration)
        named = [(p, m) for p, m in model.named_modules() if f".{p}".endswith(f".{name}")]
        if not named:
            raise ValueError(f"shards holds {name!r}, which ends the path of no module")
        for path, module in named:
            weight = getattr(module, "weight", None)
            if is_dtensor(weight) or style_of(module):
                raise ValueError(f"{path} is sharded by DTensor; leave it out of shards=")
            transposed = isinstance(module, nn.Embedding) or type(module).__name__ == "Conv1D"
            if transposed or not isinstance(weight, Tensor) or weight.ndim != 2:
                raise ValueError(f"shards names {path}, which has no [outputs, inputs] weight")
            if weight.shape[part.axis] != part.size:
                raise ValueError(
                    f"shards[{name!r}] covers {part.size} features, but the weight of {path} is "
                    f"{tuple(weight.shape)}; it should cover {weight.shape[part.axis]}"
                )
            shard = Shard(part, Reach.HOOK if _is_plain(module) else Reach.PRODUCT)
            if found.setdefault(module, shard) != shard:
                raise ValueError(f"shards describes {path} in two ways; keep one")
    return found


def _parse(name: str, declaration: Any) -> HeldPart:
    match declaration:
        case [str(kind), range() | [*_] as given, int(total)] if kind in _KINDS:
            runs = (given,) if isinstance(given, range) else tuple(given)
            if runs and all(isinstance(run, range) and run and run.step == 1 for run in runs):
                ordered = sorted(runs, key=lambda run: run.start)
                apart = all(a.stop <= b.start for a, b in pairwise(ordered))
                if apart and ordered[0].start >= 0 and ordered[-1].stop <= total:
                    return HeldPart(_KINDS[kind], runs, total)
    raise ValueError(
        f'shards[{name!r}] is {declaration!r:.120}; it should be ("column" or "row", held, total), '
        "where held is a non-empty range within range(total), or a list of such that do not overlap"
    )
