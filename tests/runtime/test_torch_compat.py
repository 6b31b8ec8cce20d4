"""A release of torch that drops a private name stops at most the feature that needs it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import without_a_name as names

import segment_gemm as sg

PACKAGE = Path(sg.__file__).parent


def test_only_the_feature_that_needs_a_name_fails_without_it():
    pytest.importorskip("triton")
    done = subprocess.run([sys.executable, names.__file__], capture_output=True, text=True)
    outcomes = dict(line.split(" ", 1) for line in done.stdout.splitlines())
    assert [*outcomes] == [*names.BOUND, *names.OPTIONAL, *names.OF_THE_POOL], done.stderr
    for name, outcome in outcomes.items():
        if name in names.OF_THE_POOL:
            assert outcome.startswith(f"lora.attach needs torch.{name}")
            assert f"torch {torch.__version__} does not have" in outcome
        else:
            assert outcome == "works", name


def test_every_name_that_is_looked_up_has_a_trial():
    source = (PACKAGE / "runtime" / "torch_compat.py").read_text()
    looked_up = set(re.findall(r'_(?:find|required)\(\s*"([\w.]+)"', source))
    # A built-in class's attribute cannot be taken away.
    assert looked_up - {*names.BOUND, *names.OPTIONAL, *names.OF_THE_POOL} == {"Tensor._version"}


def test_no_other_module_uses_a_private_name():
    """The benchmark's peers are exempt: one that fails is reported, and left out."""
    private = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|from torch\S* import .*\b_[A-Za-z]")
    users = {path for path in PACKAGE.rglob("*.py") if private.search(path.read_text())}
    assert {path.name for path in users if "peers" not in path.parts} == {"torch_compat.py"}
