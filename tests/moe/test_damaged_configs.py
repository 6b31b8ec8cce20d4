"""A damaged or unknown setting raises `ValueError` with its name, or has no effect on the layer."""

import copy
import json
import random
import re

import pytest
import test_families
import torch
import transformers
from quantized_files import AWQ, CASES, FP8_BLOCKS, GPTQ, INT4_GROUP, Checkpoint, ct
from test_families import saved_model
from test_partial_checkpoints import FAMILIES

from segment_gemm.bench import model_jobs
from segment_gemm.moe import MoE

DELETED = object()
WRONG = (None, True, False, 0, -1, 1.5, 10**400, float("nan"), "", "x", [], [1], [[]], [{}], {})
WRONG += ({"x": 1}, {"x": {"y": []}}, DELETED)
SAMPLES = 60  # for each config
# What is left may be valid settings for other tensors, or hold only an unknown key.
VALID_FOR_OTHERS = "has shape|no place for|weight_g_idx|no quantization_config|'s x is"


def paths(value, path=()):
    inner = value.items() if isinstance(value, dict) else ()
    for key, each in enumerate(value) if isinstance(value, list) else inner:
        yield (*path, key)
        yield from paths(each, (*path, key))


def damaged(config, path, value):
    section = config = copy.deepcopy(config)
    for key in path[:-1]:
        section = section[key]
    if value is DELETED:
        del section[path[-1]]
    else:
        section[path[-1]] = value
    return config


def outcomes(folder, config, places):
    """Each damage, with what it raised."""
    trials = [(path, value) for path in places for value in WRONG]
    for path, value in random.Random(0).sample(trials, min(SAMPLES, len(trials))):
        (folder / "config.json").write_text(json.dumps(damaged(config, path, value)))
        try:
            MoE.from_pretrained(folder, 1, device="meta")
        except ValueError as error:
            yield path, value, str(error)


def assert_named(folder, config, places):
    for path, value, error in outcomes(folder, config, places):
        if not re.search(VALID_FOR_OTHERS, error):
            # An object that is emptied or replaced may be missed by one of its own keys.
            within = [own for own in paths(config) if own[: len(path)] == path]
            keys = {[key for key in own if isinstance(key, str)][-1] for own in within}
            assert any(key in error for key in keys), (path, value, error)


@pytest.mark.parametrize("name", CASES)
def test_damaged_quantisation_settings_are_named(name, tmp_path):
    checkpoint = Checkpoint(name, experts=2)
    assert_named(checkpoint.save(tmp_path), checkpoint.config, paths(checkpoint.config))


@pytest.mark.parametrize("family", ["deepseek_v2", "gpt_oss", "kimi_linear", "qwen3_next"])
def test_damaged_routing_settings_are_named(family, tmp_path):
    saved_model(family, tmp_path, **FAMILIES[family])
    config = json.loads((tmp_path / "config.json").read_text())
    words = ("expert", "group", "rout", "topk", "act", "swiglu", "model_type", "moe")
    assert_named(tmp_path, config, [(key,) for key in config if any(w in key for w in words)])


def test_the_benchmark_reads_a_damaged_config_or_raises_value_error():
    config = test_families.SIZES | test_families.LATENT | {"model_type": "deepseek_v3"}
    config |= {"quantization_config": CASES["ct int4"].settings}
    refused = 0
    for path, value in ((path, value) for path in paths(config) for value in WRONG):
        try:
            model_jobs.suite(model_jobs.Setup("model", damaged(config, path, value), ["moe"]), True)
        except ValueError:
            refused += 1
    assert refused > 100


GPTQMODEL = {"method": "fp8", "bits": 8, "format": "float8_e4m3fn", "weight_scale_method": "block"}
MODELOPT = {"quant_algo": "NVFP4", "group_size": 16}
DIVIDING = {"weight_scale_semantics": "inverse"}


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("fp8 blocks", FP8_BLOCKS | GPTQMODEL | DIVIDING, "weight_scale_semantics is 'inverse'"),
        ("fp8 blocks", FP8_BLOCKS | GPTQMODEL, "weight_scale_semantics is 'inverse'"),
        ("fp8 tensor", {"quant_method": "fp8"} | DIVIDING, "weight_scale_semantics is 'inverse'"),
        ("fp8 blocks", FP8_BLOCKS | {"dynamic": {".*": DIVIDING}}, "dynamic is"),
        ("fp8 blocks", FP8_BLOCKS | {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        ("fp8 blocks", FP8_BLOCKS | {"store_dtype": "mxfp4"}, "store_dtype is 'mxfp4'"),
        ("gptq", GPTQ | {"rotation": "hadamard"}, "rotation is 'hadamard'"),
        ("gptq", GPTQ | {"method": "qqq"}, "method is 'qqq'"),
        ("gptq", GPTQ | {"dynamic": {".*down": {"format": "gptq_v2"}}}, "format is 'gptq_v2'"),
        ("gptq", GPTQ | {"dynamic": {"((a{1000}){1000}){1000}": {}}}, "dynamic has the key"),
        ("gptq", GPTQ | {"dynamic": {f"x{n}": {} for n in range(1025)}}, "at most 1024"),
        ("awq", AWQ | {"backend": "llm-awq"}, "backend is 'llm-awq'"),
        ("gpt-oss", {"quant_method": "mxfp4", "scale_bias": 0}, "scale_bias is 0"),
        ("ct int4", ct(INT4_GROUP(), new="on"), "new is 'on'"),
        ("ct int4", ct(INT4_GROUP() | {"new": "on"}), "new is 'on'"),
        ("ct int4", ct(INT4_GROUP(sub_block_structure=[8, 8])), "sub_block_structure is"),
        ("ct int4", ct(INT4_GROUP(targets=["re:((a{1000}){1000}){1000}"])), "config_groups has"),
        ("modelopt nvfp4", MODELOPT | {"weight_scale_encoding": "csf"}, "weight_scale_encoding"),
        ("modelopt nvfp4", {"quantization": MODELOPT | {"new": 2}}, "new is 2"),
    ],
)
def test_a_setting_that_may_change_the_arithmetic_is_refused(name, settings, cause, tmp_path):
    checkpoint = Checkpoint(name)
    checkpoint.config["quantization_config"] = settings
    with pytest.raises(ValueError, match=cause):
        MoE.from_pretrained(checkpoint.save(tmp_path), 1)


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("gptq", transformers.GPTQConfig(4, group_size=32, sym=False).to_dict()),
        ("gptq", {"method": "gptq", "pack_dtype": "int32", "lm_head": True, "meta": {"v2": True}}),
        ("gptq", {"autoround_version": "0.9", "iters": 50, "data_type": "int", "provider": "x"}),
        ("awq", {"bits": 4.0, "group_size": 32.0}),
        ("awq", {"backend": "autoawq", "do_fuse": True, "modules_to_not_convert": ["gate"]}),
        ("fp8 blocks", transformers.FineGrainedFP8Config().to_dict()),
        ("fp8 blocks", GPTQMODEL | {"weight_scale_semantics": "multiplier"}),
        ("fp8 blocks", {"fmt": "e4m3", "new": None, "rotation": False, "_comment": "calibrated"}),
        ("ct int4", ct(INT4_GROUP(observer="mse", zp_dtype="torch.int8"), version="0.21.0")),
        ("modelopt nvfp4", {"kv_cache_scheme": {"num_bits": 8}, "producer": {"name": "modelopt"}}),
    ],
)
def test_settings_that_only_describe_change_nothing(name, more, tmp_path):
    checkpoint = Checkpoint(name)
    plain = MoE.from_pretrained(checkpoint.save(tmp_path), 1, device="cpu")
    checkpoint.config["quantization_config"] = CASES[name].settings | more
    layer = MoE.from_pretrained(checkpoint.save(tmp_path), 1, device="cpu")
    assert torch.equal(layer.w13.dequantize(), plain.w13.dequantize())
