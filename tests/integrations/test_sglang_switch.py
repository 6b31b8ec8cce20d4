"""The plug-in's switch, which needs no SGLang. The tests that do are in `sglang_plugin/`."""

import os
import subprocess
import sys

import pytest

from segment_gemm.integrations import sglang as plugin
from segment_gemm.integrations.vllm import switch

OFF = """
import sys
from segment_gemm.integrations import sglang as plugin
plugin.register()
print(*sorted({"triton", "transformers", "sglang"} & sys.modules.keys()))
"""


def test_switched_off_it_imports_nothing_heavy():
    env = {name: value for name, value in os.environ.items() if name != plugin.SWITCH}
    assert subprocess.check_output([sys.executable, "-c", OFF], env=env, text=True) == "\n"


def test_it_takes_the_values_of_vllms():
    assert plugin.PARTS == switch.PARTS


def test_a_bad_value_raises_what_sglang_does_not_swallow(monkeypatch):
    monkeypatch.setenv(plugin.SWITCH, "yes")
    with pytest.raises(SystemExit, match="SEGMENT_GEMM_SGLANG is 'yes'; it should be 0, or any"):
        plugin.register()
