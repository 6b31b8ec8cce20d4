"""Transformers' FP8 experts on the back end, against fp32 products of the dequantised weights."""

import copy
from types import SimpleNamespace

import pytest
import torch
from adapters import fuse_on_cpu
from moe_models import build
from support import DEVICE, FACTS, GPU, HALF, captured, randn
from torch import nn
from transformers import FineGrainedFP8Config
from transformers.integrations import finegrained_fp8 as theirs
from transformers.integrations.moe import use_experts_implementation

import segment_gemm as sg
from segment_gemm.lora.pool.layers.linear import Linear as PoolLinear

pytestmark = pytest.mark.skipif(GPU and FACTS.capability < 89, reason="FP8 needs sm89")
BLOCK = (128, 128)
E4M3 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def registered():
    sg.register_transformers()
    with torch.no_grad():
        yield


def fill(module):
    """Random FP8 values, under scales that differ enough for a misplaced one to show."""
    module.to_empty(device=DEVICE)
    for name, weight in module.named_parameters():
        if weight.dtype == E4M3:
            scale = getattr(module, f"{name}_scale_inv")
            weight.copy_(randn(*weight.shape))
            scale.copy_(2 ** (3 * torch.rand(scale.shape) - 2) * weight.shape[-1] ** -0.5)
        elif "activation" in name:
            weight.fill_(0.01)
    return module


def experts(hidden=256, inner=128, block=BLOCK, has_gate=True, settings=(), **options):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_experts": 4}
    config = SimpleNamespace(
        _experts_implementation="segment_gemm", hidden_act="silu", **sizes, **dict(settings)
    )
    kind = use_experts_implementation(
        type("Experts", (theirs.FP8Experts,), {}),
        experts_interface=theirs.ALL_FP8_EXPERTS_FUNCTIONS,
        has_gate=has_gate,
    )
    return fill(kind(config, block_size=block, has_gate=has_gate, **options))


def routed(module, dtype=HALF, rows=9):
    weights, ids = randn(rows, 4, dtype=torch.float32).softmax(1).topk(2)
    return randn(rows, module.hidden_dim, dtype=dtype), ids, weights


def dequantised(weight, scale, block):
    height, width = block or weight.shape[-2:]
    rows, columns = (torch.arange(size, device=DEVICE) for size in weight.shape[-2:])
    return weight.float() * scale.float()[..., rows // height, :][..., columns // width]


def rounded(x):
    return dequantised(*sg.quantize_fp8(x, (1, 128)), (1, 128))


def expected(module, x, ids, weights, apart=False, deltas=None):
    """`apart`: each half of the up projection has scales of its own."""
    name, parts = "gate_up_proj" if module.has_gate else "up_proj", 2 if apart else 1
    halves = (getattr(module, key).chunk(parts, 1) for key in (name, f"{name}_scale_inv"))
    w13 = torch.cat([dequantised(*p, module.block_size) for p in zip(*halves, strict=True)], 1)
    w2 = dequantised(module.down_proj, module.down_proj_scale_inv, module.block_size)
    h = torch.einsum("tjnk,tk->tjn", w13[ids], rounded(x))
    if deltas:
        h, w2 = h + torch.einsum("tjnk,tk->tjn", deltas[0][ids], x.float()), w2 + deltas[1]
    h = module._apply_gate(h) if module.has_gate else module.act_fn(h)
    return torch.einsum("tjnk,tjk,tj->tn", w2[ids], h, weights.float())


def assert_rows(got, want, tolerance=0.06):
    """Rounding the gate's result to e4m3 moves a row by about 0.026, and an element by 1/16."""
    errors = (got.float() - want).norm(dim=-1) / want.norm(dim=-1)
    assert errors.max() < tolerance, errors


@pytest.mark.parametrize(
    ("options", "apart", "how"),
    [
        ({}, False, "fused silu"),
        ({"hidden": 144, "inner": 192}, False, "fused silu"),
        ({"scale_fmt": "ue8m0"}, False, "fused silu"),
        ({"activation_scheme": "static"}, False, "fused silu"),
        ({"has_gate": False}, False, "fused silu"),
        ({"block": None}, True, "fused silu"),
        ({"hidden": 128, "inner": 64}, True, "fused silu"),
        ({"inner": 64}, True, "fused silu"),
        ({"hidden": 384, "inner": 256, "block": (256, 256)}, False, "fused silu"),
        ({"block": (48, 256)}, False, "fused silu"),
        ({"settings": {"swiglu_limit": 0.5}}, False, "fused clamped_silu"),
        ({"settings": {"swiglu_limit": 0.5, "swiglu_alpha": 1.7}}, False, "fused gpt_oss"),
    ],
    ids=str,
)
def test_each_layout_matches_its_dequantised_weights(options, apart, how):
    module = experts(**options)
    got = module(*(inputs := routed(module)))
    assert got.dtype == HALF and sg.transformers_layers(module) == {"": f"{how}, fp8"}
    assert_rows(got, expected(module, *inputs, apart))


@pytest.mark.parametrize(
    "settings",
    [
        {"mlp_gate_softcap": 0.5, "mlp_up_softcap": 0.5},
        {"swiglu_limit": 0.5, "limit_after_act": True},
    ],
)
def test_a_gate_that_only_some_releases_have_is_followed(settings):
    module = experts(settings=settings)
    assert_rows(module(*(inputs := routed(module))), expected(module, *inputs))


def test_the_weights_and_the_usual_scales_are_passed_in_place(monkeypatch):
    module, seen = experts(), {}

    def spy(x, w13, w2, ids, weights, **options):
        seen.update(options, w13=w13, w2=w2)
        return x

    monkeypatch.setattr("segment_gemm.integrations.transformers.backend.fused_experts", spy)
    module(*routed(module))
    passed = {seen[name].data_ptr() for name in ("w13", "w13_scale", "w2", "w2_scale")}
    assert passed == {parameter.data_ptr() for parameter in module.parameters()}


@pytest.mark.parametrize(
    ("block", "name", "change", "cause"),
    [
        ((64, 64), "down_proj", lambda w: w, r"block_size is \(64, 64\).*multiples of 128"),
        (BLOCK, "down_proj", lambda w: w.view(torch.int8), "packed FP4"),
        (BLOCK, "down_proj_scale_inv", lambda s: s[:, :1], r"scale_inv.*should be \[4, 2, 1\]"),
        (BLOCK, "down_proj_scale_inv", lambda s: s.byte(), "scale_inv has dtype torch.uint8"),
    ],
)
def test_what_the_kernels_cannot_read_is_refused(block, name, change, cause):
    module = experts(block=block)
    setattr(module, name, nn.Parameter(change(getattr(module, name).data), requires_grad=False))
    assert sg.transformers_layers(module) == {}
    with pytest.raises(ValueError, match=cause):
        module(*routed(module))


def test_a_converted_model_runs_its_experts_on_the_back_end():
    model = copy.deepcopy(build())
    others = [path for path, module in model.named_modules() if type(module) is nn.Linear]
    theirs.replace_with_fp8_linear(model, others, FineGrainedFP8Config())
    converted = {p: fill(m) for p, m in model.named_modules() if isinstance(m, theirs.FP8Experts)}
    model.set_experts_implementation("segment_gemm")
    assert converted and sg.transformers_layers(model) == dict.fromkeys(
        converted, "fused silu, fp8"
    )
    calls = []
    for module in converted.values():
        module.register_forward_hook(lambda *call: calls.append(call))
    model(torch.arange(3, 9, device=DEVICE)[None])
    assert len(calls) == len(converted)
    for module, inputs, got in calls:
        assert_rows(got, expected(module, *inputs, apart=True), 0.08)


@pytest.mark.parametrize("options", [{}, {"inner": 64, "scale_fmt": "ue8m0"}], ids=str)
def test_it_traces_as_one_graph(options):
    module = experts(**options)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*(inputs := routed(module))), module(*inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"scale_fmt": "ue8m0"}, {"block": (48, 256)}], ids=str)
def test_a_captured_call_follows_new_tokens(options):
    module = experts(**options)
    inputs = routed(module)
    graph, got = captured(lambda: module(*inputs))
    for old, new in zip(inputs, routed(module), strict=True):
        old.copy_(new)
    graph.replay()
    assert_rows(got, expected(module, *inputs))


class Model(nn.Module):
    """One quantised layer, after the unquantised weights that tell the activations' dtype."""

    def __init__(self, name, layer):
        super().__init__()
        self.norm = nn.LayerNorm(8, dtype=HALF, device=DEVICE)
        self.name = name
        self.add_module(name, layer)

    def forward(self, *inputs):
        return self.get_submodule(self.name)(*inputs)


def adapter(path, a, b):
    return {f"base_model.model.{path}.lora_{k}.weight": v for k, v in (("A", a), ("B", b))}


def test_a_dense_delta_comes_from_the_unquantised_input():
    class Linear(theirs.FP8Linear):  # Transformers' own forward downloads its kernel
        def forward(self, x):
            weight = dequantised(self.weight, self.weight_scale_inv, BLOCK)
            return (rounded(x) @ weight.T).to(x.dtype)

    model, x = Model("proj", fill(Linear(256, 128, BLOCK))), randn(3, 256)
    a, b, base = randn(8, 256, scale=1 / 16), randn(128, 8), model(x)
    pool = sg.lora.attach(model, slots=2, max_rank=8)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["proj"]}
    pool.load("a", adapter("proj", a, b), config=config)
    with pool.use(["a", None, "a"]):
        got = model(x)
    assert torch.equal(got[1], base[1])
    exact, quantised = (base + rows @ a.float().T @ b.float().T for rows in (x.float(), rounded(x)))
    assert_rows(got[::2], exact[::2], 0.007)
    assert (got - exact)[::2].norm() < (got - quantised)[::2].norm() / 2


class Dense:
    """A pool on Transformers' own FP8 layer. A stand-in for its kernel notes each call."""

    def __init__(self, monkeypatch, block=BLOCK, fuse=True, **options):
        def kernel(x, weight, scale, block_size, bias=None, *_, **__):
            self.theirs.append(None)
            weight = dequantised(weight, scale.reshape(scale.shape or (1, 1)), block_size)
            rows = x.flatten(0, -2)
            values, scales = sg.quantize_fp8(rows, (1, 128 if block_size else -1))
            y = dequantised(values, scales, (1, 128 if block_size else 256)) @ weight.T + bias
            return y.view(*x.shape[:-1], -1).to(x.dtype)

        fuse_on_cpu(monkeypatch)
        monkeypatch.setattr(theirs, "fp8_linear", kernel)
        self.layer, self.theirs = (
            fill(theirs.FP8Linear(256, 144, block, has_bias=True, **options)),
            [],
        )
        self.layer.bias.data = randn(144)
        self.model, self.deltas = Model("proj", self.layer), {}
        self.pool = sg.lora.attach(self.model, slots=2, max_rank=8, fuse=fuse)
        for name, r in (("a", 8), ("b", 3)):
            a, b = randn(r, 256, scale=1 / 16), randn(144, r)
            config = {"peft_type": "LORA", "r": r, "lora_alpha": r, "target_modules": ["proj"]}
            self.pool.load(name, adapter("proj", a, b), config=config)
            self.deltas[name] = b.float() @ a.float()

    def is_ours(self, names, run=None):
        """Checks each row, and says whether their kernel was left out."""
        x = randn(len(names), 2, 256, scale=64).to(E4M3).to(HALF) / 64
        x[..., ::128] = 448 / 64  # so it is quantised exactly, even by the interpreter
        want = type(self.layer).forward(self.layer, x).float()
        for row, name in enumerate(names):
            want[row] += x[row].float() @ self.deltas[name].T if name else 0
        self.theirs.clear()
        with self.pool.use(names):
            assert_rows((self.model if run is None else run)(x), want, 0.01)
        return not self.theirs


hopper = pytest.mark.skipif(GPU and FACTS.capability != 90, reason="needs the sm90 path")


@hopper
@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({}, True),
        ({"block": None}, True),
        ({"fuse": False}, False),
        ({"block": (64, 64)}, False),
        ({"scale_fmt": "ue8m0"}, False),
        ({"activation_scheme": "static"}, False),
    ],
    ids=str,
)
def test_a_pool_fuses_the_fp8_linear_layers_that_it_can_read(monkeypatch, options, fused):
    dense = Dense(monkeypatch, **options)
    assert dense.is_ours(["a", None, "b"]) == fused
    assert not dense.is_ours([None, None])


@hopper
def test_a_fused_fp8_layer_follows_a_cast_and_is_compiled(monkeypatch):
    dense = Dense(monkeypatch)
    compiled = torch.compile(dense.model, fullgraph=True, backend="aot_eager")
    assert all(dense.is_ours(names, compiled) for names in (["a", None], [None, None], ["b", "a"]))
    dense.layer.weight_scale_inv.data = dense.layer.weight_scale_inv.data.to(HALF)
    assert not dense.is_ours(["a", None])


@hopper
@pytest.mark.kernels
def test_a_repeated_fp8_step_follows_its_scales(monkeypatch):
    made, fused_call = [], PoolLinear.fused_call

    def on_kernels(*args):
        made.append(None)
        return *fused_call(*args)[:-1], "sm90"

    dense = Dense(monkeypatch)
    monkeypatch.setattr(PoolLinear, "fused_call", on_kernels)
    assert dense.is_ours(["a", None])
    dense.layer.weight_scale_inv.data = dense.layer.weight_scale_inv.data * 2
    assert dense.is_ours([None, "b"]) and len(made) == 1


@hopper
def test_in_the_invariant_mode_an_fp8_row_never_changes_kernels(monkeypatch):
    dense, x = Dense(monkeypatch), randn(2, 3, 256)
    sg.set_batch_invariant(True)
    try:
        with dense.pool.use(["a", None]):
            beside = dense.model(x)[1]
        assert torch.equal(dense.model(x[1:])[0], beside) and not dense.theirs
    finally:
        sg.set_batch_invariant(False)


@pytest.mark.parametrize("inner", [128, 64])
def test_each_row_has_its_own_adapter_on_fp8_experts(inner):
    module, weights, deltas = experts(inner=inner), {}, []
    for names, (n, k) in (
        (("gate_proj", "up_proj"), (inner, 256)),
        (("down_proj",), (256, inner)),
    ):
        factors = [(randn(4, 4, k, scale=k**-0.5), randn(4, n, 4, scale=0.5)) for _ in names]
        deltas.append(torch.cat([b.float() @ a.float() for a, b in factors], 1))
        for name, (a, b) in zip(names, factors, strict=True):
            for e in range(4):
                weights |= adapter(f"experts.{e}.{name}", a[e], b[e])
    model, inputs = Model("experts", module), routed(module, rows=4)
    pool = sg.lora.attach(model, slots=2, max_rank=8, targets="experts")
    targets = ["gate_proj", "up_proj", "down_proj"]
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": targets}
    pool.load("a", weights, config=config)
    with pool.use(["a", None, "a", None]):
        got = model(*inputs)
    assert_rows(got[::2], expected(module, *inputs, inner == 64, deltas)[::2])
    assert_rows(got[1::2], expected(module, *inputs, inner == 64)[1::2])
