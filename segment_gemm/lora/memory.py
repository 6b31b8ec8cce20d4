"""The slots' device memory, and adapters packed on the host to be copied into it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

_BLOCK = 16  # ranks that lie together in a wide adapter


@dataclass(eq=False)
class _Bank:
    """Every layer's matrix of one shape, so that one copy fills a slot in all those layers."""

    shape: tuple[int, int]
    dtype: torch.dtype
    affine: bool
    count: int = 0
    data: Tensor = field(init=False)  # [count, slots, *shape]


@dataclass(frozen=True)
class Cell:
    """One matrix per slot."""

    bank: _Bank
    index: int

    @property
    def tensor(self) -> Tensor:
        return self.bank.data[self.index]


@dataclass(eq=False)
class Wide:
    """The slots of one module of experts, in the layout of `moe.experts.ExpertAdapters`."""

    index: int
    slots: int
    shapes: Sequence[Sequence[int]]  # of the up and the down projection: [experts, out, in]
    blocks: int  # in a slot
    dtype: torch.dtype
    factors: list[Tensor] = field(init=False)  # A and B of each projection
    columns: Tensor = field(init=False)

    def allocate(self, columns: Tensor) -> None:
        width = self.blocks * self.slots * _BLOCK
        self.columns = columns
        self.factors = [
            columns.new_zeros(shape, dtype=self.dtype)
            for experts, outputs, inputs in self.shapes
            for shape in ((experts, width, inputs), (experts, outputs, width))
        ]

    def write(self, slot: int, factor: int, values: Tensor | None) -> None:
        """Zeroes the rest of the slot, which is read whenever another has a higher rank."""
        axis = 1 + factor % 2
        by_slot = self.factors[factor].unflatten(axis, (self.blocks, self.slots, _BLOCK))
        own = by_slot.select(axis + 1, slot).zero_()
        if values is not None:
            for block, part in enumerate(values.split(_BLOCK, axis)):
                own.select(axis, block).narrow(axis, 0, part.shape[axis]).copy_(part)


@dataclass
class Contents:
    """What an adapter puts in a slot. A matrix smaller than its cell goes in the first corner."""

    matrices: dict[Cell, Tensor] = field(default_factory=dict)
    ranks: dict[int, int] = field(default_factory=dict)  # by row of Memory.ranks
    scales: dict[int, float] = field(default_factory=dict)
    factors: dict[tuple[Wide, int], Tensor] = field(default_factory=dict)  # of `Wide.factors`


@dataclass(frozen=True)
class Image:
    """Contents in host memory, stacked by bank and size."""

    stacks: list[tuple[_Bank, Tensor, Tensor]]  # the bank, indices into it, and their matrices
    ranks: Tensor
    scales: Tensor
    rows: frozenset[int]  # those of rank above 0
    factors: dict[tuple[Wide, int], Tensor]
    blocks: Tensor  # that it fills, in the shape of the table of columns

    @property
    def nbytes(self) -> int:
        stacks = sum(values.nbytes for _, _, values in self.stacks)
        return stacks + sum(values.nbytes for values in self.factors.values())


class Memory:
    """Layers reserve cells and rows of the rank and scale tables; `allocate` then runs once."""

    def __init__(self, slots: int, device: torch.device) -> None:
        self.slots = slots
        self.device = device
        self._banks: dict[tuple[tuple[int, int], torch.dtype, bool], _Bank] = {}
        self._wides: list[Wide] = []
        self._rows = 0

    def reserve(self, shape: tuple[int, int], dtype: torch.dtype, affine: bool = False) -> Cell:
        bank = self._banks.setdefault((shape, dtype, affine), _Bank(shape, dtype, affine))
        bank.count += 1
        return Cell(bank, bank.count - 1)

    def reserve_affine(self, width: int) -> Cell:
        """A gain and a bias per output: 1 and 0 for an adapter that gives none."""
        return self.reserve((2, width), torch.float32, affine=True)

    def reserve_wide(self, shapes: Sequence[Sequence[int]], rank: int, dtype: torch.dtype) -> Wide:
        self._wides.append(Wide(len(self._wides), self.slots, shapes, -(-rank // _BLOCK), dtype))
        return self._wides[-1]

    def reserve_row(self) -> int:
        self._rows += 1
        return self._rows - 1

    def allocate(self) -> None:
        for bank in self._banks.values():
            shape = (bank.count, self.slots, *bank.shape)
            bank.data = torch.zeros(shape, dtype=bank.dtype, device=self.device)
        # Rows start 16 bytes apart, so that all layers share one specialisation of a kernel.
        shape2 = (self._rows, -(-self.slots // 4) * 4)
        self.ranks = torch.zeros(shape2, dtype=torch.int32, device=self.device)[:, : self.slots]
        self.scales = torch.zeros(shape2, dtype=torch.float32, device=self.device)[:, : self.slots]
        self._identity = torch.tensor([[1.0], [0.0]], dtype=torch.float32, device=self.device)
        self._columns = self.ranks.new_zeros(len(self._wides), 4)
        for wide in self._wides:
            wide.allocate(self._columns[wide.index, :2])

    @property
    def nbytes(self) -> int:
        banks = sum(bank.data.nbytes for bank in self._banks.values())
        wides = sum(factor.nbytes for wide in self._wides for factor in wide.factors)
        return banks + wides + self.ranks.nbytes + self.scales.nbytes

    def pack(self, contents: Contents) -> Image:
        """Copies: the image shares nothing with a file or a caller's tensors."""
        alike = defaultdict(list)
        for cell, matrix in contents.matrices.items():
            alike[cell.bank, matrix.shape].append(cell)
        stacks = []
        for (bank, _), cells in alike.items():
            indices = on_host([cell.index for cell in cells], torch.int64, self.device)
            values = torch.stack([contents.matrices[cell] for cell in cells]).contiguous()
            stacks.append((bank, indices, _pinned(values, self.device)))
        rows = range(self._rows)
        ranks = on_host([contents.ranks.get(row, 0) for row in rows], torch.int32, self.device)
        scales = on_host([contents.scales.get(row, 0) for row in rows], torch.float32, self.device)
        factors, blocks = {}, torch.zeros_like(self._columns, device="cpu")
        for (wide, factor), values in contents.factors.items():
            copy = values.clone(memory_format=torch.contiguous_format)
            factors[wide, factor] = _pinned(copy, self.device)
            blocks[wide.index, factor // 2] = -(-values.shape[1 + factor % 2] // _BLOCK)
        return Image(stacks, ranks, scales, frozenset(contents.ranks), factors, blocks)

    def write(self, slot: int, image: Image) -> None:
        """In stream order. What is left of the last adapter lies past the ranks, never read."""
        for bank in self._banks.values():
            if bank.affine:
                bank.data[:, slot].copy_(self._identity)
        for bank, indices, values in image.stacks:
            corner = bank.data[:, slot, : values.shape[1], : values.shape[2]]
            if len(values) == 1:  # a saved head is too large to stage on the device
                corner[int(indices[0])].copy_(values[0], non_blocking=True)
            else:
                corner.index_copy_(0, self._sent(indices), self._sent(values))
        for wide in self._wides:
            for factor in range(len(wide.factors)):
                found = image.factors.get((wide, factor))
                wide.write(slot, factor, None if found is None else self._sent(found))
        self.scales[:, slot].copy_(self._sent(image.scales))
        self.ranks[:, slot].copy_(self._sent(image.ranks))

    def show(self, in_use: Iterable[tuple[int, Image]]) -> None:
        """Tells the experts how far into their columns the adapters in these slots reach."""
        if not self._wides:
            return
        columns = torch.zeros_like(self._columns, device="cpu")
        for slot, image in in_use:  # with no blocks, the end is not above 0
            columns = columns.maximum(((image.blocks - 1) * self.slots + slot + 1) * _BLOCK)
        self._columns.copy_(_pinned(columns, self.device), non_blocking=True)

    def clear(self, slot: int) -> None:
        self.ranks[:, slot].zero_()

    def _sent(self, values: Tensor) -> Tensor:
        return values.to(self.device, non_blocking=True)


def on_host(values: list[int] | list[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor that `device` can copy without a sync."""
    return _pinned(torch.tensor(values, dtype=dtype, device="cpu"), device)


def _pinned(values: Tensor, device: torch.device) -> Tensor:
    return values.pin_memory() if device.type == "cuda" else values
