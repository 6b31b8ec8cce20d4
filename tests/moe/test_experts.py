"""`fused_experts`: the kernels and their references against a token-by-token formula in fp32."""

import pytest
import torch
from support import (
    DEVICE,
    GPU,
    H100,
    HALF,
    KERNEL_PATHS,
    POISON,
    Layer,
    assert_rows,
    captured,
    dequantized,
    each_backend,
    each_kernel_backend,
    fp8,
    ints,
    kernels_of,
    large,
    needs_fp8,
    poisoned,
    randn,
    scales,
    scratch_of,
)
from torch.nn import functional

import segment_gemm as sg
from segment_gemm.moe.experts import fused_experts, project
from segment_gemm.runtime import calls, ops
from segment_gemm.scheduler import gemm as gemm_scheduler
from segment_gemm.scheduler import moe as scheduler
from segment_gemm.scheduler.menus import Regime

GATES = {
    "silu": lambda g, u: g * g.sigmoid() * u,
    "gelu": lambda g, u: functional.gelu(g) * u,
    "gelu_tanh": lambda g, u: functional.gelu(g, approximate="tanh") * u,
    "relu": lambda g, u: g.relu() * u,
    "relu2": lambda g, u: g.relu() ** 2 * u,
    "gpt_oss": lambda g, u: (
        (u.clamp(-1, 1) + 1) * g.clamp(max=1) * (1.5 * g.clamp(max=1)).sigmoid()
    ),
    "clamped_silu": lambda g, u: g.clamp(max=1) * g.clamp(max=1).sigmoid() * u.clamp(-1, 1),
    "silu_then_clamp": lambda g, u: (g * g.sigmoid()).clamp(max=1) * u.clamp(-1, 1),
}
SIZES = ["unsorted", "16", "32", "64", "large"]
REGIMES = {"16": Regime.ROWS_16, "32": Regime.ROWS_32, "64": Regime.ROWS_64, "large": Regime.LARGE}
H, I = (264, 328) if GPU else (72, 72)  # noqa: E741


def layer(tokens, experts=3, top_k=2, hidden=H, inner=I, gated=True, dtype=HALF):
    """x, w13, w2, ids (some repeated, some of no expert) and routing weights."""
    w13 = randn(experts, inner * (1 + gated), hidden, dtype=dtype, scale=hidden**-0.5)
    w2 = randn(experts, hidden, inner, dtype=dtype, scale=inner**-0.5)
    ids = torch.randint(-1, experts + 1, (tokens, top_k), device=DEVICE)
    return (
        randn(tokens, hidden, dtype=dtype),
        w13,
        w2,
        ids,
        torch.rand(ids.shape, device=DEVICE) + 0.1,
    )


def expected(
    x,
    w13,
    w2,
    ids,
    weights,
    activation="silu",
    w13_bias=None,
    w2_bias=None,
    interleaved=False,
    weight_on_input=False,
    **rest,
):
    y = torch.zeros(x.shape, device=x.device)
    for expert in range(len(w2)):
        for j in range(ids.shape[1]):
            chosen = ids[:, j] == expert
            weight = weights[chosen, j, None].float()
            h = x[chosen].float() * (weight if weight_on_input else 1) @ w13[expert].float().T
            h = h if w13_bias is None else h + w13_bias[expert]
            parts = (h[:, ::2], h[:, 1::2]) if interleaved else h.chunk(2, 1)
            h = GATES[activation](*((h, 1) if w13.shape[1] == w2.shape[2] else parts))
            h = h @ w2[expert].float().T + (0 if w2_bias is None else w2_bias[expert])
            y[chosen] += h * (1 if weight_on_input else weight)
    return y


def check(backend, *args, **options):
    buffer = poisoned(len(args[0]) + 2, args[0].shape[1] + 16, dtype=args[0].dtype)
    out = buffer[1:-1, 8:-8]
    assert sg.moe.fused_experts(*args, out=out, backend=backend, **options) is out
    assert_rows(out, expected(*args, **options), roundings=3)
    out.fill_(POISON)
    assert (buffer == POISON).all()


@pytest.fixture
def force(monkeypatch):
    """Forces one size of tile, and gives a number of tokens that spans several of them."""

    def forced(size):
        regimes = [REGIMES.get(size), Regime.ROWS_64, Regime.ROWS_16]
        monkeypatch.setattr(gemm_scheduler, "regimes", lambda *args: regimes)
        monkeypatch.setattr(scheduler, "sorts", lambda *args: size != "unsorted")
        return {"unsorted": 32 if GPU else 4, "large": 9000 if GPU else 5}.get(
            size, 300 if GPU else 5
        )

    ops.programs.clear()
    yield forced
    ops.programs.clear()


@each_kernel_backend
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "kind", ["default", "gpt_oss", "no gate"] + ["transposed", "clamped"] * GPU
)
def test_every_tile(backend, force, size, kind):
    x, w13, w2, ids, weights = layer(force(size), gated=kind != "no gate")
    options = {}
    if kind in ("gpt_oss", "transposed"):
        w13, w2 = w13.mT.contiguous().mT, w2.mT.contiguous().mT
    if kind == "gpt_oss":
        options = {"activation": "gpt_oss", "alpha": 1.5, "limit": 1, "interleaved": True}
    if kind in ("gpt_oss", "transposed"):
        options |= {"w13_bias": randn(*w13.shape[:2]), "w2_bias": randn(*w2.shape[:2])}
    if kind == "clamped":
        options = {"activation": "clamped_silu", "limit": 1}
    if kind == "no gate":
        options = {
            "activation": "relu2",
            "weight_on_input": True,
            "w13_bias": randn(*w13.shape[:2]),
        }
    check(backend, x, w13, w2, ids, weights, **options)


@pytest.mark.parametrize("backend", ["torch", *KERNEL_PATHS[:1]])
@pytest.mark.parametrize("activation", GATES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_activations(backend, activation, dtype):
    args = layer(3, hidden=40, inner=20, dtype=dtype)
    clamps = {"alpha": 1.5, "limit": 1} if activation == "gpt_oss" else {}
    clamps |= {"limit": 1} if "clamp" in activation else {}
    check(backend, *args, activation=activation, w13_bias=randn(3, 40), **clamps)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("hidden,inner", [(4104, 136), (100, 50), (256, 32)])
def test_other_shapes_at_length(dtype, hidden, inner):
    check("auto", *layer(6000, hidden=hidden, inner=inner, dtype=dtype), activation="gelu")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("hidden", [64, 96, 1088, 2112])
def test_the_sum_discards_only_rows_that_it_has_read(dtype, hidden):
    x, w13, w2, ids, weights = layer(1500, experts=5, top_k=3, hidden=hidden, inner=64, dtype=dtype)
    ids[::7, 1] = -1
    for _ in range(5):
        check("auto", x, w13, w2, ids, weights)


@each_backend
@pytest.mark.parametrize("size", ["unsorted", "16"] + ["large"] * GPU)
def test_a_gate_or_a_norm_of_the_callers(backend, force, size):
    args, biases = layer(force(size)), {"w13_bias": randn(3, 2 * I), "w2_bias": randn(3, H)}

    def gate(rows):
        return GATES["relu"](*rows.float().chunk(2, 1))

    got = sg.moe.fused_experts(
        *args, activation=gate, weight_on_input=True, backend=backend, **biases
    )
    assert_rows(got, expected(*args, "relu", weight_on_input=True, **biases), roundings=3)
    got = fused_experts(
        *args, after_down=lambda rows, ids: rows * (ids[:, None] + 1), backend=backend
    )
    assert_rows(got, expected(*args[:4], args[4] * (args[3] + 1)), roundings=4)


@each_backend
@pytest.mark.parametrize("size", ["unsorted", "16"])
def test_ids_of_no_expert_add_nothing(backend, force, size, unchecked_ids):
    force(size)
    x, w13, w2, _, weights = layer(3, experts=4)
    ids = ints([[0, -1], [4, 2], [-1, -1]])
    weights[ids == -1] = w13[1] = w2[3] = torch.nan
    got = sg.moe.fused_experts(x, w13, w2, ids, weights, backend=backend)
    assert_rows(got, expected(x, w13, w2, ids, weights), roundings=3)
    assert (got[2] == 0).all() and ids.tolist() == [[0, -1], [4, 2], [-1, -1]]

    expert_map, mapped = ints([2, -1, 0, 7], torch.int32), ints([[2, -1], [-1, 0], [-1, -1]])
    got = sg.moe.fused_experts(
        x, w13, w2, ids.T.contiguous().T, weights, expert_map=expert_map, backend=backend
    )
    assert_rows(got, expected(x, w13, w2, mapped, weights), roundings=3)


@each_backend
@pytest.mark.parametrize("tokens", [0, 20, 40] + [5000] * GPU)
def test_every_pair_on_one_expert(backend, tokens):
    x, w13, w2, ids, weights = layer(tokens)
    check(backend, x, w13, w2, ids.int().fill_(1), weights.to(HALF))


@each_backend
@pytest.mark.parametrize("tokens", [4] + [100, 5000] * GPU)
def test_nan_rows_leave_the_others_alone(backend, tokens):
    x, w13, w2, ids, weights = layer(tokens)
    clean = sg.moe.fused_experts(x, w13, w2, ids.clamp_(0, 2), weights, backend=backend)
    x[1::4], weights[3::4] = torch.nan, torch.nan
    got = sg.moe.fused_experts(x, w13, w2, ids, weights, backend=backend)
    assert torch.equal(got[::2], clean[::2]) and got[1::2].isnan().all()


@each_backend
def test_gpt_oss_clamps(backend):
    eye = torch.eye(16, dtype=HALF, device=DEVICE)
    w13 = torch.stack([10 * eye, -10 * eye], 1).view(1, 32, 16)
    args = torch.ones_like(eye[:1]), w13, eye[None], ints([[0]]), eye[:1, :1]
    got = sg.moe.fused_experts(*args, activation="gpt_oss", interleaved=True, backend=backend)
    assert (got == -42.0).all()


@each_backend
@pytest.mark.parametrize(
    "gate", ["silu", lambda rows: GATES["silu"](*rows.float().chunk(2, 1))], ids=["fused", "own"]
)
def test_long_inputs_run_in_chunks(backend, force, monkeypatch, gate):
    args = layer(force("16"))
    monkeypatch.setattr(scheduler, "MAX_SCRATCH", len(args[0]) * 2 * (H + I))
    assert_rows(
        sg.moe.fused_experts(*args, activation=gate, backend=backend), expected(*args), roundings=3
    )


def assert_near(got, want, most=0.06):
    """Quantising each GEMM's input moves a row by 4% of its norm, and one in 10,000 by 10%."""
    most = most if GPU else 0.2  # the interpreter rounds to FP8 wrongly
    assert (got - want).norm() <= most * want.norm()
    assert ((got - want).norm(dim=1) <= 2.5 * most * want.norm(dim=1)).all()


@needs_fp8
@each_backend
@pytest.mark.parametrize("size", SIZES if GPU else ["unsorted", "16"])
@pytest.mark.parametrize(
    "form,inner", [("block", 256), ("block", 136), ("channel", 128), ("weight", 64), ("rows", 136)]
)
def test_fp8_weights(backend, force, size, form, inner):
    x, _, _, ids, weights = layer(force(size), hidden=272)
    w13, w2, given = fp8(3, 2 * inner, 272), fp8(3, 272, inner), {}
    for name, (_, n, k) in (("w13_scale", w13.shape), ("w2_scale", w2.shape)):
        shape = {"block": (3, -(-n // 128), -(-k // 128)), "channel": (3, n, 1), "weight": (3,)}
        shape["rows"] = 3, n, -(-k // 128)
        given[name] = scales(*shape[form], size=k**-0.5)
    want = expected(x, *map(dequantized, (w13, w2), given.values()), ids, weights)
    got = sg.moe.fused_experts(x, w13, w2, ids, weights, backend=backend, **given)
    assert_near(got, want)
    if GPU or backend == "torch":  # one projection quantises to the same bits as its reference
        args = x, calls.Weights(w13, given["w13_scale"]), ids, None, None, None, None, None, False
        ours, theirs = (
            project.run(calls.Project(poisoned(ids.numel(), 2 * inner), *args, b))
            for b in (backend, "torch")
        )
        assert_rows(ours, theirs.float(), roundings=3)
    assert_near(
        fused_experts(
            x, w13, w2, ids, weights, backend=backend, after_down=lambda rows, _: rows, **given
        ),
        want,
    )


@needs_fp8
@pytest.mark.parametrize("backend", ["torch", *KERNEL_PATHS[:1]])
@pytest.mark.parametrize("tokens", [2] + [40, 3000] * GPU)
def test_fp8_weights_with_a_clamped_silu(backend, tokens):
    x, _, _, ids, weights = layer(tokens, hidden=128)
    w13, w2, gate = fp8(3, 256, 128), fp8(3, 128, 128), {"activation": "clamped_silu", "limit": 1}
    given = {"w13_scale": scales(3, 2, 1, size=0.3), "w2_scale": scales(3, 1, 1, size=0.1)}
    want = expected(x, *map(dequantized, (w13, w2), given.values()), ids, weights, **gate)
    got = fused_experts(x, w13, w2, ids, weights, backend=backend, **given, **gate)
    assert_near(got, want, most=0.08)  # the clamp shrinks the large values, and not the errors


@needs_fp8
@pytest.mark.parametrize("backend", ["torch", *KERNEL_PATHS[: 1 + GPU]])
@pytest.mark.parametrize("tokens", [2, 12] + [40, 3000] * GPU)
@pytest.mark.parametrize("in_fp32", [False, True])
def test_fp8_weights_with_unquantised_rows(backend, tokens, in_fp32):
    x, _, _, ids, weights = layer(tokens, hidden=272)
    x, w13, w2 = x.float() if in_fp32 else x, fp8(3, 272, 272), fp8(3, 272, 136)
    given = {"w13_scale": scales(3, 3, 3, size=0.06), "w2_scale": scales(3, 272, 1, size=0.08)}
    want = expected(x, *map(dequantized, (w13, w2), given.values()), ids, weights)
    options = {"row_dtype": x.dtype, "out": poisoned(*x.shape, dtype=x.dtype), "backend": backend}
    assert_rows(fused_experts(x, w13, w2, ids, weights, **given, **options), want, roundings=3)


ERRORS = [
    (lambda: {"row_dtype": torch.float8_e5m2}, ValueError, "row_dtype is torch.float8_e5m2"),
    (lambda: {"x": randn(2, 2, 16)}, ValueError, "x has shape .* 2-D"),
    (
        lambda: {"w13": randn(3, 16, 24)},
        ValueError,
        r"w13 has shape \(3, 16, 24\); .* \(3, 24, 16\)",
    ),
    (lambda: {"w2": randn(3, 12, 16)}, ValueError, "w2 has shape"),
    (lambda: {"w2": randn(3, 16, 12).float()}, TypeError, "w2 has dtype"),
    (lambda: {"topk_ids": ints([[0, 1]])}, ValueError, r"topk_ids has shape \(1, 2\)"),
    (lambda: {"topk_ids": randn(4, 2)}, TypeError, "topk_ids has dtype"),
    (lambda: {"topk_weights": randn(4, 3)}, ValueError, "topk_weights has shape"),
    (lambda: {"w2_bias": randn(3, 12)}, ValueError, "w2_bias has shape"),
    (lambda: {"activation": "swish"}, ValueError, "activation is 'swish'"),
    (lambda: {"activation": functional.silu}, ValueError, r"result has shape \(8, 24\)"),
    (lambda: {"x": (x := randn(4, 16)), "out": x}, ValueError, "out shares memory with x"),
    (lambda: {"w13_scale": randn(3)}, ValueError, "w13_scale is for FP8 operands"),
]


@pytest.mark.parametrize("change,error,message", ERRORS, ids=[case[2] for case in ERRORS])
def test_bad_arguments(change, error, message):
    names = "x", "w13", "w2", "topk_ids", "topk_weights", "out"
    good = dict(zip(names, (*layer(4, hidden=16, inner=12), poisoned(4, 16)), strict=True))
    with pytest.raises(error, match=message):
        sg.moe.fused_experts(**good | change())
    assert (good["out"] == POISON).all()


@pytest.mark.parametrize(
    "gate", ["silu", lambda rows: GATES["silu"](*rows.float().chunk(2, 1))], ids=["fused", "own"]
)
def test_compiled_with_autograd_on(gate):
    torch.compiler.reset()
    compiled = torch.compile(sg.moe.fused_experts, fullgraph=True, backend="aot_eager")
    for i, tokens in enumerate((5, 9, 70)):
        x, *rest = layer(tokens)
        with torch.compiler.set_stance("fail_on_recompile" if i > 1 else "default"):
            y = compiled(x.requires_grad_(), *rest, activation=gate)
        assert_rows(y.detach(), expected(x.detach(), *rest), roundings=3)
    for result in (y, sg.moe.fused_experts(x, *rest, activation=gate)):
        with pytest.raises(RuntimeError, match="no backward pass"):
            result.sum().backward()


@pytest.mark.parametrize(
    "options",
    [{}, {"weight_dtype": torch.float8_e4m3fn}, {"bias": True, "expert_map": True, "gated": False}],
    ids=str,
)
def test_every_choice_is_one_that_warmup_compiles(options):
    pytest.importorskip("triton")
    shape = Layer(32, 1024, 512, 4, torch.bfloat16, **options)
    used = kernels_of(
        shape.program(H100, tokens, dtype)
        for tokens in [*range(1, 600, 7), *range(600, 70000, 997)]
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert used == kernels_of(shape.warmed(H100))


@pytest.mark.gpu
def test_nothing_compiles_after_warmup():
    sg.moe.warmup(16, 512, 256, 2)
    before, (x, w13, w2, ids, weights) = (
        len(sg.runtime.compiler.compiled),
        layer(9000, 16, 2, 512, 256),
    )
    for tokens in (9000 ** torch.rand(100)).int().tolist():
        sg.moe.fused_experts(x[:tokens], w13, w2, ids[:tokens], weights[:tokens])
    assert len(sg.runtime.compiler.compiled) == before


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 100, 5000])
def test_a_graph_follows_new_routing(tokens):
    args = layer(tokens)
    graph, got = captured(lambda: sg.moe.fused_experts(*args))
    for _ in range(20):
        args[3].random_(-1, 3)
        args[4].uniform_()
        graph.replay()
        assert torch.equal(got, sg.moe.fused_experts(*args))
    assert_rows(got, expected(*args), roundings=3)


@pytest.mark.gpu
@large
def test_forty_thousand_tokens_stay_under_the_cap():
    x, w13, w2, ids, weights = layer(40000, 16, 8, 7168, 256)
    out = torch.empty_like(x)
    assert scratch_of(sg.moe.fused_experts, x, w13, w2, ids, weights, out=out) < 2**31 + 2**22
    assert_rows(out[-100:], expected(x[-100:], w13, w2, ids[-100:], weights[-100:]), roundings=3)
    used = scratch_of(
        sg.moe.fused_experts, x[:4000], w13, w2, ids[:4000], weights[:4000], out=out[:4000]
    )
    assert used < 4000 * 8 * (7168 + 256) * 2 + 2**19


@pytest.mark.parametrize(
    ("options", "gated", "message"),
    [
        ({"limit": 10.0}, True, "limit is 10.0, but only the activations .*'clamped_silu'"),
        ({"activation": "clamped_silu"}, True, "limit is None"),
        ({"activation": "clamped_silu", "limit": 0}, True, "limit is 0.0; it should be above 0"),
        ({"activation": "clamped_silu", "limit": 9, "alpha": 1}, True, "alpha is 1.0"),
        ({"activation": "silu_then_clamp", "limit": 9}, False, "w13 has shape"),
        ({"alpha": 1.0, "activation": "gelu"}, True, "alpha is 1.0"),
        ({"limit": 10.0, "activation": lambda h: h[:, :I]}, True, "limit is 10.0"),
        ({"interleaved": True, "activation": lambda h: h[:, :I]}, True, "for named activations"),
        ({"interleaved": True}, False, "interleaved is for a gate"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(options, gated, message):
    args = layer(3, gated=gated)
    assert torch.equal(
        sg.moe.fused_experts(*args, alpha=1.702, limit=7), sg.moe.fused_experts(*args)
    )
    with pytest.raises(ValueError, match=message):
        sg.moe.fused_experts(*args, **options)


def test_the_layer_and_warmup_refuse_such_options_too():
    with pytest.raises(ValueError, match=r"limit is 10\.0"):
        sg.moe.MoE(8, 8, 2, 1, limit=10.0)
    with pytest.raises(ValueError, match="interleaved is for a gate"):
        sg.moe.warmup(2, 8, 8, 1, gated=False, interleaved=True)
    with pytest.raises(ValueError, match="pass linear=True"):
        sg.lora.warmup(8, [8], 8, num_slots=1, bias=True)
