"""Tables of addresses for tensors in separate allocations.

The words travel as kernel arguments. A copy from the host could not be captured in a graph
without keeping its source alive, and a cached table would outlive the tensors that it names.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from segment_gemm.runtime.operands import Operand, Word
from segment_gemm.runtime.program import Program

from .intrinsics import pdl_wait_and_launch

WORDS = 128  # for each launch


@triton.jit
def write_words(table: tl.tensor, words: tl.tuple, PDL: tl.constexpr) -> None:
    pdl_wait_and_launch(PDL)
    for i in tl.static_range(len(words)):
        tl.store(table + i, words[i])


def upload(program: Program, words: Sequence[Operand | int]) -> Operand:
    """An int64 table of integers, and of operands' addresses."""
    padding = [0] * (-len(words) % WORDS)
    padded = [*words, *padding]
    table = program.scratch(torch.int64, len(padded))
    for start in range(0, len(padded), WORDS):
        args = tuple(map(Word, padded[start : start + WORDS]))
        program.launch(write_words, (1,), table.narrow(0, start, WORDS), args, warps=1)
    return table


class Listed(NamedTuple):
    """Weights [N, K] in separate allocations."""

    table: Operand  # their addresses and then, if they are `mixed`, each one's two strides
    mixed: bool  # their strides differ


def as_bank(weights: Sequence[Operand]) -> Operand:
    """What all the weights have in common, as a 3-D operand at the first one's address."""
    first = weights[0]
    aligned = all(w.aligned and w.strides == first.strides for w in weights)
    strides = max(first.strides), *first.strides  # the first is never used; it only has to be legal
    return replace(first, shape=(len(weights), *first.shape), strides=strides, aligned=aligned)


def listed(program: Program, weights: Sequence[Operand]) -> Listed:
    mixed = len({w.strides for w in weights}) > 1
    strides = [stride for w in weights for stride in w.strides] if mixed else []
    return Listed(upload(program, [*weights, *strides]), mixed)
