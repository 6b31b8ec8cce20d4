"""Adapters that PEFT wrote are served as PEFT would, or refused with the reason."""

import copy
import dataclasses
import json
import re
from contextlib import contextmanager

import pytest
import torch
import transformers as tf
from adapters import Toy, assert_served, build, load, logits, save, serving, state, tokens, tuned
from safetensors.torch import load_file, save_file
from support import DEVICE
from torch import nn

import segment_gemm as sg
from segment_gemm.lora.peft import files

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"
ALL = {"target_modules": "all-linear"}


def check(base, oracle, source, **options):
    model, pool = serving(base, {}, targets="all")
    pool.load("it", source, **options)
    ids = tokens(3)
    inputs = {"decoder_input_ids": tokens(3, 4)} if base.config.is_encoder_decoder else {}
    with pool.use(["it", None, "it"]):
        got = logits(model, ids, **inputs)
    assert_served(got, base, [oracle, None, oracle], ids, **inputs)


SERVED = {
    "all_linear": ("llama", {**ALL, "r": 5, "lora_alpha": 3}),
    "one_layer": ("llama", {"layers_to_transform": [1]}),
    "patterns": (
        "llama",
        {"rank_pattern": {"v_proj": 7}, "alpha_pattern": {r"0\..*q_proj": 30, "_proj": 1}},
    ),
    "dora": ("llama", {**ALL, "use_dora": True}),
    "lora_bias": ("llama", {"lora_bias": True}),
    "bias_all": ("llama", {"bias": "all"}),
    "dora_and_bias": ("llama", {"use_dora": True, "bias": "lora_only"}),
    "gaussian": ("llama", {"init_lora_weights": "gaussian"}),
    "embedding_and_head": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "saved_head": ("llama", {"modules_to_save": ["lm_head"]}),
    "saved_tied_head": ("gemma", {"modules_to_save": ["lm_head"]}),
    "scaled_tied_embedding": ("gemma", {"target_modules": ["embed_tokens"]}),
    "packed": ("phi3", ALL),
    "conv1d": ("gpt2", {**ALL, "use_dora": True}),
    "flattened_tokens": ("opt", ALL),
    "t5": ("t5", ALL),
    "bart": ("bart", ALL),
    "score": ("llama_score", {"task_type": "SEQ_CLS"}),
    "classifier": ("bert", {"target_modules": ["query", "dense"], "task_type": "SEQ_CLS"}),
    "two_layer_classifier": ("roberta", {"target_modules": ["value"], "task_type": "SEQ_CLS"}),
}


@pytest.mark.parametrize("case", SERVED)
def test_a_saved_adapter_gives_pefts_logits(case, tmp_path):
    family, options = SERVED[case]
    oracle = tuned(base := build(family), **options)
    check(base, oracle, save(oracle, tmp_path, save_embedding_layers="embedding" in case))


def test_rslora_of_rank_16_and_alpha_32_scales_by_8():
    model = nn.Sequential(nn.Linear(32, 32, bias=False)).to(DEVICE)
    model[0].weight.data.zero_()
    pool = sg.lora.attach(model, max_rank=16)
    weights = {"0.lora_A.weight": torch.eye(16, 32), "0.lora_B.weight": torch.eye(32, 16)}
    for name, rslora in (("rs", True), ("plain", False)):
        pool.load(name, weights, config={"r": 16, "lora_alpha": 32, "use_rslora": rslora})
    with pool.use(["rs", "plain"]):
        assert model(torch.ones(2, 32, device=DEVICE))[:, 0].tolist() == [8, 2]


@pytest.mark.parametrize(
    "spell",
    [
        lambda key: key.removeprefix("base_model.model."),
        lambda key: key.replace("model.model.", "model."),
        lambda key: re.sub(r"(lora_[AB]|vector)", r"\1.default", key),
        lambda key: key.replace("vector", "vector.default.weight"),
    ],
)
def test_older_key_spellings(spell):
    oracle = tuned(base := build(), use_dora=True)
    weights = {spell(key): value for key, value in state(oracle).items()}
    check(base, oracle, weights, config=oracle.peft_config["default"].to_dict())


def test_a_whole_peft_state_dict_loads():
    oracle = tuned(base := build(), modules_to_save=["lm_head"])
    check(base, oracle, oracle.state_dict(), config=oracle.peft_config["default"])


def test_a_bin_file_in_a_subfolder(tmp_path):
    oracle = tuned(base := build())
    save(oracle, tmp_path / "sql", safe_serialization=False)
    check(base, oracle, str(tmp_path), subfolder="sql")
    with pytest.raises(ValueError, match=r"pass subfolder=, one of \['sql'\]"):
        check(base, oracle, tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor(encoding, tmp_path):
    oracle = tuned(base := build(), use_rslora=True)
    path = save(oracle, tmp_path) / CONFIG
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    check(base, oracle, tmp_path)


@pytest.mark.parametrize("subfolder", [None, "a/b"])
def test_a_hub_id_is_read_through_the_hubs_cache(subfolder, tmp_path, monkeypatch):
    from huggingface_hub import constants

    oracle, commit, repo = tuned(base := build()), "a" * 40, tmp_path / "models--me--sql"
    save(oracle, repo / "snapshots" / commit / (subfolder or ""), safe_serialization=not subfolder)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    check(base, oracle, "me/sql", subfolder=subfolder)
    with pytest.raises(ValueError, match="no folder me/sqk, and the Hub gave no adapter"):
        check(base, oracle, "me/sqk")


def test_module_paths_of_an_earlier_transformers_and_a_vision_tower():
    oracle = tuned(base := build("llava"), lora_alpha=40)
    weights = {
        key.replace("model.model.language_model", "model.language_model.model").replace(
            "model.model.vision_tower", "model.vision_tower"
        ): value
        for key, value in state(oracle).items()
    }
    assert weights.keys().isdisjoint(state(oracle))
    model, pool = serving(base, {})
    pool.load("old", weights, config=oracle.peft_config["default"])
    ids, images = tokens(2, 10), torch.randn(2, 3, 8, 8, device=DEVICE)
    ids[:, :4] = base.config.image_token_index
    with pool.use([None, "old"]):
        got = logits(model, ids, pixel_values=images)
        assert_served(got, base, [None, oracle], ids, pixel_values=images)
        ids[0, :8], ids[1] = base.config.image_token_index, 5  # both images are the first row's
        got = logits(model, ids, pixel_values=images)
        assert_served(got, base, [None, oracle], ids, pixel_values=images)
        with pytest.raises(ValueError, match="equal amounts of images"):
            model.model.vision_tower(images)  # with no text to say whose each image is


class Int8Linear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.out_features, self.in_features = linear.weight.shape
        self.register_buffer("weight", (linear.weight.detach() * 512).round().to(torch.int8))
        self.bias = linear.bias

    def forward(self, x):
        return nn.functional.linear(x, self.weight / 512, self.bias)


@pytest.mark.parametrize("dora", [False, True])
def test_a_quantised_layer_is_wrapped_by_calling_it(dora):
    quantised = copy.deepcopy(base := Toy())
    quantised.q_proj = Int8Linear(base.q_proj)
    base.q_proj.weight.data = quantised.q_proj.weight / 512
    oracle = tuned(base, use_dora=dora)
    model, pool = serving(quantised, {"it": oracle})
    with pool.use(["it", None]):
        got = logits(model, ids := tokens(2))
    assert_served(got, quantised, [oracle, None], ids)


@pytest.fixture(scope="module")
def llama():
    base = build()
    return base, tuned(base)


@contextmanager
def refused(base, message, **options):
    """The block's load raises, and leaves the pool as it was."""
    model, pool = serving(base, {}, **options)
    before = repr(pool)
    with pytest.raises(ValueError, match=message):
        yield pool
    assert repr(pool) == before and "it" not in pool
    assert torch.equal(logits(model, ids := tokens(1)), logits(base, ids))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "only 'LORA'"),
        ({"init_lora_weights": "pissa"}, "path_initial_model_for_weight_conversion"),
        ({"init_lora_weights": "pissa_niter_4"}, "edited base weights"),
        ({"init_lora_weights": "loftq"}, "edited base weights"),
        ({"alora_invocation_tokens": [4]}, "aLoRA"),
        ({"layer_replication": [[0, 2]]}, "adds layers"),
        ({"enable_lora": [True, False]}, "MergedLinear"),
        ({"use_qalora": True}, "QA-LoRA"),
        ({"trainable_token_indices": [0]}, "no tensor holds their rows"),
        ({"trainable_token_indices": [3, 3]}, "a token twice"),
        ({"trainable_token_indices": {"embed_tokens": 3}}, "lists of token ids"),
        ({"training_scale": 2}, "training_scale .* unknown"),
        ({"r": 4.5}, "whole number"),
        ({"target_parameters": [3]}, "a list of names"),
        ({"use_tomorrows_trick": True}, "use_tomorrows_trick .* unknown"),
        ({"lora_parameters": {"rank": 4}}, "MLX"),
        ({"lora_alpha": "1,2"}, "lora_alpha is '1,2'"),
        ({"lora_alpha": "inf"}, "finite"),
        ({"lora_alpha": float("nan")}, "finite"),
        ({"use_rslora": "false"}, "PEFT takes for true"),
        ({"use_dora": "maybe"}, "true or false"),
        ({"alpha_pattern": {"(": 1}}, "regex"),
        ({"use_dora": True}, "no lora_magnitude_vector"),
        ({"lora_bias": True}, "no lora_B.bias"),
        ({"bias": "some"}, "bias is 'some'"),
    ],
)
def test_a_config_that_cannot_be_served(llama, change, message):
    base, oracle = llama
    with refused(base, message) as pool:
        pool.load("it", state(oracle), config=oracle.peft_config["default"].to_dict() | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({f"{Q}.lora_B.weight": None}, "no lora_B"),
        ({f"{Q}.lora_B.weight": torch.zeros(28, 4)}, r"\(28, 4\); it should be \(32, 4\)"),
        ({f"{Q}.lora_A.weight": torch.zeros(0, 32)}, r"has shape \(0, 32\)"),
        ({f"{Q}.lora_B.weight": torch.full((32, 4), torch.nan)}, "NaN"),
        ({f"{Q}.lora_B.weight": torch.zeros(32, 4, dtype=torch.int8)}, "int8"),
        ({f"{Q}.lora_B.other.weight": torch.ones(32, 4)}, "one adapter's tensors"),
        ({f"{Q}.lora_magnitude_vector": torch.ones(32)}, "use_dora=False"),
        ({f"{Q}.lora_E": torch.ones(4)}, "neither a LoRA tensor"),
        ({f"{Q}.base_layer.weight": torch.ones(32, 32)}, "differs from the model's"),
        ({"model.layers.9.mlp.up_proj.lora_A.weight": torch.ones(4, 32)}, "lacks"),
        ({"model.layers.0.mlp.experts.lora_A.weight": torch.ones(4, 32)}, "on an expert"),
        ({"model.norm.lora_A.weight": torch.ones(4, 32)}, "only linear and token embedding"),
        ({"model.norm.weight": torch.zeros(32)}, "only heads"),
        ({"lm_head.weight": torch.zeros(65, 32)}, "resize its vocabulary"),
    ],
)
def test_tensors_that_cannot_be_served(llama, change, message):
    base, oracle = llama
    weights = {key: value for key, value in (state(oracle) | change).items() if value is not None}
    with refused(base, message, targets="all") as pool:
        pool.load("it", weights, config=oracle.peft_config["default"])


@pytest.mark.parametrize(
    ("family", "options", "dropped", "changes"),
    [
        ("llama_score", {"task_type": "SEQ_CLS"}, "score.weight", {}),
        ("llama_score", {"task_type": "SEQ_CLS"}, "score.weight", {"modules_to_save": None}),
        ("roberta", {"task_type": "SEQ_CLS", "target_modules": ["value"]}, "out_proj.bias", {}),
        ("gemma", {"modules_to_save": ["embed_tokens", "lm_head"]}, "lm_head.weight", {}),
        ("llama", {"modules_to_save": ["input_layernorm"]}, "1.input_layernorm.weight", {}),
        ("llama", {"bias": "all"}, "1.self_attn.o_proj.bias", {}),
        ("llama", {"bias": "lora_only"}, "1.self_attn.v_proj.base_layer.bias", {}),
    ],
)
def test_a_file_that_lacks_what_its_config_saves(family, options, dropped, changes):
    oracle = tuned(base := build(family), **options)
    weights = {key: value for key, value in state(oracle).items() if not key.endswith(dropped)}
    message = f"the file has no .*{dropped.replace('.base_layer', '')}"
    with refused(base, message, targets="all") as pool:
        pool.load("it", weights, config=oracle.peft_config["default"].to_dict() | changes)


def test_a_file_with_the_tokens_of_only_one_layer():
    indices = {"embed_tokens": [3, 4], "lm_head": [3, 4]}
    oracle = tuned(base := build(), trainable_token_indices=indices)
    weights = {key: value for key, value in state(oracle).items() if "lm_head" not in key}
    with refused(base, "tokens of lm_head, but no tensor", targets="all") as pool:
        pool.load("it", weights, config=oracle.peft_config["default"])


def test_a_config_may_save_modules_that_the_model_lacks(llama):
    base, oracle = llama
    changes = {"modules_to_save": ["classifier", "head"], "task_type": "SEQ_CLS"}
    check(base, oracle, state(oracle), config=oracle.peft_config["default"].to_dict() | changes)


def test_a_bias_that_mamba_reads_without_calling_its_layer():
    config = tf.MambaConfig(vocab_size=64, hidden_size=16, num_hidden_layers=1)
    base = tf.MambaForCausalLM(config).to(DEVICE).eval()
    oracle = tuned(base, target_modules=["in_proj", "dt_proj"], bias="lora_only")
    with refused(base, "bias of .*dt_proj, which MambaMixer reads without calling") as pool:
        load(pool, "it", oracle)


class TiedByHand(Toy):
    def forward(self, input_ids):
        return self.scores(self.q_proj(self.embed(input_ids)))

    def scores(self, x):
        return x @ self.embed.weight.T


@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["embed"]}, {"trainable_token_indices": {"embed": [3]}}]
)
def test_new_rows_of_an_embedding_that_the_model_multiplies_by(options):
    oracle = tuned(base := TiedByHand(), target_modules=["q_proj"], **options)
    with refused(base, "which TiedByHand reads without calling", targets="all") as pool:
        load(pool, "it", oracle)


def as_bin(folder, value):
    (folder / WEIGHTS).unlink()
    torch.save(value, folder / "adapter_model.bin")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / WEIGHTS).write_bytes((f / WEIGHTS).read_bytes()[:-9]), "cut short"),
        (lambda f: (f / WEIGHTS).write_text("version https://git-lfs.github.com"), "git lfs pull"),
        (lambda f: (f / WEIGHTS).unlink(), "has neither"),
        (lambda f: save_file({}, f / WEIGHTS), "would change nothing"),
        (lambda f: as_bin(f, nn.ReLU()), "more than tensors"),
        (lambda f: as_bin(f, [1]), "should be a state dict"),
        (lambda f: (f / CONFIG).unlink(), f"has no {CONFIG}"),
        (lambda f: (f / CONFIG).write_text("{"), "not valid JSON"),
        (lambda f: (f / CONFIG).write_text("[]"), "should hold an object"),
        (lambda f: (f / CONFIG).write_text(" " * 2**23 + "{}"), "at most 8388608"),
        (lambda f: (f / CONFIG).write_text(json.dumps({"rank": 4, "alpha": 8})), "rank and alpha"),
    ],
)
def test_damaged_files(llama, damage, message, tmp_path):
    base, oracle = llama
    damage(save(oracle, tmp_path))
    with refused(base, message) as pool:
        pool.load("it", tmp_path)


@pytest.mark.parametrize(
    ("adapter", "pool_options", "message"),
    [
        ({"r": 17}, {}, "attach with max_rank=17"),
        ({}, {"targets": ["q_proj"]}, r"targets=\['q_proj', 'linear'\]"),
        ({"target_modules": ["embed_tokens"]}, {}, r"targets=\['linear', 'embedding'\]"),
        ({"modules_to_save": ["lm_head"]}, {}, r"targets=\['linear', 'head'\]"),
        ({"modules_to_save": ["lm_head"]}, {"targets": "all", "max_head_bytes": 9}, "bytes=32768"),
    ],
)
def test_an_adapter_that_needs_more_is_told_what_to_pass(llama, adapter, pool_options, message):
    with refused(llama[0], message, **pool_options) as pool:
        load(pool, "it", tuned(llama[0], **adapter))


def test_weights_that_overflow_fp16(llama):
    base, oracle = llama
    weights = state(oracle) | {f"{Q}.lora_B.weight": torch.full((32, 4), 1e5)}
    with refused(copy.deepcopy(base).half(), "overflow torch.float16") as pool:
        pool.load("it", weights, config=oracle.peft_config["default"])


def test_shapes_are_checked_before_any_data_is_read(llama, tmp_path, monkeypatch):
    base, oracle = llama
    weights = load_file(save(oracle, tmp_path / "good") / WEIGHTS)
    weights[max(weights)] = torch.zeros(3, 3)
    save_file(weights, save(oracle, tmp_path) / WEIGHTS)
    opened = files.opened

    @contextmanager
    def unreadable(*args):
        with opened(*args) as source:
            yield dataclasses.replace(source, read=lambda key: pytest.fail(f"read {key}"))

    monkeypatch.setattr(files, "opened", unreadable)
    with refused(base, r"has shape \(3, 3\)") as pool:
        pool.load("it", tmp_path)
