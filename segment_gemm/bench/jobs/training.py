"""`grouped_mm` forward and backward, in bf16: the result and the gradients of both operands.

A contender takes x [rows, K], w [segments, N, K], the segments' int32 ends, and the gradient of
the result, on the device.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import segment_gemm as sg
from segment_gemm.bench.job import OURS, Inputs, Job, Ready
from segment_gemm.bench.jobs import gemm
from segment_gemm.bench.operands import product
from segment_gemm.bench.peers.gemm import returning
from segment_gemm.bench.workloads import TRAINING, TRAINING_CPU, Training


def inputs(load: Training, device: torch.device) -> Inputs:
    forward, lens = gemm.inputs(load, device), load.seg_lens()
    x, w, indptr = forward.copies[0]
    generator = torch.Generator(device).manual_seed(1)
    grad = x.new_empty(load.rows, load.d_out).normal_(generator=generator)
    pairs = zip(grad.split(lens), x.split(lens), strict=True)
    w_grad = torch.cat([own.float().T @ rows.float() for own, rows in pairs])
    copies = [(x, own, indptr[1:].int(), grad) for _, own, _ in forward.copies]
    return Inputs(copies, [product(x, w, indptr), product(grad, w.mT, indptr), w_grad])


def step(
    grouped_mm: Callable[..., Tensor], x: Tensor, w: Tensor, ends: Tensor, grad: Tensor
) -> Ready:
    x, w = x.detach().requires_grad_(), w.detach().requires_grad_()

    def compute() -> list[Tensor]:
        y = grouped_mm(x, w.mT, offs=ends)
        return [y.detach(), *torch.autograd.grad(y, (x, w), grad)]

    ready = returning(compute)
    return ready._replace(output=lambda: [part.flatten(0, -2) for part in ready.output()])


PEERS = {"torch-grouped": partial(step, torch.nn.functional.grouped_mm)}
JOB = Job(
    name="training",
    workloads=TRAINING,
    cpu_workloads=TRAINING_CPU,
    host_timed=frozenset(),
    libraries=(),
    inputs=inputs,
    own={OURS: partial(step, sg.grouped_mm)},
    gpu_peers=PEERS,
    cpu_peers=PEERS,
    takes_backend=False,
)
