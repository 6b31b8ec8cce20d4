"""`explain` names what the call launches, for any GPU, and refuses what the call refuses."""

import re
from functools import partial
from unittest import mock

import pytest
import torch
from support import DEVICE, GPU, KERNEL_PATHS, Layer, meta_lora, randn

import segment_gemm as sg
from segment_gemm.runtime import devices, ops
from segment_gemm.runtime.program import Program
from segment_gemm.runtime.rehearsal import meta
from segment_gemm.scheduler import gpus

pytest.importorskip("triton")
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
E, H, INNER, TOP_K = 32, 2048, 1024, 4
GEMMS = {"expert_gemm", "tma_gemm", "gluon_gemm", "gluon_packed_gemm"}
KERNELS = {
    "shrink": {"shrink"},
    "expand": {"expand"},
    "base GEMM": {"torch", "base_product"},
    "base GEMM and expand": {"gluon_gemm"},
    "sum": {"sum_base", "add_splits"},
    "affine": {"rescale"},
    "widen scales": {"widen_ue8m0"},
    "sort": {"count_keys", "place_keys"},
    "quantize": {"quantize"},
    "activation": {"torch"},
    "combine": {"combine"},
    "group": {"list_groups"},
    "adapters and gate": {"adapt_groups"},
    "GEMM": GEMMS,
    "up GEMM": GEMMS,
    "down GEMM": GEMMS,
}
TILED = {
    "expert_gemm": "pointer",
    "shrink": "pointer",
    "adapt_groups": "pointer",
    "expand": "pointer",
    "tma_gemm": "tma",
    "base_product": "tma",
    "gluon_gemm": "gluon",
    "gluon_packed_gemm": "gluon",
}


def launched(gpu, call):
    """What the call itself launches on that GPU, by way of its symbolic trace and the cache."""
    found, facts = [], devices.asked_about(gpu, None)

    def run(program, tensors, addresses, values):
        found.extend(program.with_values(values).launches)

    def forget():
        devices.path.cache_clear()
        ops.programs.clear()

    forget()
    with (
        mock.patch.object(devices, "facts", lambda _: facts),
        mock.patch.object(Program, "load", lambda p: p.map_sizes(lambda s: s.trace.output(s))),
        mock.patch.object(Program, "run", run),
    ):
        try:
            call()
        finally:
            forget()
    return found


def assert_names(explanation, launches):
    assert all(step.kernel in KERNELS[step.name] and step.reason for step in explanation.launches)
    steps = [step for step in explanation.launches if step.kernel != "torch"]
    assert len(steps) > 1
    for step, launch in zip(steps, launches, strict=True):
        assert (step.kernel, step.grid) == (launch.kernel.fn.__name__, launch.grid)
        assert (step.tile and step.tile.kernel) == TILED.get(step.kernel)
        if step.tile:
            for side in "mnk":
                size = getattr(step.tile, side)
                assert launch.constants.get(f"BLOCK_{side.upper()}", size) == size


def projection(rows, k=4096, widths=(4096, 1024, 1024), dtype=BF16, slots=8):
    return {
        "x": meta(dtype, rows, k),
        "weight": meta(dtype, sum(widths), k),
        "a": [meta(dtype, slots, 16, k) for _ in widths],
        "b": [meta(dtype, slots, width, 16) for width in widths],
        "plan": sg.lora.plan(meta(torch.int32, rows), slots),
    }


def layer(tokens, kind="16-bit"):
    dtype = FP8 if kind in ("fp8", "ue8m0") else BF16
    args = {
        "x": meta(BF16, tokens, H),
        "w13": meta(dtype, E, 2 * INNER, H),
        "w2": meta(dtype, E, H, INNER),
        "topk_ids": meta(torch.int64, tokens, TOP_K),
        "topk_weights": meta(torch.float32, tokens, TOP_K),
    }
    for name in ("w13", "w2"):
        _, n, k = args[name].shape
        if dtype == FP8:
            scale = torch.float32 if kind == "fp8" else torch.float8_e8m0fnu
            args[f"{name}_scale"] = meta(scale, E, n // 128, k // 128)
        elif kind == "4-bit":
            codes, scales = meta(torch.uint8, E, n, k // 2), meta(torch.uint8, E, n, k // 32)
            args[name] = sg.pack_4bit(codes, scales, "mxfp4")
    if kind == "lora":
        lora = meta_lora(Layer(E, H, INNER, TOP_K, BF16, BF16), 16, listed=True)
        args["lora"] = sg.moe.expert_lora.for_tokens(lora, meta(torch.int32, tokens))
    if kind == "function":
        args["activation"] = lambda rows: rows[:, :INNER] * rows[:, INNER:]
    return args


@pytest.mark.parametrize(
    "gpu,rows,shape,form,reason",
    [
        ("H100", 8, {}, "concurrent", "few enough rows"),
        ("H100", 8, {"k": 16384, "widths": [1024]}, "concurrent", "few enough rows"),
        ("H100", 8192, {}, "folded", "second pass"),
        ("H100", 8192, {"widths": [1024] * 4}, "unfused", "at most 3 slices"),
        ("H100", 8, {"k": 100}, "unfused", "TMA cannot address x"),
        ("H100", 8, {"dtype": torch.float32}, "unfused", "16-bit"),
        ("A100", 8192, {}, "unfused", "only the sm90 path"),
    ],
)
def test_linear(gpu, rows, shape, form, reason):
    args = projection(rows, **shape)
    args["affine"] = [meta(torch.float32, 8, 2, b.shape[1]) for b in args["b"]]
    said = sg.lora.explain(**args, gpu=gpu)
    assert (said.path, said.form) == ("sm90" if gpu == "H100" else "sm80", form)
    assert reason in said.reason and (said.launches[0].kernel == "torch") == (form == "unfused")
    assert_names(said, launched(gpu, partial(sg.lora.linear, **args)))


@pytest.mark.parametrize("gpu", [gpu.name for gpu in gpus.KNOWN])
def test_add_delta_on_every_gpu(gpu):
    args = projection(2000)
    y = meta(BF16, 2000, len(args.pop("weight")))
    said = sg.lora.explain(weight=None, **args, gpu=gpu)
    assert said.form == "delta" and said == sg.lora.explain(weight=None, out=y, **args, gpu=gpu)
    assert_names(said, launched(gpu, partial(sg.lora.add_delta, y, **args)))


@pytest.mark.parametrize("gpu", ["H100", "L4"])
@pytest.mark.parametrize("tokens", [1, 200, 8192])
@pytest.mark.parametrize("kind", ["16-bit", "fp8", "ue8m0", "4-bit", "lora", "function"])
def test_experts(gpu, tokens, kind):
    args = layer(tokens, kind)
    said = sg.moe.explain(**args, gpu=gpu)
    assert said.form == ("unsorted" if tokens == 1 else "sorted")
    assert ("activation" in str(said)) == (kind == "function")
    assert_names(said, launched(gpu, partial(sg.moe.fused_experts, **args)))


@pytest.mark.parametrize("kind", ["16-bit", "4-bit"])
@pytest.mark.parametrize("stride,reached", [(2**18 - 16, True), (2**18, False)])
def test_only_the_pointer_kernel_gathers_rows_that_span_over_32_bits(kind, stride, reached):
    args = layer(8192, kind)
    args["x"] = args["x"].new_empty(8192, stride)[:, : args["x"].shape[1]]
    (up,) = (step for step in sg.moe.explain(**args, gpu="H100").launches if step.name == "up GEMM")
    assert (up.tile.kernel == "gluon") == reached


@pytest.mark.parametrize("gpu,groups", [("H100", True), ("L4", False)])
def test_adapters_in_decode_run_between_the_gemms_on_hopper(gpu, groups):
    args = layer(100, "lora")
    said = sg.moe.explain(**args, gpu=gpu)
    assert ("adapters and gate" in [step.name for step in said.launches]) == groups
    assert_names(said, launched(gpu, partial(sg.moe.fused_experts, **args)))


def test_chunks_and_no_tokens():
    args = layer(200_000, "ue8m0")
    said = sg.moe.explain(**args, gpu="H100")
    assert [step.name for step in said.launches].count("combine") == 3
    assert_names(said, launched("H100", partial(sg.moe.fused_experts, **args)))
    nothing = sg.moe.explain(**layer(0), gpu="H100")
    assert (nothing.path, nothing.form, nothing.launches) == ("sm90", "empty", ())


@pytest.mark.parametrize("gpu,path", [("h100", "sm90"), ("NVIDIA GeForce RTX-4090", "sm80")])
@pytest.mark.parametrize("rows", [4, 8192])
def test_segment_gemm(gpu, path, rows):
    args = meta(BF16, rows, H), meta(BF16, 4, INNER, H), 4, True
    said = sg.explain(*args, gpu=gpu)
    run = partial(sg.SegmentGEMMWrapper().run, *args, seg_lens=meta(torch.int32, 4))
    last = launched(gpu, run)[-1]
    assert (said.path, f"{said.tile.kernel}_gemm") == (path, last.kernel.fn.__name__)
    assert last.constants.get("BLOCK_M", 128) == said.tile.m


def test_the_path_is_the_gpus_own_whichever_kernel_runs():
    x, weights = meta(torch.float32, 8, H), meta(torch.float32, 4, INNER, H)
    said = sg.explain(x, weights, 4, True, gpu="H100")
    assert (said.path, said.tile.kernel) == ("sm90", "pointer") and "sm80" not in str(said)


@pytest.mark.parametrize(
    "gpu,args",
    [
        ("A100", layer(8, "fp8")),
        ("L4", layer(8) | {"backend": "sm90"}),
        ("H100", layer(8) | {"activation": "swish"}),
        ("H100", layer(8) | {"topk_ids": [1, 2]}),
        ("H100", layer(8) | {"lora": "sql"}),
        ("H100", layer(8) | {"colour": "red"}),
        ("H100", layer(8, "4-bit") | {"w2": layer(8)["w2"]}),
        ("H100", layer(9) | {"lora": layer(8, "lora")["lora"]}),
        ("H100", (same := layer(8)) | {"out": same["x"]}),
        ("H100", projection(8) | {"x": meta(BF16, 9, 4096)}),
        ("H100", projection(8) | {"plan": None}),
        ("H100", projection(8) | {"bias": meta(BF16, 3)}),
        ("H100", projection(8) | {"backend": "fast"}),
    ],
)
def test_it_raises_what_the_call_raises(gpu, args):
    package, call = (sg.lora, sg.lora.linear) if "plan" in args else (sg.moe, sg.moe.fused_experts)
    with pytest.raises((TypeError, ValueError)) as raised:
        launched(gpu, partial(call, **args))
    with pytest.raises(raised.type, match=re.escape(str(raised.value))):
        package.explain(**args, gpu=gpu)


def test_its_own_errors():
    with pytest.raises(ValueError, match=r"gpu is 'H101'; it should be one of A100, .*RTX 5090"):
        sg.moe.explain(**layer(8), gpu="H101")
    with pytest.raises(TypeError, match="gpu is a int"):
        sg.lora.explain(**projection(8), gpu=0)
    with pytest.raises(ValueError, match="pass its weight as well"):
        sg.lora.explain(**projection(8) | {"weight": None}, bias=meta(BF16, 6144), gpu="H100")
    with pytest.raises(ValueError, match=r"needs compute capability 8\.9"):
        sg.explain(meta(FP8, 8, H), meta(FP8, 2, INNER, H), 2, True, gpu="A100")
    with pytest.raises(ValueError, match="backend is 'fast'"):
        sg.lora.plan(meta(torch.int32, 8), 2, backend="fast")
    with pytest.raises(ValueError, match="the tensors are on meta"):  # only `explain` takes them
        sg.moe.fused_experts(**layer(8))


def test_meta_tensors_with_no_name_get_the_current_gpu():
    if GPU:
        assert sg.moe.explain(**layer(8)).path == KERNEL_PATHS[0]
    else:
        with pytest.raises(ValueError, match="name one, as in gpu='H100'"):
            sg.moe.explain(**layer(8))


def test_real_tensors_keep_their_layout_and_are_left_alone():
    x, weight, out = randn(8, 72), torch.nn.Parameter(randn(64, 64)), randn(8, 64)
    before, plan = out.clone(), sg.lora.plan(torch.zeros(8, dtype=torch.int32, device=DEVICE), 2)
    explain = partial(
        sg.lora.explain, weight=weight, a=randn(2, 8, 64), b=randn(2, 64, 8), plan=plan
    )
    with mock.patch.object(Program, "load", side_effect=AssertionError):
        assert explain(x[:, 8:], out=out, gpu="H100").form == "concurrent"
        assert explain(x[:, 1:65], out=out, gpu="H100").form == "unfused"
        assert explain(meta(x.dtype, 4, 64), backend=KERNEL_PATHS[0]).path == KERNEL_PATHS[0]
        assert str(explain(x[:, 8:], backend="torch")) == "torch, reference: it was asked for"
    assert torch.equal(out, before)
