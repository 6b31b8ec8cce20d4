"""Bad arguments raise before anything is written, and say what is wrong."""

import subprocess
import sys

import pytest
import torch
from support import DEVICE, HALF, POISON, ints, operands, poisoned, randn

import segment_gemm as sg

CASES = [
    (lambda: {"x": [[1.0]]}, TypeError, "x is a list"),
    (lambda: {"x": torch.ones(8, 32).numpy()}, TypeError, "x is a ndarray"),
    (lambda: {"x": randn(8, 32).double()}, TypeError, "x has dtype torch.float64"),
    (lambda: {"x": randn(1, 8, 32)}, ValueError, r"x has shape \(1, 8, 32\); it should be 2-D"),
    (lambda: {"weights": randn(2, 16, 32).float()}, TypeError, "weights has dtype torch.float32"),
    (lambda: {"weights": randn(2, 16, 32).to("meta")}, ValueError, "weights is on meta"),
    (lambda: {"weights": randn(2, 32, 16)}, ValueError, r"should be \[E, N, 32\]"),
    (lambda: {"weight_column_major": False}, ValueError, r"should be \[E, 32, N\]"),
    (lambda: {"x": randn(1, 32).expand(2**30 + 1, 32)}, ValueError, "no axis should be longer"),
    (lambda: {"batch_size": 2.5}, TypeError, "batch_size is a float"),
    (lambda: {"batch_size": -1}, ValueError, "batch_size is -1"),
    (lambda: {"batch_size": 3}, ValueError, "seg_lens has 2 entries; it should have at least 3"),
    (lambda: {"batch_size": 3, "seg_lens": ints([1, 1, 1])}, ValueError, "at most the 2 weights"),
    (lambda: {"out": randn(8, 17)}, ValueError, r"out has shape \(8, 17\); it should be \(8, 16\)"),
    (lambda: {"out": randn(1, 16).expand(8, 16)}, ValueError, "elements should be distinct"),
    (lambda: {"x": (x := randn(8, 32)), "out": x[:, 16:]}, ValueError, "out shares memory with x"),
    (lambda: {"seg_lens": None}, ValueError, "seg_lens and seg_indptr are both None"),
    (lambda: {"seg_lens": [4, 4]}, TypeError, "seg_lens is a list"),
    (lambda: {"seg_lens": torch.ones(2)}, TypeError, "seg_lens has dtype torch.float32"),
    (lambda: {"seg_lens": torch.tensor([5, -1])}, ValueError, r"seg_lens\[1\] is -1"),
    (lambda: {"seg_lens": torch.tensor([5, 4])}, ValueError, "seg_lens sums to 9"),
    (lambda: {"seg_indptr": torch.tensor([0, 5, 4])}, ValueError, r"seg_indptr\[2\] is 4, after 5"),
    (lambda: {"seg_indptr": torch.tensor([0, 5, 9])}, ValueError, r"seg_indptr\[2\] is 9"),
    (lambda: {"weight_indices": torch.tensor([0, 2])}, ValueError, r"weight_indices\[1\] is 2"),
    (lambda: {"weight_indices": ints([0, -2]), "check": True}, ValueError, r"indices\[1\] is -2"),
    (lambda: {"seg_lens": ints([4096, -4096]), "check": True}, ValueError, r"lens\[0\] is 4096"),
    (lambda: {"x_scale": torch.ones(())}, ValueError, "x_scale is for FP8 operands"),
]


@pytest.mark.parametrize("change,error,message", CASES, ids=[case[2] for case in CASES])
def test_bad_arguments(change, error, message):
    x, w = operands(8, 2, 16, 32)
    good = {"x": x, "weights": w, "batch_size": 2, "weight_column_major": True}
    good |= {"out": poisoned(8, 16), "seg_lens": ints([4, 4])}
    for check in (False, True):  # a kept call must not let a bad one through
        sg.SegmentGEMMWrapper().run(**good, check=check)
    good["out"].fill_(POISON)
    with pytest.raises(error, match=message):
        sg.SegmentGEMMWrapper().run(**good | change())
    assert (good["out"] == POISON).all()


def test_overlap_is_seen_in_a_repeated_call():
    x, w = operands(8, 1, 32, 32)
    sg.SegmentGEMMWrapper().run(x, w, 1, True, torch.empty_like(x), ints([8]))
    with pytest.raises(ValueError, match="out shares memory with x"):
        sg.SegmentGEMMWrapper().run(x, w, 1, True, x, ints([8]))


@pytest.mark.parametrize(
    "call,error,message",
    [
        (lambda: sg.SegmentGEMMWrapper(backend="cutlass"), ValueError, "backend is 'cutlass'"),
        (lambda: sg.grouped_mm(randn(4, 8), randn(7, 8), offs=ints([4])), ValueError, "mat_b has"),
        (lambda: sg.grouped_mm(randn(4, 8), randn(1, 8, 8), offs=ints([1, 4])), ValueError, "offs"),
        (lambda: sg.pad_segments(ints([0, 4]), 0, 4), ValueError, "multiple is 0"),
        (lambda: sg.pad_segments(torch.tensor([0, 5]), 2, 4), ValueError, r"seg_indptr\[1\] is 5"),
        (lambda: sg.pad_segments(ints([0] * 4, torch.int32), 2**30, 4), ValueError, "as int64"),
        (lambda: sg.warmup((8, 64, 64), HALF, device=DEVICE), ValueError, "list of 3-D shapes"),
        (lambda: sg.warmup([(8, 64, 64)], torch.int8), TypeError, "dtype is torch.int8"),
    ],
)
def test_other_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_cpu_path_needs_no_triton_and_touches_no_gpu():
    program = """
import sys
sys.modules.update(triton=None, transformers=None, flashinfer=None)
import torch, segment_gemm as sg
y = sg.grouped_mm(torch.ones(3, 4), torch.ones(1, 4, 2), offs=torch.tensor([3]))
print(y.sum().item(), torch.cuda.is_initialized())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["24.0", "False"], done.stderr
