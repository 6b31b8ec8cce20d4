"""The models and adapters that `vllm_engine.py` serves. They are random, and need no download."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from configs import LLAMA3_8B, QWEN3_30B, Config
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.hooks import RemovableHandle

RANK = 16
MODELS = {"Llama-3-8B": LLAMA3_8B, "Qwen3-30B-A3B": QWEN3_30B | {"num_hidden_layers": 24}}

SHARED_FROM = 2**24  # elements; smaller weights are not worth sharing
DENSE_RING, EXPERT_RING = 4, 2  # layers, which hold many times the size of L2 in either case


def share_weights() -> RemovableHandle:
    """Makes the layers built from now on reuse a ring of weights, so that engines fit one GPU."""
    built: dict[tuple[torch.Size, torch.dtype], list[Tensor]] = defaultdict(list)

    def share(module: nn.Module, name: str, weight: nn.Parameter) -> None:
        if weight.is_meta or weight.numel() < SHARED_FROM:
            return
        earlier = built[weight.shape, weight.dtype]
        ring = EXPERT_RING if weight.ndim == 3 else DENSE_RING
        if len(earlier) >= ring:
            weight.data = earlier[-ring]
        earlier.append(weight.data)

    return register_module_parameter_registration_hook(share)


def cache_bytes(config: Config, tokens: int) -> int:
    """Of the keys and the values, in bf16."""
    heads = config["num_hidden_layers"] * config["num_key_value_heads"]
    return tokens * heads * config["head_dim"] * 2 * 2


def projections(config: Config) -> Iterator[tuple[str, int, int]]:
    """The path, outputs and inputs of each linear layer that an adapter changes."""
    hidden = config["hidden_size"]
    q, kv = (config["head_dim"] * config[f"num_{n}_heads"] for n in ("attention", "key_value"))
    mlps = [f"mlp.experts.{e}" for e in range(config.get("num_experts", 0))] or ["mlp"]
    inner = config.get("moe_intermediate_size", config["intermediate_size"])
    for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        for name, width in (("q", q), ("k", kv), ("v", kv)):
            yield f"{layer}.self_attn.{name}_proj", width, hidden
        yield f"{layer}.self_attn.o_proj", hidden, q
        for mlp in mlps:
            yield f"{layer}.{mlp}.gate_proj", inner, hidden
            yield f"{layer}.{mlp}.up_proj", inner, hidden
            yield f"{layer}.{mlp}.down_proj", hidden, inner


def write_model(folder: Path, config: Config) -> Path:
    """The configuration alone: vLLM's dummy loader draws the weights."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_adapter(folder: Path, config: Config) -> Path:
    """A PEFT folder that covers every projection, the experts' included."""
    generator, tensors, targets = torch.Generator().manual_seed(1), {}, set()

    def matrix(outputs: int, inputs: int, gain: float) -> Tensor:
        bound = gain * (3 / inputs) ** 0.5  # multiplies a vector's size by about `gain`
        return torch.empty(outputs, inputs).uniform_(-bound, bound, generator=generator).bfloat16()

    for path, outputs, inputs in projections(config):
        tensors[f"base_model.model.{path}.lora_A.weight"] = matrix(RANK, inputs, 1.0)
        tensors[f"base_model.model.{path}.lora_B.weight"] = matrix(outputs, RANK, 0.15)
        targets.add(path.rpartition(".")[2])
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK}
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    text = json.dumps(settings | {"target_modules": sorted(targets)})
    (folder / "adapter_config.json").write_text(text)
    return folder
