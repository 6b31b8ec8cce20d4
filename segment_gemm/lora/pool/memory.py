"""The slots' device memory, and adapters packed on the host to be copied into it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from segment_gemm.moe.expert_lora import DOWN, UP, ExpertSlots, Factors

COLUMN_ENTRIES = 4  # for each module of experts: one for each projection, padded to 16 bytes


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


@dataclass
class Contents:
    """What an adapter puts in a slot. A matrix smaller than its cell goes in the first corner."""

    matrices: dict[Cell, Tensor] = field(default_factory=dict)
    ranks: dict[int, int] = field(default_factory=dict)  # by row of Memory.ranks
    scales: dict[int, float] = field(default_factory=dict)
    factors: dict[tuple[ExpertSlots, int], Factors] = field(default_factory=dict)  # by projection
    # For each module whose own weights went into the above: how to do that part again.
    from_base: dict[nn.Module, Callable[["Contents"], None]] = field(default_factory=dict)

    def detached(self) -> "Contents":
        """A copy that shares nothing with a file or with the caller's tensors."""
        matrices = {cell: matrix.clone() for cell, matrix in self.matrices.items()}
        factors = {key: Factors(a.clone(), b.clone()) for key, (a, b) in self.factors.items()}
        return replace(self, matrices=matrices, factors=factors)


@dataclass(frozen=True)
class HostAdapter:
    """Contents in host memory, stacked by bank and size."""

    stacks: list[tuple[_Bank, Tensor, Tensor]]  # the bank, indices into it, and their matrices
    ranks: Tensor
    scales: Tensor
    rows: frozenset[int]  # those of rank above 0
    factors: dict[tuple[ExpertSlots, int], Factors]

    @cached_property
    def affine(self) -> bool:
        return any(bank.affine for bank, _, _ in self.stacks)

    @property
    def nbytes(self) -> int:
        stacks = sum(values.nbytes for _, _, values in self.stacks)
        return stacks + sum(each.a.nbytes + each.b.nbytes for each in self.factors.values())


class Memory:
    """Layers reserve cells and rows of the rank and scale tables; `allocate` then runs once."""

    def __init__(self, slots: int, device: torch.device) -> None:
        self.slots = slots
        self.device = device
        self._banks: dict[tuple[tuple[int, int], torch.dtype, bool], _Bank] = {}
        self._experts: list[ExpertSlots] = []
        self._rows = 0

    def reserve(self, shape: tuple[int, int], dtype: torch.dtype, affine: bool = False) -> Cell:
        bank = self._banks.setdefault((shape, dtype, affine), _Bank(shape, dtype, affine))
        bank.count += 1
        return Cell(bank, bank.count - 1)

    def reserve_affine(self, width: int) -> Cell:
        """A gain and a bias per output: 1 and 0 for an adapter that gives none."""
        return self.reserve((2, width), torch.float32, affine=True)

    def reserve_experts(
        self, shapes: Sequence[Sequence[int]], rank: int, dtype: torch.dtype
    ) -> ExpertSlots:
        self._experts.append(ExpertSlots(self.slots, shapes, rank, dtype))
        return self._experts[-1]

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
        for experts in self._experts:
            experts.allocate(self.device)

    def columns_at(self, experts: ExpertSlots) -> int:
        """Where its entries start in the result of `columns_in_use`."""
        return COLUMN_ENTRIES * self._experts.index(experts)

    @property
    def nbytes(self) -> int:
        banks = sum(bank.data.nbytes for bank in self._banks.values())
        experts = sum(experts.nbytes for experts in self._experts)
        return banks + experts + self.ranks.nbytes + self.scales.nbytes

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
        factors = {
            key: Factors(*(self._host_copy(values) for values in pair))
            for key, pair in contents.factors.items()
        }
        return HostAdapter(stacks, ranks, scales, frozenset(contents.ranks), factors)

    def _host_copy(self, values: Tensor) -> Tensor:
        return _pinned(values.clone(memory_format=torch.contiguous_format), self.device)

    def write(self, slot: int, host: HostAdapter) -> None:
        """In stream order. What is left of the last adapter lies past the ranks, never read."""
        for bank in self._banks.values():
            if bank.affine:
                bank.data[:, slot].copy_(self._identity)
        for bank, indices, values in host.stacks:
            corner = bank.data[:, slot, : values.shape[1], : values.shape[2]]
            if len(values) == 1:  # a saved head is too large to stage on the device
                corner[int(indices[0])].copy_(values[0], non_blocking=True)
            else:
                corner.index_copy_(0, self._sent(indices), self._sent(values))
        for experts in self._experts:
            for projection in (UP, DOWN):
                experts.write(slot, projection, host.factors.get((experts, projection)))
        self.scales[:, slot].copy_(self._sent(host.scales))
        self.ranks[:, slot].copy_(self._sent(host.ranks))

    def columns_in_use(self, in_use: Mapping[int, HostAdapter]) -> list[int]:
        """How far into the experts' low-rank columns the adapters in these slots reach."""

        def reach(experts: ExpertSlots, projection: int) -> int:
            found = (
                (slot, host.factors.get((experts, projection))) for slot, host in in_use.items()
            )
            return experts.columns_in_use((slot, pair.rank) for slot, pair in found if pair)

        return [n for each in self._experts for n in (reach(each, UP), reach(each, DOWN), 0, 0)]

    def _sent(self, values: Tensor) -> Tensor:
        return values.to(self.device, non_blocking=True)


def on_host(values: list[int] | list[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor that `device` can copy without a sync."""
    return _pinned(torch.tensor(values, dtype=dtype, device="cpu"), device)


def _pinned(values: Tensor, device: torch.device) -> Tensor:
    return values.pin_memory() if device.type == "cuda" else values
