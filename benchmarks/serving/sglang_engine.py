"""Times decode and prefill in SGLang's `Engine`: stock and with the plug-in, with and without LoRA.

    pip install '.[sglang]'
    python benchmarks/serving/sglang_engine.py FOLDER [NAME ...] [--together]

Each NAME is one engine, and leaves NAME.json and NAME.log in FOLDER. It is MODEL-KIND[.lora]:

    MODEL   llama3-8b and qwen3-30b-a3b are timed; small-llama and small-qwen3-moe are checked
    KIND    stock or ours

The exit status is 1 if an engine fails, or a check's error is too large.
"""

import argparse
import contextlib
import json
import multiprocessing
import re
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

sys.path.append(str(Path(__file__).parents[1]))  # for what the benchmarks share

import answers
import script
import served_models
import sglang_worker
import torch
from chats import Figures
from served_models import MODELS, Model
from tabulate import tabulate

TIMED_ADAPTERS = {"llama3-8b": 16, "qwen3-30b-a3b": 8}  # of rank 16, each in a slot of its own
DEFAULT = [
    "llama3-8b-stock",
    "llama3-8b-stock.lora",
    "llama3-8b-ours.lora",
    "small-llama-ours.lora",
]


class Setup(NamedTuple):
    model_name: str
    kind: str
    lora: bool

    @classmethod
    def parse(cls, name: str) -> "Setup":
        if not (found := re.fullmatch(rf"({'|'.join(MODELS)})-(stock|ours)(\.lora)?", name)):
            raise ValueError(f"{name} should be ({'|'.join(MODELS)})-(stock|ours)[.lora]")
        return cls(found[1], found[2], bool(found[3]))

    @property
    def model(self) -> Model:
        own = MODELS[self.model_name]
        count = TIMED_ADAPTERS.get(self.model_name, 0)
        return own if own.checked else own._replace(tenants=count, slots=count, ranks=(16,))

    def __str__(self) -> str:
        return f"{self.model_name}-{self.kind}" + ".lora" * self.lora


def engine_options(setup: Setup, folder: Path, moe_runner: str | None = None) -> dict[str, Any]:
    """SGLang's defaults, but for sizes that let several engines share a card and start quickly."""
    model = setup.model
    prefill_graphs = [512] if model.checked else [512, 4096, 8192]  # longer prompts run eagerly
    options = {
        "model_path": str(folder),
        "load_format": "auto" if model.checked else "dummy",
        "host": "127.0.0.1",
        "nccl_port": 1,  # never bound; a search for a free one would listen on every interface
        "log_level": "info",
        "random_seed": 0,
        "skip_tokenizer_init": True,
        "grammar_backend": "none",
        "disable_radix_cache": True,
        "sleep_on_idle": True,
        "context_length": 1024,
        "max_running_requests": 128,
        "max_total_tokens": 28672,
        "mem_fraction_static": 0.95,  # with a given number of tokens, it is only checked
        "cuda_graph_config": {"decode": {"bs": [1, 8, 32, 128]}, "prefill": {"bs": prefill_graphs}},
    }
    if setup.lora:
        options["lora_paths"] = {f"a{n}": str(folder / f"a{n}") for n in range(model.tenants)}
        options |= {"lora_backend": "triton_v2", "max_lora_rank": max(model.ranks)}
        options["max_device_loras"] = model.slots + 1  # requests with no adapter take one
        if moe_runner and "num_experts" in model.config:
            options["moe_runner_backend"] = moe_runner
    return options


def write_files(setups: Sequence[Setup], root: Path, format: str) -> None:
    for name, model in {setup.model_name: setup.model for setup in setups}.items():
        served_models.write_model(root / name, model, format)
    for name, model in {setup.model_name: setup.model for setup in setups if setup.lora}.items():
        for number in range(model.tenants):
            served_models.write_adapter(root / name, model, number)


class Run:
    """One engine, in a process of its own."""

    def __init__(self, setup: Setup, root: Path, args: argparse.Namespace) -> None:
        self.setup, self.folder, self.args = setup, root / setup.model_name, args
        self.log, self.result = args.folder / f"{setup}.log", Figures(together=args.together)
        environment = {"SEGMENT_GEMM_SGLANG": str(int(setup.kind == "ours")), "HF_HUB_OFFLINE": "1"}
        environment |= {"SGLANG_HOST_IP": "127.0.0.1", "OMP_NUM_THREADS": "1"}
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        environment["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{root}/{setup}.store"
        spawn = multiprocessing.get_context("spawn")
        self.process = ProcessPoolExecutor(1, spawn, sglang_worker.enter, (self.log, environment))

    def call(self, method: str) -> Any:
        return self.process.submit(sglang_worker.call, method).result()

    def attempt(self, work: Callable[[], None]) -> None:
        """If one engine fails, the others go on."""
        try:
            if "error" not in self.result:
                work()
        except Exception as error:
            self.result["error"] = f"{error!r}; its log is {self.log.name}"

    def prepare(self) -> None:
        model, options = (
            self.setup.model,
            engine_options(self.setup, self.folder, self.args.moe_runner),
        )
        start = sglang_worker.start, options, model.config["vocab_size"], self.args.together
        self.process.submit(*start).result()
        if self.setup.kind == "ours":
            said = self.log.read_text(errors="replace")
            if not (taken := re.search(r"segment_gemm took over: \d.*", said)):
                raise RuntimeError("the plug-in took over nothing")
            self.result["log"] = taken[0]
        if not model.checked:
            self.call("warm_up")

    def measure(self) -> None:
        if not (model := self.setup.model).checked:
            self.result["tokens_per_s"] = self.call("rates")
            return
        self.result["check"] = found = answers.errors(
            model, self.args.format, self.folder, self.call("answers")
        )
        most = answers.tolerance(self.setup.model_name, self.args.format)
        if not (worst := found["error"]["worst_request"]) <= most:
            raise RuntimeError(f"a request's mean error is {worst}, and should be at most {most}")

    def stop(self) -> None:
        with contextlib.suppress(RuntimeError):  # its process may have died
            self.call("shutdown")
        self.process.shutdown()


def run_all(setups: Sequence[Setup], args: argparse.Namespace) -> dict[Setup, Figures]:
    about = script.about(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    about["versions"]["sglang"] = metadata.version("sglang")
    results = {}
    with tempfile.TemporaryDirectory() as root:
        write_files(setups, Path(root), args.format)
        for group in [setups] if args.together else [[setup] for setup in setups]:
            with contextlib.ExitStack() as stack:
                runs = [Run(setup, Path(root), args) for setup in group]
                for run in runs:
                    stack.callback(run.stop)
                with ThreadPoolExecutor(len(runs)) as threads:
                    threads.map(lambda run: run.attempt(run.prepare), runs)
                for run in runs:
                    run.attempt(run.measure)
                    results[run.setup] = about | run.result
                    (args.folder / f"{run.setup}.json").write_text(
                        json.dumps(results[run.setup]) + "\n"
                    )
    return results


def table(results: dict[Setup, Figures]) -> str:
    """Median tokens a second, and for ours the gain over stock with the same adapters."""
    medians = {
        setup: {case: statistics.median(rates) for case, rates in result["tokens_per_s"].items()}
        for setup, result in results.items()
        if "tokens_per_s" in result
    }
    rows = []
    for setup, rates in medians.items():
        stock = medians.get(setup._replace(kind="stock")) if setup.kind == "ours" else None
        rows.append({"tokens a second": str(setup)})
        for case, rate in rates.items():
            rows[-1][case] = f"{rate:,.0f}" + (f" ({rate / stock[case]:.2f}x)" if stock else "")
    return tabulate(rows, "keys", "github", disable_numparse=True)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=DEFAULT, help=f"default: {' '.join(DEFAULT)}")
    about = "start all engines at once on one GPU, with shared weights, and time them in turn"
    parser.add_argument("--together", action="store_true", help=about)
    about = "SGLang's runner for experts with adapters; lora_triton needs no CuTe DSL"
    parser.add_argument("--moe-runner", help=about)
    about = "of the checked models' weights; the timed models are always in bf16"
    parser.add_argument("--format", choices=("bf16", "fp8"), default="bf16", help=about)
    args = parser.parse_intermixed_args(argv)
    try:
        setups = [*dict.fromkeys(map(Setup.parse, args.names))]
        if args.format != "bf16" and not all(setup.model.checked for setup in setups):
            raise ValueError(f"--format {args.format} is only for the small- models")
        metadata.version("sglang")
        args.folder.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError, metadata.PackageNotFoundError) as error:
        parser.error(str(error))
    results = run_all(setups, args)
    print(table(results))
    for setup, result in results.items():
        if "check" in result:
            print(f"{setup}: {result['check']}")
        if "error" in result:
            print(f"FAILED: {setup}: {result['error']}")
    return int(any("error" in result for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
