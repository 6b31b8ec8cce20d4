"""The plug-in's switch, which needs no vLLM. The tests that do are in `vllm_plugin/`."""

import os
import subprocess
import sys

import pytest

from segment_gemm.integrations import vllm as plugin
from segment_gemm.integrations.engine.switch import requested

OFF = """
import sys, types
from segment_gemm.integrations import vllm as plugin
plugins = sys.modules["vllm.plugins"] = types.SimpleNamespace(
    load_plugins_by_group=lambda group: {}, DEFAULT_PLUGINS_GROUP="general"
)
assert plugin.platform() is None and plugins.load_plugins_by_group("other") == {}
assert plugins.load_plugins_by_group("general")["segment_gemm"]() is None
print(*sorted({"triton", "transformers", "vllm"} & sys.modules.keys()))
"""


def test_switched_off_it_imports_nothing_heavy():
    env = {name: value for name, value in os.environ.items() if name != plugin.switch.SWITCH}
    assert subprocess.check_output([sys.executable, "-c", OFF], env=env, text=True) == "\n"


@pytest.mark.parametrize(
    "value,parts",
    [
        ("0", ()),
        ("1", ("lora", "lora4", "moe", "moe4")),
        ("moe", ("moe",)),
        ("moe4", ("moe4",)),
        ("moe4, lora", ("lora", "moe4")),
        ("moe,1,moe4", ("lora", "lora4", "moe", "moe4")),
    ],
)
def test_the_parts_that_a_value_asks_for(monkeypatch, value, parts):
    monkeypatch.setenv(plugin.switch.SWITCH, value)
    assert requested(plugin.switch.SWITCH, plugin.switch.PARTS) == parts


@pytest.mark.parametrize(
    "value,parts", [("1", ("lora",)), ("1,moe4", ("lora", "moe4")), ("moe", ("moe",)), ("0", ())]
)
def test_other_parts_than_a_usual_one_must_be_named(monkeypatch, value, parts):
    monkeypatch.setenv(plugin.switch.SWITCH, value)
    assert requested(plugin.switch.SWITCH, plugin.switch.PARTS, usual="lora") == parts


@pytest.mark.parametrize("value", ["yes", "lora,moe8", "0,moe4", "moe,"])
def test_a_bad_value_is_refused_where_vllm_does_not_swallow_the_error(monkeypatch, value):
    monkeypatch.setenv(plugin.switch.SWITCH, value)
    with pytest.raises(ValueError, match=f"is '{value}'; it should be 0, or any of 1, lora, lora4"):
        plugin.register()
