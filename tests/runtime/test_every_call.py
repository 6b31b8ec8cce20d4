"""Rules that every call keeps: on forward-mode AD, autocast, new results, scales and CPU ids."""

import pytest
import torch
from support import DEVICE, HALF, KERNEL_PATHS, POISON, each_backend, ints, randn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import segment_gemm as sg

FP8 = torch.float8_e4m3fn


def calls_of(backend, dtype=HALF):
    """Functions of x [6, 32], in which some rows have no segment, expert or adapter."""
    w, b = randn(2, 32, 32, dtype=dtype, scale=0.2), randn(2, 32, 8, dtype=dtype)
    a, slots, ends, own = w[:, :8], ints([0, 0, -1, 1, -1, 2]), ints([0, 4]), {"backend": backend}
    plan, run = sg.lora.plan(slots, 2, **own), sg.SegmentGEMMWrapper(**own).run
    routing = slots[:, None], randn(6, 1)
    codes = torch.randint(256, (2, 32, 16), dtype=torch.uint8, device=DEVICE)
    packed = sg.pack_4bit(codes, randn(2, 32, 1, scale=0.1), "int4")
    options = {"shared_intermediate_size": 16, "shared_gate": True, "device": DEVICE} | own
    layer = sg.moe.MoE(32, 16, 4, 2, dtype=dtype, **options).requires_grad_(False)
    return {
        "run": lambda x: run(x, w, 2, True, seg_lens=ends),
        "4-bit": lambda x: run(x, packed, 2, True, seg_lens=ends),
        "grouped_mm": lambda x: sg.grouped_mm(x, w, ends, w[:, 0]),
        "ragged n": lambda x: sg.grouped_mm(w, x.T, ends),
        "ragged k": lambda x: sg.grouped_mm(x.T, x, ends),
        "grouped_gemm": lambda x: sg.grouped_gemm([x], [w[0]], **own)[0],
        "masked": lambda x: sg.masked_gemm(x.view(2, 3, 32), w, ends // 2, **own),
        "contiguous": lambda x: sg.contiguous_gemm(x, w, slots.where(slots < 2, -1), **own),
        "quantize": lambda x: sg.quantize_fp8(x, (1, 128), **own)[1],
        "add_delta": lambda x: sg.lora.add_delta(torch.zeros_like(x), x, a, b, plan, **own),
        "into y": lambda x: sg.lora.add_delta(x.clone(), w[0, :6], a, b, plan, **own),
        "shrink": lambda x: sg.lora.shrink(x, a, plan, **own),
        "expand": lambda x: sg.lora.expand(torch.zeros_like(x), x[None, :, :8], b, plan, **own),
        "linear": lambda x: sg.lora.linear(x, w[0], a, b, plan, **own),
        "experts": lambda x: sg.moe.fused_experts(x, w, w, *routing, **own),
        "own gate": lambda x: sg.moe.fused_experts(x, w, w, *routing, activation=torch.sin, **own),
        "route": lambda x: layer.route(x).weights,
        "layer": layer,
    }


def test_forward_mode_raises():
    x = randn(6, 32)
    for name, call in calls_of((KERNEL_PATHS or ["torch"])[0]).items():
        want = call(x)  # so that a cached program is there to be wrongly replayed
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            torch.func.jvp(call, (x,), (x,))
        with forward_ad.dual_level(), torch.no_grad():
            with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
                call(forward_ad.make_dual(x, x))
            assert torch.equal(call(x), want), name


@pytest.mark.parametrize("how", ["nested", "graph", "compiled", "trained"])
def test_forward_mode_raises_where_the_tangent_is_out_of_sight(how):
    x, gemm = randn(6, 32), calls_of("auto")["run"]
    w = randn(1, 32, 32).requires_grad_()
    call = {
        "nested": lambda: lambda x: torch.func.vjp(lambda y: gemm(x) * y, x)[0],
        "graph": lambda: make_fx(gemm)(x),
        "compiled": lambda: torch.compile(gemm, backend="aot_eager"),
        "trained": lambda: lambda x: sg.grouped_mm(x, w, ints([6])),
    }[how]()
    call(x)
    with pytest.raises(RuntimeError, match="jvp"):
        torch.func.jvp(call, (x,), (x,))
    with pytest.raises(RuntimeError, match="jvp"), forward_ad.dual_level():
        call(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_autocast_changes_no_bit(dtype):
    x = randn(6, 32, dtype=dtype)
    for name, call in calls_of("torch", dtype).items():
        with torch.autocast(DEVICE.type, torch.bfloat16):
            got = call(x)
        assert got.dtype == call(x).dtype and torch.equal(got, call(x)), name


def test_an_fp32_router_stays_fp32_under_autocast():
    layer = sg.moe.MoE(64, 16, 64, 8, fp32_router=True, device=DEVICE, dtype=torch.bfloat16)
    x = randn(200, 64, dtype=torch.bfloat16)
    compiled = torch.compile(layer.router, fullgraph=True, backend="aot_eager")
    want = torch.nn.functional.linear(x.float(), layer.router.weight.float())
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert torch.equal(layer.router(x), want) and torch.equal(compiled(x), want)


@each_backend
def test_no_new_result_shows_what_its_memory_held(backend, poisoned_allocations):
    x = randn(6, 32)
    for name, call in calls_of(backend).items():
        assert not call(x).isnan().any(), name


@pytest.mark.parametrize("given", [0, 1, None])
@pytest.mark.parametrize("call", ["experts", "masked", "contiguous"])
def test_fp8_needs_its_scales(call, given):
    x, w, ids = randn(2, 2, 32), randn(2, 32, 32).to(FP8), ints([0, 1])
    function, args, names = {
        "experts": (sg.moe.fused_experts, (x[0], w, w, ids[:, None], x[0, :, :1]), ("w13", "w2")),
        "masked": (sg.masked_gemm, (x.to(FP8), w, ids), ("x", "w")),
        "contiguous": (sg.contiguous_gemm, (x[0].to(FP8), w, ids), ("x", "w")),
    }[call]
    scales = {}
    if given is not None:
        shape = () if names[given] == "x" else (2,)
        scales[f"{names[given]}_scale"] = torch.ones(shape, device=DEVICE)
    missing = ".*" if given is None else names[1 - given]
    with pytest.raises(ValueError, match=f"{missing}_scale is None; an FP8 operand needs"):
        function(*args, **scales)


@pytest.mark.parametrize("activation", ["silu", torch.sin])
@pytest.mark.parametrize("name", ["topk_ids", "mapped ids", "expert_map", "token_slots"])
def test_ids_on_the_cpu_are_in_range_or_mark_padding(name, activation):
    x, w, factor = torch.randn(2, 8), torch.randn(3, 8, 8), torch.randn(4, 1, 8, 8)
    count = {"mapped ids": 5, "token_slots": 4}.get(name, 3)

    def call(value, out=None):
        ids, table, slots = torch.tensor([[0], [1]]), torch.tensor([0, 1, 2, 0, 1]), [0, 1, 99]
        {"expert_map": table, "token_slots": slots}.get(name, ids)[1] = value
        options = {"activation": activation, "expert_map": None if name == "topk_ids" else table}
        lora = sg.moe.ExpertLora(torch.tensor(slots), *[factor] * 4)
        return sg.moe.fused_experts(x, w, w, ids, x[:, :1], lora=lora, out=out, **options)

    assert torch.equal(call(-1), call(count))
    out, message = torch.full((2, 8), POISON), name.replace("mapped ", "topk_") + r"\[1(, 0)?\] is"
    for value in (-2, count + 1):
        with pytest.raises(ValueError, match=f"{message} {value}; it should be from -1 to {count}"):
            call(value, out)
    assert (out == POISON).all()


def test_a_plan_refuses_slots_on_the_cpu_that_are_out_of_range():
    plan = sg.lora.plan(ints([-1, 4]), 4)
    for value in (-2, 5):
        for out in (None, plan):
            with pytest.raises(ValueError, match=rf"token_slots\[1\] is {value}; it should be"):
                sg.lora.plan(torch.tensor([0, value]), 4, out=out)
