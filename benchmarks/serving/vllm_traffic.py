"""Sends `vllm serve` seeded chats from many tenants: stock, with the plug-in, and with no adapters.

    pip install '.[vllm]'
    python benchmarks/serving/vllm_traffic.py FOLDER [NAME ...] [--together]

Each NAME is one server, and leaves NAME.json and NAME.log in FOLDER. It is MODEL-FORMAT-KIND:

    MODEL   llama3-8b and qwen3-30b-a3b are timed; small-llama and small-qwen3-moe are checked
    FORMAT  bf16, fp8 or int4
    KIND    base (no adapters), stock or ours. Then any of .short (the first load only), .graphs
            (CUDA graphs up to 2,048 tokens), .dual (vLLM's second stream for LoRA) and
            .embeddings (LoRA on them is enabled, from vLLM 0.36)

The exit status is 1 if a server or a request fails, or a check's error is too large.
"""

import argparse
import asyncio
import json
import multiprocessing
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # for what the benchmarks share

import answers
import chats
import served_models
import torch
from chats import Figures
from tabulate import tabulate
from vllm_server import KINDS, Server, Setup

DEFAULT = [*(f"llama3-8b-bf16-{kind}" for kind in KINDS), "small-llama-bf16-ours"]
START_LIMIT_S, TIMING_LIMIT_S = 1200, 300
MOST_SPANS = 8  # of one load
WRITERS = 4  # processes that write the models and adapters, and compute the references


class Run:
    """One server's turn, whose result is saved as it grows."""

    def __init__(self, server: Server, pool: Executor, about: Figures) -> None:
        self.server, self.setup, self.pool = server, server.setup, pool
        self.result: Figures = about | {"loads": {}}

    def say(self, text: str) -> None:
        print(time.strftime("%X"), self.setup, text, flush=True)
        saved = self.result | {"log": self.server.notable_lines()}
        self.server.log.with_suffix(".json").write_text(json.dumps(saved) + "\n")

    async def attempt(self, work: Callable[[], Coroutine[Any, Any, None]], seconds: float) -> None:
        """A server that fails is stopped, and the others go on."""
        try:
            if "error" not in self.result:
                await asyncio.wait_for(work(), seconds)
        except Exception as error:
            self.result["error"] = repr(error)
            causes = re.findall(r"\w+(?:Error|Exception): .{0,250}", self.server.said())
            self.say("\n  ".join([f"FAILED: {error!r}", *causes[-3:]]))
            await self.server.stop()

    async def prepare(self) -> None:
        server = self.server
        self.result["start_s"] = await server.start()
        self.say(f"ready after {self.result['start_s']} s")
        if server.model.checked:
            return await self.check()
        await server.probe("start")
        await server.chat(chats.Chat(0, "t1 " * 100, 8), reply := chats.Reply())
        self.result["first_request_s"] = round(time.perf_counter() - reply.sent, 2)
        self.result["first_request_compiled"] = (await server.probe("stop"))["compiled"]
        self.result["warm_up"] = await chats.drive(server, chats.WARM_UP, longest=8)

    async def check(self) -> None:
        given, self.result["check"] = await answers.collect(self.server)
        await self.server.stop()
        work = self.server.model, self.setup.format, self.server.adapters, given
        errors = await asyncio.wrap_future(self.pool.submit(answers.errors, *work))
        self.result["check"] |= errors
        self.say(str(errors))

    async def without_stalls(self, load: chats.Load) -> Figures:
        """Compiling a kernel would decide a span of seconds, so such a span is timed again."""
        found, earlier = await chats.drive(self.server, load), []
        while found["compiled"] and not load.updates and len(earlier) + 1 < MOST_SPANS:
            earlier.append({key: found[key] for key in ("tokens_per_s", "compiled")})
            await self.server.forget_prefixes()
            found = await chats.drive(self.server, load)
        return found | {"earlier_spans": earlier}

    async def measure(self) -> None:
        is_short = "short" in self.setup.options
        for name, load in list(chats.LOADS.items())[: 1 if is_short else None]:
            found = self.result["loads"][name] = await self.without_stalls(load)
            self.say(f"{name}: {_cell(found)}")
        if self.setup.kind == "ours" or not is_short:  # last, since it slows later launches
            profiled = await chats.drive(self.server, chats.PROFILED, profile=True)
            self.result["profile"] = profiled["steps"]
            self.say("profiled")


async def write_files(servers: Sequence[Server], pool: Executor) -> None:
    models = {each.folder: (each.model, each.setup.format) for each in servers}
    jobs = [
        pool.submit(served_models.write_model, folder, *rest) for folder, rest in models.items()
    ]
    adapted = {each.adapters: each.model for each in servers if each.setup.kind != "base"}
    for folder, model in adapted.items():
        for number in range(model.tenants + served_models.SPARE_ADAPTERS):
            jobs.append(pool.submit(served_models.write_adapter, folder, model, number))
    await asyncio.gather(*map(asyncio.wrap_future, jobs))


async def run_all(setups: Sequence[Setup], out: Path, together: bool) -> dict[Setup, Figures]:
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    spawn = multiprocessing.get_context("spawn")
    # Writers that each had a thread on every core would spend minutes waiting for each other.
    pool = ProcessPoolExecutor(WRITERS, spawn, torch.set_num_threads, (1,))
    about = {"vllm": metadata.version("vllm"), "together": together}
    with tempfile.TemporaryDirectory() as root:
        servers = [Server(setup, Path(root), out / f"{setup}.log", together) for setup in setups]
        runs = [Run(server, pool, about) for server in servers]
        try:
            await write_files(servers, pool)
            for group in [runs] if together else [[run] for run in runs]:
                await asyncio.gather(*(run.attempt(run.prepare, START_LIMIT_S) for run in group))
                for run in (run for run in group if not run.server.model.checked):
                    await run.attempt(run.measure, TIMING_LIMIT_S)
                    await run.server.stop()
        finally:
            await asyncio.gather(*(server.stop() for server in servers))
            pool.shutdown(cancel_futures=True)
    return {run.setup: run.result for run in runs}


def _cell(load: Figures) -> str:
    times = (f"{load[key]['median']:.0f}/{load[key]['p99']:.0f}" for key in ("ttft_ms", "itl_ms"))
    stalled = " (compiled in requests)" * bool(load["compiled"])
    return "; ".join([f"{load['tokens_per_s']:,}", *times]) + stalled


def table(results: dict[Setup, Figures]) -> str:
    """Each timed server's loads, and after each of ours, its speed over that of the other kinds."""
    timed, rows = {setup: each for setup, each in results.items() if each["loads"]}, []
    for setup, result in timed.items():
        cells = {name: _cell(load) for name, load in result["loads"].items()}
        rows.append({"": str(setup), "start, s": result["start_s"]} | cells)
        for other in timed if setup.kind == "ours" else ():
            if other[:2] == setup[:2] and other.kind != "ours":
                rows.append({"": f"over {other}"})
                for name in result["loads"].keys() & timed[other]["loads"].keys():
                    ours, theirs = (timed[s]["loads"][name]["tokens_per_s"] for s in (setup, other))
                    rows[-1][name] = f"{ours / theirs:.2f}" if theirs else ""
    return tabulate(rows, "keys", "github", disable_numparse=True)


def faults(results: dict[Setup, Figures]) -> Iterator[str]:
    for setup, result in results.items():
        if "error" in result:
            yield f"{setup}: {result['error']}"
        for name, part in {**result["loads"], "check": result.get("check", {})}.items():
            if part.get("failed"):
                yield f"{setup}, {name}: requests failed with {part['failed']}"
        worst = result.get("check", {}).get("error", {}).get("worst_request", 0)
        if not worst <= (most := answers.tolerance(setup.model_name, setup.format)):
            yield f"{setup}: a request's mean error is {worst}, and should be at most {most}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=DEFAULT, help=f"default: {' '.join(DEFAULT)}")
    about = "start all servers at once on one GPU, and time them in turn; for vLLM 0.36"
    parser.add_argument("--together", action="store_true", help=about)
    args = parser.parse_intermixed_args(argv)
    try:
        setups = [*dict.fromkeys(map(Setup.parse, args.names))]
        metadata.version("vllm")
        args.folder.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError, metadata.PackageNotFoundError) as error:
        parser.error(str(error))
    installed = metadata.entry_points(group="vllm.platform_plugins", name="segment_gemm")
    if not installed and any(setup.kind == "ours" for setup in setups):
        parser.error("vLLM cannot find the plug-in until it is installed: pip install '.[vllm]'")
    results = asyncio.run(run_all(setups, args.folder, args.together))
    if text := table(results):
        print("Output tokens a second; then ms to the first token and between tokens, median/p99")
        print(text)
    for fault in (found := list(faults(results))):
        print("FAILED:", fault)
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
