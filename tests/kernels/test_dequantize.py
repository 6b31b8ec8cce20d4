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


def bytes_of(*registers):
    return torch.stack([each >> shift & 255 for each in registers for shift in (0, 8, 16, 24)])


def permuted(a, b, selector):
    nibbles = torch.stack([selector >> 4 * nth & 15 for nth in range(4)])
    assert (nibbles < 8).all(), "a nibble's top bit would replicate a sign"
    return sum(byte << 8 * nth for nth, byte in enumerate(bytes_of(a, b).gather(0, nibbles)))


def signed(a):
    return (a ^ 2**31) - 2**31


INTEGER_OPERATIONS = {
    "mov.b32": lambda a: a,
    "and.b32": lambda a, b: a & b,
    "shl.b32": lambda a, b: a << b,
    "shr.b32": lambda a, b: a >> b,
    "shr.s32": lambda a, b: signed(a) >> b,
    "lop3.b32": lambda a, b, c, table: {0xEA: a & b | c, 0x40: a & b & ~c}[int(table[0])],
    "prmt.b32": permuted,
    "mad.lo.u32": lambda a, b, c: a * b + c,
    "mul.hi.u32": lambda a, b: a * b >> 32,
    "dp4a.u32.s32": lambda a, b, c: (bytes_of(a) * bytes_of(b).char()).sum(0) + c,
    "dp2a.lo.u32.u32": lambda a, b, c: (a & 0xFFFF) * (b & 255) + (a >> 16) * (b >> 8 & 255) + c,
}


def emulate(ptx, *inputs):
    """The few instructions that the decoders use, on 32-bit values held in int64."""
    registers = {f"${number}": value for number, value in enumerate(inputs, 1)}
    for line in ptx.strip("{ ;}").split("; ")[1:]:
        operation, target, *names = re.split(",? ", line)
        a, *rest = (
            registers[name] if name in registers else torch.full_like(inputs[0], int(name, 0))
            for name in names
        )
        if operation.startswith("fma.rn."):
            dtype = HALVES[operation.removeprefix("fma.rn.")]
            x, y, z = (halves(each, dtype) for each in (a, *rest))
            a = register_of(*(x * y + z).to(dtype))
        else:
            a = INTEGER_OPERATIONS[operation](a, *rest) & 0xFFFFFFFF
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


def test_the_fp8_ptx_decodes_every_word_at_every_scale():
    from segment_gemm.kernels.hopper.packed import fp8

    words = torch.stack([torch.randperm(2**16) for _ in range(4)])
    fields = torch.randint(255, words.shape).where(words % 8 == 0, 220 + words.flip(0) % 35)
    scales = sum(field << 8 * place for place, field in enumerate(fields))
    inputs = register_of(*words[:2].short()), register_of(*words[2:].short()), scales
    for place, bits in enumerate(BIT_PLACES["e2m1"]):
        codes = sum((words >> bit & 1) << nth for nth, bit in enumerate(bits))
        scale = (fields[place] - 253.0).exp2() * (fields[place] >= fp8.LEAST_FIELD)
        want = torch.tensor(E2M1)[codes & 7] * (1 - codes // 8 * 2) * scale * fp8.EXCESS.value
        got = bytes_of(emulate(fp8.decode_ptx(place), *inputs)).byte().view(torch.float8_e5m2)
        assert torch.equal(got.float(), want)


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


def compile_fp8_rows():
    packed = [sg.PackedWeights((128, n, 2880), "mxfp4", "meta") for n in (5760, 2880)]
    layer = Layer(128, 2880, 2880, 4, torch.bfloat16, packed=packed, bias=True)
    options = {"activation": "gpt_oss", "interleaved": True, "row_dtype": torch.float8_e4m3fn}
    codes = []
    for tokens, kept in ((8192, slice(2, 4)), (1024, slice(-2, -1)), (1, slice(1))):
        program = layer.program(GPUS[90], tokens, **options)
        program.launches = program.launches[kept]
        codes += machine_code.check(program, f"FP8 rows, {tokens} tokens")
    return [bool(re.search(r"wgmma\S*e5m2\.e4m3", ptx)) for ptx in codes]


@pytest.mark.compiles
def test_fp8_rows_compile():
    """The quantiser and the up GEMM, the lower tile's down GEMM, and the quantiser that widens."""
    assert machine_code.in_compiler(compile_fp8_rows) == str([False, True, True, False])


def compile_segment_gemm():
    weights, bf16 = sg.PackedWeights((8, 1024, 1024), "int4-g128-bf16", "meta"), torch.bfloat16
    programs = warmed(GPUS[90], sg.warmup, [weights])
    return sum(check(program, "segments", bf16) for program in programs[::2] + programs[-1:])


@pytest.mark.compiles
def test_4bit_tiles_compile():
    assert machine_code.in_compiler(compile_segment_gemm) == "2"  # the rest are Gluon's
