"""What the tests share. Without a GPU the kernels run in Triton's interpreter, which lacks bf16."""

import contextlib
import importlib.util
from typing import Any, NamedTuple
from unittest import mock

import pytest
import torch

import segment_gemm as sg
from segment_gemm import kernels
from segment_gemm.gemm.wrapper import segment_gemm
from segment_gemm.moe import expert_lora
from segment_gemm.runtime import calls, devices
from segment_gemm.runtime.operands import Operand
from segment_gemm.runtime.program import Program
from segment_gemm.runtime.rehearsal import Rehearsal, meta
from segment_gemm.scheduler import gemm as scheduler
from segment_gemm.scheduler import gpus, usable_paths

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")
FACTS = devices.facts(DEVICE)
HALF = torch.bfloat16 if GPU else torch.float16
POISON = 12288.0  # exact in every dtype
H100 = gpus.named("H100")
GPUS = {gpu.capability: gpu for gpu in map(gpus.named, ["A100", "A10", "L40", "H100", "RTX 5090"])}
TENSOR_MEMORY_GPUS = {100: gpus.named("B200"), 103: gpus.named("B300")}

KERNEL_PATHS = [
    p for p in usable_paths(FACTS) if p != "torch" and importlib.util.find_spec("triton")
]
_kernel_params = [pytest.param(path, marks=pytest.mark.kernels) for path in KERNEL_PATHS]
each_kernel_backend = pytest.mark.parametrize("backend", _kernel_params)
large = pytest.mark.xdist_group("large")  # gigabytes each, so one at a time
needs_fp8 = pytest.mark.skipif(GPU and FACTS.capability < 89, reason="this GPU has no FP8")
each_backend = pytest.mark.parametrize("backend", ["torch", *_kernel_params])


def randn(*shape, dtype=HALF, scale=1.0):
    return torch.empty(shape, dtype=dtype, device=DEVICE).normal_(std=scale)


def ints(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def poisoned(*shape, dtype=HALF):
    return torch.full(shape, POISON, dtype=dtype, device=DEVICE)


def dequantized(values, scale):
    """In fp32, from a scale of any accepted form whose axes line up with the values'."""
    if scale is None:
        return values.float()
    scale = scale.reshape(*scale.shape, *[1] * (values.ndim - scale.ndim))
    for axis, size in enumerate(values.shape):
        if scale.shape[axis] not in (1, size):
            scale = scale.repeat_interleave(128, axis).narrow(axis, 0, size)
    return values.float() * scale


def fp8(*shape, dtype=torch.float8_e4m3fn):
    return randn(*shape).to(dtype)


def scales(*shape, size=1.0):
    return (torch.rand(shape, device=DEVICE) + 0.5) * size


def operands(rows, experts, n, k, dtype=HALF):
    """x, and weights [E, N, K]."""
    return randn(rows, k, dtype=dtype), randn(experts, n, k, dtype=dtype, scale=max(k, 1) ** -0.5)


def run(backend, x, w, lens, indices=None, out=None, column_major=True):
    indices = None if indices is None else ints(indices, torch.int32)
    wrapper = sg.SegmentGEMMWrapper(backend=backend)
    return wrapper.run(x, w, len(lens), column_major, out, ints(lens), None, indices)


def expected(x, w, lens, indices=None, rest=0.0, start=0):
    """The result in fp32 for weights [E, N, K], written without the library's own reference."""
    y = torch.full((len(x), w.shape[1]), rest, device=x.device)
    for length, index in zip(lens, indices or range(len(lens)), strict=True):
        rows, start = slice(start, start + length), start + length
        if 0 <= index < len(w):
            y[rows] = x[rows].float() @ w[index].float().T
        else:
            y[rows] = 0 if index == -1 else torch.nan
    return y


def assert_rows(got, want, roundings=1):
    """Every element is within the output's rounding of fp32, judged by its own row's size."""
    assert got.shape == want.shape
    if not got.numel():
        return
    assert torch.equal(got.isnan(), want.isnan()), "NaN is in the wrong places"
    allowed = max(torch.finfo(got.dtype).eps, 2e-5) * roundings
    got, want = got.float().nan_to_num(), want.float().nan_to_num()
    bad = (got - want).abs().amax(-1) > allowed * want.abs().amax(-1)
    assert not bad.any(), f"rows {bad.nonzero()[:8].tolist()} of {int(bad.sum())} are wrong"


def captured(call):
    """A CUDA graph of `call`, and what it returned."""
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call()
    return graph, result


def scratch_of(call, *args, **options):
    """The most GPU memory that `call` holds at once, in bytes."""
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    call(*args, **options)
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def launch(launcher, *args):
    """Record `launcher(program, *args)` with stand-ins for the tensors, and run it."""
    tensors, program = [], Program(FACTS, DEVICE.index)
    launcher(program, *Operand.of_each(args, tensors))
    program.load()
    program.run(tensors, [tensor.data_ptr() for tensor in tensors])


def gemm_call(out, x, w, offsets, indices=None, scales=(None, None), **options):
    """By default, `offsets` are lengths and the weights are column-major."""
    defaults = {"form": "lens", "count": offsets.shape[0], "column_major": True, "fill": False}
    (first, *others), (x_scale, w_scale) = w if isinstance(w, list) else [w], scales
    tensors = out, x, calls.Weights(first, w_scale), others, offsets, indices, x_scale
    return calls.SegmentGemm(*tensors, **defaults | options, backend="auto", check=False)


@contextlib.contextmanager
def present(gpu):
    """Yields a CUDA device that has the facts of `gpu`. Nothing can run on it."""
    facts = devices.facts
    devices.path.cache_clear()
    try:
        with mock.patch.object(devices, "facts", lambda d: gpu if d.type == "cuda" else facts(d)):
            yield torch.device("cuda", 0)
    finally:
        devices.path.cache_clear()


def warmed(gpu, warmup, *args, **options):
    """The programs that a `warmup` would compile on `gpu`."""
    programs = []
    with present(gpu) as device, mock.patch.object(Program, "load", lambda p: programs.append(p)):
        warmup(*args, **options, device=device)
    for program in programs:
        program.index = None
    return programs


def kernels_of(programs):
    launches = (launch for program in programs for launch in program.launches)
    return set(map(sg.runtime.compiler.specialization, launches))


class Layer(NamedTuple):
    """Experts on the meta device. The fields are arguments of `moe.warmup`."""

    num_experts: int
    hidden: int
    intermediate: int
    top_k: int
    dtype: torch.dtype
    weight_dtype: Any = None
    gated: bool = True
    bias: bool = False
    expert_map: bool = False
    lora: Any = None
    packed: Any = None
    activation: str = "silu"

    def warmed(self, gpu):
        return warmed(gpu, sg.moe.warmup, **self._asdict())

    def program(self, gpu, tokens, routing_dtype=torch.float32, strengths=False, **more):
        """Of one call of `fused_experts`. `strengths` gives the tokens' slots as a pool does."""
        count, options = self.num_experts, {"activation": self.activation, "limit": 7.0, **more}
        sizes = (
            (self.intermediate * (1 + self.gated), self.hidden),
            (self.hidden, self.intermediate),
        )
        for nth, (name, (n, k)) in enumerate(zip(("w13", "w2"), sizes, strict=True)):
            plain = meta(self.weight_dtype or self.dtype, count, n, k)
            options[name] = self.packed[nth] if self.packed else plain
            options[f"{name}_bias"] = meta(self.dtype, count, n) if self.bias else None
            if plain.itemsize == 1:
                options[f"{name}_scale"] = meta(torch.float32, count, n // 128, k // 128)
        if self.expert_map:
            options["expert_map"] = meta(torch.int32, count)
        if self.lora:
            lora = options["lora"] = expert_lora.for_tokens(self.lora, meta(torch.int32, tokens))
            if strengths:
                expert_lora.with_strengths(lora, meta(torch.int32, tokens, 2))
        options["topk_ids"] = meta(torch.int32, tokens, self.top_k)
        options["topk_weights"] = meta(routing_dtype, tokens, self.top_k)
        x = meta(self.dtype, tokens, self.hidden)
        with present(gpu) as device:
            (program,) = Rehearsal(None, device).record(lambda: sg.moe.fused_experts(x, **options))
        program.index = None
        return program


def meta_lora(
    layer, rank, slots=8, listed=False, shared=False, ranks=True, scales=True, rank_first=False
):
    """Adapters on the meta device, for a `Layer`'s `lora`.

    `listed` gives the gate and the up projection their own factors. With `shared`, the factors on
    the side of the hidden size serve all experts.
    """
    experts, hidden, inner = layer.num_experts, layer.hidden, layer.intermediate
    outer, count = 1 if shared else experts, 1 + listed
    rows = inner * (1 + layer.gated) // count

    def b(*shape):
        return (
            meta(layer.dtype, *shape[:2], rank, shape[2]).mT
            if rank_first
            else meta(layer.dtype, *shape, rank)
        )

    return sg.moe.ExpertLora(
        meta(torch.int32, 1),
        [meta(layer.dtype, slots, outer, rank, hidden) for _ in range(count)],
        [b(slots, experts, rows) for _ in range(count)],
        meta(layer.dtype, slots, experts, rank, inner),
        b(slots, outer, hidden),
        ranks=meta(torch.int32, count + 1, slots) if ranks else None,
        scales=meta(torch.float32, count + 1, slots) if scales else None,
    )


def run_tile(tile, call):
    """A segment GEMM on `tile`, whatever the scheduler would pick."""

    def launcher(program, *fields):
        kernels.gemm.segment_gemm(program, segment_gemm.record(fields), tile)

    launch(launcher, *segment_gemm._values(call))


def every_tile(device, format):
    """All that the GEMM scheduler can choose on `device`."""
    shapes = [(4096, k) for k in (16, 32, 64, 128, 4096)] + [(n, 4096) for n in (16, 32, 64, 128)]
    problems = [scheduler.GemmProblem(1, 1, n, k, format) for n, k in shapes]
    paths = [path for path in usable_paths(device) if path != "torch"]
    found = (t for p in problems for path in paths for t in scheduler.candidates(p, device, path))
    return list(dict.fromkeys(found))
