"""One part of the soak: requests on a LoRA pool from threads, tasks, generators and streams.

There are twice as many adapters as slots, so most requests evict one, and each thread also loads
and unloads adapters of its own. Every row is compared with fp32 on the device, so nothing syncs,
and the streams are free to fall behind the host and each other.
"""

import asyncio
import contextlib
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

import segment_gemm as sg

THREADS, TASKS, STEPS = 3, 2, 4  # a request is STEPS forwards
SLOTS = THREADS * TASKS * 2  # each request has two adapters
WIDTH, TOKENS, ROWS = 256, 40, 3
DELAY_CYCLES = 4_000_000  # about 2 ms
TOLERANCE = 0.03  # of a row's norm; another adapter's row is off by about its whole norm
CONFIG = {"peft_type": "LORA", "lora_alpha": 16}
FORWARDS = THREADS * TASKS * STEPS  # in one request of every task


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.gate_proj(x) + self.up_proj(x)


class PoolSoak:
    def __init__(self, seed: int, device: torch.device) -> None:
        torch.manual_seed(seed)
        self.rng, self.device, on_gpu = random.Random(seed), device, device.type == "cuda"
        dtype = torch.bfloat16 if on_gpu else torch.float32
        self.model = Model().to(device, dtype).requires_grad_(False)
        self.x = torch.randn(1, TOKENS, WIDTH, device=device, dtype=dtype)
        self.pool = sg.lora.attach(self.model, slots=SLOTS, max_rank=16)
        self.tensors: dict[str, dict[str, Tensor]] = {}
        self.want = {"": self._in_fp32({})}
        for name in map(str, range(2 * SLOTS)):
            self.tensors[name] = self._adapter(rank=self.rng.choice([4, 8, 16]))
            self.want[name] = self._in_fp32(self.tensors[name])
            self.pool.load(name, self.tensors[name], config=CONFIG)
        self.streams = [
            [torch.cuda.Stream() if on_gpu else None for _ in range(TASKS)] for _ in range(THREADS)
        ]
        self.wrong = torch.zeros(THREADS, TASKS, dtype=torch.int64, device=device)
        self.loads = 0

    def _adapter(self, rank: int) -> dict[str, Tensor]:
        tensors = {}
        for path, _ in self.model.named_children():
            tensors[f"{path}.lora_A.weight"] = torch.randn(rank, WIDTH) / WIDTH**0.5
            tensors[f"{path}.lora_B.weight"] = torch.randn(WIDTH, rank) * rank**0.5 / 16
        return tensors

    def _in_fp32(self, tensors: dict[str, Tensor]) -> Tensor:
        x, total = self.x[0].float(), torch.zeros(TOKENS, WIDTH, device=self.device)
        for path, layer in self.model.named_children():
            total += x @ layer.weight.float().T + layer.bias.float()
            if tensors:
                a, b = (tensors[f"{path}.lora_{side}.weight"].to(self.device) for side in "AB")
                total += x @ a.T @ b.T * (CONFIG["lora_alpha"] / len(a))
        return total

    def _steps(self, names: list[str | None], wrong: Tensor) -> Iterator[None]:
        """One request's forwards. The caller runs other tasks between them."""
        want = torch.stack([self.want[(name or "").partition("/")[0]] for name in names])
        for _ in range(STEPS):
            if self.device.type == "cuda" and self.rng.random() < 0.05:
                torch.cuda._sleep(DELAY_CYCLES)
            tokens = self.rng.randint(1, TOKENS)
            got, right = self.model(self.x[:, :tokens].repeat(ROWS, 1, 1)), want[:, :tokens]
            close = (got - right).norm(dim=2) <= TOLERANCE * right.norm(dim=2)
            wrong += (~close).sum()
            yield

    def _streamed(self, names: list[str | None], wrong: Tensor) -> Iterator[None]:
        with self.pool.use(names):
            yield from self._steps(names, wrong)

    async def _request(self, thread: int, task: int) -> None:
        stream, wrong = self.streams[thread][task], self.wrong[thread, task]
        names: list[str | None] = [*self.rng.sample(sorted(self.tensors), 2), None]
        with contextlib.ExitStack() as stack:
            with torch.cuda.stream(stream):
                if self.rng.random() < 0.1:  # a private copy, loaded for this request alone
                    private = f"{names[0]}/{thread}/{task}"
                    self.pool.load(private, self.tensors[names[0]], config=CONFIG)
                    stack.callback(self.pool.unload, private)
                    names[0], self.loads = private, self.loads + 1
                self.rng.shuffle(names)
                if self.rng.random() < 0.5:
                    steps = self._streamed(names, wrong)
                else:
                    stack.enter_context(self.pool.use(names))
                    steps = self._steps(names, wrong)
            for _ in range(STEPS + 1):
                with torch.cuda.stream(stream):  # it belongs to the thread, so not across an await
                    next(steps, None)
                await asyncio.sleep(0)

    def _serve(self, thread: int, requests: int) -> None:
        async def task(nth: int) -> None:
            for _ in range(requests):
                await self._request(thread, nth)

        async def tasks() -> None:
            await asyncio.gather(*map(task, range(TASKS)))

        with torch.no_grad():
            asyncio.run(tasks())

    def run(self, requests: int) -> int:
        """Runs this many for each task, and returns how many rows were wrong."""
        synchronize = torch.get_device_module(self.device).synchronize
        self.wrong.zero_()
        synchronize()
        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(self._serve, range(THREADS), [requests] * THREADS))
        synchronize()
        return int(self.wrong.sum())
