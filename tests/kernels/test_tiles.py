"""Every tile that the scheduler can choose, forced on problems that it would not get."""

import random
from dataclasses import replace

import pytest
import torch
from support import (
    FACTS,
    GPU,
    HALF,
    KERNEL_PATHS,
    POISON,
    assert_rows,
    every_tile,
    expected,
    gemm_call,
    ints,
    operands,
    poisoned,
    run_tile,
)

from segment_gemm.reference import gemm as reference
from segment_gemm.runtime.checks import format_of
from segment_gemm.scheduler import tuning

pytestmark = pytest.mark.kernels


def runnable(dtype):
    """This device's tiles, and those that it would get without Gluon."""
    format = format_of(dtype)
    tiles = every_tile(FACTS, format) + every_tile(replace(FACTS, gluon=False), format)
    return [(tile, dtype) for tile in dict.fromkeys(tiles) if KERNEL_PATHS]


def check_tile(tile, dtype, column_major, deep=False):
    m, step = tile.m, tile.k * tile.k_slices
    lens, indices, n, k = [m + 1, 1], [2, -1], tile.n + 8, step + 8
    if GPU:  # also several groups of row tiles, several tiles for each CTA, and pipelines that wrap
        lens += [0, 2, m - 1, m, m // 2, m // 2 + 1, 17 * m + 3, 2 * m, 40 * m]
        indices += [1, 3, 0, 1, 0, 2, 1, -1, 0]
        n, k = 2 * tile.n + 136, 5 * step + 8
    x, w = operands(sum(lens) + 3, 3, n, tuning.H100.deep_k + 8 if deep else k, dtype)
    stored = w if column_major else w.mT.contiguous()
    for fill in (False, True) if GPU else (column_major,):
        buffer = poisoned(len(x) + 2, n + 16, dtype=dtype)
        out, options = buffer[1:-1, 8:-8], {"column_major": column_major, "fill": fill}
        run_tile(tile, gemm_call(out, x, stored, ints(lens), ints(indices), **options))
        assert_rows(out, expected(x, w, lens, indices, 0.0 if fill else POISON))
        out.fill_(POISON)
        assert (buffer == POISON).all()


@pytest.mark.parametrize("tile,dtype", runnable(HALF) + runnable(torch.float32), ids=str)
@pytest.mark.parametrize("column_major", [True, False])
def test_forced_tile(tile, dtype, column_major):
    check_tile(tile, dtype, column_major)
    if tile.kernel == "gluon":  # where both consumers always run
        check_tile(tile, dtype, column_major, deep=True)


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [t for t, _ in runnable(HALF) if t.kernel == "gluon"], ids=str)
@pytest.mark.parametrize("n", [136, 384, 640, 768])
def test_a_last_wave_of_any_size_is_whole(tile, n):
    """It runs in quarters, halves or whole tiles, some of whose halves are past N."""
    x, w = operands(3 * FACTS.sms * tile.m, 2, n, 200)
    for row_tiles in range(2, 3 * FACTS.sms, 5):
        lens, indices = [row_tiles // 2 * tile.m - 70, 0, row_tiles // 2 * tile.m - 1], [1, 0, 0]
        rows, out = x[: sum(lens)], poisoned(sum(lens), n)
        run_tile(tile, gemm_call(out, rows, w, ints(lens), ints(indices)))
        assert_rows(out, expected(rows, w, lens, indices))


@pytest.mark.parametrize("form", ["indptr", "ends", "lens"])
@pytest.mark.parametrize(
    "tile",
    [
        tile
        for tile, _ in runnable(HALF)
        if tile.scan_width in (8, 16, 64, 128)
        and (tile.direct or tile.kernel in ("rowwise", "gluon"))
        if tile.k != 32
    ],
    ids=str,
)
def test_shortcuts_past_the_scan_read_any_metadata_as_the_reference_does(tile, form):
    rng, rows, count = random.Random(form), 40 if tile.direct else 9, 5
    x, w = operands(rows, 3, 8, 16)
    for attempt in range(40 if GPU else 3):
        values = [rng.randint(-3, rows // 2 if form == "lens" else rows + 3) for _ in range(6)]
        offsets = ints(sorted(values) if attempt % 3 == 0 else values)
        indices, fill = ints([rng.randint(-2, 3) for _ in range(count)]), attempt % 2 == 0
        got, want = poisoned(rows, 8), poisoned(rows, 8, dtype=torch.float32)
        call = gemm_call(got, x, w, offsets, indices, form=form, count=count, fill=fill)
        run_tile(tile, call)
        reference.segment_gemm(replace(call, out=want))
        assert_rows(got, want)
