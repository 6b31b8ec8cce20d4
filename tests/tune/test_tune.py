"""`segment-gemm tune`: every option is right, and the search keeps only what is surely faster."""

import json
import math
import random

import configs
import pytest
import torch
from support import DEVICE, FACTS, GPU, H100, KERNEL_PATHS, present

pytest.importorskip("triton")

from segment_gemm import cli
from segment_gemm.bench import measure
from segment_gemm.bench.model_jobs import Setup
from segment_gemm.bench.workloads import Step
from segment_gemm.runtime import ops, tuning_file
from segment_gemm.runtime.rehearsal import Rehearsal
from segment_gemm.runtime.tuning_file import Steps
from segment_gemm.scheduler import gpus
from segment_gemm.tune import search
from segment_gemm.tune.cases import Case, layers_of
from segment_gemm.tune.trials import SHAPING, Trials, compile_all

STEP = Step("", 1, 0, slots=8, active=8, rank=16)
LAYER = Case("linear", STEP, 4096, (4096,))
STREAMED = {"expand": "streamed pointer 16x128x16 stages=3 warps=4 per_sm=4"}
SHRINK = {"concurrent shrink": "pointer 16x64x64 stages=3 warps=4 splits=2"}
FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def small(job, rows, rank=16, **fields):
    sizes = {"k": 512, "widths": (128,), "experts": 4, "top_k": 2} if job == "moe" else {}
    sizes = sizes or {"k": 1040, "widths": (256, 144)}
    fields = {"format": "bf16" if GPU else "fp16"} | sizes | fields
    return Case(job, Step("", 1, 0, 3, 3, rank), **fields).at(rows)


def wrong_options(cases, path, share=1.0):
    """Each option that these cases have is tried once, with others drawn at random beside it."""
    rng, every, wrong = random.Random(0), [Trials(c, DEVICE, path, every=True) for c in cases], []
    if GPU:
        compile_all(every, DEVICE)
    for trials in every:
        for start in trials.starts():
            others = {k: v for k, v in trials.others(start).items() if k not in SHAPING}
            columns = [rng.sample(options, len(options)) for options in others.values()]
            for nth in range(math.ceil(max(map(len, columns)) * share)):
                picks = {k: v[nth] for k, v in zip(others, columns, strict=True) if nth < len(v)}
                wrong += [(trials.case, start, picks, trials.fault(start | picks))]
    assert wrong
    return [each for each in wrong if each[-1]]


@pytest.mark.kernels
@pytest.mark.skipif(GPU, reason="a GPU tries them all")
def test_some_options_are_right_in_the_interpreter():
    cases = small("linear", 9, k=272, widths=(48,)), small("moe", 3, k=64, widths=(32,))
    assert wrong_options(cases, "sm90", share=0.05) == []


@pytest.mark.gpu
@pytest.mark.parametrize("path", KERNEL_PATHS[:1])
@pytest.mark.parametrize(
    "job,format",
    [("linear", "bf16"), ("linear", "fp8-channel"), ("linear", "int4-g128-bf16"), ("moe", "bf16")],
)
def test_every_option_is_right(job, format, path):
    if "fp8" in format and FACTS.capability < 89:
        pytest.skip("this GPU has no FP8")
    cases = [small(job, 13, format=format), small(job, 600, rank=32, padded=True, format=format)]
    assert wrong_options(cases, path) == []


@pytest.fixture
def clock(monkeypatch):
    """Runs the search for an H100, on times that are a function of the case and the choices."""

    def set_to(us, fault=lambda case, choices: ""):
        def times(trials, *contenders, passes=1):
            return [[us(trials.case, each) for each in contenders] for _ in range(passes)]

        monkeypatch.setattr(Trials, "times", times)
        monkeypatch.setattr(Trials, "fault", lambda trials, choices: fault(trials.case, choices))

    monkeypatch.setattr(search, "compile_all", lambda *args: None)
    monkeypatch.setattr(measure, "side_stream", lambda device: torch.no_grad())
    with present(H100) as set_to.device:
        yield set_to


def has(choices, wanted):
    return wanted.items() <= choices.items()


def test_the_gains_of_several_decisions_are_combined(clock):
    clock(lambda case, choices: 100 - 10 * has(choices, STREAMED) - 10 * has(choices, SHRINK))
    result = search.tune_range(LAYER, 65, 96, clock.device)
    assert (result.steps, result.speedup) == (Steps(65, 96, SHRINK | STREAMED), 1.25)


def test_a_slower_form_wins_with_its_own_tiles(clock):
    def us(case, choices):
        return 110 - 20 * has(choices, STREAMED) if "form" in choices else 100

    clock(us)
    assert search.tune_range(LAYER, 65, 96, clock.device).steps.choices == {
        "form": "unfused",
        **STREAMED,
    }


def test_a_gain_within_the_noise_or_one_lucky_time_is_not_kept(clock):
    clock(lambda case, choices: 100 - has(choices, STREAMED))
    assert search.tune_range(LAYER, 65, 96, clock.device).steps is None
    lucky = iter([50])
    clock(lambda case, choices: next(lucky, 101) if choices == STREAMED else 100)
    assert search.tune_range(LAYER, 65, 96, clock.device).steps is None
    assert next(lucky, None) is None


def test_a_winner_serves_only_the_rows_and_traffic_on_which_it_is_no_slower(clock):
    clock(lambda case, choices: 100 + has(choices, STREAMED) * (450 - case.step.tokens) / 4)
    assert search.tune_range(LAYER, 385, 512, clock.device).steps == Steps(480, 512, STREAMED)
    clock(lambda case, choices: 100 + has(choices, STREAMED) * (-9 if case.step.singles else 3))
    assert search.tune_range(LAYER, 385, 512, clock.device).steps is None


def test_a_range_is_halved_where_another_form_wins_at_its_start(clock):
    def us(case, choices):
        if choices.get("form") == "unfused":
            return 100 + (case.step.tokens - 100)
        return 120 - 10 * has(choices, STREAMED)

    clock(us)
    found = [each.steps for each in search.tune_halves(LAYER, 65, 128, clock.device)]
    assert found == [Steps(65, 96, {"form": "unfused"}), Steps(97, 128, STREAMED)]


@pytest.fixture
def command(tmp_path, monkeypatch):
    def command(*options, config=configs.LLAMA3_8B, out=tmp_path / "tuning.json"):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return cli.main(["tune", "--model", str(tmp_path), "--out", str(out), *options])

    return command


def test_the_command_writes_its_winners_and_leaves_out_a_wrong_one(
    clock, command, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(cli, "_device", lambda requested: clock.device)
    monkeypatch.setenv("SEGMENT_GEMM_TUNING", str(tmp_path / "tuning.json"))  # not there yet
    clock(
        lambda case, choices: 100 - 20 * has(choices, STREAMED),
        fault=lambda case, choices: "wrong rows: 1" * (case.k == 7168),
    )
    assert command("--tp", "2", "--tokens", "70") == 1
    file, printed = tuning_file.read(tmp_path / "tuning.json"), capsys.readouterr().out
    tuned = [Steps(65, 96, STREAMED)]
    assert {name.rpartition(", ")[2]: steps for name, steps in file.layers.items()} == {
        "4096 to 2048+512+512": tuned,
        "2048 to 4096": tuned,
        "4096 to 7168+7168": tuned,
        "7168 to 4096": [],
    }
    assert "1 of 1 ranges tuned: 1.250 times" in printed and "WRONG, and left out" in printed


def test_bad_input_and_an_interruption_leave_the_old_file(
    clock, command, tmp_path, monkeypatch, capsys
):
    def interrupt(*args):
        raise KeyboardInterrupt

    (old := tmp_path / "tuning.json").write_text("old")
    clock(interrupt)
    monkeypatch.setattr(cli, "_device", lambda requested: torch.device("cpu"))
    assert command() == 2 and "needs a GPU" in capsys.readouterr().err
    monkeypatch.setattr(cli, "_device", lambda requested: clock.device)
    for options, why in [
        (["--tokens", "9000"], "up to 8192"),
        (["--rank", "513"], "from 1 to 512"),
        (["--tp", "3"], "does not divide"),
        (["--out", str(tmp_path)], "is a folder"),
        (["--out", str(tmp_path / "absent" / "file")], "does not exist"),
    ]:
        assert command(*options) == 2 and why in capsys.readouterr().err
    with pytest.raises(KeyboardInterrupt):
        command()
    assert old.read_text() == "old"


@pytest.mark.parametrize("gpu", ["H100", "L40S"])
@pytest.mark.parametrize(
    ("quantized", "format"),
    [
        (None, "w16a16"),
        (FP8_BLOCKS, "w8a8"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, "w4a16 int4-g128-zp"),
    ],
)
def test_a_models_layers_are_in_its_format_and_in_both_layouts(gpu, quantized, format):
    setup = Setup("", configs.QWEN3_30B | {"quantization_config": quantized}, rank=64)
    with present(facts := gpus.named(gpu)) as device:
        every = [Trials(layer.at(40), device) for layer in layers_of(setup, facts)]
        names = [trials.rehearse({})[0].layer for trials in every]
        assert all(any(trials.others({}).values()) for trials in every)
    layouts = 2 if gpu == "H100" else 1
    assert len({*names}) == len(names) == 1 + layouts * 3
    assert all(format in name or (quantized and "add_delta" in name) for name in names)
    assert any("linear" in name for name in names) == (gpu == "H100" or not quantized)


@pytest.mark.parametrize(
    "format,forms",
    [
        ("fp8", {"concurrent", "folded", "unfused"}),
        ("fp8-channel", {"concurrent", "folded", "unfused"}),
        ("int4-g128-bf16", {"concurrent", "unfused"}),
    ],
)
def test_a_quantised_linear_layer_takes_each_of_its_options(format, forms):
    with present(H100) as device:
        trials, seen = Trials(LAYER._replace(format=format).at(700), device), {}
        for choices in trials.single_changes():
            trial, program = trials.rehearse(choices)
            assert not trial.decisions.lacking
            notes = [note.tile for note in program.notes.values() if note.name == "base GEMM"]
            seen.setdefault(program.form.name, set()).update(notes)
    assert seen.keys() == forms and len(seen["concurrent"]) > 2
    assert ("in blocks" in trial.layer) == (format == "fp8")


def test_an_fp8_models_projections_are_tuned_as_the_plug_in_calls_them(
    clock, command, tmp_path, monkeypatch
):
    monkeypatch.setattr(cli, "_device", lambda requested: clock.device)
    clock(lambda case, choices: 100 - 20 * has(choices, STREAMED))
    config = configs.LLAMA3_8B | {"quantization_config": FP8_BLOCKS}
    assert command("--tokens", "70", "500", config=config) == 0
    layers = tuning_file.read(tmp_path / "tuning.json").layers
    found = {name.split(",")[0]: steps for name, steps in layers.items() if "14336 to" in name}
    assert found == {"sm90 linear": [Steps(65, 96, STREAMED), Steps(449, 512, STREAMED)]}


@pytest.mark.gpu
def test_a_real_run_and_its_file(command, tmp_path, monkeypatch):
    config = configs.LLAMA3_8B | {"hidden_size": 1024, "intermediate_size": 2048, "head_dim": 32}
    assert command("--tokens", "16", config=config) == 0
    monkeypatch.setenv("SEGMENT_GEMM_TUNING", str(tmp_path / "tuning.json"))
    layers = tuning_file.read(tmp_path / "tuning.json").layers
    try:
        for layer, steps in zip(layers_of(Setup("", config), FACTS), layers.values(), strict=True):
            trials = Trials(layer.at(16), DEVICE)
            (program,) = Rehearsal(None, DEVICE).record(trials._on_meta)
            assert ("SEGMENT_GEMM_TUNING" in program.form.reason) == bool(steps)
    finally:
        ops.programs.clear()
