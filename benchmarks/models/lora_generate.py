"""Transformers' own `generate` under a pool, beside the same call on the base model.

    python benchmarks/models/lora_generate.py [--json FILE]
    python benchmarks/models/lora_generate.py --tiny --layers 2     # a dry run that needs no GPU

The model, the adapters and the batch are those of `lora_decode.py`. A time is the median of whole
calls, prefill included. With a static cache on a GPU, Transformers compiles the decode step and
replays it as a CUDA graph. The script also times the replacement of an adapter from tensors on the
device. The exit status is 1 if a check fails.
"""

import copy
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # for what the benchmarks share

import script
import torch
import transformers
from lora_decode import ATTENTION, CONTEXT, NAMES, RANK, SHARE_OF_EFFECT, Report, build_model
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

import segment_gemm as sg
from segment_gemm.bench import measure

NEW_TOKENS, REPEATS = {"dynamic": 24, "static": 64}, 3
CONFIG = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}


def random_adapter(model: Any) -> dict[str, Tensor]:
    tensors = {}
    for path, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, nn.Linear):
            outputs, inputs = layer.weight.shape
            a, b = layer.weight.new_empty(RANK, inputs), layer.weight.new_empty(outputs, RANK)
            tensors[f"{path}.lora_A.weight"] = a.normal_(std=inputs**-0.5)
            tensors[f"{path}.lora_B.weight"] = b.normal_(std=0.3 * RANK**-0.5)
    return tensors


def seconds(call: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - start


class Contenders:
    """The base model, and a copy that shares its weights and has a pool."""

    def __init__(self, base: Any) -> None:
        served = copy.deepcopy(base, {id(weight): weight for weight in base.parameters()})
        self.models, self.device = {"base": base, "pool": served}, base.device
        self.pool = sg.lora.attach(served, slots=len(NAMES), max_rank=RANK)
        for name in NAMES:
            self.pool.load(name, random_adapter(base), config=CONFIG)
        self.ids = torch.randint(base.config.vocab_size, (len(NAMES), CONTEXT), device=self.device)

    def generate(self, who: str, cache: str, **options: Any) -> Any:
        count = NEW_TOKENS[cache]
        options |= {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
        options |= {"attention_mask": torch.ones_like(self.ids), "pad_token_id": 0}
        with self.pool.use(NAMES):
            return self.models[who].generate(self.ids, cache_implementation=cache, **options)

    def check(self, report: Report) -> None:
        """The first decode step under each cache, against a plain forward on the same tokens."""
        for cache in NEW_TOKENS:
            self.generate("base", cache), self.generate("base", cache), self.generate("pool", cache)
            output = self.generate("pool", cache, output_logits=True, return_dict_in_generate=True)
            with self.pool.use(NAMES):
                base, want = (
                    model(output.sequences[:, : CONTEXT + 1], logits_to_keep=1).logits[:, 0].float()
                    for model in self.models.values()
                )
            effect = ((base - want).norm(dim=1) / want.norm(dim=1)).min().item()
            error = measure.worst_row_error(output.logits[1], want)
            report.check(f"pool, {cache} cache", error, SHARE_OF_EFFECT * effect)

    def time(self, report: Report) -> None:
        for cache, count in NEW_TOKENS.items():
            calls = {who: partial(self.generate, who, cache) for who in self.models}
            turns = [[seconds(one, self.device) for one in calls.values()] for _ in range(REPEATS)]
            for who, samples in zip(calls, zip(*turns, strict=True), strict=True):
                report.speed(f"{who} {cache}", 1000 * statistics.median(samples) / count)
            report.ratio(f"pool {cache}", f"base {cache}")
        tensors = random_adapter(self.models["base"])
        replace = partial(self.pool.load, NAMES[0], tensors, config=CONFIG, replace=True)
        samples = [1000 * seconds(replace, self.device) for _ in range(2 * REPEATS + 1)]
        report.figure("replace", statistics.median(samples), "ms for one adapter")


def main(argv: Sequence[str] | None = None) -> int:
    parser = script.parser(__doc__, "make the layers 128 wide")
    parser.add_argument("--layers", type=int, default=32, help="default: 32")
    args = script.parse(parser, argv)
    if args.layers < 1:
        parser.error(f"--layers must be at least 1, not {args.layers}")
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    setup = {"model": "tiny" if args.tiny else "Llama-3-8B", "layers": args.layers}
    report = Report(args.json, script.about(device, transformers) | setup)
    torch.manual_seed(0)
    with torch.no_grad(), sdpa_kernel(ATTENTION):
        contenders = Contenders(build_model(args.tiny, args.layers, device))
        contenders.check(report)
        contenders.time(report)
    return 0 if all(check["passed"] for check in report.results["checks"].values()) else 1


if __name__ == "__main__":
    sys.exit(main())
