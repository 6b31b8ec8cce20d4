"""What stays with SGLang, what the log says, and what a failure leaves behind."""

import pytest
from sglang_models import LLAMA, QWEN
from test_sglang_layers import MIXED, calls_of, with_experts

import segment_gemm as sg


def assert_stock(engine):
    """Its adapters are laid out for SGLang's kernels, and no method is ours."""
    assert not engine.manager.memory_pool.max_rank_spaced_layout
    assert "forward_with_base" not in vars(engine.manager.lora_backend)
    assert all(b.is_contiguous() for b in engine.manager.memory_pool.B_buffer["qkv_proj"])


def with_parts(monkeypatch, *parts):
    from segment_gemm.integrations.sglang import takeover

    real = takeover.take_over
    monkeypatch.setattr(takeover, "take_over", lambda model, loras, _: real(model, loras, parts))


def test_without_its_part_sglangs_own_kernels_are_right(ranks, monkeypatch):
    with_parts(monkeypatch, "moe", "moe4")
    engine = ranks.Engine(LLAMA, dtype="float16")
    assert engine.line.endswith(
        "8 linear layers with LoRA, as SEGMENT_GEMM_SGLANG leaves out lora."
    )
    assert_stock(engine)
    engine.check_mlp(engine.select(*MIXED))


def test_experts_take_adapters_without_the_linear_layers(ranks, monkeypatch):
    with_parts(monkeypatch, "moe")
    engine = ranks.Engine(QWEN)
    assert "took over: 2 expert layers with LoRA. It left to SGLang: 4 linear" in engine.line
    assert_stock(engine)
    engine.check_mlp(engine.select(*MIXED))


def test_a_back_end_of_the_users_choice(ranks):
    engine = ranks.Engine(LLAMA, lora_backend="torch_native")
    assert "8 linear layers with LoRA, as lora_backend is torch_native, and not" in engine.line
    assert_stock(engine)
    engine.check_model(ranks.BATCHES[::2])


@pytest.mark.parametrize(
    "options,why",
    [
        ({"activation": "situ"}, "it has no gated situ"),
        ({"gemm1_alpha": 1.5}, "it has no gated silu with gemm1_alpha."),
        ({"no_combine": True, "inplace": False}, "the model sets no_combine"),
        ({"gemm1_beta": 2.0}, "the model sets gemm1_beta"),
        (
            {"apply_router_weight_on_input": True, "routed_scaling_factor": 2.0},
            "their routing weights apply to the input",
        ),
    ],
)
def test_experts_that_ask_for_more(ranks, options, why, monkeypatch):
    with_experts(monkeypatch, **options)
    engine = ranks.Engine(QWEN, targets=())
    assert f"took over: nothing. It left to SGLang: 2 expert layers, as {why}" in engine.line
    assert "run_moe_core" not in vars(engine.layer.mlp.experts)


def test_experts_of_a_runner_that_repacks_them(ranks):
    engine = ranks.Engine(QWEN, lora_backend="triton_v2", moe_runner_backend="lora_marlin")
    assert "2 expert layers with LoRA, as moe_runner_backend is lora_marlin" in engine.line


def test_one_unknown_linear_layer_keeps_them_all_with_sglang(ranks, monkeypatch):
    from sglang.srt.lora import layers

    other = type("Other", (layers.RowParallelLinearWithLoRA,), {})
    monkeypatch.setattr(layers, "RowParallelLinearWithLoRA", other)
    engine = ranks.Engine(LLAMA)
    assert engine.line.endswith("8 linear layers with LoRA, as Other has a forward of its own.")
    assert_stock(engine)


@pytest.mark.parametrize("backend", ["csgmv", "triton_v2"])
def test_deterministic_mode_runs_every_batch_on_the_same_kernels(ranks, backend, monkeypatch):
    from sglang.srt.runtime_context import get_exec

    from segment_gemm.integrations.sglang import takeover

    def take_over(*args, real=takeover.take_over):
        with get_exec().deterministic.override(enable_deterministic_inference=True):
            return real(*args)

    modes = []
    monkeypatch.setattr(takeover, "take_over", take_over)
    monkeypatch.setattr(sg.moe, "warmup", lambda *_, **__: modes.append(sg.is_batch_invariant()))
    linears, experts = (
        calls_of(monkeypatch, sg.lora, "linear"),
        calls_of(monkeypatch, sg.moe, "fused_experts"),
    )
    try:
        ranks.Engine(QWEN, lora_backend=backend).check_model([((5, 2), (None, None))])
    finally:
        sg.set_batch_invariant(False)
    assert modes and all(modes)
    assert len(linears) == 8 and [options["lora"] is None for _, options in experts] == [False] * 4


def test_another_gpu(ranks, monkeypatch):
    monkeypatch.setattr(ranks.startup, "is_hopper", lambda device: False)
    engine = ranks.Engine(LLAMA)
    assert engine.line.startswith("segment_gemm takes over nothing, as its kernels are tuned only")
    assert_stock(engine)


def test_a_release_that_has_changed_a_hook(ranks, monkeypatch):
    from sglang.srt.layers.moe.moe_runner.runner import MoeRunner

    monkeypatch.setattr(MoeRunner, "run", lambda self, a, b, lora_info=None, scale=1: None)
    engine = ranks.Engine(LLAMA)
    assert "nothing, as in SGLang 1.0.1" in engine.line and "a new parameter, scale" in engine.line
    assert_stock(engine)


def test_a_failure_to_compile_stops_start_up(ranks, monkeypatch):
    monkeypatch.setattr(sg.moe, "warmup", lambda *_, **__: open("/no/compiler"))
    with pytest.raises(FileNotFoundError, match="/no/compiler"):
        ranks.Engine(QWEN)


def test_layers_of_one_shape_are_compiled_once(ranks, monkeypatch):
    calls = calls_of(monkeypatch, sg.moe, "warmup")
    ranks.Engine(QWEN)
    assert [options["lora"] is None for _, options in calls] == [True, False]
