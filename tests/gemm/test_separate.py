"""Problems in separate allocations: `grouped_gemm`, and a list of weights in the wrapper."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import (
    DEVICE,
    GPU,
    HALF,
    POISON,
    assert_rows,
    captured,
    each_backend,
    each_kernel_backend,
    expected,
    ints,
    operands,
    poisoned,
    randn,
    run,
    scratch_of,
)

import segment_gemm as sg


def ternary(*shape):
    return torch.randint(-1, 2, shape, device=DEVICE).to(HALF)


@each_backend
@pytest.mark.parametrize("m", [3, 300 if GPU else 130])
@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
def test_unrelated_problems(backend, m, dtype):
    def r(*shape):
        return randn(*shape, dtype=dtype)

    xs = [r(m, 136), r(m + 1, 72), r(0, 8), r(m, 50), r(2, 0), r(24, m).T, r(1, 8), r(m, 33)[:, 1:]]
    ws = [r(136, 72), r(136, 72).T, r(8, 8), r(50, 13), r(0, 8), r(24, 8), r(8, 0), r(32, 8)]
    for _ in range(2):  # the second call is a kept one, at other addresses
        xs = [x.clone() if x.is_contiguous() else x for x in xs]
        for y, x, w in zip(sg.grouped_gemm(xs, ws, backend=backend), xs, ws, strict=True):
            assert y.dtype == dtype and y.is_contiguous()
            assert_rows(y, x.float() @ w.float())


@each_backend
@pytest.mark.parametrize("length", [3] + [40, 900] * GPU)
@pytest.mark.parametrize("layout", ["column-major", "row-major", "mixed"])
def test_a_list_of_weights(backend, length, layout):
    x, w = operands(6 * length + 1, 4, *((1032, 328) if GPU else (72, 72)))
    listed = [each.T.contiguous() if layout == "row-major" else each.clone() for each in w]
    if layout == "mixed":
        listed[1], listed[3] = w[1].T.contiguous().T, torch.cat([w[3][:, :1], w[3]], 1)[:, 1:]
    lens, indices = [length] * 6, [3, 0, -1, 1, 1, 2]
    got = run(
        backend, x, listed, lens, indices, poisoned(len(x), w.shape[1]), layout != "row-major"
    )
    assert_rows(got, expected(x, w, lens, indices, POISON))


@each_kernel_backend
def test_more_weights_than_one_launch_can_name(backend):
    x, w = operands(4, 300, 16, 16)
    got = run(backend, x, [each.clone() for each in w], [1] * 4, [299, 127, 128, 0])
    assert_rows(got, expected(x, w, [1] * 4, [299, 127, 128, 0]))


def test_modules_and_tracing():
    experts = torch.nn.ModuleList(
        torch.nn.Linear(32, 16, bias=False, device=DEVICE, dtype=HALF) for _ in range(2)
    )
    x, w = randn(5, 32), torch.stack([expert.weight.detach() for expert in experts])

    def forward(x, lens):
        y = sg.SegmentGEMMWrapper().run(x, experts, 2, True, seg_lens=lens)
        return y, *sg.grouped_gemm([x[:2], x[2:]], [expert.weight.T for expert in experts])

    torch.compiler.reset()
    for call in (forward, torch.compile(forward, fullgraph=True, backend="aot_eager")):
        y, *parts = call(x, ints([2, 3]))
        for got in (y, torch.cat(parts)):
            assert_rows(got.detach(), expected(x, w, [2, 3]))


@pytest.mark.parametrize(
    "call,error,message",
    [
        (lambda: sg.grouped_gemm([randn(2, 4)], []), ValueError, "xs has 1 tensors and ws has 0"),
        (lambda: sg.grouped_gemm([randn(2, 4)], [randn(5, 4)]), ValueError, r"ws\[0\] has shape"),
        (lambda: sg.grouped_gemm(randn(1, 2, 4), [randn(4, 4)]), TypeError, "xs is a Tensor"),
        (lambda: sg.grouped_gemm(*[[randn(1, 1)] * 4097] * 2), ValueError, "from 0 to 4096"),
        (lambda: run("auto", randn(2, 4), [], []), ValueError, "the length of weights is 0"),
        (
            lambda: run("auto", randn(2, 4), [randn(4, 4), randn(3, 4)], [2]),
            ValueError,
            r"weights\[1\] has",
        ),
        (
            lambda: run("auto", randn(2, 4), [randn(1, 4, 4)], [2]),
            ValueError,
            r"weights\[0\] has shape",
        ),
        (
            lambda: run("auto", randn(2, 4), torch.nn.ModuleList([torch.nn.Linear(4, 4)]), [2]),
            ValueError,
            "has a bias",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["grouped_gemm", "wrapper"])
def test_no_descriptor_is_rewritten_while_in_use(call):
    lens = ([128, 1, 256, 0, 130] * 103)[:512]
    xs, ws = [ternary(m, 256) for m in lens], [ternary(256, 512) for _ in lens]
    want = torch.cat([x.float() @ w.float() for x, w in zip(xs, ws, strict=True)]).to(HALF)
    x, seg_lens, wrong = torch.cat(xs), ints(lens), torch.zeros((), dtype=torch.bool, device=DEVICE)

    def once():
        if call == "wrapper":
            got = sg.SegmentGEMMWrapper().run(x, ws, 512, False, seg_lens=seg_lens)
        else:
            got = torch.cat(parts := sg.grouped_gemm(xs, ws))
            parts[0]._base.fill_(POISON)
        wrong.logical_or_((got != want).any())
        got.fill_(POISON)

    graph, _ = captured(once)
    for _ in range(1000):
        graph.replay()
    assert not wrong


@pytest.mark.gpu
def test_a_new_thread_with_an_allocator_of_its_own():
    triton = pytest.importorskip("triton")
    x, w = operands(4000, 2, 1024, 256)
    listed, lens, out = [each.clone() for each in w], ints([1000, 3000]), poisoned(4000, 1024)

    def work():
        def allocator(*args):
            raise AssertionError("the caller's allocator was used")

        triton.set_allocator(allocator)
        used = scratch_of(sg.SegmentGEMMWrapper().run, x, listed, 2, True, out, lens)
        parts = sg.grouped_gemm(list(x.split([1000, 3000])), [each.T for each in listed])
        return used, torch.cat(parts), triton.runtime._allocation._allocator.get() is allocator

    with ThreadPoolExecutor(1) as pool:
        used, grouped, kept = pool.submit(work).result()
    assert kept and used < w[0].nbytes / 4
    for got in (out, grouped):
        assert_rows(got, expected(x, w, [1000, 3000]))


def test_the_gaps_between_grouped_results_hold_no_earlier_data(poisoned_allocations):
    first, _ = sg.grouped_gemm([randn(3, 8), randn(1, 8)], [randn(8, 3), randn(8, 5)])
    assert first.new_zeros(0).set_(first.untyped_storage()).isfinite().all()
