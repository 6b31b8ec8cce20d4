"""The SGLang benchmark from its command line, over a stand-in for the engine."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import served_models
import sglang_engine
import sglang_worker


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "head_dim": 4}
    for name in ("llama3-8b", "small-llama"):
        model = served_models.MODELS[name]
        small = model._replace(config=model.config | sizes | {"vocab_size": 64}, tenants=3)
        monkeypatch.setitem(served_models.MODELS, name, small)
    (package := tmp_path / "site/sglang/srt/entrypoints").mkdir(parents=True)
    (tmp_path / "site/sglang/__init__.py").touch()
    shutil.copy(Path(__file__).with_name("sglang_stand_in.py"), package / "engine.py")
    (info := tmp_path / "site/sglang-1.0.1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: sglang\nVersion: 1.0.1\n")
    monkeypatch.syspath_prepend(tmp_path / "site")

    def run(*words, fault="none"):
        monkeypatch.setenv("FAULT", fault)
        status = sglang_engine.main([str(tmp_path), *words])
        saved = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
        return status, capsys.readouterr().out, saved

    return run


def test_each_engine_is_timed_saved_and_stopped(run, tmp_path):
    status, said, saved = run("--together", "llama3-8b-stock.lora", "llama3-8b-ours.lora")
    assert status == 0 and said.count("x)") == 5
    for name, result in saved.items():
        assert [len(rates) for rates in result["tokens_per_s"].values()] == [3] * 5
        assert ("log" in result) == ("ours" in name)
        assert (tmp_path / f"{name}.log").read_text().endswith("shut down\n")
    assert len(saved) == 2


@pytest.mark.parametrize(
    ("fault", "reason"), [("off", "the plug-in took over nothing"), ("short", "fewer tokens")]
)
def test_a_fault_fails_the_run(run, fault, reason):
    status, said, _ = run("llama3-8b-ours", fault=fault)
    assert status == 1 and reason in said


def test_a_crash_costs_one_engine_and_made_up_answers_fail_the_check(run):
    status, said, saved = run("llama3-8b-ours", "small-llama-stock.lora", fault="crash")
    assert status == 1 and "llama3-8b-ours.log" in saved["llama3-8b-ours"]["error"]
    assert saved["small-llama-stock.lora"]["check"]["error"]["best_request"] > 0.03
    assert "should be at most 0.03" in said


def test_fp8_is_checked_against_its_own_limit_and_never_timed(run, capsys):
    status, said, _ = run("--format", "fp8", "small-llama-ours.lora")
    assert status == 1 and "should be at most 0.11" in said
    with pytest.raises(SystemExit):
        run("--format", "fp8", "llama3-8b-ours")
    assert "--format fp8 is only for the small- models" in capsys.readouterr().err


def test_decode_counts_only_the_time_that_more_tokens_add(monkeypatch):
    client = sglang_worker.Client(SimpleNamespace(), 64, [None])
    monkeypatch.setattr(client, "seconds", lambda batch, length, tokens: 2 + tokens / 100)
    assert client.decode(32) == pytest.approx(3200)
    assert client.prefill(16) == pytest.approx(16 * 512 / 2.01)


def test_a_bad_name_is_refused(run, capsys):
    with pytest.raises(SystemExit):
        run("llama3-8b-bf16-ours")
    assert "llama3-8b-bf16-ours should be" in capsys.readouterr().err
