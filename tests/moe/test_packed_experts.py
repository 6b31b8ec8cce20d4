"""`fused_experts` on 4-bit weights, against the same formulas as on 16-bit ones."""

from dataclasses import replace

import pytest
import test_expert_lora as adapted
import torch
from random_4bit import KINDS, stored
from support import (
    FACTS,
    GPU,
    H100,
    KERNEL_PATHS,
    POISON,
    Layer,
    assert_rows,
    captured,
    each_backend,
    each_kernel_backend,
    ints,
    kernels_of,
    large,
    meta_lora,
    poisoned,
    randn,
)
from test_experts import GATES, expected, layer
from torch.nn import functional

import segment_gemm as sg
from segment_gemm.reference.moe import CLAMPED_GATES
from segment_gemm.runtime import devices, ops
from segment_gemm.scheduler import gemm as gemm_scheduler
from segment_gemm.scheduler import menus
from segment_gemm.scheduler import moe as scheduler
from segment_gemm.scheduler.formats import W4A16
from segment_gemm.scheduler.menus import Regime

BACKENDS = ["torch", *(pytest.param(path, marks=pytest.mark.kernels) for path in KERNEL_PATHS[:1])]
both_backends = pytest.mark.parametrize("backend", BACKENDS)
H, I = (672, 544) if GPU else (160, 32)  # noqa: E741
FEW, MANY = 2, 300 if GPU else 7  # tokens: the pairs of the first are not sorted
ROUNDINGS = 5  # the weights of both GEMMs are rounded too


def packed_layer(tokens, kind, down_kind=None, gated=True, **options):
    """The arguments with 4-bit weights, and with their values in fp32."""
    x, _, _, ids, weights = layer(tokens, hidden=H, inner=I, **options)
    w13, w2 = stored(kind, 3, I * (1 + gated), H), stored(down_kind or kind, 3, H, I)
    return (x, w13.pack(), w2.pack(), ids, weights), (x, w13.values(), w2.values(), ids, weights)


def check(backend, args, plain, **options):
    buffer = poisoned(len(args[0]) + 2, H + 16, dtype=args[0].dtype)
    out = buffer[1:-1, 8:-8]
    assert sg.moe.fused_experts(*args, out=out, backend=backend, **options) is out
    assert_rows(out, expected(*plain, **options), ROUNDINGS)
    out.fill_(POISON)
    assert (buffer == POISON).all()


@both_backends
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float32][: 3 if GPU else 1])
@pytest.mark.parametrize("tokens", [FEW, MANY][: 1 + GPU])
def test_every_format(backend, kind, dtype, tokens):
    check(backend, *packed_layer(tokens, kind, dtype=dtype))


@pytest.mark.gpu
@large
@pytest.mark.parametrize("stride", [2**22 - 16, 2**22 + 2**16])
def test_rows_within_and_beyond_the_reach_of_32_bit_offsets(stride):
    (x, *packed), plain = packed_layer(512, "mxfp4")
    apart = x.new_empty(512, stride)[:, :H].copy_(x)
    wide = [w.to(x.dtype) for w in plain[1:3]]
    check("auto", (apart, *packed), plain)
    check("auto", (apart, *wide, *plain[3:]), plain)
    in_segments = sg.SegmentGEMMWrapper().run(apart, packed[0], 3, True, None, ints([0, 0, 512]))
    assert_rows(in_segments, x.float() @ plain[1][2].T, ROUNDINGS)


@both_backends
@pytest.mark.parametrize("tokens", [FEW] + [MANY, 3000] * GPU)
def test_a_clamped_silu(backend, tokens):
    check(backend, *packed_layer(tokens, "mxfp4"), activation="clamped_silu", limit=1)


@each_kernel_backend
@pytest.mark.parametrize("regime", ["NARROW", "ROWS_8", "ROWS_16", "ROWS_32", "ROWS_64", "LARGE"])
def test_every_tile_with_gpt_oss(backend, monkeypatch, regime):
    if not GPU and backend == "sm80" and regime != "NARROW":
        pytest.skip("it is the same kernel")
    monkeypatch.setattr(gemm_scheduler, "regimes", lambda *args: [Regime[regime], Regime.ROWS_64])
    facts = replace(FACTS, tuning=replace(FACTS.tuning, packed_shallow_k=0))
    monkeypatch.setattr(devices, "facts", lambda device: facts)
    options = {"activation": "gpt_oss", "alpha": 1.5, "limit": 1, "interleaved": True}
    options |= {"w13_bias": randn(3, 2 * I), "w2_bias": randn(3, H)}
    ops.programs.clear()
    check(backend, *packed_layer(MANY, "mxfp4", "g32 zp"), **options)
    ops.programs.clear()


@pytest.mark.kernels
@pytest.mark.skipif(not KERNEL_PATHS, reason="needs Triton")
@pytest.mark.parametrize("regime", ["K_IN_2", "K_IN_4"])
@pytest.mark.parametrize("tokens,interleaved", [(FEW, True), (MANY, False)])
def test_warps_that_share_k(monkeypatch, regime, tokens, interleaved):
    tile = menus.menu_for(menus.GemmProblem(1, 1, H, 4096, W4A16), H100, "sm80")[Regime[regime]]
    monkeypatch.setattr(menus, "menu_for", lambda *args: {Regime[regime]: tile})
    monkeypatch.setattr(gemm_scheduler, "regimes", lambda *args: [Regime[regime]])
    options = {"activation": "gpt_oss", "alpha": 1.5, "limit": 1, "interleaved": interleaved}
    options |= {"w13_bias": randn(3, 2 * I)}
    ops.programs.clear()
    check(KERNEL_PATHS[0], *packed_layer(tokens, "mxfp4", "g128 zp"), **options)
    ops.programs.clear()


@both_backends
@pytest.mark.parametrize("activation", [name for name in GATES if name not in CLAMPED_GATES])
@pytest.mark.parametrize("tokens", [FEW, MANY][: 1 + GPU])
def test_activations_with_and_without_a_gate(backend, activation, tokens):
    gated = "gelu" in activation
    options = {"weight_on_input": gated, "w13_bias": randn(3, I * (1 + gated))}
    check(backend, *packed_layer(tokens, "g64", gated=gated), activation=activation, **options)


@both_backends
def test_a_gate_of_the_callers_and_an_expert_map(backend):
    (x, w13, w2, ids, weights), plain = packed_layer(FEW, "nvfp4")
    ids.random_(0, 4)
    local = ints([2, -1, 0, 1])

    def gate(rows):
        return functional.silu(rows[:, :I]) * rows[:, I:]

    options = {"activation": gate, "expert_map": local, "backend": backend}
    got = sg.moe.fused_experts(x, w13, w2, ids, weights, **options)
    assert_rows(got, expected(*plain[:3], local[ids], weights), ROUNDINGS)


@both_backends
@pytest.mark.parametrize("tokens,listed", [(FEW, False), (MANY, True)])
def test_adapters(backend, tokens, listed):
    case = adapted.with_random_ranks(adapted.case_of(tokens, listed=listed, hidden=H, inner=I))
    w13, w2 = stored("g32", 3, 2 * I, H), stored("mxfp4", 3, H, I)
    case.w13, case.w2 = w13.values(), w2.values()
    want = adapted.expected(case)
    case.w13, case.w2 = w13.pack(), w2.pack()
    assert_rows(case.run(backend, out=poisoned(tokens, H)), want, ROUNDINGS)


@each_backend
def test_no_tokens_and_chunks(backend, monkeypatch):
    check(backend, *packed_layer(0, "g128"))
    monkeypatch.setattr(scheduler, "MAX_SCRATCH", 8 * (H + I))
    ops.programs.clear()
    check(backend, *packed_layer(3, "g128"))
    ops.programs.clear()


def test_bad_arguments():
    (x, w13, w2, ids, weights), plain = packed_layer(3, "g32")
    with pytest.raises(TypeError, match="w2 is a Tensor; it should be a PackedWeights"):
        sg.moe.fused_experts(x, w13, plain[2], ids, weights)
    with pytest.raises(ValueError, match="w13_scale is for FP8"):
        sg.moe.fused_experts(x, w13, w2, ids, weights, w13_scale=randn(3).float())
    with pytest.raises(ValueError, match=rf"w13 has shape \(3, {2 * I}, {H - 16}\)"):
        sg.moe.fused_experts(x, stored("g32", 3, 2 * I, H - 16).pack(), w2, ids, weights)
    with pytest.raises(ValueError, match=r"packed\[0\] has shape"):
        sg.moe.warmup(3, H, I, 2, packed=(w2, w13))


def test_compiled():
    args, plain = packed_layer(5, "g32 zp")
    call = torch.compile(sg.moe.fused_experts, fullgraph=True, backend="aot_eager")
    assert_rows(call(*args), expected(*plain), ROUNDINGS)


@pytest.mark.parametrize("rank", [0, 16])
def test_every_choice_is_one_that_warmup_compiles(rank):
    pytest.importorskip("triton")
    packed = [sg.PackedWeights(s, "mxfp4", "meta") for s in ((32, 2048, 1024), (32, 1024, 1024))]
    shape = Layer(32, 1024, 1024, 4, torch.bfloat16, packed=packed)
    shape = shape._replace(lora=meta_lora(shape, rank) if rank else None)
    counts = [*range(1, 40), *range(40, 900, 11), *range(900, 70000, 9973)]
    used = kernels_of(shape.program(H100, tokens) for tokens in counts)
    assert used <= kernels_of(shape.warmed(H100))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 100, 5000])
def test_a_graph_follows_new_routing_with_the_same_bits(tokens):
    args, plain = packed_layer(tokens, "mxfp4")
    graph, got = captured(lambda: sg.moe.fused_experts(*args))
    for _ in range(20):
        args[3].random_(-1, 3)
        graph.replay()
        assert torch.equal(got, sg.moe.fused_experts(*args))
    assert_rows(got, expected(*plain), ROUNDINGS)
