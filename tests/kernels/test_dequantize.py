"""The 4-bit main loop's PTX: what it computes, by emulation, and the machine code around it."""

import re

import machine_code
import pytest
import torch
from support import GPUS, TENSOR_MEMORY_GPUS, Layer, meta_lora, warmed

import segment_gemm as sg
from segment_gemm.reference.packed import BIT_PLACES, E2M1
from segment_gemm.scheduler.formats import ENCODINGS

tl = pytest.importorskip("triton.language")
# Later releases pass a scale that two steps share through shared memory, but never the weights.
SCALE_STORES = 0 if pytest.importorskip("triton").__version__.startswith("3.6.") else 2
HALVES = {"bf16x2": torch.bfloat16, "f16x2": torch.float16}


def halves(register, dtype):
    return torch.stack([register & 0xFFFF, register >> 16]).short().view(dtype).double()


def register_of(low, high):
    return low.view(torch.int16).long() & 0xFFFF | (high.view(torch.int16).long() & 0xFFFF) << 16


def emulate(ptx, *inputs):
    """The few instructions that `decode_ptx` uses, on 32-bit values held in int64."""
    registers = {f"${number}": value for number, value in enumerate(inputs, 1)}
    for line in ptx.strip("{ ;}").split("; ")[1:]:
        operation, target, *names = re.split(",? ", line)
        a, *rest = (
            registers[name] if name in registers else torch.full_like(inputs[0], int(name, 0))
            for name in names
        )
        if operation == "lop3.b32":
            assert names[-1] == "0xea"
            a = a & rest[0] | rest[1]
        elif operation.startswith("fma.rn."):
            dtype = HALVES[operation.removeprefix("fma.rn.")]
            x, y, z = (halves(each, dtype) for each in (a, *rest))
            a = register_of(*(x * y + z).to(dtype))
        elif operation != "mov.b32":
            a = {"shl.b32": a << rest[0], "shr.b32": a >> rest[0]}[operation] & 0xFFFFFFFF
        registers[target] = a
    return registers["$0"]


@pytest.mark.parametrize("name", ["mxfp4", "int4-g32-bf16", "int4-g32-bf16-zp"])
@pytest.mark.parametrize("dtype", HALVES.values())
def test_the_ptx_decodes_every_word(name, dtype):
    from segment_gemm.kernels.common.dequantize import decode_ptx, negated_whole

    encoding, is_bf16 = ENCODINGS[name], dtype == torch.bfloat16
    tl_dtype = tl.bfloat16 if is_bf16 else tl.float16
    words = torch.stack([torch.arange(2**16), torch.randperm(2**16)])
    excess = 1.0 if encoding.codes == "int4" else 2.0 ** (126 if is_bf16 else 14)
    scales = ((torch.rand(words.shape) + 0.5) * excess).to(dtype)
    zero_points = torch.randint(16, words.shape)
    offsets = (zero_points | negated_whole(tl_dtype)).short()
    inputs = register_of(*words.short()), register_of(*scales), register_of(*offsets)
    for place, bits in enumerate(BIT_PLACES[encoding.codes]):
        codes = sum((words >> bit & 1) << nth for nth, bit in enumerate(bits))
        if encoding.codes == "e2m1":
            values = torch.tensor(E2M1)[codes & 7] * (1 - codes // 8 * 2)
        else:
            values = codes - (zero_points if encoding.zero_points else 8)
        got = halves(emulate(decode_ptx(encoding, tl_dtype, place), *inputs), dtype)
        assert torch.equal(got, (values * scales.double() / excess).to(dtype).double())


def main_loop(code):
    """The instructions of the loop that has both a product and asynchronous copies."""
    lines = re.findall(r"/\*([0-9a-f]{4,5})\*/\s+(.*?);", machine_code.dump(code, "-sass"))
    loops = []
    for at, text in lines:
        if back := re.search(r"BRA.*0x([0-9a-f]+)", text):
            span = range(int(back[1], 16), int(at, 16) + 1)
            loops.append("\n".join(text for at, text in lines if int(at, 16) in span))
    (loop,) = [loop for loop in loops if "MMA" in loop and "LDGSTS" in loop]
    return loop


def check(program, label, dtype):
    machine_code.check(program, label)
    codes = [
        code
        for launch, code in zip(program.launches, program.compile(), strict=True)
        if launch.constants.get("PACKED") or launch.constants.get("LOOP")
    ]
    if dtype != torch.float32 and not program.device.has_tensor_memory:
        for loop in map(main_loop, codes):
            stores = len(re.findall(r"\bSTS", loop))
            assert stores <= SCALE_STORES, f"the weights go back to shared memory: {label}"
            assert not re.search(r"LDG\b", loop), f"a load is not pipelined: {label}"
            assert 2 * loop.count("gsb0, 0x0") <= loop.count("GMMA"), f"serialised: {label}"
    return len(codes)


def compile_layers(capability):
    gpu, bf16, half, count = (GPUS | TENSOR_MEMORY_GPUS)[capability], torch.bfloat16, torch.half, 0
    cases = [  # tokens, the two encodings, dtype and rank
        (1, "int4-g128-bf16", "nvfp4", bf16, 0),
        (8192, "mxfp4", "int4-g32-fp16-zp", bf16, 0),
        (64, "mxfp4", "int4-g64-bf16", half, 16),
        (128, "int4-g128-fp16-zp", "nvfp4", half, 0),
        (256, "int4-g32-bf16", "int4-g64-fp16", bf16, 0),
        (8192, "int4-g32-bf16", "mxfp4", bf16, 64),
        (64, "nvfp4", "int4-g128-bf16-zp", torch.float32, 0),
        (2, "mxfp4", "int4-g32-bf16", bf16, 0),
    ]
    for tokens, up, down, dtype, rank in {90: cases, 80: cases[:3]}.get(capability, cases[1:2]):
        w13 = sg.PackedWeights((128, 2 * 1440, 2880), up, "meta")
        w2 = sg.PackedWeights((128, 2880, 1440), down, "meta")
        layer = Layer(128, 2880, 1440, 8, dtype, packed=(w13, w2), bias=True)
        layer = layer._replace(lora=meta_lora(layer, rank, listed=True) if rank else None)
        program = layer.program(gpu, tokens, dtype)
        count += check(program, f"{tokens} tokens, {up}, {down}, {dtype}, rank {rank}", dtype)
    return count


@pytest.mark.compiles
@pytest.mark.parametrize("capability", [80, 86, 90, 100, 120])
def test_4bit_experts_compile(capability):
    assert int(machine_code.in_compiler(compile_layers, capability)) >= 2


def compile_segment_gemm():
    weights, bf16 = sg.PackedWeights((8, 1024, 1024), "int4-g128-bf16", "meta"), torch.bfloat16
    programs = warmed(GPUS[90], sg.warmup, [weights])
    return sum(check(program, "segments", bf16) for program in programs[::2] + programs[-1:])


@pytest.mark.compiles
def test_4bit_tiles_compile():
    assert machine_code.in_compiler(compile_segment_gemm) == "3"  # the rest are Gluon's
