"""Compiles programs for a GPU that need not be present, and reads the result.

Compiling does not work under TRITON_INTERPRET, so `in_compiler` runs a function in a new process.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

MEMORY = re.compile(r"\b(tt\.(load|store|atomic)|ttg\.async_copy|ttng\.async_tma|ttg\.warp_spec)")


def in_compiler(function, *args):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    own = Path(sys.modules[function.__module__].__file__).parent
    folders = [str(folder) for folder in (own, *Path(__file__).parents[:2])]
    call = f"import sys; sys.path += {folders}; import {function.__module__} as m; "
    call += f"print(m.{function.__name__}(*{args!r}))"
    done = subprocess.run([sys.executable, "-c", call], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout.strip()


def dump(code, *flags):
    import triton

    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    env = os.environ | {"PATH": f"{tool.parent}{os.pathsep}{os.environ['PATH']}"}
    with tempfile.NamedTemporaryFile() as file:
        file.write(code.asm["cubin"])
        file.flush()
        return subprocess.check_output([tool, *flags, file.name], text=True, env=env)


def check(program, label):
    """Assert what holds of every kernel, and return each one's PTX."""
    import triton

    # The tiles are tuned on Triton 3.6. Later releases spill a few values in some of them.
    allowed = 0 if triton.__version__.startswith("3.6.") else 256
    for code in (codes := program.compile()):
        where, ir = f"{code.name}, {label}", code.asm["ttgir"]
        assert code.metadata.shared <= program.device.shared_memory, f"shared memory: {where}"
        spilled = int(re.search(r"STACK:(\d+)", dump(code, "-res-usage"))[1])
        # With LoRA's stages or 4-bit weights, a few values for each tile stay in local memory.
        sass = dump(code, "-sass") if code.name.startswith("gluon") else ""
        per_tile = "64x64x16" in sass or "64x64x32" in sass
        assert spilled <= max(allowed, 64 * per_tile), (
            f"{spilled} bytes of registers spill: {where}"
        )
        if program.device.capability < 90:
            assert "griddepcontrol" not in ir and not code.metadata.launch_pdl, where
        else:
            wait = ir.index("griddepcontrol.wait")
            first = min(MEMORY.search(ir).start(), ir.index("griddepcontrol.launch_dependents"))
            assert wait < first or code is not codes[0], f"the first kernel waits late: {where}"
        # ptxas silently serialises wgmma when it is unsure.
        if sass:
            products = re.findall(r"[HQ]GMMA\.64x(?:128|256).*", sass)  # not LoRA's
            group = 2 if re.search("packed|split", code.name) and "QGMMA" not in sass else 4
            waits = sum("gsb0" in line for line in products)
            assert group * waits <= len(products), f"serialised: {where}"
    return [code.asm["ptx"] for code in codes]
