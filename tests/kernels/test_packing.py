"""The packed tables, against the reference's offsets."""

import itertools
import random

import pytest
import torch
from support import GPU, KERNEL_PATHS, ints, launch, operands, poisoned

from segment_gemm.reference.gemm import indptr_of
from segment_gemm.runtime.operands import Operand, bank, matrix

pytestmark = [pytest.mark.kernels, pytest.mark.skipif(not KERNEL_PATHS, reason="needs Triton")]


@pytest.mark.parametrize("form", ["indptr", "ends", "lens"])
@pytest.mark.parametrize("addresses", [False, True])
def test_tables(form, addresses):
    from segment_gemm.kernels.common import packing, segments

    rng, count, block = random.Random(form), 600 if GPU else 15, 4
    lens = [rng.randrange(-2, 11) for _ in range(count + 1)]
    offsets = ints(lens) if form == "lens" else ints(lens).cumsum(0)
    indices = [rng.randrange(-3, 5) for _ in range(count)]
    x, w = operands(5 * count, 3, 24, 16)
    out, table = (
        poisoned(len(x), 24),
        ints([[-9] * 10] * 1500, torch.int64 if addresses else torch.int32),
    )

    def build(program, table, x, w, out, offsets, indices):
        program.scratch = lambda dtype, *shape: Operand.dense(table.slot, dtype, *shape)
        described = segments.describe(offsets, form, count, x.shape[0], indices, 3, True)
        packing.pack(
            program, described, block, (matrix(x), bank(w), matrix(out)) if addresses else None
        )

    launch(build, table, x, w, out, offsets, ints(indices))
    edges, want = [0, *indptr_of(offsets, form, count, len(x)).tolist(), len(x)], []
    for (start, end), index in zip(itertools.pairwise(edges), [-1, *indices, -1], strict=True):
        weight = index if -1 <= index < 3 else -2
        entry = [start, end, weight, len(want)]
        if addresses:
            where = [x.data_ptr() + 32 * start, w.data_ptr() + 768 * weight]
            entry = [
                end - start,
                len(want),
                *where,
                out.data_ptr() + 48 * start,
                16,
                16,
                24,
                start,
                weight,
            ]
        want += [entry] * -((start - end) // block)
    got = table.view(-1, len(want[0])).tolist()
    assert got[0][:2] == [len(want), 0]
    assert got[1 : len(want) + 1] == want
    assert len(want) <= segments.max_row_tiles(len(x), count, block)
    assert set(got[len(want) + 1]) == {-9}
