"""The examples run and check themselves, with no download."""

import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import segment_gemm as sg

EXAMPLES = Path(__file__).parents[1] / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.fixture
def layers():
    return torch.randn(12, 48, 32, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.fixture
def model(tmp_path, layers):
    """A checkpoint in two shards, with enough layers that names sort out of layer order."""
    for shard in range(2):
        tensors = {f"layers.{i}.mlp.up_proj.weight": layers[i].clone() for i in range(shard, 12, 2)}
        tensors[f"norm{shard}.weight"] = torch.ones(32)
        save_file(tensors, tmp_path / f"model-{shard}.safetensors")
    return tmp_path


def test_from_flashinfer(capsys):
    example("from_flashinfer")["main"]()
    assert capsys.readouterr().out.count("[300, 256], largest error") == 2


def test_weight_bank_stacks_shards_in_layer_order(model, layers):
    script = example("weight_bank")
    bank = script["load_bank"](script["find_files"](str(model)), "up_proj.weight")
    assert torch.equal(bank, layers)


@pytest.mark.parametrize(("source", "count"), [("", 12), ("model-0.safetensors", 6)])
def test_weight_bank_runs_on_a_folder_or_a_file(source, count, model, capsys):
    assert example("weight_bank")["main"]([str(model / source)]) == 0
    assert f"[{count}, 48, 32]" in capsys.readouterr().out


def test_weight_bank_notices_a_wrong_result(model, monkeypatch):
    monkeypatch.setattr(sg.SegmentGEMMWrapper, "run", lambda _, x, w, *args, **kwargs: x @ w[0].T)
    assert example("weight_bank")["main"]([str(model)]) == 1


@pytest.mark.parametrize(
    ("source", "suffix", "cause"),
    [
        ("absent", "weight", "there is no file or folder"),
        ("empty", "weight", "holds no .safetensors file"),
        ("notes.txt", "weight", "is not a safetensors file"),
        ("", "q_proj.weight", "no tensor's name ends in 'q_proj.weight'"),
        ("", "weight", "must share a 2-D shape"),
    ],
)
def test_weight_bank_names_the_cause_of_bad_input(source, suffix, cause, model, capsys):
    (model / "empty").mkdir()
    (model / "notes.txt").write_text("not tensors")
    with pytest.raises(SystemExit, match="2"):
        example("weight_bank")["main"]([str(model / source), "--suffix", suffix])
    assert cause in capsys.readouterr().err
