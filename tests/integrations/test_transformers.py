"""The Transformers back end, against Transformers' own loop over experts."""

import copy
import importlib
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from adapters import ATOL, logits, tokens, tuned
from moe_models import FAMILIES, build, on_ours
from support import DEVICE, GPU, captured, randn
from torch import nn
from transformers.activations import ACT2FN
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import use_experts_implementation

import segment_gemm as sg

ROOT = Path(__file__).parents[2]
each_family = pytest.mark.parametrize("family", FAMILIES)


def assert_close(got, want):
    torch.testing.assert_close(got, want, atol=ATOL, rtol=0)


def routed(rows=7, dtype=torch.float32):
    weights, ids = randn(rows, 4, dtype=torch.float32).softmax(1).topk(2)
    return randn(rows, 32, dtype=dtype), ids, weights


def experts_of(model):
    return model.model.layers[0].mlp.experts


@each_family
def test_logits_and_greedy_tokens_are_eagers(family):
    model, ids = on_ours(base := build(family)), tokens(2)
    how = {"gpt_oss": "fused gpt_oss", "nemotron_h": "fused relu2"}.get(family, "fused silu")
    assert list(sg.transformers_layers(model).values()) == [how] * 2
    assert sg.transformers_layers(base) == {}
    assert_close(logits(model, ids), logits(base, ids))
    options = {"max_new_tokens": 5, "do_sample": False, "use_cache": family != "nemotron_h"}
    assert torch.equal(model.generate(ids, **options), base.generate(ids, **options))


@each_family
def test_a_whole_model_compiles_to_one_graph(family):
    torch.compiler.reset()
    model, ids = on_ours(base := build(family)), tokens(2)
    backend = "inductor" if GPU and family == "mixtral" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    got, want = (logits(m, ids, use_cache=False) for m in (compiled, base))
    assert_close(got, want)
    assert torch.equal(got.argmax(2), want.argmax(2))


def test_from_pretrained_takes_the_name(tmp_path):
    (base := build()).save_pretrained(tmp_path)
    sg.register_transformers()
    model = tf.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="segment_gemm")
    assert list(sg.transformers_layers(model)) == [f"model.layers.{i}.mlp.experts" for i in (0, 1)]
    assert_close(logits(model.to(DEVICE), ids := tokens(2)), logits(base, ids))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@torch.no_grad()
def test_bf16_is_as_near_to_fp32_as_eager_is(family):
    base, (x, ids, weights) = build(family).bfloat16(), routed(64, torch.bfloat16)
    got = experts_of(on_ours(base))(x, ids, weights)
    eager = experts_of(base)(x, ids, weights)
    exact = experts_of(base.float())(x.float(), ids, weights)
    assert got.dtype == torch.bfloat16
    assert (got - exact).norm() < 1.2 * (eager - exact).norm()


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("swish", "fused silu"),
        ("gelu", "fused gelu"),
        ("gelu_new", "fused gelu_tanh"),
        ("gelu_pytorch_tanh", "fused gelu_tanh"),
        ("relu", "fused relu"),
        ("relu2", "fused relu2"),
        ("mish", "own gate"),
    ],
)
@torch.no_grad()
def test_activations(name, how):
    model, inputs = on_ours(base := build(hidden_act=name)), routed()
    assert set(sg.transformers_layers(model).values()) == {how}
    assert_close(experts_of(model)(*inputs), experts_of(base)(*inputs))


class Halved(nn.SiLU):
    def forward(self, x):
        return super().forward(x) / 2


@pytest.mark.parametrize("change", ["activation", "instance", "subclass"])
@torch.no_grad()
def test_a_gate_that_only_looks_known_runs_as_it_is(change):
    base, inputs = build("qwen3_moe" if change == "activation" else "gpt_oss"), routed()
    experts = experts_of(base)
    if change == "activation":
        experts.act_fn = Halved()
    elif change == "instance":
        experts._apply_gate = lambda y: y[:, ::2].tanh() * y[:, 1::2]
    else:
        gate = {"_apply_gate": lambda self, y: y[:, 24:].sin()}
        experts.__class__ = type(type(experts).__name__, (type(experts),), gate)
    model = on_ours(base)
    assert sg.transformers_layers(model)["model.layers.0.mlp.experts"] == "own gate"
    assert_close(experts_of(model)(*inputs), experts(*inputs))
    compiled = torch.compile(experts_of(model), fullgraph=True, backend="aot_eager")
    assert_close(compiled(*inputs), experts(*inputs))


@pytest.mark.parametrize(
    ("family", "name", "changes", "how"),
    [
        ("openai_privacy_filter", "OpenAIPrivacyFilter", {}, "fused gpt_oss"),
        ("minimax_m3_vl", "MiniMaxM3VL", {}, "fused gpt_oss"),
        ("deepseek_v4", "DeepseekV4", {}, "fused clamped_silu"),
        ("deepseek_v4", "DeepseekV4", {"act_fn": nn.ReLU()}, "own gate"),
        ("glm5_next", "Glm5NextText", {}, "fused clamped_silu"),
        ("hy_v4", "HYV4", {}, "fused clamped_silu"),
        ("hy_v4", "HYV4", {"swiglu_limit": -1.0}, "own gate"),
        ("hy_v4_vl", "HYV4VL", {}, "fused clamped_silu"),
        ("step3p7", "Step3p7", {"limit": 0.7}, "fused silu_then_clamp"),
        ("step3p7", "Step3p7", {"limit": None}, "fused silu"),
        ("bailing_hybrid", "BailingHybrid", {"limit": 0.7}, "fused silu_then_clamp"),
    ],
)
@torch.no_grad()
def test_the_other_clamped_gates_are_fused(family, name, changes, how):
    sg.register_transformers()
    source = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    config = SimpleNamespace(hidden_size=32, intermediate_size=24, moe_intermediate_size=24)
    config.num_local_experts, config.n_routed_experts, config.hidden_act = 4, 4, "silu"
    config.swiglu_alpha, config.swiglu_limit, config._experts_implementation = 1.3, 0.7, "eager"
    config.swiglu_limits, config.limit_after_act = None, True
    layer = [0] * ("limit" in changes)  # these families have a limit for each
    experts, inputs = getattr(source, f"{name}Experts")(config, *layer).to(DEVICE), routed()
    if not hasattr(experts, "has_gate"):
        pytest.skip("in this Transformers they take no back end")
    for parameter in experts.parameters():
        parameter.normal_(std=0.2)
    for attribute, value in changes.items():
        setattr(experts, attribute, value)
    want = experts(*inputs)
    config._experts_implementation = "segment_gemm"
    assert sg.transformers_layers(experts) == {"": how}
    assert_close(experts(*inputs), want)
    if family == "deepseek_v4":
        assert_close(torch.compile(experts, fullgraph=True, backend="aot_eager")(*inputs), want)


@use_experts_implementation(has_gate=False, has_bias=True, is_transposed=True)
class Normed(nn.Module):
    def __init__(self, config):
        super().__init__()
        shapes = {"up_proj": (32, 24), "up_proj_bias": (24,), "down_proj": (24, 32)}
        for name, shape in (shapes | {"down_proj_bias": (32,), "gain": (32,)}).items():
            setattr(self, name, nn.Parameter(randn(4, *shape, dtype=torch.float32, scale=0.3)))
        self.act_fn = ACT2FN[config.hidden_act]

    def _apply_post_expert_norm(self, rows, ids):
        return nn.functional.rms_norm(rows, (32,)) * self.gain[ids]

    def forward(self, x, ids, weights):
        h = torch.einsum("th,tkhi->tki", x, self.up_proj[ids]) + self.up_proj_bias[ids]
        y = torch.einsum("tki,tkih->tkh", self.act_fn(h), self.down_proj[ids])
        y = self._apply_post_expert_norm(y + self.down_proj_bias[ids], ids)
        return (y * weights[..., None]).sum(1)


@pytest.mark.parametrize(("name", "how"), [("gelu", "unfused gelu"), ("mish", "own activation")])
@torch.no_grad()
def test_a_norm_after_each_expert_and_slots_of_other_ranks(name, how):
    sg.register_transformers()
    config = SimpleNamespace(hidden_act=name, _experts_implementation="eager")
    experts, (x, ids, weights) = Normed(config), routed()
    experts.has_post_expert_norm = True
    foreign = torch.rand_like(weights) < 0.4
    want = experts(x, ids, weights.masked_fill(foreign, 0))
    config._experts_implementation = "segment_gemm"
    assert sg.transformers_layers(experts) == {"": f"{how}, own norm"}
    assert_close(experts(x, ids.masked_fill(foreign, 4), weights), want)


@torch.no_grad()
def test_keywords_other_dtypes_and_autocast():
    base, (x, ids, weights) = build(), routed(dtype=torch.bfloat16)
    ours, kept = experts_of(on_ours(base)), copy.deepcopy((x, ids, weights))
    with torch.autocast(DEVICE.type, torch.bfloat16):
        got = ours(hidden_states=x, top_k_index=ids, top_k_weights=weights)
    assert got.dtype == torch.bfloat16 and all(map(torch.equal, kept, (x, ids, weights)))
    want = experts_of(base)(x.float(), ids, weights)
    torch.testing.assert_close(got.float(), want, atol=0.03, rtol=0.02)


def test_weights_that_peft_swaps_in_are_read():
    base, ids = build(), tokens(2)
    oracle = tuned(base, target_modules=[], target_parameters=["gate_up_proj", "down_proj"])
    want = logits(oracle, ids)
    assert (want - logits(base, ids)).abs().max() > 5 * ATOL
    model = on_ours(oracle)
    assert list(sg.transformers_layers(model).values()) == ["fused silu"] * 2
    assert_close(logits(model, ids), want)


def assert_same_gradients(got, want):
    pairs = zip(got.named_parameters(), want.parameters(), strict=True)
    trained = [(name, own, right) for (name, own), right in pairs if right.grad is not None]
    assert trained
    for name, own, right in trained:
        assert (own.grad - right.grad).norm() <= 5 * ATOL * right.grad.norm() + 1e-7, name


@each_family
def test_gradients_are_eagers(family):
    model, ids = on_ours(base := build(family)), tokens(2)
    for each in (model, base):
        each(ids, labels=ids, use_cache=False).loss.backward()
    assert_same_gradients(model, base)


@pytest.mark.parametrize("parameters", [[], ["gate_up_proj", "down_proj"]])
def test_a_lora_is_trained_through_it_compiled(parameters):
    torch.compiler.reset()
    oracle, ids = tuned(build(num_hidden_layers=1), target_parameters=parameters), tokens(2)
    model = on_ours(oracle)
    call = model if parameters else torch.compile(model, fullgraph=True, backend="aot_eager")
    for each in (call, oracle):
        each(input_ids=ids, use_cache=False).logits.square().mean().backward()
    assert_same_gradients(model, oracle)


def test_gradients_with_a_norm_and_slots_of_other_ranks():
    sg.register_transformers()
    eager = Normed(SimpleNamespace(hidden_act="gelu", _experts_implementation="eager"))
    eager.has_post_expert_norm, (x, ids, weights) = True, routed()
    ours, foreign = copy.deepcopy(eager), torch.rand_like(weights) < 0.4
    ours.config._experts_implementation = "segment_gemm"
    eager(x, ids, weights.masked_fill(foreign, 0)).square().sum().backward()
    ours(
        x, ids.masked_fill(foreign, 4), weights.masked_fill(foreign, torch.nan)
    ).square().sum().backward()
    assert_same_gradients(ours, eager)


def test_fp8_experts_are_refused():
    experts = experts_of(on_ours(build())).to(torch.float8_e4m3fn)
    assert sg.transformers_layers(experts) == {}
    with pytest.raises(ValueError, match=r"float8_e4m3fn.*another experts_implementation"):
        ALL_FP8_EXPERTS_FUNCTIONS["segment_gemm"](experts, *routed())


@pytest.mark.gpu
@torch.no_grad()
def test_a_captured_block_follows_new_tokens():
    base, x = build(), randn(2, 5, 32, dtype=torch.float32)
    block = on_ours(base).model.layers[0].mlp
    graph, got = captured(lambda: block(x))
    x.normal_()
    graph.replay()
    assert_close(got, base.model.layers[0].mlp(x))


def test_without_transformers_only_registering_fails():
    code = "import sys; sys.modules['transformers'] = None; import segment_gemm as sg; print('in')"
    command = [sys.executable, "-c", f"{code}; sg.register_transformers()"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.stdout == "in\n" and "pip install 'transformers>=5.17'" in done.stderr


def test_the_benchmark_checks_and_times_every_contender(tmp_path):
    path = tmp_path / "figures.json"
    main = importlib.import_module("moe_model").main
    assert main(["--tiny", "--layers", "1", "--json", str(path)]) == 0
    results = json.loads(path.read_text())
    assert results["decode 16: batched_mm / segment_gemm"] > 0
    assert sum(label.endswith("added") for label in results) == 2
    assert len(results["checks"]) >= 7
