"""`grouped_mm`: its four forms and their gradients against a loop over the groups in fp64."""

import itertools

import pytest
import torch
from support import (
    DEVICE,
    GPU,
    HALF,
    KERNEL_PATHS,
    POISON,
    assert_rows,
    captured,
    each_backend,
    fp8,
    ints,
    needs_fp8,
    poisoned,
    randn,
)

import segment_gemm as sg
from segment_gemm.gemm.torch_forms import ragged_k
from segment_gemm.runtime import devices, ops

FORMS = ["2x3", "3x2", "2x2", "3x3"]
each_form = pytest.mark.parametrize("form", FORMS)
LAYOUTS = {
    "rows": lambda t: t,
    "columns": lambda t: t.mT.contiguous().mT,
    "gaps": lambda t: t.repeat_interleave(2, -1)[..., 1::2],
}


def operands(form, ends, length, m=13, k=24, n=10, dtype=HALF):
    """`length` is that of the ragged axis. What lies past the last end is NaN."""
    groups, unused = len(ends), slice(ends[-1] if ends else 0, None)
    a, b = {
        "2x3": ((length, k), (groups, k, n)),
        "3x2": ((groups, m, k), (k, length)),
        "2x2": ((m, length), (length, n)),
        "3x3": ((groups, m, k), (groups, k, n)),
    }[form]
    a, b = randn(*a, dtype=dtype), randn(*b, dtype=dtype)
    for tensor in {"2x3": [a], "3x2": [b.mT], "2x2": [a.mT, b], "3x3": []}[form]:
        tensor[unused] = torch.nan
    return a, b, None if form == "3x3" else ints(ends, torch.int32)


def looped(a, b, offs, bias=None):
    if offs is None:
        return a @ b + (0 if bias is None else bias)
    parts = [slice(*edges) for edges in itertools.pairwise([0, *offs.tolist()])]
    y = a.new_zeros(*[len(parts)] * (a.ndim == b.ndim), a.shape[-2], b.shape[-1])
    y = y + a[..., :0].sum() + b[..., :0].sum()  # so that both have a gradient
    for group, part in enumerate(parts):
        own = 0 if bias is None else bias[group] if bias.ndim == 3 else bias
        if a.ndim == b.ndim:
            y[group] = a[:, part] @ b[part] + own
        elif a.ndim == 2:
            y[part] = a[part] @ b[group] + own
        else:
            y[:, part] = a[group] @ b[:, part] + own
    return y


def check(call, a, b, offs, *bias, **options):
    leaves = [each.detach().requires_grad_() for each in (a, b, *bias)]
    exact = [each.detach().double().requires_grad_() for each in leaves]
    y, want = call(*leaves[:2], offs, *leaves[2:], **options), looped(*exact[:2], offs, *exact[2:])
    assert y.dtype == options.get("out_dtype", a.dtype) and y.is_contiguous()
    grad = randn(*y.shape, dtype=a.dtype)
    got = y, *torch.autograd.grad(y, leaves, grad.to(y.dtype))
    for own, right in zip(
        got, (want, *torch.autograd.grad(want, exact, grad.double())), strict=True
    ):
        assert_rows(own.detach(), right.detach(), 2 + 2 * len(bias))
    return got


@pytest.fixture(
    params=["auto", *[pytest.param(p, marks=pytest.mark.kernels) for p in KERNEL_PATHS]]
)
def path(request, monkeypatch):
    """`grouped_mm` has no backend argument, so this decides what "auto" means."""
    if request.param != "auto":
        monkeypatch.setattr(devices, "path", lambda *args: request.param)
        monkeypatch.setattr(ops, "path_for", lambda *args: request.param)
    ops.programs.clear()
    yield
    ops.programs.clear()


@each_form
@pytest.mark.parametrize("layouts", [("rows", "columns"), ("columns", "rows"), ("gaps", "gaps")])
def test_forms_and_gradients(path, form, layouts):
    sizes = {"m": 16, "k": 24, "n": 8} if "gaps" not in layouts else {}
    ends = [0, 300, 300, 437] if GPU else [0, 9, 9, 14]
    a, b, offs = operands(form, ends, ends[-1] // 8 * 8 + 8, **sizes)
    first = check(sg.grouped_mm, LAYOUTS[layouts[0]](a), LAYOUTS[layouts[1]](b), offs)
    if GPU:  # the same bits again
        torch.manual_seed(0)
        a, b, offs = operands(form, ends, ends[-1] // 8 * 8 + 8, **sizes)
        again = check(sg.grouped_mm, LAYOUTS[layouts[0]](a), LAYOUTS[layouts[1]](b), offs)
        assert all(map(torch.equal, first, again))


@each_form
@pytest.mark.parametrize("ends,length,k", [([], 3, 4), ([0, 0], 0, 4), ([0], 5, 4), ([2, 3], 3, 0)])
def test_nothing_to_multiply(path, form, ends, length, k):
    check(sg.grouped_mm, *operands(form, ends, length, k=k))


@pytest.mark.parametrize(
    "form,shape",
    [("2x3", s) for s in [(10,), (), (3, 1, 10)]]
    + [("3x2", s) for s in [(13, 1), (3, 13, 1)]]
    + [(form, s) for form in ("2x2", "3x3") for s in [(10,), (13, 10), (3, 1, 10)]],
)
def test_bias(form, shape):
    bias = randn(*shape, dtype=torch.float32)
    check(sg.grouped_mm, *operands(form, [4, 4, 9], 11, dtype=torch.float32), bias)


def test_a_row_of_bias_for_each_group_and_a_list_of_weights():
    (a, b, offs), bias = operands("2x3", [4, 4, 9], 11), randn(3, 10)
    want = looped(a.double(), b.double(), offs, bias.double()[:, None])
    assert_rows(sg.grouped_mm(a, b, offs, bias), want, 3)
    assert_rows(sg.grouped_mm(a, list(b), offs, bias), want, 3)


@each_form
def test_a_wider_result(form):
    check(sg.grouped_mm, *operands(form, [4, 9], 9), out_dtype=torch.float32)


@each_form
def test_it_equals_torchs(form):
    a, b, offs = operands(form, [16, 16, 48], 48, 16, 32, 16, torch.bfloat16)
    b = LAYOUTS["columns"](b)
    want = torch.nn.functional.grouped_mm(a, b, offs=offs)
    assert_rows(sg.grouped_mm(a, b, offs=offs), want.float(), 2)


@each_form
@needs_fp8
def test_fp8_has_no_backward(form):
    a, b, offs = operands(form, [16, 32], 32, 16, 32, 16)
    a, b = fp8(*a.shape).requires_grad_(), fp8(*b.shape)
    y = sg.grouped_mm(a, b, offs)
    assert_rows(y.detach(), looped(a.detach().double(), b.double(), offs))
    with pytest.raises(RuntimeError, match="no backward pass"):
        y.sum().backward()


@each_form
def test_compiled(form):
    torch.compiler.reset()
    backend = "inductor" if GPU else "aot_eager"
    compiled = torch.compile(sg.grouped_mm, fullgraph=True, dynamic=True, backend=backend)
    bias = randn(13, 1) if form == "3x2" else randn(10)
    for length in (11, 18):
        check(compiled, *operands(form, [4, 4, length - 2], length), bias)


def test_second_derivatives_and_a_sum():
    a, b, offs = operands("2x3", [4, 9], 9, dtype=torch.float32)

    def second(call, a, b):
        (grad,) = torch.autograd.grad(call(a, b, offs).square().sum(), a, create_graph=True)
        return torch.autograd.grad(grad.sum(), b)[0]

    want = second(looped, a.double().requires_grad_(), b.double().requires_grad_())
    assert_rows(second(sg.grouped_mm, a.requires_grad_(), b.requires_grad_()), want, 4)


def test_a_transposed_weight_gets_a_transposed_gradient():
    a, b, offs = operands("2x3", [4, 9], 9)
    weight = b.mT.contiguous().requires_grad_()
    assert torch.autograd.grad(sg.grouped_mm(a, weight.mT, offs).sum(), weight)[0].is_contiguous()


@each_backend
@pytest.mark.parametrize("spare", [0, 1])  # with none between the groups, Hopper's kernel runs
def test_the_ragged_k_kernel_writes_only_its_output(backend, spare):
    ends = [70, 70, 71, 200] + [200 + i for i in range(300 if GPU else 7)]
    m, n = (264, 520) if GPU else (136, 8)
    a, b, offs = operands("2x2", ends, ends[-1] + 3, m, n=n)
    buffer = poisoned(len(ends) + 2, m + spare, n + 8)
    out = ragged_k(buffer[1:-1, spare:, 8:], a.T.contiguous(), b, offs, backend)
    assert_rows(out, looped(a.double(), b.double(), offs))
    out.fill_(POISON)
    assert (buffer == POISON).all()


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 1416])
def test_bad_ends_on_the_gpu_are_clamped_and_a_graph_follows_new_ones(size):
    a, b, offs = operands("2x2", [10, 20, 30, 500], 500, size, n=size)
    a = a.T.contiguous().T
    graph, got = captured(lambda: sg.grouped_mm(a, b, offs))
    offs.copy_(ints([-5, 300, 100, 2**31 - 1]))
    graph.replay()
    assert_rows(got, looped(a.double(), b.double(), ints([0, 300, 300, 500])))


@pytest.mark.parametrize(
    "a,b,offs,bias,message",
    [
        ((4, 8), (2, 8, 3), None, None, "offs is None"),
        ((2, 4, 8), (2, 8, 3), [1, 2], None, "both are 3-D"),
        ((2, 4, 8), (3, 8, 3), None, None, r"it should be \[2, 8, N\]"),
        ((4, 8), (7, 3), [4], None, r"it should be \[8, N\]"),
        ((2, 4, 8), (8, 3), [3], None, r"offs has shape \(1,\); it should be \(2,\)"),
        ((4, 8), (8, 3), [5, 4], None, "should never decrease"),
        ((4, 8), (8, 3), [9], None, r"offs\[0\] is 9"),
        ((2, 4, 8), (8, 3), [1, 4], None, r"offs\[1\] is 4"),
        ((4, 8), (2, 8, 3), [1, 4], (4, 3), r"it should broadcast to \(2, 1, 3\)"),
        ((2, 4, 8), (2, 8, 3), None, (2, 3), r"it should broadcast to \(2, 4, 3\)"),
    ],
)
def test_bad_arguments(a, b, offs, bias, message):
    offs = None if offs is None else torch.tensor(offs)
    with pytest.raises(ValueError, match=message):
        sg.grouped_mm(randn(*a), randn(*b), offs, bias and torch.ones(bias, device=DEVICE))


def _loss(call, offs):
    return lambda a, b: call(a, b, offs).square().sum()


def _pulled_back(call, a, b, offs):
    y, backward = torch.func.vjp(lambda a, b: call(a, b, offs), a, b)
    with torch.no_grad():
        return backward(y)


def _second_order(call, a, b, offs):
    first = torch.func.grad(_loss(call, offs), (0, 1))
    return torch.func.grad(lambda a, b: first(a, b)[1].square().sum(), (0, 1))(a, b)


TRANSFORMS = {
    "grad": lambda call, a, b, offs: torch.func.grad(_loss(call, offs), (0, 1))(a, b),
    "vjp": _pulled_back,
    "grad of grad": _second_order,
    "jacrev": lambda call, a, b, offs: torch.func.jacrev(call, (0, 1))(a, b, offs),
    "vmap": lambda call, a, b, offs: [
        torch.vmap(call, (-1, None, None))(torch.stack([a, -2 * a], -1), b, offs)
    ],
    "a gradient for each sample": lambda call, a, b, offs: torch.vmap(
        torch.func.grad(_loss(call, offs), (0, 1)), (0, None)
    )(torch.stack([a, a + 1]), b),
}


@each_form
@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_torch_func(form, name):
    a, b, offs = operands(form, [2, 2, 5], 5, m=3, k=4, n=2, dtype=torch.float32)
    ends = None if offs is None else offs.cpu()
    got = TRANSFORMS[name](sg.grouped_mm, a, b, offs)
    want = TRANSFORMS[name](lambda a, b, _: looped(a, b, ends), a, b, offs)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3)


def test_a_batch_of_ends_and_a_bias_under_vmap():
    (a, b, _), bias = operands("2x3", [2, 5], 5, dtype=torch.float32), randn(2, 1, 10).float()
    ends = ints([[2, 5], [0, 3]], torch.int32)
    got = torch.vmap(lambda offs: sg.grouped_mm(a, b, offs, bias))(ends)
    assert_rows(got, torch.stack([looped(a, b, offs, bias) for offs in ends]))
