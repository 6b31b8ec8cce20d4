"""What the producers and the consumers are given, and what they share."""

from typing import Any, NamedTuple

from segment_gemm.kernels.hopper.pipeline import Pipeline


class SplitWork(NamedTuple):
    """No field may be a constant 1. Triton 3.6 loses it on the way into a partition."""

    out_ptr: Any
    stride_row: Any
    partial_ptr: Any  # fp32 [splits, T, N], which is written instead if K is split
    scales: Any  # FP8's `Scales`, or a `Bank` of 4-bit weights'
    bias: Any  # a `Vector`, or None
    T: Any
    N: Any
    steps: Any  # of K
    run: Any  # steps in a split


class SplitShared(NamedTuple):
    xs: Any  # for each box of x
    w: Any
    scales: Any  # FP8's are one for each row of the boxes, and last that of the weights' block
    stages: Pipeline


class Share(NamedTuple):
    """What one CTA computes."""

    row: Any
    starts: Any  # the first row of each box, which may lie before the rows that it is there for
    end: Any  # of its segment
    col: Any
    weight: Any
    split: Any
    steps: Any
