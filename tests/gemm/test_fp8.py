"""FP8 operands against the fp32 product of their dequantised values, and `quantize_fp8`."""

from dataclasses import replace

import pytest
import torch
from support import (
    DEVICE,
    FACTS,
    GPU,
    GPUS,
    KERNEL_PATHS,
    POISON,
    assert_rows,
    dequantized,
    each_backend,
    every_tile,
    expected,
    fp8,
    gemm_call,
    ints,
    needs_fp8,
    poisoned,
    randn,
    run_tile,
    scales,
    scratch_of,
)

import segment_gemm as sg
from segment_gemm.gemm.quantize import BLOCKS
from segment_gemm.scheduler import formats, path_for

pytestmark = needs_fp8
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FORMS = [
    ("none", "none"),
    ("tensor", "weight"),
    ("row", "channel"),
    ("block", "block"),
    ("block", "channel"),
]
ROUNDINGS = 2 if GPU else 1  # wgmma sums each 128 of K with about 14 bits


def scales_for(x, w, forms):
    (m, k), (count, n, _) = x.shape, w.shape
    x_shape = {"tensor": (), "row": (m, 1), "block": (m, -(-k // 128))}.get(forms[0])
    w_shape = {
        "weight": (count,),
        "channel": (count, n, 1),
        "block": (count, -(-n // 128), -(-k // 128)),
    }
    return [None if shape is None else scales(*shape) for shape in (x_shape, w_shape.get(forms[1]))]


def check(backend, x, w, lens, forms, column_major=True, listed=False):
    x_scale, w_scale = scales_for(x, w, forms)
    want = expected(dequantized(x, x_scale), dequantized(w, w_scale), lens, rest=POISON)
    if not column_major:
        w = w.mT.contiguous()
        w_scale = w_scale.mT.contiguous() if forms[1] in ("channel", "block") else w_scale
    args = (
        x,
        [each.clone() for each in w] if listed else w,
        len(lens),
        column_major,
        poisoned(*want.shape),
    )
    got = sg.SegmentGEMMWrapper(backend=backend).run(
        *args, ints(lens), x_scale=x_scale, w_scale=w_scale
    )
    assert_rows(got, want, ROUNDINGS)


@each_backend
@pytest.mark.parametrize("forms", FORMS, ids="-".join)
@pytest.mark.parametrize("column_major", [True, False])
def test_every_form_of_scale(backend, forms, column_major):
    check(backend, fp8(12, 272), fp8(3, 144, 272), [3, 0, 8], forms, column_major)


@each_backend
@pytest.mark.parametrize("n,k", [(1, 1), (130, 129), (8, 16)])
@pytest.mark.parametrize("dtypes", [(E5M2, E5M2), (E4M3, E5M2)], ids=str)
def test_callers_never_pad(backend, n, k, dtypes):
    check(
        backend,
        fp8(5, k, dtype=dtypes[0]),
        fp8(2, n, k, dtype=dtypes[1]),
        [2, 3],
        ("block", "block"),
    )


@each_backend
@pytest.mark.parametrize("length", [3] + [1500] * GPU)
def test_listed_weights(backend, length):
    check(
        backend,
        fp8(2 * length, 528),
        fp8(2, 1032 if GPU else 24, 528),
        [length] * 2,
        ("block", "block"),
        listed=True,
    )


@pytest.mark.kernels
@pytest.mark.parametrize(
    "tile",
    dict.fromkeys(
        every_tile(FACTS, formats.FP8) + every_tile(replace(FACTS, gluon=False), formats.FP8)
        if KERNEL_PATHS
        else ()
    ),
    ids=str,
)
def test_forced_tile(tile):
    lens, indices = [tile.m + 1, 1], [2, -1]
    if GPU:
        lens, indices = (
            lens + [0, 2, 63, 65, 17 * tile.m + 3, 40 * tile.m],
            indices + [1, 3, 0, 1, 0, 2],
        )
    x, w = fp8(sum(lens), 784 if GPU else 144), fp8(3, 648 if GPU else 136, 784 if GPU else 144)
    for forms in FORMS if GPU else FORMS[3:4]:
        given, out = scales_for(x, w, forms), poisoned(len(x), w.shape[1])
        run_tile(tile, gemm_call(out, x, w, ints(lens), ints(indices), given))
        assert_rows(out, expected(*map(dequantized, (x, w), given), lens, indices), ROUNDINGS)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [5, 40, 3000])
def test_a_long_sum_keeps_its_bits_and_no_copy_is_made(length):
    x, w = randn(2 * length, 14336).abs().to(E4M3), randn(2, 1024, 14336).abs().to(E4M3)
    check("auto", x, w, [length] * 2, ("block", "block"))
    args = x, w, 2, True, poisoned(2 * length, 1024), ints([length] * 2)
    assert scratch_of(sg.SegmentGEMMWrapper().run, *args) < 2**20
    assert_rows(args[4], expected(x, w, [length] * 2))


def test_weights_stored_as_bytes_and_the_default_result():
    x, w = fp8(4, 32), fp8(1, 16, 32)
    got = sg.SegmentGEMMWrapper().run(x, w.view(torch.uint8).view(E4M3), 1, True, None, ints([4]))
    assert got.dtype == torch.bfloat16
    assert_rows(got, expected(x, w, [4]))


@each_backend
@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize("shape", [(130, 200), (2, 3, 2100), (0, 8)], ids=str)
def test_quantize(backend, block, shape):
    x = randn(*shape[:-1], shape[-1] + 3)[..., 3:] * 10
    x[..., : 128 if shape[-1] < 2000 else None] *= (
        torch.arange(shape[-2], device=DEVICE)[:, None] >= 128
    )
    x[..., -1:, :] = randn(shape[-1])
    values, scale = sg.quantize_fp8(x, block, backend=backend)
    reference = sg.quantize_fp8(x, block, backend="torch")
    assert (values.dtype, values.shape, scale.dtype) == (E4M3, x.shape, torch.float32)
    assert torch.equal(scale, reference[1]) and scale.isfinite().all() and (scale > 0).all()
    assert (values.float()[x == 0] == 0).all()
    if GPU or backend == "torch":  # the interpreter rounds to FP8 wrongly
        assert torch.equal(values.float(), reference[0].float())
        step = dequantized(torch.full_like(x, 2.0**-9), scale)
        assert ((dequantized(values, scale) - x).abs() <= x.abs().float() / 16 + step).all()


@each_backend
def test_quantize_by_hand(backend):
    x = torch.tensor([[896.0, -2, torch.nan], [0, 0, 0]], device=DEVICE)
    values, scale = sg.quantize_fp8(x, (1, 128), backend=backend)
    assert scale.flatten().tolist() == pytest.approx([2, 1])
    assert values.float()[:, :2].tolist() == [[448, -1], [0, 0]]
    assert values.float()[0, 2].isnan() or not (GPU or backend == "torch")


def test_fp8_traces():
    def forward(x, w, lens):
        (x, x_scale), (w, w_scale) = sg.quantize_fp8(x, (1, 128)), sg.quantize_fp8(w, (128, 128))
        return sg.SegmentGEMMWrapper().run(
            x, w, 2, True, None, lens, x_scale=x_scale, w_scale=w_scale
        )

    torch.compiler.reset()
    compiled = torch.compile(forward, fullgraph=True, backend="inductor" if GPU else "aot_eager")
    x, w, lens = randn(6, 256), randn(2, 128, 256), ints([2, 4])
    assert torch.equal(compiled(x, w, lens), forward(x, w, lens))
    for call in (forward, compiled):
        y = call(x.requires_grad_(), w, lens)
        assert torch.equal(y, forward(x.detach(), w, lens))
        with pytest.raises(RuntimeError, match="no backward pass"):
            y.sum().backward()


@pytest.mark.parametrize(
    "change,error,message",
    [
        (
            lambda: {"x_scale": scales(4)},
            ValueError,
            r"\(4, 1\) for each row, \(4, 2\) for 1x128 blocks",
        ),
        (lambda: {"w_scale": scales(2, 2, 1)}, ValueError, r"\(2, 16, 1\) for each output channel"),
        (lambda: {"x_scale": 1.0}, TypeError, "x_scale is a float"),
        (lambda: {"w_scale": randn(2)}, TypeError, "w_scale has dtype .* should be torch.float32"),
        (lambda: {"weights": randn(2, 16, 256)}, TypeError, "should be torch.float8_e4m3fn or"),
    ],
)
def test_bad_arguments(change, error, message):
    good = {
        "x": fp8(4, 256),
        "weights": fp8(2, 16, 256),
        "batch_size": 2,
        "weight_column_major": True,
    }
    with pytest.raises(error, match=message):
        sg.SegmentGEMMWrapper().run(**good | change(), seg_lens=ints([2, 2]))


def test_other_refusals():
    with pytest.raises(ValueError, match=r"FP8 needs compute capability 8\.9 or higher, but A100"):
        path_for("auto", GPUS[80], formats.FP8)
    assert path_for("auto", GPUS[89], formats.FP8) == "sm80"
    with pytest.raises(ValueError, match=r"block is \(64, 64\)"):
        sg.quantize_fp8(randn(4, 4), (64, 64))
