"""Slots that are padded to the largest rank, with B stored rank first, against fp32."""

import random

import pytest
import torch
from adapters import Toy, logits, serving, tokens, tuned
from support import DEVICE, FACTS, GPU, HALF, POISON, assert_rows, captured, ints, poisoned, randn
from test_lora_kernels import adapters, expected
from test_lora_linear import SM90, check, form, layer, some_slots  # noqa: F401

import segment_gemm as sg
from segment_gemm.runtime import ops
from segment_gemm.scheduler import lora as scheduler

pytestmark = SM90


def rank_first(b):
    return [each.mT.contiguous().mT for each in b]


def hide_nan(a, b, ranks):
    for i, row in enumerate(ranks.expand(len(a), -1).tolist()):
        for slot, rank in enumerate(row):
            a[i][slot, rank:] = b[i][slot, :, rank:] = torch.nan


@pytest.fixture(params=["expand_by_rank", "expand_streamed"])
def kernel(request, monkeypatch):
    """The name of the expand kernel that a short step with rank-first B then launches."""
    if request.param == "expand_streamed":
        monkeypatch.setattr(scheduler, "expand_by_rank", lambda p, _: scheduler.expand_streamed(p))
    ops.programs.clear()
    yield request.param
    ops.programs.clear()


@pytest.mark.kernels
@pytest.mark.parametrize(
    "rows,rank,widths",
    [(9, 40, (264, 8)), (70, 24, (13,))]
    + [(60, 128, (12288, 72)), (1500, 136, (520, 8, 64))] * GPU,
)
@pytest.mark.parametrize("ranked", [False, True])
def test_add_delta(rows, rank, widths, ranked, kernel):
    slots = random.Random(rows).choices([-1, 0, 1, 2, 2, 2, 3], k=rows)
    (a, b), x, options = adapters(4, rank, 72, widths), randn(rows, 72), {}
    if ranked:
        options = {"ranks": ints([1, 0, rank, 17]), "scales": torch.rand(4, device=DEVICE) + 0.5}
        hide_nan(a, b, options["ranks"])
    b[0][3, 7, 0] = x[1, 0] = torch.nan  # each stays in its own rows
    buffer = poisoned(rows + 2, sum(widths) + 16)
    y, plan = buffer[1:-1, 8:-8].normal_(), sg.lora.plan(ints(slots), 4, capacity=rows + 9)
    want, args = expected(y, x, a, b, slots, **options), (a, rank_first(b), plan)
    how = sg.lora.explain(x, None, *args, gpu="H100", **options)
    assert how.launches[-1].kernel == (kernel if rows < 1500 else "expand")
    assert_rows(sg.lora.add_delta(y, x, *args, backend="sm90", **options), want, roundings=2)
    y.fill_(POISON)
    assert (buffer == POISON).all()


@pytest.mark.kernels
def test_expand_alone_overwrites_only_adapted_rows_and_applies_affine_terms(kernel):
    slots, ranks, (_, b) = [0, -1, 1, 2, 0], ints([32, 0, 8]), adapters(3, 32, 8, (40,))
    h, terms = randn(1, 5, 32), randn(3, 2, 40, dtype=torch.float32)
    options = {"ranks": ranks, "accumulate": False, "affine": [terms]}
    plan = sg.lora.plan(ints(slots), 3)
    got, want = (
        sg.lora.expand(poisoned(5, 40), h, rank_first(b), plan, backend=backend, **options)
        for backend in ("sm90", "torch")
    )
    assert (got[1:3] == POISON).all()
    assert_rows(got, want.float(), roundings=3)


@pytest.mark.parametrize("rank", [16, 72])
def test_linear(form, rank):  # noqa: F811
    widths, slots = (256, 256, 40) if GPU else (24, 8, 40), some_slots(form)
    x, weight, a, b = layer(len(slots), 264, widths, rank)
    ranks = ints([[8, 0, 72, 13], [16, 64, 0, 24], [1, 72, 40, 8]]).clamp(max=rank)
    hide_nan(a, b, ranks)
    b[1][3, 7, 2] = torch.nan
    check(form, x, weight, a, rank_first(b), slots, randn(sum(widths)), ranks=ranks)


def a_servers_step(slots):
    """Single tokens, then prompts; then a tile of four adapters, and a short one of five."""
    singles = random.Random(0).choices(range(-1, slots), k=150)
    return singles + [3] * 200 + [-1] * 34 + [0, 1, 2, 3] * 32 + [5, 6, 7, 8, 9]


@pytest.mark.kernels
def test_a_plan_sets_the_rows_of_crowded_tiles_apart():
    slots, sections = a_servers_step(16), scheduler.layout(530, 16)
    crowded = [slot if row < 256 or row >= 512 else -1 for row, slot in enumerate(slots)]
    folded = [-1] * 256 + slots[256:512] + [-1] * 18
    for backend in ("sm90", "torch"):
        buffer = sg.lora.plan(ints(slots), 16, capacity=530, backend=backend)._buffer
        own = buffer.narrow(0, *sections.crowded)
        assert buffer.narrow(0, *sections.folded).tolist() == folded
        assert own.narrow(0, *sections.slots).tolist() == crowded + [-1] * 13
        order = sorted(
            (row for row, slot in enumerate(crowded) if slot >= 0), key=slots.__getitem__
        )
        assert own.narrow(0, sections.order.start, len(order)).tolist() == order


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [16, 64, 136])
@pytest.mark.parametrize("stored", [list, rank_first])
def test_crowded_rows_keep_their_own_adapters(form, rank, stored):  # noqa: F811
    slots = a_servers_step(20)
    x, weight, a, b = layer(len(slots), 264, (256, 256, 40), rank, slots=20)
    ranks = ints([random.Random(i).choices([0, 5, 16, 24, 64, 136], k=20) for i in range(3)])
    hide_nan(a, b, ranks := ranks.clamp(max=rank))
    a[0][3, 0, 9] = b[1][6, 7, 0] = x[20, 1] = torch.nan
    scales, bias = torch.rand(3, 20, device=DEVICE) + 0.5, randn(len(weight))
    check(form, x, weight, a, stored(b), slots, bias, ranks=ranks, scales=scales)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [24, 300, 700])
def test_a_graph_sees_new_slots_and_ranks_and_repeats_its_bits(form, rows):  # noqa: F811
    x, weight, a, b = layer(rows, 1024, (2048, 2048), 64, slots=16)
    plan, ranks, b = sg.lora.plan(ints([0] * rows), 16), ints([64] * 16), rank_first(b)
    graph, y = captured(lambda: sg.lora.linear(x, weight, a, b, plan, ranks=ranks))
    for run in (rows // 4, 1, rows // 3):
        slots = [row // run % 17 - 1 for row in range(rows)]
        sg.lora.plan(ints(slots), 16, out=plan)
        ranks.copy_(ints(random.Random(run).choices([8, 16, 40, 64], k=16)))
        graph.replay()
        want = expected(x.float() @ weight.float().T, x, a, b, slots, ranks=ranks)
        assert_rows(y, want, roundings=2)
        assert torch.equal(y, sg.lora.linear(x, weight, a, b, plan, ranks=ranks))


@pytest.mark.skipif(not (GPU or FACTS.interpreted), reason="needs the sm90 path")
@pytest.mark.parametrize("fuse", [False, True])
def test_a_pool_of_high_rank_keeps_the_rank_first(fuse):
    base, ids = Toy(), tokens(3)
    oracles = {"a": tuned(base), "dora": tuned(base, r=24, use_dora=True)}
    want = [logits(each, ids)[row] for row, each in enumerate((*oracles.values(), base))]
    model, pool = serving(base.to(HALF), oracles, max_rank=64, fuse=fuse)
    assert all(each.b[0].mT.is_contiguous() for each in pool._attachment.layers)
    with pool.use([*oracles, None]):
        got = logits(model, ids)
    change = min((logits(model, ids)[row] - want[row]).norm() for row in range(2))
    assert max((got[row] - want[row]).norm() for row in range(3)) < 0.2 * change
