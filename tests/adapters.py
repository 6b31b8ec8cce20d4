"""Tiny random models, adapters that PEFT makes for them, and the oracle: one adapter at a time."""

import copy
import warnings

import peft
import torch
import transformers as tf
from support import DEVICE, GPU, H100
from torch import nn

import segment_gemm as sg
from segment_gemm.lora.pool.layers import fused
from segment_gemm.lora.pool.layers import linear as layers

VOCAB = 64
ATOL = 1e-3 if GPU else 2e-4
_IDS = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_DECODER = {**_IDS, **_ENCODER, "intermediate_size": 64, "initializer_range": 0.1}
_GROUPED = {**_DECODER, "num_key_value_heads": 1, "head_dim": 16}
_VISION = {**_ENCODER, "intermediate_size": 64, "image_size": 8, "patch_size": 4}
_BART = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 64))
}
_FAMILIES = {
    "llama": ("LlamaForCausalLM", {**_GROUPED, "attention_bias": True}),
    "llama_score": ("LlamaForSequenceClassification", _GROUPED),
    "gemma": ("Gemma3ForCausalLM", _GROUPED),
    "phi3": ("Phi3ForCausalLM", _DECODER),
    "gpt2": ("GPT2LMHeadModel", {**_IDS, "n_embd": 32, "n_layer": 2, "n_head": 2}),
    "opt": ("OPTForCausalLM", {**_IDS, **_ENCODER, "ffn_dim": 64, "init_std": 0.1}),
    "bert": ("BertForSequenceClassification", _DECODER),
    "roberta": ("RobertaForSequenceClassification", _DECODER),
    "bart": ("BartForConditionalGeneration", {**_IDS, **_BART, "d_model": 32, "init_std": 0.1}),
    "t5": (
        "T5ForConditionalGeneration",
        {**_IDS, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
        | {"decoder_start_token_id": 0},
    ),
    "llava": (
        "LlavaForConditionalGeneration",
        {"text_config": {"model_type": "llama", **_GROUPED}, "image_token_index": VOCAB - 1}
        | {"vision_config": {"model_type": "clip_vision_model", **_VISION}},
    ),
}


def build(family="llama", **options):
    name, settings = _FAMILIES[family]
    kind = getattr(tf, name)
    model = kind(kind.config_class(**copy.deepcopy(settings | options)))
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key.endswith("bias"):
                parameter.normal_(std=0.1)
    return model.to(DEVICE).eval()


class Toy(nn.Module):
    """A model that owes nothing to Transformers. `between` runs on the input after q_proj."""

    def __init__(self, between=None):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 32)
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(32, 32) for _ in range(3))
        self.lm_head = nn.Linear(32, VOCAB)
        self.between = between or (lambda x: x)
        self.to(DEVICE).eval()

    def forward(self, input_ids):
        x = self.embed(input_ids)
        q = self.q_proj(x)
        x = self.between(x)
        return self.lm_head(q.tanh() + self.k_proj(x) * self.v_proj(x).tanh())


def tuned(base, **options):
    """PEFT's model on a copy of `base`, with everything that it would train perturbed."""
    options = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj"], **options}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**options))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model.eval()


def save(model, folder, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.save_pretrained(folder, **{"save_embedding_layers": False, **options})
    return folder


def state(model):
    return peft.get_peft_model_state_dict(model, save_embedding_layers=False)


def load(pool, name, model, **options):
    pool.load(name, state(model), config=model.peft_config["default"], **options)


def serving(base, adapters, **options):
    """A copy of `base`, and its pool with `adapters` loaded."""
    model = copy.deepcopy(base)
    pool = sg.lora.attach(model, **{"slots": 4, "max_rank": 16, **options})
    for name, adapter in adapters.items():
        load(pool, name, adapter)
    return model, pool


def fuse_on_cpu(monkeypatch):
    """The pool's side alone: the call itself then takes torch's GEMM."""

    class OnHopper:
        facts = staticmethod(lambda device: H100)
        invariant = property(lambda self: sg.is_batch_invariant())

    for module in () if GPU else (fused, layers):
        monkeypatch.setattr(module, "devices", OnHopper())


def tokens(rows, length=5):
    return torch.randint(3, VOCAB - 1, (rows, length), device=DEVICE)


@torch.no_grad()
def logits(model, ids, **inputs):
    output = model(input_ids=ids, **inputs)
    return getattr(output, "logits", output)


def assert_served(got, base, oracles, ids, **inputs):
    """Row i is that of oracles[i], which the base model's is not; for None, the base's bits."""
    plain = logits(base, ids, **inputs)
    for row, oracle in enumerate(oracles):
        if oracle is None:
            assert torch.equal(got[row], plain[row])
        else:
            want = logits(oracle, ids, **inputs)[row]
            assert (want - plain[row]).abs().max() > 5 * ATOL, "the adapter does too little"
            torch.testing.assert_close(got[row], want, atol=ATOL, rtol=0)
