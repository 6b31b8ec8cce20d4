"""The plug-in's switch, which needs no vLLM. The tests that do are in `vllm_plugin/`."""

import os
import subprocess
import sys

import pytest

from segment_gemm.integrations import vllm as plugin

OFF = """
import sys
from segment_gemm.integrations import vllm as plugin
assert plugin.platform() is None and plugin.register() is None
print(*sorted({"triton", "transformers", "vllm"} & sys.modules.keys()))
"""


def test_switched_off_it_imports_nothing_heavy():
    env = {name: value for name, value in os.environ.items() if name != plugin.switch.SWITCH}
    assert subprocess.check_output([sys.executable, "-c", OFF], env=env, text=True) == "\n"


def test_a_bad_value_is_refused_where_vllm_does_not_swallow_the_error(monkeypatch):
    monkeypatch.setenv(plugin.switch.SWITCH, "yes")
    assert plugin.platform() is None
    with pytest.raises(ValueError, match="is 'yes'; it should be 1, lora, moe or 0"):
        plugin.register()
