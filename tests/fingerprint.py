"""Shows that a change leaves every launch, and every kernel's machine code, as it was.

    PYTHONPATH=../old python tests/fingerprint.py before.txt --sass
    PYTHONPATH=. python tests/fingerprint.py after.txt --sass
    diff before.txt after.txt

It needs no GPU. It makes public calls on meta tensors for several GPUs, and writes a line for each
launch, and for each kernel that a `warmup` compiles. Names are left out and arguments are sorted,
so a rename or a regrouping changes nothing. It fails if an operator or a kernel is never reached.
With --sass it also compiles each distinct kernel, on every core, and hashes its instructions.
"""

import argparse
import contextlib
import dataclasses
import gc
import hashlib
import importlib
import inspect
import itertools
import json
import multiprocessing
import operator
import os
import re
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import machine_code
import torch

import segment_gemm as sg
from segment_gemm.bench import workloads
from segment_gemm.runtime import compiler, devices, ops
from segment_gemm.runtime.operands import Descriptor, Hint, Operand, Word, map_leaves
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler import Device
from segment_gemm.scheduler import gemm as scheduler

BF16, FP16, FP32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
GPUS = [
    Device("sm80", 80, 108, 163 * 1024, cuda=True),
    Device("sm89", 89, 142, 99 * 1024, cuda=True),
    Device("sm90", 90, 132, 227 * 1024, gluon=True, cuda=True),
    Device("sm90 without Gluon", 90, 132, 227 * 1024, cuda=True),
    Device("sm100", 100, 148, 227 * 1024, cuda=True),
    Device("sm120", 120, 170, 99 * 1024, cuda=True),
]
SWEEP = Path(__file__).parents[1] / "benchmarks" / "results" / "sweep.json"
ENCODINGS = "mxfp4", "nvfp4", "int4-g128-bf16", "int4-g32-fp16-zp"
distinct = {}  # for each kernel that has to be compiled: where it is first launched, and how


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def ints(*shape):
    return meta(*shape, dtype=torch.int32)


def weights(dtype, *shape):
    """`dtype` may also name a 4-bit encoding."""
    if dtype in ENCODINGS:
        return sg.PackedWeights(shape, dtype, "meta")
    return meta(*shape, dtype=dtype)


def gemm(rows, groups, n, k, dtype=BF16, column_major=True, listed=False, out=None, scale=FP32):
    w = weights(dtype, groups, n, k) if column_major else weights(dtype, groups, k, n)
    options = {"seg_indptr": ints(groups + 1), "weight_indices": ints(groups)}
    if dtype == FP8:
        options["x_scale"] = meta(rows, -(-k // 128), dtype=scale)
        options["w_scale"] = meta(groups, *(-(-size // 128) for size in w.shape[1:]), dtype=scale)
    x = meta(rows, k, dtype=BF16 if dtype in ENCODINGS else dtype)
    result = out and meta(rows, n, dtype=out)
    sg.SegmentGEMMWrapper().run(
        x, list(w) if listed else w, groups, column_major, result, **options
    )


def on_every_tile(call):
    """Makes a segment GEMM once for each tile on its menu."""
    choose, tiles = scheduler.choose, []

    def forced(*facts):
        tiles[:] = tiles or scheduler.candidates(*facts)
        return dataclasses.replace(choose(*facts), tile=tiles.pop(0))

    with mock.patch.object(scheduler, "choose", forced):
        call()
        while tiles:
            ops.programs.clear()
            call()


def gemm_calls(dtypes):
    for load, dtype in itertools.product(workloads.GEMM, dtypes):
        yield partial(gemm, load.rows, load.groups, load.d_out, load.d_in, dtype)
    for case in json.loads(SWEEP.read_text())["cases"]:
        if (dtype := FP8 if case["itemsize"] == 1 else BF16) in dtypes:
            yield partial(gemm, case["rows"], case["groups"], case["d_out"], case["d_in"], dtype)
    shapes = [(4096, k) for k in (16, 64, 128, 4096)] + [(n, 4096) for n in (16, 64, 128)]
    for dtype, (n, k) in itertools.product([*dtypes, FP32], shapes):
        yield partial(on_every_tile, partial(gemm, 512, 8, n, k, dtype))
    for encoding, k in zip(ENCODINGS, (512, 1024, 4096, 2880), strict=True):
        yield partial(on_every_tile, partial(gemm, 512, 8, 4096, k, encoding))
        yield from (partial(gemm, 2**power, 8, 1024, k, encoding) for power in range(14))
    for rows, dtype in itertools.product((16, 8192), dtypes):
        yield partial(gemm, rows, 8, 1024, 1024, dtype, column_major=False)
        yield partial(gemm, rows, 8, 1024, 1024, dtype, listed=True)
        x, w = meta(8, rows, 1024, dtype=dtype), meta(8, 1024, 1024, dtype=dtype)
        y, scales = meta(8, rows, 1024), {}
        if dtype == FP8:
            scales = {"x_scale": meta(dtype=FP32), "w_scale": meta(8, dtype=FP32)}
        masked = partial(sg.masked_gemm, weights=w, counts=ints(8), **scales)
        yield partial(masked, x)
        yield partial(masked, x, out=y)
        yield partial(masked, x[:, 1:], out=y[:, 1:], expected_rows=5)
        yield partial(sg.contiguous_gemm, x[0], w, ints(rows), **scales)
        if dtype == FP8:
            yield partial(gemm, rows, 8, 1024, 1024, dtype, scale=torch.float8_e8m0fnu)
    for rows in (16, 8192):
        yield partial(gemm, rows, 8, 1024, 1024, out=FP32)
        yield partial(gemm, rows, 8, 100, 100, FP16)
        yield partial(sg.grouped_mm, meta(rows, 1024), meta(8, 1024, 1024).mT, offs=ints(8))
        ws = [meta(1024, 512), meta(512, 1024).T, meta(1024, 50)]
        yield partial(sg.grouped_gemm, [meta(rows, 1024)] * 3, ws)
    for m, n in ((2048, 4096), (128, 128), (100, 100)):  # ragged K
        yield partial(sg.grouped_mm, meta(5000, m).T, meta(5000, n), offs=ints(8))
    yield partial(sg.pad_segments, ints(9), 16, 5000)
    for block in ((1, 128), (128, 128), (1, -1)) if FP8 in dtypes else ():
        yield partial(sg.quantize_fp8, meta(300, 4096), block)
        yield partial(sg.quantize_fp8, meta(3, 300, 4096), block)


def lora(rows, slots, k, widths, rank, dtype=BF16, ranked=False, affine=False, rank_first=False):
    a = [meta(slots, rank, k, dtype=dtype) for _ in widths]
    b = [meta(slots, width, rank, dtype=dtype) for width in widths]
    b = [each.mT.contiguous().mT for each in b] if rank_first else b
    x, y = meta(rows, k, dtype=dtype), meta(rows, sum(widths), dtype=dtype)
    options = {"ranks": ints(slots), "scales": meta(slots, dtype=FP32)} if ranked else {}
    if affine:
        options["affine"] = [meta(slots, 2, width, dtype=FP32) for width in widths]
    plan = sg.lora.plan(ints(rows), slots)
    sg.lora.add_delta(y, x, a, b, plan, **options)
    bias = meta(sum(widths), dtype=dtype) if ranked else None
    sg.lora.linear(x, meta(sum(widths), k, dtype=dtype), a, b, plan, bias=bias, **options)
    if ranked:
        h = sg.lora.shrink(x, a, plan, ranks=options["ranks"])
        sg.lora.expand(y, h, b, plan, accumulate=not affine, **options)


def quantized_linear(rows, n, k, dtype, blocks=False):
    w, w_scale = weights(dtype, 1, n, k), None
    if dtype == FP8:
        w, w_scale = w[0], meta(*((n // 128, k // 128) if blocks else (n, 1)), dtype=FP32)
    factors, plan = (meta(8, 16, k), meta(8, n, 16)), sg.lora.plan(ints(rows), 8)
    sg.lora.linear(meta(rows, k), w, *factors, plan, w_scale=w_scale, bias=meta(n))


def lora_calls(dtypes):
    for rows, dtype in itertools.product((1, 96, 300, 4096), [*dtypes[1:], *ENCODINGS[::2]]):
        yield partial(quantized_linear, rows, 4096, 4096, dtype)
        yield partial(quantized_linear, rows, 28672, 4096, dtype, blocks=True)
    for load in workloads.LORA:
        rows = load.requests * load.tokens_per_request
        yield partial(lora, rows, 64, load.d_in, load.d_outs, load.rank)
    for rows in (1, 33, 64, 65, 300, 2048, 8192):
        yield partial(lora, rows, 8, 4096, (4096, 1024, 1024), 16, ranked=True)
        yield partial(lora, rows, 32, 4096, (14336, 14336), 64, ranked=True, rank_first=True)
        yield partial(lora, rows, 8, 14336, (4096,), 16, ranked=True, affine=True)
    yield partial(lora, 8192, 8, 4096, (14336, 14336), 16, ranked=True, affine=True)  # folded
    for rows in (5, 8192):
        yield partial(lora, rows, 8, 1024, (4096,), 128)
        yield partial(lora, rows, 8, 1024, (512,), 16, FP32)
    yield write_slots


def write_slots():
    from segment_gemm.kernels.lora import slots

    table = meta(6, len(slots.Write._fields), dtype=torch.int64)
    slots.write(program := Program(devices.facts(table.device)), len(table))
    program.run([table], [0])


def experts(tokens, count, hidden, inner, top_k, dtype=BF16, gated=True, extras=(), **options):
    rows = 2 * inner if gated else inner
    w13, w2 = weights(dtype, count, rows, hidden), weights(dtype, count, hidden, inner)
    if dtype == FP8:
        for name, w in (("w13_scale", w13), ("w2_scale", w2)):
            options[name] = meta(count, w.shape[1] // 128, w.shape[2] // 128, dtype=FP32)
    if "bias" in extras:
        options |= {"w13_bias": meta(count, rows), "w2_bias": meta(count, hidden)}
        options["expert_map"] = ints(2 * count)
    if "lora" in extras:
        shapes = (16, hidden), (rows, 16), (16, inner), (hidden, 16)
        factors = [meta(8, count, *shape) for shape in shapes]
        if "listed" in extras:
            factors[:2] = [factors[0][:, :1]] * 2, factors[1].chunk(2, 2)
        tables = {"ranks": ints(8), "scales": meta(8, dtype=FP32)}
        options["lora"] = sg.moe.ExpertLora(ints(tokens), *factors, **tables)
    x = meta(tokens, hidden, dtype=FP32 if dtype == FP32 else BF16)
    routing = ints(tokens, top_k), meta(tokens, top_k, dtype=FP32)
    sg.moe.fused_experts(x, w13, w2, *routing, **options)


def route(count, **options):
    sg.moe.MoE(64, 64, count, 8, device="meta", dtype=BF16, **options).route(meta(40, 64))


def moe_calls(dtypes):
    for load, dtype in itertools.product(workloads.MOE, [*dtypes, "int4-g128-bf16"]):
        sizes = load.tokens, load.experts, load.hidden, load.intermediate, load.top_k
        yield partial(experts, *sizes, dtype)
    for tokens in (1, 64, 8192):
        layer = partial(experts, tokens, 32, 1024, 512, 8)
        yield partial(layer, extras=["bias"], activation="gpt_oss", interleaved=True)
        yield partial(layer, gated=False, activation="relu2", weight_on_input=True)
        yield partial(layer, activation=lambda h: h[:, :512], extras=["lora"], weight_on_input=True)
        yield from (partial(layer, dtype, extras=["lora"]) for dtype in dtypes)
        yield partial(layer, extras=["lora", "listed"])
        yield partial(layer, "mxfp4", extras=["bias"], activation="gpt_oss", interleaved=True)
        yield partial(layer, "int4-g32-fp16-zp", extras=["lora"])
        yield from (partial(layer, "mxfp4", row_dtype=dtype) for dtype in dtypes)
        yield partial(layer, "nvfp4", activation=lambda h: h[:, :512])
    yield partial(experts, 64, 32, 1024, 512, 8, FP32)
    yield partial(experts, 400_000, 32, 1024, 512, 8)  # in chunks
    yield partial(route, 128)
    groups = {"num_groups": 8, "top_groups": 4, "correction_bias": True}
    yield partial(route, 256, scoring="sigmoid", routed_scale=2.5, **groups)
    for tokens in (1, 128, 8192) if FP8 in dtypes else ():
        yield partial(experts, tokens, 32, 1024, 512, 8, "mxfp4", row_dtype=FP8)


def warmups(dtypes):
    packed = weights("mxfp4", 32, 1024, 1024), weights("mxfp4", 32, 1024, 512)
    for dtype in dtypes:
        yield partial(sg.warmup, [(8, 4096, 4096), (8, 16, 4096)], dtype)
    yield partial(sg.warmup, [(8, 1024, 1024)], weight_column_major=False, out_dtype=FP32)
    yield partial(sg.warmup, [packed[0]])
    yield partial(sg.lora.warmup, 4096, (4096, 1024, 1024), 16, num_slots=8, out_dtype=FP32)
    # With `affine` it also compiles what only a pool calls, such as the tokens' slots.
    options = dict.fromkeys(("ranks", "scales", "affine", "linear", "bias"), True)
    yield partial(sg.lora.warmup, 4096, (4096,), 16, num_slots=8, **options)
    layer = partial(sg.moe.warmup, 32, 1024, 512, 8)
    yield from (partial(layer, weight_dtype=dtype) for dtype in dtypes)
    yield partial(layer, packed=packed, activation="gpt_oss", interleaved=True, bias=True)
    factors = [meta(8, 32, *shape) for shape in ((16, 1024), (1024, 16), (16, 512), (1024, 16))]
    yield partial(layer, lora=sg.moe.ExpertLora(ints(1), *factors), expert_map=True)


def text_of(arg, tensors):
    if isinstance(arg, Descriptor):
        made = arg.make(compiler.Address(0, arg.operand.dtype))
        return f"{text_of(arg.operand, tensors)}{made.shape}{made.strides}{made.block_shape}"
    if isinstance(arg, Operand):
        tensor = list(tensors[arg.slot].shape) if arg.slot >= 0 else "scratch"
        return f"{tensor}+{arg.offset}:{arg.dtype}:{arg.aligned}"
    if isinstance(arg, Word):
        return f"word {text_of(arg.value, tensors)}"
    return f"hint {arg.value}" if isinstance(arg, Hint) else repr(arg)


def unnamed(value):
    """The values in nested records, without the names of their classes and fields."""
    if dataclasses.is_dataclass(value):
        value = dataclasses.astuple(value)
    if isinstance(value, tuple):
        return [text for item in value for text in unnamed(item)]
    return [] if value is None else [repr(value)]


def constants_of(launch):
    return f"{sorted(launch.options.items())} {sorted(unnamed(tuple(launch.constants.values())))}"


def remember(label, device, launch):
    key = device.capability, *compiler.specialization(launch)
    distinct.setdefault(key, (label, device, launch))


def launches_of(label, call):
    lines = []

    def keep_values(program):
        program.map_sizes(lambda size: size.trace.output(size))

    def run(program, tensors, addresses, values=()):
        program = program.with_values(values)
        lines.append(f"{label}: {program.scratch_bytes} bytes of scratch")
        for launch in program.launches:
            flat = []
            map_leaves(flat.append, launch.args)
            texts = sorted(text_of(arg, tensors) for arg in flat if arg is not None)
            lines.append(f"  {launch.grid} {constants_of(launch)} {texts}")
            remember(f"{label}, line {len(lines)}", program.device, launch)

    with mock.patch.multiple(Program, load=keep_values, run=run):
        call()
    return lines


def kernels_of(label, warmup):
    """Sorted, since the order of compiling does not matter."""
    found = {}

    def load(program):
        for launch in program.launches:
            key = compiler.specialization(launch)
            text = f"  {constants_of(launch)} {sorted(unnamed(key[0]))}"
            found[key] = text, program.device, launch

    with mock.patch.object(Program, "load", load):
        warmup(device="meta")
    lines = [f"{label}: {len(found)} kernels"]
    for text, device, launch in sorted(found.values(), key=lambda each: each[0]):
        lines.append(text)
        remember(f"{label}, line {len(lines)}", device, launch)
    return lines


def lines_for(gpu):
    dtypes = [BF16, FP8] if gpu.capability >= 89 else [BF16]
    sections = [
        ("gemm", launches_of, gemm_calls(dtypes)),
        ("lora", launches_of, lora_calls(dtypes)),
        ("moe", launches_of, moe_calls(dtypes)),
        ("warmup", kernels_of, warmups(dtypes) if gpu.name in ("sm80", "sm90") else ()),
    ]
    devices.path.cache_clear()
    with mock.patch.object(devices, "facts", lambda device: gpu):
        for name, describe, calls in sections:
            for nth, call in enumerate(calls):
                ops.programs.clear()
                yield from describe(f"{gpu.name}, {name} {nth}", call)


def every_kernel():
    """Each jit function with a `PDL` that is named by a function that calls `program.launch`."""
    root = Path(sg.__file__).parent
    for path in (root / "kernels").rglob("*.py"):
        name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        launchers = [text for text in path.read_text().split("\n\n\n") if "program.launch(" in text]
        code = re.sub(r'""".*?"""|".*?"|#[^\n]*', "", "\n".join(launchers), flags=re.DOTALL)
        for word in re.findall(r"[\w.]+", code):
            with contextlib.suppress(AttributeError):
                found = operator.attrgetter(word)(importlib.import_module(name)).fn
                if "PDL" in inspect.signature(found).parameters:
                    yield found


def fingerprint():
    build, built = ops.Op._build, set()

    def noted(op, *args):
        built.add(op)
        return build(op, *args)

    with mock.patch.object(ops.Op, "_build", noted):
        lines = [line for gpu in GPUS for line in lines_for(gpu)]
    operators = {each for each in gc.get_objects() if type(each) is ops.Op}
    kernels, launched = set(every_kernel()), {each.kernel.fn for *_, each in distinct.values()}
    missed = [op._name for op in operators - built] + [fn.__name__ for fn in kernels - launched]
    if missed:
        sys.exit(f"no call reaches {', '.join(sorted(missed))}; add one")
    print(f"{len(operators)} operators, {len(kernels)} kernels in {len(distinct)} variants")
    return lines


def machine_code_of(nth):
    label, device, launch = list(distinct.values())[nth]
    program = Program(device)
    program.launches.append(launch)
    (code,) = program.compile()
    # Only the instructions: the symbols and the source's lines are elsewhere in the dump.
    instructions = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?);", machine_code.dump(code, "-sass"))
    text = "\n".join(instructions)
    if launch.kernel.is_gluon():  # its parameters are records, whose fields may be regrouped
        text = re.sub(r"c\[0x0\]\[\w+\]", "parameter", text)
    sizes = f"{label}: {code.metadata.shared} bytes shared, {len(instructions)} instructions"
    if device.capability == 100:  # there ptxas numbers some registers differently in each run
        return sizes
    return f"{sizes}, {hashlib.sha256(text.encode()).hexdigest()[:16]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("output", type=Path)
    about = "compile the kernels whose GPU and name match, as in '^sm90 expand'; by default all"
    parser.add_argument("--sass", nargs="?", const="", metavar="REGEX", help=about)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    lines = fingerprint()
    with args.output.open("w", buffering=1) as output:
        print(*lines, sep="\n", file=output)
        if args.sass is not None:
            names = [f"{gpu.name} {each.kernel.__name__}" for _, gpu, each in distinct.values()]
            chosen = [nth for nth, name in enumerate(names) if re.search(args.sass, name)]
            with multiprocessing.get_context("fork").Pool(args.jobs) as workers:
                for line in workers.imap(machine_code_of, chosen):
                    print(line, file=output)


if __name__ == "__main__":
    main()
