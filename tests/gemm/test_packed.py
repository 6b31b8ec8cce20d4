"""`pack_4bit`, and the segment GEMM on its weights against the formats' formulas in fp32."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from random_4bit import KINDS, Stored, stored
from support import (
    DEVICE,
    FACTS,
    GPU,
    H100,
    HALF,
    KERNEL_PATHS,
    POISON,
    assert_rows,
    captured,
    each_backend,
    expected,
    ints,
    poisoned,
    randn,
    run,
    warmed,
)

import segment_gemm as sg
from segment_gemm.runtime import ops
from segment_gemm.scheduler import formats
from segment_gemm.scheduler import gemm as scheduler
from segment_gemm.scheduler.tiles import Tile

# Without a GPU, both kernel paths run the same kernel.
BACKENDS = ["torch", *(pytest.param(path, marks=pytest.mark.kernels) for path in KERNEL_PATHS[:1])]
both_backends = pytest.mark.parametrize("backend", BACKENDS)
each_kind = pytest.mark.parametrize("kind", KINDS)
each_dtype = pytest.mark.parametrize("dtype", [torch.half, torch.float32] + [torch.bfloat16] * GPU)


def read_back(backend, weights, dtype):
    """The first weight as the GEMM sees it, each element on its own."""
    _, n, k = weights.shape
    x, out = torch.eye(k, dtype=dtype, device=DEVICE), poisoned(k, n, dtype=torch.float32)
    return run(backend, x, weights, [k], out=out).T


@each_kind
@pytest.mark.parametrize("k", [2, 32, 130, 384, 416])
def test_packing_loses_nothing(kind, k):
    source = stored(kind, 3, 5, k)
    torch.testing.assert_close(source.pack().dequantize(), source.values(), rtol=2e-7, atol=0)


@both_backends
@each_dtype
@each_kind
def test_every_code_in_every_place(backend, dtype, kind):
    source = stored(kind, 1, 16, 160)
    source.codes[0] = (torch.arange(16)[:, None] + torch.randint(16, (160,))) % 16
    if source.zero_points is not None:
        source.zero_points[0, :, 0] = torch.arange(16)
    got, rounding = read_back(backend, source.pack(), dtype), torch.finfo(dtype).eps
    torch.testing.assert_close(got, source.values()[0], rtol=2 * rounding, atol=0)


def _every_e8m0():
    """Each row has a byte and one a little below it, down to the smallest and up to NaN."""
    high = torch.arange(256)[:, None]
    source = stored("mxfp4", 1, 256, 64)
    source.scales[0] = torch.cat([high, (high - 9).clamp(min=0)], 1)
    source.codes[0, 253:] &= 0b1011  # the larger values would overflow fp32
    return source


def _every_e4m3():
    source = stored("nvfp4", 1, 256, 32)
    source.scales.view(torch.uint8)[0] = torch.stack(
        [torch.arange(256), torch.full((256,), 126)], 1
    )
    return source


def _extreme_int4(kind):
    source, limits = stored(kind, 1, 8, 64), torch.finfo(KINDS[kind][2])
    top = min(limits.max, 2.0**123)
    sizes = [top, -top, limits.tiny, limits.tiny * limits.eps, 0, -1, torch.nan, 1]
    source.scales[0] = torch.tensor(sizes)[:, None] * torch.tensor([1, 2**-7])
    return source


@both_backends
@each_dtype
@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "g32", "g32 zp"])
def test_extreme_scales(backend, dtype, kind):
    makers = {"mxfp4": _every_e8m0, "nvfp4": _every_e4m3}
    source = makers[kind]() if kind in makers else _extreme_int4(kind)
    want = source.values()[0]
    want[want.isnan().any(1)] = torch.nan  # as in any product with a NaN among the weights
    got, rounding = read_back(backend, source.pack(), dtype), torch.finfo(dtype).eps
    torch.testing.assert_close(got, want, rtol=2 * rounding, atol=2.0**-149, equal_nan=True)


@both_backends
def test_the_scale_of_a_group_of_zeros_costs_its_row_no_precision(backend):
    source = stored("mxfp4", 1, 4, 64)
    source.codes[..., :32], source.scales[..., 0], source.scales[..., 1] = 8, 250, 60
    assert torch.equal(read_back(backend, source.pack(), torch.half), source.values()[0])


@each_backend
@pytest.mark.parametrize("kind,k", [("mxfp4", 288), ("nvfp4", 80), ("g128", 384), ("g64 zp", 70)])
def test_segments_of_every_sort(backend, kind, k):
    source, lens, indices = stored(kind, 3, 70, k), [3, 0, 21, 2, 1, 4], [2, 0, 1, -1, 3, 2]
    x, buffer = randn(34, 2 * k)[:, ::2], poisoned(36, 90)
    x[5, 7] = torch.nan
    out = run(backend, x, source.pack(), lens, [2, 0, 1, -1, 0, 2], buffer[1:-1, 9:79])
    assert_rows(out, expected(x, source.values(), lens, [2, 0, 1, -1, 0, 2], POISON), 2)
    out.fill_(POISON)
    assert (buffer == POISON).all()
    if GPU:  # on the CPU, a bad index raises
        got = run(backend, x, source.pack(), lens, indices)
        assert_rows(got, expected(x, source.values(), lens, indices), 2)


@pytest.mark.kernels
@pytest.mark.skipif(not KERNEL_PATHS, reason="needs Triton")
@pytest.mark.parametrize(
    "tile",
    dict.fromkeys(
        tile
        for path in KERNEL_PATHS
        for tile in scheduler.candidates(
            scheduler.GemmProblem(1, 1, 264, 544, formats.W4A16), FACTS, path
        )
    ),
    ids=str,
)
@pytest.mark.parametrize("kind", KINDS if GPU else ["g32 zp"])
def test_every_tile(monkeypatch, tile, kind):
    monkeypatch.setattr(scheduler, "tile_for", lambda *args: tile)
    source, lens = stored(kind, 2, tile.n + 8, 544 if GPU else 32), [tile.m + 1, 2]
    x = randn(tile.m + 5, source.codes.shape[2])
    ops.programs.clear()
    got = run(KERNEL_PATHS[0], x, source.pack(), lens)
    ops.programs.clear()
    assert_rows(got, expected(x, source.values(), lens), 2)


@pytest.mark.kernels
@pytest.mark.skipif(not KERNEL_PATHS, reason="needs Triton")
@pytest.mark.parametrize("kind,k", [("g128", 640), ("g128 zp", 384), ("g64", 128), ("nvfp4", 592)])
def test_slices_of_k_that_end_early_or_are_empty(monkeypatch, kind, k):
    tile = Tile("pointer", 2, 32, formats.PACKED_K, stages=4, swap_ab=True, k_slices=4)
    monkeypatch.setattr(scheduler, "tile_for", lambda *args: tile)
    source, x = stored(kind, 2, 40, k), randn(5, k + 512)
    x[:, k:] = torch.nan
    ops.programs.clear()
    got = run(KERNEL_PATHS[0], x[:, :k], source.pack(), [3, 1])
    ops.programs.clear()
    assert_rows(got, expected(x[:, :k], source.values(), [3, 1]), 2)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [8, 200, 1608])
@pytest.mark.parametrize("mean", [40, 150])
def test_segments_of_every_length_up_to_several_tiles(k, mean):
    source, lens = stored("mxfp4", 3, 904, k), torch.randperm(2 * mean).tolist()
    indices = torch.randint(-1, 4, (2 * mean,)).tolist()
    x, buffer = randn(sum(lens) + 9, k), poisoned(sum(lens) + 11, 920)
    x[100, 3] = torch.nan
    out = run("auto", x, source.pack(), lens, indices, buffer[1:-1, 8:-8])
    assert_rows(out, expected(x, source.values(), lens, indices, POISON), 2)
    out.fill_(POISON)
    assert (buffer == POISON).all()


@pytest.mark.parametrize("group,k", [(256, 640), (96, 192), (50, 50), (4096, 200)])
def test_longer_groups_repeat_their_scale(group, k):
    codes = torch.randint(16, (2, 3, k), dtype=torch.uint8, device=DEVICE)
    scales = randn(2, 3, -(-k // group))
    source = Stored(codes, scales, "int4", group, codes[..., : scales.shape[2]], randn(2).float())
    torch.testing.assert_close(source.pack().dequantize(), source.values(), rtol=2e-7, atol=0)


@each_kind
def test_a_part_is_exact_and_can_be_put_in_a_bank(kind):
    whole, rows = stored(kind, 3, 6, 400).pack(), [4, 0, 5]
    part = whole.part(range(2, 3), rows, range(128, 400))
    bank = sg.PackedWeights((2, 3, 272), whole.encoding, DEVICE)
    bank.put(1, part)
    assert torch.equal(bank.dequantize()[1], whole.dequantize()[2, rows, 128:])


@each_kind
def test_the_weights_stay_4_bit(kind):
    source = stored(kind, 2, 64, 2048)
    given = source.codes.numel() / 2 + source.scales.nbytes
    assert sum(buffer.nbytes for buffer in source.pack().buffers()) < 1.12 * given


def test_saved_weights_open_again():
    weights = stored("g64 zp", 2, 3, 128).pack()
    state = safetensors.torch.load(safetensors.torch.save(weights.state_dict()))
    (loaded := sg.PackedWeights(weights.shape, weights.encoding, DEVICE)).load_state_dict(state)
    torch.save(weights.state_dict(), file := io.BytesIO())
    assigned = sg.PackedWeights(weights.shape, weights.encoding, "meta")
    assigned.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)
    for each in (loaded, assigned, pickle.loads(pickle.dumps(weights)), copy.deepcopy(weights)):
        assert torch.equal(each.half().dequantize(), weights.dequantize())


# The words and scales of a row of the codes 1, 2, 9 and 15 in turn, and the scale that each 32 of K
# then has. Users have saved such weights, so these never change.
VERSION_1 = {
    "mxfp4": ([0x2049, 0x0492, 0xF249, 0xFFFF], [0x40000000, 0xFEFDFCFB], [0.5, 1, 2, 4]),
    "nvfp4": (
        [0x2049, 0x0492, 0xF249, 0xFFFF],
        [0x43000000, 0xB0B0A8A8, 0xC0C0B8B8],
        [0.5, 1, 2, 4],
    ),
    "int4-g64-bf16": ([0x1111, 0x2222, 0x9999, 0xFFFF], [0x3F800000, 0x40003F80], [1, 1, 2, 2]),
    "int4-g128-fp16-zp": ([0x1111, 0x2222, 0x9999, 0xFFFF], [0x3F800000, 0x00084000], [2] * 4),
}


@pytest.mark.parametrize("encoding", VERSION_1)
def test_weights_saved_in_layout_1_keep_their_values(encoding):
    words, scales, by_slice = VERSION_1[encoding]
    text = f'{{"version": 1, "encoding": "{encoding}", "shape": [1, 1, 128]}}'
    state = {
        "words": torch.tensor(words * 8).short().view(1, 1, 32),
        "scales": torch.tensor(scales).int().view(1, -1, 1),
        "_extra_state": torch.tensor(list(text.encode()), dtype=torch.uint8),
    }
    (weights := sg.PackedWeights((1, 1, 128), encoding)).load_state_dict(state)
    codes = torch.tensor([-7, -6, 1, 7] if "int4" in encoding else [0.5, 1, -0.5, -6]).repeat(8)
    assert torch.equal(weights.dequantize().view(4, 32), torch.tensor(by_slice)[:, None] * codes)


@pytest.mark.parametrize("change", ["version", "encoding", "depth", "no version", "cast"])
def test_another_layout_is_refused_before_anything_is_loaded(change):
    weights = stored("g32", 2, 3, 128).pack()
    other = stored(
        "mxfp4" if change == "encoding" else "g32", 2, 3, 96 if change == "depth" else 128
    )
    other = other.pack()
    other.version += change == "version"
    state, before = other.state_dict(), weights.dequantize()
    if change == "no version":
        del state["_extra_state"]
    if change == "cast":
        state["scales"] = state["scales"].half()
    with pytest.raises((ValueError, TypeError), match=r"_extra_state|scales has dtype"):
        weights.load_state_dict(state, strict=False)
    assert torch.equal(weights.dequantize(), before)


def _bytes(*shape, value=0):
    return torch.full(shape, value, dtype=torch.uint8)


@pytest.mark.parametrize(
    "change,error,message",
    [
        ({"format": "fp4"}, ValueError, "format is 'fp4'"),
        ({"codes": _bytes(2, 3, 64).int()}, TypeError, "codes has dtype torch.int32"),
        ({"codes": _bytes(3, 64)}, ValueError, "codes has shape .* 3-D"),
        ({"codes": _bytes(2, 3, 0)}, ValueError, "K is 0"),
        ({"scales": torch.ones(2, 4, 4)}, ValueError, r"it should be \(2, 3, 4\)"),
        ({"scales": torch.ones(2, 3, 3)}, ValueError, "pass group_size"),
        ({"scales": torch.ones(2, 3, 8)}, ValueError, "group size is 16"),
        ({"group_size": 64}, ValueError, r"it should be \(2, 3, 2\)"),
        ({"format": "mxfp4"}, TypeError, "scales has dtype torch.float32"),
        ({"zero_points": _bytes(2, 3, 2)}, ValueError, "zero_points has shape"),
        ({"zero_points": _bytes(2, 3, 4, value=0x88)}, ValueError, "zero_points holds 136"),
        ({"global_scale": torch.ones(3)}, ValueError, "global_scale has shape"),
        (
            {"format": "mxfp4", "scales": _bytes(2, 3, 4), "zero_points": _bytes(2, 3, 4)},
            ValueError,
            "zero_points is for int4",
        ),
        (
            {"format": "mxfp4", "scales": _bytes(2, 3, 2), "group_size": 64},
            ValueError,
            "for mxfp4 it should be 32",
        ),
    ],
)
def test_bad_arguments_of_pack(change, error, message):
    good = {"codes": _bytes(2, 3, 64), "scales": torch.ones(2, 3, 4), "format": "int4"}
    with pytest.raises(error, match=message):
        sg.pack_4bit(**good | change)


def test_bad_arguments_of_the_gemm():
    weights, x = stored("g32", 2, 8, 96).pack(), randn(4, 96)
    gemm, lens = sg.SegmentGEMMWrapper(), ints([2, 2])
    with pytest.raises(ValueError, match=r"weights has shape \(2, 8, 96\); for x of shape"):
        gemm.run(randn(4, 128), weights, 2, True, seg_lens=lens)
    with pytest.raises(ValueError, match="so pass True"):
        gemm.run(x, weights, 2, False, seg_lens=lens)
    for scale in ("x_scale", "w_scale"):
        with pytest.raises(ValueError, match=f"{scale} is for FP8"):
            gemm.run(x, weights, 2, True, seg_lens=lens, **{scale: randn(2).float()})
    with pytest.raises(TypeError, match="mat_b is a PackedWeights"):
        sg.grouped_mm(x, weights, offs=lens)
    weights.scales = weights.scales[:, 1:]
    with pytest.raises(ValueError, match=r"weights\.scales has shape"):
        gemm.run(x, weights, 2, True, seg_lens=lens)


def test_compiled():
    source, x, lens = stored("mxfp4", 2, 24, 96), randn(9, 96), ints([4, 5])
    weights, gemm = source.pack(), sg.SegmentGEMMWrapper()
    call = torch.compile(gemm.run, fullgraph=True, backend="aot_eager")
    assert_rows(call(x, weights, 2, True, seg_lens=lens), expected(x, source.values(), [4, 5]))


@pytest.mark.skipif(not KERNEL_PATHS, reason="needs Triton")
def test_explain_names_a_tile_that_warmup_compiles(monkeypatch):
    weights = stored("g128", 8, 264, 1024).pack()
    sg.warmup([weights], HALF, backend="torch")
    tiles = set()
    monkeypatch.setattr("segment_gemm.kernels.gemm.segment_gemm", lambda *args: tiles.add(args[2]))
    warmed(H100, sg.warmup, [weights], HALF)
    rows = [randn(count, 1024) for count in (1, 16, 40, 100, 5000, 50000)]
    choices = [sg.explain(x, weights, count, True, gpu="H100") for x in rows for count in (2, 8)]
    assert {choice.tile for choice in choices} <= tiles
    assert {choice.tile.kernel for choice in choices} == {"pointer", "gluon", "split"}
    assert all("4-bit" in choice.reason for choice in choices)


@pytest.mark.gpu
def test_a_graph_follows_new_segments():
    source, x, lens = stored("nvfp4", 4, 200, 528), randn(300, 528), ints([75] * 4)
    weights, gemm = source.pack(), sg.SegmentGEMMWrapper()
    graph, got = captured(lambda: gemm.run(x, weights, 4, True, seg_lens=lens))
    lens.copy_(ints([1, 0, 280, 9]))
    graph.replay()
    assert_rows(got, expected(x, source.values(), [1, 0, 280, 9]), 2)
