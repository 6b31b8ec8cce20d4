"""The kernel that splits K among CTAs, for FP8 and 4-bit weights in few segments."""

import random
from dataclasses import replace

import pytest
import torch
from random_4bit import KINDS, stored
from support import (
    FACTS,
    H100,
    POISON,
    assert_rows,
    captured,
    dequantized,
    expected,
    fp8,
    gemm_call,
    ints,
    poisoned,
    randn,
    run_tile,
    scales,
)

import segment_gemm as sg
from segment_gemm.runtime import calls
from segment_gemm.scheduler import gemm, split_k
from segment_gemm.scheduler.formats import FP8, HALF, W4A16
from segment_gemm.scheduler.menus import GemmProblem
from segment_gemm.weights.packed import fields_of

on_hopper = pytest.mark.skipif(not FACTS.gluon, reason="needs a Hopper GPU")
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
N, K = 392, 1424  # neither is whole tiles, and the pipelines wrap


def check(tile, x, weights, exact_x, exact, x_scale=None):
    """With a short, an empty and a long segment, no weight, a bad one, and rows in no segment."""
    rng = random.Random(tile.m)
    for splits_k, fill in [(False, True), (True, False), (True, True)]:
        lens = rng.sample([0, 3, tile.m + 1, 2 * tile.m - 1], 4)
        indices = [1, 0, 1, 0] if not fill else rng.sample([1, 0, -1, 7], 4)
        buffer = poisoned(len(x) + 2, N + 16)
        out = buffer[1:-1, 8:-8]
        call = gemm_call(out, x, None, ints(lens), ints(indices), (x_scale, None), fill=fill)
        run_tile(replace(tile, splits_k=splits_k), replace(call, weights=weights))
        assert_rows(out, expected(exact_x, exact, lens, indices, 0.0 if fill else POISON), 2)
        out.fill_(POISON)
        assert (buffer == POISON).all()


@on_hopper
@pytest.mark.parametrize("tile", split_k.TILES[FP8], ids=str)
def test_fp8_with_each_form_of_scale(tile):
    x, w = fp8(3 * tile.m + 9, K), fp8(2, N, K)
    for x_shape in [(), (len(x), 1), (len(x), 12)]:
        for w_shape in [(), (N, 1), (4, 12)]:
            x_scale, w_scale = scales(1, *x_shape)[0], scales(2, *w_shape, size=K**-0.5)
            exact = torch.stack([*map(dequantized, w, w_scale)])
            check(tile, x, calls.Weights(w, w_scale), dequantized(x, x_scale), exact, x_scale)
    check(tile, x, calls.Weights(w), x, w)


EACH_TILE = [(tile, "g128") for tile in split_k.TILES[W4A16]]
EACH_KIND = [(split_k.TILES[W4A16][-1 - nth], kind) for nth, kind in enumerate(KINDS)]


@on_hopper
@pytest.mark.parametrize("tile,kind", dict.fromkeys(EACH_TILE + EACH_KIND), ids=str)
def test_4_bits(tile, kind):
    x, source = randn(3 * tile.m + 9, K), stored(kind, 2, N, K)
    check(tile, x, calls.Weights(*fields_of(source.pack(), None, "w")), x, source.values())


@on_hopper
@pytest.mark.parametrize("dtypes", [(E4M3, E4M3), (E4M3, E5M2), (E5M2, E5M2)], ids=str)
def test_the_public_calls_with_offsets_that_change_under_a_graph(dtypes):
    x, w = fp8(60, 8 * K, dtype=dtypes[0]), fp8(3, N, 8 * K, dtype=dtypes[1])
    w_scale, offsets = scales(3, 4, 89).to(torch.float8_e8m0fnu), ints([0, 20, 40, 60])
    assert "K split" in str(sg.explain(x, w, 3, True))
    out, gemm = poisoned(60, N), sg.SegmentGEMMWrapper()
    graph, _ = captured(lambda: gemm.run(x, w, 3, True, out, seg_indptr=offsets, w_scale=w_scale))
    offsets.copy_(ints([4, 5, 5, 57]))
    out.fill_(POISON)
    graph.replay()
    exact = dequantized(w, w_scale.float())
    assert_rows(out, expected(x, exact, [1, 0, 52], rest=POISON, start=4), 2)
    assert_rows(sg.grouped_mm(x, w.mT, offsets[1:].int()), expected(x, w, [5, 0, 52]), 2)


@pytest.mark.parametrize("format", [FP8, W4A16])
def test_every_split_has_a_step_and_every_choice_is_a_candidate(format):
    rng = random.Random(0)
    for _ in range(200):
        rows, n, k = rng.randint(1, 600), 8 * rng.randint(9, 2000), 16 * rng.randint(5, 900)
        problem = GemmProblem(rows, rng.randint(1, 4), n, k, format, may_split=True)
        tile = gemm.tile_for(problem, H100, "sm90")
        assert tile in gemm.candidates(replace(problem, rows=1, segments=1), H100, "sm90")
        if tile.kernel == "split":
            splits, steps = split_k.choose(problem, H100, [tile]).splits, -(-k // 128)
            assert (splits - 1) * -(-steps // splits) < steps and tile.splits_k == (splits > 1)


def test_only_a_quantised_product_with_few_tiles_is_split():
    narrow = GemmProblem(96, 1, 4096, 14336, W4A16, may_split=True)
    assert gemm.tile_for(narrow, H100, "sm90").splits_k
    changes = {"rows": 4000}, {"segments": 8}, {"format": HALF}, {"no_tma_store": "it is fp32"}
    others = [gemm.tile_for(replace(narrow, **each), H100, "sm90") for each in changes]
    others += [gemm.tile_for(narrow, replace(H100, invariant=True), "sm90")]
    others += [gemm.tile_for(replace(narrow, rows=512, format=FP8), H100, "sm90")]
    assert all(tile.kernel != "split" for tile in [*others, gemm.tile_for(narrow, H100, "sm80")])
