"""The slots' device memory, and adapters packed on the host to be copied into it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor, nn


@dataclass(eq=False)
class _Bank:
    """Every layer's matrix of one shape, so that one copy fills a slot in all those layers."""

    shape: tuple[int, ...]  # with an axis of experts first, where the layers have them
    dtype: torch.dtype
    affine: bool
    count: int = 0
    data: Tensor = field(init=False)  # [count, slots, *shape]


@dataclass(frozen=True)
class Cell:
    """One matrix per slot, or one per slot and expert."""

    bank: _Bank
    index: int

    @property
    def tensor(self) -> Tensor:
        return self.bank.data[self.index]


@dataclass
class Contents:
    """What an adapter puts in a slot. A matrix smaller than its cell goes in the first corner."""

    matrices: dict[Cell, Tensor] = field(default_factory=dict)
    ranks: dict[int, int] = field(default_factory=dict)  # by row of Memory.ranks
    scales: dict[int, float] = field(default_factory=dict)
    # For each module whose own weights went into the above: how to do that part again.
    from_base: dict[nn.Module, Callable[["Contents"], None]] = field(default_factory=dict)

    def detached(self) -> "Contents":
        """A copy that shares nothing with a file or with the caller's tensors."""
        matrices = {cell: matrix.clone() for cell, matrix in self.matrices.items()}
        return replace(self, matrices=matrices)


@dataclass(frozen=True)
class HostAdapter:
    """Contents in host memory, stacked by bank and size."""

    stacks: list[tuple[_Bank, Tensor, Tensor]]  # the bank, indices into it, and their matrices
    ranks: Tensor
    scales: Tensor
    rows: frozenset[int]  # those of rank above 0

    @cached_property
    def affine(self) -> bool:
        return any(bank.affine for bank, _, _ in self.stacks)

    def matrices(self) -> dict[Cell, Tensor]:
        """As in the contents that it was packed from, in host memory."""
        return {
            Cell(bank, index): matrix
            for bank, indices, values in self.stacks
            for index, matrix in zip(indices.tolist(), values, strict=True)
        }

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for _, _, values in self.stacks)


class Memory:
    """Layers reserve cells and rows of the rank and scale tables; `allocate` then runs once."""

    def __init__(self, slots: int, device: torch.device) -> None:
        self.slots = slots
        self.device = device
        self._banks: dict[tuple[tuple[int, ...], torch.dtype, bool], _Bank] = {}
        self._rows = 0

    def reserve(self, shape: tuple[int, ...], dtype: torch.dtype, affine: bool = False) -> Cell:
        bank = self._banks.setdefault((shape, dtype, affine), _Bank(shape, dtype, affine))
        bank.count += 1
        return Cell(bank, bank.count - 1)

    def reserve_affine(self, width: int) -> Cell:
        """A gain and a bias per output: 1 and 0 for an adapter that gives none."""
        return self.reserve((2, width), torch.float32, affine=True)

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

    @property
    def nbytes(self) -> int:
        banks = sum(bank.data.nbytes for bank in self._banks.values())
        return banks + self.ranks.nbytes + self.scales.nbytes

    def pack(self, contents: Contents) -> HostAdapter:
        """Copies: the result shares nothing with a file or a caller's tensors."""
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
        return HostAdapter(stacks, ranks, scales, frozenset(contents.ranks))

    def write(self, slot: int, host: HostAdapter) -> None:
        """In stream order. What is left of the last adapter lies past the ranks, never read."""
        for bank in self._banks.values():
            if bank.affine:
                bank.data[:, slot].copy_(self._identity)
        for bank, indices, values in host.stacks:
            corner = bank.data[:, slot, ..., : values.shape[-2], : values.shape[-1]]
            # A saved head, or the experts of all layers, are too large to stage on the device.
            if len(values) == 1 or len(bank.shape) > 2:
                for index, value in zip(indices.tolist(), values, strict=True):
                    corner[index].copy_(value, non_blocking=True)
            else:
                corner.index_copy_(0, self._sent(indices), self._sent(values))
        self.scales[:, slot].copy_(self._sent(host.scales))
        self.ranks[:, slot].copy_(self._sent(host.ranks))

    def _sent(self, values: Tensor) -> Tensor:
        return values.to(self.device, non_blocking=True)


def on_host(values: list[int] | list[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor that `device` can copy without a sync."""
    return _pinned(torch.tensor(values, dtype=dtype, device="cpu"), device)


def _pinned(values: Tensor, device: torch.device) -> Tensor:
    return values.pin_memory() if device.type == "cuda" else values
