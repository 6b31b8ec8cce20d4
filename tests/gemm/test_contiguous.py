"""`contiguous_gemm`, and ue8m0 scales in every call that takes scales."""

import random

import pytest
import torch
from support import (
    DEVICE,
    GPU,
    KERNEL_PATHS,
    POISON,
    assert_rows,
    captured,
    dequantized,
    each_backend,
    fp8,
    ints,
    launch,
    needs_fp8,
    operands,
    poisoned,
    randn,
    scales,
)

import segment_gemm as sg
from segment_gemm import kernels
from segment_gemm.gemm import contiguous
from segment_gemm.runtime import calls, ops

LONG = 3000 if GPU else 9
RUNS = {  # (index, rows)
    "no padding": [(2, LONG), (0, 1), (1, 3)],
    "padding everywhere": [(-1, 2), (0, LONG), (-1, 1), (2, LONG), (-1, 4), (1, 1), (-1, 3)],
    "repeated runs": [(0, LONG), (2, 3), (0, 1), (-1, 2), (0, 2), (2, LONG)],
    "only padding": [(-1, 5)],
    "no rows": [],
}


def indices_of(runs, dtype=torch.int32):
    return ints([index for index, rows in runs for _ in range(rows)], dtype)


def expected(x, w, indices):
    y = torch.zeros(len(x), w.shape[1], device=DEVICE)
    for expert, weight in enumerate(w.float()):
        y[indices == expert] = x.float()[indices == expert] @ weight.T
    return y


@each_backend
@pytest.mark.parametrize("runs", RUNS)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_runs_in_any_order(backend, runs, dtype):
    indices = indices_of(RUNS[runs], dtype)
    (x, w), buffer = operands(len(indices), 3, 136, 72), poisoned(len(indices) + 2, 152)
    x[indices < 0] = torch.nan
    longer = torch.cat([indices, ints([7], dtype)]).repeat_interleave(2)[::2]
    out = sg.contiguous_gemm(x, w, longer, out=buffer[1:-1, 8:-8], backend=backend)
    assert_rows(out, expected(x, w, indices))
    out.fill_(POISON)
    assert (buffer == POISON).all()


@each_backend
@pytest.mark.parametrize(
    "experts,most,n,k",
    [(5, 70, 24, 16)] + [(8, 2000, 1024, 4096), (300, 900, 264, 256), (40, 9, 4104, 512)] * GPU,
)
def test_padding_is_zero_even_beside_a_nan_weight(backend, experts, most, n, k):
    """The rows make several chunks of the search for runs, and on a GPU several steps in each."""
    rng, multiple, runs = random.Random(experts), 128 if GPU else 16, []
    for expert in rng.sample(range(experts), experts):
        rows = rng.randint(0, most)
        runs += [(expert, rows), (-1, -rows % multiple)]
    indices = indices_of(runs)
    (x, w), out = operands(len(indices), experts, n, k), poisoned(len(indices), n)
    w[1, 3, 5] = torch.nan
    sg.contiguous_gemm(x, w, indices, out=out, backend=backend)
    assert_rows(out, expected(x, w, indices))


@pytest.mark.parametrize("backend", ["torch", *KERNEL_PATHS[: 2 if GPU else 1]])
def test_each_block_may_name_any_expert(backend, monkeypatch):
    """The indices go unread, as on a GPU, so that a later call may replay an earlier one."""
    monkeypatch.setattr(contiguous._contiguous, "_stage", lambda call: call)
    for blocks, padding in [(2, 0), (3, 0), (5, 7)] + [(100, 0), (300, 7)] * GPU:
        runs = [each for i in range(blocks) for each in ((i % 2, 128 - padding), (-1, padding))]
        indices, (x, w) = indices_of(runs), operands(128 * blocks, 2, 256 if GPU else 16, 64)
        out = sg.contiguous_gemm(x, w, indices, out=poisoned(len(x), w.shape[1]), backend=backend)
        assert_rows(out, expected(x, w, indices))
    ops.programs.clear()


@pytest.mark.kernels
@pytest.mark.skipif(not KERNEL_PATHS, reason="needs Triton")
def test_bad_indices_on_the_device_give_nan():
    """Two experts allow five runs. An index out of range is a bad weight, and so is a sixth run."""
    indices, (x, w), out = (
        ints([0, 2**32, 1, -7, 0, 1, 0, 0]),
        operands(8, 2, 16, 16),
        poisoned(8, 16),
    )

    def launcher(program, out, x, w, indices):
        program.path = KERNEL_PATHS[0]
        call = calls.ContiguousGemm(out, x, calls.Weights(w), indices, None, "auto")
        kernels.gemm.contiguous_gemm(program, call)

    launch(launcher, out, x, w, indices)
    want = expected(x, w, indices)
    want[[1, 3, 5, 6, 7]] = torch.nan
    assert_rows(out, want)


@pytest.mark.parametrize(
    "indices,message",
    [
        ([0, 1, 0, -1, 0, 1], "has 6 runs of equal indices; it should have at most 5"),
        ([0, 0, 2, 2, 2, 2], r"m_indices\[2\] is 2"),
        ([0, 0], "m_indices has 2 entries"),
    ],
)
def test_bad_indices_on_the_host_raise(indices, message):
    out = poisoned(6, 8)
    with pytest.raises(ValueError, match=message):
        sg.contiguous_gemm(*operands(6, 2, 8, 8), torch.tensor(indices), out=out)
    assert (out == POISON).all()


def test_compiled():
    torch.compiler.reset()
    indices = indices_of(RUNS["padding everywhere"])
    x, w = operands(len(indices), 3, 16, 24)
    compiled = torch.compile(sg.contiguous_gemm, fullgraph=True, backend="aot_eager")
    assert_rows(compiled(x, w, indices), expected(x, w, indices))


@pytest.mark.gpu
def test_a_graph_follows_new_indices():
    indices, (x, w) = indices_of([(0, 5000)]), operands(5000, 40, 256, 512)
    graph, got = captured(lambda: sg.contiguous_gemm(x, w, indices))
    indices.copy_(torch.randint(-1, 40, (5000,)).sort(descending=True).values)
    graph.replay()
    assert_rows(got, expected(x, w, indices))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1000, 6000])
def test_zeros_do_not_overtake_the_call_before(rows):
    """Both calls write one output, and the first is still running when the second is launched."""
    full, padded = indices_of([(0, rows)]), indices_of([(1, 128), (-1, rows - 128)])
    (x, w), out = operands(rows, 2, 2048, 2048), poisoned(rows, 2048)

    def both():
        sg.contiguous_gemm(x, w, full, out=out)
        return sg.contiguous_gemm(x, w, padded, out=out)

    graph, _ = captured(both)
    for _ in range(20):
        out.fill_(POISON)
        graph.replay()
        assert_rows(out, expected(x, w, padded))


def ue8m0(*shape):
    return torch.randint(124, 130, shape, device=DEVICE).byte().view(torch.float8_e8m0fnu)


@each_backend
@needs_fp8
@pytest.mark.parametrize("make", [scales, ue8m0])
def test_fp8(backend, make):
    indices = indices_of(RUNS["padding everywhere"])
    x, w, w_scale = fp8(len(indices), 272), fp8(3, 136, 272), make(3, 2, 3)
    x_scale = make(3, len(indices)).T
    got = sg.contiguous_gemm(x, w, indices, x_scale=x_scale, w_scale=w_scale, backend=backend)
    x, w = dequantized(x, x_scale.float()), dequantized(w, w_scale.float())
    assert_rows(got, expected(x, w, indices))


@each_backend
@needs_fp8
def test_every_ue8m0_byte(backend):
    every = torch.arange(256, device=DEVICE).byte().view(torch.float8_e8m0fnu)
    x, w = (torch.eye(16, device=DEVICE)[[0] * rows].to(torch.float8_e4m3fn) for rows in (256, 16))
    out, one = poisoned(256, 16, dtype=torch.float32), every[127]
    options = {"x_scale": every[:, None], "w_scale": one[None], "backend": backend}
    sg.contiguous_gemm(x, w[None], ints([0] * 256), out=out, **options)
    torch.testing.assert_close(out[:, 0], every.float(), rtol=0, atol=0, equal_nan=True)


@each_backend
@needs_fp8
@pytest.mark.parametrize("call", ["segments", "masked", "experts"])
def test_ue8m0_equals_the_same_scales_in_fp32(backend, call):
    x, w, w2, counts = fp8(6, 144), fp8(2, 32, 144), fp8(2, 144, 16), ints([3, 3])
    rows, ids = randn(3, 144, scale=0.01), ints([[0], [1], [0]])

    def segments(x_scale, w_scale):
        run = sg.SegmentGEMMWrapper(backend=backend).run
        return run(x, w.mT, 2, False, seg_lens=counts, x_scale=x_scale, w_scale=w_scale)

    def masked(x_scale, w_scale):
        options = {"x_scale": x_scale, "w_scale": w_scale, "backend": backend}
        return sg.masked_gemm(x.view(2, 3, 144), w, counts, **options)

    def experts(w13_scale, w2_scale):
        options = {"w13_scale": w13_scale, "w2_scale": w2_scale, "backend": backend}
        return sg.moe.fused_experts(rows, w, w2, ids, ids + 1.0, **options)

    shapes = {"segments": [(), (2, 1, 32)], "masked": [(2, 3, 2), (2,)]}
    given = [ue8m0(*shape) for shape in shapes.get(call, [(2, 32, 2), (2, 2, 1)])]
    run = locals()[call]
    assert torch.equal(run(*given), run(*(scale.float() for scale in given)))
