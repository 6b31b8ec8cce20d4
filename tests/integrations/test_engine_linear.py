"""Layers that repeat one another's calls, against the public calls on their own tensors."""

import pytest
import torch
from support import DEVICE, GPU, H100, HALF, KERNEL_PATHS, ints, kernels_of, randn, warmed

import segment_gemm as sg
from segment_gemm import lora
from segment_gemm.integrations.engine import linear
from segment_gemm.integrations.engine.steps import Steps
from segment_gemm.runtime import bound, devices, ops, warming
from segment_gemm.runtime.rehearsal import meta

pytestmark = [pytest.mark.kernels, pytest.mark.skipif(not KERNEL_PATHS, reason="needs Triton")]
K, WIDTHS, RANK, SLOTS = 128, (128, 64), 32, 2
ROWS = (5, 300, 700, 2000) if GPU else (5, 9)


@pytest.fixture
def repeats(monkeypatch):
    runs, run = [], bound.Bound.run
    monkeypatch.setattr(bound.Bound, "run", lambda *args: runs.append(0) or run(*args))
    monkeypatch.setattr(devices, "path", lambda *_: KERNEL_PATHS[0])
    monkeypatch.setattr("segment_gemm.runtime.ops.path_for", lambda *_: KERNEL_PATHS[0])
    with torch.inference_mode():
        yield runs
    ops.programs.clear()


def layer_of(steps, ranks, make=randn):
    a, b = [make(SLOTS, 1, RANK, K) for _ in WIDTHS], [make(SLOTS, 1, RANK, n).mT for n in WIDTHS]
    return linear.Adapters(steps, a, b, ranks)


def two_layers():
    steps = Steps(torch.empty(max(ROWS), dtype=torch.int32, device=DEVICE), SLOTS)
    return steps, [layer_of(steps, ints(ranks, torch.int32)) for ranks in ([8, 32], [16, 3])]


def test_only_the_first_layer_of_a_step_is_scheduled(repeats):
    steps, layers = two_layers()
    for rows in ROWS:
        steps.begin([(7, 0, 3)[row % 3] for row in range(rows)], [3, 7])
        repeats.clear()
        for own in layers:
            x, weight, bias = randn(rows, K), randn(sum(WIDTHS), K), randn(sum(WIDTHS))
            adapters = own.a, own.b, steps.plan
            want = lora.linear(x, weight, *adapters, bias=bias, ranks=own.ranks)
            y = own.linear(x, weight, bias)
            assert torch.equal(y, want)
            own.add_delta(y, x)
            assert torch.equal(y, lora.add_delta(want, x, *adapters, ranks=own.ranks))
        assert len(repeats) == 2


def quantized_base(kind, rows, scale_dtype=torch.float16):
    """The arguments of `Adapters.linear` by name, but for the bias."""
    x, n = randn(rows, K), sum(WIDTHS)
    if kind == "int4":
        codes = torch.randint(256, (1, n, K // 2), dtype=torch.uint8, device=DEVICE)
        return {"x": x, "weight": sg.pack_4bit(codes, randn(1, n, 1).to(scale_dtype), "int4")}
    weight, w_scale = sg.quantize_fp8(randn(n, K), (1, -1), backend="torch")
    x_fp8, x_scale = sg.quantize_fp8(x, (1, -1), backend="torch")
    return {"x": x, "weight": weight, "w_scale": w_scale, "x_fp8": x_fp8, "x_scale": x_scale}


@pytest.mark.parametrize("kind", ["fp8", "int4"])
def test_a_repeat_reads_its_own_quantised_base(repeats, kind):
    """The third 4-bit weight has tensors like the others', in another encoding."""
    steps, layers = two_layers()
    steps.begin([7, 0, 3, 3, 7], [3, 7])
    for own, dtype in zip([*layers, layers[0]], [torch.half] * 2 + [torch.bfloat16], strict=True):
        given = quantized_base(kind, 5, dtype)
        want = lora.linear(**given, a=own.a, b=own.b, plan=steps.plan, ranks=own.ranks)
        assert torch.equal(own.linear(**given, bias=None), want)
    assert len(repeats) == (2 if kind == "fp8" else 1)


def test_a_call_that_differs_is_checked_like_any_other(repeats):
    steps, (first, second) = two_layers()
    x, y, weight = randn(5, K), randn(5, sum(WIDTHS)), randn(sum(WIDTHS), K)
    first.linear(x, weight, None)
    with pytest.raises(ValueError, match="weight"):
        second.linear(x, weight[1:], None)
    first.add_delta(y, x)
    with pytest.raises(ValueError, match="shares memory"):
        second.add_delta(y, y.view(-1)[: x.numel()].view_as(x))
    rank_last = linear.Adapters(steps, first.a, [b.contiguous() for b in first.b], first.ranks)
    rank_last.add_delta(y, x)
    other_batch = two_layers()[1][0]
    other_batch.add_delta(y, x)
    assert not repeats


@pytest.mark.parametrize("base", [None, "plain", "fp8", "int4"])
def test_warming_up_compiles_what_any_step_launches_and_nothing_else(monkeypatch, base):
    steps = Steps(meta(torch.int32, 300), SLOTS)
    own = layer_of(steps, meta(torch.int32, SLOTS), lambda *shape: meta(HALF, *shape))
    n, fp8 = sum(WIDTHS), torch.float8_e4m3fn
    use = {
        None: linear.Use(own),
        "plain": linear.Use(own, meta(HALF, n, K)),
        "fp8": linear.Use(own, meta(fp8, n, K), w_scale=meta(torch.float32, n, 1), x_scale="row"),
        "int4": linear.Use(own, sg.PackedWeights((1, n, K), "int4-g128-bf16", "meta")),
    }[base]

    def warm_up(device):
        monkeypatch.setattr(devices, "resolve", lambda _: device)
        linear.warm_up([use, use])

    def every_step(device):
        warming.compile_calls(lambda n: linear._call(use, n, lambda t: t), device, range(1, 301))

    assert kernels_of(warmed(H100, warm_up)) == kernels_of(warmed(H100, every_step)) != set()


@pytest.mark.parametrize(
    "k,n,rank,w_scale",
    [
        (4096, 4096, 64, None),
        (14336, 4096, 64, None),
        (3072, 5120, 64, None),
        (14336, 4096, 64, (4096, 1)),
        (2048, 5120, 16, (40, 16)),
    ],
)
def test_warming_up_steps_over_no_size_of_a_long_step(monkeypatch, k, n, rank, w_scale):
    """The form and the shrink beside it change with the last wave, so every few hundred rows."""
    steps, a = Steps(meta(torch.int32, 8192), 32), meta(HALF, 32, rank, k)
    b = meta(HALF, 32, rank, n).mT if rank > 16 else meta(HALF, 32, n, rank)
    use = linear.Use(linear.Adapters(steps, [a], [b], meta(torch.int32, 32)), meta(HALF, n, k))
    if w_scale:
        weight, scales = meta(torch.float8_e4m3fn, n, k), meta(torch.float32, *w_scale)
        use = use._replace(weight=weight, w_scale=scales)

    def warm_up(device):
        monkeypatch.setattr(devices, "resolve", lambda _: device)
        linear.warm_up([use])

    def long_steps(device):
        counts = range(500, 8192, 53)
        warming.compile_calls(lambda rows: linear._call(use, rows, lambda t: t), device, counts)

    assert kernels_of(warmed(H100, warm_up)) >= kernels_of(warmed(H100, long_steps)) != set()


@pytest.mark.gpu
def test_nothing_is_compiled_after_warming_up():
    from segment_gemm.runtime import compiler

    _, (own, _) = two_layers()
    weight = randn(sum(WIDTHS), K)
    linear.warm_up([linear.Use(own, weight), linear.Use(own)])
    before = len(compiler.compiled)
    for rows in range(1, max(ROWS), 7):
        own.steps.begin([3] * rows, [3, 7])
        own.add_delta(own.linear(x := randn(rows, K), weight, None), x)
    assert len(compiler.compiled) == before
