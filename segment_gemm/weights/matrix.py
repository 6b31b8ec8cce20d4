"""Checks the tensors of a checkpoint's quantised matrices, and reads them as a layer's weights."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from segment_gemm.reference.packed import E2M1
from segment_gemm.scheduler.formats import PACKED_K
from segment_gemm.scheduler.tiles import ceil_div

from . import files
from .files import Box, OpenFiles, TensorHeader
from .fp8 import Fp8Weights, Quantized, block_height
from .packed import PackedWeights, pack_4bit
from .stored import FP8, INT8, UNUSED_SUFFIXES, VALUE_SUFFIXES, Extent, Scheme

SHUFFLED = (
    "shuffles the groups (desc_act or actorder), which segment_gemm cannot read; use a checkpoint "
    "with static groups"
)
SYMMETRIC_ZERO = {"int4": 8, INT8: 128}
# Repacking takes about nine times its input, so a matrix goes in this many runs of rows, each of
# MIN_RUN bytes at least. With the matrix itself, that is about one expert. Where many experts are
# read, a run may be a quarter of what the files keep mapped, which saves most of the launches.
RUNS, MIN_RUN = 6, 2**17


class HeldAs(NamedTuple):
    """What matrices must have in common to be held together."""

    kind: str
    group: int | None
    height: int | None
    scale_dtype: torch.dtype
    zero_points: bool


def stems(headers: Mapping[str, TensorHeader]) -> Iterator[tuple[str, TensorHeader]]:
    """The name of each matrix that is stored quantised, and the header of its values."""
    for name, header in headers.items():
        suffix = next(filter(name.endswith, VALUE_SUFFIXES), None)
        if suffix is not None and header.dtype not in files.FLOATS:
            yield name.removesuffix(suffix), header


def _swapped(axes: Sequence[Any], transposed: bool) -> Sequence[Any]:
    return axes[::-1] if transposed and len(axes) == 2 else axes


class StoredMatrix:
    """A quantised matrix, or the stacked matrices of all experts. It has read only headers.

    `stem` is its name among `headers`, and `key` its whole name in the files.
    """

    def __init__(
        self, stem: str, key: str, scheme: Scheme, headers: dict[str, TensorHeader]
    ) -> None:
        self.key, self.scheme, self.format = key, scheme, scheme.format
        self.names = {stem + suffix for suffix in UNUSED_SUFFIXES}  # the tensors that are its own
        self._headers: dict[str, TensorHeader] = {}
        for role, field in self.format.fields.items():
            name = next((stem + end for end in field.suffixes if stem + end in headers), None)
            if name is None and field.optional:
                continue
            if name is None:
                wanted = " or ".join(key + suffix for suffix in field.suffixes)
                raise ValueError(f"the checkpoint has no {wanted}, which {scheme} needs")
            if (header := headers[name]).dtype not in field.dtypes:
                raise ValueError(
                    f"{header.key} has dtype {header.dtype}; for {scheme} it should be "
                    f"{' or '.join(field.dtypes)}"
                )
            self.names.add(name)
            self._headers[role] = header

    def size(self, transposed: bool = False) -> tuple[int, int]:
        """N and K, as far as its tensors tell. Packing may have padded either."""
        if (header := self._headers.get("size")) and header.shape[-1:] in ((2,), (3,)):
            with OpenFiles(MIN_RUN) as source:
                if len(held := source.view(Box(header, [])).flatten().tolist()) > 1:
                    return held[-2], held[-1]
        bounds: dict[str, list[int]] = {"n": [], "k": []}
        for role, header in self._headers.items():
            axes = _swapped(self.format.fields[role].axes, transposed)
            if len(header.shape) < len(axes) and role == "values":
                raise ValueError(
                    f"{header.key} has shape {header.shape}; it should be {len(axes)}-D"
                )
            for axis, length in zip(axes[::-1], header.shape[::-1], strict=False):
                if isinstance(axis, Extent) and (axis.span or role == "values"):
                    bounds[axis.along].append(length * (axis.span or self._span("k")))
        return min(bounds["n"]), min(bounds["k"])

    @property
    def held_as(self) -> HeldAs:
        kind, scheme = self.format.kind, self.scheme
        dtype = files.DTYPES[self._headers["scales"].dtype]
        held = {"mxfp4": torch.uint8, FP8: torch.float32}.get(kind, dtype)
        zero_points = "zero_points" in self._headers and not scheme.symmetric
        return HeldAs(kind, scheme.group, scheme.height, held, zero_points)

    def check(self, shape: Sequence[int], transposed: bool = False) -> None:
        """Raises unless its tensors are those of a matrix of `shape`, which it then has.

        If it is `transposed`, its tensors have their last two axes swapped.
        """
        *experts, n, k = shape
        unit = {FP8: 1, INT8: 1, "int4": 2}.get(self.format.kind, self.scheme.group or 1)
        if k % unit:
            raise ValueError(
                f"{self.key} has {k} columns; {self.scheme} needs a multiple of {unit}"
            )
        self._size, self._transposed, self._shapes = {"n": n, "k": k}, transposed, {}
        for role, header in self._headers.items():
            own = _swapped(self._indices(role, range(n), range(k)), transposed)
            self._shapes[role] = wanted = (*experts, *map(len, own))
            if not self._fits(role, header.shape, wanted):
                raise ValueError(
                    f"{header.key} has shape {header.shape}; for a {n}x{k} matrix of {self.scheme} "
                    f"it should be {wanted}"
                )

    def _fits(self, role: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
        """Libraries differ in the axes of size 1 that FP8's scales and single numbers have."""
        if role == "size":
            return shape in (wanted, (len(wanted) + 1,))  # a stack's may have all three sizes
        single = not self.format.fields[role].axes  # it may then serve all experts
        if single or (role == "scales" and self.format.kind == FP8 and len(shape) != len(wanted)):
            found, needed = ([size for size in each if size != 1] for each in (shape, wanted))
            return found == needed or (single and not found)
        return shape == wanted

    def _span(self, along: str) -> int:
        """How many rows or columns share a scale."""
        return (self.scheme.height if along == "n" else self.scheme.group) or self._size[along]

    def _indices(self, role: str, rows: range, columns: range) -> list[range]:
        """The entries of a tensor that cover some rows and columns, on each of its axes."""

        def cover(axis: Extent | int) -> range:
            if isinstance(axis, int):
                return range(axis)
            own, span = rows if axis.along == "n" else columns, axis.span or self._span(axis.along)
            return own if span == 1 else range(own.start // span, ceil_div(own.stop, span))

        return [cover(axis) for axis in self.format.fields[role].axes]

    @property
    def held_group(self) -> int:
        """The columns that share a scale in a layer, where a longer INT4 group repeats its own."""
        group = self._span("k")
        if self.format.kind != "int4":
            return group
        return PACKED_K if group >= self._size["k"] else math.gcd(group, PACKED_K)

    def read(self, source: OpenFiles, cut: "Cut", device: torch.device) -> dict[str, Tensor]:
        """Its decoded tensors by role, each with one row for each of the cut's."""
        rows, columns = cut.rows, cut.columns
        stack = [] if cut.expert is None else [range(cut.expert, cut.expert + 1)]
        tensors = {}
        for role, header in self._headers.items():
            box = [*stack, *_swapped(self._indices(role, rows, columns), self._transposed)]
            if role == "size":
                value = source.view(Box(header, [])).flatten()[-2:]
            elif header.shape == (shape := self._shapes[role]):
                value = source.view(Box(header, box))[(0,) * len(stack)]
            else:
                value = source.view(Box(header, []))
                value = value.view(shape) if value.numel() > 1 else value.view(()).expand(shape)
                value = value[tuple(slice(each.start, each.stop, each.step) for each in box)]
                value = value[(0,) * len(stack)]
            value = value.T if self._transposed and value.ndim == 2 else value
            value = value.to(device, copy=True, memory_format=torch.contiguous_format)
            tensors[role] = self.format.fields[role].decode(value)

        def places(indices: range, span: int) -> Tensor:
            at = torch.arange(indices.start, indices.stop, indices.step, device=device)
            return at // span - indices.start // span

        width = len(columns) if self.format.kind in (FP8, INT8) else len(columns) // 2
        result = {"values": tensors["values"][: len(rows), :width]}
        blocks = places(rows if self._span("n") > 1 else range(len(rows)), self._span("n"))
        groups = places(columns[:: self.held_group], self._span("k"))
        for role in tensors.keys() & {"scales", "zero_points"}:
            table = tensors[role] if self.format.fields[role].axes else tensors[role].view(1, 1)
            result[role] = table[blocks[:, None], groups]
        if "global_scale" in tensors:
            result["global_scale"] = tensors["global_scale"].view(1).expand(len(rows))

        if "size" in tensors and (size := tensors["size"].tolist()) != [*self._size.values()]:
            key = self._headers["size"].key
            raise ValueError(f"{key} holds {size}; it should hold {[*self._size.values()]}")
        if "groups" in tensors:
            in_order = torch.arange(columns.start, columns.stop, device=device) // self._span("k")
            if (tensors["groups"] != in_order).any():
                raise ValueError(f"{self._headers['groups'].key} {SHUFFLED}")
        zero = SYMMETRIC_ZERO.get(self.format.kind, 0)
        if self.scheme.symmetric and (result.pop("zero_points") != zero).any():
            raise ValueError(
                f"{self._headers['zero_points'].key} holds zero points other than "
                f"{zero}, but sym is true; check sym and checkpoint_format"
            )
        return result


class Cut(NamedTuple):
    """Some of a stored matrix. `columns` starts at a multiple of its `held_group`."""

    matrix: StoredMatrix
    expert: int | None  # in a stacked matrix
    rows: range
    columns: range


def _pack(matrix: StoredMatrix, tensors: dict[str, Tensor]) -> PackedWeights:
    one = {role: tensor[None] for role, tensor in tensors.items()}
    values, scales = one.pop("values"), one.pop("scales")
    return pack_4bit(values, scales, matrix.format.kind, group_size=matrix.held_group, **one)


def allocate(cuts: Sequence[Cut], count: int, device: torch.device) -> Quantized:
    """Uninitialised weights for `count` experts, each like `cuts` one below the other."""
    matrix, held_as = cuts[0].matrix, cuts[0].matrix.held_as
    _, n, k = shape = count, sum(len(cut.rows) for cut in cuts), len(cuts[0].columns)
    if held_as.kind == FP8:
        height = held_as.height or 1
        blocks = [(at, row // height) for at, cut in enumerate(cuts) for row in cut.rows]
        return Fp8Weights(shape, block_height(blocks, height), held_as.group is not None, device)
    groups = n, ceil_div(k, matrix.held_group)
    tensors = {
        "values": torch.empty(n, k // 2, dtype=torch.uint8, device="meta"),
        "scales": torch.empty(groups, dtype=held_as.scale_dtype, device="meta"),
    }
    if held_as.zero_points:
        tensors["zero_points"] = torch.empty(groups, dtype=torch.uint8, device="meta")
    return PackedWeights(shape, _pack(matrix, tensors).encoding, device)


def fill(source: OpenFiles, weights: Quantized, expert: int, cuts: Sequence[Cut]) -> None:
    """Read one expert of what `allocate` gave."""
    row = 0
    for cut in cuts:
        _fill_rows(source, weights, expert, row, cut)
        row += len(cut.rows)


def _fill_rows(source: OpenFiles, weights: Quantized, expert: int, row: int, cut: Cut) -> None:
    tensors, count = cut.matrix.read(source, cut, weights.device), len(cut.rows)
    if isinstance(weights, Fp8Weights):
        scales = tensors["scales"][:: weights.height]
        weights.values[expert].narrow(0, row, count).copy_(tensors["values"])
        weights.scales[expert].narrow(0, row // weights.height, len(scales)).copy_(scales)
        return
    run = max(ceil_div(count, RUNS), max(MIN_RUN, source.most // 4) // tensors["values"].shape[1])
    for start in range(0, count, run):
        some = _pack(cut.matrix, {role: own[start : start + run] for role, own in tensors.items()})
        weights.put(expert, some, row=row + start)


def dequantized(source: OpenFiles, cut: Cut, device: torch.device) -> Tensor:
    """In fp32."""
    matrix, width = cut.matrix, len(cut.columns)
    tensors, kind = matrix.read(source, cut, device), matrix.format.kind

    def spread(by_group: Tensor) -> Tensor:
        return by_group.float().repeat_interleave(matrix.held_group, 1)[:, :width]

    values, scales = tensors["values"], tensors["scales"]
    if kind not in (FP8, INT8):
        values = torch.stack((values & 15, values >> 4), 2).flatten(1)
    if kind in SYMMETRIC_ZERO:
        zeros = spread(tensors["zero_points"]) if "zero_points" in tensors else SYMMETRIC_ZERO[kind]
        values = values.float() - zeros
    elif kind != FP8:
        values = torch.tensor([*E2M1, *(-each for each in E2M1)], device=device)[values.int()]
    result = values.float() * spread(
        scales.view(torch.float8_e8m0fnu) if kind == "mxfp4" else scales
    )
    return result * tensors["global_scale"][:, None] if "global_scale" in tensors else result
