"""The models that these scripts time, each as its config.json."""

from typing import Any

Config = dict[str, Any]

LLAMA3_8B: Config = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 5e5,
    "rms_norm_eps": 1e-5,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
QWEN3_30B = LLAMA3_8B | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_key_value_heads": 4,
    "vocab_size": 151936,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
}
GPT_OSS_20B: Config = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "num_hidden_layers": 24,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "vocab_size": 201088,
    "dtype": "bfloat16",
}

# For dry runs.
_TINY = {"head_dim": 4, "vocab_size": 512}
TINY_LLAMA = LLAMA3_8B | _TINY | {"hidden_size": 128, "intermediate_size": 448}
TINY_QWEN3 = QWEN3_30B | _TINY | {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 16}
TINY_GPT_OSS = GPT_OSS_20B | _TINY | {"hidden_size": 64, "intermediate_size": 32}
TINY_GPT_OSS |= {"num_hidden_layers": 2, "num_local_experts": 4, "num_attention_heads": 8}
