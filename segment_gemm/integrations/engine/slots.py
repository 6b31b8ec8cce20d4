"""The layout of the adapter slots that an engine has allocated."""

from collections.abc import Sequence

from torch import Tensor

from segment_gemm.runtime import devices
from segment_gemm.runtime.checks import format_of
from segment_gemm.scheduler.lora import keeps_rank_first


def store_rank_first(factors: Sequence[Tensor]) -> bool:
    """Gives each B, [..., out, R], that layout if it is the faster one, and says whether it is.

    Only the strides change, so the slots must still be empty.
    """
    first = factors[0]
    faster = keeps_rank_first(first.shape[-1], format_of(first.dtype), devices.facts(first.device))
    for b in factors if faster else ():
        b.as_strided_(b.shape, (*b.stride()[:-2], 1, b.shape[-2]))
    return faster
