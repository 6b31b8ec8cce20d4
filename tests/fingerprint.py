"""Shows that a change leaves every launch, and every kernel's machine code, as it was.

    python tests/fingerprint.py before.txt --sass     # on the old tree
    python tests/fingerprint.py after.txt --sass      # on the new one
    diff before.txt after.txt

It needs no GPU. It makes public calls on meta tensors for several GPUs, and writes a line for each
launch. Names are left out and arguments are sorted, so a rename or a regrouping changes nothing.
With --sass it also compiles each distinct kernel, and hashes its instructions. For sm100, ptxas
numbers some registers differently from run to run, so compare the lengths there.
"""

import argparse
import hashlib
import itertools
import json
import multiprocessing
import re
from functools import partial
from pathlib import Path
from unittest import mock

import machine_code
import torch

import segment_gemm as sg
from segment_gemm.bench import workloads
from segment_gemm.moe.experts import run_experts
from segment_gemm.moe.routing import Rule, route
from segment_gemm.runtime import checks, compiler, devices, ops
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
distinct = {}  # one launch for each kernel that has to be compiled


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def ints(*shape):
    return meta(*shape, dtype=torch.int32)


def gemm(rows, groups, n, k, dtype=BF16, column_major=True, listed=False, out=None, tile=None):
    w = meta(groups, n, k, dtype=dtype) if column_major else meta(groups, k, n, dtype=dtype)
    options = {"seg_indptr": ints(groups + 1), "weight_indices": ints(groups)}
    if dtype == FP8:
        options["x_scale"] = meta(rows, -(-k // 128), dtype=FP32)
        options["w_scale"] = meta(groups, *(-(-size // 128) for size in w.shape[1:]), dtype=FP32)
    choose = (lambda *args: scheduler.Choice("", tile, "")) if tile else scheduler.choose
    with mock.patch.object(scheduler, "choose", choose):
        x, result = meta(rows, k, dtype=dtype), out and meta(rows, n, dtype=out)
        weights = list(w) if listed else w
        sg.SegmentGEMMWrapper().run(x, weights, groups, column_major, result, **options)


def gemm_calls(gpu, dtypes):
    for load, dtype in itertools.product(workloads.GEMM, dtypes):
        yield partial(gemm, load.rows, load.groups, load.d_out, load.d_in, dtype)
    for case in json.loads(SWEEP.read_text())["cases"]:
        if (dtype := FP8 if case["itemsize"] == 1 else BF16) in dtypes:
            yield partial(gemm, case["rows"], case["groups"], case["d_out"], case["d_in"], dtype)
    shapes = [(4096, k) for k in (16, 64, 128, 4096)] + [(n, 4096) for n in (16, 64, 128)]
    for dtype, (n, k) in itertools.product([*dtypes, FP32], shapes):
        problem = scheduler.Problem(1, 1, n, k, checks.format_of(dtype))
        for tile in scheduler.candidates(problem, gpu, devices.path("auto", meta().device)):
            yield partial(gemm, 512, 8, 512, 512, dtype, tile=tile)
    for rows, dtype in itertools.product((16, 8192), dtypes):
        yield partial(gemm, rows, 8, 1024, 1024, dtype, column_major=False)
        yield partial(gemm, rows, 8, 1024, 1024, dtype, listed=True)
        x, w = meta(8, rows, 1024, dtype=dtype), meta(8, 1024, 1024, dtype=dtype)
        yield partial(sg.masked_gemm, x, w, ints(8))
        yield partial(sg.masked_gemm, x[:, 1:], w, ints(8), expected_rows=5)
    for rows in (16, 8192):
        yield partial(gemm, rows, 8, 1024, 1024, out=FP32)
        yield partial(gemm, rows, 8, 100, 100, FP16)
        yield partial(sg.grouped_mm, meta(rows, 1024), meta(8, 1024, 1024).mT, offs=ints(8))
        ws = [meta(1024, 512), meta(512, 1024).T, meta(1024, 50)]
        yield partial(sg.grouped_gemm, [meta(rows, 1024)] * 3, ws)
    yield partial(sg.pad_segments, ints(9), 16, 5000)
    for block in ((1, 128), (128, 128), (1, -1)) if FP8 in dtypes else ():
        yield partial(sg.quantize_fp8, meta(300, 4096), block)
        yield partial(sg.quantize_fp8, meta(3, 300, 4096), block)


def lora(rows, slots, k, widths, rank, dtype=BF16, ranked=False, affine=False):
    a = [meta(slots, rank, k, dtype=dtype) for _ in widths]
    b = [meta(slots, width, rank, dtype=dtype) for width in widths]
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


def lora_calls():
    for load in workloads.LORA:
        rows = load.requests * load.tokens_per_request
        yield partial(lora, rows, 64, load.d_in, load.d_outs, load.rank)
    for rows in (1, 33, 64, 65, 300, 2048, 8192):
        yield partial(lora, rows, 8, 4096, (4096, 1024, 1024), 16, ranked=True)
        yield partial(lora, rows, 8, 14336, (4096,), 16, ranked=True, affine=True)
    for rows in (5, 8192):
        yield partial(lora, rows, 8, 1024, (4096,), 128)
        yield partial(lora, rows, 8, 1024, (512,), 16, FP32)


def experts(tokens, count, hidden, inner, top_k, dtype=BF16, gated=True, extras=(), **options):
    rows = 2 * inner if gated else inner
    w13, w2 = meta(count, rows, hidden, dtype=dtype), meta(count, hidden, inner, dtype=dtype)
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
    run_experts(x, w13, w2, ints(tokens, top_k), meta(tokens, top_k, dtype=FP32), **options)


def moe_calls(dtypes):
    for load, dtype in itertools.product(workloads.MOE, dtypes):
        sizes = load.tokens, load.experts, load.hidden, load.intermediate, load.top_k
        yield partial(experts, *sizes, dtype)
    for tokens in (1, 64, 8192):
        layer = partial(experts, tokens, 32, 1024, 512, 8)
        yield partial(layer, extras=["bias"], activation="gpt_oss", interleaved=True)
        yield partial(layer, gated=False, activation="relu2", weight_on_input=True)
        yield partial(layer, activation=lambda h: h[:, :512], extras=["lora"], weight_on_input=True)
        yield from (partial(layer, dtype, extras=["lora"]) for dtype in dtypes)
        yield partial(layer, extras=["lora", "listed"])
    yield partial(experts, 64, 32, 1024, 512, 8, FP32)
    yield partial(experts, 400_000, 32, 1024, 512, 8)  # in chunks
    yield partial(route, meta(40, 128), Rule(128, 8))
    rule = Rule(256, 8, "sigmoid", True, 2.5, 8, 4)
    yield partial(route, meta(40, 256), rule, correction_bias=meta(256, dtype=FP32))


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


def keep_value(size):
    return size.trace.output(size)


def record(lines, program, tensors, addresses, values):
    program = program.with_values(values)
    lines.append(f"{program.device.name}: {program.scratch_bytes} bytes of scratch")
    for launch in program.launches:
        flat = []
        map_leaves(flat.append, launch.args)
        texts = sorted(text_of(arg, tensors) for arg in flat if arg is not None)
        constants = sorted(map(repr, launch.constants.values()))
        lines.append(f"  {launch.grid} {sorted(launch.options.items())} {constants} {texts}")
        key = program.device.capability, *sg.runtime.compiler.specialization(launch)
        distinct.setdefault(key, (program.device, launch))


def machine_code_of(nth):
    device, launch = list(distinct.values())[nth]
    program = Program(device)
    program.launches.append(launch)
    (code,) = program.compile()
    instructions = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?);", machine_code.dump(code, "-sass"))
    text = "\n".join(instructions)
    if launch.kernel.is_gluon():  # its parameters are records, whose fields may be regrouped
        text = re.sub(r"c\[0x0\]\[\w+\]", "parameter", text)
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    return f"kernel {nth} on {device.name}: {code.metadata.shared} {len(instructions)} {digest}"


def launches():
    lines = []
    for gpu in GPUS:
        dtypes = [BF16, FP8] if gpu.capability >= 89 else [BF16]
        devices.path.cache_clear()
        with (
            mock.patch.object(devices, "facts", lambda device, gpu=gpu: gpu),
            mock.patch.object(Program, "load", lambda program: program.map_sizes(keep_value)),
            mock.patch.object(Program, "run", lambda *args: record(lines, *args)),
        ):
            for call in itertools.chain(gemm_calls(gpu, dtypes), lora_calls(), moe_calls(dtypes)):
                ops.programs.clear()
                call()
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("--sass", nargs="?", const="", metavar="REGEX", help="kernels to compile")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    lines = launches()
    print(f"{len(lines)} lines, {len(distinct)} distinct kernels", flush=True)
    with args.output.open("w", buffering=1) as output:
        print(*lines, sep="\n", file=output)
        if args.sass is not None:
            names = [f"{gpu.name} {step.kernel.__name__}" for gpu, step in distinct.values()]
            chosen = [nth for nth, name in enumerate(names) if re.search(args.sass, name)]
            with multiprocessing.get_context("fork").Pool(args.jobs) as workers:
                for line in workers.imap(machine_code_of, chosen):
                    print(line, file=output)


if __name__ == "__main__":
    main()
