"""The segment GEMM's behaviour, on every path."""

import itertools
import random

import pytest
import torch
from support import (
    DEVICE,
    GPU,
    HALF,
    POISON,
    assert_rows,
    each_backend,
    each_kernel_backend,
    expected,
    ints,
    operands,
    poisoned,
    randn,
    run,
)

import segment_gemm as sg
from segment_gemm.runtime import calls, checks

DTYPES = [torch.float16, torch.float32] + [torch.bfloat16] * GPU


@pytest.fixture
def unchecked(monkeypatch):
    """Metadata reaches the kernels unseen, as it does on a GPU."""
    if not GPU:
        monkeypatch.setattr(checks, "offsets", lambda *args: None)
        monkeypatch.setattr(checks, "in_range", lambda *args: None)


@each_backend
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("column_major", [True, False])
def test_dtypes_and_layouts(backend, dtype, column_major):
    x, w = operands(40, 3, 72, 136, dtype)
    stored = w if column_major else w.mT.contiguous()
    got = run(
        backend, x, stored, [17, 0, 20], [2, 1, 0], poisoned(40, 72, dtype=dtype), column_major
    )
    assert_rows(got, expected(x, w, [17, 0, 20], [2, 1, 0], POISON))


@each_backend
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("device", sorted({"cpu", str(DEVICE)}))
def test_metadata_may_be_long_strided_and_anywhere(backend, dtype, device):
    def vector(*values):
        return torch.tensor([*values, -99], dtype=dtype, device=device).repeat_interleave(3)[1::3]

    x, w = operands(12, 3, 128, 128)
    wrapper, want = sg.SegmentGEMMWrapper(backend=backend), expected(x, w, [5, 7], [2, 0])
    for segments in (
        {"seg_lens": vector(5, 7)},
        {"seg_indptr": vector(0, 5, 12), "seg_lens": vector(1, 1)},  # the offsets win
    ):
        assert_rows(wrapper.run(x, w, 2, True, weight_indices=vector(2, 0), **segments), want)


def test_flashinfers_other_spellings():
    wrapper = sg.gemm.SegmentGEMMWrapper(torch.empty(8, dtype=torch.int8), backend="auto")
    wrapper.reset_workspace_buffer(float_workspace_buffer=None, int_workspace_buffer=None)
    x, w = operands(4, 2, 128, 128)
    got = wrapper.forward(
        x=x, weights=w, batch_size=2, weight_column_major=True, seg_lens=ints([1, 3])
    )
    assert_rows(got, expected(x, w, [1, 3]))


@each_backend
def test_lengths_are_never_rounded(backend):
    dtype = torch.bfloat16 if backend == "torch" else HALF
    x = torch.ones(260, 64, dtype=dtype, device=DEVICE)
    got = run(backend, x, torch.stack([x[:64], 2 * x[:64]]), [257, 3])
    assert (got[:257] == 64).all() and (got[257:] == 128).all()


@each_backend
@pytest.mark.parametrize("indptr", [[0, 5, 12], [3, 5, 12], [40, 40, 40], [7]])
def test_rows_in_no_segment(backend, indptr):
    x, w = operands(40, 2, 128, 128)
    lens, wrapper = ints(indptr).diff().tolist(), sg.SegmentGEMMWrapper(backend=backend)
    x[indptr[-1] :] = torch.nan
    torch.full((40, 128), torch.nan, dtype=HALF, device=DEVICE)  # freed, for the output to reuse
    for out, rest in ((None, 0.0), (poisoned(40, 128), POISON)):
        got = wrapper.run(x, w, len(lens), True, out, seg_indptr=ints(indptr))
        assert_rows(got, expected(x, w, lens, rest=rest, start=indptr[0]))
        assert (got[indptr[-1] :] == rest).all()


@each_backend
@pytest.mark.parametrize("lens", [[0, 0, 5], [5, 0, 0], [0, 0, 0]])
def test_empty_segments_never_read_their_weights(backend, lens):
    x, w = operands(5, 3, 72, 72)
    w[ints(lens) == 0] = torch.nan
    got = run(backend, x, w, lens)
    assert got.isfinite().all()
    assert_rows(got, expected(x, w, lens))


@each_backend
@pytest.mark.parametrize("n,k", [(64, 100), (12, 64), (1, 1), (8, 8), (0, 16), (16, 0)])
@pytest.mark.parametrize("rows", [0, 9])
def test_any_size(backend, rows, n, k):
    x, w = operands(rows, 2, n, k)
    lens = [rows // 2, rows - rows // 2]
    assert_rows(run(backend, x, w, lens, out=poisoned(rows, n)), expected(x, w, lens))


X_VIEWS = {
    "column slice": lambda: randn(20, 200)[:, 64:192],
    "odd column slice": lambda: randn(20, 201)[:, 3:131],
    "odd start": lambda: randn(20 * 128 + 1)[1:].view(20, 128),
    "transposed": lambda: randn(128, 20).T,
    "every other column": lambda: randn(20, 256)[:, ::2],
    "one row repeated": lambda: randn(1, 128).expand(20, 128),
}
W_VIEWS = {
    "sliced": lambda: randn(4, 160, 144)[::2, 8:136, 8:136],
    "weights interleaved": lambda: randn(128, 2, 128).transpose(0, 1),
    "weights innermost": lambda: randn(128, 128, 2).permute(2, 0, 1),
    "one weight repeated": lambda: randn(1, 128, 128).expand(2, 128, 128),
}


@each_backend
@pytest.mark.parametrize("view", [*X_VIEWS, *W_VIEWS])
def test_any_strides(backend, view):
    x, w = operands(20, 2, 128, 128)
    x, w = (X_VIEWS[view](), w) if view in X_VIEWS else (x, W_VIEWS[view]())
    assert_rows(run(backend, x, w, [9, 11]), expected(x, w, [9, 11]))


@each_backend
@pytest.mark.parametrize("rows", [20, 600] if GPU else [20])
@pytest.mark.parametrize(
    "columns", [slice(250), slice(8, 136), slice(3, 131), slice(0, 256, 2)], ids=str
)
def test_a_view_of_out_is_written_within_the_view(backend, rows, columns):
    buffer = poisoned(rows + 2, 256)
    out = buffer[1:-1, columns]
    x, w = operands(rows, 2, out.shape[1], 128)
    assert run(backend, x, w, [9, rows - 9], out=out) is out
    assert_rows(out, expected(x, w, [9, rows - 9]))
    out.fill_(POISON)
    assert (buffer == POISON).all()


@each_backend
def test_out_may_be_wider_in_type_or_beside_x(backend):
    x, w = operands(9, 2, 128, 128)
    want = expected(x, w, [4, 5])
    assert_rows(run(backend, x, w, [4, 5], out=poisoned(9, 128, dtype=torch.float32)), want)
    both = torch.cat([x, x], 1)
    assert_rows(run(backend, both[:, :128], w, [4, 5], out=both[:, 128:]), want)


@each_backend
def test_nan_stays_in_its_row_or_its_weight(backend):
    x, w = operands(16, 3, 72, 72)
    x[[2, 5], 70] = torch.nan
    w[1] = torch.nan
    got = run(backend, x, w, [4, 4, 4, 4], [0, -1, 1, 2], poisoned(16, 72))
    assert got.isnan().any(1).nonzero().flatten().tolist() == [2, 8, 9, 10, 11]
    assert (got[4:8] == 0).all()


@each_backend
def test_bad_weight_indices_give_nan(backend, unchecked):
    x, w = operands(10, 2, 128, 128)
    indices = [2, 1, -2, 2**32, -(2**32) + 1]
    got = sg.SegmentGEMMWrapper(backend=backend).run(
        x, w, 5, True, None, ints([2] * 5), None, ints(indices)
    )
    assert_rows(got, expected(x, w, [2] * 5, indices))


@each_backend
@pytest.mark.parametrize(
    "name,values,lens",
    [
        ("seg_lens", [4096, -4096, 100], [128, 0, 0]),
        ("seg_lens", [2**31 - 1, 2**31 - 1, 5], [128, 0, 0]),
        ("seg_lens", [-3, 10, 2**40], [0, 7, 121]),
        ("seg_indptr", [-5, 90, 20, 100], [90, 0, 10]),
        ("seg_indptr", [-(2**40), 9, 2**32 + 1, 3], [9, 119, 0]),
    ],
)
def test_bad_offsets_are_clamped(backend, unchecked, name, values, lens):
    x, w = operands(128, 3, 128, 128)
    buffer = poisoned(3, 128, 128)
    sg.SegmentGEMMWrapper(backend=backend).run(x, w, 3, True, buffer[1], **{name: ints(values)})
    assert_rows(buffer[1], expected(x, w, lens, rest=POISON))
    assert (buffer[::2] == POISON).all()


@each_kernel_backend
@pytest.mark.parametrize("seed", range(40 if GPU else 3))
def test_random_problems(backend, seed):
    rng = random.Random(seed)
    segments = rng.choice([1, 3, 40, 254, 255, 511, 700] if GPU else [6, 7, 19])
    longest = rng.choice([2, 20, 70, 400] if GPU else [5])
    lens = [rng.randrange(longest) for _ in range(segments)]
    indices = [rng.randrange(-1, 5) for _ in lens]
    n, k = (8 * rng.randrange(1, rng.choice([9, 90]) if GPU else 12) for _ in range(2))
    x, w = operands(sum(lens) + rng.randrange(3), 5, n, k)
    got = run(backend, x, w, lens, indices)
    assert_rows(got, expected(x, w, lens, indices))
    assert torch.equal(got, run(backend, x, w, lens, indices))


@pytest.mark.parametrize("out_dtype", [None, torch.float32])
def test_grouped_mm(out_dtype):
    x, w = operands(30, 3, 128, 128)
    got = sg.grouped_mm(x, w.mT, offs=ints([4, 4, 25], torch.int32), out_dtype=out_dtype)
    assert got.dtype == (out_dtype or HALF)
    assert_rows(got, expected(x, w, [4, 0, 21]))


@each_kernel_backend
def test_ends_as_offsets(backend):
    x, w = operands(30, 3, 128, 128)
    ends, weights = ints([4, 4, 25]), calls.Weights(w.mT)
    call = calls.SegmentGemm(
        None, x, weights, [], ends, None, None, "ends", 3, False, True, backend, False
    )
    got = sg.gemm.wrapper.segment_gemm.run(call)
    assert_rows(got, expected(x, w, [4, 0, 21]))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_pad_segments(dtype):
    padded, rows = sg.pad_segments(ints([1, 3, 3, 8], dtype), 4, 9)
    assert padded.dtype == rows.dtype == dtype
    assert padded.tolist() == [0, 4, 4, 12]
    assert rows.tolist() == [-1, 0, 1, 4, 5, 6, 7, 8, -1]


@each_backend
@pytest.mark.parametrize("segments,multiple", [(0, 4), (7, 1), (8, 3), (1000 if GPU else 20, 128)])
def test_padding_kernels(backend, segments, multiple):
    lens = random.Random(segments).choices(range(6), k=segments)
    indptr = list(itertools.accumulate(lens, initial=2))
    padded = list(itertools.accumulate((-(-n // multiple) * multiple for n in lens), initial=0))
    rows = [start + i for start, n in zip(padded, lens, strict=False) for i in range(n)]
    both = ints([-7] * (len(indptr) + indptr[-1] + 1))
    sg.gemm.offsets._pad_segments(both, ints(indptr), multiple, backend)
    assert both.tolist() == [*padded, -1, -1, *rows, -1]
