"""The examples and benchmark scripts run and check themselves, with no download."""

import contextlib
import json
import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import segment_gemm as sg

ROOT = Path(__file__).parents[2]


def example(name, folder="examples"):
    return runpy.run_path(str(ROOT / folder / f"{name}.py"))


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


@pytest.fixture
def chat_model(tmp_path):
    """A random Llama with a tokenizer of single bytes."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Tokenizer, LlamaConfig, LlamaForCausalLM

    vocab = {token: at for at, token in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    template = "{% for message in messages %}{{ message.content }} {% endfor %}>"
    GPT2Tokenizer(vocab, [], chat_template=template).save_pretrained(tmp_path / "model")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(vocab), num_hidden_layers=1, eos_token_id=0, **sizes)
    LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


@pytest.fixture
def idle_pool(monkeypatch):
    """Pools that load adapters and then never apply them."""
    attach = sg.lora.attach

    def attach_idle(*args, **kwargs):
        pool = attach(*args, **kwargs)
        pool.use = contextlib.nullcontext
        return pool

    monkeypatch.setattr(sg.lora, "attach", attach_idle)


def test_lora_serving_saves_adapters_that_differ_and_equal_peft(chat_model, tmp_path, capsys):
    assert example("lora_serving")["main"]([chat_model, "--save", str(tmp_path / "kept")]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[-1].startswith("6 of 6 rows equal")
    assert len({line.split(maxsplit=1)[1] for line in lines[-5:-2]}) == 3
    saved = sorted(path.parent.name for path in tmp_path.glob("kept/*/adapter_model.safetensors"))
    assert saved == ["json", "pirate"]


@pytest.mark.usefixtures("idle_pool")
def test_lora_serving_notices_adapters_that_do_nothing(chat_model, capsys):
    assert example("lora_serving")["main"]([chat_model]) == 1
    assert "2 of 6 rows equal" in capsys.readouterr().out


def test_mixed_adapters_differ_and_equal_the_merged_models(chat_model, capsys):
    assert example("mixed_adapters")["main"]([chat_model, "--backend", "aot_eager"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert all("8 of 8 answers equal" in line for line in lines[-2:])
    assert len({line[32:] for line in lines[-7:-3]}) == 4


def test_mixed_adapters_notices_strengths_that_are_ignored(chat_model, monkeypatch, capsys):
    def at_full_strength(names):
        return [dict.fromkeys([e] if isinstance(e, str) else e or [], 1.0) for e in names]

    monkeypatch.setattr("segment_gemm.lora.pool.selection.requests.strengths_of", at_full_strength)
    assert example("mixed_adapters")["main"]([chat_model, "--backend", "eager"]) == 1
    printed = capsys.readouterr().out
    assert "WRONG: compiled decode" in printed and "WRONG: generate_batch" in printed


def test_moe_layer_equals_transformers_both_ways(capsys):
    assert example("moe_layer")["main"]() == 0
    assert capsys.readouterr().out.count("largest difference") == 2


def test_moe_layer_notices_a_wrong_result(monkeypatch):
    monkeypatch.setattr("segment_gemm.moe.MoE.forward", lambda _, x: torch.zeros_like(x))
    assert example("moe_layer")["main"]() == 1


def test_lora_decode_checks_and_times_every_contender(tmp_path):
    saved = tmp_path / "decode.json"
    main = example("lora_decode", "benchmarks/models")["main"]
    assert main(["--tiny", "--layers", "2", "--json", str(saved)]) == 0
    results = json.loads(saved.read_text())
    graphs = {"base graph", "pool graph"} if torch.cuda.is_available() else set()
    assert set(results["speeds"]) == {"base eager", "peft eager", "pool eager"} | graphs
    assert results["checks"]["pool against peft"]["error"] < 0.05 < results["adapters' effect"]
    rates = {name: speed["tokens_per_s"] for name, speed in results["speeds"].items()}
    ratio = rates["pool eager"] / rates["peft eager"]
    assert results["pool eager / peft eager"] == pytest.approx(ratio)
    assert results["plan"] > 0


@pytest.mark.usefixtures("idle_pool")
def test_lora_decode_notices_adapters_that_do_nothing(capsys):
    assert example("lora_decode", "benchmarks/models")["main"](["--tiny", "--layers", "1"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_lora_generate_checks_and_times_both_caches(tmp_path):
    saved = tmp_path / "generate.json"
    main = example("lora_generate", "benchmarks/models")["main"]
    assert main(["--tiny", "--layers", "1", "--json", str(saved)]) == 0
    results = json.loads(saved.read_text())
    for cache in ("dynamic", "static"):
        assert results["checks"][f"pool, {cache} cache"]["passed"]
        base, pool = (results["speeds"][f"{who} {cache}"]["step_ms"] for who in ("base", "pool"))
        assert results[f"pool {cache} / base {cache}"] == pytest.approx(base / pool)
    assert results["replace"] > 0


@torch.no_grad()
def test_lora_decode_steps_equal_one_forward_pass_after_a_rewind():
    script = example("lora_decode", "benchmarks/models")
    model = script["build_model"](True, 2, torch.device("cpu")).float()
    prompts = []
    hook = model.register_forward_pre_hook(lambda _, args: prompts.append(args[0]))
    decoder = script["Decoder"](model)
    hook.remove()
    decoder.first_logits(decoder.step)
    decoder.step_ms(decoder.step, 3)
    text = torch.cat([*prompts, *decoder.checked_tokens], dim=1)
    expected = model(text, logits_to_keep=len(decoder.checked_tokens)).logits
    found = decoder.first_logits(decoder.step)
    torch.testing.assert_close(found, expected.transpose(0, 1).flatten(0, 1), atol=1e-4, rtol=0)
