"""Today's picks, scored against the times that the sweeps saved on an H100."""

import json
import statistics
from dataclasses import replace
from pathlib import Path

import pytest
import sweep
import sweep_cases
from choices import key_of
from support import H100, present

from segment_gemm.bench.workloads import Gemm
from segment_gemm.scheduler import gemm

RESULTS = Path(__file__).parents[2] / "benchmarks" / "results"
NOISE = 1.005  # choices that tie differ by about a percent on one shape, and by less in the mean


def saved_cases(name):
    return json.loads((RESULTS / name).read_text())["cases"]


def assert_no_worse(times):
    """Each is (the time of today's pick, or None if it has none; that of the saved pick)."""
    ratios = [today / saved for today, saved in times if today is not None]
    assert len(ratios) >= 0.9 * len(times), "over a tenth of the picks have no time; sweep again"
    assert statistics.geometric_mean(ratios) <= NOISE, "the picks are slower than the saved ones"


def gemm_times(device):
    for case in saved_cases("sweep.json"):
        us = case.pop("us")
        pick = sweep.tiles(Gemm("", "", **case), device)[0]
        yield us.get(key_of(pick)), next(iter(us.values()))


def layer_times(job):
    import sweep_layers  # it needs Triton

    for case in saved_cases("sweep_layers.json"):
        if case["job"] == job:
            with present(H100) as device:
                trials = sweep_layers.Trials(sweep_cases.from_saved(case), device)
                pick = sweep_layers.keys_of(trials, {})
            same = (t["us"] for t in case["times"] if pick.items() <= (case["pick"] | t).items())
            yield next(same, None), case["times"][0]["us"]


def test_the_gemms_picks_are_no_worse():
    assert_no_worse(list(gemm_times(H100)))


@pytest.mark.parametrize("job", sweep_cases.JOBS)
def test_the_layers_picks_are_no_worse(job):
    pytest.importorskip("triton")
    assert_no_worse(list(layer_times(job)))


def test_a_bad_threshold_and_an_untimed_tile_are_noticed(monkeypatch):
    never_tall = replace(H100, tuning=replace(H100.tuning, few_mean_rows=64))
    with pytest.raises(AssertionError, match="slower than the saved"):
        assert_no_worse(list(gemm_times(never_tall)))
    pick = gemm.tile_for
    monkeypatch.setattr(gemm, "tile_for", lambda *args: replace(pick(*args), stages=99))
    with pytest.raises(AssertionError, match="have no time"):
        assert_no_worse(list(gemm_times(H100)))
