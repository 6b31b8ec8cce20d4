"""`set_batch_invariant`: a row has the same bits in any batch.

Each subject draws 8,192 rows, each with its own weight or adapter. Random batches of them must give
what the batch of all rows gave. Every adapter is in two slots, of which a batch picks either.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import machine_code
import pytest
import torch
from support import DEVICE, FACTS, HALF, assert_rows, captured, each_kernel_backend, ints, randn

import segment_gemm as sg
from segment_gemm.check.operands import Draw
from segment_gemm.runtime import ops, warming
from segment_gemm.runtime.program import Program
from segment_gemm.runtime.rehearsal import Rehearsal, meta

ALL_ROWS, ADAPTERS = 8192, 8
BATCHES = 1, 3, 24, 120, 200, 700, 2900, ALL_ROWS
LEAST_COMPARED = 200  # rows for each size of batch, since 16 bits hide most differences in fp32
INT4 = "int4-g128-bf16"


@pytest.fixture(autouse=True)
def mode():
    sg.set_batch_invariant(True)
    yield
    sg.set_batch_invariant(False)


class Subject(NamedTuple):
    inputs: Callable  # from the numbers of some rows to (them in the batch's order, *tensors)
    call: Callable  # from those tensors to a result for each row
    without_adapters: Callable | None = None  # the same, for rows whose slot, the last one, is -1


def weights_of(d, *shape, channels=False):
    weights, scale = d.matrices(*shape)
    return weights, d.scales(*shape[:-1], 1, size=shape[-1] ** -0.5) if channels else scale


def twice(tensor):
    return torch.cat([tensor, tensor.flip(0)])


def either_slot(adapters):
    other = (torch.rand(len(adapters), device=adapters.device) < 0.5) & (adapters >= 0)
    return torch.where(other, 2 * ADAPTERS - 1 - adapters, adapters)


def factor(d, *shape, rank_first=False):
    values = twice(d.normal(ADAPTERS, *shape, std=shape[-1] ** -0.5))
    return values.mT.contiguous().mT if rank_first else values


def gemm(d, n=2048, k=2560, channels=False, count=8):
    x, x_scale = d.matrices(ALL_ROWS, k, weights=False)
    w, w_scale = weights_of(d, count, n, k, channels=channels)
    owners, wrapper = d.integers(0, count - 1, ALL_ROWS).long(), sg.SegmentGEMMWrapper()

    def inputs(rows):
        order = torch.randperm(count, device=d.device)
        segments, places = order.argsort()[owners[rows]].sort()
        rows, lens = rows[places], (segments == order.sort().values[:, None]).sum(1)
        scales = [] if x_scale is None else [x_scale[rows]]
        return rows, x.view(torch.uint8)[rows].view(x.dtype), lens, order, *scales

    def call(x, lens, order, x_scale=None):
        return wrapper.run(
            x, w, count, True, None, lens, None, order, x_scale=x_scale, w_scale=w_scale
        )

    return Subject(inputs, call)


def adapters(d, name, rank=16, widths=(2048, 512, 512), k=4096, dora=False, channels=False):
    x, y = d.normal(ALL_ROWS, k), d.normal(ALL_ROWS, sum(widths))
    a = [factor(d, rank, k) for _ in widths]
    b = [factor(d, n, rank, rank_first=rank > 16) for n in widths]
    owners, ranks = d.integers(-1, ADAPTERS - 1, ALL_ROWS), twice(d.integers(1, rank, ADAPTERS))
    tables = {"ranks": ranks}
    if dora:
        tables["scales"] = twice(d.scales(ADAPTERS))
        tables["affine"] = [twice(d.scales(ADAPTERS, 2, n)) for n in widths]
    one = [1] * (d.format[:2] not in ("bf", "fp"))
    (weight, w_scale), bias = weights_of(d, *one, sum(widths), k, channels=channels), y[0]

    def call(x, y, slots):
        plan = sg.lora.plan(slots, 2 * ADAPTERS)
        if name == "linear":
            return sg.lora.linear(x, weight, a, b, plan, w_scale=w_scale, bias=bias, **tables)
        if name == "add_delta":
            return sg.lora.add_delta(y.clone(), x, a, b, plan, **tables)
        h = sg.lora.shrink(x, a, plan, ranks=ranks)
        return torch.cat([*h, sg.lora.expand(y.clone(), h, b, plan, **tables).float()], 1)

    return Subject(lambda rows: (rows, x[rows], y[rows], either_slot(owners[rows])), call, call)


def experts(d, rank=0, channels=False, bias=False, **options):
    count, hidden, inner, top_k = 16, 2560, 768, 2
    w13, options["w13_scale"] = weights_of(d, count, 2 * inner, hidden, channels=channels)
    w2, options["w2_scale"] = weights_of(d, count, hidden, inner, channels=channels)
    if bias:
        options |= {"w13_bias": d.normal(count, 2 * inner), "w2_bias": d.normal(count, hidden)}
    x, owners = d.normal(ALL_ROWS, hidden), d.integers(-1, ADAPTERS - 1, ALL_ROWS)
    ids, weights = d.integers(-1, count - 1, ALL_ROWS, top_k), d.scales(ALL_ROWS, top_k)

    def inputs(rows):
        return rows, x[rows], ids[rows], weights[rows], either_slot(owners[rows])

    def base(x, ids, weights, slots, **lora):
        return sg.moe.fused_experts(x, w13, w2, ids, weights, **options, **lora)

    if not rank:
        return Subject(inputs, base)
    b = partial(factor, d, count, rank_first=rank > 16)
    a13, a2 = factor(d, count, rank, hidden), factor(d, count, rank, inner)
    factors = a13, b(2 * inner, rank), a2, b(hidden, rank)
    ranks = twice(d.integers(1, rank, ADAPTERS))
    scales = twice(d.scales(ADAPTERS)) if rank <= 16 else None

    def adapted(*tensors):
        lora = sg.moe.ExpertLora(tensors[-1], *factors, ranks=ranks, scales=scales)
        return base(*tensors, lora=lora)

    return Subject(inputs, adapted, base)


def router(d, experts=128, **options):
    x = d.normal(ALL_ROWS, 2560)
    layer = sg.moe.MoE(2560, 16, experts, 2, **options, device=d.device, dtype=d.dtype)
    return Subject(lambda rows: (rows, x[rows]), lambda x: torch.cat(layer.route(x), 1))


def moe_layer(d):
    x, shared = d.normal(ALL_ROWS, 2560), {"shared_intermediate_size": 1024, "shared_gate": True}
    layer = sg.moe.MoE(2560, 768, 16, 2, **shared, device=d.device, dtype=d.dtype)
    return Subject(lambda rows: (rows, x[rows]), layer)


_gpt_oss = partial(experts, bias=True, activation="gpt_oss", interleaved=True)
# Those that compile longest are first.
SUBJECTS = {
    "experts with padded adapters-bf16": partial(experts, rank=64),
    "experts with adapters-fp8": partial(experts, rank=16),
    f"experts with adapters-{INT4}": partial(experts, rank=16),
    "experts with a clamped gate-mxfp4": _gpt_oss,
    "experts with a bias-nvfp4": partial(experts, bias=True),
    "experts by channel-fp8": partial(experts, channels=True, bias=True),
    "linear, padded-bf16": partial(adapters, name="linear", rank=64),
    "linear-fp16": partial(adapters, name="linear", widths=[4096]),
    "linear-fp8": partial(adapters, name="linear"),
    f"linear-{INT4}": partial(adapters, name="linear"),
    "MoE-bf16": moe_layer,
    "experts with adapters-fp16": partial(experts, rank=16),
    "add_delta, padded DoRA-fp16": partial(adapters, name="add_delta", rank=64, dora=True),
    "shrink and expand-bf16": partial(adapters, name="expand"),
    "GEMM-fp16": gemm,
    "GEMM-fp8": gemm,
    "GEMM by channel-fp8": partial(gemm, channels=True),
    "GEMM-int4-g32-fp16-zp": gemm,
    "GEMM-nvfp4": gemm,
    "GEMM of 16 columns-fp16": partial(gemm, n=16, count=48),
    "GEMM of 64 columns-fp16": partial(gemm, n=64),
    "GEMM of depth 16-fp16": partial(gemm, k=16),
    "experts on unquantised rows-fp8": partial(experts, row_dtype=torch.bfloat16),
    "router in fp32-bf16": partial(router, fp32_router=True, router_bias=True),
}


def subject_of(name, device):
    return SUBJECTS[name](Draw(name.partition("-")[2], 0, device, device, "auto"))


def rehearse(name, size):
    subject = subject_of(name, "meta")
    _, *tensors = subject.inputs(torch.arange(size, device="meta"))
    for call in filter(None, (subject.call, subject.without_adapters)):
        call(*tensors)


def launches_of(call, tensors):
    ops.programs.clear()
    with mock.patch.object(Program, "announce", autospec=True) as announce:
        call(*tensors)
    notes = (each.args[1:] for each in announce.call_args_list)
    return "; ".join(f"{name} ({tile[0]})" if tile else name for name, _, *tile in notes)


def differing(got, want):
    return int((got.view(torch.uint8) != want.view(torch.uint8)).any(1).sum())


def faults_of(name, batches=BATCHES):
    """A line for each kind of batch in which a row's bits differ, with its launches."""
    if name.endswith("fp8") and FACTS.capability < 89:
        pytest.skip("this GPU has no FP8")
    warming.compile_calls(partial(rehearse, name), DEVICE, [*batches, ALL_ROWS])
    subject = subject_of(name, str(DEVICE))
    inputs, call = subject.inputs, subject.call
    rows, *everything = inputs(torch.arange(ALL_ROWS, device=DEVICE))
    want, faults = call(*everything)[rows.argsort()], []
    assert want.isfinite().all() and want.any()
    for size in batches:
        draws = [torch.randperm(ALL_ROWS, device=DEVICE) for _ in range(LEAST_COMPARED // size + 1)]
        wrong = dict.fromkeys(("eager", "replayed", "with no adapter in the batch"), 0)
        _, *held = inputs(draws[0][-size:])
        graph, result = captured(partial(call, *held))
        for draw in draws:
            rows, *tensors = inputs(draw[:size])
            wrong["eager"] += differing(call(*tensors), want[rows])
            for old, new in zip(held, tensors, strict=True):
                old.copy_(new)
            graph.replay()
            wrong["replayed"] += differing(result, want[rows])
            if subject.without_adapters:
                *others, slots = tensors
                base = subject.without_adapters(*others, torch.full_like(slots, -1))
                plain = slots < 0
                wrong["with no adapter in the batch"] += differing(base[plain], want[rows][plain])
        if any(wrong.values()):
            counts = f"{wrong} of {size * len(draws)} rows"
            faults.append(f"batches of {size}: {counts} differ: {launches_of(call, tensors)}")
    return faults and [*faults, f"all rows: {launches_of(call, everything)}"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", SUBJECTS)
@torch.no_grad()
def test_a_row_has_the_same_bits_in_any_batch(name):
    if faults := faults_of(name):
        pytest.fail("\n".join([name, *faults]), pytrace=False)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["shrink and expand-bf16", "linear-fp16"])
@torch.no_grad()
def test_with_the_mode_off_it_does_not(name):
    sg.set_batch_invariant(False)
    assert faults_of(name, batches=[1])


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [24, 2900])
def test_padding_an_adapters_rank_changes_no_bit(rows):
    widths, x, results = (2048, 512, 512), randn(rows, 4096), []
    a, b = (
        [randn(16, 64, 4096, scale=1 / 64) for _ in widths],
        [randn(16, 64, n).mT for n in widths],
    )
    plan = sg.lora.plan(torch.randint(16, [rows], device=DEVICE, dtype=torch.int32), 16)
    own = [each[:, :16].contiguous() for each in a], [each[..., :16].contiguous() for each in b]
    for factors in ((a, b), own):
        y, ranks = x.new_zeros(rows, sum(widths)), ints([16, 5] * 8, torch.int32)
        results.append(sg.lora.add_delta(y, x, *factors, plan, ranks=ranks))
    assert torch.equal(*results)


@pytest.mark.gpu
@pytest.mark.skipif(FACTS.capability != 90, reason="elsewhere the base product is the model's own")
@torch.no_grad()
def test_a_pool_follows_the_mode():
    model = torch.nn.Sequential(torch.nn.Linear(4096, 4096, device=DEVICE, dtype=HALF))
    pool, x = sg.lora.attach(model, slots=2, max_rank=16, targets=["0"]), randn(1400, 4096)
    saved = {"0.lora_A.weight": randn(16, 4096, scale=1 / 64), "0.lora_B.weight": randn(4096, 16)}
    pool.load("a", saved, config={"r": 16, "lora_alpha": 24, "target_modules": ["0"]})
    with pool.use(["a", None] * 700):
        want = model(x)
    assert torch.equal(model(x[1:49:2].contiguous()), want[1:49:2])
    with pool.use(["a"] * 24):
        assert torch.equal(model(x[:48:2].contiguous()), want[:48:2])
        graph, _ = captured(partial(model, x[:24]))
        sg.set_batch_invariant(False)
        with pytest.raises(RuntimeError, match=r"captured with set_batch_invariant\(True\)"):
            graph.replay()


@pytest.mark.gpu
def test_the_reference_is_refused_on_a_gpu():
    with pytest.raises(ValueError, match=r"backend is 'torch'.* set_batch_invariant is on"):
        sg.SegmentGEMMWrapper(backend="torch").run(
            randn(2, 8), randn(1, 8, 8), 1, True, None, ints([2])
        )


@each_kernel_backend
@pytest.mark.parametrize(("rows", "n"), [(0, 32), (3, 32), (3, 16), (170, 32)])
def test_a_linear_layer_is_right_in_the_mode(backend, rows, n):
    """With `sums_first` for the most rows, which a layer so small would not reach."""
    x, w, bias = randn(rows, 1544), randn(n, 1544, scale=1 / 40), randn(n)
    a, b, slots = randn(2, 8, 1544, scale=1 / 40), randn(2, n, 8), ints([0, -1, 1] * 60)[:rows]
    ops.programs.clear()
    with mock.patch("segment_gemm.scheduler.lora.sums_first", lambda *_: rows > 3):
        got = sg.lora.linear(x, w, a, b, sg.lora.plan(slots, 2), bias=bias, backend=backend)
    delta = (b.float()[slots] @ a.float()[slots] @ x.float()[..., None])[..., 0]
    assert_rows(got, x.float() @ w.float().T + bias + delta * (slots[:, None] >= 0), roundings=3)


@pytest.mark.parametrize("fp32", [False, True])
@pytest.mark.parametrize("shape", [(0,), (2, 3)])
def test_a_router_and_a_shared_expert_are_right_in_the_mode(shape, fp32):
    options = {"shared_intermediate_size": 32, "shared_gate": True, "router_bias": True}
    layer = sg.moe.MoE(512, 16, 4, 4, **options, fp32_router=fp32, device=DEVICE, dtype=HALF)
    x = randn(*shape, 512)
    with mock.patch("torch.nn.functional.linear", side_effect=AssertionError):
        logits, got = layer.router(x), layer(x)
    sg.set_batch_invariant(False)
    assert logits.dtype == (torch.float32 if fp32 else HALF)
    assert_rows(logits, layer.router(x), roundings=2)
    assert_rows(got, layer(x), roundings=4)


@pytest.mark.kernels
@pytest.mark.parametrize("gpu", ["H100", "A100"])
def test_no_base_product_is_left_to_cublas(gpu):
    def kernels():
        x, w, a, b = (meta(HALF, *s) for s in ((2900, 512), (264, 512), (2, 8, 512), (2, 264, 8)))
        plan = sg.lora.plan(meta(torch.int32, 2900), 2)
        return [
            each.kernel
            for each in sg.lora.explain(x, w[1:, :], a, b[:, 1:], plan, gpu=gpu).launches
        ]

    assert "torch" not in kernels()
    sg.set_batch_invariant(False)
    assert "torch" in kernels()


def formats_that_reorder_k():
    sg.set_batch_invariant(True)
    found = []
    for name in ("by channel-fp8", "with a bias-nvfp4", f"with adapters-{INT4}"):
        program = Rehearsal("H100").record(partial(rehearse, f"experts {name}", 1))[-1]
        program.launches = program.launches[-2:-1]  # the down GEMM
        (code,) = program.compile()
        in_order = "wgmma" in code.asm["ptx"] or not re.search("kWidth = [^2]", code.asm["ttgir"])
        found += [] if in_order else [name]
    return found


@pytest.mark.compiles
def test_the_tile_for_one_token_takes_k_in_the_order_of_larger_ones():
    pytest.importorskip("triton")
    assert machine_code.in_compiler(formats_that_reorder_k) == "[]"


@each_kernel_backend
def test_a_program_serves_only_the_mode_that_recorded_it(backend, monkeypatch):
    modes, run = [], Program.run
    spy = lambda program, *args: modes.append(program.device.invariant) or run(program, *args)  # noqa: E731
    x, w, wrapper = randn(3, 16), randn(1, 16, 16), sg.SegmentGEMMWrapper(backend=backend)
    monkeypatch.setattr(Program, "run", spy)
    for mode, rows in ((True, 2), (False, 2), (True, 2), (False, 3), (True, 3)):
        sg.set_batch_invariant(mode)
        wrapper.run(x[:rows], w, 1, True, None, ints([rows]))
        assert modes.pop() is mode is sg.is_batch_invariant()


def test_a_compiled_graph_serves_only_the_mode_that_traced_it():
    graphs, x, a, plan = [], randn(2, 16), randn(1, 8, 16), sg.lora.plan(ints([0, 0]), 1)
    router = sg.moe.MoE(16, 16, 4, 2, device=DEVICE, dtype=HALF).router.requires_grad_(False)
    keep = lambda graph, inputs: graphs.append(graph) or graph  # noqa: E731
    for call in (lambda: sg.lora.shrink(x, a, plan), lambda: router(x)):
        compiled = torch.compile(call, backend=keep, fullgraph=True)
        for mode in (True, False, True):
            sg.set_batch_invariant(mode)
            assert torch.equal(compiled(), call())
    assert len(graphs) == 4


def test_the_mode_is_a_bool():
    with pytest.raises(TypeError, match="mode is a str; it should be True or False"):
        sg.set_batch_invariant("0")
