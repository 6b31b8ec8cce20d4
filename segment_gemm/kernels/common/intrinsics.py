"""Device functions that wrap single instructions: dependent launch (PDL), L2 control and loads."""

import triton
import triton.language as tl

from segment_gemm.runtime.operands import Integers


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    if PDL:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def pdl_launch_dependents(PDL: tl.constexpr) -> None:
    if PDL:
        asm: tl.constexpr = "griddepcontrol.launch_dependents; // $0"
        tl.inline_asm_elementwise(asm, "=r", [], tl.int32, False, 1)


@triton.jit
def pdl_wait_and_launch(PDL: tl.constexpr, early: tl.tensor = True) -> None:
    """Wait for earlier kernels' results, then let the next kernel's CTAs become resident.

    If not `early`, they start only when this kernel ends. On an idle GPU consecutive CTAs land on
    neighbouring SMs, which lockstep relies on.
    """
    pdl_wait(PDL)
    if early:
        pdl_launch_dependents(PDL)


@triton.jit
def prefetch_l2(ptr: tl.tensor, count: tl.tensor, THREADS: tl.constexpr = 1) -> None:
    """Send `count` elements to L2: whole 16-byte chunks, on sm90 only.

    For a vector of pointers, THREADS is its length. Threads past that hold copies, and do nothing.
    """
    asm: tl.constexpr = (
        "{ .reg .pred p; mov.u32 $0, %tid.x; setp.lt.u32 p, $0, $3; setp.ne.and.u32 p, $2, 0, p; "
        "@p cp.async.bulk.prefetch.L2.global [$1], $2; }"
    )
    size = count * (ptr.dtype.element_ty.primitive_bitwidth // 8)
    terms = [ptr.to(tl.int64), size, tl.cast(THREADS, tl.int32)]
    tl.inline_asm_elementwise(asm, "=&r,l,r,r", terms, tl.int32, False, 1)


@triton.jit
def discard(lines: tl.tensor, mask: tl.tensor) -> None:
    """Drop 128-byte lines from L2 without writing them back. Nothing may read them again."""
    asm: tl.constexpr = "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p discard.global.L2 [$1], 128; }"
    tl.inline_asm_elementwise(asm, "=r,l,r", [lines, mask.to(tl.int32)], tl.int32, False, 1)


@triton.jit
def load_integers(
    vector: Integers, at: tl.tensor, mask: tl.tensor, words: tl.tensor = 0
) -> tl.tensor:
    """vector[at], `words` further on; 0 if masked. Saturated, so that no int64 wraps into range."""
    ptrs = vector.ptr + words + at.to(tl.int64) * vector.stride
    low = tl.load(ptrs, mask, 0)
    high = tl.load(ptrs + 1, mask & (vector.wide != 0), 0)
    return tl.where((vector.wide == 0) | (high == low >> 31), low, (high >> 31) ^ 0x7FFFFFFF)
