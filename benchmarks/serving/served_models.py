"""The models and adapters that are served. They are random, and need no download."""

import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from configs import LLAMA3_8B, QWEN3_30B, Config
from safetensors.torch import save_file
from torch import Tensor

Tensors = dict[str, Tensor]
FORMATS = ("bf16", "fp8", "int4")
ALPHA_OVER_RANK = 2
SPARE_ADAPTERS = 2  # beyond the tenants' own, to load while the server runs


class Model(NamedTuple):
    config: Config
    tenants: int  # each has an adapter, and the nth is asked for 1/n as often as the first
    slots: int  # vLLM's max_loras
    ranks: tuple[int, ...]  # dealt to the adapters in turn
    checked: bool = False  # it has real weights, and is checked. The others are timed.


_SMALL = {"num_hidden_layers": 2, "hidden_size": 1024, "vocab_size": 2048}
_SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 2}
_SMALL_LLAMA = LLAMA3_8B | _SMALL | {"intermediate_size": 8192}
_SMALL_QWEN = QWEN3_30B | _SMALL | {"moe_intermediate_size": 256, "num_experts": 16}
MODELS = {
    "llama3-8b": Model(LLAMA3_8B, 48, 32, (16, 8, 32, 16, 64, 16, 8, 32)),
    "qwen3-30b-a3b": Model(QWEN3_30B | {"num_hidden_layers": 24}, 10, 8, (16, 8, 8)),
    "small-llama": Model(_SMALL_LLAMA, 10, 4, (16, 5, 64, 8, 24), checked=True),
    "small-qwen3-moe": Model(_SMALL_QWEN, 7, 3, (16, 5, 32, 8), checked=True),
}


def projections(config: Config) -> Iterator[tuple[str, int, int]]:
    """The path, outputs and inputs of each linear layer that an adapter may change."""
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


def _matrices(seed: int) -> Callable[..., Tensor]:
    """A source of bf16 matrices, each of which multiplies a vector's size by about `gain`."""
    generator = torch.Generator().manual_seed(seed)

    def matrix(outputs: int, inputs: int, gain: float = 1.0) -> Tensor:
        bound = gain * (3 / inputs) ** 0.5
        return torch.empty(outputs, inputs).uniform_(-bound, bound, generator=generator).bfloat16()

    return matrix


def _weights(config: Config) -> Tensors:
    matrix, hidden, vocab = _matrices(0), config["hidden_size"], config["vocab_size"]

    def norm(size: int) -> Tensor:
        return 1 + matrix(size, 1, 0.1)[:, 0]

    weights = {path: matrix(n, k) for path, n, k in projections(config)}
    weights["model.embed_tokens"] = matrix(vocab, hidden, hidden**0.5)
    weights |= {"model.norm": norm(hidden), "lm_head": matrix(vocab, hidden, 2)}
    for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        weights |= {f"{layer}.{n}_layernorm": norm(hidden) for n in ("input", "post_attention")}
        if "num_experts" in config:
            weights |= {f"{layer}.self_attn.{n}_norm": norm(config["head_dim"]) for n in "qk"}
            weights[f"{layer}.mlp.gate"] = matrix(config["num_experts"], hidden, 2)
    return {f"{path}.weight": tensor for path, tensor in weights.items()}


def _quantization(config: Config, format: str) -> Config:
    """FP8 is in blocks for a model with experts, and else by channel. INT4 is in groups of 128."""
    kept = ["lm_head", *(f"model.layers.{i}.mlp.gate" for i in range(config["num_hidden_layers"]))]
    if format == "fp8" and "num_experts" in config:
        scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
        return scheme | {"weight_block_size": [128, 128], "modules_to_not_convert": kept}
    if format == "fp8":
        fp8, layout = {"num_bits": 8, "type": "float", "symmetric": True}, "float-quantized"
        group = {"weights": fp8 | {"strategy": "channel"}}
        group["input_activations"] = fp8 | {"strategy": "token", "dynamic": True}
    else:
        int4, layout = {"num_bits": 4, "type": "int", "symmetric": True}, "pack-quantized"
        group = {"weights": int4 | {"strategy": "group", "group_size": 128}}
    scheme = {"quant_method": "compressed-tensors", "format": layout, "ignore": kept}
    scheme["config_groups"] = {"group_0": group | {"targets": ["Linear"]}}
    return scheme | {"quantization_status": "compressed"}


class Checkpoint(NamedTuple):
    stored: Tensors
    meant: Tensors  # the plain weights that those stand for


def checkpoint(config: Config, format: str) -> Checkpoint:
    stored, is_fp8 = _weights(config), format == "fp8"
    meant, in_blocks = dict(stored), is_fp8 and "num_experts" in config
    for path, n, k in projections(config) if format != "bf16" else ():
        rows, columns = (128, 128) if in_blocks else (1, k if is_fp8 else 128)
        tiles = stored.pop(f"{path}.weight").float().view(n // rows, rows, k // columns, columns)
        scale = (tiles.abs().amax((1, 3), True) / (440 if is_fp8 else 7)).bfloat16()
        codes = (tiles / scale).to(torch.float8_e4m3fn) if is_fp8 else (tiles / scale).round()
        meant[f"{path}.weight"] = (codes.float() * scale).view(n, k)
        stored[f"{path}.weight_scale{'_inv' * in_blocks}"] = scale[:, 0, :, 0].contiguous()
        if is_fp8:
            stored[f"{path}.weight"] = codes.view(n, k)
        else:
            low, high = (codes + 8).byte().view(n, k // 2, 2).unbind(2)
            stored[f"{path}.weight_packed"] = (low | high << 4).view(torch.int32)
            stored[f"{path}.weight_shape"] = torch.tensor([n, k])
    return Checkpoint(stored, meant)


def write_checkpoint(folder: Path, config: Config, weights: Tensors | None) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if weights:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_model(folder: Path, model: Model, format: str) -> None:
    """A timed model has no weights on disk. Token 5 is the word `t5`, so a client can count."""
    config = model.config
    stored = checkpoint(config, format).stored if model.checked else None
    quantized = {} if format == "bf16" else {"quantization_config": _quantization(config, format)}
    write_checkpoint(folder, config | quantized, stored)
    vocab = {f"t{token}": token for token in range(config["vocab_size"])}
    parts = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}}
    parts["model"] = {"type": "WordLevel", "vocab": vocab, "unk_token": "t0"}
    template = "{% for message in messages %}{{ message['content'] }} {% endfor %}"
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer.json").write_text(json.dumps(parts))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_adapter(root: Path, model: Model, number: int) -> None:
    """A PEFT folder, `a{number}`. A timed model's are faint, so they leave its routing alone."""
    rank, source = model.ranks[number % len(model.ranks)], random.Random(number)
    noise, tensors = _matrices(number + 1)(2**21, 1), {}  # slices of this are quicker than draws
    sites = list(projections(model.config))
    if model.checked and number % 4 == 3:  # it must not inherit the rest from its slot's last user
        sites = [site for site in sites if "self_attn" in site[0]]
    for path, n, k in sites:
        factors = ("A", rank, k, 1), ("B", n, rank, 0.15 if model.checked else 1e-3)
        for factor, rows, columns, gain in factors:
            values = noise[source.randrange(2**20) :][: rows * columns].view(rows, columns)
            tensors[f"base_model.model.{path}.lora_{factor}.weight"] = values * (
                gain / columns**0.5
            )
    (folder := root / f"a{number}").mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": ALPHA_OVER_RANK * rank}
    settings["target_modules"] = sorted({path.rpartition(".")[2] for path, _, _ in sites})
    (folder / "adapter_config.json").write_text(json.dumps(settings))
