"""The cases that a device must pass, and the comparison of each with the fp32 reference."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from segment_gemm.runtime.operands import Launch
from segment_gemm.runtime.rehearsal import Rehearsal
from segment_gemm.scheduler import Device, usable_paths
from segment_gemm.scheduler.formats import FP8

from . import calls
from .operands import DTYPES, Draw

FOUR_BIT = ("mxfp4", "nvfp4", "int4-g128-bf16", "int4-g32-fp16-zp")
EVERY_FORMAT = (*DTYPES, "fp8", *FOUR_BIT)
ROWS = (5, 150, 2100)  # a decode step, a fuller one, and a prefill
ROUNDINGS = 4  # of a result's dtype, by which a row may be off, measured at its largest element
FP8_EXPERT_ROUNDINGS = 16  # a near tie in quantising the activations moves one by 7%


class Family(NamedTuple):
    name: str
    draw: Callable[[Draw, int], calls.Call]
    formats: Sequence[str] = ("bf16",)
    rows: Sequence[int] = ROWS
    takes_backend: bool = True

    def uses_fp8(self, format: str) -> bool:
        return format.startswith("fp8") or "FP8" in self.name


_linear = partial(calls.adapters, call="linear")
_wide_linear = partial(_linear, k=1040, widths=(4096, 4112))
_LINEAR_ROWS, _PADDED, _DORA = (5, 40, 150, 700, 2100), ["rank first"], ["scales", "affine"]
# Those that compile longest are first.
FAMILIES = (
    Family("experts with LoRA", partial(calls.experts, rank=16), ("bf16", "fp8", FOUR_BIT[2])),
    Family("lora.linear", _linear, ("bf16", "fp16"), _LINEAR_ROWS),
    Family("lora.linear, padded", partial(_linear, rank=64, extras=_PADDED), rows=_LINEAR_ROWS),
    Family("lora.linear, crowded", partial(_wide_linear, slots=17, extras=_PADDED), rows=[1500]),
    Family("lora.linear, DoRA", partial(_wide_linear, extras=_DORA), rows=(5, 1400, 1500)),
    Family("lora.linear, quantised", _linear, ("fp8", FOUR_BIT[2])),
    Family("experts", calls.experts, EVERY_FORMAT),
    Family("experts, GPT-OSS", partial(calls.experts, activation="gpt_oss"), ["mxfp4"]),
    Family("experts, FP8 rows", partial(calls.experts, row_dtype=torch.float8_e4m3fn), ["mxfp4"]),
    Family("GEMM", calls.gemm, (*EVERY_FORMAT, "fp8-ue8m0")),
    Family("GEMM, row-major", partial(calls.gemm, layout="by row"), ["fp16"]),
    Family("GEMM, listed weights", partial(calls.gemm, layout="listed")),
    Family("GEMM, thin K", partial(calls.gemm, k=16)),
    Family("GEMM, thin N", partial(calls.gemm, n=16)),
    Family("GEMM, unaligned", partial(calls.gemm, n=131, k=77), ["fp16"]),
    Family("lora.add_delta", calls.adapters, tuple(DTYPES)),
    Family("lora.shrink and expand", partial(calls.adapters, call="expand", rank=24, extras=_DORA)),
    Family("masked_gemm", calls.masked, ("bf16", "fp8")),
    Family("contiguous_gemm", calls.contiguous, ("bf16", "fp8")),
    Family("grouped_gemm", calls.grouped, ("bf16", "fp32")),
    Family("grouped_mm, ragged K", calls.ragged_k, ("bf16", "fp32"), takes_backend=False),
    Family("grouped_mm, small", partial(calls.ragged_k, k=144), takes_backend=False),
    Family("pad_segments", calls.padding, ["int32"], takes_backend=False),
    Family("quantize_fp8", calls.quantize, ["fp8"]),
    Family("router", calls.router),
    Family("router, groups", partial(calls.router, num_groups=4, top_groups=2)),
    Family("the pool's selection", calls.selection, ["int32"]),
)


class Case(NamedTuple):
    family: Family
    format: str
    path: str

    def launches(self, device: str, rows: int) -> list[Launch]:
        call = self.family.draw(Draw(self.format, 0, "meta", "meta", self.path), rows)
        programs = Rehearsal(None, torch.device(device)).record(call)
        return [launch for program in programs for launch in program.launches]

    @torch.no_grad()
    def fault(self, device: str, source: str = "cpu", graph: bool = False) -> str:
        """What is wrong, if anything. The reference runs on `source`."""
        requantizes = self.family.name.startswith("experts") and self.family.uses_fp8(self.format)
        roundings = FP8_EXPERT_ROUNDINGS if requantizes else ROUNDINGS
        for rows in self.family.rows:
            own = Draw(self.format, rows, source, device, self.path)
            call = self.family.draw(own, rows)
            for replayed in range(1 + graph):  # a replay gets new operands and metadata
                exact = Draw(self.format, rows + replayed, source, source)
                reference = self.family.draw(exact, rows)
                got = _replay(call, own, exact) if replayed else call()
                want = reference()
                pairs = zip(own.outputs or got, exact.outputs or want, strict=True)
                if wrong := sum(_wrong_rows(*pair, roundings) for pair in pairs):
                    return f"wrong rows: {wrong}, in a {('call', 'graph')[replayed]} of {rows} rows"
        return ""


def cases_for(device: Device) -> list[Case]:
    """A CPU has no kernels for more rows to reach, so it gets only the fewest."""
    paths = [path for path in usable_paths(device) if path != "torch"] if device.cuda else ["torch"]
    return [
        Case(family if device.cuda else family._replace(rows=ROWS[:1]), format, path)
        for path in paths
        for family in FAMILIES
        for format in family.formats
        if family.takes_backend or path == paths[0]
        if not (family.uses_fp8(format) and 0 < device.capability < FP8.min_capability)
    ]


def _replay(call: calls.Call, own: Draw, new: Draw) -> Sequence[Tensor]:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = call()
    for result in [] if own.outputs else results:
        result.view(torch.uint8).fill_(255)  # NaN in every float
    for tensor, values in zip(own.tensors, new.tensors, strict=True):
        tensor.copy_(values)
    graph.replay()
    torch.cuda.synchronize()  # before the graph is freed
    return results


def _wrong_rows(got: Tensor, want: Tensor, roundings: int) -> int:
    """NaN must be left where the reference leaves it, and only there."""
    eps = max(torch.finfo(got.dtype).eps, 2e-5) if got.is_floating_point() else 0
    got, want = got.to(want.device).float(), want.float()
    allowed = min(eps * roundings, 1 / 8) * want.nan_to_num().abs().amax(-1, keepdim=True)
    right = ((got - want).abs() <= allowed) | (got.isnan() & want.isnan())
    return int((~right).any(-1).sum())
