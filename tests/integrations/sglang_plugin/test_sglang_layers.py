"""Results of the layers that the plug-in takes over."""

import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from sglang_models import FORMATS, LLAMA, QWEN, silu_gate

import segment_gemm as sg

BACKENDS = ["csgmv", "triton", "triton_v2"]
MIXED = (3, 2, 4, 1), ("r5", None, "r24", "q and down")


def calls_of(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append((a, k)) or real(*a, **k))
    return calls


def with_experts(monkeypatch, **options):
    """Qwen's expert layers are then built as another model would build them."""
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
    from sglang.srt.models import qwen3_moe

    monkeypatch.setattr(qwen3_moe, "get_moe_impl_class", lambda _: partial(FusedMoE, **options))


@pytest.mark.parametrize("backend", BACKENDS)
def test_llama_with_mixed_ranks_and_more_adapters_than_slots(ranks, backend, monkeypatch):
    calls = calls_of(monkeypatch, sg.lora, "linear")
    engine = ranks.check_whole(LLAMA, lora_backend=backend)
    assert "took over: 8 linear layers with LoRA." in engine.line
    assert len(calls) == 8 * 2 * 3  # the batch with no adapter runs only SGLang's base layers
    engine.check_graphs()


@pytest.mark.parametrize("backend", BACKENDS)
def test_experts_with_adapters(ranks, backend):
    engine = ranks.check_whole(QWEN, lora_backend=backend)
    assert "took over: 2 expert layers with LoRA, 4 linear layers with LoRA." in engine.line
    engine.check_graphs(width=3)


@pytest.mark.parametrize(
    "options",
    [
        {"targets": ()},
        {"targets": ("q_proj", "v_proj")},
        {
            "targets": ("q_proj", "v_proj"),
            "lora_backend": "triton_v2",
            "moe_runner_backend": "lora_triton",
        },
    ],
)
def test_experts_without_adapters(ranks, options, monkeypatch):
    calls = calls_of(monkeypatch, sg.moe, "fused_experts")
    assert "took over: 2 expert layers" in ranks.check_whole(QWEN, **options).line
    assert len(calls) == 2 * 2 * 4


def test_two_ranks(ranks, tmp_path):
    command = [sys.executable, ranks.__file__, tmp_path]
    started = [subprocess.Popen([*command, str(rank), "2"]) for rank in range(2)]
    try:
        assert [rank.wait(300) for rank in started] == [0, 0]
    finally:
        for rank in started:
            rank.kill()


def test_padded_slots_store_b_with_the_rank_first(ranks, monkeypatch):
    monkeypatch.setattr("segment_gemm.integrations.engine.slots.keeps_rank_first", lambda *_: True)
    engine = ranks.check_whole(QWEN)
    held = engine.manager.memory_pool.B_buffer
    assert all(b.mT.is_contiguous() for layers in held.values() for b in layers)


def test_an_eager_step_may_be_long_or_padded(ranks):
    engine = ranks.Engine(LLAMA)
    with torch.inference_mode():  # as in some of SGLang's warm-up runs
        adapters = engine.select([1, 2100], ["r5", "r8"])
    engine.check_mlp(adapters)
    engine.check_mlp(engine.select([2, 1], ["r16", "r5"]) + [None] * 5)


def test_a_step_is_refilled_only_if_its_slots_or_their_ranks_change(ranks, monkeypatch):
    engine = ranks.Engine(LLAMA)
    plans, slots = calls_of(monkeypatch, sg.lora, "plan"), engine.manager.memory_pool
    for lengths, count in (((2, 1), 1), ((2, 1), 1), ((1, 2), 2)):
        engine.check_mlp(engine.select(lengths, ["r5", None]))
        assert len(plans) == count
    slot = slots.get_buffer_id(engine.ids["r5"])
    engine.manager.fetch_new_loras({None, *(engine.ids[name] for name in ("r5", "r8", "r16"))})
    engine.manager.fetch_new_loras({None, *(engine.ids[name] for name in ("r24", "r8", "r16"))})
    assert slots.get_buffer_id(engine.ids["r24"]) == slot
    engine.check_mlp(engine.select((1, 2), ["r24", None]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_decode_step_like_the_last_is_not_prepared_again(ranks, backend, monkeypatch):
    engine, decode = ranks.Engine(LLAMA, lora_backend=backend), ranks.ForwardMode.DECODE
    engine.manager.init_decode_cuda_graph_batch_info(4, 1)
    graph = engine.captured([1] * 4, decode)
    prepared = calls_of(
        monkeypatch, engine.manager.lora_backend.prepare_lora_batch.__self__, "_prepare"
    )

    def step(adapters):
        rows = engine.select([1] * len(adapters), adapters, decode)
        engine.check_mlp(rows + [None] * (4 - len(rows)), graph)
        return len(prepared)

    steps = ["r5", None, "r8"], ["r5", None, "r8"], ["r5", None], ["r8", None], ["r8", None]
    assert [*map(step, steps)] == [1, 1, 2, 3, 3]
    engine.check_mlp(engine.select((3, 2), ["r8", None]))
    assert step(["r8", None]) == 5
    engine.manager.reset_lora_batch()
    assert step(["r8", None]) == 6


def test_the_head_stays_right_on_sglangs_kernels(ranks):
    engine = ranks.Engine(LLAMA, ("_proj", "lm_head"), "float16", ranks.PATTERNS)
    assert "left to SGLang: 1 ParallelLMHeadWithLoRA, as it has no kernels" in engine.line
    engine.check_model(ranks.BATCHES[::2])


@pytest.mark.parametrize(
    "model,name",  # SGLang's Llama does not load the scales of blocks
    [(QWEN, "fp8 blocks"), (LLAMA, "fp8 channels"), (LLAMA, "fp8 tensors")],
)
def test_fp8_linear_layers_are_read_in_place(ranks, model, name, monkeypatch):
    # As on a GPU, where each of a merged layer's tensors then keeps its own scale.
    monkeypatch.setattr("sglang.srt.layers.quantization.fp8.cutlass_fp8_supported", lambda: True)
    engine = ranks.Engine(model | {"quantization_config": FORMATS[name]}, dtype="bfloat16")
    assert engine.line.endswith("linear layers with LoRA. It left to SGLang: nothing.")
    calls, attention = calls_of(monkeypatch, sg.lora, "linear"), engine.layer.self_attn
    merged = [*map(engine.files.merged, engine.select(*MIXED))]
    for layer, parts in ((attention.qkv_proj, "qkv"), (attention.o_proj, "o")):
        x = torch.randn(len(merged), layer.lora_a.shape[-1]).bfloat16()
        paths = [f"model.layers.0.self_attn.{part}_proj" for part in parts]
        want = [
            torch.cat([F.linear(row, own[f"{p}.weight"], own.get(f"{p}.bias")) for p in paths])
            for row, own in zip(x.float(), merged, strict=True)
        ]
        with engine.runner.model_context():
            ranks.assert_near(layer(x)[0], torch.stack(want), 0.04)  # the rows are rounded to FP8
        assert calls[-1][0][1].data_ptr() == layer.base_layer.weight.data_ptr()


def test_4_bit_layers_keep_sglangs_base(ranks, monkeypatch):
    engine = ranks.Engine(LLAMA | {"quantization_config": FORMATS["awq"]}, dtype="float16")
    assert "with LoRA (the adapters only)." in engine.line
    held, mlp = engine.files.weights, engine.layer.mlp
    for layer, names in ((mlp.gate_up_proj, ("gate", "up")), (mlp.down_proj, ("down",))):
        weight = torch.cat([held[f"model.layers.0.mlp.{n}_proj.weight"] for n in names]).half()
        product = lambda _, x, bias, weight=weight: F.linear(x, weight, bias)  # noqa: E731
        monkeypatch.setattr(layer.base_layer.quant_method, "apply", product)  # it needs a GPU
    engine.check_mlp(engine.select(*MIXED))


@pytest.mark.parametrize("name", ["fp8 blocks", "fp8 channels"])
@pytest.mark.parametrize(
    "options",
    [{"targets": ()}, {}, {"lora_backend": "triton_v2", "moe_runner_backend": "lora_triton"}],
)
def test_fp8_experts(ranks, name, options):
    config = QWEN | {"quantization_config": FORMATS[name]}
    engine = ranks.Engine(config, dtype="bfloat16", **options)
    assert "took over: 2 expert layers" in engine.line
    engine.tolerance = 0.08  # the rows are rounded to FP8 twice
    engine.check_mlp(engine.select(*MIXED))


def gpt_oss_gate(gate, up):
    gate = gate.clamp(max=0.9)
    return gate * torch.sigmoid(1.3 * gate) * (up.clamp(-0.9, 0.9) + 1)


CLAMPED = {"gemm1_alpha": 1.3, "gemm1_clamp_limit": 0.9}


@pytest.mark.parametrize(
    "options,arithmetic",
    [
        ({"activation": "gelu"}, {"gate": lambda gate, up: F.gelu(gate) * up}),
        (
            {"swiglu_limit": 0.9},
            {"gate": lambda g, u: F.silu(g.clamp(max=0.9)) * u.clamp(-0.9, 0.9)},
        ),
        (
            {"gemm1_clamp_limit": 0.9},
            {"gate": lambda g, u: F.silu(g).clamp(max=0.9) * u.clamp(-0.9, 0.9)},
        ),
        ({"routed_scaling_factor": 2.5}, {"factor": 2.5}),
        ({"apply_router_weight_on_input": True}, {"on_input": True}),
        (CLAMPED | {"gate_up_interleaved": False}, {"gate": gpt_oss_gate}),
        (CLAMPED | {"gate_up_interleaved": True}, {"gate": gpt_oss_gate}),
    ],
)
def test_other_experts_arithmetic(ranks, options, arithmetic, monkeypatch):
    with_experts(monkeypatch, **options)
    engine = ranks.Engine(QWEN)
    assert "took over: 2 expert layers with LoRA" in engine.line
    if options.get("gate_up_interleaved"):
        w13 = engine.layer.mlp.experts.base_layer.w13_weight
        w13.copy_(torch.stack(w13.chunk(2, 1), 2).flatten(1, 2))
    engine.check_mlp(engine.select(*MIXED), **arithmetic)


def test_experts_follow_weights_that_sglang_replaces_or_interleaves(ranks):
    engine = ranks.Engine(QWEN, targets=())
    layer = engine.layer.mlp.experts
    w13 = torch.stack(layer.w13_weight.chunk(2, 1), 2).flatten(1, 2)
    layer.w13_weight = torch.nn.Parameter(w13, requires_grad=False)
    layer.quant_method.w13_swiglu_interleaved = True
    layer.w2_weight_bias = torch.ones(4, 128)
    x = torch.randn(5, 128)
    ranks.assert_near(engine.mlp(x), engine.files.mlp(x, [None] * 5, silu_gate) + 1, 1e-4)


def test_experts_with_no_gate(ranks):
    from segment_gemm.integrations.sglang.takeover import take_over

    engine = ranks.Engine(QWEN, targets=())
    layer, config = engine.layer.mlp.experts, engine.layer.mlp.experts.moe_runner_config
    layer.w13_weight.data = layer.w13_weight.chunk(2, 1)[0]
    config.is_gated, config.activation = False, "relu2"
    assert "took over: 2 expert layers." in take_over(engine.runner.model, None, ("moe",))
    engine.check_mlp([None] * 5, gate=lambda gate, up: gate.relu() ** 2)


def test_rows_that_arrive_in_fp8_go_to_sglang(ranks, monkeypatch):
    from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput

    layer = ranks.Engine(QWEN, targets=()).layer.mlp.experts
    y, rows = torch.ones(1, 128), (torch.zeros(1, 128).to(torch.float8_e4m3fn), torch.ones(1, 1))
    monkeypatch.setattr(layer.quant_method, "apply", lambda **_: StandardCombineInput(y))
    assert layer(y * torch.nan, None, pre_quant_input=rows).equal(y)
