"""`masked_gemm`."""

import pytest
import torch
from support import (
    GPU,
    POISON,
    assert_rows,
    captured,
    dequantized,
    each_backend,
    fp8,
    ints,
    needs_fp8,
    poisoned,
    randn,
    scales,
)

import segment_gemm as sg
from segment_gemm.runtime import checks

M, N = (600, 1032) if GPU else (20, 72)


def expected(x, w, counts, rest=POISON):
    rows = torch.arange(x.shape[1], device=x.device)[:, None]
    return torch.where(rows < counts[: len(x), None, None], x.float() @ w.float().mT, rest)


@each_backend
@pytest.mark.parametrize("hint", [None, 0, 12, 40] if GPU else [None, 1])
def test_rows_past_a_count_are_never_read_or_written(backend, hint):
    x, w, counts = (
        randn(12 if GPU else 4, M, 136),
        randn(12 if GPU else 4, N, 136),
        ints([M, 0, 1, M - 3] * 4),
    )
    x[1:3, 1:] = w[1] = torch.nan
    out = poisoned(len(x), M, N)
    assert sg.masked_gemm(x, w, counts, out=out, expected_rows=hint, backend=backend) is out
    assert_rows(out, expected(x, w, counts))


@each_backend
@pytest.mark.parametrize("n", [N, 515])
@pytest.mark.parametrize("as_rows", [True, False])
def test_a_new_result_is_zero_past_the_counts(backend, n, as_rows, poisoned_allocations):
    x, w, counts = randn(4, M + 1, 72)[:, :M], randn(4, n, 72), ints([3, 0, M, 16])
    x = x.contiguous() if as_rows else x
    for _ in range(2):  # the second call is a cached one
        assert_rows(sg.masked_gemm(x, w, counts, backend=backend), expected(x, w, counts, 0))


@needs_fp8
@each_backend
@pytest.mark.parametrize("hint", [None, 4])
@pytest.mark.parametrize("form", ["tensor", "row", "block", "block, rows innermost"])
def test_fp8(backend, hint, form):
    x, w, counts = fp8(3, M, 272), fp8(3, N, 272), ints([2, M, 5], torch.int32)
    x_scale = {"tensor": scales(), "row": scales(3, M, 1), "block": scales(3, M, 3)}.get(
        form, scales(3, 3, M).mT
    )
    given = {"x_scale": x_scale, "w_scale": scales(3, -(-N // 128), 3)}
    got = sg.masked_gemm(
        x, w, counts, out=poisoned(3, M, N), expected_rows=hint, backend=backend, **given
    )
    assert_rows(got, expected(*map(dequantized, (x, w), given.values()), counts), roundings=2)


@each_backend
@pytest.mark.parametrize("rows", [1, 6])
def test_any_strides(backend, rows):
    x, w, counts = (
        randn(rows + 1, 3, 72).transpose(0, 1)[:, 1:],
        randn(3, 72, 80).mT,
        ints([rows, 0, 1]),
    )
    buffer = poisoned(3, rows + 2, 80)
    out = sg.masked_gemm(x, w, counts.cpu(), out=buffer[:, 1:-1], backend=backend)
    assert_rows(out, expected(x, w, counts))
    assert (buffer[:, [0, -1]] == POISON).all()


@each_backend
def test_counts_are_checked_on_the_host_and_clamped_on_the_device(backend, monkeypatch):
    x, w, counts = randn(3, 5, 72), randn(3, 72, 72), ints([2**40, -4, 6])
    with pytest.raises(ValueError, match=r"counts\[0\] is 1099511627776; it should be from 0 to 5"):
        sg.masked_gemm(x, w, counts.cpu(), backend=backend)
    with pytest.raises(ValueError, match=r"weights has shape \(2, 72, 72\)"):
        sg.masked_gemm(x, w[:2], counts, backend=backend)
    monkeypatch.setattr(checks, "in_range", lambda *args: None)
    assert_rows(
        sg.masked_gemm(x, w, counts, out=poisoned(3, 5, 72), backend=backend),
        expected(x, w, counts),
    )


def test_it_traces():
    torch.compiler.reset()
    x, w, counts = randn(2, 5, 72), randn(2, 72, 72), ints([5, 2])
    got = torch.compile(sg.masked_gemm, fullgraph=True, backend="aot_eager")(
        x, w, counts, expected_rows=3
    )
    assert_rows(got, expected(x, w, counts, 0))


@pytest.mark.gpu
@pytest.mark.parametrize("rest", [POISON, 0])
def test_a_graph_follows_the_counts(rest):
    x, w, counts = randn(300, 64, 256), randn(300, 256, 256), ints([0] * 300)
    out = poisoned(300, 64, 256) if rest else None
    graph, got = captured(lambda: sg.masked_gemm(x, w, counts, out=out, expected_rows=2))
    counts.random_(65)
    got.fill_(POISON)
    graph.replay()
    assert_rows(got, expected(x, w, counts, rest))
