"""Serve an adapter, another at a lower strength, a mix of both and the base model, side by side.

    pip install . peft transformers
    python examples/mixed_adapters.py [MODEL] [--steps 16] [--backend inductor]

It trains two small adapters as lora_serving.py does, and serves them twice: in a decode loop that
is compiled as one graph over a static cache, and by continuous batching with a single slot.

MODEL is a chat model: a Hugging Face id or a folder. The default is a download of 269 MB. It runs
on the GPU if there is one, and otherwise on the CPU in a few minutes. The exit status is 1 unless
every answer is the greedy text of the model with those adapters merged into its weights, in fp32.
"""

import argparse
import inspect
import runpy
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor
from transformers import AutoTokenizer, ContinuousBatchingConfig, GenerationConfig, StaticCache

import segment_gemm as sg

serving = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("lora_serving.py"))))

ENTRIES = {
    "base": None,
    "name": "pirate",
    "strength": {"json": 0.8},
    "mix": {"pirate": 0.7, "json": 0.7},
}
NEW_TOKENS = 24


class Request(NamedTuple):
    question: str
    kind: str  # a key of ENTRIES


REQUESTS = [Request(question, kind) for question in serving.QUESTIONS for kind in ENTRIES]
Answers = dict[Request, list[int]]


def new_pool(model: Any, folder: Path, slots: int) -> Any:
    ranks = sum(rank for rank, _ in serving.STYLES.values())  # a mix needs room for all its parts
    pool = sg.lora.attach(model, slots=slots, max_rank=ranks)
    for name in serving.STYLES:
        pool.load(name, folder / name)
    return pool


def encode(tokenizer: Any, questions: Sequence[str]) -> Any:
    return serving.encode(tokenizer, [serving.prompt(tokenizer, each) for each in questions])


def until_end(tokens: list[int], end: int) -> list[int]:
    return tokens[: tokens.index(end)] if end in tokens else tokens


def cache_keyword(model: Any) -> str:
    """Transformers has renamed this argument, and a model ignores a keyword that it lacks."""
    renamed = "cache" in inspect.signature(type(model).forward).parameters
    return "cache" if renamed else "past_key_values"


@torch.no_grad()
def decode(model: Any, step: Any, cache: StaticCache, prompts: Tensor) -> Tensor:
    """Greedy tokens for prompts of one length. The prefill is eager, and `step` does the rest."""
    cache.reset()
    logits = model(prompts, logits_to_keep=1, **{cache_keyword(model): cache}).logits
    tokens = [logits.argmax(-1)]
    positions = torch.full_like(tokens[0], prompts.shape[1])
    for done in range(NEW_TOKENS - 1):
        tokens.append(step(tokens[-1], positions + done))
    return torch.cat(tokens, dim=1)


def serve_compiled(model: Any, tokenizer: Any, folder: Path, backend: str) -> Answers:
    """A batch for each question. The rows change adapters in between, and the graph stays."""
    pool = new_pool(model, folder, slots=3)
    prompts = [encode(tokenizer, [question]).input_ids for question in serving.QUESTIONS]
    longest = max(prompt.shape[1] for prompt in prompts)
    cache = StaticCache(model.config, max_cache_len=longest + NEW_TOKENS)
    with_cache = {cache_keyword(model): cache}

    @torch.compile(fullgraph=True, backend=backend)
    def step(tokens: Tensor, positions: Tensor) -> Tensor:
        return model(tokens, position_ids=positions, **with_cache).logits.argmax(-1)

    answers, kinds = {}, list(ENTRIES)
    for at, (question, prompt) in enumerate(zip(serving.QUESTIONS, prompts, strict=True)):
        stance = torch.compiler.set_stance("fail_on_recompile" if at else "default")
        with pool.use([ENTRIES[kind] for kind in kinds]), stance:
            tokens = decode(model, step, cache, prompt.repeat(len(kinds), 1).to(model.device))
        for kind, row in zip(kinds, tokens.tolist(), strict=True):
            answers[Request(question, kind)] = until_end(row, tokenizer.eos_token_id)
        kinds.reverse()
    pool.detach()
    return answers


def serve_continuously(model: Any, tokenizer: Any, folder: Path) -> Answers:
    """All the requests in one call. Those that need the slot take turns in it."""
    pool = new_pool(model, folder, slots=1)
    end = tokenizer.eos_token_id
    results = pool.generate_batch(
        [encode(tokenizer, [request.question]).input_ids[0].tolist() for request in REQUESTS],
        [ENTRIES[request.kind] for request in REQUESTS],
        generation_config=GenerationConfig(max_new_tokens=NEW_TOKENS, eos_token_id=end),
        continuous_batching_config=ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=256),
    )
    pool.detach()
    return {
        request: until_end(result.generated_tokens, end)
        for request, result in zip(REQUESTS, results.values(), strict=True)
    }


@torch.no_grad()
def serve_merged(source: str, tokenizer: Any, folder: Path) -> Answers:
    """One request at a time, with no pool: PEFT merges each adapter into a fresh base model."""
    answers, end = {}, tokenizer.eos_token_id
    for kind, entry in ENTRIES.items():
        model = serving.load_base(source)
        for name, strength in ({entry: 1.0} if isinstance(entry, str) else entry or {}).items():
            model = PeftModel.from_pretrained(model, folder / name)
            for layer in model.modules():
                if isinstance(layer, LoraLayer):
                    layer.scale_layer(strength)
            model = model.merge_and_unload()
        model.generation_config = GenerationConfig(eos_token_id=end, pad_token_id=end)
        for question in serving.QUESTIONS:
            batch = encode(tokenizer, [question]).to(model.device)
            row = model.generate(**batch, max_new_tokens=NEW_TOKENS)[0, batch.input_ids.shape[1] :]
            answers[Request(question, kind)] = until_end(row.tolist(), end)
    return answers


def run(source: str, steps: int, backend: str, folder: Path) -> bool:
    tokenizer = AutoTokenizer.from_pretrained(source, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if not tokenizer.chat_template:
        raise ValueError(f"{source} is not a chat model: its tokenizer has no chat template")
    for name in serving.STYLES:
        serving.train(serving.load_base(source), tokenizer, name, steps, folder / name)
    expected, model = serve_merged(source, tokenizer, folder), serving.load_base(source)
    served = {
        "compiled decode": serve_compiled(model, tokenizer, folder, backend),
        "generate_batch": serve_continuously(model, tokenizer, folder),
    }
    for request in REQUESTS:
        if request.kind == "base":
            print(f"\n{request.question}")
        print(f"  {ENTRIES[request.kind]!s:<29} {tokenizer.decode(expected[request])!r}")
        for way, answers in served.items():
            if answers[request] != expected[request]:
                print(f"  WRONG: {way} says {tokenizer.decode(answers[request])!r}")
    print()
    for way, answers in served.items():
        same = sum(answers[request] == expected[request] for request in REQUESTS)
        print(f"{way}: {same} of {len(REQUESTS)} answers equal the merged model's")
    return all(answers == expected for answers in served.values())


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=16, help="training steps for each adapter")
    parser.add_argument(
        "--backend",
        default="inductor",
        choices=["inductor", "aot_eager", "eager"],
        help="torch.compile's; on a CPU, inductor needs a C++ compiler",
    )
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, not {args.steps}")
    with tempfile.TemporaryDirectory() as folder:
        try:
            return 0 if run(args.model, args.steps, args.backend, Path(folder)) else 1
        except (OSError, ValueError) as problem:
            parser.error(str(problem))


if __name__ == "__main__":
    sys.exit(main())
