"""A program written against a release keeps working. `test_examples.py` runs the examples."""

import inspect
import json
import pickle
import pkgutil
from pathlib import Path

import public_surface
import pytest

import segment_gemm as sg

RELEASED = json.loads((Path(__file__).parent / "released.json").read_text())


@pytest.mark.parametrize("path", RELEASED["callables"])
def test_a_released_call_takes_the_same_arguments(path):
    value, then = pkgutil.resolve_name(path), RELEASED["callables"][path]
    assert callable(value)
    if then is not None:
        now = public_surface.parameters(value)
        if path.endswith(":grouped_mm"):  # its keywords may now be positional too, as torch's are
            inspect.signature(value).bind(mat_a=0, mat_b=0, offs=0, out_dtype=None)
            now, then = now[:2], then[:2]
        assert [each for each in now if each in then] == then
        added = [each for each in now if each not in then]
        assert all(each.startswith("KEYWORD_ONLY") and "=" in each for each in added)


def test_operator_schemas_and_flags_remain():
    assert set(RELEASED["schemas"]) <= set(public_surface.schemas())
    assert set(RELEASED["flags"]) <= set(public_surface.flags())


def test_a_pickled_wrapper_opens():
    saved = b"csegment_gemm.wrapper\nSegmentGEMMWrapper\n)R(dVbackend\nVsm80\nsb."
    wrapper = pickle.loads(saved)
    assert isinstance(wrapper, sg.SegmentGEMMWrapper) and wrapper.backend == "sm80"
