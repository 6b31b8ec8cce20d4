"""Tiny random Transformers models with experts."""

import copy

import torch
import transformers as tf
from adapters import VOCAB
from support import DEVICE

import segment_gemm as sg

_COMMON = {
    "vocab_size": VOCAB,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
}
_SIGMOID = {"n_routed_experts": 4, "moe_intermediate_size": 24, "n_group": 2, "topk_group": 1}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 24, "head_dim": 16},
    "olmoe": {"num_experts": 4},
    "deepseek_v3": _SIGMOID
    | {"first_k_dense_replace": 0, "kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 16}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16},
    "nemotron_h": _SIGMOID
    | {"layers_block_type": ["attention", "moe", "moe"], "num_hidden_layers": None, "head_dim": 16}
    | {"moe_shared_expert_intermediate_size": 24},
}


def build(family="qwen3_moe", **options):
    """A model whose experts run on Transformers' own loop."""
    settings = {k: v for k, v in (_COMMON | FAMILIES[family] | options).items() if v is not None}
    config = tf.AutoConfig.for_model(family, eos_token_id=None, **copy.deepcopy(settings))
    model = tf.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key.endswith("bias") or ".experts." in key or key.endswith("gate.weight"):
                parameter.normal_(std=0.2)
    return model.to(DEVICE).eval()


def on_ours(base):
    sg.register_transformers()
    model = copy.deepcopy(base)
    model.set_experts_implementation("segment_gemm")
    return model
