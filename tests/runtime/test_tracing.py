"""torch.compile, and autograd."""

import pytest
import torch
from support import GPU, POISON, assert_rows, expected, ints, operands, poisoned

import segment_gemm as sg

COMPILER = "inductor" if GPU else "aot_eager"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def gemm(x, w, lens, out=None):
    return sg.SegmentGEMMWrapper().run(x, w, lens.shape[0], True, out, lens)


def test_one_graph_serves_every_batch():
    compiled = torch.compile(
        lambda *args: gemm(*args) * 2, fullgraph=True, dynamic=True, backend=COMPILER
    )
    for i, lens in enumerate([[3, 4], [9, 0, 2], [1, 1, 1, 20]]):
        x, w = operands(sum(lens), 5, 136, 128)
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            assert_rows(compiled(x, w, ints(lens)), 2 * expected(x, w, lens))


def test_every_call_traces():
    def calls(x, w, lens, buffer):
        gemm(x, w, lens, buffer[:, :128])
        indptr = torch.nn.functional.pad(lens.cumsum(0), (1, 0))
        return sg.grouped_mm(x, w.mT, offs=indptr[1:]), *sg.pad_segments(indptr, 4, len(x))

    (x, w), buffer = operands(7, 2, 128, 128), poisoned(7, 136)
    y, padded, rows = torch.compile(calls, fullgraph=True, backend=COMPILER)(
        x, w, ints([1, 5]), buffer
    )
    assert_rows(y, expected(x, w, [1, 5]))
    assert_rows(buffer[:, :128], expected(x, w, [1, 5], rest=POISON))
    assert (buffer[:, 128:] == POISON).all()
    assert (padded.tolist(), rows.tolist()) == ([0, 4, 12], [0, 4, 5, 6, 7, 8, -1])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_forward_works_with_autograd_and_backward_raises(compiled, in_place):
    def forward(x, w, lens):
        if not in_place:
            return gemm(x, w, lens)
        gemm(x, w, lens, y := x * 2)
        return y

    x, w = operands(7, 2, 128, 128)
    call = torch.compile(forward, fullgraph=True, backend=COMPILER) if compiled else forward
    y = call(x.requires_grad_(), w, ints([3, 4]))
    assert_rows(y.detach(), expected(x.detach(), w, [3, 4]))
    with pytest.raises(RuntimeError, match="no backward pass"):
        y.sum().backward()


def test_overwriting_a_saved_tensor_is_noticed():
    x, w = operands(7, 2, 128, 128)
    for _ in range(2):  # the second call is a cached one
        out = poisoned(7, 128)
        loss = (x.clone().requires_grad_() * out).sum()
        gemm(x, w, ints([3, 4]), out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_inference_mode_and_autocast():
    x, w = operands(7, 2, 128, 128, torch.float32)
    with torch.inference_mode(), torch.autocast(x.device.type):
        got = gemm(x, w, ints([3, 4]))
    assert_rows(got, expected(x, w, [3, 4]))
