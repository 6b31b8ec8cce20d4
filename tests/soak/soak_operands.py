"""Seeded operands for the soak, each a view in a poisoned buffer, and the check of a result."""

import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

SHAPES = 2000  # then they repeat, with new data and routings, as a server's do
ROWS = ((1, 64), (65, 1024), (1025, 5000))
GRAPHED = 0.15  # the share of calls
GUARD = 256  # elements before and after a view
BITS = {2: torch.int16, 4: torch.int32}


class Draw:
    """The operands of call `number`. `fill` gives them all new values, in place.

    The layout is "aligned" (to 16 bytes), "shifted" (only the addresses are not) or "odd" (nor are
    the sizes and strides). On a CPU, sizes are tiny.
    """

    def __init__(
        self,
        seed: int,
        number: int,
        size: int,
        layout: str,
        itemsize: int,
        device: torch.device,
    ) -> None:
        self.size, self.layout, self.device = size, layout, device
        self.vector, self.shrink = max(16 // itemsize, 8), 1 if device.type == "cuda" else 16
        self.shapes = random.Random(f"{seed} {number % SHAPES}")
        self.data = np.random.default_rng([seed, number])
        self.generator = torch.Generator(device).manual_seed(int(self.data.integers(2**62)))
        self.graphed = self.chance(GRAPHED) and device.type == "cuda"
        self.tile = ""
        self.views: list[str] = []
        self.fills: list[Callable[[], object]] = []
        self.out: Tensor | None = None

    def chance(self, share: float) -> bool:
        return self.shapes.random() < share

    def between(self, least: int, most: int) -> int:
        return self.shapes.randint(least, most)

    def rows(self) -> int:
        least, most = ROWS[self.size]
        if not self.size:
            return round(most ** self.shapes.random())
        return self.between(least, most) // self.shrink

    def width(self, limits: tuple[int, int], step: int = 1) -> int:
        step = max(step // self.shrink, self.vector)
        least, most = (max(limit // self.shrink, min(limit, 16)) for limit in limits)
        return math.ceil(self.between(least, most) / step) * step + (self.layout == "odd")

    def routing(self, count: int) -> np.ndarray:
        """The shares of `count` buckets: uniform, skewed, with some empty, or all in one."""
        place = self.data.permutation(count)
        shares = (place >= 0, (place + 1.0) ** -1.5, place % 3 == 0, place == 0)
        chosen = shares[self.data.integers(4)]
        return chosen / chosen.sum()

    def lengths(self, total: int, count: int) -> np.ndarray:
        return self.data.multinomial(total, self.routing(count))

    def offsets(self, rows: int, count: int, as_lens: bool) -> np.ndarray:
        spare = self.data.integers(rows // 4 + 2) if self.data.random() < 0.4 else 0
        lens = self.lengths(rows - spare, count)
        return lens if as_lens else np.cumsum([self.data.integers(spare + 1), *lens])

    def slots(self, rows: int, count: int) -> np.ndarray:
        """Shuffled, or in runs of any lengths; -1 is no adapter."""
        runs = rows if self.data.random() < 0.3 else round(rows ** (self.data.random() ** 1.5))
        slots = self.data.choice(count + 1, runs, p=self.routing(count + 1)) - 1
        if runs == rows:
            return slots
        return slots.repeat(self.data.multinomial(rows, self.data.dirichlet(np.ones(runs))))

    def experts(self, pairs: int, count: int) -> np.ndarray:
        ids = self.data.choice(count, pairs, p=self.routing(count))
        skipped = self.data.random(pairs) < self.data.choice([0, 0.2])
        return np.where(skipped, self.data.choice([-1, count], pairs), ids)

    def each_fill(self, step: Callable[[], object]) -> None:
        self.fills.append(step)

    def fill(self) -> None:
        for step in self.fills:
            step()

    def _view(self, dtype: torch.dtype, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """And its buffer. Bytes of all ones are NaN in every dtype."""
        pitch = shape[-1] + self.vector * self.shapes.choice([0, 0, 1, 5])
        start = GUARD + self.vector * self.between(0, 7) + (self.layout != "aligned")
        strides = (*(math.prod(shape[i + 1 : -1]) * pitch for i in range(len(shape) - 1)), 1)
        size = (start + math.prod(shape[:-1]) * pitch + GUARD) * dtype.itemsize
        buffer = torch.full((size,), 255, dtype=torch.uint8, device=self.device).view(dtype)
        self.views.append(f"{list(shape)}/{pitch}")
        return buffer.as_strided(shape, strides, start), buffer

    def normal(self, dtype: torch.dtype, *shape: int, std: float = 1.0) -> Tensor:
        view, generator = self._view(dtype, shape)[0], self.generator
        if dtype.itemsize > 1:
            self.each_fill(lambda: view.normal_(std=std, generator=generator))
        else:
            options: dict[str, Any] = {"device": self.device, "generator": generator}
            self.each_fill(lambda: view.copy_(std * torch.randn(shape, **options)))
        return view

    def uniform(self, *shape: int, size: float = 1.0) -> Tensor:
        values = torch.empty(shape, device=self.device)
        self.each_fill(lambda: values.uniform_(size / 2, 1.5 * size, generator=self.generator))
        return values

    def integers(self, source: Callable[[], np.ndarray], on_host: bool = False) -> Tensor:
        dtype, device = self.shapes.choice([torch.int32, torch.int64]), self.device
        values = torch.empty(source().shape, dtype=dtype, device="cpu" if on_host else device)
        self.each_fill(lambda: values.copy_(torch.tensor(source(), dtype=dtype)))
        return values

    def output(
        self, dtype: torch.dtype, *shape: int, optional: bool = False, random: bool = False
    ) -> Any:
        """Poisoned unless `random`. If `optional`, sometimes None, for the call to allocate."""
        if optional and self.layout == "aligned" and self.chance(0.2):
            return None
        out, buffer = self._view(dtype, shape)
        self.out, self.bits = out, buffer.view(BITS[dtype.itemsize])
        self.bits_before = torch.empty_like(self.bits)
        self.each_fill(lambda: self.bits.fill_(-1))
        if random:
            self.each_fill(lambda: out.normal_(generator=self.generator))
        self.each_fill(lambda: self.bits_before.copy_(self.bits))
        return out

    def _at_output(self, buffer: Tensor) -> Tensor:
        assert self.out is not None
        return buffer.as_strided(self.out.shape, self.out.stride(), self.out.storage_offset())

    def output_before(self) -> Tensor:
        assert self.out is not None
        return self._at_output(self.bits_before.view(self.out.dtype))

    def faults(self, got: Tensor, want: Tensor, written: Tensor | None, roundings: int) -> str:
        """What is wrong with `got`, each row judged by its own size; empty if nothing is."""
        if got.shape != want.shape or (self.out is not None and got is not self.out):
            return f"the result, of shape {list(got.shape)}, is not the output that was asked for"
        allowed = max(torch.finfo(got.dtype).eps, 2e-5) * roundings * want.abs().amax(-1)
        wrong = ~((got.float() - want).abs().amax(-1) <= allowed)  # so that a NaN is wrong
        found = {"wrong rows": wrong if written is None else wrong & written}
        if self.out is not None:
            changed = self.bits != self.bits_before
            if written is not None:
                found["rows that had to be left"] = self._at_output(changed).any(-1) & ~written
            self._at_output(changed).fill_(False)
            found["guard elements written"] = changed
        return "; ".join(
            f"{int(bad.sum())} {name}, from {bad.flatten().nonzero()[:4, 0].tolist()}"
            for name, bad in found.items()
            if bad.any()
        )
