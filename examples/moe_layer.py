"""Run a Transformers MoE model on our experts, then load one of its layers on its own.

    pip install . transformers
    python examples/moe_layer.py

The model is a small Qwen3-MoE with random weights, so nothing is downloaded. It runs on the GPU if
there is one. The exit status is 1 unless both results equal those of Transformers' eager code.
"""

import sys
import tempfile
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen3MoeConfig, Qwen3MoeForCausalLM

import segment_gemm as sg

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CONFIG = Qwen3MoeConfig(
    vocab_size=256,
    hidden_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    moe_intermediate_size=64,
    num_experts=16,
    num_experts_per_tok=4,
    norm_topk_prob=True,
)


def load(folder: str, experts: str) -> Any:
    model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation=experts
    )
    return model.to(DEVICE)


def agrees(what: str, ours: Tensor, eager: Tensor) -> bool:
    error = float((ours - eager).abs().max() / eager.abs().max())
    print(f"{what}: {list(ours.shape)}, largest difference {error:.1e} of the largest value")
    return error < 1e-4


@torch.no_grad()
def main() -> int:
    torch.manual_seed(0)
    sg.register_transformers()
    with tempfile.TemporaryDirectory() as folder:
        Qwen3MoeForCausalLM(CONFIG).save_pretrained(folder)
        eager, model = load(folder, "eager"), load(folder, "segment_gemm")
        layer = sg.moe.MoE.from_pretrained(folder, layer=1, device=DEVICE)

        tokens = torch.randint(CONFIG.vocab_size, (2, 24), device=DEVICE)
        whole = agrees("the model's logits", model(tokens).logits, eager(tokens).logits)
        x = torch.randn(2, 24, CONFIG.hidden_size, device=DEVICE)
        alone = agrees("layer 1 as sg.moe.MoE", layer(x), eager.model.layers[1].mlp(x))
    return 0 if whole and alone else 1


if __name__ == "__main__":
    sys.exit(main())
