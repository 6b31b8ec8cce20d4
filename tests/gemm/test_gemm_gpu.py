"""What only a GPU can show: graphs, streams, large tensors, and FlashInfer's own grid."""

import itertools
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import (
    assert_rows,
    captured,
    each_kernel_backend,
    expected,
    ints,
    large,
    operands,
    poisoned,
    randn,
    run,
    scratch_of,
)

import segment_gemm as sg
from segment_gemm.bench import workloads

pytestmark = pytest.mark.gpu
WIDTHS = [128, 1024, 4096]


@each_kernel_backend
@pytest.mark.parametrize("column_major", [True, False])
@pytest.mark.parametrize("indexed", [False, True])
def test_flashinfers_grid(backend, column_major, indexed):
    wrapper = sg.SegmentGEMMWrapper(backend=backend)
    for d_in, d_out in itertools.product(WIDTHS, WIDTHS):
        count = 1024 if indexed else 199
        shape = (d_out, d_in) if column_major else (d_in, d_out)
        if count * d_in * d_out > 2**30:  # up to 32 GiB: overlap the weights, which stay distinct
            flat = randn(d_in * d_out + count * 2**16, dtype=torch.float16)
            weights = flat.as_strided((count, *shape), (2**16, shape[1], 1))
        else:
            weights = randn(count, *shape, dtype=torch.float16)
        for segments, length in itertools.product([1, 77, 199], [3, 10, 99]):
            x = randn(segments * length, d_in, dtype=torch.float16)
            indices = torch.randperm(count, device="cuda")[:segments] if indexed else None
            lens = torch.full((segments,), length)
            got = wrapper.run(x, weights, segments, column_major, None, lens, None, indices)
            chosen = indices.tolist() if indexed else None
            want = expected(x, weights if column_major else weights.mT, lens.tolist(), chosen)
            torch.testing.assert_close(got.float(), want, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("column_major", [True, False])
def test_parity_with_flashinfer(column_major):
    flashinfer = pytest.importorskip("flashinfer")
    x, w = operands(700, 9, 512, 256)
    args = x, w if column_major else w.mT.contiguous(), 4, column_major
    metadata = {"seg_lens": torch.tensor([257, 0, 13, 400]), "weight_indices": ints([8, 1, 0, 8])}
    workspace = torch.empty(32 << 20, dtype=torch.int8, device="cuda")
    theirs, ours = (
        m.SegmentGEMMWrapper(workspace).run(*args, **metadata) for m in (flashinfer, sg)
    )
    assert ours.dtype == theirs.dtype
    assert_rows(ours, theirs, roundings=2)


@large
@each_kernel_backend
@pytest.mark.parametrize("length", [3, 300])
def test_weights_past_two_to_the_31_elements(backend, length):
    w = torch.empty(512, 2048, 4096, dtype=torch.bfloat16, device="cuda")
    indices, x = [0, 255, 256, 511], randn(4 * length, 4096)
    for index in indices:
        w[index].normal_()
    assert_rows(run(backend, x, w, [length] * 4, indices), expected(x, w, [length] * 4, indices))


@large
@each_kernel_backend
@pytest.mark.parametrize("n,k", [(128, 4096), (4096, 128)])
def test_rows_past_two_to_the_31_elements(backend, n, k):
    x, w = operands(2**19 + 300, 2, n, k)
    got = run(backend, x, w, [len(x) - 100, 100])
    assert_rows(got[-400:], expected(x[-400:], w, [300, 100]))


@each_kernel_backend
def test_a_hundred_thousand_segments(backend):
    lens, indices = (
        torch.randint(3, (100_000,), device="cuda"),
        torch.randint(4, (100_000,), device="cuda"),
    )
    x, w = operands(int(lens.sum()), 4, 128, 128)
    got = sg.SegmentGEMMWrapper(backend=backend).run(
        x, w, len(lens), True, None, lens, None, indices
    )
    every = x.float() @ w.float().mT
    assert_rows(got, every[indices.repeat_interleave(lens), torch.arange(len(x))])


@each_kernel_backend
@pytest.mark.parametrize("scale", [1, 100])
def test_a_graph_follows_its_metadata(backend, scale):
    x, w = operands(16 * scale, 4, 512, 256)
    lens, indices = ints([16, 0, 0, 0]) * scale, ints([0, 1, 2, 3])
    wrapper = sg.SegmentGEMMWrapper(backend=backend)
    graph, got = captured(lambda: wrapper.run(x, w, 4, True, None, lens, None, indices))
    for new in ([1, 5, 3, 7], [0, 2, 0, 1]):
        lens.copy_(ints(new) * scale)
        indices.copy_(indices.roll(1))
        graph.replay()
        assert torch.equal(got, wrapper.run(x, w, 4, True, None, lens, None, indices))
        assert_rows(got, expected(x, w, lens.tolist(), indices.tolist()))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("device,check", [("cpu", False), ("cuda", True)])
def test_what_a_replay_would_skip_cannot_be_captured(device, check):
    (x, w), lens = operands(16, 1, 128, 128), torch.tensor([16], device=device)
    with pytest.raises(ValueError, match="cannot be captured"):
        captured(lambda: sg.SegmentGEMMWrapper().run(x, w, 1, True, None, lens, check=check))


@each_kernel_backend
def test_no_sync_and_nothing_kept(backend):
    (x, w), lens = operands(600, 2, 256, 128), ints([100, 500])
    torch.cuda.set_sync_debug_mode("error")
    try:
        for metadata in (lens, lens, torch.tensor([100, 500])):
            y = sg.SegmentGEMMWrapper(backend=backend).run(x, w, 2, True, None, metadata)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    references = [weakref.ref(tensor) for tensor in (x, w, lens, y)]
    del x, w, lens, y
    assert all(reference() is None for reference in references)


@each_kernel_backend
@pytest.mark.parametrize("length", [4, 300])
def test_a_chain_of_calls_sees_each_result(backend, length):
    """Dependent launch must not let a call read its input, or overwrite another's, too early."""
    x, lens = randn(8 * length, 1024), ints([length] * 8)
    shift = torch.eye(1024, dtype=x.dtype, device="cuda").roll(1, 0).repeat(8, 1, 1)
    wrapper, buffers = sg.SegmentGEMMWrapper(backend=backend), [x.clone(), x.clone()]

    def chain():
        for i in range(50):
            wrapper.run(buffers[i % 2], shift, 8, True, buffers[1 - i % 2], lens)

    captured(chain)[0].replay()
    assert torch.equal(buffers[0], x.roll(100, 1))


def test_new_threads_and_streams_share_nothing():
    wrapper, (x, w) = sg.SegmentGEMMWrapper(), operands(2000, 2, 512, 256)
    jobs = [
        (ints([n, 2000 - n]), poisoned(2000, 512), torch.cuda.Stream()) for n in (1, 500, 999, 1900)
    ]
    wrapper.run(x, w, 2, True, poisoned(2000, 512), jobs[0][0])
    torch.cuda.synchronize()

    def work(job):
        lens, out, stream = job
        wrapper.run(x, w, 2, True, out, lens)  # the thread's first use of CUDA
        with torch.cuda.stream(stream):
            for _ in range(100):
                wrapper.run(x, w, 2, True, out, lens)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, jobs))
    torch.cuda.synchronize()
    for lens, out, _ in jobs:
        assert_rows(out, expected(x, w, lens.tolist()))


def test_tf32_only_where_torch_allows_it(monkeypatch):
    x, w = operands(64, 1, 64, 512, torch.float32)
    want = x.double() @ w[0].double().T
    errors = []
    for setting in ("ieee", "tf32", "ieee"):
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", setting)
        errors.append((run("auto", x, w, [64]) - want).abs().max().item())
    assert errors[0] == errors[2] < 2e-5 < errors[1] < 1e-2


@each_kernel_backend
@pytest.mark.parametrize("n,k", [(1024, 512), (16, 1024), (1024, 16)])
def test_nothing_compiles_after_warmup(backend, n, k):
    sg.warmup([(600, n, k)], torch.bfloat16, backend=backend)
    (x, w), before, rng = (
        operands(20000, 600, n, k),
        len(sg.runtime.compiler.compiled),
        random.Random(0),
    )
    wrapper = sg.SegmentGEMMWrapper(backend=backend)
    for _ in range(200):
        rows, count = int(20000 ** rng.random()), int(600 ** rng.random())
        lens = torch.full((count + 1,), rows // count, dtype=rng.choice([torch.int32, torch.int64]))
        metadata = rng.choice(
            [{"seg_lens": lens.cuda()[1:]}, {"seg_indptr": lens.cumsum(0) - lens[0]}]
        )
        indices = rng.choice([None, torch.zeros_like(lens)])
        wrapper.run(x[:rows], w, count, True, weight_indices=indices, **metadata)
    assert len(sg.runtime.compiler.compiled) == before


@each_kernel_backend
def test_scratch_is_under_a_megabyte(backend):
    for load in workloads.GEMM:
        x = torch.empty(load.rows, load.d_in, dtype=torch.bfloat16, device="cuda")
        w, out = x.new_empty(load.groups, load.d_out, load.d_in), x.new_empty(load.rows, load.d_out)
        assert scratch_of(run, backend, x, w, load.seg_lens(), out=out) < 2**20
