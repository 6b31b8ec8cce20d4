"""The kernel that writes an adapter into its slots, against torch's own copies."""

import itertools

import machine_code
import pytest
import torch
from support import DEVICE, FACTS, GPU, H100, HALF, poisoned

from segment_gemm.runtime.program import Program

slots = pytest.importorskip("segment_gemm.kernels.lora.slots")


@pytest.mark.kernels
def test_each_matrix_lands_in_its_corner_and_the_rest_of_the_slot_is_cleared():
    ranks, writes, cases = torch.full((64,), -1, dtype=torch.int32, device=DEVICE), [], []
    widths = (40, 14336) if GPU else (1064,)
    for width, rank, form in itertools.product(widths, (0, 3, 32), ("A", "B", "B, rank first")):
        source = torch.randn((rank, width) if form == "A" else (width, rank), dtype=HALF)
        source = source.pin_memory() if GPU else source
        memory = poisoned(3, *((width, 32) if form == "B" else (32, width)))
        transposed, want = form == "B, rank first", memory.clone()
        held = source.T if transposed else source
        want[1].zero_()[: len(held), : held.shape[1]] = held
        addresses = source.data_ptr(), memory[1].data_ptr()
        at = ranks[len(writes)].data_ptr()
        writes.append(slots.Write(*addresses, *want[1].shape, *held.shape, transposed, at, rank))
        cases.append((source, memory, want))
    slots.write(program := Program(FACTS, DEVICE.index), len(writes))
    program.load()
    program.run([table := torch.tensor(writes, device=DEVICE)], [table.data_ptr()])
    for write, (_, memory, want) in zip(writes, cases, strict=True):
        assert torch.equal(memory, want), write
    assert ranks.tolist() == [write.rank for write in writes] + [-1] * (64 - len(writes))


def wide_loads():
    slots.write(program := Program(H100), 4)
    ptx = program.compile()[0].asm["ptx"]
    return "ld.global.v4" in ptx and "ld.global.b16" not in ptx


@pytest.mark.compiles
def test_host_memory_is_read_in_whole_chunks():
    assert machine_code.in_compiler(wide_loads) == "True"
