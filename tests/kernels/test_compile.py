"""Every GEMM kernel compiles for its architectures with no GPU, to the code that it should."""

import os
import re
from dataclasses import replace
from types import SimpleNamespace

import machine_code
import pytest
import torch
from support import GPUS, H100, TENSOR_MEMORY_GPUS, Layer, every_tile, gemm_call, meta_lora, warmed

import segment_gemm as sg
from segment_gemm import kernels
from segment_gemm.gemm.quantize import BLOCKS
from segment_gemm.runtime import calls, checks
from segment_gemm.runtime.operands import Operand
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler import formats

pytest.importorskip("triton")
pytestmark = pytest.mark.compiles
dense = Operand.dense


def recorded(gpu, launcher, *args):
    launcher(program := Program(gpu, None, "sm90" if gpu.capability == 90 else "sm80"), *args)
    return program


def program_for(gpu, tile, dtype, column_major, out_dtype=None):
    out = dense(0, out_dtype or checks.result_dtype(dtype), 512, 512)
    x, w, lens = dense(1, dtype, 512, 512), dense(2, dtype, 8, 512, 512), dense(3, torch.int64, 8)
    call = gemm_call(out, x, w, lens, column_major=column_major, fill=True)
    return recorded(gpu, kernels.gemm.segment_gemm, call, tile)


def compile_tiles(capability, kernel):
    gpu, count = GPUS[capability], 0
    for dtype in (torch.bfloat16, torch.float32):
        tiles = [tile for tile in every_tile(gpu, checks.format_of(dtype)) if tile.kernel == kernel]
        # A tile's forms differ only in their prologue: take the first, then the packed ones of two.
        first = {(t.m, t.n, t.k, t.stages): t for t in reversed(tiles)}
        chosen = [*first.values(), *[tile for tile in tiles if not tile.scan_width][:2]]
        if capability in (80, 89, 120):  # as sm86, or with more room: the two ends will do
            chosen = chosen[:1] + chosen[-1:]
        for nth, tile in enumerate(chosen):
            for column_major in (True, False)[: 1 + (nth % 4 == 0)]:
                ptx = machine_code.check(program_for(gpu, tile, dtype, column_major), tile)[-1]
                assert ("cp.async.bulk.tensor" in ptx) == (kernel != "pointer"), tile
                streams = kernel == "gluon" or (kernel == "tma" and tile.m <= 64)
                assert ("L2::cache_hint" in ptx) == streams, tile
                if kernel == "pointer" and tile.stages > 1:
                    assert not re.search(r"ld\.global\S*\.(v\d|b16)", ptx), f"not pipelined: {tile}"
                if dtype == torch.float32:
                    assert "mma" not in ptx, f"TF32 was not allowed: {tile}"
                else:
                    wide = capability == 90 and max(tile.m, tile.n) >= 64
                    assert ("wgmma.mma_async" if wide else "mma.sync") in ptx, tile
                count += 1
    return count


@pytest.mark.parametrize(
    "capability,kernel", [(90, "gluon"), (90, "tma")] + [(c, "pointer") for c in GPUS]
)
def test_tiles_compile(capability, kernel):
    assert int(machine_code.in_compiler(compile_tiles, capability, kernel)) >= 2


def compile_rowwise():
    tile = next(tile for tile in every_tile(H100, formats.HALF) if tile.kernel == "rowwise")
    programs = [program_for(GPUS[c], tile, torch.bfloat16, True) for c in (80, 90, 120)]
    return all("ld.global.v4" in machine_code.check(program, tile)[0] for program in programs)


def test_the_rowwise_kernel_compiles():
    assert machine_code.in_compiler(compile_rowwise) == "True"


def digest_of_the_last(*tiles):
    for nth in tiles:
        tile = [
            tile for tile in every_tile(H100, formats.HALF) if tile.scan_width and tile.m == 16
        ][nth]
        code = program_for(H100, tile, torch.bfloat16, True).compile()[0]
    return code.hash


def test_the_disk_cache_serves_calls_in_any_order():
    digests = [machine_code.in_compiler(digest_of_the_last, *tiles) for tiles in ([0], [-1, 0])]
    assert digests[0] == digests[1]


def ptx_version_after_a_switch(ptxas):
    program = program_for(H100, None, torch.bfloat16, True)
    program.compile()
    sg.runtime.compiler.compiled.clear()
    os.environ["TRITON_PTXAS_PATH"] = os.environ["TRITON_PTXAS_BLACKWELL_PATH"] = ptxas
    return re.search(r"\.version (\S+)", program.compile()[-1].asm["ptx"])[1]


def test_the_disk_cache_keeps_the_ptx_of_each_ptxas_apart(tmp_path):
    """torch.compile switches a process to another ptxas, and an older one refuses newer PTX."""
    import triton

    older = tmp_path / "ptxas"
    older.write_text(
        '#!/bin/sh\n[ "$1" = --version ] && exec echo "release 12.7"\n'
        f'exec "{triton.knobs.nvidia.ptxas.path}" "$@"\n'
    )
    older.chmod(0o755)
    assert machine_code.in_compiler(ptx_version_after_a_switch, str(older)) == "8.6"


def compile_wide_results():
    tiles = every_tile(replace(H100, gluon=False), formats.HALF)
    persistent = {(t.m, t.n): t for t in tiles if t.kernel == "tma" and t.per_sm}.values()
    programs = [program_for(H100, t, torch.bfloat16, True, torch.float32) for t in persistent]
    return max(program.compile()[-1].metadata.shared for program in programs)


def test_an_fp32_result_fits_in_shared_memory():
    assert 0 < int(machine_code.in_compiler(compile_wide_results)) <= H100.shared_memory


def compilations_after_warmup():
    for program in warmed(H100, sg.warmup, [(600, 16, 1024)], torch.half):
        program.compile()
    before = len(sg.runtime.compiler.compiled)
    for rows in (1, 7, 16, 100, 4096, 2**21):
        for count in (1, 8, 200, 600):
            out, x = dense(0, torch.half, rows, 16), dense(1, torch.half, rows, 1024)
            w, indptr = dense(2, torch.half, 600, 16, 1024), dense(3, torch.int64, count + 1)
            call = gemm_call(
                out, x, w, indptr, indptr.narrow(0, 1, count), form="indptr", count=count
            )
            recorded(H100, kernels.gemm.segment_gemm, call).compile()
    return len(sg.runtime.compiler.compiled) - before


def test_counts_cause_no_compilation_after_warmup():
    assert machine_code.in_compiler(compilations_after_warmup) == "0"


def compile_padding():
    count = 0
    for gpu in GPUS.values():
        call = calls.PadSegments(dense(0, torch.int64, 100), dense(1, torch.int64, 9), 16, "auto")
        program = recorded(gpu, kernels.gemm.pad_segments, call)
        count += len(machine_code.check(program, gpu.name))
        masked = SimpleNamespace(out=dense(0, torch.bfloat16, 8, 64, 512), counts=call.indptr)
        program = recorded(gpu, kernels.gemm.spare_rows.launch, masked)
        count += len(machine_code.check(program, gpu.name))
    return count


def test_padding_compiles():
    assert int(machine_code.in_compiler(compile_padding)) == 3 * len(GPUS)


def compile_ragged_k_and_runs(capability):
    gpu, bf16, codes = GPUS[capability], torch.bfloat16, []
    for size, dtype in ((512, bf16), (2048, bf16), (512, torch.float32)):
        a, ends = dense(0, dtype, 4096, size), dense(0, torch.int32, 8)
        call = calls.RaggedK(dense(0, dtype, 8, size, size), a, a, ends, "auto")
        codes += machine_code.check(recorded(gpu, kernels.gemm.ragged_k, call), f"size {size}")[-1:]
    by_tma = ["cp.async.bulk.tensor" in ptx and "wgmma" in ptx for ptx in codes]
    if capability == 90:
        w = dense(0, torch.float8_e4m3fn, 8, 512, 512)
        for rows in (1024, 8192):  # each has another first kernel
            x, out = dense(0, torch.float8_e4m3fn, rows, 512), dense(0, bf16, rows, 512)
            indices, scale = dense(0, torch.int32, rows), dense(0, torch.float8_e8m0fnu, rows, 4)
            call = calls.ContiguousGemm(out, x, calls.Weights(w), indices, scale, "auto")
            machine_code.check(recorded(gpu, kernels.gemm.contiguous_gemm, call), "contiguous")
    return by_tma


@pytest.mark.parametrize("capability", [86, 90])
def test_the_weights_gradient_and_the_contiguous_layout_compile(capability):
    by_tma = [capability == 90, capability == 90, False]
    assert machine_code.in_compiler(compile_ragged_k_and_runs, capability) == str(by_tma)


def compile_lora(capability):
    gpu, seen = GPUS[capability], set()
    shapes = [((512, 128), 64, torch.bfloat16, True)]
    if capability == 90:
        shapes += [((512,), 16, torch.bfloat16, False), ((512,), 512, torch.half, True)]
        shapes += [((512,), 16, torch.float32, False)]
    for widths, rank, dtype, ranked in shapes:
        options = {"num_slots": 8, "ranks": ranked, "scales": ranked}
        for program in warmed(gpu, sg.lora.warmup, 1024, widths, rank, dtype, **options):
            codes = machine_code.check(program, f"rank {rank}, {dtype}")
            for launch, ptx in zip(program.launches, codes, strict=True):
                if "PRECISION" in launch.constants:
                    assert ("mma" in ptx) == (dtype != torch.float32)
                    assert not re.search(r"(ld|st)\.global\.b16", ptx), "not vectorised"
                    seen.add((launch.kernel.__name__, launch.constants["SWAP_AB"]))
    return sorted(seen)


@pytest.mark.parametrize("capability", GPUS)
def test_lora_compiles(capability):
    both_forms = [(kernel, swap) for kernel in ("expand", "shrink") for swap in (False, True)]
    assert machine_code.in_compiler(compile_lora, capability) == str(both_forms)


def compile_linear():
    options = dict.fromkeys(("ranks", "scales", "linear", "bias", "affine"), True)
    names = set()
    for program in warmed(H100, sg.lora.warmup, 4096, (640, 128), 64, num_slots=8, **options):
        if {launch.kernel.__name__ for launch in program.launches} - {"shrink", "expand"}:
            machine_code.check(program, "linear")
            names |= {launch.kernel.__name__ for launch in program.launches}
    return sorted(names - {"shrink", "expand", "count_keys", "place_keys", "sum_splits"})


def test_linear_compiles():
    kernels = [
        "add_splits",
        "base_product",
        "expand_by_rank",
        "gluon_gemm",
        "rescale",
        "select_slots",
        "sum_base",
    ]
    assert machine_code.in_compiler(compile_linear) == str(kernels)


RANK_FIRST_KERNELS = ["expand", "expand_by_rank", "expand_streamed", "gluon_gemm"]


def compile_rank_first(every_option):
    options = {"ranks": True, "scales": every_option, "affine": every_option}
    options |= {"num_slots": 32, "linear": True, "rank_first": True}
    names = set()
    widths = (14336,) if every_option else (4096, 1024, 1024)
    for program in warmed(H100, sg.lora.warmup, 4096, widths, 64, **options):
        for launch in program.launches:
            if launch.kernel.__name__ in RANK_FIRST_KERNELS:
                names.add(launch.kernel.__name__)
                ptx = machine_code.check(program, f"rank first, {widths}")[-1]
                assert "expand" not in ptx or not re.search(r"(ld|st)\.global\.b16", ptx)
    return sorted(names)


@pytest.mark.parametrize("every_option", [False, True])
def test_slots_with_the_rank_first_compile(every_option):
    assert machine_code.in_compiler(compile_rank_first, every_option) == str(RANK_FIRST_KERNELS)


def compile_experts(capability):
    gpu, bf16, count = GPUS[capability], torch.bfloat16, 0
    cases = [(tokens, bf16, 0) for tokens in (1, 64, 256, 8192)]
    cases += [(64, bf16, 16), (8192, bf16, 64)]
    cases += [(tokens, torch.float8_e4m3fn, 0) for tokens in (64, 8192) if capability >= 89]
    cases += [(8192, torch.float8_e4m3fn, 16)] * (capability == 90)
    for tokens, dtype, rank in cases if capability in (80, 90) else cases[1::2]:
        layer = Layer(32, 1024, 512, 4, bf16, dtype)
        if rank:
            layer = layer._replace(lora=meta_lora(layer, rank, listed=rank > 16), bias=True)
        program = layer.program(gpu, tokens)
        codes = machine_code.check(program, f"{tokens} tokens, {dtype}, rank {rank}")
        count += sum("mma" in ptx for ptx in codes)
        for launch, ptx in zip(program.launches, codes, strict=True):
            if launch.kernel.is_gluon() and "cp.async.cg" in ptx:  # it gathers rows
                assert re.search(
                    r"(?s)fence\.proxy\.async(?:(?!mbarrier\.try_wait).)*wgmma\.mma", ptx
                )
    return count


@pytest.mark.parametrize("capability", GPUS)
def test_experts_compile(capability):
    assert int(machine_code.in_compiler(compile_experts, capability)) >= 8


def compile_fp8_with_unquantised_rows(capability):
    bf16, codes = torch.bfloat16, []
    layer = Layer(32, 1024, 512, 4, bf16, torch.float8_e4m3fn)
    adapted = layer._replace(lora=meta_lora(layer, 16))
    for each, tokens in [(layer, 8192), (layer, 1), (adapted, 8192)][: 1 + 2 * (capability == 90)]:
        program = each.program(GPUS[capability], tokens, row_dtype=bf16)
        program.launches = [own for own in program.launches if "ACTIVATION" in own.constants]
        codes += machine_code.check(program, f"{tokens} tokens")
    return all(re.search(r"mma.*bf16\.bf16", ptx) for ptx in codes) and len(codes)


@pytest.mark.parametrize("capability", [89, 90])
def test_fp8_experts_with_unquantised_rows_compile(capability):
    assert int(machine_code.in_compiler(compile_fp8_with_unquantised_rows, capability)) >= 2


def compile_clamped_gates():
    bf16, names = torch.bfloat16, []
    packed = [sg.PackedWeights(s, "mxfp4", "meta") for s in ((32, 1024, 1024), (32, 1024, 512))]
    for layer in (
        Layer(32, 1024, 512, 4, bf16, activation="silu_then_clamp"),
        Layer(32, 1024, 512, 4, bf16, torch.float8_e4m3fn, activation="clamped_silu"),
        Layer(32, 1024, 512, 4, bf16, packed=packed, activation="clamped_silu"),
    ):
        program = layer.program(H100, 8192)
        gated = (
            each for each in program.launches if "clamp" in each.constants.get("ACTIVATION", "")
        )
        program.launches = [*gated]
        machine_code.check(program, layer.activation)
        names += [launch.kernel.is_gluon() for launch in program.launches]
    return names


def test_clamped_gates_compile():
    assert machine_code.in_compiler(compile_clamped_gates) == str([True] * 3)


def compile_padded_experts(listed):
    bf16, names = torch.bfloat16, set()
    for tokens, dtype in [(64, bf16), (8192, bf16)] + [
        (1, bf16),
        (128, torch.float8_e4m3fn),
    ] * listed:
        layer = Layer(32, 1024, 512, 4, bf16, dtype)
        lora = meta_lora(layer, 64, listed=listed, scales=not listed, rank_first=True)
        program = layer._replace(lora=lora).program(H100, tokens)
        codes = machine_code.check(program, f"rank first, {tokens} tokens, {dtype}")
        for launch, ptx in zip(program.launches, codes, strict=True):
            if launch.kernel.__name__ == "expert_gemm":
                assert "ld.global.b16" not in ptx, "B is not loaded in vectors"
            elif launch.kernel.is_gluon():
                assert launch.constants["B_BOX"].ends_at_rank
            names.add(launch.kernel.__name__)
    return {"expert_gemm", "gluon_gemm"} <= names


@pytest.mark.parametrize("listed", [False, True])
def test_experts_slots_with_the_rank_first_compile(listed):
    assert machine_code.in_compiler(compile_padded_experts, listed) == "True"


def compile_adapters(ranks, scales):
    options = {"num_slots": 8, "ranks": ranks, "scales": scales, "linear": True}
    linear = warmed(H100, sg.lora.warmup, 4096, (4096,), 16, **options)
    programs = [next(p for p in linear if p.launches[-1].kernel.is_gluon())]
    layer = Layer(32, 1024, 512, 4, torch.bfloat16, torch.bfloat16)
    layer = layer._replace(lora=meta_lora(layer, 16, listed=True, ranks=ranks, scales=scales))
    programs += [layer.program(H100, tokens, strengths=ranks) for tokens in (64, 8192)]
    return [any("wgmma" in ptx for ptx in machine_code.check(p, "adapters")) for p in programs]


@pytest.mark.parametrize("ranks,scales", [(False, False), (True, False), (False, True)])
def test_adapters_compile_without_ranks_or_scales(ranks, scales):
    assert machine_code.in_compiler(compile_adapters, ranks, scales) == str([True] * 3)


def compile_separate(capability):
    gpu, bf16, codes = GPUS[capability], torch.bfloat16, []
    square = dense(0, bf16, 1024, 1024)
    for rows in (8, 8192):
        x, ws = dense(0, bf16, rows, 1024), [square, square.transposed(), dense(0, bf16, 1024, 50)]
        call = calls.GroupedGemm(dense(0, bf16, 2**25), [x] * 3, ws, "auto")
        program = recorded(gpu, kernels.gemm.grouped_gemm, call)
        codes += machine_code.check(program, f"{rows} rows")[-1:]
        call = gemm_call(x, x, [square] * 4, dense(0, torch.int32, 4), fill=True)
        program = recorded(gpu, kernels.gemm.segment_gemm, call)
        codes += machine_code.check(program, f"a list, {rows} rows")[-1:]
    return ["tensormap.replace" in ptx for ptx in codes]


@pytest.mark.parametrize("capability", [80, 86, 90])
def test_separate_allocations_compile_to_descriptors_built_on_the_device(capability):
    built = [True, False, True, True] if capability == 90 else [False] * 4
    assert machine_code.in_compiler(compile_separate, capability) == str(built)


def compile_fp8(capability):
    gpu, count = (GPUS | TENSOR_MEMORY_GPUS)[capability], 0
    for tile in {(t.kernel, t.m): t for t in every_tile(gpu, formats.FP8)}.values():
        ptx = machine_code.check(program_for(gpu, tile, torch.float8_e4m3fn, True), tile)[-1]
        count += bool(re.search(r"mma\S*(e4m3\.e4m3|f8f6f4)", ptx)) - 1
    for block in BLOCKS:
        scales, values = dense(0, torch.float32, 512, 4), dense(0, torch.float8_e4m3fn, 512, 512)
        call = calls.QuantizeFp8(scales, values, dense(0, torch.bfloat16, 512, 512), *block, "auto")
        program = recorded(gpu, kernels.gemm.quantize_fp8, call)
        count += "cvt.rn.satfinite.e4m3" in machine_code.check(program, block)[0]
    return count


@pytest.mark.parametrize("capability", [89, 90, 100, 103, 120])
def test_fp8_compiles(capability):
    assert machine_code.in_compiler(compile_fp8, capability) == "3"


def compile_fp8_experts(capability):
    layer = Layer(32, 1024, 512, 4, torch.bfloat16, torch.float8_e4m3fn)
    codes = machine_code.check(layer.program(TENSOR_MEMORY_GPUS[capability], 8192), layer)
    return sum("mma" in ptx for ptx in codes)


@pytest.mark.parametrize("capability", TENSOR_MEMORY_GPUS)
def test_fp8_experts_do_not_spill_in_prefill(capability):
    assert machine_code.in_compiler(compile_fp8_experts, capability) == "2"
