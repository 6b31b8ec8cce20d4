"""The fused linear layer with LoRA, in each of its forms, against fp32."""

import random
from itertools import pairwise

import pytest
import torch
from support import (
    DEVICE,
    FACTS,
    GPU,
    HALF,
    POISON,
    assert_rows,
    captured,
    ints,
    launch,
    poisoned,
    randn,
)
from test_lora_kernels import adapters, expected

import segment_gemm as sg
from segment_gemm import kernels
from segment_gemm.runtime import ops
from segment_gemm.scheduler import concurrent, formats
from segment_gemm.scheduler import linear as scheduler
from segment_gemm.scheduler.lora import LoraProblem

SM90 = pytest.mark.skipif(GPU and FACTS.capability != 90, reason="needs the sm90 path")
GLUON = pytest.mark.skipif(not FACTS.gluon or FACTS.capability != 90, reason="needs Gluon")
FORMS = {
    "unfused": (),
    "concurrent": (SM90, pytest.mark.kernels),
    "folded": (GLUON, pytest.mark.gpu),
}


def force(monkeypatch, form):
    choice = scheduler.FormChoice(scheduler.Form[form.upper()], "a test forced it")
    monkeypatch.setattr(scheduler, "choose", lambda *args: choice)


@pytest.fixture(params=[pytest.param(name, marks=marks) for name, marks in FORMS.items()])
def form(request, monkeypatch):
    force(monkeypatch, request.param)
    ops.programs.clear()
    yield request.param
    ops.programs.clear()


def some_slots(form):
    """For tiles of one adapter, of none, of several, and a last one that is cut short."""
    if form == "folded":
        return [0] * 256 + [-1] * 130 + [1] * 300 + [2, 9] * 9 + [3] * 400 + [2] * 330
    return random.Random(0).choices([-1, 0, 1, 2, 2, 3, 4], k=50 if GPU else 11)


def layer(rows, k, widths, rank, slots=4):
    weight = randn(sum(widths), k, scale=k**-0.5)
    return randn(rows, k), weight, *adapters(slots, rank, k, widths)


def check(form, x, weight, a, b, slots, bias=None, **options):
    base = x.float() @ weight.float().T + (0 if bias is None else bias.float())
    buffer = poisoned(len(x) + 2, len(weight) + 16)
    out, plan = buffer[1:-1, 8:-8], sg.lora.plan(ints(slots), len(a[0]), capacity=len(x) + 5)
    backend = "auto" if form == "unfused" else "sm90"
    y = sg.lora.linear(x, weight, a, b, plan, bias=bias, out=out, backend=backend, **options)
    assert y is out
    assert_rows(y, expected(base, x, a, b, slots, **options), roundings=2)
    out.fill_(POISON)
    assert (buffer == POISON).all()


@pytest.mark.parametrize(
    "k,widths,rank",
    [(136, (72,), 16)]
    + [(4104, (1024, 256, 392), 16), (1024, (9000,), 136), (64, (384, 128), 8)] * GPU,
)
def test_linear(form, k, widths, rank):
    slots = some_slots(form)
    check(form, *layer(len(slots) + 1, k, widths, rank), slots)


def test_bias_scales_and_ranks_that_hide_nan(form):
    widths, slots = (256, 256, 40) if GPU else (24, 8, 40), some_slots(form)
    x, weight, a, b = layer(len(slots), 1032, widths, 72)
    ranks = ints([[8, 0, 72, 13], [16, 64, 0, 24], [1, 72, 40, 8]])
    for i, row in enumerate(ranks.tolist()):
        for slot, rank in enumerate(row):
            a[i][slot, rank:] = b[i][slot, :, rank:] = torch.nan
    scales, bias = torch.rand(3, 4, device=DEVICE) + 0.5, randn(2 * sum(widths))[::2]
    check(form, x, weight, a, b, slots, bias, ranks=ranks, scales=scales)


def test_nan_stays_in_its_row_and_in_its_adapter(form):
    slots = some_slots(form)
    x, weight, a, b = layer(len(slots), 136, (72,), 16)
    x[3, 5] = b[0][2, 7, 1] = torch.nan
    check(form, x, weight, a, b, slots)


def test_nan_stays_in_its_adapter_when_every_tile_has_them_all(form):
    slots = random.Random(1).choices([-1, 0, 1, 2, 3], k=len(some_slots(form)))
    x, weight, a, b = layer(len(slots), 136, (128, 264) if GPU else (8, 24), 24)
    a[0][1, 3, 9] = b[1][2, 7, 17] = torch.nan
    check(form, x, weight, a, b, slots)


def test_affine_terms_apply_to_the_base_too(form):
    slots, widths = some_slots(form), (2304, 72) if GPU else (16, 8)
    x, weight, a, b = layer(len(slots), 64, widths, 8)
    terms, bias = [randn(4, 2, n, dtype=torch.float32) for n in widths], randn(len(weight))
    terms[0][1, 0], terms[0][1, 1] = 1, 0  # what the pool stores for an adapter with none
    plan, ranks = sg.lora.plan(ints(slots), 4), ints([8, 8, 0, 8])
    options = {"bias": bias, "ranks": ranks, "backend": "auto" if form == "unfused" else "sm90"}
    got = sg.lora.linear(x, weight, a, b, plan, affine=terms, **options)
    want = expected(x.float() @ weight.float().T + bias, x, a, b, slots, ranks=ranks)
    own = torch.cat(terms, 2)[ints(slots) % 4]
    adapted = torch.isin(ints(slots), ints([0, 1, 3]))[:, None]
    assert_rows(got, torch.where(adapted, want * own[:, 0] + own[:, 1], want), roundings=4)


def test_no_rows(form):
    x, weight, a, b = layer(0, 64, (24,), 8)
    assert sg.lora.linear(x, weight, a, b, sg.lora.plan(ints([]), 4)).shape == (0, 24)


@SM90
@pytest.mark.kernels
@pytest.mark.parametrize("rows", [70, 200] + [17, 64, 100, 128, 140, 300] * GPU)
def test_every_tile_of_the_concurrent_form(rows, monkeypatch):
    slots = random.Random(rows).choices([-1] * 12 * (not GPU) + [-1, 0, 1, 3], k=rows)
    operands, bias = layer(rows, 264, (200,), 8), randn(200)
    force(monkeypatch, "concurrent")
    for choice in concurrent.base_menu(LoraProblem(rows, 4, 8, 1, 264, 200, formats.HALF), FACTS):
        if choice.splits == 1 or (GPU and choice.splits == 4):
            monkeypatch.setattr(concurrent, "base", lambda *args, choice=choice: choice)
            ops.programs.clear()
            check("concurrent", *operands, slots, bias)
    ops.programs.clear()


@SM90
@pytest.mark.kernels
@pytest.mark.parametrize("row_ctas", [1, 1000])
def test_expand_waits_for_the_base_gemm_and_for_the_shrink_beside_it(row_ctas, monkeypatch):
    """With one CTA for all row tiles shrink ends last, and otherwise the base GEMM does."""
    slots, choose = some_slots("concurrent"), concurrent.shrink
    force(monkeypatch, "concurrent")
    monkeypatch.setattr(
        concurrent, "shrink", lambda *args: choose(*args)._replace(row_ctas=row_ctas)
    )
    ops.programs.clear()
    for _ in range(3 if GPU else 1):  # each with new values, so that the last call's would show
        check("concurrent", *layer(len(slots), *(8192, (2048,)) if GPU else (64, (24,)), 16), slots)
    ops.programs.clear()


@SM90
@pytest.mark.gpu
@pytest.mark.parametrize("rows", [24, 300])
def test_a_chain_of_concurrent_layers_reads_each_finished_input(rows, monkeypatch):
    """Shrink reads x with no wait of its own, and here the call before is still writing it."""
    force(monkeypatch, "concurrent")
    ops.programs.clear()
    slots = random.Random(rows).choices([-1, 0, 1, 2, 3], k=rows)
    (x, weight, a, b), plan = layer(rows, 2048, (2048,), 16), sg.lora.plan(ints(slots), 4)
    ys = [x, *(poisoned(rows, 2048) for _ in range(4))]
    graph, _ = captured(
        lambda: [sg.lora.linear(x, weight, a, b, plan, out=y) for x, y in pairwise(ys)]
    )
    x.normal_()
    graph.replay()
    for x, y in pairwise(ys):
        assert_rows(y, expected(x.float() @ weight.float().T, x, a, b, slots), roundings=2)
    ops.programs.clear()


@GLUON
@pytest.mark.gpu
@pytest.mark.parametrize("row_tiles_each", [1, 40])
def test_a_folded_product_waits_for_a_shrink_beside_it(row_tiles_each, monkeypatch):
    slots = some_slots("folded")
    force(monkeypatch, "folded")
    monkeypatch.setattr(
        scheduler,
        "folded_shrink",
        lambda p, device: scheduler.early_shrink(p, row_tiles_each, device.tuning),
    )
    ops.programs.clear()
    for _ in range(3):  # each with new values, so that the last call's h would show
        check("folded", *layer(len(slots), 2048, (4096, 128, 1000), 24), slots)
    ops.programs.clear()


@pytest.mark.kernels
def test_the_kernels_around_the_folded_product():
    slots, n = [0] * 70 + [1] * 60 + [-1, 2] * 3, 40
    rows, plan = len(slots), sg.lora.plan(ints(slots), 3)
    h, lora_h = randn(3, 2, rows, 8, dtype=torch.float32), poisoned(2 * rows, 8)
    y, terms = randn(rows, n), randn(3, 2, n, dtype=torch.float32)
    counter, want = ints([-7], torch.int32), y.float()

    def build(program, lora_h, counter, h, y, terms, buffer, ranks):
        view = kernels.lora.launch.PlanView(buffer, rows, 3, rows)
        kernels.lora.launch.add_splits(program, lora_h, counter, h)
        kernels.lora.linear.rescale(program, y, [terms], view, ranks, 8)

    launch(build, lora_h, counter, h, y, terms, plan._buffer, ints([8, 3, 0]))
    assert counter.tolist() == [0]
    assert_rows(lora_h, h.sum(0).flatten(0, 1))
    want[:130] = want[:130] * terms[slots[:130], 0] + terms[slots[:130], 1]
    assert_rows(y, want)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [32, 200, 2048])
def test_a_graph_sees_a_new_plan_and_repeats_its_bits(form, rows):
    x, weight, a, b = layer(rows, 1024, (2048, 2048), 16)
    plan = sg.lora.plan(ints([0] * rows), 4)
    graph, y = captured(lambda: sg.lora.linear(x, weight, a, b, plan))
    for run in (rows // 4, rows // 7, 1):
        slots = [row // run % 5 - 1 for row in range(rows)]
        sg.lora.plan(ints(slots), 4, out=plan)
        graph.replay()
        assert_rows(y, expected(x.float() @ weight.float().T, x, a, b, slots), roundings=2)
        assert torch.equal(y, sg.lora.linear(x, weight, a, b, plan))


@pytest.mark.parametrize(
    "change,error,words",
    [
        ({"weight": (24, 9)}, ValueError, r"weight has shape \(24, 9\); it should be \(24, 16\)"),
        (
            {"weight": (32, 16), "out": (3, 32)},
            ValueError,
            r"x and weight has shape \(3, 32\); it should be",
        ),
        ({"bias": (23,)}, ValueError, r"bias has shape \(23,\)"),
        ({"out": (4, 24)}, ValueError, r"out has shape \(4, 24\)"),
    ],
)
def test_errors_name_the_argument(change, error, words):
    x, weight, a, b = layer(3, 16, (24,), 8)
    given = {"weight": weight, "out": poisoned(3, 24)}
    given |= {name: poisoned(*shape) for name, shape in change.items()}
    with pytest.raises(error, match=words):
        sg.lora.linear(x, a=a, b=b, plan=sg.lora.plan(ints([0, 1, 2]), 4), **given)
    assert (given["out"] == POISON).all()


def test_it_traces_whole():
    x, weight, a, b = layer(3, 16, (24,), 8)
    plan = sg.lora.plan(ints([0, -1, 2]), 4)
    traced = torch.compile(sg.lora.linear, fullgraph=True, backend="aot_eager")
    assert torch.equal(traced(x, weight, a, b, plan), sg.lora.linear(x, weight, a, b, plan))
    assert traced(x, weight, a, b, plan).dtype == HALF


@pytest.mark.parametrize(("h", "scale"), [(2400, 32), (0.01, 1e-5)], ids=["overflow", "underflow"])
def test_fp16_keeps_the_range_of_a_scaled_product(form, h, scale):
    rows, like = 256 if form == "folded" else 4, {"dtype": torch.float16}
    x, weight = randn(rows, 64, **like).zero_(), randn(256, 64, **like).zero_()
    a, b = (
        randn(4, 16, 64, **like).fill_(1),
        randn(4, 256, 16, scale=1e-3 if h > 1 else 1e4, **like),
    )
    x[:, 7], scales = h, ints([1] * 4).float() * scale
    backend = "auto" if form == "unfused" else "sm90"
    got = sg.lora.linear(
        x, weight, a, b, sg.lora.plan(ints([0] * rows), 4), scales=scales, backend=backend
    )
    assert_rows(got, scale * x.float() @ a[0].float().T @ b[0].float().T, roundings=2)
