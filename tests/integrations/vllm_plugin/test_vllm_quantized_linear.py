"""FP8 and 4-bit linear layers with LoRA. `vllm_quantized` holds the layers and references."""

import pytest
import torch

import segment_gemm as sg

FP8 = ["compressed by channel", "compressed by channel, static", "compressed by tensor"]
FP8 += ["compressed by tensor, static", "compressed in blocks", "fp8 by tensor"]
FP8 += ["fp8 by tensor, static", "fp8 in blocks", "modelopt by tensor, static"]
PACKED = ["compressed int4", "compressed int4 with zero points", "compressed int4 by rows"]
PACKED += ["compressed mxfp4", "awq", "gptq", "gptq by rows"]
ONE_OF_EACH = ["compressed by channel", "fp8 by tensor, static", "fp8 in blocks", "awq"]
SHORT, LONG, IDLE = [7, 0, 11, 3], [7, 7, 0, 11, 3, 3, 3, 0, 11, 7], [0, 0, 0]


@pytest.fixture
def quantized(engine):
    import vllm_quantized

    torch.manual_seed(0)
    with vllm_quantized.as_on_hopper():
        yield vllm_quantized


@pytest.fixture
def calls(monkeypatch):
    """The options of each `lora.linear`."""
    calls, call = [], sg.lora.linear
    monkeypatch.setattr(sg.lora, "linear", lambda *a, **k: calls.append(k) or call(*a, **k))
    return calls


@pytest.mark.parametrize("kind", ["qkv", "row"])
@pytest.mark.parametrize("name", FP8)
def test_fp8_is_ours_in_steps_with_adapters(quantized, calls, name, kind):
    case = quantized.Layer(name, kind)
    assert "1 FP8 linear layers with LoRA." in case.line
    for tokens, lead in ((SHORT, ()), (LONG, (1,)), ([3], ())):
        case.check(tokens, lead)
    assert not quantized.stock_calls
    assert [call["x_fp8"] is None for call in calls] == ["blocks" in name] * 3
    case.check(IDLE, (1,))
    assert len(calls) == 3 and quantized.stock_calls == ["cutlass"]


@pytest.mark.parametrize("name", ["compressed by channel", "fp8 by tensor, static"])
def test_fp8_rows_are_rounded_as_vllm_rounds_them(engine, quantized, name):
    case, x = quantized.Layer(name), torch.randn(3, quantized.K) * 4
    engine.select(case.layer, [0, 0, 3])
    engine.assert_near(case.layer(x)[:2], case.base(x)[:2])


@pytest.mark.parametrize("kind", ["qkv", "row"])
@pytest.mark.parametrize("name", PACKED)
def test_4_bits_are_ours_in_every_step_and_held_once(quantized, calls, name, kind):
    case = quantized.Layer(name, kind)
    assert case.line.endswith("over: 1 4-bit linear layers with LoRA. It left to vLLM: nothing.")
    for tokens, lead in ((SHORT, ()), (LONG, (1,)), (IDLE, ())):
        case.check(tokens, lead)
    assert len(calls) == 3 and not quantized.stock_calls
    kept = {name for name, each in case.base.named_parameters() if each.untyped_storage().size()}
    assert kept - {"weight_shape"} == {"packed_words", "packed_scales", "bias"}


def test_awq_for_marlin(quantized, monkeypatch):
    awq = quantized.auto_awq
    monkeypatch.setattr(
        awq.AutoAWQConfig,
        "get_quant_method",
        lambda own, *_, **__: awq.AutoAWQMarlinLinearMethod(own),
    )
    case = quantized.Layer("awq")
    case.check(LONG)
    assert "1 4-bit linear" in case.line


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_one_compiled_graph_serves_every_batch(quantized, name):
    case, graphs = quantized.Layer(name), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    compiled = torch.compile(case.layer, backend=backend, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(specialize_float=True):  # in vLLM only the rows are symbolic
        for tokens in (IDLE, LONG, SHORT):
            case.check(tokens, (1,), compiled)
    (graph,) = graphs
    quantises = "float8_e4m3fn" in graph.code
    assert quantises == (" by " in name), "where the compiler can fuse it with a norm"


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "compressed int4 with zero points", "gptq"])
def test_a_reload_writes_where_captured_graphs_read(quantized, name):
    case = quantized.Layer(name)
    before = {name: each.data_ptr() for name, each in case.base.named_parameters()}
    for _ in range(2):
        for parameter in case.base.parameters():  # as after sleep at level 2
            parameter.data.zero_()
        case.reload()
        case.check(SHORT)
        case.check(LONG)
    assert {name: each.data_ptr() for name, each in case.base.named_parameters()} == before


def test_a_repacked_layer_that_gets_no_lora_still_runs(quantized):
    case = quantized.Layer("gptq", lora=False)
    assert "over: 1 4-bit base layers alone." in case.line
    case.check(IDLE, (1,))
    case.check(IDLE, (1,), torch.compile(case.layer, backend="aot_eager", fullgraph=True))


@pytest.mark.parametrize(
    "owner,name,value,reason",
    [
        ("lora_config", "target_modules", ["b_proj"], "target_modules does not name them"),
        ("kernel_config", "linear_backend", "marlin", "linear_backend is set"),
        ("load_config", "load_format", "ipc_cache", "load_format=ipc_cache is set"),
    ],
)
def test_settings_that_leave_4_bits_to_vllm(
    engine, quantized, monkeypatch, owner, name, value, reason
):
    monkeypatch.setattr(getattr(engine.config.get_current_vllm_config(), owner), name, value)
    case = quantized.Layer("compressed int4")
    assert f"(the adapters only, as {reason})" in case.line
    monkeypatch.undo()
    case.reload()
    assert quantized.stock_calls == ["repack"] * 2, "a reload does not decide anew"


def test_without_lora_4_bits_stay_with_vllm(engine, quantized, monkeypatch):
    monkeypatch.setattr(engine.config.get_current_vllm_config(), "lora_config", None)
    assert "over: nothing" in quantized.Layer("gptq", lora=False).line
    assert quantized.stock_calls == ["repack"]


@pytest.mark.parametrize(
    "options,reason",
    [({"bits": 8}, "they have 8 bits"), ({"group": 16}, "their groups of 16 are not a multiple")],
)
def test_formats_that_we_cannot_pack_stay_with_vllm(quantized, monkeypatch, options, reason):
    from vllm_checkpoints import CompressedInt4

    monkeypatch.setattr(quantized.Layer, "load", lambda _: None)
    case = quantized.Layer("", checkpoint=CompressedInt4(**options))
    assert f"(the adapters only, as {reason}" in case.line and quantized.stock_calls == ["repack"]


def test_an_fp8_method_that_does_more_keeps_its_own_product(quantized, monkeypatch):
    method, stock = quantized.fp8.Fp8LinearMethod, quantized.fp8.Fp8LinearMethod.apply
    monkeypatch.setattr(method, "apply", lambda own, layer, x, bias: stock(own, layer, 2 * x, bias))
    case = quantized.Layer("fp8 by tensor")
    case.weight *= 2
    case.check(SHORT)
    assert "1 linear layers with LoRA (the adapters only)" in case.line


def test_a_padded_fp8_weight_keeps_vllms_product(quantized, monkeypatch):
    monkeypatch.setitem(quantized.SHARDS, "row", {None: 40})
    case = quantized.Layer("compressed by channel", "row")
    case.check(SHORT)
    assert "1 linear layers with LoRA (the adapters only)" in case.line


def test_other_gpus_keep_vllms_fp8_product(quantized, calls):
    quantized.Layer("compressed by channel", hopper=False).check(SHORT)
    assert not calls


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "16 bits"])
def test_in_the_invariant_mode_every_step_takes_the_same_call(engine, quantized, calls, name):
    sg.set_batch_invariant(True)
    try:
        case = engine.Linear("row") if name == "16 bits" else quantized.Layer(name)
        for tokens in (SHORT, LONG, IDLE):
            engine.select(case.layer, tokens)
            case.check(tokens)
    finally:
        sg.set_batch_invariant(False)
    assert len(calls) == 3 and "adapters only" not in case.line
