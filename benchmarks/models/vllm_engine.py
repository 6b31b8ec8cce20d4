"""Tokens a second in vLLM's offline engine, stock and with the plug-in.

    pip install '.[vllm]'
    python benchmarks/models/vllm_engine.py [--model NAME ...] [--json FILE]

Each engine has a process of its own. They start side by side, and once all are warm they take turns
to be timed. Both models together need a GPU of 80 GB. Times are wall-clock, so they include vLLM's
work on the host. The weights are random, and no output is checked: `make test-vllm` does that.

The exit status is 1 if an engine fails. The others are still reported.
"""

import fcntl
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # for what the benchmarks share

import script
import torch
import vllm_models
from tabulate import tabulate

from segment_gemm.bench import measure

DECODE_PROMPT, DECODE_STEPS, PREFILL_PROMPT = 128, 64, 512
PASSES = 3
CACHED_TOKENS = 10240
# vLLM's defaults, but for sizes that let several engines share a GPU and start quickly.
OPTIONS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_model_len": 1024,
    "max_num_seqs": 32,
    "max_num_batched_tokens": 8192,
    "gpu_memory_utilization": 0.02,  # only checked, since kv_cache_memory_bytes sets the size
    "compilation_config": {"cudagraph_capture_sizes": [1, 2, 4, 8, 16, 32, 512]},
}

Rates = dict[str, list[float]]  # tokens a second by case, with one for each pass


@dataclass(frozen=True)
class Setup:
    model: str
    adapters: int
    plug_in: bool

    def __str__(self) -> str:
        adapters = f", {self.adapters} adapters" if self.adapters else ""
        return f"{self.model}{adapters}, {'the plug-in' if self.plug_in else 'stock'}"


SETUPS = [
    Setup("Llama-3-8B", 0, plug_in=False),  # the plug-in has nothing to take over here
    Setup("Llama-3-8B", 16, plug_in=False),
    Setup("Llama-3-8B", 16, plug_in=True),
    Setup("Qwen3-30B-A3B", 0, plug_in=False),
    Setup("Qwen3-30B-A3B", 0, plug_in=True),
    Setup("Qwen3-30B-A3B", 8, plug_in=False),
    Setup("Qwen3-30B-A3B", 8, plug_in=True),
]


class Engine:
    """vLLM reads its environment when it is imported, so a process can hold only one of these."""

    def __init__(self, setup: Setup, folder: Path) -> None:
        os.environ["SEGMENT_GEMM_VLLM"] = str(int(setup.plug_in))
        os.environ["VLLM_CACHE_ROOT"] = str(folder / "cache")
        from vllm import LLM
        from vllm.lora.request import LoRARequest

        self.config, self.adapters = vllm_models.MODELS[setup.model], []
        options = {"kv_cache_memory_bytes": vllm_models.cache_bytes(self.config, CACHED_TOKENS)}
        if setup.adapters:
            # One folder fills every slot. Each slot is still a copy of its own on the GPU.
            path = str(vllm_models.write_adapter(folder / "adapter", self.config))
            self.adapters = [LoRARequest(f"a{i}", i, path) for i in range(1, setup.adapters + 1)]
            options |= {"enable_lora": True, "max_loras": setup.adapters}
            options |= {"max_lora_rank": vllm_models.RANK}
        vllm_models.share_weights()  # vLLM forks its worker, which inherits the hook
        model = vllm_models.write_model(folder / "model", self.config)
        self.llm = LLM(str(model), **OPTIONS, **options)

    def close(self) -> None:
        self.llm.llm_engine.engine_core.shutdown()

    def seconds(self, requests: int, prompt: int, new_tokens: int) -> float:
        """To serve one batch, whose requests are dealt the adapters in turn."""
        from vllm import SamplingParams

        tokens, rng = range(self.config["vocab_size"]), random.Random(0)
        prompts = [{"prompt_token_ids": rng.choices(tokens, k=prompt)} for _ in range(requests)]
        adapters = (self.adapters * requests)[:requests] or None
        greedy = SamplingParams(
            temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False
        )
        self.llm.sleep(level=0)  # holds the scheduler, so that the requests start in one batch
        self.llm.enqueue(prompts, greedy, lora_request=adapters, use_tqdm=False)
        start = time.perf_counter()
        self.llm.wake_up(["scheduling"])
        outputs = self.llm.wait_for_completion(use_tqdm=False)
        elapsed = time.perf_counter() - start
        lengths = [len(output.outputs[0].token_ids) for output in outputs]
        if lengths != [new_tokens] * requests:
            raise RuntimeError(f"{requests} requests for {new_tokens} tokens were given {lengths}")
        return elapsed

    def decode(self, requests: int) -> float:
        """The rate of the tokens that a longer call adds, which leaves out the prefill."""
        short, long = (self.seconds(requests, DECODE_PROMPT, 4 + n) for n in (0, DECODE_STEPS))
        return requests * DECODE_STEPS / (long - short)

    def prefill(self, requests: int) -> float:
        return requests * PREFILL_PROMPT / self.seconds(requests, PREFILL_PROMPT, 1)

    def one_pass(self) -> dict[str, float]:
        return {
            "decode, 1 request": self.decode(1),
            "decode, 32": self.decode(32),
            f"prefill, 1 x {PREFILL_PROMPT}": self.prefill(1),
            f"prefill, 16 x {PREFILL_PROMPT}": self.prefill(16),
        }


def serve(setup: Setup, folder: Path) -> None:
    """Saves the rates in `folder`. Engines start under a shared lock, and are timed alone."""
    with (folder.parent / "turns").open("w") as turns, ExitStack() as cleanup:
        fcntl.flock(turns, fcntl.LOCK_SH)
        cleanup.callback(fcntl.flock, turns, fcntl.LOCK_UN)  # a forked worker has the file open too
        engine = Engine(setup, folder)
        cleanup.callback(engine.close)
        engine.one_pass()
        fcntl.flock(turns, fcntl.LOCK_EX)
        passes = [engine.one_pass() for _ in range(PASSES)]
        rates = {case: [round(each[case], 1) for each in passes] for case in passes[0]}
        (folder / "rates.json").write_text(json.dumps(rates))
        print(f"{setup}: {rates}", flush=True)


def run(setups: Sequence[Setup]) -> dict[Setup, Rates]:
    """Leaves out an engine that failed. Its process has printed the cause."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as root:
        folders = {setup: Path(tempfile.mkdtemp(dir=root)) for setup in setups}
        processes = [context.Process(target=serve, args=each) for each in folders.items()]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        files = {setup: folder / "rates.json" for setup, folder in folders.items()}
        return {key: json.loads(file.read_text()) for key, file in files.items() if file.exists()}


def table(results: dict[Setup, Rates]) -> str:
    """Medians, with the plug-in's gain over stock, and the widest range of a row's passes."""
    rows = []
    for setup, rates in results.items():
        stock = results.get(replace(setup, plug_in=False)) if setup.plug_in else None
        row = {"tokens a second": str(setup)}
        for case, passes in rates.items():
            median = statistics.median(passes)
            gain = f" ({median / statistics.median(stock[case]):.2f}x)" if stock else ""
            row[case] = f"{median:,.0f}{gain}"
        rows.append(row | {"widest spread": f"{max(map(measure.spread, rates.values())):.0%}"})
    return tabulate(rows, "keys", "github", disable_numparse=True)


def main(argv: Sequence[str] | None = None) -> int:
    parser, names = script.parser(__doc__), list(vllm_models.MODELS)
    parser.add_argument("--model", nargs="+", choices=names, default=names, help="default: both")
    args = script.parse(parser, argv)
    if not metadata.entry_points(group="vllm.platform_plugins", name="segment_gemm"):
        parser.error("vLLM cannot find the plug-in until it is installed: pip install '.[vllm]'")
    try:
        about = script.about(torch.device("cuda", 0))
        about["versions"]["vllm"] = metadata.version("vllm")
    except metadata.PackageNotFoundError as missing:
        parser.error(f"{missing.name} is not installed: pip install '.[vllm]'")
    if torch.cuda.get_device_capability(0) != (9, 0):
        parser.error(f"the plug-in takes over only on a Hopper GPU, and this is {about['device']}")

    os.environ.update(VLLM_NO_USAGE_STATS="1", OMP_NUM_THREADS="1")  # the engines share the cores
    setups = [setup for setup in SETUPS if setup.model in args.model]
    results = run(setups)
    if args.json:
        engines = [asdict(setup) | {"tokens_per_s": rates} for setup, rates in results.items()]
        args.json.write_text(json.dumps(about | {"engines": engines}, indent=1) + "\n")
    print(table(results))
    for setup in setups:
        if setup not in results:
            print(f"FAILED: {setup}")
    return int(len(results) < len(setups))


if __name__ == "__main__":
    sys.exit(main())
