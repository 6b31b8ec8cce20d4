"""A program replayed on new sizes equals one recorded for them, and the cache is bounded."""

import random
from functools import partial
from unittest import mock

import pytest
import torch
from support import DEVICE, GPUS, KERNEL_PATHS, assert_rows, expected, ints, operands, randn

import segment_gemm as sg
from segment_gemm.moe.routing import Rule, route
from segment_gemm.runtime import cache, devices, ops, sizes

fingerprint = pytest.importorskip("fingerprint") if KERNEL_PATHS else None
pytestmark = pytest.mark.skipif(not KERNEL_PATHS, reason="needs Triton")
FP8 = torch.float8_e4m3fn


def recorded(gpu, call, batches, cached=True):
    """The lines that describe each launch, and how many programs had to be recorded."""

    def forget():
        devices.path.cache_clear()
        ops.programs.clear()

    def each_call():
        for batch in batches:
            call(*batch)
            if not cached:
                ops.programs.clear()

    forget()
    with (
        mock.patch.object(devices, "facts", lambda device: gpu),
        mock.patch.object(ops.Op, "_build", autospec=True, side_effect=ops.Op._build) as build,
    ):
        try:
            return fingerprint.launches_of("", each_call), build.call_count
        finally:
            forget()


def masked(rows, segments):
    x, w = fingerprint.meta(8, rows, 512), fingerprint.meta(8, 1024, 512)
    sg.masked_gemm(x, w, fingerprint.ints(8), expected_rows=segments)


def gemm(n, k, dtype, rows, segments):
    meta, options = fingerprint.meta, {"weight_indices": fingerprint.ints(segments)}
    if dtype == FP8:
        options["x_scale"] = meta(k // 128, rows, dtype=torch.float32).T
    x = meta(rows, k, dtype=FP8 if dtype == FP8 else torch.bfloat16)
    w = fingerprint.weights(dtype, 16, n, k)
    sg.SegmentGEMMWrapper().run(x, w, segments, True, None, fingerprint.ints(segments), **options)


def experts(rows, segments, **options):
    fingerprint.experts(rows, 32, 1024, 512, 4, **options)


CALLS = {
    "gemm": partial(gemm, 4096, 4096, torch.bfloat16),
    "thin n": partial(gemm, 16, 4096, torch.bfloat16),
    "thin k": partial(gemm, 4096, 16, torch.bfloat16),
    "fp8": partial(gemm, 2048, 4096, FP8),
    "4-bit": partial(gemm, 2048, 4096, "mxfp4"),
    "masked": masked,
    "lora": lambda rows, _: fingerprint.lora(rows, 8, 4096, (4096, 1024), 16, ranked=True),
    "fp8 lora": lambda rows, _: fingerprint.quantized_linear(rows, 4096, 4096, FP8),
    "4-bit lora": lambda rows, _: fingerprint.quantized_linear(rows, 4096, 4096, "mxfp4"),
    "experts": experts,
    "fp8 rows": partial(experts, dtype="mxfp4", row_dtype=FP8),
    "fp8 experts with adapters": partial(experts, dtype=FP8, extras=["lora"]),
    "own gate": partial(experts, activation=lambda h: h[:, :512], extras=["lora"]),
    "4-bit experts with adapters": partial(experts, dtype="mxfp4", extras=["lora", "listed"]),
    "router": lambda rows, _: route(fingerprint.meta(rows, 64), Rule(64, 4)),
    "quantize": lambda rows, _: sg.quantize_fp8(fingerprint.meta(rows, 512), (1, 128)),
}


@pytest.mark.parametrize("capability", [89, 90])
@pytest.mark.parametrize("name", CALLS)
def test_a_replay_on_new_sizes_launches_what_a_new_recording_would(name, capability):
    rng = random.Random(name)
    batches = [(int(12000 ** rng.random()), int(40 ** rng.random())) for _ in range(120)]
    replayed, built = recorded(GPUS[capability], CALLS[name], batches)
    fresh, each_built = recorded(GPUS[capability], CALLS[name], batches, cached=False)
    assert replayed == fresh
    assert built < each_built / 2


def test_a_servers_token_counts_need_few_recordings():
    _, built = recorded(GPUS[90], experts, [(tokens, None) for tokens in range(1, 2049)])
    assert built <= 25


@pytest.mark.parametrize("backend", KERNEL_PATHS[:1])
def test_a_replay_still_refuses_what_the_check_would(backend):
    a, b = randn(2, 8, 64), randn(2, 32, 8)

    def add(rows, y_rows, capacity, y=None):
        plan = sg.lora.plan(ints([0]), 2, capacity=capacity, backend=backend)
        y = randn(y_rows, 32) if y is None else y
        sg.lora.add_delta(y, randn(rows, 64), a, b, plan, backend=backend)

    add(5, 5, 8)
    add(1, 1, 8, randn(32).as_strided((1, 32), (0, 1)))
    with pytest.raises(ValueError, match=r"y has shape \(5, 32\); it should be \(6, 32\)"):
        add(6, 5, 8)
    with pytest.raises(ValueError, match="serves at most 5"):
        add(6, 6, 5)
    with pytest.raises(ValueError, match="should be distinct"):
        add(2, 2, 8, randn(32).expand(2, 32))


@pytest.mark.gpu
def test_results_are_right_at_every_new_count():
    (x, w), rng = operands(3000, 8, 512, 256), random.Random(0)
    for rows in rng.sample(range(1, 3000), 200):
        lens = [rows // 3, 0, rows // 2]
        got = sg.SegmentGEMMWrapper().run(x[:rows], w, 3, True, None, ints(lens))
        assert_rows(got, expected(x[:rows], w, lens))


def test_whatever_reads_a_size_as_a_number_leaves_a_guard():
    trace = sizes.Trace()
    rows, count = trace.input(10), trace.input(3)
    trace.output(min(rows, 64) * len(range(count)) + round(rows / 4))
    evaluate = sizes.define(trace.source([rows]), "evaluate", {})
    assert evaluate([20, 3]) == ((20,), (65,))
    assert evaluate([65, 3]) == 0 and evaluate([20, 4]) == 1


def test_the_cache_drops_its_oldest_entries_one_at_a_time():
    entries = cache.Cache(100)
    for key in range(12):
        entries.put(key, "value", 10)
    assert [key for key in range(12) if entries.get(key)] == list(range(2, 12))
    entries.put("large", "value", 35)
    assert [key for key in range(12) if entries.get(key)] == list(range(6, 12))
    assert entries.nbytes == 95


@pytest.mark.gpu
def test_grouped_gemm_on_changing_problems_stays_within_the_cache(monkeypatch):
    monkeypatch.setattr(ops.programs, "max_bytes", 4 * 2**20)
    x, w = randn(64, 64), randn(64, 64)
    for rows in range(1, 40):
        got = sg.grouped_gemm([x[:8]] * 255 + [x[:rows]], [w] * 256)
        assert_rows(got[-1], x[:rows].float() @ w.float())
    assert 2**20 < ops.programs.nbytes <= 4 * 2**20 and got[-1].device == DEVICE
