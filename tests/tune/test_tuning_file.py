"""SEGMENT_GEMM_TUNING: what a file changes, what it cannot change, and which files are refused.

`saved/tuning-1.json` is a file of version 1, which must keep opening. Its choices were not timed.
"""

import json
import os
import warnings
from pathlib import Path

import pytest
import torch
from support import DEVICE, FACTS, GPU, H100, KERNEL_PATHS, kernels_of, present, warmed

import segment_gemm as sg
from segment_gemm.bench.workloads import Step
from segment_gemm.check import cases as checked
from segment_gemm.check.operands import Draw
from segment_gemm.runtime import ops, tuning_file
from segment_gemm.runtime.program import Program
from segment_gemm.runtime.rehearsal import Rehearsal
from segment_gemm.runtime.tuning_file import Steps, TuningFile
from segment_gemm.tune.cases import Case

pytest.importorskip("triton")

SAMPLE = Path(__file__).parent / "saved" / "tuning-1.json"
STEP = Step("", 1, 0, slots=8, active=8, rank=16)
QKV = Case("linear", STEP, 4096, (4096, 1024, 1024))
EXPERTS = Case("moe", STEP, 2048, (768,), experts=128, top_k=8)
QKV_NAME, DELTA_NAME, EXPERTS_NAME = json.loads(SAMPLE.read_text())["layers"]


@pytest.fixture
def use(monkeypatch, tmp_path):
    """Sets the variable to a path, to a file of these bytes, or to the sample with these fields."""

    def use(content=None, **fields):
        if not isinstance(path := content, Path):
            path = tmp_path / f"tuning-{len(os.listdir(tmp_path))}.json"
            path.write_bytes(
                content or json.dumps(json.loads(SAMPLE.read_text()) | fields).encode()
            )
        monkeypatch.setenv("SEGMENT_GEMM_TUNING", str(path))
        ops.programs.clear()

    yield use
    ops.programs.clear()


def on_meta(case, rows, backend="auto"):
    return case.at(rows).draw(Draw(case.format, 0, "meta", "meta", backend))


def explained(case, rows, gpu="H100", backend="auto"):
    return Rehearsal(gpu).run(on_meta(case, rows, backend), backend)


def tiles(explanation):
    return {each.name: each.tile for each in explanation.launches}


def only(name, first, last, choices):
    return {name: [{"first": first, "last": last, "choices": choices}]}


@pytest.mark.filterwarnings("error")
def test_version_1_opens_and_explain_names_its_choices(use):
    use(SAMPLE)
    decode = explained(QKV, 80)
    assert decode.reason.endswith("SEGMENT_GEMM_TUNING chose: base GEMM, concurrent shrink, expand")
    base, shrink, _, expand = decode.launches
    assert (base.tile.m, base.tile.n, base.grid[1]) == (64, 128, 3)
    assert (shrink.tile.k_slices, shrink.grid[1], expand.kernel) == (4, 2, "expand_streamed")
    prefill = explained(QKV, 700)
    assert (prefill.form, prefill.launches[0].grid) == ("folded", (1, 1, 9))
    assert tiles(explained(QKV._replace(job="lora"), 1))["shrink"].m == 64
    experts = explained(EXPERTS, 8)
    assert (experts.form, tiles(experts)["up GEMM"].m) == ("sorted", 32)
    assert tiles(experts)["shrink"].k_slices == 4 and "expert shrink 1" in experts.reason


@pytest.mark.filterwarnings("error")
def test_other_rows_layers_and_paths_keep_the_rules(use):
    others = [(QKV, 64), (QKV, 97), (QKV._replace(widths=(4096,)), 80), (EXPERTS, 9)]
    others += [(QKV._replace(padded=True), 80), (QKV, 80, "H100", "sm80")]
    others += [(EXPERTS._replace(format="fp8"), 8)]
    before = [explained(*each) for each in others]
    use(SAMPLE)
    assert [explained(*each) for each in others] == before


def test_a_file_for_other_slots_warns_once(use):
    more = QKV._replace(step=Step("", 1, 0, slots=16, active=16, rank=16))
    before = explained(more, 80)
    use()
    with pytest.warns(UserWarning, match="other --adapters .* not for 16 slots") as caught:
        assert explained(more, 80) == before
        explained(more._replace(job="lora"), 1)
    assert len(caught) == 1


def test_a_batch_invariant_call_takes_nothing_from_a_file(use):
    sg.set_batch_invariant(True)
    try:
        steps = (QKV, 80), (QKV, 700), (EXPERTS, 8)
        before = [explained(*each) for each in steps]
        use(SAMPLE)
        assert [explained(*each) for each in steps] == before
    finally:
        sg.set_batch_invariant(False)


@pytest.mark.parametrize(
    ("case", "name", "rows", "choices"),
    [
        (QKV, QKV_NAME, 80, {"form": "unfused", "expand": "a kernel of a later release"}),
        (QKV, QKV_NAME, 80, {"form": "unfused", "prefetch": "yes"}),
        (QKV, QKV_NAME, 80, {"form": "folded"}),
        (QKV, QKV_NAME, 4000, {"form": "concurrent"}),
        (QKV, QKV_NAME, 80, {"base GEMM": "tma 128x64x128 stages=4 warps=4 splits=5"}),
        (EXPERTS, EXPERTS_NAME, 9, {"sort": "no"}),
        (EXPERTS, EXPERTS_NAME, 8, {"GEMM 0": "gluon 128x256x64 stages=4 warps=4"}),
        (EXPERTS, EXPERTS_NAME, 8, {"expert shrink 0": "pointer 64x32x64 stages=4 warps=4"}),
    ],
)
def test_an_unknown_or_illegal_choice_gives_the_rules_and_one_warning(
    use, case, name, rows, choices
):
    before = explained(case, rows)
    use(layers=only(name, 1, 8192, choices))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert explained(case, rows) == before
        explained(case, rows + 1)
    (warning,) = caught
    assert f"that call: {[*choices][-1]!r} for {name}" in str(warning.message)


def test_a_form_that_the_operands_rule_out_is_not_taken(use):
    use(SAMPLE)
    call = on_meta(QKV, 700)
    unaligned = torch.empty(700, 4097, dtype=torch.bfloat16, device="meta")[:, 1:]
    with pytest.warns(UserWarning, match="cannot give that call"):
        assert Rehearsal("H100").run(lambda: call(x=unaligned), "auto").form == "unfused"


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ({"gpu": "NVIDIA H200"}, "for 'NVIDIA H200' with 132 SMs, and this GPU is 'H100' with 132"),
        ({"sms": 114}, "with 114 SMs"),
        ({"version": 2, "layers": 0}, "it has version 2, and this release reads 1"),
        ({"version": True}, "it has version True"),
        ({"format": "other"}, "not a tuning file"),
        ({"precision": "tf32"}, "the file has the unknown 'precision'"),
        ({"sms": "132"}, "needs 'sms' as int"),
        ({"layers": {"a": {}}}, "needs 'a' as list"),
        ({"layers": {"a": [3]}}, "an entry of 'a' is 3"),
        ({"layers": only("a", 9, 8, {})}, "'a' has rows 9 to 8"),
        ({"layers": only("a", 1, 2**40, {})}, "not within 1 to 65536"),
        ({"layers": only("a", 1, 8, {"form": ["folded"]})}, "needs 'form' as str"),
        ({"content": SAMPLE.read_bytes()[:-20]}, "it is damaged"),
        ({"content": b"\x80\x00\xff"}, "it is damaged"),
        ({"content": b"[" * 200_000}, "it is damaged"),
        ({"content": b"[]"}, "not a tuning file"),
        ({"content": b" " * (2**20 + 1)}, "the limit is 1048576"),
        ({"content": SAMPLE.parent}, "no such file"),
        ({"content": SAMPLE.with_name("absent")}, "no such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(use, given, why):
    use(**given)
    with pytest.raises(ValueError, match="SEGMENT_GEMM_TUNING is") as refused:
        explained(QKV, 3)
    assert why in str(refused.value) and os.environ["SEGMENT_GEMM_TUNING"] in str(refused.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again_is_the_same(use, encoding):
    use(SAMPLE.read_text().replace("\n", "\r\n").encode(encoding))
    assert tuning_file.read(Path(os.environ["SEGMENT_GEMM_TUNING"])) == tuning_file.read(SAMPLE)


def test_writing_keeps_the_format_and_an_interruption_keeps_the_old_file(tmp_path, monkeypatch):
    tuning_file.write(path := tmp_path / "tuning.json", tuning_file.read(SAMPLE))
    assert path.read_text() == SAMPLE.read_text()

    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tuning_file.write(path, TuningFile("another", 1, {}))
    assert path.read_text() == SAMPLE.read_text() and os.listdir(tmp_path) == [path.name]


def test_warming_up_compiles_a_choice_for_a_single_row_count(use):
    odd = {"GEMM 0": "pointer 32x64x128 stages=3 warps=4", "weights by TMA 0": "no"}
    use(layers=only(EXPERTS_NAME.partition(", 8 slots")[0], 200, 200, odd))
    call = on_meta(EXPERTS._replace(step=Step("", 1, 0, 1, 1, rank=0)), 200)
    with present(H100) as device:
        (program,) = Rehearsal(None, device).record(call)
    assert "GEMM 0" in program.form.reason
    assert kernels_of([program]) <= kernels_of(warmed(H100, sg.moe.warmup, 128, 2048, 768, 8))


@pytest.mark.kernels
@pytest.mark.filterwarnings("error:SEGMENT_GEMM_TUNING")
def test_recorded_programs_follow_the_ranges_and_give_right_rows(use, tmp_path, monkeypatch):
    layer = Case("lora", Step("", 1, 0, 2, 2, 16), 256, (48,), format="bf16" if GPU else "fp16")
    path, choice = KERNEL_PATHS[0], {"shrink": "pointer 16x64x128 stages=4 warps=4"}
    layers = {f"{path} add_delta, 16-bit, 2 slots of rank 16, 256 to 48": [Steps(4, 6, choice)]}
    tuning_file.write(tmp_path / "own.json", TuningFile(FACTS.name, FACTS.sms, layers))
    use(tmp_path / "own.json")
    ran, run = [], Program.run

    def noted(program, *args):
        ran.append(program.device.decisions)
        run(program, *args)

    monkeypatch.setattr(Program, "run", noted)
    for rows in (3, 5, 7, 4, 6, 2):
        family = checked.Family("lora", layer.at(rows).draw, rows=[rows])
        assert checked.Case(family, layer.format, path).fault(str(DEVICE)) == ""
        assert ran[-1].made["shrink"].splits == (1 if 4 <= rows <= 6 else 2)
