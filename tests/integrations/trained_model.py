"""A trained model on real text. It downloads 2.7 GB, so only `make test-trained` collects it."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers as tf
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from support import DEVICE

import segment_gemm as sg

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
MAX_KL = 0.005  # in nats a token. In bf16, a near tie in a router goes either way.
TEXT = Path(__file__).parents[2] / "docs/architecture.md"
ROWS, LENGTH = 2, 96
EXPERTS = re.compile(r"(.*\.)(input|output)_linear\.weight")


def fp8(weights):
    """The tensors of stacked matrices in blocks of 128x128, and the values that they stand for."""
    blocks = weights.float().unflatten(2, (-1, 128)).unflatten(1, (-1, 128))
    scales = blocks.abs().amax((2, 4), keepdim=True).clamp(min=1e-9) / 448
    values = blocks.div_(scales).to(torch.float8_e4m3fn)
    tensors = {"weight": values.view(weights.shape), "weight_scale_inv": scales.squeeze((2, 4))}
    return tensors, blocks.copy_(values).mul_(scales).view(weights.shape)


def int4(weights):
    """The same, in symmetric groups of 32."""
    groups = weights.float().unflatten(2, (-1, 32))
    scales = (groups.abs().amax(3, keepdim=True).clamp(min=1e-9) / 7).bfloat16()
    codes = (groups.div_(scales).round_().clamp_(-8, 7).char() + 8).byte().flatten(2)
    words = (codes[..., ::2] | codes[..., 1::2] << 4).view(torch.int32)
    tensors = {"weight_packed": words, "weight_scale": scales.squeeze(3)}
    tensors["weight_shape"] = torch.tensor(weights.shape)
    return tensors, groups.mul_(scales).view(weights.shape)


INT4_GROUP = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
SETTINGS = {
    fp8: {"quant_method": "fp8", "weight_block_size": [128, 128]},
    int4: {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"experts": {"targets": ["Linear"], "weights": INT4_GROUP}},
    },
}


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def folder():
    return Path(snapshot_download(MODEL))


@pytest.fixture(scope="module")
def ids(folder):
    words = " ".join(TEXT.read_text().split())
    tokens = tf.AutoTokenizer.from_pretrained(folder)(words, return_tensors="pt").input_ids
    return tokens[0, : ROWS * LENGTH].view(ROWS, LENGTH).to(DEVICE)


def eager(folder):
    return tf.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


def assert_agree(model, reference, ids, how):
    assert set(sg.transformers_layers(model).values()) == {how}
    got, want = (each.to(DEVICE)(ids).logits.float().log_softmax(2) for each in (model, reference))
    kl = (want.exp() * (want - got)).sum(2).mean().item()
    loss = -want[:, :-1].gather(2, ids[:, 1:, None]).mean().item()
    print(f"{how}: KL {kl:.4f}, on text that the model predicts with a loss of {loss:.2f}")
    assert kl < MAX_KL and loss < 6


def test_the_back_end_agrees_with_eager(folder, ids):
    assert_agree(sg.from_pretrained(folder), eager(folder), ids, "fused silu")


@pytest.mark.parametrize("quantize", SETTINGS)
def test_packed_experts_agree_with_their_dequantised_weights(quantize, folder, ids, tmp_path):
    reference, tensors = eager(folder), {}
    for path in folder.glob("*.safetensors"):
        tensors |= load_file(path)
    for match in filter(None, map(EXPERTS.fullmatch, list(tensors))):
        own, values = quantize(tensors.pop(match[0]))
        tensors |= {match[0].removesuffix("weight") + end: each for end, each in own.items()}
        name = "gate_up_proj" if match[2] == "input" else "down_proj"
        reference.get_parameter(f"{match[1]}experts.{name}").data = values.bfloat16()
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = SETTINGS[quantize]
    (tmp_path / "config.json").write_text(json.dumps(config))

    assert_agree(sg.from_pretrained(tmp_path), reference, ids, f"fused silu, {quantize.__name__}")
    shutil.rmtree(tmp_path)
