"""Cache hints for TMA loads. Triton has no way to give them, so `assemble` adds them to the PTX.

A kernel says with `evict_first` that an operand should not push the other out of L2. Its
descriptors are then also fetched at its start, instead of by the first load. A hint changes no
result. Loads through pointers get none: ptxas 12.8 to 13.3 can turn a hinted `cp.async` into an
illegal instruction.
"""

import hashlib
import re
from typing import Any

import triton
import triton.language as tl

from . import triton_compat

NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000  # as sm90 encodes its policies
WEIGHTS, ROWS = tl.constexpr(3), tl.constexpr(4)  # the axes of their descriptors tell them apart


@triton.jit
def evict_first(once: tl.tensor, PDL: tl.constexpr, AXES: tl.constexpr = WEIGHTS) -> None:
    """From here on, TMA loads of WEIGHTS or ROWS are the first to leave L2, if `once`."""
    if PDL:
        flag = tl.cast(once, tl.int32)
        tl.inline_asm_elementwise(f"// evict_first {AXES}d: $1", "=r,r", [flag], tl.int32, False, 1)


def _hinted(ptx: str, marked: list[str]) -> str:
    start = ".reg .pred when; .reg .b32 thread; .reg .b64 map;"
    start += "mov.u32 thread, %tid.x; setp.eq.u32 when, thread, 0;"
    for name in re.findall(r"\.param \.align \d+ \.b8 (\w+)\[128\]", ptx):
        start += f"mov.b64 map, {name}; cvta.param.u64 map, map; @when prefetch.tensormap [map];"
    for axes in marked:
        policy = f"policy{axes}"
        start += f".reg .b64 {policy}; mov.b64 {policy}, {NORMAL};"
        choice = rf"setp.ne.b32 when, \1, 0; selp.b64 {policy}, {EVICT_FIRST}, {NORMAL}, when;"
        ptx = re.sub(rf"// evict_first {axes}: (\S+)", choice, ptx)
        load = rf"(cp\.async\.bulk\.tensor\.{axes}\.shared\S+)( .*);"
        ptx = re.sub(load, rf"\1.L2::cache_hint\2, {policy};", ptx)
    return ptx.replace("\n{\n", f"\n{{{start}\n", 1)


def assemble(code: Any, options: dict[str, Any]) -> Any:
    """Give a compiled kernel that calls `evict_first` its hints. The result is cached on disk."""
    if code.metadata.target.arch == 90 and triton_compat.KNOWN_RELEASE:
        ptx = code.asm["ptx"]
        if marked := sorted(set(re.findall(r"// evict_first (\dd)", ptx))):
            ptx = _hinted(ptx, marked)
            key = hashlib.sha256(f"{code.hash}{ptx}".encode()).hexdigest()
            triton_compat.replace_ptx(code, ptx, options, key)
    return code
