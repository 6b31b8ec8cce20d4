"""LoRA on experts and routers, against PEFT with one adapter at a time, or merged weights."""

import copy

import pytest
import torch
from adapters import ATOL, load, logits, serving, state, tokens, tuned
from moe_models import FAMILIES, build, on_ours
from support import captured, randn

import segment_gemm as sg
from segment_gemm.moe import hf_experts

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
EXPERTS = "base_model.model.model.layers.0.mlp.experts"
RECORD = "unsloth_fused_expert_lora"


def on_experts(base, parameters=BOTH, **options):
    return tuned(base, **{"target_modules": [], "target_parameters": parameters, **options})


def served(base, adapters=(), **options):
    """The model with its pool, and the same without one."""
    plain = on_ours(base)
    return *serving(plain, dict(adapters), **{"targets": "all", **options}), plain


def assert_rows(got, plain, oracles, ids):
    """Base rows are not held to their bits: an expert's GEMM also gets the other rows' tokens."""
    unadapted = logits(plain, ids)
    for row, oracle in enumerate(oracles):
        want = logits(oracle or plain, ids)[row]
        assert oracle is None or (want - unadapted[row]).abs().max() > 20 * ATOL
        torch.testing.assert_close(got[row], want, atol=ATOL if oracle else 5e-5, rtol=0)


def config_of(oracle, **changes):
    return oracle.peft_config["default"].to_dict() | changes


def assert_loads_as(oracle, base, weights, config):
    model, pool, plain = served(base)
    pool.load("a", weights, config=config)
    with pool.use([None, "a"]):
        got = logits(model, ids := tokens(2))
    assert_rows(got, plain, [None, oracle], ids)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_row_has_its_own_adapter(family):
    base, ids = build(family), tokens(5)
    up = "experts.up_proj" if family == "nemotron_h" else BOTH[0]
    router = "router.weight" if family == "gpt_oss" else "gate.weight"
    adapters = {
        "both": on_experts(base, [up, BOTH[1]], target_modules=["o_proj"], use_rslora=True),
        "up": on_experts(base, [up], r=20, alpha_pattern={up: 30}),
        "down": on_experts(base, BOTH[1:], r=3),
        "router": on_experts(base, [router], alpha_pattern={router: 40}),
    }
    model, pool, plain = served(base, adapters, max_rank=20)
    names = ["down", "both", None, "router", "up"]
    with pool.use(names):
        got = logits(model, ids)
    assert_rows(got, plain, [adapters.get(name) for name in names], ids)
    assert torch.equal(logits(model, ids), logits(plain, ids))


def test_slots_that_keep_the_rank_first(monkeypatch):
    monkeypatch.setattr("segment_gemm.lora.pool.layers.experts.keeps_rank_first", lambda *_: True)
    base, ids = build(), tokens(3)
    adapters = {"small": on_experts(base, r=3), "large": on_experts(base, r=20)}
    model, pool, plain = served(base, adapters, max_rank=24, targets="experts")
    b = [each.b.tensor for layer in pool._attachment.layers for each in layer.factors()]
    assert {each.mT.is_contiguous() for each in b if each.ndim == 4} == {True}
    with pool.use(names := ["large", None, "small"]):
        got = logits(model, ids)
    assert_rows(got, plain, [adapters.get(name) for name in names], ids)


@torch.no_grad()
def test_beams_and_detach():
    oracle, ids = tuned(base := build(), target_modules="all-linear"), tokens(2)
    model, pool, plain = served(base, {"a": oracle})
    options = {"input_ids": ids, "max_new_tokens": 4, "num_beams": 2, "do_sample": False}
    with pool.use(["a", None]):
        got = model.generate(**options)
    assert torch.equal(got[0], oracle.generate(**options)[0])
    assert torch.equal(got[1], base.generate(**options)[1])
    pool.detach()
    assert not any(m._forward_pre_hooks or "forward" in vars(m) for m in model.modules())
    assert torch.equal(logits(model, ids), logits(plain, ids))
    sg.lora.attach(model, targets="experts")
    with pytest.raises(ValueError, match="already has a pool"):
        sg.lora.attach(model.model.layers[0].mlp, targets="experts")


def test_a_slot_keeps_nothing_of_its_last_adapter():
    base, ids = build(), tokens(2)
    adapters = {"a": on_experts(base, r=32), "b": on_experts(base, r=24)}
    adapters["c"] = on_experts(base, BOTH[:1], r=2)
    model, pool, plain = served(base, adapters, slots=2, max_rank=32, targets="experts")
    for names in (["a", "b"], ["c", "b"], ["c", "a"], [None, "c"]):
        with pool.use(names):
            with pool.use([None, None]):
                assert torch.equal(logits(model, ids), logits(plain, ids))
            got = logits(model, ids)
        assert_rows(got, plain, [adapters.get(name) for name in names], ids)


def swapped(weights):
    """The same products with A as the factor on the output's side."""
    result = {}
    for key, a in weights.items():
        if "lora_A" in key:
            b = weights[other := key.replace("lora_A", "lora_B")]
            result[key] = b.unflatten(1, (-1, 4)).permute(2, 1, 0).flatten(0, 1)
            result[other] = a.unflatten(0, (4, -1)).permute(2, 1, 0).flatten(1)
    return result


@pytest.mark.parametrize(
    ("family", "version", "swap"),
    [
        ("olmoe", None, True),
        ("olmoe", "0.18.1", True),
        ("olmoe", "0.18.2.dev0@abc", True),
        ("olmoe", "0.19.0", True),
        ("olmoe", "0.19.1", False),
        ("olmoe", "0.22.1.dev0@abc", False),
        ("gpt_oss", "0.18.0", False),
        ("gpt_oss", "0.19.0", True),
        ("gpt_oss", "0.21.3", False),
    ],
)
def test_the_release_orients_square_factors(family, version, swap):
    oracle = on_experts(base := build(family, intermediate_size=32), BOTH[1:])
    weights = swapped(state(oracle)) if swap else state(oracle)
    assert_loads_as(oracle, base, weights, config_of(oracle, peft_version=version))


@pytest.mark.parametrize("inner", [16, 24, 32])
def test_shapes_and_siblings_count_before_the_release(inner):
    oracle = on_experts(base := build("olmoe", intermediate_size=inner))
    assert_loads_as(oracle, base, swapped(state(oracle)), config_of(oracle))


@pytest.mark.parametrize("version", ["0.19.1.dev0@abc", "UNKNOWN"])
def test_square_factors_of_a_doubtful_release_are_refused(version):
    oracle = on_experts(base := build("olmoe", intermediate_size=32), BOTH[1:])
    with pytest.raises(ValueError, match=r"square, and peft_version"):
        served(base)[1].load("a", state(oracle), config=config_of(oracle, peft_version=version))


@pytest.mark.parametrize(
    ("family", "block", "names"),
    [
        ("qwen3_moe", "mlp", ("gate_proj", "up_proj", "down_proj")),
        ("mixtral", "block_sparse_moe", ("w1", "w3", "w2")),
    ],
)
@torch.no_grad()
def test_keys_for_each_expert(family, block, names):
    base, weights = build(family), {}
    mixture = (oracle := copy.deepcopy(base)).model.layers[1].mlp
    up, down = mixture.experts.gate_up_proj, mixture.experts.down_proj
    targets = {"gate": mixture.gate.weight}
    for expert in range(4):
        for name, weight in zip(names, (*up[expert].chunk(2), down[expert]), strict=True):
            targets[f"experts.{expert}.{name}"] = weight
    del targets[f"experts.2.{names[1]}"]
    for name, weight in targets.items():
        rank, alpha = (5, 7) if ".1." in name else (3, 2)
        a = randn(rank, weight.shape[1], dtype=torch.float32, scale=0.2)
        b = randn(len(weight), rank, dtype=torch.float32, scale=0.2)
        weight += alpha / rank**0.5 * b @ a
        key = f"base_model.model.model.layers.1.{block}.{name}"
        weights |= {f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b}
    config = {"lora_alpha": 2, "use_rslora": True, "alpha_pattern": {r"experts\.1\..*": 7}}
    assert_loads_as(oracle, base, weights, config)
    with pytest.raises(ValueError, match="max_rank=10"):
        served(base, max_rank=8)[1].load("a", weights, config=config)


@pytest.mark.parametrize(
    ("family", "shared", "names"),
    [
        ("qwen3_moe", "outer", {"gate": "w1", "up": "w3", "down": "w2"}),
        ("mixtral", "none", {"up": "up_proj", "down": "down_proj"}),
        ("olmoe", "outer matrix", {"whole": "gate_up_proj", "down": "down_proj"}),
        ("gpt_oss", "outer", {"gate": "w1", "up": "w3", "down": "w2"}),
        ("nemotron_h", "outer", {"whole": "w1", "down": "w2"}),
        ("qwen3_moe", "none", {"whole": "base_layer", "down": ""}),
    ],
)
@torch.no_grad()
def test_factors_with_an_axis_of_experts(family, shared, names):
    oracle, weights = copy.deepcopy(base := build(family)), {}
    path, experts = next((p, m) for p, m in oracle.named_modules() if p.endswith(".experts"))
    up, down = hf_experts.weights(experts)
    halves = up.chunk(2, 1) if experts.is_concatenated else (up[:, 0::2], up[:, 1::2])
    parts = {"gate": halves[0], "up": halves[1], "whole": up, "down": down}
    outer = {"none": (4,), "outer": (1,), "outer matrix": ()}[shared]
    for part, name in names.items():
        _, outputs, inputs = parts[part].shape
        of_a, of_b = ((4,), outer) if part == "down" else (outer, (4,))
        a = randn(*of_a, 3, inputs, dtype=torch.float32, scale=0.2)
        b = randn(*of_b, outputs, 3, dtype=torch.float32, scale=0.2)
        parts[part] += 2 * b @ a
        key = f"{path}.{name}".rstrip(".")
        weights |= {f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b}
    if not experts.has_gate:
        weights |= {f"{path}.w3.lora_{side}.weight": torch.empty(0) for side in "AB"}
    assert_loads_as(oracle, base, weights, {"r": 3, "lora_alpha": 6})


@pytest.mark.parametrize("axis", [(), (2,)])
def test_factors_for_another_number_of_experts_are_refused(axis):
    shapes = {"A": (*axis, 4, 32), "B": (*axis, 24, 4)}
    weights = {f"{EXPERTS}.w1.lora_{side}.weight": torch.ones(s) for side, s in shapes.items()}
    with pytest.raises(ValueError, match="after an axis of 4 experts, or of 1"):
        served(build())[1].load("a", weights, config={"lora_alpha": 4})


@pytest.mark.parametrize(
    ("family", "options", "router"),
    [
        ("minimax_m2", {"num_local_experts": 4}, {"target_parameters": [*BOTH, "gate.weight"]}),
        (
            "lfm2_moe",
            {"num_experts": 4, "moe_intermediate_size": 24, "num_dense_layers": 0}
            | {"layer_types": ["full_attention", "conv"], "use_expert_bias": True},
            {"target_parameters": ["gate.weight"]},
        ),
        (
            "gemma4_text",
            {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
            | {"moe_intermediate_size": 24, "hidden_size_per_layer_input": 0}
            | {"global_head_dim": 16},
            {"target_modules": ["router.proj"]},
        ),
    ],
)
def test_experts_under_a_numbered_layer_and_a_router_with_a_bias_argument(
    family, options, router, monkeypatch
):
    monkeypatch.setitem(FAMILIES, family, {"head_dim": 16})
    oracle = on_experts(base := build(family, **options), **router)
    assert_loads_as(oracle, base, state(oracle), config_of(oracle))


@pytest.fixture(scope="module")
def qwen():
    torch.manual_seed(0)
    return (base := build()), on_experts(base)


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({"lora_B.weight": None}, {}, "has no lora_B"),
        ({"lora_A.weight": None, "lora_B.weight": None}, {}, "does not fit"),
        ({"lora_B.weight": torch.ones(31, 16)}, {}, "check the base model"),
        ({"lora_A.weight": torch.ones(())}, {}, "check the base model"),
        ({"lora_B.weight": torch.full((32, 16), torch.nan)}, {}, "NaN"),
        ({"lora_B.other.weight": torch.ones(32, 16)}, {}, "one adapter's tensors"),
        ({"lora_B.bias": torch.ones(32)}, {}, "only lora_A and lora_B"),
        ({f"0.w2.lora_{side}.weight": torch.ones(4, 4) for side in "AB"}, {}, "two layouts"),
        ({"down_proj": torch.ones(4, 32, 24)}, {}, "differs from the model's"),
        ({}, {"target_parameters": ["down_proj"]}, "does not fit"),
        ({}, {"r": 2}, "not rank 2 for each of 4 experts"),
        ({}, {"auto_mapping": {"unsloth_fixed": True}}, 'add "lora_B_layout" to the config'),
        ({}, {"lora_B_layout": "other"}, "lora_B_layout is 'other'"),
        ({}, {RECORD: {"lora_A_layout": "rank_major"}}, "lora_A_layout is 'rank_major'"),
        ({}, {RECORD: {"parameters": {"down_proj": {"lora_B_layout": "mixed"}}}}, "is 'mixed'"),
        ({}, {RECORD: {"parameters": {"down_proj": {"shift": 1}}}}, "'shift': .* unknown"),
        ({}, {RECORD: {"parameters": ["down_proj"]}}, "should be a JSON object"),
        ({}, {RECORD: {"lora_A_layout": "grouped_by_expert"}}, 'add "lora_B_layout"'),
        ({}, {"use_dora": True}, "DoRA on the experts"),
        ({}, {"lora_bias": True}, "lora_bias on the experts"),
    ],
)
def test_bad_files_change_nothing(qwen, tensors, settings, message):
    base, oracle = qwen
    model, pool, plain = served(base, {"good": oracle})
    weights = state(oracle) | {f"{EXPERTS}.{key}": value for key, value in tensors.items()}
    weights = {key: value for key, value in weights.items() if value is not None}
    with pytest.raises(ValueError, match=message):
        pool.load("bad", weights, config=config_of(oracle, **settings))
    with pool.use(["good", None]):
        got = logits(model, ids := tokens(2))
    assert "bad" not in pool
    assert_rows(got, plain, [oracle, None], ids)


@pytest.mark.parametrize("layout", ["rank_major", "grouped_by_expert"])
def test_unsloths_layouts_of_b(qwen, layout):
    base, oracle = qwen
    weights = state(oracle)
    for key, b in weights.items():
        if layout == "grouped_by_expert" and ".experts." in key and "lora_B" in key:
            weights[key] = b.unflatten(1, (-1, 4)).mT.flatten(1)
    settings = {"lora_B_layout": layout, "auto_mapping": {"unsloth_fixed": True}}
    assert_loads_as(oracle, base, weights, config_of(oracle, **settings))


@pytest.mark.parametrize(
    ("grouped", "axes", "in_auto_mapping"),
    [
        ((), 2, False),
        (("down_proj",), 2, False),
        (("gate_up_proj",), 2, True),
        (("gate_up_proj", "down_proj"), 3, False),
    ],
)
def test_unsloths_record_gives_each_parameter_its_layout(qwen, grouped, axes, in_auto_mapping):
    base, oracle = qwen
    weights, parameters = state(oracle), {}
    for name, end in (("gate_up_proj", "base_layer.lora_B"), ("down_proj", "experts.lora_B")):
        layout = "grouped_by_expert" if name in grouped else "rank_major"
        parameters[name] = {"lora_B_layout": layout, "num_experts": 4}
        for key, b in weights.items():
            if name in grouped and end in key:
                weights[key] = b.unflatten(1, (-1, 4)).mT.flatten(axes - 1)
    settings = {RECORD: {"lora_A_layout": "grouped_by_expert", "parameters": parameters}}
    if in_auto_mapping:
        settings = {"auto_mapping": settings | {"unsloth_fixed": True}}
    assert_loads_as(oracle, base, weights, config_of(oracle, **settings))


def test_an_adapter_on_the_experts_biases_is_refused():
    oracle = on_experts(base := build("gpt_oss"), ["down_proj_bias"])
    with pytest.raises(ValueError, match="down_proj_bias, which is not served"):
        served(base, {"a": oracle})


def test_an_adapter_never_loads_to_do_nothing(qwen):
    base, oracle = qwen
    with pytest.raises(ValueError, match=r"targets=\['linear', 'experts'\]"):
        served(base, {"a": oracle}, targets=None)
    with pytest.raises(ValueError, match="set_experts_implementation"):
        serving(base, {}, targets="experts")
    model, pool = serving(base, {}, targets="all")
    with pytest.raises(ValueError, match=r"run on 'eager'.*then attach"):
        load(pool, "a", oracle)
    model.set_experts_implementation("segment_gemm")
    with pytest.raises(ValueError, match="attach again"):
        load(pool, "a", oracle)

    model, pool, _ = served(base, {"a": oracle})
    model.set_experts_implementation("eager")
    with pool.use(["a"]), pytest.raises(ValueError, match="run on 'eager'"):
        logits(model, tokens(1))


def test_a_router_that_is_not_one_product_is_refused():
    oracle = on_experts(base := build(), ["gate.weight"])
    router = base.model.layers[0].mlp.gate

    def forward(self, x):
        return x @ self.weight.T, *(x @ self.weight.T).softmax(1).topk(2)

    router.__class__ = type("Other", (type(router),), {"forward": forward})
    with pytest.raises(ValueError, match="linear routers"):
        served(base, {"a": oracle})


def test_a_compiled_model_follows_the_selection():
    torch.compiler.reset()
    base, ids = build(num_hidden_layers=1), tokens(2)
    oracle = on_experts(base, [*BOTH, "gate.weight"])
    model, pool, _ = served(base, {"a": oracle}, targets="experts")
    compiled = torch.compile(model, backend="aot_eager")
    for row, names in enumerate((["a", None], [None, "a"])):
        want = logits(base, ids)
        want[row] = logits(oracle, ids)[row]
        with pool.use(names):
            got = logits(compiled, ids, use_cache=False)
        torch.testing.assert_close(got, want, atol=ATOL, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [1, 70])
@torch.no_grad()
def test_one_graph_serves_later_adapters(length):
    base, x = build(), randn(2, length, 32, dtype=torch.float32)
    block = on_ours(base).model.layers[0].mlp
    oracles = {"a": on_experts(base.model.layers[0].mlp, [*BOTH, "gate.weight"], r=20)}
    oracles["b"] = on_experts(base.model.layers[0].mlp, BOTH[1:])
    pool = sg.lora.attach(block, slots=2, max_rank=32, targets="experts")
    graph, got = captured(lambda: block(x))
    for name, oracle in oracles.items():
        load(pool, name, oracle)
    plain = base.model.layers[0].mlp(x)
    for names in (["a", "b"], ["b", None], [None, "a"]):
        with pool.use(names):
            graph.replay()
        want = [(oracles[name](x) if name else plain)[row] for row, name in enumerate(names)]
        torch.testing.assert_close(got, torch.stack(want), atol=ATOL, rtol=0)
    graph.replay()
    torch.testing.assert_close(got, plain, atol=ATOL, rtol=0)
