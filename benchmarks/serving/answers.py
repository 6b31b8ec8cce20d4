"""Whether a server gives each request its own adapter, judged by Transformers in fp32."""

import asyncio
import json
import random
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import served_models
import torch
from chats import Figures, inside_figures
from safetensors.torch import load_file

# The largest mean error of one request's log-probabilities. In FP8 the rows are quantised too.
TOLERANCES = {"bf16": 0.03, "int4": 0.03, "fp8": 0.09}
# That alone, with all else in fp32, gives this model's worst request 0.08 to 0.094.
WIDER_TOLERANCES = {("small-llama", "fp8"): 0.11}


def tolerance(model_name: str, format: str) -> float:
    return WIDER_TOLERANCES.get((model_name, format), TOLERANCES[format])


class Answer(NamedTuple):
    adapter: str | None  # its folder
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]


async def collect(server: Any) -> tuple[list[Answer], Figures]:
    """Tenants share three long prefixes, so the cache must tell their blocks apart, and have too
    few slots. Meanwhile one adapter is rolled out, and another is replaced under its own name."""
    source, vocab = random.Random(0), range(server.model.config["vocab_size"])
    prefixes = [source.choices(vocab, k=length) for length in (40, 100, 330)]
    nobody = server.model.tenants  # this number asks for the base model
    answers, failures, replaced = [], Counter[str](), {}

    async def ask(tenant: int, prompt: list[int], count: int) -> None:
        name = "base" if tenant == nobody else server.names[tenant]
        adapter = None if tenant == nobody else replaced.get(name, name)
        body = {"model": name, "prompt": prompt, "max_tokens": count, "temperature": 0}
        body |= {"logprobs": 0, "return_tokens_as_token_ids": True, "ignore_eos": True}
        try:
            reply = json.loads(await server.post("/v1/completions", **body))
        except Exception as error:  # it counts as a failed request, whatever the cause
            failures[repr(error)[:80]] += 1
            return
        scores = reply["choices"][0]["logprobs"]
        tokens = [int(token.rpartition(":")[2]) for token in scores["tokens"]]
        answers.append(Answer(adapter, prompt, tokens, scores["token_logprobs"]))

    async def wave(size: int, tenants: Sequence[int]) -> None:
        requests = []
        for _ in range(size):
            prompt = source.choice(prefixes) + source.choices(vocab, k=source.randint(1, 200))
            requests.append(ask(source.choice(tenants), prompt, source.randint(8, 24)))
        await asyncio.gather(*requests)

    await server.probe("start")
    await wave(64, everyone := range(nobody + 1))
    await asyncio.gather(wave(48, everyone), server.update(0, nobody))
    replaced["a1"] = f"a{nobody + 1}"
    await server.load("a1", replaced["a1"], load_inplace=True)
    for size, tenants in (4, [1]), (4, [nobody]), (1, [2]), (48, everyone):
        await wave(size, tenants)
    figures = {"requests": len(answers), "failed": dict(failures)}
    figures |= inside_figures(await server.probe("stop"))
    return answers, figures | {"cached_tokens": await server.cached_tokens()}


def merged_model(
    model: served_models.Model, weights: served_models.Tensors, adapter: Path | None
) -> Any:
    from transformers import AutoModelForCausalLM

    merged = {key: tensor.to(torch.float32, copy=True) for key, tensor in weights.items()}
    factors = load_file(adapter / "adapter_model.safetensors") if adapter else {}
    for key in (key for key in factors if ".lora_A." in key):
        delta = factors[key.replace("lora_A", "lora_B")].float() @ factors[key].float()
        name = key.removeprefix("base_model.model.").replace(".lora_A", "")
        merged[name] += served_models.ALPHA_OVER_RANK * delta
    with tempfile.TemporaryDirectory() as scratch:  # its loader stacks the experts
        folder = served_models.write_checkpoint(Path(scratch), model.config, merged)
        loaded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return loaded.to("cuda" if torch.cuda.is_available() else "cpu")


@torch.no_grad()
def logprobs(reference: Any, prompt: list[int], tokens: list[int]) -> torch.Tensor:
    ids = torch.tensor(prompt + tokens, device=reference.device)
    logits = reference(ids[None, :-1]).logits[0, -len(tokens) :]
    return logits.log_softmax(-1).gather(1, ids[-len(tokens) :, None])[:, 0].cpu()


def errors(
    model: served_models.Model, format: str, adapters: Path, answers: list[Answer]
) -> Figures:
    """Against each answer's own adapter, and for scale, against no adapter."""
    weights = served_models.checkpoint(model.config, format).meant
    gaps: dict[str, list[torch.Tensor]] = {"error": [], "error_if_adapters_were_ignored": []}
    for name in {None, *(answer.adapter for answer in answers)}:
        reference = merged_model(model, weights, adapters / name if name else None)
        for answer in (each for each in answers if name in (None, each.adapter)):
            wanted = logprobs(reference, answer.prompt, answer.tokens)
            kind = "error" if name == answer.adapter else "error_if_adapters_were_ignored"
            gaps[kind].append((wanted - torch.tensor(answer.logprobs)).abs())
    return {kind: _summary(each) for kind, each in gaps.items() if each}


def _summary(gaps: list[torch.Tensor]) -> dict[str, float]:
    every, means = torch.cat(gaps), torch.stack([each.mean() for each in gaps])  # these keep a NaN
    found = {"mean": every.mean(), "max": every.max()}
    found |= {"best_request": means.min(), "worst_request": means.max()}
    return {name: round(float(value), 4) for name, value in found.items()}
