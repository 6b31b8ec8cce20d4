"""What happens when vLLM loads the plug-in."""

import subprocess
import sys
from pathlib import Path

import pytest

from segment_gemm.integrations import vllm as plugin


@pytest.fixture
def startup(engine, monkeypatch):
    monkeypatch.setenv(plugin.switch.SWITCH, "1")
    return engine.startup


def test_vllm_finds_both_entry_points(engine):
    from vllm import plugins

    found = plugins.load_plugins_by_group
    assert found(plugins.DEFAULT_PLUGINS_GROUP)["segment_gemm"] is plugin.register
    assert found(plugins.PLATFORM_PLUGINS_GROUP)["segment_gemm"] is plugin.platform


def test_other_hardware_stays_with_vllm(engine, startup, monkeypatch):
    said = []
    monkeypatch.setattr(engine.vllm.platforms, "_current_platform", engine.UnspecifiedPlatform())
    monkeypatch.setattr(startup, "install", pytest.fail)
    monkeypatch.setattr(startup.logger, "warning", lambda text, why: said.append(text % why))
    plugin.register()
    assert startup.active() == () and "takes over nothing" in said[0] and "Hopper" in said[0]


def test_another_platform_plug_in_stops_start_up(startup):
    with pytest.raises(RuntimeError, match="one platform plug-in, and vllm_ranks is active"):
        plugin.register()


@pytest.mark.parametrize(
    "change,message",
    [
        (lambda patch, cls: patch.delattr(cls, "_apply_sync"), "_apply_sync is missing"),
        (
            lambda patch, cls: patch.setattr(cls, "_apply_sync", lambda self, x, bias, scale: x),
            r"_apply_sync takes \(self x bias scale\), not \(self x bias\). Unset",
        ),
    ],
)
def test_hooks_that_differ_stop_start_up(startup, monkeypatch, change, message):
    from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA

    change(monkeypatch, BaseLinearLayerWithLoRA)
    with pytest.raises(RuntimeError, match=message):
        startup.check_hooks(startup.requested())


def test_hooks_for_4_bit_experts_stop_only_the_part_that_needs_them(startup, monkeypatch):
    from vllm.model_executor.layers.quantization.auto_awq import AutoAWQMoEMethod

    monkeypatch.setattr(AutoAWQMoEMethod, "process_weights_after_loading", lambda self: None)
    startup.check_hooks(("lora", "moe"))
    with pytest.raises(RuntimeError, match=r"AWQMoEMethod.process_\w+ takes \(self\), not"):
        startup.check_hooks(("moe4",))


def test_the_compile_cache_tells_stock_and_each_part_apart(engine, monkeypatch):
    from vllm import envs
    from vllm.compilation.caching import aot_compile_hash_factors

    def key():
        return tuple(aot_compile_hash_factors(engine.config.get_current_vllm_config()))

    monkeypatch.delitem(envs.environment_variables, f"{plugin.switch.SWITCH}_PARTS")
    keys = {key()}
    for parts in (("lora",), ("moe",), engine.BOTH, engine.PARTS):
        engine.startup.install.__wrapped__(parts)
        keys.add(key())
    assert len(keys) == 5


def test_the_worker_takes_over_once_the_model_is_loaded(engine, monkeypatch):
    from segment_gemm.integrations.vllm import worker

    layer, said = engine.adapted(engine.linear.ReplicatedLinear(8, 8), 1), []
    stock = worker.gpu_worker.Worker
    monkeypatch.setattr(stock, "load_model", lambda self: setattr(self, "loaded", layer))
    monkeypatch.setattr(stock, "get_model", lambda self: self.loaded)
    monkeypatch.setattr(stock, "get_draft_model", lambda self: None)
    monkeypatch.setattr(engine.startup, "active", lambda: engine.BOTH)
    monkeypatch.setattr(engine.startup.logger, "info_once", lambda text, line: said.append(line))
    object.__new__(worker.Worker).load_model()
    assert len(said) == 1 and said[0].startswith("segment_gemm took over: 1 linear layers")


def test_on_hopper_vllm_gets_our_classes(startup):
    script = Path(__file__).with_name("vllm_on_hopper.py")
    *_, used, refused = subprocess.check_output([sys.executable, script], text=True).splitlines()
    assert used == f"{plugin.__name__}.worker.Worker {plugin.__name__}.batch.Batch segment_gemm"
    assert "WorkerBase, which should then subclass segment_gemm" in refused
