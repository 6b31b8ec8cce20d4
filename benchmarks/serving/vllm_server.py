"""One `vllm serve` on 127.0.0.1, and the calls that the benchmark makes to it."""

import asyncio
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
from chats import LOAD_LIMIT_S, Chat, Reply
from served_models import FORMATS, MODELS, SPARE_ADAPTERS, Model

KINDS = ("base", "stock", "ours")
OPTIONS = ("short", "graphs", "dual", "embeddings")
CACHED_TOKENS = 131072
GRAPHS = [1, 2, 4, 8, *range(16, 128, 16), *range(128, 513, 32)]  # half of vLLM's, to start sooner
MORE_GRAPHS = [*range(576, 1024, 64), *range(1024, 2049, 128)]
LOGGED = (
    "took over|during inference: |Model loading took|Graph capturing fin|init engine|KV cache s"
)
HERE = Path(__file__).resolve().parent


class Setup(NamedTuple):
    model_name: str
    format: str
    kind: str
    options: tuple[str, ...] = ()

    @classmethod
    def parse(cls, name: str) -> "Setup":
        model, formats, kinds, options = map("|".join, (MODELS, FORMATS, KINDS, OPTIONS))
        if not (found := re.fullmatch(rf"({model})-({formats})-({kinds})((\.({options}))*)", name)):
            raise ValueError(f"{name} should be ({model})-({formats})-({kinds})[.{options}]")
        setup = cls(*found.groups()[:3], tuple(found[4].split(".")[1:]))
        if setup.kind == "base" and setup.model.checked:
            raise ValueError(f"{name} would have no adapters to check; use stock or ours")
        return setup

    @property
    def model(self) -> Model:
        return MODELS[self.model_name]

    def __str__(self) -> str:
        return ".".join([f"{self.model_name}-{self.format}-{self.kind}", *self.options])


class Server:
    def __init__(self, setup: Setup, root: Path, log: Path, together: bool) -> None:
        """`root` holds the models, the adapters and the caches, which start empty."""
        self.setup, self.model, self.log, self.together = setup, setup.model, log, together
        self.folder = root / f"{setup.model_name}-{setup.format}"
        self.adapters, self.caches = root / setup.model_name, root / "caches" / str(setup)
        self.names = [f"a{number}" for number in range(self.model.tenants)]  # by tenant
        self.process: subprocess.Popen[bytes] | None = None
        self.http: Any = None

    def arguments(self) -> list[str]:
        model, options = self.model, self.setup.options
        words = [str(self.folder), "--served-model-name=base", "--max-model-len=4096"]
        if model.checked:  # so that prefill is chunked, and some steps have no graph
            graphs = [2, 8, 32, 128]
            words += ["--max-num-seqs=32", "--max-num-batched-tokens=256"]
        else:
            graphs = GRAPHS + MORE_GRAPHS * ("graphs" in options)
            words += ["--max-num-seqs=256", "--load-format=dummy"]
        words += ["--compilation-config", json.dumps({"cudagraph_capture_sizes": graphs})]
        heads = model.config["num_hidden_layers"] * model.config["num_key_value_heads"]
        words += [f"--kv-cache-memory-bytes={CACHED_TOKENS * heads * model.config['head_dim'] * 4}"]
        words += ["--gpu-memory-utilization=0.02"]  # with a given cache size, it is only checked
        words += ["--worker-extension-cls=vllm_worker.Probe"]
        if self.setup.kind != "base":
            in_memory = (model.slots if model.checked else model.tenants) + SPARE_ADAPTERS
            words += ["--enable-lora", f"--max-loras={model.slots}", f"--max-cpu-loras={in_memory}"]
            words += [f"--max-lora-rank={max(model.ranks)}", "--lora-modules"]
            words += [f"{name}={self.adapters / name}" for name in self.names]
        return words + ["--enable-lora-embedding-modules"] * ("embeddings" in options)

    def command(self) -> list[str]:
        start = [HERE / "vllm_worker.py"] if self.together else ["-m", "vllm.entrypoints.cli.main"]
        return [sys.executable, *map(str, start), "serve", *self.arguments()]

    def environment(self) -> dict[str, str]:
        defaults = {"OMP_NUM_THREADS": "1", "VLLM_USE_DEEP_GEMM": "0"}  # it compiles for minutes
        defaults |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        parts = os.environ.get("SEGMENT_GEMM_VLLM", "1") if self.setup.kind == "ours" else "0"
        fixed = {
            "SEGMENT_GEMM_VLLM": parts,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")])),
            "VLLM_CACHE_ROOT": str(self.caches / "vllm"),
            "TRITON_CACHE_DIR": str(self.caches / "triton"),
            "TORCHINDUCTOR_CACHE_DIR": str(self.caches / "inductor"),
            "VLLM_USE_RUST_FRONTEND": "0",
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
            "VLLM_SERVER_DEV_MODE": "1",  # for /collective_rpc
            "VLLM_LORA_ENABLE_DUAL_STREAM": str(int("dual" in self.setup.options)),
            "BENCHMARK_SHARES_MEMORY": "1" * (self.together and not self.model.checked),
        }
        return defaults | dict(os.environ) | fixed

    async def start(self) -> float:
        """Returns the seconds that it took."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command, began = (
            [*self.command(), "--host=127.0.0.1", f"--port={port}"],
            time.perf_counter(),
        )
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=self.environment(), stdout=log, stderr=log, start_new_session=True
            )
        while "Application startup complete" not in (said := self.said()):
            if self.process.poll() is not None:
                raise RuntimeError(f"vLLM ended with status {self.process.returncode}")
            await asyncio.sleep(0.25)
        seconds = round(time.perf_counter() - began, 1)
        if self.setup.kind == "ours" and not re.search(r"segment_gemm took over: \d", said):
            raise RuntimeError("the plug-in took over nothing")
        self.http = aiohttp.ClientSession(
            f"http://127.0.0.1:{port}",
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(total=2 * LOAD_LIMIT_S),
        )
        await asyncio.sleep(0.25)  # it logs that line just before it listens
        return seconds

    async def stop(self) -> None:
        if self.http is not None:
            await self.http.close()
        process, self.process = self.process, None
        if process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await asyncio.to_thread(process.wait)

    def said(self) -> str:
        return self.log.read_text(errors="replace") if self.log.exists() else ""

    def notable_lines(self) -> list[str]:
        lines = (line for line in self.said().splitlines() if re.search(LOGGED, line))
        return [*dict.fromkeys(" ".join(line.partition("] ")[2].split()) for line in lines)]

    async def post(self, path: str, **body: Any) -> str:
        async with self.http.post(path, json=body) as reply:
            if reply.status != 200:
                raise RuntimeError(f"{path}: {reply.status} {(await reply.text())[:200]}")
            return await reply.text()

    async def probe(self, method: str, *args: str) -> Any:
        """Calls a method of `vllm_worker.Probe`."""
        reply = await self.post("/collective_rpc", method=f"probe_{method}", args=args)
        return json.loads(reply)["results"][0]

    async def cached_tokens(self) -> float | None:
        async with self.http.get("/metrics") as reply:
            hits = re.search(r"^vllm:prefix_cache_hits_total\S* (\S+)", await reply.text(), re.M)
        return hits and float(hits[1])

    async def forget_prefixes(self) -> None:
        """vLLM declines until the requests that were hung up on have ended."""
        while not json.loads(await self.post("/reset_prefix_cache"))["success"]:
            await asyncio.sleep(0.1)

    async def load(self, name: str, folder: str, **options: Any) -> None:
        path = str(self.adapters / folder)
        await self.post("/v1/load_lora_adapter", lora_name=name, lora_path=path, **options)

    async def update(self, tenant: int, number: int) -> float:
        """Rolls out a tenant's new adapter, and returns the seconds that loading it took."""
        began, old, new = time.perf_counter(), self.names[tenant], f"a{number}"
        await self.load(new, new)
        self.names[tenant], seconds = new, time.perf_counter() - began
        await asyncio.sleep(0.5)  # for requests that are on their way
        await self.post("/v1/unload_lora_adapter", lora_name=old)
        return round(seconds, 3)

    async def chat(self, chat: Chat, reply: Reply) -> None:
        """Fills `reply` as the tokens arrive."""
        body = {"model": "base" if self.setup.kind == "base" else self.names[chat.tenant]}
        body |= {"messages": [{"role": "user", "content": chat.prompt}], "stream": True}
        body |= {"max_completion_tokens": chat.tokens, "ignore_eos": True, "temperature": 0.7}
        try:
            async with self.http.post("/v1/chat/completions", json=body) as stream:
                stream.raise_for_status()
                async for line in stream.content:
                    choices = json.loads(line[6:])["choices"] if line[:7] == b"data: {" else []
                    if choices and (words := (choices[0]["delta"].get("content") or "").count("t")):
                        reply.chunks.append((time.perf_counter(), words))
            if (received := sum(words for _, words in reply.chunks)) != chat.tokens:
                reply.failure = f"{received} tokens of {chat.tokens}"
        except (aiohttp.ClientError, asyncio.TimeoutError, KeyError) as error:
            reply.failure = f"{type(error).__name__} {getattr(error, 'status', '')}"
