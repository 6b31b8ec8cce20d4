"""`MoE` loads a layer from a checkpoint, and equals the Transformers block that saved it."""

import functools
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import DEVICE, HALF, assert_rows, captured, randn
from torch.overrides import TorchFunctionMode

from segment_gemm.moe import MoE

FP32 = torch.float32
SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 3}
SIZES |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
QWEN = {"num_experts": 6, "moe_intermediate_size": 24}
DEEPSEEK = {"n_routed_experts": 12, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
DEEPSEEK |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "q_lora_rank": 8}
MODELS = {
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 40},
    "qwen3_moe": QWEN | {"norm_topk_prob": True, "hidden_act": "gelu_pytorch_tanh"},
    "olmoe": {"num_experts": 8},
    "deepseek_v2": DEEPSEEK | {"topk_method": "group_limited_greedy"},
    "deepseek_v2 greedy": DEEPSEEK,
    "deepseek_v3": DEEPSEEK,
    "gpt_oss": {"num_local_experts": 5, "head_dim": 16},
}
ROUTING = {"top_k": 3, "scoring": "softmax", "renormalize": True, "routed_scale": 1.0}
ROUTING |= {"num_groups": 1, "activation": "silu"}
INDEX = "model.safetensors.index.json"


@functools.cache
def model_of(name):
    config = transformers.AutoConfig.for_model(name.split()[0], **SIZES, **MODELS[name])
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    torch.manual_seed(0)
    for tensor in model.state_dict().values():
        tensor.normal_(std=0.6 if name == "gpt_oss" else 0.2)  # its clamps must take effect
    return model.eval().to(DEVICE)


def saved(name, folder, **options):
    model_of(name).save_pretrained(folder, **options)
    return folder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@torch.no_grad()
def assert_is_block(layer, name):
    x = randn(2, 19, 32, dtype=FP32)
    want = model_of(name).model.layers[1].mlp(x)
    assert_rows(layer(x), want[0] if isinstance(want, tuple) else want, roundings=4)


def deepseek_like(dtype=HALF):
    options = {"scoring": "sigmoid", "num_groups": 4, "top_groups": 2, "correction_bias": True}
    options |= {"shared_intermediate_size": 48, "shared_gate": True, "fp32_router": True}
    return MoE(64, 32, 16, 4, **options, device=DEVICE, dtype=dtype)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("form", [{"max_shard_size": "9KB"}, {"save_original_format": False}])
def test_a_loaded_layer_equals_the_block(name, form, tmp_path):
    assert_is_block(MoE.from_pretrained(saved(name, tmp_path, **form), 1), name)


def test_a_file_a_module_name_and_another_dtype(tmp_path):
    file = saved("deepseek_v3", tmp_path) / "model.safetensors"
    layer = MoE.from_pretrained(file, "model.layers.1.mlp", dtype=torch.bfloat16, device="cpu")
    block = model_of("deepseek_v3").model.layers[1].mlp
    assert torch.equal(layer.w13, block.experts.gate_up_proj.cpu().bfloat16())
    exact = block.gate.e_score_correction_bias
    assert torch.equal(layer.to(DEVICE, torch.half).router.correction_bias, exact)


def test_a_hub_id_fetches_only_the_layers_shards_of_one_commit(tmp_path, monkeypatch):
    hub, cache = saved("mixtral", tmp_path / "hub", max_shard_size="9KB"), tmp_path / "c0ffee"
    revisions = []

    def download(repo, revision, allow_patterns, **_):
        revisions.append(revision)
        cache.mkdir(exist_ok=True)
        for name in set(allow_patterns) & {path.name for path in hub.iterdir()}:
            shutil.copy(hub / name, cache)
        return str(cache)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert_is_block(MoE.from_pretrained("some/model", 1, revision="v1"), "mixtral")
    shards = json.loads((hub / INDEX).read_text())["weight_map"]
    needed = {shard for key, shard in shards.items() if "layers.1.block_sparse_moe" in key}
    assert {path.name for path in cache.glob("*.safetensors")} == needed < set(shards.values())
    assert revisions[0] == "v1" and set(revisions[1:]) == {"c0ffee"}


def test_an_untested_family_needs_its_options_and_may_be_transposed(tmp_path):
    block = model_of("mixtral").model.layers[1].mlp.state_dict()
    tensors = {f"ffn.{k}": (v.mT if v.ndim == 3 else v).contiguous() for k, v in block.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"no config\.json; pass top_k=, .*interleaved="):
        MoE.from_pretrained(tmp_path, "ffn")
    (tmp_path / "config.json").write_text('{"model_type": "new_moe"}')
    with pytest.raises(ValueError, match=r"'new_moe' is untested; pass interleaved=$"):
        MoE.from_pretrained(tmp_path, "ffn", **ROUTING)
    assert_is_block(MoE.from_pretrained(tmp_path, "ffn", **ROUTING, interleaved=False), "mixtral")


def test_experts_with_no_gate(tmp_path):
    up, down, x = (randn(*shape, dtype=FP32) for shape in ((24, 32), (32, 24), (5, 32)))
    tensors = {"experts.0.up_proj.weight": up, "experts.0.down_proj.weight": down}
    save_file(tensors | {"gate.weight": x[:1].clone()}, tmp_path / "model.safetensors")
    layer = MoE.from_pretrained(tmp_path, "", **ROUTING | {"top_k": 1, "activation": "relu2"})
    assert_rows(layer(x), (x @ up.T).relu().square() @ down.T)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("mixtral", {"quantization_config": {"quant_method": "hqq"}}, "quant_method is 'hqq'"),
        ("mixtral", {"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ("olmoe", {"norm_topk_prob": None}, "pass renormalize=$"),
        ("deepseek_v2", {"norm_topk_prob": True}, "pass renormalize=$"),
        ("deepseek_v3", {"topk_method": "new"}, "pass num_groups=$"),
    ],
)
def test_a_configuration_is_never_guessed_at(name, changes, cause, tmp_path):
    edit(saved(name, tmp_path) / "config.json", **changes)
    with pytest.raises(ValueError, match=cause):
        MoE.from_pretrained(tmp_path, 1)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("experts.2.w3.weight", None, r"has no model.*experts\.2\.w3\.weight"),
        ("experts.2.w3.weight", torch.ones(1, 32), r"shape \(1, 32\); it should be \(16, 32\)"),
        ("experts.2.w3.weight", torch.ones(16, 32).to(torch.float8_e4m3fn), "dtype F8_E4M3"),
        ("experts.2.w3.bias", torch.ones(16), r"no place for .*w3\.bias"),
        ("gate.weight", torch.ones(3, 32), r"no place for .*experts\.3"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(key, value, cause, tmp_path):
    file = saved("mixtral", tmp_path / "good") / "model.safetensors"
    tensors = load_file(file) | {f"model.layers.1.block_sparse_moe.{key}": value}
    save_file({k: v for k, v in tensors.items() if v is not None}, tmp_path / file.name)
    with pytest.raises(ValueError, match=cause):
        MoE.from_pretrained(tmp_path, 1, **ROUTING)


def test_wrong_places_and_damaged_files_are_named(tmp_path):
    def refused(cause, source=tmp_path, layer=1):
        with pytest.raises(ValueError, match=cause):
            MoE.from_pretrained(source, layer)

    refused("no file or folder", tmp_path / "absent")
    refused(r"no file .*model\.safetensors")
    index = saved("deepseek_v3", tmp_path, max_shard_size="9KB") / INDEX
    refused(r"layer 0 has no experts.*model\.layers\.1\.mlp", layer=0)
    shards = json.loads(index.read_text())["weight_map"]
    shard = tmp_path / shards["model.layers.1.mlp.gate.weight"]
    shard.write_bytes(shard.read_bytes()[:-9])
    refused(f"{shard.name} is damaged")
    edit(index, weight_map=shards | {"talker.1.mlp.experts.down_proj": shard.name})
    refused("ambiguous")
    edit(index, weight_map=shards | {"lm_head.weight": "../other.safetensors"})
    refused("a file beside it")
    index.write_text("{")
    refused("not valid JSON")


class PeakMemory(TorchFunctionMode):
    """The most resident bytes after any torch call, mapped files included."""

    peak = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        resident = Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]
        self.peak = max(self.peak, int(resident) * 1024)
        return result


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("fused", [False, True])
def test_loading_holds_no_second_copy(fused, tmp_path):
    shapes = {"gate_up_proj": (48, 1024, 1024), "down_proj": (48, 512, 1024)}
    if not fused:
        sizes = {"w1": (512, 1024), "w3": (512, 1024), "w2": (1024, 512)}
        shapes = {f"{e}.{name}.weight": sizes[name] for e in range(48) for name in sizes}
    shapes = {f"experts.{name}": shape for name, shape in shapes.items()}
    shapes["gate.weight"] = (48, 1024)
    file = tmp_path / "model.safetensors"
    save_file({name: torch.ones(shape, dtype=HALF) for name, shape in shapes.items()}, file)
    load = functools.partial(MoE.from_pretrained, file, "", **ROUTING, interleaved=fused)
    first = load(device="cpu")  # pays for imports
    with PeakMemory() as before:
        torch.empty(0)
    with PeakMemory() as during:
        second = load(device="cpu")
    assert torch.equal(first.w13, second.w13) and second.w2.eq(1).all()
    assert during.peak - before.peak < 1.2 * file.stat().st_size
    file.unlink()


@torch.no_grad()
def test_any_leading_dimensions_and_nan_rows():
    layer, x = deepseek_like(FP32), randn(24, 64, dtype=FP32)
    want = layer(x)
    assert torch.equal(layer(x.view(2, 3, 4, 64)), want.view(2, 3, 4, 64))
    assert_rows(layer(x[5]), want[5])
    assert layer(x[:0].view(3, 0, 64)).shape == (3, 0, 64)
    x[1::2] = torch.nan
    want[1::2] = torch.nan
    assert_rows(layer(x), want)
    if x.is_cuda:  # a CPU's BLAS rounds by how many rows an expert has
        assert torch.equal(layer(x)[::2], want[::2])


@pytest.mark.parametrize("grad", [False, True])
def test_it_traces_whole_for_any_token_count_and_refuses_backward(grad):
    torch._dynamo.reset()
    layer = deepseek_like(FP32)
    backend = "inductor" if DEVICE.type == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    with torch.set_grad_enabled(grad), torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (7, 21):
            x = randn(tokens, 64, dtype=FP32)
            assert_rows(compiled(x), layer(x))
    for call in (layer, compiled) if grad else ():
        with pytest.raises(RuntimeError, match="no backward"):
            call(x).sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 300])
@torch.no_grad()
def test_a_graph_replays_new_tokens(tokens):
    layer, x = deepseek_like(), randn(tokens, 64)
    graph, y = captured(lambda: layer(x))
    x.normal_()
    graph.replay()
    assert torch.equal(y, layer(x))
    layer.backend = "torch"
    assert_rows(y, layer(x), roundings=4)


def test_bad_arguments_are_named():
    layer = MoE(32, 16, 4, 2, device=DEVICE, dtype=HALF)
    with pytest.raises(ValueError, match=r"shape \(2, 16\); it should be \[\.\.\., 32\]"):
        layer(randn(2, 16))
    with pytest.raises(TypeError, match=r"x has dtype torch\.float32"):
        layer(randn(2, 32, dtype=FP32))
    with pytest.raises(ValueError, match="x is on meta"):
        layer(randn(2, 32).to("meta"))
    with pytest.raises(ValueError, match="pass shared_intermediate_size"):
        MoE(32, 16, 4, 2, shared_gate=True)
    with pytest.raises(ValueError, match="needs gated=True"):
        MoE(32, 16, 4, 2, activation="gpt_oss", gated=False)
