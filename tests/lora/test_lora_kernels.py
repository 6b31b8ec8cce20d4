"""The tensor-level LoRA calls: the kernels and their references against fp32."""

import random

import pytest
import torch
from support import (
    DEVICE,
    GPU,
    HALF,
    KERNEL_PATHS,
    POISON,
    assert_rows,
    captured,
    ints,
    large,
    poisoned,
    randn,
    scratch_of,
)

import segment_gemm as sg
from segment_gemm.lora.delta import shrink_split
from segment_gemm.lora.pool.selection.selections import table_of
from segment_gemm.runtime import ops
from segment_gemm.scheduler import lora as scheduler

KERNELS = [pytest.param(path, marks=pytest.mark.kernels) for path in KERNEL_PATHS[:1]]
each_backend = pytest.mark.parametrize("backend", ["torch", *KERNELS])


@pytest.fixture(params=["decode", "mixed", "prefill"])
def regime(request, monkeypatch):
    """Each regime's tiles, forced."""
    rows = {"decode": 8, "mixed": 300, "prefill": 4096}[request.param]
    for name in ("_shrink_tile", "_expand_shape"):
        rule = getattr(scheduler, name)
        monkeypatch.setattr(scheduler, name, lambda p, t, rule=rule: rule(p._replace(rows=rows), t))
    ops.programs.clear()
    yield
    ops.programs.clear()


def adapters(slots, rank, d_in, widths, dtype=HALF):
    a = [randn(slots, rank, d_in, dtype=dtype, scale=d_in**-0.5) for _ in widths]
    return a, [randn(slots, n, rank, dtype=dtype, scale=rank**-0.5) for n in widths]


def expected(y, x, a, b, slots, ranks=None, scales=None):
    slices = y.to(torch.float32, copy=True).split([weights.shape[-2] for weights in b], 1)
    for i, part in enumerate(slices):
        for slot in set(slots) & set(range(len(a[i]))):
            rows = (ints(slots[: len(x)]) == slot).nonzero().flatten()
            rank = None if ranks is None else int(ranks.expand(len(a), -1)[i, slot])
            scale = 1 if scales is None else scales.expand(len(a), -1)[i, slot]
            part[rows] += scale * (
                x[rows].float() @ a[i][slot, :rank].float().T @ b[i][slot, :, :rank].float().T
            )
    return torch.cat(slices, 1)


def check_delta(backend, y, x, a, b, slots, capacity=None, **options):
    plan = sg.lora.plan(ints(slots), len(a[0]), capacity=capacity, backend=backend)
    want = expected(y, x, a, b, slots, **options)
    assert sg.lora.add_delta(y, x, a, b, plan, backend=backend, **options) is y
    assert_rows(y, want, roundings=2)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize(
    "rows,slots,extra",
    [(0, 1, 0), (50, 3, 9), (1100, 2, 1000)]
    + [(400, 600, 3)]
    + [(3000, 2, 1500), (256, 64, 0), (2000, 1024, 0), (20000, 4096, 5), (90000, 4096, 7)] * GPU,
)
def test_a_plan_equals_its_reference(backend, rows, slots, extra, unchecked_ids):
    token_slots = torch.randint(-2, slots + 2, (rows, 2), device=DEVICE)[:, 1]
    token_slots[:1] = 2**32
    plans = [
        sg.lora.plan(token_slots[:0], slots, capacity=rows + extra, backend=backend)
        for _ in range(2)
    ]
    for plan, name in zip(plans, (backend, "torch"), strict=True):
        address = plan._buffer.fill_(-7).data_ptr()
        assert (
            sg.lora.plan(token_slots, slots, out=plan, backend=name)._buffer.data_ptr() == address
        )
    assert torch.equal(plans[0]._buffer, plans[1]._buffer)


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    "slots,indptr,rows",
    [
        ([2, 0, -1, 1], [0, 3, 3, 4, 6], [2, 2, 2, -1, 1, 1, -1]),
        ([1, 0], [2, 4, 7, 0], [-1, -1, 1, 1, 0, 0, 0]),
        ([], [0], [-1] * 7),
    ],
)
def test_a_plan_from_a_slot_for_each_request(slots, indptr, rows, dtype, on_host):
    a, b = adapters(3, 8, 16, (24,))
    slots, indptr = ints(slots, dtype), ints(indptr, dtype).to("cpu" if on_host else DEVICE)
    make = sg.lora.plan if on_host else torch.compile(sg.lora.plan, fullgraph=True, backend="eager")
    plan, x, y = make(slots, 3, indptr=indptr, capacity=7), randn(7, 16), randn(7, 24)
    want = expected(y, x, a, b, rows)
    assert isinstance(plan, sg.lora.Plan)
    assert_rows(sg.lora.add_delta(y, x, a, b, plan), want, roundings=2)


@pytest.mark.parametrize(
    "indptr,capacity,message",
    [
        ([0, 2], None, "indptr has 2 entries; it should have at least 3"),
        ([0, 3, 2], None, "it should never decrease"),
        ([-1, 3, 4], None, r"indptr\[0\] is -1"),
        ([0, 3, 9], 8, r"indptr\[2\] is 9"),
    ],
)
def test_a_bad_indptr_on_the_host_is_refused(indptr, capacity, message):
    with pytest.raises(ValueError, match=message):
        sg.lora.plan(ints([0, 1]), 2, indptr=torch.tensor(indptr), capacity=capacity)
    assert sg.lora.plan(ints([0, 1]), 2, indptr=torch.tensor([0, 3, 9])).capacity == 9


@pytest.mark.gpu
def test_a_captured_plan_follows_its_indptr():
    (a, b), x, slots, indptr = (
        adapters(2, 8, 16, (24,)),
        randn(4, 16),
        ints([1, 0]),
        ints([0, 1, 4]),
    )
    with pytest.raises(ValueError, match="pass capacity="):
        sg.lora.plan(slots, 2, indptr=indptr)
    zeros = x.new_zeros(4, 24)

    def step():
        plan = sg.lora.plan(slots, 2, indptr=indptr, capacity=4)
        return sg.lora.add_delta(zeros.clone(), x, a, b, plan)

    graph, y = captured(step)
    for offsets, rows in (([0, 2, 3], [1, 1, 0, -1]), ([0, 3, 2], [-1] * 4)):
        indptr.copy_(ints(offsets))
        graph.replay()
        assert_rows(y, expected(zeros, x, a, b, rows), roundings=2)


@each_backend
@pytest.mark.parametrize(
    "rank,d_in,widths,dtype",
    [
        (16, 520, (136, 8, 264), HALF),
        (1, 100, (1, 9), HALF),
        (5, 24, (13, 50), HALF),
        (72, 64, (40,), torch.float32),
    ]
    + [
        (64, 4096, (4096, 1024), torch.float16),
        (32, 1024, (9000,), HALF),
        (512, 2048, (520, 64), HALF),
    ]
    * GPU,
    ids=str,
)
def test_add_delta(backend, regime, rank, d_in, widths, dtype):
    rows = 300 if GPU else 24
    slots = random.Random(rank).choices([-1, 0, 2, 2, 2, 3], k=rows)
    buffer, x = poisoned(rows + 2, sum(widths) + 16, dtype=dtype), randn(rows, d_in, dtype=dtype)
    y = buffer[1:-1, 8:-8].normal_()
    check_delta(backend, y, x, *adapters(3, rank, d_in, widths, dtype), slots)
    y.fill_(POISON)
    assert (buffer == POISON).all()


@each_backend
@pytest.mark.parametrize("by_slice", [False, True])
def test_mixed_ranks_never_use_what_lies_past_them(backend, regime, by_slice):
    most = 512 if GPU else 80
    ranks = ints([[1, 0, most, 13], [0, 0, 7, most - 3]] if by_slice else [1, 0, most, 13])
    a, b = adapters(4, most, 72, (40, 24))
    for i in range(2):
        for slot, rank in enumerate(ranks.expand(2, -1)[i].tolist()):
            a[i][slot, rank:] = b[i][slot, :, rank:] = torch.nan
    scales = torch.rand(ranks.shape, device=DEVICE) + 0.5
    check_delta(
        backend, randn(12, 64), randn(12, 72), a, b, [0, 1, 2, 3] * 3, ranks=ranks, scales=scales
    )


@each_backend
def test_what_has_no_adapter_keeps_its_bits(backend, unchecked_ids):
    a, b = adapters(2, 16, 64, (576, 192, 192))
    x, slots, ranks = randn(6, 64), [0, -1, 1, 7], ints([[16, 0], [0, 0], [16, 0]], torch.int32)
    y = randn(6, 960)
    x[1:], y[1:, :2], y[0, 600] = torch.nan, -0.0, -0.0
    before, want = y.clone(), expected(y[:1], x[:1], a, b, slots, ranks)
    sg.lora.add_delta(
        y, x, a, b, sg.lora.plan(ints(slots), 2, capacity=6), ranks=ranks, backend=backend
    )
    assert_rows(y[:1], want, roundings=2)
    same = y.view(torch.int16) == before.view(torch.int16)
    assert same[1:].all() and same[0, 576:768].all()


@each_backend
def test_a_call_may_have_fewer_rows_than_its_plan(backend):
    buffer, slots = poisoned(3, 4, 32), [2, 2, 1, 2] + [0] * 70 + [1]
    check_delta(
        backend, buffer[1].normal_(), randn(4, 64), *adapters(3, 8, 64, (32,)), slots, capacity=900
    )
    assert (buffer[::2] == POISON).all()


@each_backend
def test_any_strides_and_vllms_tensors(backend):
    a, b = adapters(2, 8, 40, (24, 16))
    a[1], b[0] = a[1].mT.contiguous().mT, b[0].mT.contiguous().mT
    y, x = randn(40, 5).T, randn(5, 81)[:, 1::2]
    want, plan = expected(y, x, a, b, [1, 0, 1, 1, 0]), sg.lora.plan(ints([1, 0, 1, 1, 0]), 2)
    a, b = (tuple(weights[:, None] for weights in slices) for slices in (a, b))
    assert_rows(sg.lora.add_delta(y, x, a, b, plan, backend=backend), want, roundings=2)


@each_backend
def test_the_two_halves(backend, regime):
    a, b = adapters(2, 16, 600, (24, 40))
    x, slots, ranks = randn(5, 600), [1, -1, 0, 1, 0], ints([16, 3])
    plan, options = sg.lora.plan(ints(slots), 2), {"ranks": ranks, "backend": backend}
    want = torch.zeros(2, 5, 16, device=DEVICE)
    for row, slot in ((0, 1), (2, 0), (3, 1), (4, 0)):
        want[:, row, : ranks[slot]] = (
            torch.stack(a)[:, slot, : ranks[slot]].float() @ x[row].float()
        )
    h = sg.lora.shrink(x, a, plan, **options)
    assert h.dtype == torch.float32
    assert_rows(h, want)
    want[:, 1] = POISON
    assert_rows(sg.lora.shrink(x, a, plan, out=torch.full_like(h, POISON), **options), want)

    delta = expected(torch.zeros(5, 64, device=DEVICE), x, a, b, slots, ranks)
    y = randn(5, 64)
    assert_rows(sg.lora.expand(y.clone(), h, b, plan, **options), y + delta, roundings=2)
    delta[1] = POISON
    parts, y = shrink_split(x, a, plan, **options), poisoned(5, 40)
    sg.lora.expand(y, parts[:, 1:], b[1], plan, accumulate=False, **options)
    assert_rows(y, delta[:, 24:], roundings=2)


@each_backend
def test_gain_and_bias(backend, regime):
    (a, b), slots = adapters(2, 8, 64, (24, 136)), [1, 0, -1]
    y, x, affine = randn(3, 160), randn(3, 64), randn(2, 2, 160, dtype=torch.float32)
    want = expected(y, x, a, b, slots)
    want[:2] = want[:2] * affine[[1, 0], 0] + affine[[1, 0], 1]
    sg.lora.add_delta(
        y, x, a, b, sg.lora.plan(ints(slots), 2), affine=affine.split([24, 136], 2), backend=backend
    )
    assert_rows(y, want, roundings=2)


ERRORS = [
    (lambda: {"plan": sg.lora.plan(ints([0] * 3), 2)}, ValueError, "plan serves at most 3"),
    (lambda: {"plan": sg.lora.plan(ints([0] * 4), 3)}, ValueError, r"a\[0\] has 2 slots"),
    (lambda: {"plan": ints([0] * 4)}, TypeError, "plan is a Tensor"),
    (lambda: {"a": []}, ValueError, "the number of slices in a is 0"),
    (lambda: {"a": [randn(2, 8, 32)] * 2}, ValueError, "b has 1 slices; it should have 2"),
    (lambda: {"a": randn(2, 32, 8)}, ValueError, r"a\[0\] has shape"),
    (lambda: {"b": randn(2, 16, 4)}, ValueError, r"b\[0\] has shape"),
    (lambda: {"b": randn(2, 16, 8).float()}, TypeError, r"b\[0\] has dtype"),
    (lambda: {"b": randn(2, 24, 8)}, ValueError, r"y has shape \(4, 16\); it should be \(4, 24\)"),
    (lambda: {"ranks": [8, 8]}, TypeError, "ranks is a list"),
    (lambda: {"scales": randn(1)}, ValueError, r"scales has shape \(1,\)"),
]


@pytest.mark.parametrize("change,error,message", ERRORS, ids=[case[2] for case in ERRORS])
def test_bad_arguments(change, error, message):
    good = dict(zip("ab", adapters(2, 8, 32, (16,)), strict=True))
    good |= {"y": poisoned(4, 16), "x": randn(4, 32), "plan": sg.lora.plan(ints([0] * 4), 2)}
    with pytest.raises(error, match=message):
        sg.lora.add_delta(**good | change())
    assert (good["y"] == POISON).all()
    check_delta("auto", randn(4, 16), good["x"], good["a"], good["b"], [0] * 4)


def test_bad_plans():
    plan = sg.lora.plan(ints([0, 1]), 2)
    with pytest.raises(ValueError, match="capacity is only 2"):
        sg.lora.plan(ints([0, 1, 1]), 2, out=plan)
    with pytest.raises(ValueError, match="out is a plan of 2 slots"):
        sg.lora.plan(ints([0, 1]), 3, out=plan)
    with pytest.raises(ValueError, match="num_slots is 5000; it should be from 1 to 4096"):
        sg.lora.plan(ints([0]), 5000)


@pytest.mark.parametrize("grad", [False, True])
def test_every_call_traces(grad):
    def calls(x, a, b, slots):
        plan = sg.lora.plan(slots, 2)
        y = sg.lora.add_delta(x * 2, x, a, b, plan)
        return sg.lora.expand(y, sg.lora.shrink(x, a, plan), b, plan)

    torch.compiler.reset()
    compiled = torch.compile(calls, fullgraph=True, backend="inductor" if GPU else "aot_eager")
    a, b = adapters(2, 8, 32, (8, 24))
    for slots in ([0, 1, -1], [1] * 9):
        x = randn(len(slots), 32)
        want = expected(x * 2, x, a, b, slots, scales=torch.full((2,), 2.0))
        y = compiled(x.requires_grad_(grad), a, b, ints(slots))
        assert_rows(y.detach(), want, roundings=4)
    if grad:
        for result in (y, calls(x, a, b, ints(slots))):
            with pytest.raises(RuntimeError, match="no backward pass"):
                result.sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [8, 2000])
def test_a_graph_sees_a_refilled_plan(rows):
    (a, b), x, base = adapters(4, 16, 512, (256, 64)), randn(rows, 512), randn(rows, 320)
    plan, ranks = sg.lora.plan(ints([]), 4, capacity=rows), ints([0] * 4)
    graph, y = captured(lambda: sg.lora.add_delta(base.clone(), x, a, b, plan, ranks=ranks))
    for length in (rows, 3):
        slots = torch.randint(-1, 4, (length,))
        sg.lora.plan(slots, 4, out=plan)
        ranks.random_(1, 17)
        graph.replay()
        assert torch.equal(y, sg.lora.add_delta(base.clone(), x, a, b, plan, ranks=ranks))
        assert_rows(y, expected(base, x, a, b, slots.tolist(), ranks), roundings=2)


@pytest.mark.gpu
@large
def test_more_than_two_to_the_31_outputs():
    (a, b), x = adapters(4, 16, 512, (24576,)), randn(87400, 512)
    slots, y = torch.randint(4, (87400,), device=DEVICE), x.new_zeros(87400, 24576)
    want = expected(y[-200:], x[-200:], a, b, slots[-200:].tolist())
    assert_rows(sg.lora.add_delta(y, x, a, b, sg.lora.plan(slots, 4))[-200:], want, roundings=2)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [32, 1100])
def test_a_thousand_runs_give_the_same_bits(rows):
    (a, b), x, base = adapters(8, 32, 8192, (1024,)), randn(rows, 8192), randn(rows, 1024)
    slots, same = (
        torch.randint(8, (rows,), device=DEVICE),
        torch.ones((), dtype=torch.bool, device=DEVICE),
    )
    first = sg.lora.add_delta(base.clone(), x, a, b, sg.lora.plan(slots, 8))
    for _ in range(1000):
        same &= (sg.lora.add_delta(base.clone(), x, a, b, sg.lora.plan(slots, 8)) == first).all()
    assert same


@pytest.mark.gpu
def test_a_chain_of_deltas_sees_each_result():
    """Back to back, expand starts before shrink ends: it must still read y and h after it."""
    (a, b), plan = adapters(4, 16, 2048, (2048,)), sg.lora.plan(ints([0, 1, 3] * 8), 4)
    start, scales = randn(2, 24, 2048), torch.full((4,), 0.1, device=DEVICE)

    def chain(between):
        pair = start.clone()
        for i in range(40):
            sg.lora.add_delta(pair[i % 2], pair[1 - i % 2], a, b, plan, scales=scales)
            between()
        return pair

    graph, got = captured(lambda: chain(lambda: None))
    graph.replay()
    assert torch.equal(got, chain(torch.cuda.synchronize))


@pytest.mark.gpu
def test_nothing_compiles_after_warmup_and_scratch_follows_tokens_times_rank():
    sg.lora.warmup(1024, (512, 128), 16, num_slots=8)
    before, rng = len(sg.runtime.compiler.compiled), random.Random(0)
    (a, b), x, y = adapters(8, 16, 1024, (512, 128)), randn(9000, 1024), randn(9000, 640)
    for _ in range(200):
        rows = int(9000 ** rng.random())
        plan = sg.lora.plan(torch.randint(8, (rows,), device=DEVICE), 8)
        used = scratch_of(sg.lora.add_delta, y[:rows], x[:rows], a, b, plan)
        assert used <= 4 * scheduler.MAX_SPLITS * rows * 2 * 16
        sg.lora.expand(y[:rows], sg.lora.shrink(x[:rows], a, plan), b, plan)
    assert len(sg.runtime.compiler.compiled) == before


@each_backend
@pytest.mark.parametrize(
    "slots,lengths,rows,want",
    [
        ([5, 3], None, 4, [5] * 600 + [3] * 600),
        ([5, 3, 0], None, 4, [5] * 300 + [3] * 300 + [0] * 300 + [-1] * 300),
        ([5, 3], None, 5, [5, 3, -1, -1, -1]),
        ([], None, 2, [-1] * 6),
        ([5, 3, 7, 0, 2], [0, 600, 0, 1, 2], 1, [3] * 600 + [0, 2, 2, -1]),
        ([5, 3], [2, 9], 3, [5, 5, 3]),
    ],
)
def test_a_selection_gives_each_token_its_slot(backend, slots, lengths, rows, want):
    out, table = ints([[-7, -7]] * (len(want) + 1), torch.int32), ints([[1] * 3] * 9, torch.int32)
    table[: 1 + len(slots)] = table_of(slots, [slot / 2 for slot in slots], lengths, DEVICE)
    sg.lora.planning.token_slots_op(out[:-1], table, rows, backend)
    assert out[:, 0].tolist() == [*want, -7]
    too_few = sum(lengths or ()) > len(want)
    strengths = [torch.nan if too_few else max(slot, 0) / 2 for slot in want]
    assert out[:-1, 1].view(torch.float32).tolist() == pytest.approx(strengths, nan_ok=True)


@each_backend
@pytest.mark.parametrize("rows", [5, 3000 if GPU else 40])
@pytest.mark.parametrize("fused", [False, True])
def test_each_row_has_its_own_strength(backend, rows, fused):
    x, weight = randn(rows, 64), randn(256, 64, scale=0.1)
    a, b = randn(3, 16, 64, scale=0.1), randn(3, 256, 16, scale=0.3)
    slots, strengths = ints(range(rows), torch.int32) % 4 - 1, randn(rows, dtype=torch.float32)
    choices = torch.stack([slots, strengths.view(torch.int32)], 1)
    plan = sg.lora.planning.plan_with_strengths(choices, 3)
    if fused:
        got = sg.lora.linear(x, weight, a, b, plan, out=poisoned(rows, 256), backend=backend)
    else:
        got = sg.lora.add_delta(x @ weight.T, x, a, b, plan, backend=backend)
    deltas = (b[slots].float() @ (a[slots].float() @ x.float()[..., None]))[..., 0]
    assert_rows(got, x.float() @ weight.float().T + deltas * (strengths * (slots >= 0))[:, None], 3)
