"""What happens when vLLM loads the plug-in, and when a release has changed what it relies on."""

import pkgutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from segment_gemm import is_batch_invariant, lora, moe, set_batch_invariant
from segment_gemm.integrations import vllm as plugin
from segment_gemm.integrations.engine import self_check

LINEAR = "vllm.lora.layers.base_linear:BaseLinearLayerWithLoRA"
EXPERTS = "vllm.model_executor.layers.fused_moe.experts.triton_moe:TritonExperts"
KERNELS = "vllm.model_executor.layers.fused_moe.oracle.base"


@pytest.fixture
def startup(engine, monkeypatch):
    monkeypatch.setenv(plugin.switch.SWITCH, "1")
    return engine.startup


@pytest.fixture
def load(engine, startup, monkeypatch):
    """Has a worker load a model of one layer, by default on Hopper, and returns the log's lines."""
    from vllm.platforms.interface import DeviceCapability

    layer, said, loaded = engine.adapted(engine.linear.ReplicatedLinear(8, 8), 1), [], []
    for level in ("warning", "info_once"):
        monkeypatch.setattr(startup.logger, level, lambda text, *args: said.append(text % args))

    def load(capability=90, quant_config=None):
        found = classmethod(lambda *_, **__: DeviceCapability(*divmod(capability, 10)))
        monkeypatch.setattr(engine.Host, "is_cuda", lambda _: True)
        monkeypatch.setattr(engine.Host, "get_device_capability", found)
        worker = SimpleNamespace(get_model=lambda: loaded[0], get_draft_model=lambda: None)
        worker.device, model = "cpu", SimpleNamespace(dtype=torch.float16)
        worker.vllm_config = SimpleNamespace(
            model_config=model, lora_config=layer.lora_config, quant_config=quant_config
        )
        startup._load_model(engine.PARTS, worker, loaded.append, layer)
        assert loaded == [layer]
        return said

    return load


def test_installing_it_leaves_vllm_its_choice_of_front_end():
    ours = metadata.distribution("segment-gemm").entry_points
    assert [each.group for each in ours if "vllm" in each.group] == ["vllm.platform_plugins"]


def test_vllm_looks_for_a_platform_before_a_worker_loads_the_general_plug_ins(startup):
    code = """if True:
        import sys, vllm.v1.worker.worker_base
        vllm.plugins.load_general_plugins()
        print(*(name for name in sys.modules if name.startswith("segment_gemm.integrations.vllm.")))
    """
    *_, line = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert {name.rpartition(".")[2] for name in line.split()} == {"switch", "startup", "compat"}


def test_on_hopper_it_joins_a_users_worker_on_vllms_own_platform(startup):
    script = Path(__file__).with_name("vllm_on_hopper.py")
    *_, log, used = subprocess.check_output([sys.executable, script], text=True).splitlines()
    assert log.endswith("segment_gemm took over: nothing. It left to vLLM: nothing.")
    assert used == f"vllm.platforms.cuda {plugin.__name__}.batch.Batch"


def test_it_takes_over_once_the_model_is_loaded(startup, load, monkeypatch):
    monkeypatch.setattr(startup, "_self_check", pytest.fail)  # Hopper needs none
    (line,) = load()
    assert line.startswith("segment_gemm took over: 1 linear layers")


def test_the_compile_cache_is_keyed_by_what_was_taken_over(engine, load):
    (line,) = load()
    assert line in engine.vllm.envs.compile_factors().values()


def test_vllms_batch_invariant_mode_turns_ours_on_first(engine, startup, load, monkeypatch):
    modes = []
    monkeypatch.setattr(engine.takeover, "warm_up", lambda _: modes.append(is_batch_invariant()))
    monkeypatch.setitem(vars(engine.vllm.envs), "VLLM_BATCH_INVARIANT", True)
    try:
        (line,) = load()
    finally:
        set_batch_invariant(False)
    assert modes == [True] and line.startswith("segment_gemm took over: 1 linear layers")


def test_other_hardware_stays_with_vllm(engine, startup, load, monkeypatch):
    monkeypatch.setattr(startup, "install", pytest.fail)
    (line,) = load(75)
    assert "takes over nothing" in line and "8.0 or higher" in line


@pytest.fixture
def installed(startup, monkeypatch):
    """The parts of each call of `install`. The last one keys vLLM's compile cache."""
    self_check._of_adapters.cache_clear()
    monkeypatch.setattr(startup, "install", (calls := []).append)
    return calls


@pytest.mark.parametrize("capability", [80, 86, 89, 100, 120])
def test_other_gpus_serve_only_lora_unless_experts_are_named(load, installed, capability):
    (line,) = load(capability)
    assert line.startswith("segment_gemm took over: 1 linear layers")
    assert set(installed) == {("lora",)} and self_check._of_adapters.cache_info().misses == 1


@pytest.mark.parametrize(
    ("value", "quantized", "parts", "formats"),
    [
        ("1,moe", False, ("lora", "moe"), [["fp16"]]),
        ("moe,moe4", True, ("moe", "moe4"), [["fp16", "fp8"], ["mxfp4", "int4-g128-bf16"]]),
    ],
)
def test_named_experts_are_checked_first(
    load, installed, monkeypatch, value, quantized, parts, formats
):
    checked = []
    monkeypatch.setenv(plugin.switch.SWITCH, value)
    monkeypatch.setattr(self_check, "of_experts", lambda _, each, rank: checked.append(each))
    assert len(load(89, quant_config=quantized)) == 1
    assert set(installed) == {parts} and checked == formats


def unbuilt(*args, **options):
    raise RuntimeError("out of shared memory")


@pytest.mark.parametrize("wrong", [True, False])
def test_lora_stays_with_vllm_if_its_self_check_fails(load, installed, monkeypatch, wrong):
    add_delta = lora.add_delta

    def without_our_delta(y, *args, backend, **options):
        return add_delta(y, *args, backend=backend, **options) if backend == "torch" else y

    monkeypatch.setattr(lora, "add_delta", without_our_delta if wrong else unbuilt)
    warning, line = load(80)
    assert warning.startswith("segment_gemm leaves lora to vLLM, as its self-check failed: ")
    assert ("wrong rows" if wrong else "out of shared memory") in warning
    assert line.startswith("segment_gemm took over: nothing.") and "self-check failed" in line
    assert installed[-1] == ()


def test_experts_that_fail_their_self_check_are_never_installed(load, installed, monkeypatch):
    monkeypatch.setenv(plugin.switch.SWITCH, "lora,moe")
    monkeypatch.setattr(moe, "fused_experts", unbuilt)
    warning, line = load(120)
    assert warning.startswith("segment_gemm leaves moe to vLLM") and "shared memory" in warning
    assert set(installed) == {("lora",)} and "took over: 1 linear layers" in line


@pytest.mark.parametrize("value,capability", [("lora,lora4", 89), ("lora4,moe", 90)])
def test_linear_layers_are_repacked_only_on_hopper_and_with_lora(
    engine, load, installed, monkeypatch, value, capability
):
    monkeypatch.setenv(plugin.switch.SWITCH, value)
    monkeypatch.setattr(engine, "PARTS", tuple(value.split(",")))
    load(capability)
    assert set(installed) == {tuple(part for part in engine.PARTS if part != "lora4")}


def test_a_platform_keeps_a_lora_wrapper_of_its_own(engine, startup, load, monkeypatch):
    monkeypatch.setattr(engine.vllm.platforms.current_platform, "get_punica_wrapper", lambda: "a.B")
    monkeypatch.setattr(startup, "install", pytest.fail)
    assert load() == [
        "segment_gemm takes over nothing, as the platform has a LoRA wrapper of its own, a.B."
    ]


@pytest.mark.parametrize(
    "owner,name,new,parts,reason",
    [
        (LINEAR, "_apply_sync", None, "lora lora4", "_apply_sync is missing"),
        (LINEAR, "_apply_sync", lambda self, x: x, "lora lora4", "takes other arguments"),
        (
            LINEAR,
            "_apply_sync",
            lambda self, x, b, gain=1: x,
            "lora lora4",
            "a new parameter, gain",
        ),
        (LINEAR, "_apply_sync", lambda layer, rows, offset: rows, "", ""),
        (EXPERTS, "apply", lambda self, rows: rows, "moe moe4", "takes other arguments"),
        (EXPERTS, "workspace_shapes", lambda *sizes, new=0: sizes, "", ""),
        (KERNELS, "make_moe_kernel", None, "moe4", "make_moe_kernel is missing"),
        (KERNELS, "make_moe_kernel", lambda a, b, c, d, new=None: a, "", ""),
    ],
)
def test_a_changed_hook_rules_out_only_the_parts_that_it_could_harm(
    engine, startup, monkeypatch, owner, name, new, parts, reason
):
    monkeypatch.setattr(pkgutil.resolve_name(owner), name, new)
    if new is None:
        monkeypatch.delattr(pkgutil.resolve_name(owner), name)
    changed = startup.check_hooks(engine.PARTS)
    assert list(changed) == parts.split() and all(reason in why for why in changed.values())


def test_the_log_says_which_part_stays_with_vllm(startup, load, monkeypatch):
    installed = []
    monkeypatch.setattr(startup, "install", installed.append)
    monkeypatch.delattr(pkgutil.resolve_name(LINEAR), "_apply_sync")
    warning, _, line = load()
    assert set(installed) == {("moe", "moe4")}
    assert warning.startswith("segment_gemm leaves lora to vLLM, as in vLLM 0.")
    assert line.endswith("1 linear layers with LoRA, as vLLM's hooks for lora have changed.")


def test_slots_that_vllm_numbers_otherwise_leave_it_everything(engine, load, monkeypatch):
    update = engine.Batch.__bases__[0].update_metadata
    monkeypatch.setattr(
        engine.Batch.__bases__[0],
        "update_metadata",
        lambda self, mapping, ids, *rest: update(self, mapping, ids[::-1], *rest),
    )
    (line,) = load()
    assert "takes over nothing" in line and line.endswith("their slots in another way.")


def scaled_delta(layer, x, y):
    factors = layer.lora_a_stacked, layer.lora_b_stacked
    return layer.punica_wrapper.add_lora_linear(y, x, *factors, 0.5, layer.output_slices)


@pytest.mark.parametrize(
    "kind,name,change",
    [
        ("row", "_stock_apply", lambda stock: lambda layer, x, bias: stock(layer, x, bias) * 2),
        ("row", "_stock_apply", lambda stock: lambda layer, x, bias: stock(layer, x, None)),
        ("row", "_stock_add", lambda stock: scaled_delta),
        ("replicated", "_stock_add", lambda stock: lambda layer, x, y: stock(layer, 2 * x, y)),
        ("replicated", "_stock_add", lambda stock: lambda layer, y, x: stock(layer, x, y)),
    ],
)
def test_linear_layers_that_vllm_computes_otherwise_stay_with_it(
    engine, monkeypatch, kind, name, change
):
    from segment_gemm.integrations.vllm import linear

    monkeypatch.setattr(linear, name, change(getattr(linear, name)))
    assert "took over: nothing. It left to vLLM: 1 linear layers" in engine.Linear(kind).line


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
