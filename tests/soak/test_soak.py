"""The soak passes on right results, and notices each kind of wrong one."""

import importlib
import json

import pytest

import segment_gemm as sg
from segment_gemm.lora.pool.selection import ownership

RUN = sg.SegmentGEMMWrapper.run


@pytest.fixture
def soak():
    return importlib.import_module("soak")


def results_of(soak, tmp_path, *args):
    status = soak.main(["--tiny", "--json", str(tmp_path / "soak.json"), *args])
    results = json.loads((tmp_path / "soak.json").read_text())
    assert status == bool(results["failures"])
    return results


def test_a_short_soak_passes(soak, tmp_path):
    calls = len(soak.KINDS) * len(soak.ROWS)
    assert len({soak.place_of(number) for number in range(calls)}) == calls
    results = results_of(soak, tmp_path, "--calls", str(calls))
    assert results["failures"] == [] and results["counts"]["calls"] == calls
    assert results["counts"]["pool forwards"] >= 4 * calls and results["counts"]["pool loads"] > 0


def test_a_pool_that_mixes_up_requests_is_found(soak, tmp_path, monkeypatch):
    monkeypatch.setattr(ownership, "current", lambda pool, blocks: blocks[-1])
    failures = results_of(soak, tmp_path, "--calls", "1", "--forwards", "48")["failures"]
    assert len(failures) == 1 and "the pool of seed 0 gave" in failures[0]


def wrong_row(y):
    row = y[len(y) // 2]
    if row.isfinite().all():  # else it is in no segment, and still poisoned
        row *= 1.05


def write_before(y):
    if y.storage_offset():
        y.as_strided((1,), (1,), y.storage_offset() - 1).zero_()


def write_past_a_row(y):
    if y.storage_offset() and y.stride(0) > y.shape[1]:
        y.as_strided((1,), (1,), y.storage_offset() + y.shape[1]).zero_()


def write_rows_in_no_segment(y):
    y.nan_to_num_()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (wrong_row, "1 wrong rows"),
        (write_before, "1 guard elements written"),
        (write_past_a_row, "1 guard elements written"),
        (write_rows_in_no_segment, "rows that had to be left"),
    ],
)
def test_a_planted_fault_is_found_and_reruns_alone(soak, tmp_path, monkeypatch, spoil, message):
    def run(*args, **options):
        spoil(y := RUN(*args, **options))
        return y

    monkeypatch.setattr(sg.SegmentGEMMWrapper, "run", run)
    monkeypatch.setattr(soak, "KINDS", {"gemm bf16": soak.KINDS["gemm bf16"]})
    results = results_of(soak, tmp_path, "--calls", "16", "--forwards", "0")
    failures = results["failures"]
    assert results["counts"]["calls"] == 16 and failures
    assert all(message in failure for failure in failures)
    assert results_of(soak, tmp_path, *failures[-1].split()[:4])["failures"] == failures[-1:]
