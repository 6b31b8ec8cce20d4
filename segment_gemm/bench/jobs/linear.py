"""Linear layers with LoRA, on a server's steps. The yardstick is torch's GEMM on the base alone.

A contender takes x, the base weight, the LoRA job's a and b, the output y, and each token's slot.
"""

import torch
from torch import Tensor

import segment_gemm as sg
from segment_gemm.bench.job import BASE, OURS, Inputs, Job, Ready
from segment_gemm.bench.jobs.lora import served
from segment_gemm.bench.measure import seeded_normal, weight_copies
from segment_gemm.bench.peers.gemm import poisoned
from segment_gemm.bench.workloads import LINEAR, LINEAR_CPU, AdaptedLinear


def inputs(load: AdaptedLinear, device: torch.device) -> Inputs:
    random, step, width = seeded_normal(device), load.step, sum(load.d_outs)

    def weights(*shape: int) -> Tensor:
        return random(*shape, std=shape[-1] ** -0.5)

    x, slots = random(step.tokens, load.d_in), torch.tensor(step.token_slots(), device=device)
    banks = [
        (
            weights(width, load.d_in),
            [weights(step.slots, step.rank, load.d_in) for _ in load.d_outs],
            [weights(step.slots, d_out, step.rank) for d_out in load.d_outs],
        )
        for _ in range(weight_copies(2 * width * load.d_in, device))
    ]
    weight, all_a, all_b = banks[0]
    reference = x.float() @ weight.float().T
    for slot in slots.unique().tolist():
        rows, slices = x[slots == slot].float(), zip(all_a, all_b, strict=True)
        deltas = [rows @ a[slot].float().T @ b[slot].float().T for a, b in slices]
        reference[slots == slot] += torch.cat(deltas, 1)
    y = poisoned(x, len(x), width)
    copies = [(x, *bank, y, slots) for bank in banks]
    return Inputs(copies, reference, reset=lambda: y.fill_(torch.nan))


def ours(x: Tensor, w: Tensor, a: list[Tensor], b: list[Tensor], y: Tensor, slots: Tensor) -> Ready:
    plan, tables = sg.lora.plan(slots, len(a[0])), served(a[0])
    return Ready(lambda: sg.lora.linear(x, w, a, b, plan, out=y, **tables), lambda: y)


def unfused(
    x: Tensor, w: Tensor, a: list[Tensor], b: list[Tensor], y: Tensor, slots: Tensor
) -> Ready:
    plan, tables = sg.lora.plan(slots, len(a[0])), served(a[0])
    return Ready(
        lambda: sg.lora.add_delta(torch.mm(x, w.T, out=y), x, a, b, plan, **tables), lambda: y
    )


def base(x: Tensor, w: Tensor, a: list[Tensor], b: list[Tensor], y: Tensor, slots: Tensor) -> Ready:
    return Ready(
        lambda: torch.mm(x, w.T, out=y), lambda: y, reference=lambda: x.float() @ w.float().T
    )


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
