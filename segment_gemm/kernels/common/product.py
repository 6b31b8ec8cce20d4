"""One GEMM's operands as the launchers pass them around, and as the scheduler sees them."""

from typing import NamedTuple

from segment_gemm.runtime import calls
from segment_gemm.runtime.checks import format_of
from segment_gemm.runtime.operands import Operand
from segment_gemm.scheduler.formats import FP8, Format
from segment_gemm.scheduler.menus import GLUON_TILE, GemmProblem

from . import tma
from .pointers import Listed
from .scales import Scales


class Product(NamedTuple):
    """out = x @ w[weight].T"""

    out: Operand
    x: Operand
    w: Operand  # indexed [weight, N, K]
    scales: Scales | None = None
    listed: Listed | None = None  # for weights in separate allocations, of which `w` is the pattern

    @property
    def format(self) -> Format:
        return format_of(self.w.dtype)

    def problem(self, segments: int) -> GemmProblem:
        no_load = tma.why_not("x", self.x) or tma.why_not("weights", self.w.as_stored())
        if self.format == FP8 and not self.w.is_row_major():
            no_load = no_load or "wgmma takes FP8 weights only with K contiguous"
        _, n, k = self.w.shape
        no_store = tma.why_not_stored("out", self.out)
        return GemmProblem(self.out.shape[0], segments, n, k, self.format, no_load, no_store)


def why_not_copied(x: Operand, rows: int) -> str:
    """Why cp.async cannot load any `rows` of `x` from one address; empty if it can."""
    if x.shape[1] % x.vector or not x.is_vectorizable():
        return "the rows of x are not whole vectors, which cp.async needs to load them"
    if rows * x.strides[0] + x.shape[1] >= 2**31:
        return "the rows of x lie further apart than 32-bit offsets reach"
    return ""


def packed_problem(
    out: Operand, x: Operand, w: calls.Weights[Operand], segments: int
) -> GemmProblem:
    """As `Product.problem`, for 4-bit weights."""
    no_load = why_not_copied(x, GLUON_TILE.m) or tma.why_not("weights", w.values)
    (_, steps, size), (_, n, k) = w.values.shape, w.shape
    if w.values.strides != (steps * size, size, 1) or w.packed_scales.strides[2] != 1:
        no_load = no_load or "the packed weights are not contiguous"
    no_store = tma.why_not_stored("out", out)
    sizes = out.shape[0], segments, n, k
    return GemmProblem(*sizes, w.format(x), no_load, no_store, group=w.encoding.group)
