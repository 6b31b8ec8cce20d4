"""`fused_experts` on MXFP4 weights with `row_dtype`, against fp32 formulas on the rounded rows."""

from dataclasses import replace

import pytest
import test_expert_lora as adapted
import torch
from random_4bit import stored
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
    ints,
    kernels_of,
    launch,
    meta_lora,
    needs_fp8,
    poisoned,
    randn,
    warmed,
)
from test_experts import assert_near, expected, layer

import segment_gemm as sg
from segment_gemm.runtime import calls, ops
from segment_gemm.runtime.rehearsal import meta
from segment_gemm.scheduler import gemm as gemm_scheduler
from segment_gemm.scheduler.menus import Regime

pytestmark = needs_fp8
E4M3 = torch.float8_e4m3fn
BACKENDS = ["torch", *(pytest.param(path, marks=pytest.mark.kernels) for path in KERNEL_PATHS)]
each_backend = pytest.mark.parametrize("backend", BACKENDS[: 2 + GPU])
H, I = (672, 544) if GPU else (160, 32)  # noqa: E741
# Tokens of each expert, after those of none. On a GPU they end in tiles of every width.
LENS = [5, 0, 1, 16, 17, 33, 64, 65, 128, 150, 300] if GPU else [1, 2, 0, 7]
EXPERTS = len(LENS) - 1
GPT_OSS = {"activation": "gpt_oss", "alpha": 1.5, "limit": 1, "interleaved": True}


@pytest.fixture(params=["torch", *["ROWS_8", "ROWS_64", "LARGE"][: 3 if GPU else 1]])
def tiled(request, monkeypatch):
    """The options of a call with FP8 rows on one tile, or on the reference."""
    if request.param != "torch" and not KERNEL_PATHS:
        pytest.skip("needs Triton")
    monkeypatch.setattr(
        gemm_scheduler, "regimes", lambda *_: [Regime[request.param], Regime.ROWS_64]
    )
    ops.programs.clear()
    yield {"row_dtype": E4M3, "backend": "torch" if request.param == "torch" else KERNEL_PATHS[0]}
    ops.programs.clear()


def routing():
    """One expert or none for each token, with a weight of 1."""
    ids = torch.arange(-1, EXPERTS, device=DEVICE).repeat_interleave(ints(LENS))
    return ids[torch.randperm(len(ids)), None], torch.ones(len(ids), 1, device=DEVICE)


def rows_and_rounded(count, width, dtype=HALF, kept=1):
    """Rows of unequal sizes, and what a scale for each row and e4m3 make of them.

    They lie too far from a tie for the interpreter, which rounds wrongly, to differ.
    """
    codes = torch.randint(0x48, 0x7E, (count, width), dtype=torch.uint8, device=DEVICE)
    values = codes.view(E4M3).float() * randn(count, width).sign() * kept
    values.scatter_(1, values.abs().argmax(1, keepdim=True), 448.0)
    rounded = values * 2.0 ** torch.randint(-10, -6, (count, 1), device=DEVICE)
    return (rounded * (1 + (values != 448) / 64)).to(dtype), rounded


def products(rows, w, ids):
    return torch.einsum("tk,enk->ten", rows, w.values())[range(len(ids)), ids[:, 0]] * (ids >= 0)


def check_both_gemms(tiled, w13, w2, x, h):
    """A function as the gate sees the first GEMM's result, and chooses the second's input."""
    ids, weights = routing()

    def gate(rows):
        assert_rows(rows, products(x[1], w13, ids), roundings=2)
        return h[0]

    got = sg.moe.fused_experts(x[0], w13.pack(), w2.pack(), ids, weights, activation=gate, **tiled)
    assert_rows(got, products(h[1], w2, ids), roundings=2)


def test_each_gemm_multiplies_the_rounded_rows(tiled):
    w13, w2 = stored("mxfp4", EXPERTS, 2 * I, H), stored("mxfp4", EXPERTS, H, I)
    check_both_gemms(tiled, w13, w2, *(rows_and_rounded(sum(LENS), k) for k in (H, I)))


@pytest.mark.gpu
def test_a_group_with_a_tiny_scale_keeps_its_weights(tiled):
    """Each token reads one group, whose scale is up to 2^26 times smaller than the largest."""
    weights, rows = [], []
    for n, k in ((2 * I, H), (H, I)):
        weights.append(w := stored("mxfp4", EXPERTS, n, k))
        w.scales[:] = torch.linspace(127, 101, k // 32, device=DEVICE).round()
        group = torch.randint(k // 32, (sum(LENS), 1), device=DEVICE)
        own = torch.arange(k, device=DEVICE) // 32 == group
        rows.append(rows_and_rounded(sum(LENS), k, kept=own))
    check_both_gemms(tiled, *weights, *rows)


@pytest.mark.parametrize("form", ["gpt_oss", "silu", "ungated"][: 3 if GPU else 1])
def test_a_fused_gate(tiled, form):
    """The down projection is the identity, so each element of the result is the gate's, rounded."""
    dtype, n = torch.half if form == "silu" else HALF, H if form == "ungated" else 2 * H
    options = {
        "gpt_oss": GPT_OSS | {"w13_bias": randn(EXPERTS, n), "w2_bias": randn(EXPERTS, H) / 64},
        "silu": {},
        "ungated": {"activation": "relu2"},
    }[form]
    w13, w2 = stored("mxfp4", EXPERTS, n, H), stored("mxfp4", EXPERTS, H, H)
    w2.codes[:], w2.scales[:] = 2 * torch.eye(H, device=DEVICE), 127
    (x, rounded), route = rows_and_rounded(sum(LENS), H, dtype), routing()
    buffer = poisoned(len(x) + 2, H + 16, dtype=dtype)
    got = sg.moe.fused_experts(
        x, w13.pack(), w2.pack(), *route, out=buffer[1:-1, 8:-8], **options, **tiled
    )
    want = expected(rounded, w13.values(), w2.values(), *route, **options)
    step = 1 / 16 if GPU or tiled["backend"] == "torch" else 0.55  # the interpreter drops a carry
    allowed = step * want.abs() + want.abs().amax(1, keepdim=True) / 64
    assert ((got - want).abs() <= allowed).all()
    got.fill_(POISON)
    assert (buffer == POISON).all()


def packed_layer(tokens, hidden=H, inner=I, **options):
    x, _, _, ids, weights = layer(tokens, hidden=hidden, inner=inner, **options)
    w13, w2 = stored("mxfp4", 3, 2 * inner, hidden), stored("mxfp4", 3, hidden, inner)
    return (x, w13.pack(), w2.pack(), ids, weights), (x, w13.values(), w2.values(), ids, weights)


@each_backend
@pytest.mark.parametrize("tokens,in_fp32", [(2, False), (2, True)] + [(900, False)] * GPU)
def test_a_whole_layer_with_a_nan_and_a_row_of_zeros(backend, tokens, in_fp32):
    args, plain = packed_layer(tokens + 2, dtype=torch.float32 if in_fp32 else HALF)
    args[0][0, 5], args[0][1], args[3][:2] = torch.nan, 0, 1
    got = sg.moe.fused_experts(*args, row_dtype=E4M3, backend=backend)
    if GPU or backend == "torch":  # the interpreter has no NaN in FP8
        assert got[0].isnan().all()
    assert_near(got[1:], expected(*plain)[1:])


@pytest.mark.gpu
def test_rows_that_are_not_whole_vectors_in_fp8():
    args, plain = packed_layer(900, hidden=H + 8, inner=I + 4)
    assert_near(sg.moe.fused_experts(*args, row_dtype=E4M3), expected(*plain))


@each_backend
def test_adapters_read_the_rows_unrounded(backend):
    """With weights of zero, only the adapters make the result."""
    case = adapted.with_random_ranks(adapted.case_of(300 if GPU else 2, hidden=H, inner=I))
    w13, w2 = stored("mxfp4", 3, 2 * I, H), stored("mxfp4", 3, H, I)
    want = adapted.expected(replace(case, w13=w13.values(), w2=w2.values())).to(DEVICE)
    assert_near(replace(case, w13=w13.pack(), w2=w2.pack()).run(backend, row_dtype=E4M3), want)
    w13.codes[:], w2.codes[:] = 0, 0
    case = replace(case, w13=w13.pack(), w2=w2.pack())
    assert case.run(backend).any()
    assert torch.equal(case.run(backend, row_dtype=E4M3), case.run(backend))


@pytest.mark.gpu
def test_a_graph_follows_new_routing_with_the_same_bits():
    args, plain = packed_layer(900)
    graph, got = captured(lambda: sg.moe.fused_experts(*args, row_dtype=E4M3))
    for _ in range(20):
        args[3].random_(-1, 3)
        graph.replay()
        assert torch.equal(got, sg.moe.fused_experts(*args, row_dtype=E4M3))
    assert_near(got, expected(*plain))


@pytest.fixture
def invariant():
    sg.set_batch_invariant(True)
    yield
    sg.set_batch_invariant(False)


@pytest.mark.gpu
def test_in_the_invariant_mode_the_batch_changes_no_bit(invariant):
    (x, w13, w2, ids, weights), plain = packed_layer(900)
    whole = sg.moe.fused_experts(x, w13, w2, ids, weights, row_dtype=E4M3)
    assert_near(whole, expected(*plain))
    for n in (2, 12):
        few = sg.moe.fused_experts(x[:n], w13, w2, ids[:n], weights[:n], row_dtype=E4M3)
        assert torch.equal(few, whole[:n])


def test_compiled():
    args, _ = packed_layer(5)
    call = torch.compile(sg.moe.fused_experts, fullgraph=True, backend="aot_eager")
    assert torch.equal(call(*args, row_dtype=E4M3), sg.moe.fused_experts(*args, row_dtype=E4M3))


def test_other_weights_refuse_it():
    (x, w13, _, *route), plain = packed_layer(3)
    with pytest.raises(ValueError, match="for FP8 or MXFP4 weights, and w2 is nvfp4"):
        sg.moe.fused_experts(x, w13, stored("nvfp4", 3, H, I).pack(), *route, row_dtype=E4M3)
    with pytest.raises(ValueError, match=f"for FP8 or MXFP4 weights, and w13 is {HALF}"):
        sg.moe.fused_experts(x, *(w.to(HALF) for w in plain[1:3]), *route, row_dtype=E4M3)


PACKED = [sg.PackedWeights(s, "mxfp4", "meta") for s in ((32, 2048, 1024), (32, 1024, 1024))]


def why_quantized(tokens, gpu="H100"):
    pytest.importorskip("triton")
    route = meta(torch.int32, tokens, 4), meta(torch.float32, tokens, 4)
    x = meta(torch.bfloat16, tokens, 1024)
    said = sg.moe.explain(x, *PACKED, *route, row_dtype=E4M3, gpu=gpu)
    return [each.reason for each in said.launches if each.name == "quantize"]


def test_explain_says_which_calls_multiply_in_fp8(request):
    widened = ["the rows are rounded to FP8, but this GEMM multiplies them in x's dtype"] * 2
    assert why_quantized(8192) == ["the GEMM multiplies in FP8"] * 2
    assert why_quantized(1) == why_quantized(8192, "L40") == widened
    with pytest.raises(ValueError, match=r"FP8 needs compute capability 8\.9"):
        why_quantized(8192, "A100")
    request.getfixturevalue("invariant")
    assert why_quantized(8192) == widened


@pytest.mark.parametrize("rank", [0, 16])
def test_every_choice_is_one_that_warmup_compiles(rank):
    pytest.importorskip("triton")
    shape = Layer(32, 1024, 1024, 4, torch.bfloat16, packed=PACKED)
    shape = shape._replace(lora=meta_lora(shape, rank) if rank else None)
    counts = [*range(1, 40, 3), *range(40, 900, 37), 70000]
    used = kernels_of(shape.program(H100, tokens, row_dtype=E4M3) for tokens in counts)
    assert used <= kernels_of(warmed(H100, sg.moe.warmup, **shape._asdict(), row_dtype=E4M3))


@pytest.mark.kernels
@pytest.mark.skipif(not KERNEL_PATHS, reason="needs Triton")
def test_the_quantiser_puts_each_pair_in_its_place():
    from segment_gemm.kernels.common.scales import quantize_fp8

    def launcher(program, scales, values, x, places):
        quantize_fp8(program, calls.QuantizeFp8(scales, values, x, 1, -1, "auto"), places, share=3)

    (x, rounded), places = rows_and_rounded(3, 2100), ints([4, -1, 0, 2, 1, -1, -1, 5, 3]).int()
    values, scales = x.new_zeros(9, 2100).to(E4M3), poisoned(9, 1, dtype=torch.float32)
    launch(launcher, scales, values, x, places)
    assert_rows(values.float()[:6] * scales[:6], rounded[[0, 1, 1, 2, 0, 2]])
    assert (scales[6:] == POISON).all() and not values.float()[6:].any()
