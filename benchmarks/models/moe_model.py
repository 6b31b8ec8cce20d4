"""A mixture-of-experts model in Transformers, and the cost of LoRA on one of its expert layers.

    pip install . transformers
    python benchmarks/models/moe_model.py [--json FILE]
    python benchmarks/models/moe_model.py --tiny --layers 2     # a dry run that needs no GPU

The model is Qwen3-30B-A3B's configuration with random bf16 weights, 1.2 GB a layer. Prefill and
decode run eagerly on each back end, and decode also under a CUDA graph. One expert layer runs with
random routing under a graph, alone and with eight rank-16 adapters on both projections.

Every result is checked before it is timed. The exit status is 1 if a check fails.
"""

import copy
import functools
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # for what the benchmarks share

import configs
import script
import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import segment_gemm as sg
from segment_gemm.bench import measure

OURS, DEFAULT = "segment_gemm", "grouped_mm"
ADAPTERS, RANK = 8, 16
CONTEXT, TIMED_CALLS = 128, 7
LOGITS_TOLERANCE = 0.05  # of a row's norm; rounding to bf16 grows through the layers
LAYER_TOLERANCE = 2 * measure.TOLERANCE  # the merged weights and their result are bf16 too

Call = Callable[[], Tensor]


class Figures:
    """Prints and saves each one as it comes."""

    def __init__(self, path: Path | None) -> None:
        self.path, self.start = path, time.perf_counter()
        self.values: dict[str, Any] = {"checks": {}}

    def add(self, label: str, value: Any, unit: str = "") -> None:
        self.values[label] = value
        self._show(label, f"{value:.3f} {unit}" if unit else str(value))

    def check(self, label: str, got: Tensor, want: Tensor, limit: float) -> None:
        error = measure.worst_row_error(got, want.float())
        self.values["checks"][label] = {"error": error, "limit": limit, "passed": error < limit}
        self._show(label, f"{error:.2g} in the worst row: {'ok' if error < limit else 'WRONG'}")

    def _show(self, label: str, text: str) -> None:
        print(f"[{time.perf_counter() - self.start:5.1f} s] {label:<46} {text}", flush=True)
        if self.path:
            self.path.write_text(json.dumps(self.values, indent=1) + "\n")


def build_model(tiny: bool, layers: int, device: torch.device) -> Any:
    sizes = (configs.TINY_QWEN3 if tiny else configs.QWEN3_30B) | {"num_hidden_layers": layers}
    spread = sizes["hidden_size"] ** -0.5
    config = transformers.AutoConfig.for_model(**sizes, initializer_range=spread)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation=OURS
        )
    # With small embeddings, attention makes all tokens alike and they pick the same few experts.
    model.get_input_embeddings().weight.normal_()
    return model.eval()


def prefill(model: Any, length: int) -> Call:
    ids = torch.randint(model.config.vocab_size, (1, length), device=model.device)
    return lambda: model(ids, logits_to_keep=16).logits[0]


def decode(model: Any, rows: int, context: int = CONTEXT) -> Call:
    """The same step every time, after `context` tokens."""
    ids = torch.randint(model.config.vocab_size, (rows, context + 1), device=model.device)
    prompt = transformers.DynamicCache(config=model.config)
    model.set_experts_implementation(OURS)  # batched_mm would copy an expert for every pair
    # The cache goes by position, since Transformers has renamed its keyword.
    model(ids[:, :-1], None, None, prompt, logits_to_keep=1)
    last = ids[:, -1:].contiguous()
    positions = torch.full_like(last, context)
    mask = torch.zeros(rows, 1, 1, context + 1, dtype=model.dtype, device=model.device)

    def step() -> Tensor:
        cache = copy.copy(prompt)
        cache.layers = [copy.copy(layer) for layer in prompt.layers]
        return model(last, mask, positions, cache).logits[:, 0]

    return step


def check_logits(model: Any, label: str, call: Call, names: list[str], figures: Figures) -> None:
    """Holds the routing to that of the default back end: rounding alone flips near ties."""
    routing: dict[nn.Module, Any] = {}
    hooks = [
        layer.mlp.gate.register_forward_hook(lambda gate, _, out: routing.setdefault(gate, out))
        for layer in model.model.layers
    ]
    model.set_experts_implementation(DEFAULT)
    want = call()
    for name in names:
        if name != DEFAULT:
            model.set_experts_implementation(name)
            figures.check(f"{label}: {name} against {DEFAULT}", call(), want, LOGITS_TOLERANCE)
    for hook in hooks:
        hook.remove()


def eager_ms(call: Call) -> float:
    """The median, waiting for each result as a server does."""
    samples = []
    for _ in range(TIMED_CALLS):
        start = time.perf_counter()
        call()[0, 0].item()
        samples.append(1000 * (time.perf_counter() - start))
    return statistics.median(samples)


def compare(
    model: Any, label: str, call: Call, peers: list[str], graphs: bool, figures: Figures
) -> None:
    check_logits(model, label, call, [OURS, *peers], figures)
    timers: dict[str, Callable[[], float]] = {label: lambda: eager_ms(call)}
    if graphs:
        timers[f"{label} graph"] = lambda: measure.call_us([call], model.device) / 1000
    for title, timer in timers.items():
        times = {}
        for name in (OURS, *peers):
            model.set_experts_implementation(name)
            times[name] = timer()
            figures.add(f"{title}: {name}", times[name], "ms")
        for name in peers:
            figures.add(f"{title}: {name} / {OURS}", times[name] / times[OURS], "times as long")


class ExpertLayer(nn.Module):
    """The experts, fed a batch of rows with its routing."""

    def __init__(self, experts: nn.Module) -> None:
        super().__init__()
        self.experts = experts

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return self.experts(x.flatten(0, 1), ids.flatten(0, 1), weights.flatten(0, 1))


def random_adapter(experts: Any) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Its tensors as PEFT saves them, and the layer's weights with it merged in."""
    saved, merged = {}, {}
    for name, key in (("gate_up_proj", "experts.base_layer"), ("down_proj", "experts")):
        weight = getattr(experts, name)
        count, outputs, inputs = weight.shape
        a = weight.new_empty(count, RANK, inputs).normal_(std=inputs**-0.5)
        b = weight.new_empty(count, outputs, RANK).normal_(std=0.5 * RANK**-0.5)
        saved[f"{key}.lora_A.weight"] = a.flatten(0, 1)
        saved[f"{key}.lora_B.weight"] = b.permute(1, 2, 0).flatten(1)
        merged[f"experts.{name}"] = torch.baddbmm(weight, b, a)
    return saved, merged


def time_adapters(model: Any, token_counts: Sequence[int], figures: Figures) -> None:
    config, device = model.config, model.device
    layer = ExpertLayer(model.model.layers[0].mlp.experts)
    batches = {}
    for tokens in token_counts:
        shape = (ADAPTERS, tokens // ADAPTERS)
        scores = torch.rand(*shape, config.num_experts, device=device)
        weights, ids = scores.topk(config.num_experts_per_tok)
        x = torch.randn(*shape, config.hidden_size, dtype=model.dtype, device=device)
        batches[tokens] = x, ids, weights.softmax(2).to(model.dtype)

    adapters = {}
    wanted: dict[int, list[Tensor]] = {tokens: [] for tokens in batches}
    model.set_experts_implementation(DEFAULT)
    for row in range(ADAPTERS):
        adapters[f"tenant{row}"], merged = random_adapter(layer.experts)
        for tokens, batch in batches.items():
            inputs = tuple(tensor[row : row + 1] for tensor in batch)
            wanted[tokens].append(torch.func.functional_call(layer, merged, inputs))

    model.set_experts_implementation(OURS)
    calls = {tokens: functools.partial(layer, *batch) for tokens, batch in batches.items()}
    plain = {tokens: measure.call_us([call], device) for tokens, call in calls.items()}
    pool = sg.lora.attach(layer, slots=ADAPTERS, max_rank=RANK, targets="experts")
    settings = {"r": RANK, "lora_alpha": RANK, "target_parameters": ["gate_up_proj", "down_proj"]}
    for name, saved in adapters.items():
        pool.load(name, saved, config=settings)
    with pool.use(list(adapters)):
        for tokens, call in calls.items():
            label, want = f"layer at {tokens} tokens", torch.cat(wanted[tokens])
            figures.check(f"{label}: pool against merged", call(), want, LAYER_TOLERANCE)
            adapted = measure.call_us([call], device)
            figures.add(f"{label}: no adapters", plain[tokens], "us")
            figures.add(f"{label}: {ADAPTERS} adapters", adapted, "us")
            figures.add(f"{label}: added", 100 * (adapted / plain[tokens] - 1), "%")
    pool.detach()


def main(argv: Sequence[str] | None = None) -> int:
    parser = script.parser(__doc__, "narrow layers and few tokens")
    parser.add_argument("--layers", type=int, default=8, choices=range(1, 49), metavar="1..48")
    args = script.parse(parser, argv)
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    figures = Figures(args.json)
    for name, value in script.about(device, transformers).items():
        figures.add(name, value)
    figures.add("model", f"{'tiny' if args.tiny else 'Qwen3-30B-A3B'}, {args.layers} layers")

    sg.register_transformers()
    torch.manual_seed(0)
    # cuDNN's attention takes longer to build its plans than all the timed calls take to run.
    attention = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with torch.no_grad(), measure.side_stream(device), sdpa_kernel(attention):
        model = build_model(args.tiny, args.layers, device)
        length = 64 if args.tiny else 2048
        compare(model, f"prefill {length}", prefill(model, length), [DEFAULT], False, figures)
        time_adapters(model, (64, 256 if args.tiny else 4096), figures)
        for rows in (1, 16):
            peers = [DEFAULT, "batched_mm"]
            compare(model, f"decode {rows}", decode(model, rows), peers, on_gpu, figures)
    return int(not all(check["passed"] for check in figures.values["checks"].values()))


if __name__ == "__main__":
    sys.exit(main())
