"""Seeded chat traffic from many tenants, and the figures that come of it."""

import asyncio
import itertools
import math
import random
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psutil
from served_models import Model

Figures = dict[str, Any]


class Load(NamedTuple):
    users: int  # each sends its next request as soon as it has an answer
    requests: int  # timed, after one and a half for each user to settle
    swaps: bool = True  # False asks only for as many adapters as there are slots
    updates: int = 0  # times that a tenant's new adapter is loaded and its old one unloaded

    @property
    def settling(self) -> int:
        return self.users * 3 // 2


class Lengths(NamedTuple):
    """A log-normal distribution, in tokens."""

    median: int
    sigma: float
    most: int

    def draw(self, source: random.Random) -> int:
        drawn = source.lognormvariate(math.log(self.median), self.sigma)
        return min(max(round(drawn), 4), self.most)


class Chat(NamedTuple):
    tenant: int
    prompt: str
    tokens: int  # of the answer


@dataclass
class Reply:
    sent: float = field(default_factory=time.perf_counter)
    chunks: list[tuple[float, int]] = field(default_factory=list)  # when, and how many tokens
    failure: str = ""


LOADS = {
    "128 resident": Load(128, 256, swaps=False),
    "256 swapping": Load(256, 256),
    "64 updating": Load(64, 160, updates=1),
}
WARM_UP, PROFILED = Load(32, 16), Load(128, 80, swaps=False)
SYSTEM_PROMPT = 48  # tokens, the same in all of a tenant's requests
PROMPT, ANSWER = Lengths(160, 0.9, 2000), Lengths(100, 0.7, 512)
LOAD_LIMIT_S = 60


def chats_of(model: Model, load: Load, longest: int = ANSWER.most) -> list[Chat]:
    """Every server of a model gets the same."""
    source, vocab = random.Random(repr(load)), range(model.config["vocab_size"])
    tenants, chats = range(model.tenants if load.swaps else model.slots), []
    for index in range(load.settling + load.requests):
        (tenant,) = source.choices(tenants, [1 / (n + 1) for n in tenants])
        prompt = random.Random(tenant).choices(vocab, k=SYSTEM_PROMPT)
        prompt += source.choices(vocab, k=PROMPT.draw(source))
        answer = min(ANSWER.draw(source), longest)
        if index < load.users:  # as if they were part of the way through
            answer = source.randint(1, answer)
        chats.append(Chat(tenant, " ".join(f"t{token}" for token in prompt), answer))
    return chats


async def drive(server: Any, load: Load, profile: bool = False, longest: int = 512) -> Figures:
    """Times the span from the first timed request to the last, and then hangs up on the rest."""
    chats, replies = chats_of(server.model, load, longest), list[Reply]()
    opened, closed, loading = asyncio.Event(), asyncio.Event(), []
    updates = load.updates * (server.setup.kind != "base")
    due = [load.settling + load.requests * (n + 1) // (updates + 2) for n in range(updates)]
    await asyncio.gather(
        *(server.chat(Chat(n, "t1", 1), Reply()) for n in range(server.model.slots))
    )

    async def user() -> None:
        while (index := len(replies)) < len(chats):
            if index == load.settling:
                opened.set()
            if index in due:
                n = due.index(index)
                loading.append(asyncio.create_task(server.update(n, server.model.tenants + n)))
            replies.append(reply := Reply())
            await server.chat(chats[index], reply)
        closed.set()

    front_end = psutil.Process(server.process.pid)
    users = [asyncio.create_task(user()) for _ in range(load.users)]
    try:
        await asyncio.wait_for(opened.wait(), LOAD_LIMIT_S)
        began, _ = time.perf_counter(), front_end.cpu_percent()
        await server.probe("start", "profile" * profile)
        await asyncio.wait_for(closed.wait(), LOAD_LIMIT_S)
        ended, busy = time.perf_counter(), front_end.cpu_percent()
    finally:
        for task in users:
            task.cancel()
        await asyncio.gather(*users, return_exceptions=True)
    inside = inside_figures(await server.probe("stop"))
    more = {"adapter_load_s": await asyncio.gather(*loading), "front_end_cpu_percent": round(busy)}
    return client_figures(replies, load.settling, began, ended) | more | inside


def client_figures(replies: Sequence[Reply], first: int, began: float, ended: float) -> Figures:
    """Of the span from `began` to `ended`, in which the requests from `first` on were sent."""
    pairs = (pair for reply in replies for pair in itertools.pairwise(reply.chunks))
    gaps = [later - earlier for (earlier, _), (later, _) in pairs if later > began]
    # A request with no token yet counts for as long as it has waited.
    waits = [(each.chunks[0][0] if each.chunks else ended) - each.sent for each in replies[first:]]
    tokens = sum(count for each in replies for at, count in each.chunks if began < at <= ended)
    return {
        "tokens_per_s": round(tokens / (ended - began)),
        "seconds": round(ended - began, 2),
        "ttft_ms": _percentiles(waits),
        "itl_ms": _percentiles(gaps),
        "requests": len(replies),
        "failed": dict(Counter(reply.failure for reply in replies if reply.failure)),
    }


def _percentiles(seconds: list[float]) -> dict[str, float]:
    ranked, places = sorted(seconds) or [0], {"median": 0.5, "p99": 0.99, "max": 1}
    return {
        name: round(1e3 * ranked[round(p * (len(ranked) - 1))], 1) for name, p in places.items()
    }


def inside_figures(probed: Figures) -> Figures:
    """From what `vllm_worker.Probe` saw. Times are means, in ms."""
    calls = probed["calls"]
    swaps = [c | {"gpu": c["ended"] - c["began"]} for c in calls if c["kind"] == "swap"]
    return {
        "steps": _steps_by_size(calls),
        "swaps": {"count": len(swaps)} | _means(swaps, ("rank", "host", "gpu") * bool(swaps)),
        "engine_stopped_to_load_ms": [round(c["host"]) for c in calls if c["kind"] == "load"],
        "compiled": probed["compiled"],
        "memory_mib": probed["memory_mib"],
    }


def _steps_by_size(calls: list[Figures]) -> dict[str, Figures]:
    """A step's `period` runs from its start on the GPU to the next one's."""
    steps: list[Figures] = []
    for call in calls:
        if call["kind"] == "step":  # vLLM maps its tokens again only if they have changed
            adapters = steps[-1]["adapters"] if steps else 0
            steps.append(call | {"swaps": 0, "mapping_host": 0, "adapters": adapters})
        elif steps and call["kind"] == "sample":
            steps[-1]["host"] += call["host"]
        elif steps and call["kind"] == "mapping":
            steps[-1] |= {"mapping_host": call["host"], "adapters": call["adapters"]}
        elif steps:
            steps[-1]["swaps"] += 1
    by_size = defaultdict(list)
    for step, following in itertools.pairwise(steps):
        step["period"] = following["began"] - step["began"]
        size = next((f"to {n}" for n in (512, 1024, 2048) if step["tokens"] <= n), "to 8192")
        size = "decode" if step["tokens"] == step["requests"] else size
        by_size["with a swap" if step["swaps"] else size].append(step)
    table, columns = {}, ("tokens", "requests", "adapters", "period", "host", "mapping_host")
    for size, same in sorted(by_size.items()):
        table[size] = {"count": len(same)} | _means(same, columns)
        if kernels := sum((Counter(step.get("kernels", {})) for step in same), Counter()):
            longest = kernels.most_common(24)
            table[size]["kernels"] = {name: round(ms / len(same), 3) for name, ms in longest}
    return table


def _means(rows: list[Figures], columns: tuple[str, ...]) -> dict[str, float]:
    return {name: round(statistics.fmean(row[name] for row in rows), 2) for name in columns}
