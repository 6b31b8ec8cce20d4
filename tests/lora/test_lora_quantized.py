"""`lora.linear` on FP8 and 4-bit weights, against fp32 on the dequantised ones."""

import random
from typing import Any, NamedTuple

import machine_code
import pytest
import torch
from random_4bit import KINDS, stored
from support import (
    FACTS,
    GPU,
    H100,
    HALF,
    POISON,
    assert_rows,
    captured,
    dequantized,
    each_backend,
    each_kernel_backend,
    fp8,
    ints,
    kernels_of,
    needs_fp8,
    poisoned,
    present,
    randn,
    scales,
    warmed,
)
from test_lora_kernels import adapters, expected

import segment_gemm as sg
from segment_gemm.runtime import ops
from segment_gemm.runtime.rehearsal import Rehearsal, meta
from segment_gemm.scheduler import linear as scheduler
from segment_gemm.scheduler.linear import Form, FormChoice

FP8_FORMS = ("fp8 tensor", "fp8 channel", "fp8 blocks")
E4M3 = torch.float8_e4m3fn


def kinds(*names):
    return pytest.mark.parametrize(
        "kind", [pytest.param(name, marks=needs_fp8 if "fp8" in name else ()) for name in names]
    )


class Layer(NamedTuple):
    kind: str
    weight: Any
    w_scale: Any
    exact: torch.Tensor
    a: list
    b: list

    def __call__(self, x, plan, **options):
        return sg.lora.linear(x, self.weight, self.a, self.b, plan, w_scale=self.w_scale, **options)

    def base(self, x, backend="auto"):
        """An FP8 product's rows are rounded too, which the interpreter does in its own way."""
        if self.kind in FP8_FORMS:
            block = 1, 128 if "blocks" in self.kind else -1
            x = dequantized(*sg.quantize_fp8(x, block, backend=backend))
        return x.float() @ self.exact.T


def layer(kind, k, widths, rank=16):
    n, factors = sum(widths), adapters(4, rank, k, widths)
    if kind in KINDS:
        weight = stored(kind, 1, n, k)
        return Layer(kind, weight.pack(), None, weight.values()[0], *factors)
    shape = dict(zip(FP8_FORMS, [(), (n, 1), (-(-n // 128), -(-k // 128))], strict=True))[kind]
    weight, w_scale = fp8(n, k), scales(1, *shape, size=k**-0.5)[0]
    return Layer(kind, weight, w_scale, dequantized(weight, w_scale), *factors)


def step(decodes, prompts=()):
    """Each row's slot."""
    slots = random.Random(decodes).choices([-1, 0, 1, 2, 3], k=decodes)
    return slots + [at % 5 - 1 for at, length in enumerate(prompts, 1) for _ in range(length)]


def check(own, slots, backend="auto", bias=None, **tables):
    (n, k), rows = own.exact.shape, len(slots)
    x, buffer = randn(rows, k), poisoned(rows + 2, n + 16)
    out, plan = buffer[1:-1, 8:-8], sg.lora.plan(ints(slots), 4, capacity=rows + 5)
    assert own(x, plan, bias=bias, out=out, backend=backend, **tables) is out
    base = own.base(x, backend) + (0 if bias is None else bias)
    assert_rows(out, expected(base, x, own.a, own.b, slots, **tables), roundings=3)
    out.fill_(POISON)
    assert (buffer == POISON).all()


@kinds(*FP8_FORMS, *KINDS)
def test_each_format_at_odd_sizes(kind):
    own, ranks = layer(kind, 330, (131, 9, 40), 24), ints([24, 0, 5, 16])
    tables = {"ranks": ranks, "scales": scales(3, 4)}
    for slots in (step(0), step(37)):
        check(own, slots, bias=randn(360)[::2], **tables)


@each_kernel_backend
@kinds(*FP8_FORMS, "g32 zp")
def test_one_recorded_program_serves_other_row_counts(kind, backend):
    own, bias = layer(kind, 144, (136,)), randn(136)
    for slots in ([2, 2, -1], [2] * 5):
        check(own, slots, backend, bias)


@kinds("fp8 channel", "fp8 blocks", "g128")
def test_each_kind_of_step(kind):
    own = layer(kind, *(2064, (1024, 256, 272)) if GPU else (144, (24, 16)))
    for slots in ([1], step(32), step(96), step(257), step(40, [300, 1, 500]), step(0, [1050] * 2)):
        check(own, slots)


@pytest.mark.gpu
@kinds(*FP8_FORMS, "g128", "mxfp4")
@pytest.mark.parametrize("form", [Form.CONCURRENT, Form.FOLDED, Form.UNFUSED])
def test_each_form_with_a_bias_ranks_and_scales(kind, form, monkeypatch):
    if not FACTS.gluon or (form is Form.FOLDED and kind in KINDS):
        pytest.skip("there is no such form")
    monkeypatch.setattr(scheduler, "choose_quantized", lambda *args: FormChoice(form, ""))
    own = layer(kind, 2064, (1024, 256, 272), 32)
    tables = {"ranks": ints([32, 0, 5, 16]), "scales": scales(3, 4)}
    ops.programs.clear()
    for slots in (step(5), step(120), step(40, [300, 1, 500]), step(3, [1500] * 4)):
        check(own, slots, bias=randn(1552), **tables)
    ops.programs.clear()


@kinds("fp8 blocks", "nvfp4")
def test_affine_terms_apply_to_the_base_and_its_bias(kind):
    own, x, slots = layer(kind, 144, (136,)), randn(9, 144), step(9)
    terms, bias = randn(4, 2, 136, dtype=torch.float32), randn(136)
    want = expected(own.base(x) + bias, x, own.a, own.b, slots)
    gains, biases = terms[slots].unbind(1)
    want = torch.where(ints(slots)[:, None] >= 0, want * gains + biases, want)
    assert_rows(own(x, sg.lora.plan(ints(slots), 4), bias=bias, affine=terms), want, roundings=5)


@needs_fp8
@each_backend
@pytest.mark.parametrize("shape", [(), (3, 1), (3, 2)])
def test_the_base_reads_the_callers_fp8_rows_and_the_adapters_read_x(shape, backend):
    own, x, slots = layer("fp8 channel", 144, (136,)), randn(3, 144), [2, -1, 2]
    rows = {"x_fp8": fp8(3, 144), "x_scale": scales(1, *shape)[0]}
    got = own(x, sg.lora.plan(ints(slots), 4), **rows, out=poisoned(3, 136), backend=backend)
    base = dequantized(*rows.values()) @ own.exact.T
    assert_rows(got, expected(base, x, own.a, own.b, slots), roundings=3)


@kinds("fp8 tensor", "g32 zp")
def test_nan_stays_in_its_row(kind):
    own, x = layer(kind, 144, (136,)), randn(9, 144)
    x[4, 7] = torch.nan
    assert (
        own(x, sg.lora.plan(ints(step(9)), 4)).isnan().sum(1).tolist() == [0] * 4 + [136] + [0] * 4
    )


@pytest.mark.gpu
@kinds("fp8 blocks", "g128")
@pytest.mark.parametrize("rows", [32, 2100])
def test_a_graph_sees_new_rows_and_a_new_plan(kind, rows):
    own, x, bias = layer(kind, 2064, (1024, 256, 272)), randn(rows, 2064), randn(1552)
    plan, slots = sg.lora.plan(ints([0] * rows), 4), step(rows)
    graph, y = captured(lambda: own(x, plan, bias=bias))
    sg.lora.plan(ints(slots), 4, out=plan)
    x.normal_()
    graph.replay()
    assert_rows(y, expected(own.base(x) + bias, x, own.a, own.b, slots), roundings=3)
    assert torch.equal(y, own(x, plan, bias=bias))


@kinds("fp8 blocks", "g32 zp")
def test_it_traces_whole(kind):
    torch._dynamo.reset()
    own, plan = layer(kind, 144, (136,)), sg.lora.plan(ints(step(9)), 4)
    traced = torch.compile(sg.lora.linear, fullgraph=True, backend="aot_eager", dynamic=True)
    for x in (randn(9, 144), randn(5, 144)):
        got = traced(x, own.weight, own.a, own.b, plan, w_scale=own.w_scale)
        assert got.dtype == HALF and torch.equal(got, own(x, plan))


ROWS = {"x_fp8": lambda: fp8(3, 144), "x_scale": lambda: scales(3, 1)}


@pytest.mark.parametrize(
    "kind,change,words",
    [
        ("fp8 tensor", {"w_scale": lambda: None}, "w_scale is None; an FP8 operand needs"),
        ("fp8 tensor", {"w_scale": lambda: 0.5}, "w_scale is a float"),
        ("fp8 tensor", {"w_scale": lambda: scales(136)}, r"shape \(136,\).* \(136, 1\) for each"),
        ("fp8 tensor", {"w_scale": lambda: scales(136, 2)}, r"\(2, 2\) for 128x128 blocks"),
        ("fp8 tensor", {"w_scale": lambda: randn(136, 1)}, "w_scale has dtype"),
        ("fp8 tensor", {"weight": lambda: randn(136, 144)}, "w_scale is for FP8 operands"),
        ("fp8 tensor", ROWS | {"x_scale": lambda: None}, "x_scale is None"),
        ("fp8 tensor", ROWS | {"x_scale": lambda: scales(4, 1)}, r"x_scale has shape \(4, 1\)"),
        ("fp8 tensor", ROWS | {"x_fp8": lambda: None}, "pass both or neither"),
        ("fp8 tensor", ROWS | {"x_fp8": lambda: fp8(2, 144)}, r"x_fp8 has shape \(2, 144\)"),
        ("g32", ROWS, "x_fp8 is for an FP8 weight, not a 4-bit one"),
        ("g32", {"w_scale": lambda: scales(136, 1)}, "w_scale is for FP8 weights"),
        ("g32", {"weight": lambda: stored("g32", 2, 136, 144).pack()}, r"be \(1, 136, 144\)"),
        ("g32", {"weight": lambda: stored("g32", 1, 136, 160).pack()}, r"be \(1, 136, 144\)"),
    ],
)
def test_errors_come_before_anything_is_written(kind, change, words):
    own, out = layer(kind, 144, (136,)), poisoned(3, 136)
    given = {"weight": own.weight, "w_scale": own.w_scale, "plan": sg.lora.plan(ints([0] * 3), 4)}
    given |= {name: make() for name, make in change.items()}
    with pytest.raises((ValueError, TypeError), match=words):
        sg.lora.linear(randn(3, 144), a=own.a, b=own.b, out=out, **given)
    assert (out == POISON).all()


def described(kind, rows):
    """The arguments of a call, on the meta device."""
    weight = {"weight": meta(E4M3, 1024, 2048), "w_scale": meta(torch.float32, 8, 16)}
    if kind != "fp8":
        weight = {"weight": sg.PackedWeights((1, 1024, 2048), kind, "meta")}
    shapes = {"x": (rows, 2048), "a": (4, 16, 2048), "b": (4, 1024, 16), "bias": (1024,)}
    return weight | {name: meta(torch.bfloat16, *shape) for name, shape in shapes.items()}


def recorded(kind, rows):
    def call():
        sg.lora.linear(**described(kind, rows), plan=sg.lora.plan(meta(torch.int32, rows), 4))

    with present(H100) as device:
        program = Rehearsal(None, device).record(call)[-1]
    program.index = None
    return program


@pytest.mark.kernels
def test_explain_names_each_launch():
    plan = sg.lora.plan(ints([0] * 8), 4)
    told = sg.lora.explain(**described("fp8", 8), plan=plan, gpu="H100")
    steps = ["quantise", "base GEMM", "shrink", "sum", "expand"]
    assert (told.path, told.form) == ("sm90", "concurrent")
    assert [each.name for each in told.launches] == steps
    told = sg.lora.explain(**described("mxfp4", 8), plan=plan, gpu="A100")
    steps = ["shrink", "segment", "base GEMM", "bias", "expand"]
    assert told.path == "sm80" and [each.name for each in told.launches] == steps
    with pytest.raises(ValueError, match=r"FP8 needs compute capability 8\.9"):
        sg.lora.explain(**described("fp8", 8), plan=plan, gpu="A100")


@pytest.mark.kernels
@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
def test_after_warmup_no_row_count_compiles(kind):
    base = {name: each for name, each in described(kind, 1).items() if name.startswith("w")}
    options = {"num_slots": 4, "linear": True, "bias": True}
    ready = kernels_of(warmed(H100, sg.lora.warmup, 2048, [1024], 16, **options, **base))
    assert kernels_of(recorded(kind, rows) for rows in (1, 2, 3, 9, 33, 96, 300, 5000)) <= ready


def compile_calls():
    calls = ("fp8", 96), ("fp8", 2000), ("int4-g128-bf16", 8), ("int4-g128-bf16", 1200)
    programs = {call: recorded(*call) for call in calls}
    for call, program in programs.items():
        machine_code.check(program, call)
    names = {launch.kernel.__name__ for program in programs.values() for launch in program.launches}
    return sorted(name for name in names if "gemm" in name)


def compile_folded_fp8():
    """With its scales and LoRA's stages, this kernel has the least shared memory to spare."""
    widths, half = (4096, 1024, 1024), torch.bfloat16
    a, b = [meta(half, 4, 16, 4096) for _ in widths], [meta(half, 4, n, 16) for n in widths]
    layer = meta(half, 4096, 4096), meta(E4M3, 6144, 4096), a, b

    def call():
        plan = sg.lora.plan(meta(torch.int32, 4096), 4)
        sg.lora.linear(*layer, plan, w_scale=meta(torch.float32, 48, 32))

    program = Rehearsal("H100", None).record(call)[-1]
    machine_code.check(program, "folded FP8")
    return program.form.name


@pytest.mark.compiles
def test_folded_fp8_fits_in_shared_memory():
    assert machine_code.in_compiler(compile_folded_fp8) == "folded"


@pytest.mark.compiles
def test_it_compiles_for_hopper():
    assert machine_code.in_compiler(compile_calls) == str(["gluon_gemm", "gluon_split_gemm"])
