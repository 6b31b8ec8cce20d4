"""Tells L2 that a weight is read only once, so that it does not push out the activations.

Triton passes no eviction policy to a TMA load. So a kernel marks its choice with `read_once`, and
`assemble` adds the policy to the PTX. A hint changes no result. Loads through pointers get none:
ptxas 12.8 to 13.3 can turn a hinted `cp.async` into an illegal instruction.
"""

import hashlib
import re
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton.compiler.compiler import make_backend
from triton.runtime.cache import get_cache_manager

NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000  # as sm90 encodes its policies

_MARK = r"// read once: (\S+)"
_EDITS = {
    r"(?m)^\{$": f"{{ .reg .b64 policy; .reg .pred once; mov.b64 policy, {NORMAL};",
    _MARK: rf"setp.ne.b32 once, \1, 0; selp.b64 policy, {EVICT_FIRST}, {NORMAL}, once;",
    # Weights have three axes, and rows have four.
    r"(cp\.async\.bulk\.tensor\.3d\.shared\S+)( .*);": r"\1.L2::cache_hint\2, policy;",
}


@triton.jit
def read_once(once: tl.tensor, PDL: tl.constexpr) -> None:
    """From here on, TMA loads of weights are the first to leave L2, if `once`."""
    if PDL:
        flag = tl.cast(once, tl.int32)
        tl.inline_asm_elementwise("// read once: $1", "=r,r", [flag], tl.int32, False, 1)


def assemble(code: Any, options: dict[str, Any]) -> Any:
    """Give a compiled kernel that calls `read_once` its hints. The result is cached on disk."""
    target, ptx = code.metadata.target, code.asm.get("ptx", "")
    if target.arch == 90 and re.search(_MARK, ptx):
        for pattern, replacement in _EDITS.items():
            ptx = re.sub(pattern, replacement, ptx)
        backend = make_backend(target)
        cache = get_cache_manager(hashlib.sha256(f"{code.hash}{ptx}".encode()).hexdigest())
        path = cache.get_file("hinted.cubin") or cache.put(
            backend.make_cubin(ptx, {}, backend.parse_options(options), target.arch), "hinted.cubin"
        )
        code.kernel = Path(path).read_bytes()
        code.asm.update(ptx=ptx, cubin=code.kernel)
    return code
