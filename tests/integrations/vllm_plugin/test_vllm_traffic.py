"""The serving benchmark from its command line, over a stand-in for the server."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    import chats
    import served_models
    import vllm_traffic

    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "head_dim": 4}
    for name in ("llama3-8b", "small-llama"):
        model = served_models.MODELS[name]
        config = model.config | sizes | {"vocab_size": 64}
        monkeypatch.setitem(
            served_models.MODELS, name, model._replace(config=config, tenants=4, slots=2)
        )
    for name, load in chats.LOADS.items():
        monkeypatch.setitem(chats.LOADS, name, load._replace(users=4, requests=30))
    monkeypatch.setattr(chats, "PROFILED", chats.Load(4, 4))
    monkeypatch.setattr(vllm_traffic, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))

    def run(*words, fault="none"):
        start = [sys.executable, str(Path(__file__).with_name("vllm_stand_in.py")), fault]
        monkeypatch.setattr(vllm_traffic.Server, "command", lambda s: start + s.arguments())
        status = vllm_traffic.main([str(tmp_path), *words])
        saved = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
        return status, capsys.readouterr().out, saved

    return run


@pytest.mark.parametrize("together", [[], ["--together"]])
def test_each_server_is_timed_and_saved(run, together):
    status, said, saved = run(*together, "llama3-8b-bf16-ours", "llama3-8b-bf16-base.short")
    ours, base = saved["llama3-8b-bf16-ours"], saved["llama3-8b-bf16-base.short"]
    assert status == 0 and "| over llama3-8b-bf16-base.short" in said
    assert [len(each["loads"]) for each in (ours, base)] == [3, 1]
    assert all(load["tokens_per_s"] > 0 and not load["failed"] for load in ours["loads"].values())
    assert len(ours["loads"]["64 updating"]["adapter_load_s"]) == 1
    assert ours["log"] == ["segment_gemm took over: 4 linear layers"] != base["log"]


@pytest.mark.parametrize(
    "fault,reason",
    [("short", "requests failed"), ("crash", "no room"), ("off", "the plug-in took over nothing")],
)
def test_a_fault_fails_the_run(run, fault, reason):
    status, said, _ = run("llama3-8b-bf16-ours.short", fault=fault)
    assert status == 1 and reason in said


def test_a_load_that_compiled_a_kernel_is_timed_again_without_its_cached_prefixes(run):
    status, _, saved = run("llama3-8b-bf16-stock", fault="compiles")
    first, second, _ = saved["llama3-8b-bf16-stock"]["loads"].values()
    assert [span["compiled"] for span in first["earlier_spans"]] == [[["a_kernel", 900]]] * 2
    assert status == 0 and not first["compiled"] and not second["earlier_spans"]


def test_a_server_that_never_stops_compiling_is_marked(run, monkeypatch):
    monkeypatch.setattr("vllm_traffic.MOST_SPANS", 3)
    _, said, saved = run("llama3-8b-bf16-stock.short", fault="keeps compiling")
    (load,) = saved["llama3-8b-bf16-stock.short"]["loads"].values()
    assert len(load["earlier_spans"]) == 2 and "(compiled in requests)" in said


def test_made_up_answers_fail_the_check(run):
    status, said, saved = run("small-llama-bf16-stock")
    check = saved["small-llama-bf16-stock"]["check"]
    assert (check["requests"], check["failed"], check["cached_tokens"]) == (169, {}, 96)
    assert status == 1 and "should be at most 0.03" in said


@pytest.mark.parametrize(
    "name", ["llama3-8b-bf16", "llama3-8b-bf16-ours.long", "small-llama-fp8-base"]
)
def test_a_bad_name_is_refused(run, capsys, name):
    with pytest.raises(SystemExit):
        run(name)
    assert name in capsys.readouterr().err


@pytest.mark.parametrize("name", ["llama3-8b-fp8-base", "small-qwen3-moe-int4-ours.graphs"])
def test_vllm_takes_the_arguments(engine, tmp_path, name):
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm_server import Server, Setup

    _, *words = Server(Setup.parse(name), tmp_path, tmp_path / "log", False).arguments()
    args, rest = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_known_args(words)
    assert bool(args.enable_lora) == ("ours" in name)
    assert [word for word in rest if word.startswith("-")] == ["--lora-modules"] * ("ours" in name)
