"""`fused_experts(lora=)`: the kernels and their reference against a pair-by-pair formula."""

from dataclasses import dataclass, replace
from itertools import product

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
    meta_lora,
    needs_fp8,
    poisoned,
    randn,
    scales,
)
from torch import Tensor
from torch.nn import functional

import segment_gemm as sg
from segment_gemm.moe.expert_lora import with_strengths
from segment_gemm.moe.experts import fused_experts
from segment_gemm.runtime import ops
from segment_gemm.scheduler import moe as scheduler

H, I = (264, 328) if GPU else (72, 40)  # noqa: E741
FEW, MANY = 2, 300 if GPU else 14  # tokens: the pairs of the first are not sorted
ROUNDINGS = 4
# Each way that adapters are applied, on each path. The interpreter is slow, so it takes the last
# two on one path each.
ROUTES = [("torch", "unsorted"), ("torch", "in the GEMMs")]
ROUTES += [(path, "unsorted") for path in KERNEL_PATHS]
ROUTES += [("sm90", "between")] * ("sm90" in KERNEL_PATHS)
ROUTES += [*(product if GPU else zip)(KERNEL_PATHS, ("in the GEMMs", "several slots"))]
each_route = pytest.mark.parametrize(
    "backend,tokens",
    [pytest.param(*each, marks=[pytest.mark.kernels] * (each[0] != "torch")) for each in ROUTES],
    indirect=["tokens"],
)


@pytest.fixture
def tokens(request, monkeypatch):
    """Forces a route wherever the adapters allow it, and gives a number of tokens for it."""

    def groups(*args):
        return (
            scheduler.GROUPS if request.param == "between" and scheduler.may_group(*args) else None
        )

    def shrink(problem, experts, weights, device, ruled=scheduler.shrink):
        several = request.param == "several slots" and scheduler.several_slots(problem, device)
        return several or ruled(problem, experts, weights, device)

    if request.param == "between":  # the interpreter has no bf16
        monkeypatch.setattr("segment_gemm.kernels.moe.groups.DTYPE", HALF)
    monkeypatch.setattr(scheduler, "groups", groups)
    monkeypatch.setattr(scheduler, "shrink", shrink)
    ops.programs.clear()
    yield FEW if request.param == "unsorted" else MANY
    ops.programs.clear()


@dataclass
class Case:
    """A layer's arguments, and its adapters with a pair of factors for each slice."""

    x: Tensor
    w13: Tensor
    w2: Tensor
    ids: Tensor
    weights: Tensor
    token_slots: Tensor
    a: list[Tensor]
    b: list[Tensor]
    ranks: Tensor | None
    scales: Tensor | None

    @property
    def args(self):
        return self.x, self.w13, self.w2, self.ids, self.weights

    @property
    def lora(self):
        (*a, w2_a), (*b, w2_b) = self.a, self.b
        a, b = (a, tuple(b)) if len(a) == 2 else (a[0], b[0])
        tables = {"ranks": self.ranks, "scales": self.scales}
        return sg.moe.ExpertLora(self.token_slots, a, b, w2_a, w2_b, **tables)

    def run(self, backend="auto", **options):
        return sg.moe.fused_experts(*self.args, lora=self.lora, backend=backend, **options)

    def poison_past_ranks(self):
        for a, b, ranks in zip(self.a, self.b, self.ranks.expand(len(self.a), -1), strict=True):
            for slot, rank in enumerate(ranks.clamp(min=0).tolist()):
                a[slot, :, rank:] = b[slot, :, :, rank:] = torch.nan
        return self


def case_of(
    tokens,
    rank=16,
    down_rank=None,
    listed=False,
    shared=(),
    gated=True,
    experts=3,
    slots=3,
    hidden=H,
    inner=I,
    dtype=HALF,
):
    """`shared` has the factors, such as "a0" or "b1", that have one entry for all experts."""

    def factor(name, n, k):
        return randn(slots, 1 if name in shared else experts, n, k, dtype=dtype, scale=k**-0.5)

    rows = inner * (1 + gated)
    up = [(inner, hidden, rank)] * 2 if listed else [(rows, hidden, rank)]
    slices = list(enumerate([*up, (hidden, inner, down_rank or rank)]))
    ids = torch.randint(0, experts, (tokens, 2), device=DEVICE)
    ids[3::5, 0], ids[4::7, 1] = -1, experts
    return Case(
        x=randn(tokens, hidden, dtype=dtype),
        w13=randn(experts, rows, hidden, dtype=dtype, scale=hidden**-0.5),
        w2=randn(experts, hidden, inner, dtype=dtype, scale=inner**-0.5),
        ids=ids,
        weights=torch.rand(ids.shape, device=DEVICE) + 0.1,
        token_slots=(torch.arange(tokens, device=DEVICE) + 2) % (slots + 2) - 1,
        a=[factor(f"a{i}", r, k) for i, (_, k, r) in slices],
        b=[factor(f"b{i}", n, r) for i, (n, _, r) in slices],
        ranks=None,
        scales=scales(len(slices), slots),
    )


def with_random_ranks(case):
    """Slot 1 keeps its full rank."""
    tops = [a.shape[2] for a in case.a]
    case.ranks = torch.stack([torch.randint(1, top + 1, (len(case.a[0]),)) for top in tops])
    case.ranks[:, 1] = torch.tensor(tops)
    case.ranks = case.ranks.to(DEVICE, torch.int32)
    return case.poison_past_ranks()


def expected(
    case,
    w13_bias=None,
    w2_bias=None,
    interleaved=False,
    weight_on_input=False,
    expert_map=None,
):
    """In fp32 on the CPU, for one pair of a token and an expert at a time."""

    def host(value):
        return None if value is None else value.float().cpu()

    x, w13, w2, weights = map(host, (case.x, case.w13, case.w2, case.weights))
    a, b, count, slots = [*map(host, case.a)], [*map(host, case.b)], len(case.a), len(case.a[0])
    ranks, factors = (
        [[default] * slots] * count if table is None else table.expand(count, -1).tolist()
        for table, default in ((case.ranks, 2**20), (case.scales, 1.0))
    )
    w13_bias, w2_bias, token_slots = host(w13_bias), host(w2_bias), case.token_slots.tolist()
    local = dict(enumerate(range(len(w2)) if expert_map is None else expert_map.tolist()))

    def delta(i, row, slot, expert):
        if not 0 <= slot < slots or (rank := ranks[i][slot]) <= 0:
            return torch.zeros(b[i].shape[2])
        own_a, own_b = (bank[slot, expert if bank.shape[1] > 1 else 0] for bank in (a[i], b[i]))
        return factors[i][slot] * (own_b[:, :rank] @ (own_a[:rank] @ row))

    y = torch.zeros(x.shape)
    for token, chosen in enumerate(case.ids.tolist()):
        row, slot = x[token], token_slots[token]
        for expert, weight in zip(map(local.get, chosen), weights[token], strict=True):
            if expert is None or expert < 0:
                continue
            deltas = [delta(i, row, slot, expert) for i in range(count - 1)]
            h = w13[expert] @ row + torch.stack(deltas, int(interleaved)).flatten()
            h = h * (weight if weight_on_input else 1)
            h = h if w13_bias is None else h + w13_bias[expert]
            if len(h) == w2.shape[2]:
                h = functional.silu(h)
            else:
                gate, up = (h[::2], h[1::2]) if interleaved else h.chunk(2)
                h = functional.silu(gate) * up
            h = w2[expert] @ h + delta(count - 1, h, slot, expert)
            h = h if w2_bias is None else h + w2_bias[expert]
            y[token] += h * (1 if weight_on_input else weight)
    return y.to(DEVICE)


def check(backend, case, **options):
    buffer = poisoned(len(case.x) + 2, case.x.shape[1] + 16, dtype=case.x.dtype)
    out = buffer[1:-1, 8:-8]
    assert case.run(backend, out=out, **options) is out
    assert_rows(out, expected(case, **options), ROUNDINGS)
    out.fill_(POISON)
    assert (buffer == POISON).all()


def own_gate(rows):
    gate, up = rows.float().chunk(2, 1)
    return functional.silu(gate) * up


FORMS = {  # the arguments of `case_of`, and whether the gate is interleaved
    "single": ({}, False),
    "listed": ({"listed": True}, False),
    "interleaved": ({}, True),
    "listed interleaved": ({"listed": True}, True),
    "shared outer": ({"shared": ("a0", "b1")}, False),
    "shared apart": ({"listed": True, "shared": ("a1", "b0", "a2")}, False),
    "no gate": ({"gated": False}, False),
}


@each_route
@pytest.mark.parametrize("form", FORMS)
def test_forms_of_factors(backend, tokens, form):
    options, interleaved = FORMS[form]
    check(backend, with_random_ranks(case_of(tokens, **options)), interleaved=interleaved)


@each_route
@pytest.mark.parametrize("weight_on_input", [False, True])
def test_the_delta_comes_before_weights_and_biases(backend, tokens, weight_on_input):
    biases = {"w13_bias": randn(3, 2 * I), "w2_bias": randn(3, H)}
    check(backend, case_of(tokens), weight_on_input=weight_on_input, **biases)


@each_route
def test_factors_are_indexed_after_the_expert_map(backend, tokens):
    case = case_of(tokens)
    case.ids = torch.arange(2 * tokens, device=DEVICE).view(-1, 2) % 6
    check(backend, case, expert_map=ints([2, -1, 0, 1, -1], torch.int32))


@each_route
@pytest.mark.parametrize("rank,down_rank", [(1, 5), (13, 24), (72, 1), (24, 72)])
def test_any_rank(backend, tokens, rank, down_rank):
    check(backend, with_random_ranks(case_of(tokens, rank, down_rank, listed=rank > 20)))


@each_route
def test_one_row_of_ranks_is_clamped_for_each_projection(backend, tokens):
    case = case_of(tokens, 24, 8, listed=True)
    case.ranks, case.scales = ints([-3, 13, 2**32 + 1]), scales(3).to(HALF)
    check(backend, case.poison_past_ranks())


@each_route
def test_no_tables_mean_full_rank_and_a_scale_of_one(backend, tokens):
    check(backend, replace(case_of(tokens), scales=None))


@each_route
def test_rank_zero_and_slots_out_of_range_leave_the_base_layer(backend, tokens, unchecked_ids):
    case = case_of(tokens)
    case.ranks = ints([[16, 0, 0], [16, 0, 0]], torch.int32)
    case.token_slots = ints([2, 2**32, -1, 3, 1, -(2**32)]).repeat(tokens)
    case.scales[:, 1:] = torch.nan
    base = sg.moe.fused_experts(*case.args, backend=backend)
    assert_rows(case.poison_past_ranks().run(backend), base.float(), roundings=2)


@each_route
def test_an_adapter_may_leave_out_some_projections(backend, tokens):
    case = case_of(tokens, listed=True)
    case.ranks = ints([[0, 0, 7], [0, 9, 0], [16, 0, 0]])
    check(backend, case.poison_past_ranks())


@each_route
def test_any_strides(backend, tokens):
    case = with_random_ranks(case_of(tokens, listed=True))

    def spaced(value):
        return torch.stack([value, value], -1)[..., 1]

    def experts_first(value):
        return value.transpose(0, 1).contiguous().transpose(0, 1)

    case.a = [case.a[0].mT.contiguous().mT, spaced(case.a[1]), experts_first(case.a[2])]
    case.b = [experts_first(case.b[0]), case.b[1].mT.contiguous().mT, spaced(case.b[2])]
    case.token_slots = spaced(case.token_slots.int().repeat(2))
    case.ranks, case.scales = case.ranks.T.contiguous().T, spaced(case.scales)
    check(backend, case)


@each_route
def test_a_large_scale_does_not_overflow_fp16(backend, tokens):
    """The scale times h is past fp16's range, and the delta is not."""
    case = case_of(tokens, dtype=torch.float16)
    case.a, case.b = [a * 256 for a in case.a], [b / 256 for b in case.b]
    case.scales = case.scales.fill_(512) * ints([[1], [0]]) + 0.5
    case.w13[:, I:], case.b[0][:, :, I:] = case.w13[:, I:] / 256, 0
    check(backend, case)


@each_backend
def test_a_product_past_fp16s_range_reaches_the_gate_whole(backend):
    """At a size where bf16 takes its adapters between the GEMMs. The gate's result is in range."""
    case = case_of(100 if GPU else 14, experts=8, slots=16, dtype=torch.float16)
    case.x[:, 0], case.w13[:, :, 0], case.a[0][..., 0] = 512, 0, 0
    case.w13[:, 0, 0] = -512
    check(backend, case)


@each_route
def test_fp32(backend, tokens):
    check(backend, with_random_ranks(case_of(tokens, dtype=torch.float32)))


@each_route
@pytest.mark.parametrize("side,index", [("a", 0), ("b", 1), ("a", 2), ("b", 2)])
def test_a_nan_in_one_adapter_reaches_no_other_row(backend, tokens, side, index):
    case = case_of(tokens * (5 if GPU and tokens == MANY else 1), listed=True)
    case.ids.clamp_(0, 2)[:, 0] = 0
    clean = case.run(backend)
    getattr(case, side)[index][1] = torch.nan
    got, spoiled = case.run(backend), case.token_slots == 1
    assert got[spoiled].isnan().all() and torch.equal(got[~spoiled], clean[~spoiled])


@pytest.mark.kernels
@pytest.mark.skipif("sm90" not in KERNEL_PATHS, reason="only that path groups pairs")
@pytest.mark.parametrize("tokens", ["between"], indirect=True)
def test_groups_span_windows_and_rows_with_no_expert_are_in_none(tokens):
    """One slot has several groups' rows, and an expert's pairs lie in two windows of the sort."""
    case = with_random_ranks(case_of(max(tokens, 90), experts=2, slots=2, hidden=40, inner=24))
    case.token_slots[::2] = 1
    said = sg.moe.explain(*case.args, lora=case.lora, backend="sm90")
    assert "adapt_groups" in [step.kernel for step in said.launches]
    check("sm90", case)


@each_backend
def test_many_slots_on_one_expert(backend):
    case = case_of(600 if GPU else 40, slots=37)
    case.ids.fill_(1)
    check(backend, with_random_ranks(case))


@each_backend
def test_no_tokens(backend):
    assert case_of(0).run(backend).shape == (0, H)


@each_backend
@pytest.mark.parametrize("activation", ["silu", own_gate], ids=["fused", "own"])
def test_each_chunk_has_its_own_tokens_slots(backend, monkeypatch, activation):
    case = case_of(MANY)
    monkeypatch.setattr(scheduler, "MAX_SCRATCH", MANY * 2 * (H + I))
    ops.programs.clear()
    got = case.run(backend, activation=activation)
    ops.programs.clear()
    assert_rows(got, expected(case), ROUNDINGS + 1)


@each_route
@pytest.mark.parametrize("listed", [False, True])
def test_a_gate_or_a_norm_of_the_callers(backend, tokens, listed):
    case = with_random_ranks(case_of(tokens, listed=listed))
    got = case.run(backend, activation=own_gate, weight_on_input=True)
    assert_rows(got, expected(case, weight_on_input=True), ROUNDINGS + 1)
    options = {"lora": case.lora, "backend": backend, "after_down": lambda rows, ids: 2 * rows}
    assert_rows(fused_experts(*case.args, **options), 2 * expected(case), ROUNDINGS + 1)
    if listed:
        with pytest.raises(ValueError, match="should have 1 for interleaved"):
            fused_experts(*case.args, **options, interleaved=True)


@needs_fp8
@each_route
@pytest.mark.parametrize("listed", [False, True])
def test_fp8_experts(backend, tokens, listed):
    """The weights' scales are by channel if the factors are `listed`, and else in blocks."""
    case = case_of(tokens, listed=listed, hidden=256, inner=128)
    case.ranks = ints([11, 16, 13])  # at a rank near 1, some of the rows nearly cancel
    case.poison_past_ranks()
    w13, w2 = fp8(3, 256, 256), fp8(3, 256, 128)
    given = {"w13_scale": scales(3, 2, 2, size=1 / 16), "w2_scale": scales(3, 2, 1, size=1 / 11)}
    if listed:
        given = {name: scales(3, 256, 1, size=1 / 14) for name in given}

    def error(w13, w2):
        got = replace(case, w13=w13, w2=w2).run(backend, **given)
        w13, w2 = map(dequantized, (w13, w2), given.values())
        want = expected(replace(case, w13=w13, w2=w2))
        return ((got - want).norm(dim=1) / want.norm(dim=1).clamp(min=1e-9)).max()

    assert error(w13, w2) <= (0.15 if GPU else 0.4)  # the interpreter rounds to FP8 wrongly
    assert error(torch.zeros_like(w13), torch.zeros_like(w2)) <= 0.02, "LoRA's rows are quantised"


def test_the_layer_takes_adapters():
    layer, case = sg.moe.MoE(H, I, 3, 2, dtype=HALF, device=DEVICE), case_of(6)
    with torch.no_grad():
        ids, weights = layer.router.choose(layer.router(case.x), "auto")
        got = layer(case.x.view(2, 3, H), lora=case.lora)
        want = expected(replace(case, w13=layer.w13, w2=layer.w2, ids=ids, weights=weights))
    assert_rows(got, want.view(2, 3, H), ROUNDINGS)


def zeros(*shape, dtype=HALF):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def halves(rank=4):
    return {
        "w13_a": [zeros(2, 3, 4, 16), zeros(2, 3, rank, 16)],
        "w13_b": [zeros(2, 3, 12, 4), zeros(2, 3, 12, rank)],
    }


ERRORS = [
    (lambda: {"token_slots": [0] * 4}, TypeError, "token_slots is a list"),
    (lambda: {"token_slots": zeros(4)}, TypeError, "token_slots has dtype"),
    (lambda: {"token_slots": ints([0] * 3)}, ValueError, "token_slots has 3 entries"),
    (lambda: {"token_slots": ints([0] * 4).to("meta")}, ValueError, "token_slots is on meta"),
    (lambda: {"w13_a": zeros(2, 4, 16)}, ValueError, "w13_a has shape .* 4-D"),
    (lambda: {"w13_a": zeros(2, 2, 4, 16)}, ValueError, r"w13_a has shape .* \(2, 3, 4, 16\)"),
    (lambda: {"w13_a": zeros(2, 3, 0, 16)}, ValueError, "the rank of w13_a is 0"),
    (lambda: {"w13_a": zeros(0, 3, 4, 16)}, ValueError, "slots in w13_a is 0"),
    (lambda: {"w13_a": zeros(4097, 3, 4, 16)}, ValueError, "slots in w13_a is 4097"),
    (lambda: {"w13_a": [zeros(2, 3, 4, 16)] * 3}, ValueError, "tensors in w13_a is 3"),
    (lambda: {"w13_a": [zeros(2, 3, 4, 16), None]}, TypeError, r"w13_a\[1\] is a NoneType"),
    (lambda: {"w13_a": [zeros(2, 3, 4, 16)] * 2}, ValueError, "w13_b has 1 tensors"),
    (lambda: {"w13_b": zeros(2, 3, 12, 4)}, ValueError, "w13_b has shape"),
    (lambda: halves(rank=8), ValueError, r"w13_a\[1\] has shape"),
    (lambda: halves() | {"w13": zeros(3, 12, 16)}, ValueError, "has no gate"),
    (lambda: {"w2_a": [zeros(2, 3, 4, 12)]}, TypeError, "w2_a is a list"),
    (lambda: {"w2_a": zeros(1, 3, 4, 12)}, ValueError, "w2_a has shape"),
    (lambda: {"w2_b": zeros(2, 3, 16, 8)}, ValueError, "w2_b has shape"),
    (lambda: {"w2_b": zeros(2, 3, 16, 4).float()}, TypeError, "w2_b has dtype"),
    (lambda: {"ranks": zeros(2)}, TypeError, "ranks has dtype"),
    (lambda: {"ranks": ints([4])}, ValueError, r"ranks has shape \(1,\)"),
    (lambda: {"scales": ints([1, 1])}, TypeError, "scales has dtype"),
    (lambda: {"scales": zeros(3, 2)}, ValueError, r"scales has shape \(3, 2\)"),
    (lambda: {"scales": 2.0}, TypeError, "scales is a float"),
]


@pytest.mark.parametrize("activation", ["silu", own_gate], ids=["fused", "own"])
@pytest.mark.parametrize("change,error,message", ERRORS, ids=[case[2] for case in ERRORS])
def test_bad_arguments(change, error, message, activation):
    case, out = case_of(4, 4, slots=2, hidden=16, inner=12), poisoned(4, 16)
    factors = {"w13_a": case.a[:1], "w13_b": case.b[0], "w2_a": case.a[1], "w2_b": case.b[1]}
    given = {"token_slots": case.token_slots, **factors, **change()}
    case.w13 = given.pop("w13", case.w13)
    with pytest.raises(error, match=message):
        lora = sg.moe.ExpertLora(**given)
        sg.moe.fused_experts(*case.args, lora=lora, out=out, activation=activation)
    assert (out == POISON).all()


def test_lora_of_another_type_is_refused():
    case = case_of(4)
    with pytest.raises(TypeError, match="lora is a list"):
        sg.moe.fused_experts(*case.args, lora=case.a)


@each_kernel_backend
def test_a_replayed_call_still_refuses_too_few_slots(backend):
    case = case_of(MANY)
    assert case.run(backend).isfinite().all()
    with pytest.raises(ValueError, match="token_slots has"):
        replace(case, token_slots=case.token_slots[:-1]).run(backend)


@pytest.mark.parametrize("activation", ["silu", own_gate], ids=["fused", "own"])
@pytest.mark.parametrize("inside", [False, True], ids=["passed in", "made inside"])
def test_compiled(activation, inside):
    torch.compiler.reset()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def compiled(case, lora):
        return sg.moe.fused_experts(*case.args, lora=lora or case.lora, activation=activation)

    for i, tokens in enumerate((5, 9, 70)):
        case = with_random_ranks(case_of(tokens, listed=True))
        with torch.compiler.set_stance("fail_on_recompile" if i > 1 else "default"):
            got = compiled(case, None if inside else case.lora)
        assert_rows(got, expected(case), ROUNDINGS + 1)


def test_backward_through_a_factor_raises():
    case = case_of(4)
    case.b[0].requires_grad_()
    with pytest.raises(RuntimeError, match="no backward pass"):
        case.run().sum().backward()


@pytest.mark.kernels
@pytest.mark.parametrize("rank,options", [(16, {}), (72, {"listed": True, "shared": True})])
def test_every_choice_is_one_that_warmup_compiles(rank, options):
    pytest.importorskip("triton")
    layer = Layer(32, 1024, 512, 4, torch.bfloat16)
    layer = layer._replace(lora=meta_lora(layer, rank, **options))
    counts = [*range(1, 600, 7), *range(600, 70000, 997)]
    used = kernels_of(layer.program(H100, tokens) for tokens in counts)
    assert used <= kernels_of(layer.warmed(H100))


@pytest.mark.kernels
def test_warmup_finds_a_kernel_that_runs_only_between_two_close_thresholds():
    pytest.importorskip("triton")
    layer = Layer(8, 4096, 1408, 2, torch.bfloat16)
    layer = layer._replace(lora=meta_lora(layer, 16, slots=20))
    used = kernels_of(layer.program(H100, tokens) for tokens in range(100, 260))
    assert used <= kernels_of(layer.warmed(H100))


def test_warmup_checks_the_adapters_against_the_layer():
    with pytest.raises(ValueError, match="w13_a has shape"):
        sg.moe.warmup(3, H + 8, I, 2, HALF, lora=case_of(1).lora)


@pytest.mark.gpu
def test_nothing_compiles_after_warmup():
    case = with_random_ranks(case_of(5000, experts=8, hidden=512, inner=256))
    sg.moe.warmup(8, 512, 256, 2, lora=case.lora)
    before = len(sg.runtime.compiler.compiled)
    for count in (5000 ** torch.rand(60)).int().tolist():
        replace(case, x=case.x[:count], ids=case.ids[:count], weights=case.weights[:count]).run()
    assert len(sg.runtime.compiler.compiled) == before


@pytest.mark.gpu
@each_kernel_backend
@pytest.mark.parametrize(
    "rank,inner,order", [(16, 256, "runs"), (16, 384, "shuffled"), (72, 384, "runs")]
)
@pytest.mark.parametrize("form", FORMS)
def test_prefill(backend, form, rank, inner, order):
    options, interleaved = FORMS[form]
    case = case_of(1500, rank, experts=8, slots=5, hidden=512, inner=inner, **options)
    if order == "runs":
        lengths = ints([40, 333, 1, 129, 600, 97, 300])
        case.token_slots = ints([3, 1, 0, -1, 4, 1, 2]).repeat_interleave(lengths)
    else:
        case.token_slots.random_(-1, 6)
    check(backend, with_random_ranks(case), interleaved=interleaved)


@pytest.mark.gpu
@pytest.mark.parametrize("count,experts", [(2, 8), (100, 8), (100, 64), (1500, 8)])
def test_a_graph_follows_new_slots_and_ranks_with_the_same_bits(count, experts):
    case = case_of(count, 24, experts=experts, slots=5, hidden=512, inner=256)
    case.ranks = torch.full((2, 5), 24, device=DEVICE)
    graph, got = captured(case.run)
    for _ in range(10):
        case.ids.random_(-1, experts)
        case.token_slots.random_(-1, 5)
        case.ranks.random_(0, 25)
        case.scales.uniform_()
        graph.replay()
        assert torch.equal(got, case.run())
    assert_rows(got, expected(case), ROUNDINGS)


@pytest.mark.gpu
@pytest.mark.parametrize("count,experts", [(2, 8), (100, 8), (100, 64), (1500, 8)])
def test_no_host_sync_and_the_same_bits_twice(count, experts):
    case = with_random_ranks(case_of(count, experts=experts, hidden=512, inner=256))
    first = case.run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = [case.run() for _ in range(10)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(first, each) for each in again)


@each_route
def test_each_token_has_its_own_strength(backend, tokens):
    slots = 3 if backend == "sm80" or tokens == MANY else 1
    case, strengths = case_of(tokens, slots=slots), randn(tokens, dtype=torch.float32)
    choices = torch.stack([case.token_slots.int(), strengths.view(torch.int32)], 1)
    got = sg.moe.fused_experts(*case.args, lora=with_strengths(case.lora, choices), backend=backend)
    # The same, with a slot and a scale for each token.
    own, used = (
        case.token_slots.clamp(0, slots - 1),
        (case.token_slots + 1).clamp(0) % (slots + 1) > 0,
    )
    case.a, case.b = ([factor[own] for factor in factors] for factors in (case.a, case.b))
    case.scales = case.scales[:, own] * strengths * used
    case.token_slots = ints(range(tokens))
    assert_rows(got, expected(case), ROUNDINGS)
