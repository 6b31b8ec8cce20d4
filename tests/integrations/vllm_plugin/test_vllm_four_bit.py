"""4-bit experts, from a checkpoint's tensors through vLLM's own loaders to fp32's result."""

import copy
from operator import attrgetter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import segment_gemm as sg

FORMATS = [
    "gpt-oss",
    "compressed mxfp4",
    "compressed int4",
    "compressed int4 with zero points",
    "compressed int4 by rows",
    "awq",
    "gptq",
    "gptq by rows",
]


@pytest.fixture
def checkpoints(engine):
    import vllm_checkpoints

    torch.manual_seed(0)
    return vllm_checkpoints


def assert_left(engine, layer, reason, parts=("moe4",)):
    method = layer.routed_experts.quant_method
    assert type(method).__module__.startswith("vllm.")
    assert method.experts_cls.__module__.startswith("vllm.")
    line = engine.takeover.take_over([layer], parts)
    assert (
        line == f"segment_gemm took over: nothing. It left to vLLM: 1 expert layers, as {reason}."
    )


@pytest.mark.parametrize("adapters", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format(engine, checkpoints, name, adapters):
    lora = ("3d" if name == "gpt-oss" else "2d") if adapters else None
    held = engine.check_4bit(name, lora=lora)
    kept = {own.partition("_")[2] for own, values in held.named_parameters() if values.numel()}
    kept.discard("weight_shape")
    assert kept == {"weight", "packed_scales"} | ({"bias"} if name == "gpt-oss" else set())


@pytest.mark.parametrize(
    "name,options",
    [
        ("gptq", {"bias": True}),
        ("compressed int4", {"bias": True, "activation": "swigluoai_uninterleave", "lora": "3d"}),
        ("awq", {"activation": "relu2_no_mul", "lora": "2d"}),
        ("compressed mxfp4", {"on_input": True, "lora": "shared"}),
    ],
)
def test_other_gates_biases_and_adapters(engine, checkpoints, name, options):
    engine.check_4bit(name, **options)


@pytest.mark.parametrize("name", ["gpt-oss", "awq"])
def test_vllms_copies_are_freed_even_if_a_loader_holds_them(engine, checkpoints, name):
    held = engine.moe_layer(
        inner=128, quant_config=engine.CHECKPOINTS[name].config()
    ).routed_experts
    loaded = [parameter.zero_() for parameter in held.parameters()]
    held.quant_method.process_weights_after_loading(held)
    assert loaded and not any(parameter.untyped_storage().nbytes() for parameter in loaded)
    w13, _ = held.quant_method.moe_kernel.fused_experts.packed
    assert w13.shape == (4, 256, engine.HIDDEN), "with none of Marlin's padding"


def test_each_encoding_is_compiled_once(engine, checkpoints, monkeypatch):
    layers, calls = [], []
    for group in (32, 64, 32):
        layers.append(engine.moe_layer(inner=128, quant_config=checkpoints.Gptq(group).config()))
        layers[-1].routed_experts.quant_method.process_weights_after_loading(
            layers[-1].routed_experts
        )
    monkeypatch.setattr(sg.moe, "warmup", lambda *_, packed, **__: calls.append(packed))
    engine.takeover.take_over(layers, ("moe4",))
    kernels = [layer.routed_experts.quant_method.moe_kernel for layer in layers[:2]]
    assert calls == [kernel.fused_experts.packed for kernel in kernels]


def test_without_its_part_they_stay_with_vllm(engine, checkpoints, monkeypatch):
    from segment_gemm.integrations.vllm import four_bit

    monkeypatch.setattr(four_bit.RoutedExperts, "_get_quant_method", four_bit._stock_method)
    layer = engine.moe_layer(quant_config=checkpoints.Gptq().config())
    assert_left(engine, layer, "SEGMENT_GEMM_VLLM leaves out moe4", engine.BOTH)


def asking_for_rows(engine, name, by_checkpoint, **by_user):
    """The checkpoint of that `name`, with vLLM's `quantization_config` set to `by_user`."""
    import vllm
    from vllm.config.quantization import QuantizationConfigArgs
    from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig

    if vllm.__version_tuple__[:2] < (0, 36):
        pytest.skip("this release cannot ask for FP8 rows by token")
    checkpoint = copy.copy(engine.CHECKPOINTS[name])
    checkpoint.tolerance = 0.15
    if by_checkpoint:
        checkpoint.rows = {"type": "float", "num_bits": 8, "dynamic": True} | by_checkpoint
    settings = checkpoint.config()
    checkpoint.config = lambda: settings
    if by_user:
        args = QuantizationConfigArgs(**by_user)
        settings.online_quantization_config = OnlineQuantizationConfig(args)
    return checkpoint


BY_TOKEN = {"activation": "fp8_per_token"}


@pytest.mark.parametrize(
    "name,by_checkpoint,by_user,dtype",
    [
        ("compressed mxfp4", None, {}, None),
        ("compressed mxfp4", {"strategy": "token"}, {}, torch.float8_e4m3fn),
        ("compressed mxfp4", {"strategy": "token"}, {"moe": {"activation": None}}, None),
        ("compressed mxfp4", None, {"moe": BY_TOKEN}, torch.float8_e4m3fn),
        ("gpt-oss", None, {"moe": BY_TOKEN}, torch.float8_e4m3fn),
    ],
)
def test_rows_are_fp8_only_if_the_checkpoint_or_the_user_asks(
    engine, name, by_checkpoint, by_user, dtype
):
    checkpoint = asking_for_rows(engine, name, by_checkpoint, **by_user)
    options = {"activation": "swigluoai", "bias": True, "lora": "3d"} if name == "gpt-oss" else {}
    with (
        mock.patch.object(sg.moe, "fused_experts", wraps=sg.moe.fused_experts) as run,
        mock.patch.object(sg.moe, "warmup", wraps=sg.moe.warmup) as warmup,
    ):
        engine.check_experts(checkpoint=checkpoint, **options)
    for calls in (run.call_args_list, warmup.call_args_list):
        assert {call.kwargs["row_dtype"] for call in calls} == {dtype}


OTHER_ROWS = "their rows are quantised, and not to FP8 by token beside MXFP4 weights"


@pytest.mark.parametrize(
    "name,by_checkpoint,by_user,reason",
    [
        ("compressed mxfp4", {"strategy": "group", "group_size": 128}, {}, OTHER_ROWS),
        ("compressed int4", None, {"moe": BY_TOKEN}, OTHER_ROWS),
        ("compressed int4", None, {"linear": "fp8_per_tensor"}, "quantization_config is set"),
    ],
)
def test_other_rows_stay_with_vllm(engine, name, by_checkpoint, by_user, reason):
    checkpoint = asking_for_rows(engine, name, by_checkpoint, **by_user)
    assert_left(engine, engine.moe_layer(inner=128, quant_config=checkpoint.config()), reason)


def test_a_clamped_gate(engine):
    engine.check_4bit(
        "awq",
        activation="clamped silu",
        lora="2d",
    )


@pytest.mark.parametrize(
    "kind,stored,options,reason",
    [
        ("Gptq", {"bits": 8}, {}, "they have 8 bits"),
        ("CompressedInt4", {"bits": 8}, {}, "they have 8 bits"),
        ("Awq", {}, {}, "they have no zero points"),
        (
            "Gptq",
            {},
            {"swiglu_limit": 0.0},
            "it has no silu activation with an alpha of None, a beta of None and a limit of 0.0",
        ),
        (
            "CompressedMxfp4",
            {},
            {"inner": 48},
            "their sizes on each rank are not multiples of their groups of 32",
        ),
    ],
)
def test_experts_that_we_cannot_compute_stay_with_vllm(
    engine, checkpoints, kind, stored, options, reason
):
    layer = engine.moe_layer(quant_config=getattr(checkpoints, kind)(**stored).config(), **options)
    assert_left(engine, layer, reason)


@pytest.mark.parametrize(
    "path,value,reason",
    [
        ("kernel_config.moe_backend", "marlin", "moe_backend is marlin"),
        ("offload_config.uva.cpu_offload_gb", 1, "cpu_offload_gb is set"),
        ("offload_config.prefetch.offload_group_size", 2, "offload_group_size is set"),
        ("load_config.load_format", "ipc_cache", "load_format=ipc_cache is set"),
        ("weight_transfer_config", SimpleNamespace(), "weight_transfer_config is set"),
        (
            "lora_config",
            SimpleNamespace(fully_sharded_loras=True, target_modules=None),
            "fully_sharded_loras is set",
        ),
    ],
)
def test_settings_that_leave_them_with_vllm(engine, checkpoints, monkeypatch, path, value, reason):
    settings, (owner, _, name) = engine.config.get_current_vllm_config(), path.rpartition(".")
    monkeypatch.setattr(attrgetter(owner)(settings) if owner else settings, name, value)
    assert_left(engine, engine.moe_layer(quant_config=checkpoints.Gptq().config()), reason)


@pytest.mark.parametrize(
    "name,make,reason",
    [
        ("w2_gain", lambda layer: layer.w2_scales, "vLLM gives them a w2_gain"),
        ("w2_qweight", lambda layer: layer.w2_qweight.mT, "a trial raised"),
    ],
)
def test_a_layout_that_we_do_not_know_stays_with_vllm(
    engine, checkpoints, monkeypatch, name, make, reason
):
    cls = checkpoints.auto_gptq.AutoGPTQMoEMethod
    create = cls.create_weights

    def create_otherwise(self, layer, *args, **kwargs):
        create(self, layer, *args, **kwargs)
        setattr(layer, name, torch.nn.Parameter(make(layer).clone(), False))

    monkeypatch.setattr(cls, "create_weights", create_otherwise)
    layer = engine.moe_layer(quant_config=checkpoints.Gptq().config())
    assert type(layer.routed_experts.quant_method) is cls
    assert reason in engine.takeover.take_over([layer], ("moe4",))


def test_what_is_found_after_repacking_stops_start_up(engine, checkpoints):
    held = engine.check_4bit("gptq")
    held.quant_method.moe_kernel.fused_experts.post_gemm2_hook = print
    with pytest.raises(RuntimeError, match="repacked, and now the model sets post_gemm2"):
        engine.takeover.take_over([held], ("moe4",))


@pytest.mark.parametrize(
    "name,options",
    [
        *((name, {}) for name in FORMATS),
        ("gpt-oss", {"lora": "3d"}),
        ("compressed int4", {"lora": "2d"}),
        ("gptq", {"bias": True}),
    ],
)
def test_a_reload_writes_where_captured_graphs_read(engine, checkpoints, name, options):
    engine.check_4bit(name, reloads=2, **options)


def test_the_kernels_follow_parameters_whose_memory_is_replaced(engine, checkpoints):
    held = engine.check_4bit("awq")
    for parameter in held.parameters():
        parameter.data = parameter.data.clone()
    assert set(engine.addresses(held)) == {each.data_ptr() for each in held.parameters()}


def test_a_reload_that_skips_the_layer_leaves_it_whole(engine, checkpoints):
    from vllm.model_executor.model_loader import reload

    held = engine.check_4bit("gpt-oss")
    before, values = engine.addresses(held), [each.clone() for each in held.parameters()]
    reload.initialize_layerwise_reload(held)
    reload.finalize_layerwise_reload(held, None)
    assert engine.addresses(held) == before and all(map(torch.equal, values, held.parameters()))


@pytest.mark.parametrize("name", ["gpt-oss", "compressed int4", "awq"])
def test_a_checkpoint_cannot_be_written_over_the_repacked_weights(engine, checkpoints, name):
    checkpoint = engine.CHECKPOINTS[name]
    options = {"inner": checkpoint.inner, "has_bias": name == "gpt-oss", **checkpoint.layer_options}
    layer = engine.moe_layer(
        quant_config=checkpoint.config(), ckpt_names=("w1", "w2", "w3"), **options
    )
    layer.routed_experts.quant_method.process_weights_after_loading(layer.routed_experts)
    shapes = [(checkpoint.inner, engine.HIDDEN)] * 2 + [(engine.HIDDEN, checkpoint.inner)]
    with pytest.raises((IndexError, TypeError)):
        checkpoint.load(layer, [checkpoint.draw(*shape)[0] for shape in shapes])


@pytest.mark.parametrize(
    "name,value,said",
    [("VLLM_RELOAD_MODE", "direct", "=direct"), ("VLLM_STRICT_QUANT_SCHEME", "1", "")],
)
def test_variables_that_leave_them_with_vllm(engine, checkpoints, monkeypatch, name, value, said):
    monkeypatch.setitem(vars(engine.vllm.envs), name, value)
    layer = engine.moe_layer(quant_config=checkpoints.Gptq().config())
    assert_left(engine, layer, f"{name}{said} is set")


def test_a_model_without_them_still_reloads_directly(engine, checkpoints):
    layer = engine.moe_layer()
    engine.direct.record_checkpoint_layout(layer)
    assert layer._ckpt_param_names, "vLLM reloads directly once it has recorded these"
