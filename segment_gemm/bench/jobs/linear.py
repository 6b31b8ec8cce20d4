"""Linear layers with LoRA, on a server's steps. The yardstick is the fastest base alone: torch's
GEMM, or for a quantised base our own segment GEMM or a peer's.

A contender takes x, the `Base`, the LoRA job's a and b, the output y, and each token's slot. Its
keywords are the slots' ranks and scales.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import segment_gemm as sg
from segment_gemm.bench import workloads
from segment_gemm.bench.job import BASE, OURS, Inputs, Job, Ready
from segment_gemm.bench.jobs import moe4
from segment_gemm.bench.jobs.lora import as_stored, served
from segment_gemm.bench.measure import seeded_normal, weight_copies
from segment_gemm.bench.operands import BLOCK, Base, FourBit, in_fp32, with_scales
from segment_gemm.bench.peers.gemm import poisoned
from segment_gemm.bench.peers.linear import PRODUCTS, Product
from segment_gemm.bench.peers.moe import ROUNDED_ROWS_TOLERANCE

Bank = list[Tensor]  # one factor of each slice


def base_in_fp32(x: Tensor, w: Base) -> Tensor:
    if isinstance(w.weight, FourBit):
        return x.float() @ next(w.weight.each_in_fp32()).T
    if w.scale is not None:
        x = in_fp32(*sg.quantize_fp8(x, w.row_block, backend="torch"))
    return x.float() @ in_fp32(w.weight, w.scale).T


def inputs(load: workloads.AdaptedLinear, device: torch.device) -> Inputs:
    random, step, width = seeded_normal(device), load.step, sum(load.d_outs)

    def weights(*shape: int) -> Tensor:
        return random(*shape, std=shape[-1] ** -0.5)

    def base_layer(seed: int) -> Base:
        if load.format == "bf16":
            return Base(weights(width, load.d_in))
        if load.format != "fp8":
            generator = torch.Generator(device).manual_seed(seed)
            return Base(moe4.weights_of(load, width, load.d_in, generator))
        shape, block = (1, width, load.d_in), (load.height, load.group)
        values, scales = with_scales(random, 1, *shape, std=load.d_in**-0.5, block=block)
        assert scales is not None
        return Base(values[0], scales[0], (1, BLOCK if load.group else -1))

    x, slots = random(step.tokens, load.d_in), torch.tensor(step.token_slots(), device=device)
    banks = [
        (
            base_layer(seed),
            [weights(step.slots, step.rank, load.d_in) for _ in load.d_outs],
            [as_stored(weights(step.slots, d_out, step.rank), step) for d_out in load.d_outs],
        )
        for seed in range(weight_copies(load.base_bytes, device))
    ]
    weight, all_a, all_b = banks[0]
    reference = base_in_fp32(x, weight)
    for slot in slots.unique().tolist():
        rows, slices = x[slots == slot].float(), zip(all_a, all_b, strict=True)
        own = slice(step.ranks[slot])
        deltas = [rows @ a[slot, own].float().T @ b[slot, :, own].float().T for a, b in slices]
        reference[slots == slot] += torch.cat(deltas, 1)
    y = poisoned(x, len(x), width)
    copies = [(x, *bank, y, slots) for bank in banks]
    return Inputs(copies, reference, lambda: y.fill_(torch.nan), served(step.ranks, device))


def _our_weight(w: Base) -> Tensor | sg.PackedWeights:
    return moe4.packed(w.weight) if isinstance(w.weight, FourBit) else w.weight


def _our_product(x: Tensor, w: Base, y: Tensor) -> Product:
    weight = _our_weight(w)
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


def ours(x: Tensor, w: Base, a: Bank, b: Bank, y: Tensor, slots: Tensor, **tables: Any) -> Ready:
    operands = x, _our_weight(w), a, b, sg.lora.plan(slots, len(a[0]))
    return Ready(lambda: sg.lora.linear(*operands, w_scale=w.scale, out=y, **tables), lambda: y)


def rank_last(x: Tensor, w: Base, a: Bank, b: Bank, *rest: Tensor, **tables: Any) -> Ready:
    return ours(x, w, a, [each.contiguous() for each in b], *rest, **tables)


def _ready(compute: Product, w: Base, is_peer: bool) -> Ready:
    """No timed result is kept, so that a peer writes every one to the same memory, as we do."""
    ready = Ready(compute, compute)
    rounds_rows = is_peer and w.scale is not None
    return ready._replace(tolerance=ROUNDED_ROWS_TOLERANCE) if rounds_rows else ready


def _product(peer: str | None, x: Tensor, w: Base, y: Tensor) -> Product:
    return PRODUCTS[peer](x, w) if peer else _our_product(x, w, y)


def base_alone(
    peer: str | None, x: Tensor, w: Base, a: Bank, b: Bank, y: Tensor, slots: Tensor, **_: Any
) -> Ready:
    ready = _ready(_product(peer, x, w, y), w, bool(peer))
    return ready._replace(reference=partial(base_in_fp32, x, w))


def base_then_delta(
    peer: str | None, x: Tensor, w: Base, a: Bank, b: Bank, y: Tensor, slots: Tensor, **tables: Any
) -> Ready:
    plan, product = sg.lora.plan(slots, len(a[0])), _product(peer, x, w, y)
    return _ready(lambda: sg.lora.add_delta(product(), x, a, b, plan, **tables), w, bool(peer))


JOB = Job(
    name="linear",
    workloads=workloads.LINEAR,
    cpu_workloads=workloads.LINEAR_CPU,
    host_timed=frozenset({"decode-32-qkv"}),
    libraries=(),
    inputs=inputs,
    own={
        OURS: ours,
        BASE: partial(base_alone, None),
        "base-then-delta": partial(base_then_delta, None),
    },
    takes_backend=False,
)
PADDED_JOB = replace(
    JOB,
    name="linear-padded",
    workloads=workloads.LINEAR_PADDED,
    cpu_workloads=workloads.LINEAR_PADDED_CPU,
    own={OURS: ours, BASE: JOB.own[BASE], "our-rank-last": rank_last},
)
QUANTIZED_JOB = replace(
    JOB,
    name="linear-quantized",
    workloads=workloads.LINEAR_QUANTIZED,
    cpu_workloads=workloads.LINEAR_QUANTIZED_CPU,
    libraries=("deep_gemm", "humming", "vllm"),
    gpu_peers={f"{BASE}-{peer}": partial(base_alone, peer) for peer in PRODUCTS}
    | {f"{peer}-then-delta": partial(base_then_delta, peer) for peer in PRODUCTS},
)
