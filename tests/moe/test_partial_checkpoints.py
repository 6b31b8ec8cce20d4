"""A layer loads whole, from the files that Transformers would read, or is refused."""

import json
from unittest import mock

import pytest
import test_families
import test_moe_layer
import torch
from quantized_files import Checkpoint
from safetensors.torch import load_file, save_file
from test_families import ROUTING, assert_is_block, edit_config, edit_tensors, saved_model

from segment_gemm.moe import MoE
from segment_gemm.moe.loading.names import LayerFiles
from segment_gemm.weights import files, regexes

FAMILIES = test_families.MODELS | {
    name: sizes for name, sizes in test_moe_layer.MODELS.items() if " " not in name
}
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))


def split(folder, second="shared_experts"):
    """Two shards and their index, in place of the one file."""
    tensors = load_file(folder / files.SINGLE)
    shards = {key: SECOND if second in key else FIRST for key in tensors}
    for name in (FIRST, SECOND):
        save_file({k: v for k, v in tensors.items() if shards[k] == name}, folder / name)
    (folder / files.INDEX).write_text(json.dumps({"weight_map": shards}))
    (folder / files.SINGLE).rename(folder / "whole")
    return shards


@pytest.fixture
def model(tmp_path):
    return saved_model("deepseek_v3", tmp_path, **test_families.LATENT)


@pytest.mark.parametrize("family", FAMILIES)
def test_any_part_that_a_family_has_is_missed(family, tmp_path):
    saved_model(family, tmp_path, **FAMILIES[family])
    MoE.from_pretrained(tmp_path, 1, device="meta")
    prefix, tensors = LayerFiles(tmp_path, 1, None).prefix, load_file(tmp_path / files.SINGLE)
    whole = {key: value.clone() for key, value in tensors.items() if key.startswith(prefix)}
    parts = ("shared_expert", "shared_expert_gate", "correction", "_bias", ".bias", "gate_proj")
    parts += ("experts.1.", "experts.0.", "down_proj", ".w3.", "router", ".gate.")
    for part in parts:
        rest = {key: value for key, value in whole.items() if part not in key}
        if len(rest) < len(whole):
            save_file(rest, tmp_path / files.SINGLE)
            with pytest.raises(ValueError, match=r"only part of|has no |no place for"):
                MoE.from_pretrained(tmp_path, 1)


@pytest.mark.parametrize("key", ["n_routed_experts", "moe_intermediate_size", "n_shared_experts"])
def test_one_ranks_slice_is_not_the_layer(key, model, tmp_path):
    edit_config(tmp_path, lambda config: config | {key: 2 * config[key]})
    with pytest.raises(ValueError, match=f"only part of the layer.* {key} is"):
        MoE.from_pretrained(tmp_path, 1)


@pytest.mark.parametrize("second", ["shared_experts", "correction_bias", "experts.3.", "gate_proj"])
def test_a_shard_finds_the_rest_of_its_layer_or_is_refused(second, model, tmp_path):
    split(tmp_path, second)
    assert_is_block(MoE.from_pretrained(tmp_path / FIRST, 1), model)
    (tmp_path / SECOND).unlink()
    with pytest.raises(ValueError, match=f"no file .*{SECOND}"):
        MoE.from_pretrained(tmp_path / FIRST, 1)
    (tmp_path / files.INDEX).unlink()
    with pytest.raises(ValueError, match=r"only part of|has no "):
        MoE.from_pretrained(tmp_path / FIRST, 1)


def test_a_shard_with_no_index_is_whole_only_if_its_family_says_so(model, tmp_path):
    split(tmp_path, "lm_head")
    (tmp_path / files.INDEX).unlink()
    assert_is_block(MoE.from_pretrained(tmp_path / FIRST, 1), model)
    edit_config(tmp_path, lambda config: config | {"model_type": "new"})
    with pytest.raises(ValueError, match="one of several shards"):
        MoE.from_pretrained(tmp_path / FIRST, 1, **ROUTING)


def test_an_unknown_family_misses_its_parts_too(model, tmp_path):
    edit_config(tmp_path, lambda config: config | {"model_type": "new"})
    edit_tensors(tmp_path, lambda held: {k: v for k, v in held.items() if "shared" not in k})
    with pytest.raises(ValueError, match=r"only part of the layer.* n_shared_experts is 1"):
        MoE.from_pretrained(tmp_path, 1, **ROUTING)
    edit_config(tmp_path, lambda config: config | {"n_shared_experts": None})
    assert MoE.from_pretrained(tmp_path, 1, **ROUTING).shared_expert is None
    edit_config(tmp_path, lambda config: config | {"use_routing_bias": True})
    edit_tensors(tmp_path, lambda held: {k: v for k, v in held.items() if "correction" not in k})
    with pytest.raises(ValueError, match=r"correction_bias=False.* use_routing_bias is True"):
        MoE.from_pretrained(tmp_path, 1, **ROUTING)


def test_the_files_are_those_that_transformers_reads(model, tmp_path):
    shards = split(tmp_path)
    short = {key: shard for key, shard in shards.items() if "correction" not in key}
    (tmp_path / files.INDEX).write_text(json.dumps({"weight_map": short}))
    assert_is_block(MoE.from_pretrained(tmp_path, 1), model)

    stale = {key: 0 * value for key, value in load_file(tmp_path / FIRST).items()}
    save_file(stale, tmp_path / FIRST)
    (tmp_path / "whole").rename(tmp_path / files.SINGLE)
    for source in (tmp_path, tmp_path / files.SINGLE):
        assert_is_block(MoE.from_pretrained(source, 1), model)

    (tmp_path / files.SINGLE).rename(tmp_path / "new.safetensors")
    edit_config(tmp_path, lambda config: config | {"transformers_weights": "new.safetensors"})
    assert_is_block(MoE.from_pretrained(tmp_path, 1), model)


@pytest.mark.parametrize("form", ["plain", "gptq"])
def test_files_are_not_opened_nor_patterns_tried_for_each_pair_of_matrices(form, tmp_path):
    checkpoint = Checkpoint("gptq", experts=64, hidden=32, inner=32)
    names = [key.removesuffix(".qweight") for key in checkpoint.tensors if ".qweight" in key]
    rules = {
        rf"+:.*\.layers\.{layer}\.mlp\." + name.replace(".", r"\.") + "$": {"bits": bits}
        for layer, bits in ((11, 8), (1, 4))
        for name in names
    }
    checkpoint.config["quantization_config"] = checkpoint.config["quantization_config"] | {
        "bits": 8,
        "dynamic": rules,
    }
    folder = checkpoint.save(tmp_path) if form == "gptq" else checkpoint.save_twin(tmp_path)
    matches = regexes.Regexes.matches
    with (
        mock.patch.object(files, "safe_open", wraps=files.safe_open) as opens,
        mock.patch.object(regexes.Regexes, "matches", autospec=True, side_effect=matches) as tries,
    ):
        layer = MoE.from_pretrained(folder, 1, device="cpu")
    down = layer.w2.dequantize() if form == "gptq" else layer.w2
    assert torch.equal(down[63], checkpoint.twin["experts.63.down_proj.weight"])
    assert opens.call_count < 10 and tries.call_count < 4 * len(names)
