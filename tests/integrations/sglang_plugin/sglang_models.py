"""Tiny checkpoints and PEFT adapters on disk, and what Transformers makes of them in fp32."""

import json

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

HIDDEN, VOCAB, EXPERTS = 128, 128, 4
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": HIDDEN,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": VOCAB,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "attention_bias": True,
    "tie_word_embeddings": False,
    "dtype": "float32",
}
QWEN = LLAMA | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "moe_intermediate_size": 256,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "attention_bias": False,
}
RANKS = {"r24": 24, "r5": 5, "r8": 8, "r16": 16, "q and down": 3}
ALPHA = 12  # so that each rank has a scale of its own
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
FORMATS = {
    "fp8 blocks": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
    "fp8 tensors": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "fp8 channels": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "ignore": ["lm_head", "re:.*mlp.gate$"],
        "config_groups": {
            "all": {
                "targets": ["Linear"],
                "weights": _FP8 | {"strategy": "channel", "dynamic": False},
                "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
            }
        },
    },
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
}


def quantized(weight, config):
    """A layer's stored tensors, and the matrix that they stand for."""
    method, (n, k) = config["quantization_config"]["quant_method"], weight.shape
    if method == "awq":  # every code in a word is the same, so their order does not matter
        codes, scales = torch.randint(8, (k, n // 8)), torch.full((k // 128, n), 2.0**-5)
        zeros = torch.full((k // 128, n // 8), 0x44444444, dtype=torch.int32)
        tensors = {"qweight": (codes * 0x11111111).int(), "qzeros": zeros, "scales": scales.half()}
        return tensors, (codes.repeat_interleave(8, 1).T - 4) * 2.0**-5
    blocks = "weight_block_size" in config["quantization_config"]
    rows, columns = (128, 128) if blocks else (n, k) if method == "fp8" else (1, k)
    scales = (1 + 3 * torch.rand(n // rows, k // columns)) / 400
    each = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    values = (weight / each).to(torch.float8_e4m3fn)
    name = "weight_scale_inv" if blocks else "weight_scale"
    scales = scales.squeeze() if method == "fp8" and not blocks else scales
    return {"weight": values, name: scales}, values.float() * each


def randn(*shape):
    return torch.randn(shape) * shape[-1] ** -0.5


def silu_gate(gate, up):
    return torch.nn.functional.silu(gate) * up


def projections(config):
    """Each linear layer's outputs and inputs, by its path."""
    q, kv = (config["head_dim"] * config[f"num_{n}_heads"] for n in ("attention", "key_value"))
    mlps = [f"mlp.experts.{e}" for e in range(config.get("num_experts", 0))] or ["mlp"]
    inner, sizes = config["intermediate_size"], {}
    for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        for name, width in (("q", q), ("k", kv), ("v", kv)):
            sizes[f"{layer}.self_attn.{name}_proj"] = width, HIDDEN
        sizes[f"{layer}.self_attn.o_proj"] = HIDDEN, q
        for mlp in mlps:
            sizes |= {f"{layer}.{mlp}.{name}_proj": (inner, HIDDEN) for name in ("gate", "up")}
            sizes[f"{layer}.{mlp}.down_proj"] = HIDDEN, inner
    return sizes


class Files:
    """`targets` are what the adapters change; the one named "q and down" changes at most those.

    `settings` go into each adapter's config.
    """

    def __init__(self, folder, config, targets=("_proj",), settings=None):
        torch.manual_seed(0)
        self.folder, self.config, self.deltas = folder, config, {None: {}}
        sizes = projections(config)
        self.weights = {f"{path}.weight": randn(*size) for path, size in sizes.items()}
        for path, (outputs, _) in sizes.items():
            if config["attention_bias"] and "self_attn" in path:
                self.weights[f"{path}.bias"] = torch.randn(outputs) / 4
        norms = {"model.norm": HIDDEN}
        for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
            norms |= {f"{layer}.{n}_layernorm": HIDDEN for n in ("input", "post_attention")}
            if "num_experts" in config:
                norms |= {f"{layer}.self_attn.{n}_norm": config["head_dim"] for n in "qk"}
                self.weights[f"{layer}.mlp.gate.weight"] = randn(EXPERTS, HIDDEN)
        self.weights |= {f"{path}.weight": torch.ones(size) for path, size in norms.items()}
        self.weights["model.embed_tokens.weight"] = torch.randn(VOCAB, HIDDEN)
        self.weights["lm_head.weight"], sizes["lm_head"] = randn(VOCAB, HIDDEN), (VOCAB, HIDDEN)
        folder.mkdir(parents=True)
        stored = dict(self.weights)
        for path in sizes if "quantization_config" in config else ():
            if path != "lm_head":
                weight = stored.pop(f"{path}.weight")
                tensors, self.weights[f"{path}.weight"] = quantized(weight, config)
                stored |= {f"{path}.{name}": tensor for name, tensor in tensors.items()}
        save_file(stored, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config))
        for name, rank in RANKS.items():
            paths = [path for path in sizes if path.endswith(targets)]
            if name == "q and down":
                paths = [path for path in paths if path.endswith(("q_proj", "v_proj", "down_proj"))]
            self.write_adapter(name, rank, {path: sizes[path] for path in paths}, **settings or {})

    def write_adapter(self, name, r, sizes, **settings):
        """Returns its tensors and its config."""

        def own(pattern, usual):
            return next((v for end, v in settings.get(pattern, {}).items() if end in path), usual)

        factors, self.deltas[name] = {}, {}
        for path, (outputs, inputs) in sizes.items():
            rank, alpha = own("rank_pattern", r), own("alpha_pattern", ALPHA)
            a, b = randn(rank, inputs), randn(outputs, rank) / 4
            factors[f"base_model.model.{path}.lora_A.weight"] = a
            factors[f"base_model.model.{path}.lora_B.weight"] = b
            scale = alpha / (rank**0.5 if settings.get("use_rslora") else rank)
            self.deltas[name][f"{path}.weight"] = scale * b @ a
        (self.folder / name).mkdir()
        save_file(factors, self.folder / name / "adapter_model.safetensors")
        targets = sorted({path.split(".")[-1] for path in sizes})
        config = {"peft_type": "LORA", "r": r, "lora_alpha": ALPHA, "target_modules": targets}
        (self.folder / name / "adapter_config.json").write_text(json.dumps(config | settings))
        return factors, config | settings

    def merged(self, adapter):
        deltas = self.deltas[adapter]
        return {key: weight + deltas.get(key, 0) for key, weight in self.weights.items()}

    def mlp(self, x, adapters, gate=silu_gate, factor=1, on_input=False):
        """The first layer's, with experts t and t + 1 for row t."""
        merged, y = {name: self.merged(name) for name in set(adapters)}, torch.zeros_like(x)
        for t, adapter in enumerate(adapters):
            routes = {f"mlp.experts.{(t + j) % EXPERTS}": w for j, w in enumerate((0.7, 0.3))}
            for path, weight in (routes if "num_experts" in self.config else {"mlp": 1}).items():
                early, late = (weight, 1) if on_input else (1, weight)
                w1, w3, w2 = (
                    merged[adapter][f"model.layers.0.{path}.{name}_proj.weight"]
                    for name in ("gate", "up", "down")
                )
                y[t] += factor * late * w2 @ gate(early * w1 @ x[t], early * w3 @ x[t])
        return y

    def last_logits(self, tokens, adapter):
        """After each of the last two tokens."""
        merged = self.merged(adapter)
        for path in [key.split(".0.up_proj")[0] for key in merged if "experts.0.up_proj" in key]:
            gate, up, down = (
                torch.stack([merged.pop(f"{path}.{e}.{n}_proj.weight") for e in range(EXPERTS)])
                for n in ("gate", "up", "down")
            )
            merged |= {f"{path}.gate_up_proj": torch.cat([gate, up], 1), f"{path}.down_proj": down}
        if not hasattr(self, "model"):
            self.model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**self.config))
        self.model.eval().load_state_dict(merged)
        return self.model(torch.tensor([tokens])).logits[0, -2:]
