"""The slots' device memory, and adapters packed to be copied into it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


@dataclass(eq=False)
class _Bank:
    """Every layer's matrix of one shape, so that one copy fills a slot in all those layers."""

    shape: tuple[int, ...]  # with an axis of experts first, where the layers have them
    dtype: torch.dtype
    affine: bool
    transposed: bool  # in memory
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
    """What an adapter puts in a slot. A matrix smaller than its cell goes in the first corner.

    The matrices may be the caller's own tensors, in any dtype and on any device.
    """

    matrices: dict[Cell, Tensor] = field(default_factory=dict)
    ranks: dict[int, int] = field(default_factory=dict)  # by row of Memory.ranks
    scales: dict[int, float] = field(default_factory=dict)
    # For each module whose own weights went into the above: how to do that part again.
    from_base: dict[nn.Module, Callable[["Contents"], None]] = field(default_factory=dict)
    leases: dict[int, Any] = field(default_factory=dict)  # of device memory outside slots, by row

    def detached(self) -> "Contents":
        """A copy on the host that shares nothing with a file or with the caller's tensors."""
        matrices = {
            cell: matrix.to("cpu", cell.bank.dtype, copy=True)
            for cell, matrix in self.matrices.items()
        }
        return replace(self, matrices=matrices)


class NotFinite(ValueError):
    """Its message gives the cause for an adapter whose own tensors are finite."""


class _Stack(NamedTuple):
    """Matrices of one size."""

    bank: _Bank
    indices: Tensor  # into the bank
    values: Tensor


@dataclass(frozen=True)
class HostAdapter:
    """Contents in host memory, stacked by bank and size."""

    stacks: list[_Stack]
    ranks: Tensor
    scales: Tensor
    rows: frozenset[int]  # those of rank above 0
    leases: dict[int, Any]
    # Matrices that were packed on the GPU are on their way to the host until this event.
    arrived: torch.cuda.Event | None
    # The stacks where they were packed, for a slot to be filled from. The loader soon clears this.
    staged: list[_Stack]

    @cached_property
    def affine(self) -> bool:
        return any(bank.affine for bank, _, _ in self.stacks)

    def matrices(self) -> dict[Cell, Tensor]:
        """As in the contents that it was packed from, in host memory."""
        if self.arrived is not None:
            self.arrived.synchronize()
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
        self._banks: dict[tuple[Any, ...], _Bank] = {}
        self._rows = 0
        self._to_host = torch.cuda.Stream(device) if device.type == "cuda" else None

    def reserve(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        affine: bool = False,
        transposed: bool = False,
    ) -> Cell:
        kind = shape, dtype, affine, transposed
        bank = self._banks.setdefault(kind, _Bank(*kind))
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
            shape = (*bank.shape[:-2], *bank.shape[:-3:-1]) if bank.transposed else bank.shape
            data = torch.zeros(bank.count, self.slots, *shape, dtype=bank.dtype, device=self.device)
            bank.data = data.mT if bank.transposed else data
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
        """Copies, casts and checks. The result shares nothing with a file or a caller's tensors.

        Matrices on the GPU stay there, and the host waits once, to learn whether they are finite.
        """
        alike: dict[tuple[_Bank, torch.Size, torch.device], dict[int, Tensor]] = defaultdict(dict)
        for cell, matrix in contents.matrices.items():
            alike[cell.bank, matrix.shape, matrix.device][cell.index] = matrix
        staged = [self._stacked(bank, matrices) for (bank, *_), matrices in alike.items()]
        check_finite([stack.values for stack in staged])  # after which any stream may read them
        stacks, arrived = self._start_to_host(staged)
        rows = range(self._rows)
        ranks = on_host([contents.ranks.get(row, 0) for row in rows], torch.int32, self.device)
        scales = on_host([contents.scales.get(row, 0) for row in rows], torch.float32, self.device)
        used = frozenset(contents.ranks)
        return HostAdapter(stacks, ranks, scales, used, contents.leases, arrived, staged)

    def _stacked(self, bank: _Bank, matrices: dict[int, Tensor]) -> _Stack:
        first = next(iter(matrices.values()))
        shape, pinned = (len(matrices), *first.shape), first.is_cpu and self.device.type == "cuda"
        values = torch.empty(shape, dtype=bank.dtype, device=first.device, pin_memory=pinned)
        torch.stack(list(matrices.values()), out=values)
        indices = on_host(list(matrices), torch.int64, self.device)
        return _Stack(bank, indices, values if first.is_cpu else values.to(self.device))

    def _start_to_host(self, staged: list[_Stack]) -> tuple[list[_Stack], torch.cuda.Event | None]:
        """On a stream of its own, so that neither the host nor the next forward waits for it."""
        if self._to_host is None or all(stack.values.is_cpu for stack in staged):
            return list(staged), None
        stacks = []
        with torch.cuda.stream(self._to_host):
            for bank, indices, values in staged:
                if not values.is_cpu:
                    values.record_stream(self._to_host)
                    pinned = torch.empty_like(values, device="cpu", pin_memory=True)
                    values = pinned.copy_(values, non_blocking=True)
                stacks.append(_Stack(bank, indices, values))
        return stacks, self._to_host.record_event()

    def write(self, slot: int, host: HostAdapter) -> None:
        """In stream order. What is left of the last adapter lies past the ranks, never read."""
        if host.arrived is not None and not host.staged:
            torch.cuda.current_stream(self.device).wait_event(host.arrived)
        for bank in self._banks.values():
            if bank.affine:
                bank.data[:, slot].copy_(self._identity)
        for bank, indices, values in host.staged or host.stacks:
            if not values.is_cpu:
                values.record_stream(torch.cuda.current_stream(self.device))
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


def check_finite(tensors: list[Tensor]) -> None:
    """With one sync for all those on the GPU. A NaN shows in both the least and the greatest."""
    for device in {tensor.device for tensor in tensors}:
        there = [tensor for tensor in tensors if tensor.device == device]
        ends = torch.stack([end.float() for tensor in there for end in tensor.aminmax()])
        for tensor, finite in zip(there, ends.isfinite().view(-1, 2).all(1).tolist(), strict=True):
            if not finite:
                raise NotFinite(f"its weights overflow {tensor.dtype}; run the model in bfloat16")


def on_host(values: list[int] | list[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor that `device` can copy without a sync."""
    held = torch.tensor(values, dtype=dtype, device="cpu")
    return held.pin_memory() if device.type == "cuda" else held
