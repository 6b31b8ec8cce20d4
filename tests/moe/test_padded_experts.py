"""Adapters on experts in slots that are padded to the largest rank, with B stored rank first."""

from dataclasses import replace

import pytest
import torch
from support import FACTS, GPU, H100, Layer, assert_rows, captured, ints, kernels_of, meta_lora
from test_expert_lora import FEW, FORMS, MANY, ROUNDINGS, case_of, check, expected

from segment_gemm.kernels.common import tma
from segment_gemm.kernels.moe.lora import ProjectionLora
from segment_gemm.runtime.operands import Operand
from segment_gemm.scheduler import moe as scheduler

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(GPU and FACTS.capability != 90, reason="needs the sm90 path"),
]
RANKS = [[8, 40, 13, 0, 33], [16, 24, 0, 1, 40], [32, 8, 40, 16, 5]]
# On the GPU, these sizes take the Gluon kernel from 100 tokens.
SIZES = {"experts": 8, "hidden": 512, "inner": 384} if GPU else {"hidden": 24, "inner": 16}


def padded(tokens, **options):
    case = case_of(tokens, 40, slots=5, **SIZES | options)
    case.b, case.ranks = [b.mT.contiguous().mT for b in case.b], ints(RANKS[: len(case.b)])
    return case


@pytest.mark.parametrize("tokens", [FEW, 24, MANY, 1500] if GPU else [6])
@pytest.mark.parametrize("form", FORMS if GPU else ["single", "listed", "listed interleaved"])
def test_nothing_past_a_rank_is_used(tokens, form):
    options, interleaved = FORMS[form]
    check("sm90", padded(tokens, **options).poison_past_ranks(), interleaved=interleaved)


@pytest.mark.parametrize("tokens", [FEW, MANY, 1500] if GPU else [5])
def test_a_nan_in_one_adapter_reaches_no_other_row(tokens):
    case = padded(tokens, listed=True)
    case.ids.clamp_(0, 2)
    clean = case.run("sm90")
    for factor in (*case.a, *case.b):
        factor[1] = torch.nan
    got, spoiled = case.run("sm90"), case.token_slots == 1
    assert got[spoiled].isnan().all() and torch.equal(got[~spoiled], clean[~spoiled])


@pytest.mark.skipif(GPU, reason="only the interpreter's scratch can be read")
@pytest.mark.parametrize("tokens", [FEW, 17])  # a tile for each pair, and a table of tiles
def test_shrink_leaves_the_zeros_that_the_gluon_kernel_needs(monkeypatch, tokens):
    from segment_gemm.kernels.moe import adapters
    from segment_gemm.runtime import ops

    shrink, seen = ProjectionLora.shrink, []

    class Watched:
        def __getitem__(self, grid):
            def run(work, slots, *args, **constants):
                kernel[grid](work, slots, *args, **constants)
                shape = len(work.a), work.T, work.R
                h = work.partial_ptr.as_strided(shape, (work.T * work.R, work.R, 1))
                seen.append((h.clone(), slots.as_strided((work.T,), (1,)).tolist()))

            return run

    def as_for_gluon(self, *args):
        shrink(self, *args[:-1], replace(args[-1], kernel="gluon"))

    kernel, case = adapters.shrink, padded(tokens, listed=True, experts=1)
    case.ids.zero_()
    monkeypatch.setattr(adapters, "shrink", Watched())
    monkeypatch.setattr(ProjectionLora, "shrink", as_for_gluon)
    monkeypatch.setattr(scheduler, "groups", lambda *args: None)  # which would launch no shrink
    ops.programs.clear()
    check("sm90", case.poison_past_ranks())
    ops.programs.clear()
    slices = [(rows, slots) for h, slots in seen for rows in h]
    for ranks, (rows, slots) in zip(RANKS, slices, strict=True):
        for row, slot in zip(rows, slots, strict=True):
            end = -(-ranks[slot] // 8) * 8
            assert slot < 0 or not row[end : end + 24].any()


def test_b_is_one_matrix_only_if_every_rank_is_a_row_of_it():
    def rows(b):
        return (found := tma.as_rank_rows(Operand.of(0, b.mT))) and (found.shape, found.strides)

    b = torch.empty(3, 4, 40, 64)
    assert rows(b) == ((480, 64), (64, 1))
    assert rows(b[1:, :2, :24, :16]) == ((160 + 40 + 24, 16), (64, 1))
    assert rows(b[:, :1].expand(-1, 4, -1, -1)) == ((360, 64), (64, 1))
    assert rows(b.mT.contiguous().mT) is None
    assert rows(b.as_strided((2, 4, 24, 64), (8200, 2048, 64, 1))) is None


def test_every_choice_is_one_that_warmup_compiles():
    layer = Layer(32, 1024, 512, 4, torch.bfloat16)
    layer = layer._replace(lora=meta_lora(layer, 64, listed=True, rank_first=True))
    counts = [*range(1, 40), *range(40, 600, 13), *range(600, 70000, 4999)]
    used = kernels_of(layer.program(H100, tokens) for tokens in counts)
    assert used <= kernels_of(layer.warmed(H100))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 24, 100, 1500])
def test_a_graph_follows_new_slots_and_ranks_with_the_same_bits_and_no_sync(tokens):
    case = padded(tokens, listed=True)
    graph, got = captured(case.run)
    for step in (8, 1, 8):
        case.ids.random_(-1, 8)
        case.token_slots.random_(-1, 5)
        case.ranks.random_(0, 40 // step + 1).mul_(step)
        graph.replay()
        torch.cuda.set_sync_debug_mode("error")
        try:
            again = case.run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.equal(got, again)
    assert_rows(got, expected(case), ROUNDINGS)
