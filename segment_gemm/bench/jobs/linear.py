"""Linear layers with LoRA, on a server's steps. The yardstick is the base alone: torch's GEMM, or
for a quantised base our own segment GEMM.

A contender takes x, the `Base`, the LoRA job's a and b, the output y, and each token's slot.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import segment_gemm as sg
from segment_gemm.bench.job import BASE, OURS, Inputs, Job, Ready
from segment_gemm.bench.jobs import moe4
from segment_gemm.bench.jobs.lora import served
from segment_gemm.bench.measure import seeded_normal, weight_copies
from segment_gemm.bench.operands import BLOCK, in_fp32, with_scales
from segment_gemm.bench.peers.gemm import poisoned
from segment_gemm.bench.workloads import LINEAR, LINEAR_CPU, AdaptedLinear


class Base(NamedTuple):
    weight: Tensor | sg.PackedWeights
    scale: Tensor | None = None  # of an FP8 weight
    row_block: tuple[int, int] = (1, -1)  # in which the rows are then quantised

    def in_fp32(self, x: Tensor) -> Tensor:
        """Its product with x."""
        if not isinstance(self.weight, Tensor):
            return x.float() @ self.weight.dequantize()[0].T
        if self.scale is not None:
            x = in_fp32(*sg.quantize_fp8(x, self.row_block, backend="torch"))
        return x.float() @ in_fp32(self.weight, self.scale).T


def inputs(load: AdaptedLinear, device: torch.device) -> Inputs:
    random, step, width = seeded_normal(device), load.step, sum(load.d_outs)

    def weights(*shape: int) -> Tensor:
        return random(*shape, std=shape[-1] ** -0.5)

    def base_layer(seed: int) -> Base:
        if load.format == "bf16":
            return Base(weights(width, load.d_in))
        if load.format != "fp8":
            generator = torch.Generator(device).manual_seed(seed)
            return Base(moe4.packed(moe4.weights_of(load, width, load.d_in, generator)))
        shape, block = (1, width, load.d_in), (load.height, load.group)
        values, scales = with_scales(random, 1, *shape, std=load.d_in**-0.5, block=block)
        assert scales is not None
        return Base(values[0], scales[0], (1, BLOCK if load.group else -1))

    x, slots = random(step.tokens, load.d_in), torch.tensor(step.token_slots(), device=device)
    banks = [
        (
            base_layer(seed),
            [weights(step.slots, step.rank, load.d_in) for _ in load.d_outs],
            [weights(step.slots, d_out, step.rank) for d_out in load.d_outs],
        )
        for seed in range(weight_copies(load.base_bytes, device))
    ]
    weight, all_a, all_b = banks[0]
    reference = weight.in_fp32(x)
    for slot in slots.unique().tolist():
        rows, slices = x[slots == slot].float(), zip(all_a, all_b, strict=True)
        deltas = [rows @ a[slot].float().T @ b[slot].float().T for a, b in slices]
        reference[slots == slot] += torch.cat(deltas, 1)
    y = poisoned(x, len(x), width)
    copies = [(x, *bank, y, slots) for bank in banks]
    return Inputs(copies, reference, reset=lambda: y.fill_(torch.nan))


def _product(x: Tensor, w: Base, y: Tensor) -> Callable[[], Tensor]:
    """The base alone, into y."""
    weight = w.weight
    if isinstance(weight, Tensor) and w.scale is None:
        return lambda: torch.mm(x, weight.T, out=y)
    ends = torch.tensor([0, len(x)], device=x.device)
    run = partial(sg.SegmentGEMMWrapper().run, batch_size=1, weight_column_major=True)
    run = partial(run, out=y, seg_indptr=ends)
    if not isinstance(weight, Tensor) or w.scale is None:
        return partial(run, x, weight)
    run = partial(run, weights=weight[None], w_scale=w.scale[None])

    def in_fp8() -> Tensor:
        rows, scale = sg.quantize_fp8(x, w.row_block)
        return run(rows, x_scale=scale)

    return in_fp8


def ours(x: Tensor, w: Base, a: list[Tensor], b: list[Tensor], y: Tensor, slots: Tensor) -> Ready:
    plan, tables = sg.lora.plan(slots, len(a[0])), served(a[0])
    return Ready(
        lambda: sg.lora.linear(x, w.weight, a, b, plan, w_scale=w.scale, out=y, **tables), lambda: y
    )


def unfused(
    x: Tensor, w: Base, a: list[Tensor], b: list[Tensor], y: Tensor, slots: Tensor
) -> Ready:
    plan, tables, product = sg.lora.plan(slots, len(a[0])), served(a[0]), _product(x, w, y)
    return Ready(lambda: sg.lora.add_delta(product(), x, a, b, plan, **tables), lambda: y)


def base(x: Tensor, w: Base, a: list[Tensor], b: list[Tensor], y: Tensor, slots: Tensor) -> Ready:
    return Ready(_product(x, w, y), lambda: y, reference=lambda: w.in_fp32(x))


JOB = Job(
    name="linear",
    workloads=LINEAR,
    cpu_workloads=LINEAR_CPU,
    host_timed=frozenset({"decode-32-qkv"}),
    libraries=(),
    inputs=inputs,
    own={OURS: ours, BASE: base, "base-then-delta": unfused},
    takes_backend=False,
)
