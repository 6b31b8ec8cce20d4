"""Whole-model decoding with another LoRA adapter on each of eight rows.

    pip install . peft transformers
    python benchmarks/models/lora_decode.py [--json FILE]
    python benchmarks/models/lora_decode.py --tiny --layers 2     # a dry run that needs no GPU

The model is Llama-3-8B's configuration with random bf16 weights (16 GB), and the adapters have
rank 16 on every linear layer but the head. The base model, PEFT's `adapter_names` and the pool run
the same greedy step on the same weights, from the same static cache. On a GPU, the base model and
the pool also run under a CUDA graph, which PEFT's host-side indexing rules out.

Every contender's logits are checked before it is timed. The exit status is 1 if a check fails.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # for what the benchmarks share

import configs
import peft
import script
import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import segment_gemm as sg
from segment_gemm.bench import measure

NAMES = [f"tenant{row}" for row in range(8)]
RANK = 16
CONTEXT, CACHE_LENGTH = 128, 192
CHECKED_STEPS, PEFT_STEPS, TIMED_STEPS = 2, 5, 20
PLAN_TOKENS, PLAN_SLOTS = 256, 64
# Rounding to bf16 grows through the layers of a random model, so the pool's distance from PEFT is
# held to a share of the distance that the adapters put between PEFT and the base model.
SHARE_OF_EFFECT = 0.2
# cuDNN's attention is left out: building its plans takes longer than all the timed steps.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Step = Callable[[], object]
Adapter = tuple[dict[str, Any], dict[str, Tensor]]


class Decoder:
    """Greedy decoding whose whole state is on the device, so that a step can be captured."""

    def __init__(self, model: Any) -> None:
        self.model, self.device = model, model.device
        rows, vocabulary = len(NAMES), model.config.vocab_size
        text = torch.randint(vocabulary, (rows, CONTEXT + CHECKED_STEPS), device=self.device)
        self.checked_tokens = text[:, CONTEXT:].split(1, dim=1)
        self.tokens = torch.zeros((rows, 1), dtype=torch.int64, device=self.device)
        self.positions = torch.zeros_like(self.tokens)
        self.columns = torch.arange(CACHE_LENGTH, device=self.device)
        self.logits = torch.zeros((rows, vocabulary), dtype=model.dtype, device=self.device)
        self.cache: Any = transformers.StaticCache(model.config, max_cache_len=CACHE_LENGTH)
        # The cache goes by position, since Transformers has renamed its keyword.
        model(text[:, :CONTEXT], None, None, self.cache, logits_to_keep=1)

    def step(self) -> None:
        seen = self.columns <= self.positions
        mask = torch.zeros_like(seen, dtype=self.logits.dtype).masked_fill_(~seen, -torch.inf)
        output = self.model(self.tokens, mask[:, None, None], self.positions, self.cache)
        self.logits.copy_(output.logits[:, 0])
        self.tokens.copy_(self.logits.argmax(1, keepdim=True))
        self.positions.add_(1)

    def captured_step(self) -> Step:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            self.step()
        return graph.replay

    def first_logits(self, step: Step) -> Tensor:
        """Go back to the end of the prompt and decode fixed tokens: [steps * rows, vocabulary]."""
        self.positions.fill_(CONTEXT)
        for layer in self.cache.layers:
            layer.cumulative_length.fill_(CONTEXT)
        logits = []
        for tokens in self.checked_tokens:
            self.tokens.copy_(tokens)
            step()
            logits.append(self.logits.to(torch.float32, copy=True))
        return torch.cat(logits)

    def step_ms(self, step: Step, count: int) -> float:
        """The median, waiting after each step for its tokens as a server does."""
        samples = []
        self.tokens.tolist()
        for _ in range(count):
            start = time.perf_counter()
            step()
            self.tokens.tolist()
            samples.append(1000 * (time.perf_counter() - start))
        return statistics.median(samples)


class Report:
    """Prints and saves each figure as it comes, so that an interrupted run keeps what it has."""

    def __init__(self, path: Path | None, setup: dict[str, Any]) -> None:
        self.path, self.start = path, time.perf_counter()
        self.results: dict[str, Any] = {"setup": setup, "checks": {}, "speeds": {}}
        self.say("setup", ", ".join(f"{key} {value}" for key, value in setup.items()))

    def say(self, label: str, text: str) -> None:
        print(f"[{time.perf_counter() - self.start:5.1f} s] {label:<26} {text}", flush=True)
        if self.path:
            self.path.write_text(json.dumps(self.results, indent=1) + "\n")

    def check(self, label: str, error: float, limit: float) -> None:
        passed = error < limit
        self.results["checks"][label] = {"error": error, "limit": limit, "passed": passed}
        verdict = "ok" if passed else "WRONG"
        self.say(label, f"{error:.2g} in the worst row of logits, limit {limit:.2g}: {verdict}")

    def speed(self, label: str, step_ms: float) -> None:
        rate = 1000 * len(NAMES) / step_ms
        self.results["speeds"][label] = {"step_ms": step_ms, "tokens_per_s": rate}
        self.say(label, f"{rate:.1f} tokens/s, {step_ms:.2f} ms a step")

    def figure(self, label: str, value: float, meaning: str) -> None:
        self.results[label] = value
        self.say(label, f"{value:.2f} {meaning}")

    def ratio(self, ours: str, theirs: str) -> None:
        speeds = self.results["speeds"]
        if ours in speeds:
            ratio = speeds[theirs]["step_ms"] / speeds[ours]["step_ms"]
            self.figure(f"{ours} / {theirs}", ratio, "times the tokens a second")


def build_model(tiny: bool, layers: int, device: torch.device) -> Any:
    sizes = (configs.TINY_LLAMA if tiny else configs.LLAMA3_8B) | {"num_hidden_layers": layers}
    spread = sizes["hidden_size"] ** -0.5
    config = transformers.AutoConfig.for_model(**sizes, initializer_range=spread)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def time_eager_and_graph(name: str, decoder: Decoder, logits: Tensor, report: Report) -> None:
    """Call after the eager steps that gave `logits`: they compile what a graph then captures."""
    report.speed(f"{name} eager", decoder.step_ms(decoder.step, TIMED_STEPS))
    if decoder.device.type == "cuda":
        replay = decoder.captured_step()
        error = measure.worst_row_error(decoder.first_logits(replay), logits)
        report.check(f"{name} graph against eager", error, measure.TOLERANCE)
        report.speed(f"{name} graph", decoder.step_ms(replay, TIMED_STEPS))


def run_peft(decoder: Decoder, report: Report) -> tuple[Tensor, dict[str, Adapter]]:
    """Time PEFT with random bf16 adapters and take it off again; return its logits and them."""

    def config() -> peft.LoraConfig:
        return peft.LoraConfig(
            r=RANK, lora_alpha=RANK, target_modules=targets, init_lora_weights=False
        )

    targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    with decoder.device:
        model: Any = peft.get_peft_model(
            decoder.model, config(), NAMES[0], autocast_adapter_dtype=False
        )
        for name in NAMES[1:]:
            model.add_adapter(name, config(), autocast_adapter_dtype=False)
    model.eval()
    # `generate(adapter_names=...)` sets these hooks once; `forward` would set them at every step.
    with model._enable_peft_forward_hooks(adapter_names=NAMES):
        logits = decoder.first_logits(decoder.step)
        report.speed("peft eager", decoder.step_ms(decoder.step, PEFT_STEPS))
    # The keys that PEFT saves. Its `get_peft_model_state_dict` takes seconds for so many layers.
    weights = dict(model.named_parameters())
    adapters = {
        name: (
            model.peft_config[name].to_dict(),
            {key.replace(f".{name}.", "."): weights[key] for key in weights if f".{name}." in key},
        )
        for name in NAMES
    }
    model.unload()
    return logits, adapters


def plan_us(device: torch.device) -> float:
    token_slots = torch.randint(PLAN_SLOTS, (PLAN_TOKENS,), device=device)
    plan = sg.lora.plan(token_slots, PLAN_SLOTS)
    return measure.call_us([lambda: sg.lora.plan(token_slots, PLAN_SLOTS, out=plan)], device)


def run(model: Any, report: Report) -> None:
    decoder = Decoder(model)
    base_logits = decoder.first_logits(decoder.step)
    time_eager_and_graph("base", decoder, base_logits, report)
    peft_logits, adapters = run_peft(decoder, report)

    pool = sg.lora.attach(model, slots=len(NAMES), max_rank=RANK)
    for name, (config, weights) in adapters.items():
        pool.load(name, weights, config=config)
    with pool.use(NAMES):
        logits = decoder.first_logits(decoder.step)
        effect = ((base_logits - peft_logits).norm(dim=1) / peft_logits.norm(dim=1)).min().item()
        report.figure("adapters' effect", effect, "between base and PEFT, in the closest row")
        error = measure.worst_row_error(logits, peft_logits)
        report.check("pool against peft", error, SHARE_OF_EFFECT * effect)
        time_eager_and_graph("pool", decoder, logits, report)
    report.ratio("pool eager", "peft eager")
    report.ratio("pool eager", "base eager")
    report.ratio("pool graph", "base graph")


def main(argv: Sequence[str] | None = None) -> int:
    parser = script.parser(__doc__, "make the layers 128 wide")
    parser.add_argument("--layers", type=int, default=32, help="default: 32")
    args = script.parse(parser, argv)
    on_gpu = torch.cuda.is_available()
    if args.layers < 1:
        parser.error(f"--layers must be at least 1, not {args.layers}")
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    setup = {
        **script.about(device, transformers, peft),
        "model": "tiny" if args.tiny else "Llama-3-8B",
        "layers": args.layers,
        "adapters": len(NAMES),
        "rank": RANK,
        "context": CONTEXT,
    }
    report = Report(args.json, setup)
    torch.manual_seed(0)
    with torch.no_grad(), measure.side_stream(device), sdpa_kernel(ATTENTION):
        report.figure("plan", plan_us(device), f"us for {PLAN_TOKENS} tokens, {PLAN_SLOTS} slots")
        run(build_model(args.tiny, args.layers, device), report)
    return 0 if all(check["passed"] for check in report.results["checks"].values()) else 1


if __name__ == "__main__":
    sys.exit(main())
