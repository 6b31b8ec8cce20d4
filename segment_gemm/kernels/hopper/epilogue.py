"""Turns a consumer's sums into finished parts of the result, and stores them.

A tile's parts are held in registers, and stored while the next tile's first steps multiply, so
that the tensor cores do not idle during the stores.
"""

from typing import Any, NamedTuple

from segment_gemm.kernels.common import scales, tma
from segment_gemm.kernels.common.fusions import biases_of, finish, halves
from segment_gemm.runtime.gluon_compat import (
    gl,
    gluon,
    hopper,
    reinterpret,
    tma_store,
    tma_store_wait,
)

from .pipeline import Shared
from .work import PART, ROWS, Work, swizzled

HELD = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PART.value, 16]))


class Held(NamedTuple):
    """The first `count` of `parts` are still to be stored, from (row, col), up to row `end`."""

    parts: Any
    count: Any
    row: Any
    end: Any
    col: Any


@gluon.jit
def filled(value: gl.tensor, DTYPE: gl.constexpr, COUNT: gl.constexpr) -> Any:
    parts = ()  # type: tuple[Any, ...]
    for _ in gl.static_range(COUNT):
        parts += (gl.full([ROWS, PART], value, gl.float32, HELD).to(DTYPE),)
    return parts


@gluon.jit
def _shared_out(values: gl.tensor, like: gl.tensor) -> gl.tensor:
    """A value for each column is loaded by one thread: sixteen addresses each would spill."""
    return gl.convert_layout(values, gl.SliceLayout(0, like.type.layout))


@gluon.jit
def _channel_scales(work: Work, n: gl.tensor, offset: gl.tensor, weight: gl.tensor) -> gl.tensor:
    return scales.load_scales(
        scales.of_columns(work.loads.scales, n + offset, n < work.schedule.N, weight), 0, 1
    )


@gluon.jit
def by_channel(work: Work, parts: gl.tuple, tile: gl.tuple, LAYOUT: gl.constexpr) -> Any:
    """Applies any channels' scales to a tile's PARTs, ahead of LoRA's stages."""
    _, _, col, weight = tile
    scaled = ()  # type: Any
    for i in gl.static_range(len(parts)):
        part, nth = parts[i], i if LAYOUT == "plain" else i % 2
        n = col + nth * PART + gl.arange(0, PART, gl.BlockedLayout([1], [32], [4], [0]))
        offset = 0 if LAYOUT == "plain" or i < 2 else work.schedule.N
        if work.loads.scales is not None:
            if work.loads.scales.w_shift == 0:
                part *= _shared_out(_channel_scales(work, n, offset, weight), part)[None, :]
        scaled += (part,)
    return scaled


@gluon.jit
def finished(
    work: Work,
    accs: gl.tuple,
    tile: gl.tuple,
    DTYPE: gl.constexpr,
    ACTIVATION: gl.constexpr,
    LAYOUT: gl.constexpr,
    B_BOX: gl.constexpr = None,
) -> Any:
    """`accs` is a tile's one or two HALFs, or for a gated layout its gate and its partner.

    With LoRA's stages, and so a B_BOX, `by_channel` has already scaled them.
    """
    row, end, col, weight = tile
    gates, ups, parts = halves(accs[0]), halves(accs[len(accs) - 1]), ()  # type: Any, Any, Any
    if LAYOUT == "plain" and len(accs) == 2:
        gates, ups = gates + ups, gates + ups
    for i in gl.static_range(len(gates)):
        part, up = gates[i], ups[i]
        n = col + i * PART + gl.arange(0, PART, gl.BlockedLayout([1], [32], [4], [0]))
        if work.loads.scales is not None and B_BOX is None:
            if work.loads.scales.w_shift == 0:  # a scale for each channel holds along all of K
                part *= _shared_out(_channel_scales(work, n, 0, weight), part)[None, :]
                if LAYOUT != "plain":
                    up *= _shared_out(_channel_scales(work, n, work.schedule.N, weight), up)[
                        None, :
                    ]
        if work.output.bias is not None:
            bias = gl.load(
                work.output.bias.ptr + n.to(gl.int64) * work.output.bias.stride, n < work.schedule.N
            )
            part += _shared_out(bias, part)[None, :]
        if ACTIVATION != "none":
            m = row + gl.arange(0, ROWS, gl.SliceLayout(1, part.type.layout))[:, None]
            pairs = gl.load(work.loads.gather.order + m, m < end, 0)
            biases = biases_of(work.output.epilogue, n, work.schedule.N, weight, LAYOUT)
            if len(biases) > 0:
                biases = _shared_out(biases[0], part), _shared_out(biases[1], up)
            part = finish(
                part, up, pairs, biases, work.output.epilogue, ACTIVATION, LAYOUT, DTYPE.is_bf16()
            )
        parts += (gl.convert_layout(part.to(DTYPE), HELD),)
    return parts


@gluon.jit
def store(
    out_desc: hopper.tma.tensor_descriptor,
    shared: Shared,
    held: Held,
    first: gl.tensor,
    last: gl.tensor,
    WHO: gl.constexpr,
) -> None:
    """The held parts numbered [first, last)."""
    buffers = reinterpret(shared.out, out_desc.dtype, [4, ROWS, PART], swizzled(out_desc.dtype))
    for i in gl.static_range(len(held.parts)):
        if (first <= i) & (i < last):
            tma_store_wait(1)  # the store before last has read this buffer
            buffers.index(2 * WHO + i % 2).store(held.parts[i])
            hopper.fence_async_shared()
            at = tma.ragged_at(held.row, held.end, held.col + i * PART)
            tma_store(out_desc, at, shared.out.index(2 * WHO + i % 2))
