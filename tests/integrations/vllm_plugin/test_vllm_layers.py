"""The plug-in against vLLM's real layer classes. `vllm_ranks` holds the layers and references."""

import os
import subprocess
import sys

import pytest
import torch

import segment_gemm as sg

LINEAR = ["merged qkv", "qkv", "gate and up", "three slices", "column", "row", "replicated"]
GATED = ["silu", "gelu", "gelu_tanh", "swigluoai", "swigluoai_uninterleave", "swiglustep"]
GATED += ["clamped silu"]
UNGATED = ["silu_no_mul", "gelu_no_mul", "gelu_tanh_no_mul", "relu2_no_mul"]


def calls_of(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(k) or function(*a, **k))
    return calls


@pytest.mark.parametrize("kind", LINEAR)
def test_linear_layers(engine, monkeypatch, kind):
    calls = calls_of(monkeypatch, sg.lora, "add_delta" if kind == "replicated" else "linear")
    engine.check_linear(kind)
    assert len(calls) == 4, "2-D and 3-D inputs reach our call, and batches with no adapter do not"


def test_two_ranks(engine, tmp_path):
    command, env = [sys.executable, engine.__file__, tmp_path / "store"], dict(os.environ)
    env |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
    ranks = [subprocess.Popen([*command, str(rank), "2"], env=env) for rank in range(2)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_ranks_follow_what_is_loaded(engine, monkeypatch):
    case, calls = engine.Linear("merged qkv"), calls_of(monkeypatch, sg.lora, "linear")
    case.load(3, 5, skipped=0)  # over an adapter of rank 16
    case.layer.reset_lora(0)
    case.deltas[0] = 0
    engine.select(case.layer, engine.TOKENS)
    case.check(engine.TOKENS)
    assert calls[0]["ranks"].tolist() == [0, 0, 3, 5]


def test_padded_rows_do_not_keep_an_earlier_steps_adapters(engine):
    case = engine.Linear("row")
    engine.select(case.layer, engine.TOKENS)
    engine.select(case.layer, [3, 11])
    case.check([3, 11, 0, 0, 0, 0])


@pytest.mark.parametrize("kind", ["merged qkv", "replicated"])
def test_one_compiled_graph_serves_every_batch(engine, kind):
    case, graphs = engine.Linear(kind), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(case.layer, backend=backend, fullgraph=True, dynamic=True)
    for tokens in ([0, 0, 0], engine.TOKENS, [3, 3], [0] * 5):
        engine.select(case.layer, tokens)
        case.check(tokens, (1,), compiled)
    assert len(graphs) == 1


def test_a_quantised_base_layer_keeps_its_own_product(engine, monkeypatch):
    class Method(engine.linear.UnquantizedLinearMethod):
        def apply(self, layer, x, bias=None):
            return super().apply(layer, x, bias) + 1

    monkeypatch.setattr(engine.linear, "UnquantizedLinearMethod", Method)
    case = engine.Linear("gate and up")
    case.bias += 1
    engine.select(case.layer, engine.TOKENS)
    case.check(engine.TOKENS, (1,))
    assert "1 linear layers with LoRA (the adapters only)" in case.line


def test_vllms_own_metadata_is_kept_only_for_layers_that_it_still_runs(engine, monkeypatch):
    ours = engine.Linear("column")
    stock = engine.Linear("column", ("moe",))
    sharded = engine.Linear("column", fully_sharded_loras=True)
    assert stock.line.endswith("1 linear layers with LoRA, as SEGMENT_GEMM_VLLM leaves out lora.")
    assert sharded.line.endswith("as fully_sharded_loras is set.")
    for case in (ours, stock, sharded):
        engine.select(case.layer, engine.TOKENS)
    assert "indices_len" not in vars(ours.layer.punica_wrapper)
    slots = [-1 if slot is None else slot for slot in engine.slots_of(engine.TOKENS)]
    for case in (stock, sharded):
        assert case.layer.punica_wrapper.token_lora_indices.tolist() == slots
    calls = []
    monkeypatch.setattr(stock.layer.punica_wrapper, "add_lora_linear", lambda *a: calls.append(a))
    stock.layer(torch.randn(len(slots), engine.HIDDEN))
    assert len(calls) == 1


@pytest.mark.parametrize("lora", [None, "2d"])
@pytest.mark.parametrize("activation", GATED + UNGATED)
def test_experts_activations(engine, activation, lora):
    engine.check_experts(activation, lora, bias=True)


@pytest.mark.parametrize("lora", ["3d", "shared"])
@pytest.mark.parametrize("activation", ["silu", "swigluoai"])
def test_experts_other_adapter_layouts(engine, activation, lora):
    engine.check_experts(activation, lora)


@pytest.mark.parametrize("lora", [None, "2d"])
def test_experts_with_the_routing_weight_on_their_input(engine, lora):
    engine.check_experts(lora=lora, on_input=True)


@pytest.mark.parametrize("lora", ["2d", "3d", "shared"])
@pytest.mark.parametrize("activation", ["silu", "swigluoai"])
def test_experts_slots_that_keep_the_rank_first(engine, monkeypatch, activation, lora):
    monkeypatch.setattr("segment_gemm.integrations.engine.slots.keeps_rank_first", lambda *_: True)
    kernel = engine.check_experts(activation, lora).quant_method.moe_kernel.fused_experts
    w13, w2 = kernel._lora_context.w13_lora_b_stacked, kernel._lora_context.w2_lora_b_stacked
    assert w2[0].mT.is_contiguous()
    assert w13[0].mT.is_contiguous() == (activation == "silu" or lora == "3d")


def test_experts_with_no_adapter_in_the_batch_launch_none(engine, monkeypatch):
    calls = calls_of(monkeypatch, sg.moe, "fused_experts")
    engine.check_experts(lora="2d")
    assert [call["lora"] is None for call in calls] == [False, True]


def test_block_fp8_experts(engine):
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    if engine.vllm.__version_tuple__ < (0, 35):
        pytest.skip("this release has no way in for FP8 experts")
    quantization = Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128])
    layer = engine.moe_layer(inner=128, quant_config=quantization, params_dtype=torch.bfloat16)
    held, whole = layer.routed_experts, []
    for name in ("w13_weight", "w2_weight"):
        whole.append(w := engine.randn(*getattr(held, name).shape))
        values, scales = sg.quantize_fp8(w, (128, 128))
        getattr(held, name).copy_(values)
        getattr(held, f"{name}_scale_inv").copy_(scales)
    held.quant_method.process_weights_after_loading(held)
    assert "over: 1 expert layers." in engine.takeover.take_over([layer], engine.BOTH)
    x, logits = torch.randn(9, engine.HIDDEN).bfloat16(), torch.randn(9, 4)
    want = torch.zeros(x.shape)
    for t, row in enumerate(x.float()):
        for weight, e in zip(*logits[t].softmax(-1).topk(2), strict=True):
            want[t] += weight * whole[1][e] @ engine.GATES["silu"](whole[0][e] @ row)
    with engine.set_forward_context(None, engine.config.get_current_vllm_config()):
        engine.assert_near(layer(x, logits), want, tolerance=0.1)


@pytest.mark.parametrize(
    "options,reason",
    [
        ({"swiglu_limit": 10.0, "swiglu_alpha": 1.5}, "no silu activation with an alpha of 1.5"),
        ({"activation": "situ"}, "it has no situ activation"),
        ({"activation": "swigluoai_uninterleave", "swiglu_limit": 7.0}, "a beta of None"),
    ],
)
def test_experts_that_we_cannot_compute_get_vllms_own_choice(engine, monkeypatch, options, reason):
    from segment_gemm.integrations.vllm.experts import unquantized

    choice = unquantized.UnquantizedMoeBackend.OOT, None
    monkeypatch.setattr(unquantized, "select_unquantized_moe_backend", lambda config: choice)
    layer = engine.moe_layer(**options)
    assert layer.routed_experts.quant_method.experts_cls is None
    line = engine.takeover.take_over([layer], engine.BOTH)
    assert "took over: nothing" in line and reason in line


@pytest.mark.parametrize("name", ["post_gemm2_hook", "defer_finalize", "a_later_releases_flag"])
def test_experts_that_a_model_asks_for_more_run_in_vllms_kernels(engine, monkeypatch, name):
    held = engine.check_experts()
    kernel, stock = held.quant_method.moe_kernel.fused_experts, object()
    setattr(kernel, name, True)
    monkeypatch.setattr(type(kernel).__base__, "apply", lambda *_, **__: stock)
    assert kernel.apply() is stock
    assert engine.takeover.take_over([held], engine.BOTH).endswith(f"the model sets {name}.")


def test_experts_built_with_an_option_run_in_vllms_kernels(engine, monkeypatch):
    built = engine.check_experts().quant_method.moe_kernel.fused_experts
    cls, configs = type(built), (built.moe_config, built.quant_config)
    build = cls.__base__.__init__
    monkeypatch.setattr(cls.__base__, "__init__", lambda self, *a, **_: build(self, *a))
    assert cls(*configs, defer_finalize=False).why_not() == ""
    assert cls(*configs, defer_finalize=True).why_not() == "the model sets defer_finalize"
