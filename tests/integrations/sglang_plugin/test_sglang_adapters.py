"""What an adapter's config asks for is applied, or refused by name."""

import json

import pytest
import torch
from safetensors.torch import save_file
from sglang_models import HIDDEN, LLAMA, QWEN, VOCAB, projections

LAYER = "base_model.model.model.layers.0"


def load(engine, name, source, tensors, config):
    from sglang.srt.lora.lora_registry import LoRARef

    folder = engine.files.folder / name
    ref = LoRARef(lora_name=name, lora_path=str(folder), pinned=False)
    engine.ids[name] = ref.lora_id
    if source == "tensors":
        return engine.runner.load_lora_adapter_from_tensors(ref, tensors, config)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return engine.runner.load_lora_adapter(ref)


@pytest.mark.parametrize("model", [LLAMA, QWEN], ids=["llama", "qwen"])
def test_scales_and_ranks_are_pefts(ranks, model):
    engine = ranks.Engine(model, settings=ranks.PATTERNS)
    for source in ("files", "tensors"):
        tensors, config = engine.files.write_adapter(source, 9, projections(model), use_rslora=True)
        before = {name: tensor.clone() for name, tensor in tensors.items()}
        assert load(engine, source, source, tensors, config).success
        assert all(tensors[name].equal(tensor) for name, tensor in before.items())
    engine.check_model([*ranks.BATCHES[::2], ((3, 4, 2), ("files", "tensors", "r5"))])


def test_layers_that_stay_with_sglang_get_the_same_scales(ranks):
    engine = ranks.Engine(LLAMA, settings=ranks.PATTERNS, lora_backend="torch_native")
    assert "took over: nothing" in engine.line
    engine.check_model(ranks.BATCHES[:1])


# What the error names, the config's settings, and further tensors.
REFUSED = [
    ("use_dora", {"use_dora": True}, {}),
    ("use_dora", {}, {f"{LAYER}.mlp.down_proj.lora_magnitude_vector": (HIDDEN,)}),
    ("lora_bias", {"lora_bias": True}, {f"{LAYER}.mlp.down_proj.lora_B.bias": (HIDDEN,)}),
    ("bias", {"bias": "lora_only"}, {f"{LAYER}.self_attn.o_proj.base_layer.bias": (HIDDEN,)}),
    ("modules_to_save", {"modules_to_save": ["lm_head"]}, {"lm_head.weight": (VOCAB, HIDDEN)}),
    (
        "trainable_token_indices",
        {"trainable_token_indices": [3]},
        {"model.embed_tokens.token_adapter.trainable_tokens_delta": (1, HIDDEN)},
    ),
    (
        "ensure_weight_tying",
        {"ensure_weight_tying": True},
        {"model.embed_tokens.lora_embedding_A": (4, VOCAB)},
    ),
    ("target_parameters", {"target_parameters": ["mlp.experts.down_proj"]}, {}),
    ("init_lora_weights", {"init_lora_weights": "pissa"}, {}),
    ("alora_invocation_tokens", {"alora_invocation_tokens": [1, 2]}, {}),
    ("layer_replication", {"layer_replication": [[0, 2]]}, {}),
    ("a_new_scale", {"a_new_scale": 2}, {}),
    ("rank_pattern asks for rank 64", {"rank_pattern": {"o_proj": 64}}, {}),
    ("factors of rank 4, but the config says 8", {"r": 8}, {}),
]


@pytest.mark.parametrize("source", ["files", "tensors"])
def test_other_settings_are_refused_and_the_server_stays_whole(ranks, source):
    engine, sizes = ranks.Engine(LLAMA, max_lora_rank=24), projections(LLAMA)
    tensors, config = engine.files.write_adapter("new", 4, sizes)
    held = engine.manager.configs, engine.manager.loras, engine.manager.lora_refs
    for named, settings, shapes in REFUSED:
        more = {name: torch.ones(shape) for name, shape in shapes.items()}
        result = load(engine, "new", source, tensors | more, config | settings)
        assert not result.success and named in result.error_message, named
    for absent, named in (("q_proj", "k_proj without q_proj"), ("gate", "up_proj without gate")):
        rest = {name: tensor for name, tensor in tensors.items() if absent not in name}
        assert named in load(engine, "new", source, rest, config).error_message
    assert [*map(len, held)] == [5] * 3
    # These change nothing in a file that has no bias.
    frozen = {"base_model.model.lm_head.base_layer.weight": torch.ones(VOCAB, HIDDEN)}
    assert load(engine, "new", source, tensors | frozen, config | {"bias": "all"}).success
    engine.check_model([((3, 4), ("new", "r8"))])


def test_a_refusal_stops_start_up(ranks):
    with pytest.raises(RuntimeError, match="Failed to load LoRA adapter r24: init_lora_weights"):
        ranks.Engine(LLAMA, settings={"init_lora_weights": "olora"})
