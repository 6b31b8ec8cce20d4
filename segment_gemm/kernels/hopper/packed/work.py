"""What the producer and the consumers are given, and what they share."""

from typing import Any, NamedTuple

from segment_gemm.kernels.hopper import pipeline
from segment_gemm.runtime.gluon_compat import (
    gl,
    gluon,
)
from segment_gemm.scheduler.formats import PACKED_K, PACKED_WORDS

BLOCK = gl.constexpr(64)  # rows of a weight in one product
STEP, SLICE = gl.constexpr(PACKED_K), gl.constexpr(PACKED_WORDS)


class PackedWork(NamedTuple):
    """No field may be a constant 1. Triton 3.6 loses it on the way into a partition."""

    table: Any  # of row tiles, with the counter of tickets
    N: Any  # columns of the result
    K: Any
    span: Any  # columns for one ticket, in one or more tiles
    x: Any  # a `Gather`, with no order if the rows are in place
    x_scales: Any  # one for each row of an FP8 x, and otherwise None
    scales: Any  # a `Bank`
    epilogue: Any


class PackedShared(NamedTuple):
    x: Any
    words: Any
    scales: Any  # for each word of a step, the first consumer's two blocks and then the second's
    multipliers: Any  # in the same order; they come with a tile's last stage
    x_scales: Any  # as do these, for FP8 rows
    out: Any  # for each consumer, one box for each of its blocks of the result
    tiles: Any  # four integers for each slot of the queue
    queue: pipeline.Pipeline
    stages: pipeline.Pipeline


class Place(NamedTuple):
    """A tile, or one consumer's part of it."""

    row: Any
    end: Any  # of its segment
    col: Any
    weight: Any


@gluon.constexpr_function
def columns_of(layout: str) -> int:
    """Of the result, for one consumer."""
    return BLOCK.value * (2 if layout == "plain" else 1)
