"""What the docs' snippets take for granted: tiny models, their adapters, and some inputs."""

import copy
import os
from functools import cached_property
from types import SimpleNamespace

import adapters
import moe_models
import peft
import safetensors.torch
import torch
import transformers
from support import DEVICE

import segment_gemm as sg

CHECKPOINT = "checkpoints/my-moe"
SLOTS, EXPERTS, RANK, HIDDEN, INNER, TOKENS = 2, 8, 4, 32, 24, 6


def write_files(folder):
    """The folders that the snippets name. Returns the model that the adapters are for."""
    base = adapters.build()
    for name in ("sql", "chat"):
        adapters.save(adapters.tuned(base), folder / "adapters" / name)
    experts = moe_models.build(num_hidden_layers=4, num_experts=EXPERTS)
    experts.save_pretrained(folder / CHECKPOINT)
    return base


def _factor(*sizes):
    return torch.randn(SLOTS, EXPERTS, *sizes, device=DEVICE)


class StandIns:
    """An attribute for each name. One snippet gets one instance, and builds only what it uses."""

    os, peft, safetensors, sg, torch, transformers = os, peft, safetensors, sg, torch, transformers
    AutoModelForCausalLM = transformers.AutoModelForCausalLM

    folder = name = path = CHECKPOINT
    prompts = ("select", "hello", "hi", "which")
    tokenizer = SimpleNamespace(encode=lambda text: [ord(c) % 32 + 3 for c in text], decode=str)

    def __init__(self, base):
        self._base = base
        self.x = torch.randn(TOKENS, HIDDEN, device=DEVICE)
        self.input_ids = adapters.tokens(2, 4)
        self.one_prompt = {"input_ids": adapters.tokens(1), "max_new_tokens": 2}
        self.two_prompts = {"input_ids": adapters.tokens(2), "max_new_tokens": 2}
        self.inputs = {"input_ids": adapters.tokens(3), "max_new_tokens": 2}

        self.token_slots = torch.arange(TOKENS, device=DEVICE) % SLOTS
        self.ranks = torch.full((SLOTS,), RANK, device=DEVICE)
        self.scales = torch.ones(SLOTS, device=DEVICE)
        self.w13_a = self.gate_a = self.up_a = _factor(RANK, HIDDEN)
        self.w13_b, self.gate_b = _factor(2 * INNER, RANK), _factor(INNER, RANK)
        self.up_b = self.gate_b
        self.w2_a = self.down_a = _factor(RANK, INNER)
        self.w2_b = self.down_b = _factor(HIDDEN, RANK)

    @cached_property
    def model(self):
        return copy.deepcopy(self._base)

    @cached_property
    def pool(self):
        return sg.lora.attach(self.model)

    @cached_property
    def trained(self):
        return adapters.tuned(self._base)

    @property
    def state_dict(self):
        return adapters.state(self.trained)

    @property
    def lora_config(self):
        return self.trained.peft_config["default"]

    @cached_property
    def layer(self):
        return sg.moe.MoE.from_pretrained(CHECKPOINT, 3, device=DEVICE)


def packed_batch():
    position_ids = torch.tensor([[0, 1, 2, 3, 4, 5, 0, 1]], device=DEVICE)
    return {"input_ids": adapters.tokens(1, 8), "position_ids": position_ids}


def small_cache():
    """Left to itself, Transformers sizes the cache by the machine's free memory."""

    def config(**options):
        made = transformers.GenerationConfig(**options)
        sizes = {"num_blocks": 16, "max_batch_tokens": 64}
        made.continuous_batching_config = transformers.ContinuousBatchingConfig(**sizes)
        return made

    return {"GenerationConfig": config}


def one_rank_of_experts():
    return {"layer": SimpleNamespace(experts=range(4, 8), intermediate=range(12, 24))}


def megatron_layers():
    return {"model": adapters.build("phi3"), "rank": 0, "world": 1, "inner": 64}
