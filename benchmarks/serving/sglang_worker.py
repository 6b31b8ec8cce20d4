"""What runs in the process that holds one SGLang `Engine`, and in its scheduler's process."""

import os
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from answers import Answer

DECODE_PROMPT, DECODE_STEPS, PREFILL_PROMPT = 128, 64, 512  # tokens
DECODE_BATCHES, PREFILL_BATCHES, PASSES = (1, 32, 128), (1, 16), 3
CHECKED_PROMPTS = (700, 1, 130, 17, 512, 64, 3, 300, 129, 33, 8)

Adapters = Sequence[str | None]  # dealt to the requests in turn


class Client:
    def __init__(self, engine: Any, vocab: int, adapters: Adapters) -> None:
        self.engine, self.vocab, self.adapters = engine, vocab, adapters

    def prompts(self, lengths: Sequence[int]) -> list[list[int]]:
        source = random.Random(0)
        return [source.choices(range(self.vocab), k=length) for length in lengths]

    def generate(
        self, prompts: list[list[int]], counts: list[int], adapters: Adapters, **options: Any
    ) -> list[dict[str, Any]]:
        """Each request's `meta_info`."""
        greedy = [{"temperature": 0, "max_new_tokens": n, "ignore_eos": True} for n in counts]
        options["lora_path"] = _dealt(adapters, len(prompts)) if any(adapters) else None
        outputs = self.engine.generate(input_ids=prompts, sampling_params=greedy, **options)
        facts = [output["meta_info"] for output in outputs]
        if [each["completion_tokens"] for each in facts] != counts:
            raise RuntimeError("a request got fewer tokens than it asked for")
        if any(each.get("num_retractions") for each in facts):
            raise RuntimeError("a request was retracted, since the KV cache was full")
        return facts

    def seconds(self, batch: int, length: int, tokens: int) -> float:
        prompts, began = self.prompts([length] * batch), time.perf_counter()
        self.generate(prompts, [tokens] * batch, self.adapters)
        return time.perf_counter() - began

    def decode(self, batch: int) -> float:
        """From the time that more tokens add to a whole call, with the host's work included."""
        short, long = (self.seconds(batch, DECODE_PROMPT, 4 + n) for n in (0, DECODE_STEPS))
        return batch * DECODE_STEPS / (long - short)

    def prefill(self, batch: int) -> float:
        times = [self.seconds(batch, PREFILL_PROMPT, 1) for _ in range(5 if batch == 1 else 1)]
        return batch * PREFILL_PROMPT / statistics.median(times)

    def warm_up(self) -> None:
        for batch in DECODE_BATCHES:
            self.seconds(batch, DECODE_PROMPT, 3)
        for batch in PREFILL_BATCHES:
            self.seconds(batch, PREFILL_PROMPT, 1)

    def rates(self) -> dict[str, list[float]]:
        """Tokens a second in each pass."""
        cases = {f"decode {n}": partial(self.decode, n) for n in DECODE_BATCHES}
        cases |= {f"prefill {n}": partial(self.prefill, n) for n in PREFILL_BATCHES}
        passes = [{name: round(rate(), 1) for name, rate in cases.items()} for _ in range(PASSES)]
        return {name: [each[name] for each in passes] for name in cases}

    def answers(self) -> list[Answer]:
        """Requests end one by one, so graphs are padded. Adapters outnumber the slots."""
        names, found = self.adapters, []
        rounds = (CHECKED_PROMPTS, [*names, None]), ((5, 40, 9), [None]), ((20,), names[-1:])
        for lengths, used in (*rounds, ((90, 7, 200), names[:3])):
            prompts, counts = self.prompts(lengths), [8 + n for n in range(len(lengths))]
            facts = self.generate(prompts, counts, used, return_logprob=True)
            for adapter, prompt, each in zip(_dealt(used, len(facts)), prompts, facts, strict=True):
                logprobs, tokens, _ = zip(*each["output_token_logprobs"], strict=True)
                found.append(Answer(adapter, prompt, list(tokens), list(logprobs)))
        return found

    def shutdown(self) -> None:
        self.engine.shutdown()


def _dealt(adapters: Adapters, requests: int) -> list[str | None]:
    return [adapters[n % len(adapters)] for n in range(requests)]


_clients: list[Client] = []  # this process's one, once it has started


def enter(log: Path, environment: dict[str, str]) -> None:
    """The engine's processes inherit the log and the environment."""
    os.environ.update(environment)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


def start(options: dict[str, Any], vocab: int, shares_memory: bool) -> None:
    from sglang.srt.entrypoints.engine import Engine

    if options.get("load_format") == "dummy":
        Engine.run_scheduler_process_func = staticmethod(partial(_dummy_scheduler, shares_memory))
    _clients.append(Client(Engine(**options), vocab, list(options.get("lora_paths") or [None])))


def call(method: str) -> Any:
    """Of the `Client`, if its engine started."""
    return getattr(_clients[-1], method)() if _clients else None


def _dummy_scheduler(shares_memory: bool, *args: Any, **kwargs: Any) -> None:
    """SGLang's scheduler, on random weights that route evenly, and with adapters from files."""
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.lora import lora
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.model_loader import loader

    earlier: dict[Any, list[torch.Tensor]] = defaultdict(list)

    def share(module: Any, name: str, weight: Any) -> None:
        """Layers reuse the weights of the first few, which are many times the size of L2."""
        if weight is not None and weight.ndim > 1 and weight.numel() > 2**22:
            same, ring = earlier[type(module), name, weight.shape], 4 if weight.ndim == 2 else 2
            weight.data = same[-ring] if len(same) >= ring else weight.data
            same.append(weight.data)

    def fill(model: Any, *_: Any, **__: Any) -> None:
        """The embedding outweighs the layers, so adapters leave the routing alone."""
        for name, weight in model.named_parameters():
            if weight.ndim == 1:
                weight.data.fill_(1)
            else:
                bound = 100 if "embed_tokens" in name else (3 / weight.shape[-1]) ** 0.5
                weight.data.uniform_(-bound, bound)

    class AdapterLoader(loader.DefaultModelLoader):
        def __init__(self, _: Any) -> None:
            super().__init__(LoadConfig())  # given "dummy", it refuses to read an adapter's file

    if shares_memory:
        torch.nn.modules.module.register_module_parameter_registration_hook(share)
    loader.initialize_dummy_weights, lora.DefaultModelLoader = fill, AdapterLoader
    run_scheduler_process(*args, **kwargs)
